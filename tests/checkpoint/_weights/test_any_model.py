"""Whatever model Keras saves, `warm_start` loads, and whatever we export, Keras loads.

ORBITLITE_MODELS sets how many models of each Keras are drawn.
"""

import os

import numpy as np
import pytest

from orbitlite import CheckpointError, warm_start
from orbitlite.checkpoint import export_weights
from tests.checkpoint._weights.drawn_models import X, drawn, floats_of
from tests.checkpoint.test_format_2 import saved

SEEDS = range(int(os.environ.get("ORBITLITE_MODELS", 8)))
pytestmark = pytest.mark.filterwarnings("ignore")

# What writes each kind of file, by the file's name.
FILES = {
    "keras": {
        "a.weights.h5": lambda model, path: model.save_weights(path),
        "a.weights.json": lambda model, path: model.save_weights(path, max_shard_size=300 / 2**30),
        "a.keras": lambda model, path: model.save(path),
        "a.h5": lambda model, path: model.save(path),
    },
    "tf_keras": {
        "a.weights.h5": lambda model, path: model.save_weights(path),
        "a.keras": lambda model, path: model.save(path),
        "a.h5": lambda model, path: model.save_weights(path),
        "tensorflow": lambda model, path: model.save_weights(path),
    },
}


def values_of(model):
    """The outputs, and the weights unless an adapter may have been merged into them."""
    has_lora = any(getattr(layer, "lora_enabled", False) for layer in model._flatten_layers())
    return [model(X).numpy(), *(weight.numpy() for weight in floats_of(model) if not has_lora)]


def is_like(model, expected):
    pairs = zip(values_of(model), expected, strict=True)
    return all(np.allclose(*pair, rtol=1e-4, atol=1e-5) for pair in pairs)


def scrambled(model):
    for weight in floats_of(model):
        weight.assign(weight.numpy() + 1)
    return model


def keras_can(write, first, second, path, expected):
    """Whether Keras itself takes the weights from one model to the other through such a file."""
    try:
        write(first, path)
        scrambled(second).load_weights(path)
    except Exception:
        return False
    return is_like(second, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_weights_go_both_ways_between_keras_and_orbitlite(keras, tmp_path, record_property, seed):
    first, for_keras, for_us = (drawn(keras, seed) for _ in range(3))
    if not floats_of(first):
        pytest.skip("this model has no weights")
    expected, files = values_of(first), FILES[keras.__name__]
    able = [n for n in files if keras_can(files[n], first, for_keras, f"{tmp_path}/{n}", expected)]
    record_property("files", " ".join(able))
    for name in able:
        try:
            report = warm_start(scrambled(for_us), tmp_path / name, strict=True)
        except CheckpointError as error:  # That file lacks the config of a layer in another.
            assert name == "a.h5" and "does not record the `lora_alpha`" in str(error), name
            continue
        assert is_like(for_us, expected) and not report.unused, name

    saved(tmp_path / "run", model=first)
    for index, origin in enumerate([first, tmp_path / "run"] * ("a.weights.h5" in able)):
        try:
            export_weights(origin, path := f"{tmp_path}/{index}.weights.h5")
        except CheckpointError as error:  # Only the model has the code of such a layer.
            kinds = {type(layer).__name__ for layer in first._flatten_layers()}
            assert origin is not first and "OwnFormat" in kinds, error
            continue
        scrambled(for_keras).load_weights(path)
        warm_start(scrambled(for_us), path, strict=True)
        assert is_like(for_keras, expected) and is_like(for_us, expected)

    export_weights(tmp_path / "run", tmp_path / "a.safetensors")
    for path in (tmp_path / "run", tmp_path / "a.safetensors"):
        warm_start(scrambled(for_us), path, strict=True)
        assert is_like(for_us, expected) or "a.weights.h5" not in able
