"""A fit leaves nothing behind in its process, whether it ends or a sweep prunes it."""

import gc
import signal
import threading
import weakref

import numpy as np
import optuna
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._compat.variables import stored_variable
from orbitlite._keras import fit
from orbitlite._update.rules import fused

X = np.ones((4, 256), "float32")  # A kernel of 256 x 256 has its update compiled.


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]


def threads():
    """Returns the names of Python's threads, but for those that only free an ended iterator."""
    return sorted(t.name for t in threading.enumerate() if t.name != "orbitlite-free-iterator")


def spied_on(function, note):
    def spy(*args):
        result = function(*args)
        note(result)
        return result

    return spy


@pytest.mark.costly
@pytest.mark.parametrize("first_is_pruned", [False, True])
def test_a_fit_in_a_sweep_leaks_no_objects(keras, first_is_pruned, tmp_path, monkeypatch):
    watched, traces, found = {}, [], []

    def watch(**objects):
        watched.update({name: weakref.ref(value) for name, value in objects.items()})

    monkeypatch.setattr(fit, "trainer_of", spied_on(fit.trainer_of, lambda t: watch(trainer=t[0])))
    monkeypatch.setattr(fused, "write_step", spied_on(fused.write_step, traces.append))
    fused._program.cache_clear()

    def objective(trial):
        def prune(*_):
            if (trial.number == 0) == first_is_pruned:
                raise optuna.TrialPruned

        model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(256, use_bias=False)])
        model.compile(keras.optimizers.Adam(trial.suggest_float("rate", 0.01, 0.1)), "mse")
        kernel = stored_variable(model.weights[0])
        watch(model=model, kernel=kernel, its_memory=kernel.handle, optimizer=model.optimizer)
        folder = tmp_path / str(trial.number)
        settings = {"model_dir": folder, "summary_dir": folder, "watchdog_secs": 600}
        settings |= {"checkpoint_every_steps": 1, "steps_per_loop": 1}
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=prune)]
        try:
            return orbitlite.fit(model, X, X, 2, 1, 0, callbacks, **settings).history["loss"][-1]
        finally:  # While the exception still holds all that `fit` made.
            found.append((handlers(), threads()))
            orbitlite.CheckpointManager(folder, {"step": tf.Variable(0)}).close()

    def check(study, trial):
        gc.collect()
        assert {name: ref() for name, ref in watched.items()} == dict.fromkeys(watched)
        assert "trainer" in watched

    before, study = (handlers(), threads()), optuna.create_study()
    study.optimize(objective, n_trials=2, callbacks=[check])
    states = [trial.state.name for trial in study.trials]
    assert states == (["PRUNED", "COMPLETE"] if first_is_pruned else ["COMPLETE", "PRUNED"])
    assert found == [before, before]
    assert len(traces) == 1  # XLA would compile a second trace too, and never free it.
