"""Reads the positions of earlier releases, which knew a pipeline by one hash. Never change it.

That hash differs between processes for some pipelines, such as all that call `parse_example`. So a
mismatch proves nothing, and only rules out restoring the iterator.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._input import fingerprints
from orbitlite._input.tfdata import _private, file_lists

# Attributes that change no element, and may differ between two processes.
_IGNORED = re.compile(
    r"_name|_num_parallel_calls|_self_\w+|_(options|graph|variant_tensor)_attr|_metadata"
)
_IGNORED_IN_OPS = re.compile(r"_\w+|token|seed2?|shared_name|metadata|config_proto")
_READS_FILES = re.compile(r"TFRecord|TextLine|FixedLength|Csv|CSV|ReadFile")
_FILES_SAMPLED = 16


def hash_of(dataset: tf.data.Dataset) -> str:
    """Returns a hash of a pipeline's arrays, arguments and functions, and of some of its files."""
    digest, texts, reads_files = hashlib.sha256(), [], False
    with tf.device("CPU:0"):
        for part in _parts(dataset):
            if isinstance(part, tf.Tensor):
                digest.update(fingerprints.of_tensor(part).encode())
                if part.dtype == tf.string:
                    count = part.shape.num_elements()
                    places = np.linspace(0, count - 1, min(count, _FILES_SAMPLED), dtype=np.int64)
                    texts += tf.gather(tf.reshape(part, [-1]), places).numpy().tolist()
            else:
                digest.update(repr(part).encode())
                reads_files |= isinstance(part, str) and bool(_READS_FILES.search(part))
    for text in texts if reads_files else ():
        digest.update(file_lists.start_of(text))
    return digest.hexdigest()[:16]


def shuffles_in(dataset: tf.data.Dataset) -> list[Any]:
    """Returns the shuffles whose epochs such a position counts, in its order."""
    inputs = _private.declared_inputs_of(dataset)
    found = [dataset, *(stage for source in inputs for stage in shuffles_in(source))]
    return list({id(s): s for s in found if _private.kind_of(s) == "Shuffle"}.values())


def _parts(dataset: tf.data.Dataset) -> Iterator[object]:
    """Yields the tensors and plain values of a pipeline, but no variable or lookup table."""
    unseen: list[Any] = [dataset]
    seen = set()
    while unseen:
        value = unseen.pop()
        if isinstance(value, tf.data.Dataset):
            unseen += [] if id(value) in seen else _arguments(value)
            seen.add(id(value))
        elif isinstance(value, _private.StructuredFunctionWrapper):
            unseen += [*value.function.captured_inputs, *_code(value.function.graph)]
        elif isinstance(value, list | tuple | Mapping):
            unseen += value.values() if isinstance(value, Mapping) else value
        elif isinstance(value, tf.Tensor):
            if value.dtype != tf.resource and not tf.is_symbolic_tensor(value):
                yield from fingerprints.unboxed(value) if value.dtype == tf.variant else [value]
        elif isinstance(value, int | float | str | bytes | np.generic):
            yield value


def _arguments(stage: Any) -> list[Any]:
    kind, given = type(stage).__name__, dict(vars(stage))
    if "Shuffle" not in kind:
        given.pop("_buffer_size", None)
    return [kind, *(value for name, value in sorted(given.items()) if not _IGNORED.fullmatch(name))]


def _code(graph: tf.Graph) -> Iterator[object]:
    """Yields a graph's ops, wiring and attributes, but no names, which differ among processes."""
    ops = (op for inner in graphs.graphs_in(graph) for op in inner.get_operations())
    places = {op: place for place, op in enumerate(ops)}  # Stored digests count the repeats.
    for op in places:
        yield op.type
        yield [(places[tensor.op], tensor.value_index) for tensor in op.inputs]
        if op.type != "Const":
            for name, value in sorted(op.node_def.attr.items()):
                if not (_IGNORED_IN_OPS.fullmatch(name) or value.func.name or value.list.func):
                    yield value.SerializeToString(deterministic=True)
        # The text of an assertion contains tensors' names.
        elif any(reader.type != "Assert" for reader in op.outputs[0].consumers()):
            yield tf.constant(tf.make_ndarray(op.get_attr("value")))
