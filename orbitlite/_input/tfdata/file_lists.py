"""Finds the files that a pipeline reads, and tells cheaply whether they have changed."""

import concurrent.futures
import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.types import Json

# Finds the types of the ops, and the kinds of the stages, that may open a file.
OPENS_FILES = re.compile(
    r"TFRecord|TextLine|FixedLength|Csv|CSV|ReadFile|MatchingFiles|PyFunc|Load"
)
_PATTERN = re.compile(rb"/.*[*?[]|[*?[].*(/|\.\w+$)")
_FILES_SAMPLED = 16
_BYTES_SAMPLED = 64 << 10
_REMOTE_FILES_SAMPLED = 2048  # Each takes a request.
_REQUESTS_AT_ONCE = 32


def names_files(tensor: tf.Tensor) -> bool:
    """Whether `tensor` holds names of files, to judge by a few of its strings."""
    return any(_size(name) is not None for name in _few_of(tensor))


def named_in(tensors: Iterable[tf.Tensor], *, with_patterns: bool) -> set[bytes]:
    """Returns the files that string tensors name. `with_patterns` expands wildcards too."""
    names: set[bytes] = set()
    for tensor in tensors:
        if names_files(tensor):
            names.update(tf.reshape(tensor, [-1]).numpy())
        elif with_patterns and any(map(_PATTERN.search, _few_of(tensor))):
            with contextlib.suppress(tf.errors.OpError):
                names.update(tf.io.matching_files(tf.reshape(tensor, [-1])).numpy())
    return names


def under(folder: str) -> set[bytes]:
    walked = tf.io.gfile.walk(folder)
    return {os.fsencode(os.path.join(top, name)) for top, _, names in walked for name in names}


def summary_of(found: Collection[bytes]) -> dict[str, Json]:
    """Returns the count of the files, and hashes of all names and sizes and of some contents."""
    names = sorted(found)
    remote = _sample([name for name in names if b"://" in name], _REMOTE_FILES_SAMPLED)
    sizes = [_size(name) for name in names if b"://" not in name]
    with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        sizes += pool.map(_size, remote)
    starts = b"".join(map(start_of, _sample(names, _FILES_SAMPLED)))
    parts = {"names": b"\0".join(names), "sizes": repr(sizes).encode(), "contents": starts}
    return {"count": len(names)} | {k: hashlib.sha256(v).hexdigest()[:16] for k, v in parts.items()}


def difference(saved: dict[str, Json], now: dict[str, Json]) -> str | None:
    """Says how two results of `summary_of` differ, or returns None if they do not."""
    if saved["count"] != now["count"]:
        return f"it read {saved['count']} files and now reads {now['count']}"
    what = next((key for key in ("names", "sizes", "contents") if saved[key] != now[key]), None)
    return what and f"the {what} of its {now['count']} files differ"


def start_of(name: bytes) -> bytes:
    """Returns a file's size and, if it is local, its first bytes."""
    with contextlib.suppress(OSError, ValueError, tf.errors.OpError):
        if (local := files.local_path(name.decode())) is None:
            return b"%d" % tf.io.gfile.stat(name).length
        if os.path.isfile(local):
            with open(local, "rb") as file:
                return b"%d %b" % (os.path.getsize(local), file.read(_BYTES_SAMPLED))
    return b""


def _size(name: bytes) -> int | None:
    """Returns the size of a regular file, and None if `name` is not that of one."""
    with contextlib.suppress(OSError, ValueError, tf.errors.OpError):
        if b"://" in name:
            found = tf.io.gfile.stat(name)
            return None if found.is_directory else found.length
        local = os.stat(name)
        return local.st_size if stat.S_ISREG(local.st_mode) else None
    return None


def _few_of(tensor: tf.Tensor) -> list[bytes]:
    if tensor.dtype != tf.string or not (count := tensor.shape.num_elements()):
        return []
    return tf.gather(tf.reshape(tensor, [-1]), sorted({0, count // 2, count - 1})).numpy().tolist()


def _sample(names: Sequence[bytes], count: int) -> Sequence[bytes]:
    if len(names) <= count:
        return names
    return [names[index * (len(names) - 1) // (count - 1)] for index in range(count)]
