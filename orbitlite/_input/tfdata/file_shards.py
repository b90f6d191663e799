"""The source for a `tf.data` pipeline whose options ask for `AutoShardPolicy.FILE`.

`AutoShardPolicy.DATA` needs no code: each worker keeps its own rows of every global batch anyway.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._input import shards
from orbitlite._input.errors import PositionLost
from orbitlite._input.source import InputPosition, ReadOptions
from orbitlite._input.tfdata import choices, own_files, stages
from orbitlite._input.tfdata.bookmarks import bookmark_in
from orbitlite._input.tfdata.source import DatasetSource

_plain = tf.autograph.experimental.do_not_convert


class FileShardedSource(DatasetSource):
    """Reads only every n-th file on each of n workers, and cuts each batch into n steps' rows.

    That is what `tf.distribute` does. Its own op is not used, as that hides a pipeline's stages,
    and fails on those that seed its random ops. One worker reads it as any other pipeline.

    Earlier releases ignored the policy. A run that began in one goes on as it began: each worker
    reads all files, and keeps its own rows of each batch.
    """

    _worker: tf.distribute.InputContext | None = None

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        if not isinstance(data, tf.data.Dataset) or options.context or options.for_own_step:
            return False
        policy = data.options().experimental_distribute.auto_shard_policy
        return policy == tf.data.experimental.AutoShardPolicy.FILE

    @property
    def length(self) -> int | float | None:
        if self._worker is None or self._is_plain:
            return super().length
        return math.inf if self._whole.cardinality() == tf.data.INFINITE_CARDINALITY else None

    @property
    def identity(self) -> str:
        if self._worker is None or self._is_plain:
            return super().identity
        return f"a dataset that is sharded by file over {self._worker.num_input_pipelines} workers"

    def read_own_share(self, shard: tf.distribute.InputContext) -> None:
        self._worker, self.is_global, self.has_worker_batches = shard, False, True
        self._origin.workers, self._origin.is_split_later = shard.num_input_pipelines, True
        self._rebuild()

    def _resume(self, position: InputPosition) -> tf.data.Iterator:
        saved = bookmark_in(position)
        is_old = saved is not None and saved.description is None and self._is_begun(position, saved)
        settings = self._origin.chooser.own.settings
        is_unseeded = any(each.get("seed") == each.get("seed2") == 0 for each in settings)
        if self._worker is not None and is_old and is_unseeded:  # Its iterator lacks `_own_rows`.
            raise PositionLost(
                "it shuffles without a seed, and an earlier release ignored `AutoShardPolicy.FILE`",
                "use `AutoShardPolicy.DATA` until this pass over the data has ended",
            )
        return super()._resume(position)

    @functools.cached_property
    def _whole(self) -> tf.data.Dataset:
        whole = super()._whole
        if self._worker is None or self._is_plain:
            return whole
        return own_files.sharded(whole, self._worker)

    def _localized(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        if self._worker is None:
            return dataset
        return (_own_rows if self._is_plain else _in_parts)(dataset, self._worker)

    def _seed_picker(self, dataset: tf.data.Dataset) -> Callable[[Any], int]:
        if self._worker is None or self._is_plain:
            return super()._seed_picker(dataset)
        shared = set(map(id, stages.walk(*own_files.lists_in(dataset))))
        own = choices.derived(self.seed, -1 - self._worker.input_pipeline_id)
        return lambda stage: self.seed if id(stage) in shared else own


def _own_rows(dataset: tf.data.Dataset, worker: tf.distribute.InputContext) -> tf.data.Dataset:
    """Keeps of each batch the rows that this worker's replicas would take of a global one."""
    replicas, index = worker.num_replicas_in_sync, worker.input_pipeline_id
    is_spread = type(dataset.element_spec) is tuple

    def rows_of(*leaves: Nest) -> Nest:
        batch = leaves if is_spread else leaves[0]
        rows = tf.convert_to_tensor(shards.count_rows(batch))
        size = (rows + replicas - 1) // replicas * (replicas // worker.num_input_pipelines)
        return shards.between(batch, *(tf.minimum(n * size, rows) for n in (index, index + 1)))

    with stages.device_of(dataset):
        return dataset.map(_plain(rows_of))


def _in_parts(dataset: tf.data.Dataset, worker: tf.distribute.InputContext) -> tf.data.Dataset:
    """Cuts each batch into a part for each worker. Those of one step add up to a whole batch."""
    workers, is_spread = worker.num_input_pipelines, type(dataset.element_spec) is tuple

    def parts_of(*leaves: Nest) -> tf.data.Dataset:
        batch = leaves if is_spread else leaves[0]
        rows = tf.convert_to_tensor(shards.count_rows(batch))
        turns = (tf.range(workers) + worker.input_pipeline_id) % workers
        sizes = rows // workers + tf.cast(turns < rows % workers, tf.int32)
        spans = tf.stack([tf.cumsum(sizes, exclusive=True), tf.cumsum(sizes)], axis=1)
        parts = tf.data.Dataset.from_tensor_slices(tf.boolean_mask(spans, sizes > 0))
        return parts.map(_plain(lambda span: shards.between(batch, span[0], span[1])))

    with stages.device_of(dataset):
        return dataset.flat_map(_plain(parts_of)).prefetch(workers)
