"""A generative adversarial network (Goodfellow et al., 2014) that learns points on a ring.

Two optimizers take turns in one `Trainer.step`. The plan tuner, the strategy and exact resume need
no more code for that: stop it with Ctrl-C, start it again, and it goes on.

    python examples/gan.py /tmp/gan
"""

import sys
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import orbitlite

NOISE_SIZE = 4


class GanTrainer(orbitlite.Trainer):
    """The generator is the Trainer's `model`. The attributes set here are checkpointed too."""

    def __init__(self, data: Any, **settings: Any) -> None:
        super().__init__(mlp(NOISE_SIZE, 2), adam(), None, data, **settings)
        self.discriminator = mlp(2, 1)
        self.discriminator_optimizer = adam()

    def step(self, real: tf.Tensor) -> dict[str, tf.Tensor]:
        generator, judge = self.model, self.discriminator
        noise = tf.random.stateless_normal([tf.shape(real)[0], NOISE_SIZE], self.step_seed())

        # Each returns a loss for every example. `minimize` averages over the global batch.
        def misjudged() -> tf.Tensor:
            return tf.nn.softplus(-judge(real)) + tf.nn.softplus(judge(generator(noise)))

        def found_out() -> tf.Tensor:
            return tf.nn.softplus(-judge(generator(noise)))

        return {
            "discriminator_loss": self.minimize(
                misjudged, self.discriminator_optimizer, judge.trainable_variables
            ),
            "generator_loss": self.minimize(
                found_out, self.optimizer, generator.trainable_variables
            ),
        }


def mlp(inputs: int, outputs: int) -> keras.Model:
    """Returns a network with two hidden layers."""
    hidden = [keras.layers.Dense(64, activation="leaky_relu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs)])


def adam() -> keras.optimizers.Optimizer:
    """Returns Adam with the low momentum that keeps the two players from circling each other."""
    return keras.optimizers.Adam(1e-3, beta_1=0.5)


def ring(count: int, seed: int) -> np.ndarray:
    """Returns points near the circle of radius 2."""
    random = np.random.default_rng(seed)
    points = random.normal(2, 0.05, count) * np.exp(1j * random.uniform(0, 2 * np.pi, count))
    return np.stack([points.real, points.imag], axis=1).astype(np.float32)


def distance(generator: keras.Model) -> float:
    """Returns how far generated and real points lie from the nearest of the other kind."""
    noise = np.random.default_rng(2).standard_normal((1000, NOISE_SIZE), np.float32)
    gaps = np.linalg.norm(generator(noise).numpy()[:, None] - ring(1000, seed=1), axis=-1)
    return float(gaps.min(axis=0).mean() + gaps.min(axis=1).mean()) / 2


def main(model_dir: str, steps: int = 5000, plan: str = "auto") -> tuple[float, float]:
    """Trains up to that step, and returns the `distance` of a new generator and of this one."""
    strategy = orbitlite.distribute.get_strategy()
    keras.utils.set_random_seed(0)
    data = orbitlite.data.ArraySource(ring(10_000, seed=0), 128, shuffle=True, repeat=True)
    with strategy.scope():
        trainer = GanTrainer(data, strategy=strategy, options=orbitlite.TrainerOptions(plan=plan))
    before = distance(trainer.model)

    with orbitlite.CheckpointManager(model_dir, trainer, every_steps=1000) as manager:
        orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            strategy=strategy,
            steps_per_loop=500,
            checkpoint_manager=manager,
        ).train(steps)
    after = distance(trainer.model)
    print(f"Distance from the ring: {before:.2f} at first, {after:.2f} when trained")
    return before, after


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"Usage: python {sys.argv[0]} MODEL_DIR")
    main(sys.argv[1])
