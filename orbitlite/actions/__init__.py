"""Ready-made actions, for a Controller's `train_actions` and `eval_actions`."""

from orbitlite.actions._keras_callbacks import KerasCallbacks
from orbitlite.actions._profile import Profile
from orbitlite.actions.conditional_action import ConditionalAction
from orbitlite.actions.export_saved_model import ExportFileManager, ExportSavedModel
from orbitlite.actions.new_best_metric import EarlyStopping, JSONPersistedValue, NewBestMetric
from orbitlite.actions.save_checkpoint_if_preempted import SaveCheckpointIfPreempted

__all__ = [
    "ConditionalAction",
    "EarlyStopping",
    "ExportFileManager",
    "ExportSavedModel",
    "JSONPersistedValue",
    "KerasCallbacks",
    "NewBestMetric",
    "Profile",
    "SaveCheckpointIfPreempted",
]
