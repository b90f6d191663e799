"""Hashes a `tf.data` pipeline without running it, and the value of a variable.

TensorFlow restores an iterator into any pipeline of the same stages, with the old examples in its
buffers and the old seeds. `Dataset.fingerprint` would copy all data into one graph of 2 GiB at
most, and changes with the contents of variables.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper

from orbitlite._base import files
from orbitlite._graph import graphs
from orbitlite._input import pipelines
from orbitlite._variables import lazy

# Attributes that change no element, and may differ between two processes.
_IGNORED = re.compile(
    r"_name|_num_parallel_calls|_self_\w+|_(options|graph|variant_tensor)_attr|_metadata"
)
_IGNORED_IN_OPS = re.compile(r"_\w+|token|seed2?|shared_name|metadata|config_proto")
_READS_FILES = re.compile(r"TFRecord|TextLine|FixedLength|Csv|CSV|ReadFile")
_FILES_SAMPLED = 16
_BYTES_SAMPLED = 64 << 10
_ROWS_AT_ONCE = 1024


def of_variable(variable: tf.Variable) -> str | None:
    """Returns a hash of a variable's value, or None if it is not yet allocated or is on a mesh."""
    if lazy.is_empty(variable) or isinstance(variable, tf.experimental.dtensor.DVariable):
        return None
    with tf.device("CPU:0"):
        return _of_tensor(variable.read_value())


def of_pipeline(dataset: tf.data.Dataset) -> str:
    """Returns a hash of a pipeline's arrays, arguments and functions, and of some of its files."""
    digest, texts, reads_files = hashlib.sha256(), [], False
    with tf.device("CPU:0"):
        for part in _parts(dataset):
            if isinstance(part, tf.Tensor):
                digest.update(_of_tensor(part).encode())
                if part.dtype == tf.string:
                    count = part.shape.num_elements()
                    places = np.linspace(0, count - 1, min(count, _FILES_SAMPLED), dtype=np.int64)
                    texts += tf.gather(tf.reshape(part, [-1]), places).numpy().tolist()
            else:
                digest.update(repr(part).encode())
                reads_files |= isinstance(part, str) and bool(_READS_FILES.search(part))
    for text in texts if reads_files else ():
        digest.update(_sample_of_file(text))
    return digest.hexdigest()[:16]


def _of_tensor(tensor: tf.Tensor) -> str:
    return f"{tensor.shape}{tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy().tobytes().hex()}"


def _sample_of_file(name: bytes) -> bytes:
    with contextlib.suppress(OSError, ValueError, tf.errors.OpError):
        if (local := files.local_path(name.decode())) is None:
            return b"%d" % tf.io.gfile.stat(name).length
        if os.path.isfile(local):
            with open(local, "rb") as file:
                return b"%d %b" % (os.path.getsize(local), file.read(_BYTES_SAMPLED))
    return b""


def _parts(dataset: tf.data.Dataset) -> Iterator[object]:
    """Yields the tensors and plain values of a pipeline, but no variable or lookup table."""
    unseen: list[Any] = [dataset]
    seen = set()
    while unseen:
        value = unseen.pop()
        if isinstance(value, tf.data.Dataset):
            unseen += [] if id(value) in seen else _arguments(value)
            seen.add(id(value))
        elif isinstance(value, StructuredFunctionWrapper):
            unseen += [*value.function.captured_inputs, *_code(value.function.graph)]
        elif isinstance(value, list | tuple | Mapping):
            unseen += value.values() if isinstance(value, Mapping) else value
        elif isinstance(value, tf.Tensor):
            if value.dtype != tf.resource and not tf.is_symbolic_tensor(value):
                yield from _unboxed(value) if value.dtype == tf.variant else [value]
        elif isinstance(value, int | float | str | bytes | np.generic):
            yield value


def _unboxed(boxes: tf.Tensor) -> Iterator[tf.Tensor]:
    """Yields hashable forms of `boxes`, a variant tensor of datasets or ragged or sparse values."""
    boxes = tf.reshape(boxes, [-1])
    try:
        tf.raw_ops.DatasetCardinality(input_dataset=boxes[0])
    except tf.errors.InvalidArgumentError:
        for start in range(0, len(boxes), _ROWS_AT_ONCE):
            yield tf.io.serialize_tensor(boxes[start : start + _ROWS_AT_ONCE])
        return
    for box in boxes:
        with contextlib.suppress(tf.errors.OpError):  # It has state outside, or is too large.
            yield tf.raw_ops.DatasetFingerprint(input_dataset=box)


def _arguments(stage: Any) -> list[Any]:
    if origins := pipelines.origins_of(stage):
        return [origins[0]]  # The others only lend it seeds.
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
