"""Keeps apart the training, validation and test sets that a program cuts from one shuffle.

They are disjoint only if all of them see the same order. The program may give some of them to other
code, such as Keras's own `evaluate`. So the stages before such a cut are changed in place, in the
user's own objects, and with them every dataset in the process that reads them.
"""

import gc
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base import seeds
from orbitlite._input.tfdata import epochs, stages
from orbitlite._input.tfdata.stages import argument_of, kind_of

_CUTS = ("Take", "Skip", "Shard", "Filter")


def before_cuts(dataset: tf.data.Dataset, cuts: Collection[str] = _CUTS) -> list[Any]:
    """Returns the stages whose order may decide which elements a cut keeps, inputs first."""
    every = stages.walk(dataset)
    before = set(map(id, stages.read_once_by([s for s in every if kind_of(s) in cuts])))
    return [stage for stage in every if id(stage) in before]


def deciding(dataset: tf.data.Dataset, cuts: Collection[str] = _CUTS) -> list[Any]:
    """Returns the stages before a cut that are alike in each pass: they decide what it keeps."""
    return [stage for stage in before_cuts(dataset, cuts) if not epochs.changes_each_pass(stage)]


def freeze(dataset: tf.data.Dataset) -> None:
    """Gives one order for all passes to each shuffle that `take` and `skip` cut into several sets.

    `dataset` is one of those sets. An unseeded shuffle gets the same seed in every process, so that
    other workers and a separate evaluation job get the same sets.
    """
    if not (moving := [*filter(epochs.changes_each_pass, before_cuts(dataset, ("Take", "Skip")))]):
        return
    readers = _readers_of(moving)
    if not (split := [stage for stage in moving if _is_split(stage, readers)]):
        return
    changes = {}
    for stage in split:
        fixed: dict[str, Any] = dict(epochs.ALIKE_EACH_PASS)
        if not any(stages.seeds_of(stage)):
            fixed["seed"] = seeds.repeatable_seed(), len(stages.walk(stage))
        changes[id(stage)], stage.orbitlite_is_frozen = fixed, True
    change_in_place(split, changes)
    logging.info(
        "`take` and `skip` cut several datasets from one shuffle. So that they stay disjoint, it "
        "keeps one order, as with `reshuffle_each_iteration=False`."
    )


def reshuffled(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns `dataset` with a new shuffle after its cut, in place of the one that was frozen.

    That is only done if the cut follows the shuffle directly, as the elements of a later stage may
    be too large for such a buffer.
    """
    every = stages.walk(dataset)
    cuts = [stage for stage in every if kind_of(stage) in ("Take", "Skip")]
    inner = {id(stages.inputs_of(cut)[0]) for cut in cuts}
    # The program shuffles its set again itself, or a cache would freeze the new order too.
    later = (s for s in every if kind_of(s) == "Cache" or epochs.changes_each_pass(s))
    served = set(map(id, stages.walk(*later)))
    last = {id(cut) for cut in cuts} - inner - served

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        shuffle = stage
        while kind_of(shuffle) in ("Take", "Skip"):
            (shuffle,) = stages.inputs_of(shuffle)
        is_frozen = kind_of(shuffle) == "Shuffle" and hasattr(shuffle, "orbitlite_is_frozen")
        if id(stage) not in last or not is_frozen:
            return None
        return stages.remade(stage, inputs).shuffle(argument_of(shuffle, "buffer_size"))

    return stages.rebuild(dataset, edit)


def change_in_place(changed: Sequence[Any], arguments: Mapping[int, Mapping[str, Any]]) -> None:
    """Remakes the stages `changed` with the `arguments` for their ids, for all who read them."""

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        given = arguments.get(id(stage))
        return None if given is None else stages.remade(stage, inputs, **given)

    if changed:
        stages.rebuild_in_place(_readers_of(changed), edit)


def _is_split(shuffle: Any, readers: Sequence[Any]) -> bool:
    """Whether one of `readers` takes from `shuffle` and another, beside it, skips some of it."""

    def cuts(kind: str) -> list[Any]:
        found = (stage for stage in readers if kind_of(stage) == kind)
        return [
            cut for cut in found if any(stage is shuffle for stage in stages.read_once_by([cut]))
        ]

    def reads(one: Any, other: Any) -> bool:
        return any(stage is other for stage in stages.walk(one))

    pairs = itertools.product(cuts("Take"), cuts("Skip"))
    return any(not (reads(take, skip) or reads(skip, take)) for take, skip in pairs)


def all_stages() -> list[Any]:
    """Returns the stages of all datasets in the process, with inputs before their readers."""
    kinds, unseen = set[type](), [tf.data.Dataset]
    while unseen:  # Unlike `isinstance`, comparing types runs no code of a proxy or lazy module.
        kinds.add(kind := unseen.pop())
        unseen += kind.__subclasses__()
    live = (each for each in gc.get_objects() if type(each) in kinds)
    return stages.walk(*filter(stages.is_eager, live))


def _readers_of(sources: Sequence[Any]) -> list[Any]:
    """Returns `sources` and all datasets in the process that read them. They do not know those."""
    found = {id(source): source for source in sources}
    for stage in all_stages():
        if any(id(each) in found for each in stages.inputs_of(stage)):
            found[id(stage)] = stage
    return list(found.values())
