"""What `orbitlite.fit` adds to `model.fit`: exact resume, options, loops and the tuner."""

import os
import signal
import sys

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite import TrainerOptions
from orbitlite._engine.plans import choice
from orbitlite._engine.plans.tuner import Tuner
from orbitlite._keras import stages
from tests._keras import models
from tests._keras.models import CLASSES, X
from tests.toy_runners import Recorder, summary_steps


def arrays(keras):
    return {"x": X, "y": CLASSES, "batch_size": 8}


def dataset_of_unknown_length(keras):
    rows = tf.data.Dataset.from_tensor_slices((X, CLASSES)).shuffle(37, seed=0)
    return {"x": rows.batch(8).filter(lambda *_: True)}


def sequence_in_epochs_that_span_passes(keras):
    class Batches(keras.utils.Sequence):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return X[index::4], CLASSES[index::4]

    return {"x": Batches(), "steps_per_epoch": 5}


def each_batch(keras, hear):
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: hear(batch))


@pytest.mark.parametrize(
    ("keras", "data"),
    [
        (tf_keras, arrays),
        (keras_3, dataset_of_unknown_length),
        (keras_3, sequence_in_epochs_that_span_passes),
    ],
    ids=lambda value: value.__name__,
)
def test_a_shuffled_run_with_dropout_resumes_to_the_same_bits(keras, data, tmp_path):
    def run(epochs, signal_after=None, **settings):
        def hear(batch):
            batches.append(batch)
            if len(batches) == signal_after:
                os.kill(os.getpid(), signal.SIGTERM)

        model, batches = models.classifier(keras, keras.layers.Dropout(0.3)), []
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5)
        settings |= {"callbacks": [halving, each_batch(keras, hear)], "steps_per_loop": 2}
        orbitlite.fit(model, **data(keras), epochs=epochs, verbose=0, **settings)
        return model, batches

    expected, _ = run(3)
    with pytest.raises(orbitlite.Preempted):
        run(3, signal_after=5, model_dir=tmp_path)
    if data is arrays:  # A run that has finished can be given more epochs.
        assert run(2, model_dir=tmp_path)[1] == [4]
    model, batches = run(3, model_dir=tmp_path)
    assert len(batches) <= 4
    models.assert_same_weights(model, expected, 0)
    models.assert_same_history(model.history, expected.history, 0)


@pytest.mark.costly
def test_stages_share_a_folder_and_resume_from_a_signal_in_either(keras, tmp_path):
    def script(folder, signal_after=None):
        def hear(batch):
            batches.append(batch)
            if len(batches) == signal_after:
                os.kill(os.getpid(), signal.SIGTERM)

        model, batches = models.classifier(keras, keras.layers.Dropout(0.3)), []
        for is_frozen, optimizer in ((True, "adam"), (False, "sgd")):
            model.layers[0].trainable = not is_frozen
            model.compile(optimizer, model.loss)
            settings = {"callbacks": [each_batch(keras, hear)], "steps_per_loop": 2, "verbose": 0}
            orbitlite.fit(model, **arrays(keras), model_dir=tmp_path / folder, **settings)
        return model, len(batches)

    expected, calls = script("unbroken")
    assert calls == 6
    for signal_after in (1, 3):
        with pytest.raises(orbitlite.Preempted):
            script("broken", signal_after)
    model, calls = script("broken")
    assert calls == 2
    models.assert_same_weights(model, expected, 0)
    assert (tmp_path / "broken" / "stage-2" / "ckpt-10").is_dir()


def test_only_other_weights_or_another_kind_of_optimizer_begin_a_stage(keras):
    model, epochs = models.classifier(keras), iter(range(1, 9))

    def number(optimizer=None):
        if optimizer:
            model.compile(optimizer, model.loss)
        stages.finish(model, stage := stages.begin(model, "run", range(next(epochs))), 5)
        return stage.number

    assert number(keras.optimizers.Adam(0.1)) == 1
    assert [number(), number(keras.optimizers.Adam(0.1))] == [1, 1]
    assert number(keras.optimizers.Adamax(0.1)) == 2
    model.layers[0].trainable = False
    assert number(model.optimizer) == 3


def test_no_save_falls_between_two_passes_of_one_loop(tmp_path):
    def run(signal_in=None, **settings):
        def begin(epoch, logs):
            if epoch == signal_in:
                os.kill(os.getpid(), signal.SIGTERM)

        model, hooks = models.classifier(tf_keras), tf_keras.callbacks
        halving = hooks.LearningRateScheduler(lambda epoch, rate: rate * 0.5)
        settings["callbacks"] = [halving, hooks.LambdaCallback(on_epoch_begin=begin)]
        data = tf.data.Dataset.from_tensor_slices((X[:32], CLASSES[:32])).batch(8)
        orbitlite.fit(model, data, epochs=3, steps_per_epoch=4, verbose=0, **settings)
        return model

    with pytest.raises(orbitlite.Preempted):
        run(signal_in=1, model_dir=tmp_path)
    model, expected = run(model_dir=tmp_path), run()
    models.assert_same_weights(model, expected, 0)
    models.assert_same_history(model.history, expected.history, 0)


def test_each_epoch_and_each_fit_has_its_own_order_of_all_examples():
    seen = []

    class Watch(tf_keras.Model):
        def train_step(self, data):
            seen.extend(data.numpy().tolist() if tf.executing_eagerly() else [])
            self.optimizer.apply_gradients([(tf.zeros([]), self.weight)])
            return {}

    model = Watch()
    model.weight = tf.Variable(0.0)
    model.compile("sgd", run_eagerly=True)
    for settings in ({"epochs": 2}, {}, {"shuffle": np.False_}):
        orbitlite.fit(model, np.arange(20), batch_size=8, verbose=0, **settings)
    orders = np.reshape(seen, (4, 20)).tolist()
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(order) == orders[-1] for order in orders)


def test_callbacks_run_after_each_loop_and_can_stop_in_mid_epoch(keras, capsys):
    def hear(batch):
        batches.append(batch)
        model.stop_training = len(batches) == 4

    model, batches = models.classifier(keras, steps_per_execution=2), []
    history = orbitlite.fit(model, X, CLASSES, 8, epochs=9, callbacks=[each_batch(keras, hear)])
    assert batches == [1, 3, 4, 1]
    assert history.epoch == [0, 1] and int(model.optimizer.iterations.numpy()) == 7
    printed = capsys.readouterr().out
    assert "Epoch 2/9" in printed and "5/5" in printed and "accuracy: " in printed


def test_accumulated_batches_train_as_one_and_leave_their_average():
    theirs = models.classifier(tf_keras, optimizer=tf_keras.optimizers.SGD(0.1))
    trainer = orbitlite.Trainer(
        theirs,
        theirs.optimizer,
        tf_keras.losses.SparseCategoricalCrossentropy(),
        orbitlite.data.ArraySource((X.astype("float32"), CLASSES), 16),
        options=TrainerOptions(clip_norm=0.1, ema_decay=0.5),
    )
    trainer.train(-1)
    model = models.classifier(tf_keras, optimizer=tf_keras.optimizers.SGD(0.1))
    options = TrainerOptions(clip_norm=0.1, ema_decay=0.5, accumulation_steps=2)
    orbitlite.fit(model, X, CLASSES, 8, shuffle=False, verbose=0, options=options)
    with trainer.averaged_weights():
        models.assert_same_weights(model, theirs)


@pytest.mark.parametrize("non_finite", ["skip", "rollback"])
def test_fit_skips_a_batch_that_is_not_finite(non_finite, tmp_path):
    expected, model = models.classifier(tf_keras), models.classifier(tf_keras)
    good, x = np.r_[:16, 24:37], X.copy()
    x[20] = np.nan
    settings = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    expected.fit(X[good], CLASSES[good], **settings)
    settings |= {"model_dir": tmp_path, "checkpoint_every_steps": 1, "steps_per_loop": 1}
    orbitlite.fit(model, x, CLASSES, options=TrainerOptions(non_finite=non_finite), **settings)
    models.assert_same_weights(model, expected)
    np.testing.assert_allclose(*(m.history.history["loss"] for m in (model, expected)), rtol=1e-5)


@pytest.mark.parametrize(("steps_per_epoch", "steps"), [(None, 4990), (100, 99_800)])
def test_fit_tells_the_tuner_the_length_of_the_run(monkeypatch, steps_per_epoch, steps):
    class Heard(Exception):
        pass

    def choose(tuner, _):
        raise Heard(tuner.run_steps + choice.FIRST_STEPS)

    monkeypatch.setattr(Tuner, "choose", choose)
    settings = {"epochs": 1000, "initial_epoch": 2, "steps_per_epoch": steps_per_epoch}
    with pytest.raises(Heard, match=f"^{steps}$"):
        orbitlite.fit(models.classifier(tf_keras), X, CLASSES, 8, verbose=0, **settings)


def scripted(keras, scores):
    """Returns a model whose `val_score` is each of `scores` in turn. It logs a vector too."""

    class Score(keras.metrics.Mean):
        def update_state(self, *_, **__):
            pass

        def result(self):
            return tf.constant(scores[max(int(model.optimizer.iterations.numpy()) // 5 - 1, 0)])

    class Vector(Score):
        def result(self):
            return tf.ones(2)

    model = models.classifier(keras, metrics=[Score("score"), Vector("vector")], run_eagerly=True)
    return model


@pytest.mark.costly
def test_the_controller_keeps_the_best_epoch_and_records_each_validation(keras, tmp_path):
    model, recorder = scripted(keras, [3.0, 1.0, 2.0, 2.0, 2.0, 2.0]), Recorder()
    own = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: tf.summary.scalar("own", 1))
    best = {"keep_best": 1, "best_metric": "val_score", "higher_is_better": False}
    history = orbitlite.fit(
        *(model, X, CLASSES, 8, 6, 0, [own]),
        validation_data=(X[:8], CLASSES[:8]),
        model_dir=tmp_path,
        checkpoint_every_steps=5,
        summary_dir=tmp_path / "board",
        reporters=[recorder],
        **best,
    )
    ends = [5, 10, 15, 20, 25, 30]
    assert recorder.loops == recorder.evaluations == ends
    assert {path.name for path in tmp_path.glob("ckpt-*")} == {
        f"ckpt-{n}" for n in (10, 20, 25, 30)
    }
    steps = summary_steps(tmp_path / "board")
    assert steps["loss"] == steps["validation/score"] == steps["own"] == ends
    assert not {"vector", "validation/vector"} & steps.keys()
    assert np.shape(history.history["val_vector"]) == np.shape(history.history["vector"]) == (6, 2)


def test_a_signal_waits_for_the_validation_and_a_callbacks_stop_is_the_controllers(tmp_path):
    def run(hear=lambda batch: None):
        model, recorder = scripted(keras_3, [1.0, 2.0, 3.0]), Recorder()
        stopper = keras_3.callbacks.EarlyStopping("val_score", mode="min", patience=1)
        settings = {"validation_data": (X[:8], CLASSES[:8]), "model_dir": tmp_path}
        settings["steps_per_loop"] = 5
        callbacks = [stopper, each_batch(keras_3, hear)]
        orbitlite.fit(model, X, CLASSES, 8, 3, 0, callbacks, reporters=[recorder], **settings)
        return model.history.history["val_score"], recorder

    with pytest.raises(orbitlite.Preempted):
        run(lambda batch: os.kill(os.getpid(), signal.SIGTERM))
    for evaluations in ([10], []):  # It goes on, and then stays stopped.
        scores, recorder = run()
        assert (scores, recorder.evaluations) == ([1.0, 2.0], evaluations)
        assert recorder.stops == [(10, "a Keras callback set `stop_training` in epoch 2")]


def test_an_epoch_across_passes_of_the_data_calls_no_extra_hooks():
    model, batches = models.classifier(keras_3, run_eagerly=True), []
    data = sequence_in_epochs_that_span_passes(keras_3) | {"epochs": 2, "steps_per_loop": 2}
    orbitlite.fit(model, **data, verbose=0, callbacks=[each_batch(keras_3, batches.append)])
    assert batches == [1, 3, 4] * 2
    assert int(model.optimizer.iterations.numpy()) == 10


def test_fit_continues_when_nobody_reads_its_progress_bar(keras, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    model = models.classifier(keras, run_eagerly=True)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "__stdout__", pipe)
        begin = keras.callbacks.LambdaCallback(on_train_begin=lambda _: print("Go", flush=True))
        history = orbitlite.fit(model, X, CLASSES, 37, 2, 1, [begin])
        loss, _ = orbitlite.evaluate(model, X, CLASSES, verbose=1)
    assert history.epoch == [0, 1] and loss < history.history["loss"][0]
