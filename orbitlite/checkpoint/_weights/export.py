"""Writes a model's weights into a file that needs no orbitlite to be read."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.checks import require
from orbitlite._base.imports import import_extra
from orbitlite._base.regions import WHOLE
from orbitlite._base.sizes import in_batches
from orbitlite._placement.workers import Workers
from orbitlite._variables.layouts import layout_of
from orbitlite._variables.paths import joined
from orbitlite.checkpoint import _loading, _private
from orbitlite.checkpoint._errors import Mismatch, listed, together, writing_to
from orbitlite.checkpoint._manifest import Records, within
from orbitlite.checkpoint._weights import hdf5, keras_layout, safetensors_files
from orbitlite.checkpoint._weights.keras_layout import Extras
from orbitlite.checkpoint._weights.stored import LiveModel

_KERAS, _ONE_FILE, _SET = ".weights.h5", ".safetensors", ".safetensors.index.json"
FILE_BYTES = 2 << 30  # Of each file of a set, which is in memory while it is written.

Arrays = Iterator[tuple[str, np.ndarray]]


def export_weights(
    source: object,
    path: str | os.PathLike[str],
    *,
    name: str = "model",
    averages: bool = False,
    trainable_only: bool = False,
    merge_lora: bool = False,
) -> None:
    """Writes a model's weights as safetensors or for Keras's `load_weights`.

    Args:
        source: A checkpoint, or a run's folder for its newest, which needs no model code. Or a
            model or a Trainer, for which every worker must call this, and the chief writes. A
            checkpoint of format 1 has no paths, and none has the output of a layer's own
            `save_own_variables`: for those, `warm_start` the model and export the model.
        path: Ends in `.safetensors`, for each weight under its path and each adapter's scale, all
            in memory at once; in `.safetensors.index.json`, for files of 2 GiB, one in memory at a
            time; or in `.weights.h5`, for the Keras that trained the model.
        name: The model's key in the `state` that was saved. A Trainer's is `"model"`.
        averages: Whether each weight that has an average (`ema_decay`) is replaced by it.
        trainable_only: Whether to leave out what is frozen. With LoRA that leaves the adapters.
        merge_lora: Whether to add each adapter to its kernel, which must not be quantised. A
            `.weights.h5` file is always merged.

    Raises:
        CheckpointError: If the checkpoint cannot be read or lacks what is asked for, or if the
            file cannot be written. An existing file is then unchanged.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> orbitlite.checkpoint.export_weights(model, "model.weights.h5")
        >>> keras.models.clone_model(model).load_weights("model.weights.h5")
    """
    path = files.checked("path", path)
    remedy = f"End it in {_ONE_FILE}, {_SET} or {_KERAS}"
    require("path", path, path.endswith((_KERAS, _ONE_FILE, _SET)), remedy)
    is_keras = path.endswith(_KERAS)
    if trainable_only and (is_keras or merge_lora):
        other = "`merge_lora` changes frozen ones" if merge_lora else "Keras's files need them all"
        raise ValueError(f"`trainable_only` leaves weights out, but {other}. Drop one of the two.")

    if isinstance(source, str | os.PathLike):
        live, checkpoint = None, _loading.CheckpointFinder().find(files.checked("source", source))
        variables, layers = checkpoint.manifest.variables, checkpoint.manifest.keras_layers
        checkpoint.expect(checkpoint.records_of(name), {})
    else:
        live = LiveModel(source, name, "source")
        variables, layers = live.index.for_saving(), live.index.keras_layers()
    workers = live.workers if live else Workers()
    replaced = {v.owner: p for p, v in variables.items() if averages and v.role == "average"}
    if averages and not replaced:
        raise Mismatch(
            "`averages` is True, but there are none. Train with `ema_decay`, and export the "
            "Trainer or a checkpoint of format 2."
        )

    def read(full_path: str) -> tf.Tensor:
        dtype = variables[full_path].dtype  # An average may have more bits.
        full_path = replaced.get(full_path, full_path)
        if live:
            return tf.cast(layout_of(live.index.variables[full_path]).read_whole(), dtype)
        return checkpoint.reader(variables[full_path], dtype)([WHOLE])[0]

    own = within(variables, name)
    lora_scales = within({v.lora["b"]: v.lora["scale"] for v in own.values() if v.lora}, name)
    chosen: Records = {p: v for p, v in own.items() if v.role == "weight" or v.keras}
    if trainable_only:
        chosen = {p: v for p, v in chosen.items() if v.role == "weight" and not v.frozen}
        require("trainable_only", True, bool(chosen), "No weight is trainable. Leave it out")
    if merges := merge_lora or is_keras:
        chosen = _without_adapters(chosen, name, is_required=merge_lora)
    extras: dict[str, np.ndarray] = {}
    if is_keras:
        if live:
            found, covered = _extras_of(live)
        else:
            record = checkpoint.manifest.keras_extras.get(name, {})
            found, covered = keras_layout.extras_from_json(record, checkpoint.path), set()
        chosen, extras = _for_keras(chosen, found, covered, name, is_averaged=averages)

    def arrays() -> Arrays:
        for weight, stored in chosen.items():
            value = read(joined(name, weight))
            if merges and (lora := stored.lora):
                a, b = (tf.cast(read(lora[side]), tf.float32) for side in "ab")
                value = tf.cast(tf.cast(value, tf.float32) + lora["scale"] * (a @ b), value.dtype)
            yield from ((at, np.asarray(value)) for at in (stored.keras if is_keras else [weight]))
        yield from extras.items()

    if not is_keras:
        import_extra(safetensors_files.LIBRARY)
    pending = arrays()
    with together(workers):
        try:
            if workers.is_chief:
                _write(path, pending, layers.get(name, {}), lora_scales)
        finally:
            for _ in pending if workers.count > 1 else ():  # Reading is a collective.
                pass


def _extras_of(live: LiveModel) -> tuple[Extras, set[str]]:
    """Returns the arrays of layers that save more than variables, and those variables' paths."""
    layers = keras_layout.with_extras(live.model, keras_layout.groups_of(live.model))
    covered = (v for layer in layers.values() for v in _private.own_variables_of(layer))
    extras: Extras = {group: keras_layout.extras_of(layer) for group, layer in layers.items()}
    return extras, {*map(live.path_of, covered)}


def _for_keras(
    weights: Records, extras: Extras, covered: set[str], name: str, is_averaged: bool
) -> tuple[Records, dict[str, np.ndarray]]:
    lost = [
        path
        for path, stored in weights.items()
        if stored.key.rpartition("/")[0] != name
        # What a layer saves by itself is its weights as they are, and not their averages.
        or not (stored.keras or (path in covered and (stored.frozen or not is_averaged)))
    ]
    if lost := lost or [group or name for group, arrays in extras.items() if arrays is None]:
        raise Mismatch(
            f"Keras's place for {listed(lost)} is not known, as with a checkpoint of format 1, a "
            "part of a saved model, or a layer with its own `save_own_variables`. Export "
            "safetensors, or use `warm_start` and then the model's `save_weights`."
        )
    placed = {address for stored in weights.values() for address in stored.keras}
    others = {
        address: array
        for group, arrays in extras.items()
        for key, array in (arrays or {}).items()
        if (address := keras_layout.address_of(group, key)) not in placed
    }
    return {path: stored for path, stored in weights.items() if stored.keras}, others


def _without_adapters(weights: Records, name: str, is_required: bool) -> Records:
    adapted = {path: stored.lora for path, stored in weights.items() if stored.lora}
    if is_required and not adapted:
        raise Mismatch("`merge_lora` is True, but no layer has an adapter. Leave it out.")
    if coded := [path for path in adapted if not tf.as_dtype(weights[path].dtype).is_floating]:
        raise Mismatch(
            f"LoRA cannot be merged into the quantised {listed(coded)}. Export safetensors without "
            "`merge_lora`, or use the model's `save_weights`, which quantises anew."
        )
    adapters = {lora[side] for lora in adapted.values() for side in "ab"}
    return {path: stored for path, stored in weights.items() if joined(name, path) not in adapters}


def _write(
    path: str, arrays: Arrays, layers: Mapping[str, str], lora_scales: Mapping[str, float]
) -> None:
    """Writes an export in a scratch folder, then moves its files into place, `path` last."""
    folder, name = os.path.split(path)
    with writing_to(path):
        files.make_folder(folder)
        scratch = tempfile.mkdtemp(".partial", name, files.local_path(folder or "."))
        try:
            if name.endswith(_KERAS):
                hdf5.write(os.path.join(scratch, name), arrays, layers)
            elif name.endswith(_SET):
                _write_set(scratch, name, arrays, lora_scales)
            else:
                safetensors_files.write(os.path.join(scratch, name), dict(arrays), lora_scales)
            move = tf.io.gfile.copy if files.local_path(path) is None else tf.io.gfile.rename
            for written in sorted(os.listdir(scratch), key=name.__eq__):
                files.sync(os.path.join(scratch, written))
                move(os.path.join(scratch, written), os.path.join(folder, written), overwrite=True)
        finally:
            shutil.rmtree(scratch)


def _write_set(folder: str, index: str, arrays: Arrays, lora_scales: Mapping[str, float]) -> None:
    homes: dict[str, str] = {}
    total = 0
    batches = in_batches(arrays, lambda pair: pair[1].nbytes, FILE_BYTES)
    for number, batch in enumerate(batches, start=1):
        file = f"{index.removesuffix(_SET)}-{number:05}{_ONE_FILE}"
        safetensors_files.write(os.path.join(folder, file), dict(batch), lora_scales)
        homes |= {name: file for name, _ in batch}
        total += sum(array.nbytes for _, array in batch)
        batch.clear()
    record = {"metadata": {"total_size": total}, "weight_map": homes}
    files.write(os.path.join(folder, index), json.dumps(record, indent=1))
