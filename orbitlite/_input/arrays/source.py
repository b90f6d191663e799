"""The source for arrays, whose position is a count of examples."""

import math
from typing import Any, ClassVar

import tensorflow as tf

from orbitlite._base import seeds
from orbitlite._compat.seeds import global_seed
from orbitlite._input.arrays import array_digests
from orbitlite._input.arrays.array_batches import Order
from orbitlite._input.errors import PositionLost
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, SeekableSource
from orbitlite._placement.workers import Workers
from orbitlite.data._array_source import ArraySource


class InMemorySource(SeekableSource):
    """Reads an `orbitlite.data.ArraySource`.

    Its position has the `"cursor"`, which counts the examples read in all epochs, the `"seed"`, and
    a `"digest"` of the arrays. `"order"` is the seed that shuffled the cursor's epoch, or None if
    none did: that epoch ends in its own order, even if the program now asks for another.
    """

    data: ArraySource
    first_position: ClassVar[InputPosition] = {"cursor": 0, "batches": 0}

    def __init__(self, data: ArraySource, options: ReadOptions) -> None:
        super().__init__(data, options)
        self.max_rows = data.batch_size if data.repeat else min(data.batch_size, data.num_examples)
        self.has_full_batches = data.repeat or data.num_examples % self.max_rows == 0
        self.may_fail_in_graph = data.batches.reads_disk
        self._own_rows: tf.distribute.InputContext | None = None
        if data.shuffle_seed.is_given or (options.seed is None and not options.is_repeatable):
            self.seed = data.seed
        elif global_seed() is not None:
            self.seed = seeds.repeatable_seed()

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        return isinstance(data, ArraySource) and options.context is None

    @property
    def length(self) -> int | float:
        data = self.data
        return math.inf if data.repeat else math.ceil(data.num_examples / data.batch_size)

    @property
    def identity(self) -> str:
        return f"an ArraySource of {self.data.num_examples} examples"

    def check(self, position: InputPosition) -> None:
        if "cursor" not in position or "digest" not in position:
            return super().check(position)
        is_in_order = array_digests.is_in_same_order(position["digest"], self.data.digest)
        if not is_in_order and self._is_within_epoch(position["cursor"]):
            raise PositionLost(
                "it has the same rows in another order",
                "if the program shuffles them, as with `sklearn.utils.shuffle`, give that a seed "
                "or leave it to `shuffle=True`",
            )

    def batches_from(self, start: InputPosition, shard: tf.distribute.InputContext) -> Any:
        dataset = self.data.batches.for_engine(start["cursor"], self._order(start), self._own_rows)
        return dataset.take(0) if self._is_end_of_pass(start) else dataset

    def batch_numbers(self) -> range:
        return range(self._start["cursor"], 2**62, self.data.batch_size)

    def batches_before(self, position: InputPosition) -> int:
        cursor, data = position["cursor"], self.data
        if data.repeat:
            return cursor // data.batch_size
        used = data.num_examples if self._is_end_of_pass(position) else cursor % data.num_examples
        return int(self.length) - math.ceil((data.num_examples - used) / data.batch_size)

    def position(self, progress: PassProgress) -> InputPosition:
        return {**self._place_after(progress), "seed": self.seed, "digest": self.data.digest}

    def next_pass(self, progress: PassProgress) -> None:
        self._move_to(self._place_after(progress))

    def keep_own_rows(self, shard: tf.distribute.InputContext) -> None:
        # A stage may pad a batch to its longest row, and small arrays are faster gathered whole.
        if not (self._stages or self.data.batches.copies_epochs):
            self._own_rows = shard
            self._move_to(self._start)

    def synchronize(self, workers: Workers) -> None:
        if not (self.data.shuffle_seed.is_given or self.options.is_repeatable):
            self._adopt(workers.exchange(self.seed)[0])

    def prepare_to_save(self) -> None:
        _ = self.data.digest  # Now, as the first save may have only seconds before a shutdown.

    def prepare_to_restore(self, position: InputPosition) -> None:
        super().prepare_to_restore(position)
        was_shuffled = "cursor" in position and position.get("order", 0) is not None
        # A stage may draw from the seed too. Positions without a digest had none that did.
        may_draw = self._stages and "cursor" in position and "digest" in position
        if (was_shuffled or may_draw) and not self.data.shuffle_seed.is_given:
            self._adopt(position["seed"])

    def _adopt(self, seed: int) -> None:
        self.seed = seed
        self.data.shuffle_seed.settle(seed)
        self._move_to(self._start)

    def _order(self, start: InputPosition) -> Order:
        own = self.seed if self.data.shuffle else None
        return Order(
            start.get("order", own) if self._is_within_epoch(start["cursor"]) else own, own
        )

    def _place_after(self, progress: PassProgress) -> InputPosition:
        start, count = self._start, self.data.num_examples
        cursor, order = start["cursor"], self._order(start)
        if not self._is_end_of_pass(start):
            cursor = self.data.advanced(cursor, progress.batches - self.batches_before(start))
        return {
            "batches": 0 if progress.has_ended else progress.batches,
            "cursor": cursor,
            "order": order.first if cursor // count == start["cursor"] // count else order.later,
        }

    def _is_within_epoch(self, cursor: int) -> bool:
        return cursor % self.data.num_examples > 0

    def _is_end_of_pass(self, position: InputPosition) -> bool:
        """Whether `position` is after an epoch's last batch, but before a read has hit the end."""
        has_begun = position["batches"] > 0 and not self.data.repeat
        return has_begun and not self._is_within_epoch(position["cursor"])
