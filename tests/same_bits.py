"""Proves that a change is neutral: `python -m tests.same_bits COMMIT [PROGRAM ...]`.

Trains each program on the `graph` plan, with the package of that commit and with the working
tree's, and compares all results bit for bit. A program's name may end in `-keras` or `-tf_keras`.
Without that, it runs with both. The commit's results are kept in the temporary folder.
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
import tensorflow as tf

import orbitlite
from tests import thinning
from tests.conformance import scenarios
from tests.released import programs, record

ROOT = pathlib.Path(__file__).parents[1]


def replicas(keras, folder, part, seed):
    """Sparse gradients, empty shards, accumulation, loss scaling, evaluation and `predict`."""
    strategy = orbitlite.distribute.get_strategy("mirrored", num_cpus=2)
    return {
        f"{scenario.__name__}/{name}": value
        for scenario in (scenarios.uneven_batches, scenarios.accumulated, scenarios.overflowing)
        for name, value in scenario(keras, strategy, "graph").items()
    }


def memory_options(keras, folder, part, seed):
    """A loss in chunks, recomputation, groups and a sharded optimizer, with dropout."""
    strategy, layers = orbitlite.distribute.get_strategy("mirrored", num_cpus=2), keras.layers
    with strategy.scope():
        block = keras.Sequential([layers.Dense(8, "tanh"), layers.Dropout(0.2)], name="block")
        stack = [
            keras.Input((2,), dtype="int32"),
            layers.Embedding(6, 8),
            block,
            layers.Dense(6, name="head"),
        ]
        model, optimizer = scenarios.seeded(keras.Sequential(stack)), keras.optimizers.AdamW(0.05)
    groups = [orbitlite.ParameterGroup("bias", learning_rate_scale=0.5, weight_decay=0)]
    options = orbitlite.TrainerOptions(
        plan="graph", seed=1, recompute="block", shard_optimizer=True, groups=groups
    )
    data = tf.data.Dataset.from_tensor_slices((scenarios.TOKENS, scenarios.TOKENS[::-1])).batch(8)
    loss = orbitlite.losses.ChunkedCrossentropy("head", chunk_size=3)
    trainer = orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)
    return {"loss": trainer.train(3)["loss"], "weights": scenarios.weights_of(strategy, model)}


def convolution(keras, folder, part, seed):
    """The ops that the graph passes rewrite."""
    layers = keras.layers
    stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Activation("gelu")]
    stack += [layers.MaxPool2D(), layers.Flatten(), layers.LayerNormalization(), layers.Dense(1)]
    model = scenarios.seeded(keras.Sequential([keras.Input((6, 6, 2)), *stack]))
    images = np.sin(np.arange(40 * 72, dtype=np.float32)).reshape(40, 6, 6, 2)
    data = orbitlite.data.ArraySource((images, programs.Y), 8)
    options, loss = orbitlite.TrainerOptions(plan="graph"), keras.losses.MeanSquaredError()
    orbitlite.Trainer(model, keras.optimizers.Adam(0.02), loss, data, options=options).train(4)
    return {"weights": scenarios.weights_of(tf.distribute.get_strategy(), model)}


def _cases():
    from tests import same_bits  # A child process finds a function by its module's real name.

    own = (same_bits.replicas, same_bits.memory_options, same_bits.convolution)
    return {
        f"{program.__name__}-{flavour}": (program, flavour)
        for program in (*programs.ALL, *own)
        for flavour in thinning.FLAVOURS
    }


def _results(name):
    with tempfile.TemporaryDirectory() as scratch:
        return json.dumps(record.run(*_cases()[name], pathlib.Path(scratch, name), "whole", seed=0))


def _record(commit, names):
    """Returns a folder that holds the commit's results for those programs, a file each."""
    commit = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    store = pathlib.Path(tempfile.gettempdir(), f"orbitlite-bits-{os.getuid()}", commit)
    store.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in names if not (store / name).exists()]:
        with tempfile.TemporaryDirectory() as tree:
            archive = subprocess.check_output(["git", "archive", commit, "orbitlite"], cwd=ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
            for folder in ("tests", "benchmarks"):
                pathlib.Path(tree, folder).symlink_to(ROOT / folder)
            command = [sys.executable, "-m", "tests.same_bits", "--write", store, *missing]
            subprocess.run(command, cwd=tree, check=True, stdout=subprocess.DEVNULL)
    return store


def main(commit, *chosen):
    names = [name for name in _cases() if not chosen or {name, name.split("-")[0]} & set(chosen)]
    if not names:
        sys.exit(f"There is no program {chosen}. Choose among {', '.join(_cases())}.")
    store = _record(commit, names)
    different = [name for name in names if _results(name) != (store / name).read_text()]
    print(f"Equal bits: {len(names) - len(different)} of {len(names)}. Different: {different}")
    sys.exit(bool(different))


def write(store, *names):
    for name in names:
        pathlib.Path(store, name).write_text(_results(name))


if __name__ == "__main__":
    write(*sys.argv[2:]) if sys.argv[1] == "--write" else main(*sys.argv[1:])
