"""Code that the bundled experiments share: seeding, and building a Trainer and an Evaluator."""

from collections.abc import Callable

import keras

import orbitlite
from orbitlite._base.seeds import Seed
from orbitlite._base.types import Metric, Model, Nest, Strategy
from orbitlite._placement.workers import workers_of
from orbitlite.cli._config import Config


def set_global_seed(given: int | None, strategy: Strategy) -> None:
    """Sets Keras's global seed on every worker to `given`, or if None to one the chief picks."""
    seed = Seed(given)
    seed.agree(workers_of(strategy).exchange)
    keras.utils.set_random_seed(seed.value)


def classification_loops(
    config: Config,
    strategy: Strategy,
    model: Model,
    schedule: object,
    metric: Callable[[], Metric],
    splits: tuple[Nest, Nest],
) -> tuple[orbitlite.Trainer, orbitlite.Evaluator]:
    """Builds an AdamW Trainer on `splits[0]` and an Evaluator on `splits[1]`, for cross-entropy."""
    options, size = config.trainer, config.task.global_batch_size
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=config.task.weight_decay)
    data = orbitlite.data.ArraySource(splits[0], size, shuffle=True, seed=options.seed, repeat=True)
    trainer = orbitlite.Trainer(
        model, optimizer, loss, data, strategy=strategy, metrics=[metric()], options=options
    )
    held_out = orbitlite.data.ArraySource(splits[1], size)
    plan = "auto" if options.plan == "auto" else "graph"
    return trainer, orbitlite.Evaluator(
        model,
        loss,
        held_out,
        strategy=strategy,
        metrics=[metric()],
        weights=trainer.averages,
        plan=plan,
        loss_scope=options.loss_scope,
    )
