"""`RecordFiles`: its speed beside a hand-written pipeline, many files, and the time to resume."""

import argparse
import collections
import contextlib
import functools
import itertools
import os
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import orbitlite
from benchmarks.tables import print_table
from orbitlite._input.feed import Feed
from orbitlite._placement.placement import placement_of
from orbitlite.data import RecordFiles

Clock = Callable[[], float]
SHUFFLE_BUFFER = 10_000


class Workload(NamedTuple):
    """Files of `tf.train.Example`s with 13 floats, 26 ids and `blob` random bytes, or of CSV."""

    files: int
    records: int
    batch_size: int
    blob: int = 0
    compression: str = ""
    is_text: bool = False


WORKLOADS = {
    "Small records": Workload(16, 500_000, 1024),
    "Small records, batches of 32": Workload(16, 200_000, 32),
    "Small records, gzip": Workload(16, 500_000, 1024, compression="GZIP"),
    "Small records, 2,000 files": Workload(2000, 200_000, 1024),
    "Records of 4 KiB": Workload(16, 100_000, 256, blob=4 << 10),
    "Records of 100 KiB": Workload(16, 10_000, 64, blob=100 << 10),
    "CSV lines": Workload(16, 500_000, 1024, is_text=True),
}


def parse_examples(records: tf.Tensor) -> Any:
    features = {
        "dense": tf.io.FixedLenFeature([13], tf.float32),
        "ids": tf.io.FixedLenFeature([26], tf.int64),
        "blob": tf.io.FixedLenFeature([], tf.string),
    }
    parsed = tf.io.parse_example(records, features)
    return parsed["dense"], parsed["ids"], tf.strings.length(parsed["blob"])


def parse_lines(lines: tf.Tensor) -> tf.Tensor:
    return tf.stack(tf.io.decode_csv(lines, [0.0] * 13), axis=1)


def augment(records: tf.Tensor) -> Any:
    dense, ids, _ = parse_examples(records)
    return dense + tf.random.normal(tf.shape(dense)), tf.cast(ids, tf.float32)


@contextlib.contextmanager
def written(workload: Workload) -> Iterator[str]:
    """Context manager: writes the workload's files, and gives their pattern."""
    random = np.random.default_rng(0)

    def record() -> bytes:
        if workload.is_text:
            return b",".join(b"%.4f" % number for number in random.random(13)) + b"\n"
        features = (example := tf.train.Example()).features.feature
        features["dense"].float_list.value.extend(random.random(13))
        features["ids"].int64_list.value.extend(random.integers(10**6, size=26))
        features["blob"].bytes_list.value.append(random.bytes(workload.blob))
        return example.SerializeToString()

    records = itertools.cycle([record() for _ in range(500)])
    with tempfile.TemporaryDirectory() as folder:
        for index in range(workload.files):
            path = os.path.join(folder, f"part-{index:05}")
            own = itertools.islice(records, max(workload.records // workload.files, 1))
            if workload.is_text:
                pathlib.Path(path).write_bytes(b"".join(own))
                continue
            with tf.io.TFRecordWriter(path, workload.compression) as writer:
                collections.deque(map(writer.write, own), maxlen=0)
        yield os.path.join(folder, "part-*")


def by_hand(pattern: str, workload: Workload, parse: Any, shuffle: bool) -> tf.data.Dataset:
    reader = tf.data.TextLineDataset if workload.is_text else tf.data.TFRecordDataset
    records = tf.data.Dataset.list_files(pattern, shuffle).interleave(
        lambda name: reader(name, workload.compression), num_parallel_calls=tf.data.AUTOTUNE
    )
    batches = (records.shuffle(SHUFFLE_BUFFER) if shuffle else records).batch(workload.batch_size)
    return batches.map(parse, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def feed_of(data: object) -> Feed:
    return Feed(data, placement_of(None))


def seconds(clock: Clock, function: Callable[[], object]) -> float:
    start = clock()
    function()
    return clock() - start


def reading(workload: Workload, rounds: int, clock: Clock) -> list[str]:
    """Races whole passes in turns. Returns both rates and their ratio, unshuffled and shuffled."""
    parse, cells = parse_lines if workload.is_text else parse_examples, []
    with written(workload) as pattern:
        for shuffle in (False, True):
            ours = RecordFiles(pattern, workload.batch_size, parse, shuffle)
            feeds = feed_of(by_hand(pattern, workload, parse, shuffle)), feed_of(ours)
            times = [[seconds(clock, pass_over(feed)) for feed in feeds] for _ in range(rounds)]
            theirs, own = map(statistics.median, zip(*times, strict=True))
            cells += [f"{workload.records / secs / 1e3:,.1f}" for secs in (theirs, own)]
            cells.append(f"{theirs / own:.2f}")
    return cells


@functools.cache
def pass_over(feed: Feed) -> Callable[[], object]:
    """Returns a function that reads one pass in a graph loop, as a Trainer does."""

    @tf.function(input_signature=[tf.data.IteratorSpec(feed.element_spec)], autograph=False)
    def drain(iterator: tf.data.Iterator) -> tf.Tensor:
        def read(_: tf.Tensor) -> list[tf.Tensor]:
            return [iterator.get_next_as_optional().has_value()]

        return tf.while_loop(tf.identity, read, [True])[0]

    traced = drain.get_concrete_function()
    return lambda: feed.run(lambda iterator, _: int(traced(iterator)), 1)


def costs_of_files(count: int, clock: Clock) -> list[float]:
    """Returns the seconds to construct, to read a first batch, to save, and to resume."""
    with written(Workload(count, 20 * count, 32)) as pattern, tempfile.TemporaryDirectory() as run:
        feeds: list[Feed] = []

        def construct() -> None:
            feeds.append(feed_of(RecordFiles(pattern, 32, parse_examples, shuffle=True)))

        def save() -> None:
            with manager_of(feeds[-1], run) as manager:
                manager.save()

        def resume() -> None:
            construct()
            restore(feeds[-1], run)

        return [seconds(clock, f) for f in (construct, lambda: feeds[0].skip(1), save, resume)]


def manager_of(feed: Feed, folder: str) -> orbitlite.CheckpointManager:
    manager = orbitlite.CheckpointManager(folder, {"step": tf.Variable(0)})
    manager.track("input", feed)
    feed.prepare_to_save()
    return manager


def restore(feed: Feed, folder: str) -> None:
    """Resumes `feed` from `folder`, up to its first batch."""
    with manager_of(feed, folder) as manager:
        manager.restore_or_initialize()
        feed.skip(1)


def resuming(make: Callable[[], object], step: int, rounds: int, clock: Clock) -> float:
    """Returns the seconds from making the data anew to its first batch after `step`."""
    with tempfile.TemporaryDirectory() as folder:
        with manager_of(feed := feed_of(make()), folder) as manager:
            feed.skip(step)
            manager.save()
        again = functools.partial(seconds, clock, lambda: restore(feed_of(make()), folder))
        return statistics.median(again() for _ in range(rounds))


def main(argv: Sequence[str] | None = None) -> None:
    """Prints three tables."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks records", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    given = parser.parse_args(argv)
    clock = time.process_time if given.cpu_time else time.perf_counter

    def scaled(count: int) -> int:
        return max(round(count * given.scale), 1)

    rows = []
    for name, workload in WORKLOADS.items():
        files = max(scaled(workload.files), min(workload.files, 16))
        sized = workload._replace(files=files, records=scaled(workload.records))
        rows.append([name, *reading(sized, given.rounds, clock)])
    header = ["By hand", "RecordFiles", "Ratio"]
    header += [f"Shuffled: {title}" for title in header]
    print_table("**Reading**, in thousands of records a second", ["", *header], rows)

    counts = scaled(1000), scaled(10_000)
    few, many = np.median(
        [[costs_of_files(count, clock) for count in counts] for _ in range(given.rounds)], axis=0
    )
    named = {f"{counts[0]:,} files": few, f"{counts[1]:,} files": many, "Ratio": many / few}
    rows = [[name, *(f"{value:.2f}" for value in values)] for name, values in named.items()]
    header = ["", "Construct", "First batch", "Save", "Resume"]
    print_table("**Many files**, in seconds", header, rows)

    steps = scaled(1000), scaled(100_000)
    with written(workload := Workload(16, scaled(1_000_000), 8)) as pattern:
        makers = {
            "RecordFiles": lambda: RecordFiles(pattern, 8, augment, shuffle=True, repeat=True),
            "`tf.data`": lambda: by_hand(pattern, workload, augment, shuffle=True).repeat(),
        }
        rows = [
            [name, *(f"{resuming(make, step, given.rounds, clock):.2f}" for step in steps)]
            for name, make in makers.items()
        ]
    header = ["", *(f"At step {step:,}" for step in steps)]
    print_table("**Resuming** shuffled and augmented data without a seed, in seconds", header, rows)


if __name__ == "__main__":
    main()
