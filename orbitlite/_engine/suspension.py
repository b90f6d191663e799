"""Lets the tuner run a Trainer's steps without their updates, so that it need not copy a model."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from orbitlite._compat import optimizers
from orbitlite._compat.variables import backing_variable
from orbitlite._engine.plans.loops import Updates
from orbitlite._engine.step import Learner, VariablesByOptimizer
from orbitlite._graph import graphs
from orbitlite._update.rules.base import UpdateRule


@dataclasses.dataclass
class LearnerUpdates(Updates):
    """The updates of a learner.

    Attributes:
        trace_forward: Returns what each optimizer trains, and the step without its updates.
    """

    learner: Learner
    trace_forward: Callable[[], tuple[VariablesByOptimizer, tf.types.experimental.ConcreteFunction]]

    def suspend(self) -> None:
        self.learner.odometer.start(is_trial=True)

    def untouched(self) -> set[int]:
        with self.learner.layer_seeds.aside():
            wanted, forward = self.trace_forward()
        updated = [average for _, average in self.learner.averages or ()]
        for optimizer, variables in wanted:
            updated += (weights := [backing_variable(variable) for variable in variables])
            for rule in self.learner.updater(optimizer, variables).rules:
                updated += [slot for *_, slot in optimizers.slots_of(rule.optimizer, weights)]
        copies = (self.learner.placement.copies(backing_variable(variable)) for variable in updated)
        # Spectral normalisation, for one, writes a weight in the forward pass.
        return {id(copy.handle) for each in copies for copy in each} - graphs.written_by(forward)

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
