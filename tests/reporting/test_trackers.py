"""Trackers: when a run is opened and continued, and what the real clients store of it."""

import contextlib
import json
import math
import operator
import shutil
import struct
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

import orbitlite
from orbitlite import cli
from orbitlite._loop.recording import Recorder
from orbitlite._placement.workers import Workers
from orbitlite.cli import _registry
from orbitlite.reporting import MLflowTracker, Tracker, WandbTracker, _mlflow
from tests.reporting import runs
from tests.reporting.services import LOCAL_ONLY

ODD_NAMES = st.text("a_<>|/. é\n", min_size=1, max_size=4)


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trackers")
    places = {f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    places["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (LOCAL_ONLY | places).items():
            patch.setenv(name, value)
        yield folder
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


class Notebook(Tracker):
    """Notes each call. A new run's id is made of the number of calls so far."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.calls = []

    def open(self, run_id, config):
        self.config = config
        self.calls.append(f"open {run_id}")
        return run_id or f"run{len(self.calls)}"

    def write(self, step, numbers):
        self.numbers = numbers
        self.calls.append(step)

    def close(self, outcome):
        self.calls.append(outcome)


@contextlib.contextmanager
def job(folder, tracker, *actions, data=None, **options):
    trainer = runs.trainer_for(tf_keras, data, plan="eager", **options)
    with orbitlite.CheckpointManager(folder, trainer, every_steps=2, background=False) as manager:
        settings = {"checkpoint_manager": manager, "train_actions": actions, "steps_per_loop": 1}
        yield runs.controller_for(trainer, reporters=[tracker], **settings)[0]


def on_call(number, act):
    """Returns an action that does that once."""
    calls = iter(range(1, 100))
    return lambda output: act() if next(calls) == number else None


def raising(error):
    def act():
        raise error

    return act


def test_a_job_that_is_killed_before_its_first_checkpoint_is_continued(tmp_path):
    first, second, left = Notebook(), Notebook(), tmp_path / "left"
    with job(tmp_path / "a", first, on_call(1, lambda: shutil.copytree(tmp_path / "a", left))) as c:
        c.train(1)
    assert not list(left.glob("ckpt*"))
    with job(left, second) as controller:
        controller.train(1)
    assert first.calls == ["open None", 1, "finished"]
    assert second.calls == ["open run1", 1, "finished"]

    (left / "tracked_runs.json").write_text("{")
    with job(left, second) as controller, pytest.raises(ValueError, match="is damaged. Remove it"):
        controller.train(2)


def test_a_rollback_repeats_its_steps_in_the_same_run(tmp_path):
    x = np.stack([runs.X] * 3 + [runs.X * np.nan] + [runs.X] * 2)
    data, tracker = tf.data.Dataset.from_tensor_slices((x, [runs.Y] * 6)), Notebook()
    with job(tmp_path, tracker, data=data, non_finite="rollback") as controller:
        controller.train(4)
    assert tracker.calls == ["open None", 1, 2, 3, 3, 4, "finished"]


def test_the_calls_of_one_controller_are_one_run():
    tracker, trainer = Notebook(), runs.trainer_for(tf_keras, plan="eager")
    controller, _ = runs.controller_for(trainer, reporters=[tracker])
    controller.train(1)
    with tracker:
        controller.train(2)
        controller.train(3)
    assert tracker.calls == ["open None", 1, "finished", "open run1", 2, 3, "finished"]


@pytest.mark.costly
def test_each_fit_is_a_run_unless_a_block_holds_them_together(keras, tmp_path):
    model, data = runs.line(keras), (runs.X, runs.Y)
    tracker = Notebook(config={"optimizer": keras.optimizers.SGD(0.5), "sizes": (1, 2)})
    options = orbitlite.TrainerOptions(groups=[orbitlite.ParameterGroup("bias", name="b")])

    def fit(optimizer, **arguments):
        model.compile(optimizer, "mse", run_eagerly=True)
        orbitlite.fit(model, *data, verbose=0, options=options, reporters=[tracker], **arguments)

    fit("sgd", validation_data=data)
    assert set(tracker.numbers) == {"eval/loss"}
    with tracker:
        fit("sgd", model_dir=tmp_path)
        fit("adam", model_dir=tmp_path)
    assert tracker.calls == ["open None", 1, 1, "finished", "open None", 1, 2, "finished"]
    assert json.loads((tmp_path / "stage-2/tracked_runs.json").read_text()) == {
        "Notebook/0": "run5"
    }
    assert {"train/loss", "train/learning_rate", "train/seconds/step"} <= set(tracker.numbers)
    expected = {
        "optimizer.config.learning_rate": 0.5,
        "trainer.groups.0.name": "b",
        "sizes": [1, 2],
    }
    assert {name: tracker.config[name] for name in expected} == expected


def test_only_the_chief_writes():
    for index, calls in enumerate([["open None", 7, "finished"], []]):
        tracker = Notebook()
        with Recorder(None, (tracker,), None, Workers(index, 2), None, None).running(None):
            tracker.evaluated(7, {"a": {"b": np.float32(2)}, "text": b"x", "row": np.ones(2)}, 1.0)
        assert tracker.calls == calls
        assert not calls or tracker.numbers == {"eval/a/b": 2}


def three_jobs(folder, make_tracker):
    """Fails after step 2, is interrupted in step 4, and finishes. Yields each job's tracker."""
    for rate, error in enumerate([RuntimeError, KeyboardInterrupt, None], 1):
        tracker = make_tracker(config={"task": {"rate": rate}})
        interrupt = on_call(2 if error is KeyboardInterrupt else 0, raising(KeyboardInterrupt))
        actions = interrupt, lambda output: output.update({"a|b": math.nan})
        ending = pytest.raises(error) if error else contextlib.nullcontext()
        with ending, tracker, job(folder, tracker, *actions) as controller:
            controller.train(2 if error is RuntimeError else 4)
            if error is RuntimeError:
                raise error
        yield tracker


@pytest.fixture
def client():
    import mlflow

    return mlflow.MlflowClient()


def test_mlflow_continues_a_run(tmp_path, client):
    statuses = []
    for tracker in three_jobs(tmp_path, lambda config: MLflowTracker("e", name="n", config=config)):
        statuses.append(client.get_run(tracker.run_id).info.status)
    assert statuses == ["FAILED", "KILLED", "FINISHED"]
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert sorted(point.step for point in history) == [1, 2, 3, 3, 4]
    assert math.isnan(run.data.metrics[_mlflow._valid_name("train/a|b")])
    assert (run.data.params["task.rate"], run.data.params["trainer.plan"]) == ("1", "eager")
    assert run.data.tags == {"mlflow.runName": "n", "changed.task.rate": "3"}
    assert sys.modules["mlflow"].active_run() is None


def steps_in(client, run_id, name="train/loss"):
    return sorted(point.step for point in client.get_metric_history(run_id, name))


def test_a_deleted_mlflow_run_is_replaced_in_a_job_and_at_a_restart(tmp_path, client):
    tracker, ids = MLflowTracker("deleted runs"), []

    def delete():
        ids.append(tracker.run_id)
        client.delete_run(tracker.run_id)

    with job(tmp_path, tracker, on_call(1, delete)) as controller:
        controller.train(2)
    assert steps_in(client, tracker.run_id) == [1, 2]
    delete()
    with job(tmp_path, tracker := MLflowTracker("deleted runs")) as controller:
        controller.train(3)
    assert steps_in(client, tracker.run_id) == [3]
    assert len({*ids, tracker.run_id}) == 3
    assert tracker.run_id in (tmp_path / "tracked_runs.json").read_text()


def test_mlflow_uses_the_experiment_that_its_own_settings_chose(client, monkeypatch):
    import mlflow

    def experiment_of(tracker):
        with tracker.running(None, {}) as run_id:
            return client.get_experiment(client.get_run(run_id).info.experiment_id).name

    assert experiment_of(MLflowTracker()) == "Default"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "by name")
    assert experiment_of(MLflowTracker()) == "by name"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("by id"))
    tracker = MLflowTracker()
    assert experiment_of(tracker) == "by id"
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)  # To undo the next.
    mlflow.set_experiment("by call")
    assert experiment_of(tracker) == "by call"
    assert experiment_of(MLflowTracker("by argument")) == "by argument"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "987")
    with pytest.raises(ValueError, match="`MLFLOW_EXPERIMENT_ID` is '987', but"):
        experiment_of(tracker)


def test_a_deleted_mlflow_experiment_stops_the_job_before_training(tmp_path, client):
    client.delete_experiment(client.create_experiment("gone"))
    with job(tmp_path, MLflowTracker("gone")) as controller:
        with pytest.raises(ValueError, match="experiment 'gone' is deleted. Restore it with"):
            controller.train(1)
        assert controller.global_step.numpy() == 0


def test_mlflow_keeps_apart_names_that_it_cannot_store(client):
    tracker, output = MLflowTracker(), {"error<1": 1, "error>1": 2, "error_1": 3, "a|": 4, "a?": 5}
    with tracker.running(None, dict(output)) as run_id:
        tracker.evaluated(1, output, 1.0)
    data = client.get_run(run_id).data
    assert sorted(data.metrics.values()) == sorted(map(int, data.params.values())) == [*range(1, 6)]
    assert data.metrics["eval/error_1"] == 3
    assert [n for name, n in data.metrics.items() if name.startswith("eval/error_lt_1")] == [1]


@given(st.sets(st.builds(operator.add, st.sampled_from(["", "x" * 249]), ODD_NAMES), max_size=50))
def test_any_names_become_distinct_ones_that_mlflow_takes(names):
    from mlflow.utils.validation import _validate_metric

    legal = {_mlflow._valid_name(name) for name in names}
    assert len(legal) == len(names)
    for name in legal:
        _validate_metric(name, 1.0, 0, 0)


def wandb_records(path):
    """Yields the records of an offline run. They lie in pieces, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # The only piece, or the last.
            yield Record.FromString(whole)
            whole = b""


def wandb_jobs(home, run_id):
    """Returns the config, the rows and the exit code of each job."""

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    jobs = []
    for path in sorted(home.glob(f"wandb/offline-*/run-{run_id}.wandb")):
        records = list(wandb_records(path))
        config = values(item for record in records for item in record.config.update)
        rows = [values(record.history.item) for record in records if record.HasField("history")]
        assert ("*", "global_step") in [(r.metric.glob_name, r.metric.step_metric) for r in records]
        jobs.append((config, rows, next(r.exit.exit_code for r in records if r.HasField("exit"))))
    return jobs


def test_wandb_continues_a_run(tmp_path, home):
    (run_id,) = {tracker.run_id for tracker in three_jobs(tmp_path, WandbTracker)}
    assert [
        (config["task.rate"], [row["global_step"] for row in rows if row["train/loss"]], code)
        for config, rows, code in wandb_jobs(home, run_id)
    ] == [(1, [1, 2], 1), (2, [3], 255), (3, [3, 4], 0)]
    assert sys.modules["wandb"].run is None


@pytest.fixture
def binary(monkeypatch, tmp_path):
    monkeypatch.setattr(_registry, "_experiments", {})

    @cli.register_experiment("line", defaults={"trainer": {"train_steps": 1, "plan": "eager"}})
    def build(config, strategy):
        model, data = runs.line(tf_keras), runs.batches().take(1)
        parts = model, tf_keras.optimizers.SGD(0.1), runs.squared_error, data.repeat()
        trainer = orbitlite.Trainer(*parts, options=config.trainer)
        return trainer, orbitlite.Evaluator(trainer.model, runs.squared_error, data)

    def run(mode, trackers):
        override = f"runtime.distribution_strategy=off,trainer.trackers={trackers}"
        return cli.run_experiment("line", mode, tmp_path, params_override=override)

    return run


def test_the_binary_records_its_config_and_results(binary, tmp_path, home, client):
    loss = binary("train_and_post_eval", "{mlflow: {experiment: binary}, wandb}")["loss"]
    ids = json.loads((tmp_path / "tracked_runs.json").read_text())
    run = client.get_run(ids["MLflowTracker/0"])
    ((config, rows, _),) = wandb_jobs(home, ids["WandbTracker/0"])
    assert run.data.metrics["eval/loss"] == rows[-1]["eval/loss"] == loss
    assert run.data.params["runtime.distribution_strategy"] == "off"
    assert (config["trainer.train_steps"], config["trainer.trackers"]) == (1, None)

    binary("eval", "{mlflow: {experiment: binary}}")
    assert len(client.search_runs([run.info.experiment_id])) == 2
    assert json.loads((tmp_path / "tracked_runs.json").read_text()) == ids


def test_the_binary_gives_its_trackers_none_of_their_own_arguments(
    binary, tmp_path, client, monkeypatch
):
    monkeypatch.setenv("RUN_NAME", "hunter2")
    binary("train", "{mlflow: {name: '${oc.env:RUN_NAME}'}}")
    (run_id,) = json.loads((tmp_path / "tracked_runs.json").read_text()).values()
    run = client.get_run(run_id)
    assert (run.info.run_name, run.data.params["trainer.train_steps"]) == ("hunter2", "1")
    assert "hunter2" not in str(run.data.params)
    assert not [name for name in run.data.params if name.startswith("trainer.trackers.")]


@pytest.mark.parametrize(
    ("trackers", "message"),
    [
        ("mlflow", "`trainer.trackers` is 'mlflow'. Name mlflow or wandb with"),
        ("{neptune: {}}", "`trainer.trackers` is {'neptune': {}}"),
        ("{mlflow: {project: a}}", "`trainer.trackers.mlflow`.*'project'"),
        ("{mlflow: {tags: 3}}", "`tags` is 3. Pass a dict"),
        (
            "{wandb: {resume: must}}",
            "`resume` is no argument.*Leave it out, or use one of .*project",
        ),
    ],
)
def test_bad_trackers_are_refused_before_anything_is_written(binary, tmp_path, trackers, message):
    with pytest.raises(ValueError, match=message):
        binary("train", trackers)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("extra", "kind"), [("mlflow", MLflowTracker), ("wandb", WandbTracker)])
def test_a_missing_extra_names_its_command(monkeypatch, extra, kind):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ImportError, match=rf"pip install 'orbitlite\[{extra}\]'"):
        kind()
