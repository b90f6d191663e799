"""The background thread that sends a tracker's metrics to its service, with retries."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from absl import logging

from orbitlite.reporting._failures import FailureLog, TrackerError
from orbitlite.reporting._outbox import Outbox, Row

Outcome: TypeAlias = Literal["finished", "failed", "interrupted"]

_OPEN_SECONDS = 10.0  # Long enough for a wrong setting to show before training.
_SILENCE_SECONDS = 20.0  # The end waits this long for an answer, and
_END_SECONDS = 600.0  # this long in all while answers keep coming.
_INTERRUPTED_SECONDS = 5.0  # After a signal, a kill is near.
_KNOWN_DOWN_SECONDS = 0.2  # Replaces each of those waits after one has timed out.
_RETRY_SECONDS = (0.1, 0.4, 1.5, 5.0, 15.0, 30.0)  # The last repeats.
_LAST_TRIES = 4  # Once the run has ended.
_TRIES_BEFORE_PROBING = 3
_MAX_BATCH_ROWS = 200
_MAX_BUFFERED_ROWS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Service:
    """A tracker's calls to its service, as a `Sender` uses them.

    Attributes:
        name: The tracker's name, for messages.
        open: Continues the run with the given id, or starts one, and returns its id.
        write: Sends one or more rows from the start of a list, and returns how many.
        close: Ends the run.
        conceal: Removes the tracker's secrets from a message.
        reopens: Whether a failed write may mean that the run has to be opened again.
        buffer_seconds: How long the client may hold a row that it has accepted, and lose it if it
            fails. Such rows stay in the outbox, and are sent again after a failure.
    """

    name: str
    open: Callable[[str | None], str]
    write: Callable[[Sequence[Row]], int]
    close: Callable[[Outcome], None]
    conceal: Callable[[str], str]
    reopens: bool
    buffer_seconds: float


class Sender:
    """Opens one run, sends its rows in order, and closes it, all on one background thread.

    Args:
        service: The tracker's calls.
        outbox: The rows, and the id of the run to continue.
        previous: The same tracker's last Sender. A tracker's calls never overlap, so this one
            starts when that has ended.
    """

    def __init__(self, service: Service, outbox: Outbox, previous: "Sender | None") -> None:
        self._service = service
        self._outboxes = [outbox]
        self._failures = FailureLog(service.conceal)
        self._changed = threading.Condition()
        # Shared with the caller's thread, under that lock.
        self._run_id: str | None = None
        self._outcome: Outcome | None = None
        self._has_news = False
        self._is_starting = True
        self._is_closing = False
        self._is_closed = False
        self._is_done = False
        self._is_down: bool = previous is not None and previous.is_down
        self._bad_setting: TrackerError | None = None
        self._answered_at = time.monotonic()
        # The thread's own.
        self._is_open = False
        self._failed_tries = 0
        self._probes = 0
        self._queue: collections.deque[Row] = collections.deque()
        self._buffered: dict[Row, float] = {}  # With the time at which each was accepted.
        self._refused: set[Row] = set()
        name = f"orbitlite-{service.name}-sender"
        self._thread = threading.Thread(target=self._run, args=(previous,), name=name, daemon=True)

    @property
    def is_down(self) -> bool:
        """Whether the last wait for the service timed out, and it has not answered since."""
        return self._is_down

    def start(self) -> None:
        """Starts the thread, and waits a little for its first try at opening the run.

        Raises:
            TrackerError: If opening the run fails because of a wrong setting.
        """
        seconds = _KNOWN_DOWN_SECONDS if self._is_down else _OPEN_SECONDS
        with self._changed:
            self._thread.start()
            is_slow = not self._changed.wait_for(lambda: not self._is_starting, seconds)
            self._is_starting = False
        if self._bad_setting:
            raise self._bad_setting
        if is_slow and not self._is_down:
            message = "%s has had no answer for %g s. Training starts, and its numbers are kept."
            logging.warning(message, self._service.name, seconds)

    def resume(self, outbox: Outbox) -> bool:
        """Cancels `finish` if the run of `outbox` is still open, and returns whether it was."""
        with self._changed:
            is_possible = self._outboxes == [outbox] and not (self._is_closing or self._bad_setting)
            if is_possible:
                self._outcome = None
            return is_possible

    def include(self, outbox: Outbox) -> None:
        """Sends the rows of `outbox` to the open run too, and stores later rows in it."""
        with self._changed:
            self._outboxes = [*(box for box in self._outboxes if box is not outbox), outbox]
            run_id = self._run_id
        if run_id is not None:
            outbox.set_run_id(run_id)
        self._wake()

    def add(self, row: Row) -> None:
        """Stores a row of metrics, and wakes the thread to send it."""
        self._outboxes[-1].add(row)
        self._wake()

    def finish(self, outcome: Outcome) -> None:
        """Asks the thread to send the remaining rows and close the run. The wait is bounded."""
        longest = _INTERRUPTED_SECONDS if outcome == "interrupted" else _END_SECONDS
        with self._changed:
            self._outcome, self._answered_at = outcome, time.monotonic()
            deadline = self._answered_at + longest
            self._changed.notify_all()
            while not self._is_done:
                silence = _KNOWN_DOWN_SECONDS if self._is_down else _SILENCE_SECONDS
                if (left := min(deadline, self._answered_at + silence) - time.monotonic()) <= 0:
                    break
                self._changed.wait(left)
            is_done, self._is_down = self._is_done, not self._is_closed
        if is_done:
            self.join()
        self._report_what_is_left()

    def join(self) -> None:
        """Returns when the thread has ended."""
        self._thread.join()

    def _wake(self) -> None:
        with self._changed:
            self._has_news = True
            self._changed.notify_all()

    def _report_what_is_left(self) -> None:
        name = self._service.name
        for outbox in filter(len, self._outboxes):
            fate = (
                f"They are kept in {outbox.folder}. Run the same command again to send them."
                if outbox.folder
                else "The run has no folder to keep them in, so they end with this process."
            )
            message = "%s has not delivered the numbers of some loops or evaluations (%d). %s"
            logging.warning(message, name, len(outbox), fate)
        if not self._is_closed and not any(self._outboxes):
            logging.warning("%s could not mark its run as ended.", name)

    # The rest runs on the thread.

    def _run(self, previous: "Sender | None") -> None:
        try:
            if previous is not None:
                previous.join()
            while not self._bad_setting:
                if self._outcome is None:
                    self._pause(has_failed=not self._try_to_send())
                    continue
                self._send_the_rest()
                with self._changed:
                    outcome, self._is_closing = self._outcome, self._outcome is not None
                if outcome is not None:
                    self._close(outcome)
                    return
        finally:
            with self._changed:
                self._is_done = True
                self._changed.notify_all()

    def _pause(self, has_failed: bool) -> None:
        """Waits for more rows, or after a failure for the next try. The run's end cuts it short."""
        with self._changed:
            self._is_starting = False
            self._changed.notify_all()
            if has_failed:
                seconds = _RETRY_SECONDS[min(self._failed_tries, len(_RETRY_SECONDS)) - 1]
                self._changed.wait_for(lambda: self._outcome or self._bad_setting, seconds)
            else:
                self._changed.wait_for(lambda: self._outcome or self._has_news)
            self._has_news = False

    def _send_the_rest(self) -> None:
        self._failed_tries = 0
        while not self._try_to_send() and self._failed_tries < _LAST_TRIES:
            time.sleep(_RETRY_SECONDS[self._failed_tries - 1])
        for row in [row for row in self._rows() if row in self._refused]:
            if self._open():  # The row may only have been unlucky.
                self._write([row])

    def _close(self, outcome: Outcome) -> None:
        if self._is_open or (self._run_id is not None and self._open()):
            try:
                self._service.close(outcome)
            except BaseException as error:
                self._failures.add(f"{self._service.name} cannot close its run.", error)
            else:
                self._is_closed = True
                self._confirm(list(self._buffered))
        for outbox in self._outboxes:
            outbox.compact()

    def _try_to_send(self) -> bool:
        """Opens the run if needed, and sends all rows. Returns False at the first failure."""
        if not self._open():
            self._failed_tries += 1
            return False
        while self._queue or self._fill_queue():
            size = 1 if self._failed_tries else min(len(self._queue), _MAX_BATCH_ROWS)
            count = self._write([self._queue[index] for index in range(size)])
            if not count and not self._probe():
                self._failed_tries += 1
                return False
            self._failed_tries = self._probes = 0
            for _ in range(count):
                self._queue.popleft()
        return True

    def _probe(self) -> bool:
        """Tells an outage from rows that are always refused, by trying each later row in turn.

        If one is taken, those before it get one more try, and are set aside if that fails.
        """
        if self._failed_tries + 1 < _TRIES_BEFORE_PROBING:
            return False
        self._fill_queue()
        if len(rows := list(self._queue)) < 2:
            return False
        index = self._probes = self._probes % (len(rows) - 1) + 1
        if not (self._open() and self._write([rows[index]])):
            return False
        for row in rows[:index]:
            if not (self._open() and self._write([row])):
                self._refused.add(row)
        self._queue.clear()
        return self._open()

    def _open(self) -> bool:
        """Opens the run unless it is open, and returns whether it is."""
        if self._is_open:
            return True
        try:
            run_id = self._service.open(self._run_id or self._outboxes[0].run_id)
        except BaseException as error:  # Even `sys.exit` would end only this thread.
            with self._changed:
                if self._is_starting and isinstance(error, TrackerError):
                    self._bad_setting = error
                    return False
            self._failures.add(f"{self._service.name} cannot open its run, and will retry.", error)
            return False
        with self._changed:
            self._is_open, self._run_id, outboxes = True, run_id, self._outboxes
        for outbox in outboxes:
            outbox.set_run_id(run_id)
        with self._changed:
            self._is_starting = self._is_down = False
            self._changed.notify_all()
        return True

    def _write(self, rows: Sequence[Row]) -> int:
        """Returns how many of the rows the service took."""
        try:
            count = self._service.write(rows)
        except BaseException as error:
            self._failures.add(f"{self._service.name} cannot send, and will retry.", error)
            self._is_open = not self._service.reopens
            self._queue.extendleft(reversed(self._buffered))
            self._buffered.clear()
            return 0
        with self._changed:
            self._answered_at, self._is_down = time.monotonic(), False
        now = self._answered_at
        self._buffered.update(dict.fromkeys(rows[:count], now))
        old = sum(now - then >= self._service.buffer_seconds for then in self._buffered.values())
        self._confirm(list(self._buffered)[: max(old, len(self._buffered) - _MAX_BUFFERED_ROWS)])
        return count

    def _confirm(self, rows: Sequence[Row]) -> None:
        for row in rows:
            del self._buffered[row]
        for outbox in self._outboxes:
            outbox.remove(rows)

    def _fill_queue(self) -> bool:
        waiting = (row for row in self._rows() if row not in self._buffered)
        self._queue = collections.deque(row for row in waiting if row not in self._refused)
        return bool(self._queue)

    def _rows(self) -> list[Row]:
        return [row for outbox in self._outboxes for row in outbox.rows()]
