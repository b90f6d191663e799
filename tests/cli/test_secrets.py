"""No byte that the binary writes or prints holds a password."""

import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import traceback
from typing import Any

import pytest
import yaml
from absl import flags

import orbitlite
from orbitlite import cli
from orbitlite.cli import _modes
from orbitlite.cli._errors import UsageError
from orbitlite.cli._registry import Experiment
from orbitlite.cli._resolve import resolve_config, to_yaml
from tests.cli import line

SECRET = "hunter2"
ROOT = pathlib.Path(__file__).parents[2]


@dataclasses.dataclass
class Task:
    key: str = "${oc.env:KEY}"
    text: str = ""
    count: int = 0
    anything: Any = None
    pair: tuple[str, str] = ("", "")
    derived: str | None = None

    def __post_init__(self):
        self.derived = self.derived or f"Bearer {self.key}"
        if self.text.startswith("refused"):
            raise ValueError(f"`text` is {self.text}")


EXPERIMENT = Experiment(print, Task, {})


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    monkeypatch.setenv("URI", f"postgresql://ada:{SECRET}@db/runs")
    monkeypatch.setenv("COUNT", "3")


def leaks(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert paths
    return [str(path) for path in paths if SECRET.encode() in path.read_bytes()]


def read_back(config, folder):
    (folder / "params.yaml").write_text(to_yaml(config))
    return resolve_config(EXPERIMENT, [str(folder / "params.yaml")])


@pytest.mark.parametrize(
    "settings",
    [
        "task.text: ${oc.env:KEY}",
        "task.text: a ${ oc.env:KEY} b \\${plain}",
        "task.text: ${.key}/${trainer.train_steps}",
        "task.text: ${oc.select:task.key,none}",
        "task.text: ${oc.env:ABSENT,${task.key}}",
        "task.text: postgresql://ada:${oc.env:KEY}@db/runs",
        "task.count: ${oc.env:COUNT}",
        "task: {pair: [a, '${task.text}'], text: '${task.key}'}",
        "task.anything: {a: ['${task.key}'], b: '${.a}', c: '${oc.decode:${oc.env:KEY}}'}",
        "trainer.trackers: {mlflow: {tracking_uri: '${oc.env:URI}'}, wandb: }",
    ],
)
def test_what_depends_on_the_environment_is_stored_as_a_reference(tmp_path, monkeypatch, settings):
    config = resolve_config(EXPERIMENT, params_override=settings)
    assert SECRET not in to_yaml(config)
    assert read_back(config, tmp_path) == config
    for name, value in {"KEY": "another key", "COUNT": "4", "URI": "sqlite://"}.items():
        monkeypatch.setenv(name, value)
    assert read_back(config, tmp_path) == resolve_config(EXPERIMENT, params_override=settings)


def test_other_references_are_stored_as_their_values():
    config = resolve_config(EXPERIMENT, params_override="task.count=${trainer.train_steps}")
    assert yaml.safe_load(to_yaml(config))["task"]["count"] == 1000


def test_a_tracker_whose_arguments_are_hidden_is_left_out_when_read_back(tmp_path, caplog):
    trackers = {"mlflow": {"tracking_uri": "${oc.env:URI}"}, "wandb": {"settings": {"k": SECRET}}}
    config = resolve_config(EXPERIMENT, params_override={"trainer.trackers": trackers})
    assert SECRET not in to_yaml(config) + repr(config.trainer)
    again = read_back(config, tmp_path)
    assert again.trainer.trackers == {"mlflow": {"tracking_uri": os.environ["URI"]}}
    assert "does not report to wandb: `trainer.trackers.wandb.settings.k` is hidden" in caplog.text


def test_a_url_that_is_read_back_without_its_credentials_is_named(tmp_path, caplog):
    config = resolve_config(EXPERIMENT, params_override=f"task.text=https://h/a?token={SECRET}")
    assert not caplog.text
    assert read_back(config, tmp_path).task.text == "https://h/a?token=***"
    assert "`task.text` lacks its credentials" in caplog.text


@pytest.mark.parametrize(
    "override",
    [
        "task.count=${oc.env:KEY}",
        "task.count=${task.key}",
        "task.text=refused ${oc.env:KEY}",
        "task.text=${task.${oc.env:KEY}}",
        "trainer.plan=${oc.env:URI}",
        f"task.count=https://ada:{SECRET}{'x' * 80}@host",
        f"task.text=https://ada:{SECRET}${{@host",
        f"trainer=https://ada:{SECRET}@host",
        f"task:\n  text: https://ada:{SECRET}@host #2",
        f"trainer.trackers={{neptune: {{api_token: {SECRET}}}}}",
        f"trainer.trackers={{wandb: {{key: {SECRET}, name: '${{'}}}}",
    ],
)
def test_a_config_error_quotes_no_secret(override):
    with pytest.raises(UsageError) as raised:
        resolve_config(EXPERIMENT, params_override=override)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "override",
    [
        f"trainer.trackers={{mlflow: {{tags: {SECRET}}}}}",
        "trainer.init_checkpoint=absent/${oc.env:KEY}",
        f"trainer.init_checkpoint=s3://ada:{SECRET}@bucket/a",
    ],
)
def test_an_error_of_the_start_quotes_no_secret(with_line, tmp_path, override):
    with pytest.raises(UsageError) as raised:
        line.run(tmp_path, override)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("fail", [open, float], ids=["OSError", "ValueError"])
def test_an_experiments_own_error_quotes_no_variable(with_line, tmp_path, monkeypatch, fail):
    monkeypatch.setattr(_modes, "run", lambda _, config, *rest: fail(config.task.url))
    with pytest.raises((OSError, ValueError), match=r"absent/\$\{oc.env:KEY\}"):
        line.run(tmp_path, "task.url=absent/${oc.env:KEY}")


def test_an_older_checkpoints_secrets_reach_no_warning_and_no_copy(with_line, tmp_path, caplog):
    run, packed, uri = tmp_path / "run", tmp_path / "packed", os.environ["URI"]
    line.run(run)
    trackers = {"wandb": {"settings": {"api_key": SECRET}}}
    task = {"key": SECRET, "url": uri, "headers": [SECRET]}
    line.rewrite_config(run / "ckpt-4", task={"url": uri}, trainer={"trackers": trackers})
    orbitlite.checkpoint.pack(run / "ckpt-4", packed)
    assert leaks(packed) == []

    line.rewrite_config(run / "ckpt-4", task=task)
    task = {"key": "${oc.env:KEY}", "url": f"{uri}2", "headers": ["${task.key}"]}
    line.run(run, {"task": task, "trainer": {"train_steps": 6, "max_to_keep": 1}})
    assert "task.url: 'postgresql://***@db/runs' -> 'postgresql://***@db/runs2'" in caplog.text
    assert SECRET not in caplog.text
    assert leaks(run) == []


def test_a_run_that_started_from_a_variables_weights_resumes(with_line, tmp_path, monkeypatch):
    line.run(base := tmp_path / SECRET)
    monkeypatch.setenv("BASE", str(base))
    start = "trainer.init_checkpoint=${oc.env:BASE}"
    line.run(run := tmp_path / "run", start)
    line.run(run, f"{start},trainer.train_steps=6")
    assert leaks(run) == []
    line.rewrite_config(run / "ckpt-6", trainer={"init_checkpoint": str(base)})
    line.run(run, start)
    monkeypatch.setenv("BASE", "another")
    with pytest.raises(UsageError, match=r"has begun already, and was saved with '\*\*\*'"):
        line.run(run, start)


def test_a_dry_run_prints_no_secret(with_line, capsys):
    override = f"task.key=${{oc.env:KEY}},trainer.trackers={{wandb: {{notes: {SECRET}}}}}"
    flag_values = flags.FlagValues()
    cli.define_flags(flag_values)
    arguments = ["", "--experiment=line", "--dry_run", f"--params_override={override}"]
    cli.main(flag_values(arguments), flag_values)
    assert "key: ${oc.env:KEY}" in (printed := capsys.readouterr().out)
    assert SECRET not in printed


def binary(folder, settings, **environ):
    given = ["--experiment=line", f"--model_dir={folder / 'run'}"]
    command = [sys.executable, "-m", "tests.cli.line", *given, f"--params_override={settings}"]
    return subprocess.run(
        command,
        cwd=folder,
        env=os.environ | environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=280,
    )


def test_a_tracked_run_writes_and_prints_no_secret(tmp_path):
    environ = {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    environ |= {"WANDB__DISABLE_STATS": "true", "WANDB__DISABLE_MACHINE_INFO": "true"}
    environ |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
    environ["STORE"] = f"sqlite:///{tmp_path}/mlflow.db?password={SECRET}"
    settings = {
        "task": {
            "key": "${oc.env:KEY}",
            "headers": ["Bearer ${task.key}"],
            "url": f"https://ada:{SECRET}@127.0.0.1/data",
        },
        "trainer.trackers": {"mlflow": {"tracking_uri": "${oc.env:STORE}"}, "wandb": None},
    }
    result = binary(tmp_path, json.dumps(settings), **environ)
    assert result.returncode == 0, result.stdout
    assert SECRET not in result.stdout
    assert leaks(tmp_path) == []
    for record in (tmp_path / "mlflow.db", *tmp_path.glob("wandb/offline-*/*.wandb")):
        assert b"Bearer ${task.key}" in record.read_bytes()


@pytest.mark.thorough
def test_an_experiments_own_prints_and_traceback_show_no_credentials(tmp_path):
    result = binary(tmp_path, "task: {url: '${oc.env:URI}', chatty: true, fails: true}")
    assert "Reading postgresql://***@db/runs" in result.stdout
    assert "RuntimeError: Cannot read postgresql://***@db/runs" in result.stdout
    assert SECRET not in result.stdout
