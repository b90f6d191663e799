"""What the processes of test_two_processes.py run."""

import json
import os
import pathlib
import re
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from absl import flags

from orbitlite import CheckpointManager, Evaluator, cli, dtensor
from orbitlite._base import files
from orbitlite._input.feed import Feed
from orbitlite._placement.placement import placement_of
from orbitlite.data import ArraySource
from orbitlite.distribute import is_chief
from orbitlite.metrics import OverAllExamples

HERE = pathlib.Path(__file__).parent
TABLE = np.arange(16, dtype=np.float32).reshape(8, 2)
SMALL = {
    "trainer": {"train_steps": 4, "steps_per_loop": 2, "validation_steps": 2, "plan": "graph"},
    "task": {"num_layers": 1, "width": 8, "num_heads": 2, "sequence_length": 8},
}


class Identity(tf.Module):
    def __call__(self, x):
        return x


def save_in_shards(sharding, folder):
    """Returns the files that a restore reads, and the steps that are found after damage."""
    module, calls = tf.Module(), []
    with sharding.scope():
        module.table = tf.Variable(lambda: calls.append(1) or TABLE, shape=(8, 2), dtype=tf.float32)
        module.base = tf.Variable(np.ones((1024, 512), np.float32), trainable=False)
    with CheckpointManager(folder, {"model": module}, strategy=sharding) as manager:
        for _ in range(2):
            manager.save()
            module.table.assign(module.table.numpy() + 1)
        manager.sync()
        with mock.patch.object(files, "fingerprint", wraps=files.fingerprint) as verified:
            manager.restore_or_initialize()
        read = {re.sub(r"-\w{8}\..*", "", call.args[0]) for call in verified.call_args_list}
        tables = [module.table.numpy()]
        if not is_chief(sharding):
            next(folder.glob("ckpt-2/shards-1-*.data-*")).write_bytes(b"")
        manager.restore_or_initialize()
        tables.append(module.table.numpy())
    return {os.path.relpath(path, folder) for path in read}, tables, len(calls)


def run_text_lm(send, folder):
    sharding = dtensor.Sharding(dtensor.create_mesh({"batch": 2, "model": 2}, device_type="CPU"))
    module = tf.Module()
    module.w = tf.Variable([1.0, float(is_chief(sharding))])
    with pytest.raises(ValueError) as refusal:
        dtensor.materialize(module, sharding)
    send(str(refusal.value))
    differing, equal = tf.Module(), tf.Module()  # The second has the same path, and hides nothing.
    differing.v, equal.v = tf.Variable([float(is_chief(sharding))]), tf.Variable([1.0])
    with pytest.raises(ValueError, match="different values for 'v'"):
        placement_of(sharding).adopt([differing, equal])
    shuffled = tf.data.Dataset.range(20).shuffle(20).batch(20)
    feeds = [Feed(data, placement_of(sharding)) for data in (shuffled, lambda: shuffled)]
    send([next(iter(feed.look_ahead(1))).numpy().tolist() for feed in feeds])

    metrics = [OverAllExamples(lambda _, predictions: predictions, "rows")]
    data = ArraySource((TABLE[:7], TABLE[:7]), 4)
    evaluator = Evaluator(Identity(), tf.subtract, data, strategy=sharding, metrics=metrics)
    send(evaluator.evaluate()["rows"])

    rules = {"table|base": ("batch", None)}
    send(save_in_shards(dtensor.Sharding(sharding.mesh, rules), folder.with_name("shards")))

    command = [
        "orbitlite",
        "--experiment=text_lm",
        f"--model_dir={folder}",
        f"--config_file={HERE.parents[1] / 'configs' / 'text_lm_sharded.yaml'}",
        f"--params_override={json.dumps(SMALL)}",
    ]
    cli.define_flags()
    cli.main(flags.FLAGS(command))
    send("done")
