"""Recovers from damaged frozen weights, which every checkpoint of a run shares.

A manifest has the hash of each frozen piece, so a value with that hash is right wherever it comes
from. A restore takes it from the intact part of the file, or else from the program, which usually
loads the same pretrained weights at each start. The next save writes the weights again, and points
the earlier checkpoints to the new files.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping

import tensorflow as tf
from absl import logging

from orbitlite._base import regions
from orbitlite._placement.workers import Workers
from orbitlite._variables.layouts import layout_of
from orbitlite.checkpoint import _format, _frozen, _reading
from orbitlite.checkpoint._contents import Contents
from orbitlite.checkpoint._errors import CannotRead, Damaged, listed, together
from orbitlite.checkpoint._folder import Folder
from orbitlite.checkpoint._manifest import Manifest, Piece, bundle_of

# The pieces that no file has, by the paths of their variables.
_Lost = dict[str, list[Piece]]


class OwnWeights:
    """The program's live weights, as a source for frozen pieces whose files are damaged.

    Args:
        contents: The variables that are being restored.
        init_fn: The manager's `init_fn`, which may load the frozen weights. It is called once, if
            the live weights do not have the saved values.
    """

    def __init__(self, contents: Contents, init_fn: Callable[[], object] | None) -> None:
        self._contents, self._init_fn = contents, init_fn

    def supply(self, manifest: Manifest, lost: _Lost) -> _Lost:
        """Substitutes the lost pieces whose hash matches, and returns the rest. A collective."""
        lost = self._supply(manifest, lost)
        if self._init_fn is not None and any(self._contents.workers.exchange(bool(lost))):
            init_fn, self._init_fn = self._init_fn, None
            try:
                init_fn()
            except Exception as error:  # It is the user's code, and its source may be gone by now.
                logging.warning("`init_fn` could not supply the damaged frozen weights: %s", error)
            lost = self._supply(manifest, lost)
        return lost

    def _supply(self, manifest: Manifest, lost: _Lost) -> _Lost:
        catalogue, left = self._contents.catalogue(), dict(lost)
        wanted = {path for paths in self._contents.workers.exchange([*lost]) for path in paths}
        for path in sorted(wanted):  # All workers take part in gathering each.
            stored = manifest.variables[path]
            own = catalogue.find(path, stored)
            if own is None or not catalogue.described[own].fits(stored):
                continue
            whole = layout_of(catalogue.variables[own]).read_whole()
            for piece in left.pop(path, ()):
                value = _part_of(whole, piece.region)
                if _frozen.digest(value) == piece.sha256:
                    _reading.substitute(manifest, piece, value)
                else:
                    left.setdefault(path, []).append(piece)
        return left


def verify_frozen(
    path: str, manifest: Manifest, bundles: Iterable[str], workers: Workers, own: OwnWeights | None
) -> None:
    """Raises Damaged unless each piece of the `bundles` is readable or supplied. A collective."""
    faults: dict[str, str] = {}
    with together(workers):
        for bundle in sorted(bundles):
            try:
                _reading.verify(path, manifest, {bundle})
            except Damaged as error:
                faults[bundle] = str(error)
        lost = _lost_in(path, manifest, faults) if faults else {}
    if not (damaged := {bundle for found in workers.exchange([*faults]) for bundle in found}):
        return
    for bundle in damaged:
        _frozen.note_damage(path, bundle)
    lost = own.supply(manifest, lost) if own else lost
    with together(workers):
        if lost:
            names = listed([f"`{name}`" for name in lost])
            remedy = "Resuming the run with a program that loads the same values repairs that."
            remedy = "The program does not have the saved values either." if own else remedy
            raise Damaged(f"{' '.join(faults.values())} It held the frozen {names}. {remedy}")
    for fault in faults.values():
        logging.warning("%s Nothing is lost: each weight was found with its saved hash.", fault)


def repoint(folder: Folder, previous: Manifest, newest: Manifest) -> None:
    """Points earlier checkpoints to the frozen pieces that the newest save had to write again."""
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
        marks = {name: m for name, m in manifest.files.items() if bundle_of(name) in given_up}
        if not _frozen.are_sound(path := folder.path(step), marks):
            manifest = _with_pieces(manifest, successors(manifest), newest)
            _frozen.link_into(path, manifest.files.keys() & newest.files.keys())
            with folder.changing(step):
                _format.commit(path, manifest)


def _with_pieces(manifest: Manifest, changes: Mapping[Piece, Piece], source: Manifest) -> Manifest:
    """Returns a manifest with some pieces replaced by those of `source`, and their files."""
    manifest = manifest.with_pieces(lambda _, stored: (changes.get(p, p) for p in stored.pieces))
    used = {piece.bundle for stored in manifest.variables.values() for piece in stored.pieces}
    parts = [
        dataclasses.replace(p, files={n: m for n, m in p.files.items() if not _format.is_shared(n)})
        for p in manifest.parts
    ]
    known = source.files | manifest.files
    parts[0].files |= {
        n: m for n, m in known.items() if _format.is_shared(n) and bundle_of(n) in used
    }
    return dataclasses.replace(manifest, parts=parts)


def _lost_in(path: str, manifest: Manifest, bundles: Mapping[str, str]) -> _Lost:
    """Returns the pieces of damaged bundles that cannot be read with their saved hashes."""
    reading, lost = _reading.Reading(path, manifest), _Lost()
    for name, stored in manifest.variables.items():
        for piece in (piece for piece in stored.pieces if piece.bundle in bundles):
            with contextlib.suppress(Damaged, CannotRead):
                is_readable = _reading.is_open(manifest, piece.bundle)
                if is_readable and _frozen.digest(reading.piece(stored, piece)) == piece.sha256:
                    continue
            lost.setdefault(name, []).append(piece)
    return lost


def _part_of(whole: tf.Tensor, region: regions.Region) -> tf.Tensor:
    """Copies a region of a value. A slice would keep all of a gathered variable alive."""
    with tf.device("CPU:0"):
        return tf.raw_ops.DeepCopy(x=regions.cut(whole, region)) if region else tf.identity(whole)
