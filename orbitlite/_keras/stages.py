"""Gives each training stage its own checkpoint folder.

A stage ends when a call of `fit` trains other variables, has another kind of optimizer, comes with
other data, or asks for the same epochs once more. A restarted script makes the same calls in the
same order, so each call finds its own checkpoints. A daily job finds them by its data.
"""

import dataclasses
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from absl import logging

from orbitlite._base import seeds
from orbitlite._base.host_state import Stateful
from orbitlite._base.types import CompiledModel, Strategy
from orbitlite._compat import compiled, optimizers
from orbitlite._compat.detect import is_keras
from orbitlite._compat.variables import variables_of
from orbitlite._input.feed import Feed
from orbitlite._input.resuming import IF_SPLIT_ANEW, CannotResumeInput, stop_for
from orbitlite._keras.inputs import Input
from orbitlite._keras.saved_stages import Constant, SavedStage, SavedStages, remove_weights
from orbitlite._placement.workers import Workers
from orbitlite.checkpoint import CheckpointManager, warm_start
from orbitlite.checkpoint._errors import Mismatch, together
from orbitlite.checkpoint._folder import RunFolder
from orbitlite.checkpoint._migrate import seed_of_fit
from orbitlite.checkpoint._saveable import is_trainer
from orbitlite.checkpoint._vocabularies import Vocabularies
from orbitlite.data import ArraySource
from orbitlite.keras_utils import RespectCompiledTrainableState

_KEEP_A_BEST = ("EarlyStopping", "ModelCheckpoint")
_FIRST_BEST = "orbitlite_first_best"  # The attribute for the `best` that a callback was made with.
_BEGINS = (
    "The training data is new (%s), so a new stage begins in %s, from the weights of step %d. "
    + IF_SPLIT_ANEW
)
_ONLY_RESTORES = "The run has trained on this data already, so this call only restores %s. %s"


@dataclasses.dataclass
class Stage:
    """Consecutive calls of `fit` that train the same variables on the same data, epoch by epoch."""

    model_dir: str
    number: int  # From 1.
    first_step: int  # Where the previous stage ended.
    trained: list[int]  # The ids of the trained variables.
    kinds: list[type]  # The class of each optimizer.
    epochs: range  # Those that the latest call asked for.
    last_step: int = 0
    first_number: int = 0  # If a callback began this stage, the one in which its `fit` began.
    follows: str | None = None  # The previous stage's last checkpoint, if this has none yet.
    has_new_data: bool = False  # Whether it has none, and the previous stage had other data.
    passed: Sequence[SavedStage] = ()  # Those that the call skipped to get to it.
    split: Constant = dataclasses.field(default_factory=Constant)  # See `_hash_of_all_rows`.

    @property
    def folder(self) -> str:
        return RunFolder(self.model_dir).stage(self.number).directory

    @property
    def config(self) -> dict[str, int]:
        """What the `config` of its checkpoints must hold, for `for_data` to read."""
        return {"first_stage": self.first_number or self.number} if self.number > 1 else {}


# For each model, the stage that it finished last in each folder.
_finished: weakref.WeakKeyDictionary[object, dict[str, Stage]] = weakref.WeakKeyDictionary()


def begin(model: CompiledModel, model_dir: str, epochs: range) -> Stage:
    """Returns the first stage that a call for `epochs` can belong to, whatever its data.

    That is the model's last stage, if the call goes on to later epochs and trains the same
    variables with the same kind of optimizer. `for_data` then has the last word.
    """
    trained, kinds = _trained(model), _kinds(model)
    if (last := _last_stage(model, model_dir)) is None:
        return Stage(model_dir, 1, 0, trained, kinds, epochs)
    is_repeated = bool(epochs) and epochs.stop <= last.epochs.stop
    if (trained, kinds) == (last.trained, last.kinds) and not is_repeated:
        return dataclasses.replace(last, epochs=epochs)
    return Stage(model_dir, last.number + 1, last.last_step, trained, kinds, epochs)


def for_data(
    stage: Stage, model: CompiledModel, feed: Feed, validation: Input | None, *, restart_input: bool
) -> Stage:
    """Returns the first stage from `stage` on that has the data of `feed`, or else a new one.

    All workers must call it. The stage's manager must track its `split`, as `"split"`.

    Raises:
        CheckpointError: Unless `restart_input`, if the last stage has other data and has not
            finished, or if a stage's rows are divided anew between `feed` and `validation`. Also
            if a new stage has another vocabulary than the previous one.
    """
    run, came_from = SavedStages(stage.model_dir, feed), _last_stage(model, stage.model_dir)
    stage = dataclasses.replace(stage, split=Constant(_hash_of_all_rows(feed, validation)))
    if (last := run.last) is None:
        return stage
    before: list[SavedStage] = []  # The first may be the one that this process has come from.
    for saved in run.starting_at(stage.number - 1):
        is_candidate = saved.number >= stage.number and saved.change is None
        if is_candidate and _is_of_call(saved, last, stage.epochs, came_from):
            if came_from is None:
                _say_if_only_restored(saved, last, stage.epochs)
            new, first = _skipping(stage, before), saved.config.get("first_stage")
            # Stages that a callback ended by compiling the model may have no checkpoint.
            if isinstance(first, int) and new.number <= first < saved.number:
                return _following(dataclasses.replace(new, number=first), before, model, feed)
            return dataclasses.replace(new, number=saved.number, passed=())
        before.append(saved)

    if not restart_input:
        _check_split(stage, before, feed.workers)
    if last.number >= stage.number and last.change is not None and not last.is_finished:
        has_epochs = last.epoch < stage.epochs.stop
        is_earlier_call = last.may_have_earlier_data and not has_epochs
        if is_earlier_call or (restart_input and has_epochs):
            return dataclasses.replace(_skipping(stage, before[:-1]), number=last.number)
        if not restart_input:
            raise stop_for(last.change)
    return _following(_skipping(stage, before), before, model, feed)


def reset_best_scores(stage: Stage, callbacks: Iterable[Any]) -> None:
    """For new data, makes reused callbacks forget their `best`, which Keras would keep."""
    for callback in callbacks:
        if any(is_keras(callback, f"callbacks.{kind}") for kind in _KEEP_A_BEST):
            first = vars(callback).setdefault(_FIRST_BEST, getattr(callback, "best", None))
            if stage.has_new_data:
                callback.best = first


def load_previous(stage: Stage, state: Any, model: CompiledModel, **tracked: Stateful) -> None:
    """Starts a stage from the checkpoint that it `follows`, unless `model` has just come from it.

    `state` is what the stage's `CheckpointManager` saves. Its input stays at its beginning. Of
    what that manager tracks, only the objects in `tracked` are restored.
    """
    if stage.follows is None:
        return
    last, folder = _last_stage(model, stage.model_dir), os.path.dirname(stage.follows)
    if last is not None and os.path.normpath(last.folder) == os.path.normpath(folder):
        return
    inputs = [state.checkpointed_input()] if is_trainer(state) else []
    positions = [each.get_state() for each in inputs]
    previous = CheckpointManager(folder, state, read_only=True)
    for name, value in tracked.items():
        previous.track(name, value)
    try:
        previous.restore(stage.follows)
    except Mismatch as error:  # That stage trained other variables, say.
        logging.info("The new stage takes only the weights of the previous one. %s", error)
        warm_start(state if inputs else model, stage.follows)
    for each, position in zip(inputs, positions, strict=True):
        each.set_state(position)


def after(stage: Stage, model: CompiledModel) -> Stage:
    """Returns the successor of `stage`, for when a callback recompiles the model during `fit`."""
    later = dataclasses.replace(stage, number=stage.number + 1, kinds=_kinds(model), follows=None)
    later.first_number = stage.first_number or stage.number
    return later


def default_seed(stage: Stage | None) -> int:
    """Returns the newest checkpoint's seed, or else `set_random_seed`'s, or else a random one."""
    folders = (RunFolder(stage.folder), RunFolder(stage.model_dir).last_stage()) if stage else ()
    manifests = (folder.manifest(step) for folder in folders for step in reversed(folder.steps()))
    newest = next(filter(None, manifests), None)
    return seeds.default_seed() if newest is None else seed_of_fit(newest)


def finish(model: CompiledModel, stage: Stage, step: int) -> None:
    """Records that `stage` ended at `step`, so that the next `fit` can continue or follow it."""
    ended = dataclasses.replace(stage, trained=_trained(model), last_step=step)
    ended.follows, ended.has_new_data, ended.passed = None, False, ()
    _finished.setdefault(model, {})[os.path.normpath(stage.model_dir)] = ended


def prune(stage: Stage, strategy: Strategy, max_to_keep: int | None = 3) -> None:
    """Bounds the disk space of a daily job, once its `stage` has ended. A collective.

    Of the stages that it skipped, only the newest keep their weights: `max_to_keep` with `stage`.
    A stage that a call of the script came through is not among them, as a restart will need it.
    """
    for saved in stage.passed[: -max(max_to_keep - 1, 1)] if max_to_keep else ():
        remove_weights(saved, strategy)


def _skipping(stage: Stage, before: Sequence[SavedStage]) -> Stage:
    """Returns `stage`, or the next one after the stages `before` if it is among them."""
    if not before or before[-1].number < stage.number:
        return stage
    passed = [each for each in before if each.number >= stage.number and each.has_weights]
    number, step = before[-1].number + 1, before[-1].step
    return dataclasses.replace(stage, number=number, first_step=step, first_number=0, passed=passed)


def _following(new: Stage, before: Sequence[SavedStage], model: CompiledModel, feed: Feed) -> Stage:
    """Returns `new`, which has no checkpoint, set to start from the last of the stages `before`."""
    if not before:
        return new
    previous, vocabularies = before[-1], Vocabularies([model], feed.datasets)
    with together(feed.workers):
        vocabularies.check(previous.path, previous.vocabularies)
    vocabularies.restore_bins(previous.vocabularies)
    if change := previous.change:
        logging.warning(_BEGINS, change.cause, new.folder, new.first_step)
    return dataclasses.replace(new, follows=previous.path, has_new_data=bool(change))


def _hash_of_all_rows(feed: Feed, validation: Input | None) -> str | None:
    """Hashes the training and validation rows together, in any order. None unless in arrays."""
    parts: list[Any] = [feed.source.data, validation and validation.source.data]
    if not all(isinstance(part, ArraySource) for part in parts):
        return None
    sums = [part.digest["rows"] for part in parts]  # Each is a sum of its rows' hashes.
    return None if None in sums else f"{sum(int(each, 16) for each in sums) % 2**64:016x}"


def _check_split(stage: Stage, before: Iterable[SavedStage], workers: Workers) -> None:
    """Raises if an earlier stage had the same rows, but held out other ones. A collective."""
    rows = stage.split.state
    same = (saved.path for saved in before if saved.change and rows and saved.split == rows)
    if path := next(filter(None, workers.exchange(next(same, None))), None):
        raise CannotResumeInput(
            f"The training and validation rows are those of {path}, but they are divided anew, so "
            "the saved model may have trained on rows that are now held out. Nothing was trained. "
            "Give the split a seed, or save it, and use a new folder. Or pass "
            "`restart_input=True`, which keeps the weights and accepts the leak."
        )


def _is_of_call(
    saved: SavedStage, last: SavedStage, epochs: range, came_from: Stage | None
) -> bool:
    """Whether a call for `epochs` belongs to the stage `saved`, which has the same data.

    `came_from` is the stage of the process's previous call.

    Raises:
        CheckpointError: If it does, but the run has moved on too far to repeat the call.
    """
    has_ended_early = saved.has_stopped or saved.has_run_out
    if has_ended_early and came_from is not None and came_from.number == saved.number:
        return True
    is_followed = saved.is_finished and last.change is not None  # By other data.
    if is_followed and epochs and epochs.start >= saved.epoch:
        return False  # It comes back to this data, for further epochs.
    if not saved.has_weights:
        raise CannotResumeInput(
            f"The run has trained on this data already, up to step {saved.step}. It has had other "
            "data since, and no longer has the weights of that step. Leave this call out, or "
            f"delete {saved.path} to train on the data again."
        )
    if is_followed and saved.epoch < epochs.stop and not has_ended_early:
        raise CannotResumeInput(
            f"`epochs` is {epochs.stop}, but the run went on to other data after {saved.epoch} "
            f"epochs on this, so more epochs in {saved.folder.directory} would not reach its last "
            f"weights. Keep `epochs={saved.epoch}`, or pass `initial_epoch={saved.epoch}` to train "
            "the last weights on this data."
        )
    return True


def _say_if_only_restored(saved: SavedStage, last: SavedStage, epochs: range) -> None:
    """Tells a sweep, or a job that got old data, that its first call will not train the model."""
    if not (last.is_finished and epochs and (saved.epoch >= epochs.stop or saved.has_stopped)):
        return
    why = "To train anew, use another folder."
    if last.change is not None:
        why = f"Other data followed it, up to step {last.step}."
    logging.warning(_ONLY_RESTORES, saved.path, why)


def _last_stage(model: CompiledModel, model_dir: str) -> Stage | None:
    return _finished.get(model, {}).get(os.path.normpath(model_dir))


def _kinds(model: CompiledModel) -> list[type]:
    return [type(optimizers.unwrapped(one)) for one in compiled.optimizers_of(model)]


def _trained(model: CompiledModel) -> list[int]:
    with RespectCompiledTrainableState(model):
        return [id(variable) for variable in variables_of(model, trainable_only=True)]
