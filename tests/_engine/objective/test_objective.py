"""The two phases of an objective, and its adapters."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._engine.bodies import StepBody
from orbitlite._engine.objective.objective import ModelObjective, Objective, OutputLosses
from orbitlite._input.shards import Shard
from orbitlite._keras.objective import CompiledObjective
from orbitlite._placement.placement import placement_of
from tests.conformance.expected import ROUNDING
from tests.conformance.scenarios import FEATURES, TARGETS, mlp

DATA = orbitlite.data.ArraySource((FEATURES, TARGETS), 8)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_phases_run_again_without_updating_a_metric(keras, is_compiled):
    class Rows(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(tf.shape(y_pred)[0])

    model, loss, placement = mlp(keras), keras.losses.MeanSquaredError(), placement_of(None)
    if is_compiled:
        model.compile(loss=loss, metrics=[Rows(name="rows")])
        objective = CompiledObjective(model, placement, "eager")
    else:
        objective = ModelObjective(model, loss, [Rows(name="rows")], placement)
    first, second = (
        Shard((tf.constant(FEATURES[rows]), tf.constant(TARGETS[rows])), tf.constant(8))
        for rows in (slice(8), slice(8, 16))
    )

    (measured,) = objective.measure(first, training=False)
    results = dict(objective.metrics.results())
    outputs = objective.forward(first.batch, training=False)
    (again,) = objective.loss_terms(outputs, first, training=False, update_metrics=False)
    objective.loss_terms(outputs, second, training=False, update_metrics=False)

    assert (again.total, again.divisor) == (measured.total, measured.divisor)
    assert dict(objective.metrics.results()) == results and results["rows"] == 8


def test_a_new_adapter_trains_and_evaluates_as_the_same_keras_loss(keras, strategy_of):
    class Resets:
        count = 0

        def reset(self):
            self.count += 1

        def variables(self):
            return []

        def results(self):
            return {"resets": self.count}

    class Absolute(Objective):
        metrics = Resets()

        def _output_losses(self, outputs, batch):
            return [OutputLosses(abs(outputs.predictions - batch[1]), None, None, None, True)]

        def _update_metrics(self, predictions, shard, chunked):
            pass

    strategy, losses = strategy_of(2), []
    for is_adapter in (False, True):
        with strategy.scope():
            model, optimizer = mlp(keras), keras.optimizers.SGD(0.1)
        loss = body = keras.losses.MeanAbsoluteError()
        if is_adapter:
            loss = Absolute(model, [], placement_of(strategy))
            body = StepBody(model, optimizer, loss)
        trained = orbitlite.Trainer(model, optimizer, body, DATA, strategy=strategy).train(4)
        evaluated = orbitlite.Evaluator(model, loss, DATA, strategy=strategy).evaluate()
        losses.append([trained["loss"], evaluated["loss"]])
    np.testing.assert_allclose(*losses, **ROUNDING)
    assert (trained["resets"], evaluated["resets"]) == (1, 2)
