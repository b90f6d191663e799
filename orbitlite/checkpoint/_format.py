"""One checkpoint on disk, and its commit protocol. See docs/checkpoint-format.md.

A checkpoint is a folder, and it exists from the moment that its manifest does. While it is being
written or removed it has a marker instead, which tells a killed job's leftovers from damage. Only
files with the names that a save gives are ever removed, and none in a folder that is a link.
"""

import contextlib
import json
import os
import re
import stat
import zlib
from collections.abc import Container, Iterable

import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.types import Json
from orbitlite.checkpoint import _migrate
from orbitlite.checkpoint._errors import Damaged, Gone, Mismatch, reading_from
from orbitlite.checkpoint._manifest import BUNDLE, FORMAT, SUFFIX, Manifest
from orbitlite.checkpoint._schema import Malformed

MANIFEST = "manifest.json"
MARKER = "unfinished"
POINTER = "checkpoint"  # For TensorFlow's tools. A restore never reads it.
# Beside a run's checkpoints: the files that several of them share, and those that are out of use.
FROZEN = "frozen"
ASIDE = "set-aside"
# A bundle's files and a worker's receipt, also under their temporary names.
_OF_A_SAVE = re.compile(rf"{BUNDLE}(-\d+)?({SUFFIX}|\.json)(\.tempstate\d+|\.partial)?")
_MAX_MANIFEST_BYTES = 1 << 30


def is_shared(name: str) -> bool:
    """Whether a file or a bundle in a manifest is among the run's shared frozen weights."""
    return name.startswith(f"{FROZEN}/")


def run_of(path: str) -> str:
    local = files.local_path(path)
    run = os.path.dirname(path if local is None else os.path.realpath(local))
    return os.path.dirname(run) if os.path.basename(run) == ASIDE else run


def file_path(path: str, name: str) -> str:
    """Returns the full path of `name`: in the checkpoint `path`, or in its run's `frozen/`."""
    return os.path.join(run_of(path) if is_shared(name) else path, name)


def fault_of_file(folder: str, name: str) -> str | None:
    """Returns why a checkpoint's file is unsafe to read, such as being a pipe, or else None.

    A missing file passes, as does a link to the same file of another checkpoint (`cp -as`).
    """
    if (local := files.local_path(os.path.join(folder, name))) is None:
        return None
    try:
        status = os.stat(local)
    except OSError:  # Reading it will say why.
        return None
    if not stat.S_ISREG(status.st_mode):
        return f"{name} is not a regular file."
    if name == MANIFEST and status.st_size > _MAX_MANIFEST_BYTES:
        return f"{name} has more than 1 GiB."
    if (os.path.islink(local) or is_shared(name)) and not _is_of_a_checkpoint(local):
        try:
            files.inside(folder, name)
        except files.OutsideFolder as error:
            return str(error)
    return None


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"ckpt-(0|[1-9][0-9]*)", name)
    return int(match[1]) if match else None


def save_files(names: Iterable[str]) -> list[str]:
    """Returns the `names` of files that a save writes: tensor bundles and workers' receipts."""
    return list(filter(_OF_A_SAVE.fullmatch, names))


def exists(path: str) -> bool:
    """Whether `path` has a checkpoint, intact or damaged, that is not being written or removed."""
    with reading_from(path):
        names = files.names_in(path)
    if MANIFEST in names or (MARKER not in names and save_files(names)):
        return True
    # To pass over a link that has lost its checkpoint would be to start afresh without a word.
    return step_of(os.path.basename(path)) is not None and files.is_link(path)


def read_manifest(path: str) -> Manifest:
    """Reads a checkpoint's manifest, or raises Damaged, Gone or, for a newer format, Mismatch."""
    for _ in range(2):  # On NFS, a file that is replaced seems missing to whoever is reading it.
        with reading_from(path), contextlib.suppress(tf.errors.NotFoundError):
            if fault := fault_of_file(path, MANIFEST):
                raise Damaged(f"{path} is damaged: {fault}")
            return parse_manifest(files.read(os.path.join(path, MANIFEST)), path)
        if not exists(path):
            raise Gone(f"{path} was removed while it was being read.")
    if files.is_link(path):
        target = os.path.realpath(files.local_path(path) or path)
        raise Damaged(f"{path} is a link to {target}, where there is no checkpoint.")
    raise Damaged(f"{path} is damaged: {MANIFEST} is missing.")


def parse_manifest(text: bytes, path: str) -> Manifest:
    try:
        stored = json.loads(text)
        version, expected = stored["format"], stored.pop("crc32", None)
        is_intact = expected == checksum(stored)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{path} is damaged: {MANIFEST} cannot be parsed.") from None
    if type(version) is not int or version < 1:
        raise Damaged(f"{path} is damaged: {MANIFEST} has no valid `format`.")
    # One flipped bit can turn the version into a higher one, but leaves the old checksum.
    near = (known for known in range(1, FORMAT + 1) if (version ^ known).bit_count() == 1)
    if version > FORMAT and all(expected != checksum({**stored, "format": f}) for f in near):
        raise Mismatch(
            f"{path} has format {version}, and this orbitlite reads formats up to {FORMAT}. "
            "Upgrade orbitlite."
        )
    if not is_intact:
        raise Damaged(f"{path} is damaged: {MANIFEST} does not match its checksum.")
    try:
        return Manifest.from_json(_migrate.upgrade_json(stored))
    except Malformed as error:
        raise Damaged(f"{path} is damaged: in {MANIFEST}, {error}.") from None


def manifest_text(manifest: Manifest) -> str:
    """Serializes a manifest with its checksum, in the format version that it was read in."""
    stored = _migrate.downgrade_json(manifest.to_json())
    return json.dumps({**stored, "crc32": checksum(stored)}, indent=1)


def checksum(stored: dict[str, Json]) -> int:
    """Returns the `crc32` of a manifest, given the JSON of all its other keys."""
    return zlib.crc32(json.dumps(stored).encode())


def begin(path: str) -> None:
    """Creates a checkpoint's folder, marked unfinished. An old save stays valid until `commit`."""
    files.make_folder(path)
    files.create(os.path.join(path, MARKER), "")


def commit(path: str, manifest: Manifest) -> None:
    """Commits a checkpoint by one atomic rename of its manifest, and removes unlisted files."""
    text = manifest_text(manifest)
    files.sync(path)
    files.replace(os.path.join(path, MANIFEST), text, staged=os.path.join(path, MARKER))
    files.sync(os.path.dirname(path) or ".")
    write_pointer(path, manifest.bundle)
    names = files.names_in(path)
    _remove_files(path, set(save_files(names)).difference(manifest.files))
    if FROZEN in names:
        _unlink_frozen(path, keep=manifest.files)


def write_pointer(folder: str, prefix: str) -> None:
    """Writes the `checkpoint` file that `tf.train.latest_checkpoint` reads."""
    files.replace(os.path.join(folder, POINTER), f'model_checkpoint_path: "{prefix}"\n')


def remove(path: str) -> None:
    """Removes a checkpoint, first marking it unfinished so that a crash cannot look like damage."""
    if files.is_link(path):
        return
    names = files.names_in(path)
    if MANIFEST in names:
        files.create(os.path.join(path, MARKER), "")
    if MANIFEST in names or MARKER in names:
        small = [name for name in (MANIFEST, POINTER, f"{POINTER}.partial") if name in names]
        _remove_files(path, [*small, *save_files(names)])
        if FROZEN in names:
            _unlink_frozen(path)
        _remove_files(path, [MARKER])
    files.remove_if_empty(path)


def abandon(path: str, token: str) -> None:
    """Removes a failed save's files, which have `token` in their names. Ignores I/O errors."""
    with contextlib.suppress(*files.ERRORS):
        for folder in (file_path(path, f"{FROZEN}/"), os.path.join(path, FROZEN), path):
            _remove_files(folder, [n for n in save_files(files.names_in(folder)) if token in n])
        if not exists(path):
            remove(path)


def _unlink_frozen(path: str, keep: Container[str] = ()) -> None:
    if files.is_link(folder := os.path.join(path, FROZEN)):
        if not keep:
            files.remove(folder)
        return
    names = save_files(files.names_in(folder))
    _remove_files(folder, [name for name in names if f"{FROZEN}/{name}" not in keep])
    files.remove_if_empty(folder)


def _remove_files(folder: str, names: Iterable[str]) -> None:
    for name in names:
        files.remove(os.path.join(folder, name))


def _is_of_a_checkpoint(local: str) -> bool:
    folder, name = os.path.split(os.path.realpath(local))
    is_ours = os.path.basename(folder) == FROZEN or os.path.isfile(os.path.join(folder, MANIFEST))
    return is_ours and name == os.path.basename(local)
