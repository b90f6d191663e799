"""The whole job on the real distilgpt2, which these tests download."""

import pathlib
import subprocess
import sys
import time

import keras
import numpy as np
import pytest

import orbitlite
from benchmarks import forked

keras_hub = pytest.importorskip("keras_hub")
pytestmark = pytest.mark.timeout(1800)

PRESET = "hf://distilbert/distilgpt2"
TOKENS = np.random.default_rng(0).integers(0, 50257, (16, 17), dtype=np.int32)
INPUTS = {"token_ids": TOKENS[:, :-1], "padding_mask": np.ones((16, 16), np.int32)}
PROBE = {name: rows[:1] for name, rows in INPUTS.items()}
# It builds the model with random weights, so its logits can only come from the file.
WITHOUT_ORBITLITE = f"""
import sys
sys.modules["orbitlite"] = None
import keras_hub, numpy as np
model = keras_hub.models.GPT2CausalLM.from_preset({PRESET!r}, load_weights=False, preprocessor=None)
model.load_weights("model.weights.h5")
np.save("logits.npy", model(dict(np.load("probe.npz"))))
"""


def pretrained():
    keras.utils.set_random_seed(0)
    return keras_hub.models.GPT2CausalLM.from_preset(PRESET, preprocessor=None)


def train(model, folder, steps, strategy=None, actions=()):
    trainer = orbitlite.Trainer(
        model,
        keras.optimizers.AdamW(1e-4),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        orbitlite.data.ArraySource((INPUTS, TOKENS[:, 1:]), 2, repeat=True),
        strategy=strategy,
        options=orbitlite.TrainerOptions(plan="graph"),
    )
    with orbitlite.CheckpointManager(folder, trainer, every_steps=2, max_to_keep=2) as manager:
        controller = orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            strategy=strategy,
            steps_per_loop=2,
            checkpoint_manager=manager,
            train_actions=actions,
        )
        first = int(trainer.global_step.numpy())
        controller.train(first + steps)
    return first


def train_sharded(send, folder):
    mesh = orbitlite.dtensor.create_mesh({"batch": 2}, device_type="CPU")
    train(pretrained(), folder, 1000, orbitlite.dtensor.Sharding(mesh, fsdp=True), [send])


def exported_logits(folder):
    command = [sys.executable, "-m", "orbitlite", "export", folder, folder / "model.weights.h5"]
    subprocess.run(command, check=True, timeout=600)
    np.savez(folder / "probe.npz", **PROBE)
    subprocess.run([sys.executable, "-c", WITHOUT_ORBITLITE], cwd=folder, check=True, timeout=600)
    return np.load(folder / "logits.npy")


def size_of(folder):
    return sum(file.stat().st_size for file in pathlib.Path(folder).glob("*") if file.is_file())


def test_distilgpt2_trains_sharded_is_killed_resumes_on_one_process_and_is_exported(tmp_path):
    model = pretrained()
    before = model(PROBE)
    with forked.job(train_sharded, tmp_path, num_workers=2) as workers:
        for _ in range(3):
            workers[0].receive(timeout=900)
        time.sleep(0.2)  # Into the next save.
    shards = [path.stat().st_size for path in tmp_path.glob("ckpt-2/shards-*.data*")]
    assert len(shards) == 2 and min(shards) > 0.45 * size_of(tmp_path / "ckpt-2")
    assert train(model, tmp_path, 2) >= 2
    assert np.abs(model(PROBE) - before).max() > 0.1
    np.testing.assert_array_equal(exported_logits(tmp_path), model(PROBE))


def test_a_lora_checkpoint_is_small_and_is_exported_merged(tmp_path):
    model = pretrained()
    before = model(PROBE)
    model.backbone.enable_lora(8)
    train(model, tmp_path, 6)
    print(
        f"A checkpoint: {size_of(tmp_path / 'ckpt-6'):,}; frozen: {size_of(tmp_path / 'frozen'):,}"
    )
    assert size_of(tmp_path / "frozen") < 4 * model.count_params()
    assert size_of(tmp_path / "ckpt-6") < 0.05 * size_of(tmp_path / "frozen")
    assert np.abs(model(PROBE) - before).max() > 0.01
    np.testing.assert_allclose(exported_logits(tmp_path), model(PROBE), atol=1e-3)
