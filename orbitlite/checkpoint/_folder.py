"""A run's folder: listing its checkpoints, and pruning them."""

import contextlib
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Set
from typing import Literal, NamedTuple

from absl import logging

from orbitlite._base import direction, files
from orbitlite._base.checks import check_count
from orbitlite._base.errors import CheckpointError
from orbitlite.checkpoint import _format
from orbitlite.checkpoint._errors import CannotRead, reading_from
from orbitlite.checkpoint._format import ASIDE, FROZEN, MANIFEST
from orbitlite.checkpoint._manifest import Manifest, bundle_of

# Ends the name under which a step is saved while a link has its own.
_BESIDE_A_LINK = ".replacement"


@dataclasses.dataclass
class Retention:
    """Keeps the last `max_to_keep` checkpoints, and the `keep_best` best by `best_metric`.

    While `higher_is_better` is None, no checkpoint is the best, and all with a score are kept.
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
        is_ranked = self.higher_is_better is not None
        for_score = self.best(metrics) if is_ranked else self._scores(metrics)
        return {*sorted(metrics)[-(self.max_to_keep or 0) :], *for_score}

    def best(self, metrics: Mapping[int, Mapping[str, float]]) -> list[int]:
        """Returns the `keep_best` best steps, best first. In a tie, the earlier step wins."""
        if self.higher_is_better is None:
            return []
        sign, scores = -1 if self.higher_is_better else 1, self._scores(metrics)
        return sorted(scores, key=lambda step: (sign * scores[step], step))[: self.keep_best]

    def _scores(self, metrics: Mapping[int, Mapping[str, float]]) -> dict[int, float]:
        name = self.best_metric or ""
        scores = {step: direction.look_up(name, of, math.nan) for step, of in metrics.items()}
        return {step: score for step, score in scores.items() if math.isfinite(score)}


class _Summary(NamedTuple):
    # `unfinished` is what a killed job has left, and `other` holds only the user's files.
    kind: Literal["own", "link", "unreadable", "unfinished", "other"]
    bundle: str = ""
    metrics: Mapping[str, float] = {}
    shared: frozenset[str] = frozenset()  # The names of the frozen files that it uses.


class RunFolder:
    """A run's folder. Its checkpoints are listed from the names in it: there is no index.

    A checkpoint that is a link belongs to another run. It can be restored, and is never changed.

    Only the job that trains changes the checkpoints. So that job caches what it has read of each,
    and a save costs the same however many are kept.
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._remembered: dict[int, _Summary] | None = None

    def path(self, step: int) -> str:
        return os.path.join(self.directory, f"ckpt-{step}")

    def stage(self, number: int) -> "RunFolder":
        """Returns the folder of a training stage, such as fine-tuning. Stage 1 uses this folder."""
        return RunFolder(os.path.join(self.directory, f"stage-{number}")) if number > 1 else self

    def stage_numbers(self) -> list[int]:
        """Returns the numbers of the `fit` stages in order, even of any without a checkpoint."""
        with reading_from(self.directory):
            names = files.names_in(self.directory)
        found = (re.fullmatch(r"stage-(\d+)/?", name) for name in names)
        return sorted({1, *(int(match[1]) for match in found if match)})

    def last_stage(self) -> "RunFolder":
        """Returns the folder of the last `fit` stage that has a checkpoint, or else this one."""
        stages = (self.stage(number) for number in reversed(self.stage_numbers()) if number > 1)
        return next((stage for stage in stages if stage.newest() is not None), self)

    def survey(self) -> tuple[list[int], list[int]]:
        """Returns the steps of committed checkpoints, even damaged, and those of partial saves."""
        named = self._named()
        steps = [step for step in named if _format.exists(self.path(step))]
        return steps, sorted({*named}.difference(steps))

    def steps(self) -> list[int]:
        """Returns the steps of the committed checkpoints, oldest first."""
        return self.survey()[0]

    def newest(self, up_to: float = math.inf) -> int | None:
        """Returns the newest checkpoint's step that is at most `up_to`, without a full scan."""
        named = (step for step in reversed(self._named()) if step <= up_to)
        return next((step for step in named if _format.exists(self.path(step))), None)

    def manifest(self, step: int) -> Manifest | None:
        return _readable(self.path(step))

    def own_manifest(self, step: int) -> Manifest | None:
        """Returns a step's manifest, or None if it is unreadable or the checkpoint is a link."""
        return None if files.is_link(self.path(step)) else self.manifest(step)

    def newest_save(self) -> str | None:
        """Returns an id of the newest save, which changes even if a step is saved again."""
        if (step := self.newest()) is None:
            return None
        manifest = self.manifest(step)
        return f"{step} {manifest and manifest.bundle}"

    def metrics(self) -> dict[int, Mapping[str, float]]:
        """Returns each checkpoint's metrics by step, leaving out links and unreadable manifests."""
        return {step: of.metrics for step, of in self._summaries().items() if of.kind == "own"}

    def _named(self) -> list[int]:
        with reading_from(self.directory):
            found = map(_format.step_of, files.names_in(self.directory))
        return sorted(step for step in found if step is not None)

    def _summaries(self) -> dict[int, _Summary]:
        # What was unfinished may be a save that has been committed since.
        known = {s: of for s, of in (self._remembered or {}).items() if of.kind != "unfinished"}
        found = {step: known.get(step) or self._summary(step) for step in self._named()}
        if self._remembered is not None:
            self._remembered = found
        return found

    def _summary(self, step: int) -> _Summary:
        if files.is_link(path := self.path(step)):
            return _Summary("link")
        if manifest := _readable(path):
            shared = frozenset(filter(_format.is_shared, manifest.files))
            return _Summary("own", manifest.bundle, manifest.metrics, shared)
        return _Summary("unreadable" if _format.exists(path) else "unfinished")

    # For the job that trains.

    def open_for_writing(self) -> None:
        """Finishes any `replace_links` that a killed job left undone, and caches the manifests."""
        self.replace_links()
        self._remembered = {}
        self._summaries()

    @contextlib.contextmanager
    def changing(self, step: int) -> Iterator[None]:
        """A context for modifying the checkpoint of `step`, which drops its cache entry on exit."""
        try:
            yield
        finally:
            (self._remembered or {}).pop(step, None)

    def sharing(self, bundles: Set[str]) -> list[int]:
        """Returns the steps of the checkpoints, other than links, that use any frozen `bundles`."""
        summaries = self._summaries().items() if bundles else ()
        return [step for step, of in summaries if not bundles.isdisjoint(map(bundle_of, of.shared))]

    def refuse_links(self) -> None:
        """Raises if a subfolder that this run prunes is a symlink, perhaps into another run."""
        shared = [os.path.join(self.directory, name) for name in (FROZEN, ASIDE)]
        is_stage = re.fullmatch(r"stage-\d+", os.path.basename(self.directory))
        for path in filter(files.is_link, [self.directory] * bool(is_stage) + shared):
            raise CheckpointError(
                f"{path} is a link, through which this run could remove the files of another. "
                "Remove it, and link single checkpoints, which find their frozen weights "
                "themselves. Or put a copy in its place, as with `cp -al`."
            )

    def save_path(self, step: int) -> str:
        """Returns the folder to save `step` in: `ckpt-N`, or a temporary one if that is a link."""
        path = self.path(step)
        # It lists the folder before it asks for the name, since NFS caches a miss.
        is_there = files.local_path(path) and f"ckpt-{step}" in files.names_in(self.directory)
        return path + _BESIDE_A_LINK if is_there and files.is_link(path) else path

    def replace_links(self) -> None:
        """Swaps each symlink `ckpt-N` for the new save of that step, `ckpt-N.replacement`."""
        for name in files.names_in(self.directory):
            step = _format.step_of(name.removesuffix(_BESIDE_A_LINK))
            if step is None or not name.endswith(_BESIDE_A_LINK):
                continue
            if files.is_link(beside := os.path.join(self.directory, name)):  # No save made that.
                files.remove(beside)
            elif not _format.exists(beside):
                _format.remove(beside)
            else:
                if files.is_link(self.path(step)):
                    self.set_aside(step, f"Step {step} is saved again, in the place of a link.")
                files.rename(beside, self.path(step))
                files.sync(self.directory)

    def prune(self, newest: int, retention: Retention) -> None:
        """Removes partial saves and what `retention` drops, and sets aside steps after `newest`."""
        summaries = self._summaries()
        for step, summary in [*summaries.items()]:
            if summary.kind == "unfinished":
                _format.remove(self.path(step))
                summaries[step] = _Summary("other")
            elif summary.kind != "other" and step > newest:
                self.set_aside(step, f"The run has gone back to step {newest}.")
                summaries.pop(step, None)
        metrics = {step: of.metrics for step, of in summaries.items() if of.kind == "own"}
        if newest in metrics:
            _format.write_pointer(self.directory, f"ckpt-{newest}/{summaries[newest].bundle}")
        for step in sorted(metrics.keys() - retention.kept(metrics)):
            # It goes only if it is still what it was: someone may have damaged or replaced it.
            if (now := self._summary(step)).bundle == summaries[step].bundle:
                _format.remove(self.path(step))
                now = _Summary("other")
            summaries[step] = now
        self._prune_frozen([*summaries.values()])

    def _prune_frozen(self, checkpoints: list[_Summary]) -> None:
        """Removes the frozen weights that no checkpoint in the folder needs, even a renamed one."""
        store = os.path.join(self.directory, FROZEN)
        # There is no telling what an unreadable one will need, once it is repaired.
        if files.is_link(store) or any(summary.kind == "unreadable" for summary in checkpoints):
            return
        unused = {f"{FROZEN}/{name}" for name in _format.save_files(files.names_in(store))}
        unused.difference_update(*(summary.shared for summary in checkpoints))
        for path in self._other_checkpoints() if unused else ():
            if manifest := _readable(path):
                unused -= manifest.files.keys()
            if not unused:
                return
        for name in unused:
            files.remove(os.path.join(self.directory, name))

    def _other_checkpoints(self) -> Iterator[str]:
        for top in (self.directory, os.path.join(self.directory, ASIDE)):
            for name in files.names_in(top):
                path = os.path.join(top, name)
                if name == MANIFEST:  # The run's folder is itself a copy of a checkpoint.
                    yield top
                is_other = top != self.directory or _format.step_of(name) is None
                with contextlib.suppress(PermissionError):  # As `lost+found` has.
                    if is_other and MANIFEST in files.names_in(path):
                        yield path

    def set_aside(self, step: int, reason: str) -> None:
        """Moves a checkpoint to `set-aside/`, which restores and pruning skip. Logs `reason`."""
        source, aside = self.path(step), os.path.join(self.directory, ASIDE)
        files.make_folder(aside)
        taken = files.names_in(aside)
        name = next(n for i in itertools.count(1) if (n := f"ckpt-{step}.{i}") not in taken)
        with self.changing(step):
            _move(source, target := os.path.join(aside, name))
        logging.warning("%s The files of ckpt-%d are now in %s.", reason, step, target)


def _move(source: str, target: str) -> None:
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
