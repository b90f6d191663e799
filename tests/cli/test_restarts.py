"""The binary on a folder that holds a run: its record, its best checkpoint and its seed."""

import numpy as np
import pytest
import safetensors.numpy
import yaml

import orbitlite
from orbitlite.cli._errors import UsageError
from tests.cli import line

pytestmark = pytest.mark.usefixtures("with_line")


def params(folder):
    return yaml.safe_load((folder / "params.yaml").read_text())


def die_at(monkeypatch, step):
    train = orbitlite.Trainer.train

    def dying(self, num_steps):
        if int(self.global_step.numpy()) >= step:
            raise KeyboardInterrupt
        return train(self, num_steps)

    monkeypatch.setattr(orbitlite.Trainer, "train", dying)


def steps(folder):
    return sorted(int(path.name.removeprefix("ckpt-")) for path in folder.glob("ckpt-*"))


def test_params_yaml_changes_only_when_another_rate_has_trained(tmp_path, monkeypatch):
    line.run(tmp_path)
    first = params(tmp_path)
    for mode in ("train", "train_and_eval", "train_and_post_eval", "eval", "continuous_eval"):
        line.run(tmp_path, "task.rate=0.5", mode)
    line.run(tmp_path, "task.rate=0.5,trainer.train_steps=2")
    with pytest.raises(UsageError, match="has begun already"):
        line.run(tmp_path, "task.rate=0.5,trainer.train_steps=8,trainer.init_checkpoint=other")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        die_at(patch, 4)
        line.run(tmp_path, "task.rate=0.5,trainer.train_steps=8,trainer.non_finite=rollback")
    assert params(tmp_path) == first

    line.run(tmp_path, "task.rate=0.25,trainer.train_steps=6")
    assert params(tmp_path)["task"]["rate"] == 0.25


def test_params_yaml_keeps_the_rate_of_the_checkpoint_until_the_next_one(tmp_path, monkeypatch):
    line.run(tmp_path)
    seen, train = [], orbitlite.Trainer.train

    def looking(self, num_steps):
        seen.append(params(tmp_path)["task"]["rate"])
        return train(self, num_steps)

    monkeypatch.setattr(orbitlite.Trainer, "train", looking)
    line.run(tmp_path, "task.rate=0.25,trainer.train_steps=10")
    assert (seen, params(tmp_path)["task"]["rate"]) == ([0.1, 0.1, 0.1], 0.25)


def test_a_new_run_has_params_yaml_from_its_first_loop_on(tmp_path, monkeypatch):
    for step, exists in (0, False), (2, True):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            die_at(patch, step)
            line.run(tmp_path)
        assert (tmp_path / "params.yaml").exists() == exists


def test_params_yaml_evaluates_and_continues_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("RATE", "0.25")
    settings = "task.rate=${oc.env:RATE},task.url=https://ada:pw@host"
    whole = line.run(tmp_path / "whole", f"{settings},trainer.train_steps=6", "train_and_eval")
    first = line.run(run := tmp_path / "run", settings, "train_and_eval")
    own = {"config_files": [run / "params.yaml"]}
    assert line.run(run, mode="eval", **own) == first
    assert line.run(run, "trainer.train_steps=6", "train_and_eval", **own) == whole


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({"best_checkpoint_eval_metric": "loss"}, 6),
        ({"best_checkpoint_eval_metric": "distance"}, 6),
        ({"best_checkpoint_eval_metric": "loss", "best_checkpoint_metric_comp": "higher"}, 2),
    ],
)
def test_the_best_checkpoint_follows_the_metric_unless_the_config_says(tmp_path, settings, best):
    settings = {"train_steps": 6, "max_to_keep": 1, **settings}
    line.run(tmp_path, {"trainer": settings}, "train_and_eval")
    assert steps(tmp_path) == sorted({best, 6})
    chosen, wanted = (line.run(tmp_path, mode="eval", eval_checkpoint=c) for c in ("best", best))
    assert chosen == wanted


def test_an_unknown_direction_is_refused_unless_the_run_has_one(tmp_path):
    settings = "trainer.best_checkpoint_eval_metric=halved,trainer.max_to_keep=1"
    with pytest.raises(UsageError, match="Set `trainer.best_checkpoint_metric_comp`"):
        line.run(tmp_path, settings, "train_and_eval")
    assert not list(tmp_path.iterdir())
    # That was the default of earlier releases, and so is in their checkpoints.
    line.run(tmp_path, f"{settings},trainer.best_checkpoint_metric_comp=higher", "train_and_eval")
    for last in (6, 8):
        line.run(tmp_path, f"{settings},trainer.train_steps={last}", "train_and_eval")
    assert steps(tmp_path) == [2, 8]


def test_a_square_kernel_of_pytorch_starts_a_run_with_init_transpose(tmp_path):
    weights = {"dense.weight": np.float32([[2]]), "dense.bias": np.float32([0])}
    safetensors.numpy.save_file(weights, source := tmp_path / "a.safetensors", {"format": "pt"})
    rename = {r"dense\.weight": "dense/kernel", r"dense\.bias": "dense/bias"}
    settings = {"init_checkpoint": str(source), "init_rename": rename}
    settings["init_transpose"] = {"kernel": True}
    assert line.run(tmp_path / "run", {"trainer": settings}, "train_and_eval")["loss"] == 0
    with pytest.raises(UsageError, match="`trainer.init_transpose` .* has begun already"):
        line.run(tmp_path / "run", {"trainer": settings | {"init_transpose": {"kernel": False}}})


def test_a_run_keeps_the_seed_that_it_was_given(tmp_path, caplog):
    line.run(tmp_path, "trainer.seed=7")
    line.run(tmp_path, "trainer.train_steps=6")
    assert params(tmp_path)["trainer"]["seed"] == 7
    assert "trainer.seed" not in caplog.text


def test_other_data_needs_a_finished_run_and_more_steps_or_restart_input(tmp_path, monkeypatch):
    line.run(tmp_path, "task.rows=4")
    with pytest.raises(UsageError, match=r"would get no step.*`trainer.train_steps`"):
        line.run(tmp_path, "task.rows=6")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        die_at(patch, 6)
        line.run(tmp_path, "task.rows=6,trainer.train_steps=8,trainer.checkpoint_interval=2")
    with pytest.raises(UsageError, match=r"had not finished.*`trainer.restart_input`"):
        line.run(tmp_path, "task.rows=8,trainer.train_steps=8")
    assert line.run(tmp_path, "task.rows=8", "eval") and steps(tmp_path) == [4, 6]
    line.run(tmp_path, "task.rows=8,trainer.train_steps=8,trainer.restart_input=true")
    assert steps(tmp_path) == [4, 6, 8]
