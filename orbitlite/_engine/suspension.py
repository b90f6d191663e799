"""Lets the tuner run a Trainer's steps without their updates, so that it need not copy a model."""

import dataclasses
import itertools
from collections.abc import Callable

from orbitlite._compat import optimizers
from orbitlite._compat.variables import backing_variable
from orbitlite._engine.analysis import Analysis
from orbitlite._engine.plans.loops import Updates
from orbitlite._engine.step import Learner
from orbitlite._update.rules.base import UpdateRule


@dataclasses.dataclass
class LearnerUpdates(Updates):
    """What the plan tuner needs to know and to control of a `Learner`'s updates.

    Attributes:
        analysis: Returns the analysis of the step without its updates.
    """

    learner: Learner
    analysis: Callable[[], Analysis]

    def suspend(self) -> None:
        self.learner.loop_counter.start(is_trial=True)

    def untouched(self) -> set[int]:
        forward, trained = self.analysis()
        updated = [average for _, average in self.learner.averages or ()]
        for optimizer, variables in trained:
            updated += (weights := [backing_variable(variable) for variable in variables])
            for rule in self.learner.updater(optimizer, variables).rules:
                updated += [slot for *_, slot in optimizers.slots_of(rule.optimizer, weights)]
        # Spectral normalisation, for one, writes a weight in the forward pass.
        kept = itertools.filterfalse(forward.writes, map(backing_variable, updated))
        return {id(copy.handle) for v in kept for copy in self.learner.placement.copies(v)}

    def are_fused(self) -> bool:
        return all(rule.is_fused for rule in self._rules())

    def describe(self) -> str:
        return " ".join(
            f"{type(optimizers.unwrapped(rule.optimizer)).__name__}'s update is "
            + ("fused." if rule.is_fused else "Keras's own.")
            for rule in self._rules()
        )

    def _rules(self) -> list[UpdateRule]:
        return [rule for updater in self.learner.updaters.values() for rule in updater.rules]
