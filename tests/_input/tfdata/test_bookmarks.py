"""Bookmarks of a user's own step, of earlier releases, and malformed ones."""

import pytest
import tensorflow as tf

from orbitlite._input import iterators
from orbitlite._input.source import PassProgress, ReadOptions
from orbitlite._input.tfdata import old_positions
from orbitlite._input.tfdata.source import DatasetSource
from tests._input.tfdata.resumes import examples, feed_of, read

Dataset = tf.data.Dataset


@pytest.mark.parametrize("replicas", [None, 2])
def test_an_own_step_that_counts_nothing_keeps_its_place_at_other_batch_sizes(replicas):
    position, seen = None, []
    for size, steps in [(4, 2), (6, 1), (6, 1), (2, 10)]:
        data = Dataset.range(40).shuffle(40).batch(size, drop_remainder=True).prefetch(3)
        if replicas:
            strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
            data = strategy.experimental_distribute_dataset(data)
        source = DatasetSource(data, ReadOptions(for_own_step=True))
        source.prepare_to_save()
        if position:
            source.prepare_to_restore(position)
            source.check(position)
        iterator = source.open(position, None)
        for _ in range(steps):
            seen += tf.concat(tf.nest.flatten(next(iterator), True), 0).numpy().tolist()
        position = {"kind": source.identity, **source.position(PassProgress(iterator, None))}
    assert sorted(seen) == [*range(40)]


@pytest.mark.parametrize("is_hash_equal", [True, False])
def test_an_earlier_releases_position_goes_on_whether_or_not_its_hash_matches(is_hash_equal):
    def make():
        return Dataset.range(12).shuffle(12, seed=1).batch(3)

    next(iterator := iter(data := make()))
    bookmark = {"counts_at_start": [0], "counts": [2], "iterator": iterators.serialize(iterator)}
    bookmark |= {"seeds": [], "pipeline": old_positions.hash_of(data) if is_hash_equal else "0"}
    state = {"kind": "a dataset of global batches", "batches": 1, "is_exhausted": False}
    feed = feed_of(make(), state | {"bookmark": bookmark})
    assert read(feed, 1) == [next(iterator).numpy().tolist()]
    feed = feed_of(make(), feed.get_state())
    expected = [tf.concat(list(each), 0).numpy().tolist() for each in (iterator, data)]
    assert [examples(feed), examples(feed)] == expected


def test_the_hash_of_earlier_releases_is_as_they_computed_it():
    data = Dataset.from_tensor_slices([1, 2]).map(lambda i: i * 2).shuffle(2, seed=1).batch(2)
    assert old_positions.hash_of(data) == "66158128128b8cb9"


@pytest.mark.parametrize(
    "key, value",
    [
        ("offset", [0, -1, 0]),
        ("settings", [{"seed": "1"}]),
        ("orders", [[0, 1]]),
        ("description", {"stages": []}),
    ],
)
def test_a_malformed_bookmark_is_refused(key, value):
    feed = feed_of(Dataset.range(4).shuffle(4).batch(2))
    state = feed.get_state()
    with pytest.raises(TypeError, match=key):
        feed.set_state(state | {"bookmark": state["bookmark"] | {key: value}})


def test_validation_data_draws_alike_in_each_pass_and_process():
    def passes(seed):
        source = DatasetSource(Dataset.range(99).shuffle(99).take(9).batch(9), ReadOptions())
        source.use_seed(seed)
        return [next(source.open(None, None)).numpy().tolist() for _ in range(2)]

    first, second = passes(1)
    assert first == second == passes(1)[0] != passes(2)[0]


def test_a_machine_with_other_cores_keeps_the_cycle_of_an_interleave():
    def make(cycle_length=None):
        return Dataset.range(0, 99, 3).interleave(lambda i: Dataset.range(i, i + 3), cycle_length)

    feed = feed_of(make().batch(3))
    (cycle,) = feed.get_state()["bookmark"]["settings"]
    assert examples(feed) == [int(row) for row in make(**cycle)]
    there = feed_of(make(other := cycle["cycle_length"] + 1).batch(3))
    seen = examples(there, 2)
    assert seen + examples(feed_of(make().batch(5), there.get_state())) == [*map(int, make(other))]
