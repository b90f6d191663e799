"""Walks the stages of a `tf.data` pipeline, and rebuilds it with some of them replaced.

A stage is one dataset object, such as the result of `map`. Rebuilding works on these objects, so it
copies no data. It never runs the user's Python functions again, as the variables that they close
over may have changed since: it reuses their traces.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._input.tfdata import _private
from orbitlite._input.tfdata._private import (
    Function,
    argument_of,
    arguments_of,
    device_of,
    functions_of,
    inputs_of,
    is_eager,
    is_facade,
    kind_of,
)

__all__ = ["Function", "argument_of", "arguments_of", "functions_of", "inputs_of"]
__all__ += ["device_of", "is_eager", "is_facade", "kind_of"]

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


def read_once_by(readers: Sequence[Any]) -> list[Any]:
    """Returns the stages before `readers`, as far back as any `repeat`."""
    found: dict[int, Any] = {}
    unseen = [each for reader in readers for each in inputs_of(reader)]
    while unseen:
        if id(stage := unseen.pop()) not in found and kind_of(stage) != "Repeat":
            found[id(stage)] = stage
            unseen += inputs_of(stage)
    return list(found.values())


def rebuild(dataset: tf.data.Dataset, edit: Edit) -> tf.data.Dataset:
    """Returns `dataset` with the stages that `edit` replaces, and with those after them remade."""
    rebuilt: dict[int, tf.data.Dataset] = {}
    for stage in walk(dataset):
        inputs = [rebuilt[id(each)] for each in inputs_of(stage)]
        is_same = all(a is b for a, b in zip(inputs, inputs_of(stage), strict=True))
        rebuilt[id(stage)] = _edited(stage, inputs, edit, is_same)
    return rebuilt[id(dataset)]


def rebuild_in_place(datasets: Sequence[tf.data.Dataset], edit: Edit) -> None:
    """Like `rebuild`, but changes the objects `datasets`. Their open iterators stay as they are."""
    changed = set[int]()
    for stage in walk(*datasets):
        inputs = inputs_of(stage)
        if (new := _edited(stage, inputs, edit, changed.isdisjoint(map(id, inputs)))) is not stage:
            changed.add(id(stage))
            vars(stage).update({**vars(new), "orbitlite_revision": revision_of(stage) + 1})
            if stage.orbitlite_original is stage:
                del stage.orbitlite_original


def revision_of(dataset: tf.data.Dataset) -> int:
    """Returns how often `dataset` has been changed in place."""
    return getattr(dataset, "orbitlite_revision", 0)


def remade(stage: Any, inputs: Sequence[tf.data.Dataset], **arguments: Any) -> tf.data.Dataset:
    """Returns a stage like `stage` that reads `inputs`, with some constructor `arguments` replaced.

    A `seed` may be a pair, which then is the op's two seeds as they are.
    """
    new = _private.construct(stage, inputs, arguments)
    vars(new).update({k: v for k, v in vars(stage).items() if k.startswith("orbitlite_")})
    new.orbitlite_original = original_of(stage)
    if (twin := vars(new).pop("orbitlite_twin", None)) is not None and not arguments:
        share_epochs(new, twin)
    return new


def tiny_shuffle(seeds: tuple[int, ...], reshuffles: bool) -> tf.data.Dataset:
    """Returns a shuffle of one element, whose op has exactly the two `seeds`."""
    rows = tf.data.Dataset.range(1)
    return remade(rows.shuffle(1, 1, reshuffles), [rows], seed=seeds)


def share_epochs(shuffle: Any, twin: Any) -> None:
    """Gives a new `shuffle`, and its remakes, the seed generator of `twin`, a `tiny_shuffle`."""
    if not hasattr(twin, "orbitlite_generator"):  # It lives as long as the op's second result.
        seed, seed2 = seeds_of(twin)
        generator = tf.raw_ops.AnonymousSeedGenerator(seed=seed, seed2=seed2, reshuffle=True)
        twin.orbitlite_generator = generator
        _private.use_seed_generator(twin, generator.handle)
    _private.use_seed_generator(shuffle, twin.orbitlite_generator.handle)
    shuffle.orbitlite_twin = twin


def original_of(stage: Any) -> Any:
    """Returns the stage of which `stage` is a remake, however often it was remade, or itself."""
    return getattr(stage, "orbitlite_original", stage)


def stand_ins_of(stage: Any) -> Sequence[Any]:
    """Returns the shuffles that share their epochs with the hidden stages of an `opaque` one."""
    return getattr(stage, "orbitlite_stand_ins", ())


def seeds_of(stage: Any) -> tuple[int, int]:
    """Returns the two seeds of a random stage. Both are 0 if it is unseeded."""
    return int(argument_of(stage, "seed")), int(argument_of(stage, "seed2"))


def op_types_in(*stages: Any) -> set[str]:
    """Returns the kinds of `stages`, and the types of the ops in their functions."""
    functions = (function for stage in stages for function in functions_of(stage).values())
    return {*map(kind_of, stages), *(op.type for f in functions for op in graphs.ops_in(f.graph))}


def _edited(stage: Any, inputs: list[tf.data.Dataset], edit: Edit, has_same_inputs: bool) -> Any:
    with device_of(stage):
        if (new := edit(stage, inputs)) is not None:
            return new
        return stage if has_same_inputs else remade(stage, inputs)
