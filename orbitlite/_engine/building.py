"""Creates the variables that a training step needs, before the step first runs."""

import dataclasses
from collections.abc import Callable, Mapping

from absl import logging

from orbitlite._compat import models, optimizers
from orbitlite._compat.variables import is_variable, variables_of
from orbitlite._engine import checks
from orbitlite._engine.analysis import StepAnalyzer
from orbitlite._engine.step import VariablesByOptimizer
from orbitlite._input import preprocessing


@dataclasses.dataclass
class Builder:
    """Builds a Trainer's models and optimizers, tracing the forward pass where it has to.

    Attributes:
        analyzer: Traces the Trainer's step.
        parts: Returns the models, optimizers, metrics and variables that the Trainer holds.
        is_eager: Whether the plan is `"eager"`, whose step is allowed to fail to trace.
        is_preprocessed: Whether the input has been through the model's preprocessor.
    """

    analyzer: StepAnalyzer
    parts: Callable[[], Mapping[str, object]]
    is_eager: bool
    is_preprocessed: bool

    def __post_init__(self) -> None:
        self.body, self.learner = self.analyzer.body, self.analyzer.learner

    def build(self) -> None:
        """Creates and places the variables of the models, and the slots of the optimizers."""
        learner, may_lack_slots = self.learner, self.body.may_lack_slots()
        trained = self.trained_variables()
        parts = self.parts()
        learner.placement.adopt(parts)
        checks.check_placed(parts, learner.placement)
        learner.prepare(self.body.model, parts)
        for optimizer, variables in trained:
            learner.updater(optimizer, variables)
        if may_lack_slots:
            learner.extend(self.body.model, trained)
        self.body.after_build()

    def needs_trace(self) -> bool:
        """Whether the step or any part of the Trainer may still have to create variables."""
        others = (part for part in self.parts().values() if part is not self.body.model)
        return self.body.needs_build_trace() or not all(map(_is_complete, others))

    def trained_variables(self) -> VariablesByOptimizer:
        """Returns the variables that each optimizer trains. Builds the models, if need be."""
        if not self.needs_trace():
            return self._trained_by_default()
        try:
            analysis, graph = self.analyzer.trace_forward()
        except Exception as error:
            if not self.is_eager:
                raise
            if models.is_built(self.body.model) and not self.body.is_custom:
                return self._trained_by_default()
            logging.warning(
                "The step cannot be traced (%s), so its optimizers are built only when it runs. "
                "A restore before that is refused: build the models, and train one step first.",
                type(error).__name__,
            )
            return VariablesByOptimizer()
        if self.is_preprocessed:
            preprocessing.check_unused_in(graph, self.body.model)
        return analysis.trained

    def _trained_by_default(self) -> VariablesByOptimizer:
        trained = VariablesByOptimizer()
        if not self.body.is_custom:
            self.learner.means.declare("loss")
            trained.add(self.body.optimizer, variables_of(self.body.model, trainable_only=True))
        return trained


def _is_complete(part: object) -> bool:
    return is_variable(part) or optimizers.is_optimizer(part) or models.is_built(part)
