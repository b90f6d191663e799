"""A loss or metric that compares examples gives one device's numbers on any split."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from tests._engine.coupling import programs
from tests._engine.coupling.programs import assert_equal, outcome

pytestmark = [pytest.mark.costly, pytest.mark.usefixtures("a_mib_a_row")]

SPLITS = {
    "replicas": (3, {}),
    "accumulated": (1, {"accumulation_steps": 3}),
    "both": (2, {"accumulation_steps": 3}),
    "limit": (1, {"memory_limit": "2MiB"}),
    "all": (2, {"accumulation_steps": 2, "memory_limit": "1MiB"}),
    "xla": (2, {"plan": "xla_step"}),
    "xla_loop": (1, {"accumulation_steps": 2, "plan": "xla_loop"}),
    "eager": (2, {"accumulation_steps": 2, "plan": "eager"}),
}


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("loss", "split"),
    [
        (programs.in_batch_softmax, "replicas"),
        *(thorough(programs.in_batch_softmax, split) for split in [*SPLITS][1:]),
        (programs.next_row, "all"),
        thorough(programs.dice, "replicas"),
        thorough(programs.masked_mean, "both"),
        thorough(programs.summed, "both"),
    ],
)
def test_a_coupled_loss_gives_one_devices_numbers(keras, strategy_of, one, loss, split):
    replicas, options = SPLITS[split]
    found = outcome(keras, strategy_of(replicas), loss, **options)
    assert_equal(found, outcome(keras, one, loss))


@pytest.mark.parametrize("split", ["replicas", thorough("all"), thorough("limit")])
@pytest.mark.parametrize("loss", [programs.squares, thorough(programs.dice)])
def test_a_metric_that_does_not_add_up_has_one_devices_value(keras, strategy_of, one, loss, split):
    def metrics():
        stock = keras.metrics.MeanAbsoluteError(name="error")
        return [programs.running_maximum(keras), programs.batch_f1, stock]

    replicas, options = SPLITS[split]
    found = outcome(keras, strategy_of(replicas), loss, metrics=metrics, **options)
    assert_equal(found, outcome(keras, one, loss, metrics=metrics))


def test_dice_of_a_perfect_prediction_is_zero_on_two_replicas(keras, strategy_of):
    perfect = np.array([[1.0], [0.0]], "float32")
    data = orbitlite.data.ArraySource((perfect, perfect), 2)
    loss = keras.losses.Dice() if hasattr(keras.losses, "Dice") else _dice_of_probabilities
    evaluator = orbitlite.Evaluator(keras.layers.Identity(), loss, data, strategy=strategy_of(2))
    assert evaluator.evaluate()["loss"] == pytest.approx(0, abs=1e-6)


def _dice_of_probabilities(labels, outputs):
    return 1 - 2 * tf.reduce_sum(labels * outputs) / (tf.reduce_sum(labels + outputs) + 1e-7)


def test_the_gradient_cache_repeats_dropout(keras, one):
    def layers():
        return [keras.layers.Dropout(0.5)]

    found = outcome(keras, one, programs.in_batch_softmax, layers=layers, memory_limit="2MiB")
    assert_equal(found, outcome(keras, one, programs.in_batch_softmax, layers=layers))


@pytest.mark.thorough
@pytest.mark.parametrize("plan", ["graph", "eager"])
def test_the_gradient_cache_updates_batch_norm_once_for_each_batch(keras, one, plan):
    def statistics(loss):
        model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization(momentum=0.5)])
        model.add(keras.layers.Dense(4))
        data = orbitlite.data.ArraySource((programs.X, programs.Y), 4)
        options = orbitlite.TrainerOptions(accumulation_steps=3, plan=plan)
        orbitlite.Trainer(model, keras.optimizers.SGD(), loss, data, options=options).train(-1)
        return model.get_weights()[2:4]

    np.testing.assert_allclose(*map(statistics, (programs.dice, programs.squares)), rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("split", ["replicas", "both"])
def test_a_weight_that_only_the_loss_uses_is_trained(keras, strategy_of, one, split):
    def run(strategy, **options):
        held = []

        def layers():
            held.append(programs.layer_of(keras, lambda _, x: x))
            return held

        def loss(labels, outputs):
            return programs.in_batch_softmax(labels, outputs * tf.exp(held[0].gate))

        return outcome(keras, strategy, loss, layers=layers, **options)

    replicas, options = SPLITS[split]
    assert_equal(run(strategy_of(replicas), **options), expected := run(one))
    assert expected["weight_2"] != 0


@pytest.mark.thorough
@pytest.mark.parametrize("loss", [programs.squares, programs.dice])
def test_a_summed_add_loss_stays_a_sum(keras, strategy_of, one, loss):
    def penalized(layer, x):
        layer.add_loss(0.02 * tf.reduce_sum(x**2))
        layer.add_loss(0.1 * tf.reduce_mean(tf.abs(x)))
        return x

    def layers():
        return [programs.layer_of(keras, penalized)]

    found = outcome(keras, strategy_of(2), loss, layers=layers, accumulation_steps=2)
    assert_equal(found, outcome(keras, one, loss, layers=layers))


@pytest.mark.thorough
@pytest.mark.parametrize("loss", [programs.dice, programs.squares])
@pytest.mark.parametrize("options", [{}, SPLITS["eager"][1]], ids=["graph", "eager"])
def test_a_model_that_fails_on_no_rows_is_spared_an_empty_shard(
    keras, strategy_of, one, loss, options
):
    def layers():
        return [programs.layer_of(keras, lambda _, x: tf.ensure_shape(x[0] * 0 + x, x.shape))]

    found = outcome(keras, strategy_of(4), loss, layers=layers, **options)
    assert_equal(found, outcome(keras, one, loss, layers=layers))


@pytest.mark.thorough
def test_a_loss_that_takes_only_full_batches_gets_them(keras, strategy_of, one):
    def loss(_, outputs):
        scores = tf.matmul(outputs[:, :2], outputs[:, 2:], transpose_b=True)
        return tf.nn.softmax_cross_entropy_with_logits(
            tf.eye(outputs.shape[0]) + tf.zeros([8, 8]), scores
        )

    def weights(strategy):
        data = tf.data.Dataset.from_tensor_slices((programs.X, programs.Y)).batch(8, True)
        with strategy.scope():
            model, optimizer = programs.model_of(keras), keras.optimizers.SGD(0.3)
        orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy).train(3)
        return dict(enumerate(model.get_weights()))

    assert_equal(weights(strategy_of(2)), weights(one))


def _uneven_lengths(keras, loss, size, **options):
    lengths = [2, 3, 5, 4, 7, 6]
    rows = tf.ragged.constant([[1 + (i + n) % 4 for i in range(n)] for n in lengths])
    data = tf.data.Dataset.from_tensor_slices(rows).map(lambda x: (x, x)).padded_batch(size)
    table = keras.initializers.RandomNormal(seed=1)
    model = keras.Sequential([keras.layers.Embedding(5, 5, embeddings_initializer=table)])
    options = orbitlite.TrainerOptions(**options)
    trainer = orbitlite.Trainer(model, keras.optimizers.SGD(1.0), loss, data, options=options)
    return {**trainer.train(1), "table": model.get_weights()[0]}


def test_accumulated_batches_of_other_lengths_are_padded_if_the_loss_masks_that(keras):
    def loss(labels, logits):
        mask = tf.cast(labels != 0, tf.float32)
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        return tf.reduce_sum(each * mask) / tf.reduce_sum(mask)

    found = _uneven_lengths(keras, loss, 2, accumulation_steps=3)
    assert_equal(found, _uneven_lengths(keras, loss, 6))


@pytest.mark.thorough
def test_they_stop_the_step_if_padding_would_change_the_loss(keras):
    def loss(labels, logits):
        return tf.sqrt(tf.reduce_mean((logits - 1) ** 2))

    with pytest.raises(tf.errors.InvalidArgumentError, match="their lengths differ"):
        _uneven_lengths(keras, loss, 2, accumulation_steps=3)


@pytest.mark.thorough
@pytest.mark.parametrize("split", ["replicas", "both"])
def test_fit_gives_a_coupled_loss_the_whole_batch(keras, strategy_of, split):
    def run(fit, strategy, size, **options):
        with strategy.scope():
            model = programs.model_of(keras)
            metrics = [programs.batch_f1, programs.running_maximum(keras), "mae"]
            model.compile(keras.optimizers.SGD(0.3), programs.in_batch_softmax, metrics=metrics)
        data = programs.X[:24], programs.Y[:24]
        settings = {"shuffle": False, "verbose": 0, "validation_batch_size": 12}
        history = fit(model, *data, size, 2, validation_data=data, **settings, **options).history
        return {**history, **dict(enumerate(model.get_weights()))}

    replicas, options = SPLITS[split]
    size, options = 12 // options.get("accumulation_steps", 1), orbitlite.TrainerOptions(**options)
    found = run(orbitlite.fit, strategy_of(replicas), size, options=options)
    assert_equal(found, run(keras.Model.fit, strategy_of(1), 12))


def known_only(labels, outputs):
    """Masks a label that neither the first batch nor any made-up one has."""
    is_known = labels < 7
    return tf.reduce_mean(tf.boolean_mask(labels - outputs, is_known) ** 2)


class KnownOnly(orbitlite.Trainer):
    def compute_loss(self, batch, training):
        outputs = self.model(batch[0], training=training)
        return known_only(batch[1], outputs), outputs


@pytest.mark.sampled
@pytest.mark.parametrize(
    "settings",
    [
        {"loss": known_only},
        {"loss": None, "kind": KnownOnly},
        {"loss": programs.squares, "metrics": lambda: [known_only]},
    ],
    ids=["loss", "compute_loss", "metric"],
)
def test_a_mask_that_hides_nothing_in_the_first_batch_is_found(keras, one, settings):
    labels = programs.Y.copy()
    labels[[13, 14, 15, 25], :3] = 9
    data = programs.X, labels
    found = outcome(keras, one, data=data, accumulation_steps=3, **settings)
    assert_equal(found, outcome(keras, one, data=data, **settings))


@pytest.mark.thorough
@pytest.mark.parametrize("loss", [programs.squares, programs.dice])
def test_a_mean_that_a_layer_tracks_has_one_devices_value(keras, strategy_of, one, loss):
    def run(strategy, size, **options):
        def track(layer, x):
            layer.size.update_state(tf.reduce_mean(x**2))
            return x

        with strategy.scope():
            layer = programs.layer_of(keras, track)
            layer.size = keras.metrics.Mean(name="size")
            head = keras.layers.Dense(4, kernel_initializer=keras.initializers.GlorotUniform(1))
            first = keras.layers.Dense(5, kernel_initializer=keras.initializers.GlorotUniform(2))
            model = keras.Sequential([first, layer, head])
            model.compile(keras.optimizers.SGD(0.3), loss)
        data, options = (programs.X, programs.Y), orbitlite.TrainerOptions(**options)
        settings = {"shuffle": False, "verbose": 0, "validation_batch_size": 14, "options": options}
        return orbitlite.fit(model, *data, size, validation_data=data, **settings).history

    assert_equal(run(strategy_of(2), 4, accumulation_steps=3), expected := run(one, 12))
    assert "val_size" in expected
