"""Makes a `tf.distribute` strategy from its name."""

import contextlib
import dataclasses
import os
import time

import tensorflow as tf
from absl import logging

from orbitlite._placement import devices, peers, ports
from orbitlite._placement._private import client_port
from orbitlite._placement.cluster import Cluster, from_tf_config, host_of
from orbitlite._placement.options import StrategyOptions
from orbitlite.distribute import _slurm

# Where Cloud TPU's tools leave a TPU's name for TensorFlow's resolver.
_TPU_NAMING_VARIABLES = ("TPU_NAME", "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", "TPU_CONFIG")


def get_strategy(
    distribution_strategy: str = "auto",
    *,
    num_gpus: int | None = None,
    num_cpus: int | None = None,
    all_reduce_alg: str | None = None,
    num_packs: int = 1,
    tpu_address: str | None = None,
    connect_timeout: float = StrategyOptions.connect_timeout,
    allow_hosts: list[str] | None = None,
) -> tf.distribute.Strategy:
    """Sets up devices, joins the cluster if there is one, and returns the strategy.

    Call it first, before any tensor or model is made. GPUs get memory growth. On the `worker`
    and `ps` tasks of a parameter-server cluster it serves the chief, and never returns.

    Args:
        distribution_strategy: `auto`, `off`, `one_device`, `mirrored`, `multi_worker_mirrored`,
            `parameter_server` or `tpu`, in any letter case. `off` is TensorFlow's default strategy,
            and `one_device` the first GPU or the CPU. `auto` reads `TF_CONFIG` or Slurm's
            variables, uses no network, and takes the first that applies: `tpu` if an address is
            given; `parameter_server` if the cluster has `ps` tasks; `multi_worker_mirrored` if it
            has several tasks; `tpu` if the machine has TPU chips; `mirrored` for several GPUs,
            `num_cpus` above 1 or an `all_reduce_alg`; else `off`.
        num_gpus: How many of this machine's GPUs to use; the rest are hidden. By default, all.
            More than exist is an error.
        num_cpus: How many logical CPUs to use as replicas, in place of GPUs.
        all_reduce_alg: `nccl` or `hierarchical_copy` for `mirrored`; `nccl` or `ring` for
            `multi_worker_mirrored`. GPUs default to NCCL, or to a ring if they are logical or two
            workers share a host. Logical CPUs sum on one device. `hierarchical_copy` is refused on
            an odd number of replicas above 1, where it would leave one out.
        num_packs: Into how many tensors the `all_reduce_alg` of `mirrored` packs the gradients.
            With 0 they are not packed.
        tpu_address: `local`, a `grpc://` address, or the name of a Cloud TPU. By default
            `TPU_NAME`, or else the machine's own chips. Only a name makes this function query the
            cloud's metadata server, which needs `cloud-tpu-client` and is not covered by
            `connect_timeout`.
        connect_timeout: How many seconds to wait for the other tasks of the cluster.
        allow_hosts: Who may connect to this task, beside loopback and the cluster's own hosts:
            addresses, networks such as `10.0.0.0/16`, host names, or `*` for everyone. Whoever
            connects can run code as you. The kernel's filter holds about 1,300 IPv4 or 450 IPv6
            addresses, fewer if `net.core.optmem_max` is small; list a network for more.

    Raises:
        ValueError: If an argument, `TF_CONFIG` or one of Slurm's variables is wrong, if the
            workers have unequal numbers of GPUs, or if the tasks of a cluster would train apart.
        OSError: If the task's port is in use, or this system cannot keep other hosts from it.
        RuntimeError: If TensorFlow's runtime has started, and would have to be set up otherwise.
        TimeoutError: If a task of the cluster does not turn up, or refuses this one.

    Examples:
        >>> strategy = orbitlite.distribute.get_strategy("one_device")
        >>> strategy.num_replicas_in_sync
        1
        >>> orbitlite.distribute.is_chief(strategy)
        True
    """
    options = StrategyOptions(
        distribution_strategy=distribution_strategy,
        num_gpus=num_gpus,
        num_cpus=num_cpus,
        all_reduce_alg=all_reduce_alg,
        num_packs=num_packs,
        tpu=tpu_address,
        connect_timeout=connect_timeout,
        allow_hosts=allow_hosts,
    )
    cluster = find_cluster()
    local_devices = devices.prepare_devices(options)
    if options.distribution_strategy == "auto":
        name = choose(options, cluster, local_devices)
        # Left open, the address could be a name from the environment, looked up over the network.
        address = options.tpu or ("local" if name == "tpu" else None)
        # Replacing checks the other options again, now against the strategy they will serve.
        options = dataclasses.replace(options, distribution_strategy=name, tpu=address)

    if options.distribution_strategy == "tpu":
        return _tpu(options)
    if options.distribution_strategy == "parameter_server":
        return _parameter_server(options, cluster)
    if options.distribution_strategy == "multi_worker_mirrored":
        return _multi_worker_mirrored(options, cluster, local_devices)
    if cluster and len(cluster.addresses) > 1:
        raise ValueError(
            f"This is one of {len(cluster.addresses)} tasks, but with the strategy "
            f"{options.distribution_strategy} each would train a model of its own, and write as "
            "the chief. Use auto to train one model together. For separate runs, give each its "
            "own folder and set TF_CONFIG='{}', which also overrides Slurm."
        )
    if options.distribution_strategy == "mirrored":
        return _mirrored(options, local_devices)
    if options.distribution_strategy == "one_device":
        return tf.distribute.OneDeviceStrategy(local_devices[0])
    return tf.distribute.get_strategy()


def find_cluster() -> Cluster | None:
    """Returns the cluster that `TF_CONFIG` or else Slurm puts this process in, if either does."""
    if text := os.environ.get("TF_CONFIG", "").strip():
        return from_tf_config(text)
    # TensorFlow parses the variable even when it is empty, and fails.
    os.environ.pop("TF_CONFIG", None)
    return _slurm.from_slurm(os.environ)


def choose(options: StrategyOptions, cluster: Cluster | None, local_devices: list[str]) -> str:
    """Resolves `distribution_strategy="auto"` to a strategy's name, such as `"mirrored"`."""
    if options.tpu:
        return "tpu"
    if cluster and len(cluster.addresses) > 1:
        return "parameter_server" if "ps" in cluster.jobs else "multi_worker_mirrored"
    if _has_tpu() and not (options.num_cpus or options.num_gpus):
        return "tpu"
    # Logical CPUs share the same cores, so they only become replicas on request.
    several = len(local_devices) > 1 and (options.num_cpus or "GPU" in local_devices[0])
    return "mirrored" if several or options.all_reduce_alg else "off"


def _mirrored(options: StrategyOptions, local_devices: list[str]) -> tf.distribute.Strategy:
    all_reduce = None
    if options.all_reduce_alg == "nccl":
        all_reduce = tf.distribute.NcclAllReduce(options.num_packs)
    elif options.all_reduce_alg == "hierarchical_copy":
        all_reduce = tf.distribute.HierarchicalCopyAllReduce(options.num_packs)
    elif "CPU" in local_devices[0]:
        # TensorFlow's default is a ring whose size is fixed for the life of the process: a second
        # strategy with another count aborts all collectives. Logical CPUs can simply add.
        all_reduce = tf.distribute.ReductionToOneDevice()
    strategy = tf.distribute.MirroredStrategy(local_devices, cross_device_ops=all_reduce)
    devices.check_all_reduce(strategy)
    return strategy


def _multi_worker_mirrored(
    options: StrategyOptions, cluster: Cluster | None, local_devices: list[str]
) -> tf.distribute.Strategy:
    # TensorFlow's own `AUTO` never takes NCCL.
    algorithm = options.all_reduce_alg or ("nccl" if devices.can_use_nccl(cluster) else "auto")
    algorithms = tf.distribute.experimental.CommunicationImplementation
    communication = tf.distribute.experimental.CommunicationOptions(
        implementation=algorithms[algorithm.upper()]
    )
    if cluster is None:
        logging.warning(
            "The strategy is multi_worker_mirrored, but neither TF_CONFIG nor Slurm gives this "
            "process any peers, so it works alone. `python -m orbitlite.launch` starts several."
        )
        # Left to read an evaluator's TF_CONFIG, TensorFlow would start a server.
        alone = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({}),
            num_accelerators={"GPU": sum("GPU" in name for name in local_devices)},
        )
        return tf.distribute.MultiWorkerMirroredStrategy(alone, communication)
    if "ps" in cluster.jobs:
        raise ValueError(
            "TF_CONFIG has `cluster.ps`, which multi_worker_mirrored cannot use. Remove it, or "
            "use the strategy parameter_server."
        )
    devices.require_fresh_runtime("join a cluster")
    with peers.joining(cluster, options.allow_hosts, options.connect_timeout):
        # Under Slurm too, this is how TensorFlow and `is_chief` learn of the cluster.
        os.environ["TF_CONFIG"] = cluster.to_tf_config()
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=communication)
    if len(cluster.addresses) > 1:
        devices.check_equal_gpu_counts(cluster, local_devices, options.connect_timeout)
    return strategy


def _parameter_server(options: StrategyOptions, cluster: Cluster | None) -> tf.distribute.Strategy:
    missing = [job for job in ("chief", "worker", "ps") if not cluster or job not in cluster.jobs]
    if cluster is None or missing:
        raise ValueError(
            f"The strategy is parameter_server, but TF_CONFIG has no `cluster.{missing[0]}`. It "
            "needs a chief, workers and ps tasks: `python -m orbitlite.launch --num_workers=2 "
            "--num_ps=1 -- COMMAND` starts them on this machine."
        )
    devices.require_fresh_runtime("join a cluster")
    # With this, a task reports a lost peer to the chief, where it would otherwise wait for ever.
    os.environ.setdefault("GRPC_FAIL_FAST", "use_caller")
    spec = tf.train.ClusterSpec(cluster.jobs)
    joining = peers.joining(cluster, options.allow_hosts, options.connect_timeout)
    if cluster.task_type != "chief":
        config = devices.server_config(cluster)
        with joining:
            server = tf.distribute.Server(spec, cluster.task_type, cluster.task_id, "grpc", config)
        logging.info("Serving as %s %d at %s.", cluster.task_type, cluster.task_id, server.target)
        while True:  # `server.join()` would be deaf to Ctrl-C.
            time.sleep(3600)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type="chief", task_id=0, rpc_layer="grpc"
    )
    with joining:
        return tf.distribute.ParameterServerStrategy(resolver)


def _has_tpu() -> bool:
    return bool(tf.config.list_physical_devices("TPU"))


def _tpu(options: StrategyOptions) -> tf.distribute.Strategy:
    """Returns a strategy over all cores of the TPU, whose memory this clears.

    The resolver asks the cloud's metadata server only to look up a name: not for `local`, and
    not for a `grpc://` address.
    """
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=_tpu_target(options.tpu))
    workers = resolver.cluster_spec().as_dict().get("worker", [])
    peers.wait_for(workers, options.connect_timeout)
    with contextlib.ExitStack() as guard:
        if workers:  # To connect to remote hosts, TensorFlow starts a server in this process too.
            port = ports.hold(0, [*map(host_of, workers), *(options.allow_hosts or ())])
            guard.enter_context(port.starting_server())
            guard.enter_context(client_port(port.number))
        # By default `CPU:0` would become the TPU's host, in this thread alone. Files would then be
        # written on one machine and read on another. For `local` this does nothing.
        tf.config.experimental_connect_to_cluster(resolver, make_master_device_default=False)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        tf.config.list_logical_devices()  # Starts the runtime, and with it the server.
    return tf.distribute.TPUStrategy(resolver)


def _tpu_target(address: str | None) -> str | None:
    if address:
        # Without the scheme, the resolver would take `host:port` for a name and look it up.
        return f"grpc://{address}" if ":" in address and "://" not in address else address
    if any(os.environ.get(name) for name in _TPU_NAMING_VARIABLES):
        return None  # The resolver reads them itself.
    if _has_tpu():
        return "local"
    raise ValueError(
        "The strategy is tpu, but this machine has no TPU and none is named. Give a name or a "
        "grpc:// address in `--tpu` (in Python, `tpu_address`), or set TPU_NAME."
    )
