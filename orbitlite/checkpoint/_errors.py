"""The errors of checkpoints, and how one worker's error reaches the other workers."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.errors import CheckpointError
from orbitlite._placement.workers import Workers

_MAX_LISTED = 8
_READ_REMEDY = "Check that it is within reach and may be read, and start again."
_WRITE_REMEDY = (
    "Earlier checkpoints are intact. Free some space or make the folder writable. A job that only "
    "evaluates can pass `read_only=True`."
)
_OF_BAD_VALUES = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


class Damaged(CheckpointError):
    """A file of a checkpoint is missing or corrupt."""


class Gone(CheckpointError):
    """A checkpoint does not exist, perhaps because its training job removed it during the read."""


class Mismatch(CheckpointError, ValueError):
    """The files are intact, but do not fit the program's model, optimizer or orbitlite version."""


class CannotRead(CheckpointError, OSError):
    """The file system refuses a read. The checkpoint itself may be intact."""


class CannotWrite(CheckpointError, OSError):
    """A write failed because the disk is full, read-only or unreachable."""


class NonFiniteWeights(CheckpointError, FloatingPointError):
    """A save was refused because a variable holds NaN or an unexpected infinity."""


def listed(items: Sequence[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - _MAX_LISTED} more"] if len(items) > _MAX_LISTED else []
    return separator.join([*items[:_MAX_LISTED], *more])


@contextlib.contextmanager
def together(workers: Workers) -> Iterator[None]:
    """A context that raises one worker's CheckpointError on every worker. All must enter it."""
    own = None
    try:
        yield
    except CheckpointError as error:
        own = error
    reports = workers.exchange(own and [type(own).__name__, str(own)])
    if own is not None:
        raise own
    kinds = {kind.__name__: kind for kind in CheckpointError.__subclasses__()}
    for worker, report in enumerate(reports):
        if report is not None:
            raise kinds.get(report[0], CheckpointError)(f"On worker {worker}: {report[1]}")


@contextlib.contextmanager
def _accessing(kind: type[CheckpointError], verb: str, remedy: str, path: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except files.ERRORS as error:
        if files.local_path(path) is None:
            remedy += " Its files also need room in the folder that TMPDIR names."
        raise kind(f"Cannot {verb} {path}: {files.reason(error)}. {remedy}") from error


# Contexts that turn the file system's errors at a path into ours, with a remedy.
writing_to = functools.partial(_accessing, CannotWrite, "write to", _WRITE_REMEDY)
reading_from = functools.partial(_accessing, CannotRead, "read", _READ_REMEDY)


@contextlib.contextmanager
def restoring_state(path: str, owner: str) -> Iterator[None]:
    """A context that turns errors over a bad saved state into Mismatch, naming `owner`."""
    try:
        yield
    except CheckpointError:
        raise
    except (*_OF_BAD_VALUES, tf.errors.InvalidArgumentError) as error:
        cause = f"{type(error).__name__}: {error}"[:1000].rstrip(".")  # It may quote all the state.
        raise Mismatch(
            f"{owner} cannot go on from its state in {path}: {cause}. Run the program that saved "
            "it, or use a new folder."
        ) from error
