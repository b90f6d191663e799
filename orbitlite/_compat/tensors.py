"""Access to the memory of an eager tensor, which TensorFlow's public API only lets one read."""

import numpy as np
import tensorflow as tf


def memory_of(tensor: tf.Tensor) -> np.ndarray:
    """Returns a writable view of an eager tensor of numbers on the CPU, to fill a new one."""
    return tensor._numpy()
