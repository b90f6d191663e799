"""Starts real training processes quickly, by forking a server that has imported TensorFlow.

The server never starts TensorFlow's runtime, so each child sets up its own devices and cluster.
"""

import contextlib
import json
import multiprocessing
import os
import socket
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

PRELOAD = ["tensorflow", "keras", "tf_keras", "orbitlite.controller", "orbitlite._engine.trainer"]
_starting = threading.Lock()


class Worker:
    """A process that runs `function(send, *args)`, where `send(value)` reaches `receive`."""

    def __init__(self, function: Callable[..., None], args: tuple, tf_config: str) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # Killed ones leak.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_main, args=(function, theirs, tf_config, args))
        with _starting, theirs:
            self.process.start()

    def receive(self, timeout: float = 240) -> Any:
        """Returns the next value, or raises EOFError if the process has ended."""
        if not self._pipe.poll(timeout):
            raise TimeoutError(f"Process {self.process.pid} sent nothing in {timeout} s.")
        return self._pipe.recv()

    def close(self) -> None:
        """Kills the process."""
        self.process.kill()
        self.process.join()
        self._pipe.close()


@contextlib.contextmanager
def job(function: Callable[..., None], *args: Any, num_workers: int = 1) -> Iterator[list[Worker]]:
    """Starts the workers of one job on loopback, and kills those that are left afterwards."""
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(Worker(function, args, config)))
            for config in tf_configs(num_workers)
        ]


def tf_configs(num_workers: int) -> list[str]:
    """Returns each worker's `TF_CONFIG`, with free ports on loopback. A lone one's is empty."""
    if num_workers == 1:
        return [""]
    with contextlib.ExitStack() as held:  # A port that is still open cannot be handed out twice.
        ports = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(num_workers)
        ]
    cluster = {"worker": [f"localhost:{port}" for port in ports]}
    return [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        for index in range(num_workers)
    ]


def _main(function: Callable[..., None], pipe: Connection, tf_config: str, args: tuple) -> None:
    from orbitlite._base import seeds  # The parent may not want TensorFlow imported.

    seeds.draw = lambda: 0  # Separate jobs are compared bit for bit.
    os.environ["TF_CONFIG"] = tf_config
    function(pipe.send, *args)
    pipe.poll(600)  # A worker that left now could take the others' last exchange with it.
