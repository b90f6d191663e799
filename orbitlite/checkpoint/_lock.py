"""The lock that keeps a second training job out of a local run folder."""

import contextlib
import errno
import gc
import os
import socket
import weakref

from absl import logging

from orbitlite._base import files
from orbitlite._base.errors import CheckpointError

# The kernel's locks belong to a process, so they cannot tell two managers in one apart.
_held: "weakref.WeakValueDictionary[tuple[int, int], FolderLock]" = weakref.WeakValueDictionary()


class FolderLock:
    """A folder lock that ends with its process. Forks do not inherit it. No-op on object stores."""

    def __init__(self, directory: str) -> None:
        self._file = None
        if (folder := files.local_path(directory)) is None:
            return
        path = os.path.join(folder, ".lock")
        # This tells the folder from its copies, on any host, and ends the lock file's text.
        self.folder = f"in folder {os.stat(folder).st_ino}"
        if _is_another_folders(path, self.folder):
            os.unlink(path)
        if _is_held_here(path):
            gc.collect()  # Its manager may be out of reach, and only waiting to be collected.
        if _is_held_here(path):
            raise CheckpointError(
                f"Another CheckpointManager of this process is writing to {directory}. Call its "
                "`close()` first, or pass `read_only=True`."
            )
        file = open(path, "a+b", buffering=0)  # noqa: SIM115
        self._close = weakref.finalize(self, file.close)
        file.seek(0)
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            holder = file.read().decode(errors="replace").partition("\n")[0]
            self._close()
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise CheckpointError(
                    f"Another job ({holder}) is training in {directory}. End it, or choose another "
                    "folder. A job that only evaluates can pass `read_only=True`."
                ) from None
            logging.warning("%s cannot be locked (%s). Run one job at a time.", directory, error)
            return
        try:
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n{self.folder}".encode())
        except OSError:  # The disk is full. The next attempt must find the folder free.
            self._close()
            raise
        self._file = _identity(path)
        _held[self._file] = self

    def release(self) -> None:
        if self._file is not None:
            del _held[self._file]
            self._file = None
            self._close()


def _is_another_folders(path: str, folder: str) -> bool:
    if os.path.islink(path):
        return True
    with contextlib.suppress(FileNotFoundError):
        if os.stat(path).st_nlink > 1:
            holder = _held.get(_identity(path))  # To read its file would end its lock.
            text = holder.folder.encode() if holder else files.read(path)
            return not text.endswith(folder.encode())
    return False


def _is_held_here(path: str) -> bool:
    return os.path.exists(path) and _identity(path) in _held


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
