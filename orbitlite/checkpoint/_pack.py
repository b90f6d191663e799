"""Copies a checkpoint and its frozen weights into one self-contained folder."""

import contextlib
import dataclasses
import os
import uuid

import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.errors import CheckpointError
from orbitlite._base.sizes import in_batches
from orbitlite._variables.queries import bytes_of
from orbitlite.checkpoint import _bundles, _format, _loading
from orbitlite.checkpoint._bundles import TensorSlice
from orbitlite.checkpoint._errors import writing_to
from orbitlite.checkpoint._manifest import Manifest, bundle_of
from orbitlite.checkpoint._reading import CheckpointReader

_FILE_BYTES = 512 << 20  # It is in memory while it is written.


def pack(source: str | os.PathLike[str], destination: str | os.PathLike[str] | None = None) -> str:
    """Gathers a checkpoint, with its frozen weights, into one folder and one TensorFlow bundle.

    Args:
        source: A checkpoint, or a run's folder for its newest.
        destination: A new folder for the copy. Without it the checkpoint is packed in place, which
            is for a run that is not training, and refuses a `ckpt-N` that is a link.

    Returns:
        The folder, which can be moved anywhere, and resumed from as before.
    """
    target = None if destination is None else files.checked("destination", destination).rstrip("/")
    checkpoint = _loading.CheckpointFinder().find(files.checked("source", source))
    path = checkpoint.path
    target = path if target is None else target
    if destination is None and files.is_link(path):
        raise CheckpointError(
            f"{path} is a link, and packing it in place would change the checkpoint that it leads "
            "to. Give a `destination`, or name that checkpoint itself."
        )
    names = files.names_in(target)
    is_taken = _format.exists(target) or (names and _format.MARKER not in names)
    if destination is not None and is_taken:
        raise CheckpointError(f"`destination` is {target!r}, which has files. Name a new folder.")
    token = uuid.uuid4().hex[:8]
    with writing_to(target):
        _format.begin(target)
        try:
            packed = _copied(checkpoint, target, f"variables-0-{token}")
        except Exception:
            _format.abandon(target, token)
            raise
        _format.commit(target, packed)
        run, name = os.path.split(path)
        if destination is None and not _format.fault_of_file(run, _format.POINTER):
            with contextlib.suppress(tf.errors.NotFoundError):
                pointer = files.read(os.path.join(run, _format.POINTER))
                if checkpoint.manifest.bundle.encode() in pointer:  # Packing has replaced it.
                    _format.write_pointer(run, f"{name}/{packed.bundle}")
    return target


def _copied(checkpoint: CheckpointReader, target: str, bundle: str) -> Manifest:
    path, manifest = checkpoint.path, checkpoint.manifest
    checkpoint.expect(manifest.variables, {})
    pieces = ((of, piece) for of in manifest.variables.values() for piece in of.pieces)
    slices = (TensorSlice(of.key, checkpoint.piece(of, p), p.region, of.shape) for of, p in pieces)
    batches = in_batches(slices, lambda each: bytes_of(each.value), _FILE_BYTES)
    written = _bundles.write_in_batches(target, bundle, batches)
    parts = []
    for part in manifest.parts:
        own = {name: mark for name, mark in part.files.items() if bundle_of(name) == part.bundle}
        for name in own if target != path else ():
            files.remove(os.path.join(target, name))  # A link would be followed.
            tf.io.gfile.copy(os.path.join(path, name), os.path.join(target, name), overwrite=True)
            files.sync(os.path.join(target, name))
        parts.append(dataclasses.replace(part, files=own))
    parts[0].files |= written
    return dataclasses.replace(manifest, bundle=bundle, parts=parts).with_pieces(
        lambda _, of: (dataclasses.replace(piece, bundle=bundle, key=of.key) for piece in of.pieces)
    )
