"""Runs `fit` on a Controller, and on a new Controller after a callback recompiles the model."""

import contextlib
import dataclasses
from collections.abc import Callable

import tensorflow as tf

from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.trainer import Trainer
from orbitlite._input.feed import Feed
from orbitlite._keras import arguments, stages, trainable
from orbitlite._keras.epochs import Epochs, Recompiled
from orbitlite._keras.evaluate import Validation
from orbitlite._keras.trainers import CompiledBody, continue_from, finalize_weights, trainer_of
from orbitlite._loop import recording
from orbitlite.checkpoint import CheckpointManager
from orbitlite.controller import Controller


@dataclasses.dataclass(kw_only=True)
class FitRun:
    """One call of `fit`, after its arguments are read."""

    feed: Feed
    options: TrainerOptions
    epochs: Epochs
    validation: Validation | None
    validation_steps: int
    stage: stages.Stage | None  # None without a `model_dir`.
    verbose: int
    has_summaries: bool
    new_manager: Callable[..., CheckpointManager]
    new_controller: Callable[..., Controller]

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
                self.stage = self.stage and stages.after(self.stage, body.model)
        if self.stage:
            stages.finish(body.model, self.stage, int(trainer.global_step.numpy()))

    def _new_trainer(self) -> tuple[Trainer, CompiledBody]:
        hooks = self.epochs.hooks
        hooks.accept_model()
        options = arguments.options_for(hooks.model, self.options, hooks.placement)
        trainer, body = trainer_of(self.feed, options, hooks)
        self.epochs.use_trainer(trainer, body)
        if self.validation:
            self.validation.use_trainer(trainer, body)
        return trainer, body

    def _train(self, trainer: Trainer, body: CompiledBody, stack: contextlib.ExitStack) -> bool:
        """Trains with one Trainer. Returns False if a callback has recompiled the model."""
        epochs, hooks, step = self.epochs, self.epochs.hooks, trainer.global_step
        manager = self.stage and self.new_manager(self.stage.folder, trainer)
        with manager or contextlib.nullcontext():
            if manager:
                manager.track("epochs", epochs.at)
                manager.track("callbacks", hooks)
                if self.validation:
                    manager.track("validation", self.validation)
                if not hooks.is_running:
                    hooks.record_rates(body.optimizers())
            controller = self.new_controller(
                global_step=step,
                trainer=trainer,
                strategy=trainer.strategy,
                checkpoint_manager=manager,
            )
            if epochs.at.batch or epochs.at.last_length:  # A restored run has had its first step.
                trainable.settle(body.model)
            if not hooks.is_running:
                if self.has_summaries:  # For the callbacks' own calls of `tf.summary`.
                    stack.enter_context(recording.into(controller.summary_manager, step))
                params = {"epochs": epochs.numbers.stop, "steps": epochs.length}
                stack.enter_context(hooks.running(verbose=self.verbose, **params))
                epochs.resume_from_backup()
                epochs.resume_end_of_epoch()
            try:
                if self.validation:
                    controller.train_and_evaluate(-1, self.validation_steps)
                else:
                    controller.train(-1)
            except Recompiled:
                return False
            finalize_weights(trainer)
            hooks.call("on_train_end", dict(epochs.at.logs))
        return True
