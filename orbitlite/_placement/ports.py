"""Reserves a task's port, and keeps unlisted hosts from the TensorFlow server that listens on it.

That server listens on all interfaces, and runs any graph that it is sent. So we listen on its port
first, and let it share the port. The kernel then hands it the connections of allowed hosts, and us
those of all others (*strangers*), which we reset. No data passes through Python.
"""

import contextlib
import enum
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from absl import logging

from orbitlite._placement import steering
from orbitlite._placement.hosts import EVERYONE, Address, AllowedHosts, parse_address

_REUSE_PORT = "TF_GRPC_REUSE_PORT"
_NUM_PROBES = 24  # A kernel that ignores our rule picks one of the two listeners at random.
_PATIENCE_SECS = 10.0  # For a probe's answer, and for the first look-up of the names.
_MIN_PAUSE_SECS, _MAX_PAUSE_SECS = 0.25, 8.0  # Between look-ups.
_MAX_LOGGED_ADDRESSES = 20


class PortState(enum.Enum):
    """The state of a cluster task's TCP port, judged by how it answers a new connection."""

    ABSENT = enum.auto()  # Nothing listens.
    SILENT = enum.auto()  # Something listens, but is too busy to answer.
    REFUSED = enum.auto()  # It resets the connection: this host is not allowed.
    STARTING = enum.auto()  # It closes the connection: this host is allowed.
    READY = enum.auto()  # It sends something, as gRPC does at once.


def probe(address: tuple[str, int], timeout: float, source: str | None = None) -> PortState:
    """Connects to `address`, from the IP `source` if given, and returns that port's state."""
    try:
        with socket.create_connection(address, timeout, (source, 0) if source else None) as link:
            with contextlib.suppress(TimeoutError):
                return PortState.READY if link.recv(1) else PortState.STARTING
            return PortState.SILENT
    except ConnectionResetError:
        return PortState.REFUSED
    except OSError:
        return PortState.ABSENT


def hold(port: int, hosts: Sequence[str]) -> "Port":
    """Reserves `port`, or any free one for 0, for a server that only `hosts` may reach."""
    held = Port() if EVERYONE in hosts else GuardedPort(hosts)
    try:
        held.listen(port)
    except BaseException:
        held.close()
        raise
    return held


class Port:
    """A TCP port open to all hosts. It answers `probe` until TensorFlow's server takes it over."""

    def __init__(self) -> None:
        self.number = 0  # Known once it listens.
        self.is_ready = False  # Whether a `probe` finds it `READY`, and not `STARTING`.
        self._closed = False
        self._listener = _new_socket()

    def listen(self, number: int) -> None:
        """Starts listening, or raises OSError if the port is in use."""
        self.number = _listen(self._listener, number)
        _in_background(self._keep_answering)

    def close(self) -> None:
        """Frees the port. Call it only if no server has started."""
        self._closed = True
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # On Linux, `close` does not end an `accept`.

    @contextlib.contextmanager
    def starting_server(self) -> Iterator[None]:
        """Context manager that frees the port, so that the block can start a server on it."""
        self.close()
        yield

    def _keep_answering(self) -> None:
        while not self._closed:
            try:
                connection, (source, *_) = self._listener.accept()
            except OSError:  # Closed, or out of descriptors.
                time.sleep(_MIN_PAUSE_SECS)
                continue
            with connection, contextlib.suppress(OSError):
                self._answer(connection, parse_address(source))

    def _answer(self, connection: socket.socket, source: Address) -> None:
        if self.is_ready:
            connection.send(b"\0")


class GuardedPort(Port):
    """A port that admits only loopback and some hosts. Any other host is a stranger.

    A stranger may be a restarted pod with a new address. So each refusal triggers a new DNS look-up
    of the hosts, and the stranger's next try gets in if one of them now has its address.
    """

    def __init__(self, hosts: Sequence[str]) -> None:
        super().__init__()
        self._hosts = AllowedHosts(hosts)
        self._strangers: set[Address] = set()  # Refused since the last look-up.
        self._logged: set[Address] = set()
        self._steering = threading.Lock()
        self._stranger_came, self._resolved = threading.Event(), threading.Event()

    def listen(self, number: int) -> None:
        """Starts listening. Raises OSError if the port is in use or cannot refuse other hosts."""
        _in_background(self._keep_resolving)
        self._resolved.wait(_PATIENCE_SECS)
        self._steer()  # With a rule attached, a socket cannot join another job's on this port.
        super().listen(number)
        with _new_socket() as stand_in:  # Tests the kernel while there is nothing to protect.
            stand_in.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            _listen(stand_in, self.number)
            if not self._refuses_strangers():
                raise _cannot_guard("its kernel does not steer connections by their source")

    def close(self) -> None:
        super().close()
        self._stranger_came.set()  # Ends `_keep_resolving`.

    @contextlib.contextmanager
    def starting_server(self) -> Iterator[None]:
        """Context manager in which to start TensorFlow's server on this port.

        The server shares the port with this listener, which refuses unlisted hosts until the
        process ends. On exit, raises OSError if such hosts could reach the server.
        """
        # If our listener closed, the server's would become the first, and get the strangers. Python
        # closes sockets as it shuts down, but not a bare descriptor.
        os.dup(self._listener.fileno())
        previous, os.environ[_REUSE_PORT] = os.environ.get(_REUSE_PORT), "true"
        try:
            yield
        finally:  # Child processes and later servers must not share ports by accident.
            del os.environ[_REUSE_PORT]
            if previous is not None:
                os.environ[_REUSE_PORT] = previous
        with _listeners_on(self.number) as listeners:
            # The kernel groups only sockets of one family and address.
            if len({each.getsockname() for each in listeners}) > 1 or not self._refuses_strangers():
                self._closed = True
                for listener in listeners:
                    with contextlib.suppress(OSError):
                        listener.shutdown(socket.SHUT_RDWR)
                raise _cannot_guard("TensorFlow's server did not join the guarded port")

    def _steer(self) -> None:
        try:
            with self._steering:  # Or an older rule could replace a newer one.
                steering.steer(self._listener, self._hosts.networks)
        except OSError as error:
            raise _cannot_guard(error.strerror) from None

    def _refuses_strangers(self) -> bool:
        address, stranger = ("127.0.0.1", self.number), str(steering.PROBE_ADDRESS)
        answers = (probe(address, _PATIENCE_SECS, stranger) for _ in range(_NUM_PROBES))
        return all(answer is PortState.REFUSED for answer in answers)

    def _answer(self, connection: socket.socket, source: Address) -> None:
        if source not in self._hosts:
            if len(self._strangers) < _MAX_LOGGED_ADDRESSES:
                self._strangers.add(source)
            self._stranger_came.set()
        elif source != steering.PROBE_ADDRESS:
            super()._answer(connection, source)
            return
        reset_on_close = struct.pack("ii", 1, 0)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset_on_close)

    def _keep_resolving(self) -> None:
        """Repeats the allowed hosts' DNS look-ups after a refused connection, or if one failed."""
        pause = _MIN_PAUSE_SECS
        while not self._closed:
            self._stranger_came.clear()
            strangers, self._strangers = self._strangers, set()
            if self._hosts.resolve():
                pause = _MIN_PAUSE_SECS
                try:
                    self._steer()
                except OSError as error:  # The old rule stays. At the start, `listen` raises.
                    logging.log_if(logging.ERROR, "%s", self._resolved.is_set(), error)
            self._resolved.set()
            for address in list(strangers):
                if address not in self._hosts:
                    self._log_refusal(address)
            time.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECS)
            if not self._hosts.unresolved:
                self._stranger_came.wait()

    def _log_refusal(self, address: Address) -> None:
        if address in self._logged or len(self._logged) == _MAX_LOGGED_ADDRESSES:
            return
        self._logged.add(address)
        message = (
            f"Port {self.number} refused a connection from {address}, which is no host of the "
            "cluster. If it belongs to this job, add it or its network to `allow_hosts`."
        )
        if names := self._hosts.unresolved:
            message += f" Names that have no address yet: {', '.join(names[:5])}."
        if len(self._logged) == _MAX_LOGGED_ADDRESSES:
            message += " Further refusals are not logged."
        logging.warning("%s", message)


def _cannot_guard(reason: str | None) -> OSError:
    return OSError(
        f"This system cannot keep other hosts away from TensorFlow's port: {reason}. Whoever "
        "reaches that port can run code as you. Behind a firewall, accept that with "
        f"`allow_hosts` = ['{EVERYONE}']. If addresses are too many, list their network there."
    )


def _in_background(task: Callable[[], None]) -> None:
    threading.Thread(target=task, name="orbitlite-port", daemon=True).start()


def _new_socket() -> socket.socket:
    """Returns the kind of socket that gRPC listens on: dual-stack if `::1` exists, else IPv4."""
    try:
        with socket.socket(socket.AF_INET6) as trial:
            trial.bind(("::1", 0))
    except OSError:
        return socket.socket(socket.AF_INET)
    dual_stack = socket.socket(socket.AF_INET6)
    dual_stack.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return dual_stack


def _listen(listener: socket.socket, port: int) -> int:
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", port))
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        raise OSError(
            f"This task cannot listen on port {port}: {error.strerror}. End the process that "
            "holds the port, or choose another."
        ) from None
    return listener.getsockname()[1]


@contextlib.contextmanager
def _listeners_on(port: int) -> Iterator[list[socket.socket]]:
    """Context manager that yields this process's listening sockets on `port`, gRPC's included."""
    with contextlib.ExitStack() as views:
        listeners = []
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # It is no socket, or has been closed since.
                # With this flag, Python leaves the descriptor's blocking mode as it is.
                view = socket.socket(type=socket.SOCK_NONBLOCK, fileno=descriptor)
                views.callback(view.detach)
                is_ip = view.family in (socket.AF_INET, socket.AF_INET6)
                is_listening = is_ip and view.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_listening and view.getsockname()[1] == port:
                    listeners.append(view)
        yield listeners
