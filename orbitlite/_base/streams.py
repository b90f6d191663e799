"""Keeps a closed, full or unread stdout or stderr from ending or stalling a run.

This module does not import TensorFlow.
"""

import atexit
import contextlib
import functools
import io
import os
import select
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

_WRITE_SECONDS = 0.5  # A write that takes longer goes on in the background.
_EXIT_SECONDS = 2.0
_MAX_BACKLOG_BYTES = 16 << 20
_CHUNK_BYTES = 64 << 10


@contextlib.contextmanager
def protected() -> Iterator[None]:
    """Inside this context, what Python writes to stdout or stderr neither raises nor blocks.

    It covers all threads, and may be nested. Unwritten text is kept, and goes out if the stream
    recovers. A stream that is still broken or behind when the context ends stays protected, so that
    Python's last flush does not change the exit status.
    """
    with contextlib.ExitStack() as stack:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream is not None and not stream.closed and (guard := _writer_for(stream)):
                stack.enter_context(guard.held())
        yield


@functools.cache
def _writer_for(stream: TextIO) -> "_NonBlockingWriter | None":
    buffer = getattr(stream, "buffer", None)
    file = getattr(buffer, "raw", buffer)  # Under `python -u` there is no buffer in between.
    return _NonBlockingWriter(stream, file) if isinstance(file, io.FileIO) else None


class _NonBlockingWriter:
    """Replaces `write` on the raw file under stdout or stderr with a non-blocking one.

    Replacing `sys.stdout` itself would miss code that already holds it, such as log handlers.
    """

    def __init__(self, stream: TextIO, file: io.FileIO) -> None:
        self._stream, self._file = stream, file
        self._holders = 0
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._finish)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._backlog = bytearray()
        self._writer: threading.Thread | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._holders += 1
            vars(self._file)["write"] = self._write
        try:
            yield
        finally:
            self._flush()
            with self._lock:
                self._holders -= 1
                if not self._holders and not self._backlog:
                    vars(self._file).pop("write", None)

    def _write(self, data: bytes) -> int:
        if not self._holders and not self._backlog:  # It has recovered since the context ended.
            return io.FileIO.write(self._file, data)
        with self._lock:
            if not self._backlog and self._has_room_for(data):
                with contextlib.suppress(OSError):
                    return os.write(self._file.fileno(), data)
            if len(self._backlog) < _MAX_BACKLOG_BYTES:
                self._backlog += data
            if self._writer is not None or sys.is_finalizing():
                return len(data)
            writer = threading.Thread(target=self._drain, name="orbitlite-output", daemon=True)
            try:
                writer.start()
            except RuntimeError:  # Python is exiting, or has no thread to spare.
                return len(data)
            self._writer = writer
        writer.join(_WRITE_SECONDS)
        return len(data)

    def _has_room_for(self, data: bytes) -> bool:
        """Whether `data` fits without blocking. A terminal may block though `select` says ready."""
        if len(data) > select.PIPE_BUF or self._file.isatty():
            return False
        try:
            return bool(select.select([], [self._file], [], 0)[1])
        except OSError:
            return False

    def _drain(self) -> None:
        """Writes the queued output on a thread. On an error it stops until the next `write`."""
        while True:
            with self._lock:
                if not (chunk := bytes(self._backlog[:_CHUNK_BYTES])):
                    self._writer = None
                    return
            try:
                count = os.write(self._file.fileno(), chunk)
            except BlockingIOError:
                select.select([], [self._file], [], _WRITE_SECONDS)
                continue
            except (OSError, ValueError):
                with self._lock:
                    self._writer = None
                return
            with self._lock:
                del self._backlog[:count]

    def _flush(self) -> None:
        with contextlib.suppress(ValueError):  # The program has closed it.
            self._stream.flush()

    def _finish(self) -> None:
        if self._backlog:
            self._flush()
        if writer := self._writer:
            writer.join(_EXIT_SECONDS)
