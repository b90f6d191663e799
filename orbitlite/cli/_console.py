"""The binary's console: logs without noise or credentials, and exit messages and statuses."""

import contextlib
import errno
import functools
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import TextIO

from absl import flags
from absl import logging as absl_logging

from orbitlite._base import streams
from orbitlite._base.redaction import redact
from orbitlite.cli._errors import UsageError

_CHATTY = re.compile(r"[/\\](tensorflow|tf_keras|keras)[/\\](python|src|dtensor)[/\\]")
# What TensorFlow logs whatever the level: a banner, notes made before it has read that level, and
# an error on every machine that has no NVIDIA driver, or no GPU.
_START_UP_NOISE = (
    rb"(?m)^WARNING: All log messages before.*\n"
    rb"|^I0000 .*\n"
    rb"|.*cuInit.*(\(303\)|CUDA_ERROR_NO_DEVICE).*\n"
    rb"(=== Source Location Trace.*\n(\S+:\d+\n)*\n)?"
)


@contextlib.contextmanager
def command(only_prints: bool) -> Iterator[None]:
    """A context that sets up logging, and turns user, disk and memory errors into one-line exits.

    A closed stdout ends a command that `only_prints`, such as `list`, but never a training run.
    """
    set_up_logging()
    try:
        with exit_on_closed_stdout() if only_prints else streams.protected():
            yield
    except (UsageError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if absl_logging.level_debug() or (cause := _outside_cause(error)) is None:
            raise
        sys.exit(f"Error: {cause} --verbosity=1 shows the traceback.")


@contextlib.contextmanager
def exit_on_closed_stdout() -> Iterator[None]:
    """A context that exits quietly with SIGPIPE's status if stdout is closed, as `cat` does."""
    try:
        yield
        print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For Python's last flush.
        sys.exit(128 + signal.SIGPIPE)


def set_up_logging() -> None:
    """Logs plain, redacted messages. Hides TensorFlow's and Keras's INFO unless `--verbosity=1`."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        _redact_writes(stream)
    # With this absl looks up `sys.stderr` for each line, and so prints above the progress bar.
    flags.FLAGS["logtostderr"].value = True
    if absl_logging.level_debug():
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Errors still show.
    handler = absl_logging.get_absl_handler()
    handler.setFormatter(_PlainFormatter())
    handler.addFilter(lambda r: r.levelno >= logging.WARNING or not _CHATTY.search(r.pathname))


def start_tensorflow() -> None:
    """Imports TensorFlow and lets it look for devices, without its start-up noise."""
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    quiet = not absl_logging.level_debug()
    # Under `absl.app.run` the import itself looks for devices.
    with _stderr_without(_START_UP_NOISE) if quiet else contextlib.nullcontext():
        import tensorflow as tf

        tf.config.list_physical_devices()
    if quiet:
        tf.get_logger().setLevel(logging.WARNING)
    tf.get_logger().propagate = False  # It has a handler of its own, which would double each line.


@functools.cache
def _redact_writes(stream: TextIO) -> None:
    """Redacts credentials in all that Python writes to `stream`, tracebacks included."""
    write = stream.write

    def write_redacted(text: str) -> int:
        write(redact(text) if isinstance(text, str) else text)
        return len(text)

    vars(stream)["write"] = write_redacted


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = redact(super().format(record))  # Before a progress bar's console wraps the line.
        return text if record.levelno < logging.WARNING else f"{record.levelname}: {text}"


@contextlib.contextmanager
def _stderr_without(noise: bytes) -> Iterator[None]:
    """A context that buffers stderr, C++'s too, and prints it without matches of the regex `noise`.

    A child process does the buffering, so that a crash of this process does not lose its message.
    """
    program = f"import re; open(1, 'wb', 0).write(re.sub({noise!r}, b'', open(0, 'rb').read()))"
    sys.stderr.flush()
    with open(os.dup(2), "wb") as stderr:
        read_end, write_end = os.pipe()
        holder = subprocess.Popen(
            [sys.executable, "-ISc", program], stdin=read_end, stdout=stderr, start_new_session=True
        )
        os.dup2(write_end, 2)
        os.close(read_end)
        os.close(write_end)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(stderr.fileno(), 2)
            with contextlib.suppress(subprocess.TimeoutExpired):  # A child may still hold the pipe.
                holder.wait(timeout=5)


def _outside_cause(error: Exception) -> str | None:
    """Describes a disk, network or out-of-memory error. Returns None for any other."""
    tf = sys.modules.get("tensorflow")  # Its errors come only once it is loaded.
    if tf and isinstance(error, tf.errors.ResourceExhaustedError):
        text = error.message.rpartition("}} ")[2].strip().partition("\n")[0]
    elif isinstance(error, OSError | MemoryError):
        text = str(error) or type(error).__name__
    else:
        return None
    text = text.rstrip(".") + "."
    if any(os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT)):
        return text if "Free some" in text else f"{text} Free some space, and start again."
    return text if isinstance(error, OSError) else f"{text} If memory ran out, use a smaller batch."
