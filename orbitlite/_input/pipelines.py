"""Small helpers for making `tf.data` pipelines, and for tagging and finding their parts."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from orbitlite._base.seeds import Seed
from orbitlite._input._private import undistributed
from orbitlite._input.tfdata import stages

__all__ = ["undistributed"]


def dataset_of(elements: Sequence[Any], spec: Any) -> tf.data.Dataset:
    """Returns a dataset of `elements`, which may differ in shape, with the element spec `spec`.

    `Dataset.from_generator` would do, but it makes glibc map and unmap every buffer of 128 KiB or
    more, in the whole process and for good. That slows a step on a CPU by up to a third.
    """

    def unboxed(box: tf.Tensor) -> Any:
        optional = tf.nest.pack_sequence_as(tf.OptionalSpec(spec), [box], expand_composites=True)
        return optional.get_value()

    with tf.device("CPU:0"):
        optionals = [tf.experimental.Optional.from_value(element) for element in elements]
        optionals.append(tf.experimental.Optional.empty(spec))  # There may be no other to stack.
        boxes = tf.stack(tf.nest.flatten(optionals, expand_composites=True))
    options = tf.data.Options()
    options.autotune.enabled = False  # Its thread can delay the freeing of an iterator.
    unbox = tf.autograph.experimental.do_not_convert(unboxed)
    dataset = tf.data.Dataset.from_tensor_slices(boxes).take(len(elements))
    return dataset.map(unbox).with_options(options)


def on_demand() -> tf.data.Options:
    """Returns options under which a pipeline is not rewritten, and nothing is read ahead."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_warm_start = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return options


def with_seed(dataset: tf.data.Dataset, seed: Seed) -> tf.data.Dataset:
    """Tags `dataset` with the `Seed` object that its shuffling uses, so checkpoints save it too."""
    dataset.orbitlite_seed = seed
    return dataset


def seeds_in(dataset: tf.data.Dataset) -> list[Seed]:
    """Returns the seeds that `with_seed` attached anywhere in the pipeline, in a stable order.

    The given ones come last, since the checkpoints of earlier releases lack them.
    """
    found = (s.orbitlite_seed for s in stages.walk(dataset) if hasattr(s, "orbitlite_seed"))
    return sorted(found, key=lambda seed: seed.is_given)


def functions_in(dataset: tf.data.Dataset) -> list[tuple[Any, tf.Graph]]:
    """Returns each function that a stage such as `map` was given, with its traced graph."""
    functions = (f for stage in stages.walk(dataset) for f in stages.functions_of(stage).values())
    return [(function.python, function.graph) for function in functions]
