"""Cuts a source's batches into each replica's shards, inside the graph of a step."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._graph import graphs
from orbitlite._input import kinds, shards
from orbitlite._input.batch_stream import BatchStream
from orbitlite._input.shards import Shard
from orbitlite._input.windows import Window, WindowPacker
from orbitlite._placement.placement import Placement

# One step's input: an optional for each batch, which is empty past the end of the data. If windows
# are packed: an optional that says whether there is any batch, then each local replica's window.
Pulled = list[tf.experimental.Optional]

_STEPS_SAMPLED = 16


class Feed(BatchStream):
    """A `BatchStream` that feeds this worker's replicas.

    Each replica takes its rows of a global batch, of which a worker may have read only its own
    (`shards.OwnRows`). With per-replica batches, the local replicas take one each in turn, as in
    `tf.distribute`. `window` is the number of batches accumulated per step. `data` is a `Source`,
    or anything that `kinds.source_of` takes.

    Shards are padded on a TPU, to one size, and on a mesh, to divide over its batch axis.

    Attributes:
        tolerates_padding: Whether masking is known to keep padded rows out of all of the step's
            results. If not, a mesh runs a batch that does not divide whole, on each device.
    """

    def __init__(self, data: object, placement: Placement, window: int = 1) -> None:
        source = kinds.source_of(data, placement)
        for offer in (source.read_own_share, source.keep_own_rows):
            if source.is_global and placement.input_context.num_input_pipelines > 1:
                offer(placement.input_context)
        self.is_global, self.window_size = source.is_global, window
        local = placement.local_replicas
        self._is_split = self.is_global or source.has_worker_batches
        super().__init__(source, placement, window * (1 if self._is_split else len(local)))
        # The shards of one batch, and the indices of those that this worker's replicas take.
        self._own_parts = local if self.is_global else range(len(local) if self._is_split else 1)
        self._parts = placement.num_replicas if self.is_global else len(self._own_parts)
        self._waits_for_steps = False
        self.tolerates_padding = False

    # On the host.

    def prepare_to_save(self) -> None:
        self.source.prepare_to_save()
        self._waits_for_steps = self.source.may_fail_in_graph

    def largest_shard(self) -> Shard:
        """Peeks at the next few batches, and returns the first replica's shard of the largest."""
        specs = tf.nest.flatten(self.element_spec)
        shapes = [spec.shape for spec in specs if hasattr(spec, "shape")]
        batches: Sequence[Nest] = [blank := shards.blank(self.element_spec)]
        if not all(shape.is_fully_defined() for shape in shapes):
            varies = not all(shape[1:].is_fully_defined() for shape in shapes)
            batches = self.look_ahead(_STEPS_SAMPLED if varies else 1)
        batch = max(batches, key=shards.count_bytes, default=blank)
        if isinstance(batch, shards.OwnRows):  # This worker may have fewer rows than the first.
            own, total = shards.split(batch.batch, 0, 1), shards.count_rows(batch)
            batch = shards.padded(own, total, filler=own.batch).batch
        return self._shards([(batch, tf.constant(bool(batches)))], 0)[0]

    def local_batches(self, batch: Nest) -> list[Nest]:
        """Returns each local replica's rows of a global batch."""
        return [self._shards([(batch, None)], i)[0].batch for i in self._placement.local_replicas]

    def known_rows(self) -> int:
        """Returns the most rows that a replica's shard can have, or 0 if the source cannot tell."""
        return -(-(self.source.max_rows or 0) // self._parts)

    def shard_rows(self, batch: Nest) -> int:
        """Returns the rows of the first replica's shard of `batch`, without any padding."""
        return -(-int(shards.count_rows(batch)) // self._parts)

    def fixed_rows(self) -> int | None:
        """Returns the number of rows that every batch has, or None if batches may differ."""
        source = self.source
        return source.max_rows if source.has_full_batches else shards.static_rows(self.element_spec)

    @property
    def may_pad(self) -> bool:
        """Whether shapes are static, and a batch may come that does not fill them."""
        rows, multiple = self.fixed_rows(), self._parts * self._placement.rows_multiple
        is_uneven = multiple > 1 or not self._placement.is_mesh if rows is None else rows % multiple
        return self._placement.static_shapes and bool(is_uneven)

    @property
    def must_pad(self) -> bool:
        """Whether a step may get padding even if it does not tolerate that, as on a TPU."""
        return self.may_pad and not self._placement.is_mesh

    @property
    def fits_one_program(self) -> bool:
        """Whether XLA can compile a whole step: not if accumulated batches vary in shape."""
        return self._packer is None or self._packer.is_static

    def _run_in_pass(self, loop: Callable[[tf.data.Iterator, int], int], steps: int) -> int:
        if self._placement.static_shapes and not self._placement.is_mesh:
            _ = self._batch_size  # It may look ahead, which is too late once `loop` is tracing.
        spec = self.element_spec
        done = super()._run_in_pass(loop, steps)
        if self.element_spec is not spec:
            vars(self).pop("_packer", None)
        return done

    # Traced.

    def pull(self, iterator: tf.data.Iterator) -> Pulled:
        if (packer := self._packer) is None:
            return _read(iterator, self._batches_per_step)

        def read() -> tuple[tf.Tensor, list[Shard]]:
            batches = _read(iterator, self._batches_per_step // self.window_size)
            return batches[0].has_value(), [shards[0] for shards in self._cut(batches, False)]

        has_data, packed = packer.pack(read)
        box = tf.experimental.Optional.from_value
        return [tf.cond(has_data, lambda: box(0), lambda: self.nothing()[0]), *map(box, packed)]

    def pull_if(self, wanted: tf.Tensor, iterator: tf.data.Iterator) -> Pulled:
        """Reads one step's batches only if `wanted`, so that a loop never reads past its last step.

        A pipeline error cancels the rest of the graph. So if the run is checkpointed, the read
        waits for the previous step's variable writes, which the error could leave half done.
        """
        waits = self._waits_for_steps and not tf.executing_eagerly()
        ops = tf.compat.v1.get_default_graph().get_operations() if waits else ()
        with tf.control_dependencies([*filter(graphs.may_write, ops)]):
            return tf.cond(wanted, lambda: self.pull(iterator), self.nothing)

    def nothing(self) -> Pulled:
        """Returns empty optionals, structured like `pull`'s result, to signal the end of data."""
        empty = tf.experimental.Optional.empty
        if (packer := self._packer) is None:
            return [empty(self.element_spec) for _ in range(self._batches_per_step)]
        return [empty(spec) for spec in (tf.TensorSpec([], tf.int32), *packer.specs)]

    def shards(self, pulled: Pulled, *, has_data: bool) -> list[list[Shard]]:
        """Cuts one step's batches, from `pull`, into a list of shards for each local replica.

        A batch past the end of the data gives shards of no rows. `has_data` promises that the first
        batch exists. A list may hold its shards packed into one item, so pass it to `window`.
        """
        if self._packer is None:
            return self._cut(pulled, has_data)
        return [[box.get_value()] for box in pulled[1:]]

    def shards_to_inspect(self, iterator: tf.data.Iterator) -> list[list[Shard]]:
        """Returns shards for a trace that never runs. On a mesh, of the first batch's size."""
        cut = self.shards(self.pull(iterator), has_data=True)
        if not self._placement.is_mesh:
            return cut
        size = self._batch_size + -self._batch_size % self._placement.rows_multiple
        return [[shards.padded_if_short(shard, size) for shard in own] for own in cut]

    def window(self, shards: list[Shard]) -> Window:
        """Turns one replica's list from `Feed.shards` into the `Window` that a step accumulates."""
        if self._packer is None:
            return Window.of(shards, self._numbers_rows)
        return self._packer.unpack(shards[0], self._numbers_rows)

    @functools.cached_property
    def _packer(self) -> WindowPacker | None:
        """The packer that lets a graph loop over accumulated batches, or None to unroll them."""
        placement = self._placement
        specs = tf.nest.flatten(self.element_spec)
        has_ranks = all(s.shape.rank is not None for s in specs if isinstance(s, tf.TensorSpec))
        if self.window_size == 1 or placement.is_mesh or not has_ranks:
            return None
        count = self._batches_per_step // self.window_size
        cut = graph_function(lambda iterator: self._cut(_read(iterator, count), False))
        traced = cut.get_concrete_function(tf.data.IteratorSpec(self.element_spec))
        packer = WindowPacker(self.window_size, [shards[0] for shards in traced.structured_outputs])
        return packer if packer.is_static or not placement.static_shapes else None

    def _cut(self, pulled: Pulled, has_data: bool) -> list[list[Shard]]:
        def opened(box: tf.experimental.Optional, is_full: bool) -> tuple[Nest, tf.Tensor | None]:
            if is_full:
                return box.get_value(), None
            present = box.has_value()
            return tf.cond(present, box.get_value, lambda: shards.blank(self.element_spec)), present

        batches = [opened(box, has_data and i == 0) for i, box in enumerate(pulled)]
        replicas = self._placement.local_replicas
        if self._is_split:
            return [self._shards(batches, part) for part in self._own_parts]
        whole = self._shards(batches, 0)
        return [whole[i :: len(replicas)] for i in range(len(replicas))]

    def _shards(self, batches: Sequence[tuple[Nest, tf.Tensor | None]], index: int) -> list[Shard]:
        """Returns shard `index` of each `(batch, is it present?)`, padded alike if need be.

        On a mesh, the size depends on no earlier batch, so a resume repeats it.
        """
        placement = self._placement
        cut = [shards.split(b, index, self._parts, placement.input_context) for b, _ in batches]
        if placement.is_mesh:
            sizes = [self.known_rows(), *(shards.count_rows(shard.batch) for shard in cut)]
            size = tf.reduce_max(sizes) if any(map(tf.is_tensor, sizes)) else max(sizes)
            cut = [shards.padded_if_short(s, size + -size % placement.rows_multiple) for s in cut]
        elif placement.static_shapes:
            size, fillers = -(-self._batch_size // self._parts), (b for b, _ in batches)
            cut = [shards.padded(s, size, shards.unwrapped(next(fillers))) for s in cut]
        has_total = self._numbers_rows and self._parts > 1
        return [
            Shard(
                shard.batch,
                shard.rows if present is None else tf.where(present, shard.rows, 0),
                tf.convert_to_tensor(shards.count_rows(batch)) if has_total else None,
            )
            for shard, (batch, present) in zip(cut, batches, strict=True)
        ]

    @property
    def _numbers_rows(self) -> bool:
        """Whether a step has several shards, which are dense and cut from global batches."""
        placement, specs = self._placement, tf.nest.flatten(self.element_spec)
        is_dense = not any(isinstance(s, tf.RaggedTensorSpec | tf.SparseTensorSpec) for s in specs)
        is_global = self._parts == placement.num_replicas and not placement.is_mesh
        return is_dense and is_global and self._parts * self.window_size > 1

    @functools.cached_property
    def _batch_size(self) -> int:
        if rows := shards.static_rows(self.element_spec) or self.source.max_rows:
            return rows
        with tf.init_scope():
            return max((int(shards.count_rows(batch)) for batch in self.look_ahead(1)), default=1)


def _read(iterator: tf.data.Iterator, count: int) -> Pulled:
    return [iterator.get_next_as_optional() for _ in range(count)]
