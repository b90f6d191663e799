"""Hugging Face datasets, Grain and plain iterables give the batches that iterating them does."""

import collections
import gc
import json
import os
import random
import signal
import weakref

os.environ["HF_DATASETS_OFFLINE"] = os.environ["HF_HUB_OFFLINE"] = "1"

import datasets
import grain
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite._base import host_state
from orbitlite._input.feed import Feed
from orbitlite._placement.placement import placement_of
from orbitlite.checkpoint import _migrate
from orbitlite.data import ArraySource, Batches
from tests._keras import models
from tests._keras.models import CLASSES, X

ROWS = 39  # In pairs, more batches than are sampled.
ONE_BY_ONE = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
reads = collections.Counter()


def read(example):
    reads["rows"] += np.size(example["id"])
    return example


def table(rows=ROWS):
    return datasets.Dataset.from_dict({"id": range(rows)})


def stream(rows=ROWS):
    return table(rows).to_iterable_dataset(num_shards=3).map(read)


def grains(rows=ROWS):
    return grain.MapDataset.range(rows).map(lambda i: read({"id": i}))


def loader(rows=ROWS, seed=1):
    sampler = grain.samplers.IndexSampler(rows, shuffle=True, num_epochs=1, seed=seed)
    return grain.DataLoader(
        data_source=grain.sources.RangeDataSource(0, rows, 1),
        sampler=sampler,
        operations=[Named(), grain.transforms.Batch(2)],
        read_options=ONE_BY_ONE,
    )


class Named(grain.transforms.Map):
    def map(self, element):
        return read({"id": element})


def generate(rows=ROWS):
    return (read({"id": np.arange(rows)[i : i + 2]}) for i in range(0, rows, 2))


class Again:
    def __iter__(self):
        return generate()


class Drawing:
    """Goes on from where it is, with a state that JSON alone would spoil."""

    def __init__(self, rows=ROWS):
        self.rows, self.left, self.random = rows, rows // 2, random.Random(0)

    def __iter__(self):
        while self.left:
            self.left -= 1
            yield read({"id": [self.random.randrange(99), self.random.randrange(99)]})
        self.left = self.rows // 2

    def state_dict(self):
        return {0: np.array([self.left]), "random": self.random.getstate()}

    def load_state_dict(self, state):
        self.left = int(state[0][0])
        self.random.setstate(state["random"])


SEEKING = {
    "table": lambda rows=ROWS: Batches(table(rows).shuffle(seed=1).batch(2), read),
    "stream": lambda rows=ROWS: stream(rows).batch(2),
    "grain": lambda rows=ROWS: grains(rows).shuffle(1).batch(2).to_iter_dataset(ONE_BY_ONE),
    "loader": loader,
    "list": lambda rows=ROWS: Batches(list(generate(rows)), read),
    "own": Drawing,
}
OTHERS = {
    "shuffle_buffer": lambda: stream().shuffle(seed=1, buffer_size=8).batch(2),
    "grain_iterator": lambda: iter(SEEKING["grain"]()),
    "generator": generate,
    "generator_function": lambda: generate,
}


def feed_of(data, window=1):
    feed = Feed(data, placement_of(None), window)
    feed.prepare_to_save()
    return feed


def take(feed, steps):
    """Returns the batches of that many steps, or of fewer at the end of a pass."""
    batches, size = [], feed.window_size

    def loop(iterator, steps):
        new = [
            b["id"].numpy().tolist() for _, b in zip(range(steps * size), iterator, strict=False)
        ]
        batches.extend(new)
        return -(-len(new) // size)

    feed.run(loop, steps)
    return batches


def stored(feed):
    """Returns the feed's state as a checkpoint gives it back."""
    text = json.dumps(host_state.encode(feed.get_state(), "input", tensors := {}))
    return host_state.decode(json.loads(text), lambda key, _: tensors[key])


def ids(source):
    return [np.asarray(batch["id"]).tolist() for batch in source]


@pytest.mark.parametrize("name", ["stream", "loader", "list", "own", *OTHERS])
def test_a_source_resumes_within_a_pass_at_its_end_and_in_the_next(name, caplog):
    make, loops = {**SEEKING, **OTHERS}[name], [7, 3, 1, 2, 2]
    feed, states, batches = feed_of(make(), 2), [], []
    for steps in loops:
        if steps == 3:
            feed.look_ahead(5)  # To the end of the pass.
        states.append(stored(feed))
        batches.append(take(feed, steps))
    for start, state in enumerate(states[1:], 1):
        resumed = feed_of(make(), 2)
        resumed.set_state(state)
        resumed.set_state(stored(resumed))  # As a save right after a restore would.
        assert [take(resumed, steps) for steps in loops[start:]] == batches[start:], start
    assert not caplog.text


@pytest.mark.parametrize("name", SEEKING)
def test_a_source_with_a_position_is_not_read_again(name):
    feed, resumed = feed_of(SEEKING[name](60)), feed_of(SEEKING[name](60))
    take(feed, 25)
    ahead = ids(feed.look_ahead(3))
    resumed.set_state(stored(feed))
    reads.clear()
    assert take(resumed, 3) == ahead
    assert 6 <= reads["rows"] < 50  # Of which 50 were used before.


def test_each_pass_of_a_stream_is_its_next_epoch():
    source, feed = OTHERS["shuffle_buffer"](), feed_of(OTHERS["shuffle_buffer"]())
    passes = [take(feed, 99) for _ in range(2)]
    assert passes[0] == ids(source) != passes[1]
    source.set_epoch(1)
    assert passes[1] == ids(source)


@pytest.mark.parametrize("name", ["stream", "own"])
def test_a_python_source_seeks_backwards_for_a_rollback(name):
    feed = feed_of(SEEKING[name]())
    start, first, middle, second = stored(feed), take(feed, 5), stored(feed), take(feed, 5)
    feed.set_state(middle)
    feed.skip(2)
    assert take(feed, 3) == second[2:]
    feed.set_state(start)
    assert take(feed, 5) == first


def test_a_python_source_that_was_saved_as_a_dataset_resumes_by_count():
    feed = feed_of(Again())
    bookmark = {"counts_at_start": [], "counts": [], "iterator": None}
    kind = "a dataset of global batches"
    state = {"kind": kind, "batches": 3, "is_exhausted": False, "bookmark": bookmark}
    feed.set_state(_migrate.upgrade_state(feed, state, {"epochs": {"passes": 2}}))
    assert take(feed, 1) == [[6, 7]] and feed.get_state()["bookmark"]["pass"] == 2


def test_batches_keep_their_structure_and_do_not_share_a_buffer():
    def batches(buffer):
        for i in range(1, 4):
            buffer[:] = i
            ragged, sparse = tf.ragged.range([i, 1]), tf.sparse.from_dense([[i], [0]])
            yield [{"text": ["a", "bé"], "rows": [[0.5] * i] * 2}, None, (buffer, ragged, sparse)]

    feed = feed_of(batches(np.zeros(2)))
    assert feed.element_spec[0]["rows"] == tf.TensorSpec([None, None], tf.float32)
    x, y, (buffer, ragged, sparse) = feed.look_ahead(2)[1]
    assert x["text"].numpy().tolist() == [b"a", "bé".encode()] and y is None
    assert buffer.numpy().tolist() == [2, 2] and ragged.to_list() == [[0, 1], [0]]
    assert sparse.values.numpy().tolist() == [2]


def late_change():
    return ({"id": np.zeros((2, 3 if i < 17 else 4))} for i in range(18))


def test_an_axis_that_varies_late_is_relaxed_unless_the_spec_was_given():
    feed = feed_of(late_change())
    assert len(take(feed, 18)) == 17 and not feed.is_exhausted
    assert feed.element_spec["id"].shape == [None, None]
    resumed = feed_of(Batches(late_change))
    resumed.set_state(feed.get_state())
    for each in (feed, resumed):
        assert take(each, 1) + take(each, 1) == [[[0] * 4] * 2]
    spec = {"id": tf.TensorSpec([None, 3], tf.int32)}
    with pytest.raises(ValueError, match=r"\(2, 4\).*\(None, 3\).*element_spec="):
        take(feed_of(Batches(late_change, element_spec=spec)), 18)


def test_an_axis_that_varies_late_raises_where_each_worker_has_its_own_source(monkeypatch):
    placement, context = placement_of(None), tf.distribute.InputContext(num_input_pipelines=2)
    monkeypatch.setattr(type(placement), "input_context", context)
    with pytest.raises(ValueError, match=r"\(2, 4\).*\(None, 3\).*element_spec="):
        take(Feed(lambda input_context: late_change(), placement), 18)


@pytest.mark.parametrize(
    "data, message",
    [
        (table, "gives single examples"),
        (lambda: grains().map(lambda row: {**row, "x": X[0]}), "gives single examples"),
        (lambda: [{"id": [[1], [2, 3]]}], r"`batch\['id'\]` has rows of different lengths"),
        (lambda: [{"id": [1], "image": object()}], "not numbers or strings"),
        (lambda: [{"a": [1]}, {"b": [1]}], "not of one kind"),
        (lambda: [X, CLASSES], "A list of bare arrays"),
        (lambda: iter([]), "has no batch"),
        (lambda: Batches(3), "`source` is 3"),
        (lambda: Batches([X], "labels"), "`transform` is 'labels'"),
        (lambda: Batches([X], element_spec=(None, 4)), "`element_spec` is"),
    ],
)
def test_python_data_that_gives_no_valid_batches_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        feed_of(data())


def test_a_feed_does_not_keep_its_source_alive():
    source = Again()
    take(feed_of(source), 1)
    source = weakref.ref(source)
    gc.collect()
    assert source() is None


def examples():
    return datasets.Dataset.from_dict({"x": X.tolist(), "label": CLASSES.tolist()})


def labelled(source):
    return Batches(source, lambda batch: (batch["x"], batch["label"]))


def test_a_python_sources_error_keeps_its_type_and_leaves_whole_steps():
    def failing():
        yield from [(X, CLASSES)] * 17
        raise KeyError("no such file")

    model = models.classifier(tf_keras)
    loss = tf_keras.losses.get(model.loss)
    trainer = orbitlite.Trainer(model, tf_keras.optimizers.SGD(), loss, failing())
    with pytest.raises(KeyError, match="no such file"):
        trainer.train(20)
    assert int(trainer.global_step) == 17
    with pytest.raises(KeyError, match="no such file"):
        orbitlite.predict(model, failing())


def test_evaluating_and_predicting_a_python_source_equals_arrays():
    model = models.classifier(keras)
    loss, rows = keras.losses.get(model.loss), list(zip(X, CLASSES, strict=True))
    expected = orbitlite.Evaluator(model, loss, ArraySource((X, CLASSES), 8)).evaluate()
    evaluator = orbitlite.Evaluator(model, loss, grain.MapDataset.source(rows).batch(8))
    evaluator.evaluate(2)
    assert evaluator.evaluate() == evaluator.evaluate() == expected
    outputs = orbitlite.predict(model, labelled(examples().batch(8)))
    np.testing.assert_array_equal(outputs, orbitlite.predict(model, X, batch_size=8))
    with pytest.raises(ValueError, match="repeats for ever"):
        orbitlite.predict(model, grain.MapDataset.source(rows).repeat().batch(8))


def test_fit_on_a_stream_resumes_to_the_bits_of_a_dataset_of_its_batches(tmp_path):
    def source():
        return examples().to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=6).batch(8)

    def run(data, signal_at=None, **settings):
        def hear(batch, logs):
            loops.append(None)
            if len(loops) == signal_at:
                os.kill(os.getpid(), signal.SIGTERM)

        model, loops = models.classifier(tf_keras), []
        settings |= {"callbacks": [tf_keras.callbacks.LambdaCallback(on_train_batch_end=hear)]}
        settings |= {"steps_per_loop": 2, "class_weight": {0: 1.0, 1: 2.0, 2: 0.5}, "verbose": 0}
        orbitlite.fit(model, data, epochs=2, **settings)
        return model

    both_epochs, plain = [], source()
    for epoch in range(2):
        plain.set_epoch(epoch)
        both_epochs += [(np.float32(batch["x"]), np.int64(batch["label"])) for batch in plain]
    whole = tf.data.Dataset.from_generator(
        lambda: both_epochs,
        output_signature=(tf.TensorSpec([None, X.shape[1]]), tf.TensorSpec([None], tf.int64)),
    )
    expected = run(whole, steps_per_epoch=5)
    with pytest.raises(orbitlite.Preempted):
        run(labelled(source()), signal_at=4, model_dir=tmp_path)
    validation = labelled(examples().batch(8))
    model = run(labelled(source()), model_dir=tmp_path, validation_data=validation)
    models.assert_same_weights(model, expected, 0)
    assert "val_loss" in model.history.history


def test_dict_batches_of_varying_length_train_on_replicas_as_in_a_dataset():
    class Tagger(orbitlite.Trainer):
        def compute_loss(self, batch, training):
            return tf.square(self.model(batch["tokens"]) - 1), None

    def trainer(data):
        with strategy.scope():
            start = tf_keras.initializers.RandomNormal(seed=1)
            model = tf_keras.Sequential([tf_keras.layers.Embedding(9, 2, start)])
            optimizer = tf_keras.optimizers.SGD(0.1)
        return Tagger(model, optimizer, None, data, strategy=strategy)

    strategy = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    source = grain.MapDataset.range(5).map(lambda i: {"tokens": np.full((3 + i % 2, 1 + i), i)})
    expected = trainer(
        tf.data.Dataset.range(5).map(lambda i: {"tokens": tf.fill((3 + i % 2, 1 + i), i)})
    )
    expected.train(-1)
    (ours := trainer(source)).train(-1)
    np.testing.assert_array_equal(ours.model.get_weights(), expected.model.get_weights())


def test_fit_reads_a_list_as_batches_when_y_is_none():
    batches, model = [(X[:20], CLASSES[:20]), (X[20:], CLASSES[20:])], models.classifier(tf_keras)
    history = orbitlite.fit(model, batches, validation_data=batches, verbose=0).history
    assert int(model.optimizer.iterations) == 2 and "val_loss" in history
