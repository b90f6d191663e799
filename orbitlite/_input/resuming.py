"""The policy for resuming training input that may differ from the input that was saved.

| The saved run | The data now | What happens |
|---|---|---|
| Any | The same | It continues from the saved position |
| Finished | Other examples | They are trained on from their beginning |
| Unfinished | Other examples | An error, or with `restart_input` the data starts at its beginning |
| Any | The same, but its position is lost | Likewise |
| Any | What an earlier call trained on, before other data | That call is not repeated |

The last row lets a script that loops over days be run again. For it, a checkpoint keeps a record of
each earlier dataset: its last position, which identifies it, without any buffered examples.
"""

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf
from absl import logging

from orbitlite._base.errors import CheckpointError
from orbitlite._base.types import Json
from orbitlite._input.errors import DataChanged, InputMismatch, PositionLost
from orbitlite._input.source import InputPosition
from orbitlite._placement.workers import Workers

# The keys that a saved state has beside those of the position.
_OWN_KEYS = ("is_finished", "last_step", "earlier")
IF_SPLIT_ANEW = (
    "If only a random split was drawn anew, training on it leaks held-out rows: give the split a "
    "seed, and use a new folder."
)
_IS_REPEATED = (
    "The run has trained on this data already, and then on other data, so this call takes no step."
)
_IS_PAST = (
    "Training to step %d takes no step, as the run is at step %d, though the data has changed: %s."
)


class CannotResumeInput(CheckpointError, ValueError):
    """Training would repeat or skip examples if it went on from the checkpoint."""


class Verdict(enum.Enum):
    """How the data of a restored run relates to the data that was saved."""

    SAME = enum.auto()  # It continues from the saved position.
    RESTARTED = enum.auto()  # It starts at its beginning, because of `restart_input`.
    NEW = enum.auto()  # It follows a finished run, and starts at its beginning.
    EARLIER = enum.auto()  # The run has moved on from it, so there is nothing to train.


class _Used(NamedTuple):
    """The record of data that a run has trained on."""

    position: InputPosition | None  # None stands for any data that was not recorded.
    is_finished: bool = False
    last_step: int | None = None  # The step that training was to reach, if it had one.


@dataclasses.dataclass
class Replay:
    """How far a restarted script has come through the data that its run trained on before.

    It tells a call that is being repeated from one that returns to earlier data for another pass.
    """

    index: int = 0  # Of the first earlier data that the script may still come with.
    is_at_index: bool = False  # Whether the latest call came with that data.


class ResumableInput(abc.ABC):
    """Training input that a checkpoint saves, and that decides on resume whether it can continue.

    A subclass defines four hooks, and calls `resume` before it reads. Nothing is compared until
    then, or until `review`, so a job that only evaluates or exports never fails for its training
    data. Both are collectives: one worker's mismatch stops or restarts all.

    Attributes:
        restored: The position that a checkpoint gave, until `resume` opens the data there.
        is_finished: Whether training has ended on this data. A subclass clears it at each step.
        workers: The processes that decide together.
    """

    def __init__(self, workers: Workers | None = None) -> None:
        self.restored: InputPosition | None = None
        self.is_finished = False
        self._last_step: int | None = None
        self._earlier: list[_Used] = []
        self._verdict: Verdict | None = None  # Of the latest `review` of `restored`.
        self._was_replaced = False
        self.use_policy(workers or Workers(), Replay(), restart_input=False)

    @abc.abstractmethod
    def current_position(self) -> InputPosition:
        """Returns the position after the last batch that a step has used."""

    @abc.abstractmethod
    def prepare_to_resume(self, position: InputPosition) -> None:
        """Drops any open iterator and adopts saved seeds. It must not fail for other data."""

    @abc.abstractmethod
    def check_position(self, position: InputPosition) -> None:
        """Raises `InputMismatch` if the data cannot continue from `position`. Changes nothing."""

    @abc.abstractmethod
    def move_to(self, position: InputPosition | None) -> None:
        """Opens the data at `position`, or raises `InputMismatch`. None is the data's beginning.

        A call with None may follow one that succeeded, if that one failed on another worker.
        """

    def datasets(self) -> list[tf.data.Dataset]:
        """Returns the `tf.data` pipelines that make the batches, to find their vocabularies."""
        return []

    def use_policy(self, workers: Workers, replay: Replay, *, restart_input: bool) -> None:
        """Sets who decides together, and whether a mismatch restarts the data. Managers call it."""
        self.workers, self._replay, self._restart_input = workers, replay, restart_input

    def get_state(self) -> dict[str, Any]:
        state = {**self._position(), "is_finished": self.is_finished, "last_step": self._last_step}
        return state | {"earlier": [used._asdict() for used in self._earlier]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        present = _parse({**state, "position": position_in(state)})
        earlier = [*map(_parse, state.get("earlier", ()))]
        self.prepare_to_resume(position_in(state))
        self.restored, self.is_finished, self._last_step = present
        self._earlier, self._verdict, self._was_replaced = earlier, None, False

    def review(self, step: int, last_step: int | None) -> Verdict:
        """Decides what training from `step` to `last_step` (None: the data's end) is to do.

        Raises:
            CannotResumeInput: If the data cannot continue, or is new and would get no step.
        """
        if self.restored is None:
            verdict = Verdict.SAME
        elif mismatch := self.mismatch_with(self.restored):
            verdict = self._review_mismatch(mismatch, step, last_step)
        else:
            verdict, replay = Verdict.SAME, self._replay
            replay.index, replay.is_at_index = replay.index + replay.is_at_index, False
        if verdict is not Verdict.EARLIER:
            self._last_step = last_step
        self._verdict = verdict
        return verdict

    def resume(self) -> Verdict:
        """Opens the data at the `restored` position if there is one, or applies the policy.

        Raises:
            CannotResumeInput: If the data cannot continue. The position is kept for later saves.
        """
        if (position := self.restored) is None:
            return Verdict.SAME
        mismatch = None if self._verdict is Verdict.SAME else self.mismatch_with(position)
        if mismatch := mismatch or self._on_any_worker(functools.partial(self.move_to, position)):
            return self._restart_or_raise(mismatch)
        self.restored = None
        return Verdict.SAME

    def finish(self) -> None:
        """Records that training has ended on this data, so that other data may follow it."""
        self.is_finished |= self.restored is None or self._verdict is Verdict.SAME

    def replace_data(self) -> None:
        """Records that the program is about to swap in other data, which starts at its beginning.

        A restored position that training has not come to yet is kept, as it may be of that data.
        """
        if self.restored is None or (self._verdict is Verdict.SAME and self.is_finished):
            self._retire()
        else:
            self._verdict, self._was_replaced = None, True

    def mismatch_with(self, position: InputPosition) -> InputMismatch | None:
        """Returns why some worker's data cannot continue from `position`, or None. A collective."""
        return self._on_any_worker(functools.partial(self.check_position, position))

    def _review_mismatch(
        self, mismatch: InputMismatch, step: int, last_step: int | None
    ) -> Verdict:
        is_changed = isinstance(mismatch, DataChanged)
        if is_changed and self._was_trained_earlier(step, last_step):
            return Verdict.EARLIER
        if last_step is None or last_step > step:
            return self._restart_or_raise(mismatch)
        if not is_changed:  # The position does not matter, as there is no step to take.
            return Verdict.EARLIER
        has_gaps = self._restart_input or any(used.position is None for used in self._earlier)
        if has_gaps and last_step < step:  # It may be an earlier call, whose data has no record.
            logging.warning(_IS_PAST, last_step, step, mismatch.cause)
            return Verdict.EARLIER
        raise CannotResumeInput(
            f"The training data is not what the run has trained on: {mismatch.cause}. It would get "
            f"no step, since the run is at step {step} and is to end at step {last_step}. Steps "
            f"count from the run's beginning, so add the new data's steps to {step}, or use a new "
            "folder. If the program makes or splits its data at random, give that a seed."
        )

    def _was_trained_earlier(self, step: int, last_step: int | None) -> bool:
        replay = self._replay
        is_reached = last_step is not None and last_step <= step
        records = [*enumerate(self._earlier)]
        # A restarted script comes with its data in order, so the search begins where it last ended.
        for index, used in records[replay.index :] + records[: replay.index]:
            # Early stopping may have ended that call before its last step.
            is_same_call = last_step is None or last_step == used.last_step
            is_repeated = is_same_call and used.is_finished and index >= replay.index
            if used.position is None or not (is_reached or is_repeated):
                continue
            if not isinstance(self.mismatch_with(used.position), DataChanged):
                if not (replay.index or replay.is_at_index):  # Once, for a loop over many days.
                    logging.warning(_IS_REPEATED)
                replay.index, replay.is_at_index = max(index, replay.index), True
                return True
        return False

    def _restart_or_raise(self, mismatch: InputMismatch) -> Verdict:
        is_changed = isinstance(mismatch, DataChanged)
        is_new = is_changed and self.is_finished
        if not (is_new or self._restart_input or self._was_replaced):
            raise stop_for(mismatch)
        message = "The training data %s (%s), so it starts from its beginning."
        if is_new:
            logging.warning(f"{message} {IF_SPLIT_ANEW}", "is new", mismatch.cause)
        else:
            what = "has changed" if is_changed else "cannot continue from where it was"
            logging.info(message, what, mismatch.cause)
        self.move_to(None)
        if is_changed:
            self._retire()
        self.restored, self.is_finished = None, False
        return Verdict.NEW if is_new else Verdict.RESTARTED

    def _retire(self) -> None:
        """Moves the present data to the record of earlier data, without any iterator's buffers."""
        position = tf.nest.map_structure(lambda v: None if tf.is_tensor(v) else v, self._position())
        self._earlier.append(_Used(position, self.is_finished, self._last_step))
        self._replay.index, self._replay.is_at_index = len(self._earlier), False
        self.restored, self.is_finished, self._was_replaced = None, False, False

    def _position(self) -> InputPosition:
        return self.current_position() if self.restored is None else self.restored

    def _on_any_worker(self, attempt: Callable[[], None]) -> InputMismatch | None:
        """Calls `attempt`, and returns the same mismatch on all workers if it raised one on any."""
        report = None
        try:
            attempt()
        except InputMismatch as error:
            report = [isinstance(error, DataChanged), error.cause, error.remedy]
        reports = self.workers.exchange(report)
        if not (found := [(index, each) for index, each in enumerate(reports) if each]):
            return None
        index, (is_changed, cause, remedy) = max(found, key=lambda pair: pair[1][0])
        where = "" if len(found) == len(reports) else f"on worker {index}, "
        return (DataChanged if is_changed else PositionLost)(where + cause, remedy)


def position_in(state: Mapping[str, Any]) -> InputPosition:
    """Returns the position in a state that `ResumableInput.get_state` returned."""
    return {key: value for key, value in state.items() if key not in _OWN_KEYS}


def stop_for(mismatch: InputMismatch) -> CannotResumeInput:
    """Returns the error that tells the user why the run stops for `mismatch`, and what to do."""
    problem = "cannot continue from its saved position"
    remedy, caveat = mismatch.remedy or "run the program as it was", ""
    if isinstance(mismatch, DataChanged):
        problem = "has changed, and the run had not finished"
        remedy, caveat = "go back to the earlier data", f" {IF_SPLIT_ANEW}"
    return CannotResumeInput(
        f"The training data {problem}: {mismatch.cause}. Nothing was trained. To go on from where "
        f"the run was, {remedy}. Or pass `restart_input=True`, which keeps the weights and starts "
        f"the data at its beginning.{caveat}"
    )


def _parse(saved: Mapping[str, Json]) -> _Used:
    used = _Used(saved["position"], saved.get("is_finished", False), saved.get("last_step"))
    if not all(map(isinstance, used, (Mapping | None, bool, int | None))):
        raise TypeError("`position`, `is_finished` or `last_step` has the wrong type")
    return used
