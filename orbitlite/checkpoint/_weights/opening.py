"""Opens what `warm_start` is given: a checkpoint, safetensors, or a file of Keras or TensorFlow."""

import contextlib
import json
import os
import tempfile
import zipfile

import h5py
import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.errors import CheckpointError
from orbitlite.checkpoint import _loading, _matching, _migrate
from orbitlite.checkpoint._errors import Damaged, Gone, together
from orbitlite.checkpoint._manifest import Manifest, within
from orbitlite.checkpoint._reading import CheckpointReader, pieces_for
from orbitlite.checkpoint._weights import hdf5, legacy_h5, safetensors_files, tf_checkpoint
from orbitlite.checkpoint._weights.stored import LazyArray, LiveModel, StoredWeights, nesting

# The weights in the folder of a pretrained model or a SavedModel.
_IN_A_FOLDER = (
    _IN_AN_ARCHIVE := "model.weights.h5",
    "model.weights.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "variables/variables.index",
)


def open_weights(
    path: str, live: LiveModel, may_guess: bool, stack: contextlib.ExitStack
) -> StoredWeights:
    """Opens a checkpoint or a weights file until `stack` closes, and reads no array. A collective.

    With `may_guess`, layers that differ from the model's in names alone are matched by position.
    """

    def needs(manifest: Manifest) -> set[str]:
        pieces = pieces_for(within(manifest.variables, live.name), live.variables)
        return {piece.bundle for _, piece in pieces}

    if found := _loading.CheckpointFinder(live.workers, needs).look_for(path):
        return _of_checkpoint(found, live, may_guess)
    with together(live.workers):
        return _of_file(path, live, may_guess, stack)


def _of_checkpoint(checkpoint: CheckpointReader, live: LiveModel, may_guess: bool) -> StoredWeights:
    ours, saved = live.records, checkpoint.records_of(live.name)
    checkpoint.expect(saved, live.variables)
    arrays = {
        name: LazyArray(stored.shape, tf.as_dtype(stored.dtype), checkpoint.reader(stored))
        for name, stored in saved.items()
    }
    optional = {name for name, stored in saved.items() if stored.role != "weight"}
    scales = within({v.lora["b"]: v.lora["scale"] for v in saved.values() if v.lora}, live.name)
    source = StoredWeights(checkpoint.path, arrays, optional=optional, lora_scales=scales)
    if (pairs := _migrate.pairs_by_position(checkpoint.manifest, ours, saved)) is None:
        may_guess &= not any(nesting(ours, saved, len(ours)))
        match = _matching.match(ours, saved, may_guess=may_guess)
        match.warn(checkpoint.path)
        pairs, source.renamed = match.pairs, match.ambiguous
    else:
        source.is_by_position = True
        source.renamed = live.renamed_layers({own: saved[name].name for own, name in pairs.items()})
    source.aliases = {own: name for own, name in pairs.items() if own != name}
    return source


def _of_file(
    path: str, live: LiveModel, may_guess: bool, stack: contextlib.ExitStack
) -> StoredWeights:
    try:
        if (path := _file_at(path)).endswith(".index"):
            return tf_checkpoint.open_weights(path.removesuffix(".index"), live)
        if path.endswith((".safetensors", ".safetensors.index.json")):
            return safetensors_files.open_weights(path, _local_set(path, stack), stack)
        parts, config = [], None
        if path.endswith(".keras"):
            with zipfile.ZipFile(_local(path, stack)) as archive:
                scratch = stack.enter_context(tempfile.TemporaryDirectory())
                parts = [archive.extract(_IN_AN_ARCHIVE, scratch)]
                config = json.loads(archive.read("config.json"))
        if parts or path.endswith((".h5", ".hdf5", ".weights.json")):
            h5 = [stack.enter_context(h5py.File(p, "r")) for p in parts or _local_set(path, stack)]
            shards = [hdf5.contents_of(file, path) for file in h5]
            if legacy_h5.is_legacy(h5[0]):
                return legacy_h5.open_weights(path, h5[0], live, may_guess)
            return hdf5.open_weights(path, shards, live, may_guess, config)
    except (CheckpointError, ImportError):
        raise
    except files.OutsideFolder as error:
        raise CheckpointError(f"{path} names a file outside its folder. {error}") from None
    except Exception as error:  # Each library has errors of its own.
        raise Damaged(
            f"{path} cannot be read: {type(error).__name__}: {error}. If it was cut short, or is "
            "only a Git LFS pointer, fetch it again."
        ) from error
    raise CheckpointError(
        f"{path} is no kind of weights that orbitlite knows. Use a checkpoint, or a file that ends "
        "in .safetensors, .safetensors.index.json, .keras, .h5 or .weights.json."
    )


def _file_at(path: str) -> str:
    if not tf.io.gfile.isdir(path):
        found = [*filter(tf.io.gfile.exists, [path, f"{path}.index"])]
    else:
        names = [*tf_checkpoint.pointed_at(path), *_IN_A_FOLDER]
        there = [name for name in names if tf.io.gfile.exists(os.path.join(path, name))]
        found = [files.inside(path, name) for name in there[:1]]
    if not found:
        raise Gone(
            f"There is no checkpoint at {path}, and no weights. Name a run's folder, a checkpoint, "
            "or a file of safetensors, Keras or TensorFlow."
        )
    return found[0]


def _local_set(path: str, stack: contextlib.ExitStack) -> list[str]:
    if not path.endswith(".json"):
        return [_local(path, stack)]
    names = tf.nest.flatten(json.loads(files.read(path))["weight_map"])
    parts = [files.inside(os.path.dirname(path), name) for name in dict.fromkeys(names)]
    return [_local(part, stack) for part in sorted(parts)]


def _local(path: str, stack: contextlib.ExitStack) -> str:
    if (local := files.local_path(path)) is None:
        local = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "copy")
        tf.io.gfile.copy(path, local)
    return local
