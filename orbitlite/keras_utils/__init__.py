"""Helpers for arrays, sample weights and layers, for tf_keras and Keras 3 alike."""

from orbitlite.keras_utils.arrays import list_to_tuple, slice_arrays
from orbitlite.keras_utils.class_weights import class_weights_to_sample_weights
from orbitlite.keras_utils.input_shapes import get_input_shape_and_dtype, get_static_batch_size
from orbitlite.keras_utils.sample_weights import handle_partial_sample_weights
from orbitlite.keras_utils.trainable_state import RespectCompiledTrainableState

__all__ = [
    "RespectCompiledTrainableState",
    "class_weights_to_sample_weights",
    "get_input_shape_and_dtype",
    "get_static_batch_size",
    "handle_partial_sample_weights",
    "list_to_tuple",
    "slice_arrays",
]
