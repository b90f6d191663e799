"""Writes files of numbered records, and reads them as a job's workers would, in one process."""

import gzip
import itertools
import json
import zlib

import tensorflow as tf

from orbitlite._base import by_worker
from orbitlite._input.records.listing import list_files
from orbitlite._input.records.places import Place
from orbitlite._input.records.stream import Stream

FORMATS = [*itertools.product(("tfrecord", "lines"), ("plain", "gzip", "zlib"))]
COMPRESS = {"plain": bytes, "gzip": gzip.compress, "zlib": zlib.compress}


def write(path, records, kind="tfrecord", compression="plain"):
    if kind == "tfrecord":
        with tf.io.TFRecordWriter(str(path)) as writer:
            for record in records:
                writer.write(record)
    content = path.read_bytes() if kind == "tfrecord" else b"".join(r + b"\n" for r in records)
    path.write_bytes(COMPRESS[compression](content))
    return path


def write_numbers(folder, counts, kind="tfrecord", compression="plain", width=lambda number: 8):
    """Writes 0, 1, 2 and so on as padded text, `counts[i]` of them to file `i`."""
    folder.mkdir(exist_ok=True)
    numbers = itertools.count()
    for index, count in enumerate(counts):
        records = [b"%*d" % (width(n), n) for n in itertools.islice(numbers, count)]
        write(folder / f"part-{index:03}", records, kind, compression)
    return folder


def parse_numbers(records):
    return tf.strings.to_number(records, tf.int64)


def files_in(folder, header=False):
    return list_files([str(folder)], has_header=header).files


def records_of(stream):
    blocks = itertools.takewhile(len, map(stream.block, itertools.count()))
    return itertools.chain.from_iterable(blocks)


def streams_at(files, place, rows):
    """Returns the stream of each worker, if they take so many `rows` of each batch."""
    return [Stream(files, place.divided(rows, w), w, None) for w in range(len(rows))]


def read_all(folder, header=False, workers=1):
    streams = streams_at(files_in(folder, header), Place(0, 0, False), [1] * workers)
    return [record for stream in streams for record in records_of(stream)]


def as_restored(states):
    """Returns what a resumed worker gets of the states that all workers saved."""
    states = json.loads(json.dumps(states))
    return by_worker.merged(states[0], states)
