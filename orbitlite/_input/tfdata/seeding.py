"""Rewrites a pipeline's traced functions, so that all their draws follow from one number.

That number, the *key*, is an int64 that each element brings along. Each draw in the function has
a constant *salt*, and becomes a stateless op with the seed `[key, salt]`. Branches and calls get
the key as one more argument, a loop changes it in each iteration, and a dataset that the function
makes gives its own elements keys that follow from it.
"""

import collections
import functools
import hashlib
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._graph import copying, graphs, stateless_ops
from orbitlite._graph.copying import AttrValue, Tensors
from orbitlite._input.tfdata import python_calls

_KEY = tf.TensorSpec([], tf.int64)
_CALLS = (
    "If",
    "StatelessIf",
    "Case",
    "StatelessCase",
    "PartitionedCall",
    "StatefulPartitionedCall",
)
_LOOPS = ("While", "StatelessWhile")
# Dataset ops that call their function once for each element.
_FILTERS = ("FilterDataset", "TakeWhileDataset")
_MAPS = (
    *("MapDataset", "ParallelMapDatasetV2", "MapAndBatchDataset", "ScanDataset", "FlatMapDataset"),
    *("InterleaveDataset", "ParallelInterleaveDatasetV4", "LegacyParallelInterleaveDatasetV2"),
)
_KERAS_STATE = "seed_generator_state"  # The name of the variable of a `keras.random.SeedGenerator`.
_NO_GLOBAL_SEED = 87654321  # An op's first seed, if only the op was given one.
_MAX_SEED = 2**31 - 1


class _Resource(NamedTuple):
    """A variable or table that a function captured."""

    handle: tf.Tensor
    is_keras_generator: bool


class _Scope(NamedTuple):
    """Where in a function the ops that are being copied are."""

    key: tf.Tensor
    seed: int
    resources: dict[Hashable, _Resource]  # By the reference of their tensor in this graph.
    branches: tuple[str, ...] = ()  # The branches and loop bodies around it.
    is_generator: bool = False  # Whether it is the function that reads a Python generator.


def draws_in(function: Any) -> bool:
    """Whether a concrete function draws random numbers, or calls Python, which may."""
    has_generator = any(each.is_keras_generator for each in _resources_of(function).values())
    return has_generator or any(map(_draws, graphs.ops_in(function.graph)))


def is_unseeded_dataset(op: tf.Operation) -> bool:
    """Whether `op` makes a shuffle or another random dataset, and has no seed."""
    if "Dataset" not in op.type:
        return False
    inputs = copying.by_argument(op, op.inputs)
    seeds = [*inputs.get("seed", ()), *inputs.get("seed2", ())]
    return bool(seeds) and all(tf.get_static_value(seed) == 0 for seed in seeds)


class Seeder:
    """Rewrites the functions of one pipeline. Give them in the same order in each process.

    Draws are independent, except where the program gave them one seed, as it does to flip an image
    and its mask alike. Those get one salt. The value of such a seed does not matter, as a program
    may draw it anew in each process.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}  # Of each draw, or each group with one seed.
        self._uses = collections.Counter[int]()  # Of each generator, by its `id`.
        self._captures: dict[Hashable, tf.Tensor] = {}

    def replace_captures(self, old: Iterable[tf.Tensor], new: Iterable[tf.Tensor]) -> None:
        """Makes the functions of later calls use the tensors `new` where they captured `old`."""
        self._captures.update(zip((tensor.ref() for tensor in old), new, strict=True))

    def salt(self, seed: int, group: Hashable = None) -> int:
        """Returns a new number that follows from `seed`, or the one that `group` got before."""
        name = object() if group is None else group
        return _hashed(seed, self._numbers.setdefault(name, len(self._numbers)))

    def call(self, function: Any, inputs: Tensors, key: tf.Tensor, seed: int) -> Tensors:
        """Inlines a concrete function for flat `inputs`. Its draws follow from `key` and `seed`."""
        scope = _Scope(key, seed, _resources_of(function))
        edit = functools.partial(self._edit, scope)
        captured = [self._captures.get(each.ref(), each) for each in function.captured_inputs]
        return copying.inline(function.graph, [*inputs, *captured], edit)[0]

    def _edit(self, scope: _Scope, op: tf.Operation, inputs: list[tf.Tensor]) -> Tensors | None:
        used = [scope.resources.get(t.ref()) if t.dtype == tf.resource else None for t in inputs]
        has_generator = any(each and each.is_keras_generator for each in used)
        if called := graphs.called_by(op):
            inner = (each for graph in called for each in graphs.ops_in(graph))
            is_random = has_generator or any(map(_draws, inner))
            return self._pass_key(scope, op, inputs) if is_random else None
        if used and used[0] and (has_generator or op.type == "RngReadAndSkip"):
            return self._use_generator(scope, op, used[0])
        if _has_equivalent(op):
            named = {name: each for name, (each,) in copying.by_argument(op, inputs).items()}
            equivalent, seed = (
                stateless_ops.EQUIVALENTS[op.type],
                self._seed(scope, _given_seed(op)),
            )
            return tf.nest.flatten(equivalent(seed, _attributes(op) | named))
        if op.type in python_calls.OPS:
            return self._call_python(scope, op, inputs)
        if is_unseeded_dataset(op):
            seeds = {"seed": [scope.key], "seed2": [tf.constant(self._salt(scope), tf.int64)]}
            return copying.copy(op, copying.flat(copying.by_argument(op, inputs) | seeds)).outputs
        return None

    def _salt(self, scope: _Scope, group: Hashable = None) -> int:
        # Draws with one seed stay in step only if they run equally often.
        return self.salt(scope.seed, None if group is None else (group, scope.branches))

    def _seed(self, scope: _Scope, group: Hashable) -> tf.Tensor:
        return tf.stack([scope.key, tf.constant(self._salt(scope, group), tf.int64)])

    def _use_generator(self, scope: _Scope, op: tf.Operation, used: _Resource) -> Tensors | None:
        """Replaces an op on the state of a `tf.random.Generator` or a Keras `SeedGenerator`."""
        uses = self._uses[id(used.handle)]
        self._uses[id(used.handle)] += op.type != "ReadVariableOp"
        if op.type not in ("ReadVariableOp", "RngReadAndSkip"):
            return [] if op.type == "AssignVariableOp" else None
        dtype = op.outputs[0].dtype
        with tf.init_scope():
            state = tf.raw_ops.ReadVariableOp(resource=used.handle, dtype=dtype).numpy().tolist()
        given = state[:1] if used.is_keras_generator else state
        seed = self._seed(scope, (*given, uses))
        return [stateless_ops.state_words(seed, op.outputs[0].shape[0], dtype)]

    def _call_python(self, scope: _Scope, op: tf.Operation, inputs: Tensors) -> Tensors:
        held = []
        for generator in python_calls.generators_of(op):
            self._uses[id(generator)] += 1
            group = python_calls.digest_of(generator), self._uses[id(generator)]
            held.append((generator, self._salt(scope, group)))
        kind = python_calls.SeededGenerator if scope.is_generator else python_calls.SeededFunction
        return kind(op, self._salt(scope), held).call_in_graph(scope.key, inputs)

    def _pass_key(self, scope: _Scope, op: tf.Operation, inputs: Tensors) -> Tensors | None:
        """Copies an op that calls functions which draw, or returns None for an unknown kind."""
        if op.type in _CALLS:
            changes = self._variants(scope, op, inputs)
            changes["Tin"] = copying.extended(op, "Tin", _KEY)
            return copying.copy(op, [*inputs, scope.key], **changes).outputs
        if op.type in _LOOPS:
            changes = self._variants(scope, op, inputs)
            changes |= {name: copying.extended(op, name, _KEY) for name in ("T", "output_shapes")}
            return copying.copy(op, [*inputs, scope.key], **changes).outputs[:-1]
        if op.type in (*_MAPS, *_FILTERS):
            return self._dataset_with_keys(scope, op, inputs)
        if op.type == "GeneratorDataset":
            groups = copying.by_argument(op, inputs)
            captured, scope = groups["next_func_other_args"], scope._replace(is_generator=True)
            changes = self._variants(scope, op, captured, only="next_func")
            changes["Tnext_func_args"] = copying.extended(op, "Tnext_func_args", _KEY)
            captured.append(scope.key)
            return copying.copy(op, copying.flat(groups), **changes).outputs
        return None

    def _dataset_with_keys(self, scope: _Scope, op: tf.Operation, inputs: Tensors) -> Tensors:
        """Copies a `map` or the like that is inside a function, with a key beside each element."""
        groups, (function,) = copying.by_argument(op, inputs), graphs.called_by(op)
        end = len(function.inputs) - len(groups["other_arguments"])
        element = function.inputs[len(groups.get("initial_state", ())) : end]
        specs = tuple(tf.TensorSpec(part.shape, part.dtype) for part in element)
        keys = tf.raw_ops.RandomDatasetV2(
            seed=scope.key,
            seed2=_hashed(*scope.branches),
            seed_generator=tf.raw_ops.DummySeedGenerator(),
            rerandomize_each_iteration=True,
            output_types=[_KEY.dtype],
            output_shapes=[_KEY.shape],
        )
        datasets = _dataset(groups["input_dataset"][0], specs), _dataset(keys, _KEY)
        groups["input_dataset"] = [tf.data.experimental.to_variant(tf.data.Dataset.zip(datasets))]
        changes = self._variants(scope, op, groups["other_arguments"], place=end)
        if op.type in _MAPS:
            return copying.copy(op, copying.flat(groups), **changes).outputs
        changes |= {n: copying.extended(op, n, _KEY) for n in ("output_types", "output_shapes")}
        (kept,) = copying.copy(op, copying.flat(groups), **changes).outputs
        drop_key = tf.autograph.experimental.do_not_convert(lambda parts, _: parts)
        return [tf.data.experimental.to_variant(_dataset(kept, (specs, _KEY)).map(drop_key))]

    def _variants(
        self, scope: _Scope, op: tf.Operation, last: Tensors, place: int = -1, only: str = ""
    ) -> dict[str, Any]:
        """Returns attributes for `op` that name variants of its functions which also take a key.

        The key is the argument at `place`, or the last. The functions' arguments end with `last`.
        """
        changes = {}
        for attribute in [only] if only else sorted(op.node_def.attr):
            value = AttrValue()
            value.CopyFrom(op.node_def.attr[attribute])
            for number, function in enumerate([value.func, *value.list.func]):
                if function.name:
                    is_call = op.type.endswith("Call")
                    branch = () if is_call else (f"{attribute} {number}",)
                    inner = scope._replace(branches=scope.branches + branch)
                    body = functools.partial(self._body, inner, last, attribute == "body")
                    function.name = copying.with_argument(op, function.name, place, _KEY, body)
                    changes[attribute] = value
        return changes

    def _body(
        self,
        scope: _Scope,
        last: Tensors,
        is_loop: bool,
        graph: tf.Graph,
        inputs: Tensors,
        key: tf.Tensor,
    ) -> tuple[Tensors, list[tf.Operation]]:
        pairs = zip(reversed(inputs), reversed(last), strict=False)
        known = scope.resources
        resources = {new.ref(): known[old.ref()] for new, old in pairs if old.ref() in known}
        edit = functools.partial(self._edit, scope._replace(key=key, resources=resources))
        outputs, must_run = copying.inline(graph, inputs, edit)
        if is_loop:  # Each level of nesting has a stride of its own, so that no two keys meet.
            outputs.append(key + _hashed(*scope.branches) % 2**36)
        return outputs, must_run


def _draws(op: tf.Operation) -> bool:
    is_other = op.type in (*python_calls.OPS, "RngReadAndSkip") or is_unseeded_dataset(op)
    return is_other or _has_equivalent(op)


def _has_equivalent(op: tf.Operation) -> bool:
    is_random = op.type in stateless_ops.EQUIVALENTS
    return is_random and stateless_ops.has_equivalent(op.type, _attributes(op))


def _attributes(op: tf.Operation) -> dict[str, Any]:
    return {attribute.name: op.get_attr(attribute.name) for attribute in op.op_def.attr}


def _resources_of(function: Any) -> dict[Hashable, _Resource]:
    """Returns the resources that a concrete function captures, by their handles' references."""
    states = (v for v in function.graph.variables if _KERAS_STATE in v.name)
    generators = {part.handle.ref() for v in states for part in getattr(v, "values", [v])}
    handles = (tensor for tensor in function.captured_inputs if tensor.dtype == tf.resource)
    return {h.ref(): _Resource(h, h.ref() in generators) for h in handles}


def _given_seed(op: tf.Operation) -> Hashable:
    """Returns what a random op shares with the ops that draw the same numbers, or None."""
    if (seeds := _seeds_of(op)) == (0, 0):
        return None
    # Under a global seed, TensorFlow numbers the ops without a seed, from 0 in each graph.
    if seeds[0] != _NO_GLOBAL_SEED and seeds[1] % _MAX_SEED < graphs.automatic_seeds(op.graph):
        same_type = (each for each in op.graph.get_operations() if each.type == op.type)
        alike = [each for each in same_type if _seeds_of(each) == seeds]
        if alike == [op]:
            return None
    # A kernel advances by the size of its result. Two shuffles of as many rows stay in step.
    size = None if op.type == "RandomShuffle" else op.outputs[0].shape.num_elements()
    return op.type, seeds, size


def _seeds_of(op: tf.Operation) -> tuple[int, int]:
    has_seeds = any(attribute.name == "seed2" for attribute in op.op_def.attr)
    return (op.get_attr("seed"), op.get_attr("seed2")) if has_seeds else (0, 0)


def _dataset(variant: tf.Tensor, spec: Any) -> tf.data.Dataset:
    return tf.data.experimental.from_variant(variant, spec)


def _hashed(*parts: object) -> int:
    """Returns a positive number below 2**62 that is the same in each process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 2 | 1
