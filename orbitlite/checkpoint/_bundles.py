"""Writes and reads tensor bundles, TensorFlow's checkpoint files: an index and its data files.

TensorFlow only ever gets local paths. Its reader opens the bundle anew for each call, and takes
the path for a pattern. So an object store's files are copied, each once, and awkward names linked.
"""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.regions import WHOLE, Region, Shape
from orbitlite.checkpoint import _format
from orbitlite.checkpoint._manifest import Fingerprints

# What TensorFlow's patterns give a meaning to, and the bytes of a name that is not UTF-8.
_AWKWARD = re.compile(r"[][*?\\\udc80-\udcff]")


class TensorSlice(NamedTuple):
    """A tensor to write: `value` is the `region` of the array that has this `key` and `shape`."""

    key: str
    value: tf.Tensor
    region: Region = WHOLE
    shape: Shape = ()


class SliceRequest(NamedTuple):
    """A request to read the tensor `key`: all of it, or a `region` that was saved as one slice."""

    key: str
    dtype: tf.DType
    region: Region = WHOLE
    shape: Shape = ()


def write(path: str, bundle: str, slices: Sequence[TensorSlice]) -> Fingerprints:
    """Writes the tensor bundle `bundle` under `path`, and returns its files' sizes and CRCs."""
    if not slices:
        return {}
    prefix, marks = _format.file_path(path, bundle), Fingerprints()
    if _format.is_shared(bundle):
        files.make_folder(os.path.dirname(prefix))
    with _writing(prefix, bundle, marks) as local, _on_this_host():
        _save(local, slices)
    return marks


def write_in_batches(path: str, bundle: str, batches: Iterator[list[TensorSlice]]) -> Fingerprints:
    """Writes a tensor bundle batch by batch, to save memory. Returns its files' sizes and CRCs."""
    marks, staged = Fingerprints(), list[bytes]()
    with _writing(os.path.join(path, bundle), bundle, marks) as local, _on_this_host():
        for slices in batches:
            _save(part := f"{local}-{len(staged)}", slices)
            staged.append(os.fsencode(part))
            slices.clear()
        if staged:
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=staged,
                destination_prefix=os.fsencode(local),
                delete_old_dirs=False,
            )
    return marks


@contextlib.contextmanager
def _on_this_host() -> Iterator[None]:
    """A device scope for the local CPU. In a connected cluster, `CPU:0` alone is a remote one."""
    with tf.device(None), tf.device("CPU:0"):
        yield


def _save(prefix: str, slices: Sequence[TensorSlice]) -> None:
    tf.raw_ops.SaveV2(
        prefix=os.fsencode(prefix),
        tensor_names=[each.key for each in slices],
        shape_and_slices=[_spec(each.region, each.shape) for each in slices],
        tensors=[each.value for each in slices],
    )


@contextlib.contextmanager
def _writing(prefix: str, bundle: str, marks: Fingerprints) -> Iterator[str]:
    """Yields a local prefix to write to, then syncs or uploads, and puts checksums in `marks`."""
    with contextlib.ExitStack() as stack:
        place = files.local_path(prefix)
        local = place or os.path.join(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="orbitlite-")), "bundle"
        )
        yield local
        for suffix in suffixes_of(local):
            marks[bundle + suffix] = files.fingerprint(local + suffix)
            if place:
                files.sync(local + suffix)
            else:
                tf.io.gfile.copy(local + suffix, prefix + suffix, overwrite=True)
        files.sync(os.path.dirname(prefix) or ".")


def suffixes_of(prefix: str) -> list[str]:
    """Returns the suffixes, such as `.index`, of the files of the bundle at `prefix`."""
    folder, name = os.path.split(prefix)
    pattern = re.compile(rf"{re.escape(name)}(\.index|\.data-\d+-of-\d+)")
    return [match[1] for match in map(pattern.fullmatch, files.names_in(folder)) if match]


class Bundle:
    """An open tensor bundle (`.index` and `.data` files), which owns any local copies or links."""

    def __init__(self, prefix: str, suffixes: Sequence[str]) -> None:
        self._source, self._suffixes = prefix, suffixes
        self._scratch: str | None = None
        self._fetched: set[str] = set()
        local = files.local_path(prefix)
        if local is None or _AWKWARD.search(local):
            self._scratch = tempfile.mkdtemp(prefix="orbitlite-")
            weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)

    @functools.cached_property
    def prefix(self) -> str:
        """The local prefix under which TensorFlow can open the bundle."""
        *_, index = map(self.file, [*self._suffixes, ".index"])
        return index.removesuffix(".index")

    def file(self, suffix: str) -> str:
        """Returns a local path for the file with `suffix`. A remote file is downloaded once."""
        source = self._source + suffix
        if self._scratch is None:
            return source
        target = os.path.join(self._scratch, f"bundle{suffix}")
        if suffix not in self._fetched:
            if (local := files.local_path(source)) is None:
                tf.io.gfile.copy(source, target, overwrite=True)
            else:
                os.symlink(os.path.join(os.getcwd(), local), target)
            self._fetched.add(suffix)
        return target

    def read(self, requests: Sequence[SliceRequest]) -> list[tf.Tensor]:
        """Reads all the requested tensors into host memory, with a single `RestoreV2` op."""
        with _on_this_host():
            return tf.raw_ops.RestoreV2(
                prefix=self.prefix,
                tensor_names=[each.key for each in requests],
                shape_and_slices=[_spec(each.region, each.shape) for each in requests],
                dtypes=[each.dtype for each in requests],
            )


def _spec(region: Region, shape: Shape) -> str:
    extents = ":".join(f"{axis.start},{len(axis)}" for axis in region)
    return f"{' '.join(map(str, shape))} {extents}" if region else ""
