"""Tells a file's format from its content, and reads the records in a range of its bytes.

A record's offset is that of its first byte. In a compressed file, offsets count decompressed bytes.
"""

import collections
import contextlib
import dataclasses
import functools
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base import files
from orbitlite._input.errors import DamagedFile
from orbitlite._input.records import tfrecords

_HEAD_BYTES, _HEADER_BYTES = 16 << 10, 1 << 10
_MIN_BLOCK_BYTES, _BLOCK_BYTES = 256, 128 << 10
_MAX_BATCH_ROWS, _MAX_BATCH_BYTES = 1024, 1 << 20
_BOM = b"\xef\xbb\xbf"
_BEFORE_FIRST_LINE = re.compile(rb"(%b)?\s*" % _BOM)
_COMPRESSIONS = {b"\x1f\x8b": "GZIP"} | {b"x%c" % level: "ZLIB" for level in b"\x01\x5e\x9c\xda"}
_UNREADABLE = {
    rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|([^\0]\0){4}|(\0[^\0]){4}": (
        "is text in UTF-16 or UTF-32. Save it as UTF-8"
    ),
    rb"PK\x03\x04|BZh.1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd": (
        "is compressed by zip, bzip2, xz or zstd. Unpack it, or use gzip"
    ),
    rb"[^\0]*\0": "has a NUL byte, so it is not text, and as TFRecords it is damaged at byte 0",
    rb"[^\n]*\r[^\n]+\Z": "ends its lines with a bare carriage return. Save it with LF or CRLF",
}


class Chunk(NamedTuple):
    """Consecutive records of one file."""

    records: np.ndarray  # Of `bytes` objects.
    offsets: np.ndarray

    def select(self, index: slice | np.ndarray) -> "Chunk":
        return Chunk(self.records[index], self.offsets[index])


class Format(NamedTuple):
    """What the first bytes of a file tell."""

    kind: str | None  # "TFRecord", "text", or None if the file is empty.
    compression: str  # As `tf.data` names it.
    length: int  # After decompression, which makes it an estimate.
    record_bytes: int  # The length of a long record.
    first_line: int  # An offset inside the first line that is not blank.
    header: bytes  # The start of that line, if it names the columns.
    checksum: int  # Of the first bytes after decompression, so without gzip's time stamp.


@dataclasses.dataclass(frozen=True)
class RecordFile:
    """A file of TFRecords or lines. `size` is its stored length when it was listed."""

    path: str
    size: int
    has_header: bool = False

    @functools.cached_property
    def is_local(self) -> bool:
        return files.local_path(self.path) is not None

    @functools.cached_property
    def format(self) -> Format:
        """Reads the file's first bytes. Raises ValueError unless it holds TFRecords or text."""
        head = stored = self.read(0, _HEAD_BYTES)
        compression = "" if tfrecords.is_header(stored) else _COMPRESSIONS.get(stored[:2], "")
        if compression:
            try:
                head = b"".join(_inflated([stored], is_whole=False))
            except zlib.error as error:
                if not stored.startswith(b"x^"):  # Text may begin so too.
                    message = f"{self.path} is damaged in its first {len(stored)} bytes: {error}."
                    raise DamagedFile(None, None, message) from None
                compression = ""
        length, head = self.size * len(head) // max(len(stored), 1), head[:_HEAD_BYTES]
        if tfrecords.is_header(head):
            found = "TFRecord", compression, length, tfrecords.longest_in(head), 0, b""
            return Format(*found, zlib.crc32(head))
        for pattern, problem in _UNREADABLE.items():
            if re.match(pattern, head, re.DOTALL):
                raise ValueError(f"{self.path} {problem}.")
        line_bytes = len(head) // (head.count(b"\n") + 1)
        first_line = next(_BEFORE_FIRST_LINE.finditer(head)).end()
        header = head[first_line : first_line + _HEADER_BYTES] if self.has_header else b""
        header = header.partition(b"\n")[0].rstrip()
        kind = "text" if head else None
        return Format(kind, compression, length, line_bytes, first_line, header, zlib.crc32(head))

    def read(self, start: int, count: int) -> bytes:
        """Returns up to `count` stored bytes."""
        with files.opened(self.path) as file:
            file.seek(start)
            return file.read(count)

    def chunks(self, start: int, stop: int, *, is_aligned: bool) -> Iterator[Chunk]:
        """Yields the records whose offsets are in a range. `is_aligned`: one is at `start`."""
        read = self._tfrecords if self.format.kind == "TFRecord" else self._lines
        for chunk in read(start, stop, is_aligned):
            yield chunk.select(slice(np.searchsorted(chunk.offsets, stop)))

    def byte(self, offset: int) -> str:
        """Returns a phrase for an offset, such as "byte 7"."""
        return f"{'decompressed ' if self.format.compression else ''}byte {offset}"

    def _damage(self, offset: int, problem: str) -> DamagedFile:
        message = f"{self.path} is damaged at {self.byte(offset)}: {problem}. Write it again."
        return DamagedFile(None, None, message)

    def _lines(self, start: int, stop: int, is_aligned: bool) -> Iterator[Chunk]:
        """Yields lines without their ends, except blank ones and the header."""
        offset, rest = start - (not is_aligned), b""
        blocks = self._blocks(
            offset, min(stop - offset + self.format.record_bytes + 1, _BLOCK_BYTES)
        )
        while offset < stop:
            block = next(blocks, b"")
            lines = (text := rest + block).split(b"\n")
            rest = lines.pop() if block else b""
            spans = np.fromiter(map(len, lines), np.int64, len(lines)) + 1
            ends = offset + spans.cumsum()
            if offset == 0 and lines:
                lines[0] = lines[0].removeprefix(_BOM)
            if b"\r" in text:
                lines = [line.rstrip(b"\r") for line in lines]
            is_record = np.fromiter(map(bool, map(bytes.strip, lines)), bool, len(lines))
            first = max(start, self.format.first_line + 1) if self.has_header else start
            chunk = Chunk(np.array(lines, object), ends - spans)
            yield chunk.select(is_record & (chunk.offsets >= first))
            offset = offset + int(spans.sum()) if block else stop

    def _tfrecords(self, start: int, stop: int, is_aligned: bool) -> Iterator[Chunk]:
        offset = start if is_aligned else self._record_at_or_after(start)
        batches = self._batches(offset, stop)
        try:
            while offset < stop and (records := next(batches, None)) is not None:
                spans = np.fromiter(map(len, records), np.int64, len(records)) + tfrecords.FRAME
                offsets = offset + spans.cumsum() - spans
                offset += int(spans[offsets < stop].sum())
                yield Chunk(records, offsets)
        except tf.errors.DataLossError as error:
            raise self._damage_after(offset, files.reason(error)) from None
        # TensorFlow takes a file that is cut off in a record's header for one that has ended.
        if offset < stop and not self._ends_at(offset):
            raise self._damage_after(offset, "truncated record")
        # Whoever reads on from `stop` searches for a header, and would pass over a damaged one.
        # It could also find one inside a record.
        is_cut = stop <= offset and stop < self.size and not self.format.compression
        if is_cut and (found := self._record_at_or_after(stop)) != offset:
            problem = "corrupted record" if found > offset else "a record holds other TFRecords"
            raise self._damage(min(found, offset), problem)

    def _batches(self, offset: int, stop: int) -> Iterator[np.ndarray]:
        """Yields the TFRecords from `offset` on, in batches that go little further than `stop`."""
        _, compression, length, record_bytes, *_ = self.format
        span = record_bytes + tfrecords.FRAME
        if length <= min(_MAX_BATCH_BYTES, _MAX_BATCH_ROWS * span):
            return tfrecords.small_file(self.path, compression, offset)
        rows = min(max(stop - offset, 0), _MAX_BATCH_BYTES) // span + 1
        return tfrecords.batches(self.path, compression, offset, min(rows, _MAX_BATCH_ROWS))

    def _damage_after(self, offset: int, problem: str) -> DamagedFile:
        """Returns the error for the first record from `offset` on that cannot be read."""
        with contextlib.suppress(tf.errors.DataLossError):
            for (record,) in tfrecords.batches(self.path, self.format.compression, offset, 1):
                offset += len(record) + tfrecords.FRAME
        problem = re.split(r" at \d| \[Op:", problem)[0]
        return self._damage(offset, problem)

    def _record_at_or_after(self, start: int) -> int:
        """Returns the first offset from `start` on with a valid header, or else the file's size."""
        count = min(_HEAD_BYTES + self.format.record_bytes, _MAX_BATCH_BYTES)
        with files.opened(self.path) as file:
            for offset in range(start, self.size, count):
                file.seek(offset)
                if (found := tfrecords.find_header(file.read(count + tfrecords.HEADER - 1))) >= 0:
                    return offset + found
        return self.size

    def _ends_at(self, offset: int) -> bool:
        """Whether the content is `offset` bytes long. Raises if a compressed stream is cut off."""
        if not self.format.compression:
            return offset >= self.size
        # Gzip ends with the length of its last member. Zlib has none, so it is inflated again.
        is_gzip = self.format.compression == "GZIP"
        if is_gzip and self.read(self.size - 4, 4) == struct.pack("<I", offset % 2**32):
            return True
        return not collections.deque(self._blocks(offset, _BLOCK_BYTES), maxlen=1)

    def _blocks(self, start: int, size: int) -> Iterator[bytes]:
        """Yields the content from offset `start` on, in blocks that are not empty."""
        with files.opened(self.path) as file:
            stored = iter(functools.partial(file.read, max(size, _MIN_BLOCK_BYTES)), b"")
            if not self.format.compression:
                file.seek(start)
                yield from stored
                return
            offset = 0
            try:
                for block in _inflated(stored):
                    if wanted := block[max(start - offset, 0) :]:
                        yield wanted
                    offset += len(block)
            except zlib.error as error:
                raise self._damage(offset, str(error)) from None


def _inflated(blocks: Iterable[bytes], *, is_whole: bool = True) -> Iterator[bytes]:
    """Decompresses zlib or gzip data, which may be several streams joined by `cat`."""
    inflater = None
    for block in blocks:
        while block:
            inflater = inflater or zlib.decompressobj(zlib.MAX_WBITS | 32)
            yield inflater.decompress(block)
            block, inflater = inflater.unused_data, None if inflater.eof else inflater
    if inflater and is_whole:
        raise zlib.error("truncated file")
