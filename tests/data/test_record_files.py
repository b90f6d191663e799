"""`RecordFiles` through every door: trainers, evaluation, `fit`, `predict` and resumed runs."""

import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite._input.errors import DataChanged, PositionLost
from orbitlite._input.feed import Feed
from orbitlite._placement.placement import placement_of
from orbitlite.data import ArraySource, RecordFiles
from tests._input.records.record_files import parse_numbers, write, write_numbers
from tests._input.test_preprocessing import NoisyTask
from tests.data.records_on_workers import EXAMPLES, go_on, parse, tally


@pytest.fixture
def files(tmp_path):
    return write_numbers(tmp_path / "data", [90, 5, 25])


def feed_of(data):
    return Feed(data, placement_of(None))


def read(feed, steps):
    batches = []

    def loop(iterator, count):
        batches.extend(batch.numpy().tolist() for batch in itertools.islice(iterator, count))
        return len(batches)

    feed.run(loop, steps)
    return batches


def resumed(feed, data):
    (other := feed_of(data)).set_state(json.loads(json.dumps(feed.get_state())))
    return other


def with_noise(records):
    numbers = tf.strings.to_number(records)
    return numbers + tf.random.uniform(tf.shape(numbers), 0, 0.9)


def one_with_noise(record):
    return with_noise(tf.ensure_shape(record, []))


@pytest.mark.sampled
@pytest.mark.parametrize(("repeat", "function"), [(True, with_noise), (False, one_with_noise)])
def test_an_unseeded_run_resumes_to_the_same_batches_and_draws(files, unseeded, repeat, function):
    data = RecordFiles(files, 50, function, shuffle=True, repeat=repeat)
    feed = feed_of(data)
    unbroken = resumed(feed, data)
    expected = [batch for _ in range(7) for batch in read(unbroken, 1)]
    batches = []
    for _ in range(7):
        batches += read(feed := resumed(feed, data), 1)
    assert batches == expected
    first, second = np.concatenate(batches)[: 2 * EXAMPLES].reshape(2, -1)
    assert sorted(first.astype(int)) == sorted(second.astype(int)) == [*range(EXAMPLES)]
    assert not np.array_equal(first.astype(int), second.astype(int))
    assert len({*(first % 1), *(second % 1)}) > 230
    assert read(feed_of(data), 1) != batches[:1]


@pytest.mark.thorough
@pytest.mark.parametrize("repeat", [False, True])
def test_a_random_preprocessor_resumes_exactly(files, tmp_path, unseeded, repeat):
    def as_pixels(records):
        numbers = parse_numbers(records)
        return tf.tile(tf.cast(numbers[:, None], tf.float32), [1, 4]), numbers % 3

    def train(folder, steps):
        task, data = NoisyTask(False), RecordFiles(files, 50, as_pixels, True, repeat)
        trainer = orbitlite.Trainer(task, task.optimizer, task.loss, data)
        with orbitlite.CheckpointManager(tmp_path / folder, trainer) as manager:
            manager.restore_or_initialize()
            while trainer.global_step < steps:
                trainer.train(1)
            manager.save()
        return task.get_weights()

    train("stopped", 1)
    shutil.copytree(tmp_path / "stopped", tmp_path / "unbroken")
    train("stopped", 4)
    np.testing.assert_equal(train("stopped", 7), train("unbroken", 7))


def test_a_pass_ends_in_its_own_order_and_the_next_has_the_new_one(files):
    feed = feed_of(RecordFiles(files, 50, parse_numbers, shuffle=True, repeat=True))
    (first,) = read(feed, 1)
    (rest,) = read(resumed(feed, RecordFiles(files, 80, parse_numbers, repeat=True)), 1)
    assert sorted(first + rest[:70]) == [*range(EXAMPLES)] and rest[70:] == [*range(10)]


@pytest.mark.thorough
def test_other_batch_sizes_and_replicas_use_every_example_once(files, tmp_path, strategy_of):
    for size, replicas, steps in [(7, 1, 3), (16, 4, 2), (9, 1, -1)]:
        data = RecordFiles(files, size, parse, shuffle=True)
        trainer = tally(data, strategy_of(replicas), accumulation_steps=1 + (replicas == 4))
        counts = go_on(tmp_path / "run", trainer, steps)
    assert counts == [1] * EXAMPLES


@pytest.mark.costly
def test_fit_evaluate_and_predict_agree_with_arrays(tmp_path, keras):
    x, y = np.random.default_rng(0).normal(size=(2, 20, 3)).astype("float32")

    def serialized(*rows):
        lists = (tf.train.Feature(float_list=tf.train.FloatList(value=row)) for row in rows)
        features = tf.train.Features(feature=dict(zip("xy", lists, strict=True)))
        return tf.train.Example(features=features).SerializeToString()

    def parse_examples(records):
        features = dict.fromkeys("xy", tf.io.FixedLenFeature([3], tf.float32))
        parsed = tf.io.parse_example(records, features)
        return parsed["x"], parsed["y"]

    path = write(tmp_path / "data", [*map(serialized, x, y)], compression="gzip")
    results = []
    for data in (RecordFiles(path, 8, parse_examples), ArraySource((x, y), 8)):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, None, True, "ones")])
        model.compile("sgd", "mse")
        history = orbitlite.fit(model, data, epochs=2, validation_data=data, verbose=0).history
        results.append([history, orbitlite.predict(model, data)])
    np.testing.assert_equal(*results)


def test_a_standard_trainer_resumes_within_a_pass(files, tmp_path):
    class Counting(orbitlite.StandardTrainer):
        def __init__(self, size):
            super().__init__(RecordFiles(files, size, parse_numbers, shuffle=True, repeat=True))
            self.counts, self.global_step = (
                tf.Variable([0] * EXAMPLES),
                tf.Variable(0, dtype="int64"),
            )

        def train_step(self, iterator):
            self.counts.assign_add(tf.reduce_sum(tf.one_hot(next(iterator), EXAMPLES, 1, 0), 0))
            self.global_step.assign_add(1)

    for size, steps in [(10, 5), (38, 5)]:
        trainer = Counting(size)
        state = {"counts": trainer.counts, "step": trainer.global_step}
        with orbitlite.CheckpointManager(tmp_path / "run", state) as manager:
            manager.track("input", trainer.checkpointed_input())
            manager.restore_or_initialize()
            trainer.train(tf.constant(steps))
            manager.save()
    assert trainer.counts.numpy().tolist() == [2] * EXAMPLES


def test_the_same_files_may_move_and_come_in_another_order(files, tmp_path):
    (first,) = read(feed := feed_of(RecordFiles(files, 92, parse_numbers)), 1)
    feed.prepare_to_save()
    paths = sorted(shutil.move(files, tmp_path / "moved").iterdir(), reverse=True)
    (rest,) = read(resumed(feed, RecordFiles(paths, 92, parse_numbers)), 1)
    assert first + rest == [*range(EXAMPLES)]


def test_other_files_are_named(files):
    position = feed_of(RecordFiles(files, 8, parse_numbers)).get_state()
    (files / "part-000").rename(files / "part-009")
    write(files / "part-001", [b"%8d" % 7] * 5)
    with pytest.raises(DataChanged) as caught:
        feed_of(RecordFiles(files, 8, parse_numbers)).source.check(position)
    assert caught.value.cause == "part-009 was added; part-000 was removed; part-001 was changed"


@pytest.mark.parametrize(
    "edit",
    [{"files": "?"}, {"pass": -1}, {"seed": None}, {"divisions": [{"weights": [0]}]}],
    ids=str,
)
def test_a_malformed_position_is_lost(files, edit):
    feed = feed_of(RecordFiles(files, 8, parse_numbers))
    with pytest.raises(PositionLost, match="malformed"):
        feed.source.check(feed.get_state() | edit)


def test_a_record_that_parse_fails_on_is_named(files):
    write(files / "part-001", [b"%8d" % 90, b"nonsense"], compression="gzip")
    trainer = tally(RecordFiles(files, 10, parse))
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="byte 24 of .*part-001(?s:.*)nonsense"
    ):
        trainer.train(-1)


def test_a_header_that_parse_fails_on_names_the_setting(tmp_path):
    path = write(tmp_path / "data.csv", [b"id", b"1"], "lines")
    with pytest.raises(tf.errors.InvalidArgumentError, match="'id'. If .* `header=True`"):
        orbitlite.predict(tf_keras.layers.Identity(), RecordFiles(path, 8, parse))


def test_a_damaged_file_raises_its_own_error_each_time(files):
    (files / "part-002").write_bytes((files / "part-002").read_bytes()[:-1])
    feed = feed_of(RecordFiles(files, 8, parse_numbers))
    for _ in range(2):
        with pytest.raises(tf.errors.DataLossError, match=r"^\S*part-002 is damaged at byte 576"):
            read(feed, 100)


def test_wrong_arguments_are_refused(files):
    for arguments in [{"batch_size": 0}, {"parse": {}}, {"seed": 0.5}, {"shuffle": 1000}]:
        with pytest.raises(ValueError, match=f"`{next(iter(arguments))}` is"):
            RecordFiles(files, **{"batch_size": 8, "parse": parse} | arguments)
    with pytest.raises(ValueError, match="without a function"):
        feed_of(lambda: RecordFiles(files, 8, parse))
    with pytest.raises(AttributeError, match="decode") as caught:
        feed_of(RecordFiles(files, 8, lambda records: records.decode()))
    assert "is traced" in caught.value.__notes__[0]


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_a_run_goes_on_with_other_workers_and_uses_every_example_once(files, tmp_path):
    def launch(workers, steps):
        launcher = [sys.executable, "-m", "orbitlite.launch", f"--num_workers={workers}", "--"]
        command = [sys.executable, "-m", "tests.data.records_on_workers", tmp_path, str(steps)]
        done = subprocess.run([*launcher, *command], capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
        return json.loads((tmp_path / "results.json").read_text())

    write(files / "part-002", [b"%200d" % n for n in range(95, EXAMPLES)], compression="gzip")
    write_numbers(tmp_path / "plain", [70, 20, 25, 5])
    write(tmp_path / "single", [b"0"])
    for workers, steps in [(2, 4), (3, 2)]:
        results = launch(workers, steps)
        assert results["single"][0] == sum(results["single"]) == 4 * (workers - 1)
        assert results["by file"] == [1] * EXAMPLES
        assert max(results["once"]) == 1 and np.ptp(results["repeated"]) <= 1 < max(
            results["repeated"]
        )
        assert results["rows"] == [*range(EXAMPLES)]
        assert results["mean"] == pytest.approx(np.mean(results["rows"]))
    assert go_on(tmp_path / "once", tally(RecordFiles(files, 5, parse)), -1) == [1] * EXAMPLES
    rest = 3 * EXAMPLES - sum(results["repeated"])
    data = RecordFiles(files, 1, parse, shuffle=True, repeat=True)
    assert go_on(tmp_path / "repeated", tally(data), rest) == [3] * EXAMPLES
