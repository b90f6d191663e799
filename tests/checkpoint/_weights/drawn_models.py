"""Draws models of either Keras. One seed gives one architecture, with new weights each time."""

import random

import numpy as np
import tensorflow as tf

X = (
    np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
)  # Every block keeps the shape.

NAMES = ["a", "b", "head", "vars", "layers", "optimizer", "metrics", "0", "dense", "dense_0"]
NAMES += ["block_1", "block_2", "lora_a", "x.y", "x-y", "model", "kernel", "adam", "Head", "first"]
ATTRIBUTES = ["first", "head", "head_metrics", "loss_tracker", "my_optimizer", "_private", "zeta"]
ATTRIBUTES += ["my_vars", "dense", "dense_1", "a", "sub_layers"]
WEIGHTS = ["w", "lora_scale", "lora_kernel_a", "kernel", "vars", "0", None]


def drawn(keras, seed):
    """Returns a built model."""
    return _Draw(keras, seed).model()


def floats_of(model):
    """Returns the weights of floats. tf_keras also lists the state of lookups and of metrics."""
    floats = (w for w in model.weights if "float" in str(getattr(w, "dtype", "")))
    return [
        w for w in floats if None not in w.shape and w.aggregation != tf.VariableAggregation.SUM
    ]


class _Draw:
    def __init__(self, keras, seed):
        self.keras, self.layers, self.random = keras, keras.layers, random.Random(seed)
        self.is_keras_3 = keras.__name__ == "keras"
        self.names = self.random.sample(NAMES, len(NAMES))
        self.made, self.adaptable = [], []

    def chance(self, probability):
        return self.random.random() < probability

    def name(self):
        return self.names.pop() if self.names and self.chance(0.5) else None

    def model(self):
        model = self.container(depth=2, is_model=True)
        model(X)
        if self.is_keras_3 and self.chance(0.35):
            for layer in self.adaptable:
                if self.chance(0.6):
                    layer().enable_lora(2, lora_alpha=self.random.choice([None, 1, 6]))
        for weight in floats_of(model):
            weight.assign(np.random.default_rng().uniform(0.1, 0.4, weight.shape))
        for layer in self.made:
            if isinstance(layer, self.layers.Normalization):
                layer.finalize_state()
            if self.chance(0.1):
                layer.trainable = False
        if self.chance(0.5):
            self.compile(model)
        return model

    def compile(self, model):
        model.compile("adam", "mse", metrics=["mae"])
        if self.chance(0.7):
            model.optimizer.build(model.trainable_variables)
        if not self.is_keras_3 and self.chance(0.5):  # Builds the metrics.
            model.compiled_loss(tf.constant(X), tf.constant(X))
            model.compiled_metrics.update_state(tf.constant(X), tf.constant(X))

    def block(self, depth):
        if self.made and self.chance(0.12):
            return self.random.choice(self.made)
        leaves = [self.dense, self.dense, self.stock, self.stock, self.recurrent, self.attention]
        leaves += [self.embedding, self.lookup, self.own_weights, self.own_format, self.tied]
        is_nested = depth and self.chance(0.35)
        layer = self.container(depth - 1) if is_nested else self.random.choice(leaves)()
        if isinstance(layer, self.layers.Normalization):
            layer(X)  # Built in a graph, that of Keras 3 would keep tensors of the graph.
        self.made.append(layer)
        return layer

    def container(self, depth, is_model=False):
        blocks = [self.block(depth) for _ in range(self.random.randint(1, 3))]
        kind, name = self.random.choice(["sequential", "functional", "own", "own"]), self.name()
        if kind == "sequential":
            blocks = [*{id(block): block for block in blocks}.values()]
            model = self.keras.Sequential([self.keras.Input(X.shape[1:]), *blocks], name=name)
        elif kind == "functional":
            y = x = self.keras.Input(X.shape[1:])
            for block in blocks:
                y = self.layers.Add()([y, block(x)]) if self.chance(0.3) else block(y)
            model = self.keras.Model(x, y, name=name)
        else:
            model = self.subclassed(blocks, name, is_model or self.chance(0.4))
        if not is_model and isinstance(model, self.keras.Model) and self.chance(0.15):
            model(X)
            self.compile(model)
        return model

    def subclassed(self, blocks, name, is_model):
        """Holds its blocks in attributes, lists, tuples and dicts."""

        def call(layer, x):
            for block in blocks:
                x = block(x)
            return x

        owner = self.custom("Parts", call, name, self.keras.Model if is_model else None)
        attributes, left = self.random.sample(ATTRIBUTES, 4), [*blocks]
        while left:
            count = self.random.randint(1, len(left))
            some, left = left[:count], left[count:]
            holders = [list, tuple, lambda some: dict(zip("zyx", some, strict=False))]
            holders += [lambda some: {"inner": some}] + [lambda some: some[0]] * 4 * (count == 1)
            setattr(owner, attributes.pop(), self.random.choice(holders)(some))
        if self.chance(0.25):
            setattr(owner, self.random.choice(["mean_loss", "acc"]), self.keras.metrics.Mean())
        if self.chance(0.25):
            owner.temperature = owner.add_weight(name="temperature", shape=(), initializer="ones")
        return owner

    def custom(self, kind, call, name, base=None, **methods):
        call.autograph_info__ = None  # Spares AutoGraph's time. `do_not_convert` hides arguments.
        methods |= {"call": call, "get_config": lambda layer: {"name": layer.name}}
        return type(kind, (base or self.layers.Layer,), {**methods, "__module__": __name__})(
            name=name
        )

    def dense(self):
        layers, name = self.layers, self.name()
        layer = self.random.choice(
            [
                lambda: layers.Dense(4, name=name),
                lambda: layers.Dense(4, use_bias=False, name=name),
                lambda: layers.Conv1D(4, 2, padding="same", name=name),
                lambda: layers.EinsumDense("abc,cd->abd", (3, 4), bias_axes="d", name=name),
            ]
        )()
        if self.is_keras_3 and type(layer) is layers.Dense and self.chance(0.3):
            layer.build(X.shape)
            layer.quantize(self.random.choice(["int8", "int4"]))
        else:
            self.adaptable.append(lambda: layer)
        return layer

    def stock(self):
        layers, name = self.layers, self.name()
        return self.random.choice(
            [
                lambda: layers.BatchNormalization(center=self.chance(0.5), name=name),
                lambda: layers.LayerNormalization(name=name),
                lambda: layers.Normalization(name=name),
                lambda: layers.Dropout(0.5, name=name),
                lambda: layers.PReLU(name=name),
                lambda: layers.DepthwiseConv1D(2, padding="same", name=name),
                lambda: layers.SeparableConv1D(4, 2, padding="same", name=name),
                lambda: layers.TimeDistributed(layers.Dense(4, name=self.name()), name=name),
            ]
            # That of tf_keras mixes up the two Kerases.
            + [lambda: layers.SpectralNormalization(layers.Dense(4), name=name)] * self.is_keras_3
        )()

    def recurrent(self):
        layers, name, options = self.layers, self.name(), {"return_sequences": True, "unroll": True}
        kind = self.random.choice([layers.SimpleRNN, layers.GRU, layers.LSTM])
        return self.random.choice(
            [
                lambda: kind(4, name=name, **options),
                lambda: layers.Bidirectional(kind(2, name=self.name(), **options), name=name),
                lambda: layers.RNN([layers.GRUCell(4), layers.GRUCell(4)], name=name, **options),
            ]
        )()

    def attention(self):
        owner = self.custom("Attend", lambda layer, x: layer.attention(x, x), self.name())
        name = self.name() or (f"{owner.name}_attention" if self.chance(0.5) else None)
        owner.attention = self.layers.MultiHeadAttention(2, 2, name=name)
        self.adaptable.append(lambda: owner.attention.query_dense)
        return owner

    def embedding(self):
        owner = self.custom("Place", lambda layer, x: x + layer.table(tf.range(3)), self.name())
        owner.table = self.layers.Embedding(5, 4, name=self.name())
        self.adaptable.append(lambda: owner.table)
        return owner

    def lookup(self):
        mode = self.random.choice(["tf_idf", "tf_idf", "count"])
        kind = self.random.choice([self.layers.StringLookup, self.layers.TextVectorization])
        words = tf.constant([["a"], ["b"]])

        def call(layer, x):
            return x + tf.cast(tf.reduce_sum(layer.find(words)), tf.float32) / 50

        owner = self.custom("Words", call, self.name())
        owner.find = kind(output_mode=mode, name=self.name())
        # The vocabulary is always the same, but its weights are not.
        count = int(np.random.default_rng().integers(2, 50))
        if self.chance(0.3):
            owner.find.adapt(tf.constant([["a"]] * count + [["b"]]))
        else:
            owner.find.set_vocabulary(["a", "b"], *[[count, 1.0]] * (mode == "tf_idf"))
        return owner

    def own_weights(self):
        def call(layer, x):
            return x * layer.held[0] + layer.held[1] - 2 * layer.held[2]

        owner = self.custom("Own", call, self.name())
        owner.held = [
            owner.add_weight(name=name, shape=(4,), initializer="ones", trainable=self.chance(0.6))
            for name in self.random.sample(WEIGHTS, 3)
        ]
        return owner

    def tied(self):
        """Two layers that hold one variable."""
        owner = self.custom("Tied", lambda layer, x: layer.down(layer.up(x)), self.name())
        owner.up = self.custom("Up", lambda layer, x: x * layer.gain, self.name())
        owner.down = self.custom("Down", lambda layer, x: x - layer.gain, self.name())
        owner.up.gain = owner.up.add_weight(name="gain", shape=(4,), initializer="ones")
        owner.down.gain = owner.up.gain
        return owner

    def own_format(self):
        def save(layer, store):
            store["doubled"] = 2 * layer.gain.numpy()

        def load(layer, store):
            layer.gain.assign(store["doubled"][...] / 2)

        owner = self.custom(
            "OwnFormat",
            lambda layer, x: x * layer.gain,
            self.name(),
            save_own_variables=save,
            load_own_variables=load,
        )
        owner.gain = owner.add_weight(name="gain", shape=(4,), initializer="ones")
        return owner
