"""With default settings, a run that an error ends is saved, and resumes to the same bits."""

import os
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointManager, actions
from orbitlite.checkpoint import _format
from tests.checkpoint.small_runs import X, Y, bits, source, trainer_of
from tests.toy_runners import Recorder, Summer


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("ckpt-*"))


def summer_job(folder, manager=None, **settings):
    summer = Summer()
    state, step = {"total": summer.total}, summer.step
    manager = CheckpointManager(folder, state, step_counter=step, **(manager or {}))
    return manager, summer.controller(checkpoint_manager=manager, **{"reporters": [], **settings})


def test_a_manager_without_an_interval_saves_each_minute(tmp_path):
    now = [0.0]

    def pass_time(_):
        now[0] += 25

    keeping = {"clock": lambda: now[0], "max_to_keep": None, "background": False}
    manager, controller = summer_job(tmp_path, keeping, steps_per_loop=1, train_actions=[pass_time])
    with manager:
        controller.train(7, checkpoint_at_completion=False)
        assert steps_in(tmp_path) == [3, 6]
        assert manager.save() == f"{tmp_path}/ckpt-7"  # Asked to, it saves at any time.


class Rows:
    """A source with a position, which counts what is read of it and can fail at a row."""

    def __init__(self, bad=-1, fail=None):
        self.row, self.reads, self.bad, self.fail = 0, 0, bad, fail

    def __iter__(self):
        while True:
            if self.row == self.bad:
                self.bad = -1 if self.fail else self.bad
                (self.fail or (lambda: None))()
                raise OSError("broken")
            self.row, self.reads = self.row + 1, self.reads + 1
            yield X[self.row % 40 :][:4], Y[self.row % 40 :][:4]

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


def run(folder, fault=None, data=None):
    """Trains 60 steps, in loops of 10. An action halves the rate at some, from what it is given."""
    keras.utils.set_random_seed(1)
    trainer, calls = trainer_of(keras, data or Rows(43 if fault == "input" else -1)), []

    def is_at(where):
        return fault == where and int(trainer.global_step) == 40

    def note(name):
        def action(output):
            if is_at(name):
                raise OSError("broken")
            calls.append((name, int(trainer.global_step)))
            output["factor"] = output.get("factor", 1.0) * 0.75

        return action

    def lower_the_rate(output):
        rate = trainer.optimizer.learning_rate
        rate.assign(rate * output["factor"])

    class Evaluator(orbitlite.AbstractEvaluator):
        def evaluate(self, num_steps):
            if is_at("evaluator"):
                raise OSError("broken")
            return {"loss": 1.0}

    class Summaries(orbitlite.utils.SummaryManager):
        def flush(self):
            if is_at("summaries"):
                raise OSError("broken")

    with CheckpointManager(folder, trainer, every_steps=1000) as manager:
        controller = orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            evaluator=Evaluator(),
            steps_per_loop=10,
            checkpoint_manager=manager,
            train_actions=[note("first"), note("train action"), lower_the_rate],
            eval_actions=[note("second"), note("eval action"), lower_the_rate],
            summary_manager=Summaries(None, tf.summary.scalar, trainer.global_step),
            reporters=[],
        )
        if fault:
            with pytest.raises(OSError, match="broken"):
                controller.train_and_evaluate(60, eval_interval=20)
        else:
            controller.train_and_evaluate(60, eval_interval=20)
    return bits(trainer), calls


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize(
    "fault", ["input", "train action", "summaries", "evaluator", "eval action"]
)
def test_an_error_between_steps_is_saved_and_each_action_still_runs_once(tmp_path, unbroken, fault):
    _, before = run(tmp_path, fault)
    assert steps_in(tmp_path) == [43 if fault == "input" else 40]
    weights, after = run(tmp_path, data=(data := Rows()))
    assert (weights, before + after) == unbroken
    assert data.reads <= 16 + 1 + 3 + 20  # Its sample, and no batch from before the broken loop.


class WarmUp(keras.callbacks.Callback):
    """Would show a batch or an epoch that began twice, or never ended."""

    def __init__(self):
        super().__init__()
        self.begun, self.ended = 0, []

    def on_epoch_begin(self, epoch, logs=None):
        rate = self.model.optimizer.learning_rate
        rate.assign(rate * 0.5)

    def on_train_batch_begin(self, batch, logs=None):
        self.begun += 1
        rate = self.model.optimizer.learning_rate
        rate.assign(rate + 1e-4 * self.begun)

    def on_train_batch_end(self, batch, logs=None):
        self.ended.append((batch, logs["loss"]))


@pytest.mark.parametrize(
    ("bad_batch", "bad_validation", "steps_per_loop", "saved"),
    [
        (13, -1, 4, 13),
        (-1, 20, 4, 20),
        pytest.param(10, -1, 1, 10, marks=pytest.mark.thorough),  # The first of an epoch.
        pytest.param(13, -1, 1, 13, marks=pytest.mark.thorough),
    ],
)
def test_fit_is_saved_after_an_error_in_its_data(
    tmp_path, bad_batch, bad_validation, steps_per_loop, saved
):
    spec = tf.TensorSpec([4, 3]), tf.TensorSpec([4, 1])

    def fit(folder, bad_batch=-1, bad_validation=-1):
        keras.utils.set_random_seed(1)
        model, warm_up = trainer_of(keras, source()).model, WarmUp()
        model.compile(keras.optimizers.Adam(0.01), "mse")

        def held_out():
            if int(model.optimizer.iterations) == bad_validation:
                raise OSError("broken")
            yield X, Y

        history = orbitlite.fit(
            model,
            orbitlite.data.Batches(Rows(bad_batch), element_spec=spec),
            epochs=3,
            steps_per_epoch=10,
            validation_data=orbitlite.data.Batches(held_out),
            callbacks=[warm_up],
            verbose=0,
            model_dir=tmp_path / folder,
            steps_per_loop=steps_per_loop,
            options=orbitlite.TrainerOptions(plan="graph"),
        )
        return [w.tobytes() for w in model.get_weights()], history.history, warm_up.ended

    with pytest.raises(OSError, match="broken"):
        fit("broken", bad_batch, bad_validation)
    assert steps_in(tmp_path / "broken") == [saved]
    assert fit("broken") == fit("unbroken")


@pytest.mark.parametrize(
    "validation", [{}, {"validation_data": (X, Y)}], ids=["alone", "validated"]
)
def test_fit_is_saved_after_an_error_at_the_end_of_an_epoch(tmp_path, validation):
    class Decay(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.set_weights([weight * 0.9 for weight in self.model.get_weights()])
            logs["decayed"] = epoch

    class Upload(keras.callbacks.Callback):
        def __init__(self, bad_epoch):
            super().__init__()
            self.bad_epoch, self.sent = bad_epoch, []

        def on_epoch_end(self, epoch, logs):
            self.sent.append(logs["decayed"])
            if epoch == self.bad_epoch:
                raise OSError("broken")

    def fit(folder, bad_epoch=None):
        keras.utils.set_random_seed(1)
        model, upload = trainer_of(keras, source()).model, Upload(bad_epoch)
        model.compile(keras.optimizers.Adam(0.01), "mse")
        settings = {"model_dir": tmp_path / folder, **validation}
        options = orbitlite.TrainerOptions(plan="graph")
        history = orbitlite.fit(
            model, X, Y, 11, 3, 0, [Decay(), upload], options=options, **settings
        )
        return [w.tobytes() for w in model.get_weights()], history.history, upload.sent

    with pytest.raises(OSError, match="broken"):
        fit("broken", bad_epoch=1)
    assert steps_in(tmp_path / "broken") == [8]
    assert fit("broken") == fit("unbroken")


def test_what_may_be_half_done_is_not_saved_after_an_error(tmp_path):
    def failing_export(_):
        raise OSError("broken")

    export_best = actions.ConditionalAction(actions.NewBestMetric("total"), failing_export)
    manager, controller = summer_job(tmp_path / "action", train_actions=[export_best])
    with manager, pytest.raises(OSError, match="broken"):
        controller.train(20)
    assert steps_in(tmp_path / "action") == []

    labels = np.where(np.arange(44)[:, None] == 30, np.float32("nan"), Y)
    with pytest.raises(FloatingPointError):
        run(tmp_path / "nan", data=orbitlite.data.ArraySource((X, labels), 4, repeat=True))
    assert steps_in(tmp_path / "nan") == []


def test_an_error_is_raised_as_it_is_if_the_save_after_it_fails(tmp_path):
    def fail(output):
        output["unsavable"] = object()
        raise KeyError("broken")

    manager, controller = summer_job(tmp_path, train_actions=[fail])
    with manager, pytest.raises(KeyError, match="(?s)broken.*could not be saved"):
        controller.train(20)


@pytest.mark.parametrize("fails", [False, True])
def test_a_save_is_reported_only_once_it_is_on_disk(tmp_path, monkeypatch, fails):
    may_commit, commit, saved = threading.Event(), _format.commit, []

    def late_commit(*args):
        assert may_commit.wait(60)
        if fails:
            raise OSError("full")
        commit(*args)

    class Listener(Recorder):
        def saved(self, step, path):
            saved.append((step, os.path.exists(f"{path}/manifest.json")))

    def let_commit(_):
        if int(controller.global_step) == 3:
            may_commit.set()

    monkeypatch.setattr(_format, "commit", late_commit)
    settings = {"steps_per_loop": 1, "train_actions": [let_commit], "reporters": [Listener()]}
    manager, controller = summer_job(tmp_path, {"every_steps": 2}, **settings)
    with manager:
        if fails:
            with pytest.raises(OSError, match="full"):
                controller.train(5)
        else:
            controller.train(5)
    assert saved == ([] if fails else [(2, True), (4, True), (5, True)])
