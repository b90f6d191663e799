"""Things to do after each training loop or evaluation.

An action is any callable that takes the loop's output. Pass it to the Controller in
`train_actions` or `eval_actions`.
"""

from orbitlite.actions.conditional_action import ConditionalAction
from orbitlite.actions.early_stopping import EarlyStopping
from orbitlite.actions.export_saved_model import ExportFileManager, ExportSavedModel
from orbitlite.actions.keras_callbacks import KerasCallbacks
from orbitlite.actions.new_best_metric import JSONPersistedValue, NewBestMetric
from orbitlite.actions.profile import Profile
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
