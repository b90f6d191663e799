"""Picks one writer for each output path, whether or not the workers share a file system."""

import contextlib
import os
import uuid
from collections.abc import Iterable

import tensorflow as tf

from orbitlite._placement.workers import Workers, is_chief


class Destination:
    """An output file or path prefix, which several workers may have been given."""

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.prefix = os.fspath(prefix)
        self.workers = [0]  # After `assign_writers`, the ranks for which this is the same file.
        self.is_assigned_here: bool | None = None  # And whether this worker is the first of them.

    @property
    def is_mine(self) -> bool:
        """Whether this worker is the path's writer. Before `assign_writers`, only the chief is."""
        return is_chief() if self.is_assigned_here is None else self.is_assigned_here


def assign_writers(workers: Workers, owners: Iterable[object]) -> None:
    """Picks the worker that writes each output path: the lowest rank that sees the same file.

    Paths cannot tell: one path may be a different disk on each host, and two may be one folder.
    So each worker creates a marker file, and looks for the other workers' markers.

    All workers must call it. `owners` are objects with a `.destination`, and may differ by worker.
    """
    found = (getattr(owner, "destination", None) for owner in owners)
    destinations = [value for value in found if isinstance(value, Destination)]
    if workers.count == 1:
        for destination in destinations:
            destination.is_assigned_here = True
        return
    suffix = f".claim-{uuid.uuid4().hex}"
    marks = {destination.prefix + suffix for destination in destinations}
    try:
        for mark in marks:
            # A folder that is only restored from may be read-only. A real write says so itself.
            with contextlib.suppress(tf.errors.OpError):
                tf.io.gfile.makedirs(os.path.dirname(mark) or ".")
                with tf.io.gfile.GFile(mark, "w") as file:
                    file.write("")
        suffixes, own = workers.exchange(suffix), workers.index
        for destination in destinations:
            destination.workers = [
                worker
                for worker, other in enumerate(suffixes)
                if worker == own or tf.io.gfile.exists(destination.prefix + other)
            ]
            destination.is_assigned_here = destination.workers[0] == own
        workers.exchange(None)  # All have looked before any mark goes.
    finally:
        for mark in filter(tf.io.gfile.exists, marks):
            tf.io.gfile.remove(mark)
