"""Accessors and patches for the private names through which each Keras drives its callbacks."""

import contextlib
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from orbitlite._compat import compiled, optimizers
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.patches import patched

EMA_SWAPPED = "_ema_weights_in_model"  # Whether SwapEMAWeights has the averages in the model.
_Patch = contextlib.AbstractContextManager[None]


def ignore(*args: Any, **kwargs: Any) -> None:
    """A hook that does nothing."""


def calling_list(callback: Any) -> Any:
    """Searches the call stack for the `CallbackList` that is calling `callback`; None if absent."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner: Any = frame.f_locals.get("self")
            if is_keras(owner, "callbacks.CallbackList") and callback in owner.callbacks:
                return owner
    return None


def new_list(model: Any, callbacks: Sequence[Any], history: bool, **params: Any) -> Any:
    """Builds the `CallbackList` of the model's Keras. `params["verbose"]` adds a progress bar."""
    flavour: Any = flavour_of(model)
    kind = flavour.module.callbacks.CallbackList
    arguments = list(callbacks), history, params["verbose"] != 0, model
    if flavour is Flavour.KERAS_3:
        return kind(*arguments, **params)
    made = object.__new__(kind)
    with patched(made, _disallow_batch_hooks_in_ps_strategy=ignore):  # Our hooks wait for steps.
        made.__init__(*arguments, **params)
    made._check_timing &= False  # It would compare each hook with one step. `&=` raises if renamed.
    # By itself, a TensorBoard writes batch summaries only beside a progress bar.
    made._should_call_train_batch_hooks |= any(map(summary_period, callbacks))
    return made


def is_empty_hook(hook: Callable[..., object]) -> bool:
    return getattr(hook, "_is_default", hook is ignore)


def summary_period(callback: Any) -> int | None:
    """Returns `update_freq` if `callback` is a TensorBoard that logs batches, or else None."""
    is_board = is_keras(callback, "callbacks.TensorBoard")
    return callback.update_freq if is_board and callback.update_freq != "epoch" else None


def is_profiling(board: Any) -> bool:
    return board._should_trace


def train_writer(board: Any) -> Any:
    return board._train_writer


def private_state(callback: Any) -> dict[str, Any]:
    """Returns a built-in Keras callback's private state by attribute. Raises if one was renamed."""
    names = [EMA_SWAPPED] * hasattr(callback, EMA_SWAPPED)
    if is_keras(callback, "callbacks.ModelCheckpoint"):
        names += ["_batches_seen_since_last_saving", "_last_batch_seen"]
    if is_keras(callback, "callbacks.TensorBoard"):
        names.append("_global_train_batch")
        if flavour_of(callback) is Flavour.KERAS_3:
            names.append("_global_test_batch")
    return {name: getattr(callback, name) for name in names}


def set_step_count(model: Any, kind: str, steps: int) -> None:
    """Sets tf_keras's `"train"` or `"test"` step counter, for its progress bar and TensorBoard."""
    if flavour_of(model) is Flavour.TF_KERAS:
        getattr(model, f"_{kind}_counter").assign(steps)


def count_updates(model: Any) -> int | None:
    """Returns the optimizer's iterations in Keras 3 with `steps_per_execution` > 1, else None.

    There, `model.fit`'s batch numbers overcount if data ends partway through a group of steps.
    """
    if flavour_of(model) is not Flavour.KERAS_3 or compiled.steps_per_execution(model) == 1:
        return None
    inner = map(optimizers.unwrapped, compiled.optimizers_of(model))
    return max((int(optimizer._iterations.numpy()) for optimizer in inner), default=None)


def backed_up_position(model: Any, epoch: int, length: int | None) -> tuple[int, int]:
    """Returns where BackupAndRestore resumes, else (`epoch`, 0). `length` is steps per epoch."""
    if flavour_of(model) is Flavour.TF_KERAS:
        epoch, batch = model._maybe_load_initial_counters_from_ckpt(length, epoch)
        return int(epoch), int(batch)
    restored, model._initial_epoch = model._initial_epoch, None
    return restored or epoch, 0


def redirect_backup(callback: Any, folder: str) -> _Patch:
    """Returns a context manager that makes a Keras 3 BackupAndRestore write into `folder`."""
    is_backup = is_keras(callback, "callbacks.BackupAndRestore")
    if not is_backup or flavour_of(callback) is Flavour.TF_KERAS:
        return contextlib.nullcontext()
    names = [name for name in vars(callback) if name.endswith("_path")]
    paths = {name: os.path.join(folder, os.path.basename(vars(callback)[name])) for name in names}
    return patched(callback, backup_dir=os.path.join(folder, "backup"), **paths)


def starting_at(model: Any, epoch: int) -> _Patch:
    """Returns a context manager for `on_train_begin` that makes `model.fit` start at `epoch`."""
    if flavour_of(model) is Flavour.KERAS_3:
        return patched(model, _initial_epoch=epoch)
    return patched(model, _maybe_load_initial_counters_from_ckpt=lambda *_: (epoch, 0))
