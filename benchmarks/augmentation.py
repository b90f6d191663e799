"""What seeding a pipeline's functions costs: pipelines as written, beside the same ones seeded."""

import argparse
import functools
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from benchmarks.tables import print_table
from orbitlite._input.tfdata import draws

SIDE, BATCH, ROUNDS = 96, 32, 5


def _image_ops(image: tf.Tensor) -> tf.Tensor:
    image = tf.image.random_flip_left_right(tf.image.random_crop(image, [SIDE - 8, SIDE - 8, 3]))
    return tf.image.random_contrast(tf.image.random_brightness(image, 0.1), 0.8, 1.2)


def _in_numpy(function: Callable[[np.ndarray], np.ndarray], image: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.numpy_function(function, [image], image.dtype), image.shape)


def _pipelines(count: int) -> dict[str, tf.data.Dataset]:
    layers = keras.Sequential([keras.layers.RandomFlip(), keras.layers.RandomRotation(0.1)])
    functions = {
        "`tf.image` ops": _image_ops,
        "Keras layers": lambda image: layers(image[None], training=True)[0],
        "`numpy_function` that draws": functools.partial(
            _in_numpy, lambda image: np.roll(image, np.random.randint(SIDE), 0)
        ),
        "`numpy_function` that does not": functools.partial(_in_numpy, np.sqrt),
        "One random number": lambda _: tf.random.uniform([]),
    }
    images = tf.data.Dataset.from_tensors(tf.ones([SIDE, SIDE, 3])).repeat(count).shuffle(256)
    return {
        name: images.map(function, tf.data.AUTOTUNE).batch(BATCH).prefetch(2)
        for name, function in functions.items()
    }


def _seconds(dataset: tf.data.Dataset) -> float:
    start = time.perf_counter()
    for _ in dataset:
        pass
    return time.perf_counter() - start


def run(count: int) -> None:
    """Prints one table, of the best of some passes over `count` images."""
    table = []
    for name, dataset in _pipelines(count).items():
        start = time.perf_counter()
        seeded = draws.seeded(dataset, lambda _: 0)
        setup = time.perf_counter() - start
        times = np.min([[_seconds(dataset), _seconds(seeded)] for _ in range(ROUNDS)], axis=0)
        table.append([name, *(f"{secs / count * 1e6:.0f}" for secs in times), f"{setup:.2f}"])
    header = ["", "As written, µs an image", "Seeded", "Seconds to rewrite"]
    print_table("**Augmentation**", header, table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4096)
    run(parser.parse_args().images)
