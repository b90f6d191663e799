"""What guarding the workers' ports costs an all-reduce between two hosts. It needs root.

The hosts are network namespaces on one bridge. A guarded cluster and an open one take turns.
"""

import argparse
import contextlib
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np

from benchmarks import forked, namespaces, tables
from orbitlite._placement.cluster import Cluster

_ALLOW_HOSTS = {"guarded": None, "open": ["*"]}
_REPEATS_BY_KIB = {4: 100, 1024: 30, 32768: 3}


def _worker(send: Callable, host: namespaces.Host, kind: str, turns: Connection) -> None:
    import tensorflow as tf

    import orbitlite

    host.log_in()
    strategy = orbitlite.distribute.get_strategy(allow_hosts=_ALLOW_HOSTS[kind])
    values = {kib: tf.ones([kib * 256]) for kib in _REPEATS_BY_KIB}

    def add(value: tf.Tensor) -> tf.Tensor:
        return tf.distribute.get_replica_context().all_reduce("sum", tf.identity(value))[0]

    all_reduce = tf.function(lambda value: strategy.run(add, (value,)), autograph=False)
    while turns.poll(600):
        kib = turns.recv()
        if float(all_reduce(values[kib])) != 2:  # Also lines the workers up.
            raise RuntimeError("The workers did not add their values.")
        start = time.perf_counter()
        for _ in range(_REPEATS_BY_KIB[kib]):
            all_reduce(values[kib]).numpy()
        send((time.perf_counter() - start) / _REPEATS_BY_KIB[kib])


def _start(
    stack: contextlib.ExitStack, hosts: list[namespaces.Host], kind: str, port: int
) -> Callable[[int], float]:
    """Starts a cluster, and returns a function from a size in KiB to an all-reduce's seconds."""
    jobs = {"worker": [f"10.0.0.1:{port}", f"10.0.0.2:{port}"]}
    workers, pipes = [], []
    for index, host in enumerate(hosts):
        theirs, ours = map(stack.enter_context, multiprocessing.Pipe(duplex=False))
        config = Cluster(jobs, "worker", index).to_tf_config()
        workers.append(forked.Worker(_worker, (host, kind, theirs), config))
        stack.callback(workers[-1].close)
        pipes.append(ours)

    def turn(kib: int) -> float:
        for pipe in pipes:
            pipe.send(kib)
        return max(worker.receive() for worker in workers)

    return turn


def main() -> None:
    """Prints the median times, and the median ratio of turns that followed each other."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks ports", description=__doc__)
    parser.add_argument("--launches", type=int, default=3, help="fresh pairs of clusters")
    parser.add_argument("--rounds", type=int, default=8, help="turns of each, for each size")
    given = parser.parse_args()
    if min(given.launches, given.rounds) < 1:
        parser.error("--launches and --rounds must be 1 or more.")
    if reason := namespaces.unavailable():
        print(f"\nThe all-reduce between two hosts was not measured. {reason}")
        return

    secs = {kib: {kind: [] for kind in _ALLOW_HOSTS} for kib in _REPEATS_BY_KIB}
    order = np.random.default_rng(0)
    for _ in range(given.launches):
        with contextlib.ExitStack() as stack:
            hosts = stack.enter_context(namespaces.network(2))
            turns = {k: _start(stack, hosts, k, 2222 + i) for i, k in enumerate(_ALLOW_HOSTS)}
            for kib in secs:
                for turn in turns.values():
                    turn(kib)  # Traces, and warms up.
                for _ in range(given.rounds):
                    for kind in order.permutation(list(turns)):
                        secs[kib][kind].append(turns[kind](kib))
    rows = []
    for kib, by_kind in secs.items():
        ratios = np.divide(by_kind["guarded"], by_kind["open"])
        low, median, high = np.percentile(ratios, [25, 50, 75])
        times = [f"{1000 * np.median(each):.2f}" for each in by_kind.values()]
        rows.append([f"{kib:,} KiB", *times, f"{median:.2f}", f"{low:.2f} to {high:.2f}"])
    header = ["Tensor", "Guarded, ms", "Open, ms", "Ratio", "Its middle half"]
    tables.print_table("An all-reduce between two hosts", header, rows)


if __name__ == "__main__":
    main()
