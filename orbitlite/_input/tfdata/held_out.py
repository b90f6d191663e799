"""Gives a job that only evaluates the split that the job which trained has saved.

A shuffle that `take` or `skip` cuts has other seeds in each process, unless the program fixed them.
The evaluating job would then hold out other examples, and score some that were trained on.
"""

from collections.abc import Iterator, Mapping

from orbitlite._base.types import Json
from orbitlite._input.tfdata import epochs, identity, splits, stages, tables
from orbitlite._input.tfdata.bookmarks import Bookmark, bookmark_in
from orbitlite._input.tfdata.stages import kind_of


def adopt_splits(states: Json) -> None:
    """Reseeds, in place, each split in the process of data that a position in `states` was cut of.

    Raises:
        TypeError: If such a position is malformed.
    """
    for saved in _bookmarks_in(states):
        if saved.description is not None and saved.split_seeds:
            _adopt(saved.description, saved.split_seeds)


def _adopt(trained: identity.Description, split_seeds: list[list[int]]) -> None:
    every = splits.all_stages()
    read = {id(each) for stage in every for each in stages.inputs_of(stage)}
    for dataset in (stage for stage in every if id(stage) not in read):
        shuffles = [stage for stage in splits.before_cuts(dataset) if kind_of(stage) == "Shuffle"]
        changes = {
            id(shuffle): {"seed": tuple(seeds), **epochs.ALIKE_EACH_PASS}
            for shuffle, seeds in zip(shuffles, split_seeds, strict=False)
            if epochs.changes_each_pass(shuffle) or stages.seeds_of(shuffle) != tuple(seeds)
        }
        # A job that trains has a split of its own, and may only be loading a teacher.
        if not changes or any(hasattr(stage, "orbitlite_is_trained_on") for stage in shuffles):
            continue
        own = identity.describe(dataset, tables.tables_in(dataset), is_share=False)
        if identity.have_one_source(trained, own) and trained["stages"][:1] == own["stages"][:1]:
            splits.change_in_place([s for s in shuffles if id(s) in changes], changes)


def _bookmarks_in(state: Json) -> Iterator[Bookmark]:
    if isinstance(state, Mapping) and (bookmark := bookmark_in(state)):
        yield bookmark
    elif isinstance(state, Mapping | list | tuple):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from _bookmarks_in(part)
