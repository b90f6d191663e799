"""Matches variables to each `ParameterGroup`, and to the update rule of its optimizer."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._base.types import Model, Optimizer, Variable
from orbitlite._compat import optimizers
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.models import outermost_layers
from orbitlite._compat.variables import backing_variable
from orbitlite._update.exchange import Exchange
from orbitlite._update.options import ParameterGroup, UpdateOptions
from orbitlite._update.rules import rule_class_for
from orbitlite._update.rules.base import UpdateRule
from orbitlite._variables.paths import named_variables
from orbitlite._variables.patterns import select_or_raise

# An optimizer's settings that assume it trains all variables, and the option that replaces each.
_GLOBAL_SETTINGS = {"use_ema": "ema_decay", "global_clipnorm": "clip_norm"}


def with_optimizers(groups: Sequence[ParameterGroup], model: Model) -> list[ParameterGroup]:
    """Creates, in the model's Keras, each group's optimizer that a config gave by name or dict."""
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


def distinct_optimizers(main: Optimizer, groups: Sequence[ParameterGroup]) -> list[Optimizer]:
    """Returns `main` and then the groups' own optimizers, each once."""
    return [*{id(o): o for o in (main, *(g.optimizer for g in groups)) if o is not None}.values()]


def members_of(
    groups: Sequence[ParameterGroup], parts: Mapping[str, object]
) -> dict[int, ParameterGroup]:
    """Returns the group of each variable that has one, frozen or not, by the variable's id."""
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
    """Raises ValueError if an optimizer has a setting that cannot work with the groups."""
    for group in groups:
        own = main if group.optimizer is None else group.optimizer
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


class RuleSet:
    """The update rule of the main optimizer, and those of the groups that have their own."""

    def __init__(
        self,
        main: Optimizer,
        group_of: Mapping[int, ParameterGroup],
        options: UpdateOptions,
        exchange: Exchange,
    ) -> None:
        check(main, options.groups)
        self._groups, self._group_of = options.groups, group_of
        settings = exchange.placement, group_of, options.lazy_rows, exchange.extent_of
        self._rules = {
            id(optimizer): rule_class_for(optimizer, exchange.placement)(optimizer, *settings)
            for optimizer in distinct_optimizers(main, options.groups)
        }
        self.main = self._rules[id(main)]

    def __iter__(self) -> Iterator[UpdateRule]:
        return iter(self._rules.values())

    def partition(self, variables: Sequence[Variable]) -> Iterator[tuple[UpdateRule, list[int]]]:
        """Yields each rule with the positions of the `variables` that it updates, if any."""
        owners = [self._rule_of(self._group_of.get(id(backing_variable(v)))) for v in variables]
        for rule in self:
            yield rule, [i for i, owner in enumerate(owners) if owner is rule]

    @property
    def rate_names(self) -> list[str]:
        """The name in the logs of each of `rates`."""
        return ["learning_rate", *(f"learning_rate/{group.label}" for group in self._groups)]

    def rates(self) -> list[tf.Tensor]:
        """Returns the next update's main learning rate, and then each group's. Traced."""
        return [optimizers.learning_rate(self.main.optimizer)] + [
            optimizers.learning_rate(self._rule_of(group).optimizer) * group.learning_rate_scale
            for group in self._groups
        ]

    def _rule_of(self, group: ParameterGroup | None) -> UpdateRule:
        own = None if group is None else group.optimizer
        return self.main if own is None else self._rules[id(own)]
