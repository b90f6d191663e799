"""A place in a pass over record files: which records have been used, by any number of workers.

A worker reads its lanes a window at a time, and hands out each window's records in the order of
their keys. A record's key is its address, or with a shuffle a hash of that. So what a worker has
used is all before its window, and the records in it below one key. When the workers change, the
rest of all shares is divided anew. A place lists these divisions, so that they can be repeated.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from orbitlite._base import by_worker
from orbitlite._base.types import Json
from orbitlite._input.errors import PositionLost
from orbitlite._input.records import pieces
from orbitlite._input.records.formats import RecordFile
from orbitlite._input.records.pieces import Piece

# A place in a lane: a piece's index, and its next record's offset, or None at the piece's start.
Mark: TypeAlias = tuple[int, int | None]


class Cursor(NamedTuple):
    """How far a worker is: where its window starts and stops in each lane, and its next key."""

    starts: Sequence[Mark]
    stops: Sequence[Mark]
    key: int


class Division(NamedTuple):
    """A division of records among workers, and the cursor of each: None if it has used none."""

    weights: tuple[int, ...]
    cursors: Mapping[int, Cursor | None]


@dataclasses.dataclass(frozen=True)
class Place:
    """A place in the pass with this `number`. The last of the `divisions` is the current one."""

    number: int
    seed: int
    shuffle: bool
    divisions: tuple[Division, ...] = ()

    def keys(self, addresses: np.ndarray) -> np.ndarray:
        """Returns the keys by which the records of a window are sorted."""
        return pieces.hashed(addresses, self.seed, self.number) if self.shuffle else addresses

    def divided(self, rows: Sequence[int], worker: int) -> Self:
        """Returns this place for `worker`, if each worker takes so many `rows` of a batch."""
        weights = tuple(count // math.gcd(*rows) for count in rows)
        last = self.divisions[-1] if self.divisions else None
        is_kept = last is not None and last.weights == weights
        if last and not last.cursors.keys() >= {
            *([worker] if is_kept else range(len(last.weights)))
        }:
            raise PositionLost(f"the position is that of one worker of {len(last.weights)}")
        if is_kept:
            return self
        earlier = [each for each in self.divisions if any(each.cursors.values())]
        return dataclasses.replace(self, divisions=(*earlier, Division(weights, {worker: None})))

    def at(self, worker: int, cursor: Cursor | None) -> Self:
        """Returns the place where `worker` is at `cursor`. Each other worker knows its own."""
        *earlier, last = self.divisions
        return dataclasses.replace(self, divisions=(*earlier, Division(last[0], {worker: cursor})))

    def lanes(self, files: Sequence[RecordFile], worker: int) -> list[list[Piece]]:
        """Returns the lanes of `worker` in the current division, which its cursor refers to."""
        left = [Piece(file, index) for index, file in enumerate(files)]
        *earlier, last = self.divisions
        for weights, cursors in earlier:
            shares = enumerate(self._divide(left, weights))
            left = [p for w, share in shares for p in self._unused(share, w, cursors[w])]
        return self._lanes_of(self._divide(left, last.weights)[worker], worker)

    def to_json(self) -> dict[str, Json]:
        divisions = [
            {"weights": [*weights], "cursors": by_worker.pack(cursors)}
            for weights, cursors in self.divisions
        ]
        return {"pass": self.number, "seed": self.seed, "shuffle": self.shuffle} | {
            "divisions": divisions
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Json]) -> Self:
        """Undoes `to_json`. Raises LookupError, TypeError or ValueError if `saved` is malformed."""
        divisions = tuple(map(_division_from_json, saved["divisions"]))
        if any(len(cursors) < len(weights) for weights, cursors in divisions[:-1]):
            raise ValueError("a worker's cursor is missing")
        seed = count_from_json(saved["seed"], least=-pieces.KEYS)
        return cls(count_from_json(saved["pass"]), seed, bool(saved["shuffle"]), divisions)

    def _divide(self, left: list[Piece], weights: Sequence[int]) -> list[list[Piece]]:
        left = sorted((p for p in left if p.start < p.stop), key=lambda p: (p.index, p.start))
        order = pieces.shuffled(left, self.seed, self.number, -1) if self.shuffle else left
        return pieces.divide(order, weights)

    def _lanes_of(self, share: list[Piece], worker: int) -> list[list[Piece]]:
        if not self.shuffle:
            return [share]
        return pieces.shuffled_lanes(share, self.seed, self.number, worker)

    def _unused(self, share: list[Piece], worker: int, cursor: Cursor | None) -> Iterator[Piece]:
        """Yields what `worker` has left of its `share`."""
        if cursor is None:
            yield from share
            return
        lanes = self._lanes_of(share, worker)
        for lane, start, stop in zip(lanes, cursor.starts, cursor.stops, strict=True):
            for piece in _between(lane, start, stop):
                yield from self._from_key(piece, cursor.key)
            yield from _between(lane, stop, (len(lane), None))

    def _from_key(self, piece: Piece, key: int) -> list[Piece]:
        """Returns the part of `piece` whose records have keys of at least `key`, if any."""
        if self.shuffle:
            return [dataclasses.replace(piece, min_key=max(piece.min_key, key))]
        index, offset = pieces.file_and_offset(key)
        if (piece.index, piece.start) >= (index, offset):
            return [piece]
        return [piece.between(offset, None)] if piece.index == index else []


def count_from_json(value: Json, least: int = 0) -> int:
    if type(value) is not int or not least <= value < pieces.KEYS:
        raise ValueError("a number is out of range")
    return value


def _between(lane: list[Piece], start: Mark, stop: Mark) -> Iterator[Piece]:
    for index in range(start[0], stop[0] + (stop[1] is not None)):
        ends = (offset if at == index else None for at, offset in (start, stop))
        yield lane[index].between(*ends)


def _division_from_json(saved: Mapping[str, Json]) -> Division:
    def marks(pairs: Json) -> list[Mark]:
        return [
            (count_from_json(i), None if at is None else count_from_json(at)) for i, at in pairs
        ]

    def cursor(starts: Json, stops: Json, key: Json) -> Cursor:
        return Cursor(marks(starts), marks(stops), count_from_json(key))

    weights = tuple(map(count_from_json, saved["weights"]))
    cursors = by_worker.unpack(saved["cursors"])
    if not any(weights) or not all(0 <= worker < len(weights) for worker in cursors):
        raise ValueError("the workers do not add up")
    return Division(weights, {w: each and cursor(*each) for w, each in cursors.items()})
