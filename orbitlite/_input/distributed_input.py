"""A distributed iterator that reads from a plain one, since only that can be saved.

TensorFlow's own fetches ahead into a buffer for each device, which no checkpoint can hold. All else
stays TensorFlow's: the sharding, the rebatching and the agreement on where the data ends.
"""

# ruff: noqa: SLF001

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import input_lib


def has_local_dataset(data: Any) -> bool:
    """Whether `data` is a distributed dataset whose batches this process makes, on no TPU."""
    kinds = input_lib.DistributedDataset, input_lib.DistributedDatasetsFromFunction
    if not (isinstance(data, kinds) and data._built):
        return False
    return "TPU" not in type(data._strategy).__name__ and data._input_workers.num_workers == 1


def local_dataset(distributed: Any) -> tf.data.Dataset:
    """Returns this worker's dataset, which has one batch for each local replica in turn."""
    if isinstance(distributed, input_lib.DistributedDataset):
        datasets, original = distributed._cloned_datasets, [distributed._original_dataset]
    else:
        datasets, original = distributed._datasets, []
    with tf.device(distributed._input_workers.worker_devices[0]):
        local = datasets[0].with_options(tf.data.Options())
    local._made_from = original  # Sharding rebuilds it from its graph, which hides its shuffles.
    return local


def undistributed(distributed: Any) -> Any:
    """Returns the dataset or the dataset function that a distributed dataset was made of."""
    if isinstance(distributed, input_lib.DistributedDatasetsFromFunction):
        function = distributed._dataset_fn
        return lambda input_context: function(input_context)
    return distributed._original_dataset


def replica_counts(distributed: Any) -> tuple[int, int]:
    """Returns the number of replicas on all workers, and on this one."""
    return distributed._strategy.num_replicas_in_sync, len(_devices(distributed._input_workers))


def distribute(distributed: Any, iterator: tf.data.Iterator) -> tf.distribute.DistributedIterator:
    """Returns what `iter(distributed)` does, but on an iterator of its `local_dataset`."""
    spec = _Spec(
        distributed._input_workers,
        distributed._element_spec,
        distributed._strategy,
        distributed._options,
        distributed._cardinality,
        distributed._enable_get_next_as_optional,
        distributed._replica_order,
    )
    return spec._from_components([iterator])


def _devices(input_workers: Any) -> tuple[str, ...]:
    return input_workers.compute_devices_for_worker(0)


class _Opened:
    """Stands in for an optional, which can be opened only on its iterator's device."""

    def __init__(self, optional: tf.experimental.Optional) -> None:
        self.element_spec = spec = optional.element_spec
        self._has_value = optional.has_value()
        self._value = tf.compat.v1.cond(
            self._has_value,
            optional.get_value,
            lambda: input_lib._dummy_tensor_fn(spec),
            strict=True,
        )

    def has_value(self) -> tf.Tensor:
        return self._has_value

    def get_value(self) -> Any:
        return self._value


class _Dealer:
    """What a distributed iterator asks of each worker's."""

    def __init__(self, iterator: tf.data.Iterator, count: int) -> None:
        self.iterator, self._count = iterator, count

    def get_next_as_list(self, name: str | None = None) -> list[Any]:
        return [self.iterator.get_next() for _ in range(self._count)]

    def get_next_as_optional_list(self) -> list[_Opened]:
        return [_Opened(self.iterator.get_next_as_optional()) for _ in range(self._count)]


class _Iterator(input_lib.DistributedIterator):
    @property
    def _type_spec(self) -> "_Spec":
        return self._spec


class _Spec(input_lib.DistributedIteratorSpec):
    @property
    def value_type(self) -> type:
        return _Iterator

    @property
    def _component_specs(self) -> list[tf.data.IteratorSpec]:
        def of_one_replica(spec: Any) -> tf.TypeSpec:
            return input_lib._replace_per_replica_spec(spec, 0)

        return [tf.data.IteratorSpec(tf.nest.map_structure(of_one_replica, self._element_spec))]

    def _to_components(self, value: _Iterator) -> list[tf.data.Iterator]:
        return [value._iterators[0].iterator]

    def _from_components(self, components: list[tf.data.Iterator]) -> _Iterator:
        iterator = _Iterator(
            input_workers=self._input_workers,
            components=[_Dealer(components[0], len(_devices(self._input_workers)))],
            element_spec=self._element_spec,
            strategy=self._strategy,
            cardinality=self._cardinality,
            enable_get_next_as_optional=self._enable_get_next_as_optional,
            options=self._options,
            replica_order=self._replica_order,
        )
        iterator._spec = self
        return iterator
