"""What a step computes, captures, writes and holds: read from its trace, or seen as it runs."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._compat.patches import PerThread
from orbitlite._compat.variables import components_of, stored_variable
from orbitlite._graph import _private, graphs, liveness

# True while a thread does something beside the step that it runs, such as opening the input.
is_beside_step: PerThread[bool] = PerThread(False)


class OpKind(NamedTuple):
    """An op's type, its first output's dtype, and whether a `seed` or `seed2` attribute is set."""

    type: str
    dtype: str
    is_seeded: bool


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """A summary of a traced function's ops, variables and memory, which does not keep its graph.

    Attributes:
        op_counts: The ops of the graph and of its functions, loops and branches, by kind.
        variables: The variables that the function reads or writes through their methods.
        handles: The tensors that the function captures from outside, by their ids.
        written: The ids of the captured handles that the function may write.
        peak: The temporary tensors that are held at once, at worst, to compute given results.
    """

    op_counts: collections.Counter[OpKind]
    variables: Sequence[tf.Variable]
    handles: dict[int, tf.Tensor]
    written: set[int]
    peak: liveness.Peak

    @classmethod
    def of(
        cls, function: tf.types.experimental.ConcreteFunction, results: Sequence[tf.Tensor] = ()
    ) -> "TracedStep":
        """Analyzes a concrete function. `results` are the tensors that `peak` is computed for."""
        handles, read_only = function.captured_inputs, {*_private.read_only_inputs(function.graph)}
        indexed = enumerate(handles, start=len(function.inputs) - len(handles))
        return cls(
            collections.Counter(map(_kind_of, graphs.ops_in(function.graph))),
            function.variables,
            {id(handle): handle for handle in handles},
            {id(handle) for index, handle in indexed if index not in read_only},
            liveness.peak_of(results),
        )

    def __or__(self, other: "TracedStep") -> "TracedStep":
        return TracedStep(
            self.op_counts + other.op_counts,
            [*self.variables, *other.variables],
            self.handles | other.handles,
            self.written | other.written,
            max(self.peak, other.peak, key=lambda peak: peak.size),
        )

    @property
    def op_types(self) -> set[str]:
        return {kind.type for kind in self.op_counts}

    def writes(self, variable: tf.Variable) -> bool:
        """Whether the step may write a variable, or any replica's copy of it."""
        return any(id(copy.handle) in self.written for copy in components_of(variable))

    def captured_variables(self, known: Iterable[tf.Variable]) -> list[tf.Variable]:
        """Returns the variables that the step uses, without duplicates, in order of creation.

        A variable in `known` is returned as given, since a graph drops parameter-server wrappers.
        """
        found = (*self.variables, *known)
        plain = (v for v in found if not isinstance(v, tf.distribute.DistributedValues))
        used = {id(v.handle): v for v in plain if id(v.handle) in self.handles}
        copies = sorted(used.values(), key=_private.creation_order)
        whole = (stored_variable(_private.value_container(copy)) for copy in copies)
        return list({id(variable): variable for variable in whole}.values())


class EagerWrites:
    """The types of the ops that an untraceable step has run, and the variables that they wrote."""

    def __init__(self) -> None:
        self.op_types: set[str] = set()
        self._written: dict[int, tf.Tensor] = {}  # Handles, by their ids.
        self._used: dict[int, tf.Variable] = {}  # An op sees only a variable's handle.

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Context manager that records this thread's op types and the variables that they write."""

        def on_op(op_type: str, inputs: Sequence[tf.Tensor], _: object) -> None:
            self.op_types.add(op_type)
            if op_type.startswith(graphs.WRITING_OPS):
                self._written[id(inputs[0])] = inputs[0]

        uses = _private.on_each_variable(lambda v: self._used.setdefault(id(v.handle), v))
        with _private.on_each_op(on_op), uses:
            yield

    def variables(self) -> list[tf.Variable]:
        """Returns the variables written while recording, a mirrored one in place of its copies."""
        return [_private.value_container(v) for i, v in self._used.items() if i in self._written]


def on_each_op(callback: Callable[[str, Any, Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Context manager that calls `callback(type, inputs, outputs)` after each op of this thread.

    The callback may return tensors to replace the outputs of a traced op.
    """
    return _private.on_each_op(callback)


def on_each_variable(
    callback: Callable[[tf.Variable], object],
) -> contextlib.AbstractContextManager[None]:
    """Context manager that calls `callback` before each read and after each write of a variable.

    It gets a mirrored variable in place of its copies. Ops that read one implicitly may go unseen.
    """
    return _private.on_each_variable(lambda copy: callback(_private.value_container(copy)))


def _kind_of(op: tf.Operation) -> OpKind:
    seeds = (op.get_attr(attr.name) for attr in op.op_def.attr if attr.name in ("seed", "seed2"))
    return OpKind(op.type, op.outputs[0].dtype.name if op.outputs else "", any(seeds))
