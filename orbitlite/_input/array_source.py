"""The source for arrays in memory, whose position is a count of examples."""

import math
from typing import Any, ClassVar

import tensorflow as tf

from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, SeekableSource
from orbitlite._placement.workers import Workers
from orbitlite.data._array_source import ArraySource, in_a_repeatable_order


class InMemorySource(SeekableSource):
    """Reads an `orbitlite.data.ArraySource`. Its position is the examples read, and the seed."""

    data: ArraySource
    first_position: ClassVar[InputPosition] = {"cursor": 0, "batches": 0}
    may_fail_in_graph = False

    def __init__(self, data: ArraySource, options: ReadOptions) -> None:
        super().__init__(in_a_repeatable_order(data) if options.is_repeatable else data, options)
        self.max_rows = data.batch_size if data.repeat else min(data.batch_size, data.num_examples)
        self.has_full_batches = data.repeat or data.num_examples % self.max_rows == 0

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

    def batches_from(self, start: InputPosition, shard: tf.distribute.InputContext) -> Any:
        dataset = self.data.dataset(start["cursor"])
        return dataset.take(0) if self._is_end_of_pass(start) else dataset

    def position(self, progress: PassProgress) -> InputPosition:
        cursor = self._start["cursor"]
        if not self._is_end_of_pass(self._start):
            cursor = self.data.advanced(cursor, progress.batches - self._start["batches"])
        batches = 0 if progress.has_ended else progress.batches
        return {"batches": batches, "cursor": cursor, "seed": self.data.seed}

    def synchronize(self, workers: Workers) -> None:
        self.data.shuffle_seed.agree(workers.exchange)
        self._move_to(self._start)  # A dataset from before has the seed from before.

    def prepare_to_restore(self, position: InputPosition) -> None:
        super().prepare_to_restore(position)
        if "cursor" in position:
            self.data.shuffle_seed.restore(position["seed"])

    def _is_end_of_pass(self, position: InputPosition) -> bool:
        """Whether `position` is after an epoch's last batch, but before a read has hit the end."""
        is_between_epochs = position["cursor"] % self.data.num_examples == 0
        return is_between_epochs and position["batches"] > 0 and not self.data.repeat
