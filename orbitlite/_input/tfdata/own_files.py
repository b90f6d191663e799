"""Deals the files of a `tf.data` pipeline out to workers, as `AutoShardPolicy.FILE` does."""

import re
from typing import Any

import tensorflow as tf

from orbitlite._input.tfdata import stages

_POLICY = tf.data.experimental.AutoShardPolicy
_READER = re.compile(r"TFRecord|TextLine|FixedLengthRecord|Csv|CSV")
_OPENERS = ("FlatMap", "Interleave", "ParallelInterleave")
# Sharding comes before these, so that a worker has the same files in every pass.
_KEEP_THE_LIST = ("Shuffle", "Repeat", "ShuffleAndRepeat", "Prefetch", "Options", "Cache")
_ENDLESS = 2**62  # As long as the range that `enumerate` zips to its input.
_REMEDY = "Use `AutoShardPolicy.DATA`, or `orbitlite.data.RecordFiles`, which divides any files."


def for_distribution(dataset: tf.data.Dataset, worker: tf.distribute.InputContext) -> Any:
    """Returns `dataset` with the choice between `FILE` and `DATA` made, for `tf.distribute` to cut.

    TensorFlow would shard the files, fail at a zipped stream of seeds, and then shard the batches
    of that result too, so that most examples were dropped.
    """
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy not in (_POLICY.AUTO, _POLICY.FILE):
        return dataset
    options = tf.data.Options()
    try:
        dataset = sharded(dataset, worker)
        options.experimental_distribute.auto_shard_policy = _POLICY.OFF
    except ValueError:
        if policy == _POLICY.FILE:
            raise
        options.experimental_distribute.auto_shard_policy = _POLICY.DATA
    with stages.device_of(dataset):
        return dataset.with_options(options)


def sharded(dataset: tf.data.Dataset, worker: tf.distribute.InputContext) -> tf.data.Dataset:
    """Keeps every n-th file for each of n workers. Raises ValueError if that cannot be done."""
    lists, workers = lists_in(dataset), worker.num_input_pipelines
    for count in (int(names.cardinality()) for names in lists):
        if 0 <= count < workers:
            raise ValueError(
                f"The dataset has `AutoShardPolicy.FILE`, and {count} files for {workers} workers. "
                + _REMEDY
            )
    ids = set(map(id, lists))

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        return stage.shard(workers, worker.input_pipeline_id) if id(stage) in ids else None

    return stages.rebuild(dataset, edit)


def lists_in(dataset: tf.data.Dataset) -> list[Any]:
    """Returns the stages that name the pipeline's files. Raises ValueError if it has other data."""
    lists, unseen = {}, [dataset]
    while unseen:
        inputs = stages.inputs_of(stage := unseen.pop())
        is_reader = any(map(_READER.match, stages.op_types_in(stage)))
        if is_reader and (stages.kind_of(stage) in _OPENERS or not inputs):
            names = inputs[0] if inputs else stage  # A `CsvDataset` can only be sharded by rows.
            while stages.kind_of(names) in _KEEP_THE_LIST:
                (names,) = stages.inputs_of(names)
            lists[id(names)] = names
        elif not inputs:
            raise ValueError(
                "The dataset has `AutoShardPolicy.FILE`, but not all of it comes from a reader of "
                f"files, such as `TFRecordDataset`. {_REMEDY}"
            )
        else:
            unseen += [each for each in inputs if len(inputs) == 1 or not _only_counts(each)]
    return [*lists.values()]


def _only_counts(dataset: tf.data.Dataset) -> bool:
    """Whether `dataset` is an endless stream of indices or random numbers beside the examples."""
    every, count = stages.walk(dataset), int(dataset.cardinality())
    sources = {stages.kind_of(stage) for stage in every if not stages.inputs_of(stage)}
    return sources <= {"Range", "Random"} and not -1 < count < _ENDLESS
