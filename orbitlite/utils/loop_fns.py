"""Turns a function that takes one step into one that takes many."""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite.utils import _private
from orbitlite.utils.tpu_summaries import OptionalSummariesFunction

__all__ = [
    "LoopFnWithSummaries",
    "create_loop_fn",
    "create_tf_while_loop_fn",
    "create_tf_while_loop_fn_with_state",
]

END_OF_DATA = (tf.errors.OutOfRangeError, StopIteration)

# A step takes an iterator, or a nest of them.
StepFn = Callable[[Any], Nest]
ReduceFn = Callable[[Nest, Nest], Nest]


def create_loop_fn(step_fn: StepFn) -> Callable[..., Nest]:
    """Returns `loop_fn(iterator, num_steps, state=None, reduce_fn=None)`, a loop in Python.

    The loop calls `step_fn` on the iterator `num_steps` times, or without limit for -1, and stops
    quietly if the data ends. Each step sets `state = reduce_fn(state, outputs)`. The loop returns
    the last state.
    """

    def loop_fn(
        iterator: object, num_steps: int, state: Nest = None, reduce_fn: ReduceFn | None = None
    ) -> Nest:
        def step(iterator: object) -> None:
            nonlocal state
            outputs = step_fn(iterator)
            if reduce_fn is not None:
                state = reduce_fn(state, outputs)

        try:
            repeat_step(step, iterator, num_steps)
        except END_OF_DATA:
            tf.experimental.async_clear_error()
        return state

    return loop_fn


def repeat_step(step_fn: StepFn, iterator: object, num_steps: int) -> None:
    """Calls `step_fn(iterator)` `num_steps` times (-1: no limit). End-of-data errors propagate."""
    with tf.experimental.async_scope():  # Remote devices need not finish each step first.
        for _ in itertools.count() if num_steps == -1 else range(int(num_steps)):
            step_fn(iterator)


def create_tf_while_loop_fn(step_fn: StepFn) -> Callable[..., None]:
    """Returns `loop_fn(iterator, num_steps)`, which `tf.function` turns into an in-graph loop.

    Each step calls `step_fn` on the iterator, and drops the result. `num_steps` is a tensor. If the
    data ends, it raises `tf.errors.OutOfRangeError`. Each earlier step is then complete, and no
    update after the failed `next(iterator)` has run.
    """
    step_fn = fetch_in_order(step_fn)

    def loop_fn(iterator: object, num_steps: tf.Tensor) -> None:
        _check_is_tensor(num_steps)
        for _ in tf.range(num_steps):
            with tf.name_scope(""):  # Keeps "while/" out of the tags of summaries.
                step_fn(iterator)

    return loop_fn


def create_tf_while_loop_fn_with_state(step_fn: StepFn) -> Callable[..., Nest]:
    """Returns `loop_fn(iterator, num_steps, state, reduce_fn)`, an in-graph loop with a state.

    Each step calls `step_fn` on the iterator, and sets `state = reduce_fn(state, outputs)`. The
    loop returns the last state, whose tensors may change in size, but not in rank, type or nesting.
    If the data ends, the loop raises `tf.errors.OutOfRangeError`.
    """
    step_fn = fetch_in_order(step_fn)

    def any_size(value: tf.Tensor) -> tf.TensorShape:
        rank = (value if tf.is_tensor(value) else tf.convert_to_tensor(value)).shape.rank
        return tf.TensorShape(None if rank is None else [None] * rank)

    def loop_fn(iterator: object, num_steps: tf.Tensor, state: Nest, reduce_fn: ReduceFn) -> Nest:
        _check_is_tensor(num_steps)
        for _ in tf.range(num_steps):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(state, tf.nest.map_structure(any_size, state))]
            )
            with tf.name_scope(""):
                state = reduce_fn(state, step_fn(iterator))
        return state

    return loop_fn


class LoopFnWithSummaries(OptionalSummariesFunction):
    """Wraps a `create_tf_while_loop_fn` loop so that only its first step can write summaries."""

    def __call__(self, iterator: object, num_steps: tf.Tensor) -> Nest:
        output = None
        if num_steps >= 1 and tf.summary.should_record_summaries():
            output = self.with_summaries(iterator, tf.constant(1))
            num_steps -= 1
        if num_steps >= 1:
            output = self.without_summaries(iterator, num_steps)
        return output


def fetch_in_order(step_fn: Any) -> Callable[[Any], Any]:
    """Wraps a step so that, when traced, no update or summary moves across `next(iterator)`.

    TensorFlow orders only operations that share a tensor or a resource. Counting the step or
    decaying a weight needs no batch, so it could run although `next(iterator)` then fails.
    """
    inlined_fn = step_fn
    is_function = isinstance(step_fn, tf.types.experimental.PolymorphicFunction)
    if is_function and not _private.is_jit_compiled(step_fn):
        inlined_fn = step_fn.python_function  # A graph of its own could not be given more edges.

    def ordered_step(iterator: Any) -> Any:
        if tf.executing_eagerly():
            return step_fn(iterator)
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        outputs = inlined_fn(iterator)
        _order(graph, start, iterator)
        return outputs

    return ordered_step


@tf.autograph.experimental.do_not_convert
def _order(graph: tf.Graph, start: int, iterator: Any) -> None:
    """Chains `next(iterator)` and state updates in traced order, for the ops from index `start`."""
    handles = {
        graph.capture(part).ref()
        for part in tf.nest.flatten(iterator, expand_composites=True)
        if isinstance(part, tf.Tensor) and part.dtype == tf.resource
    }
    fetches: list[tf.Operation] = []
    effects: list[tf.Operation] = []  # Since the latest fetch.
    for op in graph.get_operations()[start:]:
        resources = {tensor.ref() for tensor in op.inputs if tensor.dtype == tf.resource}
        # Random operations stay free: one may be an initialiser, which gets lifted out of the step.
        if not resources or not op.op_def.is_stateful or op.type == "ReadVariableOp":
            continue
        # A distributed iterator fails inside a `cond`, which is known only by taking its handle.
        if op.type == "IteratorGetNext" or resources & handles:
            _private.add_control_inputs(op, effects)
            fetches.append(op)
            effects = []
        else:
            _private.add_control_inputs(op, fetches)
            effects.append(op)


def _check_is_tensor(num_steps: object) -> None:
    if not isinstance(num_steps, tf.Tensor):
        raise ValueError(
            f"`num_steps` is {num_steps!r}, for each value of which the loop would be traced "
            "again. Pass a tensor: `tf.constant(num_steps)`."
        )
