"""The training loop for TensorFlow.

Names load on first use, so that `orbitlite --help` and the launcher do not wait for TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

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
        reporting,
        runner,
        standard_runner,
        state,
        utils,
    )
    from orbitlite.checkpoint import CheckpointError, CheckpointManager, Preempted, warm_start
    from orbitlite.controller import Action, Controller, StopTraining
    from orbitlite.fitting import fit
    from orbitlite.runner import AbstractEvaluator, AbstractTrainer
    from orbitlite.standard_runner import (
        StandardEvaluator,
        StandardEvaluatorOptions,
        StandardTrainer,
        StandardTrainerOptions,
    )
    from orbitlite.training.evaluator import Evaluator
    from orbitlite.training.options import TrainerOptions
    from orbitlite.training.prediction import predict
    from orbitlite.training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "AbstractEvaluator",
    "AbstractTrainer",
    "Action",
    "CheckpointError",
    "CheckpointManager",
    "Controller",
    "Evaluator",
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
    "fit",
    "keras_utils",
    "predict",
    "reporting",
    "runner",
    "standard_runner",
    "state",
    "utils",
    "warm_start",
]

# The module that defines each name. A name of `__all__` that is missing here is itself a module.
_HOMES = {
    "AbstractEvaluator": "runner",
    "AbstractTrainer": "runner",
    "Action": "controller",
    "CheckpointError": "checkpoint",
    "CheckpointManager": "checkpoint",
    "Controller": "controller",
    "Evaluator": "training.evaluator",
    "Preempted": "checkpoint",
    "StandardEvaluator": "standard_runner",
    "StandardEvaluatorOptions": "standard_runner",
    "StandardTrainer": "standard_runner",
    "StandardTrainerOptions": "standard_runner",
    "StopTraining": "controller",
    "Trainer": "training.trainer",
    "TrainerOptions": "training.options",
    "fit": "fitting",
    "predict": "training.prediction",
    "warm_start": "checkpoint",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
