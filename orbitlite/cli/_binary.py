"""The entry point of the binary. It checks flags and config before it imports TensorFlow."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from absl import app, flags

from orbitlite._base import streams
from orbitlite.cli import _console, _secrets
from orbitlite.cli._commands import COMMANDS, run_command
from orbitlite.cli._config import Config
from orbitlite.cli._errors import UsageError, suggest
from orbitlite.cli._registry import Experiment, experiment_names, find_experiment
from orbitlite.cli._resolve import resolve_config

_MODES = ("train", "eval", "train_and_eval", "train_and_post_eval", "continuous_eval")

_FLAGS = {
    "experiment": "The name of the experiment to run.",
    "mode": f"One of {', '.join(_MODES)}.",
    "model_dir": "The run's folder. A run found there is resumed.",
    "config_file": "A YAML or JSON file. Later files win",
    "params_override": "Settings that win over the files, as YAML, JSON or a.b=1,c.d=2.",
    "eval_checkpoint": "What --mode=eval evaluates instead of the newest: a step, best, or a path.",
    "tpu": "A TPU's name, its grpc:// address, or local.",
    "dry_run": "Prints the config, the devices, the parameter count and the memory, and exits.",
}


def define_flags(flag_values: flags.FlagValues = flags.FLAGS) -> None:
    """Defines the binary's flags, except those that exist already, so it may be called twice.

    Args:
        flag_values: Where to define them. Pass the same object to `main`.
    """
    kinds: Any = {"config_file": flags.DEFINE_multi_string, "dry_run": flags.DEFINE_boolean}
    defaults = {"mode": "train_and_eval", "dry_run": False}
    for name, text in _FLAGS.items():
        if name not in flag_values:
            define, default = kinds.get(name, flags.DEFINE_string), defaults.get(name)
            # absl's `--help` lists only the flags that belong to the main module.
            define(name, default, text, flag_values=flag_values, module_name=sys.argv[0])


def main(argv: Sequence[str] | None = None, flag_values: flags.FlagValues = flags.FLAGS) -> None:
    """Runs the experiment that the flags name. A user error exits with status 1 and a message.

    Args:
        argv: What is left of the command line after the flags, as `absl.app.run` passes it.
            Without it, this function defines and parses the flags itself.
        flag_values: The parsed flags, if they are not the global ones.
    """
    if argv is None and sys.argv[1:] and sys.argv[1] in COMMANDS:
        run_command(sys.argv[1:])
    elif argv is None:
        define_flags()
        app.run(main, flags_parser=_parse_flags)
    else:
        with _console.command(only_prints=flag_values.dry_run):
            if argv[1:]:
                raise UsageError(f"Unexpected argument {argv[1]!r}. Write flags as --name=value.")
            _run_flags(flag_values)


def _run_flags(given: flags.FlagValues) -> None:
    if not given.experiment:
        raise UsageError(f"--experiment is missing. Use one of {', '.join(experiment_names())}.")
    if not (given.model_dir or given.dry_run):
        raise UsageError("--model_dir is missing. Name a folder for the run, such as runs/a.")
    files, override = given.config_file or (), given.params_override or ""
    if given.dry_run:
        found, config = _prepare(given.experiment, given.mode, files, override, given.tpu)
        from orbitlite.cli._dry_run import dry_run

        with _secrets.hidden_in_errors(config.unresolved):
            dry_run(found, config)
    else:
        settings = {"config_files": files, "params_override": override, "tpu": given.tpu}
        settings["eval_checkpoint"] = given.eval_checkpoint
        run_experiment(given.experiment, given.mode, given.model_dir, **settings)


def run_experiment(
    experiment: str,
    mode: str,
    model_dir: str | os.PathLike[str],
    *,
    config_files: Sequence[str | os.PathLike[str]] = (),
    params_override: str | Mapping[str, object] = "",
    tpu: str | None = None,
    eval_checkpoint: int | str | os.PathLike[str] | None = None,
) -> Mapping[str, Any] | None:
    """Runs the binary without flags, and returns the last evaluation's results, if there was one.

    Later sources of settings win: the experiment's defaults, the files, the override, `tpu`.
    A wrong argument or config raises ValueError before any device or file is touched.

    Args:
        experiment: `digits`, `text_lm`, or a name given to `register_experiment`.
        mode: `train`, `train_and_eval` (the flag's default), `train_and_post_eval`, `eval` or
            `continuous_eval`.
        model_dir: The run folder. A run found there is resumed.
        config_files: YAML or JSON files.
        params_override: Settings as a dict, YAML, JSON or `a.b=1,c.d=[2,3]`.
        tpu: Sets `runtime.tpu`.
        eval_checkpoint: What the mode `eval` evaluates instead of the newest checkpoint: a step,
            a path or `best`.
    """
    choice = None if eval_checkpoint is None else str(eval_checkpoint)
    if choice is not None and mode != "eval":
        raise UsageError(f"--eval_checkpoint is {choice}, but the mode is {mode}. Use --mode=eval.")
    found, config = _prepare(experiment, mode, config_files, params_override, tpu)
    from orbitlite.cli import _modes

    with streams.protected(), _secrets.hidden_in_errors(config.unresolved, config.trainer.trackers):
        return _modes.run(found, config, mode, os.path.expanduser(model_dir), choice)


def _prepare(
    experiment: str,
    mode: str,
    config_files: Sequence[str | os.PathLike[str]],
    params_override: str | Mapping[str, object],
    tpu: str | None,
) -> tuple[Experiment, Config]:
    """Finds the experiment and resolves its config, and only then imports TensorFlow."""
    found = find_experiment(experiment)
    if mode not in _MODES:
        raise UsageError(f"There is no mode {mode!r}. {suggest(mode, _MODES)}")
    if isinstance(config_files, str):
        raise UsageError(f"`config_files` is {config_files!r}. Pass a list of paths.")
    # Shells leave the tilde in `--config_file=~/a.yaml` alone.
    config = resolve_config(found, [*map(os.path.expanduser, config_files)], params_override, tpu)
    _console.start_tensorflow()
    return found, config


def _parse_flags(argv: list[str]) -> list[str]:
    """Parses flags as absl does, but `--help` also lists the experiments and exits with 0."""
    if {"-h", "--help"}.isdisjoint(argv):
        return app.parse_flags_with_usage(argv)
    with _console.exit_on_closed_stdout():
        print("Trains or evaluates an experiment.\n")
        print("  orbitlite --experiment=digits --mode=train_and_eval --model_dir=runs/digits\n")
        print(f"Experiments: {', '.join(experiment_names())}\n")
        print(flags.FLAGS.main_module_help().lstrip().partition("\n")[2])
        print("\nOn a checkpoint, each with a --help of its own:\n")
        for name, text in COMMANDS.items():
            print(f"  orbitlite {name:7} {text}")
    sys.exit(0)
