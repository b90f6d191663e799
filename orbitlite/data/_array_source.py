"""Arrays whose next batch depends only on a seed and the count of examples read so far."""

import functools
import json

import tensorflow as tf

from orbitlite._base.checks import check_count, check_seed
from orbitlite._base.seeds import Seed, repeatable_seed
from orbitlite._base.types import Json, Nest
from orbitlite._compat import seeds
from orbitlite._input import conversion, pipelines
from orbitlite._input.arrays import array_digests, array_storage, lazy_arrays
from orbitlite._input.arrays.array_batches import NO_END, ArrayBatches

# The limits of a batch that repeats the data several times over.
_MAX_ROWS = 1 << 24
_MAX_BYTES = 4 << 30


class ArraySource:
    """Batches of arrays, in an order that depends on `seed` alone.

    The position is one number, the cursor: the count of examples taken over all epochs. So every
    worker sees the same order, and a run resumes without rereading, even at another batch size.

    Arrays in memory are copied once. A memory map or an h5py dataset above 4 MiB stays on disk,
    and is read batch by batch, so its file must stay open and unchanged.

    Args:
        arrays: Equally long arrays, nested as a batch is to be, such as `(x, y)`.
        batch_size: The examples in a global batch, below 2**31. With `repeat`, a batch that is
            longer than the data holds at most 2**24 examples and 4 GiB.
        shuffle: Whether each epoch has a new random order.
        seed: Decides the orders; by default the global seed, or else the Trainer's. An Evaluator
            uses 0 in place of that, so that every job evaluates the same examples.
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
        check_seed(seed)
        self.num_examples = conversion.count_examples(arrays)
        if not self.num_examples:
            raise ValueError("`arrays` holds no example. Give arrays of at least one row.")
        with tf.device("CPU:0"):
            arrays = conversion.map_arrays(lambda array, _: array_storage.stored(array), arrays)
        if repeat:
            leaves = tf.nest.flatten(arrays)
            dense = [x for x in leaves if isinstance(x, tf.Tensor) or lazy_arrays.is_on_disk(x)]
            most = min(_MAX_ROWS, _MAX_BYTES // max(sum(map(lazy_arrays.row_bytes, dense)), 1))
            check_count("batch_size", batch_size, most=max(most, self.num_examples))
        self.batch_size, self.shuffle, self.repeat = int(batch_size), shuffle, repeat
        self.batches = ArrayBatches(arrays, self.batch_size, repeat)
        # Without a shuffle, there is nothing for workers to agree on or for a checkpoint to hold.
        self.shuffle_seed = _ShuffleSeed(None if shuffle and seed is None else int(seed or 0))

    @property
    def seed(self) -> int:
        """The seed that decides the shuffle order, whether it was given, drawn or restored."""
        return self.shuffle_seed.value

    def dataset(self, cursor: int = 0) -> tf.data.Dataset:
        """Returns the batches as a dataset, for further `tf.data` stages or a `StandardTrainer`.

        A checkpoint of that pipeline holds the seed. On several workers or inside a `tf.function`
        the dataset draws no seed: without `seed` or a global one, it uses 0. A resume within a
        pass stops if that, or `seed`, is not the saved one.

        Args:
            cursor: The examples to skip. Without `repeat`, the dataset ends with that epoch.
        """
        if (seed := self.shuffle_seed.fixed()) is None:
            dataset = self.batches.for_user(cursor, self.shuffle_seed.look_up)
            pipelines.with_seed(dataset, self.shuffle_seed)
        else:
            dataset = self.batches.for_user(cursor, int(seed) if self.shuffle else None)
            if self.shuffle:
                pipelines.with_seed(dataset, Seed(int(seed)))
        # A checkpoint of the user's pipeline cannot see the arrays inside a traced dataset. This
        # also keeps the source alive, which reads those on disk.
        settings = self.batch_size, self.shuffle, self.repeat
        dataset.orbitlite_identity = lambda: json.dumps(
            [self.digest["arrays"], settings], sort_keys=True
        )
        return dataset

    @functools.cached_property
    def digest(self) -> dict[str, Json]:
        """The shapes and hashes of the arrays, by which a resumed run knows its data."""
        return array_digests.digest_of(self._examples())

    def _examples(self) -> dict[str, object]:
        return conversion.by_path(self.batches.arrays, "arrays")

    def advanced(self, cursor: int, batches: int) -> int:
        """Returns the cursor (examples read so far) after `batches` more batches."""
        end_of_epoch = (cursor // self.num_examples + 1) * self.num_examples
        return min(cursor + batches * self.batch_size, NO_END if self.repeat else end_of_epoch)


class _ShuffleSeed(Seed):
    """The shuffle seed of an `ArraySource`, and of `tf.data` pipelines that a user builds on it.

    A Trainer agrees on the seed with the other workers, and makes a new dataset after a restore.
    Neither happens for `source.dataset().map(...)`, so that pipeline looks its seed up in a table.
    """

    def __init__(self, given: int | None) -> None:
        super().__init__(given, on_change=self._update_table)
        self.is_settled = self.is_given  # Whether a dataset may hold the seed as a constant.

    def settle(self, seed: int) -> None:
        """Takes the seed of the run that reads the source, on which all its workers agree."""
        self.restore(seed)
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
