"""The private parts of TensorFlow that running a step without a trace of it needs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.polymorphic_function import concrete_function, eager_function_run
from tensorflow.python.ops.resource_variable_ops import get_eager_safe_handle_data

from orbitlite._compat.patches import patched

Run = Callable[[], Any]


class _TrueInThread:
    def __init__(self, elsewhere: object) -> None:
        self._thread, self._elsewhere = threading.current_thread(), elsewhere

    def __bool__(self) -> bool:
        return threading.current_thread() is self._thread or bool(self._elsewhere)


def inlining_functions() -> contextlib.AbstractContextManager[None]:
    """Is `tf.config.run_functions_eagerly(True)`, for this thread alone and until it exits."""
    flag = _TrueInThread(eager_function_run.RUN_FUNCTIONS_EAGERLY)
    return patched(eager_function_run, RUN_FUNCTIONS_EAGERLY=flag)


def around_eager_ops(
    handle: Callable[[str, Sequence[Any], Run], Any],
) -> contextlib.AbstractContextManager[None]:
    """Context manager: this thread's eager ops return `handle(type, arguments, run)`."""
    fast, general = pywrap_tfe.TFE_Py_FastPathExecute, pywrap_tfe.TFE_Py_Execute
    thread = threading.current_thread()

    def around_fast(context: object, op_type: str, name: str | None, *arguments: Any) -> Any:
        run = functools.partial(fast, context, op_type, name, *arguments)
        return handle(op_type, arguments, run) if threading.current_thread() is thread else run()

    def around_general(context: object, device: str, op_type: bytes, *rest: Any) -> Any:
        """Runs the ops whose arguments had to be converted first. It always returns a list."""
        run = functools.partial(general, context, device, op_type, *rest)
        inputs, _, num_outputs = rest
        if threading.current_thread() is not thread or num_outputs > 1:
            return run()
        result = handle(tf.compat.as_str(op_type), inputs, lambda: next(iter(run() or ()), None))
        return [result] * num_outputs

    return patched(pywrap_tfe, TFE_Py_FastPathExecute=around_fast, TFE_Py_Execute=around_general)


@contextlib.contextmanager
def before_traced_calls(callback: Callable[[Any], None]) -> Iterator[None]:
    """Context manager that shows `callback` each concrete function that this thread runs."""
    kind, thread = concrete_function.ConcreteFunction, threading.current_thread()
    call_flat = kind._call_flat

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread and tf.executing_eagerly():
            callback(function)
        return call_flat(function, *args, **kwargs)

    kind._call_flat = call
    try:
        yield
    finally:
        kind._call_flat = call_flat


def dtype_behind(handle: tf.Tensor) -> tf.DType:
    """Returns the dtype of the variable with this handle."""
    return tf.as_dtype(get_eager_safe_handle_data(handle).shape_and_type[0].dtype)
