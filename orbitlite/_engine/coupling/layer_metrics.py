"""Keeps one device's value in a metric that the model updates by itself, as a VAE does its KL.

A `Mean` that is given a batch's mean counts calls, so shards would count alike whatever their size,
and an accumulated step several times. Each call is weighted by its share of the step's rows.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat.patches import override_attributes
from orbitlite._engine.coupling.additivity import are_close
from orbitlite._engine.coupling.sandbox import variables_in
from orbitlite._engine.coupling.trial import Trial
from orbitlite._engine.objective.objective import ModelOutputs, Objective
from orbitlite._input.shards import count_rows
from orbitlite._placement.placement import Placement
from orbitlite._variables.queries import is_metric_state


def held_state(parts: Sequence[object]) -> list[tf.Variable]:
    """Returns the floating-point variables of the metrics that `parts` hold, in a stable order."""
    variables = filter(is_metric_state, variables_in(parts))
    return [v for v in variables if v.shape.is_fully_defined() and v.dtype.is_floating]


def probe(trial: Trial) -> tuple[tuple[int, ...], str]:
    """Returns which of `held_state` a forward pass adds a mean to, or what a split would spoil."""
    variables = held_state(trial.parts)

    def changes(*in_turn: Nest) -> list[np.ndarray]:
        with trial.isolated():
            for variable in variables:
                variable.assign(tf.zeros(variable.shape, variable.dtype))
            for piece in in_turn:
                trial.objective.forward(piece, trial.training)
            return [variable.numpy() for variable in variables]

    if not variables or trial.is_traced or trial.sizes.fills:
        return (), ""
    whole, *parts = trial.pieces()
    if not any(map(np.any, of_whole := changes(whole))):
        return (), ""
    is_parallel = trial.placement.num_replicas > 1  # In turn, even a running maximum is right.
    share, means = trial.sizes.first / trial.sizes.whole, []
    for index, (own, first, second) in enumerate(zip(of_whole, *map(changes, parts), strict=True)):
        if are_close(own, first + second, trial.rounding, 1e-3):
            continue
        if are_close(own, share * first + (1 - share) * second, trial.rounding, 1e-3):
            means.append(index)
        elif is_parallel or not are_close(own, changes(*parts)[index], trial.rounding, 1e-3):
            return (), f"the model's update of the metric variable {variables[index].name!r}"
    return tuple(means), ""


@dataclasses.dataclass(eq=False)
class WeightedUpdates:
    """Turns what each forward pass adds to `variables` into a mean over a step's rows. Traced."""

    variables: Sequence[tf.Variable]
    objective: Objective
    placement: Placement

    @contextlib.contextmanager
    def step(self, rows: tf.Tensor) -> Iterator[None]:
        """Context manager for a step that has `rows` on this replica. Every replica enters it."""
        share = tf.math.reciprocal_no_nan(self.placement.all_sum(tf.cast(rows, tf.float32)))
        with self._scaling(share), override_attributes(self.objective, forward=self._forward):
            yield

    def _forward(self, batch: Nest, training: bool) -> ModelOutputs:
        with self._scaling(tf.cast(count_rows(batch), tf.float32)):
            return type(self.objective).forward(self.objective, batch, training)

    @contextlib.contextmanager
    def _scaling(self, factor: tf.Tensor) -> Iterator[None]:
        before = [variable.read_value() for variable in self.variables]
        for variable in self.variables:
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        try:
            yield
        finally:  # `SplitForward` leaves a forward pass by an exception.
            for variable, value in zip(self.variables, before, strict=True):
                added = tf.math.multiply_no_nan(variable.read_value(), tf.cast(factor, value.dtype))
                variable.assign(value + added)
