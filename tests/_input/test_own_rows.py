"""A worker that reads only its own rows gives its replicas the shards of the whole batch."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import forked
from orbitlite._input import kinds, shards
from orbitlite._input.arrays import array_batches, lazy_arrays
from orbitlite._input.feed import Feed
from orbitlite._placement.placement import Placement
from orbitlite.data import ArraySource


def worker(index, count, replicas, static_shapes=False):
    """Returns the placement of one of `count` workers, which is all that a Feed sees of them."""
    placement = Placement(tf.distribute.get_strategy())
    placement.num_replicas, placement.static_shapes = count * replicas, static_shapes
    placement.local_replicas = range(index * replicas, (index + 1) * replicas)
    return placement


def real_rows(feed, steps):
    """Returns the rows of each step, local replica and accumulated batch, without padding."""
    found = []
    for _ in range(steps):
        for cut in feed.shards(feed.pull(feed.iterator), has_data=False):
            window = feed.window(cut)
            for shard in map(window.shard, range(window.size)):
                ids, ragged = shards.trimmed(shard).batch
                found.append((ids.numpy().tolist(), ragged.to_list(), len(shard.batch[0])))
    return found


@pytest.fixture
def ids(monkeypatch, tmp_path):
    monkeypatch.setattr(lazy_arrays, "CHUNK_BYTES", 8)
    np.save(tmp_path / "ids.npy", np.arange(23))
    return np.load(tmp_path / "ids.npy", mmap_mode="r")


def test_the_spans_of_all_workers_cover_a_batch_once():
    for total, count, replicas in itertools.product(range(1, 14), (2, 3), (1, 2)):
        taken = []
        for index in range(count):
            placement, rows = worker(index, count, replicas), tf.range(total)
            start, stop = shards.own_span(total, context := placement.input_context)
            own = shards.OwnRows.of(rows[start:stop], total)
            cut = [
                shards.split(own, r, count * replicas, context) for r in placement.local_replicas
            ]
            mine = [row for shard in cut for row in shard.batch.numpy().tolist()]
            assert stop - start == max(len(mine), 1)
            taken += mine
        assert taken == [*range(total)]


@pytest.mark.parametrize(
    ("index", "batch_size", "repeat", "window", "static_shapes"),
    [
        (0, 11, False, 1, False),
        (1, 9, True, 1, False),
        (1, 11, False, 2, True),
        (2, 7, False, 2, False),
    ],
)
def test_replicas_get_the_shards_of_the_whole_batch(
    ids, index, batch_size, repeat, window, static_shapes
):
    ragged = tf.ragged.range(np.arange(23) % 3)
    data = ArraySource((ids, ragged), batch_size, shuffle=True, seed=1, repeat=repeat)
    placement = worker(index, 3, 2, static_shapes)
    (staged := kinds.source_of(data, placement)).add_stage(lambda dataset: dataset)
    own, whole = (Feed(each, placement, window) for each in (data, staged))
    assert [isinstance(x.element_spec, shards.OwnRows) for x in (own, whole)] == [True, False]
    assert own.fixed_rows() == whole.fixed_rows()
    assert real_rows(own, 4 // window) == real_rows(whole, 4 // window)
    largest = Feed(data, placement).largest_shard()
    assert len(largest.batch[0]) == int(largest.rows) == -(-batch_size // 6)


def test_a_worker_reads_no_row_of_another(monkeypatch, ids):
    def read(array, rows):
        seen.extend(rows.tolist())
        return array[rows]

    seen, feed = [], Feed(ArraySource(ids, 12), worker(1, 3, 2))
    monkeypatch.setattr(lazy_arrays, "read", read)
    assert len([*feed.iterator]) == 2
    assert sorted(seen) == [4, 5, 6, 7, 16, 17, 18, 19]


def test_a_stage_sees_whole_batches(ids):
    source = kinds.source_of(ArraySource(ids, 12), placement := worker(0, 2, 1))
    source.add_stage(lambda dataset: dataset.map(lambda batch: batch - tf.reduce_max(batch)))
    feed = Feed(source, placement)
    ((shard,),) = feed.shards(feed.pull(feed.iterator), has_data=True)
    assert shard.batch.numpy().tolist() == [-11, -10, -9, -8, -7, -6]


def _fit_both_ways(send, folder):
    """Sends the results of each kind of run on whole batches, and then on own rows."""
    import tf_keras

    import orbitlite
    from tests._keras import models

    strategy = orbitlite.distribute.get_strategy("multi_worker_mirrored", connect_timeout=120)

    def with_own_function():
        class Own(tf_keras.Sequential):
            def make_train_function(self, force=False):
                return super().make_train_function(force)

        model = Own([tf_keras.Input((4,)), tf_keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return models.seeded(model)

    def run(build, x, **options):
        with strategy.scope():
            model = build()
        settings = {"class_weight": {0: 2.0}, "validation_split": 0.1, "verbose": 0}
        options = orbitlite.TrainerOptions(**options)
        history = orbitlite.fit(model, x, models.CLASSES, 8, 2, options=options, **settings)
        return history.history, orbitlite.predict(model, x, strategy=strategy, batch_size=9)

    path = folder / f"{strategy.cluster_resolver.task_id}.npy"
    np.save(path, models.X)
    dropping = functools.partial(models.classifier, tf_keras, tf_keras.layers.Dropout(0.3))
    for x in (models.X, np.load(path, mmap_mode="r")):
        plans = [{}, {"accumulation_steps": 2, "plan": "xla_step"}]
        send([run(with_own_function, x), *(run(dropping, x, **each) for each in plans)])
        lazy_arrays.CHUNK_BYTES, array_batches._MAX_BYTES_COPIED = 50, 0


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_two_workers_get_the_numbers_that_whole_batches_give(tmp_path):
    with forked.job(_fit_both_ways, tmp_path, num_workers=2) as workers:
        for whole, own in [(each.receive(), each.receive()) for each in workers]:
            np.testing.assert_equal(own, whole)
