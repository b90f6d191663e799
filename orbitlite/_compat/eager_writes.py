"""Watches what eager code changes, where it cannot be traced to find that out."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.distribute_utils import value_container
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import resource_variable_ops

from orbitlite._compat.patches import patched

_WRITING_OPS = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "RngReadAndSkip")
_variable_accessed = resource_variable_ops.variable_accessed


class EagerWrites:
    """The ops that have run under `watching`, and the variables that they wrote.

    Attributes:
        op_types: The types of those ops.
    """

    def __init__(self) -> None:
        self.op_types: set[str] = set()
        self._handles: dict[int, tf.Tensor] = {}
        self._seen: dict[int, tf.Variable] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the ops of this thread."""
        on_op = functools.partial(self._on_op)  # The threads of replicas share one list of these.
        op_callbacks.add_op_callback(on_op)
        try:
            # An op sees only a variable's handle. This call, before each use, sees the variable.
            with patched(resource_variable_ops, variable_accessed=self._on_variable):
                yield
        finally:
            op_callbacks.remove_op_callback(on_op)

    def variables(self) -> list[tf.Variable]:
        """Returns the variables that were written. A replica's copy stands for all copies."""
        return [value_container(v) for key, v in self._seen.items() if key in self._handles]

    def _on_op(self, kind: str | bytes, inputs: Any, *_: Any, **__: Any) -> None:
        self.op_types.add(op_type := tf.compat.as_str(kind))
        if op_type.startswith(_WRITING_OPS):
            self._handles[id(inputs[0])] = inputs[0]

    def _on_variable(self, variable: tf.Variable) -> None:
        self._seen.setdefault(id(variable.handle), variable)
        _variable_accessed(variable)
