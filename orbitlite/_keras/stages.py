"""Gives each training stage its own checkpoint folder.

A stage ends when a call of `fit` trains other variables, has another kind of optimizer, comes with
other data, or asks for the same epochs once more. A restarted script makes the same calls in the
same order, so each call finds its own checkpoints. A daily job finds them by its data.
"""

import dataclasses
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from absl import logging

from orbitlite._base import seeds
from orbitlite._base.host_state import Stateful
from orbitlite._base.types import CompiledModel
from orbitlite._compat import compiled, optimizers
from orbitlite._compat.detect import is_keras
from orbitlite._compat.variables import variables_of
from orbitlite._input.errors import DataChanged
from orbitlite._input.feed import Feed
from orbitlite._input.resuming import position_in, stop_for
from orbitlite.checkpoint import CheckpointManager, warm_start
from orbitlite.checkpoint._errors import Mismatch, restoring_state, together
from orbitlite.checkpoint._folder import RunFolder
from orbitlite.checkpoint._loading import CheckpointFinder, saved_states
from orbitlite.checkpoint._manifest import Manifest
from orbitlite.checkpoint._migrate import seed_of_fit, upgrade_state
from orbitlite.checkpoint._saveable import is_trainer
from orbitlite.checkpoint._vocabularies import Vocabularies
from orbitlite.keras_utils import RespectCompiledTrainableState

_KEEP_A_BEST = ("EarlyStopping", "ModelCheckpoint")
_FIRST_BEST = "orbitlite_first_best"  # The attribute for the `best` that a callback was made with.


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
    follows: str | None = None  # The previous stage's folder, if this has no checkpoint yet.
    has_new_data: bool = False  # Whether it has none, and the previous stage had other data.

    @property
    def folder(self) -> str:
        return RunFolder(self.model_dir).stage(self.number).directory

    @property
    def config(self) -> dict[str, int]:
        """What the `config` of its checkpoints must hold, for `for_data` to read."""
        return {"first_stage": self.first_number or self.number} if self.number > 1 else {}


class _SavedStage(NamedTuple):
    """What the newest checkpoint of a stage says about the data of the present call."""

    number: int
    folder: str
    manifest: Manifest
    epoch: int  # The first that is not complete.
    change: DataChanged | None = None  # How the present data differs from the stage's, if it does.
    is_unfinished: bool = False  # Whether it is the last stage, and its training has not ended.
    may_have_earlier_data: bool = False  # Of which an earlier release kept no record.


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


def for_data(stage: Stage, model: CompiledModel, feed: Feed, *, restart_input: bool) -> Stage:
    """Returns the first stage from `stage` on that has the data of `feed`, or else a new one.

    It reads only manifests and input positions. All workers must call it.

    Raises:
        CheckpointError: If the last stage has other data and has not finished, unless
            `restart_input`. With that, the stage goes on with the new data. Also if a new stage
            has another vocabulary than the previous one.
    """
    new, previous = stage, None
    for saved in _saved_stages(stage, feed):
        if saved.number >= stage.number:  # Else this process has just come from it.
            if saved.change is None:
                # Stages that a callback ended by compiling the model may have no checkpoint.
                first = saved.manifest.config and saved.manifest.config.get("first_stage")
                first = first if isinstance(first, int) else new.number
                if not new.number <= first < saved.number:
                    return dataclasses.replace(new, number=saved.number)
                new = dataclasses.replace(new, number=first)
                break
            if saved.is_unfinished:
                has_epochs = saved.epoch < stage.epochs.stop
                # An earlier release kept all data in one stage, so this may be an earlier call.
                is_earlier = saved.may_have_earlier_data and not has_epochs
                if is_earlier or (restart_input and has_epochs):
                    return dataclasses.replace(new, number=saved.number)
                if not restart_input:
                    raise stop_for(saved.change)
            step = saved.manifest.step
            new = dataclasses.replace(new, number=saved.number + 1, first_step=step, first_number=0)
        previous = saved
    if previous is None:
        return new
    with together(feed.workers):
        Vocabularies([model], feed.datasets).check(previous.folder, previous.manifest.vocabularies)
    if previous.change is not None:
        message = "The training data is new (%s), so a new stage begins in %s, from step %d."
        logging.warning(message, previous.change.cause, new.folder, new.first_step)
    return dataclasses.replace(new, follows=previous.folder, has_new_data=bool(previous.change))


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
    last = _last_stage(model, stage.model_dir)
    if last is not None and os.path.normpath(last.folder) == os.path.normpath(stage.follows):
        return
    inputs = [state.checkpointed_input()] if is_trainer(state) else []
    positions = [each.get_state() for each in inputs]
    previous = CheckpointManager(stage.follows, state, read_only=True)
    for name, value in tracked.items():
        previous.track(name, value)
    try:
        previous.restore_or_initialize()
    except Mismatch as error:  # That stage trained other variables, say.
        logging.info("The new stage takes only the weights of the previous one. %s", error)
        warm_start(state if inputs else model, previous.latest_checkpoint)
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
    ended.follows, ended.has_new_data = None, False
    _finished.setdefault(model, {})[os.path.normpath(stage.model_dir)] = ended


def _saved_stages(stage: Stage, feed: Feed) -> Iterator[_SavedStage]:
    """Yields the stages that have a checkpoint, from the one before `stage` on. A collective."""
    run, workers = RunFolder(stage.model_dir), feed.workers
    numbers = sorted({number for own in workers.exchange(run.stage_numbers()) for number in own})
    finder = CheckpointFinder(workers, needs=lambda _: set())
    for number in numbers:
        if number < stage.number - 1 or (checkpoint := finder.newest(run.stage(number))) is None:
            continue
        manifest, states = checkpoint.manifest, saved_states(checkpoint, workers)
        with restoring_state(checkpoint.path, "`input`"):
            epoch = (states.get("epochs") or states.get("fit") or {}).get("epoch", 0)
            saved = _SavedStage(number, run.stage(number).directory, manifest, int(epoch))
            if "input" in states:  # `callbacks.Resume` once saved none.
                state = upgrade_state(feed, states["input"], states, is_final=bool(manifest.final))
                mismatch = feed.mismatch_with(position_in(state))
                saved = saved._replace(
                    change=mismatch if isinstance(mismatch, DataChanged) else None,
                    is_unfinished=number == numbers[-1] and not state["is_finished"],
                    may_have_earlier_data=any(e["position"] is None for e in state["earlier"]),
                )
        yield saved


def _last_stage(model: CompiledModel, model_dir: str) -> Stage | None:
    return _finished.get(model, {}).get(os.path.normpath(model_dir))


def _kinds(model: CompiledModel) -> list[type]:
    return [type(optimizers.unwrapped(one)) for one in compiled.optimizers_of(model)]


def _trained(model: CompiledModel) -> list[int]:
    with RespectCompiledTrainableState(model):
        return [id(variable) for variable in variables_of(model, trainable_only=True)]
