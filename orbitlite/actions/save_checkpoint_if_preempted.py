"""An action that saves a checkpoint when the job is about to be preempted."""

import tensorflow as tf

from orbitlite.checkpoint import CheckpointManager

__all__ = ["SaveCheckpointIfPreempted"]


class SaveCheckpointIfPreempted:
    """An action that makes all workers save the same step and exit, after a preemption notice.

    The notice is SIGTERM or Ctrl-C. With `tf.train.CheckpointManager` it comes from TensorFlow's
    `PreemptionCheckpointHandler`, which asks the cloud's metadata server where it runs.

    Args:
        cluster_resolver: The cluster, for TensorFlow's handler.
        checkpoint_manager: The manager that saves. One of orbitlite's must be the Controller's.
        checkpoint_number: A variable that numbers the checkpoint. A Controller uses its step.
        keep_running_after_save: Whether to continue training until the job is killed.
    """

    def __init__(
        self,
        cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None,
        checkpoint_manager: CheckpointManager | tf.train.CheckpointManager,
        checkpoint_number: tf.Variable | None = None,
        keep_running_after_save: bool | None = False,
    ) -> None:
        self.checkpoint_manager = checkpoint_manager
        self.keep_running_after_save = bool(keep_running_after_save)
        self.is_left_to_controller = False  # Whether a Controller saves, after all other actions.
        self._number = checkpoint_number
        self._handler = None
        if not isinstance(checkpoint_manager, CheckpointManager):
            platform = tf.distribute.experimental
            stay = platform.TerminationConfig(exit_fn=lambda: None)
            self._handler = platform.PreemptionCheckpointHandler(
                cluster_resolver,
                checkpoint_manager,
                termination_config=stay if keep_running_after_save else None,
            )

    def __call__(self, _: object) -> None:
        if self._handler is not None:
            self._handler.save_checkpoint_if_preempted(
                checkpoint_number=self._number, check_interval=False
            )
        elif not self.is_left_to_controller:
            exits = not self.keep_running_after_save
            self.checkpoint_manager.save_if_preempted(self._number, exits=exits)
