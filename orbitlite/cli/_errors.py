"""Usage errors, and the exit status and message with which the binary ends after an error."""

import contextlib
import difflib
import errno
import os
import sys
from collections.abc import Iterable, Iterator

from absl import logging

_STATUS_OF_CTRL_C = 130
_STATUS_OF_SIGPIPE = 141


class UsageError(ValueError):
    """A wrong flag or setting. The binary prints its message without a traceback."""


@contextlib.contextmanager
def as_usage_error(*kinds: type[Exception], setting: str | None = None) -> Iterator[None]:
    """Turns errors of those `kinds` into UsageErrors, which name `setting` if it is given."""
    try:
        yield
    except kinds as error:
        raise UsageError(f"In `{setting}`: {error}" if setting else str(error)) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the nearest choice, or all of them if none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.75)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Use one of {', '.join(choices)}."


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Exits with one line for an error that is no fault of the code, such as a full disk."""
    try:
        yield
    except (UsageError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(_STATUS_OF_CTRL_C)
    except Exception as error:
        if logging.level_debug() or (cause := _outside_cause(error)) is None:
            raise
        sys.exit(f"Error: {cause} --verbosity=1 shows the traceback.")


@contextlib.contextmanager
def exit_on_closed_stdout() -> Iterator[None]:
    """Exits quietly with SIGPIPE's status if stdout is closed, as `cat` does."""
    try:
        yield
        print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For Python's last flush.
        sys.exit(_STATUS_OF_SIGPIPE)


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
