"""Finds a checkpoint that is intact on every worker, checks that it fits, and then loads it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf
from absl import logging

from orbitlite._base import host_state, regions
from orbitlite._base.host_state import Stateful
from orbitlite._compat.variables import has_nan
from orbitlite._placement.workers import Workers
from orbitlite._variables.layouts import layout_of
from orbitlite.checkpoint import _format, _matching, _migrate, _reading
from orbitlite.checkpoint._contents import Contents
from orbitlite.checkpoint._errors import (
    Damaged,
    Gone,
    Mismatch,
    listed,
    taking_state,
    together,
    writing_to,
)
from orbitlite.checkpoint._folder import Folder
from orbitlite.checkpoint._manifest import Manifest, Piece, VariableRecord, WorkerRecord, bundle_of
from orbitlite.checkpoint._mending import OwnWeights, verify_frozen
from orbitlite.checkpoint._reading import Reading

# Returns the bundles of a checkpoint that this worker is going to read.
Needs = Callable[[Manifest], set[str]]
# How often to look again when a run's own job removes its checkpoints faster than they are read.
ATTEMPTS = 10
# What becomes of a captured variable that was saved with NaN, by whether the resume is exact.
_OF_NAN = {
    True: "It is restored as it was. If a bad batch has spoilt it, assign it after the restore, "
    "or let it keep its first value with `TrainerOptions(exact_resume=False)`.",
    False: "It keeps its present value.",
}


def everything(manifest: Manifest) -> set[str]:
    """Returns all bundles of a checkpoint."""
    return set(map(bundle_of, manifest.files))


def needs_of(contents: Contents, manifest: Manifest) -> set[str]:
    """Returns the bundles that this worker reads in a restore: not the shards of other workers."""
    variables = contents.catalogue().variables if contents.workers.count > 1 else {}
    own = manifest.part_of(contents.workers.index)
    return {own.bundle, *bundles_for(manifest.variables, variables)}


def bundles_for(
    saved: Mapping[str, VariableRecord], variables: Mapping[str, tf.Variable]
) -> set[str]:
    """Returns the bundles that hold the pieces of `pieces_for`."""
    return {piece.bundle for _, piece in pieces_for(saved, variables)}


def pieces_for(
    saved: Mapping[str, VariableRecord], variables: Mapping[str, tf.Variable]
) -> Iterator[tuple[VariableRecord, Piece]]:
    """Yields the saved pieces that this process needs: all, for a variable not in `variables`."""
    for path, stored in saved.items():
        variable = variables.get(path)
        is_known = variable is not None and variable.shape == stored.shape
        held = layout_of(variable).regions() if is_known else [regions.WHOLE]
        for piece in stored.pieces:
            if any(regions.overlap(piece.region, region) is not None for region in held):
                yield stored, piece


def find(path: str, workers: Workers, needs: Needs = everything) -> tuple[str, Manifest]:
    """Returns the checkpoint at `path`, or the newest intact one if `path` is a run's folder."""
    if (found := look_for(path, workers, needs)) is None:
        raise Gone(f"There is no checkpoint at {path}. Name one, or the folder of a run.")
    return found


def look_for(path: str, workers: Workers, needs: Needs) -> tuple[str, Manifest] | None:
    """Returns the checkpoint at `path` or a run's newest, or None if `path` is neither."""
    path = path.rstrip("/") or path
    if found := newest_sound(Folder(path).last_stage(), workers, needs, sets_aside=False):
        return found
    is_there = any(workers.exchange(_format.exists(path)))
    return (path, verified(path, workers, needs)) if is_there else None


def verified(path: str, workers: Workers, needs: Needs, own: OwnWeights | None = None) -> Manifest:
    """Returns a checkpoint's manifest, after checking the files that each worker needs."""
    with together(workers):
        if not _format.exists(path):
            remedy = "If `tf.train.Checkpoint` wrote it, restore it with that."
            if (step := Folder(path).newest()) is not None:
                remedy = f"It is a run's folder. Name one in it, such as {Folder(path).path(step)}."
            raise Gone(f"There is no checkpoint at {path}. {remedy}")
        manifest = _format.read_manifest(path)
    needed = needs(manifest)  # It may build a Trainer, which all workers must do in step.
    shared = set(filter(_format.is_shared, needed))
    with together(workers):
        _reading.verify(path, manifest, needed - shared)
    if len(set(workers.exchange(manifest.bundle))) > 1:
        raise Damaged(f"{path} is not from the same save on all workers.")
    verify_frozen(path, manifest, shared, workers, own)
    return manifest


def newest_sound(
    folder: Folder,
    workers: Workers,
    needs: Needs,
    own: OwnWeights | None = None,
    *,
    sets_aside: bool,
) -> tuple[str, Manifest] | None:
    """Returns the newest checkpoint that every worker can read, or None if none was ever saved.

    With `sets_aside`, this worker moves the newer, damaged ones of its `folder` out of the way.
    """
    surveys = workers.exchange(folder.survey())
    for _ in range(ATTEMPTS):
        # Workers with a folder each may have been killed when only some had committed.
        steps = {step for whole, _ in surveys for step in whole}
        steps -= {step for _, unfinished in surveys for step in unfinished}
        faults: dict[int, str] = {}
        for step in sorted(steps, reverse=True):
            try:
                manifest = verified(folder.path(step), workers, needs, own)
            except (Damaged, Gone) as error:
                faults[step] = str(error)
                continue
            # Only now: were all set aside, the next start would find nothing and begin afresh.
            with together(workers), writing_to(folder.directory):
                for bad, fault in faults.items():
                    logging.warning("%s Falling back to ckpt-%d.", fault, step)
                    if sets_aside and _format.exists(folder.path(bad)):
                        folder.set_aside(bad, "It cannot be restored.")
            return folder.path(step), manifest
        if not faults:
            return None
        before, surveys = surveys, workers.exchange(folder.survey())
        if surveys == before:  # Else its job has moved on.
            raise Damaged(
                f"No checkpoint in {folder.directory} can be restored. "
                f"{listed([*faults.values()], ' ')} "
                "Repair one from a copy, or remove them all to start afresh."
            )
    raise outpaced(folder)


def outpaced(folder: Folder) -> Gone:
    """Returns the error for a reader whose checkpoint was removed `ATTEMPTS` times in a row."""
    return Gone(
        f"{ATTEMPTS} times in a row, a checkpoint in {folder.directory} was removed while it was "
        "being read. Have the job that trains there keep more, or save less often."
    )


def load(path: str, manifest: Manifest, contents: Contents, *, ignores_others: bool) -> None:
    """Loads a verified checkpoint. If it does not fit `contents`, nothing changes.

    With `ignores_others`, saved entries that `contents` lacks altogether are no fault.
    """
    workers = contents.workers
    part = manifest.part_of(workers.index)
    with taking_state(path, "The Trainer"):
        contents.prepare_trainers(part.objects)
    contents.build_optimizers(_trained_by(manifest, contents))
    catalogue = contents.catalogue()
    saved = _migrate.upgrade_variables(manifest, catalogue.described).variables
    saved_objects = list(part.objects)
    if ignores_others:
        saved = contents.owned(saved)
        saved_objects = [key for key in saved_objects if key in contents.objects]
    match = _matching.match(catalogue.described, saved)
    faults = [
        *match.faults,
        *(f"`{key}` is not in it" for key in contents.objects if key not in saved_objects),
        *(f"`{key}` is only in it" for key in saved_objects if key not in contents.objects),
    ]
    match.unsure |= _migrate.ambiguous_weights(manifest, catalogue.described, catalogue.variables)
    if not contents.is_exact:
        match.unsure = {
            p: old for p, old in match.unsure.items() if catalogue.described[p].role != "captured"
        }
    with together(workers):
        if match.unsure:
            raise _matching.ambiguity_error(path, catalogue.described, match.unsure)
        if faults:
            raise Mismatch(
                f"The checkpoint {path} does not fit: {listed(faults, '; ')}. Nothing was loaded. "
                "Build the models as they were in that run, or use a new folder. "
                "`orbitlite.warm_start` loads a model's weights alone."
            )
    match.warn(path)

    targets = {theirs: catalogue.variables[ours] for ours, theirs in match.pairs.items()}
    reading = Reading(path, manifest, pieces_for({name: saved[name] for name in targets}, targets))
    with together(workers):
        states = _read_states(path, part, contents, reading)
    _set_states(path, states)
    with together(workers):
        for ours, theirs in match.pairs.items():  # One at a time, to need little memory.
            variable, read = catalogue.variables[ours], reading.reader(saved[theirs])
            may_be_nan = saved[theirs].role == "captured" and theirs in manifest.infinite
            if may_be_nan and any(map(has_nan, read(layout_of(variable).regions()))):
                logging.warning("`%s` holds NaN in %s. %s", ours, path, _OF_NAN[contents.is_exact])
                if not contents.is_exact:
                    continue
            layout_of(variable).fill(read)
    catalogue.refresh(match.pairs)


def _trained_by(manifest: Manifest, contents: Contents) -> dict[str, list[str]]:
    """Returns the weights that each saved optimizer was built for, by their current paths."""
    if not manifest.trained_by:
        return {}
    catalogue = contents.catalogue()
    manifest = _migrate.upgrade_variables(manifest, catalogue.described)
    here = {p: own for p, saved in manifest.variables.items() if (own := catalogue.find(p, saved))}
    return {
        name: [here[path] for path in paths]
        for name, paths in manifest.trained_by.items()
        if here.keys() >= set(paths)
    }


def _read_states(
    path: str, part: WorkerRecord, contents: Contents, reading: Reading
) -> list[tuple[str, Stateful, object]]:
    read = functools.partial(reading.tensor, part.bundle)
    found = [(key, value, part.objects[key]) for key, value in contents.objects.items()]
    for key, value in contents.tracked.items():
        if key in part.tracked:
            found.append((key, value, part.tracked[key]))
        else:
            logging.info("%s has no state for %s, which starts afresh.", path, key)
    return [(key, value, host_state.decode(state, read)) for key, value, state in found]


def _set_states(path: str, states: list[tuple[str, Stateful, object]]) -> None:
    """Calls `set_state` on each object. If one raises, the others get their old state back."""
    by_key = {key: state for key, _, state in states}
    with contextlib.ExitStack() as undo:
        for key, value, state in states:
            before = value.get_state()
            with taking_state(path, f"`{key}`"):
                value.set_state(_migrate.upgrade_state(value, state, by_key))
            undo.callback(value.set_state, before)
        undo.pop_all()
