"""Reads a worker's records from a place on, and tells the place after any number of them."""

import collections
import dataclasses
import itertools
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

import numpy as np

from orbitlite._input.records import pieces
from orbitlite._input.records.formats import Chunk, RecordFile
from orbitlite._input.records.pieces import Piece
from orbitlite._input.records.places import Cursor, Mark, Place

_BLOCK_BYTES = 2 << 20
_UNSHUFFLED_WINDOWS = 16  # So many take the memory of one shuffled window.
# A place before the remembered windows takes a reread, but nothing reads that far ahead.
_ROWS_REMEMBERED = 1 << 20
_WINDOWS_REMEMBERED = 4
_NO_RECORDS = np.empty(0, object)


class _Span(NamedTuple):
    """What is remembered of a window. `first` counts the stream's records before it."""

    first: int
    place: Place
    starts: list[Mark]
    stops: list[Mark]
    keys: np.ndarray

    @property
    def end(self) -> int:
        return self.first + len(self.keys)


class _Window(NamedTuple):
    span: _Span
    records: np.ndarray
    addresses: np.ndarray


class Stream:
    """One worker's records from `place` to the end of its pass.

    With `later`, a sole worker goes on for ever, in passes that are ordered as that place's is.
    """

    def __init__(
        self, files: Sequence[RecordFile], place: Place, worker: int, later: Place | None
    ) -> None:
        self.place, self._worker = place, worker
        self._reader = _Reader(files, place, worker, later)
        self._lock = threading.Lock()
        self._blocks: Iterator[np.ndarray] = iter(())
        self._next_index: int | None = None
        self._spans: collections.deque[_Span] = collections.deque()

    def block(self, index: int, rows: int = 1) -> np.ndarray:
        """Returns block `index`, a multiple of `rows` records unless it is the last, or none.

        It is fast only if the blocks are asked for in order.
        """
        with self._lock:
            if index != self._next_index:
                blocks = _blocks(self._reader, rows, self._spans)
                self._blocks = itertools.islice(blocks, index, None)
            self._next_index = None  # After an error, the next call meets it again.
            records = next(self._blocks, _NO_RECORDS)
            self._next_index = index + 1
            return records

    def place_after(self, rows: int) -> Place:
        """Returns the place after the first `rows` records, or after all if there are fewer."""
        spans: Iterable[_Span]
        spans = remembered = self._spans.copy()
        if remembered and remembered[0].first >= rows:
            spans = (window.span for window in self._reader.windows())
        span = None
        for span in spans if rows else ():
            if rows <= span.end:
                break
        if span is None:
            return self.place.at(self._worker, self.place.divisions[-1].cursors[self._worker])
        if rows >= span.end:
            return span.place.at(self._worker, Cursor(span.stops, span.stops, 0))
        key = int(span.keys[rows - span.first])
        return span.place.at(self._worker, Cursor(span.starts, span.stops, key))

    def records_after(self, rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rereads what has been read after `rows` records. Yields records and their addresses."""
        count = self._spans[-1].end - rows if self._spans else 0
        for window in dataclasses.replace(self._reader, place=self.place_after(rows)).windows():
            if window.span.first >= count:
                return
            yield window.records, window.addresses


@dataclasses.dataclass(frozen=True)
class _Reader:
    files: Sequence[RecordFile]
    place: Place
    worker: int
    later: Place | None

    def windows(self) -> Iterator[_Window]:
        """Yields the windows that have a record. It depends on nothing but the fields."""
        place, rows = self.place, 0
        while True:
            before = rows
            for window in self._windows_of_pass(place, rows):
                rows = window.span.end
                yield window
            if self.later is None or (rows == before and place is not self.place):
                return
            place = dataclasses.replace(self.later, number=place.number + 1).divided([1], 0)

    def _windows_of_pass(self, place: Place, rows: int) -> Iterator[_Window]:
        layout = place.lanes(self.files, self.worker)
        cursor = place.divisions[-1].cursors[self.worker]
        starts, _, min_key = cursor or ([(0, None)] * len(layout), (), 0)
        lanes = [_Lane(lane, mark, place) for lane, mark in zip(layout, starts, strict=True)]
        size = pieces.WINDOW_BYTES / (1 if place.shuffle else _UNSHUFFLED_WINDOWS)
        # A lane gives in proportion to its size, so that all end together.
        share = size / (sum(lane.size for lane in lanes) or 1)
        with futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "orbitlite-lane") as pool:
            while active := [lane for lane in lanes if not lane.has_ended]:
                starts = [lane.mark for lane in lanes]
                taken = pool.map(lambda lane: lane.take(share * lane.size), active)
                if chunks := [*itertools.chain(*taken)]:
                    records, addresses = map(np.concatenate, zip(*chunks, strict=True))
                    order = (keys := place.keys(addresses)).argsort()
                    order = order[keys[order] >= min_key]
                    span = _Span(rows, place, starts, [lane.mark for lane in lanes], keys[order])
                    if span.end > rows:
                        yield _Window(span, records[order], addresses[order])
                    rows = span.end
                min_key = 0


class _Lane:
    """Reads a list of pieces in turn. Where `take` stops depends only on the mark it starts at."""

    def __init__(self, lane: list[Piece], mark: Mark, place: Place) -> None:
        self._pieces, self._place = lane, place
        self.size = sum(piece.size for piece in lane)
        self.mark = mark
        self._chunks: Iterator[Chunk] | None = None
        self._pending: Chunk | None = None  # Read, and not yet taken. It begins at the mark.

    @property
    def has_ended(self) -> bool:
        return self.mark[0] >= len(self._pieces)

    def take(self, budget: float) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the next records, with their addresses, until they fill `budget` bytes."""
        taken, budget = [], math.ceil(budget)
        while budget > 0 and not self.has_ended:
            piece = self._pieces[self.mark[0]]
            if chunk := self._pending or self._read():
                lengths = np.fromiter(map(len, chunk.records), np.int64, len(chunk.records))
                costs = (lengths + pieces.RECORD_OVERHEAD).cumsum()
                count = min(int(costs.searchsorted(budget)) + 1, len(costs))
                taken.append((chunk.records[:count], piece.addresses(chunk.offsets[:count])))
                budget -= int(costs[count - 1])
                chunk = chunk.select(slice(count, None)) if count < len(costs) else self._read()
            self._pending = chunk
            if chunk:
                self.mark = self.mark[0], int(chunk.offsets[0])
            else:
                self.mark, self._chunks = (self.mark[0] + 1, None), None
                budget -= pieces.WINDOW_BYTES // pieces.PIECES_PER_WINDOW
        return taken

    def _read(self) -> Chunk | None:
        """Returns the next records of the current piece, or None at its end."""
        index, offset = self.mark
        piece = self._pieces[index].between(offset, None)
        if self._chunks is None:
            self._chunks = piece.file.chunks(piece.start, piece.stop, is_aligned=piece.is_aligned)
        for chunk in self._chunks:
            if piece.band != (0, 1):
                chunk = chunk.select(piece.is_in_band(chunk.offsets))
            if piece.min_key:
                keys = self._place.keys(piece.addresses(chunk.offsets))
                chunk = chunk.select(keys >= piece.min_key)
            if len(chunk.records):
                return chunk
        return None


def _blocks(reader: _Reader, rows: int, spans: collections.deque[_Span]) -> Iterator[np.ndarray]:
    """Yields the records in blocks while a thread reads the next window, and fills `spans`.

    A block holds whole batches of `rows`, which `Dataset.rebatch` can then slice without a copy.
    """
    windows, rest = reader.windows(), _NO_RECORDS
    thread = futures.ThreadPoolExecutor(1, "orbitlite-window")
    coming = thread.submit(next, windows, None)
    while window := coming.result():
        coming = thread.submit(next, windows, None)
        if not spans or spans[-1].end == window.span.first:  # Unless it is being read again.
            spans.append(window.span)
        while len(spans) > _WINDOWS_REMEMBERED:
            if spans[-_WINDOWS_REMEMBERED].end - spans[0].end < _ROWS_REMEMBERED:
                break
            spans.popleft()
        records = np.concatenate([rest, window.records])
        records, rest = np.split(records, [len(records) - len(records) % rows])
        sample = window.records[:: len(window.records) // 64 + 1]
        batch_bytes = rows * (sum(map(len, sample)) // len(sample) + pieces.RECORD_OVERHEAD)
        size = rows * (_BLOCK_BYTES // batch_bytes + 1)
        yield from (records[i : i + size] for i in range(0, len(records), size))
    if len(rest):
        yield rest
