"""Hosts on a private network, made of Linux namespaces. It needs root, iproute2 and util-linux.

Nothing here touches this machine's own network. The namespaces have no names: each lasts as long
as a child process that ends with this one, so none is left behind even after a kill.
"""

import concurrent.futures
import contextlib
import ctypes
import os
import pathlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_NOBODY = 65534
_PR_SET_KEEPCAPS, _CAPABILITY_VERSION_3, _CAP_DAC_READ_SEARCH = 8, 0x20080522, 2
_HOLD = """mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf &&
ip link set lo up && echo ready && exec cat"""


def unavailable() -> str | None:
    """Returns why namespaces cannot be made here, if they cannot."""
    if missing := [tool for tool in ("ip", "nsenter", "unshare") if not shutil.which(tool)]:
        return f"Network namespaces need {', '.join(missing)} (iproute2 and util-linux)."
    links = "ip link add bridge0 type bridge && ip link add port0 type veth peer name eth0"
    trial = subprocess.run(
        ["unshare", "--net", "--mount", "sh", "-c", links], capture_output=True, timeout=60
    )
    if trial.returncode:
        return f"Network namespaces cannot be made: {trial.stderr.decode().strip()}"
    return None


class Host:
    """Its own network interfaces and its own `/etc/hosts`. It can be sent to a child process."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (self._folder / "nsswitch.conf").write_text("hosts: files\n")
        self.set_names({})
        command = ["unshare", "--net", "--mount", "sh", "-c", _HOLD]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(command, cwd=self._folder, **pipes))
        stack.callback(holder.kill)
        if not holder.stdout.readline():
            raise OSError("A network namespace could not be set up.")
        self.pid = holder.pid

    def set_names(self, addresses: Mapping[str, str]) -> None:
        """Sets what each name resolves to on this host."""
        lines = [f"{ip} {name}\n" for name, ip in {"localhost": "127.0.0.1", **addresses}.items()]
        (self._folder / "hosts").write_text("".join(lines))

    def ip(self, *commands: str) -> None:
        """Runs commands of `ip` on this host."""
        command = ["nsenter", "--target", str(self.pid), "--net", "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(commands), text=True, check=True, timeout=60)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the function in a thread whose sockets, and whose own threads', are this host's."""
        with concurrent.futures.ThreadPoolExecutor(1, initializer=self._enter) as thread:
            return thread.submit(function, *args).result()

    def log_in(self) -> None:
        """Moves this process, which must have one thread, to the host as an unprivileged user.

        It keeps one capability, to read files, since Python may be installed in root's home.
        """
        self._enter("net")
        self._enter("mnt")
        _libc("prctl", _PR_SET_KEEPCAPS, 1, 0, 0, 0)
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
        header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
        effective = permitted = 1 << _CAP_DAC_READ_SEARCH
        _libc("capset", header, (ctypes.c_uint32 * 6)(effective, permitted))

    def _enter(self, kind: str = "net") -> None:
        with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
            _libc("setns", namespace.fileno(), 0)


@contextlib.contextmanager
def network(count: int) -> Iterator[list[Host]]:
    """Yields hosts on one bridge. Their `eth0` have 10.0.0.1 and fd00::1, then .2 and ::2, ..."""
    with contextlib.ExitStack() as stack:
        switch, *hosts = (Host(stack) for _ in range(1 + count))
        switch.ip("link add bridge0 up type bridge")
        for number, host in enumerate(hosts, 1):
            switch.ip(
                f"link add port{number} type veth peer name eth0 netns {host.pid}",
                f"link set port{number} master bridge0 up",
            )
            host.ip(
                f"address add 10.0.0.{number}/24 dev eth0",
                f"address add fd00::{number}/64 dev eth0 nodad",
                "link set eth0 up",
            )
        yield hosts


def _libc(name: str, *args: Any) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
