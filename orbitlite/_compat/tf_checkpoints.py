"""Accessors for the private state of TensorFlow's checkpoints and of their manager.

A manager has no public way to save one step twice, or to keep in step with another process's saves.
Each private name is read before it is set, so that one that is gone raises.
"""

from typing import Any

import tensorflow as tf


def forget_last_save(manager: tf.train.CheckpointManager) -> None:
    """Lets a manager with a `checkpoint_interval` save the step that it last saved once more."""
    if manager.checkpoint_interval is not None and manager._last_checkpoint_step is not None:
        manager._last_checkpoint_step = None


def pretend_to_save(manager: tf.train.CheckpointManager, number: int, check_interval: bool) -> bool:
    """Updates `manager` as if it saved checkpoint `number`. Returns False if no save is due."""
    if manager.checkpoint_interval is not None:
        now, last = int(manager._step_counter.numpy()), manager._last_checkpoint_step
        too_soon = last is not None and now < last + manager.checkpoint_interval
        if now == last or (check_interval and too_soon):
            return False
        manager._last_checkpoint_step = now
    manager.checkpoint.save_counter.assign_add(1)
    if manager._latest_checkpoint != (path := f"{manager._prefix}-{number}"):
        manager._latest_checkpoint = path  # For a later restore.
    return True


def object_graph(prefix: str) -> Any:
    """Returns the nodes of the object graph that `tf.train.Checkpoint` saved at `prefix`."""
    return tf.train.CheckpointView(prefix)._object_graph_proto.nodes
