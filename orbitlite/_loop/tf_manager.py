"""Adapts a `tf.train.CheckpointManager` to the Controller, on one worker or several."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator

import tensorflow as tf

from orbitlite._base.types import Strategy
from orbitlite._compat import tf_checkpoints
from orbitlite._placement.destinations import Destination


@dataclasses.dataclass
class TfManager:
    """Gives TensorFlow's manager the methods of orbitlite's. Workers may share its folder."""

    manager: tf.train.CheckpointManager
    strategy: Strategy
    options: tf.train.CheckpointOptions

    def __post_init__(self) -> None:
        self.is_saving = self.options.enable_async  # Only `sync` can tell that a save has ended.
        self.destination = Destination(os.path.join(self.manager.directory, "checkpoint"))

    def restore_or_initialize(self) -> str | None:
        self.sync()
        with self.strategy.scope():  # Restoring can create variables, such as optimizer slots.
            return self.manager.restore_or_initialize()

    def restore(self, path: str) -> str:
        self.sync()
        with self.strategy.scope():
            self.manager.checkpoint.restore(os.fspath(path))
        return path

    def follow(
        self, timeout: float | None, timeout_fn: Callable[[], bool] | None, last_step: int | None
    ) -> Iterator[str]:
        folder = self.manager.directory
        for path in tf.train.checkpoints_iterator(folder, timeout=timeout, timeout_fn=timeout_fn):
            yield self.restore(path)
            number = path.rpartition("-")[2]
            if last_step is not None and number.isdecimal() and int(number) >= last_step:
                return

    def save(self, step: int, check_interval: bool, *, again: bool = False) -> str | None:
        """Saves under the number of the step. Only with `again` is a step saved twice."""
        manager = self.manager
        if again:
            tf_checkpoints.forget_last_save(manager)
        elif not manager.checkpoint_interval:
            return None  # Programs use such a manager to restore from another run's folder.
        if self.destination.is_mine:
            return manager.save(
                checkpoint_number=step, check_interval=check_interval, options=self.options
            )
        # Two workers that write one path crash. Yet reading a sync-on-read variable is a
        # collective, so a worker that saved alone would wait for ever.
        if not tf_checkpoints.pretend_to_save(manager, step, check_interval):
            return None
        with tempfile.TemporaryDirectory(prefix="orbitlite-") as scratch:
            manager.checkpoint.write(os.path.join(scratch, "ckpt"), self.options)
            self.sync()
        return manager.latest_checkpoint

    def sync(self) -> None:
        if self.options.enable_async:
            self.manager.sync()
