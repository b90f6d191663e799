"""Measures a run's throughput and time per phase, and warns of slow input and of stalls."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import TypeGuard

import tensorflow as tf
from absl import logging

from orbitlite._base.checks import check_positive
from orbitlite._base.timing import Phase, Stopwatch
from orbitlite._compat.patches import override_attributes
from orbitlite.reporting._reporter import Totals
from orbitlite.runner import HasDiagnostics

# Input is the bottleneck if it takes this share of so many seconds of waiting and stepping.
_STARVED_SHARE = 1 / 3
_WINDOW_SECONDS = 2.0

_ACTIVITIES: dict[Phase, str] = {
    "compiling": "tracing, compiling or tuning the step",
    "input": "waiting for a batch",
    "step": "inside the trainer, where it may be waiting for another worker",
    "evaluation": "inside the evaluator",
    "saving": "writing a checkpoint, or waiting for other workers to",
    "actions": "inside an action or a callback",
    "other": "writing logs and summaries, or waiting for another worker",
}


class StepTimer:
    """Measures how fast the variable `step`, usually the global step, advances.

    `last_iteration` and `last_time` are `step`'s value and `time.time()` at the last `start()`.
    """

    def __init__(self, step: tf.Variable) -> None:
        self.step = step
        self.start()

    def start(self) -> None:
        """Starts a new measurement from the current step and time."""
        self.last_iteration = self.step.numpy()
        self.last_time, self._started = time.time(), time.perf_counter()

    def steps_per_second(self, restart: bool = True) -> float:
        """Returns the rate since `start`. With `restart`, starts a new measurement."""
        steps = self.step.numpy() - self.last_iteration
        seconds = time.perf_counter() - self._started  # The wall clock may be set meanwhile.
        if restart:
            self.start()
        return float(steps / seconds) if seconds > 0 else 0.0


class Monitor:
    """Times the Controller's phases, and logs all stacks after a stall of `watchdog_secs`."""

    def __init__(self, watchdog_secs: float | None) -> None:
        check_positive("watchdog_secs", watchdog_secs, or_none="no watchdog")
        self._watch = Stopwatch()
        self._watchdog_secs = watchdog_secs
        self._is_running = False
        self._reported = dict(self._watch.seconds)
        self._window: tuple[float, float] | None = (0.0, 0.0)  # None after the warning.
        self.totals = Totals(self._watch.seconds)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Context manager that runs the phase timer and the watchdog. Nested uses share both."""
        if self._is_running:
            yield
            return
        is_over = threading.Event()
        self.record_progress()
        with contextlib.ExitStack() as stack:
            if self._watchdog_secs:
                args = self._watchdog_secs, is_over, threading.get_ident()
                watchdog = threading.Thread(None, self._run_watchdog, "watchdog", args, daemon=True)
                watchdog.start()
                stack.callback(watchdog.join, timeout=1)
                stack.callback(is_over.set)
            with override_attributes(self, _is_running=True), self._watch.running():
                yield

    def record_progress(self) -> None:
        """Resets the stall watchdog's timer. Called when a training loop or an evaluation ends."""
        self._progressed_at = time.monotonic()

    def measure(self, trainer: object, steps: int, steps_per_second: float) -> dict[str, float]:
        """Counts a loop. Returns its rates and phase times, if `trainer` has `diagnostics()`."""
        before, self._reported = self._reported, dict(self._watch.seconds)
        seconds = {name: max(total - before[name], 0.0) for name, total in self._reported.items()}
        self.totals.steps += max(steps, 0)
        if not has_diagnostics(trainer):
            return {}
        if not seconds["compiling"]:  # The first batches also wait for buffers to fill.
            self._warn_if_starved(seconds["input"], seconds["step"])

        values = dict(trainer.diagnostics())
        self.totals.examples += values.get("examples_per_step", 0) * steps
        for unit in ("examples", "flops"):
            if (count := values.pop(f"{unit}_per_step", None)) is not None:
                values[f"{unit}_per_second"] = count * steps_per_second
        return values | {f"seconds/{name}": value for name, value in seconds.items()}

    def _warn_if_starved(self, waiting: float, stepping: float) -> None:
        if self._window is None:
            return
        self._window = waiting, stepping = self._window[0] + waiting, self._window[1] + stepping
        if waiting + stepping < _WINDOW_SECONDS:
            return
        self._window, share = (0.0, 0.0), waiting / (waiting + stepping)
        if share >= _STARVED_SHARE:
            self._window = None
            logging.warning(
                "Input is the bottleneck: training waits for it %.0f%% of the time. Try "
                "`num_parallel_calls=tf.data.AUTOTUNE` in `map` and `interleave`, `batch` before "
                "`map`, `cache()` after costly steps, and `prefetch(tf.data.AUTOTUNE)` last. "
                "Replace Python generators by TensorFlow ops, or by an `ArraySource` if the data "
                "fits in memory.",
                100 * share,
            )

    def _run_watchdog(self, seconds: float, is_over: threading.Event, watched: int) -> None:
        """Until `is_over`, logs the run's phase and all stacks once for each stall of `seconds`."""
        reported, wait = None, seconds
        while not is_over.wait(min(wait, threading.TIMEOUT_MAX)):
            since = self._progressed_at
            wait = since + seconds - time.monotonic()
            if wait > 0:
                continue
            if since != reported:
                name = self._watch.phase()
                logging.error(
                    "No loop has finished in `watchdog_secs` = %g s. The run is in the phase `%s`: "
                    "%s.\n\n%s",
                    *(seconds, name, _ACTIVITIES[name], _stacks(watched)),
                )
            reported, wait = since, seconds


def has_diagnostics(trainer: object) -> TypeGuard[HasDiagnostics]:
    """Whether `trainer` has a `diagnostics` method. `isinstance` would take 20 times as long."""
    return callable(getattr(trainer, "diagnostics", None))


def _stacks(watched: int) -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return "\n".join(
        f"Thread {names.get(ident, ident)}, most recent call last:\n"
        + "".join(traceback.format_stack(frames[ident]))
        for ident in sorted(frames, key=lambda ident: ident != watched)
    )
