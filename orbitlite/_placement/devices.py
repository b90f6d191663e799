"""Chooses and sets up this machine's devices, without starting TensorFlow's runtime."""

import contextlib

import tensorflow as tf
from absl import logging

from orbitlite._placement import _private
from orbitlite._placement.cluster import Cluster, host_of
from orbitlite._placement.options import StrategyOptions


def prepare_devices(options: StrategyOptions) -> list[str]:
    """Sets up and names this process's replica devices: GPUs if `options` allow any, else CPUs."""
    gpus = _prepare_gpus(0 if options.num_cpus else options.num_gpus)
    if options.all_reduce_alg == "nccl" and not gpus:
        raise ValueError("`all_reduce_alg` is 'nccl', which needs GPUs. Leave it out on CPUs.")
    return gpus or _prepare_cpus(options.num_cpus)


def server_config(cluster: Cluster) -> tf.compat.v1.ConfigProto:
    """Returns the server config of a `ps` or `worker` task. Hides all but one GPU of a worker."""
    cards = tf.config.get_visible_devices("GPU") if cluster.task_type == "worker" else []
    workers = [a for a in cluster.jobs[cluster.task_type] if host_of(a) == host_of(cluster.address)]
    if len(cards) > len(workers):
        logging.warning(
            "This host has %d GPUs, but only %d of the cluster's workers, and a worker of "
            "parameter servers uses one. List a worker task for each GPU, on a port of its own.",
            *(len(cards), len(workers)),
        )
    own = [cards[workers.index(cluster.address) % len(cards)]] if cards else []
    tf.config.set_visible_devices(own, "GPU")
    return _private.device_config()


def can_use_nccl(cluster: Cluster | None) -> bool:
    """Whether NCCL is sure to work: there are GPUs, none is split, and no two tasks share a host.

    NCCL refuses two ranks on one card, and needs peer-to-peer access within a host.
    """
    cards = tf.config.get_visible_devices("GPU")
    is_split = any(map(tf.config.get_logical_device_configuration, cards))
    hosts = [*map(host_of, cluster.addresses)] if cluster else []
    return bool(cards) and not is_split and len(set(hosts)) == len(hosts)


def check_equal_gpu_counts(cluster: Cluster, own: list[str], timeout: float) -> None:
    """Raises ValueError on all workers if their GPU counts differ, which TensorFlow misses."""
    _private.publish(f"orbitlite/gpus/{cluster.address}", str(sum("GPU" in name for name in own)))
    counts = {a: _private.published(f"orbitlite/gpus/{a}", timeout) for a in cluster.addresses}
    if len(set(counts.values())) == 1:
        return
    # The first worker holds the values, so it may leave only once all have read them.
    _private.publish(f"orbitlite/has_read/{cluster.address}", "yes")
    with contextlib.suppress(tf.errors.OpError):
        for address in cluster.addresses:
            _private.published(f"orbitlite/has_read/{address}", timeout)
    found = ", ".join(f"{count} at {address}" for address, count in counts.items())
    raise ValueError(
        f"The workers have unequal numbers of GPUs: {found}. Give all of them "
        f"`num_gpus` = {min(map(int, counts.values()))}, or the same hardware."
    )


def check_all_reduce(strategy: tf.distribute.Strategy) -> None:
    """Refuses `hierarchical_copy` on an odd number of replicas, where it would leave one out."""
    count = strategy.num_replicas_in_sync
    if count % 2 and count > 1 and _private.all_reduce_algorithm(strategy) == "hierarchical_copy":
        raise ValueError(
            f"`all_reduce_alg` is 'hierarchical_copy', which adds two equal groups, and so would "
            f"drop the gradients of one of these {count} replicas. Use an even number of them, or "
            "another algorithm."
        )


def require_fresh_runtime(purpose: str) -> None:
    """Raises RuntimeError if TensorFlow's runtime has started: it is too late to do `purpose`."""
    # No public function tells, but this setting refuses to change once the runtime is up.
    threads = tf.config.threading.get_inter_op_parallelism_threads()
    try:
        tf.config.threading.set_inter_op_parallelism_threads(threads + 1)
    except RuntimeError:
        raise RuntimeError(
            f"TensorFlow's runtime has already started, so it is too late to {purpose}. Call "
            "`get_strategy` first, before any tensor, variable, dataset or model is made."
        ) from None
    tf.config.threading.set_inter_op_parallelism_threads(threads)


def _prepare_gpus(count: int | None) -> list[str]:
    cards = tf.config.get_visible_devices("GPU")
    splits = [tf.config.get_logical_device_configuration(card) for card in cards]
    available = sum(len(split) if split else 1 for split in splits)
    count = available if count is None else count
    if count > available:
        raise ValueError(
            f"`num_gpus` is {count}, but TensorFlow sees {available}. Ask for fewer, or check the "
            "driver, CUDA_VISIBLE_DEVICES and that `tensorflow[and-cuda]` is installed."
        )
    # A card split into logical GPUs has fixed memory limits, which TensorFlow won't let grow.
    if cards and not any(splits):
        try:
            # A multi-worker strategy takes every GPU that it can see.
            tf.config.set_visible_devices(cards[:count], "GPU")
            for card in cards[:count]:
                tf.config.experimental.set_memory_growth(card, True)
        except RuntimeError:
            logging.warning(
                "TensorFlow's runtime has already started, so it keeps all GPUs and all their "
                "memory. Call `get_strategy` before any tensor or model is made."
            )
    return [f"/device:GPU:{index}" for index in range(count)]


def _prepare_cpus(count: int | None) -> list[str]:
    cpu = tf.config.list_physical_devices("CPU")[0]
    available = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
    count = count or available
    if count > available:
        require_fresh_runtime(f"make {count} logical CPUs (`num_cpus`)")
        logical = [tf.config.LogicalDeviceConfiguration()] * count
        tf.config.set_logical_device_configuration(cpu, logical)
    return [f"/device:CPU:{index}" for index in range(count)]
