"""Preemption, rollback and the folder's lock, as the binary's user meets them."""

import dataclasses
import json
import os
import pathlib
import signal
import sys

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite import cli
from orbitlite.cli import _console, _registry
from orbitlite.reporting._metrics_file import MetricsFile
from tests.checkpoint.small_runs import X, Y, bits

FORMAT_1 = pathlib.Path(__file__).parents[1] / "checkpoint" / "format_1_keras"
SCHEDULE = {"plan": "eager", "train_steps": 6, "steps_per_loop": 1, "checkpoint_interval": 4}


@dataclasses.dataclass
class Task:
    bad_batch: int | None = None
    rate: float = 0.1


@pytest.fixture
def trainers(monkeypatch):
    """Registers `rows`, and returns the Trainers that it has built."""
    for name in _registry.experiment_names():
        _registry.find_experiment(name)  # The bundled ones register only once, so they must stay.
    monkeypatch.setattr(_registry, "_experiments", dict(_registry._experiments))
    built = []

    @cli.register_experiment("rows", task=Task, defaults={"trainer": SCHEDULE})
    def build(config, strategy):
        x = X.copy()
        if config.task.bad_batch:
            x[4 * config.task.bad_batch - 1] = np.nan
        dense = tf_keras.layers.Dense(1, kernel_initializer="zeros")
        model = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dropout(0.25), dense])
        data = tf.data.Dataset.from_tensor_slices((x, Y)).batch(4)
        optimizer, loss = (
            tf_keras.optimizers.SGD(config.task.rate),
            tf_keras.losses.MeanSquaredError(),
        )
        built.append(orbitlite.Trainer(model, optimizer, loss, data, options=config.trainer))
        return built[-1], orbitlite.Evaluator(model, loss, data.take(1), plan="eager")

    return built


def train(folder, override=""):
    """Returns the run's history of losses."""
    cli.run_experiment("rows", "train", folder, params_override=override)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"]) for line in lines]


def test_sigterm_exits_with_75_and_the_same_command_goes_on(tmp_path, monkeypatch, trainers):
    unbroken, trained = train(tmp_path / "unbroken"), MetricsFile.trained

    def signalling(self, step, *details):
        trained(self, step, *details)
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(MetricsFile, "trained", signalling)
    with pytest.raises(SystemExit) as raised:
        train(tmp_path / "run")
    assert (raised.value.code, raised.value.path) == (75, f"{tmp_path}/run/ckpt-3")
    assert train(tmp_path / "run") == unbroken
    assert bits(trainers[-1]) == bits(trainers[0])


def test_a_run_that_met_a_nan_can_be_resumed_with_rollback(tmp_path, trainers):
    with pytest.raises(FloatingPointError, match="at step 6"):
        train(tmp_path, "task.bad_batch=6")
    steps, losses = zip(
        *train(tmp_path, "task.bad_batch=6,trainer.non_finite=rollback"), strict=True
    )
    assert steps == (1, 2, 3, 4, 5, 6) and np.isfinite(losses).all()
    assert trainers[-1].checkpointed_input().get_state()["batches"] == 8


def test_a_changed_rate_takes_effect_when_the_binary_resumes(tmp_path, trainers):
    train(tmp_path, "trainer.train_steps=2")
    train(tmp_path, "trainer.train_steps=3,task.rate=0.0001")
    assert trainers[-1].diagnostics()["learning_rate"] == pytest.approx(0.0001)


def test_a_chosen_checkpoint_is_evaluated(tmp_path, trainers):
    def loss(choice, mode="eval", folder=tmp_path):
        return cli.run_experiment("rows", mode, folder, eval_checkpoint=choice)["loss"]

    settings = {"validation_interval": 2, "best_checkpoint_eval_metric": "loss"}
    settings["best_checkpoint_metric_comp"] = "higher"  # So that the best is not the newest.
    cli.run_experiment("rows", "train_and_eval", tmp_path, params_override={"trainer": settings})
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    scores = {
        line["step"]: pytest.approx(line["loss"]) for line in lines if line["split"] == "eval"
    }
    assert scores[2] != scores[4] != scores[6]
    (tmp_path / "ckpt-6" / "manifest.json").write_text("damaged")
    assert [loss(4), loss("best")] == [scores[4], scores[2]]
    assert loss(tmp_path / "ckpt-2", folder=tmp_path / "elsewhere") == scores[2]
    for arguments, message in [
        ([5], "no checkpoint of step 5. Use one of 6, 4, 2"),
        ([6], "ckpt-6 is damaged"),
        ([4, "train"], "but the mode is train"),
        (["best", "eval", tmp_path / "elsewhere"], "has a score"),
    ]:
        with pytest.raises(ValueError, match=message):
            loss(*arguments)


def test_a_second_job_is_refused_before_it_writes(tmp_path, trainers):
    first = orbitlite.CheckpointManager(tmp_path, {"step": tf.Variable(0)})
    with first, pytest.raises(ValueError, match="is writing to"):
        train(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_a_run_starts_from_its_initial_checkpoint_unless_it_has_its_own(tmp_path, trainers):
    fresh = train(tmp_path / "first")
    start = f"trainer.init_checkpoint={tmp_path / 'first'}"
    warm = train(tmp_path / "second", start)
    assert warm[0][1] < fresh[0][1]
    train(tmp_path / "second", start)
    assert bits(trainers[2]) == bits(trainers[1])
    with pytest.raises(ValueError, match="`trainer.init_checkpoint` is 'other', but the run in"):
        train(tmp_path / "second", "trainer.init_checkpoint=other")
    for name, value in ("init_skip", "[dense]"), ("init_rename", "{kernel: w}"):
        with pytest.raises(ValueError, match=f"`trainer.{name}` is .*has begun already"):
            train(tmp_path / "second", f"{start},trainer.{name}={value}")
    assert train(tmp_path / "third", f"{start},trainer.init_skip=[dense]") == fresh
    with pytest.raises(ValueError, match="`trainer.init_checkpoint`: .*it lacks dense/kernel"):
        train(tmp_path / "fourth", f"{start},trainer.init_rename={{kernel: w}}")
    with pytest.raises(ValueError, match="init_skip` is .*Set `init_checkpoint` too"):
        train(tmp_path / "fifth", "trainer.init_skip=[dense]")


def test_a_checkpoint_is_listed_packed_and_exported(tmp_path, trainers, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["orbitlite", *map(str, arguments)])
        cli.main()
        return capsys.readouterr().out

    monkeypatch.setattr(_console, "set_up_logging", lambda: None)
    train(tmp_path / "run", "trainer.ema_decay=0.5")
    listing = " ".join(command("list", tmp_path / "run").split())
    assert "model/dense/kernel [3, 1] float32 weight 12 B" in listing
    assert "averages/model/dense/bias [1] float32 average" in listing
    assert "model/0 [3, 4] float32 sequential/dense/kernel" in " ".join(
        command("list", FORMAT_1).split()
    )
    assert "ckpt-4: format" in command("list", tmp_path / "run", "--checkpoint=4")
    command("pack", tmp_path / "run" / "ckpt-6", tmp_path / "packed")
    command("export", tmp_path / "packed", tmp_path / "a.safetensors", "--averages")
    exported = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    assert np.array_equal(exported["dense/kernel"], next(iter(trainers[0].averages))[1])
    with pytest.raises(SystemExit, match="Error: There is no checkpoint at"):
        command("export", tmp_path / "absent", tmp_path / "a.safetensors")
