"""Decides what a `tf.train.Checkpoint` finds in a Trainer."""

from typing import Any

from orbitlite._compat.variables import parts_of

_OPTIONAL_STATE = "host-state"  # No attribute has such a name.


class CheckpointedByName:
    """A `tf.Module` mixin that makes `tf.train.Checkpoint` save its `checkpointed_variables()`.

    By itself, a checkpoint misses some Keras 3 variables. The module also needs a `global_step`,
    and an `_optional_state()` that returns a `PythonState` with two more methods: `reset()`, called
    as a restore begins, and `is_default()`. While `is_default()` is true that state is not saved,
    so that a checkpoint written without it still passes `assert_consumed`.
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
