"""Applies a model's own preprocessor to raw batches, as the `fit` of a keras-hub task does."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base.types import Model, Nest
from orbitlite._compat import compiled, models
from orbitlite._graph import graphs
from orbitlite._input import conversion
from orbitlite._input.conversion import unpacked
from orbitlite._input.tfdata import draws, stages

# A transformation of a dataset that gives one batch for each batch that it takes.
Stage = Callable[[tf.data.Dataset], tf.data.Dataset]
# Returns a seed, and for the batches that a stage is about to get, numbers that no others have.
Numbering = Callable[[], tuple[int, range]]

_BATCHES_AHEAD = 2
_ROWS_SAMPLED = 8
_OfBatch = Callable[[Nest], Nest]
_plain = tf.autograph.experimental.do_not_convert


def in_python(model: Any, batch: Nest) -> Nest:
    """Runs a keras-hub model's preprocessor eagerly on a batch that is not yet preprocessed."""
    with _unless_preprocessed(model, batch):
        return _call_in_python(model, batch)
    return batch


def stage_for(
    model: Any, dataset: tf.data.Dataset, *, may_sample: bool, numbering: Numbering | None = None
) -> Stage:
    """Returns a function that maps a keras-hub model's preprocessor over data like `dataset`.

    An untraceable preprocessor runs in Python if `may_sample` allows reading `dataset` for shapes.
    With a `numbering`, the preprocessor's random draws follow from the number of each batch.
    """
    if (function := _function_for(model, dataset, may_sample)) is None:
        return lambda dataset: dataset
    if numbering:
        keyed = draws.KeyedFunction(_spreading(function, dataset), dataset.element_spec)
        if keyed.draws:
            number = tf.TensorSpec([], tf.int64)
            signature = [dataset.element_spec, number, number]
            traced = tf.function(keyed.__call__, input_signature=signature, autograph=False)
            return functools.partial(_mapped_by_number, traced, numbering)
    return lambda dataset: dataset.map(_spreading(function, dataset)).prefetch(_BATCHES_AHEAD)


def _function_for(model: Any, dataset: tf.data.Dataset, may_sample: bool) -> _OfBatch | None:
    """Returns what preprocesses a batch in a graph, or None if the user has done that already."""

    def preprocess(batch: Nest) -> Nest:
        return model.preprocess_samples(*unpacked(batch))

    own = model.preprocess_samples, getattr(model, "preprocessor", None)
    mapped = (f for stage in stages.walk(dataset) for f in stages.functions_of(stage).values())
    if not any(f.python in own or _has_ops_of_preprocessor(model, f.graph) for f in mapped):
        with _unless_preprocessed(model, dataset.element_spec):
            try:
                traced = tf.function(preprocess, input_signature=[dataset.element_spec])
                with tf.device("CPU:0"):
                    traced.get_concrete_function()  # Once, for the datasets of all epochs.
                return traced
            except Exception:
                if not may_sample:  # Only a sample tells what Python code returns.
                    raise
            logging.info("The model's preprocessor cannot be traced, so it runs in Python.")
            return _through_python(model, dataset)
    return None


def check_unused_in(step: tf.Graph, model: Model) -> None:
    """Raises ValueError if `step` calls the model's preprocessor, which the input already ran."""
    if compiled.preprocessing_of(model) is not None and _has_ops_of_preprocessor(model, step):
        raise ValueError(
            "The step calls the model's `preprocessor`, which the data has been through already. "
            "Drop that call, or keep the preprocessor apart and set `model.preprocessor = None`."
        )


def _has_ops_of_preprocessor(model: Model, graph: tf.Graph) -> bool:
    """Whether a layer of the preprocessor made ops in `graph`. Keras names ops after layers."""
    layers = models.outermost_layers(getattr(model, "preprocessor", None))
    scopes = [re.compile(rf"(^|/){re.escape(layer.name)}(_\d+)?/") for layer in layers]
    return any(scope.search(op.name) for scope in scopes for op in graphs.ops_in(graph))


def _through_python(model: Any, raw: tf.data.Dataset) -> _OfBatch:
    """Returns a graph function that preprocesses in Python, with shapes sampled from `raw`."""
    rows = raw.unbatch().take(_ROWS_SAMPLED).batch(1)
    spec = conversion.spec_of([_call_in_python(model, b) for b in (*raw.take(1), *rows)])
    specs = tf.nest.flatten(spec)

    def run(*leaves: Nest) -> list[Nest]:
        batch = tf.nest.pack_sequence_as(raw.element_spec, leaves)
        results = tf.nest.flatten(_call_in_python(model, batch))
        for result, expected in zip(results, specs, strict=True):
            if not expected.shape.is_compatible_with(result.shape):
                raise ValueError(
                    f"The model's `preprocessor` gave an array of shape {result.shape}, after "
                    f"{expected.shape} for the first examples. Have it pad all to one length."
                )
        return results

    def call(batch: Nest) -> Nest:
        results = tf.py_function(run, tf.nest.flatten(batch), specs)
        shaped = map(tf.ensure_shape, results, (expected.shape for expected in specs))
        return tf.nest.pack_sequence_as(spec, list(shaped))

    return call


def _spreading(function: _OfBatch, dataset: tf.data.Dataset) -> Callable[..., Nest]:
    """Adapts a function of a batch to `map`, which passes a tuple as several arguments."""
    is_spread = type(dataset.element_spec) is tuple
    return _plain(lambda *parts: function(parts if is_spread else parts[0]))


def _mapped_by_number(
    function: Callable[..., Nest], numbering: Numbering, dataset: tf.data.Dataset
) -> tf.data.Dataset:
    seed, numbers = numbering()
    indices = tf.data.Dataset.range(numbers.start, numbers.stop, numbers.step)
    call = _plain(lambda batch, index: function(batch, tf.constant(seed, tf.int64), index))
    return tf.data.Dataset.zip((dataset, indices)).map(call).prefetch(_BATCHES_AHEAD)


@contextlib.contextmanager
def _unless_preprocessed(model: Model, batch: Nest) -> Iterator[None]:
    """Context manager: ignores errors if `batch` has the model's input keys, else explains them."""
    try:
        yield
    except Exception as error:  # The preprocessor is the user's code, and may raise anything.
        x, inputs = unpacked(batch)[0], getattr(model, "input", None)
        if not (isinstance(x, Mapping) and isinstance(inputs, Mapping) and {*x} == {*inputs}):
            raise ValueError(
                "The model's `preprocessor` fails on the data, with the error above. If that is "
                "preprocessed already, set `model.preprocessor = None`. On a `tf.data.Dataset`, a "
                "tokenizer needs tensorflow-text."
            ) from error
        message = "The data has the model's own inputs, so its preprocessor is not used."
        logging.log_first_n(logging.INFO, message, 1)


def _call_in_python(model: Any, batch: Nest) -> Nest:
    results = model.preprocess_samples(*unpacked(tf.nest.map_structure(_as_python, batch)))
    return tf.nest.map_structure(tf.convert_to_tensor, conversion.like_keras_hub(results))


def _as_python(array: Nest) -> Nest:
    if isinstance(array, tf.RaggedTensor):
        return [_as_python(row) for row in array]
    if array is None:
        return None
    if (array := np.asarray(array)).dtype != object:
        return array
    return np.vectorize(tf.compat.as_text, otypes=[object])(array).tolist()
