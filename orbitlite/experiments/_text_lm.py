"""Trains a small transformer to predict the next byte of a text file."""

import dataclasses
import math
import os
import pathlib
from typing import TYPE_CHECKING

import numpy as np
from absl import logging

import orbitlite
from orbitlite._base.checks import check_count, check_positive, require
from orbitlite.cli import register_experiment
from orbitlite.cli._config import Config

if TYPE_CHECKING:  # It would load TensorFlow before the config is checked.
    from orbitlite._base.types import Strategy

_HELD_OUT_ONE_IN = 10
_TRAINER = {"train_steps": 1_500, "validation_interval": 500, "clip_norm": 1.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTask:
    """The `task` section of `text_lm`. docs/reference/cli.md describes its keys."""

    input_path: str | None = None
    sequence_length: int = 64
    width: int = 64
    num_layers: int = 2
    num_heads: int = 4
    global_batch_size: int = 16
    learning_rate: float = 5e-3
    warmup_fraction: float = 0.05
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        check_count("sequence_length", self.sequence_length, most=2**20)
        check_count("width", self.width, most=2**16)
        check_count("num_layers", self.num_layers, most=2**10)
        check_count("num_heads", self.num_heads, most=2**16)
        check_count("global_batch_size", self.global_batch_size, most=2**24)
        remedy = f"Use a multiple of `num_heads`, here {self.num_heads}"
        require("width", self.width, self.width % self.num_heads == 0, remedy)
        check_positive("learning_rate", self.learning_rate)
        warmup = self.warmup_fraction
        require("warmup_fraction", warmup, 0 <= warmup < 1, "Use a number in [0, 1)")
        decay = self.weight_decay
        require("weight_decay", decay, 0 <= decay < math.inf, "Use 0 or more")

        if (given := self.input_path) is None:
            size = len(read_text(None))
        else:
            path = os.path.expanduser(given)
            readable = os.path.isfile(path) and os.access(path, os.R_OK)
            require("input_path", given, readable, "Use a file that exists and is readable")
            size = os.path.getsize(path)
        least = _HELD_OUT_ONE_IN * (self.sequence_length + 1)
        remedy = f"Use a file of {least:,} bytes or more (it has {size:,})"
        require("input_path", given, size >= least, f"{remedy}, or a lower `sequence_length`")


@register_experiment("text_lm", task=TextTask, defaults={"trainer": _TRAINER})
def build(config: Config, strategy: "Strategy") -> "tuple[orbitlite.Trainer, orbitlite.Evaluator]":
    """Returns the trainer, and an evaluator on the last tenth of the text."""
    import keras

    from orbitlite.experiments import _common, _transformer

    task, options = config.task, config.trainer
    _common.set_global_seed(options.seed, strategy)
    model = _transformer.byte_transformer(
        task.sequence_length, task.width, task.num_layers, task.num_heads
    )
    warmup = int(task.warmup_fraction * options.train_steps)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, options.train_steps - warmup, warmup_target=task.learning_rate, warmup_steps=warmup
    )

    text = read_text(task.input_path)
    message = "The text has %s bytes, and an order-0 entropy of %.3f bits a byte."
    logging.info(message, f"{len(text):,}", order_0_entropy(text))
    parts = np.split(text, [len(text) - len(text) // _HELD_OUT_ONE_IN])
    train, held_out = (windows(part, task.sequence_length) for part in parts)
    metric, splits = _transformer.bits_per_byte, (train, held_out)
    return _common.classification_loops(config, strategy, model, schedule, metric, splits)


def read_text(path: str | None) -> np.ndarray:
    """Returns the file's bytes, or Python's built-in help text if `path` is None."""
    if path is not None:
        return np.frombuffer(pathlib.Path(path).expanduser().read_bytes(), np.uint8)
    from pydoc_data.topics import topics

    # Topics quote each other at length, which would put training text in the held-out part.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    return np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8)


def windows(text: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts `text` into rows of `length` bytes. Returns them, and their next-byte labels."""
    end = (len(text) - 1) // length * length
    tokens = text.astype(np.int32)
    return tokens[:end].reshape(-1, length), tokens[1 : end + 1].reshape(-1, length)


def order_0_entropy(text: np.ndarray) -> float:
    """Returns the entropy of the byte frequencies in `text`, in bits per byte."""
    shares = np.unique_counts(text).counts / len(text)
    return float(shares @ np.log2(1 / shares))
