"""The protocol between a checkpoint and the objects that it saves.

An entry of a manager's `state` is one of three things:

- An owner of variables (`has_variables`), which needs no methods: a model, say.
- A `Stateful`, which has `get_state` and `set_state`.
- A `SaveableTrainer`: a `Stateful` that also has variables, an input and captured state.

A manager that writes calls `prepare_to_save` and `enable` once, when it is created. A save calls
`checkpointed_variables` and then `get_state`. A restore calls `prepare_to_restore`, checks that
`checkpointed_variables` fit, calls `set_state`, loads the variables, and calls `finish_restore`.
"""

from collections.abc import Mapping
from typing import Any, Protocol, TypeGuard

import tensorflow as tf

from orbitlite._base.host_state import Stateful
from orbitlite._base.types import Json, Model, Strategy, Variable
from orbitlite._compat import optimizers
from orbitlite._compat.detect import is_keras
from orbitlite._compat.variables import is_variable
from orbitlite.checkpoint._hyperparameters import Hyperparameter


class SaveableInput(Stateful, Protocol):
    """A Trainer's input, whose state is its position in the data."""

    def prepare_to_save(self) -> None:
        """Starts to track the input's position, and warns if the input cannot resume exactly."""


class SaveableCaptures(Protocol):
    """The variables that a Trainer's step uses though no model lists them."""

    settings: dict[str, Hyperparameter]  # The scalars that the step reads and only the host writes.

    def enable(self) -> None:
        """Makes the Trainer find the variables that its step captures, so that they are saved."""

    def finish_restore(self, *, restores_nan: bool) -> None:
        """Undoes the restore of captured variables whose initial value the user has since edited.

        Also restores each replica's own copy of a variable, one with NaN only if `restores_nan`.
        """


class SaveableTrainer(Stateful, Protocol):
    """The interface of `orbitlite.Trainer` that checkpoints use, since they cannot import it."""

    model: Model
    global_step: tf.Variable
    strategy: Strategy
    options: Any  # Only `exact_resume` is read.

    def checkpointed_variables(self) -> Mapping[str, Variable]: ...
    def checkpointed_input(self) -> SaveableInput: ...
    def checkpointed_captures(self) -> SaveableCaptures: ...
    def prepare_to_restore(self, state: Json, /) -> None: ...


def is_trainer(value: object) -> TypeGuard[SaveableTrainer]:
    return hasattr(value, "checkpointed_variables")


def has_variables(value: object) -> bool:
    return (
        is_variable(value)
        or isinstance(value, tf.Module | tf.random.Generator)
        or optimizers.is_optimizer(value)
        or is_keras(value, "layers.Layer")
        or is_keras(value, "metrics.Metric")
    )
