"""Reads from the graph of a loss or metric whether it compares examples, whatever their values.

No trial shows a masked mean whose mask hides only a label that comes later. But its graph divides
by a sum over the batch. To find the batch's axis, the graph is traced for a prime number of rows.
"""

import enum
from collections.abc import Callable, Sequence

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._engine.coupling.comparison import Comparison
from orbitlite._graph import graphs

_ROWS = 211
_EXTREMES = ("Max", "Min", "Prod", "EuclideanNorm")
_NONLINEAR = (
    *("Abs", "Exp", "Log", "Log1p", "Maximum", "Minimum", "Pow", "Reciprocal", "Relu", "Rsqrt"),
    *("Sigmoid", "Softplus", "Sqrt", "Square", "SquaredDifference", "Tanh"),
)
_DIVISIONS = ("RealDiv", "DivNoNan")


class _Kind(enum.IntEnum):
    """What a tensor holds. One that is computed from several kinds has at least the highest."""

    CONSTANT = 0  # Nothing of the examples, though perhaps their number.
    COUNT = 1  # The size of an array whose elements the examples' values have selected.
    ROWS = 2  # Each example's own values.
    TOTAL = 3  # A sum over the examples, or a linear function of such sums.
    MIXED = 4  # Any other function of several examples.


def mixes_rows(function: Callable[[Comparison], Sequence[tf.Tensor]], like: Comparison) -> bool:
    """Whether what `function` returns, or adds to a variable, is no sum over the batch."""
    columns = like.columns()

    def run(tensors: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        return function(columns.decode(tensors, _ROWS))

    specs = [tf.TensorSpec([_ROWS, *t.shape[1:]], t.dtype) for t in columns.tensors]
    graph = graph_function(run).get_concrete_function(specs).graph
    kinds = {tensor.op: _Kind.ROWS for tensor in graph.inputs[: len(specs)]}
    for op in graph.get_operations():
        if op not in kinds:
            kinds[op] = _kind_of(op, [kinds.get(t.op, _Kind.CONSTANT) for t in op.inputs])
    # A running maximum is assigned, and is right for batches in turn. The trials judge those.
    writes = (op for op in kinds if op.type == "AssignAddVariableOp")
    return any(kinds[op] is _Kind.MIXED for op in (*writes, *(t.op for t in graph.outputs)))


def _kind_of(op: tf.Operation, inputs: list[_Kind]) -> _Kind:
    kind = max(inputs, default=_Kind.CONSTANT)
    if op.type in graphs.SHAPE_READERS:
        is_selected = kind >= _Kind.ROWS and not op.inputs[0].shape.is_fully_defined()
        return _Kind.COUNT if is_selected else _Kind.CONSTANT
    if kind is _Kind.COUNT:  # As an integer it shapes arrays, and as a float it enters the result.
        return _Kind.TOTAL if op.outputs and op.outputs[0].dtype.is_floating else kind
    if _Kind.TOTAL in inputs:
        is_product = op.type in ("Mul", "MulNoNan") and min(inputs) is _Kind.TOTAL
        is_ratio = op.type in _DIVISIONS and inputs[1] is _Kind.TOTAL
        return _Kind.MIXED if is_product or is_ratio or op.type in _NONLINEAR else kind
    if kind is not _Kind.ROWS or not op.outputs:
        return kind
    given, result = op.inputs[0], op.outputs[0]
    if op.type == "TopKV2" and _may_have_rows(given.shape[-1:]):
        return _Kind.MIXED
    if not _may_have_rows(given.shape) or _may_have_rows(result.shape):
        return kind
    if op.type == "Mean" and not given.shape.is_fully_defined():  # Of the selected elements.
        return _Kind.MIXED
    if op.type in _EXTREMES and result.dtype.is_floating:
        return _Kind.MIXED
    return _Kind.TOTAL if op.type in ("Sum", "Mean") else kind


def _may_have_rows(shape: tf.TensorShape) -> bool:
    return shape.rank is None or any(size is None or size % _ROWS == 0 for size in shape)
