"""Step bodies: what a Trainer does with a batch. Those of `fit` are in `_keras/trainers.py`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping

import tensorflow as tf

from orbitlite._base.types import Model, Nest, Optimizer
from orbitlite._compat import models
from orbitlite._engine.objective.objective import Objective
from orbitlite._engine.step import Step
from orbitlite._engine.training_loop import TrainingLoop
from orbitlite._variables.table import VariableTable
from orbitlite.runner import Output


@dataclasses.dataclass(eq=False)
class StepBody:
    """A training step: by default one update of the whole model, to lower an objective.

    A Trainer supplies the input, the plan, the updates and the checkpointed state, and leaves to
    its body whatever depends on the kind of step. Other kinds override the methods below.
    """

    model: Model
    optimizer: Optimizer
    objective: Objective
    custom_step: Callable[[Nest], object] | None = None  # Takes a batch, and replaces the default.
    follows_trainable = True  # Whether a `trainable` flag set between two loops takes effect.

    @property
    def is_custom(self) -> bool:
        """Whether the user's code applies the updates, so only a trace shows what is trained."""
        return self.custom_step is not None

    def __call__(self, step: Step) -> Mapping[str, tf.Tensor]:
        """Runs one step on a replica, and returns scalars to be averaged over the loop."""
        if self.custom_step is not None:
            return step.run_own(self.custom_step)
        measure = functools.partial(self.objective.measure, training=True)
        return step.train_model(measure, self.model, self.optimizer)

    def train(self, loop: TrainingLoop, steps: int) -> Output:
        """Runs `steps` steps from the host, and returns the result of `Trainer.train`."""
        self.objective.metrics.reset()
        if not loop.run(steps):
            return {}
        skipped = {"skipped_updates": loop.skipped_updates} if loop.skipped_updates else {}
        return {**loop.results(), **self.objective.metrics.results(), **skipped}

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context manager to hold while the step is built or run, e.g. for patches."""
        return contextlib.nullcontext()

    def needs_build_trace(self) -> bool:
        """Whether the step may create variables, so that it must be traced before it runs."""
        has_own_code = self.is_custom or self.objective.has_custom_forward
        return has_own_code or not models.is_built(self.model)

    def prepare_to_restore(self) -> None:
        """Hook before a restore: creates saved variables that `Trainer.build` does not create."""

    def parts(self) -> Mapping[str, object]:
        """Returns extra objects, such as optimizers, for the Trainer to checkpoint, by path."""
        return {}

    def add_variables(self, table: VariableTable) -> None:
        """Adds to `table` the variables to checkpoint that belong to no model or optimizer."""
