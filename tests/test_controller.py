import time

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.controller import StepTimer
from tests.toy_runners import EAGER, IN_GRAPH, Recorder, Summer, saved_steps, summary_steps


@pytest.mark.parametrize("in_background", [False, True])
def test_loops_evaluations_and_checkpoints_interleave(tmp_path, in_background):
    summer, recorder = Summer(), Recorder()
    controller = summer.controller(
        checkpoint_manager=summer.manager(tmp_path, interval=4),
        enable_async_checkpointing=in_background,
        reporters=[recorder],
    )
    assert controller.train_and_evaluate(9, eval_interval=5) == {"score": 45}
    assert summer.loops == [2, 2, 1, 2, 2]
    assert recorder.evaluations == [5, 9]
    assert recorder.goals == [(0, 9), (5, 9)]
    assert saved_steps(tmp_path) == [2, 7, 9]
    assert controller.train_and_evaluate(9) is None


def test_a_new_controller_restores_and_reports_the_checkpoint(tmp_path, capsys):
    first, second = Summer(), Summer()
    first.controller(checkpoint_manager=first.manager(tmp_path)).train(3)
    controller = second.controller(checkpoint_manager=second.manager(tmp_path))
    assert (second.step, second.total) == (3, 6)
    assert f"restored from {tmp_path}/ckpt-3" in capsys.readouterr().out
    assert controller.restore_checkpoint(f"{tmp_path}/ckpt-2") == f"{tmp_path}/ckpt-2"
    assert second.step == 2


def test_without_a_checkpoint_the_managers_init_fn_runs(tmp_path):
    summer = Summer()
    manager = summer.manager(tmp_path, init_fn=lambda: summer.total.assign(5))
    summer.controller(checkpoint_manager=manager)
    assert summer.total == 5


def test_the_last_save_can_be_left_out_and_the_manager_set_later(tmp_path):
    summer = Summer()
    controller = summer.controller()
    controller.checkpoint_manager = summer.manager(tmp_path)
    controller.train(5, checkpoint_at_completion=False)
    assert saved_steps(tmp_path) == [2]


def test_steps_per_loop_may_depend_on_the_step():
    summer = Summer()
    summer.controller(steps_per_loop=lambda step: step + 1).train(10)
    assert summer.loops == [1, 2, 4, 3]


@pytest.mark.parametrize("options", [EAGER, IN_GRAPH])
@pytest.mark.parametrize("interval, inside", [(None, {}), (4, {"inside": [0, 4]})])
def test_summaries_inside_steps_follow_the_interval(tmp_path, options, interval, inside):
    Summer(options=options).controller(summary_dir=tmp_path, summary_interval=interval).train(6)
    assert summary_steps(tmp_path) == {"total": [2, 4, 6], "steps_per_second": [2, 4, 6], **inside}


def test_actions_get_tensors_and_what_they_add_is_written(tmp_path):
    def add(output):
        output["more"] = {"is_tensor": tf.constant(tf.is_tensor(output["score"]), tf.bool)}

    controller = Summer().controller(
        summary_dir=tmp_path / "train", eval_summary_dir=tmp_path / "eval", eval_actions=[add]
    )
    output = controller.evaluate(2)
    assert output["more"]["is_tensor"] is np.True_
    assert output["steps_per_second"] > 0
    assert set(summary_steps(tmp_path)) == {
        "eval/score",
        "eval/steps_per_second",
        "eval/more/is_tensor",
    }


def test_continuous_evaluation_takes_each_new_checkpoint_until_told_to_end(tmp_path):
    writer, reader, recorder = Summer(), Summer(), Recorder()
    training = writer.controller(checkpoint_manager=writer.manager(tmp_path))

    def train_some_more():
        if writer.step == 4:
            return True
        training.train(int(writer.step) + 2)
        return False

    watching = reader.controller(
        trainer=None, checkpoint_manager=reader.manager(tmp_path), reporters=[recorder]
    )
    assert watching.evaluate_continuously(timeout=0, timeout_fn=train_some_more) == {"score": 10}
    assert recorder.evaluations == [2, 4]


def stop(_):
    raise orbitlite.StopTraining("enough")


def test_a_stop_ends_continuous_evaluation_and_writes_nothing(tmp_path):
    writer, reader = Summer(), Summer()
    watching = reader.controller(checkpoint_manager=reader.manager(tmp_path), eval_actions=[stop])
    writer.controller(checkpoint_manager=writer.manager(tmp_path)).train(2)
    pointer = (tmp_path / "checkpoint").read_text()
    assert watching.evaluate_continuously() == {"score": 3}
    assert (tmp_path / "checkpoint").read_text() == pointer


def test_a_stopped_run_stays_stopped_until_its_reason_is_cleared():
    summer = Summer()
    controller = summer.controller(train_actions=[stop])
    controller.train(10)
    controller.train(10)
    assert summer.step == 2
    controller.stop_reason = None
    controller.train(10)
    assert summer.step == 4


class Hooked(orbitlite.AbstractTrainer):
    """Has data for 6 steps, and both optional hooks."""

    def __init__(self, step, error=None):
        self.step, self.error, self.expected, self.data_exhausted = step, error, [], False

    def expect_steps(self, steps):
        self.expected.append(steps)

    def train(self, num_steps):
        taken = min(int(num_steps), 6 - int(self.step))
        self.step.assign_add(taken)
        if taken < num_steps and self.error:
            raise self.error
        self.data_exhausted = bool(taken < num_steps)
        return {"loss": 1.0} if taken else {}


def test_expect_steps_gets_the_length_of_the_whole_run():
    summer = Summer()
    trainer = Hooked(summer.step)
    summer.controller(trainer=trainer).train_and_evaluate(5, eval_interval=2)
    assert trainer.expected == [5, 3, 1]


@pytest.mark.parametrize(
    "error", [None, StopIteration(), tf.errors.OutOfRangeError(None, None, "end")]
)
@pytest.mark.parametrize("interval, evaluations", [(None, [6]), (4, [4, 6]), (3, [3, 6])])
def test_train_and_evaluate_runs_to_the_end_of_the_data(tmp_path, error, interval, evaluations):
    summer, recorder = Summer(), Recorder()
    trainer = Hooked(summer.step, error)
    summer.controller(
        trainer=trainer,
        checkpoint_manager=summer.manager(tmp_path),
        train_actions=[lambda output: output["loss"]],
        reporters=[recorder],
    ).train_and_evaluate(-1, eval_interval=interval)
    assert recorder.evaluations == evaluations
    assert set(trainer.expected) == {None}
    assert saved_steps(tmp_path)[-1] == 6


def test_training_again_after_the_data_ended_takes_another_pass():
    summer = Summer(3)
    controller = summer.controller()
    controller.train(-1)
    controller.train(-1)
    assert (summer.step, summer.total) == (6, 12)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"trainer": None, "evaluator": None}, "both None"),
        ({"global_step": 3}, "`global_step` is 3"),
        ({"steps_per_loop": None}, "`steps_per_loop` is None"),
        ({"steps_per_loop": 0}, "`steps_per_loop` is 0"),
        ({"steps_per_loop": 2.5}, "`steps_per_loop` is 2.5"),
        ({"steps_per_loop": True}, "`steps_per_loop` is True"),
        ({"summary_interval": True, "steps_per_loop": 1}, "`summary_interval` is True"),
        ({"summary_interval": 0}, "`summary_interval` is 0"),
        ({"summary_interval": 3}, "multiple of `steps_per_loop`"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Summer().controller(**settings)


@pytest.mark.parametrize(
    "settings, method, args, message",
    [
        ({"trainer": None}, "train", [2], "needs `trainer`"),
        ({"evaluator": None}, "evaluate", [], "needs `evaluator`"),
        ({"evaluator": None}, "train_and_evaluate", [2], "needs `evaluator`"),
        ({}, "evaluate_continuously", [], "needs `checkpoint_manager`"),
        ({}, "save_checkpoint", [], "needs `checkpoint_manager`"),
        ({}, "restore_checkpoint", [], "needs `checkpoint_manager`"),
        ({}, "train", [-2], "`steps` is -2"),
        ({}, "evaluate", [0], "`steps` is 0"),
        ({}, "train_and_evaluate", [2, 0], "`eval_steps` is 0"),
        ({}, "train_and_evaluate", [2, 1, -1], "`eval_interval` is -1"),
        ({"steps_per_loop": lambda _: 0}, "train", [2], "`steps_per_loop` at step 0 is 0"),
    ],
)
def test_bad_calls_are_refused_before_any_step(settings, method, args, message):
    summer = Summer()
    with pytest.raises(ValueError, match=message):
        getattr(summer.controller(**settings), method)(*args)
    assert summer.step == 0


def test_the_step_timer_measures_since_its_last_start(monkeypatch):
    step, now = tf.Variable(10), [100.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    timer = StepTimer(step)
    step.assign(16)
    now[0] = 102.0
    assert timer.steps_per_second(restart=False) == timer.steps_per_second() == 3
    assert timer.steps_per_second() == 0


def test_counts_may_come_from_numpy_and_steps_from_tensors_and_floats():
    summer = Summer()
    controller = summer.controller(steps_per_loop=np.int64(2), summary_interval=np.int32(4))
    controller.train(tf.constant(3))
    controller.train(5.0)
    assert controller.train_and_evaluate(np.int64(6), np.int32(2), np.int8(1))["score"] == 21
    summer.controller(steps_per_loop=lambda _: tf.constant(3)).train(9)
    assert summer.loops == [2, 1, 2, 1, 3]


def test_early_stopping_refuses_a_patience_that_is_no_count():
    assert orbitlite.actions.EarlyStopping("loss", patience=np.int64(0)).patience == 0
    with pytest.raises(ValueError, match="`patience` is True"):
        orbitlite.actions.EarlyStopping("loss", patience=True)


def manager_of(kind, summer, folder):
    if kind == "tensorflow":
        return summer.manager(folder, interval=4)
    state = {"total": summer.total}
    return orbitlite.CheckpointManager(folder, state, step_counter=summer.step, every_steps=4)


@pytest.mark.parametrize("kind, saves", [("tensorflow", [2, 5, 5]), ("orbitlite", [5, 5, 5])])
def test_the_loop_goes_through_what_a_subclass_overrides(tmp_path, kind, saves):
    calls, saved = [], []

    class Listening(orbitlite.Controller):
        def train(self, steps, checkpoint_at_completion=True):
            calls.append(f"train to {steps}")
            super().train(steps, checkpoint_at_completion)

        def evaluate(self, steps=-1):
            calls.append("evaluate")
            return super().evaluate(steps)

        def _train_n_steps(self, num_steps):
            calls.append(num_steps)
            super()._train_n_steps(num_steps)

        def _maybe_save_checkpoint(self, check_interval=True):
            if has_saved := super()._maybe_save_checkpoint(check_interval):
                saved.append(int(self.global_step))
            return has_saved

        def _sync_on_async_checkpointing(self):
            super()._sync_on_async_checkpointing()
            self.synced = self.checkpoint_manager.latest_checkpoint

    summer = Summer()
    runners = {"trainer": summer, "evaluator": summer, "global_step": summer.step}
    manager = manager_of(kind, summer, tmp_path)
    controller = Listening(**runners, steps_per_loop=2, checkpoint_manager=manager)
    controller.train_and_evaluate(5, eval_interval=3)
    controller.save_checkpoint()
    assert calls == ["train to 3", 2, 1, "evaluate", "train to 5", 2, "evaluate"]
    assert (saved, controller.synced) == (saves, f"{tmp_path}/ckpt-5")


@pytest.mark.parametrize("kind", ["tensorflow", "orbitlite"])
def test_a_subclass_builds_its_own_loop_from_orbits_parts(tmp_path, kind):
    class OwnLoop(orbitlite.Controller):
        def warm_up(self):
            self._require("trainer", for_method="warm_up")
            self._train_n_steps(self._steps_per_loop + 1)
            saves = [self._maybe_save_checkpoint(check_interval=False) for _ in range(2)]
            self._sync_on_async_checkpointing()
            return (
                saves,
                self._enable_async_checkpoint_saving,
                self._checkpoint_options.enable_async,
            )

    summer = Summer()
    manager = manager_of(kind, summer, tmp_path)
    settings = {"global_step": summer.step, "steps_per_loop": 2, "enable_async_checkpointing": True}
    controller = OwnLoop(trainer=summer, checkpoint_manager=manager, **settings)
    assert controller.warm_up() == ([True, False], True, True)
    assert (summer.total, manager.latest_checkpoint) == (6, f"{tmp_path}/ckpt-3")
    with pytest.raises(ValueError, match="`warm_up` needs `trainer`"):
        OwnLoop(evaluator=summer, **settings).warm_up()


@pytest.mark.parametrize("steps", [1e30, float("inf"), float("nan"), -2, 2**63])
def test_a_last_step_past_the_limit_is_refused_by_name(steps):
    with pytest.raises(ValueError, match="`steps` is .* at most 9,223,372,036,854,775,807"):
        Summer().controller().train(steps)


def test_steps_per_second_do_not_follow_the_wall_clock(monkeypatch):
    timer = StepTimer(step := tf.Variable(0))
    step.assign(10)
    monkeypatch.setattr(time, "time", lambda: 0.0)
    assert timer.steps_per_second() > 0
