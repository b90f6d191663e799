"""Helpers for arrays, sample weights and layers, for tf_keras and Keras 3 alike."""

from orbitlite.keras_utils.arrays import list_to_tuple, slice_arrays
from orbitlite.keras_utils.sample_weights import handle_partial_sample_weights

__all__ = [
    "handle_partial_sample_weights",
    "list_to_tuple",
    "slice_arrays",
]
