"""Reads a `Source` for a step that takes the batches from the iterator itself."""

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._input.source import InputPosition, PassProgress, Source
from orbitlite._placement.replicas import outside_strategy
from orbitlite._placement.workers import Workers


class OwnReading:
    """Opens the passes over `source`, and knows its position though it sees no batch.

    Attributes:
        iterator: The latest iterator, or None before the first pass.
    """

    def __init__(self, source: Source, *, is_saved: bool) -> None:
        self.source, self.iterator = source, None
        if is_saved:
            source.prepare_to_save()
        self._count = _count_batches(source) if source.needs_count else None
        # The workers of undistributed data may be meant to differ, by their seeds say.
        self._must_agree = is_saved and isinstance(source.data, tf.distribute.DistributedDataset)

    def synchronize(self, workers: Workers) -> None:
        """Gives all workers one order of a distributed dataset, before it is first read."""
        if self._must_agree and self.iterator is None and workers.count > 1:
            self.source.synchronize(workers)
            self._must_agree = False

    def open(self, position: InputPosition | None = None) -> object:
        """Returns an iterator at `position`, or with None an iterator over the next pass."""
        source = self.source
        if position is not None:
            source.prepare_to_restore(position)
        elif self.iterator is not None:
            source.next_pass(self._progress(is_open=False))
        self.iterator = source.open(position, tf.distribute.InputContext())
        if self._count is not None:
            self._count.assign(source.batches_before(position) if position else 0)
        return self.iterator

    def restart(self, saved: InputPosition | None) -> None:
        """Makes the next `open` begin the data, with the seeds of a `saved` position."""
        if saved is not None:
            self.source.prepare_to_restore(saved)
        self.source.rewind()
        self.iterator = None
        if self._count is not None:
            self._count.assign(0)

    def position(self, *, is_open: bool) -> InputPosition:
        """Returns the latest iterator's position if it `is_open` (mid-pass), else a new pass's."""
        return {"kind": self.source.identity, **self.source.position(self._progress(is_open))}

    def _progress(self, is_open: bool) -> PassProgress:
        batches = None if self._count is None else int(self._count.numpy())
        has_ended = self.iterator is not None and not is_open
        return PassProgress(self.iterator, batches, has_ended=has_ended)


def _count_batches(source: Source) -> tf.Variable:
    """Returns a variable that counts the batches taken from the iterators of `source`."""

    def new_count() -> tf.Variable:
        with tf.device("CPU:0"):
            return tf.Variable(0, dtype=tf.int64, trainable=False, name="batches_taken")

    @tf.autograph.experimental.do_not_convert
    def add(*parts: Nest) -> Nest:
        count.assign_add(1)
        return tf.nest.pack_sequence_as(spec, tf.nest.flatten(parts))

    count, spec, options = outside_strategy(new_count), source.spec, tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    source.add_stage(lambda dataset: dataset.map(add).with_options(options))
    return count
