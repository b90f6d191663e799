"""Runs the callbacks of `fit` and `evaluate`, which may evaluate or recompile the model."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base.types import CompiledModel
from orbitlite._callbacks.base import StepCallback
from orbitlite._callbacks.runner import CallbackRunner, as_list
from orbitlite._compat import callbacks as keras_callbacks
from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.patches import override_attributes, patched
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._keras import trainable
from orbitlite._keras.refusals import Refusal
from orbitlite._loop.save_on_error import SaveOnError
from orbitlite._placement.placement import Placement

_LONGEST_LOOP = 100
# A method that a model has only during a hook. It saves the metrics until the end of the hook.
KEEP_METRICS = "orbitlite_keep_metrics"


class FitCallbacks(CallbackRunner):
    """Runs the Keras callbacks of one call of `orbitlite.fit` or `orbitlite.evaluate`."""

    def __init__(
        self, model: CompiledModel, callbacks: Any, placement: Placement, folder: str | None = None
    ) -> None:
        given = as_list(callbacks)
        others = [one for one in given if not is_keras(one, "callbacks.BackupAndRestore")]
        self.has_backup = len(others) < len(given)
        if self.has_backup and folder is not None:
            logging.warning("`BackupAndRestore` is left out, since `model_dir` resumes the run.")
            given, self.has_backup = others, False
        for callback in given:
            if getattr(callback, "steers_fit", False):
                raise Refusal.RESUME.error(f"`callbacks` holds {callback!r}")
        super().__init__(model, given, placement.workers, folder)
        self.placement, self.is_saved = placement, folder is not None
        self.save_on_error = SaveOnError()
        self._as_given = callbacks
        self._before_epoch_end: dict[str, Any] | None = None  # The state after the last batch.
        self._before_error: dict[str, Any] = {}  # Saved in place of a failed callback's state.
        stops = any(is_keras(one, "callbacks.TerminateOnNaN") for one in given)
        self.stops_on_nan = any(placement.workers.exchange(stops))
        self.accept_model()

    @property
    def is_recompiled(self) -> bool:
        """Whether a callback has replaced the optimizer, recompiled, or forced a new trace."""
        model, (stamp, optimizer) = self.model, self._accepted
        return compiled.trainable_state(model) is not stamp or model.optimizer is not optimizer

    def accept_model(self) -> None:
        """Resets `is_recompiled` to False. Call it when building a new Trainer for the model."""
        self._accepted = compiled.trainable_state(self.model), self.model.optimizer

    def max_steps_per_loop(self, kind: str) -> int:
        """Returns the most steps between two calls of the `"train"` or `"test"` batch hooks."""
        fused = compiled.steps_per_execution(self.model)
        is_needed = any(needs_each_batch(one, kind) for one in self._given)
        is_needed = any(self._workers.exchange(is_needed))  # The chief may have more callbacks.
        if is_needed and fused == 1 and kind == "train" and self.placement.scheduler:
            case = "`callbacks` has batch hooks, and `steps_per_loop` is None"
            raise Refusal.BATCH_HOOKS.error(case)
        return fused if fused > 1 or is_needed else _LONGEST_LOOP

    @contextlib.contextmanager
    def running(self, **params: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for callback in self._given:
                if getattr(callback, "save_before_preemption", False):
                    if not callback.save_freq:
                        raise Refusal.ONLY_ON_PREEMPTION.error("`save_freq` is False")
                    logging.warning("`save_before_preemption` is not used. Pass a `model_dir`.")
                    # With this flag, tf_keras would ask a cloud metadata server where it runs.
                    stack.enter_context(patched(callback, save_before_preemption=False))
            with self._hook_scope():
                stack.enter_context(super().running(**params))
            stack.enter_context(self._redirect_non_chief_files(keras_callbacks.redirect_backup))
            yield

    def evaluating(
        self, verbose: int, steps: int | None
    ) -> contextlib.AbstractContextManager[None]:
        """Context manager that sets `callback_list` for `evaluate`, to the user's own if given."""
        if not is_keras(self._as_given, "callbacks.CallbackList"):
            return self.opened(history=False, verbose=verbose, epochs=1, steps=steps)
        self.callback_list = self._as_given
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def summaries(self, step: tf.Variable) -> Iterator[None]:
        """While active, sends `tf.summary` calls to a TensorBoard callback that logs per batch."""
        with contextlib.ExitStack() as stack:
            for board in self._given:
                if period := keras_callbacks.summary_period(board):
                    stack.enter_context(keras_callbacks.train_writer(board).as_default(step))
                    stack.enter_context(tf.summary.record_if(lambda n=period: step % n == 0))
            yield

    def call(self, hook: str, *args: object) -> None:
        with self._hook_scope():
            super().call(hook, *args)

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Context manager. If validation raises, checkpoints get the callbacks' prior state."""
        before = self._before_epoch_end = self._saved_state()
        try:
            yield
        except Exception:  # But whether the averages are swapped in has to stay true.
            swapped = keras_callbacks.EMA_SWAPPED
            self._before_error = {key: own for key, own in before.items() if swapped not in own}
            raise

    def end_epoch(self, epoch: int, logs: dict[str, Any], done: list[str]) -> None:
        if self._before_epoch_end is None:  # The epoch had no validation.
            self._before_epoch_end = self._saved_state()
        try:
            with self._hook_scope():
                super().end_epoch(epoch, logs, done)
        finally:
            self._before_epoch_end = None

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | self._before_error

    def _saved_state(self) -> dict[str, Any]:
        return self.states.get_state() if self.is_saved else {}

    def _ending_epoch(self, key: str) -> contextlib.AbstractContextManager[None]:
        def prepare_retry(_: Exception) -> bool:  # A resumed run repeats the validation too.
            self._before_error = {key: (self._before_epoch_end or {}).get(key, {})}
            return not self.model.stop_training  # In mid-epoch, no checkpoint holds that flag.

        return self.save_on_error.guard(prepare_retry)

    @contextlib.contextmanager
    def _hook_scope(self) -> Iterator[None]:
        """While active, lets a callback call `model.evaluate` or `*_on_batch` during training.

        The training metrics are restored on exit, though an earlier `reset_metrics` call persists.
        """
        model: Any = self.model
        make = model.make_train_function
        kept: dict[int, tuple[tf.Variable, tf.Tensor]] = {}

        def keep_metrics() -> None:
            held = () if kept else (v for metric in model.metrics for v in variables_of(metric))
            for copy in (c for v in held for c in self.placement.copies(backing_variable(v))):
                kept[id(copy)] = copy, copy.read_value()

        def remake(force: bool = False) -> object:
            if force or model.train_function is None:  # Keras then reads `trainable` anew.
                trainable.count_as_compiled(model)
            return make(force=force)

        stand_ins = {
            "evaluate": _preceded(model.evaluate, keep_metrics),
            "test_on_batch": _preceded(model.test_on_batch, keep_metrics),
            "train_on_batch": _preceded(_preceded(model.train_on_batch, keep_metrics), make),
            "make_train_function": remake,
            compiled.TRAINABLE_STATE_CHECK: lambda: None,
            KEEP_METRICS: keep_metrics,
        }
        strategy = model.distribute_strategy  # The `fit` of tf_keras calls hooks in its scope.
        is_keras_3 = flavour_of(model) is Flavour.KERAS_3
        is_entered = is_keras_3 or strategy is tf.distribute.get_strategy()
        scope = contextlib.nullcontext if is_entered else strategy.scope
        try:
            with override_attributes(model, **stand_ins), scope():
                yield
        finally:
            for variable, value in kept.values():
                variable.assign(value)


def needs_each_batch(callback: Any, kind: str) -> bool:
    """Whether `callback` must be called after every batch of `kind`, `"train"` or `"test"`."""
    if isinstance(callback, StepCallback):
        return callback.needs_each_batch and kind == "train"
    names = [f"on_{kind}_batch_begin", f"on_{kind}_batch_end"]
    names += ["on_batch_begin", "on_batch_end"] if kind == "train" else []
    methods = (getattr(callback, name, keras_callbacks.ignore) for name in names)
    hooks = [hook for hook in methods if not keras_callbacks.is_empty_hook(hook)]
    if not all(map(compiled.is_stock, hooks)):
        return True
    # Whether a stock callback uses its hooks depends on its settings.
    if not hooks or is_keras(callback, "callbacks.ProgbarLogger"):
        return False
    if is_keras(callback, "callbacks.TensorBoard"):
        is_timing = keras_callbacks.is_profiling(callback) or callback.write_steps_per_second
        return bool(keras_callbacks.summary_period(callback) or (is_timing and kind == "train"))
    return getattr(callback, "save_freq", None) != "epoch"


def _preceded(method: Callable[..., object], first: Callable[[], object]) -> Callable[..., object]:
    @functools.wraps(method)
    def call(*args: object, **kwargs: object) -> object:
        first()
        return method(*args, **kwargs)

    return call
