"""File operations that survive a crash, on any file system that `tf.io.gfile` knows.

Nothing here treats a name as a glob pattern, or removes the target of a link. Local paths go to the
operating system, since `gfile` cannot see links and its errors hide their cause.
"""

import contextlib
import errno
import os
import pathlib
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator
from typing import IO

import tensorflow as tf

ERRORS = (OSError, tf.errors.OpError)
_CHUNK_BYTES = 4 << 20
# NFS says ESTALE of what another host has removed.
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.ELOOP)
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9.+-]*)://")


class UnknownScheme(ValueError):
    """A path starts with a scheme, such as `s3://`, for which TensorFlow has no file system."""


class OutsideFolder(ValueError):
    """A stored file names a file that is not in its folder."""


def checked(setting: str, path: str | os.PathLike[str]) -> str:
    """Returns `path` as a string, or raises UnknownScheme naming the `setting`. Does no I/O."""
    _check_scheme(f"`{setting}`", path := os.fspath(path))
    return path


def local_path(path: str) -> str | None:
    """Returns a local `path` without `file://`, or None if remote, or raises UnknownScheme."""
    if "://" not in (path := os.fspath(path).removeprefix("file://")):
        return path
    _check_scheme("A path", path)
    return None


def inside(folder: str, name: object) -> str:
    """Returns the path of `name` in `folder`, for a name that was read from a stored file.

    The name may have subfolders, and the file need not exist. It may be a link to another file in
    the folder or, in a snapshot of Hugging Face's cache, to one of that cache's blobs.

    Raises:
        OutsideFolder: If the name is absolute, has `..`, or leads out of the folder by a link.
    """
    if not isinstance(name, str) or "\0" in name or {"", ".."} & {*name.split("/")}:
        raise OutsideFolder(f"{name!r:.200} is not the name of a file inside {folder or '.'}.")
    path = os.path.join(folder, name)
    if (local := local_path(folder)) is not None:
        root = pathlib.Path(os.path.realpath(local))
        target = pathlib.Path(os.path.realpath(root / name))
        # Hugging Face links CACHE/REPO/snapshots/* to CACHE/REPO/blobs, and those to CACHE/blobs.
        repos = [parent.parent for parent in root.parents if parent.name == "snapshots"]
        blobs = [top / "blobs" for repo in repos for top in (repo, repo.parent)]
        if not any(map(target.is_relative_to, [root, *blobs])):
            raise OutsideFolder(
                f"{path} is a link to {target}, outside its folder. If you trust that file, put a "
                "copy in the place of the link."
            )
    return path


def reason(error: BaseException) -> str:
    """Returns the message of a file system error, without the prefix that TensorFlow adds."""
    return str(getattr(error, "message", error)).rpartition("}} ")[2].strip().rstrip(".")


def names_in(folder: str) -> list[str]:
    """Returns the names in a folder, which need not exist.

    On NFS this sees a new file at once, whereas a look-up by name remembers that it was missing.
    """
    local = local_path(folder)
    try:
        with _missing_as_not_found():
            names = tf.io.gfile.listdir(folder) if local is None else os.listdir(local or ".")
    except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError):
        return []
    return sorted(name.rstrip("/") for name in names)


def below(folder: str) -> list[str]:
    """Returns the paths of all files under a folder. Links to subfolders are not followed."""
    if (local := local_path(folder)) is not None:
        scheme = folder.removesuffix(local)
        return [scheme + os.path.join(top, n) for top, _, names in os.walk(local) for n in names]
    tree = tf.io.gfile.walk(folder) if tf.io.gfile.isdir(folder) else ()
    return [os.path.join(top, name) for top, _, names in tree for name in names]


def is_link(path: str) -> bool:
    local = local_path(path.rstrip("/"))
    return local is not None and os.path.islink(local)


def read(path: str) -> bytes:
    """Returns a small file's bytes, or raises `tf.errors.NotFoundError`."""
    with _missing_as_not_found(), _open(path, "rb") as file:
        return file.read()


def opened(path: str) -> IO[bytes]:
    """Opens a file for reading and seeking."""
    return _open(path, "rb")


def fingerprint(path: str) -> dict[str, int]:
    """Returns a file's length and its CRC-32, or raises `tf.errors.NotFoundError`."""
    size = crc = 0
    with _missing_as_not_found(), _open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"bytes": size, "crc32": crc}


def make_folder(path: str) -> None:
    if (local := local_path(path)) is None:
        tf.io.gfile.makedirs(path)
    else:
        os.makedirs(local or ".", exist_ok=True)


def write(path: str, text: str) -> None:
    """Writes a small text file, not atomically. A copy made by `cp -l` keeps its old text."""
    unshare(path)
    with _open(path, "wb") as file:
        file.write(text.encode())


def create(path: str, text: str) -> None:
    """Writes a small file whose name orbitlite chose. A link there is replaced, not followed."""
    local = local_path(path)
    if local is not None and (os.path.islink(local) or not os.path.isfile(local)):
        remove(path)
    write(path, text)


def append(path: str, data: bytes) -> None:
    """Appends bytes to a file. An object store has to download and upload the whole file."""
    unshare(path)
    with _open(path, "ab") as file:
        file.write(data)


def replace(path: str, text: str, staged: str | None = None) -> None:
    """Writes a small file atomically and durably, by way of the temporary path `staged`."""
    staged = staged or f"{path}.partial"
    create(staged, text)
    sync(staged)
    rename(staged, path)
    sync(os.path.dirname(path) or ".")


def unshare(path: str) -> None:
    """Replaces a file by a private copy if another folder shares it, as after `cp -l` or `cp -s`.

    A symbolic link to a file with a different name is kept: the user is redirecting the output.
    """
    if (local := local_path(path)) is None or not os.path.isfile(local):
        return
    if os.path.islink(local):
        is_shared = os.path.basename(os.readlink(local)) == os.path.basename(local)
    else:
        is_shared = os.stat(local).st_nlink > 1
    if is_shared:
        os.replace(shutil.copyfile(local, f"{local}.{uuid.uuid4().hex}.partial"), local)


def hard_link(source: str, target: str) -> bool:
    """Hard-links `target` to `source`, replacing any file. Returns False if links are refused."""
    source = os.path.realpath(source.removeprefix("file://"))
    target = target.removeprefix("file://")
    with contextlib.suppress(FileNotFoundError):
        if not os.path.samestat(os.stat(source), os.lstat(target)):
            os.unlink(target)
    try:
        os.link(source, target)
    except FileExistsError:  # From before, or from another worker.
        pass
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
            raise
        return False  # File systems refuse links with many different codes.
    return True


def rename(source: str, target: str) -> None:
    """Renames a file, a link or a local folder. A file that has the new name is replaced."""
    if (local := local_path(source)) is None:
        tf.io.gfile.rename(source, target, overwrite=True)
    else:
        os.replace(local, target.removeprefix("file://"))


def remove(path: str) -> None:
    """Removes a file or a link, if it is there."""
    local = local_path(path)
    with contextlib.suppress(tf.errors.NotFoundError), _missing_as_not_found():
        tf.io.gfile.remove(path) if local is None else os.unlink(local)


def remove_tree(path: str) -> None:
    """Removes a file, or a folder with its contents. A link is removed, not followed."""
    local = local_path(path)
    if local is None and tf.io.gfile.isdir(path):
        tf.io.gfile.rmtree(path)
    elif local is not None and os.path.isdir(local) and not os.path.islink(local):
        shutil.rmtree(local)
    else:
        remove(path)


def remove_if_empty(folder: str) -> None:
    if (local := local_path(folder)) is not None:
        with contextlib.suppress(OSError):
            os.rmdir(local)
    elif not names_in(folder) and tf.io.gfile.isdir(folder):
        tf.io.gfile.rmtree(folder)


def sync(path: str) -> None:
    """Flushes a file, or a folder's list of names, to disk. Object stores need no flush."""
    if (local := local_path(path)) is None:
        return
    descriptor = os.open(local, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some mounts cannot sync a folder, and have no need to.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not os.path.isdir(local):
            raise
    finally:
        os.close(descriptor)


def _check_scheme(subject: str, path: str) -> None:
    match = _SCHEME.match(path)
    if match and match[1] not in (schemes := tf.io.gfile.get_registered_schemes()):
        known = ", ".join(f"{scheme}://" for scheme in sorted(schemes) if scheme)
        # The rest of the path is left out, since it may hold credentials.
        raise UnknownScheme(
            f"{subject} starts with {match[0]}, and this TensorFlow has no file system for that, "
            f"only for {known}. Mount the store and use a local path, or first import a plugin "
            "that registers the scheme, such as `tensorflow_io`."
        )


def _open(path: str, mode: str) -> IO[bytes]:
    # Python's own files also read without the interpreter lock, which training needs meanwhile.
    local = local_path(path)
    return tf.io.gfile.GFile(path, mode) if local is None else open(local, mode)


@contextlib.contextmanager
def _missing_as_not_found() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _MISSING:
            raise
        raise tf.errors.NotFoundError(None, None, str(error)) from error
