"""Runs `fit` on a Controller, and on a new Controller after a callback recompiles the model."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator

import tensorflow as tf

from orbitlite._base.checks import MAX_INT64, check_choice, check_count, check_step_range
from orbitlite._base.types import CompiledModel
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.trainer import Trainer
from orbitlite._input.feed import Feed
from orbitlite._keras import arguments, stages, trainable
from orbitlite._keras.epochs import Epochs, Recompiled
from orbitlite._keras.evaluate import Validation
from orbitlite._keras.hooks import FitHooks
from orbitlite._keras.stages import Stage
from orbitlite._keras.trainers import CompiledBody, continue_from, finalize_weights, trainer_of
from orbitlite._loop import recording
from orbitlite._placement.placement import Placement
from orbitlite.actions import Profile
from orbitlite.checkpoint import CheckpointManager
from orbitlite.controller import Controller
from orbitlite.reporting._reporter import Reporter


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The arguments of `fit` that say what is saved and reported."""

    model_dir: str | None
    checkpoint_every_steps: int | None
    keep_best: int
    best_metric: str | None
    higher_is_better: bool | None
    summary_dir: str | None
    reporters: Iterable[Reporter]
    profile_steps: tuple[int, int] | None
    watchdog_secs: float | None

    def check(self, options: TrainerOptions, is_validated: bool) -> None:
        """Raises ValueError for an argument that is invalid or would have no effect."""
        every_steps = self.checkpoint_every_steps
        check_count("checkpoint_every_steps", every_steps, most=MAX_INT64, or_none="the default")
        check_choice("higher_is_better", self.higher_is_better, (None, True, False))
        best = {"keep_best": self.keep_best or None, "best_metric": self.best_metric}
        if not is_validated:
            arguments.check_absent("there is no `validation_data` or `validation_split`", **best)
        if self.summary_dir is None:
            arguments.check_absent("there is no `summary_dir`", profile_steps=self.profile_steps)
        elif self.profile_steps is not None:
            check_step_range("profile_steps", self.profile_steps)
        if self.model_dir is None:
            why = "there is no `model_dir`"
            arguments.check_absent(why, checkpoint_every_steps=every_steps, **best)
            if options.non_finite == "rollback":
                raise ValueError(
                    '`non_finite` is "rollback", which needs checkpoints. Pass `model_dir`.'
                )


@dataclasses.dataclass(kw_only=True)
class FitRun:
    """One call of `fit`, after its arguments are read.

    Attributes:
        stage: Where the checkpoints go; None without a `model_dir`.
        verbose: Keras's `verbose`, as a number.
    """

    model: CompiledModel
    feed: Feed
    placement: Placement
    options: TrainerOptions
    hooks: FitHooks
    epochs: Epochs
    validation: Validation | None
    validation_steps: int | None
    outputs: OutputOptions
    stage: Stage | None
    verbose: int

    def train_from(self, first_step: int) -> None:
        """Trains until the epochs are over."""
        trainer, body = self._new_trainer()
        trainer.global_step.assign(first_step)
        with contextlib.ExitStack() as stack:
            # A Controller makes its step the default of all summaries, which is not ours to change.
            stack.callback(tf.summary.experimental.set_step, tf.summary.experimental.get_step())
            while not self._train(trainer, body, stack):
                earlier, (trainer, body) = trainer, self._new_trainer()
                continue_from(trainer, earlier)
                if self.stage:
                    self.stage = stages.after(self.stage, self.model)
        if self.stage:
            stages.finish(self.model, self.stage, int(trainer.global_step.numpy()))

    def _new_trainer(self) -> tuple[Trainer, CompiledBody]:
        self.hooks.accept_model()
        options = arguments.options_for(self.model, self.options, self.placement)
        trainer, body = trainer_of(self.model, self.feed, self.placement, options, self.hooks)
        self.epochs.use_trainer(trainer, body)
        if self.validation:
            self.validation.use_trainer(trainer, body)
        return trainer, body

    def _train(self, trainer: Trainer, body: CompiledBody, stack: contextlib.ExitStack) -> bool:
        """Trains with one Trainer. Returns False if a callback has recompiled the model."""
        hooks, epochs = self.hooks, self.epochs
        with self._manager(trainer) as manager:
            if manager and not hooks.is_running:
                hooks.record_rates(body.optimizers())
            controller = self._controller(trainer, manager)
            if epochs.at.batch or epochs.at.last_length:  # A restored run has had its first step.
                trainable.settle(self.model)
            if not hooks.is_running:
                if self.outputs.summary_dir:  # For the callbacks' own calls of `tf.summary`.
                    summaries = recording.into(controller.summary_manager, trainer.global_step)
                    stack.enter_context(summaries)
                params = {"verbose": self.verbose, "epochs": epochs.count, "steps": epochs.length}
                stack.enter_context(hooks.running(**params))
                epochs.resume_from_backup()
                epochs.resume_end_of_epoch()
            try:
                if self.validation:
                    controller.train_and_evaluate(-1, self.validation_steps or -1)
                else:
                    controller.train(-1)
            except Recompiled:
                return False
            finalize_weights(trainer)
            hooks.call("on_train_end", dict(epochs.at.logs))
        return True

    @contextlib.contextmanager
    def _manager(self, trainer: Trainer) -> Iterator[CheckpointManager | None]:
        if self.stage is None:
            yield None
            return
        outputs = self.outputs
        with CheckpointManager(
            self.stage.folder,
            trainer,
            every_steps=outputs.checkpoint_every_steps,
            keep_best=outputs.keep_best,
            best_metric=outputs.best_metric and str(outputs.best_metric).removeprefix("val_"),
            higher_is_better=outputs.higher_is_better,
            config={"seed": self.options.seed},
        ) as manager:
            manager.track("epochs", self.epochs.at)
            manager.track("callbacks", self.hooks)
            if self.validation:
                manager.track("validation", self.validation)
            yield manager

    def _controller(self, trainer: Trainer, manager: CheckpointManager | None) -> Controller:
        outputs = self.outputs
        summaries, steps = outputs.summary_dir, outputs.profile_steps
        return Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            evaluator=self.validation,
            strategy=trainer.strategy,
            train_actions=[
                *([Profile(summaries, steps)] if summaries and steps else []),
                self.epochs,
            ],
            eval_actions=[self.epochs.after_validation],
            steps_per_loop=self.epochs.steps_per_loop,
            checkpoint_manager=manager,
            summary_dir=summaries,
            eval_summary_dir=summaries and os.path.join(summaries, "validation"),
            reporters=outputs.reporters,
            watchdog_secs=outputs.watchdog_secs,
        )
