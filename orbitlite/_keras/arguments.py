"""Reads the arguments that `fit` and `evaluate` share with Keras, and what `compile` asked for."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base.checks import check_count, is_between, is_count, require
from orbitlite._base.types import CompiledModel
from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._engine.checks import checked_options
from orbitlite._engine.options import TrainerOptions
from orbitlite._input.python.python_data import LoaderOptions
from orbitlite._placement.placement import Placement


def check_shared(model: object, x: object, batch_size: int | None, verbose: int | str) -> int:
    """Checks arguments that `fit` and `evaluate` both take. Returns `verbose` as a number."""
    is_compiled = is_keras(model, "models.Model") and compiled.is_compiled(model)
    require("model", model, is_compiled, "Pass a Keras model, after its `compile`")
    require("x", x, x is not None, "Pass arrays, a dataset or an iterable of batches")
    check_count("batch_size", batch_size, or_none="the default")
    is_sound = verbose in ("auto", False, True) or is_count(verbose)
    require("verbose", verbose, is_sound, "Use 'auto', 0, 1 or 2")
    return 1 if verbose == "auto" else int(verbose)


def count_of_steps(model: CompiledModel, setting: str, steps: float | None) -> int | None:
    """Validates the argument named `setting`, a step count, and rounds it up. -1 means no limit."""
    if steps is None or (steps == 0 and flavour_of(model) is Flavour.KERAS_3):  # As it reads 0.
        return None
    if steps == -1:
        return -1
    require(setting, steps, is_between(steps, 0), "Use 1 or more, or None for all of the data")
    return math.ceil(steps)


def loading_of(workers: int, use_processes: bool, max_queue_size: int) -> LoaderOptions | None:
    """Validates tf_keras's data loading arguments and bundles them; None if all are defaults."""
    check_count("workers", workers, 0)
    check_count("max_queue_size", max_queue_size)
    loading = LoaderOptions(workers, bool(use_processes), max_queue_size)
    return None if loading == LoaderOptions() else loading


def validated_epochs(frequency: Any, epochs: range) -> Collection[int]:
    """Returns the 1-based numbers of the `epochs` that Keras's `validation_freq` selects."""
    if is_count(frequency, 1):
        return range((epochs.start // frequency + 1) * frequency, epochs.stop + 1, frequency)
    is_list = isinstance(frequency, Collection) and all(is_count(n, 0) for n in frequency)
    remedy = "Use a whole number of 1 or more, or a list of the epochs to validate, counted from 1"
    require("validation_freq", frequency, is_list, remedy)
    return {int(epoch) for epoch in frequency if int(epoch) - 1 in epochs}


def options_for(
    model: CompiledModel, options: TrainerOptions | None, placement: Placement
) -> TrainerOptions:
    """Validates `options`, and resolves `plan="auto"` from `run_eagerly` and `jit_compile`."""
    options = checked_options(options)
    if model.run_eagerly and options.plan not in ("auto", "eager"):
        conflict = f"`plan` is {options.plan!r}, but the model has `run_eagerly=True`"
        raise ValueError(f"{conflict}. Drop one of them.")
    plan = compiled_plan(model, placement) if options.plan == "auto" else options.plan
    return dataclasses.replace(options, plan=plan)


def compiled_plan(model: CompiledModel, placement: Placement) -> str:
    if model.run_eagerly or tf.config.functions_run_eagerly():
        return "eager"
    plan = {None: "auto", True: "xla_step", False: "graph"}[compiled.wish_for_xla(model)]
    return plan if plan in placement.plans else "auto"


def warn_of_unused(why: str, **arguments: object) -> None:
    """Warns that the non-None `arguments` are ignored, as in Keras, giving the reason `why`."""
    if names := [f"`{name}`" for name, value in arguments.items() if value is not None]:
        logging.warning("Not used, since %s: %s.", why, ", ".join(names))


def check_absent(why: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"`{name}` is given, but {why}. Leave it out.")
