"""Matches variables to each `ParameterGroup`, and creates and checks the groups' optimizers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from orbitlite._base.types import Model, Optimizer
from orbitlite._compat import optimizers
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.models import outermost_layers
from orbitlite._compat.variables import backing_variable
from orbitlite._update.options import ParameterGroup
from orbitlite._variables.paths import named_variables
from orbitlite._variables.patterns import select_or_raise

# An optimizer's settings that assume it trains all variables, and the option that replaces each.
_GLOBAL_SETTINGS = {"use_ema": "ema_decay", "global_clipnorm": "clip_norm"}


def with_optimizers(groups: Sequence[ParameterGroup], model: Model) -> list[ParameterGroup]:
    """Returns `groups` with each optimizer name or dict replaced by a new Keras optimizer."""
    return [
        dataclasses.replace(group, optimizer=_optimizer_from_config(group.optimizer, model))
        if isinstance(group.optimizer, str | Mapping)
        else group
        for group in groups
    ]


def _optimizer_from_config(description: Any, model: Model) -> Optimizer:
    layers = outermost_layers(model)
    keras = ((flavour_of(layers[0]) if layers else None) or Flavour.KERAS_3).module
    spec: Any = {"class_name": description} if isinstance(description, str) else dict(description)
    kind: Any = getattr(keras.optimizers, str(spec.get("class_name")), None)
    try:
        return kind.from_config(dict(spec.get("config") or {}))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"A group's `optimizer` is {description!r}{f': {error}' if kind else ''}. Use the name "
            f"of a class in `{keras.__name__}.optimizers`, or its `class_name` and `config`."
        ) from None


def optimizer_of(group: ParameterGroup | None, main: Optimizer) -> Optimizer:
    return main if group is None or group.optimizer is None else group.optimizer


def members_of(
    groups: Sequence[ParameterGroup], parts: Mapping[str, object]
) -> dict[int, ParameterGroup]:
    """Maps each model variable's id, frozen or not, to the first group whose pattern matches it."""
    models = [
        (name, part)
        for name, part in parts.items()
        if not optimizers.is_optimizer(part) and not is_keras(part, "metrics.Metric")
    ]
    variables = named_variables(models) if groups else []
    found: dict[int, ParameterGroup] = {}
    for group in groups:
        remedy = "Correct it, or drop the group"
        selected = select_or_raise("groups", group.pattern, "variable", variables, remedy)
        matches = {id(backing_variable(named.value)) for named in selected}
        if matches <= found.keys():
            raise ValueError(
                f"`groups` has the pattern {group.pattern!r}, all of whose variables belong to "
                "earlier groups. The first match wins, so move it up."
            )
        found = dict.fromkeys(matches, group) | found
    return found


def check(main: Optimizer, groups: Sequence[ParameterGroup]) -> None:
    """Raises ValueError if the `main` optimizer or a group's own cannot work with the `groups`."""
    for group in groups:
        own = optimizer_of(group, main)
        if not optimizers.is_optimizer(own) or flavour_of(own) is not flavour_of(main):
            fault = f"its `optimizer` is {own!r}. Use an optimizer of {flavour_of(main)}"
        elif group.is_adjusted and not hasattr(optimizers.unwrapped(own), "update_step"):
            fault = "a legacy optimizer has one rate and no decay. Give the group an `optimizer`"
        elif own is main:
            continue
        elif optimizers.unwrapped(own) is not own:
            fault = "only the main optimizer can scale the loss. Give the group the inner one"
        elif setting := _global_setting(main) or _global_setting(own):
            option = _GLOBAL_SETTINGS[setting]
            fault = f"`{setting}` would cover one optimizer's share. Use the option `{option}`"
        else:
            continue
        raise ValueError(f"The group {group.label!r} cannot be trained: {fault}.")


def _global_setting(optimizer: Optimizer) -> str | None:
    members = optimizers.members(optimizer)
    return next((n for n in _GLOBAL_SETTINGS for one in members if getattr(one, n, None)), None)
