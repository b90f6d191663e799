"""Plans must not wait for a thread of TensorFlow's pool that they hold themselves."""

import os
import subprocess
import sys

PROGRAM = """
import numpy as np, orbitlite, tensorflow as tf, tf_keras as keras

x = np.ones((50, 3), "float32")
for plan in ("xla_step", "xla_loop"):
    trainer = orbitlite.Trainer(
        keras.Sequential([keras.layers.Dense(3)]),
        keras.optimizers.SGD(),
        keras.losses.MeanSquaredError(),
        tf.data.Dataset.from_tensor_slices((x, x)).batch(4),
        options=orbitlite.TrainerOptions(plan=plan, accumulation_steps=3),
    )
    trainer.train(-1)
    print(int(trainer.global_step))
"""


def test_compiled_plans_run_on_a_pool_of_one_thread():
    environment = {**os.environ, "TF_NUM_INTEROP_THREADS": "1"}
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["5", "5"], done.stderr[-4000:]
