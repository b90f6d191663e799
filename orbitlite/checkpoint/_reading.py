"""Verifies and reads the tensors of one checkpoint, and opens its files as seldom as possible."""

import collections
import functools
import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping

import tensorflow as tf

from orbitlite._base import files, regions
from orbitlite._base.regions import RegionReader
from orbitlite._variables.layouts import layout_of
from orbitlite.checkpoint import _format
from orbitlite.checkpoint._bundles import Bundle, SliceRequest, suffixes_of
from orbitlite.checkpoint._errors import Damaged, Gone, Mismatch, listed, reading_from
from orbitlite.checkpoint._manifest import Piece, Records, VariableRecord, bundle_of, within

# Small tensors are read together, up to this much, which then waits in memory.
AHEAD_BYTES = 32 << 20
_MISSING = "is missing."

# By prefix, which is unique to a save. Readers share them, so no file is downloaded twice.
_open: weakref.WeakValueDictionary[str, Bundle] = weakref.WeakValueDictionary()


def pieces_for(
    saved: Records, variables: Mapping[str, tf.Variable]
) -> Iterator[tuple[VariableRecord, Piece]]:
    """Yields the slices of the `saved` variables that this process has to read.

    A variable that is in `variables` needs only those that overlap its local shards.
    """
    for path, stored in saved.items():
        variable = variables.get(path)
        is_known = variable is not None and variable.shape == stored.shape
        held = layout_of(variable).regions() if is_known else [regions.WHOLE]
        for piece in stored.pieces:
            if any(regions.overlap(piece.region, region) is not None for region in held):
                yield stored, piece


class CheckpointReader:
    """Verifies and reads the tensors of the checkpoint at `path`."""

    def __init__(self, path: str) -> None:
        self.path, self.manifest = path, _format.read_manifest(path)
        self.bundles: dict[str, Bundle] = {}  # Verified to have all files and an intact index.
        self.substitutes: dict[Piece, tf.Tensor] = {}  # For pieces whose files are damaged.
        self._expected: dict[str, dict[Piece, VariableRecord]] = collections.defaultdict(dict)
        self._ahead: dict[str, dict[Piece, tf.Tensor]] = collections.defaultdict(dict)

    def verify(self, bundles: Iterable[str]) -> None:
        """Checks the bundles' files against their checksums, and raises Damaged or Gone.

        A damaged bundle with an intact index stays open, so that its intact tensors can be read.
        """
        for bundle in sorted({*map(bundle_of, self.manifest.files)}.intersection(bundles)):
            faults, is_shared = [], _format.is_shared(bundle)
            # A checkpoint may lack its own hard links to shared files.
            for folder in [self.path, _format.run_of(self.path)] if is_shared else [self.path]:
                with reading_from(self.path):
                    if (fault := self._fault_in(folder, bundle)) is None:
                        break
                faults.append(fault)
                _open.pop(os.path.join(folder, bundle), None)  # It may be repaired.
            else:
                self._require_unchanged()
                fault = min(faults, key=lambda fault: fault.endswith(_MISSING))
                if is_shared and fault.endswith(_MISSING):
                    fault += (
                        " It belongs in the checkpoint's folder or the run's. Copy the run's "
                        f"`{_format.FROZEN}` along, or move a checkpoint with `orbitlite pack`."
                    )
                raise Damaged(f"{self.path} is damaged: {fault}")

    def records_of(self, name: str) -> dict[str, VariableRecord]:
        """Returns the saved variables under `name`, such as `"model"`, or raises Mismatch."""
        if found := within(self.manifest.variables, name):
            return found
        weights = (v.key for v in self.manifest.variables.values() if v.role == "weight")
        known = listed([*dict.fromkeys(key.rpartition("/")[0] for key in weights)])
        raise Mismatch(f"`name` is {name!r}, which {self.path} does not hold. Use one of {known}.")

    def expect(self, saved: Records, variables: Mapping[str, tf.Variable]) -> None:
        """Queues for prefetch the slices of `saved` that this process needs; see `pieces_for`."""
        for stored, piece in pieces_for(saved, variables):
            if piece not in self.substitutes:
                self._expected[piece.bundle][piece] = stored

    def reader(self, stored: VariableRecord, dtype: str | None = None) -> RegionReader:
        """Returns a function that reads regions of a saved variable, cast to any `dtype`."""
        pieces = [(p.region, functools.partial(self.piece, stored, p)) for p in stored.pieces]
        read = functools.partial(regions.assembled, pieces=pieces, shape=stored.shape)
        if dtype in (None, stored.dtype):
            return read
        return lambda wanted: [tf.cast(value, dtype) for value in read(wanted)]

    def tensor(self, bundle: str, key: str, dtype: tf.DType) -> tf.Tensor:
        """Reads the tensor `key`, which was part of an object's `get_state` result."""
        return self._read(bundle, [SliceRequest(key, dtype)])[0]

    def piece(self, stored: VariableRecord, piece: Piece) -> tf.Tensor:
        if piece in self.substitutes:
            return self.substitutes[piece]
        if piece in self._ahead[piece.bundle]:
            return self._ahead[piece.bundle].pop(piece)
        batch = self._batch(stored, piece)
        requests = [SliceRequest(p.key, tf.as_dtype(s.dtype), p.region, s.shape) for p, s in batch]
        first, *others = values = self._read(piece.bundle, requests)
        for (each, of), value in zip(batch, values, strict=True):
            if not value.shape.is_compatible_with([*map(len, each.region)] or of.shape):
                raise Damaged(f"{self.path} is damaged: `{each.key}` is not a {of} in its file.")
        if others:
            self._ahead[piece.bundle] = {p: v for (p, _), v in zip(batch[1:], others, strict=True)}
        return first

    def _batch(self, stored: VariableRecord, piece: Piece) -> list[tuple[Piece, VariableRecord]]:
        """Returns `piece`, and queued slices to prefetch with it. No slice is prefetched twice."""
        expected = self._expected[piece.bundle]
        batch, size = [(piece, stored)], _bytes_of(stored, piece)
        if expected.pop(piece, None) is None:
            return batch
        for other, of in list(expected.items()):
            if (size := size + _bytes_of(of, other)) > AHEAD_BYTES:
                break
            batch.append((other, expected.pop(other)))
        return batch

    def _read(self, bundle: str, requests: list[SliceRequest]) -> list[tf.Tensor]:
        if bundle not in self.bundles:
            self.verify([bundle])
        if bundle not in self.bundles:
            raise Damaged(f"{self.path} is damaged: {bundle} is not among its files.")
        with reading_from(self.path):
            try:
                return self.bundles[bundle].read(requests)
            except tf.errors.OpError as error:
                # Its code cannot tell whether a file is gone: on NFS that is `UnknownError`.
                self._require_unchanged()
                if not isinstance(error, tf.errors.DataLossError | tf.errors.InvalidArgumentError):
                    raise
                message = f"{self.path} is damaged: {bundle} is not as its manifest says."
                raise Damaged(message) from error

    def _require_unchanged(self) -> None:
        if _format.read_manifest(self.path).bundle != self.manifest.bundle:
            raise Gone(f"{self.path} was replaced while it was being read.")

    def _fault_in(self, folder: str, bundle: str) -> str | None:
        prefix = os.path.join(folder, bundle)
        marks = {n.removeprefix(bundle): m for n, m in self.manifest.files_of({bundle}).items()}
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
        self.bundles[bundle] = opened
        return fault


def _bytes_of(stored: VariableRecord, piece: Piece) -> int:
    extents = map(len, piece.region) if piece.region else (n or 0 for n in stored.shape or ())
    return math.prod(extents) * tf.as_dtype(stored.dtype).size
