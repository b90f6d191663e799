"""A run's frozen weights: written once, shared by its checkpoints, and repaired if damaged.

A manifest has the hash of each frozen piece, so a value with that hash is right wherever it comes
from. A restore takes it from the intact part of the file, or else from the program, which usually
loads the same pretrained weights at each start. The next save writes the weights again, and points
the earlier checkpoints to the new files.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Container, Iterable, Mapping

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base import files, regions
from orbitlite._placement.workers import Workers
from orbitlite._variables.layouts import layout_of
from orbitlite.checkpoint import _format
from orbitlite.checkpoint._contents import Contents
from orbitlite.checkpoint._errors import CannotRead, Damaged, listed, together
from orbitlite.checkpoint._folder import RunFolder
from orbitlite.checkpoint._manifest import Fingerprints, Manifest, Piece
from orbitlite.checkpoint._reading import CheckpointReader

# The fingerprint of each version of a local file that has been read. They are large, and few.
_fingerprints: dict[tuple[object, ...], dict[str, int]] = {}
# The bundles that a restore has found damaged. Neither a file's size nor its date need show that.
_damaged: set[str] = set()
# The pieces that no file has, by the paths of their variables.
_Lost = dict[str, list[Piece]]


def digest(value: tf.Tensor) -> str:
    """Returns the hash of a tensor's bytes, which shows whether a frozen weight has changed."""
    return hashlib.sha256(np.asarray(value).reshape(-1).view(np.uint8).data).hexdigest()[:32]


def reusable_files(path: str, previous: Manifest | None, bundle: str) -> Fingerprints:
    """Returns the sizes and CRCs of a frozen `bundle` of the `previous` save if intact, else {}."""
    if not _format.is_shared(bundle) or _format.file_path(path, bundle) in _damaged:
        return {}
    marks = previous.files_of({bundle}) if previous else {}
    return marks if _are_intact(_format.run_of(path), marks) else {}


def link_into(path: str, names: Iterable[str]) -> None:
    """Gives the checkpoint at `path` hard links to its files in the run's `frozen` folder.

    A copy of the checkpoint is then complete. If linking fails, the files stay in `frozen` alone.
    """
    shared = [name for name in names if _format.is_shared(name)]
    if not shared or files.local_path(path) is None:
        return
    if files.is_link(folder := os.path.join(path, _format.FROZEN)):
        files.remove(folder)
    files.make_folder(folder)
    if not all(files.hard_link(_format.file_path(path, n), os.path.join(path, n)) for n in shared):
        message = "%s takes no hard links. To move one checkpoint, use `orbitlite pack`."
        logging.log_first_n(logging.INFO, message, 1, os.path.dirname(path))
    files.sync(folder)


class ProgramWeights:
    """The model's live weights, used in place of saved frozen weights whose files are damaged.

    If their hashes differ from the saved ones, `init_fn` is called once, since it may load them.
    """

    def __init__(self, contents: Contents, init_fn: Callable[[], object] | None) -> None:
        self._contents, self._init_fn = contents, init_fn

    def supply(self, checkpoint: CheckpointReader, lost: _Lost) -> _Lost:
        """Replaces `lost` slices by live ones of equal hash; returns those left. A collective."""
        lost = self._supply(checkpoint, lost)
        if self._init_fn is not None and any(self._contents.workers.exchange(bool(lost))):
            init_fn, self._init_fn = self._init_fn, None
            try:
                init_fn()
            except Exception as error:  # It is the user's code, and its source may be gone by now.
                logging.warning("`init_fn` could not supply the damaged frozen weights: %s", error)
            lost = self._supply(checkpoint, lost)
        return lost

    def _supply(self, checkpoint: CheckpointReader, lost: _Lost) -> _Lost:
        index, left = self._contents.variable_index(), dict(lost)
        wanted = {path for paths in self._contents.workers.exchange([*lost]) for path in paths}
        for path in sorted(wanted):  # All workers take part in gathering each.
            stored = checkpoint.manifest.variables[path]
            own = index.find(path, stored)
            if own is None or not index.records[own].fits(stored):
                continue
            whole = layout_of(index.variables[own]).read_whole()
            for piece in left.pop(path, ()):
                with tf.device("CPU:0"):  # A slice would keep all of a gathered variable alive.
                    value = regions.cut(whole, piece.region)
                    value = tf.raw_ops.DeepCopy(x=value) if piece.region else tf.identity(value)
                if digest(value) == piece.sha256:
                    checkpoint.substitutes[piece] = value
                else:
                    left.setdefault(path, []).append(piece)
        return left


def verify_frozen(
    checkpoint: CheckpointReader, bundles: set[str], workers: Workers, own: ProgramWeights | None
) -> None:
    """Raises Damaged for corrupt frozen weights that the live model (`own`) lacks. A collective."""
    faults: dict[str, str] = {}
    with together(workers):
        for bundle in sorted(bundles):
            try:
                checkpoint.verify([bundle])
            except Damaged as error:
                faults[bundle] = str(error)
        lost = _lost_in(checkpoint, faults)
    if not (damaged := {bundle for found in workers.exchange([*faults]) for bundle in found}):
        return
    _damaged.update(_format.file_path(checkpoint.path, bundle) for bundle in damaged)
    _fingerprints.clear()
    lost = own.supply(checkpoint, lost) if own else lost
    with together(workers):
        if lost:
            names = listed([f"`{name}`" for name in lost])
            remedy = "Resuming the run with a program that loads the same values repairs that."
            remedy = "The program does not have the saved values either." if own else remedy
            raise Damaged(f"{' '.join(faults.values())} It held the frozen {names}. {remedy}")
    for fault in faults.values():
        logging.warning("%s Nothing is lost: each weight was found with its saved hash.", fault)


def repoint(folder: RunFolder, previous: Manifest, newest: Manifest) -> None:
    """Points checkpoints with damaged frozen-weights files to the same weights in `newest`."""
    sound = {
        (stored.dtype, piece.region, piece.sha256, path): piece
        for path, stored in newest.variables.items()
        for piece in stored.pieces
        if _format.is_shared(piece.bundle)
    }

    def successors(manifest: Manifest) -> dict[Piece, Piece]:
        return {
            old: new
            for path, stored in manifest.variables.items()
            for old in stored.pieces
            if _format.is_shared(old.bundle)
            and (new := sound.get((stored.dtype, old.region, old.sha256, path), old)) != old
        }

    given_up = {piece.bundle for piece in successors(previous)}
    for step in folder.sharing(given_up):
        if step == newest.step or (manifest := folder.own_manifest(step)) is None:
            continue
        if not _are_intact(path := folder.path(step), manifest.files_of(given_up)):
            manifest = _with_pieces(manifest, successors(manifest), newest)
            link_into(path, manifest.files.keys() & newest.files.keys())
            with folder.changing(step):
                _format.commit(path, manifest)


def _with_pieces(manifest: Manifest, changes: Mapping[Piece, Piece], source: Manifest) -> Manifest:
    manifest = manifest.with_pieces(lambda _, stored: (changes.get(p, p) for p in stored.pieces))
    bundles = (piece.bundle for stored in manifest.variables.values() for piece in stored.pieces)
    used = set(filter(_format.is_shared, bundles))
    parts = [
        dataclasses.replace(p, files={n: m for n, m in p.files.items() if not _format.is_shared(n)})
        for p in manifest.parts
    ]
    parts[0].files |= source.files_of(used) | manifest.files_of(used)
    return dataclasses.replace(manifest, parts=parts)


def _lost_in(checkpoint: CheckpointReader, bundles: Container[str]) -> _Lost:
    lost = _Lost()
    for name, stored in checkpoint.manifest.variables.items():
        for piece in (piece for piece in stored.pieces if piece.bundle in bundles):
            with contextlib.suppress(Damaged, CannotRead):
                is_readable = piece.bundle in checkpoint.bundles
                if is_readable and digest(checkpoint.piece(stored, piece)) == piece.sha256:
                    continue
            lost.setdefault(name, []).append(piece)
    return lost


def _are_intact(folder: str, marks: Fingerprints) -> bool:
    """Whether a folder's files match their fingerprints. Unchanged files are read only once."""

    def is_sound(name: str) -> bool:
        path = os.path.join(folder, name)
        if (local := files.local_path(path)) is None:  # An object store guards its own bytes.
            return tf.io.gfile.stat(path).length == marks[name]["bytes"]
        if _format.fault_of_file(folder, name):
            return False
        status = os.stat(local)  # Not its ctime, which each new hard link changes.
        version = name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        if (found := _fingerprints.get(version)) is None:
            found = _fingerprints[version] = files.fingerprint(local)
        return found == marks[name]

    with contextlib.suppress(*files.ERRORS):
        return all(map(is_sound, marks))
    return False
