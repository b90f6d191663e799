"""The gradient cache of a mesh, where all shapes are static and rows are placed while tracing.

A mesh is one replica, so only a step of several batches or micro-batches needs this. Its shards
have no padding, since a step that couples examples does not tolerate any.
"""

import dataclasses
import itertools

import numpy as np
import tensorflow as tf

from orbitlite._engine.backward import Backward
from orbitlite._engine.coupling.comparison import Columns
from orbitlite._engine.coupling.gradient_cache import GradientCache, Tables
from orbitlite._engine.coupling.whole_batch import UNEQUAL_LENGTHS, Rows, WholeBatch
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.objective.objective import ModelOutputs
from orbitlite._graph import rewriting
from orbitlite._input import shards
from orbitlite._input.shards import Shard
from orbitlite._input.windows import Window
from orbitlite._update.gradients import GradientSums


def coupled_sums(
    whole: WholeBatch, backward: Backward, window: Window, seed_table: Tables
) -> GradientSums:
    """Is `backward.on_window` for a step on a mesh whose loss or metrics need the whole batch."""
    if window.size == 1:  # The data has ended after the step's first batch.
        return backward.on_window(window, seed_table)
    settings = {field.name: getattr(whole, field.name) for field in dataclasses.fields(whole)}
    with rewriting.scope(repeats_draws=True):
        return _MeshCache(_MeshWholeBatch(**settings), backward, window, seed_table).sums()


class _MeshWholeBatch(WholeBatch):
    """Compares columns that `_MeshCache` has already put in the batch's order."""

    def rows_of(self, outputs: ModelOutputs, shard: Shard, *place: object) -> tuple[Rows, Columns]:
        return super().rows_of(outputs, shards.split(shard.batch, 0, 1), *place)

    def reports_loss(self, gathered: Rows) -> tf.Tensor:
        return tf.constant(True)

    def compare(self, gathered: Rows, columns: Columns) -> list[Term]:
        return self._run(columns.decode(gathered.tensors, gathered.origins.shape[0]))


class _MeshCache(GradientCache):
    def _join(self, parts: list[Rows]) -> Rows:
        layouts, order = rewriting.mesh_layouts(), np.argsort(np.concatenate(self._positions()))

        def joined(*tensors: tf.Tensor) -> tf.Tensor:
            widths = np.array([tensor.shape.as_list() for tensor in tensors])
            missing = np.pad(widths.max(axis=0)[1:] - widths[:, 1:], [(0, 0), (1, 0)])
            if missing.any() and not self.whole.coupling.ignores_padding:
                raise ValueError(UNEQUAL_LENGTHS)
            padded = [
                layouts.whole(
                    tf.pad(tensor, [(0, size) for size in sizes]) if sizes.any() else tensor
                )
                for tensor, sizes in zip(map(layouts.whole, tensors), missing, strict=True)
            ]
            return layouts.whole(tf.gather(layouts.whole(tf.concat(padded, axis=0)), order))

        columns = zip(*(part.tensors for part in parts), strict=True)
        return Rows([*itertools.starmap(joined, columns)], tf.zeros([len(order), 0], tf.int32))

    def _own_rows(self, gathered: Rows, tensor: tf.Tensor) -> tf.Tensor:
        return rewriting.mesh_layouts().whole(tensor)

    def _rows_in(self, own: Rows, index: int | tf.Tensor) -> np.ndarray:
        return self._positions()[index]

    def _positions(self) -> list[np.ndarray]:
        """Returns each shard's rows in the whole batch, by cutting their numbers as it was cut."""
        window, groups = self.window, self.whole.placement.rows_multiple
        batches = window.uncut or window
        sizes = [int(shards.count_rows(batches.shard(i).batch)) for i in range(batches.size)]
        with tf.init_scope():
            numbers = [shards.split(part, 0, 1) for part in tf.split(tf.range(sum(sizes)), sizes)]
            cut = Window.of(numbers).in_microbatches(window.num_microbatches, groups, False)
            return [cut.shard(index).batch.numpy() for index in range(cut.size)]
