"""`Resume` in the real `model.fit`: interrupted runs against unbroken ones."""

import gc
import json
import os
import shutil
import signal

import numpy as np
import pytest

import orbitlite
from orbitlite.callbacks import Resume, RunActions
from tests._keras import models
from tests._keras.models import CLASSES, X


class Crash(Exception):
    pass


def at(keras, hook, epoch, batch, act):
    """Returns a callback that acts once, in that hook of that epoch and batch."""

    class Once(keras.callbacks.Callback):
        def on_epoch_begin(self, number, logs=None):
            self.is_due = number == epoch

        def fire(self, number, logs=None):
            if self.is_due and batch in (None, number):
                self.is_due = False
                act()

    setattr(Once, hook, Once.fire)
    return Once()


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def crash():
    raise Crash


def run(keras, folder, *extra, resume_first=False):
    """Learns labels that are wrong for the validation data, so that every callback gets to act."""
    model, stock, seen = models.classifier(keras), keras.callbacks, []
    callbacks = [
        stock.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        stock.ReduceLROnPlateau(patience=2, factor=0.5),
        stock.EarlyStopping(patience=5, restore_best_weights=True),
        stock.ModelCheckpoint(
            str(folder / "best.weights.h5"), save_best_only=True, save_weights_only=True
        ),
        stock.CSVLogger(str(folder / "log.csv")),
        counter := RunActions(seen.append, every_steps=7),
        *extra,
    ]
    callbacks.insert(0 if resume_first else len(callbacks), Resume(folder / "run"))
    folder.mkdir(exist_ok=True)
    data = {"validation_data": (X, 2 - CLASSES), "shuffle": False}
    history = model.fit(X, CLASSES, 8, epochs=30, verbose=0, callbacks=callbacks, **data)
    return model, history, counter.step


@pytest.mark.costly
def test_an_interrupted_fit_ends_as_an_unbroken_one(keras, tmp_path):
    expected, expected_history, steps = run(keras, tmp_path / "unbroken")
    rates = expected_history.history["learning_rate" if keras.__name__ == "keras" else "lr"]
    assert 5 < len(rates) < 30 and rates[-1] < 0.02 * 0.9 ** len(rates) * 0.6

    folder, handler = tmp_path / "broken", signal.getsignal(signal.SIGTERM)
    with pytest.raises(orbitlite.Preempted):
        run(keras, folder, at(keras, "on_train_batch_end", 1, 2, sigterm), resume_first=True)
    with pytest.raises(orbitlite.Preempted):
        run(keras, folder, at(keras, "on_test_batch_begin", 2, 1, sigterm))
    with pytest.raises(Crash):  # After the others have logged the epoch, and before it is saved.
        run(keras, folder, at(keras, "on_epoch_end", 4, None, crash))
    for _ in ("goes on", "stays stopped"):
        model, history, counted = run(keras, folder, resume_first=True)
        models.assert_same_history(history, expected_history, 1e-6)
        models.assert_same_weights(model, expected, 0)
        assert counted == steps
        rows = [(each / "log.csv").read_text() for each in (folder, tmp_path / "unbroken")]
        assert [row[0] for row in rows[0].splitlines()] == [row[0] for row in rows[1].splitlines()]
    assert signal.getsignal(signal.SIGTERM) is handler
    assert model.fit(X, CLASSES, 8, verbose=0).epoch == [0]  # Nothing of Resume is left behind.


def test_a_worse_model_never_replaces_the_best(keras, tmp_path):
    path, model = tmp_path / "best.weights.h5", models.classifier(keras)

    def fit(scores, epochs):
        callbacks = [
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch])
            ),
            keras.callbacks.ModelCheckpoint(
                str(path), "score", save_best_only=True, save_weights_only=True, mode="min"
            ),
            Resume(tmp_path / "run", every_steps=3),
        ]
        return model.fit(X, CLASSES, 8, epochs=epochs, verbose=0, callbacks=callbacks)

    fit([5.0, 1.0], epochs=2)
    best = path.read_bytes()
    assert sorted(p.name for p in (tmp_path / "run").glob("ckpt-*")) == [
        "ckpt-10",
        "ckpt-6",
        "ckpt-9",
    ]
    # The newest checkpoints are lost or damaged, and the one that is left knows only of the 5.
    shutil.rmtree(tmp_path / "run" / "ckpt-9")
    next((tmp_path / "run" / "ckpt-10").glob("variables*.data*")).write_bytes(b"")
    assert fit([None, 3.0, 2.0], epochs=3).history["score"] == [5.0, 3.0, 2.0]
    assert path.read_bytes() == best
    assert [*json.loads((tmp_path / "run" / "best_scores.json").read_text()).values()] == [1.0]


def test_an_error_in_fit_restores_the_signal_handlers(keras, tmp_path):
    handler, model = signal.getsignal(signal.SIGTERM), models.classifier(keras)
    callbacks = [Resume(tmp_path), at(keras, "on_train_batch_begin", 0, 0, crash)]
    try:
        model.fit(X, CLASSES, verbose=0, callbacks=callbacks)
    except Crash:
        assert signal.getsignal(signal.SIGTERM) is not handler
    gc.collect()
    assert signal.getsignal(signal.SIGTERM) is handler


def test_resume_refuses_bad_settings(tmp_path):
    import tf_keras

    with pytest.raises(ValueError, match="`every_steps` is 0"):
        Resume(tmp_path, every_steps=0)
    model = tf_keras.Sequential([tf_keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="is not built"):
        model.fit(X, np.zeros(37), verbose=0, callbacks=[Resume(tmp_path)])


@pytest.mark.costly
def test_the_metrics_of_an_own_train_step_cover_the_whole_resumed_epoch(keras, tmp_path):
    class Own(keras.Model):
        def train_step(self, data):
            return super().train_step(data)

    def fit(*callbacks):
        plain = models.classifier(keras)
        model = Own(plain.inputs[0], plain.outputs[0])
        model.compile("sgd", plain.loss, metrics=["accuracy"])
        return model.fit(X, CLASSES, 8, 1, 0, list(callbacks), shuffle=False)

    with pytest.raises(orbitlite.Preempted):
        fit(at(keras, "on_train_batch_end", 0, 1, sigterm), Resume(tmp_path))
    models.assert_same_history(fit(Resume(tmp_path)), fit(), 1e-6)
