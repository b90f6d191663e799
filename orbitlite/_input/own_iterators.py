"""The iterators that a `StandardTrainer`'s step reads, opened so that they can be saved."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base.types import Json, Nest
from orbitlite._graph.traced_step import is_beside_step
from orbitlite._input import kinds
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, Source
from orbitlite._placement.replicas import outside_strategy


class OwnIterators:
    """Opens a `StandardTrainer`'s `train_dataset`, and saves and restores the position in it.

    Until `prepare_to_save` is called, it returns plain `iter(dataset)`s, as Orbit does.
    """

    def __init__(self) -> None:
        self.is_open = False  # Whether the latest iterators are still to be read.
        self.was_moved = False  # Whether a position has been restored since they were made.
        self._is_saved = self._is_eager = False
        self._inputs: list[_OwnInput] = []
        self._resume_at: list[Json] | None = None

    def use(self, data: Nest) -> None:
        """Makes the next `open` start a new pass over `data`, dropping any restored position."""
        self._resume_at, self.is_open = None, False
        if not (self._reads(data) and all(isinstance(x.data, Iterable) for x in self._inputs)):
            self._inputs = []  # The next pass of an `ArraySource` would start at its cursor.

    def open(self, data: Nest) -> Nest:
        """Returns iterators nested as `data` is: at the restored position, or for a new pass."""
        self.is_open, self.was_moved = True, False
        inputs, saved, self._resume_at = self._inputs_for(data), self._resume_at, None
        identities = [each.identity for each in inputs]
        if saved is not None and (before := [entry["kind"] for entry in saved]) != identities:
            message = "`train_dataset` was %s and is now %s, so it starts from its beginning."
            logging.warning(message, " and ".join(before), " and ".join(identities))
            saved = None
        positions = saved or [None] * len(inputs)
        with is_beside_step.set_to(True):
            return tf.nest.pack_sequence_as(data, [*map(_OwnInput.open, inputs, positions)])

    def prepare_to_save(self, data: Nest, *, is_traced: bool) -> None:
        """Makes later iterators over `data` savable. `is_traced`: the step is a `tf.function`."""
        if self.is_open and not self._is_saved:
            logging.warning(
                "Training began before there was a checkpoint manager, so no checkpoint has a "
                "position in this pass over `train_dataset`. To cure this, make the manager first."
            )
        if not self._is_saved:
            self._inputs = []
        self._is_saved, self._is_eager = True, not is_traced
        if not self.is_open and data is not None:
            self._inputs_for(data)

    def get_state(self) -> list[Json] | None:
        if self._resume_at is not None or not self._inputs:
            return self._resume_at
        return [{"kind": each.identity, **each.position(self.is_open)} for each in self._inputs]

    def set_state(self, state: list[Json] | None) -> None:
        self._resume_at, self.is_open, self.was_moved = state, False, True

    def _reads(self, data: Nest) -> bool:
        return [*map(id, tf.nest.flatten(data))] == [id(each.data) for each in self._inputs]

    def _inputs_for(self, data: Nest) -> list["_OwnInput"]:
        if not self._reads(data):
            options = ReadOptions(for_own_step=True, is_eager=self._is_eager)
            self._inputs = [_OwnInput(x, options, self._is_saved) for x in tf.nest.flatten(data)]
        return self._inputs


class _OwnInput:
    """One dataset in a nested `train_dataset`, with its position if a `Source` can read it."""

    def __init__(self, data: Any, options: ReadOptions, is_saved: bool) -> None:
        kind = kinds.kind_of(data, options) if is_saved or not isinstance(data, Iterable) else None
        self._source = source = kind(data, options) if kind else None
        self.data, self.identity = data, source.identity if source else f"a {type(data).__name__}"
        self._iterator: object = None
        if is_saved and source:
            source.prepare_to_save()
        elif is_saved:
            logging.warning(
                "`train_dataset` has %s, whose position cannot be saved, so a resumed run takes it "
                "from its start. To cure this, pass a dataset, distributed or not, and no iterator "
                "of it. On TPUs and parameter servers, use `orbitlite.Trainer`.",
                self.identity,
            )
        self._count = _count_batches(source) if source and source.needs_count else None

    def open(self, position: InputPosition | None) -> object:
        """Returns an iterator at `position`, or with None an iterator over the next pass."""
        if self._source is None:
            return iter(self.data)
        if position is not None:
            self._source.prepare_to_restore(position)
        elif self._iterator is not None:
            self._source.next_pass(self._progress(is_open=False))
        if self._count is not None:
            self._count.assign(position.get("batches", 0) if position else 0)
        self._iterator = self._source.open(position, tf.distribute.InputContext())
        return self._iterator

    def position(self, is_open: bool) -> InputPosition:
        """Returns the latest iterator's position if it `is_open` (mid-pass), else a new pass's."""
        source = self._source
        return source.position(self._progress(is_open)) if source else {"bookmark": None}

    def _progress(self, is_open: bool) -> PassProgress:
        batches = None if self._count is None else int(self._count.numpy())
        has_ended = self._iterator is not None and not is_open
        return PassProgress(self._iterator, batches, has_ended=has_ended)


def _count_batches(source: Source) -> tf.Variable:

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
