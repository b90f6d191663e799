"""Reads the arguments of `fit`, and puts its run together."""

import dataclasses
import os
from collections.abc import Collection, Iterable
from typing import Any

from orbitlite._base import files, streams
from orbitlite._base.checks import MAX_INT64, check_choice, check_count
from orbitlite._base.types import CompiledModel, Nest, Strategy
from orbitlite._compat import compiled
from orbitlite._engine import overrides
from orbitlite._engine.checks import checked_options
from orbitlite._engine.options import TrainerOptions
from orbitlite._input import python_data
from orbitlite._input.conversion import unpacked
from orbitlite._input.feed import Feed
from orbitlite._keras import arguments, arrays, inputs, stages
from orbitlite._keras.epochs import Epochs
from orbitlite._keras.evaluate import Validation
from orbitlite._keras.hooks import FitHooks
from orbitlite._keras.inputs import Batching
from orbitlite._keras.run import FitRun, OutputOptions
from orbitlite._placement.placement import placement_of
from orbitlite.data import Batches
from orbitlite.reporting._log_lines import ClosingLine
from orbitlite.reporting._reporter import Reporter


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
    keep_best: int = 0,
    best_metric: str | None = None,
    higher_is_better: bool | None = None,
    summary_dir: str | os.PathLike[str] | None = None,
    reporters: Iterable[Reporter] | None = None,
    profile_steps: tuple[int, int] | None = None,
    watchdog_secs: float | None = None,
) -> Any:
    """Trains a compiled model of either Keras on the engine, and returns its `History`.

    The arguments before `strategy` are those of `model.fit`. By default, `shuffle` shuffles arrays
    and the batches of a `PyDataset` or `Sequence`, and leaves other data as it is. The data of a
    keras-hub task goes through its `preprocessor`. A model's own `fit` runs, and where it calls
    that of Keras, this one does.

    Args:
        strategy: A strategy or a `Sharding`; by default, the strategy that the model was made in.
        options: As for the Trainer. Its `seed` also decides the order of shuffled data. By default
            it is that of a resumed run, or else that of `set_random_seed`, or else a drawn one.
        steps_per_loop: The most steps between two calls of the batch hooks. By default it is the
            compiled `steps_per_execution`, or 100 if that is 1 and no callback has such hooks.
        model_dir: A folder for checkpoints. A run that finds one there resumes from it, exactly.
            After the model is compiled with other trainable weights or another kind of optimizer,
            a further `fit` is a new stage, in the subfolder `stage-2` and so on.
        checkpoint_every_steps: How often to save; by default, once a minute. The run is also saved
            at its end, and on SIGTERM.
        keep_best: How many checkpoints to keep beside the newest, the best by `best_metric`.
        best_metric: The name of a validation result, with or without its `val_`.
        higher_is_better: By default it follows from the kind of that metric or from its name, and
            is an error if neither tells.
        summary_dir: A folder for TensorBoard, which gets each loop's logs, rates, times and
            readings, and in the subfolder `validation` the results of each validation.
        reporters: As for the Controller. By default, a `verbose` run ends with a line on its time.
        profile_steps: The `(start, stop)` of the steps to trace into `summary_dir`.
        watchdog_secs: As for the Controller.

    Raises:
        ValueError: If an argument cannot be honoured.
        FloatingPointError: If a loss or a gradient is not finite; see `options.non_finite`.
        Preempted: After SIGTERM or Ctrl-C, with a `model_dir`. The run is saved first.
    """
    arguments.check_model_and_data(model, x)
    check_count("epochs", epochs, 0, most=MAX_INT64)
    check_count("initial_epoch", initial_epoch, 0)
    check_count("batch_size", batch_size, or_none="the default")
    check_count("validation_batch_size", validation_batch_size, or_none="`batch_size`")
    check_count("steps_per_loop", steps_per_loop, or_none="the default")
    check_choice("shuffle", shuffle, (None, True, False, "batch"))
    steps_per_epoch = arguments.count_of_steps(model, "steps_per_epoch", steps_per_epoch)
    validation_steps = arguments.count_of_steps(model, "validation_steps", validation_steps)
    validated = arguments.validated_epochs(validation_freq, range(initial_epoch, epochs))
    loading = arguments.loading_of(workers, use_multiprocessing, max_queue_size)
    level, options = arguments.level_of(verbose), checked_options(options)
    placement = placement_of(strategy or model.distribute_strategy)
    if reporters is None:
        reporters = [ClosingLine()] if level and placement.workers.is_chief else []
    outputs = OutputOptions(
        model_dir=None if model_dir is None else files.checked("model_dir", model_dir),
        checkpoint_every_steps=checkpoint_every_steps,
        keep_best=keep_best,
        best_metric=best_metric,
        higher_is_better=higher_is_better,
        summary_dir=None if summary_dir is None else files.checked("summary_dir", summary_dir),
        reporters=list(reporters),
        profile_steps=profile_steps,
        watchdog_secs=watchdog_secs,
    )
    data, held_out = _divided(model, (x, y, sample_weight), validation_data, validation_split)
    outputs.check(options, is_validated=held_out is not None)

    arguments.read_trainable(model)
    stage = None if outputs.model_dir is None else stages.begin(model, outputs.model_dir)
    hooks = FitHooks(model, callbacks, placement, stage.folder if stage else None)
    if (seed := options.seed) is None:
        seed = placement.workers.exchange(stages.default_seed(stage))[0]
    # A second `fit` must not repeat the orders and dropout masks of the first. A run that has a
    # folder counts its own steps, since it must be the same run whenever it is started.
    first_step = stage.first_step if stage else compiled.count_updates(model)

    how = Batching(
        batch_size=batch_size,
        steps=steps_per_epoch,
        class_weight=class_weight,
        shuffle=None if shuffle is None else bool(shuffle),
        seed=seed + first_step,
        loading=loading,
    )
    train_input = inputs.input_of(model, data, how, placement)
    train_input.check_ends("steps_per_epoch", steps_per_epoch)
    train_input.check_lasts("steps_per_epoch", steps_per_epoch, repeats=epochs > initial_epoch + 1)
    validation = None
    if held_out is not None:
        size = validation_batch_size or batch_size
        how = Batching(batch_size=size, steps=validation_steps, loading=loading)
        validation = Validation(model, held_out, how, placement, hooks, repeats=len(validated) > 1)
    else:
        arguments.warn_of_unused(
            "there is no `validation_data` or `validation_split`",
            validation_steps=validation_steps,
            validation_batch_size=validation_batch_size,
            validation_freq=None if validation_freq == 1 else validation_freq,
        )
    if inputs.is_batched(data[0]) and (held_out is None or inputs.is_batched(held_out[0])):
        sizes = {
            "batch_size": batch_size,
            "validation_batch_size": held_out and validation_batch_size,
        }
        arguments.warn_of_unused("the data makes its own batches", **sizes)

    FitRun(
        model=model,
        feed=Feed(train_input.source, placement, window=options.accumulation_steps),
        placement=placement,
        options=dataclasses.replace(options, seed=seed),
        hooks=hooks,
        epochs=Epochs(
            train_input,
            hooks,
            epochs=range(initial_epoch, epochs),
            validated=validated if validation else (),
            steps_per_epoch=None if steps_per_epoch == -1 else steps_per_epoch,
            steps_per_loop=steps_per_loop,
        ),
        validation=validation,
        validation_steps=validation_steps,
        outputs=outputs,
        stage=stage,
        verbose=level,
    ).train_from(first_step)
    return model.history


def _divided(model: CompiledModel, data: Nest, validation: Any, share: float) -> tuple[Nest, Nest]:
    """Returns the `(x, y, sample_weight)` to train on, and that to validate on or None."""
    x, y, weights = data
    if is_listed := inputs.is_listed(model, x, y):
        x = Batches(x)
        data = x, y, weights
    if python_data.is_list_of_batches(validation) and (is_listed or len(validation) > 3):
        validation = Batches(validation)
    if isinstance(validation, list | tuple):
        if len(validation) > 3:
            raise ValueError(
                f"`validation_data` has {len(validation)} parts. Use `(x, y)` or `(x, y, "
                "sample_weight)`."
            )
        validation = tuple(validation) or None
    if validation is not None:
        arguments.warn_of_unused("there is `validation_data`", validation_split=share or None)
        return data, unpacked(validation)
    if inputs.is_batched(x):
        why = f"the data is a {type(x).__name__}, which makes its own batches"
        arguments.check_absent(why, validation_split=share or None)
    return arrays.split(arrays.of_data(data, model), share) if share else (data, None)
