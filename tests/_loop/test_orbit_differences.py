"""One test or more for each row of the table in docs/orbit.md."""

import importlib
import os

import pytest
import tensorflow as tf

import orbitlite
from orbitlite import actions, utils
from tests.toy_runners import EAGER, IN_GRAPH, TRACED, Recorder, Summer, saved_steps, summary_steps

each_loop = pytest.mark.parametrize(
    "options", [EAGER, TRACED, IN_GRAPH], ids=["eager", "traced", "in_graph"]
)


def test_a_manager_without_an_interval_saves_on_request_and_warns_once(tmp_path, caplog):
    summer = Summer()
    controller = summer.controller(checkpoint_manager=summer.manager(tmp_path, interval=None))
    controller.train(2)
    controller.train_and_evaluate(6, eval_interval=2)
    assert saved_steps(tmp_path) == []
    assert caplog.text.count("checkpoint_interval") == 1
    controller.save_checkpoint()
    assert saved_steps(tmp_path) == [6]


def test_save_checkpoint_saves_a_step_that_was_saved_before(tmp_path):
    summer = Summer()
    controller = summer.controller(checkpoint_manager=summer.manager(tmp_path))
    controller.train(2)
    summer.total.assign(77)
    controller.save_checkpoint()
    summer.total.assign(0)
    controller.restore_checkpoint()
    assert summer.total == 77


@each_loop
@pytest.mark.parametrize("steps_per_loop, loops", [(3, [3, 6, 8]), (4, [4, 8])])
def test_training_to_the_end_of_the_data_counts_exactly_and_saves(
    tmp_path, options, steps_per_loop, loops
):
    summer, recorder = Summer(8, options), Recorder()
    summer.controller(
        checkpoint_manager=summer.manager(tmp_path),
        steps_per_loop=steps_per_loop,
        reporters=[recorder],
    ).train(-1)
    assert (summer.step, summer.total) == (8, 36)
    assert recorder.loops == loops
    assert saved_steps(tmp_path)[-1] == 8


@each_loop
@pytest.mark.parametrize("method", ["train", "train_and_evaluate"])
def test_data_that_ends_too_soon_is_saved_and_then_an_error(tmp_path, options, method):
    summer = Summer(8, options)
    controller = summer.controller(checkpoint_manager=summer.manager(tmp_path), steps_per_loop=3)
    with pytest.raises(tf.errors.OutOfRangeError, match="step 8, before step 20"):
        getattr(controller, method)(20)
    assert saved_steps(tmp_path)[-1] == 8


def test_a_trainer_that_does_not_advance_the_step_is_an_error():
    summer = Summer()
    controller = summer.controller(global_step=utils.create_global_step(), reporters=[])
    with pytest.raises(RuntimeError, match="global_step.*100"):
        controller.train(5)
    assert len(summer.loops) == 100


def test_an_action_may_rewind_the_step_for_as_long_as_it_likes():
    summer = Summer()

    def rewind(_):
        if len(summer.loops) <= 110:
            summer.step.assign(0)

    summer.controller(train_actions=[rewind], steps_per_loop=1, reporters=[]).train(1)
    assert len(summer.loops) == 111


@pytest.mark.parametrize("has_state", [False, True])
def test_an_in_graph_loop_evaluates_all_of_the_data(has_state):
    total, traces = tf.Variable(0, dtype=tf.int64), []

    class Collector(orbitlite.StandardEvaluator):
        def eval_begin(self):
            total.assign(0)
            return tf.zeros([0], tf.int64) if has_state else None

        def eval_step(self, iterator):
            traces.append(1)
            batch = next(iterator)
            total.assign_add(tf.reduce_sum(batch))
            return batch

        def eval_reduce(self, state, step_outputs):
            return tf.concat([state, step_outputs], 0)

        def eval_end(self, state=()):
            return {"total": total, "seen": len(state)}

    options = orbitlite.StandardEvaluatorOptions(use_tf_while_loop=True)
    evaluator = Collector(tf.data.Dataset.range(41).batch(2), options)
    controller = orbitlite.Controller(global_step=utils.create_global_step(), evaluator=evaluator)
    expected = {"total": sum(range(41)), "seen": 41 if has_state else 0}
    assert controller.evaluate(-1) == expected
    first_traces = len(traces)
    assert controller.evaluate(-1) == expected
    assert len(traces) == first_traces < 10


def test_the_iterations_of_a_keras_3_optimizer_serve_as_the_step(tmp_path):
    keras = importlib.import_module("keras")
    weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0)
    optimizer.build([weight])

    class Descender(orbitlite.StandardTrainer):
        def train_step(self, iterator):
            tf.summary.scalar("inside", 1.0)
            optimizer.apply([next(iterator)], [weight])

    orbitlite.Controller(
        global_step=optimizer.iterations,
        trainer=Descender(tf.data.Dataset.from_tensors(1.0).repeat()),
        steps_per_loop=2,
        summary_dir=tmp_path,
        summary_interval=2,
    ).train(4)
    assert weight.numpy() == -4
    assert summary_steps(tmp_path) == {"inside": [0, 2], "steps_per_second": [2, 4]}


def test_the_eval_summary_manager_is_used_when_the_folders_are_the_same(tmp_path):
    summer = Summer()
    own = utils.SummaryManager(tmp_path / "own", tf.summary.scalar, summer.step)
    summer.controller(
        summary_dir=tmp_path, eval_summary_dir=tmp_path, eval_summary_manager=own
    ).train_and_evaluate(2)
    assert summary_steps(tmp_path) == {"total": [2], "steps_per_second": [2], "own/score": [2]}


@pytest.mark.parametrize("kind", ["train_actions", "eval_actions"])
def test_an_action_stops_the_run_and_it_is_saved(tmp_path, kind):
    summer, recorder, later = Summer(), Recorder(), []

    def stop(_):
        if summer.step >= 4:
            raise orbitlite.StopTraining("enough")

    controller = summer.controller(
        checkpoint_manager=summer.manager(tmp_path),
        reporters=[recorder],
        **{kind: [stop, later.append]},
    )
    controller.train_and_evaluate(100, eval_interval=2)
    assert (summer.step, len(later), controller.stop_reason) == (4, 2, "enough")
    assert recorder.stops == [(4, "enough")]
    assert saved_steps(tmp_path) == [2, 4]


def test_early_stopping_ends_a_run_that_does_not_improve():
    summer = Summer()
    stopper = actions.EarlyStopping("score", higher_is_better=False, patience=2)
    output = summer.controller(eval_actions=[stopper]).train_and_evaluate(100, eval_interval=2)
    assert summer.step == 6
    assert output == {"score": 21}


def test_an_export_appears_whole_or_not_at_all(tmp_path, monkeypatch):
    model = tf.Module()
    model.weight = tf.Variable(3.0)
    files = actions.ExportFileManager(str(tmp_path / "model"))
    export = actions.ExportSavedModel(model, files, None)
    export({})
    save, visible_meanwhile = tf.saved_model.save, []

    def fail_at_the_end(*args):
        save(*args)
        visible_meanwhile.extend(files.managed_files)
        raise OSError("disk full")

    monkeypatch.setattr(tf.saved_model, "save", fail_at_the_end)
    with pytest.raises(OSError, match="disk full"):
        export({})
    assert visible_meanwhile == [str(tmp_path / "model-0")]
    assert os.listdir(tmp_path) == ["model-0"]
    assert tf.saved_model.load(visible_meanwhile[0]).weight == 3
