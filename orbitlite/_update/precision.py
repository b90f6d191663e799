"""Keeps what an update adds up in float32, for weights of 16 bits.

In bfloat16, Adam's `beta_2` of 0.999 is 1, and a moving average never gets a small change.
"""

import numbers
from collections.abc import Sequence

import tensorflow as tf

from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers
from orbitlite._compat.variables import stored_variable
from orbitlite._placement.placement import Placement

_SPACING = {tf.bfloat16: 2.0**-7, tf.float16: 2.0**-10}  # From 1 to the next number.
_DECAYS = ("beta_1", "beta_2", "adam_beta_1", "adam_beta_2", "rho", "momentum")


def is_narrow(variable: Variable) -> bool:
    return stored_variable(variable).dtype in _SPACING


def wide(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in _SPACING else dtype


def widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, wide(tensor.dtype))


def wide_copy(variable: tf.Variable, name: str, placement: Placement) -> tf.Variable:
    """Returns a new variable with the value and layout of `variable`, and at least 32 bits."""
    with placement.scope(), placement.colocate_with(variable):
        # Through a callable, so that a dry run need not read the variable.
        like = {"shape": variable.shape, "dtype": wide(variable.dtype), "trainable": False}
        return tf.Variable(lambda: widened(variable.read_value()), name=name, **like)


def check(optimizer: Optimizer, weights: Sequence[tf.Variable], is_fused: bool) -> None:
    """Raises ValueError if Keras's own arithmetic would round a setting of `optimizer` away."""
    for member in optimizers.members(optimizer):
        for weight, _, slot in optimizers.slots_of(member, weights):
            dtype, name = stored_variable(slot).dtype, type(member).__name__
            if dtype not in _SPACING:
                continue
            where = f"{dtype.name}, the type of the weight {weight.name!r}"
            if getattr(member, "use_ema", False):
                raise ValueError(
                    f"`use_ema` of this {name} is True, but Keras keeps those averages in {where}, "
                    "where their changes round away. Use the option `ema_decay`, which has float32."
                )
            if not is_fused and (setting := _lost_setting(member, dtype)):
                raise ValueError(
                    f"`{setting}` of this {name} is {getattr(member, setting)}, which rounds away "
                    f"in {where}. Use the policy `mixed_{dtype.name}`, or Keras's SGD, Adagrad, "
                    "Adam, AdamW, RMSprop or Lion itself, with numbers as settings and without "
                    "parameter servers: those compute in float32."
                )


def _lost_setting(optimizer: Optimizer, dtype: tf.DType) -> str | None:
    def is_within(name: str, low: float, high: float) -> bool:
        value = getattr(optimizer, name, None)
        return isinstance(value, numbers.Real) and low < float(value) < high

    if dtype == tf.float16 and is_within("epsilon", 0, 2.0**-14):  # Its least normal number.
        return "epsilon"
    return next((name for name in _DECAYS if is_within(name, 1 - _SPACING[dtype], 1)), None)
