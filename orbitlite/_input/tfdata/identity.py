"""Describes a pipeline's examples without running it, and says how two descriptions differ.

TensorFlow restores an iterator into any pipeline of the same stages, with the old examples in its
buffers. `Dataset.fingerprint` would copy all data into one graph of 2 GiB at most, and could not
say what differs. A description is the same in any process that runs the same code: it leaves out
names, threads, prefetching, the contents of variables and lookup tables, the `choices`, the size of
the batches, and how often all of the data is repeated.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._input import fingerprints
from orbitlite._input.tfdata import (
    batching,
    choices,
    file_lists,
    generators,
    opaque,
    repeats,
    stages,
)
from orbitlite._input.tfdata.stages import argument_of, kind_of
from orbitlite._input.tfdata.tables import Table

# `"files"`: their summary. `"stages"`: for each its `"name"` and the hashes of what it was given.
# `"held"` and `"named"`: hashes of the data that generators hold, and of the files in their code.
Description: TypeAlias = dict[str, Any]

# `ignore_errors` is among them, since a program adds it to get past a damaged record.
_CHANGE_NOTHING = ("Prefetch", "Options", "AssertCardinality", "CopyToDevice", "IgnoreErrors")
_IGNORED_ARGUMENTS = re.compile(
    "|".join(choices.SETTINGS)
    + "|name|metadata|self_.+|(options|graph|variant_tensor)_attr|deterministic|filename|path"
    + "|num_parallel_.+|.+_elements|force_synchronous|use_.+|dense_defaults|dense_shapes"
)
_IGNORED_ATTRIBUTES = re.compile(
    r"_\w+|token|seed2?|shared_name|metadata|config_proto|message|template|shape|output_shapes"
)
_DRAWS = re.compile("Random|Shuffle|Rng|TruncatedNormal|Multinomial|SampleDistorted")
_LARGEST_RANK = 6  # Of a constant that may be a shape.
_NAMES = {"TensorSlice": "from_tensor_slices", "Tensor": "from_tensors", "Variant": "a tf.function"}


def describe(dataset: tf.data.Dataset, tables: Sequence[Table], *, is_share: bool) -> Description:
    """Returns the description of `dataset`. If it `is_share` of a worker, `shard` is left out."""
    hashes = {id(s): table.sorted_hashes() for table in tables for s in table.sources}
    batches = set(map(id, batching.last_batch_stages(dataset)))
    batched = set(batches)  # And all stages after them.
    ignored = dict.fromkeys(batches, batching.ARGUMENTS) | {id(repeats.outer(dataset)): ("count",)}
    places: dict[int, int] = {}
    entries: list[dict[str, str]] = []
    strings: list[tf.Tensor] = []
    with tf.device("CPU:0"):
        for stage in stages.walk(dataset):
            inputs = [places[id(each)] for each in stages.inputs_of(stage)]
            if not batched.isdisjoint(map(id, stages.inputs_of(stage))):
                batched.add(id(stage))
            is_neutral = kind_of(stage) in _CHANGE_NOTHING or stages.is_facade(stage)
            if is_neutral or (is_share and kind_of(stage) == "Shard"):
                places[id(stage)] = inputs[0]
                continue
            places[id(stage)] = len(entries)
            entry = {"name": _name_of(stage), "inputs": " ".join(map(str, inputs))}
            entry |= _given_to(stage, hashes.get(id(stage)), ignored.get(id(stage), ()), strings)
            entries.append(entry | _functions_of(stage, id(stage) in batched, strings))
        files = file_lists.summary_of(_files(dataset, strings))
    held, named = generators.hash_of_held_data(dataset), generators.files_in_code(dataset)
    return {"files": files, "stages": entries, "held": held, "named": named}


def difference(saved: Description, now: Description, *, is_rebatched: bool) -> str | None:
    """Says how the pipeline `now` differs from the one `saved`, or returns None if it does not.

    If it `is_rebatched`, then functions may differ in their shapes, and so in small integers.
    """
    if files := file_lists.difference(saved["files"], now["files"]):
        return files
    pairs = list(itertools.zip_longest(saved["stages"], now["stages"], fillvalue={"name": None}))
    for place, (old, new) in enumerate(pairs, 1):
        if old["name"] != new["name"]:
            was, is_now = (f"`{s['name']}`" if s["name"] else "missing" for s in (old, new))
            return f"stage {place} of its pipeline was {was} and is now {is_now}"
    for key in ("arrays", "arguments", "inputs", "function"):
        for place, (old, new) in enumerate(pairs, 1):
            compared = "outline" if key == "function" and is_rebatched and "outline" in new else key
            if old.get(compared) != new.get(compared):
                what = "another function" if key == "function" else f"other {key}"
                return f"stage {place} of its pipeline, `{new['name']}`, has {what}"
    return None


def have_one_source(saved: Description, now: Description) -> bool:
    """Whether two pipelines start from the same files and arrays, whatever they do with them."""
    old, new = ([s["arrays"] for s in each["stages"] if "arrays" in s] for each in (saved, now))
    return old == new and saved["files"] == now["files"]


def _name_of(stage: Any) -> str:
    kind = kind_of(stage).removeprefix("Parallel")
    return _NAMES.get(kind) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()


def _given_to(
    stage: Any, rows: np.ndarray | None, ignored: Sequence[str], strings: list[tf.Tensor]
) -> dict[str, str]:
    """Hashes a stage's arguments, and adds its texts to `strings`. `rows` stand for its arrays."""
    given = stages.arguments_of(stage)
    values = [v for k, v in given.items() if not (_IGNORED_ARGUMENTS.fullmatch(k) or k in ignored)]
    values = list(_plain_values(values))
    strings += [v for v in values if isinstance(v, tf.Tensor) and v.dtype == tf.string]
    if hasattr(stage, "orbitlite_identity"):
        values = [stage.orbitlite_identity()]
    elif opaque.is_opaque(stage):
        values = [tf.data.experimental.to_variant(stage)]
    has_arrays = kind_of(stage) in ("TensorSlice", "Tensor", "List", "SparseTensorSlice", "Variant")
    return {"arrays" if has_arrays else "arguments": _hash(values if rows is None else [rows])}


def _functions_of(stage: Any, is_batched: bool, strings: list[tf.Tensor]) -> dict[str, str]:
    """Hashes a stage's functions, and if they get batches, also their outline without sizes."""
    codes = [_Code(function, strings) for _, function in sorted(stages.functions_of(stage).items())]
    kinds = {"function": True, "outline": False} if is_batched else {"function": True}
    return {k: _hash(c.hash(with_sizes=v) for c in codes) for k, v in kinds.items() if codes}


def _files(dataset: tf.data.Dataset, strings: list[tf.Tensor]) -> set[bytes]:
    types = stages.op_types_in(*stages.walk(dataset))
    if not any(map(file_lists.OPENS_FILES.search, types)):
        return set()
    saved = (argument_of(s, "path") for s in stages.walk(dataset) if kind_of(s) == "Load")
    names = file_lists.named_in(strings, with_patterns=any("MatchingFiles" in t for t in types))
    return names.union(*map(file_lists.under, saved))


class _Code:
    """Hashes what a traced function computes from its arguments. Adds its texts to `strings`.

    A tensor's hash follows from its op and that op's inputs. So neither names matter, nor the order
    in which the ops were made, nor assertions, whose texts contain names.
    """

    def __init__(self, function: stages.Function, strings: list[tf.Tensor]) -> None:
        self._graph, captured = function.graph, function.concrete.captured_inputs
        strings += [tensor for tensor in captured if tensor.dtype == tf.string]
        self._captured = [_hash(_plain_values([tensor])) for tensor in captured]
        self._constants: dict[tf.Operation, tuple[str, bool]] = {}
        self._draws = False
        for op in graphs.ops_in(self._graph):
            self._draws |= bool(_DRAWS.search(op.type))
            if op.type == "Const":
                value = tf.constant(tf.make_ndarray(op.get_attr("value")))
                strings += [value] if value.dtype == tf.string else []
                is_size = value.dtype.is_integer and value.shape.num_elements() <= _LARGEST_RANK
                self._constants[op] = _hash([value]), is_size

    def hash(self, *, with_sizes: bool) -> str:
        """Returns the hash, with or without small integers. Seeds look alike, and never count."""
        count = len(self._graph.inputs) - len(self._captured)
        arguments = [*map(str, range(count)), *self._captured]
        return self._of_graph(self._graph, arguments, with_sizes and not self._draws)

    def _of_graph(self, graph: tf.Graph, arguments: Iterable[object], with_sizes: bool) -> str:
        hashes = {
            tensor.op: str(each) for tensor, each in zip(graph.inputs, arguments, strict=False)
        }
        for op in graph.get_operations():
            if op in self._constants:
                value, is_size = self._constants[op]
                hashes[op] = value if with_sizes or not is_size else ""
            elif op not in hashes:
                called = (
                    self._of_graph(g, itertools.count(), with_sizes) for g in graphs.called_by(op)
                )
                inputs = [(hashes.get(tensor.op), tensor.value_index) for tensor in op.inputs]
                hashes[op] = _hash([op.type, inputs, *_attributes(op), *sorted(called)])
        return _hash((hashes[tensor.op], tensor.value_index) for tensor in graph.outputs)


def _attributes(op: tf.Operation) -> Iterator[bytes]:
    for name, value in sorted(op.node_def.attr.items()):
        if not (_IGNORED_ATTRIBUTES.fullmatch(name) or value.func.name or value.list.func):
            yield value.SerializeToString(deterministic=True)


def _plain_values(values: Iterable[Any]) -> Iterator[object]:
    """Yields the tensors, numbers and texts that are nested in `values`."""
    for value in values:
        if isinstance(value, Mapping):
            yield from _plain_values(value[key] for key in sorted(value, key=str))
        elif isinstance(value, list | tuple):
            yield from _plain_values(value)
        elif isinstance(value, tf.Tensor):
            if value.dtype != tf.resource and not tf.is_symbolic_tensor(value):
                yield value
        elif isinstance(value, int | float | str | bytes | np.generic):
            yield value


def _hash(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, tf.Tensor):
            tensors = fingerprints.unboxed(part) if part.dtype == tf.variant else [part]
            part = [*map(fingerprints.of_tensor, tensors)]
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()[:12]
