"""Reads what the stages in a run's folder were trained on, and removes the weights of old ones."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from absl import logging

from orbitlite._base.errors import CheckpointError
from orbitlite._base.types import Json, Strategy
from orbitlite._input.errors import DataChanged
from orbitlite._input.feed import Feed
from orbitlite._input.resuming import position_in
from orbitlite._placement.workers import workers_of
from orbitlite.checkpoint import CheckpointManager
from orbitlite.checkpoint._errors import restoring_state
from orbitlite.checkpoint._folder import RunFolder
from orbitlite.checkpoint._loading import CheckpointFinder, saved_states
from orbitlite.checkpoint._manifest import VocabularyRecord
from orbitlite.checkpoint._migrate import upgrade_state


class SavedStage(NamedTuple):
    """What the newest checkpoint of a stage says, also about the data of the present call."""

    number: int
    folder: RunFolder
    step: int
    config: Mapping[str, Json]
    vocabularies: list[VocabularyRecord]
    has_weights: bool
    epoch: int  # The first that is not complete.
    has_stopped: bool  # Whether a callback ended it.
    has_run_out: bool  # Whether its data ended before its epochs did.
    input: Mapping[str, Json] | None  # The input's state. `callbacks.Resume` once saved none.
    split: Json  # A hash of its training and validation rows together, if they were arrays.
    change: DataChanged | None  # How the present data differs from the stage's, if it does.

    @property
    def path(self) -> str:
        return self.folder.path(self.step)

    @property
    def is_finished(self) -> bool:
        return self.input is None or self.input["is_finished"]

    @property
    def may_have_earlier_data(self) -> bool:
        """Whether an earlier release wrote it. That kept all data in one stage, with no record."""
        return any(used["position"] is None for used in (self.input or {}).get("earlier", ()))


class SavedStages:
    """The stages in `model_dir`, compared with the data of `feed`. All methods are collectives.

    It reads only manifests and input positions.

    Attributes:
        last: The last stage that has a checkpoint, or None.
    """

    def __init__(self, model_dir: str, feed: Feed) -> None:
        self._run, self._feed = RunFolder(model_dir), feed
        lists = feed.workers.exchange(self._run.stage_numbers())
        self._numbers = sorted({number for own in lists for number in own})
        self.last = next(filter(None, map(self._read, reversed(self._numbers))), None)

    def starting_at(self, first: int) -> Iterator[SavedStage]:
        """Yields the stages that have a checkpoint, from the one numbered `first` on."""
        if self.last is not None and first <= self.last.number:
            numbers = (n for n in self._numbers if first <= n < self.last.number)
            yield from filter(None, map(self._read, numbers))
            yield self.last

    def _read(self, number: int) -> SavedStage | None:
        feed, folder = self._feed, self._run.stage(number)
        finder = CheckpointFinder(feed.workers, needs=lambda _: set())
        if (checkpoint := finder.newest(folder)) is None:
            return None
        manifest, states = checkpoint.manifest, saved_states(checkpoint, feed.workers)
        with restoring_state(checkpoint.path, "`input`"):
            epochs, state, mismatch = states.get("epochs") or states.get("fit") or {}, None, None
            if "input" in states:
                state = upgrade_state(feed, states["input"], states, is_final=bool(manifest.final))
                mismatch = feed.mismatch_with(position_in(state))
            return SavedStage(
                number=number,
                folder=folder,
                step=manifest.step,
                config=manifest.config or {},
                vocabularies=manifest.vocabularies,
                has_weights=bool(manifest.variables),
                epoch=int(epochs.get("epoch", 0)),
                has_stopped=manifest.final == "stopped",
                has_run_out=bool(epochs.get("has_run_out")),
                input=state,
                split=states.get("split"),
                change=mismatch if isinstance(mismatch, DataChanged) else None,
            )


def remove_weights(stage: SavedStage, strategy: Strategy) -> None:
    """Replaces a stage's checkpoints with a tiny one that only says which data it was trained on.

    A stage in which `keep_best` has ranked checkpoints is left alone. A collective.
    """
    if any(workers_of(strategy).exchange(any(stage.folder.metrics().values()))):
        return
    states = {"input": stage.input, "epochs": {"epoch": stage.epoch}, "split": stage.split}
    record = {key: Constant(state) for key, state in states.items()}
    folder = stage.folder.directory
    try:
        with CheckpointManager(
            folder, record, max_to_keep=1, config=stage.config, strategy=strategy
        ) as manager:
            manager.save(stage.step, final="finished")
    except CheckpointError as error:  # The present stage is saved, so this must not fail its job.
        logging.warning("The old checkpoints in %s could not be removed. %s", folder, error)


@dataclasses.dataclass
class Constant:
    """A value that checkpoints hold for `SavedStages` to read. A restore leaves it as it is."""

    state: Json = None

    def get_state(self) -> Json:
        return self.state

    def set_state(self, state: Json) -> None:
        pass
