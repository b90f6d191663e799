"""Adapts a `tf.train.CheckpointManager` to the Controller, on one worker or several."""

import os
import tempfile
from collections.abc import Callable, Iterator

import tensorflow as tf

from orbitlite._base.types import Strategy
from orbitlite._compat import tf_checkpoints
from orbitlite._placement.destinations import Destination


class TfManager:
    """Gives TensorFlow's manager the methods of orbitlite's. Workers may share its folder.

    Attributes:
        destination: The manager's files, for `assign_writers`.
        is_saving: Whether a save may be in progress. Only `sync` can tell that a save has ended.
    """

    def __init__(
        self,
        manager: tf.train.CheckpointManager,
        strategy: Strategy,
        options: tf.train.CheckpointOptions,
    ) -> None:
        self._manager = manager
        self._strategy = strategy
        self._options = options
        self.is_saving = options.enable_async
        self.destination = Destination(os.path.join(manager.directory, "checkpoint"))

    def restore_or_initialize(self) -> str | None:
        self.sync()
        with self._strategy.scope():  # Restoring can create variables, such as optimizer slots.
            return self._manager.restore_or_initialize()

    def restore(self, path: str) -> str:
        self.sync()
        with self._strategy.scope():
            self._manager.checkpoint.restore(os.fspath(path))
        return path

    def follow(
        self, timeout: float | None, timeout_fn: Callable[[], bool] | None, last_step: int | None
    ) -> Iterator[str]:
        folder = self._manager.directory
        for path in tf.train.checkpoints_iterator(folder, timeout=timeout, timeout_fn=timeout_fn):
            yield self.restore(path)
            number = path.rpartition("-")[2]
            if last_step is not None and number.isdecimal() and int(number) >= last_step:
                return

    def save(self, step: int, check_interval: bool, *, again: bool = False) -> str | None:
        """Saves under the number of the step. Only with `again` is a step saved twice."""
        manager = self._manager
        if again:
            tf_checkpoints.forget_last_save(manager)
        elif not manager.checkpoint_interval:
            return None  # Programs use such a manager to restore from another run's folder.
        if self.destination.is_mine:
            return manager.save(
                checkpoint_number=step, check_interval=check_interval, options=self._options
            )
        # Two workers that write one path crash. Yet reading a sync-on-read variable is a
        # collective, so a worker that saved alone would wait for ever.
        if not tf_checkpoints.pretend_to_save(manager, step, check_interval):
            return None
        with tempfile.TemporaryDirectory(prefix="orbitlite-") as scratch:
            manager.checkpoint.write(os.path.join(scratch, "ckpt"), self._options)
            self.sync()
        return manager.latest_checkpoint

    def sync(self) -> None:
        if self._options.enable_async:
            self._manager.sync()
