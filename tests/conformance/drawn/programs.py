"""The parts that a program is drawn from: layers, losses, metrics, optimizers and data."""

import dataclasses
import importlib

import numpy as np
import tensorflow as tf

import orbitlite

STEP_ROWS = 24  # The examples of one update, however they are split.
_LENGTH, _WIDTH, _IDS, _CLASSES = 4, 4, 7, 3


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    flavour: str
    door: str  # "trainer", "compute_loss" (a Trainer that overrides it) or "fit".
    layers: tuple[str, ...]
    traits: tuple[str, ...]
    loss: str
    reduction: str | None
    metrics: tuple[str, ...]
    optimizer: str
    last_rows: int  # Of the short third step.

    @property
    def keras(self):
        return importlib.import_module(self.flavour)

    @property
    def is_per_token(self):
        return self.loss in PER_TOKEN_LOSSES

    def uses(self, *names):
        return not {*self.layers, *self.traits, self.loss}.isdisjoint(names)


# Layers. Each maps [rows, positions, width] to the same shape.


def _backward(change):
    """Returns the identity, with a gradient that goes through `change`."""
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda gradient: change(gradient)))


def _centred(x, among):
    return x - tf.reduce_mean(among, axis=0)


def _penalised(reduce, rate):
    def call(layer, x):
        layer.add_loss(rate * reduce(tf.square(x)))
        return x

    return call


def _own(call, **make_parts):
    """Returns what makes a layer that computes `call(layer, x)`, with those attributes."""

    def make(keras):
        class Own(keras.layers.Layer):
            def __init__(self):
                super().__init__()
                self.supports_masking = True
                for name, make_part in make_parts.items():
                    setattr(self, name, make_part(keras, self))

            def call(self, x):
                return call(self, x)

        return Own()

    return make


LAYERS = {
    "dense": lambda keras: keras.layers.Dense(_WIDTH, "tanh"),
    "positions": _own(
        lambda layer, x: x + layer.table(tf.range(_LENGTH)),
        table=lambda keras, _: keras.layers.Embedding(_LENGTH, _WIDTH),
    ),
    "attention": _own(
        lambda layer, x: x + layer.attend(x, x),
        attend=lambda keras, _: keras.layers.MultiHeadAttention(2, 2),
    ),
    "dropout": lambda keras: keras.layers.Dropout(0.3),
    "clip_each": _own(lambda _, x: _backward(lambda g: tf.clip_by_value(g, -3e-3, 3e-3))(x)),
    "clip_norm": _own(lambda _, x: _backward(lambda g: tf.clip_by_norm(g, 0.02))(x)),
    "mean_add_loss": _own(_penalised(tf.reduce_mean, 0.3)),
    "summed_add_loss": _own(_penalised(tf.reduce_sum, 0.003)),
    "activity_l2": lambda keras: keras.layers.Dense(_WIDTH, "tanh", activity_regularizer="l2"),
    "kernel_l2": lambda keras: keras.layers.Dense(_WIDTH, "tanh", kernel_regularizer="l2"),
    "batch_norm": lambda keras: keras.layers.BatchNormalization(momentum=0.5),
    "synced_norm": lambda keras: keras.layers.BatchNormalization(momentum=0.5, synchronized=True),
    "centre": _own(lambda _, x: _centred(x, x)),
    "gated_centre": _own(
        lambda layer, x: x + layer.gate * _centred(x, x),
        gate=lambda _, layer: layer.add_weight(name="gate", shape=[_WIDTH], initializer="zeros"),
    ),
    "gathered_centre": _own(lambda _, x: _centred(x, orbitlite.distribute.all_gather(x))),
}
COUPLED_LAYERS = ("clip_norm", "centre", "gated_centre")
# The chance of each. Without "embedding" the input is floats, and without "dataset" it is arrays.
TRAITS = {"embedding": 0.4, "mask": 0.4, "zero_head": 0.15, "two_outputs": 0.2, "dataset": 0.5}


def model_of(program):
    """Returns the model, with the same weights in every process."""
    keras, layers, is_masked = program.keras, program.keras.layers, program.uses("mask")
    if program.uses("embedding"):
        inputs = keras.Input((_LENGTH,), dtype="int32")
        x = layers.Embedding(_IDS, _WIDTH, mask_zero=is_masked)(inputs)
    else:
        inputs = keras.Input((_LENGTH, _WIDTH))
        x = layers.Dense(_WIDTH)(layers.Masking()(inputs) if is_masked else inputs)
    for name in program.layers:
        x = LAYERS[name](keras)(x)
    pooled = layers.GlobalAveragePooling1D()(x)
    head = layers.Dense(
        _CLASSES,
        "sigmoid" if program.loss == "dice" else None,
        kernel_initializer="zeros" if program.uses("zero_head") else "glorot_uniform",
        name="classes",
    )
    outputs = head(x if program.is_per_token else pooled)
    if program.uses("two_outputs"):
        outputs = [outputs, layers.Dense(1, name="amount")(pooled)]
    model, rng = keras.Model(inputs, outputs), np.random.default_rng(program.seed)
    model.set_weights([rng.normal(0, 0.5, w.shape) if w.std() else w for w in model.get_weights()])
    return model


# Losses and metrics. Labels are one-hot rows, or for a loss per token the indices of classes.


def squared_error(y, p):
    return tf.reduce_mean(tf.square(y - p), axis=-1)


def _masked_ratio(y, p):
    return tf.reduce_sum(squared_error(y, p) * y[:, 0]) / tf.maximum(tf.reduce_sum(y[:, 0]), 1.0)


def _dice(y, p):
    return 1 - tf.reduce_mean(2 * tf.reduce_sum(y * p, axis=0) / tf.reduce_sum(y + p, axis=0))


def _in_batch_softmax(y, p, gather=tf.identity):
    queries, keys = p + y, tf.tanh(p) + y
    scores = tf.matmul(queries, gather(keys), transpose_b=True)
    return tf.reduce_logsumexp(scores, axis=1) - tf.reduce_sum(queries * keys, axis=1)


def _pairwise_ranking(y, p):
    is_better = tf.nn.relu(y[:, :1] - y[None, :, 0])
    return tf.reduce_mean(is_better * tf.nn.softplus(p[None, :, 0] - p[:, :1]), axis=1)


def _class_balanced(y, p):
    """On rows that hold none of the rare class, it cannot be told from a loss per example."""
    is_rare = y[:, -1]
    odds = tf.reduce_sum(1 - is_rare) / tf.maximum(tf.reduce_sum(is_rare), 1.0)
    return squared_error(y, p) * (1 + is_rare * odds)


LOSS_FUNCTIONS = {
    "per_example": squared_error,
    "scalar_mean": lambda y, p: tf.reduce_mean(squared_error(y, p)),
    "scalar_sum": lambda y, p: tf.reduce_sum(squared_error(y, p)),
    "masked_ratio": _masked_ratio,
    "dice": _dice,
    "in_batch": _in_batch_softmax,
    "gathered": lambda y, p: _in_batch_softmax(y, p, orbitlite.distribute.all_gather),
    "pairwise": _pairwise_ranking,
    "balanced": _class_balanced,
}
PER_TOKEN_LOSSES = ("tokens", "chunked")
LOSS_OBJECTS = ("stock", *PER_TOKEN_LOSSES)
SCALAR_LOSSES = ("scalar_mean", "scalar_sum", "masked_ratio", "dice")


def losses_of(program):
    """Returns the loss of each output."""
    stock = program.keras.losses
    settings = {"reduction": program.reduction} if program.reduction else {}
    if program.loss == "stock":
        loss = stock.CategoricalCrossentropy(from_logits=True, **settings)
    elif program.loss == "tokens":
        loss = stock.SparseCategoricalCrossentropy(from_logits=True, **settings)
    elif program.loss == "chunked":
        loss = orbitlite.losses.ChunkedCrossentropy(chunk_size=10, **settings)
    elif program.loss == "dice" and program.flavour == "keras" and program.door != "compute_loss":
        loss = stock.Dice()
    else:
        loss = LOSS_FUNCTIONS[program.loss]
    return [loss, squared_error] if program.uses("two_outputs") else [loss]


def spread(y, p):
    return tf.reduce_max(p, axis=-1) - tf.reduce_min(p, axis=-1)


def batch_f1(y, p):
    return 1 - _dice(y, tf.sigmoid(p))


def drift(y, p, sample_weight=1.0):
    """A NumPy function that changes if an example is lost, repeated or out of order."""
    return np.mean(np.cumsum(sample_weight * np.sum(y * p, axis=-1)))


def _running_maximum(keras):
    class RunningMaximum(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="maximum")
            self.largest = self.add_weight(name="largest", shape=(), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.largest.assign(tf.maximum(self.largest, tf.reduce_max(tf.abs(y_pred))))

        def result(self):
            return tf.identity(self.largest)

    return RunningMaximum()


METRICS = {
    "accuracy": lambda keras: keras.metrics.CategoricalAccuracy(),
    # With many thresholds, rounding would now and then carry a prediction across one.
    "auc": lambda keras: keras.metrics.AUC(10, name="auc", from_logits=True),
    "function": lambda _: spread,
    "batch_f1": lambda _: batch_f1,
    "maximum": _running_maximum,
    "over_all": lambda _: orbitlite.metrics.OverAllExamples(drift),
}
TOKEN_METRICS = {
    "accuracy": lambda keras: keras.metrics.SparseCategoricalAccuracy(),
    "function": lambda _: spread,
}


def metrics_of(program, without=None):
    makers = TOKEN_METRICS if program.is_per_token else METRICS
    metrics = [makers[name](program.keras) for name in program.metrics if name != without]
    return [metrics, []] if metrics and program.uses("two_outputs") else metrics


# A small epsilon would blow the rounding in a gradient that is truly zero up to a whole step.
OPTIMIZERS = {
    "SGD": {"learning_rate": 0.1, "momentum": 0.9, "clipnorm": 0.3},
    "Adam": {"learning_rate": 0.05, "epsilon": 0.01},
    "Adagrad": {"learning_rate": 0.1},
    "Adamax": {"learning_rate": 0.05, "epsilon": 0.01},
}


def optimizer_of(program):
    return getattr(program.keras.optimizers, program.optimizer)(**OPTIMIZERS[program.optimizer])


def arrays_of(program, rows):
    """Returns `(x, y)` or `(x, y, sample_weight)`. Rows differ in length, and a class is rare."""
    rng = np.random.default_rng([program.seed, rows])
    is_real = np.arange(_LENGTH) < rng.integers(1, _LENGTH + 1, (rows, 1))
    if program.uses("embedding"):
        x = (rng.integers(1, _IDS, is_real.shape) * is_real).astype("int32")
    else:
        x = (rng.normal(size=(*is_real.shape, _WIDTH)) * is_real[..., None]).astype("float32")
    shape = is_real.shape if program.is_per_token else rows
    y = rng.choice(_CLASSES, shape, p=[0.46, 0.46, 0.08]).astype("int32")
    y = y if program.is_per_token else np.eye(_CLASSES, dtype="float32")[y]
    weights = rng.choice(np.float32([0, 0.5, 1, 3]), shape)
    if program.uses("two_outputs"):
        y = y, rng.normal(size=(rows, 1)).astype("float32")
        weights = weights, rng.uniform(size=rows).astype("float32")
    return (x, y, weights) if program.uses("weights") else (x, y)
