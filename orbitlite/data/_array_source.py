"""In-memory data whose next batch depends only on a seed and the count of examples read so far."""

import copy
import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from orbitlite._base.checks import check_count, require
from orbitlite._base.runtime import graph_function
from orbitlite._base.seeds import Seed, repeatable_seed
from orbitlite._base.types import Nest
from orbitlite._compat import seeds
from orbitlite._input import conversion, pipelines
from orbitlite.keras_utils import slice_arrays

_NO_END = 2**62
_SCALAR = tf.TensorSpec([], tf.int64)
_MAX_BYTES_COPIED = 32 << 20
# The limits of a batch that repeats the data several times over.
_MAX_ROWS = 1 << 24
_MAX_BYTES = 4 << 30


class ArraySource:
    """Batches of arrays in memory, in an order that depends on `seed` alone.

    The position is one number, the cursor: the count of examples taken over all epochs. So every
    worker sees the same order, and a run resumes without rereading, even at another batch size.

    Args:
        arrays: Equally long arrays, nested as a batch is to be, such as `(x, y)`.
        batch_size: The examples in a global batch, below 2**31. With `repeat`, a batch that is
            longer than the data holds at most 2**24 examples and 4 GiB.
        shuffle: Whether each epoch has a new random order.
        seed: Decides the orders; by default the global seed, or else a drawn one. An Evaluator uses
            0 in place of a drawn seed, so that every job evaluates the same examples.
        repeat: Whether the data is endless. Batches are then always full, and may span two epochs.
            Otherwise each pass is one epoch, whose last batch may be short.

    Examples:
        >>> source = orbitlite.data.ArraySource(np.arange(5), batch_size=2)
        >>> [batch.numpy().tolist() for batch in source.dataset()]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        arrays: Nest,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        repeat: bool = False,
    ) -> None:
        check_count("batch_size", batch_size)
        is_seed = seed is None or (isinstance(seed, int | np.integer) and abs(int(seed)) < 2**63)
        require("seed", seed, is_seed, "Use a whole number that fits int64, or None")
        slice_arrays(arrays, [])  # Raises if they are not equally long arrays.
        with tf.device("CPU:0"):
            self._tensors = conversion.map_arrays(_as_tensor, arrays)
        leaves = [leaf for leaf in tf.nest.flatten(self._tensors) if leaf is not None]
        self.num_examples: int = leaves[0].shape[0] if leaves else 0
        if not self.num_examples:
            raise ValueError("`arrays` holds no example. Give arrays of at least one row.")
        dense = [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]
        num_bytes = sum(leaf.shape.num_elements() * leaf.dtype.size for leaf in dense)
        if repeat:
            most = min(_MAX_ROWS, _MAX_BYTES * self.num_examples // max(num_bytes, 1))
            check_count("batch_size", batch_size, most=max(most, self.num_examples))
        self.batch_size, self.shuffle, self.repeat = int(batch_size), shuffle, repeat
        numeric = [leaf for leaf in dense if leaf.dtype != tf.string]
        is_numeric = len(numeric) == len(tf.nest.flatten(self._tensors))
        self._may_copy = is_numeric and num_bytes <= _MAX_BYTES_COPIED  # In each epoch's order.
        # Without a shuffle, there is nothing for workers to agree on or for a checkpoint to hold.
        self.shuffle_seed = _ShuffleSeed(None if shuffle and seed is None else int(seed or 0))

    @property
    def seed(self) -> int:
        """The seed that decides the shuffle order, whether it was given, drawn or restored."""
        return self.shuffle_seed.value

    def dataset(self, cursor: int = 0) -> tf.data.Dataset:
        """Returns the batches as a dataset, for further `tf.data` stages or a `StandardTrainer`.

        A checkpoint of that pipeline holds the seed. On several workers or inside a `tf.function`
        the dataset draws no seed: without `seed` or a global one, it uses 0.

        Args:
            cursor: The examples to skip. Without `repeat`, the dataset ends with that epoch.
        """
        with tf.device("CPU:0"):
            start = tf.constant(cursor, tf.int64)
            if (seed := self.shuffle_seed.fixed()) is None:
                return pipelines.with_seed(self._traced_with_look_up(start), self.shuffle_seed)
            return self._traced_batches(start, tf.constant(seed, tf.int64))

    @functools.cached_property
    def _traced_batches(self) -> Callable[[tf.Tensor, tf.Tensor], tf.data.Dataset]:
        """`_batches`, traced only once, as a trace takes as long as hundreds of training steps."""
        return graph_function(self._batches).get_concrete_function(_SCALAR, _SCALAR)

    @functools.cached_property
    def _traced_with_look_up(self) -> Callable[[tf.Tensor], tf.data.Dataset]:
        return graph_function(self._batches).get_concrete_function(_SCALAR)

    def _batches(self, cursor: tf.Tensor, seed: tf.Tensor | None = None) -> tf.data.Dataset:
        first, offset = cursor // self.num_examples, cursor % self.num_examples

        def order(epoch: tf.Tensor) -> tf.Tensor:
            rows = tf.range(self.num_examples, dtype=tf.int64)
            if self.shuffle:
                both = tf.stack([self.shuffle_seed.look_up() if seed is None else seed, epoch])
                rows = tf.random.experimental.stateless_shuffle(rows, both)
            return rows[tf.where(epoch == first, offset, tf.zeros_like(offset)) :]

        size = self.batch_size if self.repeat else min(self.batch_size, self.num_examples)
        if not self.repeat and seed is not None and self._may_copy:
            # Starting a `map` takes 10 ms, which would be much of so short an epoch.
            epoch = _taken(self._tensors, order(first))
            return tf.data.Dataset.from_tensors(epoch).rebatch(size)
        epochs = tf.data.Dataset.range(first, _NO_END if self.repeat else first + 1)
        batches = epochs.map(order).rebatch(size, drop_remainder=self.repeat)
        return batches.map(lambda rows: _taken(self._tensors, rows))

    def advanced(self, cursor: int, batches: int) -> int:
        """Returns the cursor (examples read so far) after `batches` more batches."""
        end_of_epoch = (cursor // self.num_examples + 1) * self.num_examples
        return min(cursor + batches * self.batch_size, _NO_END if self.repeat else end_of_epoch)


class _ShuffleSeed(Seed):
    """The shuffle seed of an `ArraySource`, and of `tf.data` pipelines that a user builds on it.

    A Trainer agrees on the seed with the other workers, and makes a new dataset after a restore.
    Neither happens for `source.dataset().map(...)`, so that pipeline looks its seed up in a table.
    """

    def __init__(self, given: int | None) -> None:
        super().__init__(given, on_change=self._update_table)
        self.is_settled = self.is_given  # Whether a dataset may hold the seed as a constant.

    def agree(self, exchange: Callable[[int], list[int]]) -> None:
        super().agree(exchange)
        self.is_settled = True

    def fixed(self) -> int | None:
        """Returns a seed to embed in a new dataset, or None if a restore may still change it."""
        if self.is_settled:
            return self.value
        if seeds.has_peers() or not tf.executing_eagerly():
            # Other processes make this dataset too, or it is out of any checkpoint's reach.
            return repeatable_seed()
        return None

    def look_up(self) -> tf.Tensor:
        """Reads the seed from a table, so that a traced pipeline sees a later `restore`."""
        return self._table.lookup(tf.constant(0, tf.int64))

    @functools.cached_property
    def _table(self) -> tf.lookup.experimental.MutableHashTable:
        """A table with the seed, since `tf.data` cannot save an iterator that reads a variable."""
        with tf.init_scope(), tf.device("CPU:0"):
            table = tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.int64, default_value=0, experimental_is_anonymous=True
            )
            table.insert(tf.constant(0, tf.int64), tf.constant(self.value, tf.int64))
        return table

    def _update_table(self, value: int) -> None:
        if "_table" in vars(self):
            self._table.insert(tf.constant(0, tf.int64), tf.constant(value, tf.int64))


def in_a_repeatable_order(source: ArraySource) -> ArraySource:
    """Returns `source` if seeded, else a copy with a fixed seed, so all jobs shuffle alike."""
    if source.shuffle_seed.is_given:
        return source
    twin = copy.copy(source)
    twin.shuffle_seed = _ShuffleSeed(None)
    twin.shuffle_seed.restore(repeatable_seed())
    twin.shuffle_seed.is_settled = True
    return twin


def _taken(tensors: Nest, rows: tf.Tensor) -> Nest:
    """Gathers `rows` of each tensor, by `tf.gather` if dense: `slice_arrays`'s checks are slow."""

    def take(leaf: tf.Tensor | None) -> tf.Tensor | None:
        if leaf is None or isinstance(leaf, tf.SparseTensor):
            return slice_arrays(leaf, rows, contiguous=False)
        return tf.gather(leaf, rows)

    return tf.nest.map_structure(take, tensors)


def _as_tensor(array: object, path: str) -> Nest:
    if isinstance(array, tf.RaggedTensor | tf.SparseTensor):
        return array
    return tf.convert_to_tensor(array if tf.is_tensor(array) else np.asarray(array))
