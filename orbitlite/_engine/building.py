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

_UNTRACEABLE = (
    "The step cannot be traced (%s), so its optimizers are built only when it runs. A restore "
    "before that is refused: build the models, and train one step first."
)


@dataclasses.dataclass
class Builder:
    """Creates a Trainer's weights and slots, tracing the forward pass if a model is unbuilt."""

    analyzer: StepAnalyzer
    parts: Callable[[], Mapping[str, object]]  # The Trainer's models, optimizers and variables.
    is_eager: bool  # The step of the `"eager"` plan is allowed to fail to trace.
    is_preprocessed: bool  # Whether the input has been through the model's preprocessor.

    def build(self) -> None:
        """Creates the models' weights and the optimizers' slots, on the strategy or mesh."""
        body, learner = self.analyzer.body, self.analyzer.learner
        trained, parts = self.trained_variables(), self.parts()
        learner.placement.adopt(parts)
        checks.check_placed(parts, learner.placement)
        learner.prepare(body.model, parts)
        were_built = any(optimizers.is_built(optimizer) for optimizer, _ in trained)
        for optimizer, variables in trained:
            learner.updater(optimizer, variables)
        if were_built and not body.follows_trainable:  # Layers may have been unfrozen since then.
            learner.extend(body.model, trained)

    def needs_trace(self) -> bool:
        """Whether the step must be traced first, because it or a model may create variables."""
        body = self.analyzer.body
        others = (part for part in self.parts().values() if part is not body.model)
        return body.needs_build_trace() or not all(
            is_variable(part) or optimizers.is_optimizer(part) or models.is_built(part)
            for part in others
        )

    def trained_variables(self) -> VariablesByOptimizer:
        """Returns each optimizer's variables. Traces the forward pass if `needs_trace()`."""
        body, trained = self.analyzer.body, VariablesByOptimizer()
        if self.needs_trace():
            try:
                analysis, graph = self.analyzer.trace_forward()
            except Exception as error:
                if not self.is_eager:
                    raise
                if body.is_custom or not models.is_built(body.model):
                    logging.warning(_UNTRACEABLE, type(error).__name__)
                    return trained
            else:
                if self.is_preprocessed:
                    preprocessing.check_unused_in(graph, body.model)
                return analysis.trained
        if not body.is_custom:
            self.analyzer.learner.means.declare("loss")
            trained.add(body.optimizer, variables_of(body.model, trainable_only=True))
        return trained
