"""Draws Keras programs from a seed, and runs each with `model.fit` or with `orbitlite.fit`."""

import contextlib
import importlib
import io
import itertools
import pathlib
import random

import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf

ROWS, WIDTH, CLASSES = 26, 4, 3

# The first of each is the plainest. A name that stands twice is drawn twice as often.
CHOICES = {
    "flavour": "keras tf_keras",
    "model": "sequential normalized subclassed two_inputs two_outputs named_outputs masked "
    "recurrent added_loss frozen own_step own_loss own_fit own_function",
    "task": "regression sparse one_hot binary multi_label ignored",
    "loss": "name object function summed",
    "input": "arrays arrays tensors frame sparse dataset unknown_length endless sequence generator",
    "weights": "none none sample class",
    "metrics": "none names objects function weighted",
    "optimizer": "sgd momentum adam adamw rmsprop adagrad nadam clipped scheduled averaged "
    "scaled special",
    "compile": "plain plain plain plain fused eager jit no_jit",
    "validation": "none split arrays weighted dataset dataset_steps sequence both",
    "validation_freq": "1 1 1 2 list",
    "epochs": "2 3 late twice",
    "steps": "all all fewer",
    "batch_size": "8 13 default",
    "verbose": "0 0 1 2",
    "watch": "epochs batches",
    "callback": "none scheduler plateau early_stopping batch_rate batch_stop batch_reset "
    "checkpoint csv nan recompile backup board",
}


def draw(seed):
    """Returns a program, as a choice for each subject."""
    rng = random.Random(seed)
    return {subject: rng.choice(names.split()) for subject, names in CHOICES.items()}


class Program:
    """One run of those choices. Where two do not go together in Keras, one gives way."""

    def __init__(self, choices, folder):
        vars(self).update(choices)
        self.keras, self.folder = importlib.import_module(self.flavour), pathlib.Path(folder)
        self.is_keras_3 = self.flavour == "keras"
        self.has_tokens = self.model in ("masked", "recurrent")
        self.has_two_outputs = self.model in ("two_outputs", "named_outputs")
        is_flat = self.model in ("sequential", "normalized", "added_loss", "frozen", "own_step")
        if self.input in ("frame", "sparse") and not is_flat:
            self.input = "arrays"
        if self.input == "sparse" and self.compile == "jit":
            self.compile = "plain"
        self.is_arrays = self.input in ("arrays", "tensors", "frame", "sparse")
        if self.model == "own_fit" and not self.is_arrays:
            self.input, self.is_arrays = "arrays", True
        if self.validation == "split" and (not self.is_arrays or self.input == "sparse"):
            self.validation = "arrays"
        has_classes = self.task != "regression" and (self.task != "ignored" or self.is_keras_3)
        is_refused = self.has_two_outputs or (self.input == "generator" and self.is_keras_3)
        if self.weights == "class" and (is_refused or not has_classes):
            self.weights = "sample"
        sets_rate = self.callback in ("scheduler", "plateau", "batch_rate")
        if sets_rate and self.optimizer in ("scheduled", "special"):
            self.optimizer = "adam"
        # The rest are among the differences in `docs/keras.md`.
        if self.input == "unknown_length" and self.callback == "batch_reset":
            self.callback = "batch_stop"
        if not self.is_keras_3:
            if self.input == "unknown_length" or self.optimizer == "nadam":
                self.compile = "eager"
            if self.compile == "fused" and self.batch_size == "default":
                self.batch_size = "8"
        self.calls = []

    def run(self, fit):
        """Trains by `fit(model, **arguments)`, and returns all that a user could compare."""
        self.keras.utils.set_random_seed(0)
        model, histories = self.build(), []
        self.compile_(model)
        for _ in range(2 if self.epochs == "twice" else 1):
            with contextlib.redirect_stdout(io.StringIO()):
                history = fit(model, **self.arguments())
            histories.append({"epoch": history.epoch, **history.history})
        return {
            "weights": model.get_weights(),
            "updates": int(model.optimizer.iterations.numpy()),
            "histories": histories,
            "calls": self.calls,
            "files": sorted(path.name for path in self.folder.iterdir()),
        }

    # The model.

    def dense(self, units, activation=None, **settings):
        self.seeds = getattr(self, "seeds", None) or itertools.count(1)
        initializer = self.keras.initializers.GlorotUniform(next(self.seeds))
        return self.keras.layers.Dense(
            units, activation, kernel_initializer=initializer, **settings
        )

    def head(self, **settings):
        activations = {"regression": None, "binary": "sigmoid", "multi_label": "sigmoid"}
        units = 1 if self.task == "binary" else CLASSES
        return self.dense(units, activations.get(self.task, "softmax"), **settings)

    def build(self):
        keras, layers = self.keras, self.keras.layers
        hidden = self.dense(5, "tanh", name="hidden")
        is_sparse = self.input == "sparse"
        inputs = keras.Input((WIDTH,), sparse=is_sparse, dtype="int32" if self.has_tokens else None)
        match self.model:
            case "sequential" | "frozen":
                hidden.trainable = self.model != "frozen"
                return keras.Sequential([inputs, hidden, self.head()])
            case "subclassed":
                return subclassed(keras, hidden, self.head())
            case "two_inputs":
                other = keras.Input((2,))
                joined = layers.Concatenate()([hidden(inputs), other])
                return keras.Model([inputs, other], self.head()(joined))
            case "two_outputs" | "named_outputs":
                shared = hidden(inputs)
                both = [self.head(name="main")(shared), self.dense(2, name="side")(shared)]
                named = dict(zip(("main", "side"), both, strict=True))
                return keras.Model(inputs, named if self.model == "named_outputs" else both)
            case "masked" | "recurrent":
                start = keras.initializers.RandomNormal(stddev=0.5, seed=9)
                vectors = layers.Embedding(7, 3, embeddings_initializer=start, mask_zero=True)
                starts = {"kernel_initializer": start, "recurrent_initializer": "identity"}
                is_rnn = self.model == "recurrent"
                pool = layers.SimpleRNN(3, **starts) if is_rnn else layers.GlobalAveragePooling1D()
                return keras.Model(inputs, self.head()(hidden(pool(vectors(inputs)))))
            case "normalized":
                penalties = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
                middle = [layers.BatchNormalization(momentum=0.8), self.dense(4, **penalties)]
                return keras.Sequential([inputs, hidden, *middle, self.head()])
            case "added_loss":
                return keras.Model(inputs, self.head()(penalty(keras)(hidden(inputs))))
        return OWN[self.model](keras)(inputs, self.head()(hidden(inputs)))

    def compile_(self, model):
        metrics = self.keras.metrics
        loss = self.loss_()
        measures = {
            "names": ["mae"] if self.task in ("regression", "ignored") else ["accuracy"],
            "objects": {
                "regression": lambda: [metrics.RootMeanSquaredError()],
                "sparse": lambda: [metrics.SparseTopKCategoricalAccuracy(2)],
                "ignored": list,
            }.get(self.task, lambda: [metrics.Precision(name="p"), metrics.Recall(name="r")])(),
            "function": [confidence],
        }
        measures["weighted"] = [confidence]
        chosen = measures.get(self.metrics) or None
        if self.task == "ignored" and self.metrics == "names":
            chosen = None
        settings = {
            "fused": {"steps_per_execution": 2},
            "eager": {"run_eagerly": True},
            "jit": {"jit_compile": True},
            "no_jit": {"jit_compile": False},
        }.get(self.compile, {})
        if self.has_two_outputs:
            loss, chosen = {"main": loss, "side": "mse"}, chosen and {"main": chosen}
            settings["loss_weights"] = {"main": 1.0, "side": 0.25}
        settings["weighted_metrics" if self.metrics == "weighted" else "metrics"] = chosen
        model.compile(self.optimizer_(), loss, **settings)

    def loss_(self):
        losses = self.keras.losses
        name, kind = {
            "regression": ("mse", losses.Huber),
            "sparse": ("sparse_categorical_crossentropy", losses.SparseCategoricalCrossentropy),
            "one_hot": ("categorical_crossentropy", losses.CategoricalCrossentropy),
        }.get(self.task, ("binary_crossentropy", losses.BinaryCrossentropy))
        if self.task == "ignored":
            return losses.SparseCategoricalCrossentropy(ignore_class=-1)
        if self.loss == "function":
            return lambda y, y_pred: 2 * losses.get(name)(y, y_pred)
        if self.loss == "summed":
            return kind(reduction="sum")
        smooth = {} if self.task in ("regression", "sparse") else {"label_smoothing": 0.1}
        return kind(**smooth) if self.loss == "object" else name

    def optimizer_(self):
        keras, kinds, rate = self.keras, self.keras.optimizers, 0.02
        calm = {"epsilon": 1e-3}  # Or the rounding of a gradient near 0 would decide its sign.
        match self.optimizer:
            case "sgd" | "momentum":
                return kinds.SGD(rate, momentum=0.8 * (self.optimizer == "momentum"))
            case "clipped":
                return kinds.SGD(rate, global_clipnorm=0.3)
            case "scheduled":
                return kinds.Adam(kinds.schedules.CosineDecay(rate, 10), **calm)
            case "averaged":
                return kinds.Adam(rate, use_ema=True, ema_momentum=0.6, **calm)
            case "scaled":
                inner = kinds.SGD(rate, use_ema=True, ema_momentum=0.6)
                return keras.mixed_precision.LossScaleOptimizer(inner)
            case "special" if self.is_keras_3:
                return kinds.SGD(rate, gradient_accumulation_steps=2)
            case "special":
                return kinds.legacy.Adam(rate, **calm)
        names = {"adamw": "AdamW", "rmsprop": "RMSprop"}
        return getattr(kinds, names.get(self.optimizer, self.optimizer.title()))(rate, **calm)

    # The data.

    def arrays(self, seed, is_weighted):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(ROWS, WIDTH)) * (rng.random((ROWS, WIDTH)) < 0.7)
        classes = rng.integers(CLASSES, size=ROWS)
        y = {
            "regression": rng.normal(size=(ROWS, CLASSES)),
            "sparse": classes,
            "ignored": np.where(np.arange(ROWS) % 4 == 2, -1, classes),
            "one_hot": np.eye(CLASSES)[classes],
            "binary": classes[:, None] % 2,
            "multi_label": rng.integers(2, size=(ROWS, CLASSES)),
        }[self.task]
        weights = rng.uniform(0.5, 2, ROWS)
        if self.has_tokens:
            x = rng.integers(1, 7, (ROWS, WIDTH)) * (np.arange(WIDTH) <= classes[:, None])
        if self.model == "two_inputs":
            x = (x, rng.normal(size=(ROWS, 2)))
        if self.has_two_outputs:
            y, weights = (y, rng.normal(size=(ROWS, 2))), (weights, weights[::-1])
        if self.model == "named_outputs":
            y, weights = ({"main": main, "side": side} for main, side in (y, weights))
        return (x, y, weights) if is_weighted else (x, y)

    def batches(self, kind, arrays, size):
        arrays = tf.nest.map_structure(
            lambda a: a.astype("float32") if a.dtype.kind == "f" else a, arrays
        )
        count = -(-ROWS // size)

        def batch(index):
            return tf.nest.map_structure(lambda a: a[index * size :][:size], arrays)

        if kind == "generator":
            return (batch(index % count) for index in itertools.count())
        if kind == "sequence":
            members = {"__len__": lambda _: count, "__getitem__": lambda _, index: batch(index)}
            return type("Batches", (self.keras.utils.Sequence,), members)()
        dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(size)
        if kind == "unknown_length":
            return dataset.filter(lambda *_: True)
        return dataset.repeat() if kind == "endless" else dataset

    def arguments(self):
        size = {"8": 8, "13": 13, "default": None}[self.batch_size]
        given = {
            "batch_size": size,
            "shuffle": False,
            "verbose": int(self.verbose),
            "callbacks": self.callbacks(),
            "epochs": {"3": 3, "late": 4}.get(self.epochs, 2),
            "initial_epoch": 2 * (self.epochs == "late"),
        }
        arrays = self.arrays(0, self.weights == "sample")
        if self.is_arrays:
            given |= dict(zip(("x", "y", "sample_weight"), arrays, strict=False))
            given["x"] = self.in_its_form(given["x"])
        else:
            given["x"] = self.batches(self.input, arrays, size or 7)
        if self.weights == "class":
            given["class_weight"] = {0: 0.5, 1: 2.0, **({} if self.task == "binary" else {2: 1.5})}
        return given | self.steps_(size) | self.validation_()

    def in_its_form(self, x):
        if self.input == "frame":
            return pd.DataFrame({"flag": x[:, 0] > 0, **{f"x{i}": x[:, i] for i in (1, 2, 3)}})
        if self.input == "sparse":
            return scipy.sparse.csr_matrix(x)
        return tf.nest.map_structure(tf.constant, x) if self.input == "tensors" else x

    def steps_(self, size):
        """Returns a length of epoch with which the input does not run out in Keras."""
        if self.input in ("endless", "generator"):
            return {"steps_per_epoch": 4 if self.steps == "all" else 2}
        goes_on = self.is_keras_3 or self.input not in ("dataset", "sparse")
        if self.steps == "all" or self.input == "unknown_length" or not goes_on:
            return {}
        if self.input == "sequence" and not self.is_keras_3 and size != 13:
            return {"steps_per_epoch": 3}
        return {} if self.validation == "split" else {"steps_per_epoch": 2}

    def validation_(self):
        kind, arrays = self.validation, self.arrays(1, self.validation == "weighted")
        if self.input == "sparse":
            kind = kind if kind in ("none", "both") else "arrays"
            arrays = (self.in_its_form(arrays[0]), *arrays[1:])
        given = {"validation_freq": {"1": 1, "2": 2, "list": [1, 3]}[self.validation_freq]}
        if kind in ("split", "both"):
            given["validation_split"] = 0.25
        if kind in ("arrays", "weighted", "both"):
            given |= {"validation_data": arrays, "validation_batch_size": 10}
        elif kind in ("dataset", "sequence"):
            given["validation_data"] = self.batches(kind, arrays, 10)
        elif kind == "dataset_steps":
            given |= {"validation_data": self.batches("endless", arrays, 5), "validation_steps": 4}
        return given

    # The callbacks.

    def callbacks(self):
        stock, folder, is_batched = self.keras.callbacks, self.folder, self.watch == "batches"
        hooks = [
            f"on_{kind}_{edge}"
            for kind in ("train", "epoch", "test", *["train_batch", "test_batch"] * is_batched)
            for edge in ("begin", "end")
        ]

        def recording(name):
            def hook(_, *args, logs=None):
                index = args[0] if "batch" in name or "epoch" in name else None
                logs = args[-1] if args and isinstance(args[-1], dict) else logs
                self.calls.append((name, index, {k: float(v) for k, v in (logs or {}).items()}))

            return hook

        def own(**hooks):
            return type("Own", (stock.Callback,), hooks)()

        def lower_the_rate(callback, batch, logs=None):
            optimizer = callback.model.optimizer
            optimizer = getattr(optimizer, "inner_optimizer", optimizer)
            optimizer.learning_rate = 0.8 * float(optimizer.learning_rate.numpy())

        def stop(callback, batch, logs=None):
            callback.model.stop_training = int(callback.model.optimizer.iterations.numpy()) >= 3

        def recompile(callback, epoch, logs=None):
            if epoch % 2:
                layer = callback.model.get_layer("hidden")
                layer.trainable = not layer.trainable
                self.compile_(callback.model)
                callback.model.make_train_function(force=True)

        saved = str(folder / "{epoch}-{batch}.weights.h5")
        chosen = {
            "none": list,
            "scheduler": lambda: stock.LearningRateScheduler(lambda epoch: 0.03 / (epoch + 1)),
            "plateau": lambda: stock.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=9.0),
            "early_stopping": lambda: stock.EarlyStopping(
                "loss", min_delta=9.0, patience=1, restore_best_weights=True
            ),
            "batch_rate": lambda: own(on_train_batch_end=lower_the_rate),
            "batch_stop": lambda: own(on_batch_end=stop),
            "batch_reset": lambda: own(on_batch_begin=lambda c, *_, **__: c.model.reset_metrics()),
            "checkpoint": lambda: stock.ModelCheckpoint(saved, save_weights_only=True, save_freq=3),
            "csv": lambda: stock.CSVLogger(folder / "log.csv"),
            "nan": stock.TerminateOnNaN,
            "recompile": lambda: own(on_epoch_begin=recompile),
            "backup": lambda: stock.BackupAndRestore(str(folder / "backup")),
            "board": lambda: stock.TensorBoard(str(folder), update_freq=2, write_graph=False),
        }[self.callback]()
        return tf.nest.flatten([chosen, own(**{name: recording(name) for name in hooks})])


def confidence(y, y_pred):
    return tf.reduce_max(y_pred, axis=-1)


def subclassed(keras, hidden, head):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [hidden, head]

        def call(self, x, training=False):
            return self.parts[1](self.parts[0](x) * (1.0 if training else 0.5))

    return Subclassed()


def penalty(keras):
    class Penalty(keras.layers.Layer):
        def call(self, x):
            self.add_loss(0.1 * tf.reduce_mean(tf.square(x)))
            return x

    return Penalty()


def own_step(keras):
    class OwnStep(keras.Model):
        def train_step(self, data):
            x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
            with tf.GradientTape() as tape:
                y_pred = self(x, training=True)
                loss = self.compute_loss(x, y, y_pred, weights)
                scale = getattr(self.optimizer, "scale_loss", lambda loss: loss)
                scaled = scale(loss)
            variables = self.trainable_variables
            gradients = tape.gradient(scaled, variables)
            self.optimizer.apply_gradients(zip(gradients, variables, strict=True))
            if keras.__name__ == "tf_keras":
                self.compiled_metrics.update_state(y, y_pred, weights)
            for metric in self.metrics if keras.__name__ == "keras" else ():
                metric.update_state(*([loss] if metric.name == "loss" else [y, y_pred, weights]))
            return {metric.name: metric.result() for metric in self.metrics}

    return OwnStep


def own_loss(keras):
    class OwnLoss(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return super().compute_loss(x, y, y_pred, sample_weight) + tf.reduce_mean(y_pred**2)

    return OwnLoss


def own_fit(keras):
    class OwnFit(keras.Model):
        def fit(self, x, y, **settings):
            return super().fit(np.asarray(x) / 4, y, **settings)

        def evaluate(self, *args, **settings):
            return {**super().evaluate(*args, **settings), "extra": 1.0}

    return OwnFit


def own_function(keras):
    class OwnFunction(keras.Model):
        def make_train_function(self, force=False):
            if self.train_function is None or force:
                super().make_train_function(force=True)
                step = self.train_function
                self.train_function = lambda iterator: {**step(iterator), "extra": 2.0}
            return self.train_function

    return OwnFunction


OWN = {kind.__name__: kind for kind in (own_step, own_loss, own_fit, own_function)}
