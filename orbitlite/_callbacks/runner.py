"""Calls Keras callbacks from outside `model.fit`."""

import contextlib
import os
import tempfile
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from orbitlite._base import timing
from orbitlite._base.types import CompiledModel, Optimizer
from orbitlite._callbacks.states import CallbackStates
from orbitlite._compat.callbacks import new_list
from orbitlite._compat.detect import flavour_of, is_keras
from orbitlite._compat.patches import patched
from orbitlite._placement.workers import Workers
from orbitlite.checkpoint import _hyperparameters
from orbitlite.runner import Output

_Context = contextlib.AbstractContextManager[None]
_PATHS = {"CSVLogger": "filename", "ModelCheckpoint": "filepath", "TensorBoard": "log_dir"}


class CallbackRunner:
    """Calls the hooks of Keras callbacks outside `model.fit`, and checkpoints their state."""

    is_saved = True  # Whether a checkpoint may hold the callbacks' state.
    is_running = False

    def __init__(
        self, model: CompiledModel, callbacks: object, workers: Workers, folder: str | None = None
    ) -> None:
        self._given = as_list(callbacks)
        for callback in self._given:
            own, other = flavour_of(model), flavour_of(callback)
            if other not in (None, own):
                reason = f"it is from {other}, and the model from {own}. Take both from one Keras"
            elif other is None and not hasattr(callback, "set_model"):
                reason = "it is no callback. Pass an instance of a `keras.callbacks.Callback`"
            else:
                continue
            raise ValueError(f"`callbacks` holds {callback!r}, which cannot run: {reason}.")
        self.model, self._workers, self._folder = model, workers, folder
        self._saved: Mapping[str, Any] = {}
        self._given_rates: list[tuple[_hyperparameters.Hyperparameter, float]] = []
        self._first_rates: list[float] = []  # The learning rates after `on_train_begin`.

    @contextlib.contextmanager
    def opened(self, *, history: bool, verbose: int, **params: int | None) -> Iterator[None]:
        """Context manager that builds `callback_list`, adding a `History` if `history` is set."""
        params["verbose"] = verbose if self._workers.is_chief else 0
        with self._redirect_non_chief_files(_redirect_files):
            self.callback_list = new_list(self.model, self._given, history, **params)
            yield

    @contextlib.contextmanager
    def running(self, *, verbose: int, epochs: int | None, steps: int | None) -> Iterator[None]:
        """Context manager: runs `on_train_begin`, restores callback state, skips `on_train_end`."""
        with self.opened(history=True, verbose=verbose, epochs=epochs, steps=steps):
            self.model.stop_training = False
            callbacks = self.callback_list.callbacks
            self.states = CallbackStates(callbacks, self.model, self._workers, self._folder)
            self.is_running = True
            try:
                with self._at_given_rates():
                    self.callback_list.on_train_begin()
                if self.is_saved:
                    self.states.record_attributes()
                self.states.set_state(self._saved)
                yield
            finally:
                self.is_running = False

    def record_rates(self, optimizers: Iterable[Optimizer]) -> None:
        """Records the learning rates that `on_train_begin` will see. Call before any restore."""
        found = (pair for one in optimizers for pair in _hyperparameters.in_variables(one))
        self._given_rates = [(s, s.get()) for name, s in found if name.endswith("learning_rate")]

    def call(self, hook: str, *args: object) -> None:
        with timing.phase("actions"):
            getattr(self.callback_list, hook)(*args)
        if self.is_running:
            self.states.record_scores()

    def epoch_end_logs(self, logs: Output) -> Output:
        """Returns `logs` as the `CallbackList` would convert them for `on_epoch_end`."""
        received: list[Output] = []
        listener = types.SimpleNamespace(on_epoch_end=lambda _, logs: received.append(logs))
        with patched(self.callback_list, callbacks=[listener]):
            self.callback_list.on_epoch_end(0, dict(logs))
        return received[0]

    def end_epoch(self, epoch: int, logs: Output, done: list[str]) -> None:
        """Calls `on_epoch_end` on the callbacks not yet listed in `done`, appending each after."""
        keys, skipped = {id(one): key for key, one in self.states.callbacks.items()}, set(done)
        for callback in self.callback_list.callbacks:
            if (key := keys[id(callback)]) not in skipped:
                with self._ending_epoch(key), timing.phase("actions"):
                    callback.on_epoch_end(epoch, logs)
                done.append(key)
                self.states.record_scores()

    def wants_to_stop(self) -> bool:
        """Whether a callback on any worker has set `stop_training`."""
        return any(self._workers.exchange(bool(self.model.stop_training)))

    def get_state(self) -> dict[str, Any]:
        if not self.is_running:
            return dict(self._saved)
        return self.states.get_state() | {"first_rates": self._first_rates}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores the callbacks' state, but waits for `on_train_begin` if that has not yet run."""
        self._saved = state
        if self.is_running:
            self.states.set_state(state)

    def _ending_epoch(self, key: str) -> _Context:
        """Hook for subclasses: a context manager around the `on_epoch_end` of callback `key`."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _redirect_non_chief_files(self, redirect: Callable[[Any, str], _Context]) -> Iterator[None]:
        """Sends non-chief callbacks' files to temp folders, as a save needs all workers to run."""
        with contextlib.ExitStack() as stack:
            for callback in () if self._workers.is_chief else self._given:
                scratch = stack.enter_context(tempfile.TemporaryDirectory())
                stack.enter_context(redirect(callback, scratch))
            yield

    @contextlib.contextmanager
    def _at_given_rates(self) -> Iterator[None]:
        """Context manager that gives a resumed run its initial learning rates for `on_train_begin`.

        A scheduler may read the rate in that hook as its base, or set a first rate. On exit each
        rate returns to the checkpoint's, unless the hook set another value than in the saved run.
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


def as_list(callbacks: object) -> list[Any]:
    return tf.nest.flatten(getattr(callbacks, "callbacks", callbacks) or [])


def _redirect_files(callback: Any, folder: str) -> _Context:
    names = [name for kind, name in _PATHS.items() if is_keras(callback, f"callbacks.{kind}")]
    paths = {n: f"{folder}/file-{os.path.basename(getattr(callback, n))}" for n in names}
    return patched(callback, **paths) if paths else contextlib.nullcontext()
