"""Turns failures to write TensorBoard summaries into clear errors."""

import contextlib
from collections.abc import Iterator

from orbitlite._base import files
from orbitlite._compat import tf_private


@contextlib.contextmanager
def writing(folder: object = None) -> Iterator[None]:
    """Context manager that raises a clear OSError if summaries cannot be written.

    Without `folder`, it converts only the errors that name a TensorBoard event file.
    """
    try:
        with tf_private.keeping_default_writer():
            yield
    except files.ERRORS as error:
        if folder is None and "events.out.tfevents." not in getattr(error, "message", ""):
            raise
        place, cause = f" to {folder}" if folder else "", files.reason(error).splitlines()[0]
        raise OSError(
            f"Cannot write summaries{place}: {cause}. Free some space or make the folder "
            "writable, and start again."
        ) from error
