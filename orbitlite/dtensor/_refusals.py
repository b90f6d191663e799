"""Handles an op that DTensor's compiler refuses: runs it unsplit, or names it in an error."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

import tensorflow as tf
from absl import logging

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Model, Nest
from orbitlite._graph import graphs

_REFUSAL = re.compile(r"error: 'tf\.(?P<op>\w+)' op (?P<reason>[^.\n]*)")
_FAILURE = re.compile(
    r'error: (?P<reason>[^\n]*).*?current operation: [^"]*"tf\.(?P<op>\w+)"', re.S
)
_HAS_NO_RULE = "does not implement layout propagation"
# With this and an op's name in the environment, DTensor gathers the inputs of that op, if it has
# no rule for it, and each device computes all of the result. It looks whenever it compiles.
_UNSPLIT = "DTENSOR_ENABLE_REPLICATED_SPMD_AS_DEFAULT_TF."


class RetryingFunction:
    """Calls a function on a mesh. Retries if DTensor refuses an op, as nothing has run by then."""

    def __init__(self, function: tf.types.experimental.ConcreteFunction) -> None:
        self._function = self._attempt = function

    def __call__(self, args: Nest, layers: Sequence[Model]) -> Nest:
        """Calls the function. If an op cannot run, a ValueError says which of `layers` has it."""
        while True:
            try:
                return self._attempt(*args)
            except tf.errors.OpError as error:
                if not (match := _REFUSAL.search(error.message) or _FAILURE.search(error.message)):
                    raise
                # DTensor keeps what it has half compiled, and crashes the process if it runs that.
                renamed = graph_function(lambda *args: self._function(*args))
                self._attempt = renamed.get_concrete_function(*args)
                op, reason = match["op"], match["reason"].rstrip(". ")
                where = _users_of(op, self._function.graph, layers)
                if reason != _HAS_NO_RULE or not _run_unsplit(op, self._function.graph):
                    raise ValueError(
                        f"DTensor cannot run {where}: of its op {op} it says {reason!r}. Replace "
                        "it, or train with a `tf.distribute` strategy."
                    ) from error
                logging.warning(
                    "DTensor cannot split the op %s of %s. Each device gathers its inputs and "
                    "computes all of it, which gives the same numbers but saves no time or memory.",
                    *(op, where),
                )


def run_own_ops_unsplit() -> None:
    """Saves a refusal and a compilation for the op by which an update finds a lookup's rows."""
    os.environ[_UNSPLIT + "UnsortedSegmentMax".upper()] = "1"


def _run_unsplit(op: str, graph: tf.Graph) -> bool:
    """Tells DTensor to run op type `op` replicated. False if already told, or if it is unsafe."""
    name, definition = _UNSPLIT + op.upper(), graph.op_def_for_type(op)
    # With the lists and optionals of a loop or a branch, DTensor's compiler crashes the process.
    types = [argument.type for argument in (*definition.input_arg, *definition.output_arg)]
    if name in os.environ or definition.is_stateful or tf.variant.as_datatype_enum in types:
        return False
    os.environ[name] = "1"
    return True


def _users_of(op: str, graph: tf.Graph, layers: Iterable[Model]) -> str:
    """Names the layers that have ops of the type `op`. DTensor names only the type."""
    paths = list(_paths_to(op, graph))
    by_name = {layer.name: layer for layer in layers}
    culprits = {
        f"the layer {layer.name!r} ({type(layer).__name__})": None
        for path in paths
        if (layer := _innermost_layer(path, by_name)) is not None
    }
    scope = f" (at {'/'.join(paths[0][-3:])})" if paths else ""
    return " and ".join(culprits) or f"the loss, a metric or the optimizer{scope}"


def _paths_to(op_type: str, graph: tf.Graph) -> Iterator[list[str]]:
    """Yields the name scopes around each op of a type, with the scopes of the op's callers."""
    for op in graph.get_operations():
        scopes = op.name.split("/")
        if op.type == op_type:
            yield scopes
        for inner in graphs.called_by(op):
            yield from (scopes + path for path in _paths_to(op_type, inner))


def _innermost_layer(scopes: list[str], by_name: dict[str, Model]) -> Model | None:
    # A scope that is entered again gets a number.
    names = (name for scope in scopes[-2::-1] for name in (scope, re.sub(r"_\d+$", "", scope)))
    return next((by_name[name] for name in names if name in by_name), None)
