"""The private names of TensorFlow and Keras that a mesh needs."""

import contextlib
import importlib
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, record

from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.patches import patched

# While one of these is true, an LSTM or a GRU has a loop of its own, for cuDNN.
_SWITCHES = {Flavour.KERAS_3: "use_cudnn", Flavour.TF_KERAS: "_could_use_gpu_kernel"}
# Functions that were traced in Python end in a number.
_ENDINGS = ("_cond", "_body", "_then", "_else")
_numbers = itertools.count()


@contextlib.contextmanager
def looping_with(loop: Callable[..., Any], layers: Iterable[Any]) -> Iterator[None]:
    """Context manager: this thread's traces call `loop(rnn, ...)` in place of Keras's `rnn`."""
    flavours = set()
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if flavour := flavour_of(layer):
                flavours.add(flavour)
                if vars(layer).get(_SWITCHES[flavour]):
                    stack.enter_context(patched(layer, **{_SWITCHES[flavour]: False}))
        for flavour in flavours:
            backend = importlib.import_module(f"{flavour.value}.src.backend")
            owner = backend.rnn if inspect.ismodule(backend.rnn) else backend  # From Keras 3.16.
            stack.enter_context(patched(owner, rnn=_diverted(owner.rnn, loop)))
        yield


def _diverted(rnn: Callable[..., Any], loop: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.current_thread()

    @tf.autograph.experimental.do_not_convert
    def diverted(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread or tf.executing_eagerly():
            return rnn(*args, **kwargs)
        return loop(rnn, **inspect.signature(rnn).bind(*args, **kwargs).arguments)

    return diverted


def relayout_keeping_slices(weight: tf.Tensor, layout: dtensor.Layout) -> tf.Tensor:
    """Like `dtensor.relayout`, but keeps a lookup's gradient sparse, as it is on one device.

    A custom gradient would add an Identity, for which DTensor may choose another layout.
    """

    def gradient(upstream: tf.Tensor | tf.IndexedSlices) -> list[tf.Tensor]:
        is_sparse = isinstance(upstream, tf.IndexedSlices)
        return [upstream if is_sparse else dtensor.relayout_like(upstream, weight)]

    with record.stop_recording():
        moved = dtensor.relayout(weight, layout)
    record.record_operation("RelayoutKeepingSlices", [moved], [weight], gradient)
    return moved


def reading_through_python(kind: type[tf.Variable]) -> contextlib.AbstractContextManager[None]:
    """Context manager: eager ops get a variable of class `kind` as the result of its `value()`.

    TensorFlow would read it in C++, past the methods that the class overrides.
    """
    execute = pywrap_tfe.TFE_Py_FastPathExecute

    def read(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(read, argument))
        return argument.value() if isinstance(argument, kind) else argument

    return patched(pywrap_tfe, TFE_Py_FastPathExecute=lambda *given: execute(*map(read, given)))


def dividing_slices_statically() -> contextlib.AbstractContextManager[None]:
    """Context manager in which Keras 3 divides `IndexedSlices` by a tensor in static shapes.

    It has a branch that adds the rows whose divisor is 0, to give them NaN, which DTensor cannot
    compile. Here those rows stay out.
    """
    if (sparse := sys.modules.get("keras.src.backend.tensorflow.sparse")) is None:
        return contextlib.nullcontext()
    union, thread = sparse.indexed_slices_union_indices_and_values, threading.current_thread()

    def own_rows(slices: tf.IndexedSlices, indices: tf.Tensor, values: Any = None) -> Any:
        if values is not None or threading.current_thread() is not thread:
            return union(slices, indices, values)
        return slices.indices, slices.values, None

    return patched(sparse, indexed_slices_union_indices_and_values=own_rows)


@contextlib.contextmanager
def renaming_new_loops() -> Iterator[None]:
    """Context manager that, on exit, gives unique names to the loop functions compiled inside.

    DTensor's compiler names a loop's functions by a table of addresses that it never clears. So now
    and then a new loop gets the name of an old one, and the runtime refuses the program.
    """
    runtime = context.context()
    before = runtime.list_function_names()
    try:
        yield
    finally:
        _rename(runtime, runtime.list_function_names() - before)


def _rename(runtime: Any, names: set[str]) -> None:
    new_names = {n: f"{n}_on_mesh_{next(_numbers)}" for n in sorted(names) if n.endswith(_ENDINGS)}
    for name in names if new_names else ():
        definition = runtime.get_function_def(name)  # A copy.
        values = (value for node in definition.node_def for value in node.attr.values())
        called = (function for value in values for function in (value.func, *value.list.func))
        mentions = [each for each in (definition.signature, *called) if each.name in new_names]
        if not mentions:
            continue
        # The runtime removes only what it was asked to add by itself, even if it then refused.
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            runtime.add_function_def(definition)
        while runtime.has_function(name):  # The runtime counts how often that was.
            runtime.remove_function(name)
        for mention in mentions:
            mention.name = new_names[mention.name]
        runtime.add_function_def(definition)
