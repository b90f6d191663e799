"""The callbacks of `fit` and `evaluate`: what they need of the run, and what they do to it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base.types import CompiledModel
from orbitlite._callbacks.runner import Hooks, listed, steers_fit
from orbitlite._compat import callbacks as keras_callbacks
from orbitlite._compat import compiled, trainable
from orbitlite._compat.detect import flavour_of, is_keras
from orbitlite._compat.patches import override_attributes
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._keras.refusals import Refusal
from orbitlite._placement.placement import Placement

_LONGEST_LOOP = 100

# The hooks that are being called, by the id of their model.
_calling: weakref.WeakValueDictionary[int, "FitHooks"] = weakref.WeakValueDictionary()


def before_evaluating(model: CompiledModel) -> None:
    """Hears that the model's metrics are about to be reset. If a callback does so, it is undone."""
    if hooks := _calling.get(id(model)):
        hooks.keep_metrics()


class FitHooks(Hooks):
    """Also watches the model, which callbacks may evaluate or compile.

    Attributes:
        has_backup: Whether a BackupAndRestore is among the callbacks.
        stops_on_nan: Whether one of them ends the run at a loss that is not finite.
    """

    def __init__(
        self,
        model: CompiledModel,
        callbacks: object,
        placement: Placement,
        directory: str | None = None,
    ) -> None:
        given = listed(callbacks)
        if directory is not None and any(map(_is_backup, given)):
            logging.warning("`BackupAndRestore` is left out, since `model_dir` resumes the run.")
            given = [callback for callback in given if not _is_backup(callback)]
        super().__init__(model, given, placement.workers, directory)
        self._as_given = callbacks
        self._placement = placement
        self._kept: list[tuple[tf.Variable, tf.Tensor]] | None = None
        self.has_backup = any(map(_is_backup, given))
        stops = any(is_keras(one, "callbacks.TerminateOnNaN") for one in given)
        self.stops_on_nan = any(placement.workers.exchange(stops))
        self.accept_model()

    @property
    def is_saved(self) -> bool:
        """Whether the run has a folder."""
        return self._directory is not None

    @property
    def callback_list(self) -> Any:
        """Keras's `CallbackList` of them."""
        return self._list

    @property
    def is_recompiled(self) -> bool:
        """Whether a callback has done what makes Keras trace its step again."""
        stamp, optimizer = self._accepted
        return compiled.stamp(self._model) is not stamp or self._model.optimizer is not optimizer

    def accept_model(self) -> None:
        """Hears that the step is being made from the model as it is now."""
        self._accepted = compiled.stamp(self._model), self._model.optimizer

    def steps_between(self, kind: str) -> int:
        """Returns the most steps that may lie between two calls of the batch hooks of that kind."""
        fused = compiled.steps_per_execution(self._model)
        is_heard = any(keras_callbacks.hears_batches(one, kind) for one in self._given)
        is_heard = any(self._workers.exchange(is_heard))  # The chief may have callbacks of its own.
        if is_heard and fused == 1 and kind == "train" and self._placement.scheduler:
            raise Refusal.BATCH_HOOKS.error(
                "`callbacks` has batch hooks, and `steps_per_loop` is None"
            )
        return fused if fused > 1 or is_heard else _LONGEST_LOOP

    @contextlib.contextmanager
    def running(self, **params: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for callback in self._given:
                if getattr(callback, "save_before_preemption", False):
                    if not callback.save_freq:
                        raise Refusal.ONLY_ON_PREEMPTION.error("`save_freq` is False")
                    logging.warning("`save_before_preemption` is not used. Pass a `model_dir`.")
                    stack.enter_context(keras_callbacks.without_cloud(callback))
            with self._watching():
                stack.enter_context(super().running(**params))
            stack.enter_context(self.redirect_non_chief_files(keras_callbacks.backing_up_into))
            yield

    def evaluating(
        self, verbose: int, steps: int | None
    ) -> contextlib.AbstractContextManager[None]:
        """Returns the context of an evaluation alone. A `CallbackList` may be that of a `fit`."""
        if not is_keras(self._as_given, "callbacks.CallbackList"):
            return self.listening(history=False, verbose=verbose, epochs=1, steps=steps)
        self._list = self._as_given
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def summaries(self, step: tf.Variable) -> Iterator[None]:
        """Inside, a step's own calls of `tf.summary` go to a TensorBoard that takes batches."""
        with contextlib.ExitStack() as stack:
            for board in self._given:
                if period := keras_callbacks.summary_period(board):
                    stack.enter_context(keras_callbacks.train_writer(board).as_default(step))
                    stack.enter_context(tf.summary.record_if(lambda n=period: step % n == 0))
            yield

    def call(self, hook: str, *args: object) -> None:
        with self._watching():
            super().call(hook, *args)

    def end_epoch(self, epoch: int, logs: dict[str, Any], done: list[str]) -> None:
        with self._watching():
            super().end_epoch(epoch, logs, done)

    def keep_metrics(self) -> None:
        """Has the model's metrics get their present values back when the hook under way ends."""
        if self._kept is None:
            held = (v for metric in self._model.metrics for v in variables_of(metric))
            copies = (c for v in held for c in self._placement.copies(backing_variable(v)))
            self._kept = [(copy, copy.read_value()) for copy in copies]

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """The context of a hook. A plain `reset_metrics` is meant to last, and so is let be."""
        model: Any = self._model
        make = model.make_train_function
        stand_ins = {
            "evaluate": _after(self.keep_metrics, model.evaluate),
            "test_on_batch": _after(self.keep_metrics, model.test_on_batch),
            "train_on_batch": _after(make, _after(self.keep_metrics, model.train_on_batch)),
            "make_train_function": functools.partial(self._remake, make),
            **trainable.keeping_compiled_state(),
        }
        outer, _calling[id(model)] = _calling.get(id(model)), self
        try:
            with override_attributes(model, **stand_ins), keras_callbacks.scope_of_hooks(model):
                yield
        finally:
            del _calling[id(model)]
            _calling.update({id(model): outer} if outer else {})
            kept, self._kept = self._kept, None
            for variable, value in kept or ():
                variable.assign(value)

    def _remake(self, make: Callable[..., object], force: bool = False) -> object:
        if force or self._model.train_function is None:  # Keras then reads `trainable` anew.
            trainable.count_as_compiled(self._model)
        return make(force=force)

    def _refusal(self, callback: object, model: CompiledModel) -> str | None:
        if steers_fit(callback):
            raise Refusal.RESUME.error(f"`callbacks` holds {callback!r}")
        if (other := flavour_of(callback)) not in (None, own := flavour_of(model)):
            case = f"`callbacks` holds {callback!r}, from {other}, but the model is from {own}"
            raise Refusal.OTHER_KERAS.error(case)
        return keras_callbacks.refusal(callback, model)


def _is_backup(callback: object) -> bool:
    return is_keras(callback, "callbacks.BackupAndRestore")


def _after(first: Callable[[], object], method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def call(*args: object, **kwargs: object) -> object:
        first()
        return method(*args, **kwargs)

    return call
