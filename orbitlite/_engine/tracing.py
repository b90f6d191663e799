"""Traces the user's code: with AutoGraph, and so that an empty shard has no effect."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from orbitlite._base.types import Model, Nest
from orbitlite._compat import models, tf_private
from orbitlite._graph import graphs
from orbitlite._input import shards
from orbitlite._input.shards import Shard
from orbitlite._placement.placement import Placement
from orbitlite._update import gradients

T = TypeVar("T")


class _CollectiveInBranchError(RuntimeError):
    """A `tf.cond` branch has a collective, which would hang if any replica skipped that branch."""


def call_user_code(function: Callable[..., T], *args: object) -> T:
    """Calls `function` under AutoGraph, which only user code gets: it costs 0.1 s a function."""
    if tf.executing_eagerly():
        return function(*args)
    with tf.variable_creator_scope(create_eagerly):
        return _converted_call()(function, args)


def call_model(model: Model, inputs: Nest, training: bool) -> Nest:
    keywords = {"training": training} if models.takes_training(model) else {}
    return call_user_code(functools.partial(model, **keywords), inputs)


def _call(function: Callable[..., T], args: Sequence[object]) -> T:
    return function(*args)


@functools.cache
def _converted_call() -> Callable[..., Any]:
    return tf.autograph.to_graph(_call)


def overrides(method: object, ours: object) -> bool:
    """Whether the bound `method` is a user's override, not the base class's function `ours`."""
    return getattr(method, "__func__", None) is not ours


def create_eagerly(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
    """A variable creator that initializes eagerly: a graph cannot fill a mirrored variable."""
    if tf.is_symbolic_tensor(kwargs["initial_value"]):
        kwargs["initial_value"] = tf_private.evaluated(kwargs["initial_value"])
    with tf.init_scope():
        return next_creator(**kwargs)


def unless_collective(trace: Callable[[], T]) -> T | None:
    """Calls `trace`, which wraps code in a `tf.function` or `tf.cond`. Returns None if it cannot.

    It cannot in eager mode, nor if the code has a collective, such as a synchronized BatchNorm,
    which must run on all replicas, whether or not they have examples, and outside XLA.
    """
    if tf.executing_eagerly():
        return None
    try:
        return trace()
    except _CollectiveInBranchError:
        return None
    except RuntimeError as error:
        if "merge_call" not in str(error):
            raise
        return None


def unless_empty(shard: Shard, function: Callable[[], Nest]) -> Nest:
    """Returns `function()`, or zeros without running it if `shard` is empty, as layers may fail."""
    if tf.get_static_value(shard.rows):
        return function()
    traced = []

    def run() -> Nest:
        result = function()
        traced.append(tf.nest.map_structure(describe, result))
        # TensorFlow itself objects only where replicas talk through `merge_call`. On TPUs, and
        # under XLA on GPUs, they do not.
        if graphs.has_collective(tf.compat.v1.get_default_graph()):
            raise _CollectiveInBranchError
        return result

    def describe(leaf: Nest) -> Nest:  # An array may be ragged, or have no static shape.
        is_array = isinstance(leaf, tf.Tensor | tf.RaggedTensor)
        return tf.type_spec_from_value(leaf) if is_array else leaf

    def zeros() -> Nest:  # `tf.cond` traces its first branch first.
        rest = gradients.map_by_kind(lambda kind, leaf: kind.zero(leaf), traced[0])
        return tf.nest.map_structure(
            lambda leaf: shards.blank(leaf) if isinstance(leaf, tf.TypeSpec) else leaf, rest
        )

    return tf.cond(shard.rows > 0, run, zeros)


def call_even_if_empty(function: Callable[[Shard], Nest], shard: Shard) -> Nest:
    """Calls `function(shard)`, and returns zeros in place of its result if `shard` is empty."""
    # Replicas meet inside XLA only on a TPU, where shapes are static and padding is masked.
    given = shard if tf_private.is_in_xla() else shards.trimmed(shard)
    return zero_if_empty(shard, function(given))


@contextlib.contextmanager
def rollback_unless(keeps: tf.Tensor | bool, variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Context manager that restores the values of `variables` on exit, unless `keeps` is true."""
    before = [variable.read_value() for variable in variables]
    yield
    for variable, value in zip(variables, before, strict=True):
        variable.assign(tf.where(keeps, variable.read_value(), value))


class StatisticsRollback:
    """Undoes what BatchNorm has learned from a shard that has no rows, such as NaN."""

    def __init__(self, owners: Sequence[object], placement: Placement) -> None:
        self.variables, self._placement = models.running_statistics(*owners), placement
        self._synchronized = models.running_statistics(*owners, only_synchronized=True)
        self._own = [v for v in self.variables if not any(v is s for s in self._synchronized)]

    @contextlib.contextmanager
    def if_empty(self, shard: Shard) -> Iterator[None]:
        """Context manager for a forward pass. A synchronized layer learns from the other shards."""
        before = [variable.read_value() for variable in self._synchronized]
        with rollback_unless(shard.rows > 0, self._own):
            yield
        if not self._synchronized:
            return
        own = zero_if_empty(shard, [variable.read_value() for variable in self._synchronized])
        count, totals = self._placement.all_sum((tf.cast(shard.rows > 0, tf.float32), own))
        for variable, old, new, total in zip(self._synchronized, before, own, totals, strict=True):
            of_others = tf.where(count > 0, total / tf.cast(count, total.dtype), old)
            variable.assign(tf.where(shard.rows > 0, new, of_others))


def zero_if_empty(shard: Shard, result: Nest) -> Nest:
    """Returns `result`, or zeros if `shard` has no rows, since `result` may then be NaN."""
    return gradients.map_by_kind(lambda kind, leaf: kind.zero_unless(shard.rows > 0, leaf), result)
