"""What the package promises as a whole: no import cycle, a quiet import, its Keras."""

import graphlib
import os
import pathlib
import subprocess
import sys

import grimp
import keras
import pytest
import tensorflow as tf

import orbitlite

ROOT = pathlib.Path(__file__).parents[1]


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and for type checkers count too."""
    graph = grimp.build_graph("orbitlite", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


IMPORTS_THEN_TRAINS = """
import contextlib, importlib, io, pkgutil, sys
import orbitlite, orbitlite.cli, orbitlite.distribute, orbitlite.dtensor, orbitlite.launch
assert "tensorflow" not in sys.modules

import numpy as np, tensorflow as tf, keras, tf_keras
from absl import flags
known, printed = set(flags.FLAGS), io.StringIO()
with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
    for module in pkgutil.walk_packages(orbitlite.__path__, "orbitlite."):
        importlib.import_module(module.name)
assert not printed.getvalue()
assert not {"mlflow", "wandb"} & set(sys.modules)
assert not [name for name in set(flags.FLAGS) - known
            if flags.FLAGS.find_module_defining_flag(name).startswith("orbitlite")]
strategy = orbitlite.distribute.get_strategy("mirrored", num_cpus=2)  # Needs an unstarted runtime.

assert tf.keras.Model is tf_keras.Model
for package in (tf.keras, keras):
    with strategy.scope():
        model = package.Sequential([package.Input((1,)), package.layers.Dense(1, use_bias=False)])
        model.compile(package.optimizers.SGD(0.5), "mse")
    orbitlite.fit(model, np.ones((4, 1), "float32"), np.full((4, 1), 3, "float32"), verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], 3, rtol=1e-5)
"""


def test_importing_changes_nothing_and_both_kerases_train_with_the_legacy_switch_on():
    result = subprocess.run(
        [sys.executable, "-c", IMPORTS_THEN_TRAINS],
        env={**os.environ, "TF_USE_LEGACY_KERAS": "1"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "door",
    [
        lambda model, data: orbitlite.Trainer(model, model.optimizer, tf.subtract, data),
        lambda model, data: orbitlite.Evaluator(model, tf.subtract, data),
        orbitlite.predict,
        orbitlite.fit,
    ],
)
def test_another_backend_of_keras_3_is_refused(door, monkeypatch):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    with pytest.raises(ValueError, match="backend is 'jax'.*KERAS_BACKEND=tensorflow"):
        door(model, tf.data.Dataset.from_tensors(([[1.0]], [[1.0]])))
