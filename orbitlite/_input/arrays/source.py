"""The source for arrays, whose position is a count of examples."""

import math
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from orbitlite._base import seeds
from orbitlite._compat.seeds import global_seed
from orbitlite._input import conversion
from orbitlite._input.arrays import array_digests, array_storage
from orbitlite._input.arrays.array_batches import Order
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, SeekableSource
from orbitlite._placement.workers import Workers
from orbitlite.data._array_source import ArraySource

_ROWS_COMPARED = 256  # Among workers.


class InMemorySource(SeekableSource):
    """Reads an `orbitlite.data.ArraySource`.

    Its position has the `"cursor"`, which counts the examples read in all epochs, the `"seed"`, and
    a `"digest"` of the arrays. `"order"` is the seed that shuffled the cursor's epoch, or None if
    none did: that epoch ends in its own order, even if the program now asks for another, or has
    shuffled the arrays themselves.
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
        array_digests.is_in_same_order(position["digest"], self.data.digest)
        self._moved_rows(position)

    def batches_from(self, start: InputPosition, shard: tf.distribute.InputContext) -> Any:
        order, moved = self._order(start), self._moved_rows(start)
        dataset = self.data.batches.for_engine(start["cursor"], order, self._own_rows, moved)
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
        place, digest = self._place_after(progress), self.data.digest
        if not self._is_within_epoch(place["cursor"]):
            digest = digest | {"by_hash": None}
        return {"digest": digest, **place, "seed": self.seed}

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
        if workers.count > 1:
            self._compare_with(workers)

    def prepare_to_save(self) -> None:
        _ = self.data.digest  # Now, as the first save may have only seconds before a shutdown.

    def prepare_to_restore(self, position: InputPosition) -> None:
        super().prepare_to_restore(position)
        was_shuffled = "cursor" in position and position.get("order", 0) is not None
        # A stage may draw from the seed too. Positions without a digest had none that did.
        may_draw = self._stages and "cursor" in position and "digest" in position
        if (was_shuffled or may_draw) and not self.data.shuffle_seed.is_given:
            self._adopt(position["seed"])

    def _compare_with(self, workers: Workers) -> None:
        """Raises unless all workers have as many examples, and the same first ones."""
        count = self.data.num_examples
        stop = min(count, _ROWS_COMPARED)
        arrays = conversion.by_path(self.data.batches.arrays, "arrays")
        first = {name: array_storage.between(array, 0, stop) for name, array in arrays.items()}
        found = workers.exchange([count, array_digests.digest_of(first)["arrays"]])
        if any(each != found[0] for each in found):
            raise ValueError(
                "The arrays differ among the workers, in their rows or the order of those. Each "
                "takes its own rows of a batch, so some examples would be used twice and others "
                "never. Give all workers the same arrays, and a seed to each shuffle or split that "
                "makes them. To shard the data yourself, pass a function that makes a dataset."
            )

    def _moved_rows(self, position: InputPosition) -> np.ndarray | None:
        """Returns where the rows of the position's epoch are now, if they have been reordered."""
        if "digest" not in position or not self._is_within_epoch(position["cursor"]):
            return None
        return array_digests.moved_rows(position["digest"], self.data.digest)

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
        is_same_epoch = cursor // count == start["cursor"] // count
        place = {
            "batches": 0 if progress.has_ended else progress.batches,
            "cursor": cursor,
            "order": order.first if is_same_epoch else order.later,
        }
        if is_same_epoch and self._is_within_epoch(start["cursor"]) and "digest" in start:
            place["digest"] = start["digest"]  # Of the arrays as they were when the epoch began.
        return place

    def _is_within_epoch(self, cursor: int) -> bool:
        return cursor % self.data.num_examples > 0

    def _is_end_of_pass(self, position: InputPosition) -> bool:
        """Whether `position` is after an epoch's last batch, but before a read has hit the end."""
        has_begun = position["batches"] > 0 and not self.data.repeat
        return has_begun and not self._is_within_epoch(position["cursor"])
