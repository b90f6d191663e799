"""A distributed iterator that reads from a plain iterator, since only a plain one can be saved.

TensorFlow's distributed iterator prefetches into a buffer on each device, which no checkpoint can
hold. The sharding, the rebatching and the agreement on the end of the data stay TensorFlow's.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import input_lib

from orbitlite._input import _private, pipelines


def local_dataset(distributed: Any) -> tf.data.Dataset:
    """Returns this worker's dataset, which has one batch for each local replica in turn."""
    dataset, device = _private.worker_dataset(distributed)
    with tf.device(device):
        local = dataset.with_options(tf.data.Options())
    origin = _private.origin_of(distributed)  # Sharding rebuilds a dataset from its graph.
    return pipelines.rebuilt_from(local, origin) if isinstance(origin, tf.data.Dataset) else local


def undistributed(distributed: Any) -> Any:
    """Returns the dataset or the dataset function that a distributed dataset was made of."""
    return _private.origin_of(distributed)


def distribute(distributed: Any, iterator: tf.data.Iterator) -> tf.distribute.DistributedIterator:
    """Returns an iterator like `iter(distributed)` that reads from one over `local_dataset`."""
    return _Spec(*_private.iterator_spec_arguments(distributed)).wrap(iterator)


class _OpenedOptional:
    """An optional that is opened at once, since that works only on its iterator's device."""

    def __init__(self, optional: tf.experimental.Optional) -> None:
        self.element_spec = spec = optional.element_spec
        self._has_value = optional.has_value()
        self._value = tf.compat.v1.cond(
            self._has_value,
            optional.get_value,
            lambda: _private.dummy_batch(spec),
            strict=True,
        )

    def has_value(self) -> tf.Tensor:
        return self._has_value

    def get_value(self) -> Any:
        return self._value


class _WorkerIterator:
    """Gives a distributed iterator one batch of a plain iterator for each local replica."""

    def __init__(self, iterator: tf.data.Iterator, count: int) -> None:
        self._iterator, self._count = iterator, count

    def get_next_as_list(self, name: str | None = None) -> list[Any]:
        return [self._iterator.get_next() for _ in range(self._count)]

    def get_next_as_optional_list(self) -> list[_OpenedOptional]:
        return [_OpenedOptional(self._iterator.get_next_as_optional()) for _ in range(self._count)]


class _Iterator(input_lib.DistributedIterator):
    @property
    def _type_spec(self) -> "_Spec":
        return self.spec


class _Spec(input_lib.DistributedIteratorSpec):
    @property
    def value_type(self) -> type:
        return _Iterator

    @property
    def _component_specs(self) -> list[tf.data.IteratorSpec]:
        spec = tf.nest.map_structure(lambda s: _private.spec_of_replica(s, 0), self._element_spec)
        return [tf.data.IteratorSpec(spec)]

    def _to_components(self, value: _Iterator) -> list[tf.data.Iterator]:
        return [value.local]

    def _from_components(self, components: list[tf.data.Iterator]) -> _Iterator:
        return self.wrap(components[0])

    def wrap(self, local: tf.data.Iterator) -> _Iterator:
        """Returns the distributed iterator that reads from `local`."""
        devices = self._input_workers.compute_devices_for_worker(0)
        iterator = _Iterator(
            input_workers=self._input_workers,
            components=[_WorkerIterator(local, len(devices))],
            element_spec=self._element_spec,
            strategy=self._strategy,
            cardinality=self._cardinality,
            enable_get_next_as_optional=self._enable_get_next_as_optional,
            options=self._options,
            replica_order=self._replica_order,
        )
        iterator.spec, iterator.local = self, local
        return iterator
