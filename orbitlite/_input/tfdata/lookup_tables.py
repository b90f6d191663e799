"""Finds the static lookup tables and the bins that the functions of a `tf.data` pipeline use."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._input.tfdata import stages


class CapturedTable(NamedTuple):
    """A table that a traced function has captured. `layer` is the name scope of its lookup."""

    handle: tf.Tensor
    key_dtype: tf.DType
    value_dtype: tf.DType
    layer: str | None

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns all keys and their values, in no particular order."""
        dtypes = {"Tkeys": self.key_dtype, "Tvalues": self.value_dtype}
        return tf.raw_ops.LookupTableExportV2(table_handle=self.handle, **dtypes)


class CapturedBins(NamedTuple):
    """The boundaries that a `Discretization` had when it was traced. `layer` is its name scope."""

    boundaries: tuple[float, ...]
    layer: str | None


def bins_in(*datasets: tf.data.Dataset) -> list[CapturedBins]:
    """Returns the bins into which the stages of `datasets` sort numbers."""
    functions = (f for stage in stages.walk(*datasets) for f in stages.functions_of(stage).values())
    found = (
        CapturedBins(tuple(op.get_attr("boundaries")), op.name.rpartition("/")[0] or None)
        for function in functions
        for op in graphs.ops_in(function.graph)
        if op.type == "Bucketize"
    )
    return list({bins.boundaries: bins for bins in found}.values())


def tables_in(*datasets: tf.data.Dataset) -> list[CapturedTable]:
    """Returns each static table that a stage of `datasets` reads, once."""
    found: dict[int, CapturedTable] = {}
    for stage in stages.walk(*datasets):
        for function in stages.functions_of(stage).values():
            handles = [pair for pair in function.graph.captures if pair[1].dtype == tf.resource]
            for handle, placeholder in handles:
                lookup = next(_lookups_in(placeholder), None)
                if lookup is not None and not _is_mutable(handle):
                    keys, values = lookup.get_attr("Tin"), lookup.get_attr("Tout")
                    scope = "/".join(lookup.name.split("/")[:-2])  # The rest is the table's own.
                    found[id(handle)] = CapturedTable(handle, keys, values, scope or None)
    return list(found.values())


def _lookups_in(handle: tf.Tensor) -> Iterator[tf.Operation]:
    """Yields the ops that look keys up in `handle`, also in the functions that it is passed to."""
    for op in handle.consumers():
        if op.type == "LookupTableFindV2":
            yield op
        for body in graphs.called_by(op):
            for outer, inner in zip(_resources(op.inputs), _resources(body.inputs), strict=False):
                if outer is handle:
                    yield from _lookups_in(inner)


def _resources(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    return [tensor for tensor in tensors if tensor.dtype == tf.resource]


def _is_mutable(handle: tf.Tensor) -> bool:
    # Handles of both kinds have one type, so only the name that TensorFlow gives them tells.
    return bool(re.search(r'name="table_\d+"', repr(handle)))
