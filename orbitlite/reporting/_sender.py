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
# A sender passes these in order, unless a wrong setting ends it while it is starting.
_Stage: TypeAlias = Literal["starting", "sending", "closing", "closed"] | TrackerError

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


@dataclasses.dataclass(eq=False, kw_only=True)
class Sender:
    """A thread that opens a tracking service's run, sends rows of metrics in order, and closes it.

    Attributes:
        open: Continues the run with the given id, or starts one, and returns its id.
        write: Sends one or more rows from the start of a list, and returns how many.
        reopens: Whether a failed write may mean that the run has to be opened again.
        buffer_seconds: How long the client may hold a row that it has accepted, and lose it if it
            fails. Such rows stay in the outbox, and are sent again after a failure.
        is_down: Whether the last wait for the service timed out, and it has not answered since.
    """

    name: str
    open: Callable[[str | None], str]
    write: Callable[[Sequence[Row]], int]
    close: Callable[[Outcome], None]
    failures: FailureLog
    reopens: bool
    buffer_seconds: float
    outboxes: list[Outbox]
    is_down: bool = False

    def __post_init__(self) -> None:
        self._answered_at = time.monotonic()
        self._has_news = threading.Event()
        self._has_ended = threading.Event()
        self._changed = threading.Condition()
        # Shared with the caller's thread, under that lock.
        self._stage: _Stage = "starting"
        self._run_id: str | None = None
        self._outcome: Outcome | None = None
        # The thread's own.
        self._is_open = False
        self._failed_tries = self._probes = 0
        self._queue: collections.deque[Row] = collections.deque()
        self._buffered: dict[Row, float] = {}  # With the time at which each was accepted.
        self._refused: set[Row] = set()

    def start(self, previous: "Sender | None") -> None:
        """Starts the thread, and waits up to 10 s for it to open the tracking service's run.

        The thread first joins the `previous` sender's, so that a tracker's calls never overlap.
        Raises TrackerError if opening fails because of a wrong setting.
        """
        self.is_down = previous is not None and previous.is_down
        seconds = _KNOWN_DOWN_SECONDS if self.is_down else _OPEN_SECONDS
        name = f"orbitlite-{self.name}-sender"
        self.thread = threading.Thread(target=self._run, args=(previous,), name=name, daemon=True)
        with self._changed:
            self.thread.start()
            self._changed.wait_for(lambda: self._stage != "starting", seconds)
        if self._end_start("sending") and not self.is_down:
            message = "%s has had no answer for %g s. Training starts, and its numbers are kept."
            logging.warning(message, self.name, seconds)
        if isinstance(self._stage, TrackerError):
            raise self._stage

    def resume(self, outbox: Outbox) -> bool:
        """Cancels a timed-out `finish`, if still sending only from `outbox`. Returns True if so."""
        with self._changed:
            is_possible = self.outboxes == [outbox] and self._stage in ("starting", "sending")
            if is_possible:
                self._outcome = None
            return is_possible

    def include(self, outbox: Outbox) -> None:
        """Sends the metrics queued in `outbox` to the open run too, and queues new ones there."""
        with self._changed:
            self.outboxes = [*(box for box in self.outboxes if box is not outbox), outbox]
            run_id = self._run_id
        if run_id is not None:
            outbox.set_run_id(run_id)
        self._has_news.set()

    def add(self, row: Row) -> None:
        self.outboxes[-1].add(row)
        self._has_news.set()

    def finish(self, outcome: Outcome) -> None:
        """Tells the thread to send all queued metrics and close the run. Warns on a timeout."""
        longest = _INTERRUPTED_SECONDS if outcome == "interrupted" else _END_SECONDS
        with self._changed:
            self._outcome, self._answered_at = outcome, time.monotonic()
            deadline = self._answered_at + longest
            self._changed.notify_all()
        self._has_news.set()
        while True:
            silence = _KNOWN_DOWN_SECONDS if self.is_down else _SILENCE_SECONDS
            if (left := min(deadline, self._answered_at + silence) - time.monotonic()) <= 0:
                break
            if self._has_ended.wait(left):
                self.thread.join()
                break
        self.is_down = self._stage != "closed"
        for outbox in filter(len, self.outboxes):
            fate = (
                f"They are kept in {outbox.folder}. Run the same command again to send them."
                if outbox.folder
                else "The run has no folder to keep them in, so they end with this process."
            )
            message = "%s has not delivered the numbers of some loops or evaluations (%d). %s"
            logging.warning(message, self.name, len(outbox), fate)
        if self._stage != "closed" and not any(self.outboxes):
            logging.warning("%s could not mark its run as ended.", self.name)

    def _end_start(self, stage: _Stage) -> bool:
        """Sets this sender's stage if it is still "starting", and returns whether it was."""
        with self._changed:
            if is_first := self._stage == "starting":
                self._stage = stage
                self._changed.notify_all()
            return is_first

    # The rest runs on the thread.

    def _run(self, previous: "Sender | None") -> None:
        try:
            if previous is not None:
                previous.thread.join()
            while not isinstance(self._stage, TrackerError):
                if self._outcome is not None:
                    self._send_the_rest()
                    with self._changed:
                        if (outcome := self._outcome) is None:  # It was resumed meanwhile.
                            continue
                        self._stage = "closing"
                    self._close(outcome)
                    return
                if self._try_to_send():
                    self._has_news.wait()
                    self._has_news.clear()
                elif self._stage == "sending":
                    seconds = _RETRY_SECONDS[min(self._failed_tries, len(_RETRY_SECONDS)) - 1]
                    with self._changed:
                        self._changed.wait_for(lambda: self._outcome, seconds)
        finally:
            self._has_ended.set()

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
                self.close(outcome)
            except BaseException as error:
                self.failures.add(f"{self.name} cannot close its run.", error)
            else:
                self._stage = "closed"
                self._confirm(list(self._buffered))
        for outbox in self.outboxes:
            outbox.compact()

    def _try_to_send(self) -> bool:
        """Opens the run if it is closed, and sends all queued metrics. False means a failure."""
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
        """After repeated failures, sends a later row of metrics to tell outage from rejection.

        Returns True if the service is up. Earlier rows are then retried once, and else set aside.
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
        if self._is_open:
            return True
        try:
            run_id = self.open(self._run_id or self.outboxes[0].run_id)
        except BaseException as error:  # Even `sys.exit` would end only this thread.
            if not (isinstance(error, TrackerError) and self._end_start(error)):
                self.failures.add(f"{self.name} cannot open its run, and will retry.", error)
                self._end_start("sending")
            return False
        with self._changed:
            self._is_open, self._run_id, outboxes = True, run_id, self.outboxes
        for outbox in outboxes:
            outbox.set_run_id(run_id)
        self.is_down = False
        self._end_start("sending")
        return True

    def _write(self, rows: Sequence[Row]) -> int:
        """Sends rows of metrics, and returns how many the service accepted: 0 after an error."""
        try:
            count = self.write(rows)
        except BaseException as error:
            self.failures.add(f"{self.name} cannot send, and will retry.", error)
            self._is_open = not self.reopens
            self._queue.extendleft(reversed(self._buffered))
            self._buffered.clear()
            return 0
        now = self._answered_at = time.monotonic()
        self.is_down = False
        self._buffered.update(dict.fromkeys(rows[:count], now))
        old = sum(now - then >= self.buffer_seconds for then in self._buffered.values())
        self._confirm(list(self._buffered)[: max(old, len(self._buffered) - _MAX_BUFFERED_ROWS)])
        return count

    def _confirm(self, rows: Sequence[Row]) -> None:
        for row in rows:
            del self._buffered[row]
        for outbox in self.outboxes:
            outbox.remove(rows)

    def _fill_queue(self) -> bool:
        waiting = (row for row in self._rows() if row not in self._buffered)
        self._queue = collections.deque(row for row in waiting if row not in self._refused)
        return bool(self._queue)

    def _rows(self) -> list[Row]:
        return [row for outbox in self.outboxes for row in outbox.rows()]
