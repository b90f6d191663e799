"""The run's store of frozen weights, whose files are written once and shared by checkpoints."""

import hashlib
import os
from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base import files
from orbitlite.checkpoint import _format
from orbitlite.checkpoint._manifest import Fingerprints, bundle_of

# The fingerprint of each version of a local file that has been read. They are large, and few.
_fingerprints: dict[tuple[object, ...], dict[str, int]] = {}
# The bundles that a restore has found damaged. Neither a file's size nor its date need show that.
_damaged: set[str] = set()


def digest(value: tf.Tensor) -> str:
    """Returns the hash of a tensor's bytes, which shows whether a frozen weight has changed."""
    return hashlib.sha256(np.asarray(value).reshape(-1).view(np.uint8).data).hexdigest()[:32]


def sound_files(path: str, known: Fingerprints, bundle: str) -> Fingerprints:
    """Returns a frozen bundle's fingerprints if a new save can reuse it, and else nothing."""
    if not _format.is_shared(bundle) or _format.located(path, bundle) in _damaged:
        return {}
    marks = {name: mark for name, mark in known.items() if bundle_of(name) == bundle}
    return marks if are_sound(_format.run_of(path), marks) else {}


def are_sound(folder: str, marks: Fingerprints) -> bool:
    """Whether a folder's files match their fingerprints. Unchanged files are read only once."""
    return all(_is_sound(folder, name, mark) for name, mark in marks.items())


def note_damage(path: str, bundle: str) -> None:
    """Marks a frozen bundle of the checkpoint at `path` as damaged, so no save reuses it."""
    _damaged.add(_format.located(path, bundle))
    _fingerprints.clear()


def link_into(path: str, names: Iterable[str]) -> None:
    """Gives the checkpoint at `path` hard links to its files in the run's `frozen` folder.

    A copy of the checkpoint is then complete. Without hard links, only the run's folder has them.
    """
    shared = [name for name in names if _format.is_shared(name)]
    if not shared or files.local_path(path) is None:
        return
    if files.is_link(folder := os.path.join(path, _format.FROZEN)):
        files.remove(folder)
    files.make_folder(folder)
    if not all(files.hard_link(_format.located(path, n), os.path.join(path, n)) for n in shared):
        message = "%s takes no hard links. To move one checkpoint, use `orbitlite pack`."
        logging.log_first_n(logging.INFO, message, 1, os.path.dirname(path))
    files.sync(folder)


def _is_sound(folder: str, name: str, mark: dict[str, int]) -> bool:
    try:
        path = os.path.join(folder, name)
        if (local := files.local_path(path)) is None:  # An object store guards its own bytes.
            return tf.io.gfile.stat(path).length == mark["bytes"]
        if _format.fault_of_file(folder, name):
            return False
        status = os.stat(local)  # Not its ctime, which each new hard link changes.
        version = name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        if (found := _fingerprints.get(version)) is None:
            found = _fingerprints[version] = files.fingerprint(local)
        return found == mark
    except files.ERRORS:
        return False
