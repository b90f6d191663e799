"""Carries the totals of a model's metrics over a restart in the middle of an epoch."""

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base.types import CompiledModel
from orbitlite._compat.variables import backing_variable, variables_of


def totals_of(model: CompiledModel) -> list[np.ndarray]:
    """Returns the value of each variable of the model's metrics."""
    return [np.asarray(variable.numpy()) for variable in _variables(model)]


def are_built_for(model: CompiledModel, totals: list[np.ndarray]) -> bool:
    """Whether the metrics have variables for `totals`. Compiled ones get them in the first step."""
    return len(_variables(model)) >= len(totals)


def restore(model: CompiledModel, totals: list[np.ndarray], *, has_stepped: bool) -> None:
    """Gives the metrics their saved `totals`. With `has_stepped`, adds them to the first step's."""
    variables = _variables(model)
    if [tuple(v.shape) for v in variables] != [total.shape for total in totals]:
        logging.warning("The metrics are not those saved, so this epoch's logs cover its rest.")
        return
    for variable, total in zip(variables, totals, strict=True):
        variable.assign(variable.numpy() + total if has_stepped else total)


def _variables(model: CompiledModel) -> list[tf.Variable]:
    return [backing_variable(v) for metric in model.metrics for v in variables_of(metric)]
