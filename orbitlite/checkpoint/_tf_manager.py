"""Drives a `tf.train.CheckpointManager` for the Controller, on one worker or several."""

import os
import tempfile

import tensorflow as tf
from absl import logging

from orbitlite.distribute.destinations import Destination


class TfManagerAdapter:
    """Saves under the number of the step, also where workers share the manager's folder.

    TensorFlow's manager has no public way to ask whether a save is due, to save one step twice,
    or to hear of another process's save. Those take its private attributes, here alone.

    Attributes:
        manager: TensorFlow's manager.
        destination: The manager's files, for `assign_writers`.
    """

    def __init__(self, manager: tf.train.CheckpointManager, in_background: bool) -> None:
        self.manager = manager
        self._options = tf.train.CheckpointOptions(enable_async=in_background)
        self._has_warned = False
        self.destination = Destination(os.path.join(manager.directory, "checkpoint"))

    def warn_if_restore_only(self) -> None:
        """Says, once, that no save will ever be due."""
        if not self.manager.checkpoint_interval and not self._has_warned:
            self._has_warned = True
            logging.warning(
                "Training will save nothing, because `checkpoint_manager` has no interval. Give "
                "it `checkpoint_interval` and `step_counter`, or call `save_checkpoint()`."
            )

    def restore(self, path: str | None) -> str | None:
        """Loads `path`, or else the newest checkpoint, and returns the path of what it loaded."""
        self.sync()
        if path is None:
            return self.manager.restore_or_initialize()
        self.manager.checkpoint.restore(os.fspath(path))
        return path

    def save(self, step: int) -> str | None:
        """Saves, even if this step was saved before."""
        self.manager._last_checkpoint_step = None
        return self._save(step, check_interval=False)

    def save_if_due(self, step: int, *, check_interval: bool) -> str | None:
        """Saves a step that is new and, if asked, an interval past the last. Returns the path."""
        # Programs use a manager without an interval to restore from another run's folder.
        return self._save(step, check_interval) if self.manager.checkpoint_interval else None

    def sync(self) -> None:
        """Waits for a save that runs in the background."""
        if self._options.enable_async:
            self.manager.sync()

    def _save(self, step: int, check_interval: bool) -> str | None:
        if not self.destination.is_mine:
            return self._follow_writer(step, check_interval)
        return self.manager.save(
            checkpoint_number=step, check_interval=check_interval, options=self._options
        )

    def _follow_writer(self, step: int, check_interval: bool) -> str | None:
        """Saves to a scratch folder whenever the worker that owns the real one saves.

        Two workers that write one path crash. Yet reading a sync-on-read variable is a
        collective, so a worker that saved alone would wait for ever.
        """
        manager = self.manager
        if manager.checkpoint_interval is not None:
            now, last = int(manager._step_counter.numpy()), manager._last_checkpoint_step
            too_soon = last is not None and now < last + manager.checkpoint_interval
            if now == last or (check_interval and too_soon):
                return None
            manager._last_checkpoint_step = now
        with tempfile.TemporaryDirectory(prefix="orbitlite-") as scratch:
            manager.checkpoint.save_counter.assign_add(1)
            manager.checkpoint.write(os.path.join(scratch, "ckpt"), self._options)
            self.sync()
        manager._latest_checkpoint = f"{manager._prefix}-{step}"  # For a later restore.
        return manager.latest_checkpoint
