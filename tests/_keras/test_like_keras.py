"""`orbitlite.fit` against `model.fit`."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from tests._keras import models
from tests._keras.models import CLASSES, VALUES, WEIGHTS, X


def both(build, *args, ours=None, reference=None, **settings):
    """Trains a model each way, compares them, and returns ours."""
    theirs, model = (reference or build)(), build()
    settings = {"epochs": 3, "verbose": 0, "shuffle": False, **settings}
    expected = theirs.fit(*args, **settings)
    history = orbitlite.fit(model, *args, **{**settings, **(ours or {})})
    assert history is model.history
    models.assert_same_weights(model, theirs)
    models.assert_same_history(history, expected)
    return model


@pytest.fixture(scope="module")
def mirrored():
    return orbitlite.distribute.get_strategy("mirrored", num_cpus=2)


@pytest.mark.costly
def test_fit_matches_keras_with_class_weights_a_split_and_a_short_last_batch(keras):
    def build():
        optimizer = keras.optimizers.Adam(0.02, use_ema=True, ema_momentum=0.5)
        norm = keras.layers.BatchNormalization()
        return models.classifier(keras, norm, optimizer=optimizer, weighted_metrics=["accuracy"])

    schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5)
    both(
        build,
        X,
        CLASSES,
        batch_size=8,
        epochs=4,
        initial_epoch=1,
        class_weight={0: 2.0, 1: 1.0, 2: 0.5},
        validation_split=0.25,
        validation_batch_size=4,
        validation_freq=2,
        callbacks=[schedule],
        ours={"steps_per_loop": 3},
    )


@pytest.mark.sampled
def test_fit_matches_keras_with_weights_for_some_outputs(keras, mirrored):
    replicas = 2 if keras.__name__ == "keras" else 1  # tf_keras is slow to trace these metrics.
    strategy = mirrored if replicas == 2 else tf.distribute.get_strategy()

    def build():
        with strategy.scope():
            return models.two_headed(keras)

    # 33 rows leave the second replica nothing of the last batch.
    x, y, ones = X[:33], [CLASSES[:33], VALUES[:33]], np.ones(33)
    both(
        build,
        x,
        y,
        batch_size=8,
        epochs=2,
        sample_weight=[WEIGHTS[:33], ones],
        validation_data=(X, [CLASSES, VALUES], [np.ones(37), WEIGHTS]),
        ours={
            "sample_weight": {"kind": WEIGHTS[:33]},
            "validation_data": (X, [CLASSES, VALUES], [None, WEIGHTS]),
        },
        # In a graph, Keras 3 counts a short batch as one example in each output's own loss.
        reference=lambda: models.two_headed(keras, run_eagerly=keras.__name__ == "keras"),
    )


@pytest.mark.sampled
def test_fit_applies_class_weights_to_several_outputs_of_a_dataset(keras):
    theirs, model = models.two_headed(keras), models.two_headed(keras)
    x, labels = X[:32].astype("float32"), {"kind": CLASSES[:32], "size": VALUES[:32]}
    weights = [np.array([3.0, 1.0, 0.5])[CLASSES[:32]], np.ones(32)]
    expected = theirs.fit(x, [*labels.values()], 8, sample_weight=weights, shuffle=False, verbose=0)
    data = tf.data.Dataset.from_tensor_slices((x, labels)).batch(8)
    history = orbitlite.fit(model, data, class_weight={"kind": {0: 3.0, 2: 0.5}}, verbose=0)
    models.assert_same_weights(model, theirs)
    models.assert_same_history(history, expected)


@pytest.mark.costly
def test_fit_matches_keras_with_masks_an_endless_dataset_and_an_unbuilt_model(keras):
    tokens = np.random.default_rng(0).integers(0, 4, size=(20, 5))

    def build():
        ramp = keras.initializers.Constant(np.linspace(-1, 1, 16).reshape(4, 4))
        embedding = keras.layers.Embedding(4, 4, mask_zero=True, embeddings_initializer=ramp)
        model = keras.Sequential([embedding, keras.layers.Activation("softmax")])
        model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["acc"])
        return model

    data = tf.data.Dataset.from_tensor_slices((tokens, tokens[:, ::-1])).batch(6).repeat()
    with models.masked_losses_as_in_keras():
        both(build, data, steps_per_epoch=3, validation_data=data, validation_steps=4)


@pytest.mark.costly
def test_fit_calls_the_epoch_hooks_of_a_sequence(keras):
    class Batches(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.ends = 0

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return X[index * 8 :][:8], CLASSES[index * 8 :][:8]

        def on_epoch_end(self):
            self.ends += 1

    ours = Batches()
    if keras.__name__ == "keras":
        ours.workers = 2
    theirs, model = models.classifier(keras), models.classifier(keras)
    settings = {"epochs": 2, "shuffle": False, "verbose": 0}
    expected = theirs.fit(Batches(), validation_data=Batches(), **settings)
    history = orbitlite.fit(model, ours, validation_data=Batches(), **settings)
    models.assert_same_weights(model, theirs)
    models.assert_same_history(history, expected)
    assert ours.ends == 2


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.sampled
def test_fit_matches_keras_with_an_overridden_train_step(keras, mirrored, replicas):
    def build(decorate=tf.function):
        with (mirrored if replicas == 2 else tf.distribute.get_strategy()).scope():
            return models.with_own_step(keras, decorate)

    plan = "xla_step" if replicas == 2 else "xla_loop"
    model = both(
        build,
        X[:34],
        VALUES[:34],
        batch_size=8,
        validation_data=(X, VALUES),
        reference=lambda: build(decorate=lambda method: method),
        ours={"options": orbitlite.TrainerOptions(plan=plan)},
    )
    assert not {"apply", "apply_gradients"} & vars(model.optimizer).keys()


@pytest.mark.costly
def test_fit_matches_keras_with_an_overridden_compute_loss_and_a_loss_scale(keras):
    class Doubled(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return 2 * super().compute_loss(x, y, y_pred, sample_weight)

    def build():
        model = Doubled([keras.Input((4,)), keras.layers.Dense(2)])
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.05))
        model.compile(optimizer, "mse", metrics=["mae"])
        return models.seeded(model)

    both(build, X, VALUES, batch_size=8)


@pytest.mark.costly
def test_an_update_inside_a_function_of_the_model_outlives_the_run(keras):
    class Nested(keras.Sequential):
        def train_step(self, data):
            return {"mean": self.update(*data)}

        @tf.function
        def update(self, x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(x) - y))
            gradients = tape.gradient(loss, self.trainable_variables)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
            return loss

    theirs, model = (Nested([keras.Input((4,)), keras.layers.Dense(2)]) for _ in range(2))
    for each in (theirs, model):
        models.seeded(each).compile(keras.optimizers.SGD(0.05, momentum=0.5))
    theirs.fit(X, VALUES, epochs=2, shuffle=False, verbose=0)
    for _ in range(2):
        orbitlite.fit(model, X, VALUES, shuffle=False, verbose=0)
    models.assert_same_weights(model, theirs)


def test_a_metric_that_keeps_state_in_python_is_reset_for_each_epoch(keras):
    class Counting(keras.metrics.MeanAbsoluteError):
        resets = 0

        def reset_state(self):
            self.resets += 1
            super().reset_state()

    metric = Counting()
    model = models.classifier(keras, metrics=[metric])
    orbitlite.fit(model, X, CLASSES[:, None], epochs=3, verbose=0)
    assert metric.resets == 3
