"""Flags, modes and the run folder, on a tiny experiment; and the command itself."""

import dataclasses
import json
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from absl import flags

import orbitlite
from orbitlite import cli
from orbitlite.cli import _console, _modes, _registry
from orbitlite.cli._resolve import resolve_config

SHORT = {"plan": "graph", "train_steps": 6, "steps_per_loop": 2, "validation_interval": 4}
DOCS = pathlib.Path(__file__).parents[2] / "docs" / "config.md"


@dataclasses.dataclass
class Line:
    evaluates: bool = True


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """Registers `line`, and returns the models that it has built."""
    for name in _registry.experiment_names():
        _registry.find_experiment(name)  # The bundled ones register only once, so they must stay.
    monkeypatch.setattr(_registry, "_experiments", dict(_registry._experiments))
    monkeypatch.setattr(_console, "set_up_logging", lambda: None)
    models = []

    @cli.register_experiment("line", task=Line, defaults={"trainer": SHORT})
    def build(config, strategy):
        x = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]
        model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer="zeros")])
        model.build(x.shape)
        models.append(model)
        loss = tf_keras.losses.MeanSquaredError()
        data = tf.data.Dataset.from_tensors((x, 2 * x))
        optimizer = tf_keras.optimizers.SGD(0.1)
        trainer = orbitlite.Trainer(
            model, optimizer, loss, data.repeat(), strategy=strategy, options=config.trainer
        )
        evaluator = orbitlite.Evaluator(model, loss, data, strategy=strategy)
        return trainer, evaluator if config.task.evaluates else None

    return models


def run(mode, folder, override=""):
    return cli.run_experiment("line", mode, folder, params_override=override)


def steps(folder, split):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record["step"] for record in records if record["split"] == split]


def main(*arguments):
    flag_values = flags.FlagValues()
    cli.define_flags(flag_values)
    cli.define_flags(flag_values)
    cli.main(flag_values(["binary", *arguments]), flag_values)


def command(*arguments):
    environ = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # Some CPUs get this by default, with a note on stderr.
    return subprocess.run(
        [sys.executable, *arguments], env=environ, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize(
    ("mode", "evaluated"), [("train", []), ("train_and_eval", [4, 6]), ("train_and_post_eval", [6])]
)
def test_training_modes_fill_the_run_folder(tmp_path, mode, evaluated):
    main("--experiment=line", f"--mode={mode}", f"--model_dir={tmp_path}")
    assert steps(tmp_path, "train") == [2, 4, 6]
    assert steps(tmp_path, "eval") == evaluated
    assert "train_steps: 6" in (tmp_path / "params.yaml").read_text()
    assert tf.train.load_variable(tmp_path, "global_step/0") == 6
    assert list(tmp_path.glob("train/events.*"))


def test_a_run_resumes_and_the_eval_modes_find_its_weights(tmp_path, capsys):
    whole = run("train_and_post_eval", tmp_path / "whole")["loss"]
    folder = tmp_path / "resumed"
    run("train", folder, "trainer.train_steps=2")
    assert run("train_and_post_eval", folder)["loss"] == pytest.approx(whole)
    assert "restored from" in capsys.readouterr().out
    assert steps(folder, "train") == [2, 4, 6]

    params = (folder / "params.yaml").read_text()
    assert run("eval", folder)["loss"] == pytest.approx(whole)
    # This one ends at the final checkpoint, without its hour of waiting; the next by timing out.
    assert run("continuous_eval", folder)["loss"] == pytest.approx(whole)
    run("continuous_eval", folder, "trainer: {train_steps: 8, continuous_eval_timeout: 0}")
    assert steps(folder, "eval") == [6, 6, 6, 6]
    assert (folder / "params.yaml").read_text() == params


def test_the_runtime_section_reaches_the_model(tmp_path, built):
    runtime = "runtime: {num_cpus: 2, mixed_precision_dtype: bfloat16}"
    try:
        run("train", tmp_path, runtime)
        assert tf.keras.mixed_precision.global_policy().name == "mixed_bfloat16"
    finally:
        for keras in (tf.keras, tf_keras):
            keras.mixed_precision.set_global_policy("float32")
    assert built[0].compute_dtype == "bfloat16"
    assert len(built[0].weights[0].values) == 2


@pytest.mark.parametrize("mesh", ["null", "{batch: 1}"])
def test_allow_hosts_reaches_the_strategy_and_the_mesh(tmp_path, monkeypatch, mesh):
    def refuse(*_, allow_hosts, **__):
        raise ValueError(f"Got {allow_hosts}")

    monkeypatch.setattr(_modes.distribute, "get_strategy", refuse)
    monkeypatch.setattr(_modes.dtensor, "create_mesh", refuse)
    with pytest.raises(ValueError, match=r"Got \['127.0.0.2'\]"):
        run("train", tmp_path, f"runtime: {{mesh: {mesh}, allow_hosts: [127.0.0.2]}}")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--experiment=", "--experiment is missing. Use one of digits, line, text_lm"),
        ("--experiment=digit", "Did you mean `digits`"),
        ("--model_dir=", "--model_dir is missing"),
        (f"--model_dir={__file__}", "Cannot use --model_dir.*not a directory"),
        ("--mode=train_and_evaluate", "Did you mean `train_and_eval`"),
        ("--mode=eval", "no checkpoint to evaluate"),
        ("--mode=continuous_eval", "no checkpoint to evaluate"),
        ("--config_file=absent.yaml", "absent.yaml"),
        ("--params_override=task.evaluates=false", "has no evaluator"),
        ("--params_override=runtime.num_gpus=99", "`num_gpus` is 99"),
        ("stray.yaml", "Unexpected argument 'stray.yaml'"),
    ],
)
def test_a_mistake_exits_with_a_message_and_writes_nothing(tmp_path, argument, message):
    no_wait = "--params_override=trainer.continuous_eval_timeout=0.01"
    with pytest.raises(SystemExit, match=message):
        main("--experiment=line", f"--model_dir={tmp_path / 'run'}", no_wait, argument)
    assert not list(tmp_path.iterdir())


def test_register_experiment_refuses_wrong_arguments():
    with pytest.raises(ValueError, match="already registered"):
        cli.register_experiment("line")(print)
    with pytest.raises(TypeError, match="the class, not an instance"):
        cli.register_experiment("other", task=Line())
    with pytest.raises(TypeError, match="Write `@register_experiment"):
        cli.register_experiment(print)


def test_a_crash_at_start_up_shows_all_but_the_noise():
    script = """
import os
from orbitlite.cli import _console as console
with console._stderr_without(console._START_UP_NOISE):
    os.write(2, b"cuInit: UNKNOWN ERROR (303)\\ncuInit: driver mismatch\\nno AVX\\n")
    os._exit(1)
"""
    assert command("-c", script).stderr == "cuInit: driver mismatch\nno AVX\n"


@pytest.mark.parametrize(
    ("argument", "status", "text"),
    [
        ("--help", 0, "--params_override"),
        ("--params_override=task.widht=1", 1, "Did you mean `width`?"),
    ],
)
def test_help_and_config_errors_come_without_tensorflow(tmp_path, argument, status, text):
    arguments = ["--experiment=digits", f"--model_dir={tmp_path}", argument]
    result = command("-X", "importtime", "-m", "orbitlite", *arguments)
    assert result.returncode == status
    assert text in result.stdout + result.stderr
    assert not re.search(r"\| +tensorflow|Traceback", result.stderr)


def test_the_command_shows_orbitlites_lines_and_none_of_tensorflows(tmp_path):
    override = "--params_override=trainer.train_steps=600"
    result = command("-m", "orbitlite", "--experiment=digits", f"--model_dir={tmp_path}", override)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"eval .*accuracy: ([\d.]+)", result.stdout)[1]) >= 0.95
    if not tf.config.list_physical_devices("GPU"):
        (line,) = result.stderr.splitlines()
        assert "plan" in line.lower()


@pytest.mark.thorough
def test_the_binary_in_the_docs_runs(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1])
    override = "--params_override=task.slope=3"
    result = command(script, "--experiment=fit_line", f"--model_dir={tmp_path}", override)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["loss"] < 1e-3


@pytest.mark.parametrize("name", ["digits", "text_lm"])
def test_the_reference_describes_every_config_key(name):
    config = resolve_config(_registry.find_experiment(name))
    keys = {key for section in dataclasses.asdict(config).values() for key in section}
    text = (DOCS.parent / "reference" / "cli.md").read_text() + orbitlite.TrainerOptions.__doc__
    assert {key for key in keys if f"| `{key}` |" not in text and f" {key}: " not in text} == set()


def test_the_best_is_kept_a_changed_config_is_listed_and_damage_is_a_message(tmp_path, caplog):
    best = "best_checkpoint_eval_metric: loss, best_checkpoint_metric_comp: higher, max_to_keep: 1"
    run("train_and_eval", tmp_path, f"trainer: {{{best}}}")
    assert sorted(path.name for path in tmp_path.glob("ckpt-*")) == ["ckpt-4", "ckpt-6"]
    for manifest in tmp_path.glob("ckpt-6/manifest.json"):
        manifest.unlink()
    run("train", tmp_path, "trainer: {max_to_keep: 1, checkpoint_secs: 60}")
    assert "trainer.checkpoint_secs: None -> 60.0" in caplog.text
    assert steps(tmp_path, "train") == [2, 4, 6]
    (tmp_path / "ckpt-6" / "manifest.json").write_text("")
    with pytest.raises(SystemExit, match="No checkpoint in .* can be restored"):
        main("--experiment=line", f"--model_dir={tmp_path}")
