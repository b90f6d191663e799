"""Builds an experiment under its strategy, and trains or evaluates it as `--mode` says."""

import contextlib
import functools
import importlib
import os
import shlex
import time
from collections.abc import Mapping
from typing import Any

import rich.console
import tensorflow as tf
from absl import logging
from rich.text import Text

from orbitlite import actions, distribute, dtensor, reporting
from orbitlite._base import files
from orbitlite._base.types import Nest, Strategy
from orbitlite._input.resuming import CannotResumeInput
from orbitlite.checkpoint import CheckpointError, CheckpointManager, warm_start
from orbitlite.checkpoint._folder import RunFolder
from orbitlite.cli import _checkpoints, _secrets
from orbitlite.cli._config import Config, RuntimeConfig, TrainerConfig
from orbitlite.cli._errors import UsageError, as_usage_error
from orbitlite.cli._registry import Experiment
from orbitlite.cli._resolve import to_yaml
from orbitlite.controller import Controller
from orbitlite.dtensor._rules import RuleError
from orbitlite.runner import Output

_TRACKERS: dict[str, Any] = {"mlflow": reporting.MLflowTracker, "wandb": reporting.WandbTracker}
# The key for the remedy of an error about the training data, by whether all steps are done.
_IN_THE_CONFIG = {
    False: "In the config, that is `trainer.restart_input`.",
    True: "In the config, the last step is `trainer.train_steps`.",
}
_USER_ERRORS = (CheckpointError, RuleError, reporting.TrackerError, files.UnknownScheme)


def run(
    experiment: Experiment, config: Config, mode: str, model_dir: str, choice: str | None = None
) -> Output | None:
    """Runs a mode and returns its last evaluation's results. `choice` is `--eval_checkpoint`."""
    schedule = config.trainer
    trains = mode.startswith("train")
    with as_usage_error(*_USER_ERRORS):
        files.checked("--model_dir", model_dir)
        files.checked("--eval_checkpoint", choice or "")
        config = _checkpoints.with_saved_seed(model_dir, config)
        trackers = _trackers(config)
        checkpoint = None if choice is None else _checkpoints.select_checkpoint(model_dir, choice)
        if trains:
            _checkpoints.check_start(model_dir, config)
        elif checkpoint is None:
            timeout = schedule.continuous_eval_timeout if mode == "continuous_eval" else 0
            _require_checkpoint(model_dir, timeout)

    strategy = _strategy(config.runtime)
    set_precision(config.runtime.mixed_precision_dtype)
    with as_usage_error(*_USER_ERRORS), strategy.scope():
        trainer, evaluator = experiment.build(config, strategy)
    if evaluator is None and mode != "train":
        raise UsageError(f"The mode is {mode}, but the experiment has no evaluator. Use train.")
    better = _checkpoints.ranking(model_dir, schedule, evaluator)
    if trains and (metric := schedule.best_checkpoint_eval_metric) and better is None:
        raise UsageError(
            f"It is not known whether a higher or a lower {metric!r} is better. Set "
            "`trainer.best_checkpoint_metric_comp` to higher or lower."
        )
    _make_folder(model_dir)
    is_training_chief = trains and distribute.is_chief(strategy)
    params = [_ParamsFile(model_dir, to_yaml(config))] if is_training_chief else []
    console, summary_dir = rich.console.Console(), os.path.join(model_dir, "train")
    profiled = schedule.profile_steps

    with (
        as_usage_error(*_USER_ERRORS),
        _checkpoint_manager(trainer, model_dir, config, better, read_only=not trains) as manager,
        contextlib.ExitStack() as stack,
    ):
        for tracker in trackers:  # Each keeps one run open over all the Controller's calls.
            stack.enter_context(tracker)
        display: reporting.Reporter = reporting.LogLines()
        if console.is_interactive:
            display = stack.enter_context(reporting.ProgressBar(schedule.train_steps, console))
        history = reporting.MetricsFile(os.path.join(model_dir, "metrics.jsonl"))
        controller = Controller(
            global_step=trainer.global_step,
            trainer=trainer if trains else None,
            evaluator=evaluator,
            strategy=strategy,
            train_actions=[actions.Profile(summary_dir, profiled)] if profiled else [],
            steps_per_loop=schedule.steps_per_loop,
            checkpoint_manager=manager if checkpoint is None else None,
            summary_interval=schedule.summary_interval,
            summary_dir=summary_dir,
            eval_summary_dir=os.path.join(model_dir, "validation"),
            reporters=[*params, display, history, *trackers],
            watchdog_secs=schedule.watchdog_secs,
        )
        if checkpoint is not None:  # The newest may be damaged, or of another model.
            controller.checkpoint_manager = manager
            controller.restore_checkpoint(checkpoint)
        is_complete = trains and int(controller.global_step.numpy()) >= schedule.train_steps
        try:
            results = _drive(controller, mode, schedule)
        except CannotResumeInput as error:
            raise UsageError(f"{error} {_IN_THE_CONFIG[is_complete]}") from error
        if is_complete:
            logging.info("Training is complete. To go on, raise `trainer.train_steps`.")
    if is_training_chief:
        names = ", ".join(map(os.path.basename, manager.checkpoints))
        command = f"tensorboard --logdir={shlex.quote(model_dir)}"
        # Unwrapped, so that paths can be copied.
        console.print(Text(f"Checkpoints are in {model_dir}: {names}"), soft_wrap=True)
        console.print(Text.assemble("To see all curves: ", (command, "bold")), soft_wrap=True)
    return results


def _drive(controller: Controller, mode: str, schedule: TrainerConfig) -> Output | None:
    steps, eval_steps = schedule.train_steps, schedule.validation_steps
    if mode == "train_and_eval":
        return controller.train_and_evaluate(steps, eval_steps, schedule.validation_interval)
    if mode == "continuous_eval":
        timeout = schedule.continuous_eval_timeout
        return controller.evaluate_continuously(eval_steps, timeout, last_step=steps)
    if mode != "eval":
        controller.train(steps)
    return None if mode == "train" else controller.evaluate(eval_steps)


def _require_checkpoint(model_dir: str, timeout: float) -> None:
    folder, deadline = RunFolder(model_dir), time.monotonic() + timeout
    if timeout and not folder.steps():
        logging.info("Waiting up to %g s for a first checkpoint in %s.", timeout, model_dir)
    while not folder.steps():
        if (left := deadline - time.monotonic()) <= 0:
            raise UsageError(
                f"There is no checkpoint to evaluate in {model_dir}. Train first, or correct "
                "--model_dir."
            )
        time.sleep(min(left, 1.0))


@as_usage_error(ValueError, OSError)
def _strategy(runtime: RuntimeConfig) -> Strategy:
    cluster: Any = {"connect_timeout": runtime.connect_timeout, "allow_hosts": runtime.allow_hosts}
    if runtime.mesh is not None:
        mesh = dtensor.create_mesh(runtime.mesh, device_type=runtime.mesh_device_type, **cluster)
        rules, axis = runtime.sharding_rules, runtime.batch_axis
        return dtensor.Sharding(mesh, rules, batch_axis=axis, fsdp=runtime.fsdp, strict=True)
    return distribute.get_strategy(
        runtime.distribution_strategy,
        num_gpus=runtime.num_gpus,
        num_cpus=runtime.num_cpus,
        all_reduce_alg=runtime.all_reduce_alg,
        num_packs=runtime.num_packs,
        tpu_address=runtime.tpu,
        **cluster,
    )


def set_precision(dtype: str | None) -> None:
    if dtype is not None:
        policy = dtype if dtype == "float32" else f"mixed_{dtype}"
        for keras in ("keras", "tf_keras"):  # The model, not built yet, may come from either.
            importlib.import_module(keras).mixed_precision.set_global_policy(policy)


def _make_folder(model_dir: str) -> None:
    try:
        tf.io.gfile.makedirs(model_dir)
    except tf.errors.OpError as error:
        raise UsageError(f"Cannot use --model_dir={model_dir}: {error.message}.") from None


def _checkpoint_manager(
    trainer: object, model_dir: str, config: Config, better: str | None, read_only: bool
) -> CheckpointManager:
    schedule = config.trainer
    start = functools.partial(_warm_start, trainer, schedule)
    metric = (schedule.best_checkpoint_eval_metric or None) if better else None
    settings = _secrets.recorded(config)
    # `--eval_checkpoint=best` ranks by these two, without the model's code or the environment.
    settings["trainer"]["best_checkpoint_eval_metric"] = schedule.best_checkpoint_eval_metric
    settings["trainer"]["best_checkpoint_metric_comp"] = better
    return CheckpointManager(
        model_dir,
        trainer,
        every_steps=schedule.checkpoint_interval,
        every_secs=schedule.checkpoint_secs,
        max_to_keep=schedule.max_to_keep,
        keep_best=schedule.keep_best if metric else 0,
        best_metric=metric,
        higher_is_better=better == "higher",
        read_only=read_only,
        restart_input=schedule.restart_input,
        config=settings,
        init_fn=start if schedule.init_checkpoint else None,
    )


@as_usage_error(CheckpointError, ImportError, ValueError, setting="trainer.init_checkpoint")
def _warm_start(trainer: Any, schedule: TrainerConfig) -> None:
    warm_start(
        trainer,
        os.path.expanduser(schedule.init_checkpoint or ""),
        rename=schedule.init_rename,
        skip=schedule.init_skip or (),
        strict=schedule.init_strict,
        transpose=schedule.init_transpose or (),
        lora_alpha=schedule.init_lora_alpha,
    )


def _trackers(config: Config) -> list[reporting.Tracker]:
    settings, trackers = _secrets.recorded(config), []
    settings["trainer"]["trackers"] = None
    for name, arguments in (config.trainer.trackers or {}).items():
        try:
            trackers.append(_TRACKERS[name](**arguments or {}, config=settings))
        except (ImportError, TypeError, ValueError) as error:  # Its traceback may show a key.
            raise UsageError(f"In `trainer.trackers.{name}`: {error}") from None
    return trackers


class _ParamsFile(reporting.Reporter):
    """A reporter that writes the config to `params.yaml`, so that it matches the newest checkpoint.

    A resumed job replaces the file only after saving a new step, so a job that fails or has nothing
    to train leaves the earlier config. A job from step 0 writes it after its first training loop,
    so that evaluation jobs can read it early.
    """

    def __init__(self, model_dir: str, text: str) -> None:
        self._path = os.path.join(model_dir, "params.yaml")
        self._text = text
        self._first_step = 0
        self._has_trained = self._is_written = False

    def restored(self, step: int, path: str) -> None:
        if not self._has_trained:  # Or it is a rollback.
            self._first_step = step

    def trained(self, step: int, output: Mapping[str, Nest], steps_per_second: float) -> None:
        self._has_trained = True
        if not self._first_step:
            self._write()

    def saved(self, step: int, path: str) -> None:
        if step > self._first_step or not self._first_step:
            self._write()

    def _write(self) -> None:
        if not self._is_written:
            files.replace(self._path, self._text)
            self._is_written = True
