"""Finds the files that patterns name, and tells how they differ from those of a saved run."""

import base64
import functools
import glob
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple, TypeVar

import tensorflow as tf

from orbitlite._base import files
from orbitlite._input.errors import DataChanged
from orbitlite._input.records.formats import RecordFile

T = TypeVar("T")
_TAIL_BYTES = 4 << 10
_MAX_LISTING_BYTES = 1 << 28
_NAMES_SHOWN = 3
_REMOTE_FILES_SAMPLED = 4
_REQUESTS_AT_ONCE = 32


class _Entry(NamedTuple):
    name: str  # The path below the folder that all files share, so that the folder may move.
    size: int
    checksum: int | None  # Of both ends. Only a few remote files have one, as it takes requests.


class Listing:
    """Files in the order in which they are read, and a description of them for a checkpoint."""

    def __init__(self, found: Sequence[RecordFile]) -> None:
        self.files = tuple(found)

    @functools.cached_property
    def description(self) -> str:
        """The name, size and checksum of each file, compressed to about 10 bytes a file."""
        return base64.b64encode(zlib.compress(json.dumps(self._entries).encode())).decode()

    def in_order_of(self, description: str) -> "Listing":
        """Returns these files in the order of an earlier `description`, or raises `DataChanged`."""
        if description == self.description:
            return self
        text = zlib.decompressobj().decompress(base64.b64decode(description), _MAX_LISTING_BYTES)
        saved = {entry.name: entry for entry in map(_Entry._make, json.loads(text))}
        present = {entry.name: entry for entry in self._entries}
        common = [name for name in saved if name in present]
        changes = {
            "added": [name for name in present if name not in saved],
            "removed": [name for name in saved if name not in present],
            "changed": [name for name in common if not _may_be_equal(saved[name], present[name])],
        }
        if any(changes.values()):
            phrases = (_phrase(names, verb) for verb, names in changes.items() if names)
            raise DataChanged("; ".join(phrases), "give it the files that it had")
        by_name = dict(zip(present, self.files, strict=True))
        return Listing([by_name[name] for name in saved])

    @functools.cached_property
    def _entries(self) -> list[_Entry]:
        folders = zip(*(file.path.split("/")[:-1] for file in self.files), strict=False)
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, folders)
        skip = sum(len(names[0]) + 1 for names in shared)
        remote = sorted(file.path for file in self.files if not file.is_local)
        unsampled = {*remote} - {*remote[:: len(remote) // _REMOTE_FILES_SAMPLED + 1]}
        return [
            _Entry(file.path[skip:], file.size, None if file.path in unsampled else _checksum(file))
            for file in self.files
        ]


def list_files(patterns: Sequence[str], *, has_header: bool) -> Listing:
    """Returns the files of each pattern, path or folder in turn, sorted by name and each once.

    Raises:
        ValueError: If a pattern has no file, or the files are empty or differ in kind or header.
    """
    paths: dict[str, None] = {}
    for pattern in patterns:
        if not (matches := sorted(_matches(pattern))):
            raise ValueError(
                f"`pattern` has {pattern!r}, which matches no file. Check the path, which counts "
                f"from {os.getcwd()}. Names that start with `_` or `.` match only if spelled out."
            )
        paths |= dict.fromkeys(matches)
    sizes = zip(paths, _sizes([*paths]), strict=True)
    found = [RecordFile(path, size, has_header) for path, size in sizes if size]
    # Any request for a remote file is slow, so the others are examined when they are read.
    examined = [file for index, file in enumerate(found) if file.is_local or index == 0]
    kinds = {file.format.kind: file.path for file in reversed(examined) if file.format.kind}
    if not kinds and len(examined) == len(found):
        raise ValueError(f"The files of `pattern` are all empty: {_some([*paths])}.")
    if len(kinds) > 1:
        raise ValueError(
            f"`pattern` matches TFRecord files, such as {kinds['TFRecord']}, and text, such as "
            f"{kinds['text']}. Narrow it to one kind."
        )
    if has_header and "TFRecord" in kinds:
        raise ValueError(f"`header` is True, but {kinds['TFRecord']} is not text. Leave it out.")
    _check_headers([file for file in examined if file.format.header])
    return Listing(found)


def _check_headers(found: list[RecordFile]) -> None:
    """Raises if files have other columns, or if some have no header and would lose a record."""
    for first, other in itertools.pairwise(found):
        old, new = (file.format.header.decode(errors="replace") for file in (first, other))
        if old != new:
            raise ValueError(
                f"`header` is True, but {first.path} begins with {old!r} and {other.path} with "
                f"{new!r}. Give every file the same first line, and the same order of columns."
            )


def _matches(pattern: str) -> Iterator[str]:
    """Yields the files that `pattern` matches, and those below the folders that it matches."""
    if (local := files.local_path(pattern)) is None:
        is_literal = not glob.has_magic(pattern)
        found = tf.io.gfile.glob(pattern) or [pattern] * tf.io.gfile.isdir(pattern)
        is_folder = tf.io.gfile.isdir
    else:
        local = os.path.expanduser(local)
        is_literal = os.path.exists(local)  # Its name may have brackets.
        found = [local] if is_literal else glob.glob(local, recursive=True)
        found, is_folder = [*map(os.path.abspath, found)], os.path.isdir
    found = [path for path in found if is_literal or not _is_litter(os.path.basename(path))]
    for path, has_files in zip(found, _each(is_folder, found), strict=True):
        below = files.below(path) if has_files else [path]
        yield from (f for f in below if not any(map(_is_litter, f[len(path) :].split("/"))))


def _is_litter(name: str) -> bool:
    """Whether a file or folder is such as Spark, Hadoop or a file manager leave beside data."""
    return name.startswith(("_", ".")) or name.endswith((".crc", "_$folder$"))


def _sizes(paths: list[str]) -> list[int]:
    def size(path: str) -> int:
        is_local = files.local_path(path) is not None
        return os.path.getsize(path) if is_local else tf.io.gfile.stat(path).length

    return _each(size, paths)


def _each(function: Callable[[str], T], paths: list[str]) -> list[T]:
    """Maps `function` over `paths`, in threads if each call waits for a network."""
    if all(map(files.local_path, paths)):
        return [*map(function, paths)]
    with futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return [*pool.map(function, paths)]


def _checksum(file: RecordFile) -> int:
    # Compressed data ends with a checksum of all of its content.
    count = 8 if file.format.compression else _TAIL_BYTES
    return zlib.crc32(file.read(max(file.size - count, 0), count), file.format.checksum)


def _may_be_equal(first: _Entry, second: _Entry) -> bool:
    return first.size == second.size and len({first.checksum, second.checksum} - {None}) <= 1


def _phrase(names: list[str], verb: str) -> str:
    return f"{_some(names)} {'was' if len(names) == 1 else 'were'} {verb}"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
