"""Real clusters of an unprivileged user on two hosts, and a third host that tries their ports."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import pathlib
import re
import threading
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.experimental import dtensor

import orbitlite
from benchmarks import forked, namespaces
from orbitlite._placement import ports
from orbitlite._placement.cluster import Cluster, split_address
from orbitlite._placement.ports import PortState

WORKERS = {"worker": ["one:2222", "two:2222"]}
WITH_PS = {"chief": ["one:2222"], "worker": ["two:2222"], "ps": ["one:2223"]}
ADDRESSES = {"one": "10.0.0.1", "two": "10.0.0.2"}


@pytest.fixture
def hosts():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.network(3) as three:
        hosts = dict(zip(["one", "two", "outside"], three, strict=True))
        for name in ADDRESSES:  # As on Debian, a host's own name stands for loopback.
            hosts[name].set_names({**ADDRESSES, name: "127.0.1.1"})
        hosts["localhost"] = hosts["one"]
        yield hosts


def mirrored(allow_hosts):
    strategy = orbitlite.distribute.get_strategy(allow_hosts=allow_hosts)
    return int(strategy.reduce("sum", strategy.run(lambda: tf.constant(1)), axis=None))


def on_a_mesh(allow_hosts):
    mesh = orbitlite.dtensor.create_mesh({"x": 2}, device_type="CPU", allow_hosts=allow_hosts)
    return int(tf.reduce_sum(dtensor.pack([tf.ones([1])], dtensor.Layout(["x"], mesh))).numpy())


def step_on_parameter_servers(allow_hosts=None):
    strategy = orbitlite.distribute.get_strategy(allow_hosts=allow_hosts)
    with strategy.scope():
        count = tf.Variable(1)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    step = tf.function(lambda: count.assign_add(1), autograph=False)
    return lambda: int(coordinator.schedule(step).fetch())


def on_parameter_servers(allow_hosts):
    return step_on_parameter_servers(allow_hosts)()


def task(send, host, program, *args):
    host.log_in()
    assert os.getuid() != 0
    send(program(*args))


def start(stack, host, cluster, *args, function=task):
    worker = forked.Worker(function, (host, *args), cluster.to_tf_config() if cluster else "")
    return stack.enter_context(contextlib.closing(worker))


def run(stack, hosts, jobs, program, allow_hosts=None):
    """Starts each task on the host that it names, and checks that they computed 1 + 1."""
    tasks = [
        start(stack, hosts[split_address(address)[0]], Cluster(jobs, job, i), program, allow_hosts)
        for job in jobs
        for i, address in enumerate(jobs[job])
    ]
    assert {each.receive() for each in (tasks[:1] if "ps" in jobs else tasks)} == {2}


def listening_ports(host):
    tables = (pathlib.Path(f"/proc/{host.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}


def answers(hosts, to="outside"):
    """Returns what one host gets from all open ports of the first two, by IPv4 and by IPv6."""
    return {
        hosts[to].call(ports.probe, (address, port), 30)
        for number, name in enumerate(ADDRESSES, 1)
        for port in listening_ports(hosts[name])
        for address in (f"10.0.0.{number}", f"fd00::{number}")
    }


@contextlib.contextmanager
def trying_all_along(hosts):
    seen, done = set(), threading.Event()

    def keep_trying():
        while not done.wait(0.01):
            seen.update(answers(hosts))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        trying = pool.submit(keep_trying)
        try:
            yield seen
        finally:
            done.set()
        trying.result()


@pytest.mark.parametrize(
    ("program", "jobs"),
    [
        (mirrored, WORKERS),
        (on_parameter_servers, WITH_PS),
        (on_a_mesh, WORKERS),
        (mirrored, {"worker": ["localhost:2222", "localhost:2223"]}),
    ],
    ids=["mirrored", "parameter_servers", "mesh", "one_machine"],
)
def test_an_outside_host_never_gets_an_answer_from_any_task(hosts, program, jobs):
    with contextlib.ExitStack() as stack:
        with trying_all_along(hosts) as seen:
            run(stack, hosts, jobs, program)
        assert not seen & {PortState.STARTING, PortState.READY}
        assert answers(hosts) == {PortState.REFUSED}


@pytest.mark.parametrize(
    ("program", "jobs", "allow_hosts"),
    [
        (mirrored, WORKERS, ["*"]),
        pytest.param(on_a_mesh, WORKERS, ["10.0.0.3", "fd00::/64"], marks=pytest.mark.thorough),
        pytest.param(
            on_parameter_servers, WITH_PS, ["10.0.0.0/24", "fd00::3"], marks=pytest.mark.thorough
        ),
    ],
)
def test_allow_hosts_lets_an_outside_host_in(hosts, program, jobs, allow_hosts):
    with contextlib.ExitStack() as stack:
        run(stack, hosts, jobs, program, allow_hosts)
        assert answers(hosts) == {PortState.READY}


@pytest.mark.thorough
def test_a_cluster_on_ipv6_alone_trains_and_is_guarded(hosts):
    hosts |= {"fd00::1": hosts["one"], "fd00::2": hosts["two"]}
    with contextlib.ExitStack() as stack:
        run(stack, hosts, {"worker": ["[fd00::1]:2222", "[fd00::2]:2222"]}, mirrored)
        assert answers(hosts) == {PortState.REFUSED}


def test_hosts_without_ipv6_train_and_are_guarded(hosts):
    for name in ADDRESSES:  # As in many containers. gRPC then listens on another kind of socket.
        hosts[name].ip("address del ::1/128 dev lo")
    with contextlib.ExitStack() as stack:
        run(stack, hosts, WORKERS, mirrored)
        assert answers(hosts) == {PortState.REFUSED, PortState.ABSENT}


def giving_up():
    try:
        orbitlite.distribute.get_strategy(connect_timeout=5)
    except TimeoutError as error:
        return str(error)


@pytest.mark.thorough
def test_a_refusal_in_one_direction_ends_both_workers_and_names_allow_hosts(hosts):
    # The second host goes by the address of another interface than the one that it sends from.
    hosts["two"].ip("address add 192.168.0.2/24 dev eth0")
    hosts["one"].ip("route add 192.168.0.0/24 dev eth0")
    jobs = {"worker": ["one:2222", "192.168.0.2:2222"]}
    with contextlib.ExitStack() as stack:
        leader, refused = (
            start(stack, hosts[name], Cluster(jobs, "worker", index), giving_up)
            for index, name in enumerate(ADDRESSES)
        )
        assert "The log of 192.168.0.2:2222 says" in leader.receive()
        assert re.search("refused by one:2222.*`allow_hosts`", refused.receive())


def chief_that_steps_twice(send, host, go_on):
    host.log_in()
    step = step_on_parameter_servers()
    send(step())
    go_on.poll(240)
    send(step())


@pytest.mark.thorough
def test_a_worker_that_restarts_with_a_new_address_rejoins(hosts):
    theirs, ours = multiprocessing.Pipe()
    cluster = {job: Cluster(WITH_PS, job, 0) for job in WITH_PS}
    with contextlib.ExitStack() as stack:
        start(stack, hosts["one"], cluster["ps"], on_parameter_servers, None)
        worker = start(stack, hosts["two"], cluster["worker"], on_parameter_servers, None)
        chief = start(
            stack, hosts["one"], cluster["chief"], theirs, function=chief_that_steps_twice
        )
        assert chief.receive() == 2
        worker.close()
        hosts["one"].set_names({"one": "127.0.1.1", "two": "10.0.0.3"})
        hosts["outside"].set_names({"one": "10.0.0.1", "two": "127.0.1.1"})
        start(stack, hosts["outside"], cluster["worker"], on_parameter_servers, None)
        ours.send("go on")
        assert chief.receive() == 3
        assert answers(hosts, to="two") == {PortState.REFUSED}


def tpu_host():
    tpu_host.server = tf.distribute.Server({"worker": ["two:2222"]})


def tpu_client():
    resolvers = tf.distribute.cluster_resolver
    spec = tf.train.ClusterSpec({"worker": ["two:2222"]})
    resolver = resolvers.SimpleClusterResolver(spec, "two:2222", rpc_layer="grpc")
    with (
        mock.patch.object(resolvers, "TPUClusterResolver", lambda tpu: resolver),
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system"),
        mock.patch.object(tf.distribute, "TPUStrategy"),
    ):
        orbitlite.distribute.get_strategy("tpu", tpu_address="two:2222")
    with tf.device("/job:worker"):
        return int(tf.constant(1) + 1)


def test_the_port_that_a_client_of_a_remote_tpu_opens_is_guarded(hosts):
    with contextlib.ExitStack() as stack:
        start(stack, hosts["two"], None, tpu_host)
        assert start(stack, hosts["one"], None, tpu_client).receive() == 2
        (port,) = listening_ports(hosts["one"])
        assert hosts["two"].call(ports.probe, ("10.0.0.1", port), 30) is PortState.READY
        assert hosts["outside"].call(ports.probe, ("10.0.0.1", port), 30) is PortState.REFUSED


def evaluator():
    strategy = orbitlite.distribute.get_strategy("multi_worker_mirrored")
    return strategy.num_replicas_in_sync


def test_an_evaluator_opens_no_port(hosts):
    cluster = Cluster({**WORKERS, "evaluator": ["one:2224"]}, "evaluator", 0)
    with contextlib.ExitStack() as stack:
        assert start(stack, hosts["one"], cluster, evaluator).receive() == 1
        assert not listening_ports(hosts["one"])
