"""Detects where epochs begin and end in a loop that counts only steps."""

import tensorflow as tf

__all__ = ["EpochHelper"]


class EpochHelper:
    """Detects epoch boundaries from `global_step`, for epochs of `epoch_steps` steps each."""

    def __init__(self, epoch_steps: int, global_step: tf.Variable) -> None:
        self._epoch_steps = epoch_steps
        self._global_step = global_step
        self._epoch: int | None = None
        self._first_step = 0
        self._is_open = False

    def epoch_begin(self) -> bool:
        """Starts an epoch at the current step and returns True, or False if one is in progress."""
        if self._is_open:
            return False
        self._first_step = self._step()
        self._epoch = self._first_step // self._epoch_steps
        self._is_open = True
        return True

    def epoch_end(self) -> bool:
        """Returns True, and ends the current epoch, if `global_step` has reached a later one."""
        if self._epoch is None or not self._is_open:
            raise ValueError("No epoch is open. Call `epoch_begin()` before `epoch_end()`.")
        self._is_open = self._step() // self._epoch_steps <= self._epoch
        return not self._is_open

    @property
    def batch_index(self) -> int:
        """The number of steps since `epoch_begin` last started an epoch."""
        return self._step() - self._first_step

    @property
    def current_epoch(self) -> int | None:
        """The zero-based epoch that `epoch_begin` last started, or None before the first."""
        return self._epoch

    def _step(self) -> int:
        return int(self._global_step.numpy())
