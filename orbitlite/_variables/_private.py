"""The private names of TensorFlow and tf_keras that lazy variables need."""

import functools
import types
import weakref
from typing import Any

import tensorflow as tf

from orbitlite._compat.detect import Flavour, flavour_of


def take_handle(variable: tf.Variable, donor: tf.Variable) -> None:
    """Makes `variable` use the memory of `donor`, and keep all that its old handle said of it."""
    vars(donor.handle).update(vars(variable.handle), _handle_data=donor.handle._handle_data)
    donor.handle._parent_trackable = weakref.ref(variable)
    variable._handle = donor.handle


def id_only(handle: tf.Tensor) -> object:
    """Returns an object that is no tensor, but has the id by which TensorFlow knows `handle`."""
    return types.SimpleNamespace(_id=handle._id)


def draw_initializer_seed(initial_value: Any) -> None:
    """Makes the initializer behind a variable's `initial_value` draw its seed now.

    Keras 3 draws it when the initializer is made. tf_keras waits for the first call, by when
    dropout layers may have drawn from the same generator.
    """
    initializer: Any = initial_value.func if isinstance(initial_value, functools.partial) else None
    if flavour_of(initializer) is Flavour.TF_KERAS and hasattr(initializer, "_random_generator"):
        initializer._random_generator._maybe_init()
