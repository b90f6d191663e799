"""The source for a `tf.data` iterator that the user made, and reads in their own step."""

from typing import Any

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._input.iterators import IteratorState
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, Source


class IteratorSource(Source):
    """Saves and restores the user's iterator in place. It has a single pass."""

    identity = "an iterator"
    needs_count = False

    def __init__(self, data: tf.data.Iterator, options: ReadOptions) -> None:
        super().__init__(data, options)
        self._state = IteratorState(data, "train_dataset")

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        return options.for_own_step and isinstance(data, tf.data.Iterator)

    @property
    def spec(self) -> Nest:
        return self.data.element_spec

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        if position is not None:
            self._state.set_state(position["bookmark"]["iterator"])
        return self.data

    def position(self, progress: PassProgress) -> InputPosition:
        return {"bookmark": {"iterator": self._state.get_state()}}
