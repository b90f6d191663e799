"""The private names of TensorFlow that ordering a step's ops needs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def is_jit_compiled(function: Any) -> bool:
    return bool(function._jit_compile)


def add_control_inputs(op: tf.Operation, inputs: Sequence[tf.Operation]) -> None:
    op._add_control_inputs(inputs)
