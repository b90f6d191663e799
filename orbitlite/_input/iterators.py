"""Serializes and restores `tf.data` iterators, and distributes them so that they stay savable."""

import functools
import itertools
import re
import types
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.distribute import input_lib

from orbitlite._input import _private

_IGNORE_OUTSIDE_STATE, _FAIL_ON_OUTSIDE_STATE = 1, 2
_KEY_PREFIX = "60d899aa0d8ce4351e7c3b419e92d25b|"  # TensorFlow's, for keys that name their stage.
_ERROR_KEY = re.compile(rb"@@[\w.:|\[\]]*(error_message|status_msg)")
_ENTRIES_AT_ONCE = 128


def handle_of(iterator: Any) -> tf.Tensor:
    """Returns the resource handle of a plain iterator, or of the one inside a distributed one."""
    return tf.nest.flatten(iterator, expand_composites=True)[0]


def serialize(iterator: Any, *, ignore_outside_state: bool = False) -> tf.Tensor:
    """Returns the state that `tf.train.Checkpoint` would write, prefetched batches included."""
    policy = _IGNORE_OUTSIDE_STATE if ignore_outside_state else _FAIL_ON_OUTSIDE_STATE
    with tf.device("CPU:0"):
        return tf.raw_ops.SerializeIterator(
            resource_handle=handle_of(iterator), external_state_policy=policy
        )


def restore(iterator: tf.data.Iterator, state: tf.Tensor) -> None:
    with tf.device("CPU:0"):
        tf.raw_ops.DeserializeIterator(resource_handle=handle_of(iterator), serialized=state)


def integers_in(state: tf.Tensor, name: str) -> dict[str, int]:
    """Returns the part of a serialized state that is of the last stage whose iterator is `name`.

    All of that part must be integers.
    """
    with tf.device("CPU:0"):
        for entry in state:  # Later stages come first.
            content = TensorProto.FromString(tf.io.serialize_tensor(entry).numpy()).tensor_content
            if f"::{name}@@".encode() in content:
                break
        record = TensorProto().variant_val.add()
        record.ParseFromString(content[content.index(b"\n\x14tensorflow::Iterator") :])
        keys = [key.rpartition(":")[2] for key in record.metadata.decode().split("@@")[1:]]
        values = tf.raw_ops.UncompressElement(
            compressed=tf.io.parse_tensor(record.tensors[0].SerializeToString(), tf.variant),
            output_types=[tf.int64] * len(keys),
            output_shapes=[[]] * len(keys),
        )
    return dict(zip(keys, map(int, values), strict=True))


def state_of(entries: Mapping[str, Mapping[str, int]]) -> tf.Tensor:
    """Makes up the serialized state of a one-stage pipeline from the integers of its parts."""
    state = TensorProto(dtype=tf.variant.as_datatype_enum)
    state.tensor_shape.dim.add(size=len(entries))
    for name, values in entries.items():
        state.variant_val.add(
            type_name="tensorflow::Iterator",
            metadata="@@".join([f"Iterator::Root::{name}", *values]).encode(),
            tensors=[tf.make_tensor_proto(value, tf.int64) for value in values.values()],
        )
    with tf.device("CPU:0"):
        return tf.io.parse_tensor(state.SerializeToString(), tf.variant)


def full_key(name: str, key: str) -> str:
    """Returns `key` in the long form that some stages, such as `Dataset.random`, use in a state."""
    return f"{_KEY_PREFIX}Iterator::Root::{name}:{key}"


def holds_error(state: tf.Tensor) -> bool:
    """Whether a serialized state holds an error from prefetching, which it would raise again."""
    with tf.device("CPU:0"):
        parts = (state[i : i + _ENTRIES_AT_ONCE] for i in range(0, len(state), _ENTRIES_AT_ONCE))
        return any(_ERROR_KEY.search(tf.io.serialize_tensor(part).numpy()) for part in parts)


def discard(iterator: tf.data.Iterator, batches: int) -> int:
    """Reads and drops up to `batches` batches, and returns how many it read."""
    return sum(1 for _ in itertools.islice(iterator, batches))


def gist(error: tf.errors.OpError) -> str:
    """Returns an error's message without the names of TensorFlow's nodes."""
    return error.message.rpartition("}} ")[2].partition("[Op:")[0].strip(" .\n")[:200]


def distribute(distributed: Any, iterator: tf.data.Iterator) -> tf.distribute.DistributedIterator:
    """Wraps `iterator`, over this worker's part of `distributed`, as a savable distributed one.

    `iter(distributed)` prefetches into a buffer on each device, which no checkpoint can hold.
    Sharding, rebatching and the workers' agreement on the end of the data are still TensorFlow's.
    """
    return _Spec(**_private.iterator_arguments(distributed)).wrap(iterator)


class _WorkerIterator:
    """Adapts a plain iterator for `DistributedIterator`: reads a batch for each local replica."""

    def __init__(self, iterator: tf.data.Iterator, count: int) -> None:
        self._iterator, self._count = iterator, count

    def get_next_as_list(self, name: str | None = None) -> list[Any]:
        return [self._iterator.get_next() for _ in range(self._count)]

    def get_next_as_optional_list(self) -> list[Any]:
        return [_opened(self._iterator.get_next_as_optional()) for _ in range(self._count)]


def _opened(optional: tf.experimental.Optional) -> Any:
    """Returns a stand-in for `optional` whose flag and batch (a dummy if empty) are already read.

    Only the device of the iterator that returned an optional can unwrap it.
    """
    spec, flag = optional.element_spec, optional.has_value()
    dummy = functools.partial(_private.dummy_batch, spec)
    batch = tf.compat.v1.cond(flag, optional.get_value, dummy, strict=True)
    return types.SimpleNamespace(element_spec=spec, has_value=lambda: flag, get_value=lambda: batch)


class _Iterator(input_lib.DistributedIterator):
    @property
    def _type_spec(self) -> "_Spec":
        return self.spec


class _Spec(input_lib.DistributedIteratorSpec):
    value_type = _Iterator

    @property
    def _component_specs(self) -> list[tf.data.IteratorSpec]:
        spec = tf.nest.map_structure(lambda s: _private.spec_of_replica(s, 0), self._element_spec)
        return [tf.data.IteratorSpec(spec)]

    def _to_components(self, value: _Iterator) -> list[tf.data.Iterator]:
        return [value.local]

    def _from_components(self, components: list[tf.data.Iterator]) -> _Iterator:
        return self.wrap(components[0])

    def wrap(self, local: tf.data.Iterator) -> _Iterator:
        worker = _WorkerIterator(local, len(self._input_workers.compute_devices_for_worker(0)))
        iterator = _Iterator(components=[worker], **_private.iterator_arguments(self))
        iterator.spec, iterator.local = self, local
        return iterator
