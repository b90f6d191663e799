"""Reads data that gives batches by index, in any order, with threads or processes if asked."""

import collections
import concurrent.futures
import functools
import math
import multiprocessing
import random
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from orbitlite._input.python_data import length_of

_LOAD_SECONDS = 1800


class LoaderOptions(NamedTuple):
    """Keras's settings for loading the batches of indexed data in parallel."""

    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10


class IndexedIterator(Iterator[object]):
    """One pass over data that gives batches by index, shuffled by `seed` unless it is endless."""

    def __init__(self, source: Any, seed: list[int] | None, loading: LoaderOptions | None) -> None:
        own = (name for name in LoaderOptions._fields if hasattr(source, name))  # Of a `PyDataset`.
        loading = loading or LoaderOptions(**{name: getattr(source, name) for name in own})
        self._length = length = length_of(source) or 0
        self._order: Sequence[int] = range(int(min(length, sys.maxsize)))
        if seed is not None and length < math.inf:
            self._order = np.random.default_rng(seed).permutation(int(length)).tolist()
        self._fetch = functools.partial(_fetched, source, loading)
        self._taken, self._batches = 0, self._fetch(self._order)

    def __next__(self) -> object:
        batch = next(self._batches)
        self._taken += 1
        return batch

    def get_state(self) -> dict[str, int | str]:
        return {"taken": self._taken, "of": str(self._length)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state["of"] != str(self._length):
            raise ValueError(f"it had {state['of']} batches, and now has {self._length}")
        self._taken, self._batches = state["taken"], self._fetch(self._order[state["taken"] :])


def _fetched(source: Any, loading: LoaderOptions, indices: Iterable[int]) -> Iterator[object]:
    pool: concurrent.futures.Executor
    if loading.use_multiprocessing and loading.workers:
        # Forked for each pass, so that the workers see what the source's hooks have changed.
        context, load = multiprocessing.get_context("fork"), _load_inherited
        pool = concurrent.futures.ProcessPoolExecutor(loading.workers, context, _inherit, (source,))
    elif loading.workers > 1:
        pool, load = concurrent.futures.ThreadPoolExecutor(loading.workers), source.__getitem__
    else:
        yield from (source[index] for index in indices)
        return
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    try:
        for index in indices:
            pending.append(pool.submit(load, index))
            if len(pending) > loading.max_queue_size:
                yield _result(pending.popleft())
        yield from map(_result, pending)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _result(loading: concurrent.futures.Future) -> object:
    if not concurrent.futures.wait([loading], _LOAD_SECONDS).done:
        raise TimeoutError(
            f"The data's `workers` loaded no batch in {_LOAD_SECONDS} s. A forked process must not "
            "use TensorFlow: set `use_multiprocessing` to False."
        )
    return loading.result()


_inherited: list[Any] = []  # In a worker process, its source.


def _inherit(source: Any) -> None:
    _inherited.append(source)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Else its KeyboardInterrupt reaches the parent.
    np.random.seed(random.getrandbits(32))  # Python reseeds at a fork. NumPy would repeat itself.


def _load_inherited(index: int) -> object:
    return _inherited[-1][index]
