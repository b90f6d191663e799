"""Joins a cluster: guards this task's port, and waits for the other tasks, with a deadline.

TensorFlow waits for an absent peer inside C++, where neither Ctrl-C nor Python can end it, and
does not say who is missing. So it is only asked to connect once everyone is known to be there.
"""

import concurrent.futures
import contextlib
import socket
import time
from collections.abc import Collection, Iterator, Sequence

from absl import logging

from orbitlite._placement import ports
from orbitlite._placement.cluster import Cluster, host_of, split_address
from orbitlite._placement.ports import PortState

_SECONDS_BETWEEN_TRIES = 0.1
_SECONDS_PER_TRY = 2.0
_SECONDS_BEFORE_NOTICE = 10.0


@contextlib.contextmanager
def joining(cluster: Cluster, allow_hosts: Sequence[str] | None, timeout: float) -> Iterator[None]:
    """Context manager that reserves this task's port and waits for its peers, up to `timeout` s.

    Start TensorFlow's server in the block. Only the cluster and `allow_hosts` can then reach it.
    """
    hosts = [*map(host_of, cluster.addresses), *_own_sources(cluster.address), *(allow_hosts or ())]
    port = ports.hold(split_address(cluster.address)[1], hosts)
    try:
        _wait_for_turn(cluster, port, timeout)
    except BaseException:
        port.close()
        raise
    with port.starting_server():
        yield


def wait_for(
    addresses: Sequence[str],
    timeout: float,
    wanted: Collection[PortState] = (PortState.SILENT, PortState.READY),
) -> None:
    """Returns when the port at each address is in a `wanted` state, or raises a TimeoutError."""
    start = time.monotonic()
    pending = dict.fromkeys(addresses, PortState.ABSENT)
    noticed = False
    with concurrent.futures.ThreadPoolExecutor(max_workers=32) as pool:
        while True:
            answers = zip(pending, pool.map(_probe, pending), strict=True)
            pending = {
                # A peer that gave up first is still described by what it answered before.
                address: pending[address] if answer is PortState.ABSENT else answer
                for address, answer in answers
                if answer not in wanted
            }
            if not pending:
                return
            waited = time.monotonic() - start
            if waited >= timeout:
                raise TimeoutError(
                    f"No answer from {', '.join(pending)} within {timeout:g} s."
                    f"{_causes(pending)} Expected peers: {', '.join(addresses)}. Start every "
                    "task, and check the addresses and firewalls. If tasks are slow to start, "
                    "raise `connect_timeout`."
                )
            if waited >= _SECONDS_BEFORE_NOTICE and not noticed:
                names = ", ".join(pending)
                logging.info("Waiting up to %g s for %s.%s", timeout, names, _causes(pending))
                noticed = True
            time.sleep(_SECONDS_BETWEEN_TRIES)


def _wait_for_turn(cluster: Cluster, port: ports.Port, timeout: float) -> None:
    """Blocks until this task may start its TensorFlow server.

    While TensorFlow waits for peers it holds the GIL, so `port` cannot admit or answer anybody.
    Hence each task first waits until all others admit it, and then reports that it is ready. The
    leader (the chief or worker 0) starts when all are ready, and the other workers after it.
    """
    leader = (cluster.jobs.get("chief") or cluster.jobs["worker"])[0]
    others = [address for address in cluster.addresses if address != cluster.address]
    if cluster.address == leader:
        wait_for(others, timeout, [PortState.READY])
    elif "ps" in cluster.jobs:
        # A server needs no peer to be there. But after a restart with a new address, those that
        # are must admit it before it serves: the chief takes a refused request for a lost task.
        wait_for(others, timeout, set(PortState) - {PortState.REFUSED})
    else:
        wait_for(others, timeout, [PortState.STARTING, PortState.READY])
        port.is_ready = True
        wait_for([leader], timeout, [PortState.READY])


def _probe(address: str) -> PortState:
    return ports.probe(split_address(address), _SECONDS_PER_TRY)


def _causes(answers: dict[str, PortState]) -> str:
    text = ""
    if refusing := [peer for peer, state in answers.items() if state is PortState.REFUSED]:
        text += (
            f" This host is refused by {', '.join(refusing)}, whose log has the address that it "
            "came from: add that address or its network to `allow_hosts`."
        )
    if starting := [peer for peer, state in answers.items() if state is PortState.STARTING]:
        text += f" The log of {', '.join(starting)} says what it is waiting for in turn."
    return text


def _own_sources(own_address: str) -> list[str]:
    """Returns the source IPs of connections to `own_address`, which differ for a secondary IP."""
    sources = []
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(split_address(own_address))  # Picks a route, and sends nothing.
            sources.append(route.getsockname()[0])
    return sources
