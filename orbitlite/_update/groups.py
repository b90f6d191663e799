"""Finds the variables of each `ParameterGroup`, and deals gradients out to their update rules."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from orbitlite._base.types import Model, Optimizer, Variable
from orbitlite._compat import optimizers
from orbitlite._compat.detect import flavour_of
from orbitlite._compat.variables import backing_variable
from orbitlite._engine.objective.metrics import is_metric
from orbitlite._engine.options import ParameterGroup, TrainerOptions
from orbitlite._placement.placement import Placement
from orbitlite._update import stock_optimizers
from orbitlite._update.rules import UpdateRule, rule_for
from orbitlite._variables.paths import by_name, named_variables
from orbitlite._variables.patterns import select_or_raise


def with_optimizers(groups: Sequence[ParameterGroup], model: Model) -> list[ParameterGroup]:
    """Makes the optimizers that a config has only described, in the model's Keras."""
    return [
        dataclasses.replace(group, optimizer=stock_optimizers.described(group.optimizer, model))
        if isinstance(group.optimizer, str | Mapping)
        else group
        for group in groups
    ]


def members_of(
    groups: Sequence[ParameterGroup], parts: Mapping[str, object] | Sequence[object]
) -> dict[int, ParameterGroup]:
    """Returns the group of each variable that has one, frozen or not, by the variable's id."""
    models = [
        (name, part)
        for name, part in by_name(parts).items()
        if not optimizers.is_optimizer(part) and not is_metric(part)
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
    """Raises ValueError if an optimizer has a setting that the groups would bend."""
    for group in groups:
        own = main if group.optimizer is None else group.optimizer
        if not optimizers.is_optimizer(own) or flavour_of(own) is not flavour_of(main):
            fault = f"its `optimizer` is {own!r}. Use an optimizer of {flavour_of(main)}"
        elif group.is_adjusted and not stock_optimizers.is_adjustable(own):
            fault = "a legacy optimizer has one rate and no decay. Give the group an `optimizer`"
        elif own is main:
            continue
        elif optimizers.unwrapped(own) is not own:
            fault = "only the main optimizer can scale the loss. Give the group the inner one"
        elif setting := next(
            filter(None, map(stock_optimizers.setting_for_all, (main, own))), None
        ):
            option = {"use_ema": "ema_decay", "global_clipnorm": "clip_norm"}[setting]
            fault = f"`{setting}` would cover one optimizer's share. Use the option `{option}`"
        else:
            continue
        raise ValueError(f"The group {group.label!r} cannot be trained: {fault}.")


class Rules:
    """The rule of the main optimizer, and those of the groups that have their own."""

    def __init__(
        self,
        main: Optimizer,
        groups: Sequence[ParameterGroup],
        members: dict[int, ParameterGroup],
        options: TrainerOptions,
        placement: Placement,
    ) -> None:
        check(main, groups)
        self._groups, self._members = groups, members
        distinct = {id(o): o for o in (main, *(g.optimizer for g in groups)) if o is not None}
        self._rules = {key: rule_for(one, options, placement) for key, one in distinct.items()}
        self.main = self._rules[id(main)]
        for rule in self:
            rule.groups = {key: group for key, group in members.items() if group.is_adjusted}

    def __iter__(self) -> Iterator[UpdateRule]:
        return iter(self._rules.values())

    def dealt(self, variables: Sequence[Variable]) -> Iterator[tuple[UpdateRule, list[int]]]:
        """Yields each rule with the places of its own among `variables`, which may be none."""
        owners = [self._rule_of(self._members.get(id(backing_variable(v)))) for v in variables]
        for rule in self:
            yield rule, [place for place, owner in enumerate(owners) if owner is rule]

    @property
    def rate_names(self) -> list[str]:
        """The names of the `rates`."""
        return ["learning_rate", *(f"learning_rate/{group.label}" for group in self._groups)]

    def rates(self) -> list[tf.Tensor]:
        """Returns the main rate of the next update, and then that of each group. Traced."""
        return [optimizers.learning_rate(self.main.optimizer)] + [
            optimizers.learning_rate(self._rule_of(group).optimizer) * group.learning_rate_scale
            for group in self._groups
        ]

    def _rule_of(self, group: ParameterGroup | None) -> UpdateRule:
        return (
            self.main
            if group is None or group.optimizer is None
            else self._rules[id(group.optimizer)]
        )
