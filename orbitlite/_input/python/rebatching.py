"""Tells which examples of indexed data are left in a pass, after a change of batch size."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Batching(NamedTuple):
    """How a pass is cut into batches, and ordered. All but the last batch have `rows` rows."""

    rows: int
    length: int | None  # In batches. None if endless.
    examples: int | None
    shuffle_seed: int | None

    def has_batches_of(self, other: "Batching") -> bool:
        return self._replace(examples=None) == other._replace(examples=None)

    def order(self, number: int) -> Sequence[int]:
        """Returns the batches' indices in the order of pass `number`."""
        if self.length is None or self.shuffle_seed is None:
            return range(sys.maxsize if self.length is None else self.length)
        return np.random.default_rng([self.shuffle_seed, number]).permutation(self.length).tolist()


class RestOfPass:
    """What is left of a pass that was begun with other batch sizes.

    `stages` has each earlier batching, with the number of its batches that count as used.
    """

    def __init__(self, stages: Sequence[tuple[Batching, int]], number: int) -> None:
        self._number, self._first = number, 0  # All examples before `_first` are used.
        size = max((batching.examples or 0 for batching, _ in stages), default=0)
        self._is_used = np.zeros(size, bool)
        for batching, count in stages:
            if batching.length is None:
                self._first = max(self._first, count * batching.rows)
                continue
            indices = self.indices(batching)
            is_taken = np.zeros(batching.length, bool)
            is_taken[indices[: count - (batching.length - len(indices))]] = True
            taken = is_taken.repeat(batching.rows)[:size]
            self._is_used[: len(taken)] |= taken

    def indices(self, batching: Batching) -> Any:
        """Returns the indices of the batches that have an unused example, in the pass's order."""
        order = batching.order(self._number)
        if batching.length is None or batching.examples is None:
            return order[self._first // batching.rows :]
        is_used = np.ones(batching.length * batching.rows, bool)
        is_used[: batching.examples] = self._flags(0, batching.examples)
        is_done = np.asarray(is_used.reshape(batching.length, -1).all(axis=1))
        return [index for index in order if not is_done[index]]

    def count_done(self, batching: Batching) -> int:
        """Returns the number of batches that have no unused example."""
        return (batching.length or sys.maxsize) - len(self.indices(batching))

    def unused_rows(self, start: int, count: int) -> np.ndarray:
        """Returns which rows are unused, of a batch of `count` that begins at example `start`."""
        return np.flatnonzero(~self._flags(start, count))

    def _flags(self, start: int, count: int) -> np.ndarray:
        flags, known = np.arange(start, start + count) < self._first, self._is_used[start:][:count]
        flags[: len(known)] |= known
        return flags
