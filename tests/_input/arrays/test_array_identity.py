"""Arrays that a run resumes on are the saved ones, or the run is told how they differ."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import orbitlite
from orbitlite._compat import seeds
from orbitlite._input import conversion
from orbitlite._input.arrays import array_digests, lazy_arrays
from orbitlite._input.arrays.source import InMemorySource
from orbitlite._input.errors import DataChanged, PositionLost
from orbitlite._input.feed import Feed
from orbitlite._input.source import PassProgress, ReadOptions
from orbitlite._keras import inputs
from orbitlite._placement.placement import placement_of
from orbitlite._placement.workers import Workers
from orbitlite.data import ArraySource
from tests._keras import models

ROWS = np.arange(12)
X = np.arange(24, dtype="float32").reshape(12, 2)
KINDS = {
    "floats": lambda rows: rows[:, None] * [1.0, 2.0],
    "booleans": lambda rows: rows[:, None] & [1, 2, 4, 8] > 0,
    "unicode": lambda rows: np.array([f"é{row}" for row in rows]),
    "objects": lambda rows: np.array([f"é{row}" for row in rows], object),
    "table": lambda rows: pd.DataFrame({"a": rows, "b": rows / 2}),
    "ragged": lambda rows: tf.ragged.constant([[[1] * row, [2]] for row in rows.tolist()]),
    "sparse": lambda rows: conversion.to_array(scipy.sparse.eye(13, format="csr")[rows]),
}


def source_of(arrays, batch_size=4, **settings):
    return InMemorySource(ArraySource(arrays, batch_size, **settings), ReadOptions())


def saved(source, batches=1):
    return {**source.position(PassProgress(batches=batches)), "kind": source.identity}


def take(feed, steps):
    """Returns the examples of the next `steps` batches, or of fewer if the pass ends."""

    def read(iterator, steps):
        batches = [batch for _, batch in zip(range(steps), iterator, strict=False)]
        taken.extend(row for batch in batches for row in batch.numpy().tolist())
        return len(batches)

    taken = []
    feed.run(read, steps)
    return taken


def feed_of(batch_size=4, state=None, rows=ROWS, **settings):
    feed = Feed(ArraySource(rows, batch_size, **settings), placement_of(None))
    if state:
        feed.set_state(state)
    return feed


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_array_is_known_by_its_values_and_their_order(monkeypatch, kind):
    make = KINDS[kind]
    position = saved(source_of(make(ROWS)))
    monkeypatch.setattr(lazy_arrays, "CHUNK_BYTES", 40)
    source_of(make(ROWS), batch_size=5, shuffle=True).check(position)
    with pytest.raises(DataChanged, match="`arrays` has other values"):
        source_of(make(np.where(ROWS == 7, 12, ROWS))).check(position)
    moved = array_digests.moved_rows(position["digest"], source_of(make(ROWS[::-1])).data.digest)
    assert moved.tolist() == ROWS[::-1].tolist()


def test_a_digest_is_the_same_in_every_process_and_release():
    source = source_of({name: make(ROWS) for name, make in KINDS.items()})
    assert source.data.digest["rows"] == "49fff30a9c28306a"


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((X[:9], ROWS[:9]), "it had 12 examples and now has 9"),
        ((X[:, :1], ROWS), "a row of `arrays[0]` had the shape (2,) and now has (1,)"),
        ((X, ROWS / 1), "`arrays[1]` was int64 and is now float64"),
        ((X, ROWS[::-1]), "`arrays[1]` has other values"),  # Each row has another label.
        ((X + 1, ROWS + 1), "`arrays[0]` and `arrays[1]` have other values"),
        ({"x": X}, "it had the arrays `arrays[0]` and `arrays[1]` and now has `arrays['x']`"),
    ],
)
@pytest.mark.parametrize("batches", [1, 3])
def test_other_arrays_are_named(arrays, cause, batches):
    with pytest.raises(DataChanged) as caught:
        source_of(arrays).check(saved(source_of((X, ROWS)), batches))
    assert caught.value.cause == cause


@pytest.mark.parametrize("settings", [{}, {"shuffle": True, "seed": 1, "repeat": True}], ids=str)
def test_an_epoch_ends_in_its_own_order_if_each_start_shuffles_the_arrays(settings):
    values, used, state = np.minimum(ROWS, 9), [], None  # Some rows are equal.
    for seed in range(3):
        rows = np.random.default_rng(seed).permutation(values)
        used += take(feed := feed_of(4, state, rows, **settings), 1)
        state = feed.get_state()
    first = np.random.default_rng(0).permutation(values)
    assert used == take(feed_of(rows=first, **settings), 3)
    second_epoch = ArraySource(rows, 12, **settings).dataset(12).take(1).get_single_element()
    assert (take(feed, 3) or take(feed, 3)) == second_epoch.numpy().tolist()


def test_the_order_of_very_many_rows_may_change_only_between_two_passes(monkeypatch):
    monkeypatch.setattr(array_digests, "_MAX_ROWS_SORTED", 11)
    source_of(ROWS[::-1]).check(saved(source_of(ROWS), batches=3))
    with pytest.raises(PositionLost, match="same rows in another order.*sklearn.utils.shuffle"):
        source_of(ROWS[::-1]).check(saved(source_of(ROWS)))


@pytest.mark.parametrize("kind", KINDS)
def test_workers_with_other_arrays_are_refused(kind):
    def join(rows):
        workers = Workers(0, 2, lambda value: sent.append(value) or [sent[0], value])
        source_of(KINDS[kind](rows)).synchronize(workers)

    sent = []
    join(ROWS)
    join(ROWS)
    with pytest.raises(ValueError, match="arrays differ among the workers"):
        join(ROWS[::-1])


def test_a_position_without_a_digest_is_compared_by_length_alone():
    position = saved(source_of(X))
    del position["digest"]
    source_of(X + 1).check(position)
    with pytest.raises(DataChanged, match="of 12 examples and is now an ArraySource of 9"):
        source_of(X[:9]).check(position)


def test_only_a_run_that_is_saved_hashes_its_arrays_and_only_once(monkeypatch):
    calls = []
    monkeypatch.setattr(array_digests, "digest_of", lambda arrays: calls.append(arrays) or {})
    feed = feed_of()
    assert take(feed, 9) == take(feed, 9) and not calls
    feed.prepare_to_save()
    assert feed.get_state() == feed.get_state() and len(calls) == 1


def test_of_a_huge_memory_map_only_a_sample_is_read(monkeypatch, tmp_path):
    monkeypatch.setattr(lazy_arrays, "CHUNK_BYTES", 100)
    monkeypatch.setattr(array_digests, "_MAX_BYTES_READ", 4000)
    monkeypatch.setattr(array_digests, "_BLOCK_BYTES", 16)
    values = np.arange(5000)
    np.save(tmp_path / "x.npy", values)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r+")
    in_memory, position = saved(source_of(values)), saved(source_of(mapped))
    source_of(values).check(position)
    mapped[5] = values[5] = -1  # Between two blocks.
    source_of(mapped).check(in_memory)
    with pytest.raises(DataChanged):
        source_of(values).check(in_memory)
    mapped[2500:2525] = -1  # As when a file of fixed size gets one more day of 200.
    with pytest.raises(DataChanged):
        source_of(mapped).check(position)


def test_in_fit_weights_are_a_setting_and_labels_are_data(keras):
    def source(y=ROWS % 3, weights=None, **how):
        data = X, y, weights
        return inputs.input_of(model, data, inputs.Batching(**how), placement_of(None)).source

    model = models.classifier(keras)
    position = saved(source(batch_size=4))
    source(weights=ROWS, class_weight={0: 2.0}).check(position)
    with pytest.raises(DataChanged, match="`y` has other values"):
        source(y=ROWS % 2).check(position)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"shuffle": True, "seed": 1}, {"shuffle": True, "seed": 2, "repeat": True}),
        ({"shuffle": True, "seed": 1, "repeat": True}, {}),
        ({}, {"shuffle": True, "seed": 2}),
    ],
)
def test_an_epoch_ends_in_its_own_order_whatever_the_program_now_asks_for(before, after):
    feed = feed_of(**before)
    take(feed, 1)
    resumed = feed_of(2, feed.get_state(), **after)
    rest = take(resumed, 1)
    resumed = feed_of(2, resumed.get_state(), **after)
    assert rest + take(resumed, 3) == take(feed, 2)
    second_epoch = ArraySource(ROWS, 12, **after).dataset(12).take(1).get_single_element()
    assert (take(resumed, 6) or take(resumed, 6)) == second_epoch.numpy().tolist()


@pytest.mark.parametrize(
    ("used", "batch_size", "left"), [(2, 1, 4), (2, 8, 1), (1, 5, 2), (3, 1, 0)]
)
def test_the_steps_left_follow_a_new_batch_size(used, batch_size, left):
    feed = feed_of()
    first = take(feed, used)
    resumed = feed_of(batch_size, feed.get_state())
    resumed.resume()
    assert resumed.steps_left() == left
    assert first + take(resumed, left) == ROWS.tolist()


@pytest.mark.thorough
def test_a_pipeline_on_a_source_keeps_its_order_on_other_workers_or_stops(monkeypatch, unseeded):
    def feed(has_peers, state=None, seed=None):
        monkeypatch.setattr(seeds, "has_peers", lambda: has_peers)
        made = Feed(ArraySource(ROWS, 4, shuffle=True, seed=seed).dataset(), placement_of(None))
        made.prepare_to_save()
        if state:
            made.set_state(state)
            made.resume()
        return made

    first = take(among_peers := feed(True), 1)
    assert sorted(first + take(feed(False, among_peers.get_state()), 2)) == ROWS.tolist()
    first, state = take(alone := feed(False), 1), alone.get_state()
    (seed,) = state["bookmark"]["seeds"]
    with pytest.raises(orbitlite.CheckpointError, match=f"give that `seed={seed}`"):
        feed(True, state)
    assert sorted(first + take(feed(True, state, seed), 2)) == ROWS.tolist()


def test_an_unseeded_source_takes_the_global_seed_or_else_that_of_the_run():
    def seed_of(**settings):
        data = ArraySource(ROWS, 4, shuffle=True, **settings)
        InMemorySource(data, ReadOptions(seed=5)).synchronize(placement_of(None).workers)
        return data.seed

    tf.random.set_seed(None)
    assert (seed_of(), seed_of(seed=6)) == (5, 6)
    tf.random.set_seed(7)
    assert seed_of() == 7
