"""Calls a reporter on a thread of its own, so that it can neither stall nor end the run."""

import collections
import threading
import time

from absl import logging

from orbitlite.checkpoint._errors import CannotWrite
from orbitlite.reporting._failures import FailureLog
from orbitlite.reporting._log_lines import ClosingLine, LogLines
from orbitlite.reporting._progress import ProgressBar
from orbitlite.reporting._reporter import Reporter

# The loop waits this long for a reporter in all, plus a little for each event. So a quick reporter
# handles each event before the run moves on, and a slow one costs next to nothing.
_CREDIT_SECONDS = 1.0
_CREDIT_PER_EVENT = 0.02
_MAX_EVENTS = 10_000
# These need no thread: they only print, which cannot block in a run. A subclass may do more.
_PRINTERS = (ClosingLine, LogLines, ProgressBar)


class Relay:
    """Passes events to one reporter in order, on a thread. Logs the reporter's errors."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._name = type(reporter).__name__
        self._failures = FailureLog()
        self._changed = threading.Condition()
        self._events: collections.deque[tuple[str, tuple[object, ...]]] = collections.deque()
        self._thread: threading.Thread | None = None
        self._credit = _CREDIT_SECONDS
        self._is_behind = False
        self._is_ending = False
        self._is_stuck = False  # Whether `finish` gave up on the call that is under way.
        self._has_dropped = False
        self._has_trained = False
        self._bad_setting: CannotWrite | None = None

    def send(self, event: str, *arguments: object) -> None:
        """Queues a call of the reporter's method `event`, and waits briefly for it.

        Before any training, re-raises a reporter's CannotWrite, so that a bad path stops the job.
        """
        self._has_trained |= event == "trained"
        if type(self._reporter) in _PRINTERS:
            self._call(event, arguments, Exception)
            return
        with self._changed:
            method = getattr(self._reporter, event, None)
            if method and getattr(method, "__func__", None) is not getattr(Reporter, event):
                self._enqueue(event, arguments)
            if event != "measured":  # `trained` follows at once, and one wait does for both.
                self._wait_on_credit()
            error, self._bad_setting = self._bad_setting, None
        if error and not self._has_trained:
            raise error

    def finish(self, deadline: float) -> None:
        """Ends the thread once idle. At the monotonic time `deadline`, warns and stops waiting."""
        with self._changed:
            self._is_ending, thread = True, self._thread
            self._changed.notify_all()
        if thread is None or self._is_stuck:
            return
        thread.join(max(deadline - time.monotonic(), _CREDIT_PER_EVENT))
        with self._changed:
            self._is_stuck = bool(left := len(self._events))
        if left:
            fate = "It gets them if it catches up before this process ends."
            message = "The reporter %s has yet to handle %d events. %s"
            logging.warning(message, self._name, left, fate)

    def _enqueue(self, event: str, arguments: tuple[object, ...]) -> None:
        if len(self._events) >= _MAX_EVENTS:
            if not self._has_dropped:
                message = "The reporter %s is %d events behind. It misses more until it catches up."
                logging.warning(message, self._name, _MAX_EVENTS)
            self._has_dropped = True
            return
        self._events.append((event, arguments))
        self._is_ending = False
        if self._thread is None:
            name = f"orbitlite-{self._name}"
            self._thread = threading.Thread(target=self._run, name=name, daemon=True)
            self._thread.start()
        self._changed.notify_all()

    def _wait_on_credit(self) -> None:
        self._credit = min(self._credit + _CREDIT_PER_EVENT, _CREDIT_SECONDS)
        if not self._is_behind:
            start = time.monotonic()
            self._is_behind = not self._changed.wait_for(lambda: not self._events, self._credit)
            self._credit = max(self._credit - (time.monotonic() - start), 0.0)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._events or self._is_ending)
                if not self._events:
                    self._thread = None
                    return
                event, arguments = self._events[0]
            self._call(event, arguments, BaseException)  # `sys.exit` would end only this thread.
            with self._changed:
                self._events.popleft()
                self._is_stuck = False
                if not self._events:
                    self._is_behind = False
                    self._changed.notify_all()

    def _call(self, event: str, arguments: tuple[object, ...], errors: type[BaseException]) -> None:
        try:
            getattr(self._reporter, event)(*arguments)
        except errors as error:
            if isinstance(error, CannotWrite) and event in ("rewound", "training"):
                self._bad_setting = error
            self._failures.add(f"The reporter {self._name} failed in `{event}`.", error)
