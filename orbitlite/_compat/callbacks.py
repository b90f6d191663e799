"""How each Keras calls its callbacks, what state they have, and where one can steer `model.fit`."""

import contextlib
import inspect
import os
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._compat import compiled, optimizers
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.patches import override_attributes, patched

_PATHS = {"CSVLogger": "filename", "ModelCheckpoint": "filepath", "TensorBoard": "log_dir"}
_BACKUP = "callbacks.BackupAndRestore"
# A callback may lack any of these, if its Keras does or if it has overridden the hook that sets it.
_PUBLIC_STATE = {
    "EarlyStopping": ("monitor", "wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "History": ("epoch", "history"),
    "ModelCheckpoint": ("monitor", "best", "epochs_since_last_save"),
    "ReduceLROnPlateau": ("monitor", "wait", "best", "cooldown_counter"),
}
SWAPPED = "_ema_weights_in_model"  # Whether SwapEMAWeights has the averages in the model.


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


class Callback:
    """A callback that counts real steps. It derives from neither Keras, and so serves both."""

    model: Any = None
    params: Any = None
    needs_each_batch = False
    _supports_tf_logs = True  # Or tf_keras would wait for the device after each step.

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: Any) -> None:
        self.params = params

    on_train_begin = on_train_end = on_epoch_begin = on_epoch_end = _ignore
    on_test_begin = on_test_end = on_predict_begin = on_predict_end = _ignore
    on_batch_begin = on_batch_end = on_test_batch_begin = on_test_batch_end = _ignore
    on_predict_batch_begin = on_predict_batch_end = _ignore

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first_batch, self._updates = batch, _count_updates(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps, length = batch + 1 - self._first_batch, self.params.get("steps")
        if self._updates is not None and (length is None or batch >= length):
            updates = (_count_updates(self.model) or 0) - self._updates
            steps = updates if 0 < updates < steps else steps
        self.after_steps(steps, batch, logs or {})

    def after_steps(self, steps: int, batch: int, logs: dict[str, Any]) -> None:
        """Hears of an execution of that many steps, of which Keras calls the last `batch`."""

    def move(self, *, to_end: bool) -> Any:
        """Becomes the first or the last callback of the list that is calling, and returns that."""
        if (calling := calling_list(self)) is not None:
            others = [callback for callback in calling.callbacks if callback is not self]
            # A new list, since Keras is going through the old one.
            calling.callbacks = [*others, self] if to_end else [self, *others]
        return calling

    def _implements_train_batch_hooks(self) -> bool:
        return True

    _implements_test_batch_hooks = _implements_train_batch_hooks

    def _implements_predict_batch_hooks(self) -> bool:
        return False


def calling_list(callback: Any) -> Any:
    """Returns the `CallbackList` that is calling `callback` now, or None.

    Keras tells a callback of the model but not of its fellows, so this looks up the stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner: Any = frame.f_locals.get("self")
            if is_keras(owner, "callbacks.CallbackList") and callback in owner.callbacks:
                return owner
    return None


def new_list(model: Any, callbacks: Sequence[Any], history: bool, **params: Any) -> Any:
    """Returns the model's kind of `CallbackList`, with a progress bar if it is `verbose`."""
    flavour: Any = flavour_of(model)
    made = object.__new__(flavour.module.callbacks.CallbackList)
    with override_attributes(
        made, _disallow_batch_hooks_in_ps_strategy=_ignore
    ):  # Ours wait for the steps.
        made.__init__(list(callbacks), history, params["verbose"] != 0, model, **params)
    if flavour is Flavour.TF_KERAS:
        made._check_timing = False  # It would compare each hook with a single step.
        # By itself, a TensorBoard writes batch summaries only beside a progress bar.
        made._should_call_train_batch_hooks |= any(map(summary_period, callbacks))
    return made


def logs_for_epoch_end(callbacks: Any, logs: dict[str, Any]) -> dict[str, Any]:
    """Returns the logs as that `CallbackList` would hand them to its members."""
    handed: list[dict[str, Any]] = []
    listener = types.SimpleNamespace(on_epoch_end=lambda _, logs: handed.append(logs))
    with override_attributes(callbacks, callbacks=[listener]):
        callbacks.on_epoch_end(0, dict(logs))
    return handed[0]


def hears_batches(callback: Any, kind: str) -> bool:
    """Whether it must hear of each single batch of that kind, `"train"` or `"test"`."""
    if isinstance(callback, Callback):
        return callback.needs_each_batch and kind == "train"
    names = [f"on_{kind}_batch_begin", f"on_{kind}_batch_end"]
    names += ["on_batch_begin", "on_batch_end"] if kind == "train" else []
    # Keras marks its empty hooks. A stock callback is asked whether its settings use its own.
    methods = [getattr(callback, name, _ignore) for name in names]
    hooks = [hook for hook in methods if not getattr(hook, "_is_default", hook is _ignore)]
    if not all(map(compiled.is_stock, hooks)):
        return True
    if not hooks or is_keras(callback, "callbacks.ProgbarLogger"):
        return False
    if is_keras(callback, "callbacks.TensorBoard"):
        is_timing = callback._should_trace or callback.write_steps_per_second
        return bool(summary_period(callback) or (is_timing and kind == "train"))
    return getattr(callback, "save_freq", None) != "epoch"


def summary_period(callback: Any) -> int | None:
    """Returns the batches between two summaries, if it is a TensorBoard that writes such."""
    is_board = is_keras(callback, "callbacks.TensorBoard")
    return callback.update_freq if is_board and callback.update_freq != "epoch" else None


def train_writer(board: Any) -> Any:
    """Returns the summary writer that a TensorBoard has for training."""
    return board._train_writer


def refusal(callback: Any, model: Any) -> str | None:
    """Returns why this callback cannot work outside the model's own `fit`, with the remedy."""
    own, other = flavour_of(model), flavour_of(callback)
    if other not in (None, own):
        return f"it is from {other}, and the model from {own}. Take both from one Keras"
    if other is None and not hasattr(callback, "set_model"):
        return "it is no callback. Pass an instance of a `keras.callbacks.Callback`"
    return None


def attributes_of(callback: Any) -> dict[str, Any]:
    """Returns those that hold a stock callback's state. Raises if a private one was renamed."""
    kinds = [kind for kind in _PUBLIC_STATE if is_keras(callback, f"callbacks.{kind}")]
    names = [name for kind in kinds for name in _PUBLIC_STATE[kind] if hasattr(callback, name)]
    names += [SWAPPED] * hasattr(callback, SWAPPED)
    if "ModelCheckpoint" in kinds:
        names += ["_batches_seen_since_last_saving", "_last_batch_seen"]
    if is_keras(callback, "callbacks.TensorBoard"):
        names.append("_global_train_batch")
        if flavour_of(callback) is Flavour.KERAS_3:
            names.append("_global_test_batch")
    return {name: getattr(callback, name) for name in names}


def appending(logger: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a CSVLogger that begins keeps the rows of its file."""
    return patched(logger, append=True)


def writing_into(callback: Any, folder: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a stock callback's files go to that folder."""
    names = [name for kind, name in _PATHS.items() if is_keras(callback, f"callbacks.{kind}")]
    paths = {
        n: os.path.join(folder, f"file-{os.path.basename(getattr(callback, n))}") for n in names
    }
    return patched(callback, **paths) if paths else contextlib.nullcontext()


def showing(model: Any, optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which that is `model.optimizer`, a name that `compile` may create."""
    return (patched if hasattr(model, "optimizer") else override_attributes)(
        model, optimizer=optimizer
    )


@contextlib.contextmanager
def replacing_steps(
    model: Any, calling: Any, step: Callable[[Any], Any], after_step: Callable[..., None]
) -> Iterator[None]:
    """Inside, `fit` calls these in the place of its step and of the batch hooks of its list."""
    with (
        patched(model, train_function=step),
        patched(calling, on_train_batch_begin=_ignore, on_train_batch_end=after_step),
    ):
        yield


def scope_of_hooks(model: Any) -> contextlib.AbstractContextManager[object]:
    """Returns the context in which `fit` calls hooks. In tf_keras, that is the model's strategy."""
    strategy = model.distribute_strategy
    is_entered = flavour_of(model) is Flavour.KERAS_3 or strategy is tf.distribute.get_strategy()
    return contextlib.nullcontext() if is_entered else strategy.scope()


def note_steps(model: Any, kind: str, steps: int) -> None:
    """Sets a count of `"train"` or `"test"` steps that tf_keras's bar and TensorBoard read."""
    if flavour_of(model) is Flavour.TF_KERAS:
        getattr(model, f"_{kind}_counter").assign(steps)


def backed_up_place(model: Any, epoch: int, length: int | None) -> tuple[int, int]:
    """Returns the epoch and batch that a BackupAndRestore has restored, or else `epoch` and 0."""
    if flavour_of(model) is Flavour.TF_KERAS:
        epoch, batch = model._maybe_load_initial_counters_from_ckpt(length, epoch)
        return int(epoch), int(batch)
    restored, model._initial_epoch = model._initial_epoch, None
    return restored or epoch, 0


def without_cloud(callback: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a BackupAndRestore does not ask a metadata server where it is."""
    return patched(callback, save_before_preemption=False)


def backing_up_into(callback: Any, folder: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a BackupAndRestore of Keras 3 leaves the chief's files alone."""
    if flavour_of(callback) is Flavour.TF_KERAS or not is_keras(callback, _BACKUP):
        return contextlib.nullcontext()
    names = [name for name in vars(callback) if name.endswith("_path")]
    paths = {name: os.path.join(folder, os.path.basename(vars(callback)[name])) for name in names}
    return patched(callback, backup_dir=os.path.join(folder, "backup"), **paths)


def starting_at(model: Any, epoch: int) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a `fit` that has just called `on_train_begin` starts there."""
    if flavour_of(model) is Flavour.KERAS_3:
        return patched(model, _initial_epoch=epoch)
    return patched(model, _maybe_load_initial_counters_from_ckpt=lambda *_: (epoch, 0))


def _count_updates(model: Any) -> int | None:
    """Returns a count that rises with each step, if this `fit` can misreport its steps.

    Keras 3 numbers the last execution of an epoch as if it had been a full one.
    """
    if flavour_of(model) is not Flavour.KERAS_3 or compiled.steps_per_execution(model) == 1:
        return None
    inner = map(optimizers.unwrapped, compiled.optimizers_of(model))
    return max((int(optimizer._iterations.numpy()) for optimizer in inner), default=None)
