"""What a model's own `fit` does to raw batches before it calls the model, as keras-hub's do."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base.types import Model, Nest
from orbitlite._compat import compiled, models
from orbitlite._engine.objective.outputs import unpacked
from orbitlite._graph import graphs
from orbitlite._input import conversion, pipelines, sources
from orbitlite.data import ArraySource, Batches
from orbitlite.utils import common

Batched: TypeAlias = ArraySource | tf.data.Dataset
Stage = Callable[[tf.data.Dataset], tf.data.Dataset]

_BATCHES_AHEAD = 2
_ROWS_SAMPLED = 8


def raw_arrays(value: Nest) -> Nest:
    """Converts as keras-hub does: tuples and dicts hold several arrays, but a list is one."""
    if isinstance(value, Mapping):
        return {name: raw_arrays(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(raw_arrays, value))
    if value is None or tf.is_tensor(value):
        return value
    try:
        array = np.asarray(value, object if _is_text(value) else None)
    except ValueError:  # Its rows differ in length.
        return tf.ragged.constant(value)
    narrower = {"float64": "float32", "int64": "int32" if isinstance(value, list) else "int64"}
    return array.astype(narrower.get(array.dtype.name, array.dtype), copy=False)


def preprocessed(model: Model, data: Batched) -> Batched:
    """Returns batches as the model takes them. Arrays keep their order and their cursor."""
    if (preprocess := compiled.preprocessing_of(model)) is None:
        return data
    dataset = data.dataset() if isinstance(data, ArraySource) else data
    if _has_been_through(model, dataset):
        return data
    with _unless_ready(model, dataset.element_spec):
        return staged(data, _stage_of(preprocess, dataset, isinstance(data, ArraySource)))
    return data


def preprocessed_data(model: Model, data: Any) -> Any:
    """Does what `preprocessed` does for any kind of a Trainer's or an Evaluator's data."""
    if compiled.preprocessing_of(model) is None:
        return data
    if isinstance(data, ArraySource | tf.data.Dataset):
        return preprocessed(model, data)
    if sources.gives_batches(data) or sources.is_list_of_batches(data):
        return preprocessed_source(model, data)
    return functools.partial(_from_function, model, data) if callable(data) else data


def _from_function(
    model: Model, function: Callable[..., Any], input_context: tf.distribute.InputContext
) -> Any:
    if common.takes_input_context(function):
        function = functools.partial(function, input_context=input_context)
    if sources.is_iterator(data := function()):  # Each later pass calls the function again.
        unread = [data]
        data = Batches(lambda: unread.pop() if unread else function())
    return preprocessed_data(model, data)


def check_unused_in(step: tf.Graph, model: Model) -> None:
    """Raises ValueError if a step calls the preprocessor, which its batches have been through."""
    if compiled.preprocessing_of(model) is not None and _has_ops_of_preprocessor(model, step):
        raise ValueError(
            "The step calls the model's `preprocessor`, which the data has been through already. "
            "Drop that call, or keep the preprocessor apart and set `model.preprocessor = None`."
        )


def _has_been_through(model: Any, dataset: tf.data.Dataset) -> bool:
    """Whether the program has itself mapped the preprocessor over the dataset."""
    own = model.preprocess_samples, getattr(model, "preprocessor", None)
    functions = pipelines.functions_in(dataset)
    return any(f in own or _has_ops_of_preprocessor(model, graph) for f, graph in functions)


def _has_ops_of_preprocessor(model: Model, graph: tf.Graph) -> bool:
    """Keras names each op after the layers that make it."""
    layers = models.outermost_layers(getattr(model, "preprocessor", None))
    scopes = [re.compile(rf"(^|/){re.escape(layer.name)}(_\d+)?/") for layer in layers]
    return any(scope.search(op.name) for scope in scopes for op in graphs.ops_in(graph))


def preprocessed_source(model: Model, source: Any) -> Any:
    """Does what `preprocessed` does for a Python source, which keeps its position."""
    if (preprocess := compiled.preprocessing_of(model)) is None:
        return source
    given = source if isinstance(source, Batches) else Batches(source)
    has_columns = sources.is_from(given.source, "datasets")

    def transform(batch: Any) -> Nest:
        batch = given.transform(batch) if given.transform else batch
        batch = conversion.as_arrays(batch, None, has_columns=has_columns)
        with _unless_ready(model, batch):
            return _call_in_python(preprocess, batch)
        return batch

    return dataclasses.replace(given, transform=transform)


def staged(data: Batched, stage: Stage) -> Batched:
    """Returns the data with a further stage, which gives one batch for each that it takes."""
    return _StagedSource(data, stage) if isinstance(data, ArraySource) else stage(data)


class _StagedSource(ArraySource):
    def __init__(self, source: ArraySource, stage: Stage) -> None:
        vars(self).update(vars(source))
        self._raw, self._stage = source, stage

    def dataset(self, cursor: int = 0) -> tf.data.Dataset:
        with tf.device("CPU:0"):
            return self._stage(self._raw.dataset(cursor))


def _stage_of(preprocess: Callable[..., Nest], dataset: tf.data.Dataset, may_sample: bool) -> Stage:
    """Only a sample tells what Python code returns, and taking one would disturb most datasets."""
    try:
        return _in_graph(preprocess, dataset)
    except Exception:
        if not may_sample:
            raise
    logging.info("The model's preprocessor cannot be traced, so it runs in Python.")
    return _in_python(preprocess, dataset)


def _in_graph(preprocess: Callable[..., Nest], dataset: tf.data.Dataset) -> Stage:
    """Traces once, for the datasets of all epochs."""

    @tf.function(input_signature=[dataset.element_spec])
    def traced(batch: Nest) -> Nest:
        return preprocess(*unpacked(batch))

    with tf.device("CPU:0"):
        traced.get_concrete_function()
    return functools.partial(_mapped, traced)


def _in_python(preprocess: Callable[..., Nest], raw: tf.data.Dataset) -> Stage:
    """An axis of the results has a fixed size if it has one for a sample of the examples."""
    rows = raw.unbatch().take(_ROWS_SAMPLED).batch(1)
    spec = conversion.spec_of([_call_in_python(preprocess, b) for b in (*raw.take(1), *rows)])
    specs = tf.nest.flatten(spec)

    def run(*leaves: Nest) -> list[Nest]:
        batch = tf.nest.pack_sequence_as(raw.element_spec, leaves)
        results = tf.nest.flatten(_call_in_python(preprocess, batch))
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
def _unless_ready(model: Model, batch: Nest) -> Iterator[None]:
    """Explains a failure, or lets it pass if the batch has what the preprocessor was to make."""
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


def _call_in_python(preprocess: Callable[..., Nest], batch: Nest) -> Nest:
    results = preprocess(*unpacked(tf.nest.map_structure(_as_python, batch)))
    return tf.nest.map_structure(tf.convert_to_tensor, raw_arrays(results))


def _is_text(value: Nest) -> bool:
    """NumPy's own strings would each take the room of the longest."""
    return isinstance(value, list) and all(isinstance(item, str | bytes) for item in value)


def _as_python(array: Nest) -> Nest:
    """Returns text and ragged rows as lists, and other arrays in NumPy."""
    if isinstance(array, tf.RaggedTensor):
        return [_as_python(row) for row in array]
    if array is None:
        return None
    if (array := np.asarray(array)).dtype != object:
        return array
    return np.vectorize(tf.compat.as_text, otypes=[object])(array).tolist()
