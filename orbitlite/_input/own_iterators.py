"""The iterators that a `StandardTrainer`'s step reads, opened so that they can be saved."""

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base.types import Json, Nest
from orbitlite._input import kinds
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions
from orbitlite._placement.replicas import outside_strategy


class OwnIterators:
    """Opens a `StandardTrainer`'s `train_dataset`, and saves and restores the position in it.

    Until `prepare_to_save` is called, it returns plain `iter(dataset)`s, as Orbit does.

    Attributes:
        is_open: Whether the latest iterators are still to be read.
        was_moved: Whether a position has been restored since they were made.
    """

    def __init__(self) -> None:
        self._is_saved = self._is_eager = False
        self._data: list[object] = []
        self._inputs: list[_OwnInput] | None = None
        self._resume_at: list[Json] | None = None
        self.is_open = self.was_moved = False

    def use(self, data: Nest) -> None:
        """Makes the next iterators start a new pass over `data`, and drops a restored position."""
        self._set_data(data)
        self._resume_at, self.is_open = None, False
        if not all(isinstance(leaf, Iterable) for leaf in self._data):
            self._inputs = None  # The next pass of an `ArraySource` would start at its cursor.

    def open(self, data: Nest) -> Nest:
        """Returns iterators nested as `data` is: at the restored position, or for a new pass."""
        self._set_data(data)
        self.is_open, self.was_moved = True, False
        inputs, saved, self._resume_at = self._made_inputs(), self._resume_at, None
        identities = [each.identity for each in inputs]
        if saved is not None and (before := [entry["kind"] for entry in saved]) != identities:
            message = "`train_dataset` was %s and is now %s, so it starts from its beginning."
            logging.warning(message, " and ".join(before), " and ".join(identities))
            saved = None
        positions = saved or [None] * len(inputs)
        return tf.nest.pack_sequence_as(data, [*map(_OwnInput.open, inputs, positions)])

    def prepare_to_save(self, data: Nest, *, is_traced: bool) -> None:
        """Makes the next iterators track their position, and warns of those that cannot."""
        if self.is_open and not self._is_saved:
            logging.warning(
                "Training began before there was a checkpoint manager, so no checkpoint has a "
                "position in this pass over `train_dataset`. To cure this, make the manager first."
            )
        if not self._is_saved:
            self._inputs = None
        self._is_saved, self._is_eager = True, not is_traced
        self._set_data(data)
        if not self.is_open and data is not None:
            self._made_inputs()

    def get_state(self) -> list[Json] | None:
        """Returns the position of each iterator."""
        if self._resume_at is not None or self._inputs is None:
            return self._resume_at
        return [{"kind": each.identity, **each.position(self.is_open)} for each in self._inputs]

    def set_state(self, state: list[Json] | None) -> None:
        """Makes the next iterators resume from what `get_state` returned."""
        self._resume_at, self.is_open, self.was_moved = state, False, True

    def _set_data(self, data: Nest) -> None:
        leaves = tf.nest.flatten(data)
        if [*map(id, leaves)] != [*map(id, self._data)]:
            self._data, self._inputs = leaves, None

    def _made_inputs(self) -> list["_OwnInput"]:
        if self._inputs is None:
            options = ReadOptions(for_own_step=True, is_eager=self._is_eager)
            self._inputs = [_OwnInput(data, options, self._is_saved) for data in self._data]
        return self._inputs


class _OwnInput:
    """One leaf of `train_dataset`. Data that has no `Source` is opened by `iter`."""

    def __init__(self, data: Any, options: ReadOptions, is_saved: bool) -> None:
        kind = kinds.kind_of(data, options) if is_saved or not isinstance(data, Iterable) else None
        self._data, self._source = data, kind(data, options) if kind else None
        self.identity = self._source.identity if self._source else f"a {type(data).__name__}"
        self._iterator: object = None
        self._count: tf.Variable | None = None
        if is_saved and self._source:
            self._source.prepare_to_save()
        elif is_saved:
            logging.warning(
                "`train_dataset` has %s, whose position cannot be saved, so a resumed run takes it "
                "from its start. To cure this, pass a dataset, distributed or not, and no iterator "
                "of it. On TPUs and parameter servers, use `orbitlite.Trainer`.",
                self.identity,
            )
        if self._source and self._source.needs_count:
            self._count = outside_strategy(_new_count)
            self._source.add_stage(functools.partial(_counted, self._count))

    def open(self, position: InputPosition | None) -> object:
        """Returns an iterator at `position`, or with None an iterator over the next pass."""
        if self._source is None:
            return iter(self._data)
        if position is not None:
            self._source.prepare_to_restore(position)
        elif self._iterator is not None:
            self._source.next_pass(self._progress(is_open=False))
        if self._count is not None:
            self._count.assign(position.get("batches", 0) if position else 0)
        self._iterator = self._source.open(position, tf.distribute.InputContext())
        return self._iterator

    def position(self, is_open: bool) -> InputPosition:
        """Returns the position of the latest iterator if it `is_open`, else of the next pass."""
        source = self._source
        return source.position(self._progress(is_open)) if source else {"bookmark": None}

    def _progress(self, is_open: bool) -> PassProgress:
        batches = None if self._count is None else int(self._count.numpy())
        has_ended = self._iterator is not None and not is_open
        return PassProgress(self._iterator, batches, has_ended=has_ended)


def _new_count() -> tf.Variable:
    with tf.device("CPU:0"):
        return tf.Variable(0, dtype=tf.int64, trainable=False, name="batches_taken")


def _counted(count: tf.Variable, dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the dataset with a last stage that adds 1 to `count` for each element taken."""

    @tf.autograph.experimental.do_not_convert
    def add(*parts: Nest) -> Nest:
        count.assign_add(1)
        return tf.nest.pack_sequence_as(dataset.element_spec, tf.nest.flatten(parts))

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return dataset.map(add).with_options(options)
