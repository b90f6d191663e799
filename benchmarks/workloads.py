"""The models and data that every contender trains."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

CLASSES = 10


def _mlp(width: int) -> Callable[[ModuleType], Any]:
    def build(keras: ModuleType) -> Any:
        hidden = [keras.layers.Dense(width, activation="relu") for _ in range(2)]
        return keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(CLASSES)])

    return build


def _conv(keras: ModuleType) -> Any:
    convs = [keras.layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(2)]
    head = [keras.layers.Flatten(), keras.layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input((8, 8, 1)), *convs, *head])


def _attention(keras: ModuleType) -> Any:
    layers = keras.layers
    inputs = x = keras.Input((32, 64))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "relu")(x)))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


@dataclasses.dataclass(frozen=True)
class Workload:
    """A classifier, built with the Keras that it is given, and the shape of its batches."""

    build: Callable[[ModuleType], Any]
    batch_shape: tuple[int, ...]
    multiply_adds: int  # In the forward pass of one example.

    @property
    def flops(self) -> int:
        """The matrix arithmetic of one step: the backward pass costs twice the forward one."""
        return 6 * self.multiply_adds * self.batch_shape[0]

    @functools.cache  # noqa: B019 - Workloads are constants.
    def dataset(self) -> tf.data.Dataset:
        """Endless random batches, from a pipeline cheap enough that the loop is what is timed."""
        random = np.random.default_rng(0)
        batch, *example = self.batch_shape
        x = random.standard_normal((128 * batch, *example), np.float32)
        y = random.integers(CLASSES, size=len(x), dtype=np.int32)
        batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch, drop_remainder=True)
        cached = batches.cache()
        cached.reduce(0, lambda count, _: count + 1)  # Fills the cache.
        return cached.repeat()


WORKLOADS = {
    "small": Workload(_mlp(128), (64, 64), 128 * (64 + 128 + CLASSES)),
    "wide": Workload(_mlp(1024), (64, 64), 1024 * (64 + 1024 + CLASSES)),
    "conv": Workload(_conv, (64, 8, 8, 1), 64 * 32 * (9 + 9 * 32 + CLASSES)),
    "attention": Workload(_attention, (16, 32, 64), 2 * 32 * 64 * (4 * 64 + 2 * 32 + 2 * 128)),
}
