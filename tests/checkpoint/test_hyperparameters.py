"""What differs from the checkpoint takes effect, or stops the run and is named."""

import contextlib

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite import CheckpointError, CheckpointManager
from tests.checkpoint.small_runs import X, Y


def linear(keras):
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])


def restored(folder, keras, optimizer, *, lowers_to=None, **manager):
    """One start of a program with a loop of its own, which takes a step and saves."""
    model = linear(keras)
    with CheckpointManager(folder, {"model": model, "optimizer": optimizer}, **manager) as manager:
        manager.restore_or_initialize()
        if lowers_to:
            optimizer.learning_rate = lowers_to
        optimizer.apply_gradients([(tf.ones(v.shape), v) for v in model.trainable_variables])
        manager.save()
    return optimizer


def rate_of(optimizer):
    return pytest.approx(float(np.asarray(optimizer.learning_rate)))


def eagerly(keras, name, *args, **settings):
    own = {"jit_compile": False} if keras is tf_keras else {}
    return getattr(keras.optimizers, name)(*args, **settings, **own)


@pytest.mark.parametrize(
    "keras, make",
    [
        (keras_3, keras_3.optimizers.Adam),
        (keras_3, lambda rate: keras_3.optimizers.LossScaleOptimizer(keras_3.optimizers.SGD(rate))),
        (tf_keras, lambda rate: eagerly(tf_keras, "Adam", rate)),
        (tf_keras, tf_keras.optimizers.legacy.Adam),
    ],
)
def test_a_changed_rate_takes_effect_and_a_lowered_one_survives(tmp_path, caplog, keras, make):
    restored(tmp_path, keras, make(0.1), lowers_to=0.05)
    assert rate_of(restored(tmp_path, keras, make(0.1))) == 0.05
    assert "was changed" not in caplog.text
    assert rate_of(restored(tmp_path, keras, make(0.001))) == 0.001
    assert "`optimizer/learning_rate` was changed, and is 0.001 from now on" in caplog.text
    restored(tmp_path, keras, make(0.001), lowers_to=0.0005)
    assert rate_of(restored(tmp_path, keras, make(0.001))) == 0.0005
    assert rate_of(restored(tmp_path, keras, make(0.1))) == 0.1


def test_a_rate_and_a_schedule_replace_each_other_and_keep_the_slots(tmp_path, keras):
    def ends_at(folder, *rates):
        for rate in rates:
            optimizer = restored(tmp_path / folder, keras, eagerly(keras, "Adam", rate))
        return [v.numpy().tolist() for v in optimizer.variables if v.shape != ()], optimizer

    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0], [9.0, 0.25])
    slots, optimizer = ends_at("a", 0.1, schedule)
    assert (slots, rate_of(optimizer)) == (ends_at("b", 0.1, 0.25)[0], 0.25)
    assert rate_of(ends_at("a", 0.5)[1]) == 0.5


@pytest.mark.parametrize(
    "keras, make",
    [
        (tf_keras, lambda beta: tf_keras.optimizers.legacy.Adam(beta_1=beta)),
        (keras_3, lambda beta: keras_3.optimizers.Adam(beta_1=tf.Variable(beta))),
    ],
)
def test_a_changed_hyperparameter_other_than_the_rate_takes_effect(tmp_path, keras, make):
    with CheckpointManager(tmp_path, {"optimizer": (first := make(0.9))}) as manager:
        first.beta_1.assign(0.75)
        manager.save()
    for given, expected in [(0.9, 0.75), (0.5, 0.5)]:
        state = {"optimizer": make(given)}
        state["optimizer"].beta_1.numpy()  # That builds a legacy one, as it did the first.
        CheckpointManager(tmp_path, state, read_only=True).restore_or_initialize()
        assert state["optimizer"].beta_1.numpy() == expected


def test_each_member_of_a_multi_optimizer_has_its_own_rate(tmp_path):
    def rates(*given):
        kernel, rest = map(keras_3.optimizers.SGD, given)
        chosen = keras_3.optimizers.OptimizerMap(rest, {".*kernel": kernel})
        restored(tmp_path, keras_3, keras_3.optimizers.MultiOptimizer(chosen))
        return [rate_of(kernel), rate_of(rest)]

    assert rates(0.1, 0.2) == [0.1, 0.2]
    assert rates(keras_3.optimizers.schedules.ExponentialDecay(0.5, 1, 1.0), 0.2) == [0.5, 0.2]
    assert rates(0.4, 0.3) == [0.4, 0.3]


def test_a_script_that_sets_the_rate_between_two_parts_resumes_in_either(tmp_path, keras):
    def script(second_rate, lowers_to=None):
        model, optimizer = linear(keras), eagerly(keras, "SGD", 0.1)
        for part in (1, 2):
            with CheckpointManager(tmp_path, {"model": model, "optimizer": optimizer}) as manager:
                manager.restore_or_initialize()
                if part == 2 and lowers_to:
                    optimizer.learning_rate = lowers_to
                manager.save()
            if part == 1:
                optimizer.learning_rate = second_rate
        return rate_of(optimizer)

    assert script(0.01) == 0.01
    assert script(0.01, lowers_to=0.005) == 0.005
    assert script(0.01) == 0.005
    assert script(0.02) == 0.02


def test_a_rate_that_a_script_derives_from_the_last_is_not_derived_twice(tmp_path, caplog):
    def script(killed_at):
        def begin(epoch, logs):
            if epoch == killed_at:
                raise InterruptedError
            rates.append(rate_of(optimizer))

        model, rates = linear(keras_3), []
        model.compile(optimizer := keras_3.optimizers.SGD(0.5), "mse", run_eagerly=True)
        callbacks = [keras_3.callbacks.LambdaCallback(begin)]
        saving = {"model_dir": tmp_path, "checkpoint_every_steps": 1}
        with contextlib.suppress(InterruptedError):
            for epochs in (1, 2, 5):
                orbitlite.fit(model, X[:4], Y[:4], 4, epochs, 0, callbacks, **saving)
                optimizer.learning_rate = float(optimizer.learning_rate.numpy()) / 2
        return rates

    assert [script(3), script(4), script(5)] == [[0.5, 0.25, 0.125], [0.125], [0.125]]
    assert caplog.text.count("was changed") == 2  # By the first start.


KINDS = {
    "Adam": {},
    "AdamW": {},
    "Adamax": {},
    "Nadam": {},
    "Adadelta": {},
    "Adagrad": {},
    "Ftrl": {},
    "RMSprop": {},
    "Lion": {},
    "SGD": {"momentum": 0.9},
}


@pytest.mark.parametrize(
    "saved", ["Adam", "SGD", *(pytest.param(k, marks=pytest.mark.thorough) for k in [*KINDS][1:-1])]
)
def test_slots_go_only_to_the_kind_of_optimizer_that_made_them(tmp_path, keras, saved):
    restored(tmp_path, keras, eagerly(keras, saved, **KINDS[saved]))
    for name, settings in KINDS.items():
        state = {"model": linear(keras), "optimizer": eagerly(keras, name, **settings)}
        manager = CheckpointManager(tmp_path, state, read_only=True)
        if name == saved or {name, saved} == {"Adam", "AdamW"}:
            manager.restore_or_initialize()
            assert int(state["optimizer"].iterations.numpy()) == 1
            continue
        with pytest.raises(CheckpointError, match=f"`optimizer/class` was {saved} and is {name}"):
            manager.restore_or_initialize()
        assert not state["model"].get_weights()[0].any()


@pytest.mark.parametrize(
    "name, setting, before, after",
    [
        ("SGD", "momentum", 0.5, 0.0),
        ("Adam", "amsgrad", False, True),
        ("Adam", "use_ema", True, False),
        ("Adagrad", "initial_accumulator_value", 0.1, 0.5),
    ],
)
def test_a_changed_argument_that_the_slots_depend_on_is_refused_by_name(
    tmp_path, name, setting, before, after
):
    restored(tmp_path, keras_3, eagerly(keras_3, name, **{setting: before}))
    with pytest.raises(CheckpointError, match=f"`optimizer/{setting}` .*{after}"):
        restored(tmp_path, keras_3, eagerly(keras_3, name, **{setting: after}))


@pytest.mark.parametrize("kind", ["Adagrad", "Ftrl"])
def test_a_legacy_optimizers_changed_initial_accumulator_is_refused(tmp_path, kind):
    make = getattr(tf_keras.optimizers.legacy, kind)
    restored(tmp_path, tf_keras, make(initial_accumulator_value=0.1))
    with pytest.raises(CheckpointError, match="`optimizer/initial_accumulator_value` is 0.5"):
        restored(tmp_path, tf_keras, make(initial_accumulator_value=0.5))


def test_a_changed_initial_loss_scale_is_refused(tmp_path, keras):
    def scaled(first):
        inner = eagerly(keras, "SGD")
        return keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=first)

    restored(tmp_path, keras, scaled(8.0))
    with pytest.raises(CheckpointError, match="`optimizer/initial_scale` is 4.0, but .* 8.0"):
        restored(tmp_path, keras, scaled(4.0))
    with pytest.raises(CheckpointError, match="was LossScaleOptimizer.* and is SGD"):
        restored(tmp_path, keras, eagerly(keras, "SGD"))


@pytest.mark.costly
@pytest.mark.parametrize("door", ["orbitlite.fit", "Resume"])
def test_a_changed_rate_takes_effect_in_fit_and_with_the_resume_callback(tmp_path, keras, door):
    def rates(given, epochs):
        model, seen = linear(keras), []
        model.compile(eagerly(keras, "SGD", given), "mse", jit_compile=False)
        callbacks = [
            keras.callbacks.LambdaCallback(
                on_epoch_begin=lambda *_: seen.append(rate_of(model.optimizer))
            ),
            keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=99.0),
        ]
        if door == "Resume":
            model.fit(X, Y, 44, epochs, 0, [*callbacks, orbitlite.callbacks.Resume(tmp_path)])
        else:
            orbitlite.fit(model, X, Y, 44, epochs, 0, callbacks, model_dir=tmp_path)
        return seen

    assert rates(0.1, 2) == [0.1, 0.1]
    assert rates(0.1, 3) == [0.05]
    assert rates(0.001, 5) == [0.001, 0.0005]
