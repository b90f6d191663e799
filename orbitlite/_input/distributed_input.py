"""A distributed iterator that reads from a plain iterator, since only a plain one can be saved.

TensorFlow's distributed iterator prefetches into a buffer on each device, which no checkpoint can
hold. The sharding, the rebatching and the agreement on the end of the data stay TensorFlow's.
"""

import functools
import types
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import input_lib

from orbitlite._input import _private, pipelines

undistributed = _private.origin_of


def local_dataset(distributed: Any) -> tf.data.Dataset:
    """Returns this worker's dataset, which has one batch for each local replica in turn."""
    dataset, device = _private.worker_dataset(distributed)
    with tf.device(device):
        local = dataset.with_options(tf.data.Options())
    origin = undistributed(distributed)  # Sharding rebuilds a dataset from its graph.
    return pipelines.rebuilt_from(local, origin) if isinstance(origin, tf.data.Dataset) else local


def distribute(distributed: Any, iterator: tf.data.Iterator) -> tf.distribute.DistributedIterator:
    """Returns an iterator like `iter(distributed)` that reads from one over `local_dataset`."""
    return _Spec(**_private.iterator_arguments(distributed)).wrap(iterator)


class _WorkerIterator:
    """Gives a distributed iterator one batch of a plain iterator for each local replica."""

    def __init__(self, iterator: tf.data.Iterator, count: int) -> None:
        self._iterator, self._count = iterator, count

    def get_next_as_list(self, name: str | None = None) -> list[Any]:
        return [self._iterator.get_next() for _ in range(self._count)]

    def get_next_as_optional_list(self) -> list[Any]:
        return [_opened(self._iterator.get_next_as_optional()) for _ in range(self._count)]


def _opened(optional: tf.experimental.Optional) -> Any:
    """Returns a stand-in for an optional, opened now: that works only on its iterator's device."""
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
