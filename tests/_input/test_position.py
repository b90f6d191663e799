"""A feed that is saved and restored at any point gives the batches that an unbroken one does."""

import os
import secrets

import numpy as np
import pytest
import tensorflow as tf

from orbitlite._input import iterators
from orbitlite._input.feed import Feed
from orbitlite._placement.placement import placement_of
from orbitlite.data import ArraySource

ROWS = np.arange(10)
SLICES = tf.data.Dataset.from_tensor_slices


def rows():
    return tf.data.Dataset.from_tensor_slices(ROWS)


def generated():
    spec = tf.TensorSpec([], tf.int64)
    return tf.data.Dataset.from_generator(lambda: ROWS, output_signature=spec)


def mixture(repeats=1, **options):
    parts = [rows().take(3), rows().skip(3).shuffle(7, options.get("seed")).repeat(repeats)]
    return tf.data.Dataset.sample_from_datasets(parts, **options)


def random():
    return tf.data.Dataset.random(rerandomize_each_iteration=True)


def jittered(row):
    return row + 10 * tf.random.uniform([], 0, 99, tf.int64)


def symbolic():
    options = tf.data.Options()
    options.experimental_symbolic_checkpoint = True
    return rows().shuffle(4, seed=1).with_options(options)


INPUTS = {
    "source": lambda: ArraySource(ROWS, 4, shuffle=True, repeat=True),
    "source_in_passes": lambda: ArraySource(ROWS, 5, shuffle=True),
    "repeat_then_batch": lambda: rows().shuffle(10, seed=1).repeat().batch(4).prefetch(2),
    "short_last_batch": lambda: rows().shuffle(10, seed=1).batch(4).repeat().prefetch(2),
    "two_shuffles": lambda: rows().shuffle(10, seed=1).shuffle(4, seed=2).batch(2).repeat(),
    "passes": lambda: rows().shuffle(10, seed=1).batch(4),
    "endless_shuffle_in_passes": lambda: rows().shuffle(10, seed=1).repeat().batch(4).take(3),
    "generator_in_passes": lambda: generated().shuffle(10, seed=1).batch(4),
    "dry_mixture": lambda: mixture().batch(4).repeat(),
    "unseeded": lambda: rows().shuffle(10).batch(4),
    "drawn_in_python": lambda: rows().shuffle(10, seed=secrets.randbelow(2**30)).batch(4),
    "random": lambda: tf.data.Dataset.zip(rows(), random()).map(tf.add).batch(4),
    "augmented": lambda: rows().shuffle(10).map(jittered).batch(4).repeat(),
    "fused": lambda: rows().apply(tf.data.experimental.shuffle_and_repeat(4, 1)).batch(4),
    "cached": lambda: rows().shuffle(10).cache().batch(4),
    "symbolic": lambda: symbolic().batch(4),
    "unordered": lambda: rows().shuffle(10).map(tf.square, 4, deterministic=False).batch(4),
    "datasets_as_rows": lambda: SLICES([rows().shuffle(10)]).flat_map(lambda d: d).batch(4),
    "opaque": lambda: tf.function(lambda: rows().shuffle(10).batch(4))(),
    "endless_mixture": lambda: mixture(repeats=-1, seed=1).batch(4),
    "function": lambda: lambda: rows().shuffle(10, seed=1).batch(4).repeat(),
}


def feed_of(data):
    feed = Feed(data, placement_of(None))
    feed.prepare_to_save()
    return feed


def take(feed):
    """Returns the next batch, or None at the end of a pass."""
    batches = []

    def loop(iterator, _):
        batches.extend(batch.numpy().tolist() for _, batch in zip(range(1), iterator, strict=False))
        return len(batches)

    return batches[0] if feed.run(loop, 1) else None


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.sampled
def test_a_feed_resumes_from_every_position(name, unseeded):
    tf.random.set_seed(None)
    feed, states, batches = feed_of(INPUTS[name]()), [], []
    for _ in range(16):
        states.append(feed.get_state())
        batches.append(take(feed))
    for start in range(9) if os.environ.get("ORBITLITE_TEST_ALL") else (2, 3, 4, 6):
        resumed = feed_of(INPUTS[name]())
        resumed.set_state(states[start])
        resumed.set_state(resumed.get_state())  # As a save right after a restore would.
        assert [take(resumed) for _ in range(8)] == batches[start : start + 8], start


def test_being_saved_does_not_change_the_order_of_a_dataset():
    plain = INPUTS["two_shuffles"]().take(12)
    feed, batches = feed_of(INPUTS["two_shuffles"]()), []
    for _ in range(12):
        feed.get_state()
        batches.append(take(feed))
    assert batches == [batch.numpy().tolist() for batch in plain]


def test_a_save_serializes_an_unseeded_shuffles_buffer_only_once(monkeypatch):
    tf.random.set_seed(None)
    take(feed := feed_of(tf.data.Dataset.range(999).shuffle(500).batch(2)))
    sizes, serialize = [], iterators.serialize

    def noted(iterator, **options):
        sizes.append(len(state := serialize(iterator, **options)))
        return state

    monkeypatch.setattr(iterators, "serialize", noted)
    feed.get_state()
    assert sum(size >= 500 for size in sizes) == 1


def test_tensorflow_alone_loses_a_shuffles_epoch_after_a_short_last_batch(tmp_path):
    options = tf.data.Options()
    options.autotune.enabled = False
    first, second = (
        iter(rows().shuffle(10, seed=1).batch(4).repeat().with_options(options)) for _ in range(2)
    )
    for _ in range(6):
        next(first)
    tf.train.Checkpoint(data=second).read(tf.train.Checkpoint(data=first).write(tmp_path / "a"))
    assert next(first).numpy().tolist() != next(second).numpy().tolist()


@pytest.mark.parametrize("name", ["source", "short_last_batch"])
def test_batches_read_ahead_do_not_advance_the_saved_position(name):
    feed, resumed = feed_of(INPUTS[name]()), feed_of(INPUTS[name]())
    take(feed)
    ahead = [batch.numpy().tolist() for batch in feed.look_ahead(4)]
    resumed.set_state(feed.get_state())
    assert [take(resumed) for _ in ahead] == ahead


@pytest.mark.parametrize("name", ["source_in_passes", "passes"])
def test_skipping_steps_continues_into_the_next_pass(name):
    feed, skipping = feed_of(INPUTS[name]()), feed_of(INPUTS[name]())
    batches = [batch for _ in range(12) if (batch := take(feed))]
    skipping.skip(7)
    assert take(skipping) == batches[7]


def test_an_array_source_seeks_to_any_cursor_and_resumes_at_another_batch_size():
    feed = feed_of(ArraySource(ROWS, 3, repeat=True))
    feed.set_state({**feed.get_state(), "cursor": 10**15 + 7})
    assert take(feed) == [7, 8, 9]
    wider = feed_of(ArraySource(ROWS, 4, repeat=True))
    wider.set_state(feed.get_state())
    assert take(wider) == [0, 1, 2, 3]
