"""The private parts of TensorFlow and Keras that watching a user's own step needs."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.distribute.distribute_lib import _get_default_strategy as default_strategy
from tensorflow.python.eager.polymorphic_function import tracing_compilation
from tensorflow.python.saved_model.save_context import in_save_context as is_exporting

from orbitlite._compat.patches import patched

__all__ = ["default_strategy", "is_exporting"]

Function: TypeAlias = tf.types.experimental.ConcreteFunction
_trace_function = tracing_compilation.trace_function


def around_each_function(
    wrapper: Callable[[Callable[[], Function], bool], Function],
) -> contextlib.AbstractContextManager[None]:
    """Context manager that passes each call of a `tf.function`, in any thread, through `wrapper`.

    `wrapper(trace, is_aside)` returns `trace()`, the cached or new concrete function that is about
    to run. `is_aside` marks a dataset's function, and the one that initializes new variables.
    """

    def trace(args: Any = None, kwargs: Any = None, tracing_options: Any = None) -> Function:
        options = tracing_options or tracing_compilation.TracingOptions()
        is_of_dataset = "_tf_data_function" in (options.attributes or ())
        is_aside = is_of_dataset or options.name == "initialize_variables"
        return wrapper(lambda: _trace_function(args, kwargs, options), is_aside)

    return patched(tracing_compilation, trace_function=trace)


def first_variable_creator(creator: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Like `tf.variable_creator_scope`, but `creator` runs before those of all public scopes.

    So it sees a mirrored variable whole, even if the strategy's scope is entered later.
    """
    return tf.compat.v1.get_default_graph()._variable_creator_scope(creator, priority=200)


def keras_global_generator() -> object:
    """Returns the generator behind `keras.random` calls without a seed, if it has been made."""
    state = sys.modules.get("keras.src.backend.common.global_state")
    return state and state.get_global_attribute("global_seed_generator")
