"""The private names of TensorFlow and Keras that a mesh needs."""

import contextlib
import importlib
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.patches import patched

# While one of these is true, an LSTM or a GRU has a loop of its own, for cuDNN.
_SWITCHES = {Flavour.KERAS_3: "use_cudnn", Flavour.TF_KERAS: "_could_use_gpu_kernel"}


def eager_context() -> Any:
    """Returns TensorFlow's runtime, which holds the library of compiled functions."""
    return context.context()


@contextlib.contextmanager
def looping_with(loop: Callable[..., Any], layers: Iterable[Any]) -> Iterator[None]:
    """Makes recurrent layers that this thread traces call `loop(rnn, ...)`, not Keras's `rnn`."""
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
