"""Plans must not wait for a thread of TensorFlow's pool that they hold themselves."""

import os
import subprocess
import sys

SETUP = """
import concurrent.futures
import numpy as np, orbitlite, tensorflow as tf, tf_keras as keras

x = np.linspace(0, 1, 150, dtype="float32").reshape(50, 3)

def build(plan, epochs):
    return orbitlite.Trainer(
        keras.Sequential([keras.layers.Dense(3, kernel_initializer="zeros")]),
        keras.optimizers.SGD(0.001),
        keras.losses.MeanSquaredError(),
        tf.data.Dataset.from_tensor_slices((x, x)).batch(4).repeat(epochs),
        options=orbitlite.TrainerOptions(plan=plan, accumulation_steps=3),
    )
"""

ONE_AFTER_ANOTHER = """
for plan in ("xla_step", "xla_loop"):
    trainer = build(plan, epochs=1)
    trainer.train(-1)
    print(int(trainer.global_step))
"""

SIDE_BY_SIDE = """
def losses(trainer):
    return tuple(float(trainer.train(50)["loss"]) for _ in range(10))

for plan in ("xla_step", "xla_loop"):
    alone, *others = trainers = [build(plan, epochs=None) for _ in range(3)]
    for trainer in trainers:
        trainer.train(13)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        together = set(threads.map(losses, others))
    print(together == {losses(alone)})
"""


def run(program, pool_size):
    environment = {**os.environ, "TF_NUM_INTEROP_THREADS": str(pool_size)}
    command = [sys.executable, "-c", SETUP + program]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_compiled_plans_run_on_a_pool_of_one_thread():
    done = run(ONE_AFTER_ANOTHER, pool_size=1)
    assert done.stdout.split() == ["5", "5"], done.stderr[-4000:]


def test_concurrent_trainers_give_the_bits_of_a_single_trainer():
    done = run(SIDE_BY_SIDE, pool_size=2)
    assert done.stdout.split() == ["True", "True"], done.stderr[-4000:]
