"""Keras callbacks under the Controller, against the same callbacks in `model.fit`."""

import numpy as np
import pytest

import orbitlite
from orbitlite.actions import KerasCallbacks
from orbitlite.data import ArraySource
from tests._keras import models
from tests._keras.models import CLASSES, X

X = X.astype("float32")


class Crash(Exception):
    pass


def stock_callbacks(keras, folder):
    stock = keras.callbacks
    folder.mkdir(exist_ok=True)
    return [
        stock.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        stock.ReduceLROnPlateau(patience=2, factor=0.5),
        stock.EarlyStopping(patience=4, restore_best_weights=True),
        stock.ModelCheckpoint(
            str(folder / "best.weights.h5"), save_best_only=True, save_weights_only=True
        ),
        stock.CSVLogger(str(folder / "log.csv")),
        stock.TensorBoard(str(folder / "board"), write_graph=False),
    ]


def parts(keras, plan="graph"):
    model = models.seeded(
        keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, activation="softmax")])
    )
    optimizer, loss = keras.optimizers.Adam(0.05), keras.losses.SparseCategoricalCrossentropy()
    data = ArraySource((X[:32], CLASSES[:32]), 8, repeat=True)
    options = orbitlite.TrainerOptions(plan=plan)
    return model, optimizer, loss, orbitlite.Trainer(model, optimizer, loss, data, options=options)


def test_stock_callbacks_act_as_in_fit_also_across_a_restart(keras, tmp_path):
    expected, optimizer, loss, _ = parts(keras)
    expected.compile(optimizer, loss)
    held_out, callbacks = (X, 2 - CLASSES), stock_callbacks(keras, tmp_path / "fit")
    history = expected.fit(
        X[:32], CLASSES[:32], 8, 30, 0, callbacks, validation_data=held_out, shuffle=False
    )
    assert 4 < len(history.epoch) < 30

    def run(crash_at=None):
        def crash(_):
            if int(trainer.global_step) == crash_at:
                raise Crash

        model, optimizer, loss, trainer = parts(keras)
        hooks = KerasCallbacks(stock_callbacks(keras, tmp_path / "ours"), model, optimizer)
        with orbitlite.CheckpointManager(tmp_path / "run", trainer, every_steps=10) as manager:
            controller = orbitlite.Controller(
                global_step=trainer.global_step,
                trainer=trainer,
                evaluator=orbitlite.Evaluator(model, loss, ArraySource(held_out, 8)),
                train_actions=[hooks.after_loop, crash],
                eval_actions=[hooks.after_evaluation],
                steps_per_loop=2,
                checkpoint_manager=manager,
                reporters=(),
            )
            with hooks:
                controller.train_and_evaluate(120, eval_interval=4)
        assert "stop_training" in controller.stop_reason
        assert getattr(model, "optimizer", None) is None
        return model

    with pytest.raises(Crash):
        run(crash_at=14)
    model = run()
    models.assert_same_weights(model, expected)
    assert model.history.epoch == history.epoch
    for name in history.history.keys() - {"loss"}:  # The loss is that of the latest loop.
        np.testing.assert_allclose(model.history.history[name], history.history[name], rtol=1e-5)
    assert len((tmp_path / "ours/log.csv").read_text().splitlines()) == len(history.epoch) + 1
    assert list((tmp_path / "ours/board/validation").glob("events*"))
    model.load_weights(str(tmp_path / "ours/best.weights.h5"))
    models.assert_same_weights(model, expected)


@pytest.mark.parametrize("plan", ["eager", "graph", "xla_step", "xla_loop"])
def test_a_new_learning_rate_takes_effect_under_every_plan(keras, plan):
    model, optimizer, _, trainer = parts(keras, plan)
    kernels, batches = [model.get_weights()[0]], []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            batches.append(batch)
            kernels.append(self.model.get_weights()[0])

    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * (epoch % 2))
    with KerasCallbacks([schedule, Watch()], model, optimizer) as hooks:
        orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            train_actions=[hooks],
            steps_per_loop=2,
            reporters=(),
        ).train(6)
    assert [bool(step.any()) for step in np.diff(kernels, axis=0)] == [False, True, False]
    assert batches == [1, 1, 1]


def test_keras_callbacks_refuse_a_bad_model_no_optimizer_and_calls_outside_with(keras):
    model, optimizer, _, _ = parts(keras)
    with pytest.raises(ValueError, match="`optimizer` is None"):
        KerasCallbacks([], model)
    with pytest.raises(ValueError, match="need a Keras model"):
        KerasCallbacks([], model.layers[0], optimizer)
    with pytest.raises(RuntimeError, match="inside `with"):
        KerasCallbacks([], model, optimizer)({"loss": 1.0})


def test_an_evaluation_after_a_failed_epoch_end_gives_callbacks_its_own_logs(keras):
    model, optimizer, _, trainer = parts(keras)
    seen = []

    def on_epoch_end(epoch, logs):
        seen.append(logs["val_loss"])
        if len(seen) == 1:
            raise Crash

    class Counter(orbitlite.AbstractEvaluator):
        def evaluate(self, num_steps):
            return {"loss": len(seen) + 1.0}

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)]
    with KerasCallbacks(callbacks, model, optimizer) as hooks:
        controller = orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            evaluator=Counter(),
            steps_per_loop=2,
            train_actions=[hooks.after_loop],
            eval_actions=[hooks.after_evaluation],
        )
        with pytest.raises(Crash):
            controller.train_and_evaluate(2)
        controller.evaluate()
    assert seen == [1.0, 2.0]
