"""Calls Keras callbacks from outside `model.fit`, and keeps the state that they do not."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base import files, timing
from orbitlite._base.host_state import by_class, is_stateful
from orbitlite._base.types import CompiledModel, Optimizer, Variable
from orbitlite._callbacks.attributes import has_own_attributes
from orbitlite._callbacks.canary import Canary
from orbitlite._callbacks.logs import as_logs
from orbitlite._callbacks.user_state import OwnedState
from orbitlite._compat import callbacks as keras_callbacks
from orbitlite._compat import compiled, models
from orbitlite._compat.detect import is_keras
from orbitlite._compat.variables import backing_variable, is_sum, recurrent_states, variables_of
from orbitlite._placement.workers import Workers
from orbitlite.checkpoint import _optimizer_settings

_Redirect = Callable[[Any, str], contextlib.AbstractContextManager[None]]


class Hooks:
    """A model's callbacks, from `on_train_begin` to `on_train_end`, on any number of workers.

    Args:
        model: The callbacks' `model`.
        callbacks: A list of them, a `CallbackList` or None.
        workers: Those of the run.
        directory: The run's folder, if it has one.

    Attributes:
        is_half_done: Whether an `on_epoch_end` changed the weights or a rate, and then raised.
    """

    def __init__(
        self,
        model: CompiledModel,
        callbacks: object,
        workers: Workers,
        directory: str | None = None,
    ) -> None:
        self._given = listed(callbacks)
        for callback in self._given:
            if reason := self._refusal(callback, model):
                raise ValueError(f"`callbacks` holds {callback!r}, which cannot run: {reason}.")
        self._model = model
        self._workers = workers
        self._directory = directory
        self._states: CallbackStates | None = None  # None while the callbacks are not running.
        self._saved: Mapping[str, Any] = {}
        self._given_rates: list[tuple[_optimizer_settings.Setting, float]] = []
        self._before_error: dict[str, Any] = {}  # States from before a call that has raised.
        self.is_half_done = False
        self._first_rates: list[float] = []  # Those after `on_train_begin`.

    @property
    def is_saved(self) -> bool:
        """Whether a checkpoint may hold the callbacks' state."""
        return True

    @property
    def is_running(self) -> bool:
        """Whether this is inside `running`."""
        return self._states is not None

    @contextlib.contextmanager
    def listening(self, *, history: bool, verbose: int, **params: int | None) -> Iterator[None]:
        """Inside, the callbacks can be called. With `history`, a History is among them."""
        with self.redirect_non_chief_files(keras_callbacks.writing_into):
            verbose = verbose if self._workers.is_chief else 0
            self._list = keras_callbacks.new_list(
                self._model, self._given, history, verbose=verbose, **params
            )
            yield

    @contextlib.contextmanager
    def redirect_non_chief_files(self, redirect: _Redirect) -> Iterator[None]:
        """Has the other workers write elsewhere. They cannot skip their files: reads are joint."""
        with contextlib.ExitStack() as stack:
            for callback in () if self._workers.is_chief else self._given:
                scratch = stack.enter_context(tempfile.TemporaryDirectory())
                stack.enter_context(redirect(callback, scratch))
            yield

    @contextlib.contextmanager
    def running(self, *, verbose: int, epochs: int | None, steps: int | None) -> Iterator[None]:
        """Begins the callbacks, and gives them their state. The caller calls `on_train_end`."""
        with self.listening(history=True, verbose=verbose, epochs=epochs, steps=steps):
            self._model.stop_training = False
            self._states = CallbackStates(self._list.callbacks, self._workers, self._directory)
            try:
                with self._at_given_rates():
                    self._list.on_train_begin()
                if self.is_saved:
                    self._states.record_attributes(self._model)
                self._states.set_state(self._saved)
                yield
            finally:
                self._states = None

    def note_rates(self, optimizers: Iterable[Optimizer]) -> None:
        """Takes their learning rates for the program's. Call it before a checkpoint is restored."""
        found = (
            pair for optimizer in optimizers for pair in _optimizer_settings.in_variables(optimizer)
        )
        self._given_rates = [(s, s.get()) for name, s in found if name.endswith("learning_rate")]

    def call(self, hook: str, *args: object) -> None:
        """Calls that method of every callback."""
        with timing.phase("actions"):
            getattr(self._list, hook)(*args)
        if self._states is not None:
            self._states.note_scores()

    def end_epoch(self, epoch: int, logs: dict[str, Any], done: list[str]) -> None:
        """Calls `on_epoch_end` of those callbacks that are not in `done`, and adds each there.

        If one raises, checkpoints hold its state from before the call, so it can be called again.
        """
        states = cast(CallbackStates, self._states)
        before = states.get_state() if self.is_saved else {}
        watched = parts_of_run(self._model) if self.is_saved and self._workers.count == 1 else ()
        canary = Canary(variable for part in watched for variable in variables_of(part))
        keys, called = {id(one): key for key, one in states.callbacks.items()}, set(done)
        for callback in self._list.callbacks:
            if (key := keys[id(callback)]) in called:
                continue
            values = canary.read()
            try:
                with timing.phase("actions"):
                    callback.on_epoch_end(epoch, logs)
            except Exception:
                self._before_error = {key: before.get(key, {})}
                self.is_half_done = canary.read() != values
                raise
            done.append(key)
            states.note_scores()

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """If an error ends this context, checkpoints hold the callbacks' state from before it."""
        before = self._states.get_state() if self._states and self.is_saved else {}
        try:
            yield
        except Exception:  # But whether the averages are swapped in has to stay true.
            swapped = keras_callbacks.SWAPPED
            self._before_error = {key: own for key, own in before.items() if swapped not in own}
            raise

    def begin_again(
        self,
        epoch: int,
        optimizers: Iterable[Optimizer],
        others: Iterable[Variable] = (),
        batch: int | None = None,
    ) -> None:
        """Calls the begin hooks of an epoch, and of a `batch`, that had begun before a restart."""
        put_back = cast(CallbackStates, self._states).snapshot(self._model, optimizers, others)
        self.call("on_epoch_begin", epoch)
        if batch is not None:
            self.call("on_train_batch_begin", batch)
        put_back()

    def wants_to_stop(self) -> bool:
        """Whether a callback on any worker has set `stop_training`."""
        return any(self._workers.exchange(bool(self._model.stop_training)))

    def get_state(self) -> Mapping[str, Any]:
        """Returns the callbacks' state."""
        if self._states is None:
            return self._saved
        return self._states.get_state() | self._before_error | {"first_rates": self._first_rates}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from what `get_state` returned, now or as soon as the callbacks have begun."""
        self._saved = state
        if self._states is not None:
            self._states.set_state(state)

    @contextlib.contextmanager
    def _at_given_rates(self) -> Iterator[None]:
        """The context of `on_train_begin`, in which a resumed run has the rates of its start.

        A schedule may take the rate that it finds there as its base, or set its first one. After
        it, the restored rates hold again, unless a callback has set another than it did before.
        """
        rates, self._given_rates = self._given_rates, []
        restored = [setting.get() for setting, _ in rates]
        before = dict(enumerate(self._saved.get("first_rates", ())))
        if not self._saved:  # Nothing was restored, so the program may have set others since.
            rates = [(setting, setting.get()) for setting, _ in rates]
        for setting, given in rates:
            setting.set(given)
        yield
        self._first_rates = [setting.get() for setting, _ in rates] or [*before.values()]
        for index, (setting, given) in enumerate(rates):
            if self._first_rates[index] in (given, before.get(index)):
                setting.set(restored[index])

    def _refusal(self, callback: object, model: CompiledModel) -> str | None:
        if steers_fit(callback) or is_keras(callback, "callbacks.BackupAndRestore"):
            return "it works in `fit` alone. Give the Controller an `orbitlite.CheckpointManager`"
        return keras_callbacks.refusal(callback, model)


def parts_of_run(model: CompiledModel) -> list[object]:
    """Returns what a checkpoint of the model's training holds the variables of."""
    return [model, *compiled.optimizers_of(model), *getattr(model, "metrics", ())]


def listed(callbacks: object) -> list[Any]:
    """Returns the members of a list or a `CallbackList`, a lone callback, or none for None."""
    return tf.nest.flatten(getattr(callbacks, "callbacks", callbacks) or [])


def steers_fit(callback: object) -> bool:
    """Whether it changes how `model.fit` runs, as `callbacks.Resume` does."""
    return getattr(callback, "steers_fit", False)


class CallbackStates:
    """Saves the state of callbacks, once they have begun.

    That of a stock callback is known. A user's has `get_state` and `set_state`, or else its plain
    attributes are saved.

    A ModelCheckpoint's file is not rolled back with the run, so its best score must not be either.
    That goes to a file of its own whenever it changes, which outranks the checkpoint.

    Args:
        callbacks: Those of the run. Their order counts only among those of one class.
        workers: Their chief keeps that file.
        directory: Where the file is, or None for no file.
    """

    def __init__(self, callbacks: Iterable[Any], workers: Workers, directory: str | None) -> None:
        self.callbacks = by_class(callbacks)
        self._attributes: dict[str, OwnedState] = {}
        self._savers = {
            f"{key}/{callback.monitor}": callback
            for key, callback in self.callbacks.items()
            if is_keras(callback, "callbacks.ModelCheckpoint") and callback.save_best_only
        }
        self._path = None
        if directory is not None and workers.is_chief:
            self._path = os.path.join(directory, "best_scores.json")
        is_there = self._path is not None and tf.io.gfile.exists(self._path)
        scores = json.loads(files.read(self._path)) if self._path and is_there else {}
        self._scores: dict[str, float] = workers.exchange(scores)[0]
        self._apply_scores()

    def record_attributes(self, model: CompiledModel) -> None:
        """Takes the attributes for the program's. Call it after `on_train_begin`."""
        run_parts = functools.partial(parts_of_run, model)
        self._attributes = {
            key: OwnedState(callback, run_parts, functools.partial(_is_copy_of_weights, callback))
            for key, callback in self.callbacks.items()
            if has_own_attributes(callback)
        }

    def get_state(self) -> dict[str, Any]:
        """Returns the state of each callback that has any."""
        states = {key: _state_of(callback) for key, callback in self.callbacks.items()}
        for key, attributes in self._attributes.items():
            states[key]["attributes"] = attributes.get_state()
        return {key: state for key, state in states.items() if state}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from what `get_state` returned. A callback that is new starts afresh."""
        for key, callback in self.callbacks.items():
            if key in state and _watches_the_same(callback, state[key]):
                _set_state_of(callback, state[key])
                if key in self._attributes:
                    self._attributes[key].set_state(state[key].get("attributes", {}))
        self._apply_scores()

    def note_scores(self) -> None:
        """Records the best scores. Call it as soon as a ModelCheckpoint may have saved."""
        scores = {k: float(c.best) for k, c in self._savers.items() if c.best is not None}
        if scores and json.dumps(scores) != json.dumps(self._scores):  # As text, NaN equals NaN.
            self._scores = scores
            if self._path is not None:
                files.replace(self._path, json.dumps(scores))

    def snapshot(
        self, model: CompiledModel, optimizers: Iterable[Optimizer], others: Iterable[Variable] = ()
    ) -> Callable[[], None]:
        """Returns a function that puts back the callbacks, rates, RNN states and `others`.

        An epoch that is resumed begins for a second time, which must not apply a schedule twice, or
        reset a state.
        """
        state = self.get_state()
        for own in state.values():  # The weights stay as that epoch's start has them.
            own.pop(keras_callbacks.SWAPPED, None)
        owned = (v for owner in (model, *optimizers) for v in variables_of(owner))
        scalars = [v for v in map(backing_variable, owned) if v.shape.rank == 0 and not is_sum(v)]
        kept = [*scalars, *recurrent_states(models.all_layers(model)), *others]
        values = [(copy, copy.read_value()) for v in kept for copy in getattr(v, "values", [v])]

        def put_back() -> None:
            self.set_state(state)
            for variable, value in values:
                variable.assign(value)

        return put_back

    def _apply_scores(self) -> None:
        for key, saver in self._savers.items():
            saver.best = self._scores.get(key, saver.best)


def _state_of(callback: Any) -> dict[str, Any]:
    state = as_logs(keras_callbacks.attributes_of(callback))
    if isinstance(monitor := getattr(callback, "monitor", None), str):
        state["monitor"] = monitor
    if is_stateful(callback):
        state = {"own": callback.get_state(), **state}
    if is_keras(callback, "callbacks.CSVLogger"):
        with contextlib.suppress(tf.errors.NotFoundError):  # It may appear with its first row.
            state["rows"] = files.read(callback.filename).decode()
    return state


def _watches_the_same(callback: Any, state: Mapping[str, Any]) -> bool:
    """Whether a saved best score is one of the metric that the callback monitors. Warns if not."""
    monitor = getattr(callback, "monitor", None)
    if "monitor" not in state or state["monitor"] == monitor:
        return True
    message = "%s watched %r and now watches %r, so it starts afresh."
    logging.warning(message, type(callback).__name__, state["monitor"], monitor)
    return False


def _set_state_of(callback: Any, state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        if name == "own":
            callback.set_state(value)
        elif name == "rows":
            callback.on_train_end()  # By itself, a CSVLogger would erase rows or repeat them.
            files.write(callback.filename, value)
            with keras_callbacks.appending(callback):
                callback.on_train_begin()
        elif name not in ("attributes", "monitor"):
            setattr(callback, name, value)


def _is_copy_of_weights(callback: Any, value: object) -> bool:
    """Whether it is the model's weights, which `on_train_begin` finds changed after a restart."""
    if not isinstance(value, list) or not all(isinstance(v, np.ndarray | tf.Tensor) for v in value):
        return False
    model = getattr(callback, "model", None)
    return any(
        [tuple(v.shape) for v in value] == [tuple(w.shape) for w in weights]
        and all(np.array_equal(v, w.numpy()) for v, w in zip(value, weights, strict=True))
        for weights in ((model.weights, model.trainable_weights) if value and model else ())
    )
