"""Python data that sets no seed resumes with every example once, or says why it cannot."""

import concurrent.futures
import contextlib
import copy
import inspect
import itertools
import json
import multiprocessing
import os
import pickle
import random
import signal
import threading
from random import shuffle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._input import shards
from orbitlite._input.errors import DataChanged
from orbitlite._input.feed import Feed
from orbitlite._input.host import global_generators, host_random
from orbitlite._input.python.iterator_reader import IteratorReader
from orbitlite._input.python.source import PythonSource
from orbitlite._input.resuming import CannotResumeInput
from orbitlite._input.source import ReadOptions
from orbitlite._placement.placement import placement_of
from orbitlite._placement.workers import Workers
from orbitlite.data import Batches
from tests._input.python.test_python_sources import ONE_BY_ONE, datasets, grain, stored

N = 46
SYSTEM = random.SystemRandom()  # Nothing can seed it.
seeds = itertools.count(1)


@pytest.fixture(autouse=True)
def unseeded_numpy():
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.MT19937())
    yield
    np.random.set_bit_generator(before)


def cut(ids, size):
    return [{"id": np.array(ids[start : start + size])} for start in range(0, len(ids), size)]


def noisy(batch):
    ids = np.asarray(batch["id"])
    return {"id": ids, "noise": np.random.rand(len(ids)) + random.random()}


def table(first=0):
    return datasets.Dataset.from_dict({"id": range(first, first + N)})


class Shuffling(keras.utils.PyDataset):
    """Shuffles in `__init__` and after each epoch, and augments with both kinds of generator."""

    def __init__(self, size, first=0, **settings):
        super().__init__(**settings)
        self.size, self.ids, self.rng = size, np.arange(first, first + N), np.random.default_rng()
        self.indices, self.buffer = [*range(N)], np.random.rand(size)  # As `np.empty` may be.
        self.on_epoch_end()

    def __len__(self):
        return -(-N // self.size)

    def __getitem__(self, index):
        batch = noisy({"id": self.ids[self.indices[index * self.size :][: self.size]]})
        self.buffer[: len(batch["id"])] = batch["noise"]
        return batch if self.workers > 1 else {**batch, "own": self.rng.random(len(batch["id"]))}

    def on_epoch_end(self):
        self.rng.shuffle(self.indices)


class Parallel(Shuffling):
    """Shuffles a table and an array of labels together."""

    def on_epoch_end(self):
        order = np.random.permutation(N)
        self.ids = self.ids[order]
        self.frame = pd.DataFrame({"name": [f"row {i}" for i in self.ids]})

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        assert self.frame.name[rows].tolist() == [f"row {i}" for i in self.ids[rows]]
        self.buffer[0] = index
        return {"id": self.ids[rows]}


class CountingEpochs:
    def __init__(self, size, first=0):
        self.size, self.epoch, self.ids = size, 0, SYSTEM.sample(range(first, first + N), N)

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.ids)
        return iter(cut(self.ids, self.size))


def generate(size, first=0):
    ids = [*range(first, first + N)]
    shuffle(ids)
    yield from cut(np.random.default_rng().permutation(ids), size)


def held_generator(size, first=0):
    rng = np.random.default_rng()
    return Batches(lambda: cut(first + rng.permutation(N), size), noisy)


def held_table(size, first=0):
    shuffled = table(first).shuffle()
    return Batches(lambda: shuffled.iter(size))


def padded(size, first=0):
    for batch in generate(size, first):
        lengths = batch["id"][:, None] % 7 + 1
        yield {**batch, "tokens": (np.arange(lengths.max()) < lengths) * lengths}


SOURCES = {
    "py_dataset": Shuffling,
    "threads": lambda size, first=0: Shuffling(size, first, workers=3),
    "parallel_arrays": Parallel,
    "list": lambda size, first=0: Batches(cut(first + np.random.permutation(N), size), noisy),
    "table": lambda size, first=0: Batches(table(first).shuffle().batch(size), noisy),
    "table_of_batches": lambda size, first=0: table(first).batch(size).shuffle(),
    "held_table": held_table,
    "stream": lambda size, first=0: (
        table(first).to_iterable_dataset(3).shuffle(buffer_size=4).batch(size)
    ),
    "grain": lambda size, first=0: Batches(
        grain.MapDataset.range(first, first + N)
        .shuffle(1)
        .map(lambda i: {"id": i})
        .batch(size)
        .to_iter_dataset(ONE_BY_ONE),
        noisy,
    ),
    "iterable": CountingEpochs,
    "generator": generate,
    "generator_function": lambda size, first=0: Batches(lambda: generate(size, first), noisy),
    "held_generator": held_generator,
    "padded": lambda size, first=0: Batches(lambda: padded(size, first)),
}


class Run:
    """Reads data as `fit` does, in a process that has drawn a seed of its own."""

    def __init__(self, data, saved=None, shuffles=False, knows_seed=True):
        # `fit` has the saved seed before it reads the data, and only a generator needs that.
        seed = 0 if knows_seed and inspect.isgenerator(data) else next(seeds)
        options = ReadOptions(seed=seed, shuffle_seed=seed if shuffles else None)
        self.source = PythonSource(data, options)
        self.feed, self.epoch = Feed(self.source, placement_of(None)), 0
        self.feed.prepare_to_save()
        if saved:
            self.epoch = saved[1]
            self.feed.set_state(saved[0])
            self.feed.review(0, None)
            for epoch in range(self.epoch):
                self.source.notify("on_epoch_end", epoch)

    def take(self, steps=99):
        """Returns that many batches, or the rest of the epoch."""
        batches = []

        def loop(iterator, steps):
            for batch in itertools.islice(iterator, steps):
                batches.append({name: x.numpy().tolist() for name, x in batch.items()})
            return len(batches)

        self.feed.run(loop, steps)
        if self.feed.is_exhausted:
            self.source.notify("on_epoch_end", self.epoch)
            self.epoch += 1
        return batches

    def save(self):
        return stored(self.feed), self.epoch


def ids(batches):
    return sorted(i for batch in batches for i in batch["id"])


@pytest.mark.sampled
@pytest.mark.parametrize("name", SOURCES)
def test_unseeded_data_resumes_to_the_batches_of_the_unbroken_run(name, caplog):
    make, loops = SOURCES[name], [9, 99] if name == "generator" else [9, 99, 2, 99, 99]
    run, saves, batches = Run(make(3), shuffles=name == "py_dataset"), [], []
    for steps in loops:
        saves.append(run.save())
        batches.append(run.take(steps))
    assert ids(batches[0] + batches[1]) == [*range(N)]
    for start, saved in enumerate(saves[:4]):
        resumed = Run(make(3), saved, shuffles=name == "py_dataset")
        assert [resumed.take(steps) for steps in loops[start:][:2]] == batches[start:][:2], start
    assert not caplog.text


@pytest.mark.sampled
@pytest.mark.parametrize("name", sorted({*SOURCES} - {"table_of_batches"}))
def test_other_batch_sizes_keep_the_place_in_examples(name):
    saved, batches = None, []
    for size, steps in (4, 3), (7, 2), (3, 99):
        run = Run(SOURCES[name](size), saved, shuffles=name == "py_dataset")
        run.feed.resume()
        left = run.feed.steps_left()
        batches += (new := run.take(steps))
        saved = run.save()
    assert ids(batches) == [*range(N)] and left in (None, len(new))


@pytest.mark.parametrize("steps", [3, 99])
@pytest.mark.sampled
@pytest.mark.parametrize("name", SOURCES)
def test_other_examples_are_told_and_then_read_from_their_beginning(name, steps):
    (run := Run(SOURCES[name](4))).take(steps)
    state, _ = run.save()
    with pytest.raises(DataChanged, match="other (rows|values|examples)"):
        Run(SOURCES[name](4, first=100)).source.check(state)
    new = Run(SOURCES[name](4, first=100), ({**state, "is_finished": True}, 0))
    assert ids(new.take()) == [*range(100, 100 + N)]


class Buffered:
    """Shuffles through a buffer that its state omits."""

    def __init__(self):
        self.start = self.next = 0

    def __iter__(self):
        buffer, rng, first, self.start = [], random.Random(0), self.start, 0
        for self.next in range(first + 1, N + 5):
            buffer += [self.next - 1] if self.next <= N else []
            if buffer and (len(buffer) == 4 or self.next > N):
                yield {"id": [buffer.pop(rng.randrange(len(buffer)))]}

    def state_dict(self):
        return self.next % (N + 4)

    def load_state_dict(self, state):
        self.start = self.next = state


def test_a_state_that_omits_a_shuffle_buffer_is_trusted_at_no_point():
    def reader():
        (reader := IteratorReader(Buffered())).is_saved = True
        return reader

    first = reader()
    bookmarks, batches = zip(*((first.mark(), next(first)) for _ in range(N)), strict=True)
    for start, bookmark in enumerate(bookmarks):
        (resumed := reader()).seek(bookmark)
        assert tuple(resumed) == batches[start:], start


def unrepeatable(first=0):
    return Batches(lambda: cut(SYSTEM.sample(range(first, first + N), N), 4))


def test_an_order_that_cannot_be_repeated_stops_only_within_a_pass():
    (run := Run(unrepeatable())).take(3)
    with pytest.raises(CannotResumeInput, match="cannot continue.*`batch\\['id'\\]`.*seed"):
        Run(unrepeatable(), run.save()).take()
    run.take()
    assert ids(Run(unrepeatable(), run.save()).take()) == [*range(N)]


class Jittered(Shuffling):
    def __getitem__(self, index):
        batch = super().__getitem__(index)
        return {**batch, "noise": batch["noise"] + SYSTEM.random()}


def jittered_generator(size):
    return Batches(lambda: ({**b, "x": b["id"] + SYSTEM.random()} for b in generate(size)))


@pytest.mark.parametrize("make", [Jittered, jittered_generator])
def test_augmentation_that_cannot_be_seeded_keeps_the_place(make):
    first = (run := Run(make(4))).take(5)
    assert ids(first + Run(make(4), run.save()).take()) == [*range(N)]


def test_data_that_differs_only_after_its_first_rows_is_told():
    def data(last):
        return Batches(lambda: cut([*range(N), last, *range(N)], 4))

    (run := Run(data(0))).take(12)
    with pytest.raises(CannotResumeInput, match="has changed.*differs in the 48 examples"):
        Run(data(1), run.save()).take()


def test_a_generator_that_drew_before_its_saved_seed_was_known_stops():
    first = (run := Run(generate(4), knows_seed=False)).take(3)
    assert first != Run(generate(4), knows_seed=False).take(3)
    with pytest.raises(CannotResumeInput, match="cannot continue.*drew.*Batches"):
        Run(generate(4), run.save(), knows_seed=False).take()


def test_rows_that_were_appended_to_a_file_are_new_data(tmp_path):
    def read(day=tmp_path / "day.txt", log=tmp_path / "log.txt"):
        with log.open("a") as file:
            file.write("Reading.")
        yield from cut([*map(int, day.read_text().split())], 4)

    def resumed(make, rows, state):
        (tmp_path / "day.txt").write_text(" ".join(map(str, range(rows))))
        return Run(make(), state and ({**state, "is_finished": True}, 0))

    for make in read, lambda: Batches(read):
        (run := resumed(make, N, None)).take()
        if make is not read:  # As in `fit`, a later pass stops at the length of the first.
            run.take(12)
        state, _ = run.save()
        resumed(make, N, state).source.check(state)
        if make is read:
            with pytest.raises(ValueError, match="cannot start again"):
                resumed(make, N + 1, state)
        else:
            with pytest.raises(DataChanged, match="had 46 examples and now has 47"):
                resumed(make, N + 1, None).source.check(state)


class Paired:
    """Shuffles its inputs and labels together. `hold` wraps the inputs, and `get` unwraps them."""

    def __init__(self, hold, get, labels=np.arange(N) % 2):  # noqa: B008
        order = SYSTEM.sample(range(N), N)
        self.x, self.y, self.get = hold(np.array(order) + 0.5), labels[order], get

    def __iter__(self):
        return (self[index] for index in range(N // 2))

    def __getitem__(self, index):
        rows = slice(2 * index, 2 * index + 2)
        return {"id": np.array(self.get(self.x)[rows]).astype(int), "y": self.y[rows]}


HOLDERS = {
    "dict": (lambda x: {"a": x}, lambda x: x["a"]),
    "wide_dict": (lambda x: dict.fromkeys(range(20), x), lambda x: x[0]),
    "list_of_inputs": (lambda x: [x, -x], lambda x: x[0]),
    "tuple": (tuple, list),
    "closure": (lambda x: lambda rows=[*x]: rows, lambda x: x()),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_saved_orders_never_part_inputs_from_their_labels(name):
    def source(data):
        return PythonSource(data, ReadOptions())

    state = source(first := Paired(*HOLDERS[name])).get_validation_state()
    data = Paired(*HOLDERS[name])
    shared, before = data.x, [*data.get(data.x)]
    source(data).set_validation_state(state)
    assert all(np.array_equal(batch["id"] % 2, batch["y"]) for batch in data)
    assert np.array_equal(data.y, first.y) == (name in ("dict", "tuple"))
    assert [*data.get(shared)] == before


def test_a_pass_stops_if_only_the_labels_can_be_put_in_their_saved_order():
    class Transposed(Paired, keras.utils.PyDataset):
        def __init__(self):
            keras.utils.PyDataset.__init__(self)
            Paired.__init__(self, lambda x: x[None], lambda x: x[0])

        def __len__(self):
            return N // 2

    (run := Run(Transposed())).take(3)
    with pytest.raises(CannotResumeInput, match="not in the order"):
        Run(data := Transposed(), run.save()).take()
    assert all(np.array_equal(batch["id"] % 2, batch["y"]) for batch in data)


def test_other_labels_with_as_many_of_each_class_are_other_data():
    state, _ = Run(Paired(np.array, np.array)).save()
    Run(Paired(np.array, np.array)).source.check(state)
    with pytest.raises(DataChanged, match="`data.y` has other rows"):
        Run(Paired(np.array, np.array, 1 - np.arange(N) % 2)).source.check(state)


def test_files_that_have_changed_under_their_names_are_other_data(tmp_path):
    class Files(Shuffling):
        def __init__(self, text):
            self.files = [tmp_path / f"{i}.txt" for i in SYSTEM.sample(range(9), 9)]
            for file in self.files:
                file.write_text(text)
            super().__init__(4)

    state, _ = Run(Files("1")).save()
    Run(Files("1")).source.check(state)
    with pytest.raises(DataChanged, match="`data.files` has other rows"):
        Run(Files("22")).source.check(state)


def test_a_stream_that_was_cut_from_a_shuffle_never_gives_the_held_out_examples():
    shuffled = table().to_iterable_dataset().shuffle(buffer_size=N)
    held_out, run = [row["id"] for row in shuffled.take(10)], Run(shuffled.skip(10).batch(4))
    assert ids(run.take()) == ids(run.take()) == sorted({*range(N)} - {*held_out})


def test_validation_data_that_was_cut_from_the_same_shuffle_keeps_its_examples():
    def program(saved=None):
        shuffled = table().to_iterable_dataset(3).shuffle(buffer_size=8)
        options = ReadOptions(is_repeatable=True)
        held_out = PythonSource(shuffled.take(10).map(dict).batch(4), options)
        _ = held_out.spec
        run = Run(shuffled.skip(10).map(dict).batch(4), saved)
        held_out.rewind()
        return run, [batch["id"].numpy().tolist() for batch in held_out.dataset]

    run, before = program()
    run.take(2)
    assert program(run.save())[1] == before


ADDRESSED = {
    "list": (lambda: cut(range(N), 8), True),
    "table": (lambda: table().batch(8).shuffle(seed=1).with_format("numpy"), True),
    "picked": (lambda: Batches(table().batch(8), lambda batch: {"id": batch.pop("id")}), True),
    "mixed": (lambda: Batches(table().batch(8), lambda batch: {"id": batch["id"][::-1]}), False),
    "py_dataset": (lambda: Parallel(8), False),
}


@pytest.mark.parametrize("name", ADDRESSED)
def test_a_worker_loads_only_its_own_rows_if_that_gives_the_same_ones(name):
    make, is_addressed = ADDRESSED[name]
    plain, source = (PythonSource(make(), ReadOptions()) for _ in range(2))
    whole = [batch["id"].numpy().tolist() for batch in plain.dataset]
    source.keep_own_rows(worker := tf.distribute.InputContext(2, 1, 2))
    assert isinstance(source.spec, shards.OwnRows) == is_addressed
    if is_addressed:
        own = [shards.split(batch, 1, 2, worker).batch["id"] for batch in source.dataset]
        assert [x.numpy().tolist() for x in own] == [x[len(x) // 2 :] for x in whole]


@pytest.mark.parametrize("name", ["list", "iterable"])
def test_a_malformed_bookmark_is_refused(name):
    (run := Run(SOURCES[name](4))).take(3)
    state, _ = run.save()
    for key in state["bookmark"]:
        with pytest.raises(TypeError, match=f"`bookmark.{key}` is malformed"):
            run.feed.set_state({**state, "bookmark": {**state["bookmark"], key: "text"}})


def on_two_workers(work):
    barrier, values = threading.Barrier(2, timeout=60), [None, None]

    def run(index):
        def exchange(value):
            values[index] = json.dumps(value)
            barrier.wait()
            results = [*map(json.loads, values)]
            barrier.wait()
            return results

        return work(Workers(index, 2, exchange))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return [*pool.map(run, range(2))]


def two_epochs_of(data, workers):
    source, epochs = PythonSource(data, ReadOptions(seed=workers.index, is_saved=False)), []
    source.synchronize(workers)
    for epoch in range(2):
        batches = source.open(None, tf.distribute.InputContext())
        epochs.append([batch["id"].numpy().tolist() for batch in batches])
        source.notify("on_epoch_end", epoch)
        source.next_pass(None)
    return epochs


@pytest.mark.sampled
@pytest.mark.parametrize("name", SOURCES)
def test_workers_read_the_same_batches_of_unseeded_data(name):
    data = [SOURCES[name](4) for _ in range(2)]
    chief, other = on_two_workers(lambda workers: two_epochs_of(data[workers.index], workers))
    assert chief == other and sorted(itertools.chain(*chief[0])) == [*range(N)]


def test_workers_whose_batches_still_differ_all_stop():
    def work(workers):
        with pytest.raises(ValueError, match="first batches differ among the workers"):
            two_epochs_of(unrepeatable(), workers)

    on_two_workers(work)


def draws():
    unseeded = np.random.default_rng().random(), random.Random().random()
    shuffle(items := [*range(9)])
    return np.random.normal(), random.random(), *unseeded, *items


def test_seeded_code_repeats_itself_and_leaves_the_programs_generators_alone():
    def states():
        return repr(np.random.get_state()[2:]), random.getstate(), global_generators.program_seed()

    np.random.normal()  # It keeps a second number for the next call.
    before, results = states(), []
    for number in 1, 1, 2:
        with host_random.seeded(7, number):
            results.append(draws())
    assert results[0] == results[1] and not {*results[0][:4]} & {*results[2][:4]}
    assert states() == before and before[2] is None
    np.random.seed(1)
    assert global_generators.program_seed() is not None


def test_the_programs_other_threads_continue_its_streams():
    def draw():
        return np.random.normal(), random.random()

    def three_draws(context):
        np.random.seed(1), random.seed(1)
        first = draw()
        with context, concurrent.futures.ThreadPoolExecutor(1) as pool, context:
            second = pool.submit(draw).result()
        return first, second, draw()

    assert three_draws(host_random.seeded(7)) == three_draws(contextlib.nullcontext())


def test_functions_that_were_taken_inside_seeded_code_pass_for_the_originals(monkeypatch):
    monkeypatch.setattr(random, "random", patch := lambda: 0.5)
    with host_random.seeded(7):

        class Holder:
            uniform = np.random.uniform

        pickled = pickle.dumps([np.random.seed, np.random.rand, random.shuffle])
    assert Holder().uniform(2, 2) == 2 and Holder.uniform in {np.random.uniform}
    assert pickle.loads(pickled)[0] is np.random.seed and random.random is patch


def test_processes_that_seeded_code_forks_draw_apart_and_repeatably():
    def forked():
        (child := context.Process(target=lambda: results.put(draws()[:4]))).start()
        child.join(60)
        return results.get(timeout=60)

    results = (context := multiprocessing.get_context("fork")).Queue()
    with host_random.seeded(7):
        first, second = forked(), forked()
    with host_random.seeded(7):
        assert forked() == first and not {*first} & {*second}


def test_training_without_checkpoints_uses_the_programs_generators():
    def transform(batch):
        seen.append(np.random.rand)
        return batch

    seen, source = [], PythonSource(Batches(cut(range(N), 4), transform), ReadOptions())
    Feed(source, placement_of(None)).run(lambda iterator, _: len([*iterator]), 99)
    assert seen[-1] is np.random.rand


def test_calls_on_many_threads_draw_what_they_draw_alone():
    def call(index):
        with calls.seeded(index):
            first = np.random.rand()
            if index >= 16:  # These calls overlap.
                barrier.wait()
            return first, np.random.rand()

    def alone(index):
        with host_random.seeded(index):
            return np.random.rand(), np.random.rand()

    calls, barrier = host_random.ParallelCalls(), threading.Barrier(2, timeout=60)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = [*map(call, range(16)), *pool.map(call, range(16, 20))]
    assert results == [*map(alone, range(20))]


class Labelled(Shuffling):
    def __getitem__(self, index):
        batch = super().__getitem__(index)
        return batch["id"], batch["noise"] + batch["own"]

    def on_epoch_begin(self):
        np.random.shuffle(self.ids)


def endless(size):
    while True:
        yield from ((batch["id"], noisy(batch)["noise"]) for batch in generate(size))


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (Labelled, None),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in ((Labelled, 4), (endless, 6))
        ),
    ],
)
def test_fit_on_unseeded_data_resumes_to_the_bits_of_the_unbroken_run(make, steps, tmp_path):
    def fit(folder, data, stop=None):
        def hear(batch, logs):
            if int(model.optimizer.iterations) == stop:
                os.kill(os.getpid(), signal.SIGTERM)

        model = keras.Sequential([keras.layers.Embedding(N, 1, embeddings_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        settings = {"steps_per_epoch": steps, "steps_per_loop": 2, "model_dir": tmp_path / folder}
        settings["callbacks"] = [keras.callbacks.LambdaCallback(on_train_batch_end=hear)]
        options = orbitlite.TrainerOptions(plan="eager")
        orbitlite.fit(model, data, epochs=3, verbose=0, options=options, **settings)
        return model.get_weights()[0].tolist()

    first = make(8)
    expected = fit("unbroken", make(8) if make is endless else copy.deepcopy(first))
    for data, stop in (first, 6), (make(8), 8), (make(8), 10):
        with pytest.raises(orbitlite.Preempted):
            fit("broken", data, stop)
    assert fit("broken", make(8)) == expected


def test_fit_without_checkpoints_leaves_the_draws_to_a_program_that_has_seeded_numpy():
    def batches():
        while True:
            drawn.append(np.random.rand())
            yield np.ones((2, 1)), np.ones(2)

    model, drawn = keras.Sequential([keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")
    np.random.seed(3)
    options = orbitlite.TrainerOptions(plan="eager")
    orbitlite.fit(model, batches(), steps_per_epoch=2, verbose=0, options=options)
    assert drawn == np.random.RandomState(3).rand(len(drawn)).tolist()
