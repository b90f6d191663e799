"""Lets the plan tuner time a Trainer's steps without their updates, and so copy no weights."""

import dataclasses
from collections.abc import Callable

from orbitlite._compat import optimizers
from orbitlite._compat.variables import backing_variable
from orbitlite._engine.step import Learner, VariablesByOptimizer
from orbitlite._graph.traced_step import TracedStep
from orbitlite._update.rules.base import UpdateRule


@dataclasses.dataclass
class LearnerUpdates:
    """Lets the plan tuner switch off and inspect a Trainer's weight updates while timing steps.

    Attributes:
        analysis: Returns the step traced without its updates, and the variables that it trains.
    """

    learner: Learner
    analysis: Callable[[], tuple[TracedStep, VariablesByOptimizer]]

    def suspend(self) -> None:
        """Sets the `LoopCounter` flag that makes steps skip their updates. The tuner resets it."""
        self.learner.loop_counter.start(is_trial=True)

    def untouched(self) -> set[int]:
        """Returns the handle ids of the variables that no step writes while updates are off."""
        forward, trained = self.analysis()
        updated = [average for _, average in self.learner.averages or ()]
        for optimizer, variables in trained:
            updated += (weights := [backing_variable(variable) for variable in variables])
            for rule in self.learner.updater(optimizer, variables).rules:
                updated += [slot for *_, slot in optimizers.slots_of(rule.optimizer, weights)]
        # Spectral normalisation, for one, writes a weight in the forward pass.
        kept = (v for v in map(backing_variable, updated) if not forward.writes(v))
        return {id(copy.handle) for v in kept for copy in self.learner.placement.copies(v)}

    def are_fused(self) -> bool:
        """Whether every optimizer uses orbitlite's fused update, and not Keras's op-by-op one."""
        return all(rule.is_fused for rule in self._rules())

    def describe(self) -> str:
        return " ".join(
            f"{type(optimizers.unwrapped(rule.optimizer)).__name__}'s update is "
            + ("fused." if rule.is_fused else "Keras's own.")
            for rule in self._rules()
        )

    def _rules(self) -> list[UpdateRule]:
        return [rule for updater in self.learner.updaters.values() for rule in updater.rules]
