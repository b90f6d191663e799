"""Accessors for the private names of distributed datasets and of iterators."""

import copy
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.model_pb2 import ModelProto
from tensorflow.python.distribute import input_lib

dummy_batch = input_lib._dummy_tensor_fn
spec_of_replica = input_lib._replace_per_replica_spec


def has_local_dataset(data: Any) -> bool:
    """Whether `data` is a distributed dataset with one pipeline, in this process, and no TPU."""
    kinds = input_lib.DistributedDataset, input_lib.DistributedDatasetsFromFunction
    if not (isinstance(data, kinds) and data._built):
        return False
    return "TPU" not in type(data._strategy).__name__ and data._input_workers.num_workers == 1


def undistributed(distributed: Any) -> Any:
    """Returns the dataset or the dataset function that a distributed dataset was made of."""
    is_of_dataset = isinstance(distributed, input_lib.DistributedDataset)
    return distributed._original_dataset if is_of_dataset else distributed._dataset_fn


def worker_dataset(distributed: Any) -> tuple[tf.data.Dataset, str]:
    """Returns this worker's part of a distributed dataset, and the device that it is on."""
    is_of_dataset = isinstance(distributed, input_lib.DistributedDataset)
    datasets = distributed._cloned_datasets if is_of_dataset else distributed._datasets
    return datasets[0], distributed._input_workers.worker_devices[0]


def input_context_of(distributed: Any) -> tf.distribute.InputContext:
    if isinstance(distributed, input_lib.DistributedDataset):
        return distributed._input_context or tf.distribute.InputContext()
    return distributed._input_contexts[0]


def redistributed(distributed: Any, dataset: tf.data.Dataset) -> Any:
    """Returns `dataset`, rebatched and sharded as the one that `distributed` was made of."""
    other = copy.copy(distributed)
    other._built = False
    other.build(dataset_to_replace=dataset)
    return other


def replica_counts(distributed: Any) -> tuple[int, int]:
    """Returns how many replicas a distributed dataset feeds: in total, and on this worker."""
    local = distributed._input_workers.compute_devices_for_worker(0)
    return distributed._strategy.num_replicas_in_sync, len(local)


def iterator_arguments(distributed: Any) -> dict[str, Any]:
    """Returns the keyword arguments for a `DistributedIterator` or its spec over `distributed`."""
    names = ["input_workers", "element_spec", "strategy", "options", "cardinality"]
    names += ["enable_get_next_as_optional", "replica_order"]
    return {name: getattr(distributed, f"_{name}") for name in names}


def dataset_behind(iterator: Any) -> Any:
    """Returns the dataset that a plain `tf.data` iterator was made of, and else None."""
    return getattr(iterator, "_dataset", None) if isinstance(iterator, tf.data.Iterator) else None


def checkpoint_as(iterator: Any, other: Any | None) -> None:
    """Makes `tf.train.Checkpoint` save and restore `other` for `iterator`. None undoes that."""
    for name in ("_serialize_to_tensors", "_restore_from_tensors"):
        vars(iterator).pop(name, None)
        if other is not None:
            vars(iterator)[name] = getattr(other, name)


def is_unread(iterator: Any) -> bool:
    """Whether a plain iterator is known to be at its start. Its autotuner counts what it gave."""
    if getattr(iterator, "_self_update_uid", -1) > -1:  # `tf.train.Checkpoint` has restored it.
        return False
    try:
        text = tf.raw_ops.IteratorGetModelProto(iterator=iterator._iterator_resource)
    except tf.errors.NotFoundError:  # Autotuning is off.
        return False
    model = ModelProto.FromString(text.numpy())
    return model.nodes[model.output].num_elements == 0
