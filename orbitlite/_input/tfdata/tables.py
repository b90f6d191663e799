"""Finds the lists in a pipeline that programs shuffle in Python, before TensorFlow sees them.

`image_dataset_from_directory` shuffles its file names and their labels so, and
`timeseries_dataset_from_array` the indices of its windows. In another order they are the same data.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._input.tfdata import file_lists, stages
from orbitlite._input.tfdata.stages import argument_of, kind_of

_ROW_BY_ROW = ("Zip", "Map", "ParallelMap", "Prefetch", "Options", "Cache")


class Table:
    """The arrays of the stages `sources`, whose rows belong together. `key` names each row."""

    def __init__(self, sources: Sequence[Any], key: tf.Tensor) -> None:
        self.sources, self._key, self.size = sources, key, len(key)

    @property
    def ranks(self) -> np.ndarray:
        """The place that each row has in the sorted table."""
        return np.argsort(self._sorted_rows)

    def sorted_hashes(self) -> np.ndarray:
        """Returns a hash of each cell, which does not depend on the order of the rows."""
        return self._hashes[:, self._sorted_rows]

    def arguments_for(self, ranks: np.ndarray) -> dict[int, dict[str, Any]]:
        """Returns, by each source's id, the arguments that put its rows in the order `ranks`."""
        rows, arguments = self._sorted_rows[ranks], {}
        for source in self.sources:
            columns = [tf.gather(column, rows) for column in argument_of(source, "tensors")]
            element = tf.nest.pack_sequence_as(source.element_spec, columns)
            is_files = isinstance(element, tf.Tensor) and element.dtype == tf.string
            arguments[id(source)] = {"element": element, "is_files": is_files}
        return arguments

    @functools.cached_property
    def _hashes(self) -> np.ndarray:
        columns = (column for source in self.sources for column in argument_of(source, "tensors"))
        return np.stack([tf.fingerprint(c).numpy().view(np.uint64)[:, 0] for c in columns])

    @functools.cached_property
    def _sorted_rows(self) -> np.ndarray:
        rows = np.lexsort(self._hashes)  # Decides among rows with one key.
        return rows[np.argsort(self._key.numpy()[rows], kind="stable")]


def tables_in(dataset: tf.data.Dataset) -> list[Table]:
    """Returns each list of file names with the arrays zipped to it, and each list of indices."""
    every, tables, seen = stages.walk(dataset), [], set[int]()
    opens_files = any(map(file_lists.OPENS_FILES.search, stages.op_types_in(*every)))
    is_alone = sum(not stages.inputs_of(stage) for stage in every) == 1
    for stage in reversed(every):
        if id(stage) in seen:
            continue
        zipped = _read_in_step(stage)
        sources = [each for each in zipped if id(each) not in seen and _has_rows(each)]
        seen.update(map(id, zipped))
        columns = [column for source in sources for column in argument_of(source, "tensors")]
        vectors = (column for column in columns if opens_files and column.shape.rank == 1)
        if (names := next(filter(file_lists.names_files, vectors), None)) is not None:
            beside = [s for s in sources if len(argument_of(s, "tensors")[0]) == len(names)]
            tables.append(Table(beside, names))
        elif is_alone and len(columns) == 1 and _are_indices(columns[0]):
            tables.append(Table(sources, columns[0]))
    for stage in every:
        if kind_of(stage) == "Tensor" and isinstance(stage.element_spec, tf.TensorSpec):
            (column,) = argument_of(stage, "tensors")
            tables += [Table([stage], column)] if _are_indices(column) else []
    return tables


def _read_in_step(stage: Any) -> list[Any]:
    """Returns `stage` and the stages before it whose n-th element goes into its n-th element."""
    found, unseen = {}, [stage]
    while unseen:
        if id(each := unseen.pop()) not in found:
            found[id(each)] = each
            unseen += stages.inputs_of(each) if kind_of(each) in _ROW_BY_ROW else []
    return list(found.values())


def _has_rows(stage: Any) -> bool:
    if kind_of(stage) != "TensorSlice":
        return False
    is_dense = all(isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(stage.element_spec))
    return is_dense and all(column.shape.num_elements() for column in argument_of(stage, "tensors"))


def _are_indices(column: tf.Tensor) -> bool:
    """Whether `column` is 0, n, 2n and so on, in any order."""
    if column.shape.rank != 1 or not column.dtype.is_integer or len(column) < 2:
        return False
    values = column.numpy()
    step, rest = divmod(int(values.max()), len(values) - 1)
    if rest or not step or values.min():
        return False
    return np.array_equal(np.sort(values), np.arange(len(values)) * step)
