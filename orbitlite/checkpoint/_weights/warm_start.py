"""`warm_start`: loads some or all of a model's weights from a file, and reports on each."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base import files
from orbitlite._base.checks import check_choice, check_positive, require
from orbitlite._base.types import Model
from orbitlite._compat.variables import variables_of
from orbitlite._variables.layouts import layout_of
from orbitlite._variables.paths import joined
from orbitlite.checkpoint._errors import Mismatch, together
from orbitlite.checkpoint._weights import opening
from orbitlite.checkpoint._weights.load_plan import LoadPlan, LoadReport
from orbitlite.checkpoint._weights.stored import LazyArray, LiveModel

Path = str | os.PathLike[str]


def warm_start(
    model: Model,
    path: Path | None = None,
    *,
    source: Path | None = None,
    name: str = "model",
    rename: Mapping[str, str] | None = None,
    skip: Sequence[str] = (),
    transpose: Sequence[str] | Mapping[str, bool] = (),
    lora_alpha: float | None = None,
    strict: bool | None = None,
) -> LoadReport:
    """Loads a model's weights and nothing else, to begin a new run from them.

    Weights are matched by their paths, such as `backbone/block/kernel`. Each goes straight into
    its shards, and a lazy one runs no initializer. With several workers, each must call this.
    Floats are cast. Scaled 8-bit floats, and types that TensorFlow lacks, can only be skipped.

    Args:
        model: A model that is built. Or a Trainer, whose averages then start from the new weights.
        path: A checkpoint or a run's folder, matched by path (by position in format 1). A
            safetensors file, index or folder, by name; this needs the `safetensors` extra. A
            `.keras`, `.weights.h5` or `.weights.json` file, by layer name (by position if tf_keras
            wrote it); a layer's own `load_own_variables` gets its part. A legacy `.h5` file, by the
            names of the outermost layers. Or a TensorFlow checkpoint or SavedModel, by its object
            graph (by order if from Keras 3's `export`).
        source: Another name for `path`.
        name: The model's key in the `state` that was saved. A Trainer's is `"model"`.
        rename: What to put in place of each pattern in the source's names, all in one pass.
        skip: Patterns of what to leave out, in the model's paths or the source's names.
        transpose: Patterns of the kernels that the source has in PyTorch's order of axes. Or a dict
            that says True or False for each pattern, of which the first to match decides. A square
            kernel from PyTorch fits either way, so it must match one.
        lora_alpha: The `lora_alpha` of the stored adapters. Only checkpoints and exported
            safetensors record their own.
        strict: Whether a weight that is missing or unused is an error. By default it is, but a
            layer that was only renamed is matched by position, if no other has its shapes. True
            refuses that too. A shape that differs is always an error.

    Returns:
        The path, with the lists `loaded`, `skipped`, `missing`, `unused` and `reset` as attributes.

    Raises:
        CheckpointError: If the source cannot be read, or does not fit. Nothing has changed then.

    Examples:
        >>> def classifier(classes):
        ...     head = keras.layers.Dense(classes, name="head")
        ...     return keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), head])
        >>> classifier(10).save_weights("pretrained.weights.h5")
        >>> orbitlite.warm_start(classifier(2), "pretrained.weights.h5", skip=["^head/"]).loaded
        ['dense/kernel', 'dense/bias']
    """
    given = source if path is None else path
    is_one = isinstance(given, str | os.PathLike) and (path is None or source is None)
    require("path", path, is_one, "Name one checkpoint or file")
    location = files.checked("path", given or "")
    check_choice("strict", strict, (None, True, False))
    check_positive("lora_alpha", lora_alpha, or_none="what the source records")
    rename = {} if rename is None else rename
    is_table = isinstance(rename, Mapping) and all(isinstance(v, str) for v in rename.values())
    require("rename", rename, is_table, 'Use a dict such as `{"^encoder/": "backbone/"}`')
    _check_patterns("rename", [*rename], rename)
    _check_patterns("skip", skip, {})
    _check_patterns("transpose", [*transpose] if isinstance(transpose, Mapping) else transpose, {})
    transposes = transpose if isinstance(transpose, Mapping) else dict.fromkeys(transpose, True)
    is_flags = all(isinstance(flag, bool) for flag in transposes.values())
    require("transpose", transpose, is_flags, "Give each pattern True or False")

    live = LiveModel(model, name, "model")
    may_guess = strict is None and not (rename or skip or transposes)
    with contextlib.ExitStack() as stack:
        found = opening.open_weights(location, live, may_guess, stack)
        with together(live.workers):
            plan = LoadPlan(live, found, rename, skip, transposes, lora_alpha)
            plan.check(is_strict=strict is not False)
        with together(live.workers):
            _load(live, plan.arrays | _run_loaders(live, plan))
    logging.log(logging.WARNING if plan.report.missing else logging.INFO, "%r", plan.report)
    return plan.report


def _run_loaders(live: LiveModel, plan: LoadPlan) -> dict[str, LazyArray]:
    """Calls `load_own_variables` on the layers that need it, and returns the values that it set.

    Only this step of a warm start can still fail, so it runs first, and is undone if it raises.
    """
    held = {live.path_of(v): v for layer, _ in plan.loaders for v in variables_of(layer)}
    held.pop("", None)  # The model does not list those, so nothing else will load them.
    before = {path: layout_of(variable).read_whole() for path, variable in held.items()}
    try:
        for layer, arrays in plan.loaders:
            try:
                layer.load_own_variables({key: array.numpy() for key, array in arrays.items()})
            except Exception as error:  # It is the user's code.
                raise Mismatch(
                    f"{plan.report} does not fit: `load_own_variables` of the layer `{layer.name}` "
                    f"raised {type(error).__name__}: {error}. Name the layer in `skip`."
                ) from error
        values = {path: layout_of(held[path]).read_whole() for path in plan.left_to_loaders}
        # Keras's own loading zeroes both factors of an adapter, which could then never learn.
        for _, a, b, _ in plan.adapters:
            if a in values and b in values and not (np.any(values[a]) or np.any(values[b])):
                del values[a]
                plan.report.loaded = [path for path in plan.report.loaded if path not in (a, b)]
                plan.report.reset.append(b)
        return {path: LazyArray.of_tensor(value) for path, value in values.items()}
    finally:
        for path, variable in held.items():
            layout_of(variable).fill(LazyArray.of_tensor(before[path]).read)


def _load(live: LiveModel, arrays: Mapping[str, LazyArray]) -> None:
    averages = {stored.owner: path for path, stored in live.index.records.items() if stored.owner}
    for own, array in arrays.items():
        weight = joined(live.name, own)
        for path in filter(None, [weight, averages.get(weight)]):
            read = array.cast(tf.as_dtype(live.index.records[path].dtype)).read
            layout_of(live.index.variables[path]).fill(read)
    live.index.refresh({joined(live.name, own) for own in arrays})


def _check_patterns(setting: str, patterns: object, templates: Mapping[str, str]) -> None:
    is_list = isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns)
    require(setting, patterns, is_list, 'Use a list of regular expressions, such as `["^head/"]`')
    for pattern in tf.nest.flatten(patterns):
        try:
            re.sub(pattern, templates.get(pattern, ""), "")
        except (re.error, IndexError) as error:
            raise ValueError(
                f"`{setting}` has {pattern!r}, which Python's `re` refuses: {error}. Correct it."
            ) from None
