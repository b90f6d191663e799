"""What checkpoints cost: the stall of a save, keeping many, and seeking in an ArraySource."""

import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

import orbitlite
from benchmarks.tables import print_table

MEGABYTES, NUM_VARIABLES, ROUNDS = 500, 100, 5


def seconds(work: Callable[[], object]) -> float:
    """Returns how long a call takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def stalls(folder: str) -> dict[str, float]:
    """Returns the median times for which each kind of save holds up a loop that updates it all.

    The snapshot is copy-on-write, so the first update after `save` pays for the copy. That counts.
    """
    size = MEGABYTES * 10**6 // 4 // NUM_VARIABLES
    weights = [tf.Variable(tf.random.uniform([size])) for _ in range(NUM_VARIABLES)]
    change = tf.random.uniform([size])
    manager = orbitlite.CheckpointManager(folder, {"weights": weights}, max_to_keep=1)
    plain = tf.train.CheckpointManager(tf.train.Checkpoint(weights=weights), f"{folder}/plain", 1)

    @tf.function
    def step() -> None:
        for weight in weights:
            weight.assign_add(change)

    def train_until_saved() -> int:
        steps = 1
        step()
        while manager.is_saving:
            step()
            steps += 1
        return steps

    step(), plain.save()
    times: dict[str, list[float]] = {}
    for _ in range(ROUNDS):
        usual = statistics.median(seconds(step) for _ in range(5))
        start = time.perf_counter()
        call, first = seconds(manager.save), seconds(step)
        steps = 1 + train_until_saved()
        lost = time.perf_counter() - start - steps * usual
        manager.sync()
        os.sync()
        blocking = seconds(plain.save)
        # TensorFlow returns with its files still in the page cache.
        measured = {
            "tf.train.Checkpoint, blocking": blocking,
            "the same, until it is on disk": blocking + seconds(os.sync),
            "orbitlite: the call": call,
            "orbitlite: stall (the call, and the next step's delay)": call + first - usual,
            "orbitlite: all time lost, sharing the cores until it is on disk": lost,
        }
        for name, value in measured.items():
            times.setdefault(name, []).append(value)
    manager.close()
    return {name: statistics.median(values) for name, values in times.items()}


def resumes(folder: str, steps: tuple[int, ...]) -> list[float]:
    """Returns the median time to restore a run saved at each step, and take its next step."""
    import tf_keras

    x = np.random.default_rng(0).normal(size=(100_000, 8)).astype(np.float32)
    source = orbitlite.data.ArraySource((x, x[:, :1]), 64, shuffle=True, repeat=True)
    model = tf_keras.Sequential([tf_keras.Input((8,)), tf_keras.layers.Dense(1)])
    loss, options = tf_keras.losses.MeanSquaredError(), orbitlite.TrainerOptions(plan="graph")
    trainer = orbitlite.Trainer(model, tf_keras.optimizers.SGD(), loss, source, options=options)
    trainer.train(1)
    feed = trainer.checkpointed_input()
    with orbitlite.CheckpointManager(folder, trainer) as manager:
        paths = []
        for step in steps:  # Put there rather than trained there, which would take hours.
            trainer.global_step.assign(step)
            feed.set_state({**feed.get_state(), "cursor": source.advanced(0, step)})
            paths.append(manager.save())
        rounds = [
            [seconds(lambda path=path: (manager.restore(path), trainer.train(1))) for path in paths]
            for _ in range(21)
        ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def keeping(folder: str, count: int) -> dict[str, float]:
    """Returns the times of a start and of a scored save, in a folder that keeps `count`."""
    state = {"weights": [tf.Variable(tf.zeros(4)) for _ in range(NUM_VARIABLES)]}

    def start() -> orbitlite.CheckpointManager:
        best = {"keep_best": 1, "best_metric": "loss", "higher_is_better": False}
        return orbitlite.CheckpointManager(folder, state, max_to_keep=count, **best)

    def save(step: int) -> None:
        manager.save(step)
        manager.record_metrics(step, {"loss": 1 / step})
        manager.sync()

    with start() as manager:
        save(1)
    for step in range(2, count + 1):  # Copied rather than saved, which would take minutes.
        shutil.copytree(f"{folder}/ckpt-1", f"{folder}/ckpt-{step}")
    os.sync()
    began = time.perf_counter()
    with start() as manager:
        starting = time.perf_counter() - began
        saves = [seconds(functools.partial(save, count + step)) for step in range(1, ROUNDS + 1)]
    return {
        f"making the manager, {count:,} kept": starting,
        f"a small save and its score, {count:,} kept": statistics.median(saves),
    }


def run() -> None:
    """Prints the times."""
    with tempfile.TemporaryDirectory() as folder:
        saves = stalls(f"{folder}/large")
        early, late = resumes(f"{folder}/small", (10, 10_000_000))
        kept = keeping(f"{folder}/100", 100) | keeping(f"{folder}/1000", 1000)
    times = {**saves, **kept, "resume at step 10": early, "resume at step 10,000,000": late}
    rows = [(name, f"{value * 1e3:.0f}") for name, value in times.items()]
    print_table(f"Saving {MEGABYTES} MB, and resuming an ArraySource", ("What", "ms"), rows)


if __name__ == "__main__":
    run()
