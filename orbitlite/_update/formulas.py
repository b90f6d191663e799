"""The arithmetic of Keras's optimizers, for a whole weight or for some of its rows alike.

A formula's fields are the optimizer's hyperparameters of the same names. The gradient's square is
an argument of its own, since Keras 3 squares a sparse gradient slice by slice.
"""

import abc
import dataclasses
import numbers
from typing import Any, ClassVar, TypeAlias

import tensorflow as tf

from orbitlite._base.types import Optimizer
from orbitlite._compat import optimizers
from orbitlite._compat.detect import flavour_of

_CHANGE_THE_UPDATE = ("gradient_accumulation_steps", "adaptive_epsilon")

Slots: TypeAlias = dict[str, tf.Tensor]
_New: TypeAlias = tuple[tf.Tensor, Slots]  # What to subtract from the weight, and the new slots.


class Formula(abc.ABC):
    """One optimizer's update equations. Equal formulas share their compiled programs."""

    @property
    @abc.abstractmethod
    def kinds(self) -> dict[str, object]:
        """Maps Keras's name for each kind of slot to whether these hyperparameters use it."""

    @property
    def is_noop_on_zero_gradient(self) -> bool:
        """Whether a gradient of zero leaves a weight and its slots as they are."""
        return False

    def step_size(self, rate: tf.Tensor, iterations: tf.Tensor) -> tf.Tensor:
        """Returns the learning rate, with any bias correction after `iterations` updates."""
        return rate

    @abc.abstractmethod
    def step(self, gradient: tf.Tensor, square: tf.Tensor, size: tf.Tensor, slots: Slots) -> _New:
        """Returns what to subtract from a weight, and its new slots. `size` is the `step_size`."""


@dataclasses.dataclass(frozen=True)
class SGD(Formula):
    momentum: float
    nesterov: bool

    @property
    def kinds(self) -> dict[str, object]:
        return {"momentums": self.momentum}

    @property
    def is_noop_on_zero_gradient(self) -> bool:
        return not self.momentum

    def step(self, gradient: tf.Tensor, square: tf.Tensor, size: tf.Tensor, slots: Slots) -> _New:
        push = gradient * size
        if not self.momentum:
            return push, {}
        velocity = slots["momentums"] * self.momentum - push
        change = push - velocity * self.momentum if self.nesterov else -velocity
        return change, {"momentums": velocity}


@dataclasses.dataclass(frozen=True)
class Adagrad(Formula):
    epsilon: float

    kinds: ClassVar = {"accumulators": True}
    is_noop_on_zero_gradient = True

    def step(self, gradient: tf.Tensor, square: tf.Tensor, size: tf.Tensor, slots: Slots) -> _New:
        total = slots["accumulators"] + square
        return size * gradient / tf.sqrt(total + self.epsilon), {"accumulators": total}


@dataclasses.dataclass(frozen=True)
class Adam(Formula):
    beta_1: float
    beta_2: float
    epsilon: float
    amsgrad: bool

    @property
    def kinds(self) -> dict[str, object]:
        return {"momentums": True, "velocities": True, "velocity_hats": self.amsgrad}

    def step_size(self, rate: tf.Tensor, iterations: tf.Tensor) -> tf.Tensor:
        count = tf.cast(iterations + 1, rate.dtype)
        first, second = (tf.cast(beta, rate.dtype) ** count for beta in (self.beta_1, self.beta_2))
        return rate * tf.sqrt(1 - second) / (1 - first)

    def step(self, gradient: tf.Tensor, square: tf.Tensor, size: tf.Tensor, slots: Slots) -> _New:
        mean = slots["momentums"] + (gradient - slots["momentums"]) * (1 - self.beta_1)
        spread = slots["velocities"] + (square - slots["velocities"]) * (1 - self.beta_2)
        new = {"momentums": mean, "velocities": spread}
        if self.amsgrad:
            spread = new["velocity_hats"] = tf.maximum(slots["velocity_hats"], spread)
        return mean * size / (tf.sqrt(spread) + self.epsilon), new


@dataclasses.dataclass(frozen=True)
class RMSprop(Formula):
    rho: float
    momentum: float
    epsilon: float
    centered: bool

    @property
    def kinds(self) -> dict[str, object]:
        has_momentum = self.momentum > 0
        return {"velocities": True, "momentums": has_momentum, "average_gradients": self.centered}

    def step(self, gradient: tf.Tensor, square: tf.Tensor, size: tf.Tensor, slots: Slots) -> _New:
        def averaged(kind: str, value: tf.Tensor) -> tf.Tensor:
            new[kind] = self.rho * slots[kind] + (1 - self.rho) * value
            return new[kind]

        new: Slots = {}
        spread = averaged("velocities", square)
        if self.centered:
            spread -= tf.square(averaged("average_gradients", gradient))
        change = size * gradient / tf.sqrt(spread + self.epsilon)
        if self.momentum > 0:
            change = new["momentums"] = self.momentum * slots["momentums"] + change
        return change, new


@dataclasses.dataclass(frozen=True)
class Lion(Formula):
    beta_1: float
    beta_2: float

    kinds: ClassVar = {"momentums": True}

    def step(self, gradient: tf.Tensor, square: tf.Tensor, size: tf.Tensor, slots: Slots) -> _New:
        def blend(beta: float) -> tf.Tensor:
            return slots["momentums"] * beta + gradient * (1 - beta)

        return size * tf.sign(blend(self.beta_1)), {"momentums": blend(self.beta_2)}


# By the name of the class in either Keras. The rule applies weight decay, not the formula.
_BY_NAME: dict[str, Any] = {f.__name__: f for f in (SGD, Adagrad, Adam, RMSprop, Lion)}
_BY_NAME["AdamW"] = Adam


def of(optimizer: Optimizer) -> Formula | None:
    """Returns the `Formula` of a built-in optimizer with constant hyperparameters, else None."""
    inner = optimizers.unwrapped(optimizer)
    flavour, name = flavour_of(inner), type(inner).__name__
    if flavour is None or type(inner) is not getattr(flavour.module.optimizers, name, None):
        return None
    is_changed = any(getattr(inner, setting, None) for setting in _CHANGE_THE_UPDATE)
    if is_changed or "update_step" in vars(inner) or name not in _BY_NAME:
        return None
    values = [getattr(inner, field.name) for field in dataclasses.fields(_BY_NAME[name])]
    is_constant = all(isinstance(value, numbers.Real) for value in values)
    return _BY_NAME[name](*map(float, values)) if is_constant else None
