"""Runs a command as every task of a cluster on this machine.

    python -m orbitlite.launch --num_workers=2 -- python train.py

Each task gets its own TF_CONFIG, on free loopback ports. When one fails, all are ended.
"""

import argparse
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO

from orbitlite._base import streams
from orbitlite._placement.cluster import Cluster

__all__ = ["main"]

_POLL_SECONDS = 0.05
_OUTPUT_LOCK = threading.Lock()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `python -m orbitlite.launch`, a cluster on this machine, and returns its exit status.

    Args:
        argv: Options, `--` and the command; by default `sys.argv[1:]`. `--help` lists the options.
    """
    args = _parse(argv)
    sizes = {"worker": args.num_workers}
    if args.num_ps:
        sizes = {"chief": 1, **sizes, "ps": args.num_ps}

    restarts = 0
    with streams.protected(), _caught_signals() as signals:
        while True:
            try:
                status = _run_job(args.command, sizes, signals, args.grace_period)
            except (FileNotFoundError, PermissionError) as error:
                _say(f"Cannot run {args.command[0]!r}: {error.strerror}.")
                return 127
            if status == 0 or signals or restarts == args.max_restarts:
                return status
            restarts += 1
            _say(f"Restart {restarts} of {args.max_restarts}.")


class _Task:
    """One task of the local cluster: a process group whose output is prefixed with its name."""

    def __init__(self, command: Sequence[str], cluster: Cluster) -> None:
        self.name = f"{cluster.task_type} {cluster.task_id}"
        self.is_server = "ps" in cluster.jobs and cluster.task_type != "chief"
        self._process = subprocess.Popen(
            command,
            env={**os.environ, "TF_CONFIG": cluster.to_tf_config(), "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Otherwise Ctrl-C would arrive twice: from the terminal, and from the launcher.
            start_new_session=True,
        )
        pipes = (self._process.stdout, sys.stdout.buffer), (self._process.stderr, sys.stderr.buffer)
        self._relays = [threading.Thread(target=self._relay, args=p, daemon=True) for p in pipes]
        for relay in self._relays:
            relay.start()

    @property
    def status(self) -> int | None:
        """The exit status as a shell would give it, or None while the task runs."""
        code = self._process.poll()
        return code if code is None or code >= 0 else 128 - code

    def send(self, signal_number: int) -> None:
        # Where only zombies are left in the group, macOS raises a PermissionError.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal_number)

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self._process.wait()
        for relay in self._relays:
            relay.join(timeout=5)

    def _relay(self, source: IO[bytes], sink: IO[bytes]) -> None:
        with source:
            for line in source:
                # If the reader went away, keep draining, or the task would block on its output.
                with _OUTPUT_LOCK, contextlib.suppress(OSError):
                    sink.write(b"[%s] %s\n" % (self.name.encode(), line.removesuffix(b"\n")))
                    sink.flush()


def _run_job(
    command: Sequence[str], sizes: dict[str, int], signals: list[int], grace_period: float
) -> int:
    """Runs `command` as `sizes[job]` tasks per job, and returns the exit status once all ended."""
    ports = iter(_free_ports(sum(sizes.values())))
    jobs = {job: [f"localhost:{next(ports)}" for _ in range(size)] for job, size in sizes.items()}
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(contextlib.closing(_Task(command, Cluster(jobs, job, index))))
            for job, size in sizes.items()
            for index in range(size)
        ]
        status = _supervise(tasks, signals, grace_period)
        for task in tasks:
            task.send(signal.SIGTERM)
        deadline = time.monotonic() + grace_period
        while any(t.status is None for t in tasks) and time.monotonic() < deadline and not signals:
            time.sleep(_POLL_SECONDS)
        return status


def _supervise(tasks: list[_Task], signals: list[int], grace_period: float) -> int:
    """Forwards `signals` and returns the job's status, waiting at most `grace_period` after one."""
    # Servers never end by themselves, and must outlive a chief that saves on a signal.
    programs = [task for task in tasks if not task.is_server]
    forwarded, deadline = 0, float("inf")
    while True:
        for signal_number in signals[forwarded:]:
            forwarded += 1
            deadline = min(deadline, time.monotonic() + grace_period)
            for task in programs:
                task.send(signal_number)
        finished = all(task.status is not None for task in programs)
        failed = next((task for task in tasks if task.status), None)
        # After a signal, the first to exit does not cut short the others' saving.
        if failed and (finished or not forwarded):
            _say(f"{failed.name} exited with status {failed.status}. Ending the job.")
            return failed.status or 1
        if finished:
            return 0
        if time.monotonic() > deadline:
            _say(f"Tasks still run {grace_period:g} s after the signal. Killing them.")
            return 128 + signals[0]
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """A context that catches SIGINT, SIGTERM and SIGHUP, and appends them to the list it yields."""
    caught: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As `nohup` leaves SIGHUP.
                previous = signal.signal(number, lambda received, _: caught.append(received))
                stack.callback(signal.signal, number, previous)
        yield caught


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:  # Held together, so that they differ.
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def _say(message: str) -> None:
    with _OUTPUT_LOCK, contextlib.suppress(OSError):
        print(f"[launch] {message}", file=sys.stderr, flush=True)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    usage, layout = "%(prog)s [options] -- COMMAND ...", argparse.RawDescriptionHelpFormatter
    prog = "python -m orbitlite.launch"
    parser = argparse.ArgumentParser(prog, usage, description=__doc__, formatter_class=layout)
    for name, least, default, meaning in [
        ("--num_workers", 1, 2, "workers to start"),
        ("--num_ps", 0, 0, "parameter servers to start, and with them a chief"),
        ("--max_restarts", 0, 0, "how often to start a failed or preempted job again"),
        ("--grace_period", 0, 15, "seconds that tasks get to exit before they are killed"),
    ]:
        text, parse = f"{meaning} (default: {default})", functools.partial(_at_least, least)
        parser.add_argument(name, type=parse, default=default, metavar="N", help=text)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="what each task runs")
    return parser.parse_args(argv)


def _at_least(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"got {text!r}; use a whole number of {least} or more")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
