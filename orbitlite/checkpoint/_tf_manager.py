"""Drives a `tf.train.CheckpointManager` for the Controller, on one worker or several."""

import os
import tempfile

import tensorflow as tf

from orbitlite.distribute.destinations import Destination


class TfManagerAdapter:
    """Saves under the number of the step, also where workers share the manager's folder.

    TensorFlow's manager has no public way to ask whether a save is due, to save one step twice,
    or to hear of another process's save. Those take its private attributes, here alone.

    Attributes:
        destination: The manager's files, for `assign_writers`.
    """

    def __init__(self, manager: tf.train.CheckpointManager, in_background: bool) -> None:
        self._manager = manager
        self._in_background = in_background
        self.destination = Destination(manager._prefix)

    @property
    def restores_only(self) -> bool:
        """Whether the manager has no interval. Programs restore through such a one, by custom."""
        return not self._manager.checkpoint_interval

    def restore(self, path: str | None) -> str | None:
        """Loads `path`, or else the newest checkpoint, and returns the path of what it loaded."""
        self.sync()
        if path is None:
            return self._manager.restore_or_initialize()
        self._manager.checkpoint.restore(os.fspath(path))
        return path

    def save(self, step: int) -> str | None:
        """Saves, even if this step was saved before."""
        self._manager._last_checkpoint_step = None
        return self.save_if_due(step, check_interval=False)

    def save_if_due(self, step: int, *, check_interval: bool) -> str | None:
        """Saves a step that is new and, if asked, an interval past the last. Returns the path."""
        if not self.destination.is_mine:
            return self._follow_writer(step, check_interval)
        options = tf.train.CheckpointOptions(enable_async=self._in_background)
        return self._manager.save(
            checkpoint_number=step, check_interval=check_interval, options=options
        )

    def sync(self) -> None:
        """Waits for a save that runs in the background."""
        if self._in_background:
            self._manager.sync()

    def _follow_writer(self, step: int, check_interval: bool) -> str | None:
        """Saves to a scratch folder whenever the worker that owns the real one saves.

        Two workers that write one path crash. Yet reading a sync-on-read variable is a
        collective, so a worker that saved alone would wait for ever.
        """
        manager = self._manager
        if manager.checkpoint_interval is not None:
            now, last = int(manager._step_counter.numpy()), manager._last_checkpoint_step
            too_soon = last is not None and now < last + manager.checkpoint_interval
            if now == last or (check_interval and too_soon):
                return None
            manager._last_checkpoint_step = now
        options = tf.train.CheckpointOptions(enable_async=self._in_background)
        with tempfile.TemporaryDirectory(prefix="orbitlite-") as scratch:
            manager.checkpoint.save(os.path.join(scratch, "ckpt"), options)
            self.sync()
        manager._latest_checkpoint = f"{self.destination.prefix}-{step}"  # For a later restore.
        return manager.latest_checkpoint
