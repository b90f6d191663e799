"""Splits a run's wall time into phases. Code marks them with `phase`, and a `Stopwatch` sums them.

Without a running stopwatch, as when a Trainer is used by itself, nothing is counted.
"""

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from typing import Literal, get_args

Phase = Literal["compiling", "input", "step", "evaluation", "saving", "actions", "other"]

_running: contextvars.ContextVar["Stopwatch | None"] = contextvars.ContextVar("watch", default=None)


class Stopwatch:
    """Adds up a run's wall time by phase. Where phases nest, the innermost gets the time."""

    def __init__(self) -> None:
        # The totals up to the latest change of phase.
        self.seconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)
        self.is_starved: Callable[[], bool] | None = None  # See `set_starvation_probe`.
        self.current: Phase = "other"
        self._since = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context in which this thread's `phase` blocks add their time to this stopwatch."""
        token, self._since = _running.set(self), time.perf_counter()
        try:
            yield
        finally:
            self.switch("other")
            _running.reset(token)

    def switch(self, name: Phase) -> Phase:
        """Starts timing the phase `name`, and returns the phase that was being timed before."""
        now, ended = time.perf_counter(), self.current
        self.seconds[ended] += now - self._since
        self.current, self._since = name, now
        return ended

    def phase(self) -> Phase:
        """Names the activity being timed, or "input" while a graph waits for data. Thread-safe."""
        is_starved = self.is_starved
        return "input" if is_starved and is_starved() else self.current


class phase:  # A class, since a generator's context would cost three times as much.
    """Context manager that times its block as `name`. With `whole`, it ignores nested phases."""

    def __init__(self, name: Phase, *, whole: bool = False) -> None:
        self._name, self._is_whole = name, whole

    def __enter__(self) -> None:
        self._watch = _running.get()
        if self._watch:
            self._outer = self._watch.switch(self._name)
            self._token = _running.set(None) if self._is_whole else None

    def __exit__(self, *exception: object) -> None:
        if self._watch:
            self._watch.switch(self._outer)
            if self._token:
                _running.reset(self._token)


def count_as_input(seconds: float) -> None:
    """Reassigns `seconds` of the current phase to `input`, after a graph waited for data."""
    if watch := _running.get():
        watch.seconds[watch.current] -= seconds
        watch.seconds["input"] += seconds


def set_starvation_probe(is_starved: Callable[[], bool] | None) -> None:
    """Gives the running stopwatch a function that tells if a graph is waiting for input."""
    if watch := _running.get():
        watch.is_starved = is_starved
