"""Two traces of one function, so that a TPU pays for summaries only when they are recorded."""

import copy
import functools
from collections.abc import Callable
from typing import Self

import tensorflow as tf

__all__ = ["OptionalSummariesFunction"]


class OptionalSummariesFunction:
    """Traces `function` with and without summaries. A subclass's `__call__` picks which to run.

    On a TPU a summary is a trip to the host, which slows each step even if it records nothing.
    An instance also works as a decorator of a method. Both traces get `**tf_function_kwargs`.

    Attributes:
        with_summaries: The `tf.function` that obeys the current `tf.summary.record_if`.
        without_summaries: The `tf.function` that holds no summaries.
    """

    def __init__(self, function: Callable[..., object], **tf_function_kwargs: object) -> None:
        @functools.wraps(function)
        def recording(*args: object, **kwargs: object) -> object:
            before = tf.config.get_soft_device_placement()
            tf.config.set_soft_device_placement(True)  # Summary ops have no TPU kernel.
            try:
                return function(*args, **kwargs)
            finally:
                tf.config.set_soft_device_placement(before)

        @functools.wraps(function)
        def silent(*args: object, **kwargs: object) -> object:
            with tf.summary.record_if(False):
                return function(*args, **kwargs)

        self.with_summaries = tf.function(recording, **tf_function_kwargs)
        self.without_summaries = tf.function(silent, **tf_function_kwargs)

    def __get__(self, instance: object, owner: type | None) -> Self:
        if instance is None:
            return self
        # `tf.function` keeps the traces of each instance, so binding again costs none.
        bound = copy.copy(self)
        bound.with_summaries = self.with_summaries.__get__(instance, owner)
        bound.without_summaries = self.without_summaries.__get__(instance, owner)
        return bound
