"""Who gets through a guarded port. A socket that greets stands for TensorFlow's server."""

import contextlib
import ipaddress
import os
import re
import select
import socket
import subprocess
import sys
import threading
import time
import types
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import namespaces
from orbitlite import cli
from orbitlite._compat import tf_private
from orbitlite._placement import devices, hosts, peers, ports, steering
from orbitlite._placement.cluster import Cluster
from orbitlite._placement.ports import PortState
from orbitlite.distribute import _slurm, get_strategy
from orbitlite.dtensor import create_mesh


@pytest.fixture
def network():
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.network(3) as three:
        yield three


@pytest.fixture
def dns(monkeypatch):
    """Names and their addresses, and a list of all look-ups."""
    dns = types.SimpleNamespace(names={}, asked=[])

    def getaddrinfo(name, port, type):
        dns.asked.append(name)
        if name not in dns.names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(None, type, 0, "", (address, 0)) for address in dns.names[name]]

    fake = types.SimpleNamespace(getaddrinfo=getaddrinfo, SOCK_STREAM=socket.SOCK_STREAM)
    monkeypatch.setattr(hosts, "socket", fake)
    monkeypatch.setattr(peers, "_own_sources", lambda address: [])
    return dns


@pytest.fixture(autouse=True)
def ending(monkeypatch):
    """Ends the guards and the servers of a test, which would last as long as the process."""
    with contextlib.ExitStack() as stack:
        hold = ports.hold
        monkeypatch.setattr(
            ports, "hold", lambda *args: stack.enter_context(contextlib.closing(hold(*args)))
        )
        monkeypatch.setattr(start_server, "stack", stack, raising=False)
        yield


def start_server(port, listener=None):
    listener = start_server.stack.enter_context(listener or ports._new_socket())
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    ports._listen(listener, port)

    def greet():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.send(b"hello")

    def stop():
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)

    start_server.stack.callback(stop)
    threading.Thread(target=greet, daemon=True).start()


def serve(*allowed):
    with ports.hold(2222, allowed).starting_server():
        start_server(2222)


def join(cluster, timeout=30):
    with peers.joining(cluster, None, timeout):
        start_server(peers.split_address(cluster.address)[1])


def gets_in(host, address="10.0.0.1", source=None, port=2222):
    answer = host.call(ports.probe, (address, port), 30, source)
    assert answer in (PortState.READY, PortState.REFUSED)
    return answer is PortState.READY


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("allowed", "by_ipv4", "by_ipv6"),
    [
        ([], [], []),
        (["10.0.0.2"], [2], []),
        (["::ffff:10.0.0.2"], [2], []),
        (["::ffff:10.0.0.0/120"], [2, 3], []),
        (["fd00::3%eth0", "10.0.0.9/24"], [2, 3], [3]),
        (["fd00::/16", "10.0.1.0/24"], [], [2, 3]),
        (["::/0"], [], [2, 3]),
        (["0.0.0.0/0"], [2, 3], []),
        (["*"], [2, 3], [2, 3]),
    ],
)
def test_only_loopback_and_allowed_hosts_get_in(network, allowed, by_ipv4, by_ipv6):
    own, others = network[0], dict(enumerate(network[1:], 2))
    own.call(serve, *allowed)
    assert all(gets_in(own, address) for address in ("127.0.0.1", "127.0.1.1", "::1"))
    for address, wanted in (
        ("10.0.0.1", by_ipv4),
        ("::ffff:10.0.0.1", by_ipv4),
        ("fd00::1", by_ipv6),
    ):
        assert [number for number, host in others.items() if gets_in(host, address)] == wanted


def test_the_kernel_admits_exactly_the_addresses_in_the_networks(network):
    own = network[0]
    own.ip("route add local 10.64.0.0/10 dev lo", "route add local fd64::/16 dev lo")

    def admitted(source, networks):
        with ports._new_socket() as first, ports._new_socket() as second:
            steering.steer(first, networks)
            second.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            port = ports._listen(second, ports._listen(first, 0))
            with socket.socket(socket.AF_INET6 if source.version == 6 else socket.AF_INET) as link:
                link.setsockopt(socket.SOL_IP, 15, 1)  # IP_FREEBIND
                link.bind((str(source), 0))
                link.connect(("::1" if source.version == 6 else "127.0.0.1", port))
                return select.select([first, second], [], [], 30)[0] == [second]

    @given(st.data(), st.sampled_from(["10.64.0.0/10", "fd64::/16"]))
    def check(data, block):
        source = data.draw(st.ip_addresses(network=block))
        bits = st.integers(1, source.max_prefixlen)
        # Networks around addresses that differ from the source in one bit.
        networks = [
            ipaddress.ip_network((type(source)(int(source) ^ (1 << flip - 1)), size), strict=False)
            for flip, size in data.draw(st.lists(st.tuples(bits, bits), max_size=3))
        ]
        assert own.call(admitted, source, networks) == any(source in each for each in networks)

    check()


def test_a_host_without_ipv6_on_loopback_is_guarded(network):
    own, peer, stranger = network
    own.ip("address del ::1/128 dev lo")
    own.call(serve, "10.0.0.2")
    assert gets_in(peer) and not gets_in(stranger)


def test_a_name_that_moves_admits_its_new_address_and_no_longer_its_old_one(network, dns, caplog):
    own, old, new = network
    dns.names["pod"] = ["10.0.0.2"]
    own.call(serve, "pod")
    assert gets_in(old)
    dns.names["pod"] = ["10.0.0.3"]
    # A connection that the old rule sent to the guard can still be answered as STARTING.
    eventually(lambda: new.call(ports.probe, ("10.0.0.1", 2222), 30) is PortState.READY)
    assert "refused" not in caplog.text
    assert not gets_in(old)


def test_a_name_that_resolves_late_is_admitted_at_its_first_try(network, dns):
    own, late, _ = network
    own.call(serve, "pod")
    dns.names["pod"], before = ["10.0.0.2", "fd00::2"], len(dns.asked)
    eventually(lambda: len(dns.asked) > before)
    time.sleep(0.5)
    assert gets_in(late) and gets_in(late, "fd00::1")


def test_a_name_keeps_its_address_while_dns_is_down(network, dns, caplog):
    own, peer, stranger = network
    dns.names["pod"] = ["10.0.0.2"]
    own.call(serve, "pod")
    dns.names.clear()
    assert not gets_in(stranger)
    eventually(lambda: "refused" in caplog.text)
    assert gets_in(peer)


def test_many_refusals_cause_few_log_lines_and_look_ups(network, dns, caplog):
    own, _, stranger = network
    sources = [f"10.0.0.{number}" for number in range(100, 130)]
    stranger.ip(*(f"address add {source}/24 dev eth0" for source in sources))
    own.call(serve, "pod")
    for source in sources * 10:
        assert not gets_in(stranger, source=source)
    eventually(lambda: "Further refusals are not logged" in caplog.text)
    assert len(set(caplog.messages)) == len(caplog.messages) == 20
    assert "from 10.0.0.100," in caplog.text
    assert all(
        "`allow_hosts`" in line and "no address yet: pod" in line for line in caplog.messages
    )
    assert len(dns.asked) < 30


def test_a_peer_that_comes_from_another_interface_is_told_of_allow_hosts(network, caplog):
    own, peer, _ = network
    peer.ip("address add 192.168.0.2/24 dev eth0")
    own.ip("route add 192.168.0.0/24 dev eth0")
    own.call(serve, "192.168.0.2")
    cluster = Cluster({"worker": ["10.0.0.1:2222", "192.168.0.2:2222"]}, "worker", 1)
    with pytest.raises(TimeoutError, match="refused by 10.0.0.1:2222.*`allow_hosts`"):
        peer.call(join, cluster, 0.3)
    eventually(lambda: "refused a connection from 10.0.0.2," in caplog.text)


def test_a_task_reaches_itself_at_a_second_address_of_its_interface(network):
    own, _, stranger = network
    own.ip("address add 10.0.0.77/24 dev eth0")
    own.call(join, Cluster({"worker": ["10.0.0.77:2222"]}, "worker", 0))
    assert gets_in(own, "10.0.0.77") and not gets_in(stranger, "10.0.0.77")


def test_the_nodes_of_a_slurm_step_get_in(network, dns, monkeypatch):
    own, peer, stranger = network
    monkeypatch.setattr(peers, "wait_for", lambda *args: None)
    dns.names.update(node1=["127.0.1.1"], node2=["10.0.0.2"])
    step = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    own.call(join, _slurm.from_slurm({**step, "SLURM_PROCID": "0"}))
    assert gets_in(peer, port=12000) and not gets_in(stranger, port=12000)


def test_too_many_scattered_hosts_need_their_network(network):
    own, peer, stranger = network
    scattered = [f"10.1.{number // 100}.{number % 100 * 2}" for number in range(2000)]
    with pytest.raises(OSError, match="addresses are too many.*`allow_hosts`"):
        own.call(serve, *scattered)
    own.call(serve, *scattered, "10.1.0.0/16", "10.0.0.2")
    assert gets_in(peer) and not gets_in(stranger)


def test_a_server_that_does_not_share_the_guarded_port_is_shut_down(network):
    own, _, stranger = network

    def serve_on_ipv4_alone():
        with ports.hold(2222, []).starting_server():
            start_server(2222, socket.socket(socket.AF_INET))

    with pytest.raises(OSError, match="did not join the guarded port.*`allow_hosts`"):
        own.call(serve_on_ipv4_alone)
    assert stranger.call(ports.probe, ("10.0.0.1", 2222), 30) is PortState.ABSENT


def test_a_kernel_that_ignores_the_rule_is_found_out_before_any_server_starts(monkeypatch):
    def ignore(listener, networks):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)

    monkeypatch.setattr(steering, "steer", ignore)
    monkeypatch.setattr(ports, "_PATIENCE_SECS", 0.2)
    with pytest.raises(OSError, match=r"does not steer.*`allow_hosts` = \['\*'\]"):
        ports.hold(0, [])


def test_other_systems_stop_unless_everyone_is_allowed(monkeypatch):
    monkeypatch.setattr(steering, "sys", types.SimpleNamespace(platform="darwin"))
    with pytest.raises(OSError, match=r"this is darwin.*`allow_hosts` = \['\*'\]"):
        ports.hold(0, ["10.0.0.0/8"])
    assert ports.hold(0, ["*"]).number


@pytest.mark.parametrize("second", [[], ["*"]])
@pytest.mark.parametrize("first", [[], ["*"]])
def test_a_port_that_another_job_holds_is_an_error_at_once(first, second):
    port = ports.hold(0, first).number
    with pytest.raises(OSError, match=f"cannot listen on port {port}: Address already in use"):
        ports.hold(port, second)


def test_only_the_guarded_server_is_told_to_share_its_port():
    with ports.hold(0, []).starting_server():
        assert os.environ["TF_GRPC_REUSE_PORT"] == "true"
    assert "TF_GRPC_REUSE_PORT" not in os.environ


def test_strangers_stay_out_after_a_fork_and_while_python_shuts_down():
    script = """
import os, select, socket
from orbitlite._placement import ports

guard, server = ports.hold(0, []), ports._new_socket()
with guard.starting_server():
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    ports._listen(server, guard.number)

def reaches_server(source):
    ports.probe(("127.0.0.1", guard.number), 0.3, source)
    return bool(select.select([server], [], [], 0)[0])

if not os.fork():
    guard._listener.close()
    os._exit(0)
os.wait()
print(reaches_server("127.255.255.254"))
guard._closed = True
ports.probe(("127.0.0.1", guard.number), 1, "127.255.255.254")  # Ends the thread that accepts.
guard._listener.close()  # As Python does at exit, while gRPC's threads still serve.
print(reaches_server("127.255.255.254"), reaches_server("127.0.0.1"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert result.stdout.split() == [b"False", b"False", b"True"], result.stderr


@pytest.mark.parametrize(
    "host",
    ["", "10.0.0", "10.0.0.256", "10.0.0.0/33", "node:22", "*.corp", "a,b", "a b", "http://a", 7],
)
def test_a_bad_entry_of_allow_hosts_is_named(host):
    with pytest.raises(ValueError, match=rf"`allow_hosts\[1\]` is {re.escape(repr(host))}. Use an"):
        get_strategy(allow_hosts=["node-1.example.", host])


@pytest.mark.parametrize("allow_hosts", ["10.0.0.0/8", "*", True, {"a": 1}])
def test_allow_hosts_must_be_a_list(allow_hosts):
    with pytest.raises(ValueError, match="`allow_hosts` is .* Use a list"):
        get_strategy(allow_hosts=allow_hosts)
    with pytest.raises(ValueError, match="`allow_hosts` is .* Use a list"):
        create_mesh({"batch": 2}, allow_hosts=allow_hosts)


@pytest.mark.parametrize("runtime", [{}, {"mesh": {"batch": 2}}])
def test_the_config_key_reaches_the_guard(monkeypatch, tmp_path, runtime):
    cluster = Cluster({"worker": ["127.0.0.1:1", "127.0.0.2:1"]}, "worker", 0)
    monkeypatch.setattr(os, "environ", {**os.environ, "TF_CONFIG": cluster.to_tf_config()})
    monkeypatch.setattr(devices, "require_fresh_runtime", lambda purpose: None)
    monkeypatch.setattr(tf_private, "dtensor_has_started", lambda: False)
    monkeypatch.setattr(ports, "hold", mock.Mock(side_effect=NotImplementedError))
    override = {"runtime": {**runtime, "allow_hosts": ["10.0.0.0/16"]}}
    with pytest.raises(NotImplementedError):
        cli.run_experiment("digits", "train", tmp_path, params_override=override)
    assert {"127.0.0.2", "10.0.0.0/16"} <= set(ports.hold.call_args.args[1])
