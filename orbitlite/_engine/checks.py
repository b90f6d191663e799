"""Refuses models and optimizers that cannot work together, before anything is traced."""

from collections.abc import Mapping

import tensorflow as tf

from orbitlite._base.checks import require
from orbitlite._base.types import Optimizer
from orbitlite._compat import models, optimizers
from orbitlite._compat.detect import flavour_of
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._engine.options import TrainerOptions
from orbitlite._placement.placement import Placement
from orbitlite._update import exchange, groups
from orbitlite._update.options import UpdateOptions


def checked_options(options: object) -> TrainerOptions:
    if isinstance(options, TrainerOptions):
        return options
    require("options", options, options is None, "Use `orbitlite.TrainerOptions(...)`")
    return TrainerOptions()


def check_model(model: object) -> None:
    is_model = isinstance(model, tf.Module) or models.outermost_layers(model)
    require("model", model, is_model, "Use a Keras model or a `tf.Module`")


@tf.autograph.experimental.do_not_convert  # `minimize` calls it from the user's `step`.
def check_optimizer(optimizer: object, model: object = None) -> None:
    """Raises ValueError unless `optimizer` is an optimizer of the same Keras as the model."""
    remedy = "Use an optimizer object, such as `keras.optimizers.Adam()`"
    require("optimizer", optimizer, optimizers.is_optimizer(optimizer), remedy)
    own = flavour_of(optimizer)
    for layer in models.outermost_layers(model):
        if (other := flavour_of(layer)) is not own and other is not None:
            raise ValueError(
                f"The model's {type(layer).__name__} is from {other}, but the optimizer "
                f"{type(optimizer).__name__} is from {own}. Take it from "
                f"`{other.value}.optimizers`."
            )


def check_update(optimizer: Optimizer, options: UpdateOptions, placement: Placement) -> None:
    """Raises ValueError if `optimizer` cannot work with `shard_optimizer` or parameter groups."""
    exchange.exchange_for(placement, options).check(optimizer)
    groups.check(optimizer, options.groups)


def check_placed(parts: Mapping[str, object], placement: Placement) -> None:
    """Raises ValueError if an object in `parts` has a variable made outside the strategy."""
    for name, part in parts.items():
        for variable in variables_of(part):
            if not placement.holds(backing_variable(variable)):
                raise ValueError(
                    f"`{name}` has the variable {variable.name!r}, which belongs to another "
                    f"strategy than this {type(placement.strategy).__name__}. Create `{name}` "
                    "inside `with strategy.scope():`, and pass that same `strategy`."
                )
