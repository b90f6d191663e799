"""A small language model with all that the memory options must not disturb."""

import numpy as np
import tensorflow as tf

import orbitlite
from tests.conformance import scenarios

VOCABULARY, WIDTH, LENGTH = 23, 8, 6
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(1, VOCABULARY, (22, LENGTH), np.int32)
TOKENS[np.arange(LENGTH) >= RANDOM.integers(2, LENGTH + 1, (22, 1))] = 0
LABELS = RANDOM.integers(VOCABULARY, size=TOKENS.shape, dtype=np.int32)
WEIGHTS = RANDOM.uniform(0, 2, TOKENS.shape).astype(np.float32)
ROUNDING = {"rtol": 2e-4, "atol": 2e-5}


def language_model(keras, *, tied=False, dropout=0.2, norm=False, dtype="float32", blocks=2):
    """It masks token 0, and each block adds a loss."""

    class Block(keras.layers.Layer):
        def __init__(self, name):
            super().__init__(name=name, dtype=dtype)
            self.supports_masking = True
            self.up = keras.layers.Dense(3 * WIDTH, "tanh", dtype=dtype, name="up")
            self.norm = keras.layers.BatchNormalization(dtype=dtype) if norm else None
            self.drop = keras.layers.Dropout(dropout, dtype=dtype)
            self.down = keras.layers.Dense(WIDTH, dtype=dtype, name="down")

        def call(self, x, training=None):
            hidden = self.up(x)
            self.add_loss(0.1 * tf.reduce_mean(tf.cast(hidden, tf.float32) ** 2))
            hidden = self.norm(hidden, training=training) if norm else hidden
            return x + self.down(self.drop(hidden, training=training))

    class Tied(keras.layers.Embedding):
        def call(self, inputs, reverse=False):
            if not reverse:
                return super().call(inputs)
            pair = [tf.cast(each, self.compute_dtype) for each in (inputs, self.embeddings * 1)]
            return tf.matmul(*pair, transpose_b=True)

    kind = getattr(keras.layers, "ReversibleEmbedding", Tied) if tied else keras.layers.Embedding
    embedding = kind(VOCABULARY, WIDTH, mask_zero=not tied, dtype=dtype, name="tokens")
    x = embedding(inputs := keras.Input((LENGTH,), dtype="int32"))
    for index in range(blocks):
        x = Block(f"block_{index}")(x)
    head = keras.layers.Dense(VOCABULARY, dtype=dtype, name="head")
    return scenarios.seeded(keras.Model(inputs, embedding(x, reverse=True) if tied else head(x)))


def data(batch_size=8, labels=LABELS, drop_remainder=False):
    arrays = tf.data.Dataset.from_tensor_slices((TOKENS, labels, WEIGHTS))
    return arrays.batch(batch_size, drop_remainder)


def whole_loss(keras, **settings):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **settings)


def adamw(keras):
    return keras.optimizers.AdamW(0.02, weight_decay=0.1, epsilon=0.01)


def adagrad(keras):
    return keras.optimizers.Adagrad(0.1)


def trainer_of(
    keras, strategy=None, *, loss=None, model=None, batches=None, metrics=(), rule=adamw, **options
):
    """`model` holds the arguments of `language_model`, and `rule` makes the optimizer."""
    strategy = strategy or tf.distribute.get_strategy()
    with strategy.scope():
        built = language_model(keras, **(model or {}))
        optimizer = rule(keras)
    return orbitlite.Trainer(
        built,
        optimizer,
        loss or whole_loss(keras),
        batches or data(),
        strategy=strategy,
        metrics=metrics,
        options=orbitlite.TrainerOptions(**{"plan": "graph", **options}),
    )


def outcome(trainer, steps=-1):
    """Trains, and returns the results and then all weights, in one vector."""
    results = trainer.train(steps)
    return np.hstack([*results.values(), scenarios.weights_of(trainer.strategy, trainer.model)])


def share_held(trainer):
    """Returns how much of the slots and averages the first replica holds."""
    entries = trainer.checkpointed_variables().entries()
    state = [entry.variable for entry in entries if entry.role in ("slot", "average")]
    first = [trainer.strategy.experimental_local_results(variable)[0] for variable in state]
    return sum(copy.numpy().size for copy in first) / sum(v.shape.num_elements() for v in state)
