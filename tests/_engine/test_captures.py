"""State that no model lists is found in the traced step, and saved with the rest."""

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite import CheckpointManager
from tests.checkpoint import small_runs
from tests.checkpoint.small_runs import X, Y, bits
from tests.checkpoint.test_resume import mirrored

SEQUENCES = X[:40, :, None]


def recurrent(keras, rows):
    start = keras.initializers.GlorotUniform(1)
    layer = keras.layers.SimpleRNN(1, "tanh", True, start, start, stateful=True, unroll=True)
    return keras.Sequential([keras.Input((3, 1), batch_size=rows), layer])


def trainer_of(model, optimizer, loss, x=X, kind=orbitlite.Trainer, plan="graph"):
    data = tf.data.Dataset.from_tensor_slices((x[:40], Y[:40])).batch(4, True).repeat()
    options = orbitlite.TrainerOptions(plan=plan)
    return kind(model, optimizer, loss, data, options=options)


def assert_resumes(folder, make):
    first, second = make(), make()
    with CheckpointManager(folder, first) as manager:
        first.train(3)
        manager.save()
    CheckpointManager(folder, second, read_only=True).restore_or_initialize()
    for trainer in (first, second):
        trainer.train(2)
    assert bits(second) == bits(first)
    return first


@pytest.mark.parametrize(
    "keras, replicas",
    [(tf_keras, 1), (keras_3, 2), pytest.param(keras_3, 1, marks=pytest.mark.thorough)],
)
def test_a_stateful_rnn_resumes_from_its_state(tmp_path, keras, replicas):
    strategy = mirrored(2) if replicas == 2 else tf.distribute.get_strategy()

    def make():
        with strategy.scope():
            model, loss = recurrent(keras, 4 // replicas), keras.losses.MeanSquaredError()
            return trainer_of(model, keras.optimizers.SGD(0.1), loss, SEQUENCES)

    assert_resumes(tmp_path, make)


@pytest.mark.thorough
def test_per_replica_state_resumes_on_other_replicas_only_without_exact_resume(tmp_path):
    def train(strategy, exact_resume=True):
        with strategy.scope():
            model, loss = recurrent(keras_3, 2), keras_3.losses.MeanSquaredError()
            size = 2 * strategy.num_replicas_in_sync
            data = orbitlite.data.ArraySource((SEQUENCES, Y[:40]), size)
            options = orbitlite.TrainerOptions(exact_resume=exact_resume)
            trainer = orbitlite.Trainer(
                model, keras_3.optimizers.SGD(), loss, data, options=options
            )
        with CheckpointManager(tmp_path, trainer) as manager:
            manager.restore_or_initialize()
            trainer.train(1)
            manager.save()
        return trainer.global_step.numpy()

    train(mirrored(2))
    with pytest.raises(ValueError, match="2 replicas had its own state.*exact_resume=False"):
        train(tf.distribute.get_strategy())
    assert train(tf.distribute.get_strategy(), exact_resume=False) == 2


def test_a_model_in_a_dict_resumes_its_recurrent_state(tmp_path, caplog):
    first, second, wider = (recurrent(tf_keras, rows) for rows in (4, 4, 8))
    first(SEQUENCES[:4])
    with CheckpointManager(tmp_path, {"model": first}) as manager:
        manager.save()
    CheckpointManager(tmp_path, {"model": second}, read_only=True).restore_or_initialize()
    assert np.array_equal(second(SEQUENCES[4:8]), first(SEQUENCES[4:8]))
    assert not caplog.text
    CheckpointManager(tmp_path, {"model": wider}, read_only=True).restore_or_initialize()
    assert "start from the values that they have now: `captured/simple_rnn/" in caplog.text


@pytest.mark.thorough
def test_no_variable_of_a_model_is_captured_through_its_strategys_wrapper(tmp_path):
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0"])
    trainer = small_runs.trainer_of(tf_keras, small_runs.source(), strategy)
    with CheckpointManager(tmp_path, trainer):
        assert trainer.checkpointed_variables().captured == {}


def closing_over(weight=1.0, plan="graph"):
    """Returns a Trainer whose loss has a running mean, a random generator and a `weight`."""
    weight, mean = tf.Variable(weight, False, name="weight"), tf.Variable([0.0], False)
    noise = tf.random.Generator.from_seed(0)

    def loss(y, predicted):
        mean.assign(0.5 * mean + tf.reduce_mean(y))
        return weight * tf.square(y - predicted + mean + noise.normal([]))

    dense = keras_3.layers.Dense(1, kernel_initializer="zeros")
    model = keras_3.Sequential([keras_3.Input((3,)), dense])
    return trainer_of(model, keras_3.optimizers.SGD(0.1), loss, plan=plan), weight


@pytest.mark.parametrize("plan", ["eager", pytest.param("xla_loop", marks=pytest.mark.thorough)])
def test_variables_in_a_closure_are_saved(tmp_path, caplog, plan):
    trainer = assert_resumes(tmp_path, lambda: closing_over(plan=plan)[0])
    paths = [e.path for e in trainer.checkpointed_variables().entries() if e.role == "captured"]
    assert sorted(paths) == ["captured/StateVar", "captured/Variable", "captured/weight"]
    assert "To cure this" not in caplog.text


def test_a_number_that_the_step_only_reads_is_a_setting(tmp_path):
    trainer, weight = closing_over(1.0, "eager")
    with CheckpointManager(tmp_path, trainer) as manager:
        trainer.train(1)
        weight.assign(0.5)
        manager.save()
    for given, expected in [(1.0, 0.5), (2.0, 2.0)]:
        trainer, weight = closing_over(given, "eager")
        CheckpointManager(tmp_path, trainer).restore_or_initialize()
        assert weight.numpy() == expected


def using(*variables, writes=False):
    def loss(y, predicted):
        values = [v.assign_add(v) if writes else v for v in variables]
        return tf.square(y - predicted) * sum(tf.reduce_sum(tf.cast(v, y.dtype)) for v in values)

    model = keras_3.Sequential([keras_3.Input((3,)), keras_3.layers.Dense(1)])
    return trainer_of(model, keras_3.optimizers.SGD(0.001), loss, plan="eager")


@pytest.mark.parametrize("one", [np.float32(1), np.int64(1), np.ones(2, "float32")])
def test_a_read_only_capture_is_restored_unless_the_program_changed_it(tmp_path, caplog, one):
    def start(given, sets=None):
        trainer = using(variable := tf.Variable(given * one))
        with CheckpointManager(tmp_path, trainer) as manager:
            manager.restore_or_initialize()
            trainer.train(1)
            variable.assign(sets * one) if sets else None
            manager.save()
        return variable.numpy().mean()

    # The third start is given what the run had set, as a second `fit` in one process is.
    assert [start(1, sets=2), start(1), start(2, sets=3)] == [2, 2, 3]
    assert "was changed" not in caplog.text
    assert [start(4), start(4, sets=5), start(4), start(1)] == [4, 5, 5, 1]
    assert caplog.text.count("`captured/Variable` was changed") == 2


@pytest.mark.parametrize("plan", ["graph", pytest.param("eager", marks=pytest.mark.thorough)])
def test_sampled_softmax_over_a_frozen_random_table_resumes(tmp_path, plan):
    def make():
        table = tf.Variable(tf.random.normal([50, 2]), trainable=False)

        def loss(y, features):
            labels = tf.ones([len(y), 1], tf.int64)
            return tf.nn.sampled_softmax_loss(table, tf.zeros([50]), labels, features, 5, 50)

        model = keras_3.Sequential([keras_3.Input((3,)), keras_3.layers.Dense(2)])
        return trainer_of(model, keras_3.optimizers.SGD(), loss, plan=plan)

    assert_resumes(tmp_path, make)


def test_variables_of_one_name_keep_their_values_when_the_step_uses_them_in_another_order(tmp_path):
    for order in (1, -1):
        pair = tf.Variable(1.0), tf.Variable(100.0)
        with CheckpointManager(tmp_path, trainer := using(*pair[::order], writes=True)) as manager:
            manager.restore_or_initialize()
            trainer.train(1)
            manager.save()
    assert [variable.numpy() for variable in pair] == [4, 400]


def test_a_trained_number_in_a_closure_is_no_setting(tmp_path):
    class Tempered(orbitlite.Trainer):
        def step(self, batch):
            def loss():
                return tf.square(batch[1] - self.model(batch[0]) * heat)

            self.minimize(loss, self.optimizer, variables=[heat])

    seen = []
    for first in (1.0, 2.0):
        heat, trainer = tf.Variable(first), using()
        trainer = trainer_of(trainer.model, trainer.optimizer, None, kind=Tempered, plan="eager")
        with CheckpointManager(tmp_path, trainer) as manager:
            manager.restore_or_initialize()
            seen.append(heat.numpy())
            trainer.train(1)
            seen.append(heat.numpy())
            manager.save()
    assert seen[0] != seen[1] == seen[2]


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_captured_state_with_nan_is_reset_on_restore_only_if_asked(tmp_path, caplog, replicas):
    def start(x, exact=True):
        with (mirrored(2) if replicas == 2 else tf.distribute.get_strategy()).scope():
            data = tf.data.Dataset.from_tensor_slices((x, Y[:40])).batch(4, True)
            options = orbitlite.TrainerOptions(plan="graph", non_finite="skip", exact_resume=exact)
            model, loss = recurrent(keras_3, 4 // replicas), keras_3.losses.MeanSquaredError()
            trainer = orbitlite.Trainer(
                model, keras_3.optimizers.SGD(), loss, data, options=options
            )
        with CheckpointManager(tmp_path, trainer, restart_input=True) as manager:
            manager.restore_or_initialize()
            trainer.train(2)
            manager.save()
        return np.isfinite(trainer.checkpointed_captures().variables[0].numpy()).all()

    spoilt = SEQUENCES.copy()
    spoilt[:4] = np.nan
    assert [start(spoilt), start(SEQUENCES)] == [False, False]
    assert "`TrainerOptions(exact_resume=False)`" in caplog.text
    assert start(SEQUENCES, exact=False)


def test_a_variable_that_the_step_gains_after_an_early_trace_is_saved(keras, tmp_path):
    hooks, calls = [], tf.Variable(0.0, trainable=False)

    def hooked(x):
        return x + 0 * sum(hook() for hook in hooks)

    layers = [keras.layers.Lambda(hooked, output_shape=(3,)), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    data = tf.data.Dataset.from_tensors((tf.ones([4, 3]), tf.zeros([4], tf.int32))).repeat()
    loss = orbitlite.losses.ChunkedCrossentropy()  # The constructor traces the step to check it.
    trainer = orbitlite.Trainer(model, keras.optimizers.SGD(), loss, data)
    hooks.append(lambda: calls.assign_add(1.0))
    with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
        trainer.train(1)
        manager.save()
        calls.assign(7.0)
        manager.restore_or_initialize()
    assert calls.numpy() == 1
