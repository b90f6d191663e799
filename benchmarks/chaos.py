"""Kills training runs with SIGKILL at random moments, and compares what they resume to.

    python -m benchmarks.chaos [--kills=100] [--seed=0] [--at-once=2]

Each trial starts a run, kills it, starts it again in new processes, and compares all its variables
and its `metrics.jsonl` with those of a run that was never killed and never saved.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import hashlib
import importlib
import itertools
import json
import os
import pathlib
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks import forked

LOOPS, STEPS_PER_LOOP = 32, 7
FIXTURES = pathlib.Path(__file__).parents[1] / "tests" / "checkpoint"


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a run's command would say.

    Attributes:
        update: An optimizer's name, or `lazy Adam`. Adamax takes Keras's own update.
        memory: The memory option: `recompute`, `chunks`, `limit` or `shards`.
        with_options: Adds float16 with a loss scale, accumulation, clipping and averages.
        from_format_1: Whether it goes on with a stored run of that format, which has its own model.
    """

    placement: str
    flavour: str
    plan: str
    update: str = "Adam"
    memory: str = ""
    with_options: bool = False
    from_format_1: bool = False

    @property
    def num_workers(self) -> int:
        return 2 if self.placement in ("two workers", "mesh") else 1

    @property
    def first_step(self) -> int:
        return 3 if self.from_format_1 else 0


# Each placement meets each update, each memory option and each format.
SETUPS = (
    Setup("one device", "keras", "auto", "Adam"),
    Setup("mirrored", "tf_keras", "graph", "Adam", "recompute"),
    Setup("two workers", "keras", "graph", "Adam", "chunks"),
    Setup("mesh", "tf_keras", "graph", "Adam", "limit"),
    Setup("one device", "tf_keras", "graph", "Adagrad", "recompute", with_options=True),
    Setup("mirrored", "keras", "graph", "Adagrad", "chunks"),
    Setup("two workers", "tf_keras", "graph", "Adagrad", "shards"),
    Setup("mesh", "keras", "graph", "Adagrad"),
    Setup("one device", "keras", "graph", "lazy Adam", "limit"),
    Setup("mirrored", "tf_keras", "graph", "lazy Adam", "shards"),
    Setup("two workers", "keras", "graph", "lazy Adam", with_options=True),
    Setup("mesh", "tf_keras", "graph", "SGD", "chunks"),
    Setup("one device", "tf_keras", "xla_loop", "Adamax", "chunks"),
    Setup("mirrored", "keras", "graph", "Adamax", "limit"),
    Setup("two workers", "tf_keras", "graph", "Adamax", "recompute"),
    Setup("mesh", "keras", "graph", "Adamax", "shards"),
    Setup("one device", "keras", "xla_step", "SGD"),
    Setup("mirrored", "tf_keras", "auto", "SGD"),
    Setup("two workers", "keras", "graph", "SGD", "limit"),
    Setup("mesh", "keras", "graph", "Adam", "recompute"),
    Setup("one device", "tf_keras", "graph", from_format_1=True),
    Setup("mirrored", "keras", "graph", memory="shards", from_format_1=True),
    Setup("two workers", "tf_keras", "graph", from_format_1=True),
    Setup("mesh", "keras", "graph", from_format_1=True),
)


@dataclasses.dataclass(frozen=True)
class Result:
    """How a run ended. `bits` has a digest for each worker."""

    plan: str
    first_step: int
    bits: tuple[str, ...]
    history: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Trial:
    """One kill, and what came of it."""

    setup: Setup
    was_saving: bool
    result: Result
    is_identical: bool

    @property
    def has_resumed(self) -> bool:
        """Whether the second start found a new checkpoint, and still had steps to take."""
        return self.setup.first_step < self.result.first_step < LOOPS * STEPS_PER_LOOP


def strategy_for(setup: Setup) -> Any:
    import orbitlite

    if setup.placement == "mesh":
        mesh = orbitlite.dtensor.create_mesh({"batch": 2}, device_type="CPU")
        return orbitlite.dtensor.Sharding(mesh, fsdp=True)
    return orbitlite.distribute.get_strategy(num_cpus=2 if setup.placement == "mirrored" else None)


def trainer_for(setup: Setup) -> Any:
    """Returns a Trainer with a shuffle, an embedding, dropout, BatchNorm and a frozen weight."""
    import numpy as np
    import tensorflow as tf

    import orbitlite
    from tests.checkpoint import small_runs

    keras, strategy = importlib.import_module(setup.flavour), strategy_for(setup)
    keras.utils.set_random_seed(0)
    is_lazy, _, name = setup.update.rpartition(" ")
    options = {
        "plan": setup.plan,
        "lazy_rows": bool(is_lazy),
        "recompute": "auto" if setup.memory == "recompute" else None,
        "memory_limit": "64GiB" if setup.memory == "limit" else None,
        "shard_optimizer": setup.memory == "shards",
    }
    if setup.from_format_1:
        return small_runs.trainer_of(keras, small_runs.source(), strategy, ema_decay=0.9, **options)
    if setup.with_options:
        keras.mixed_precision.set_global_policy("mixed_float16")
        options |= {"accumulation_steps": 2, "clip_norm": 1.0, "ema_decay": 0.9}

    ids = np.digitize(np.random.default_rng(0).normal(size=(100, 8)), np.linspace(-3, 3, 99))
    data = tf.data.Dataset.from_tensor_slices((ids, ids[:, 0] % 4))
    data = data.shuffle(64, seed=1).batch(16).repeat().prefetch(2)  # Its last batches are short.
    with strategy.scope():
        layers = keras.layers
        hidden = [layers.Dense(16, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
        table = [keras.Input((8,), dtype="int64"), layers.Embedding(100, 2), layers.Flatten()]
        model = keras.Sequential([*table, *hidden, layers.Dense(4)])
        frozen = tf.Variable(np.ones((1 << 18, 2), np.float32), trainable=False)
        optimizer = getattr(keras.optimizers, name)(0.01)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if setup.memory == "chunks":
        loss = orbitlite.losses.ChunkedCrossentropy(chunk_size=4)
    options = orbitlite.TrainerOptions(**options)
    trainer = orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)
    trainer.frozen = frozen  # Large enough to be written once, for all checkpoints.
    return trainer


def train(send: Callable[[Any], None], setup: Setup, folder: str, saves: bool) -> None:
    """The user's program. It sends None after each loop, and its result at the end."""
    import orbitlite
    from orbitlite._engine.memory.budget import Budget, MemoryPlan
    from orbitlite.reporting import MetricsFile

    # Beside the run's folder, so that the run that is never killed takes the same plan.
    os.environ["ORBITLITE_CACHE_DIR"] = os.path.join(os.path.dirname(folder), "cache")
    trainer = trainer_for(setup)
    expect_steps = trainer.expect_steps
    trainer.expect_steps = lambda left: expect_steps(left + 10**7)  # Else too short to be tuned.

    manager = orbitlite.CheckpointManager(folder, trainer, every_steps=14) if saves else None
    if setup.from_format_1 and not saves:
        orbitlite.CheckpointManager(folder, trainer, read_only=True).restore_or_initialize()
    controller = orbitlite.Controller(
        global_step=trainer.global_step,
        trainer=trainer,
        strategy=trainer.strategy,
        steps_per_loop=STEPS_PER_LOOP,
        checkpoint_manager=manager,
        train_actions=[lambda _: send(None)],
        reporters=[MetricsFile(os.path.join(folder, "metrics.jsonl"))],
    )
    first_step = int(trainer.global_step.numpy())
    if first_step == setup.first_step:
        # Only the first start is short of memory. A later one has to keep the checkpoint's choice.
        mock.patch.object(
            Budget, "_candidates", lambda *_: [MemoryPlan(2, recomputes=True)]
        ).start()
    controller.train(LOOPS * STEPS_PER_LOOP)
    values = (variable.numpy().tobytes() for variable in trainer.checkpointed_variables().values())
    send((trainer.plan, first_step, hashlib.sha256(b"".join(values)).hexdigest()))


def finish(setup: Setup, folder: str, saves: bool = True) -> Result:
    """Runs the program to its end."""
    with forked.job(train, setup, folder, saves, num_workers=setup.num_workers) as workers:
        ends = [next(filter(None, iter(worker.receive, ...))) for worker in workers]
    lines = map(json.loads, pathlib.Path(folder, "metrics.jsonl").read_text().splitlines())
    history = tuple((line["step"], line["loss"]) for line in lines)
    return Result(*ends[0][:2], tuple(end[2] for end in ends), history)


def kill(setup: Setup, folder: str, chance: random.Random) -> bool:
    """Starts the program and kills it. Returns whether a save was under way.

    The moment is a random loop and a random share of a loop's time, which stays within the run
    however busy the machine is. Of two workers, either may go first.
    """
    with forked.job(train, setup, folder, True, num_workers=setup.num_workers) as workers:
        workers[0].receive()
        # The tuner's choice, and the saves that replace a checkpoint of format 1, come early.
        last = 10 if setup.from_format_1 or setup.plan == "auto" else LOOPS - 2
        start, loops = time.monotonic(), chance.randrange(1, last)
        for _ in range(loops):
            workers[0].receive()
        time.sleep(chance.random() * (time.monotonic() - start) / loops)
        for worker in chance.sample(workers, len(workers)):
            worker.process.kill()
            time.sleep(chance.random() * 0.02)
    checkpoints = sorted(pathlib.Path(folder).glob("ckpt-*"), key=lambda path: int(path.name[5:]))
    return bool(checkpoints) and not (checkpoints[-1] / "manifest.json").exists()


def run_trials(setups: list[Setup], seed: int, at_once: int = 2) -> list[Trial]:
    """Kills and resumes one run for each setup."""

    unbroken: dict[Setup, Result] = {}

    def trial(index: int) -> Trial:
        setup = setups[index]
        with tempfile.TemporaryDirectory() as root:
            folder, other = (tempfile.mkdtemp(dir=root) for _ in range(2))
            for start in (folder, other) if setup.from_format_1 else ():
                shutil.copytree(FIXTURES / f"format_1_{setup.flavour}", start, dirs_exist_ok=True)
            was_saving = kill(setup, folder, random.Random(f"{seed} {index}"))
            result = finish(setup, folder)
            expected = unbroken.get(setup) or finish(setup, other, saves=False)
        if setup.plan != "auto":
            unbroken[setup] = expected
        is_identical = dataclasses.replace(result, first_step=setup.first_step) == expected
        print(f"{index}: {'the same' if is_identical else 'OTHER'} bits, {setup}", file=sys.stderr)
        return Trial(setup, was_saving, result, is_identical)

    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(trial, range(len(setups))))


def run(kills: int = 100, seed: int = 0, at_once: int = 2) -> bool:
    """Prints the outcome, and returns whether every run ended with the same bits."""
    start = time.monotonic()
    # Two processes, or tuning, cost about three times as much, and get a third of the turns.
    cheap = [setup for setup in SETUPS if setup.num_workers == 1 and setup.plan != "auto"]
    setups = itertools.islice(itertools.cycle([*SETUPS, *cheap, *cheap]), kills)
    trials = run_trials([*setups], seed, at_once)

    def counts(group: list[Trial]) -> list[int]:
        facts = [(t.is_identical, t.has_resumed, t.was_saving) for t in group]
        return [len(group), *map(sum, zip(*facts, strict=True))]

    groups = collections.defaultdict(list)
    for t in trials:
        setup = t.setup
        groups["placement", setup.placement].append(t)
        groups["Keras", setup.flavour].append(t)
        groups["plan", f"auto: {t.result.plan}" if setup.plan == "auto" else setup.plan].append(t)
        groups["update", setup.update].append(t)
        groups["memory", setup.memory or "no option"].append(t)
        groups["start", "format 1" if setup.from_format_1 else "nothing"].append(t)
    row = "{:10} {:15} {:>5} {:>10} {:>8} {:>9}".format
    print(row("", "", "kills", "identical", "resumed", "mid-save"))
    for key, group in sorted(groups.items()):
        print(row(*key, *counts(group)))
    _, identical, resumed, mid_save = counts(trials)
    print(f"Of {kills} runs, {identical} ended with the same bits.")
    print(f"{resumed} resumed from a checkpoint, and {mid_save} were killed in mid-save.")
    print(f"Took {time.monotonic() - start:.0f} s.")
    return identical == kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=min(os.cpu_count() or 1, 8))
    sys.exit(0 if run(**vars(parser.parse_args())) else 1)
