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
from orbitlite._input import conversion, pipelines
from orbitlite._input.conversion import unpacked

# A transformation of a dataset that gives one batch for each batch that it takes.
Stage = Callable[[tf.data.Dataset], tf.data.Dataset]

_BATCHES_AHEAD = 2
_ROWS_SAMPLED = 8


def in_python(model: Any, batch: Nest) -> Nest:
    """Runs a keras-hub model's preprocessor eagerly on a batch that is not yet preprocessed."""
    with _unless_preprocessed(model, batch):
        return _call_in_python(model, batch)
    return batch


def stage_for(model: Any, dataset: tf.data.Dataset, *, may_sample: bool) -> Stage:
    """Returns a function that maps a keras-hub model's preprocessor over data like `dataset`.

    An untraceable preprocessor runs in Python if `may_sample` allows reading `dataset` for shapes.
    """

    def preprocess(batch: Nest) -> Nest:
        return model.preprocess_samples(*unpacked(batch))

    own = model.preprocess_samples, getattr(model, "preprocessor", None)
    mapped = pipelines.functions_in(dataset)
    if not any(f in own or _has_ops_of_preprocessor(model, graph) for f, graph in mapped):
        with _unless_preprocessed(model, dataset.element_spec):
            try:
                traced = tf.function(preprocess, input_signature=[dataset.element_spec])
                with tf.device("CPU:0"):
                    traced.get_concrete_function()  # Once, for the datasets of all epochs.
                return functools.partial(_mapped, traced)
            except Exception:
                if not may_sample:  # Only a sample tells what Python code returns.
                    raise
            logging.info("The model's preprocessor cannot be traced, so it runs in Python.")
            return _python_stage(model, dataset)
    return lambda dataset: dataset  # The user has preprocessed it already.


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


def _python_stage(model: Any, raw: tf.data.Dataset) -> Stage:
    """Returns a dataset transform that preprocesses in Python, with shapes sampled from `raw`."""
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

    return functools.partial(_mapped, call)


def _mapped(function: Callable[[Nest], Nest], dataset: tf.data.Dataset) -> tf.data.Dataset:
    is_spread = type(dataset.element_spec) is tuple

    @tf.autograph.experimental.do_not_convert
    def call(*parts: Nest) -> Nest:
        return function(parts if is_spread else parts[0])

    return dataset.map(call).prefetch(_BATCHES_AHEAD)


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
