"""Trains on Grain's worker processes, and signals its own process group at a chosen step.

    python grain_job.py FOLDER DOOR SIGNAL

Its imports wait for `main`, since each of Grain's processes imports this file.
"""

import logging
import os
import signal
import sys


def example(index):
    return [float(index % 7), float(index % 3)], [float(index % 5)]


def main(folder, door, number=0):
    import grain
    import keras
    import numpy as np

    import orbitlite

    keras.utils.set_random_seed(0)
    rows = [tuple(np.array(part, "float32") for part in example(i)) for i in range(120)]
    data = grain.MapDataset.source(rows).shuffle(seed=1).batch(2).to_iter_dataset()
    if int(number):
        data = data.mp_prefetch(grain.MultiprocessingOptions(1, per_worker_buffer_size=1))
    reads = []

    def count(batch):
        reads.append(None)
        if len(reads) == 25 and int(number):
            os.killpg(0, int(number))
        return batch

    data = orbitlite.data.Batches(data, count)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    options = orbitlite.TrainerOptions(plan="graph")
    if door == "fit":
        orbitlite.fit(model, data, verbose=0, model_dir=folder, options=options, steps_per_loop=20)
    else:
        loss = keras.losses.MeanSquaredError()
        trainer = orbitlite.Trainer(model, model.optimizer, loss, data, options=options)
        with orbitlite.CheckpointManager(folder, trainer) as manager:
            orbitlite.Controller(
                global_step=trainer.global_step,
                trainer=trainer,
                steps_per_loop=20,
                checkpoint_manager=manager,
                reporters=[],
            ).train(60)
    return model.get_weights()[0].tobytes()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.basicConfig(level=logging.INFO)
    main(*sys.argv[1:])
