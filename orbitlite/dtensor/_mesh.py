"""Sets DTensor up, on one process or several, and makes a mesh."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping

import tensorflow as tf
from tensorflow.experimental import dtensor

from orbitlite._compat import tf_private
from orbitlite._placement import devices, peers
from orbitlite._placement.cluster import Cluster
from orbitlite._placement.hosts import check_allow_hosts
from orbitlite._placement.options import StrategyOptions, check_mesh
from orbitlite.distribute._strategies import find_cluster

_COMBINE_ALL_REDUCES = "DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION"


def create_mesh(
    axes: Mapping[str, int],
    *,
    device_type: str | None = None,
    connect_timeout: float = StrategyOptions.connect_timeout,
    allow_hosts: list[str] | None = None,
) -> dtensor.Mesh:
    """Sets up devices, joins the cluster if there is one, and returns a mesh over all processes.

    Call it first, before any tensor or model is made. The cluster is that of `TF_CONFIG`, as
    `python -m orbitlite.launch` sets it, or of Slurm.

    Args:
        axes: The size of each axis, such as `{"batch": 2, "model": 4}`. Each process gives an
            equal share of the devices, and the last axis is the one that stays within a process.
        device_type: `CPU`, `GPU` or `TPU`; by default the last of those that this machine has.
            Logical CPUs are made as needed.
        connect_timeout: How many seconds to wait for the other processes.
        allow_hosts: Who may connect to this process, beside loopback and the cluster's own hosts,
            as for `orbitlite.distribute.get_strategy`.

    Raises:
        ValueError: If the axes do not fit the processes and their devices.
        RuntimeError: If TensorFlow's runtime has started, and would have to be set up otherwise.
        OSError: If the process's port is in use, or this system cannot keep other hosts from it.
        TimeoutError: If a process of the cluster does not turn up, or refuses this one.
    """
    check_mesh(axes, device_type, names=("axes", "device_type"))
    check_allow_hosts(allow_hosts)
    device_type = (device_type or dtensor.preferred_device_type()).upper()
    cluster = find_cluster()
    processes = len(cluster.addresses) if cluster else 1
    count, rest = divmod(math.prod(axes.values()), processes)
    if rest:
        raise ValueError(
            f"The mesh {dict(axes)} has {math.prod(axes.values())} devices, which {processes} "
            "processes cannot share equally. Change an axis, or the number of processes."
        )
    keep_all_reduces_apart()
    local = _prepare_devices(device_type, count)
    if processes == 1 and device_type != "TPU":
        return dtensor.create_mesh(dict(axes), devices=local)
    if not tf_private.dtensor_has_started():
        devices.require_fresh_runtime("start DTensor")
        with _joining(cluster, allow_hosts, connect_timeout):
            dtensor.initialize_accelerator_system(device_type)
            tf.config.list_logical_devices()  # Starts the runtime, and with it the server.
        dtensor.device_name()  # Makes DTensor's device, by which a later call knows of this one.
    return dtensor.create_distributed_mesh(dict(axes), local_devices=local, device_type=device_type)


def keep_all_reduces_apart() -> None:
    """Turns off the pass in which DTensor merges all-reduces.

    With that pass on, Adam's moments come out right, but the weights updated from them are wrong.
    """
    if os.environ.get(_COMBINE_ALL_REDUCES) != "0" and tf_private.dtensor_has_started():
        raise RuntimeError(
            "DTensor has already started, with an optimization that can silently give wrong "
            f"updates. Make the `Sharding` before any DTensor, or set {_COMBINE_ALL_REDUCES}=0."
        )
    os.environ[_COMBINE_ALL_REDUCES] = "0"


def _prepare_devices(device_type: str, count: int) -> list[str] | None:
    """Sets up `count` local devices. Returns their names, or None to use all cores of a TPU."""
    if device_type == "TPU":
        if (found := dtensor.num_local_devices("TPU")) != count:
            raise ValueError(
                f"The mesh needs {count} TPU cores in each process, but this one has {found}. A "
                "mesh takes all the cores of the TPU VMs on which it runs."
            )
        return None
    on_gpus = device_type == "GPU"
    options = StrategyOptions(num_gpus=count) if on_gpus else StrategyOptions(num_cpus=count)
    need = f"The mesh needs {count} {device_type}s in each process"
    try:
        return devices.prepare_devices(options)
    except ValueError as error:
        raise ValueError(
            f"{need}, but TensorFlow sees fewer. Shrink an axis, start more processes, or use CPUs."
        ) from error
    except RuntimeError as error:
        raise RuntimeError(
            f"{need}, but TensorFlow's runtime has started with fewer. Call `create_mesh` first, "
            "before any tensor, variable, dataset or model is made."
        ) from error


@contextlib.contextmanager
def _joining(
    cluster: Cluster | None, allow_hosts: list[str] | None, timeout: float
) -> Iterator[None]:
    """Context manager in which to start DTensor. First waits for any peers in `cluster`."""
    if cluster is None or len(cluster.addresses) == 1:
        yield
        return
    if "ps" in cluster.jobs:
        raise ValueError("TF_CONFIG has `cluster.ps`, which a mesh cannot use. Remove it.")
    with peers.joining(cluster, allow_hosts, timeout):
        os.environ["TF_CONFIG"] = cluster.to_tf_config()  # Under Slurm too, for `is_chief`.
        os.environ["DTENSOR_JOBS"] = ",".join(cluster.addresses)
        os.environ["DTENSOR_CLIENT_ID"] = str(cluster.addresses.index(cluster.address))
        os.environ["DTENSOR_JOB_NAME"] = "worker"
        yield
