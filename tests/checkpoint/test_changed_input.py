"""What a Controller does when it resumes with other data. Each weight counts an example's uses."""

import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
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
    return -output * tf.cast(len(output), tf.float32)


def train(folder, ids, steps=-1, *, model=None, kill=None, stop=None, evaluates=False, **settings):
    """Runs one job on the examples `ids`, and returns how often those of A, B and C were used."""

    def act(_):
        if (step := int(trainer.global_step)) == kill:
            raise Killed
        if step == stop:
            raise orbitlite.StopTraining("enough")

    model, data = model or Counts(), ArraySource((ids, ids), 2)
    options, sgd = orbitlite.TrainerOptions(plan="eager"), tf_keras.optimizers.legacy.SGD(1.0)
    trainer = orbitlite.Trainer(model, sgd, minus_sum, data, options=options)
    with orbitlite.CheckpointManager(folder, trainer, every_steps=1, **settings) as manager:
        controller = orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            evaluator=orbitlite.Evaluator(model, minus_sum, data, plan="eager"),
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


def test_restart_input_starts_other_data_at_its_beginning(tmp_path):
    killed(tmp_path, A, kill=3)
    assert train(tmp_path, B, restart_input=True) == [[0, 1], [1], [0]]


def test_new_data_that_would_get_no_step_is_an_error(tmp_path):
    train(tmp_path, A, 4)
    for steps in (4, 3):
        with pytest.raises(orbitlite.CheckpointError, match="add the new data's steps to 4"):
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
