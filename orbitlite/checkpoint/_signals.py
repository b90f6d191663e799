"""Turns SIGTERM, Ctrl-C and a terminal's hang-up into a request to save and exit."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from orbitlite._base import signal_count

_STATUS = 75  # EX_TEMPFAIL: try again later.
# Python runs a handler only between its own instructions, never inside a long TensorFlow loop.
_SECONDS_FOR_PYTHON = 0.5


class Preempted(SystemExit):
    """Raised on every worker after a signal asked the run to end, once the run is saved.

    It is a `SystemExit` with status 75, on which a scheduler can restart the job.

    Attributes:
        path: The checkpoint that the run resumes from.
    """

    def __init__(self, path: str | None = None) -> None:
        super().__init__(_STATUS)
        self.path = path


class Signals:
    """Records SIGTERM, SIGHUP or Ctrl-C, so that the loop can save. A second Ctrl-C aborts."""

    def __init__(self) -> None:
        self.received = False  # Whether a signal has come, and has not been handled yet.
        self._interrupted = self._is_watching = False
        self._earlier: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}
        self._answered = threading.Event()

    @contextlib.contextmanager
    def handling(self) -> Iterator[bool]:
        """A context that installs signal handlers. Yields False if nested or in another thread."""
        if self._earlier or threading.current_thread() is not threading.main_thread():
            yield False
            return
        self.received = self._interrupted = False
        self._answered.clear()
        _handling.append(self)
        try:
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._earlier[number] = signal.signal(number, self._handle)
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # A handler has another use.
                self._earlier[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._handle)
            with self._watching_for_second_interrupt():
                yield True
        finally:
            self.release()

    def release(self) -> None:
        if self._is_watching:
            signal.set_wakeup_fd(-1)
        for earlier, handler in self._earlier.items():
            signal.signal(earlier, signal.SIG_DFL if handler is None else handler)
        self._earlier, self._is_watching = {}, False
        if self in _handling:
            _handling.remove(self)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._interrupted:
            self._answered.set()
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.received = True
        if not self._is_watching:
            signal_count.increment()
        earlier = self._earlier.get(number)
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, frame)

    @contextlib.contextmanager
    def _watching_for_second_interrupt(self) -> Iterator[None]:
        reader, writer = socket.socketpair()
        with reader, writer:
            writer.setblocking(False)
            if (earlier := signal.set_wakeup_fd(writer.fileno())) != -1:
                signal.set_wakeup_fd(earlier)  # An event loop has it, as in a notebook.
                yield
                return
            watcher = threading.Thread(target=self._watch, args=(reader,), daemon=True)
            watcher.start()
            self._is_watching = True
            try:
                yield
            finally:
                signal.set_wakeup_fd(-1)
                self._answered.set()
                writer.shutdown(socket.SHUT_WR)
                watcher.join(_SECONDS_FOR_PYTHON)  # It may be stuck on a full stderr.

    def _watch(self, reader: socket.socket) -> None:
        """Reads each signal from the wakeup socket, even while the main thread is in TensorFlow."""
        interrupts = 0
        while reader.fileno() != -1 and (number := reader.recv(1)):
            if number[0] in self._earlier:
                signal_count.increment()
            if number[0] != signal.SIGINT:
                continue
            interrupts += 1
            if interrupts == 1:
                with contextlib.suppress(OSError):
                    os.write(2, b"\nSaving after this loop. Press Ctrl-C again to stop at once.\n")
            elif not self._answered.wait(_SECONDS_FOR_PYTHON):
                os._exit(128 + signal.SIGINT)


_handling: list[Signals] = []


def _release_in_child() -> None:
    """Resets signal handlers in a forked child, or a data loader would ignore `terminate`."""
    while _handling:
        _handling[-1].release()


os.register_at_fork(after_in_child=_release_in_child)
