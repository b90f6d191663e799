"""Windows: the batches that are accumulated into one update, and their packing for graph loops."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._input.shards import Shard, microbatch, microbatch_size, static_rows


class Window(NamedTuple):
    """One replica's shards of the batches that one step accumulates."""

    size: int  # The number of shards. Those past the end of the data have no rows.
    rows: tf.Tensor  # The number of real rows in all shards.
    shard: Callable[[int | tf.Tensor], Shard]  # Returns the shard at an index.
    is_packed: bool = False  # Whether that index may be a tensor, so that a graph can loop.
    # Takes a micro-batch's index, and returns its batch's index and its first row.
    origin: Callable[[int | tf.Tensor], tuple[int | tf.Tensor, tf.Tensor]] | None = None
    num_microbatches: int = 1  # Into how many shards each batch has been cut.
    totals: tf.Tensor | None = None  # Each batch's rows on all replicas, if batches are global.
    uncut: "Window | None" = None  # The batches, if these shards are their micro-batches.

    @classmethod
    def of(cls, shards: Sequence[Shard], is_global: bool = False) -> "Window":
        own = [Shard(shard.batch, shard.rows) for shard in shards]
        sizes = [shard.rows if shard.total is None else shard.total for shard in shards]
        totals = tf.stack(sizes) if is_global else None
        return cls(len(own), tf.add_n([s.rows for s in own]), own.__getitem__, totals=totals)

    def first_row(self, batch: int | tf.Tensor, replica: tf.Tensor, replicas: int) -> tf.Tensor:
        """Returns the row among all the step's examples at which a replica's shard starts."""
        offset = replica * ((tf.gather(self.totals, batch) + (replicas - 1)) // replicas)
        if self.size == self.num_microbatches:
            return offset
        return offset + tf.gather(tf.cumsum(self.totals, exclusive=True), batch)

    def differs_from_first(self, index: int | tf.Tensor) -> int | tf.Tensor:
        """Returns 1 if the examples of shard `index` have another shape than shard 0's, else 0."""
        if self.size == self.num_microbatches:
            return 0
        pairs = zip(*(_tensors(self.shard(i).batch) for i in (index, 0)), strict=True)
        gaps = [
            tf.shape(own)[1:] != tf.shape(first)[1:]
            for own, first in pairs
            if own.shape.rank and not _has_rows_like(own, first)
        ]
        return tf.cast(tf.reduce_any(tf.concat(gaps, 0)), tf.int32) if gaps else 0

    def in_microbatches(self, count: int, groups: int, may_loop: bool) -> "Window":
        """Cuts each shard, spread over `groups` mesh devices, into `count` micro-batches.

        Returns the micro-batches as a new window. `may_loop` allows a graph to loop over them.
        """
        if count == 1:
            return self
        used = [] if may_loop else [*self._filled_microbatches(count, groups)]

        def cut(index: int | tf.Tensor) -> tuple[int | tf.Tensor, Shard, tf.Tensor]:
            batch, part = (index // count, index % count) if may_loop else used[index]
            whole = self.shard(batch if self.size > 1 else 0)
            return batch, *microbatch(whole, part, count, groups)

        size = self.size * count if may_loop else len(used)
        loops = may_loop and (self.is_packed or self.size == 1)
        # On a mesh, the rows of a micro-batch are not contiguous.
        origin = (lambda index: cut(index)[::2]) if groups == 1 else None
        return Window(size, self.rows, lambda i: cut(i)[1], loops, origin, count, self.totals, self)

    def _filled_microbatches(self, count: int, groups: int) -> Iterator[tuple[int, int]]:
        """Yields each `(batch, micro-batch)` that gets a row, as DTensor fails on empty arrays."""
        for batch in range(self.size):
            rows = static_rows(self.shard(batch).batch) or count * groups
            filled = -(-rows // microbatch_size(rows, count, groups))
            yield from ((batch, part) for part in range(filled))


class WindowPacker:
    """Packs the `size` batches that a step accumulates into one shard, for a graph to loop over.

    Tensors of static shape are stacked; others are flattened, with a table of their shapes. So the
    graph does not grow with `size`. `like` holds an example shard for each local replica, and
    `specs` each replica's packed type. XLA needs `is_static`, which means that every tensor is
    stacked.
    """

    def __init__(self, size: int, like: Sequence[Shard]) -> None:
        self._size, self._structure = size, like[0].batch
        tensors = [_tensors(shard.batch) for shard in like]
        columns = [[tensor.shape for tensor in column] for column in zip(*tensors, strict=True)]
        self._shapes = [c[0].most_specific_common_supertype(c[1:]) for c in columns]
        rows = tf.TensorSpec([size], tf.int32)
        total = () if like[0].total is None else rows  # An optional cannot hold None.
        self.specs = [Shard(tuple(map(self._spec_of, each)), rows, total) for each in tensors]
        self.is_static = all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(self.specs))

    def pack(self, read: Callable[[], tuple[tf.Tensor, list[Shard]]]) -> Nest:
        """Reads a step's batches in a graph loop. Returns (any data?, each replica's packed shard).

        `read` reads one batch, and returns whether there was one, and each replica's shard of it.
        """

        def to_append(shard: Shard, spec: Shard) -> Shard:
            parts = [
                [x[None]] if len(specs) == 1 else [tf.reshape(x, [-1]), tf.shape(x)[None]]
                for x, specs in zip(_tensors(shard.batch), spec.batch, strict=True)
            ]
            return Shard(parts, shard.rows[None], () if shard.total is None else shard.total[None])

        def add(index: tf.Tensor, has_data: tf.Tensor, arrays: list[tf.TensorArray]) -> Nest:
            is_there, shards = read()
            parts = tf.nest.flatten([*map(to_append, shards, self.specs)])
            pairs = zip(arrays, parts, strict=True)
            return index + 1, has_data | is_there, [a.write(index, part) for a, part in pairs]

        specs = tf.nest.flatten(self.specs)
        empty = [tf.TensorArray(spec.dtype, self._size, infer_shape=False) for spec in specs]
        start = (tf.constant(0), tf.constant(False), empty)
        _, has_data, arrays = tf.while_loop(lambda index, *_: index < self._size, add, start)
        joined = [tf.ensure_shape(a.concat(), s.shape) for a, s in zip(arrays, specs, strict=True)]
        return has_data, tf.nest.pack_sequence_as(self.specs, joined)

    def unpack(self, packed: Shard, is_global: bool = False) -> Window:
        """Returns the `Window` of batches in a shard from `pack`. Runs traced, on a replica."""

        def shard(index: int | tf.Tensor) -> Shard:
            tensors = (_taken(index, *p) for p in zip(packed.batch, self._shapes, strict=True))
            batch = tf.nest.map_structure(
                lambda leaf: None if leaf is None else next(tensors),
                self._structure,
                expand_composites=True,
            )
            return Shard(batch, tf.gather(packed.rows, index))

        sizes = packed.total if tf.is_tensor(packed.total) else packed.rows
        totals = sizes if is_global else None
        return Window(self._size, tf.reduce_sum(packed.rows), shard, is_packed=True, totals=totals)

    def _spec_of(self, tensor: tf.Tensor) -> tuple[tf.TensorSpec, ...]:
        if tensor.shape.is_fully_defined():
            return (tf.TensorSpec([self._size, *tensor.shape], tensor.dtype),)
        shapes = tf.TensorSpec([self._size, tensor.shape.rank], tf.int32)
        return tf.TensorSpec([None], tensor.dtype), shapes


def _taken(index: int | tf.Tensor, packed: Sequence[tf.Tensor], shape: tf.TensorShape) -> tf.Tensor:
    if len(packed) == 1:
        return tf.gather(packed[0], index)
    values, shapes = packed
    sizes = tf.reduce_prod(tf.cast(shapes, tf.int64), axis=1)
    start = tf.reduce_sum(sizes[:index])
    return tf.ensure_shape(tf.reshape(values[start : start + sizes[index]], shapes[index]), shape)


def _has_rows_like(own: tf.Tensor, other: tf.Tensor) -> bool:
    return own.shape[1:].is_fully_defined() and own.shape[1:] == other.shape[1:]


def _tensors(batch: Nest) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(batch, expand_composites=True) if leaf is not None]
