"""The private names of Keras that checkpoints, warm start and export depend on."""

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from orbitlite._compat import optimizers
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.variables import is_variable
from orbitlite._variables.lazy import tracing_only


def hyperparameters_of(optimizer: Any) -> dict[str, Any]:
    """Returns an optimizer's constructor arguments by name: numbers, variables or schedules."""
    if hasattr(optimizer, "_hyper"):
        return dict(optimizer._hyper)
    names = inspect.signature(type(optimizer).__init__).parameters
    held = {name: vars(optimizer).get(name) for name in names}
    return held | {"learning_rate": optimizer._learning_rate}


def legacy_setter(optimizer: Any, name: str) -> Callable[[float], object] | None:
    """Returns the setter of a hyperparameter, or None if the optimizer is not a legacy one."""
    return functools.partial(optimizer._set_hyper, name) if hasattr(optimizer, "_hyper") else None


def legacy_initial_accumulator(optimizer: Any) -> Any:
    return getattr(optimizer, "_initial_accumulator_value", None)


def own_variables_of(layer: Any) -> list[Any]:
    """Returns a layer's variables without those of its sublayers, in the order Keras saves them."""
    if flavour_of(layer) is Flavour.TF_KERAS:
        return [*filter(is_variable, (*layer._trainable_weights, *layer._non_trainable_weights))]
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def lookup_layer_of(text_vectorization: Any) -> Any:
    return text_vectorization._lookup_layer


def saved_objects_of(model: Any, flavour: Flavour) -> list[tuple[str, Any]]:
    """Returns each object that `model.save_weights` would visit, with its HDF5 group."""
    saving = importlib.import_module(f"{flavour.value}.src.saving.saving_lib")
    visited = _Visited()
    # Given no stores, Keras's walk writes nothing. But it does call every property of every layer.
    with tracing_only(), warnings.catch_warnings(action="ignore"):
        saving._save_state(model, None, None, "", visited)
    return visited.groups


class _Visited(set[int]):
    """A stand-in for the visited set of Keras's `_save_state`. Records each object's HDF5 group."""

    def __init__(self) -> None:
        self.groups: list[tuple[str, Any]] = []

    def __contains__(self, identity: object) -> bool:
        """Reports optimizers as visited, since Keras 3 creates a new one when it visits one."""
        near = sys._getframe(1).f_locals.values()
        is_optimizer = any(id(each) == identity and optimizers.is_optimizer(each) for each in near)
        return is_optimizer or super().__contains__(identity)

    def add(self, identity: int) -> None:
        super().add(identity)
        near = sys._getframe(1).f_locals
        found = next(each for each in near.values() if id(each) == identity)
        self.groups.append((near["inner_path"], found))
