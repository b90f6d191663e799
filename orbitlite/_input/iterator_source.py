"""Saves and restores the `tf.data` iterators that a user's program made itself."""

from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._input.iterators import gist, restore, serialize
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, Source


class IteratorState:
    """Adds `get_state` and `set_state` to a `tf.data` iterator. `name` appears in warnings."""

    def __init__(self, iterator: tf.data.Iterator, name: str) -> None:
        self._iterator, self._name, self._can_save = iterator, name, True

    def get_state(self) -> tf.Tensor | None:
        try:
            return serialize(self._iterator) if self._can_save else None
        except tf.errors.OpError as error:
            self._can_save = False
            logging.warning(
                "The iterator `%s` cannot be saved (%s), so a resumed run takes it from its start. "
                "To cure this, use `tf.data`'s own sources with stateless random ops.",
                *(self._name, gist(error)),
            )
            return None

    def set_state(self, state: tf.Tensor | None) -> None:
        if state is None:
            logging.warning("The checkpoint has no position for the iterator `%s`.", self._name)
            return
        try:
            restore(self._iterator, state)
        except tf.errors.OpError as error:
            raise ValueError(
                f"The iterator `{self._name}` is not of the pipeline that was saved "
                f"({gist(error)}). Build it as it was in that run."
            ) from error


class IteratorSource(Source):
    """Wraps a `tf.data` iterator given to a `StandardTrainer`, and restores into that iterator."""

    identity = "an iterator"
    needs_count = False

    def __init__(self, data: tf.data.Iterator, options: ReadOptions) -> None:
        super().__init__(data, options)
        self._state = IteratorState(data, "train_dataset")

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        return options.for_own_step and isinstance(data, tf.data.Iterator)

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        if position is not None:
            self._state.set_state(position["bookmark"]["iterator"])
        return self.data

    def position(self, progress: PassProgress) -> InputPosition:
        return {"bookmark": {"iterator": self._state.get_state()}}
