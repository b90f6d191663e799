"""Runs contenders in processes of their own, and lets them take turns at a loop each.

Taking turns spreads a busy machine's noise evenly. Separate processes keep memory apart.
"""

import contextlib
import json
import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

import numpy as np

from benchmarks import memory
from orbitlite.launch import _free_ports

_DEADLINE_SECS = 300


class Runner:
    """One contender on one workload, in one process for each worker.

    Attributes:
        first_loop_secs: From building the model to the end of the first loop.
        loop_secs: The time of each later loop.
        peak_mib: The first process's peak resident memory after each loop.
        plan: The plan that orbitlite chose, if it did.
    """

    def __init__(self, contender: str, workload: str, replicas: int, workers: int) -> None:
        context = multiprocessing.get_context("spawn")
        addresses = [f"127.0.0.1:{port}" for port in _free_ports(workers)]
        self.first_loop_secs = 0.0
        self.loop_secs: list[float] = []
        self.peak_mib: list[float] = []
        self.plan = ""
        self._name = f"{contender} on {workload}"
        self._pipes, self._processes = [], []
        for index in range(workers):
            cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            ours, theirs = context.Pipe()
            arguments = (theirs, contender, workload, replicas, cluster if workers > 1 else None)
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()

    def wait(self) -> float:
        """Waits until every process has paused, and returns how long the slowest had worked."""
        if not all(pipe.poll(_DEADLINE_SECS) for pipe in self._pipes):
            raise TimeoutError(f"{self._name} did not finish a loop in {_DEADLINE_SECS} s.")
        reports = [pipe.recv() for pipe in self._pipes]
        _, peak_mib, self.plan = reports[0]
        self.peak_mib.append(peak_mib)
        return max(seconds for seconds, _, _ in reports)

    def turn(self) -> float:
        """Lets the contender run one loop, and returns the seconds that it took."""
        for pipe in self._pipes:
            pipe.send("go")
        return self.wait()

    @property
    def median(self) -> float:
        """The usual time of a loop."""
        return float(np.median(self.loop_secs))

    @property
    def spread(self) -> float:
        """The range of the middle half of the loops, as a share of the median."""
        return float(np.subtract(*np.percentile(self.loop_secs, [75, 25]))) / self.median

    def close(self) -> None:
        """Ends the processes."""
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(10)
            process.kill()


@contextlib.contextmanager
def race(
    contenders: Sequence[str],
    workload: str,
    *,
    replicas: int = 1,
    workers: int = 1,
    rounds: int = 10,
    min_secs: float = 30,
) -> Iterator[dict[str, Runner]]:
    """Gives each contender `rounds` turns, again and again until `min_secs` have passed."""
    with contextlib.ExitStack() as stack:
        runners = {
            name: stack.enter_context(contextlib.closing(Runner(name, workload, replicas, workers)))
            for name in contenders
        }
        for runner in runners.values():
            runner.wait()  # For its imports.
        for runner in runners.values():
            runner.first_loop_secs = runner.turn()
            runner.turn()  # Some trace again, once their variables exist.
        order, start = np.random.default_rng(0), time.monotonic()
        while time.monotonic() - start < min_secs:
            for _ in range(rounds):
                for name in order.permutation(list(runners)):
                    runners[name].loop_secs.append(runners[name].turn())
        yield runners


class _PlanListener(logging.Handler):
    plan = ""

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith("Plan: "):
            self.plan = message


def _serve(pipe: Connection, name: str, workload: str, replicas: int, cluster: dict | None) -> None:
    if cluster:
        os.environ["TF_CONFIG"] = json.dumps(cluster)
    # Orbit prints each loop, and TensorFlow's start-up is noisy. A traceback still gets through.
    sys.stderr = os.fdopen(os.dup(2), "w")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    logger, listener = logging.getLogger("absl"), _PlanListener()
    logger.setLevel(logging.INFO)
    logger.addHandler(listener)
    logger.propagate = False

    import orbitlite
    from benchmarks import contenders, workloads

    kind = "multi_worker_mirrored" if cluster else "mirrored" if replicas > 1 else "off"
    strategy = orbitlite.distribute.get_strategy(kind, num_cpus=replicas)
    start = time.perf_counter()

    def pause() -> None:
        nonlocal start
        pipe.send((time.perf_counter() - start, memory.peak_mib(), listener.plan))
        try:
            pipe.recv()
        except EOFError:
            sys.exit()
        start = time.perf_counter()

    workloads.WORKLOADS[workload].dataset()
    pause()
    (contenders.PEERS | contenders.OURS)[name](workloads.WORKLOADS[workload], strategy, pause)
