"""Divides files among workers, and a worker's share into lanes that are read side by side.

Everything here is a pure function of the files' sizes and first bytes, and of a seed. A position
refers to the results by index, so a change to these rules or constants invalidates stored ones.
"""

import dataclasses
import heapq
import itertools
from collections.abc import Sequence

import numpy as np

from orbitlite._input.records.formats import RecordFile

END = 2**62  # An offset past any file.
KEYS = 2**63  # A record's key is below this.
LANES = 32
WINDOW_BYTES = 64 << 20  # What a shuffle holds at once.
RECORD_OVERHEAD = 512  # The bytes that each record counts for, beyond its own.
PIECES_PER_WINDOW = 1024  # At most, since opening each takes time.
_OFFSET_BITS = 42
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_PIECES_PER_WORKER = 16  # A file that outweighs one of so many is divided among all workers.
_COMPRESSED_SLACK = 0.1  # The part of a compressed file that is not worth a second reader.


@dataclasses.dataclass(frozen=True)
class Piece:
    """The records of one file that have offsets from `start` to `stop`, and pass two filters.

    Attributes:
        index: The file's place in the listing.
        is_aligned: Whether a record is known to begin at `start`.
        band: Divides a compressed file, which can only be read from its start. Each record has a
            fixed number between 0 and 1, and is in the piece if that is in this interval.
        min_key: Records with lower keys have been used already.
    """

    file: RecordFile
    index: int
    start: int = 0
    stop: int = END
    is_aligned: bool = True
    band: tuple[float, float] = (0.0, 1.0)
    min_key: int = 0

    @property
    def size(self) -> float:
        """An estimate of the stored bytes of the piece's records."""
        part = (self.band[1] - self.band[0]) * (1 - self.min_key / KEYS)
        if (self.start, self.stop) != (0, END):
            length = max(self.file.format.length, 1)
            part *= max(min(self.stop, length) - self.start, 1) / length
        return part * self.file.size

    @property
    def is_seekable(self) -> bool:
        return not self.file.format.compression

    def between(self, start: int | None, stop: int | None) -> "Piece":
        """Returns the part between two records' offsets. None keeps that end."""
        piece = self if stop is None else dataclasses.replace(self, stop=stop)
        return piece if start is None else dataclasses.replace(piece, start=start, is_aligned=True)

    def split(self, weights: Sequence[float]) -> list["Piece"]:
        """Returns a piece for each weight, of a size in proportion to it."""
        cuts = [total / sum(weights) for total in itertools.accumulate(weights[:-1])]
        if not self.is_seekable:
            low, high = self.band
            edges = [low, *(low + cut * (high - low) for cut in cuts), high]
            return [dataclasses.replace(self, band=band) for band in itertools.pairwise(edges)]
        length = min(self.stop, self.file.size) - self.start
        offsets = [self.start, *(self.start + round(cut * length) for cut in cuts), self.stop]
        return [
            dataclasses.replace(
                self, start=a, stop=b, is_aligned=self.is_aligned and a == self.start
            )
            for a, b in itertools.pairwise(offsets)
        ]

    def addresses(self, offsets: np.ndarray) -> np.ndarray:
        """Returns a number for each record, which sorts the records of all files in their order."""
        return offsets + (self.index << _OFFSET_BITS)

    def is_in_band(self, offsets: np.ndarray) -> np.ndarray:
        # Multiples of the golden ratio spread more evenly than random numbers do.
        numbers = (offsets.astype(np.uint64) * _GOLDEN_RATIO >> np.uint64(11)) / 2**53
        return (self.band[0] <= numbers) & (numbers < self.band[1])


def file_and_offset(address: int) -> tuple[int, int]:
    """Undoes `Piece.addresses`."""
    return divmod(address, 1 << _OFFSET_BITS)


def hashed(numbers: np.ndarray, *salts: int) -> np.ndarray:
    """Returns a random key for each number, by SplitMix64. Unlike a generator, it has no state."""

    def mix(x: np.ndarray) -> np.ndarray:
        x = x + _GOLDEN_RATIO
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> np.uint64(31)

    salt = np.zeros(1, np.uint64)
    for each in salts:
        salt = mix(salt ^ np.uint64(each % 2**64))
    return (mix(mix(numbers.astype(np.uint64)) ^ salt) >> np.uint64(1)).astype(np.int64)


def shuffled(pieces: Sequence[Piece], *salts: int) -> list[Piece]:
    return [pieces[i] for i in hashed(np.arange(len(pieces)), *salts).argsort(kind="stable")]


def divide(pieces: Sequence[Piece], weights: Sequence[int]) -> list[list[Piece]]:
    """Returns each worker's share of `pieces`, in their order, with bytes in ratio to `weights`.

    A large plain file is divided among all workers, which evens out their counts of records even
    if files differ in the size of theirs. Other files are only divided to even out the bytes.
    """
    if len(weights) == 1:
        return [[*pieces]]
    workers = [worker for worker, weight in enumerate(weights) if weight]
    total = sum(piece.size for piece in pieces)
    large = total / len(workers) / _PIECES_PER_WORKER
    shares: list[list[tuple[int, Piece]]] = [[] for _ in weights]
    whole = []
    for rank, piece in enumerate(pieces):
        if piece.size > large and piece.is_seekable:
            turn = rank % len(workers)  # Rounding favours the first part.
            takers = workers[turn:] + workers[:turn]
            for worker, part in zip(takers, piece.split([weights[w] for w in takers]), strict=True):
                shares[worker].append((rank, part))
        else:
            whole.append((rank, piece))
    quota = sum(piece.size for _, piece in whole) / sum(weights)
    loads = [(0.0, worker) for worker in workers]  # A heap of the bytes taken, per weight.
    waiting = sorted(whole, key=lambda pair: (pair[1].size <= large, pair[0]), reverse=True)
    while waiting:
        (rank, piece), (load, worker) = waiting.pop(), loads[0]
        room = (quota - load) * weights[worker]
        excess = piece.size - room
        is_over = min(room, excess) > 1e-6 * piece.size
        if is_over and (piece.is_seekable or excess > _COMPRESSED_SLACK * piece.size):
            piece, rest = piece.split([room, excess])
            waiting.append((rank, rest))
        shares[worker].append((rank, piece))
        heapq.heapreplace(loads, (min(load + piece.size / weights[worker], quota), worker))
    return [[piece for _, piece in sorted(share, key=lambda pair: pair[0])] for share in shares]


def shuffled_lanes(share: Sequence[Piece], *salts: int) -> list[list[Piece]]:
    """Cuts up a share, and deals it in a random order to lanes of about equal size.

    Each window takes from every lane, so it holds records from all over even a sorted data set.
    """
    total = sum(piece.size for piece in share)
    parts = []
    for piece in share:
        count = _count_parts(piece, piece.size / total)
        parts += piece.split([1] * count) if count > 1 else [piece]
    lanes: list[list[Piece]] = [[] for _ in parts[:LANES]]
    loads = [(0.0, index) for index in range(len(lanes))]
    for part in shuffled(parts, *salts):
        load, index = loads[0]
        lanes[index].append(part)
        heapq.heapreplace(loads, (load + part.size, index))
    # Each lane starts at a random place, or all would go through equal, sorted files in step.
    for lane, cut in zip(lanes, hashed(np.arange(len(lanes)), *salts, 0) / KEYS, strict=True):
        if lane[0].is_seekable and lane[0].size > 2 * _bytes_per_window(lane[0]):
            head, lane[0] = lane[0].split([float(cut), 1 - float(cut)])
            lane.append(head)
    return lanes


def _count_parts(piece: Piece, fraction: float) -> int:
    """Returns into how many parts to cut a piece that is this `fraction` of a share.

    More parts mix better, but each has to be opened, which for a remote file means a request.
    """
    enough = fraction * LANES
    most = enough * (32 if piece.file.is_local else 2)
    if most < 1.5 or not piece.is_seekable:
        return 1
    windows = piece.size / _bytes_per_window(piece)
    return round(min(most, windows, max(enough, windows / 16)))


def _bytes_per_window(piece: Piece) -> float:
    """Estimates how much of `piece` a lane of the usual size reads for one window."""
    record_bytes = piece.file.format.record_bytes + 1
    return WINDOW_BYTES / LANES * record_bytes / (record_bytes + RECORD_OVERHEAD)
