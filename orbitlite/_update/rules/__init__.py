"""The update rules. To add one, subclass `UpdateRule` in a module here and list it in `RULES`."""

from orbitlite._base.types import Optimizer
from orbitlite._placement.placement import Placement
from orbitlite._update.rules.base import UpdateRule
from orbitlite._update.rules.fused import FusedRule

RULES: list[type[UpdateRule]] = [FusedRule, UpdateRule]


def rule_class_for(optimizer: Optimizer, placement: Placement) -> type[UpdateRule]:
    return next(rule for rule in RULES if rule.supports(optimizer, placement))
