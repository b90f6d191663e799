"""The optimizer's own update. It serves every optimizer, and is what other rules must equal."""

import contextlib
from collections.abc import Sequence

from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers
from orbitlite._compat.variables import backing_variable
from orbitlite._placement.placement import Placement
from orbitlite._update import stock_optimizers
from orbitlite._update.gradients import Gradient
from orbitlite._update.rules import UpdateRule


class Rule(UpdateRule):
    @staticmethod
    def serves(optimizer: Optimizer, placement: Placement) -> bool:
        return True

    def apply(self, grads: Sequence[Gradient], variables: Sequence[Variable]) -> None:
        weights = [backing_variable(variable) for variable in variables]
        with contextlib.ExitStack() as stack:
            if any(id(weight) in self.groups for weight in weights):
                settings = zip(weights, map(self.adjustment, weights), strict=True)
                stack.enter_context(stock_optimizers.adjusting(self.optimizer, settings))
            optimizers.apply(self.optimizer, grads, variables)
