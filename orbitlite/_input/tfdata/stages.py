"""Walks the stages of a `tf.data` pipeline, and rebuilds it with some of them replaced.

A stage is one dataset object, such as the result of `map`. Rebuilding works on these objects, so it
copies no data. It never runs the user's Python functions again, as the variables that they close
over may have changed since: it reuses their traces.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from orbitlite._input.tfdata import _private
from orbitlite._input.tfdata._private import Function, argument_of, functions_of, inputs_of

__all__ = ["Function", "argument_of", "functions_of", "inputs_of", "rebuild", "remade", "walk"]

# Takes a stage and its rebuilt inputs. Returns its replacement, or None to keep it.
Edit: TypeAlias = Callable[[Any, list[tf.data.Dataset]], tf.data.Dataset | None]


def walk(*datasets: tf.data.Dataset) -> list[Any]:
    """Returns each stage of `datasets` once, in a stable order with inputs before their readers."""
    found: dict[int, Any] = {}
    unseen = [(dataset, False) for dataset in reversed(datasets)]
    while unseen:  # Not recursive, as a loop of `concatenate` can make a long chain.
        stage, has_inputs = unseen.pop()
        if has_inputs:
            found[id(stage)] = stage
        elif id(stage) not in found:
            unseen += [(stage, True), *((each, False) for each in reversed(inputs_of(stage)))]
    return list(found.values())


def rebuild(dataset: tf.data.Dataset, edit: Edit) -> tf.data.Dataset:
    """Returns `dataset` with the stages that `edit` replaces, and with those after them remade."""
    return rebuild_all([dataset], edit)[-1][1]


def rebuild_all(datasets: Sequence[tf.data.Dataset], edit: Edit) -> list[tuple[Any, Any]]:
    """Like `rebuild`, for pipelines that share stages. Pairs each stage with what it became."""
    originals, rebuilt = walk(*datasets), dict[int, Any]()
    for stage in originals:
        inputs = [rebuilt[id(each)] for each in inputs_of(stage)]
        with _private.device_of(stage):
            if (new := edit(stage, inputs)) is None:
                is_same = all(a is b for a, b in zip(inputs, inputs_of(stage), strict=True))
                new = stage if is_same else remade(stage, inputs)
        rebuilt[id(stage)] = new
    return [(stage, rebuilt[id(stage)]) for stage in originals]


def remade(stage: Any, inputs: Sequence[tf.data.Dataset], **arguments: Any) -> tf.data.Dataset:
    """Returns a stage like `stage` that reads `inputs`, with some constructor `arguments` replaced.

    A `seed` may be a pair, which then is the op's two seeds as they are.
    """
    new = _private.construct(stage, inputs, arguments)
    vars(new).update({k: v for k, v in vars(stage).items() if k.startswith("orbitlite_")})
    new.orbitlite_original = original_of(stage)
    return new


def original_of(stage: Any) -> Any:
    """Returns the stage of which `stage` is a remake, however often it was remade, or itself."""
    return getattr(stage, "orbitlite_original", stage)
