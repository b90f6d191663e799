"""Protocols for users' models, optimizers, metrics and variables, from either Keras."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import tensorflow as tf

# Tensors or arrays in whatever tuples, lists and dicts the user's model and data have.
Nest: TypeAlias = Any
# What `json` can write, and reads back equal.
Json: TypeAlias = Any


class Variable(Protocol):
    """A `tf.Variable`, or a Keras 3 variable, which wraps a `tf.Variable`."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tf.TensorShape: ...
    @property
    def trainable(self) -> bool: ...
    @property
    def constraint(self) -> object: ...
    def assign(self, value: tf.Tensor, /) -> object: ...


class Model(Protocol):
    """A layer or a model of Keras 3 or tf_keras, or a `tf.Module`."""

    @property
    def name(self) -> str: ...
    @property
    def trainable_variables(self) -> Sequence[Variable]: ...
    def __call__(self, inputs: Nest, /, **keywords: bool) -> Nest: ...


class Optimizer(Protocol):
    """An optimizer of Keras 3, of tf_keras or of its legacy package."""

    @property
    def iterations(self) -> Variable: ...
    def apply_gradients(self, pairs: Iterable[tuple[tf.Tensor, Variable]], /) -> object: ...
    def finalize_variable_values(self, variables: Sequence[Variable], /) -> None: ...


class Metric(Protocol):
    """A metric object of Keras 3 or tf_keras."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    def update_state(self, *values: Nest, sample_weight: Nest = None) -> object: ...
    def result(self) -> Nest: ...
    def reset_state(self) -> None: ...
    def get_config(self) -> Json: ...
    def from_config(self, config: Json) -> "Metric": ...


class Strategy(Protocol):
    """A `tf.distribute.Strategy`, or an `orbitlite.dtensor.Sharding` for a mesh."""

    def scope(self) -> contextlib.AbstractContextManager[object]: ...


class CompiledModel(Model, Protocol):
    """A Keras 3 or tf_keras model on which `compile` was called."""

    optimizer: Optimizer
    history: object
    stop_training: bool
    stop_evaluating: bool
    run_eagerly: bool
    train_function: object

    @property
    def distribute_strategy(self) -> Strategy: ...
    @property
    def metrics(self) -> Sequence[Metric]: ...
    def reset_metrics(self) -> None: ...
    def get_metrics_result(self) -> dict[str, Nest]: ...
