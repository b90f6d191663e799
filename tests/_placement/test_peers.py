"""Waiting for peers, on loopback."""

import concurrent.futures
import contextlib
import socket
import time

import pytest

from orbitlite._placement import peers, ports
from orbitlite._placement.cluster import Cluster


@pytest.fixture(autouse=True)
def short_silences(monkeypatch):
    monkeypatch.setattr(peers, "_SECONDS_PER_TRY", 0.2)


def listen():
    server = socket.create_server(("127.0.0.1", 0))
    return server, f"127.0.0.1:{server.getsockname()[1]}"


def free_address():
    server, address = listen()
    server.close()
    return address


def join(cluster, allow_hosts=None, timeout=30):
    with peers.joining(cluster, allow_hosts, timeout):
        pass


def test_an_absent_peer_is_named_beside_the_expected_ones():
    server, present = listen()
    absent = free_address()
    message = f"No answer from {absent} within 0.2 s. Expected peers: {present}, {absent}"
    with server, pytest.raises(TimeoutError, match=message):
        peers.wait_for([present, absent], timeout=0.2)


@pytest.mark.parametrize("allow_hosts", [None, ["*"]])
def test_the_leader_waits_for_all_workers_and_starts_its_server_first(allow_hosts):
    addresses, started = [free_address() for _ in range(3)], []

    def work(index):
        with peers.joining(Cluster({"worker": addresses}, "worker", index), allow_hosts, 30):
            started.append(index)
            if index == 0:
                port = peers.split_address(addresses[0])[1]
                with ports._new_socket() as server:
                    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                    ports._listen(server, port)
                    server.settimeout(0.1)
                    deadline = time.monotonic() + 30
                    while len(started) < 3 and time.monotonic() < deadline:
                        with contextlib.suppress(OSError), server.accept()[0] as connection:
                            connection.send(b"hello")

    with concurrent.futures.ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, 0), pool.submit(work, 1)]
        peers.wait_for(addresses[:2], 30, [ports.PortState.STARTING])
        assert not started
        for worker in [*workers, pool.submit(work, 2)]:
            worker.result()
    assert started[0] == 0 and sorted(started) == [0, 1, 2]


@pytest.mark.parametrize("allow_hosts", [None, ["*"]])
def test_a_task_that_gives_up_frees_its_port(allow_hosts):
    own, absent = free_address(), free_address()
    with pytest.raises(TimeoutError):
        join(Cluster({"worker": [own, absent]}, "worker", 0), allow_hosts, timeout=0.01)
    socket.create_server(peers.split_address(own)).close()


def test_a_chief_waits_for_servers_that_have_started_but_do_not_serve_yet(monkeypatch):
    monkeypatch.setattr(peers, "_probe", lambda address: ports.PortState.STARTING)
    jobs = {job: [free_address()] for job in ("chief", "worker", "ps")}
    join(Cluster(jobs, "ps", 0))
    with pytest.raises(TimeoutError, match=jobs["ps"][0]):
        join(Cluster(jobs, "chief", 0), timeout=0.01)


def test_a_server_needs_no_peer_to_be_there_but_stops_if_one_refuses_it(monkeypatch):
    jobs = {job: [free_address()] for job in ("chief", "worker", "ps")}
    join(Cluster(jobs, "ps", 0))
    monkeypatch.setattr(peers, "_probe", lambda address: ports.PortState.REFUSED)
    with pytest.raises(TimeoutError, match=f"refused by {jobs['chief'][0]}.*`allow_hosts`"):
        join(Cluster(jobs, "worker", 0), timeout=0.01)
