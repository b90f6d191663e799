"""Gives each training stage, such as `fit` with a frozen backbone, its own checkpoint folder.

A restarted script makes the same calls in the same order, so each call finds its own checkpoints.
"""

import dataclasses
import os
import weakref

from orbitlite._base import seeds
from orbitlite._base.types import CompiledModel
from orbitlite._compat import compiled, optimizers
from orbitlite._compat.variables import variables_of
from orbitlite.checkpoint._folder import RunFolder
from orbitlite.checkpoint._migrate import seed_of_fit
from orbitlite.keras_utils import RespectCompiledTrainableState


@dataclasses.dataclass
class Stage:
    """Consecutive calls of `fit` that train the same variables with the same kind of optimizer."""

    model_dir: str
    number: int  # From 1.
    first_step: int  # Where the previous stage ended.
    trained: list[int]  # The ids of the trained variables.
    kinds: list[type]  # The class of each optimizer.
    last_step: int = 0

    @property
    def folder(self) -> str:
        return RunFolder(self.model_dir).stage(self.number).directory


# For each model, the stage that it finished last in each folder.
_finished: weakref.WeakKeyDictionary[object, dict[str, Stage]] = weakref.WeakKeyDictionary()


def begin(model: CompiledModel, model_dir: str) -> Stage:
    """Returns the model's last stage, or a new one if trained variables or optimizers differ."""
    trained, kinds = _trained(model), _kinds(model)
    if (last := _finished.get(model, {}).get(os.path.normpath(model_dir))) is None:
        return Stage(model_dir, 1, 0, trained, kinds)
    if (trained, kinds) == (last.trained, last.kinds):
        return last
    return Stage(model_dir, last.number + 1, last.last_step, trained, kinds)


def after(stage: Stage, model: CompiledModel) -> Stage:
    """Returns the successor of `stage`, for when a callback recompiles the model during `fit`."""
    return dataclasses.replace(stage, number=stage.number + 1, kinds=_kinds(model))


def default_seed(stage: Stage | None) -> int:
    """Returns the newest checkpoint's seed, or else `set_random_seed`'s, or else a random one."""
    folders = (RunFolder(stage.folder), RunFolder(stage.model_dir).last_stage()) if stage else ()
    manifests = (folder.manifest(step) for folder in folders for step in reversed(folder.steps()))
    newest = next(filter(None, manifests), None)
    return seeds.default_seed() if newest is None else seed_of_fit(newest)


def finish(model: CompiledModel, stage: Stage, step: int) -> None:
    """Records that `stage` ended at `step`, so that the next `fit` can continue or follow it."""
    ended = dataclasses.replace(stage, trained=_trained(model), last_step=step)
    _finished.setdefault(model, {})[os.path.normpath(stage.model_dir)] = ended


def _kinds(model: CompiledModel) -> list[type]:
    return [type(optimizers.unwrapped(one)) for one in compiled.optimizers_of(model)]


def _trained(model: CompiledModel) -> list[int]:
    with RespectCompiledTrainableState(model):
        return [id(variable) for variable in variables_of(model, trainable_only=True)]
