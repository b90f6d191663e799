"""Hashes the first elements that a pipeline's Python code yields, which no description can show.

A generator may open any file or database. So once a pass or the training has ended, its first
elements are read again with a fixed seed. Another process compares its own with them.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._input import pipelines
from orbitlite._input.tfdata import closures, digests, draws, python_calls, stages
from orbitlite._input.tfdata.stages import kind_of

_ELEMENTS = 8
_LEFT_OUT = ("Shuffle", "Cache", "Prefetch", "Repeat", "Options")
# These give the same elements on any machine, and with any batch size.
_KEPT = ("Range", "TensorSlice", "Tensor", "Map", "ParallelMap", "FlatMap", "Zip")


class Sample(NamedTuple):
    """Hashes of the first `elements`, and of the `order` of the rows that their makers hold."""

    elements: str
    order: str

    def contradicts(self, other: "Sample") -> bool:
        """Whether they are of other data. A program may shuffle its lists anew at each start."""
        return self.order == other.order and self.elements != other.elements


class Sampler:
    """Samples the stages of `dataset` that call Python. Make it before they have run.

    Attributes:
        taken: The sample, once `take` has found one.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._stages = [stage for stage in stages.walk(dataset) if _may_sample(stage)]
        self._state_at_start = self._held_state()
        self.taken: Sample | None = None
        self._was_tried = not self._stages

    def take(self) -> Sample | None:
        """Returns None if the elements differ at each read, or may depend on the earlier passes."""
        if not self._was_tried and self._held_state() == self._state_at_start:
            self._was_tried = True
            if (elements := self._read()) and elements == self._read():
                self.taken = Sample(elements, self._state_at_start[1])
        return self.taken

    def _read(self) -> str | None:
        hashes = []
        for stage in self._stages:
            plain = stages.rebuild(stage, lambda s, i: i[0] if kind_of(s) in _LEFT_OUT else None)
            first = draws.seeded(plain, lambda _: 0).take(_ELEMENTS)
            try:
                iterator = iter(first.with_options(pipelines.on_demand()))
                hashes.append(digests.of_next(iterator, _ELEMENTS))
            except tf.errors.OpError:  # Training reports it, if it comes to that element.
                return None
        return _hash(hashes) if all(hashes) else None  # A generator may have only one pass.

    def _held_state(self) -> tuple[str, str]:
        """Hashes the numbers that the Python code holds, and the first rows of its data."""
        calls = (call for stage in self._stages for call in _calls_up_to(stage))
        held = [each for call in calls for each in closures.held_by(call)]
        numbers = [each for each in held if type(each) in (int, float)]
        arrays = (stage for s in self._stages for stage in stages.walk(s))
        given = (stages.argument_of(s, "tensors") for s in arrays if kind_of(s) == "TensorSlice")
        rows = [t[:_ELEMENTS].numpy() for ts in given for t in ts if t.dtype != tf.variant]
        return _hash(numbers), _hash([*filter(None, map(_first_rows, held + rows))])


def _may_sample(stage: Any) -> bool:
    if not any(name in python_calls.OPS for name in stages.op_types_in(stage)):
        return False
    every = stages.walk(stage)
    is_plain = all(kind_of(s) in _LEFT_OUT + _KEPT or stages.is_facade(s) for s in every)
    has_variables = any("Variable" in name for name in stages.op_types_in(*every))
    keeps_place = any(map(python_calls.keeps_place, _calls_up_to(stage)))
    return is_plain and not (has_variables or keeps_place)


def _calls_up_to(stage: Any) -> Iterator[Any]:
    functions = (each for s in stages.walk(stage) for each in stages.functions_of(s).values())
    ops = (op for function in functions for op in graphs.ops_in(function.graph))
    return (graphs.python_function(op) for op in ops if op.type in python_calls.OPS)


def _first_rows(held: Any) -> str:
    kind = type(held)
    if kind.__module__.startswith("pandas") and hasattr(kind, "head"):
        return repr(held.head(_ELEMENTS))
    has_rows = kind is list or (issubclass(kind, np.ndarray) and held.ndim)
    return repr(held[:_ELEMENTS]) if has_rows else ""


def _hash(values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="replace")).hexdigest()[:12]
