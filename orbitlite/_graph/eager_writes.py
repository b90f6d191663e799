"""Records what an eager step changes, for steps that cannot be traced."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from orbitlite._graph import _private, graphs


class EagerWrites:
    """The ops that have run under `recording`, and the variables that they wrote.

    Attributes:
        op_types: The types of the ops.
    """

    def __init__(self) -> None:
        self.op_types: set[str] = set()
        self._written: dict[int, tf.Tensor] = {}  # Handles, by their ids.
        self._used: dict[int, tf.Variable] = {}  # An op sees only a variable's handle.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Records the ops that this thread runs."""
        with _private.on_each_op(self._on_op), _private.on_each_variable(self._on_variable):
            yield

    def variables(self) -> list[tf.Variable]:
        """Returns the variables that were written. A replica's copy stands for all copies."""
        return [_private.value_container(v) for i, v in self._used.items() if i in self._written]

    def _on_op(self, op_type: str, inputs: Sequence[tf.Tensor], _: object) -> None:
        self.op_types.add(op_type)
        if op_type.startswith(graphs.WRITING_OPS):
            self._written[id(inputs[0])] = inputs[0]

    def _on_variable(self, variable: tf.Variable) -> None:
        self._used.setdefault(id(variable.handle), variable)
