"""`fit`: reads Keras's arguments, and runs the epochs on a Controller."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from orbitlite._base import files, streams
from orbitlite._base.checks import MAX_INT64, check_choice, check_count, check_step_range
from orbitlite._base.types import CompiledModel, Nest, Strategy
from orbitlite._callbacks.runner import as_list
from orbitlite._compat import compiled
from orbitlite._engine import overrides
from orbitlite._engine.checks import checked_options
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.trainer import Trainer
from orbitlite._input.conversion import unpacked
from orbitlite._input.feed import Feed
from orbitlite._input.python import python_data
from orbitlite._keras import arguments, inputs, stages, trainable
from orbitlite._keras.callbacks import FitCallbacks
from orbitlite._keras.epochs import Epochs, Recompiled
from orbitlite._keras.evaluate import Validation
from orbitlite._keras.trainers import CompiledBody, continue_from, finalize_weights, trainer_of
from orbitlite._loop import recording
from orbitlite._placement.placement import placement_of
from orbitlite.actions import Profile
from orbitlite.checkpoint import CheckpointManager
from orbitlite.controller import Controller
from orbitlite.data import Batches
from orbitlite.reporting._log_lines import ClosingLine
from orbitlite.reporting._reporter import Reporter

_NOT_VALIDATED = "there is no `validation_data` or `validation_split`"


@overrides.honoured
@streams.protected()
def fit(
    model: CompiledModel,
    x: Any,
    y: Nest = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: object = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str | None = None,
    class_weight: Any = None,
    sample_weight: Nest = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Collection[int] = 1,
    max_queue_size: int = 10,
    workers: int = 1,
    use_multiprocessing: bool = False,
    *,
    strategy: Strategy | None = None,
    options: TrainerOptions | None = None,
    steps_per_loop: int | None = None,
    model_dir: str | os.PathLike[str] | None = None,
    checkpoint_every_steps: int | None = None,
    restart_input: bool = False,
    keep_best: int = 0,
    best_metric: str | None = None,
    higher_is_better: bool | None = None,
    summary_dir: str | os.PathLike[str] | None = None,
    reporters: Iterable[Reporter] | None = None,
    profile_steps: tuple[int, int] | None = None,
    watchdog_secs: float | None = None,
) -> Any:
    """Trains a compiled model of either Keras on the engine, and returns its `History`.

    These arguments are as in `model.fit`: `y`, `batch_size`, `epochs`, `verbose`, `callbacks`,
    `validation_split`, `validation_data`, `initial_epoch`, `steps_per_epoch`, `validation_steps`,
    `validation_batch_size`, `validation_freq`, `max_queue_size`, `workers` and
    `use_multiprocessing`. One that Keras would ignore gets a warning.

    Args:
        model: A compiled model. If it overrides `fit`, the override runs around this function.
        x: Anything that either Keras takes, including DataFrames, SciPy's sparse matrices and
            distributed datasets, or a Python source. A keras-hub task preprocesses it.
        shuffle: By default, it shuffles only arrays, and a `PyDataset`'s or `Sequence`'s batches.
        class_weight: Like `sample_weight`, it may cover only some outputs: `{"kind": {0: 3.0}}`.
        strategy: A strategy or a `Sharding`; by default, the strategy that the model was made in.
        options: As for the Trainer. Its `seed` also decides the order of shuffled data. By default
            it is that of a resumed run, or else that of `set_random_seed`, or else a drawn one.
            With `accumulation_steps`, a step is one update, also for callbacks. With `ema_decay`,
            validation and `on_epoch_end` see the averages, and the model keeps them.
        steps_per_loop: The most steps between two calls of the batch hooks. By default it is the
            compiled `steps_per_execution`, or 100 if that is 1 and no callback has such hooks.
        model_dir: A folder for checkpoints. A run that finds one there resumes from it, exactly.
            After a finished run, other data begins a new stage, from the last weights and
            optimizer state.
        checkpoint_every_steps: How often to save; by default, once a minute. The run is also saved
            at its end, and on SIGTERM.
        restart_input: Whether data that cannot continue an unfinished run starts at its beginning,
            in the epoch that the run was in. By default that is an error.
        keep_best: How many checkpoints to keep beside the newest three, the best by `best_metric`.
        best_metric: The name of a validation result, with or without its `val_`.
        higher_is_better: By default it follows from the kind of that metric or from its name, and
            is an error if neither tells.
        summary_dir: A folder for TensorBoard. Validation results go to its subfolder `validation`.
        reporters: As for the Controller. By default, a `verbose` run ends with a line on its time.
        profile_steps: The `(start, stop)` of the steps to trace into `summary_dir`.
        watchdog_secs: As for the Controller.

    Raises:
        FloatingPointError: If a loss or a gradient is not finite; see `options.non_finite`.
        CheckpointError: Before any step, if the run in `model_dir` cannot go on with this model,
            vocabulary or data.
        Preempted: After SIGTERM or Ctrl-C, with a `model_dir`. The run is saved first.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> orbitlite.fit(model, np.ones((8, 1)), np.ones(8), epochs=2, verbose=0).epoch
        [0, 1]
    """
    level = arguments.check_shared(model, x, batch_size, verbose)
    check_count("epochs", epochs, 0, most=MAX_INT64)
    check_count("initial_epoch", initial_epoch, 0)
    check_count("validation_batch_size", validation_batch_size, or_none="`batch_size`")
    check_count("steps_per_loop", steps_per_loop, or_none="the default")
    check_choice("shuffle", shuffle, (None, True, False, "batch"))
    steps_per_epoch = arguments.count_of_steps(model, "steps_per_epoch", steps_per_epoch)
    validation_steps = arguments.count_of_steps(model, "validation_steps", validation_steps)
    numbers = range(initial_epoch, epochs)
    validated = arguments.validated_epochs(validation_freq, numbers)
    loading = arguments.loading_of(workers, use_multiprocessing, max_queue_size)
    options = checked_options(options)
    placement = placement_of(strategy or model.distribute_strategy)
    default = [ClosingLine()] if level and placement.workers.is_chief else []
    reporters = list(default if reporters is None else reporters)
    model_dir = None if model_dir is None else files.checked("model_dir", model_dir)
    summary_dir = None if summary_dir is None else files.checked("summary_dir", summary_dir)
    data, held_out = _divided(model, (x, y, sample_weight), validation_data, validation_split)

    every_steps = checkpoint_every_steps
    check_count("checkpoint_every_steps", every_steps, most=MAX_INT64, or_none="the default")
    check_choice("higher_is_better", higher_is_better, (None, True, False))
    check_choice("restart_input", restart_input, (True, False))
    best = {"keep_best": keep_best or None, "best_metric": best_metric}
    if held_out is None:
        arguments.check_absent(_NOT_VALIDATED, **best)
    if summary_dir is None:
        arguments.check_absent("there is no `summary_dir`", profile_steps=profile_steps)
    elif profile_steps is not None:
        check_step_range("profile_steps", profile_steps)
    if model_dir is None:
        why = "there is no `model_dir`"
        arguments.check_absent(why, checkpoint_every_steps=every_steps, **best)
        arguments.check_absent(why, restart_input=restart_input or None)
        if options.non_finite == "rollback":
            message = '`non_finite` is "rollback", which needs checkpoints. Pass `model_dir`.'
            raise ValueError(message)

    trainable.count_late_changes(model)
    stage = None if model_dir is None else stages.begin(model, model_dir, numbers)
    if (seed := options.seed) is None:
        seed = placement.workers.exchange(stages.default_seed(stage))[0]
    # A second `fit` must not repeat the orders and dropout masks of the first. A run that has a
    # folder counts its own steps, since it must be the same run whenever it is started.
    first_step = stage.first_step if stage else compiled.count_updates(model)

    how = inputs.Batching(
        batch_size=batch_size,
        steps=steps_per_epoch,
        class_weight=class_weight,
        shuffle=None if shuffle is None else bool(shuffle),
        seed=seed + first_step,
        is_saved=stage is not None,
        loading=loading,
    )
    train_input = inputs.input_of(model, data, how, placement)
    train_input.check_ends("steps_per_epoch", steps_per_epoch)
    train_input.check_lasts("steps_per_epoch", steps_per_epoch, repeats=len(numbers) > 1)
    feed = Feed(train_input.source, placement, window=options.accumulation_steps)
    validation = None
    if held_out is not None:
        size = validation_batch_size or batch_size
        how = inputs.Batching(
            batch_size=size, steps=validation_steps, loading=loading, is_saved=how.is_saved
        )
        validation = Validation(model, held_out, how, placement, repeats=len(validated) > 1)
    else:
        arguments.warn_of_unused(
            _NOT_VALIDATED,
            validation_steps=validation_steps,
            validation_batch_size=validation_batch_size,
            validation_freq=None if validation_freq == 1 else validation_freq,
        )
    if inputs.is_batched(data[0]) and (held_out is None or inputs.is_batched(held_out[0])):
        why, unused = "the data makes its own batches", held_out and validation_batch_size
        arguments.warn_of_unused(why, batch_size=batch_size, validation_batch_size=unused)

    if stage:
        validation_input = validation.input if validation else None
        stage = stages.for_data(stage, model, feed, validation_input, restart_input=restart_input)
    hooks = FitCallbacks(model, callbacks, placement, stage.folder if stage else None)
    if stage:
        stages.reset_best_scores(stage, as_list(callbacks))
    length = None if steps_per_epoch == -1 else steps_per_epoch
    validated = validated if validation else ()
    schedule = Epochs(train_input, hooks, numbers, validated, length, steps_per_loop)
    profile = [Profile(summary_dir, profile_steps)] if summary_dir and profile_steps else []
    seeded = dataclasses.replace(options, seed=seed)

    def new_trainer() -> tuple[Trainer, CompiledBody]:
        hooks.accept_model()
        trainer, body = trainer_of(feed, arguments.options_for(model, seeded, placement), hooks)
        schedule.use_trainer(trainer, body)
        if validation:
            validation.use_trainer(trainer, body, hooks)
        return trainer, body

    def train(trainer: Trainer, body: CompiledBody, stack: contextlib.ExitStack) -> bool:
        """Runs the remaining epochs. Returns False early if a callback recompiles the model."""
        load = functools.partial(stages.load_previous, stage, trainer, model) if stage else None
        manager = stage and CheckpointManager(
            stage.folder,
            trainer,
            every_steps=every_steps,
            keep_best=keep_best,
            best_metric=best_metric and str(best_metric).removeprefix("val_"),
            higher_is_better=higher_is_better,
            restart_input=restart_input,
            config={"seed": seed, **stage.config},
            init_fn=load if stage.follows else None,
        )
        with manager or contextlib.nullcontext():
            if stage and manager:
                manager.track("split", stage.split)
                manager.track("epochs", schedule.at)
                manager.track("callbacks", hooks)
                if validation:
                    manager.track("validation", validation)
                if not hooks.is_running:
                    hooks.record_rates(body.optimizers())
            controller = Controller(
                global_step=(step := trainer.global_step),
                trainer=trainer,
                evaluator=validation,
                strategy=trainer.strategy,
                train_actions=[*profile, schedule],
                eval_actions=[schedule.after_validation],
                steps_per_loop=schedule.next_loop_length,
                checkpoint_manager=manager,
                summary_dir=summary_dir,
                eval_summary_dir=summary_dir and os.path.join(summary_dir, "validation"),
                reporters=reporters,
                watchdog_secs=watchdog_secs,
            )
            if schedule.at.batch or schedule.at.last_length:  # A restored run has taken a step.
                trainable.settle(model)
            if not hooks.is_running:
                if summary_dir:  # For the callbacks' own calls of `tf.summary`.
                    stack.enter_context(recording.into(controller.summary_manager, step))
                params = {"epochs": numbers.stop, "steps": schedule.length}
                stack.enter_context(hooks.running(verbose=level, **params))
                schedule.resume_from_backup()
                schedule.resume_end_of_epoch()
            try:
                if validation:
                    controller.train_and_evaluate(-1, validation_steps or -1)
                else:
                    controller.train(-1)
            except Recompiled:
                return False
            finalize_weights(trainer)
            hooks.call("on_train_end", dict(schedule.at.logs))
        return True

    trainer, body = new_trainer()
    trainer.global_step.assign(stage.first_step if stage else first_step)
    with contextlib.ExitStack() as stack:
        # A Controller makes its step the default of all summaries, which is not ours to change.
        stack.callback(tf.summary.experimental.set_step, tf.summary.experimental.get_step())
        while not train(trainer, body, stack):
            earlier, (trainer, body) = trainer, new_trainer()
            continue_from(trainer, earlier)
            stage = stage and stages.after(stage, model)
    if stage:
        stages.finish(model, stage, int(trainer.global_step.numpy()))
        stages.prune(stage, trainer.strategy)
    return model.history


def _divided(model: CompiledModel, data: Nest, validation: Any, share: float) -> tuple[Nest, Nest]:
    if is_listed := inputs.is_listed(model, *data[:2]):
        data = Batches(data[0]), *data[1:]
    if python_data.is_list_of_batches(validation) and (is_listed or len(validation) > 3):
        validation = Batches(validation)
    if isinstance(validation, list | tuple):
        if len(validation) > 3:
            remedy = "Use `(x, y)` or `(x, y, sample_weight)`"
            raise ValueError(f"`validation_data` has {len(validation)} parts. {remedy}.")
        validation = tuple(validation) or None
    if validation is not None:
        arguments.warn_of_unused("there is `validation_data`", validation_split=share or None)
        return data, unpacked(validation)
    if inputs.is_batched(data[0]):
        why = f"the data is a {type(data[0]).__name__}, which makes its own batches"
        arguments.check_absent(why, validation_split=share or None)
    return inputs.split(model, data, share) if share else (data, None)
