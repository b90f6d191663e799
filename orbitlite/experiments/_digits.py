"""Classifies 8x8 images of handwritten digits.

The data is the copy in scikit-learn of "Optical Recognition of Handwritten Digits", made by
E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import dataclasses
import functools
import importlib.util
import math
from typing import TYPE_CHECKING

import numpy as np

import orbitlite
from orbitlite._base.checks import check_count, check_positive, require
from orbitlite.cli import register_experiment
from orbitlite.cli._config import Config

if TYPE_CHECKING:  # It would load TensorFlow before the config is checked.
    from orbitlite._base.types import Strategy

_HELD_OUT = 360  # A fifth of the 1,797 images.
_SCHEDULE = {
    "train_steps": 30_000,
    "steps_per_loop": 2_000,
    "validation_interval": 10_000,
    "checkpoint_interval": 10_000,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DigitsTask:
    """The `task` section of `digits`. docs/reference/cli.md describes its keys."""

    model: str = "mlp"
    width: int = 128
    global_batch_size: int = 64
    learning_rate: float = 3e-3
    weight_decay: float = 0.05

    def __post_init__(self) -> None:
        require("model", self.model, self.model in ("mlp", "cnn"), "Use mlp or cnn")
        check_count("width", self.width, most=2**16)
        check_count("global_batch_size", self.global_batch_size, most=2**24)
        check_positive("learning_rate", self.learning_rate)
        decay = self.weight_decay
        require("weight_decay", decay, 0 <= decay < math.inf, "Use 0 or more")
        if importlib.util.find_spec("sklearn") is None:
            raise ValueError(
                "the digits come with scikit-learn, which is missing. Install orbitlite with its "
                '`examples` extra: `pip install ".[examples]"` in its folder.'
            )


@register_experiment("digits", task=DigitsTask, defaults={"trainer": _SCHEDULE})
def build(config: Config, strategy: "Strategy") -> "tuple[orbitlite.Trainer, orbitlite.Evaluator]":
    """Builds the `digits` Trainer, and an Evaluator on held-out images."""
    import keras
    from keras import layers

    from orbitlite.experiments import _common

    task, options = config.task, config.trainer
    _common.set_global_seed(options.seed, strategy)
    if task.model == "mlp":
        body = [layers.Dense(task.width, activation="relu") for _ in range(2)]
    else:
        convolutions = [layers.Conv2D(task.width, 3, activation="relu") for _ in range(2)]
        body = [layers.Reshape((8, 8, 1)), *convolutions, layers.Flatten()]
    # The logits stay in float32 under mixed precision, for a stable loss.
    model = keras.Sequential([keras.Input((64,)), *body, layers.Dense(10, dtype="float32")])
    schedule = keras.optimizers.schedules.CosineDecay(task.learning_rate, options.train_steps)
    accuracy = functools.partial(keras.metrics.SparseCategoricalAccuracy, name="accuracy")
    return _common.classification_loops(config, strategy, model, schedule, accuracy, load_digits())


def load_digits() -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Returns the training and the held-out `(images, labels)`, split alike in every run."""
    import sklearn.datasets

    pixels, labels = sklearn.datasets.load_digits(return_X_y=True)
    images, labels = (pixels / 16).astype(np.float32), labels.astype(np.int32)
    held_out, train = np.split(np.random.default_rng(0).permutation(len(labels)), [_HELD_OUT])
    return (images[train], labels[train]), (images[held_out], labels[held_out])
