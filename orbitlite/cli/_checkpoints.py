"""Selects the checkpoint that the binary uses, and checks the config against the saved one."""

import dataclasses
import os

from orbitlite._base import direction
from orbitlite._base.redaction import hide_resolved, redact_config
from orbitlite.checkpoint._errors import listed
from orbitlite.checkpoint._folder import Retention, RunFolder
from orbitlite.cli import _secrets
from orbitlite.cli._config import WARM_START_SETTINGS, Config, TrainerConfig
from orbitlite.cli._errors import UsageError


def select_checkpoint(model_dir: str, choice: str) -> str:
    """Returns the path of the checkpoint that `choice` names: a step, `best`, `ckpt-N`, a path."""
    folder = RunFolder(model_dir)
    steps = folder.steps()
    if choice == "best":
        saved = _trainer_config(model_dir)
        metric, better = (saved.get(f"best_checkpoint_{k}") for k in ("eval_metric", "metric_comp"))
        if metric and isinstance(metric, str) and better in ("higher", "lower"):
            for step in Retention(None, 1, metric, better == "higher").best(folder.metrics()):
                return folder.path(step)
        raise UsageError(
            f"No checkpoint in {folder.directory} has a score. Name a step, or train with "
            "`trainer.best_checkpoint_eval_metric` in the mode train_and_eval."
        )
    if (number := choice.removeprefix("ckpt-")).isdecimal():
        if int(number) not in steps:
            remedy = f"Use one of {listed([*map(str, steps[::-1])])}" if steps else "Train first"
            raise UsageError(f"{model_dir} has no checkpoint of step {number}. {remedy}.")
        return folder.path(int(number))
    return os.path.expanduser(choice)


def stage_with(model_dir: str, choice: str) -> RunFolder:
    """Returns the folder of the last `fit` stage that has the step `choice`, or else the last."""
    run, number = RunFolder(model_dir), choice.removeprefix("ckpt-")
    stages = map(run.stage, reversed(run.stage_numbers()) if number.isdecimal() else ())
    return next((stage for stage in stages if int(number) in stage.steps()), run.last_stage())


def check_start(model_dir: str, config: Config) -> None:
    """Refuses changed `init_*` settings for a run that has a checkpoint: they would be ignored."""
    saved = _trainer_config(model_dir) if config.trainer.init_checkpoint else {}
    recorded = redact_config(_secrets.recorded(config)["trainer"])
    for name in ("init_checkpoint", *WARM_START_SETTINGS) if saved else ():
        # A checkpoint has a reference to the environment or, if it is an older one, its value.
        if saved.get(name) not in (recorded[name], redact_config(getattr(config.trainer, name))):
            earlier = hide_resolved(saved.get(name), recorded[name])
            raise UsageError(
                f"`trainer.{name}` is {recorded[name]!r}, but the run in {model_dir} has begun "
                f"already, and was saved with {earlier!r}. Leave `init_checkpoint` out to go on "
                "with that run, or use a new --model_dir."
            )


def with_saved_seed(model_dir: str, config: Config) -> Config:
    """Returns `config` with the newest checkpoint's `trainer.seed`, unless `config` sets one."""
    # An experiment may order its own data by `trainer.seed`, whose default once was 0.
    seed = _trainer_config(model_dir).get("seed")
    if config.trainer.seed is not None or not isinstance(seed, int):
        return config
    return dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, seed=seed))


def ranking(model_dir: str, schedule: TrainerConfig, evaluator: object) -> str | None:
    """Returns whether `higher` or `lower` is better for `best_checkpoint_eval_metric`, or None.

    Tries the config, then the metric's class or name, then the newest checkpoint's stored config.
    """
    metric = schedule.best_checkpoint_eval_metric
    if not metric or schedule.best_checkpoint_metric_comp:
        return schedule.best_checkpoint_metric_comp
    try:
        return "higher" if direction.higher_is_better(metric, evaluator) else "lower"
    except ValueError:
        saved = _trainer_config(model_dir)
        is_same = saved.get("best_checkpoint_eval_metric") == metric
        return saved.get("best_checkpoint_metric_comp") if is_same else None


def _trainer_config(model_dir: str) -> dict:
    """Returns the `trainer` section stored in the newest readable checkpoint, or `{}`."""
    folder = RunFolder(model_dir)
    manifest = next(filter(None, map(folder.manifest, reversed(folder.steps()))), None)
    section = (manifest.config or {}).get("trainer") if manifest else None
    return section if isinstance(section, dict) else {}
