"""Finds a checkpoint that is intact on every worker, checks that it fits, and then loads it."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator

from absl import logging

from orbitlite._base import host_state
from orbitlite._base.types import Json
from orbitlite._input.tfdata import held_out
from orbitlite._placement.workers import Workers
from orbitlite._variables.layouts import layout_of
from orbitlite._variables.queries import has_nan
from orbitlite.checkpoint import _errors, _format, _matching, _migrate
from orbitlite.checkpoint._contents import Contents
from orbitlite.checkpoint._errors import Damaged, Gone, Mismatch, listed, restoring_state, together
from orbitlite.checkpoint._folder import RunFolder
from orbitlite.checkpoint._frozen import ProgramWeights, verify_frozen
from orbitlite.checkpoint._manifest import Manifest, bundle_of
from orbitlite.checkpoint._reading import CheckpointReader, pieces_for
from orbitlite.checkpoint._saveable import is_trainer

# How often to look again when a run's own job removes its checkpoints faster than they are read.
ATTEMPTS = 10
_POLL_SECONDS = 1.0
# What becomes of a captured variable that was saved with NaN, by whether the resume is exact.
_OF_NAN = {
    True: "It is restored as it was. If a bad batch has spoilt it, assign it after the restore, "
    "or let it keep its first value with `TrainerOptions(exact_resume=False)`.",
    False: "It keeps its present value.",
}


@dataclasses.dataclass
class CheckpointFinder:
    """Finds and verifies checkpoints. All workers must make the same calls in the same order."""

    workers: Workers = dataclasses.field(default_factory=Workers)
    # Returns the bundles of a manifest that this worker will read. By default, all.
    needs: Callable[[Manifest], set[str]] = lambda manifest: {*map(bundle_of, manifest.files)}
    own: ProgramWeights | None = None  # Stands in for frozen weights whose files are damaged.

    def find(self, path: str) -> CheckpointReader:
        """Opens the checkpoint at `path`, or the newest intact one if `path` is a run's folder."""
        if (found := self.look_for(path)) is None:
            raise Gone(f"There is no checkpoint at {path}. Name one, or the folder of a run.")
        return found

    def look_for(self, path: str) -> CheckpointReader | None:
        """Opens the checkpoint at `path`, or a run folder's newest. None if there is neither."""
        path = path.rstrip("/") or path
        if found := self.newest(RunFolder(path).last_stage()):
            return found
        return self.verified(path) if any(self.workers.exchange(_format.exists(path))) else None

    def verified(self, path: str) -> CheckpointReader:
        """Opens the checkpoint at `path`, and verifies the checksums of the files to be read."""
        with together(self.workers):
            if not _format.exists(path):
                remedy = "If `tf.train.Checkpoint` wrote it, restore it with that."
                if (step := (folder := RunFolder(path)).newest()) is not None:
                    remedy = f"It is a run's folder. Name one in it, such as {folder.path(step)}."
                raise Gone(f"There is no checkpoint at {path}. {remedy}")
            checkpoint = CheckpointReader(path)
        needed = self.needs(checkpoint.manifest)  # It may build a Trainer, which is a collective.
        shared = set(filter(_format.is_shared, needed))
        with together(self.workers):
            checkpoint.verify(needed - shared)
        if len(set(self.workers.exchange(checkpoint.manifest.bundle))) > 1:
            raise Damaged(f"{path} is not from the same save on all workers.")
        verify_frozen(checkpoint, shared, self.workers, self.own)
        return checkpoint

    def newest(self, folder: RunFolder, *, sets_aside: bool = False) -> CheckpointReader | None:
        """Opens the newest checkpoint that every worker can read, or returns None if there is none.

        With `sets_aside`, this worker moves any newer, damaged checkpoints to `set-aside/`.
        """
        surveys = self.workers.exchange(folder.survey())
        for _ in range(ATTEMPTS):
            # Workers with a folder each may have been killed when only some had committed.
            steps = {step for whole, _ in surveys for step in whole}
            steps -= {step for _, unfinished in surveys for step in unfinished}
            faults: dict[int, str] = {}
            for step in sorted(steps, reverse=True):
                try:
                    checkpoint = self.verified(folder.path(step))
                except (Damaged, Gone) as error:
                    faults[step] = str(error)
                    continue
                # Only now: were all set aside, the next start would find nothing and begin afresh.
                with together(self.workers), _errors.writing_to(folder.directory):
                    for bad, fault in faults.items():
                        logging.warning("%s Falling back to ckpt-%d.", fault, step)
                        if sets_aside and _format.exists(folder.path(bad)):
                            folder.set_aside(bad, "It cannot be restored.")
                return checkpoint
            if not faults:
                return None
            before, surveys = surveys, self.workers.exchange(folder.survey())
            if surveys == before:  # Else its job has moved on.
                raise Damaged(
                    f"No checkpoint in {folder.directory} can be restored. "
                    f"{listed([*faults.values()], ' ')} "
                    "Repair one from a copy, or remove them all to start afresh."
                )
        raise overtaken_error(folder)

    def saves(
        self,
        get_folder: Callable[[], RunFolder],
        timeout: float | None,
        timeout_fn: Callable[[], bool] | None,
    ) -> Iterator[str]:
        """Polls the folder that `get_folder` returns, and yields an id for each new checkpoint.

        Ends after `timeout` seconds without one, unless `timeout_fn` is given and returns False.
        """
        seen, start, has_said = None, time.monotonic(), False
        while True:
            left = math.inf if timeout is None else start + timeout - time.monotonic()
            newest, left = self.workers.exchange([(folder := get_folder()).newest_save(), left])[0]
            if newest not in (None, seen):
                yield newest
                seen, start, has_said = newest, time.monotonic(), False
            elif left > 0:
                if not has_said:
                    limit, has_said = "" if timeout is None else f" up to {timeout:g} s", True
                    logging.info("Waiting%s for a new checkpoint in %s.", limit, folder.directory)
                time.sleep(min(left, _POLL_SECONDS))
            elif timeout_fn is None or self.workers.exchange(bool(timeout_fn()))[0]:
                logging.info("No new checkpoint came within %g s.", timeout)
                return
            else:
                start = time.monotonic()


def needs_of(contents: Contents, manifest: Manifest) -> set[str]:
    """Returns the tensor bundles that this worker must read to restore, without others' shards."""
    variables = contents.variable_index().variables if contents.workers.count > 1 else {}
    own = manifest.part_of(contents.workers.index)
    return {own.bundle, *(piece.bundle for _, piece in pieces_for(manifest.variables, variables))}


def saved_states(checkpoint: CheckpointReader, workers: Workers) -> dict[str, Json]:
    """Returns, by key, the states of this worker's objects, with None for tensors and arrays.

    Only an input's arrays are read, since its `check` may need them.
    """
    part = checkpoint.manifest.part_of(workers.index)
    read = functools.partial(checkpoint.tensor, part.bundle)
    with together(workers):
        return {
            key: host_state.decode(state, read, arrays=key == "input", tensors=False)
            for key, state in (part.tracked | part.objects).items()
        }


def overtaken_error(folder: RunFolder) -> Gone:
    return Gone(
        f"{ATTEMPTS} times in a row, a checkpoint in {folder.directory} was removed while it was "
        "being read. Have the job that trains there keep more, or save less often."
    )


def load(checkpoint: CheckpointReader, contents: Contents, *, ignores_others: bool) -> None:
    """Restores `contents` from a verified checkpoint, or raises Mismatch and changes nothing.

    With `ignores_others`, the checkpoint may have extra objects, such as an optimizer.
    """
    path, manifest, workers = checkpoint.path, checkpoint.manifest, contents.workers
    part = manifest.part_of(workers.index)
    if manifest.vocabularies:
        with together(workers):
            contents.vocabularies.check(path, manifest.vocabularies)
    with restoring_state(path, "The Trainer"):
        for key, entry in contents.objects.items():
            if key in part.objects and is_trainer(entry):  # It may have to create variables.
                entry.prepare_to_restore(part.objects[key])
    contents.build_optimizers(_trained_by(manifest, contents))
    index = contents.variable_index()
    saved = _migrate.upgrade_variables(manifest, index.records).variables
    saved = contents.owned(saved) if ignores_others else saved
    match = _matching.match(_migrate.recorded_variables(manifest, index.records), saved)
    lacking = [f"`{key}` is not in it" for key in contents.objects if key not in part.objects]
    faults = match.faults + lacking
    if not ignores_others:
        faults += [f"`{key}` is only in it" for key in part.objects if key not in contents.objects]
    by_position = _migrate.ambiguous_weights(manifest, index.records, index.variables)
    ambiguous = match.ambiguous | by_position
    if not contents.is_exact:
        ambiguous = {p: old for p, old in ambiguous.items() if index.records[p].role != "captured"}
    with together(workers):
        if ambiguous:
            raise _matching.ambiguity_error(path, index.records, ambiguous)
        if faults:
            raise Mismatch(
                f"The checkpoint {path} does not fit: {listed(faults, '; ')}. Nothing was loaded. "
                "Build the models as they were in that run, or use a new folder. "
                "`orbitlite.warm_start` loads a model's weights alone."
            )
    match.warn(path)

    targets = {theirs: index.variables[ours] for ours, theirs in match.pairs.items()}
    checkpoint.expect({name: saved[name] for name in targets}, targets)
    if ignores_others:  # A job that only evaluates must hold out what the training did.
        states = saved_states(checkpoint, workers)
        with restoring_state(path, "The training input"):
            held_out.adopt_splits(states)
    _restore_host_state(checkpoint, contents)
    with together(workers):
        for ours, theirs in match.pairs.items():  # One at a time, to need little memory.
            variable = index.variables[ours]
            read = checkpoint.reader(saved[theirs], index.records[ours].dtype)
            may_be_nan = saved[theirs].role == "captured" and theirs in manifest.infinite
            if may_be_nan and any(map(has_nan, read(layout_of(variable).regions()))):
                logging.warning("`%s` holds NaN in %s. %s", ours, path, _OF_NAN[contents.is_exact])
                if not contents.is_exact:
                    continue
            layout_of(variable).fill(read)
    index.refresh(match.pairs)
    contents.vocabularies.restore_bins(manifest.vocabularies)
    with restoring_state(path, "The Trainer"):
        for trainer in contents.trainers.values():
            trainer.checkpointed_captures().finish_restore(restores_nan=contents.is_exact)


def _trained_by(manifest: Manifest, contents: Contents) -> dict[str, list[str]]:
    if not manifest.trained_by:
        return {}
    index = contents.variable_index()
    manifest = _migrate.upgrade_variables(manifest, index.records)
    here = {p: own for p, saved in manifest.variables.items() if (own := index.find(p, saved))}
    return {
        name: [here[path] for path in paths]
        for name, paths in manifest.trained_by.items()
        if here.keys() >= set(paths)
    }


def _restore_host_state(checkpoint: CheckpointReader, contents: Contents) -> None:
    """Calls `set_state` on each saved object. If one raises, the earlier ones are rolled back."""
    part = checkpoint.manifest.part_of(contents.workers.index)
    read = functools.partial(checkpoint.tensor, part.bundle)
    found = [(key, value, part.objects[key]) for key, value in contents.objects.items()]
    for key, value in contents.tracked.items():
        if key in part.tracked:
            found.append((key, value, part.tracked[key]))
        else:
            logging.info("%s has no state for %s, which starts afresh.", checkpoint.path, key)
    with together(contents.workers):
        found = [(key, value, host_state.decode(state, read)) for key, value, state in found]
    by_key, is_final = {key: state for key, _, state in found}, bool(checkpoint.manifest.final)
    with contextlib.ExitStack() as undo:
        for key, value, state in found:
            before = value.get_state()
            with restoring_state(checkpoint.path, f"`{key}`"):
                value.set_state(_migrate.upgrade_state(value, state, by_key, is_final))
            undo.callback(value.set_state, before)
        undo.pop_all()
