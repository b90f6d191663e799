"""Sums across replicas, and updates that each replica applies to its own copy of the variables."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._placement._private import posing_as

T = TypeVar("T")

# Below this many elements, launching an all-reduce costs more than copying into a shared buffer.
_PACK_BELOW = 1 << 17


def all_sum(values: Nest) -> Nest:
    """Sums a structure of tensors over the replicas, with one all-reduce per dtype. Skips Nones."""
    leaves = tf.nest.flatten(values)
    all_reduce = functools.partial(tf.distribute.get_replica_context().all_reduce, "SUM")
    for packs in _packs_by_type(leaves):  # Between workers, TensorFlow joins all that it is given.
        totals = all_reduce([_pack([leaves[i] for i in pack]) for pack in packs])
        for pack, total in zip(packs, totals, strict=True):
            for i, part in zip(pack, _unpack(total, [leaves[i] for i in pack]), strict=True):
                leaves[i] = part
    return tf.nest.pack_sequence_as(values, leaves)


def all_stack(
    tensors: Sequence[tf.Tensor], all_gather: Callable[[tf.Tensor], tf.Tensor]
) -> list[tf.Tensor]:
    """Gathers tensors of static shape from all replicas, each along a new first axis."""
    count, results = tf.distribute.get_replica_context().num_replicas_in_sync, list(tensors)
    gathered: list[tf.Tensor] = []
    for pack in itertools.chain(*_packs_by_type(tensors)):
        own = [tensors[i] for i in pack]
        # Two at a time hide the latency. All at once would hold the model's size in buffers.
        with tf.control_dependencies(gathered[-2:-1]):
            gathered.append(all_gather(tf.identity(_pack(own))))
        rows = tf.reshape(gathered[-1], [count, -1])
        parts = tf.split(rows, [tensor.shape.num_elements() for tensor in own], axis=1)
        for i, part in zip(pack, parts, strict=True):
            results[i] = tf.reshape(part, [count, *tensors[i].shape])
    return results


def _packs_by_type(leaves: Sequence[Nest]) -> list[list[list[int]]]:
    """Groups the indices of `leaves` by dtype, then into packs to send. Small tensors share one."""
    packs: dict[tf.DType, dict[int | None, list[int]]] = {}
    for i, leaf in enumerate(leaves):
        if leaf is not None:
            is_small = leaf.shape.is_fully_defined() and leaf.shape.num_elements() < _PACK_BELOW
            packs.setdefault(leaf.dtype, {}).setdefault(None if is_small else i, []).append(i)
    return [list(of_one_type.values()) for of_one_type in packs.values()]


def _pack(tensors: list[tf.Tensor]) -> tf.Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)


def _unpack(buffer: tf.Tensor, like: list[tf.Tensor]) -> list[tf.Tensor]:
    if len(like) == 1:
        return [tf.ensure_shape(buffer, like[0].shape)]
    parts = tf.split(buffer, [tensor.shape.num_elements() for tensor in like])
    return [tf.reshape(part, tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def average(strategy: tf.distribute.Strategy, variables: Sequence[tf.Variable]) -> None:
    """Sets every copy of each variable to the mean of all copies. Needs a cross-replica context."""
    if not variables:
        return
    copies = [strategy.experimental_local_results(variable) for variable in variables]

    def pack(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
        index = context.replica_id_in_sync_group % len(copies[0])
        return _pack([tf.cast(local[index].read_value(), tf.float32) for local in copies])

    packed = strategy.experimental_distribute_values_from_function(pack)
    means = _unpack(strategy.reduce("MEAN", packed, axis=None), [c[0] for c in copies])
    for local, mean in zip(copies, means, strict=True):
        for copy in local:
            copy.assign(tf.cast(mean, copy.dtype))


def call_on_copies(
    function: Callable[..., T],
    args: Sequence[Nest],
    copies: Sequence[tuple[tf.Variable, tf.Variable]],
    jit_compile: bool,
) -> T:
    """Calls `function(*args)` with no strategy, with each variable redirected to one local copy.

    Under a strategy, an optimizer updates all copies from one cross-replica section, which XLA
    cannot compile and `tf.cond` cannot hold. Shown one device's plain variables, any optimizer
    traces to an ordinary program for that device.
    """

    def call_eagerly() -> T:
        with tf.device(copies[0][1].device):
            return function(*args)

    if tf.executing_eagerly():
        return call_alone(call_eagerly, copies)
    compiled = graph_function(function, jit_compile=jit_compile)
    specs = tf.nest.map_structure(spec_of, args)
    with posing_as(copies):
        concrete = outside_strategy(lambda: compiled.get_concrete_function(*specs))
    return concrete(*args)


def call_alone(function: Callable[[], T], copies: Sequence[tuple[tf.Variable, tf.Variable]]) -> T:
    """Calls `function` with no strategy, with each variable redirected to one local copy."""
    with posing_as(copies):
        return outside_strategy(function)


def outside_strategy(function: Callable[[], T]) -> T:
    """Calls `function` in a new thread, the only way to get out of an open strategy scope."""
    with concurrent.futures.ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(function).result()


def spec_of(value: tf.Tensor | tf.Variable | None) -> tf.TypeSpec | None:
    return None if value is None else tf.type_spec_from_value(value)
