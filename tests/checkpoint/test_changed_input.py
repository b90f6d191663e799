"""What a Controller does when it resumes with other data. Each weight counts an example's uses."""

import contextlib
import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from benchmarks import forked
from orbitlite._input.errors import DataChanged, PositionLost
from orbitlite._input.feed import Feed
from orbitlite._input.resuming import Replay
from orbitlite._placement.placement import placement_of
from orbitlite._placement.workers import Workers
from orbitlite.checkpoint import _format
from orbitlite.data import ArraySource

A, B, C = (np.arange(start, start + 8) for start in (0, 8, 16))


class Killed(BaseException):
    pass


class Counts(tf.Module):
    def __init__(self):
        self.uses = tf.Variable(tf.zeros(24))

    def __call__(self, ids):
        return tf.reduce_sum(tf.one_hot(ids, 24) * self.uses, axis=1)


def minus_sum(_, output):
    return -2 * output  # A step has two examples.


def train(folder, ids, steps=-1, *, model=None, kill=None, stop=None, evaluates=False, **settings):
    """Runs one job on the examples `ids`, and returns how often those of A, B and C were used."""

    def act(_):
        if (step := int(trainer.global_step.numpy())) == kill:
            raise Killed
        if step == stop:
            raise orbitlite.StopTraining("enough")

    strategy = settings.pop("strategy", tf.distribute.get_strategy())
    data, plan = (ids, "graph") if callable(ids) else (ArraySource((ids, ids), 2), "eager")
    with strategy.scope():
        model, sgd = model or Counts(), tf_keras.optimizers.legacy.SGD(1.0)
        options = orbitlite.TrainerOptions(plan=plan)
        trainer = orbitlite.Trainer(model, sgd, minus_sum, data, options=options)
        evaluator = orbitlite.Evaluator(model, minus_sum, data, plan=plan)
    with orbitlite.CheckpointManager(folder, trainer, every_steps=1, **settings) as manager:
        controller = orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            evaluator=evaluator,
            strategy=strategy,
            steps_per_loop=1,
            checkpoint_manager=manager,
            train_actions=[act],
            reporters=[],
        )
        if steps is None:
            controller.evaluate()
        else:
            (controller.train_and_evaluate if evaluates else controller.train)(steps)
    return [sorted({*part}) for part in model.uses.numpy().reshape(3, 8).tolist()]


def killed(*args, **kwargs):
    with pytest.raises(Killed):
        train(*args, **kwargs)


def newest(folder):
    return max(folder.glob("ckpt-*"), key=lambda path: int(path.name[5:])) / "manifest.json"


@pytest.mark.parametrize("steps, evaluates", [((-1, -1), False), ((4, 8), True)])
def test_new_data_after_a_finished_run_is_trained_on_once(tmp_path, steps, evaluates):
    train(tmp_path, A, steps[0], evaluates=evaluates)
    killed(tmp_path, B, steps[1], evaluates=evaluates, kill=7)
    for _ in range(2):
        assert train(tmp_path, B, steps[1], evaluates=evaluates) == [[1], [1], [0]]


def test_other_data_stops_an_unfinished_run_and_loses_nothing(tmp_path):
    killed(tmp_path, A, kill=3)
    before = newest(tmp_path).read_text()
    with pytest.raises(orbitlite.CheckpointError, match=r"had not finished.*restart_input=True"):
        train(tmp_path, B)
    assert train(tmp_path, B, steps=None) == [[0, 1], [0], [0]]  # It only evaluates.
    assert newest(tmp_path).read_text() == before
    assert train(tmp_path, A, restart_input=True) == [[1], [0], [0]]


def test_a_run_is_finished_at_its_last_step_and_no_longer_once_it_goes_on(tmp_path, monkeypatch):
    def die(*args, **kwargs):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(orbitlite.Evaluator, "evaluate", die)
        killed(tmp_path, A, 4, evaluates=True)
    assert train(tmp_path, B, 6) == [[1], [0, 1], [0]]
    killed(tmp_path, B, 9, kill=8)
    with pytest.raises(orbitlite.CheckpointError, match="had not finished"):
        train(tmp_path, C, 12)


def test_restart_input_starts_other_data_at_its_beginning(tmp_path):
    killed(tmp_path, A, kill=3)
    assert train(tmp_path, B, restart_input=True) == [[0, 1], [1], [0]]


def test_new_data_that_would_get_no_step_is_an_error(tmp_path):
    train(tmp_path, A, 4)
    for steps in (4, 3):
        with pytest.raises(orbitlite.CheckpointError, match=r"steps to 4.*give that a seed"):
            train(tmp_path, B, steps)


@pytest.mark.parametrize("steps, stop", [((-1, -1, -1), None), ((4, 8, 12), None), ((9, 8, 12), 4)])
def test_a_loop_over_days_resumes_in_its_second_and_takes_one_more(tmp_path, steps, stop):
    def script(days, kill=None):
        model, calls = Counts(), zip(days, steps, strict=False)
        return [train(tmp_path, *call, model=model, kill=kill, stop=stop) for call in calls][-1]

    with pytest.raises(Killed):
        script([A, B], kill=6)
    script([A])
    assert json.loads(newest(tmp_path).read_text())["final"] is None
    assert script([A, B, C]) == [[1], [1], [1]]


@pytest.mark.parametrize("kill", [pytest.param(6, marks=pytest.mark.thorough), 10, 14])
def test_a_script_that_returns_to_earlier_data_trains_on_it_again(tmp_path, kill):
    def script(kill=None):
        model = Counts()
        return [train(tmp_path, ids, model=model, kill=kill) for ids in (A, B, A, B)][-1]

    with pytest.raises(Killed):
        script(kill)
    assert script() == [[2], [2], [0]]


@pytest.mark.parametrize("is_callback", [False, True])
def test_early_stopping_has_all_its_patience_for_new_data(keras, tmp_path, is_callback):
    def job(ids):
        model = keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Embedding(24, 1)])
        model.set_weights([np.ones((24, 1))])
        sgd, data = keras.optimizers.SGD(0.0), ArraySource((ids, ids * 0), 8, repeat=True)
        options = orbitlite.TrainerOptions(plan="eager")
        trainer = orbitlite.Trainer(model, sgd, lambda y, p: p, data, options=options)
        with contextlib.ExitStack() as stack:
            stop = orbitlite.actions.EarlyStopping("loss", patience=2)
            if is_callback:
                callbacks = [keras.callbacks.EarlyStopping("loss", patience=2)]
                stop = orbitlite.actions.KerasCallbacks(callbacks, model, sgd)
            controller = orbitlite.Controller(
                global_step=trainer.global_step,
                trainer=trainer,
                steps_per_loop=1,
                checkpoint_manager=stack.enter_context(
                    orbitlite.CheckpointManager(tmp_path, trainer)
                ),
                train_actions=[stop],
                reporters=[],
            )
            with stop if is_callback else contextlib.nullcontext():
                controller.train(100)
        return int(trainer.global_step)

    assert [job(ids) for ids in (A, A, B, B)] == [3, 3, 6, 6]


def test_a_standard_trainer_that_swaps_its_data_resumes_in_the_second(tmp_path):
    class Adder(orbitlite.StandardTrainer):
        def train_step(self, iterator):
            self.uses.assign_add(tf.reduce_sum(tf.one_hot(next(iterator), 24), axis=0))
            self.step.assign_add(1)

    def script(days, kill=None):
        def act(_):
            if int(trainer.step) == kill:
                raise Killed

        datasets = [tf.data.Dataset.from_tensor_slices(ids).batch(2) for ids in days]
        trainer = Adder(datasets[0], orbitlite.StandardTrainerOptions(False, False))
        trainer.uses, trainer.step = tf.Variable(tf.zeros(24)), tf.Variable(0)
        state, saving = {"uses": trainer.uses}, {"step_counter": trainer.step, "every_steps": 1}
        with orbitlite.CheckpointManager(tmp_path, state, **saving) as manager:
            controller = orbitlite.Controller(
                global_step=trainer.step,
                trainer=trainer,
                steps_per_loop=1,
                checkpoint_manager=manager,
                train_actions=[act],
                reporters=[],
            )
            for dataset in datasets:
                trainer.train_dataset = dataset
                controller.train(-1)
        return {*trainer.uses.numpy()[: 8 * len(days)].tolist()}

    with pytest.raises(Killed):
        script([A, B], kill=7)
    assert script([A, B]) == script([A, B, C]) == script([A, B, C]) == {1}


def daily_jobs(send, folder):
    """What each of two workers runs. On the last day, only the second worker's data changes."""
    strategy = orbitlite.distribute.get_strategy()

    def job(days, **settings):
        def data(input_context):
            ids = days[(index := input_context.input_pipeline_id)][index::2]
            return tf.data.Dataset.from_tensor_slices((ids, ids)).batch(1)

        try:
            send(train(folder, data, strategy=strategy, **settings))
        except (Killed, orbitlite.CheckpointError) as error:
            send(type(error).__name__)

    job([A, A])
    job([B, B], kill=7)
    job([B, C])
    job([B, B])


@pytest.mark.thorough
def test_two_workers_go_on_to_new_data_and_stop_together(tmp_path):
    expected = [[[1], [0], [0]], "Killed", "CannotResumeInput", [[1], [1], [0]]]
    with forked.job(daily_jobs, tmp_path, num_workers=2) as workers:
        assert [[worker.receive() for _ in expected] for worker in workers] == [expected] * 2


def test_a_checkpoint_of_an_earlier_release_is_finished_if_it_is_final(tmp_path):
    train(tmp_path, A, 4)
    manifest = _format.read_manifest(str((path := newest(tmp_path)).parent))
    for key in ("is_finished", "last_step", "earlier"):
        del manifest.parts[0].objects["input"][key]
    pathlib.Path(path).write_text(_format.manifest_text(manifest))
    assert train(tmp_path, C, 2) == [[1], [0], [0]]  # That may be a call from before A.
    assert train(tmp_path, B, 8) == [[1], [1], [0]]


@pytest.mark.parametrize("kind", [DataChanged, PositionLost])
@pytest.mark.parametrize("after", [0, 1])  # The other worker fails in `check`, or in `open`.
def test_another_workers_mismatch_stops_or_restarts_this_one(kind, after):
    def resumed(restart_input):
        reports = iter([None] * after + [[kind is DataChanged, "it differs", None]])
        feed = Feed(ArraySource(A, 2), placement_of(None))
        workers = Workers(0, 2, lambda own: [own, next(reports)])
        feed.use_policy(workers, Replay(), restart_input=restart_input)
        feed.set_state(saved.get_state())
        return feed

    saved = Feed(ArraySource(A, 2), placement_of(None))
    saved.skip(2)
    stopped = resumed(restart_input=False)
    with pytest.raises(orbitlite.CheckpointError, match="on worker 1, it differs"):
        stopped.resume()
    assert stopped.get_state()["batches"] == 2
    assert resumed(restart_input=True).look_ahead(1)[0].numpy().tolist() == [0, 1]
