"""The probe tells sums from coupled steps, leaves no trace, and is not repeated on a resume."""

import random

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._engine.coupling import probe
from orbitlite._engine.coupling.answer import Coupling
from tests._engine.coupling import programs
from tests._engine.coupling.programs import X, Y, squares

pytestmark = pytest.mark.costly


def trainer_of(keras, model, loss, data=(X, Y), size=8, metrics=(), **options):
    options = orbitlite.TrainerOptions(**{"accumulation_steps": 2, "plan": "graph", **options})
    data = orbitlite.data.ArraySource(data, size, repeat=True)
    optimizer = keras.optimizers.SGD(0.1)
    return orbitlite.Trainer(model, optimizer, loss, data, metrics=metrics, options=options)


def answer(*args, **kwargs):
    trainer = trainer_of(*args, loss_scope="shard", **kwargs)
    trainer.train(0)
    found = Coupling.from_json(trainer.get_state()["coupling"])
    assert found.fingerprint, "the probe failed"
    return found


def class_balanced(labels, outputs):
    weights = 1 + labels / (tf.reduce_mean(labels) + 0.1)
    return tf.reduce_mean(weights * (outputs - labels) ** 2, axis=-1)


def by_batch_size(labels, outputs):
    return squares(labels, outputs) / tf.cast(tf.shape(outputs)[0], tf.float32)


@pytest.mark.parametrize(
    "loss", [programs.dice, programs.masked_mean, class_balanced, by_batch_size]
)
def test_a_coupled_loss_is_found_though_the_first_labels_and_outputs_are_all_zero(keras, loss):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, kernel_initializer="zeros")])
    assert answer(keras, model, loss, data=(X, 0 * Y)).in_loss


def test_a_coupling_is_found_with_one_example_a_batch(keras):
    centring = programs.layer_of(keras, lambda _, x: x - tf.reduce_mean(x, axis=0))
    assert "'odd'" in answer(keras, programs.model_of(keras, centring), squares, size=1).in_model


def noisy(_, x):
    noise = tf.random.normal(tf.shape(x)) + tf.cast(tf.random.categorical(x, 1), x.dtype)
    return (
        x
        + noise * random.random()
        + tf.cast(tf.random.uniform(tf.shape(x), 0, 9, "int32"), x.dtype)
    )


def counted(layer, x):
    layer.gate.assign_add(1.0)  # As spectral normalization writes its weight.
    return x


ORDINARY = {
    "noise": lambda keras: [
        keras.layers.Dropout(0.5),
        keras.layers.GaussianNoise(1.0),
        programs.layer_of(keras, noisy),
        programs.layer_of(keras, tf.function(lambda _, x: tf.nn.dropout(x, 0.5)), "traced"),
    ],
    "statistics": lambda keras: [
        keras.layers.BatchNormalization(),
        keras.layers.Dense(5, activation="swish"),
        programs.layer_of(keras, counted),
    ],
    "bfloat16": lambda keras: [keras.layers.Dense(64, dtype="mixed_bfloat16") for _ in range(4)],
    "recurrent": lambda keras: [
        keras.layers.RepeatVector(3),
        keras.layers.LSTM(4, dropout=0.3, recurrent_dropout=0.3),
    ],
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_step_is_a_sum_and_the_probe_leaves_no_trace(keras, name):
    model, metric = (
        programs.model_of(keras, *ORDINARY[name](keras)),
        keras.metrics.AUC(from_logits=True),
    )
    trainer = trainer_of(keras, model, programs.mean, metrics=[metric, programs.mean])
    variables = [*trainer.checkpointed_variables().values(), *metric.variables]
    before = [np.array(variable) for variable in variables]
    trainer.train(0)
    found = Coupling.from_json(trainer.get_state()["coupling"])
    assert found.is_sum and not found.summed_terms and not found.has_custom_gradient
    np.testing.assert_equal([np.array(variable) for variable in variables], before)


@pytest.mark.thorough
def test_a_function_of_the_models_keeps_its_noise(keras):
    dropout = tf.function(lambda x: tf.nn.dropout(x, 0.5))
    answer(
        keras, programs.model_of(keras, programs.layer_of(keras, lambda _, x: dropout(x))), squares
    )
    assert not np.all(dropout(tf.ones([6, 5])))


@pytest.mark.thorough
@pytest.mark.parametrize("loss", [squares, programs.dice])
def test_a_model_of_one_batch_size_is_probed_at_that_size(keras, loss):
    fixed = programs.layer_of(keras, lambda _, x: tf.reshape(x, [8, 5]))
    found = answer(keras, programs.model_of(keras, fixed), loss)
    assert found.has_fixed_rows and not found.in_model
    assert found.in_loss == (loss is programs.dice)


def test_a_step_that_is_not_split_is_not_probed(keras):
    trainer = trainer_of(keras, programs.model_of(keras), programs.dice, accumulation_steps=1)
    trainer.train(1)
    assert "coupling" not in trainer.get_state()


def test_a_resume_keeps_the_answer_and_the_bits_unless_the_loss_was_edited(
    keras, tmp_path, monkeypatch
):
    def restored(loss):
        trainer = trainer_of(keras, programs.model_of(keras, keras.layers.Dropout(0.3)), loss)
        with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
            if not manager.restore_or_initialize():
                trainer.train(2)
                manager.save()
        trainer.train(2)
        return trainer

    unbroken = restored(programs.in_batch_softmax)
    with monkeypatch.context() as patch:
        patch.delattr(probe._Probe, "answer")
        resumed = restored(programs.in_batch_softmax)
    np.testing.assert_equal(resumed.model.get_weights(), unbroken.model.get_weights())
    assert not restored(squares).get_state()["coupling"]["in_loss"]


def hardest(labels, outputs):
    losses = squares(labels, outputs)
    return tf.reduce_mean(tf.math.top_k(losses, tf.minimum(8, tf.size(losses))).values)


def mean_where(is_counted):
    def loss(labels, outputs):
        mask = tf.cast(is_counted(labels), tf.float32)
        return tf.math.divide_no_nan(tf.reduce_sum(mask * outputs**2), tf.reduce_sum(mask))

    return loss


LATE_FIVES = 5.0 * (np.arange(len(Y), dtype="float32")[:, None] > 3) * np.ones_like(Y)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "loss",
    [
        hardest,
        mean_where(lambda labels: labels != -100),
        mean_where(lambda labels: labels != 255),
        mean_where(tf.math.is_finite),
        mean_where(lambda labels: labels == 5),
    ],
)
def test_a_coupled_loss_is_found_though_six_rows_add_up(keras, loss):
    assert answer(keras, programs.model_of(keras), loss, data=(X, LATE_FIVES)).in_loss


@pytest.mark.thorough
def test_a_ratio_in_compute_loss_is_no_sum_though_one_part_is_zero(keras, one):
    class Ratio(orbitlite.Trainer):
        def compute_loss(self, batch, training):
            return mean_where(lambda labels: labels == 5)(batch[1], self.model(batch[0])), None

    def outcome(**options):
        return programs.outcome(keras, one, None, data=(X, LATE_FIVES), kind=Ratio, **options)

    programs.assert_equal(outcome(accumulation_steps=2), outcome())


def sampled_softmax(labels, outputs):
    table, classes = tf.reshape(tf.sin(tf.range(80.0)), [20, 4]), tf.cast(labels[:, :1], tf.int64)
    return tf.nn.sampled_softmax_loss(table, tf.zeros(20), classes, outputs, 5, 20)


def redrawing(labels, outputs):
    def draw(_=None):
        return [tf.random.uniform([], 0, 4, tf.int32)]

    (column,) = tf.while_loop(lambda column: column != 1, draw, draw())
    return (labels - outputs)[:, column] ** 2


@pytest.mark.thorough
@pytest.mark.parametrize("loss", [sampled_softmax, redrawing])
def test_a_loss_that_draws_until_it_is_content_is_a_sum(keras, loss):
    assert answer(keras, programs.model_of(keras), loss).is_sum


@pytest.mark.thorough
def test_mixup_is_found_if_it_shuffles_by_sorting_noise(keras):
    def mixup(_, x):
        return x + tf.gather(x, tf.argsort(tf.random.uniform(tf.shape(x)[:1])))

    model = programs.model_of(keras, programs.layer_of(keras, mixup))
    assert "'odd'" in answer(keras, model, squares).in_model


@pytest.mark.thorough
def test_a_saved_models_dropout_is_no_coupling_but_cannot_be_repeated(keras, tmp_path):
    module = tf.Module()
    module.drop = tf.function(lambda x: tf.nn.dropout(x, 0.5), [tf.TensorSpec([None, 5])])
    tf.saved_model.save(module, tmp_path)

    class Loaded(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.module = tf.saved_model.load(tmp_path)

        def call(self, x, training=False):
            return self.module.drop(x) if training else x

    trainer_of(keras, programs.model_of(keras, Loaded()), squares).train(1)
    with pytest.raises(ValueError, match="would draw other random numbers each time"):
        trainer_of(keras, programs.model_of(keras, Loaded()), programs.dice).train(1)


@pytest.mark.parametrize("saved", [{"in_loss": "no"}, {"leading_calls": 1.5}, {"summed_terms": 1}])
@pytest.mark.thorough
def test_a_saved_answer_of_another_type_is_refused(saved):
    with pytest.raises(ValueError, match="of `coupling` is no"):
        Coupling.from_json(saved)


@pytest.mark.thorough
def test_a_masked_mean_is_found_though_all_its_losses_are_alike(keras, one):
    class Alike(orbitlite.Trainer):
        def compute_loss(self, batch, training):
            outputs, mask = self.model(batch[0]), tf.cast(batch[0][:, :1] < Y[0] + 0.1, tf.float32)
            losses = 1 + outputs - tf.stop_gradient(outputs * 0.9999)
            return tf.reduce_sum(mask * losses) / (tf.reduce_sum(mask) + 1e-9), None

    found = programs.outcome(keras, one, None, kind=Alike, accumulation_steps=2)
    programs.assert_equal(found, programs.outcome(keras, one, None, kind=Alike))


@pytest.mark.thorough
def test_a_step_that_runs_only_in_a_graph_is_probed_in_one(keras, one):
    class Penalised(orbitlite.Trainer):
        def compute_loss(self, batch, training):
            (slopes,) = tf.gradients(self.model(batch[0]), batch[0])
            return slopes**2, None

    found = programs.outcome(keras, one, None, kind=Penalised, accumulation_steps=2)
    programs.assert_equal(found, programs.outcome(keras, one, None, kind=Penalised))
