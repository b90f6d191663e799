"""A Trainer and an Evaluator run any `Objective` in place of a loss."""

import numpy as np

import orbitlite
from orbitlite._engine.bodies import StepBody
from orbitlite._engine.objective.losses import term_of
from orbitlite._engine.objective.objective import Objective
from orbitlite._placement.placement import placement_of
from tests.conformance.expected import ROUNDING
from tests.conformance.scenarios import FEATURES, TARGETS, mlp

DATA = orbitlite.data.ArraySource((FEATURES, TARGETS), 8)


def test_an_objective_takes_the_place_of_a_loss(keras, strategy_of):
    strategy = strategy_of(2)

    class Absolute(Objective):
        def measure(self, shard, training):
            x, y = shard.batch
            return [term_of(abs(model(x) - y), shard.rows)]

        def reset(self):
            self.resets = getattr(self, "resets", 0) + 1

        def results(self):
            return {"resets": self.resets}

    results = []
    for loss in (keras.losses.MeanAbsoluteError(), Absolute(placement_of(strategy))):
        with strategy.scope():
            model, optimizer = mlp(keras), keras.optimizers.SGD(0.1)
        given = StepBody(model, optimizer, loss) if isinstance(loss, Objective) else loss
        trained = orbitlite.Trainer(model, optimizer, given, DATA, strategy=strategy).train(4)
        evaluated = orbitlite.Evaluator(model, loss, DATA, strategy=strategy).evaluate()
        results.append([trained["loss"], evaluated["loss"]])
    np.testing.assert_allclose(*results, **ROUNDING)
    assert (trained["resets"], evaluated["resets"]) == (1, 2)
