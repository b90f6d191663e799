"""Saves and restores the state of Keras callbacks, which Keras itself does not."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base import files
from orbitlite._base.host_state import by_class, is_stateful
from orbitlite._base.types import CompiledModel, Optimizer, Variable
from orbitlite._callbacks.logs import as_logs
from orbitlite._callbacks.user_state import UserState, has_own_attributes
from orbitlite._compat import compiled, models, variables
from orbitlite._compat.callbacks import EMA_SWAPPED, private_state
from orbitlite._compat.detect import is_keras
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import backing_variable, components_of, variables_of
from orbitlite._placement.workers import Workers
from orbitlite._variables.queries import is_sum

# A callback may lack any of these, if its Keras does or if it has overridden the hook that sets it.
_PUBLIC_STATE = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "History": ("epoch", "history"),
    "ModelCheckpoint": ("best", "epochs_since_last_save"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
}


class CallbackStates:
    """Saves and restores the state of Keras callbacks, such as `EarlyStopping.wait`.

    Resuming from an older checkpoint does not roll back a `ModelCheckpoint`'s file, so its best
    score must not roll back either: `best_scores.json` in `folder` overrides the checkpoint's.
    """

    def __init__(
        self, callbacks: Iterable[Any], model: CompiledModel, workers: Workers, folder: str | None
    ) -> None:
        self._model, self.callbacks = model, by_class(callbacks)
        self._attributes: dict[str, UserState] = {}
        self._savers = {
            f"{key}/{callback.monitor}": callback
            for key, callback in self.callbacks.items()
            if is_keras(callback, "callbacks.ModelCheckpoint") and callback.save_best_only
        }
        path = os.path.join(folder, "best_scores.json") if folder and workers.is_chief else None
        scores = json.loads(files.read(path)) if path and tf.io.gfile.exists(path) else {}
        self._path, self._scores = path, workers.exchange(scores)[0]
        self._apply_scores()

    def record_attributes(self) -> None:
        """Records user callbacks' attributes after `on_train_begin`, to save only later changes."""
        run_parts = functools.partial(parts_of_run, self._model)
        self._attributes = {
            key: UserState(callback, run_parts, functools.partial(_is_copy_of_weights, callback))
            for key, callback in self.callbacks.items()
            if has_own_attributes(callback)
        }

    def get_state(self) -> dict[str, Any]:
        states = {key: _state_of(callback) for key, callback in self.callbacks.items()}
        for key, attributes in self._attributes.items():
            states[key]["attributes"] = attributes.get_state()
        return {key: state for key, state in states.items() if state}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `get_state` returned. A callback absent from `state` is left as it is."""
        for key, callback in self.callbacks.items():
            saved, monitor = state.get(key), getattr(callback, "monitor", None)
            if saved and "monitor" in saved and saved["monitor"] != monitor:
                message = "%s watched %r and now watches %r, so it starts afresh."
                logging.warning(message, type(callback).__name__, saved["monitor"], monitor)
            elif saved is not None:
                _set_state_of(callback, saved)
                if key in self._attributes:
                    self._attributes[key].set_state(saved.get("attributes", {}))
        self._apply_scores()

    def record_scores(self) -> None:
        """Writes each `ModelCheckpoint.best` to disk. Call after any hook that may save a model."""
        scores = {k: float(c.best) for k, c in self._savers.items() if c.best is not None}
        if scores and json.dumps(scores) != json.dumps(self._scores):  # As text, NaN equals NaN.
            self._scores = scores
            if self._path is not None:
                files.replace(self._path, json.dumps(scores))

    def snapshot(
        self, optimizers: Iterable[Optimizer], others: Iterable[Variable] = ()
    ) -> Callable[[], None]:
        """Returns a function that resets the callbacks and some variables to their present values.

        The variables are scalars such as learning rates, RNN states and `others`. A mid-epoch
        resume repeats `on_epoch_begin`, which must not apply a schedule twice or reset an RNN.
        """
        state = self.get_state()
        for own in state.values():  # The weights stay as `on_epoch_begin` leaves them.
            own.pop(EMA_SWAPPED, None)
        owned = (v for owner in (self._model, *optimizers) for v in variables_of(owner))
        scalars = [v for v in map(backing_variable, owned) if v.shape.rank == 0 and not is_sum(v)]
        kept = [*scalars, *variables.recurrent_states(models.all_layers(self._model)), *others]
        values = [(copy, copy.read_value()) for v in kept for copy in components_of(v)]

        def undo() -> None:
            self.set_state(state)
            for variable, value in values:
                variable.assign(value)

        return undo

    def _apply_scores(self) -> None:
        for key, saver in self._savers.items():
            saver.best = self._scores.get(key, saver.best)


def parts_of_run(model: CompiledModel) -> list[object]:
    """Returns the model, its optimizers and its metrics, whose variables any checkpoint holds."""
    return [model, *compiled.optimizers_of(model), *getattr(model, "metrics", ())]


def _state_of(callback: Any) -> dict[str, Any]:
    kinds = [kind for kind in _PUBLIC_STATE if is_keras(callback, f"callbacks.{kind}")]
    names = [name for kind in kinds for name in _PUBLIC_STATE[kind] if hasattr(callback, name)]
    state = as_logs({name: getattr(callback, name) for name in names} | private_state(callback))
    if isinstance(monitor := getattr(callback, "monitor", None), str):
        state["monitor"] = monitor
    if is_stateful(callback):
        state = {"own": callback.get_state(), **state}
    if is_keras(callback, "callbacks.CSVLogger"):
        with contextlib.suppress(tf.errors.NotFoundError):  # It may appear with its first row.
            state["rows"] = files.read(callback.filename).decode()
    return state


def _set_state_of(callback: Any, state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        if name == "own":
            callback.set_state(value)
        elif name == "rows":
            callback.on_train_end()  # By itself, a CSVLogger would erase rows or repeat them.
            files.write(callback.filename, value)
            with patched(callback, append=True):
                callback.on_train_begin()
        elif name not in ("attributes", "monitor"):
            setattr(callback, name, value)


def _is_copy_of_weights(callback: Any, value: object) -> bool:
    """Whether `value` copies the model's weights. It must be saved: a restart would copy others."""
    if not isinstance(value, list) or not all(isinstance(v, np.ndarray | tf.Tensor) for v in value):
        return False
    model = getattr(callback, "model", None)
    return any(
        [tuple(v.shape) for v in value] == [tuple(w.shape) for w in weights]
        and all(np.array_equal(v, w.numpy()) for v, w in zip(value, weights, strict=True))
        for weights in ((model.weights, model.trainable_weights) if value and model else ())
    )
