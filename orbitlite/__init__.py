"""The training loop for TensorFlow.

Names load on first use, so that `orbitlite --help` and the launcher do not wait for TensorFlow.
"""

from typing import TYPE_CHECKING

from orbitlite._base.imports import on_first_use as _on_first_use

if TYPE_CHECKING:
    from orbitlite import (
        actions,
        callbacks,
        checkpoint,
        cli,
        controller,
        data,
        distribute,
        dtensor,
        keras_utils,
        losses,
        metrics,
        reporting,
        runner,
        standard_runner,
        state,
        utils,
    )
    from orbitlite._engine.evaluator import Evaluator
    from orbitlite._engine.options import TrainerOptions
    from orbitlite._engine.prediction import predict
    from orbitlite._engine.trainer import Trainer
    from orbitlite._update.options import ParameterGroup
    from orbitlite.checkpoint import CheckpointError, CheckpointManager, Preempted, warm_start
    from orbitlite.controller import Action, Controller, StopTraining
    from orbitlite.fitting import evaluate, fit
    from orbitlite.runner import AbstractEvaluator, AbstractTrainer
    from orbitlite.standard_runner import (
        StandardEvaluator,
        StandardEvaluatorOptions,
        StandardTrainer,
        StandardTrainerOptions,
    )

__version__ = "0.3.0"

__all__ = [
    "AbstractEvaluator",
    "AbstractTrainer",
    "Action",
    "CheckpointError",
    "CheckpointManager",
    "Controller",
    "Evaluator",
    "ParameterGroup",
    "Preempted",
    "StandardEvaluator",
    "StandardEvaluatorOptions",
    "StandardTrainer",
    "StandardTrainerOptions",
    "StopTraining",
    "Trainer",
    "TrainerOptions",
    "actions",
    "callbacks",
    "checkpoint",
    "cli",
    "controller",
    "data",
    "distribute",
    "dtensor",
    "evaluate",
    "fit",
    "keras_utils",
    "losses",
    "metrics",
    "predict",
    "reporting",
    "runner",
    "standard_runner",
    "state",
    "utils",
    "warm_start",
]

_HOMES = {
    "_engine.evaluator": "Evaluator",
    "_engine.options": "TrainerOptions",
    "_engine.prediction": "predict",
    "_engine.trainer": "Trainer",
    "_update.options": "ParameterGroup",
    "checkpoint": "CheckpointError CheckpointManager Preempted warm_start",
    "controller": "Action Controller StopTraining",
    "fitting": "evaluate fit",
    "runner": "AbstractEvaluator AbstractTrainer",
    "standard_runner": (
        "StandardEvaluator StandardEvaluatorOptions StandardTrainer StandardTrainerOptions"
    ),
}
__getattr__, __dir__ = _on_first_use(__name__, _HOMES)
