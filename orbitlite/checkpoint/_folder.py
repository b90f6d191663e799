"""The checkpoints of one run: which there are, and which to keep."""

import contextlib
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping

from absl import logging

from orbitlite._base import files
from orbitlite._base.checks import check_count
from orbitlite.checkpoint import _format
from orbitlite.checkpoint._errors import CannotRead, CheckpointError, reading_from
from orbitlite.checkpoint._format import ASIDE, FROZEN
from orbitlite.checkpoint._manifest import MANIFEST, Manifest

# Ends the name under which a step is saved while a link has its own.
_BESIDE_A_LINK = ".replacement"


@dataclasses.dataclass
class Retention:
    """Keeps the last `max_to_keep` checkpoints, and the `keep_best` best by `best_metric`.

    Attributes:
        higher_is_better: None while that is not known. Until it is assigned, no checkpoint counts
            as the best, and all that have a score are kept.
    """

    max_to_keep: int | None
    keep_best: int
    best_metric: str | None
    higher_is_better: bool | None

    def __post_init__(self) -> None:
        check_count("max_to_keep", self.max_to_keep, or_none="all")
        check_count("keep_best", self.keep_best, 0)
        if bool(self.keep_best) != isinstance(self.best_metric, str):
            raise ValueError(
                f"`keep_best` is {self.keep_best} and `best_metric` is {self.best_metric!r}. Give "
                "both a count and the name of a metric, or neither."
            )

    def kept(self, metrics: Mapping[int, Mapping[str, float]]) -> set[int]:
        """Returns the steps to keep, given the metrics of each."""
        is_ranked = self.higher_is_better is not None
        for_score = self.best(metrics) if is_ranked else self._scores(metrics)
        return {*sorted(metrics)[-(self.max_to_keep or 0) :], *for_score}

    def best(self, metrics: Mapping[int, Mapping[str, float]]) -> list[int]:
        """Returns the best steps, the very best first. Of equal ones, the earlier is better."""
        if self.higher_is_better is None:
            return []
        sign, scores = -1 if self.higher_is_better else 1, self._scores(metrics)
        return sorted(scores, key=lambda step: (sign * scores[step], step))[: self.keep_best]

    def _scores(self, metrics: Mapping[int, Mapping[str, float]]) -> dict[int, float]:
        name = self.best_metric or ""
        scores = {step: values.get(name, math.nan) for step, values in metrics.items()}
        return {step: score for step, score in scores.items() if math.isfinite(score)}


class Folder:
    """A run's folder. What it holds is always read from the names in it: there is no index.

    A checkpoint that is a link belongs to another run. It is restored, and never changed.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._finished: set[int] = set()  # Steps that `tidy` need not look at for leftovers.

    def path(self, step: int) -> str:
        """Returns where that step's checkpoint is, or would be."""
        return os.path.join(self.directory, f"ckpt-{step}")

    def stage(self, number: int) -> "Folder":
        """Returns the folder of a stage of `fit`, counted from 1. The first has this one."""
        return Folder(os.path.join(self.directory, f"stage-{number}")) if number > 1 else self

    def last_stage(self) -> "Folder":
        """Returns the folder of the last stage that has a checkpoint."""
        found = (re.fullmatch(r"stage-(\d+)/?", name) for name in files.names_in(self.directory))
        stages = map(self.stage, sorted((int(match[1]) for match in found if match), reverse=True))
        return next((stage for stage in stages if stage.newest() is not None), self)

    def survey(self) -> tuple[list[int], list[int]]:
        """Returns the steps of the checkpoints, damaged or not, and those of unfinished ones."""
        named = self._named()
        steps = [step for step in named if _format.exists(self.path(step))]
        return steps, sorted({*named}.difference(steps))

    def steps(self) -> list[int]:
        """Returns the steps of the checkpoints, oldest first."""
        return self.survey()[0]

    def newest(self, up_to: float = math.inf) -> int | None:
        """Returns the last of those steps, and looks at no older one."""
        named = (step for step in reversed(self._named()) if step <= up_to)
        return next((step for step in named if _format.exists(self.path(step))), None)

    def manifest(self, step: int) -> Manifest | None:
        """Returns that step's manifest, or None if it has none that can be read."""
        return _readable(self.path(step))

    def own_manifest(self, step: int) -> Manifest | None:
        """Likewise, but None for a link."""
        return None if files.is_link(self.path(step)) else self.manifest(step)

    def newest_save(self) -> str | None:
        """Returns a name that changes with each save, even of the same step."""
        if (step := self.newest()) is None:
            return None
        manifest = self.manifest(step)
        return f"{step} {manifest and manifest.bundle}"

    def metrics(self) -> dict[int, dict[str, float]]:
        """Returns the metrics of each of the run's own checkpoints whose manifest can be read."""
        manifests = {step: self.own_manifest(step) for step in self._named()}
        return {step: manifest.metrics for step, manifest in manifests.items() if manifest}

    def was_used(self) -> bool:
        """Whether a save has ever been completed here."""
        return _format.POINTER in files.names_in(self.directory)

    def has_plain_checkpoints(self) -> bool:
        """Whether `tf.train.Checkpoint` has saved here, as it does for an Orbit program."""
        return any(name.endswith(".index") for name in files.names_in(self.directory))

    def _named(self) -> list[int]:
        with reading_from(self.directory):
            found = map(_format.step_of, files.names_in(self.directory))
        return sorted(step for step in found if step is not None)

    # For the job that trains.

    def refuse_links(self) -> None:
        """Raises if a folder from which this run would remove files may be another run's."""
        shared = [os.path.join(self.directory, name) for name in (FROZEN, ASIDE)]
        is_stage = re.fullmatch(r"stage-\d+", os.path.basename(self.directory))
        for path in filter(files.is_link, [self.directory] * bool(is_stage) + shared):
            raise CheckpointError(
                f"{path} is a link, through which this run could remove the files of another. "
                "Remove it, and link single checkpoints, which find their frozen weights "
                "themselves. Or put a copy in its place, as with `cp -al`."
            )

    def workplace(self, step: int) -> str:
        """Returns where to save that step. `settle` then gives it its name."""
        is_taken = f"ckpt-{step}" in files.links_in(self.directory)
        return self.path(step) + _BESIDE_A_LINK * is_taken

    def settle(self) -> None:
        """Puts a checkpoint that was saved beside a link in its place, also after a kill."""
        for name in files.names_in(self.directory):
            step = _format.step_of(name.removesuffix(_BESIDE_A_LINK))
            if step is None or not name.endswith(_BESIDE_A_LINK):
                continue
            if not _format.exists(beside := os.path.join(self.directory, name)):
                _format.remove(beside)
                continue
            if files.is_link(self.path(step)):
                self.set_aside(step, f"Step {step} is saved again, in the place of a link.")
            files.rename(beside, self.path(step))
            files.sync(self.directory)

    def tidy(self, newest: int, retention: Retention) -> None:
        """Clears away what the checkpoint of step `newest`, which is safe on disk, supersedes."""
        steps: list[int] = []
        manifests: dict[int, Manifest] = {}
        for step in self._named():
            if retention.max_to_keep is None and step in self._finished and step < newest:
                steps.append(step)
            elif (manifest := self.own_manifest(step)) is None and not _format.exists(
                self.path(step)
            ):
                _format.remove(self.path(step))
            elif step > newest:
                self.set_aside(step, f"The run has gone back to step {newest}.")
            else:
                steps.append(step)
                manifests |= {step: manifest} if manifest else {}
        self._finished = set(steps)
        if newest in manifests:
            _format.point(self.directory, f"ckpt-{newest}/{manifests[newest].bundle}")
        if retention.max_to_keep is not None:
            metrics = {step: manifest.metrics for step, manifest in manifests.items()}
            for step in sorted(metrics.keys() - retention.kept(metrics)):
                _format.remove(self.path(step))
                steps.remove(step)
        self._tidy_frozen([self.path(step) for step in reversed(steps)])

    def _tidy_frozen(self, checkpoints: list[str]) -> None:
        """Removes the frozen weights that no checkpoint here needs, even a renamed one."""
        store = os.path.join(self.directory, FROZEN)
        unused = set() if files.is_link(store) else set(_format.of_saves(files.names_in(store)))
        for path in itertools.chain(checkpoints, self._other_checkpoints()):
            if not unused:
                return
            if manifest := _readable(path):
                unused -= {os.path.basename(n) for n in manifest.files if _format.is_shared(n)}
            elif path in checkpoints:  # There is no telling what it will need, once it is repaired.
                return
        for name in unused:
            files.remove(os.path.join(store, name))

    def _other_checkpoints(self) -> Iterator[str]:
        for top in (self.directory, os.path.join(self.directory, ASIDE)):
            for name in files.names_in(top):
                path = os.path.join(top, name)
                is_other = top != self.directory or _format.step_of(name) is None
                with contextlib.suppress(PermissionError):  # As `lost+found` has.
                    if is_other and MANIFEST in files.names_in(path):
                        yield path

    def set_aside(self, step: int, reason: str) -> None:
        """Moves a checkpoint to where no restore finds it and no retention removes it."""
        source, aside = self.path(step), os.path.join(self.directory, ASIDE)
        files.make_folder(aside)
        taken = files.names_in(aside)
        name = next(n for i in itertools.count(1) if (n := f"ckpt-{step}.{i}") not in taken)
        _move(source, target := os.path.join(aside, name))
        logging.warning("%s The files of ckpt-%d are now in %s.", reason, step, target)


def _move(source: str, target: str) -> None:
    """Moves a checkpoint, or a link to one."""
    if (local := files.local_path(source)) is None:  # Object stores cannot rename a folder.
        for file in files.below(source):
            files.make_folder(os.path.dirname(moved := target + file.removeprefix(source)))
            files.rename(file, moved)
        files.remove_tree(source)
    elif os.path.islink(local):  # A relative one would lead elsewhere from its new place.
        os.symlink(os.path.realpath(local), files.local_path(target) or target)
        os.unlink(local)
    else:
        files.rename(source, target)


def _readable(path: str) -> Manifest | None:
    try:
        return _format.read_manifest(path)
    except CannotRead:
        raise
    except CheckpointError:
        return None
