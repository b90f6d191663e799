"""Verifies and reads the tensors of one checkpoint, and opens its files as seldom as possible."""

import collections
import dataclasses
import functools
import math
import os
import weakref
from collections.abc import Iterable

import tensorflow as tf

from orbitlite._base import files, regions
from orbitlite._base.regions import RegionReader
from orbitlite.checkpoint import _format
from orbitlite.checkpoint._bundles import Bundle, Request, suffixes_of
from orbitlite.checkpoint._errors import Damaged, reading_from
from orbitlite.checkpoint._manifest import Manifest, Piece, VariableRecord, bundle_of

# Small tensors are read together, up to this much, which then waits in memory.
AHEAD_BYTES = 32 << 20
_MISSING = "is missing."

# By their prefixes, which no other save has. Each stays open while a manifest that names it
# is in use, so that what `verify` has fetched from an object store is not fetched again.
_open: weakref.WeakValueDictionary[str, Bundle] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class _Sources:
    """The open bundles and the substituted values of one manifest.

    Attributes:
        bundles: By their names in the manifest.
        substitutes: The values of pieces whose files are damaged.
    """

    bundles: dict[str, Bundle] = dataclasses.field(default_factory=dict)
    substitutes: dict[Piece, tf.Tensor] = dataclasses.field(default_factory=dict)


_sources: dict[int, _Sources] = {}  # By the id of a manifest, for as long as that lives.


def verify(path: str, manifest: Manifest, bundles: set[str]) -> None:
    """Checks the bundles' files against their checksums, and raises Damaged or Gone.

    A damaged bundle with an intact index stays open, so that its intact tensors can be read.
    """
    for bundle in sorted(bundles.intersection(map(bundle_of, manifest.files))):
        faults = []
        for folder in _format.folders_with(path, bundle):
            with reading_from(path):
                if (fault := _fault_in(folder, manifest, bundle)) is None:
                    break
            faults.append(fault)
            _open.pop(os.path.join(folder, bundle), None)  # It may be repaired.
        else:
            _format.require_unchanged(path, manifest)
            fault = min(faults, key=lambda fault: fault.endswith(_MISSING))
            if _format.is_shared(bundle) and fault.endswith(_MISSING):
                fault += (
                    " It belongs in the checkpoint's folder or the run's. Copy the run's "
                    f"`{_format.FROZEN}` along, or move a checkpoint with `orbitlite pack`."
                )
            raise Damaged(f"{path} is damaged: {fault}")


def is_open(manifest: Manifest, bundle: str) -> bool:
    """Whether `verify` has found all of a bundle's files, and its index intact."""
    return bundle in _sources_of(manifest).bundles


def substitute(manifest: Manifest, piece: Piece, value: tf.Tensor) -> None:
    """Makes every reader of a manifest return `value` for a piece, in place of reading it."""
    _sources_of(manifest).substitutes[piece] = value


class Reading:
    """Reads a checkpoint's tensors, and prefetches small ones in batches.

    Args:
        path: The checkpoint.
        manifest: The checkpoint's manifest.
        expected: The pieces that will be asked for, in about that order.
    """

    def __init__(
        self, path: str, manifest: Manifest, expected: Iterable[tuple[VariableRecord, Piece]] = ()
    ) -> None:
        self._path, self._manifest = path, manifest
        self._unread: dict[str, dict[Piece, VariableRecord]] = collections.defaultdict(dict)
        self._substitutes = _sources_of(manifest).substitutes
        for stored, piece in expected:
            if piece not in self._substitutes:
                self._unread[piece.bundle][piece] = stored
        self._ahead: dict[str, dict[Piece, tf.Tensor]] = collections.defaultdict(dict)

    def reader(self, stored: VariableRecord) -> RegionReader:
        """Returns a function that reads any regions of a saved variable."""
        pieces = [(p.region, functools.partial(self.piece, stored, p)) for p in stored.pieces]
        return functools.partial(regions.assembled, pieces=pieces, shape=stored.shape)

    def tensor(self, bundle: str, key: str, dtype: tf.DType) -> tf.Tensor:
        """Reads a tensor of an object's host state."""
        return self._read(bundle, [Request(key, dtype)])[0]

    def piece(self, stored: VariableRecord, piece: Piece) -> tf.Tensor:
        """Reads one piece of a variable."""
        if piece in self._substitutes:
            return self._substitutes[piece]
        if piece in self._ahead[piece.bundle]:
            return self._ahead[piece.bundle].pop(piece)
        batch = self._batch(stored, piece)
        requests = [Request(p.key, tf.as_dtype(s.dtype), p.region, s.shape) for p, s in batch]
        first, *others = values = self._read(piece.bundle, requests)
        for (each, of), value in zip(batch, values, strict=True):
            if not value.shape.is_compatible_with([*map(len, each.region)] or of.shape):
                raise Damaged(f"{self._path} is damaged: `{each.key}` is not a {of} in its file.")
        if others:
            self._ahead[piece.bundle] = {p: v for (p, _), v in zip(batch[1:], others, strict=True)}
        return first

    def _batch(self, stored: VariableRecord, piece: Piece) -> list[tuple[Piece, VariableRecord]]:
        """Returns a piece, and the next expected ones to prefetch. None is prefetched twice."""
        unread = self._unread[piece.bundle]
        batch, size = [(piece, stored)], _bytes_of(stored, piece)
        if unread.pop(piece, None) is None:
            return batch
        for other, of in list(unread.items()):
            if (size := size + _bytes_of(of, other)) > AHEAD_BYTES:
                break
            batch.append((other, unread.pop(other)))
        return batch

    def _read(self, bundle: str, requests: list[Request]) -> list[tf.Tensor]:
        if not is_open(self._manifest, bundle):
            verify(self._path, self._manifest, {bundle})
        if (opened := _sources_of(self._manifest).bundles.get(bundle)) is None:
            raise Damaged(f"{self._path} is damaged: {bundle} is not among its files.")
        with reading_from(self._path):
            try:
                return opened.read(requests)
            except tf.errors.OpError as error:
                # Its code cannot tell whether a file is gone: on NFS that is `UnknownError`.
                _format.require_unchanged(self._path, self._manifest)
                if not isinstance(error, tf.errors.DataLossError | tf.errors.InvalidArgumentError):
                    raise
                raise Damaged(
                    f"{self._path} is damaged: {bundle} is not as its manifest says."
                ) from error


def _fault_in(folder: str, manifest: Manifest, bundle: str) -> str | None:
    """Opens one copy of a bundle, and returns what is wrong with it, if anything."""
    prefix = os.path.join(folder, bundle)
    marks = {n.removeprefix(bundle): m for n, m in manifest.files.items() if bundle_of(n) == bundle}
    # TensorFlow opens the data files that the index names, whether or not the manifest does.
    for suffix in suffixes_of(prefix) if files.local_path(prefix) else ():
        if fault := _format.fault_of_file(folder, bundle + suffix):
            return fault
    if (opened := _open.get(prefix)) is None:
        _open[prefix] = opened = Bundle(prefix, [*marks])
    fault = None
    for suffix in sorted({".index", *marks}, reverse=True):  # The index is the first.
        try:
            if files.fingerprint(opened.file(suffix)) != marks.get(suffix):
                fault = f"{bundle}{suffix} does not match its checksum."
        except tf.errors.NotFoundError:
            return f"{bundle}{suffix} {_MISSING}"
        if fault and suffix == ".index":
            return fault
    _sources_of(manifest).bundles[bundle] = opened
    return fault


def _sources_of(manifest: Manifest) -> _Sources:
    if id(manifest) not in _sources:
        _sources[id(manifest)] = _Sources()
        weakref.finalize(manifest, _sources.pop, id(manifest))
    return _sources[id(manifest)]


def _bytes_of(stored: VariableRecord, piece: Piece) -> int:
    extents = map(len, piece.region) if piece.region else (n or 0 for n in stored.shape or ())
    return math.prod(extents) * tf.as_dtype(stored.dtype).size
