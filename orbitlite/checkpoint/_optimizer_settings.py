"""Reads what a program has set in an optimizer, of which some is kept in variables."""

# ruff: noqa: SLF001

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._compat import optimizers
from orbitlite._compat.variables import backing_variable, is_variable
from orbitlite._variables import lazy


class Setting(NamedTuple):
    """A number that a program sets, and that a callback may change on the way.

    Attributes:
        holder: The optimizer or the variable that has it.
        first: Its value before the first step, if it has come to light only then.
    """

    holder: object
    get: Callable[[], float]
    set: Callable[[float], object]
    first: float | None = None

    @classmethod
    def in_variable(cls, variable: tf.Variable) -> "Setting":
        """Returns the one that a scalar variable is."""
        return cls(variable, functools.partial(_number, variable), variable.assign)


def in_variables(optimizer: Any) -> Iterator[tuple[str, Setting]]:
    """Yields the learning rate, unless it is a schedule, and the other settings in variables."""
    for prefix, member in _named_members(optimizer):
        if is_legacy := hasattr(member, "_hyper"):  # Its numbers become variables when it is built.
            held = dict(member._hyper)
        else:
            names = inspect.signature(type(member).__init__).parameters
            held = {name: vars(member).get(name) for name in names}
            held["learning_rate"] = member._learning_rate
        for name, value in held.items():
            if is_variable(value) and not len(value.shape):
                yield (
                    prefix + name,
                    Setting.in_variable(backing_variable(value))._replace(holder=member),
                )
            elif is_legacy and isinstance(value, int | float):
                read = functools.partial(float, np.float32(value))
                yield (
                    prefix + name,
                    Setting(member, read, functools.partial(member._set_hyper, name)),
                )


def described(optimizer: Any) -> dict[str, bool | float | str | None]:
    """Returns the optimizer's class, and the settings that are plain numbers."""
    found: dict[str, bool | float | str | None] = {"class": type(optimizer).__name__}
    for prefix, member in _named_members(optimizer):
        if member is not optimizer:
            found[f"{prefix or 'inner/'}class"] = type(member).__name__
        found |= {
            prefix + name: value
            for name, value in vars(member).items()
            if isinstance(value, int | float | None) and name[0] != "_" and name != "built"
        }
        if hasattr(member, "_initial_accumulator_value"):  # A legacy optimizer's.
            found[f"{prefix}initial_accumulator_value"] = float(member._initial_accumulator_value)
    if optimizers.unwrapped(optimizer) is not optimizer and getattr(optimizer, "dynamic", True):
        found["initial_scale"] = float(optimizer.initial_scale)
    return found


def kind_of(member: Any) -> str:
    """Names the class that makes an optimizer's slots, and so gives them their meaning."""
    makers = (c for c in type(member).__mro__ if vars(c).keys() & {"build", "_create_slots"})
    name = next(makers).__name__
    return "Adam" if name == "AdamW" else name


def _named_members(optimizer: Any) -> Iterator[tuple[str, Any]]:
    for index, member in enumerate(optimizers.members(optimizer)):
        yield ("" if member is optimizers.unwrapped(optimizer) else f"{index}/"), member


def _number(variable: tf.Variable) -> float:
    return float(lazy.value_of(variable).numpy())
