"""The global step, distributed input, and reading values on the host."""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orbitlite._compat.variables import backing_variable, is_variable

__all__ = ["create_global_step", "get_value", "make_distributed_dataset"]


def create_global_step() -> tf.Variable:
    """Returns a step counter at 0. When every replica adds 1 to it, it advances by 1."""
    return tf.Variable(
        0,
        dtype=tf.int64,
        name="global_step",
        trainable=False,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )


def make_distributed_dataset(
    strategy: tf.distribute.Strategy | None, dataset_or_fn: object, *args: Any, **kwargs: Any
) -> tf.distribute.DistributedDataset:
    """Distributes a dataset, or the datasets that a function makes.

    Args:
        strategy: The strategy to distribute over; None for the current one.
        dataset_or_fn: A dataset of global batches, or a callable that returns a dataset of
            per-replica batches. It is called once for each input pipeline, and given the
            pipeline's `tf.distribute.InputContext` if it has a parameter `input_context`.
        *args: Passed to the callable.
        **kwargs: Passed to the callable, except `input_options`, which goes to the strategy.
    """
    strategy = strategy or tf.distribute.get_strategy()
    input_options = kwargs.pop("input_options", None)
    if isinstance(dataset_or_fn, tf.data.Dataset):
        return strategy.experimental_distribute_dataset(dataset_or_fn, input_options)
    if not callable(dataset_or_fn):
        raise ValueError(
            f"`dataset_or_fn` is of type {type(dataset_or_fn).__name__}. "
            "Pass a `tf.data.Dataset`, or a function that returns one."
        )
    wants_context = takes_input_context(dataset_or_fn)

    def dataset_fn(input_context: tf.distribute.InputContext) -> tf.data.Dataset:
        context = {"input_context": input_context} if wants_context else {}
        return dataset_or_fn(*args, **{**kwargs, **context})

    return strategy.distribute_datasets_from_function(dataset_fn, input_options)


def get_value(x: Any) -> Any:
    """Returns the NumPy value of `x` if it is a tensor or any kind of variable, and else `x`."""
    if is_variable(x):
        return backing_variable(x).numpy()
    return x.numpy() if tf.is_tensor(x) and hasattr(x, "numpy") else x


def takes_input_context(fn: Callable[..., object]) -> bool:
    """Whether `fn` has a parameter `input_context`, or wraps a function that has one."""
    try:
        own = inspect.signature(fn, follow_wrapped=False).parameters
    except ValueError:  # Some built-in callables have no signature.
        return False
    if "input_context" in own:
        return True
    hands_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    return hands_on and "input_context" in inspect.signature(fn).parameters
