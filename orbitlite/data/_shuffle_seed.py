"""The seed of an `ArraySource` that shuffles."""

import functools
from collections.abc import Callable

import tensorflow as tf

from orbitlite._base.seeds import Seed, repeatable_seed
from orbitlite._compat import seeds


class ShuffleSeed(Seed):
    """The seed of an `ArraySource`, which also reaches pipelines that the user builds on it.

    A Trainer agrees on the seed with the other workers, and makes a new dataset after a restore.
    Neither happens for `source.dataset().map(...)`, so that pipeline looks its seed up in a table.

    Attributes:
        is_settled: Whether a dataset may hold the seed as a constant.
    """

    def __init__(self, given: int | None) -> None:
        super().__init__(given, on_change=self._update_table)
        self.is_settled = self.is_given

    def agree(self, exchange: Callable[[int], list[int]]) -> None:
        super().agree(exchange)
        self.is_settled = True

    def fixed(self) -> int | None:
        """Returns the seed for a new dataset, or None if the dataset has to `look_up` its seed."""
        if self.is_settled:
            return self.value
        if seeds.has_peers() or not tf.executing_eagerly():
            # Other processes make this dataset too, or it is out of any checkpoint's reach.
            return repeatable_seed()
        return None

    def look_up(self) -> tf.Tensor:
        """Returns the seed inside a traced pipeline, where it follows a later `restore`."""
        return self._table.lookup(tf.constant(0, tf.int64))

    @functools.cached_property
    def _table(self) -> tf.lookup.experimental.MutableHashTable:
        """`tf.data` refuses to save an iterator that reads a variable, but allows a table."""
        with tf.init_scope(), tf.device("CPU:0"):
            table = tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.int64, default_value=0, experimental_is_anonymous=True
            )
            table.insert(tf.constant(0, tf.int64), tf.constant(self.value, tf.int64))
        return table

    def _update_table(self, value: int) -> None:
        if "_table" in vars(self):
            self._table.insert(tf.constant(0, tf.int64), tf.constant(value, tf.int64))
