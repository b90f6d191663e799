"""The TFRecord format: finds where a record begins, and reads from there with `tf.data`.

A record is a header (its length in 8 bytes, and their checksum), the data, and the data's checksum.
"""

import functools
import struct
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from orbitlite._input import pipelines
from orbitlite._input.records import _private

HEADER = 12
FRAME = 16  # The bytes that a record has beside its data.
_BUFFER_BYTES = 256 << 10
_CRC32C_POLYNOMIAL = 0x82F63B78
_CRC_MASK = 0xA282EAD8
_SIGNATURE = {"output_types": [tf.string], "output_shapes": [[None]]}


def batches(path: str, compression: str, offset: int, rows: int) -> Iterator[np.ndarray]:
    """Yields arrays of up to `rows` records, from the record at `offset` to the file's end."""
    with tf.device("CPU:0"):
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=[path],
            compression_type=compression,
            buffer_size=_BUFFER_BYTES,
            byte_offsets=[offset],
        )
        variant = tf.raw_ops.BatchDataset(input_dataset=variant, batch_size=rows, **_SIGNATURE)
        dataset = tf.data.experimental.from_variant(variant, tf.TensorSpec([None], tf.string))
        # A dataset with `byte_offsets` cannot be turned into a graph, which every rewrite does.
        iterator = iter(dataset.with_options(pipelines.on_demand()))
    while True:
        with tf.device("CPU:0"):
            batch = next(iterator, None)
        if batch is None:
            return
        yield batch.numpy()


def small_file(path: str, compression: str, offset: int) -> Iterator[np.ndarray]:
    """Like `batches`, with all records in one. It spares the milliseconds that a dataset takes."""
    records = np.array([*_private.records_in(path, compression)], object)
    spans = np.fromiter(map(len, records), np.int64, len(records)) + FRAME
    yield records[spans.cumsum() > offset]


def is_header(data: bytes) -> bool:
    """Whether `data` begins with a record's header."""
    return len(data) >= HEADER and _checksum(data[:8]) == struct.unpack_from("<I", data, 8)[0]


def find_header(data: bytes) -> int:
    """Returns the offset of the first whole header in `data`, or -1."""
    array = np.frombuffer(data, np.uint8)
    count = max(len(array) - HEADER + 1, 0)
    # No record has 4 GiB, and a run of zeros is not worth a checksum.
    high, stored = ([array[i : i + count] for i in range(k, k + 4)] for k in (4, 8))
    places = np.flatnonzero(~np.any(high, axis=0) & np.any(stored, axis=0))
    return next((i for i in places.tolist() if is_header(data[i : i + HEADER])), -1)


def longest_in(head: bytes) -> int:
    """Returns the greatest length of the first few records, whose headers are in `head`."""
    offset, lengths = 0, [0]
    while len(lengths) <= 4 and is_header(head[offset : offset + HEADER]):
        lengths += struct.unpack_from("<Q", head, offset)
        offset += lengths[-1] + FRAME
    return max(lengths)


def _checksum(data: bytes) -> int:
    """Returns the masked CRC-32C that TFRecord files store."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF


@functools.cache
def _crc_table() -> list[int]:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * _CRC32C_POLYNOMIAL
    return table.tolist()
