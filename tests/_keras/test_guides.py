"""The ways of training that Keras's guides teach, each through `orbitlite.fit` and `model.fit`."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from tests._keras import models
from tests._keras.models import CLASSES, VALUES, X

TOKENS = np.random.default_rng(0).integers(2, 8, (37, 5)) * (np.arange(5) < 3 + CLASSES[:, None])


def noise(shape, optimizer):
    """The engine seeds random layers in its own way, so these draw by the count of updates."""
    count = tf.cast(optimizer.iterations, tf.int32)
    return tf.random.stateless_normal(shape, [count, 1])


def descend(optimizer, tape, loss, *parts):
    weights = [weight for part in parts for weight in part.trainable_weights]
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


def mlp(keras, *widths):
    layers = [keras.layers.Dense(width, "tanh") for width in widths[1:-1]]
    return keras.Sequential([keras.Input(widths[:1]), *layers, keras.layers.Dense(widths[-1])])


def gan(keras, fit):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.forger, self.judge = mlp(keras, 2, 5, 4), mlp(keras, 4, 5, 1)
            self.means = [keras.metrics.Mean(name=name) for name in ("judge", "forger")]

        @property
        def metrics(self):
            return self.means

        def compile(self, for_judge, for_forger):
            super().compile()
            self.for_judge, self.for_forger = for_judge, for_forger

        def train_step(self, real):
            ideas = noise([tf.shape(real)[0], 2], self.for_judge)
            with tf.GradientTape() as tape:
                scores = self.judge(self.forger(ideas)), -self.judge(real)
                judged = tf.reduce_mean(tf.nn.softplus(tf.concat(scores, 0)))
            descend(self.for_judge, tape, judged, self.judge)
            with tf.GradientTape() as tape:
                forged = tf.reduce_mean(tf.nn.softplus(-self.judge(self.forger(ideas))))
            descend(self.for_forger, tape, forged, self.forger)
            for mean, loss in zip(self.means, (judged, forged), strict=True):
                mean.update_state(loss)
            return {mean.name: mean.result() for mean in self.means}

    model = Gan()
    model.compile(keras.optimizers.Adam(0.01, 0.5), keras.optimizers.SGD(0.1))
    data = tf.data.Dataset.from_tensor_slices(X.astype("float32")).batch(8)
    return fit(model, data, parts=[model.forger, model.judge])


def vae(keras, fit):
    class Vae(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(keras, 4, 5, 4), mlp(keras, 2, 5, 4)
            self.total = keras.metrics.Mean(name="total")

        @property
        def metrics(self):
            return [self.total]

        def train_step(self, x):
            with tf.GradientTape() as tape:
                mean, log_spread = tf.split(self.encoder(x), 2, axis=-1)
                code = mean + tf.exp(log_spread) * noise(tf.shape(mean), self.optimizer)
                error = tf.reduce_mean(tf.square(self.decoder(code) - x))
                surprise = tf.reduce_mean(mean**2 + tf.exp(2 * log_spread) - 2 * log_spread - 1) / 2
                loss = error + surprise
            descend(self.optimizer, tape, loss, self.encoder, self.decoder)
            self.total.update_state(loss)
            return {"loss": self.total.result(), "surprise": surprise}

    model = Vae()
    model.compile(keras.optimizers.Adam(0.01))
    return fit(model, X, batch_size=8, parts=[model.encoder, model.decoder])


def distillation(keras, fit):
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = models.seeded(mlp(keras, 4, 8, 3)), mlp(keras, 4, 3)
            self.teacher.trainable = False

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **_):
            soft = tf.nn.softmax(self.teacher(x, training=False) / 3)
            imitation = tf.nn.softmax_cross_entropy_with_logits(soft, y_pred / 3)
            own = keras.losses.sparse_categorical_crossentropy(y, y_pred, from_logits=True)
            return tf.reduce_mean(0.1 * own + 8 * imitation)

    model = Distiller()
    model.compile("adam", metrics=[keras.metrics.SparseCategoricalAccuracy()])
    return fit(model, X, CLASSES, 8, validation_split=0.2, parts=[model.student])


def contrastive(keras, fit):
    class TwoViews(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.probe = mlp(keras, 4, 6, 3), mlp(keras, 3, 3)
            self.for_probe = keras.optimizers.SGD(0.1)
            self.hits = keras.metrics.SparseCategoricalAccuracy(name="hits")

        @property
        def metrics(self):
            return [self.hits]

        def train_step(self, data):
            unlabelled, (x, y) = data
            views = unlabelled, unlabelled + 0.1 * noise(tf.shape(unlabelled), self.optimizer)
            with tf.GradientTape() as tape:
                first, second = (tf.math.l2_normalize(self.encoder(view), -1) for view in views)
                likeness = tf.nn.log_softmax(10 * first @ tf.transpose(second))
                loss = -tf.reduce_mean(tf.linalg.diag_part(likeness))
            descend(self.optimizer, tape, loss, self.encoder)
            with tf.GradientTape() as tape:
                logits = self.probe(self.encoder(x))
                probed = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
            descend(self.for_probe, tape, probed, self.probe)
            return {"contrast": loss, **self.test_step((x, y))}

        def test_step(self, data):
            self.hits.update_state(data[1], self.probe(self.encoder(data[0])))
            return {"hits": self.hits.result()}

    model, x = TwoViews(), X.astype("float32")
    model.compile(keras.optimizers.Adam(0.01))
    labelled = tf.data.Dataset.from_tensor_slices((x, CLASSES)).batch(8)
    data = tf.data.Dataset.zip(tf.data.Dataset.from_tensor_slices(x[::-1]).batch(8), labelled)
    return fit(model, data, validation_data=labelled, parts=[model.encoder, model.probe])


def siamese(keras, fit):
    def margin(is_alike, distance):
        is_alike = tf.reshape(tf.cast(is_alike, distance.dtype), [-1, 1])
        return tf.reduce_mean(is_alike * distance + (1 - is_alike) * tf.nn.relu(1 - distance))

    tower, pair = mlp(keras, 4, 5, 2), [keras.Input((4,)), keras.Input((4,))]
    apart = keras.layers.Subtract()([tower(side) for side in pair])
    model = keras.Model(pair, keras.layers.Dot(1)([apart, apart]))
    model.compile(keras.optimizers.RMSprop(0.01, epsilon=1e-3), margin)
    x, y = [X, np.roll(X, 1, 0)], (np.roll(CLASSES, 1) == CLASSES).astype("float32")
    return fit(model, x, y, 8, validation_data=(x, y))


def ctc(keras, fit):
    class Aligned(keras.layers.Layer):
        def call(self, labels, logits):
            frames = tf.fill(tf.shape(logits)[:1], tf.shape(logits)[1])
            lengths = tf.math.count_nonzero(labels, 1, dtype=tf.int32)
            listed = tf.sparse.from_dense(labels)
            losses = tf.nn.ctc_loss(listed, logits, lengths, frames, False, blank_index=0)
            self.add_loss(tf.reduce_mean(losses))
            return logits

        def compute_output_shape(self, labels_shape, logits_shape=None):
            return logits_shape or labels_shape

    sound, text = keras.Input((12, 1), name="sound"), keras.Input((5,), name="text", dtype="int32")
    logits = keras.layers.Conv1D(8, 3, padding="same")(sound)
    model = keras.Model({"sound": sound, "text": text}, Aligned()(text, logits))
    model.compile("adam")
    x = {"sound": np.tile(X, 3)[..., None].astype("float32"), "text": TOKENS.astype("int32")}
    data = tf.data.Dataset.from_tensor_slices(x).batch(8, drop_remainder=True)
    return fit(model, data, validation_data=data)


def sequence_to_sequence(keras, fit):
    layers, (source, so_far) = keras.layers, [keras.Input((None,), dtype="int32") for _ in "ab"]
    embed = layers.Embedding(8, 3, mask_zero=True)
    thought = layers.SimpleRNN(3)(embed(source))
    words = layers.SimpleRNN(3, return_sequences=True)(embed(so_far), initial_state=thought)
    model = keras.Model([source, so_far], layers.Dense(8, "softmax")(words))
    model.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return fit(model, [TOKENS, TOKENS[:, :-1]], TOKENS[:, 1:], 16)


def masked_language_model(keras, fit):
    layers, tokens = keras.layers, keras.Input((5,), dtype="int32")
    vectors = layers.Embedding(8, 4)(tokens)
    mixed = layers.MultiHeadAttention(2, 2, use_bias=False)(vectors, vectors)
    guesses = layers.Dense(8, "softmax")(layers.LayerNormalization()(vectors + mixed))
    model = keras.Model(tokens, guesses)
    model.compile("adam", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    is_hidden = np.random.default_rng(0).random(TOKENS.shape) < 0.3
    batches = np.where(is_hidden, 1, TOKENS), TOKENS, is_hidden.astype("float32")
    return fit(model, tf.data.Dataset.from_tensor_slices(batches).batch(8))


def multi_task(keras, fit):
    labels = {"kind": CLASSES[:32], "size": VALUES[:32]}
    return fit(models.two_headed(keras), X[:32], labels, 8, validation_split=0.25)


def transfer_learning(keras, fit):
    layers = keras.layers
    base = keras.Sequential(
        [keras.Input((4,)), layers.Dense(5, "tanh"), layers.BatchNormalization()]
    )
    inputs = keras.Input((4,))
    model = models.seeded(keras.Model(inputs, layers.Dense(2)(base(inputs, training=False))))
    base.trainable = False
    model.compile(keras.optimizers.Adam(0.05), "mse")
    fit(model, X, VALUES, 8, parts=[])
    base.trainable = True
    model.compile(keras.optimizers.Adam(0.001), "mse")
    return fit(model, X, VALUES, 8, epochs=4, initial_epoch=2, parts=[])


def structured_data(keras, fit):
    layers = keras.layers
    table = {"size": X[:, :1], "town": np.array(["Ys", "Ur", "Oz"])[CLASSES, None].astype(object)}
    scale, towns = layers.Normalization(), layers.StringLookup(output_mode="one_hot")
    scale.adapt(table["size"])
    towns.adapt(tf.constant(table["town"]))
    inputs = {"size": keras.Input((1,), name="size")}
    inputs["town"] = keras.Input((1,), name="town", dtype="string")
    columns = [scale(inputs["size"]), layers.Flatten()(towns(inputs["town"]))]
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Concatenate()(columns)))
    model.compile(
        "adam", "binary_crossentropy", metrics=["accuracy", keras.metrics.AUC(name="auc")]
    )
    data = tf.data.Dataset.from_tensor_slices((table, CLASSES % 2)).batch(8)
    return fit(model, data, validation_data=data, class_weight={0: 2.0, 1: 1.0})


PATTERNS = [
    *(gan, vae, distillation, contrastive, siamese, ctc, sequence_to_sequence),
    *(masked_language_model, multi_task, transfer_learning, structured_data),
]


@pytest.mark.costly
@pytest.mark.sampled
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_of_the_keras_guides_trains_on_the_engine_as_in_keras(keras, pattern, caplog):
    def trained_by(method):
        def fit(model, *args, parts=None, **settings):
            parts = [model] if parts is None else parts
            for part in parts:
                models.seeded(part)
            settings = {"epochs": 2, "shuffle": False, "verbose": 0, **settings}
            return method(model, *args, **settings), parts or [model]

        return pattern(keras, fit)

    expected, theirs = trained_by(lambda model, *args, **settings: model.fit(*args, **settings))
    with models.masked_losses_as_in_keras(pattern is sequence_to_sequence):
        history, ours = trained_by(orbitlite.fit)
    assert "own train function" not in caplog.text and "own test function" not in caplog.text
    models.assert_same_history(history, expected, 2e-4)
    for found, weight in itertools.zip_longest(*map(numbers, (ours, theirs))):
        np.testing.assert_allclose(found, weight, rtol=2e-4, atol=2e-4)


def numbers(parts):
    return [weight.numpy() for part in parts for weight in part.weights if hasattr(weight, "numpy")]
