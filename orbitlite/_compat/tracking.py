"""Decides what a `tf.train.Checkpoint` finds in a Trainer."""

import abc
from typing import Any

import tensorflow as tf

from orbitlite._compat.variables import parts_of

_OPTIONAL_STATE = "host-state"  # No attribute has such a name.


class OptionalState(tf.train.experimental.PythonState):
    """State on the host that a `tf.train.Checkpoint` holds only if it differs from its default.

    So a checkpoint from before there was such state still passes `assert_consumed`.
    """

    @abc.abstractmethod
    def is_default(self) -> bool:
        """Whether the state has its default value, so that a checkpoint can leave it out."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Resets the state as a restore begins. `deserialize` follows if there is a value."""


class CheckpointedByName:
    """A base of a `tf.Module`, whose `checkpointed_variables` then are in a `tf.train.Checkpoint`.

    By itself, a checkpoint misses some of the variables of Keras 3. The module also needs a
    `global_step`, and a method `_optional_state` that returns an `OptionalState`.
    """

    def _lookup_dependency(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == _OPTIONAL_STATE:
            return self._optional_state()
        if name == "global_step-0":  # Only a restore asks for it, before it loads any state.
            self._optional_state().reset()
        return super()._lookup_dependency(name, *args, **kwargs)  # type: ignore[misc]

    def _trackable_children(self: Any, save_type: Any = "checkpoint", **kwargs: Any) -> Any:
        variables = {name.replace("/", "-"): v for name, v in self.checkpointed_variables().items()}
        covered = {path.partition("/")[0] for path in parts_of(self)}
        children = super()._trackable_children(save_type, **kwargs)  # type: ignore[misc]
        if save_type == "checkpoint" and not self._optional_state().is_default():
            children[_OPTIONAL_STATE] = self._optional_state()
        return {name: child for name, child in children.items() if name not in covered} | variables
