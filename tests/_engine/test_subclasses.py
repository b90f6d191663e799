"""A subclass of Trainer or Evaluator differs from its base only by what it overrides."""

import numpy as np
import pytest

import orbitlite
from orbitlite._engine.analysis import StepAnalyzer
from orbitlite.data import ArraySource
from orbitlite.losses import ChunkedCrossentropy
from tests._engine import small_models as small
from tests._input.test_preprocessing import LABELS, PIXELS, ImageTask


class EmptyTrainer(orbitlite.Trainer):
    pass


class EmptyEvaluator(orbitlite.Evaluator):
    pass


def with_preprocessing(keras):
    task = ImageTask()
    return task, task.loss, ArraySource((PIXELS, LABELS), 3), {}


def with_chunks_and_accumulation(keras):
    model = small.language_model(keras, blocks=1)
    return model, ChunkedCrossentropy(chunk_size=16), small.data(), {"accumulation_steps": 2}


def with_a_memory_limit(keras):
    model = small.language_model(keras, blocks=0)
    return model, small.whole_loss(keras), small.data(), {"memory_limit": "1TiB"}


@pytest.mark.parametrize(
    "setup", [with_preprocessing, with_chunks_and_accumulation, with_a_memory_limit]
)
def test_empty_subclasses_give_the_same_bits_with_the_same_traces(setup, monkeypatch):
    keras, traces, trace_forward = pytest.importorskip("keras"), [], StepAnalyzer.trace_forward
    monkeypatch.setattr(
        StepAnalyzer, "trace_forward", lambda *args: traces.append(args) or trace_forward(*args)
    )

    def outcome(trainer_class, evaluator_class):
        traces.clear()
        model, loss, data, settings = setup(keras)
        options = orbitlite.TrainerOptions(plan="graph", seed=0, **settings)
        trainer = trainer_class(model, keras.optimizers.SGD(0.1), loss, data, options=options)
        trained = small.outcome(trainer).tobytes()
        evaluated = evaluator_class(model, loss, data).evaluate()
        return trained, evaluated, trainer.get_state(), len(traces)

    assert outcome(EmptyTrainer, EmptyEvaluator) == outcome(orbitlite.Trainer, orbitlite.Evaluator)


def test_an_empty_subclass_refuses_an_unmatched_pattern_in_its_constructor(keras):
    model, options = small.language_model(keras, blocks=0), orbitlite.TrainerOptions(recompute="zz")
    arguments = model, keras.optimizers.SGD(), small.whole_loss(keras), small.data()
    with pytest.raises(ValueError, match="zz"):
        EmptyTrainer(*arguments, options=options)


def test_a_layer_that_a_subclass_adds_for_its_loss_is_built_and_checkpointed(keras):
    class WithProjection(orbitlite.Trainer):
        def __init__(self, model, data):
            def loss(y_true, y_pred):
                return self.projection(y_pred - y_true) ** 2

            super().__init__(model, keras.optimizers.SGD(), loss, data)
            self.projection = keras.layers.Dense(1, use_bias=False)

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    trainer = WithProjection(model, ArraySource((np.ones((4, 2), "float32"),) * 2, 2))
    assert "projection/0" in trainer.checkpointed_variables()


def test_autograph_converts_a_custom_step_and_its_loss_but_not_the_engine(keras, caplog):
    class Custom(orbitlite.Trainer):
        def step(self, batch):
            def losses():
                output = self.model(batch[0])
                return output**2 if self.global_step < 1 else abs(output)

            self.minimize(losses, self.optimizer, self.model.trainable_variables)
            return super().step(batch)

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    data = ArraySource((np.ones((4, 2), "f"), np.ones((4, 2), "f")), 2)
    trainer = Custom(model, keras.optimizers.SGD(), keras.losses.Huber(), data)
    assert trainer.train(2)["loss"] > 0
    assert "AutoGraph could not transform" not in caplog.text


def test_an_optimizer_that_a_subclass_sets_after_the_constructor_is_the_one_that_trains(keras):
    class Replacing(orbitlite.Trainer):
        def __init__(self, *args):
            super().__init__(*args)
            self.optimizer = keras.optimizers.SGD(0.001)

    model, first = (
        keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]),
        keras.optimizers.SGD(),
    )
    data = ArraySource((np.ones((4, 2), "f"), np.ones((4, 2), "f")), 2)
    (trainer := Replacing(model, first, keras.losses.Huber(), data)).train(2)
    assert (trainer.optimizer.iterations.numpy(), first.iterations.numpy()) == (2, 0)
