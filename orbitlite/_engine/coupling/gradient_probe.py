"""Probes the backward pass, for a coupling that the values of the forward pass do not show."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._engine.coupling.additivity import are_close
from orbitlite._engine.coupling.answer import Coupling
from orbitlite._engine.coupling.trial import Trial
from orbitlite._input import shards
from orbitlite._input.shards import Shard
from orbitlite._update import gradients

# A clip acts only on a large gradient, but beside large ones, a small clipped one goes unseen.
_SCALES = (1.0, 1e3)
_ROUGHLY = 5e-3
_NOISE = 1e-3  # A gradient below this share of the largest may be all rounding.


def gradients_add_up(trial: Trial, found: Coupling, roughly: bool = False) -> bool:
    """Whether the parts' gradients add up to the whole's. `roughly` overlooks small ones."""
    fills, pieces = trial.sizes.fills, trial.pieces()
    if fills % trial.sizes.whole:  # Some rows would be repeated more often than others.
        return True
    scales = _SCALES[:1] if roughly else _SCALES
    trainable = [v for part in trial.parts for v in variables_of(part, trainable_only=True)]
    if any(map(gradients.is_replaced, trainable)):  # float8's rounding would hide any answer.
        return True
    weights = [*map(backing_variable, trainable)]

    def project(piece: Nest) -> list[list[tf.Tensor]]:
        with tf.GradientTape(persistent=True) as tape:
            total = _additive_total(trial, shards.split(piece, 0, 1), found)
        by_scale = (tape.gradient(total, weights, tf.constant(scale)) for scale in scales)
        return [[_projection(each) for each in own if each is not None] for own in by_scale]

    def sketch(run: Callable[[Nest], Nest], piece: Nest) -> Nest:
        share = shards.count_rows(piece) / fills if fills else 1
        with trial.isolated():
            return tf.nest.map_structure(lambda x: share * x.numpy(), run(trial.filled(piece)))

    def add_up(whole: Sequence[np.ndarray], *parts: Sequence[np.ndarray]) -> bool:
        if any(len(part) != len(whole) for part in parts):  # The rows took different branches.
            return True
        largest = max((np.abs(each).max() for each in whole), default=0)
        limits = 10 * trial.rounding, _NOISE * largest
        if roughly:
            limits = max(2 * trial.rounding, _ROUGHLY), largest
        return all(are_close(own, a + b, *limits) for own, a, b in zip(whole, *parts, strict=True))

    if not trial.is_traced:
        with contextlib.suppress(Exception):  # A custom gradient may work only in a graph.
            return all(map(add_up, *(sketch(project, piece) for piece in pieces)))
    with trial.isolated():
        traced = trial.as_graph(project)
    return all(map(add_up, *(sketch(traced, piece) for piece in pieces)))


def _additive_total(trial: Trial, shard: Shard, found: Coupling) -> tf.Tensor:
    """Runs the model, and returns a function of its outputs that is a sum over the rows."""
    objective, training = trial.objective, trial.training
    outputs = objective.forward(shard.batch, training)
    if found.in_loss:
        leaves = tf.nest.flatten(outputs.predictions, expand_composites=True)
        floats = (x for x in leaves if x is not None and x.dtype.is_floating and x.shape.rank)
        return tf.add_n([tf.reduce_sum(tf.sin(tf.cast(x, tf.float32))) for x in floats])
    terms = objective.loss_terms(outputs, shard, training, update_metrics=False)
    totals = [tf.cast(term.total, tf.float32) for term in terms]
    for index in found.summed_terms:
        totals[index] /= tf.cast(shard.rows, tf.float32)
    return tf.add_n(totals)


def _projection(gradient: Nest) -> tf.Tensor:
    """Sums a gradient over all but its last axis, which is linear and takes little memory."""
    values = tf.cast(getattr(gradient, "values", gradient), tf.float32)
    rank = values.shape.rank
    return tf.reduce_sum(values, [*range(rank - 1)]) if rank > 1 else values
