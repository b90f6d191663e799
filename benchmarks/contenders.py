"""The training programs that race. Each trains without end, and calls `pause` after every loop."""

import functools
import importlib
import tempfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import orbitlite
from benchmarks.workloads import Workload

LOOP_STEPS = 100
_LOOPS = 10_000

Pause = Callable[[], None]
Contender = Callable[[Workload, tf.distribute.Strategy, Pause], None]


def engine(
    workload: Workload, strategy: tf.distribute.Strategy, pause: Pause, *, saves: bool = False
) -> None:
    """orbitlite's Trainer with its defaults: `plan="auto"`, and the guard against NaN."""
    keras = importlib.import_module("keras")
    with strategy.scope():
        model, optimizer = workload.build(keras), keras.optimizers.Adam()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    trainer = orbitlite.Trainer(model, optimizer, loss, workload.dataset(), strategy=strategy)
    with tempfile.TemporaryDirectory() as folder:
        manager = orbitlite.CheckpointManager(folder, trainer, every_steps=1000) if saves else None

        def between_loops(_: Any) -> None:
            if manager:
                manager.sync()  # A save must not go on in another contender's time.
            pause()

        orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            strategy=strategy,
            steps_per_loop=LOOP_STEPS,
            checkpoint_manager=manager,
            train_actions=[between_loops],
        ).train(_LOOPS * LOOP_STEPS)


def standard_trainer(
    workload: Workload,
    strategy: tf.distribute.Strategy,
    pause: Pause,
    *,
    package: str = "orbit",
    jit_compile: bool = False,
) -> None:
    """An Orbit program, run by Orbit or by orbitlite."""
    orbit, keras = importlib.import_module(package), importlib.import_module("keras")
    losses = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None)
    with strategy.scope():
        model, optimizer = workload.build(keras), keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
        mean_loss, global_step = keras.metrics.Mean(), orbit.utils.create_global_step()

    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(losses(y, model(x, training=True)))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        mean_loss.update_state(loss)
        global_step.assign_add(1)

    step_fn = tf.function(step, jit_compile=True) if jit_compile else step

    class Trainer(orbit.StandardTrainer):
        def train_loop_begin(self) -> None:
            mean_loss.reset_state()

        def train_step(self, iterator: Any) -> None:
            strategy.run(step_fn, args=next(iterator))

        def train_loop_end(self) -> dict[str, Any]:
            return {"loss": mean_loss.result()}

    orbit.Controller(
        global_step=global_step,
        trainer=Trainer(orbit.utils.make_distributed_dataset(strategy, workload.dataset())),
        strategy=strategy,
        steps_per_loop=LOOP_STEPS,
        train_actions=[lambda _: pause()],
    ).train(_LOOPS * LOOP_STEPS)


def fit(
    workload: Workload,
    strategy: tf.distribute.Strategy,
    pause: Pause,
    *,
    package: str,
    by_orbitlite: bool = False,
    **settings: Any,
) -> None:
    """`model.fit` of one Keras, or `orbitlite.fit`. An epoch is a loop."""
    keras = importlib.import_module(package)
    with strategy.scope():
        model = workload.build(keras)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(), loss, **settings)
    (functools.partial(orbitlite.fit, model) if by_orbitlite else model.fit)(
        workload.dataset(),
        epochs=_LOOPS,
        steps_per_epoch=LOOP_STEPS,
        verbose=0,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: pause())],
    )


def _fits(package: str) -> dict[str, Contender]:
    default = functools.partial(fit, package=package)
    fused = functools.partial(default, steps_per_execution=LOOP_STEPS)
    return {
        f"{package} fit": default,
        f"{package} fit, fused": functools.partial(fused, jit_compile=False),
        f"{package} fit, fused, XLA": functools.partial(fused, jit_compile=True),
    }


PEERS: dict[str, Contender] = {
    "Orbit": standard_trainer,
    "Orbit, XLA step": functools.partial(standard_trainer, jit_compile=True),
    **_fits("keras"),
    **_fits("tf_keras"),
}
OURS: dict[str, Contender] = {
    "orbitlite": engine,
    "orbitlite, checkpoints": functools.partial(engine, saves=True),
    "orbitlite.fit": functools.partial(fit, package="keras", by_orbitlite=True),
    "orbitlite, Orbit program": functools.partial(standard_trainer, package="orbitlite"),
}
