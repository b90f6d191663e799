"""Two traces of one function, so that a TPU pays for summaries only when they are recorded."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import tensorflow as tf

__all__ = ["OptionalSummariesFunction"]


class OptionalSummariesFunction:
    """A function traced with and without its summaries. Subclasses choose, in `__call__`.

    On a TPU a summary is a trip to the host, which slows each step even if it records nothing.
    An instance also works as a decorator of a method.

    Args:
        function: The function to trace.
        **tf_function_kwargs: Passed to both `tf.function`s.

    Attributes:
        with_summaries: The `tf.function` that obeys the current `tf.summary.record_if`.
        without_summaries: The `tf.function` that holds no summaries.
    """

    def __init__(self, function: Callable[..., object], **tf_function_kwargs: object) -> None:
        def traced_within(context: Callable[[], Any]) -> Any:
            @functools.wraps(function)
            def wrapper(*args: object, **kwargs: object) -> object:
                with context():
                    return function(*args, **kwargs)

            return tf.function(wrapper, **tf_function_kwargs)

        self.with_summaries = traced_within(_soft_placement)
        self.without_summaries = traced_within(lambda: tf.summary.record_if(False))

    def __get__(self, instance: object, owner: type | None) -> Self:
        if instance is None:
            return self
        # `tf.function` keeps the traces of each instance, so binding again costs none.
        bound = copy.copy(self)
        bound.with_summaries = self.with_summaries.__get__(instance, owner)
        bound.without_summaries = self.without_summaries.__get__(instance, owner)
        return bound


@contextlib.contextmanager
def _soft_placement() -> Iterator[None]:
    """Lets summary operations, which have no TPU kernel, move to the host."""
    before = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(True)
    try:
        yield
    finally:
        tf.config.set_soft_device_placement(before)
