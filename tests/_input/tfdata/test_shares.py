"""Workers agree on the order that they rely on, and draw on their own after a `shard`."""

import concurrent.futures
import secrets
import threading

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.data.ops import from_generator_op

from orbitlite._input.errors import DataChanged, PositionLost
from orbitlite._input.source import PassProgress, ReadOptions
from orbitlite._input.tfdata.source import DatasetSource
from orbitlite._placement.workers import Workers

Dataset = tf.data.Dataset
ORDERS = {
    "unseeded": lambda: Dataset.range(40).shuffle(40),
    "once": lambda: Dataset.range(40).shuffle(40, reshuffle_each_iteration=False),
    "drawn seed": lambda: Dataset.range(40).shuffle(40, secrets.randbelow(2**30)),
    "permuted": lambda: Dataset.from_tensor_slices(np.random.default_rng().permutation(40)),
    "in a function": lambda: Dataset.range(1).flat_map(lambda _: Dataset.range(40).shuffle(40)),
}


def source_of(data, worker=None, workers=2):
    context = None if worker is None else tf.distribute.InputContext(workers, worker, workers)
    return DatasetSource(data, ReadOptions(context))


def synchronized(sources):
    """Has each source read one pass, as a worker of one job."""
    barrier, values = threading.Barrier(len(sources), timeout=60), [None] * len(sources)

    def work(index):
        def exchange(value):
            values[index] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        sources[index].synchronize(Workers(index, len(sources), exchange))

    with concurrent.futures.ThreadPoolExecutor(len(sources)) as pool:
        list(pool.map(work, range(len(sources))))
    return [np.concatenate(list(source.open(None, None))).tolist() for source in sources]


@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.sampled
def test_workers_read_the_same_global_batches_and_disjoint_shards(name):
    first, second = synchronized([source_of(ORDERS[name]().batch(4)) for _ in range(2)])
    assert first == second != sorted(first)
    shares = [source_of(ORDERS[name]().shard(2, i).batch(4), i) for i in range(2)]
    first, second = synchronized(shares)
    assert sorted(first + second) == [*range(40)]


def test_shares_are_shuffled_differently():
    shares = [source_of(Dataset.range(40).shard(2, i).shuffle(20).batch(4), i) for i in range(2)]
    first, second = synchronized(shares)
    assert [row + 1 for row in first] != second


def test_a_dataset_function_takes_other_workers_only_between_passes():
    def share(workers, rows=24):
        return source_of(Dataset.range(rows).shard(workers, 0).batch(12 // workers), 0, workers)

    def position(batches):
        source = share(2)
        source.prepare_to_save()
        next(iterator := source.open(None, None))
        progress = PassProgress(iterator, batches, has_ended=not batches)
        return {"kind": source.identity, "batches": batches, **source.position(progress)}

    share(3).check(position(0))
    with pytest.raises(PositionLost, match=r"on 2 workers .* on 3 workers.*RecordFiles"):
        share(3).check(position(1))
    with pytest.raises(DataChanged, match="`range`, has other arguments"):
        share(3, rows=36).check(position(0))


@pytest.mark.thorough
def test_a_dataset_that_no_graph_can_describe_is_refused():
    functions, spec = [lambda state: state] * 3, tf.TensorSpec([], tf.int32)
    counting = from_generator_op._GeneratorDataset(0, *functions, spec)
    variant = tf.data.experimental.to_variant(counting.shuffle(4).take(8).batch(2))
    hidden = tf.data.experimental.from_variant(variant, tf.TensorSpec([None], tf.int32))
    with pytest.raises(ValueError, match="cannot be serialized"):
        synchronized([source_of(hidden) for _ in range(2)])
