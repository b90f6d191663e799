"""`get_strategy`, in this process with real CPUs and fake accelerators, and in real clusters."""

import json
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import pytest
import tensorflow as tf

from benchmarks import forked
from orbitlite._placement import devices
from orbitlite._placement.cluster import Cluster
from orbitlite._placement.placement import placement_of
from orbitlite.distribute import _strategies, get_strategy, is_chief

WORKERS = {"worker": ["localhost:1", "localhost:2"]}
WITH_PS = {"chief": ["localhost:3"], **WORKERS, "ps": ["localhost:4"]}


@pytest.fixture(autouse=True)
def started_runtime_without_a_cluster(monkeypatch):
    tf.constant(0)
    names = ("TF_CONFIG", "SLURM_", "TPU_", "KUBE_GOOGLE")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(names)}
    monkeypatch.setattr(os, "environ", environ)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [])
    # The real one may call a cloud's metadata address.
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", None)


def total_of_ranks(strategy):
    def rank():
        context = tf.distribute.get_replica_context()
        own = tf.cast(context.replica_id_in_sync_group + 1, tf.float32)
        return context.all_reduce("sum", own)

    return float(strategy.experimental_local_results(tf.function(strategy.run)(rank))[0])


@pytest.mark.parametrize("name", ["auto", "off", "OFF"])
def test_one_cpu_needs_no_strategy(name):
    os.environ["TF_CONFIG"] = ""
    assert get_strategy(name) is tf.distribute.get_strategy()
    assert "TF_CONFIG" not in os.environ


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "replicas"),
    [
        ("One_Device", {}, tf.distribute.OneDeviceStrategy, 1),
        ("mirrored", {}, tf.distribute.MirroredStrategy, 4),
        ("auto", {"num_cpus": 2}, tf.distribute.MirroredStrategy, 2),
        (
            "mirrored",
            {"num_cpus": 4, "all_reduce_alg": "hierarchical_copy", "num_packs": 2},
            tf.distribute.MirroredStrategy,
            4,
        ),
    ],
)
def test_local_strategies_of_any_size_reduce_in_one_process(name, arguments, kind, replicas):
    strategy = get_strategy(name, **arguments)
    assert isinstance(strategy, kind)
    assert total_of_ranks(strategy) == sum(range(replicas + 1))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("mirror", {}, "`distribution_strategy` is 'mirror'. Use one of auto, off"),
        ("mirrored", {"num_gpus": 2}, "`num_gpus` is 2, but TensorFlow sees 0"),
        ("mirrored", {"num_gpus": -1}, "`num_gpus` is -1"),
        ("mirrored", {"num_cpus": 2.0}, "`num_cpus` is 2.0"),
        ("mirrored", {"num_cpus": 2, "num_gpus": 1}, "on CPUs or on GPUs"),
        ("one_device", {"num_gpus": 2}, "Use the strategy mirrored"),
        ("multi_worker_mirrored", {"num_cpus": 2}, "only mirrored has several CPU replicas"),
        ("mirrored", {"all_reduce_alg": "ring"}, "use nccl or hierarchical_copy"),
        ("auto", {"all_reduce_alg": "ring"}, "With the strategy mirrored, use nccl"),
        ("mirrored", {"all_reduce_alg": "nccl"}, "needs GPUs"),
        ("auto", {"num_cpus": 3, "all_reduce_alg": "hierarchical_copy"}, "one of these 3 replicas"),
        ("mirrored", {"num_packs": 2}, "with an `all_reduce_alg`"),
        ("mirrored", {"tpu_address": "local"}, "Use the strategy tpu"),
        ("auto", {"connect_timeout": 0}, "`connect_timeout` is 0"),
        ("parameter_server", {}, "TF_CONFIG has no `cluster.chief`"),
        ("tpu", {}, "this machine has no TPU and none is named"),
    ],
)
def test_wrong_arguments_of_get_strategy_say_what_to_change(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        get_strategy(name, **arguments)


def test_a_users_strategy_whose_all_reduce_drops_a_replica_is_refused():
    cpus = ["CPU:0", "CPU:1", "CPU:2"]
    strategy = tf.distribute.MirroredStrategy(cpus, tf.distribute.HierarchicalCopyAllReduce())
    assert total_of_ranks(strategy) == 1 + 2
    with pytest.raises(ValueError, match="'hierarchical_copy', which adds two equal groups"):
        placement_of(strategy)


def test_parameter_servers_made_elsewhere_need_one_gpu_a_worker():
    strategy = mock.Mock(tf.distribute.ParameterServerStrategy, num_replicas_in_sync=2)
    with pytest.raises(ValueError, match="2 GPUs on each worker.*a worker task for each GPU"):
        placement_of(strategy)


def test_more_cpus_are_refused_once_the_runtime_has_started():
    with pytest.raises(RuntimeError, match="too late to make 5 logical CPUs.*`get_strategy` first"):
        get_strategy("mirrored", num_cpus=5)


@pytest.mark.parametrize("jobs", [WORKERS, WITH_PS])
def test_joining_a_cluster_is_refused_once_the_runtime_has_started(jobs):
    os.environ["TF_CONFIG"] = Cluster(jobs, "worker", 0).to_tf_config()
    with pytest.raises(RuntimeError, match="too late to join a cluster"):
        get_strategy()


def test_multi_worker_mirrored_refuses_a_cluster_with_ps_tasks():
    os.environ["TF_CONFIG"] = Cluster(WITH_PS, "worker", 0).to_tf_config()
    with pytest.raises(ValueError, match="`cluster.ps`"):
        get_strategy("multi_worker_mirrored")


@pytest.mark.parametrize("name", ["off", "one_device", "mirrored"])
def test_tasks_that_would_each_train_alone_stop_unless_told_that_they_are_no_cluster(name):
    os.environ.update(
        SLURM_STEP_NODELIST="localhost", SLURM_STEP_TASKS_PER_NODE="2", SLURM_PROCID="1"
    )
    with pytest.raises(ValueError, match="one of 2 tasks.*model of its own.*TF_CONFIG='{}'"):
        get_strategy(name)
    os.environ["TF_CONFIG"] = "{}"
    assert is_chief(get_strategy(name)) and is_chief()


def test_get_strategy_times_out_on_an_absent_peer(monkeypatch):
    monkeypatch.setattr(devices, "require_fresh_runtime", lambda purpose: None)
    with socket.socket() as absent:
        absent.bind(("127.0.0.1", 0))  # Bound, but not listening.
        with socket.create_server(("127.0.0.1", 0)) as own:
            addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (own, absent)]
        os.environ["TF_CONFIG"] = Cluster({"worker": addresses}, "worker", 0).to_tf_config()
        with pytest.raises(TimeoutError, match=addresses[1]):
            get_strategy(connect_timeout=0.1)


class TestFakeGpus:
    @pytest.fixture
    def fake(self, monkeypatch):
        fake = mock.MagicMock()
        fake.config.get_visible_devices.return_value = ["card0", "card1", "card2"]
        fake.config.get_logical_device_configuration.return_value = None
        fake.config.list_physical_devices.side_effect = tf.config.list_physical_devices
        fake.distribute.experimental = tf.distribute.experimental
        monkeypatch.setattr(devices, "tf", fake)
        fake.distribute.MirroredStrategy.return_value.num_replicas_in_sync = 2
        fake.config.threading.get_inter_op_parallelism_threads.return_value = 0
        monkeypatch.setattr(_strategies, "tf", fake)
        monkeypatch.setattr(_strategies, "peers", fake.peers)
        monkeypatch.setattr(devices, "_private", fake.clusters)
        return fake

    def test_the_chosen_gpus_grow_and_reduce_with_nccl(self, fake):
        get_strategy("mirrored", num_gpus=2, all_reduce_alg="nccl", num_packs=3)
        fake.config.set_visible_devices.assert_called_once_with(["card0", "card1"], "GPU")
        growth = fake.config.experimental.set_memory_growth
        assert growth.mock_calls == [mock.call("card0", True), mock.call("card1", True)]
        fake.distribute.NcclAllReduce.assert_called_once_with(3)
        fake.distribute.MirroredStrategy.assert_called_once_with(
            ["/device:GPU:0", "/device:GPU:1"],
            cross_device_ops=fake.distribute.NcclAllReduce.return_value,
        )

    def test_auto_mirrors_over_logical_gpus_and_keeps_their_limits(self, fake):
        fake.config.get_logical_device_configuration.return_value = ["half", "half"]
        get_strategy()
        fake.config.experimental.set_memory_growth.assert_not_called()
        assert len(fake.distribute.MirroredStrategy.call_args.args[0]) == 6

    def test_late_memory_growth_warns(self, fake, caplog):
        fake.config.experimental.set_memory_growth.side_effect = RuntimeError
        get_strategy()
        assert "keeps all GPUs and all their memory" in caplog.text

    def test_slurm_tasks_reduce_with_nccl(self, fake):
        os.environ.update(
            SLURM_STEP_NODELIST="localhost", SLURM_STEP_TASKS_PER_NODE="2", SLURM_PROCID="1"
        )
        get_strategy(all_reduce_alg="nccl")
        arguments = fake.distribute.MultiWorkerMirroredStrategy.call_args.kwargs
        assert arguments["communication_options"].implementation.name == "NCCL"
        assert json.loads(os.environ["TF_CONFIG"])["task"] == {"type": "worker", "index": 1}

    @pytest.mark.parametrize(
        ("workers", "splits", "arguments", "algorithm"),
        [
            (["127.0.0.1:1", "127.0.0.2:1"], None, {}, "NCCL"),
            (["127.0.0.1:1", "127.0.0.2:1"], None, {"all_reduce_alg": "ring"}, "RING"),
            (["127.0.0.1:1", "127.0.0.2:1"], ["half", "half"], {}, "AUTO"),
            (["127.0.0.1:1", "127.0.0.2:1", "127.0.0.2:2"], None, {}, "AUTO"),
        ],
    )
    def test_workers_get_nccl_where_it_can_work(self, fake, workers, splits, arguments, algorithm):
        fake.config.get_logical_device_configuration.return_value = splits
        os.environ["TF_CONFIG"] = Cluster({"worker": workers}, "worker", 0).to_tf_config()
        get_strategy(**arguments)
        given = fake.distribute.MultiWorkerMirroredStrategy.call_args.kwargs
        assert given["communication_options"].implementation.name == algorithm

    @pytest.mark.parametrize(
        ("job", "index", "cards"),
        [("worker", 0, ["card0"]), ("worker", 1, ["card1"]), ("ps", 0, [])],
    )
    def test_a_server_gets_its_own_gpu_or_none(self, fake, caplog, job, index, cards):
        os.environ["TF_CONFIG"] = Cluster(WITH_PS, job, index).to_tf_config()
        fake.distribute.Server.side_effect = InterruptedError
        with pytest.raises(InterruptedError):
            get_strategy()
        assert fake.config.set_visible_devices.call_args == mock.call(cards, "GPU")
        assert fake.distribute.Server.call_args.args[-1] is fake.clusters.device_config()
        assert ("3 GPUs, but only 2 of the cluster's workers" in caplog.text) == bool(cards)


class TestFakeTpu:
    @pytest.fixture
    def fake(self, monkeypatch):
        fake = mock.Mock()
        fake.resolve.return_value.cluster_spec.return_value = tf.train.ClusterSpec({})
        monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", fake.resolve)
        # The specs hold our calls to TensorFlow's real signatures.
        for module, name in [
            (tf.config, "experimental_connect_to_cluster"),
            (tf.tpu.experimental, "initialize_tpu_system"),
            (tf.distribute, "TPUStrategy"),
        ]:
            fake.attach_mock(mock.create_autospec(getattr(module, name)), name)
            monkeypatch.setattr(module, name, getattr(fake, name))
        return fake

    @pytest.mark.parametrize("name", ["tpu", "auto"])
    @pytest.mark.parametrize(
        ("address", "target"),
        [
            ("my-tpu", "my-tpu"),
            ("local", "local"),
            ("grpc://localhost:1", "grpc://localhost:1"),
            ("localhost:1", "grpc://localhost:1"),
        ],
    )
    def test_the_tpu_strategy_connects_before_it_initialises(self, fake, name, address, target):
        assert get_strategy(name, tpu_address=address) is fake.TPUStrategy.return_value
        resolver = fake.resolve.return_value
        assert fake.method_calls == [
            mock.call.resolve(tpu=target),
            mock.call.experimental_connect_to_cluster(resolver, make_master_device_default=False),
            mock.call.initialize_tpu_system(resolver),
            mock.call.TPUStrategy(resolver),
        ]

    def test_only_the_strategy_tpu_looks_up_a_name_from_the_environment(self, fake):
        os.environ["TPU_NAME"] = "my-tpu"
        get_strategy("auto")
        fake.resolve.assert_not_called()
        get_strategy("tpu")
        fake.resolve.assert_called_once_with(tpu=None)

    def test_auto_takes_attached_chips_without_a_look_up(self, fake, monkeypatch):
        os.environ["TPU_NAME"] = "my-tpu"
        monkeypatch.setattr(_strategies, "_has_tpu", lambda: True)
        get_strategy("auto")
        fake.resolve.assert_called_once_with(tpu="local")

    def test_get_strategy_times_out_on_an_unreachable_tpu(self, fake):
        with socket.socket() as absent:
            absent.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{absent.getsockname()[1]}"
            spec = tf.train.ClusterSpec({"worker": [address]})
            fake.resolve.return_value.cluster_spec.return_value = spec
            with pytest.raises(TimeoutError, match=address):
                get_strategy("tpu", tpu_address=address, connect_timeout=0.1)
        fake.experimental_connect_to_cluster.assert_not_called()


def launch(script, *options):
    command = [sys.executable, "-m", "orbitlite.launch", *options, "--", sys.executable, "-c"]
    result = subprocess.run(
        [*command, script],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return sorted(result.stdout.splitlines())


def test_two_launched_workers_reduce_together():
    script = """
import tensorflow as tf, orbitlite
strategy = orbitlite.distribute.get_strategy()
total = strategy.reduce("sum", strategy.run(lambda: tf.constant(1)), axis=None)
print(int(total), orbitlite.distribute.is_chief())
"""
    assert launch(script, "--num_workers=2") == ["[worker 0] 2 True", "[worker 1] 2 False"]


def with_gpus_by_index(send):
    count = json.loads(os.environ["TF_CONFIG"])["task"]["index"] + 1
    with mock.patch.object(devices, "prepare_devices", lambda _: ["/device:GPU:0"] * count):
        try:
            send(repr(get_strategy(connect_timeout=60)))
        except ValueError as error:
            send(str(error))


@pytest.mark.thorough
def test_unequal_numbers_of_gpus_stop_all_workers(monkeypatch):
    monkeypatch.undo()
    with forked.job(with_gpus_by_index, num_workers=2) as workers:
        for worker in workers:
            assert re.search(r"GPUs: 1 at .*, 2 at .*`num_gpus` = 1", worker.receive())


@pytest.mark.thorough
def test_only_the_chief_of_a_parameter_server_cluster_returns():
    script = """
import tensorflow as tf, orbitlite
halves = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
strategy = orbitlite.distribute.get_strategy()
assert len(tf.config.list_logical_devices("CPU")) == 6  # The servers heed `tf.config` too.
with strategy.scope():
    count = tf.Variable(1)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
print(coordinator.schedule(tf.function(lambda: count + 1)).fetch(), "job:ps" in count.device)
"""
    assert launch(script, "--num_workers=1", "--num_ps=1") == ["[chief 0] 2 True"]
