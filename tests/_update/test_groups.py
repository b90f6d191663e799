"""Parameter groups give the weights of one Keras optimizer for each group."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import ParameterGroup
from tests._engine import small_models as small
from tests._engine.small_models import ROUNDING
from tests.conformance import scenarios

MODEL = {"dropout": 0, "blocks": 1}


def decaying(keras, scale=1.0):
    return keras.optimizers.schedules.ExponentialDecay(0.02 * scale, 1, 0.7)


def groups_for(keras):
    return [
        ParameterGroup("tokens", optimizer=keras.optimizers.Adagrad(0.1)),
        ParameterGroup("bias", weight_decay=0.0),
        ParameterGroup("block", learning_rate_scale=0.25, weight_decay=0.5, name="backbone"),
    ]


def by_hand(keras, kind):
    """Keras's own updates, after one clip of the whole gradient."""
    model = small.language_model(keras, **MODEL)
    table, up, up_bias, down, down_bias, head, head_bias = variables = model.trainable_variables

    def main(scale, decay):
        return kind(decaying(keras, scale), weight_decay=decay, epsilon=0.01)

    shares = [
        (keras.optimizers.Adagrad(0.1), [table]),
        (main(1, 0.0), [up_bias, down_bias, head_bias]),
        (main(0.25, 0.5), [up, down]),
        (main(1, 0.1), [head]),
    ]
    for x, y, weights in small.data():
        with tf.GradientTape() as tape:
            loss = small.whole_loss(keras)(y, model(x), weights) + sum(model.losses)
        found = tape.gradient(loss, variables)
        norm = tf.linalg.global_norm([tf.convert_to_tensor(gradient) for gradient in found])
        clipped, _ = tf.clip_by_global_norm(found, 0.5, use_norm=norm)
        gradients = dict(zip(map(id, variables), clipped, strict=True))
        for optimizer, own in shares:
            optimizer.apply_gradients([(gradients[id(v)], v) for v in own])
    return scenarios.weights_of(tf.distribute.get_strategy(), model)


@pytest.mark.costly
@pytest.mark.costly
@pytest.mark.parametrize(
    ("name", "replicas", "options"),
    [
        ("AdamW", 1, {}),
        ("AdamW", 2, {"shard_optimizer": True}),
        ("Adamax", 1, {}),
        ("Adadelta", 2, {}),
    ],
)
def test_each_group_trains_as_with_its_own_optimizer(keras, strategy_of, name, replicas, options):
    kind, strategy = getattr(keras.optimizers, name), strategy_of(replicas)
    with strategy.scope():
        options = {"groups": groups_for(keras), "clip_norm": 0.5, "model": MODEL, **options}

    def rule(keras):
        return kind(decaying(keras), weight_decay=0.1, epsilon=0.01)

    trainer = small.trainer_of(keras, strategy, rule=rule, **options)
    trainer.train(-1)
    actual = scenarios.weights_of(strategy, trainer.model)
    np.testing.assert_allclose(actual, by_hand(keras, kind), **ROUNDING)
    rate, readings = 0.02 * 0.7**2, trainer.diagnostics()
    wanted = {"": rate, "/tokens": 0.1, "/bias": rate, "/backbone": rate / 4}
    assert {key: readings[f"learning_rate{key}"] for key in wanted} == pytest.approx(wanted)


@pytest.mark.costly
def test_a_group_that_is_unfrozen_midway_resumes_to_the_same_bits(keras, tmp_path):
    described = {"class_name": "Adagrad", "config": {"learning_rate": 0.1}}
    groups = [{"pattern": "tokens", "optimizer": described}, {"pattern": ".", "optimizer": "Adam"}]

    def restored():
        trainer = small.trainer_of(keras, groups=groups, model={"blocks": 0})
        (table := trainer.model.get_layer("tokens")).trainable = False
        with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
            if not manager.restore_or_initialize():
                trainer.train(1)
                trainer.set_trainable(table, True)
                trainer.train(1)
                manager.save()
        return trainer

    first, second = restored(), restored()
    np.testing.assert_array_equal(small.outcome(second), small.outcome(first))
    counts = [int(one.iterations.numpy()) for one in (second.optimizer, *second.group_optimizers)]
    assert counts == [3, 2, 3]


@pytest.mark.parametrize(
    ("groups", "settings", "message"),
    [
        ([{"pattern": "blok_0/up"}], {}, "'blok_0/up', which matches no .* block_0/up/"),
        ([{"pattern": "block"}, {"pattern": "up"}], {}, "'up', all of whose .* earlier groups"),
        ([{"pattern": "up", "rate": 1}], {}, "`groups` is .* with the keys pattern, learning_"),
        (ParameterGroup("up"), {}, "Use a list of `ParameterGroup`s"),
        ([{"pattern": "up", "weight_decay": -1}], {}, "whose `weight_decay` is -1"),
        ([{"pattern": "up("}], {}, r"whose `pattern` has 'up\('"),
        ([{"pattern": "up", "name": "a"}, {"pattern": "a"}], {}, "its own `name`"),
        ([{"pattern": "up", "optimizer": "Adom"}], {}, "'Adom'. Use the name of a class"),
        ([{"pattern": "up", "optimizer": 3}], {}, "its `optimizer` is 3"),
        ([{"pattern": "up", "optimizer": "SGD"}], {"global_clipnorm": 1}, "option `clip_norm`"),
    ],
)
def test_bad_groups_are_refused_at_construction(groups, settings, message):
    import keras

    with pytest.raises(ValueError, match=message):
        small.trainer_of(keras, groups=groups, rule=lambda _: keras.optimizers.SGD(**settings))


def two_layers(keras, main, groups, **options):
    """Returns a compiled model of the layers `a` and `b`, and arguments for `fit`."""
    dense = [keras.layers.Dense(2, name=name, bias_initializer="ones") for name in "ab"]
    model = scenarios.seeded(keras.Sequential([keras.Input((2,)), *dense]))
    model.compile(main, "mse")
    options = orbitlite.TrainerOptions(groups=groups, **{"plan": "graph", **options})
    return model, {"x": np.eye(2), "y": np.ones((2, 2)), "options": options, "verbose": 0}


def vector(layer):
    return np.concatenate([weight.ravel() for weight in layer.get_weights()])


NAMES = ["Adadelta", "Adafactor", "Adamax", "Ftrl", "Lamb", "Nadam", "RMSprop", "ScheduleFreeAdamW"]


@pytest.mark.parametrize(
    "name", ["Muon", *(pytest.param(n, marks=pytest.mark.thorough) for n in NAMES)]
)
def test_every_optimizer_takes_a_groups_rate_and_decay(keras, name):
    if not (kind := getattr(keras.optimizers, name, None)):
        pytest.skip(f"This Keras has no {name}.")

    def made(rate, decay):
        return kind(
            rate, weight_decay=decay, **{"adam_weight_decay": decay} if name == "Muon" else {}
        )

    groups = [
        ParameterGroup("^a/", learning_rate_scale=0.5, weight_decay=0.0),
        ParameterGroup("^b/", learning_rate_scale=0.0),
    ]
    model, given = two_layers(keras, made(0.1, 0.5), groups, plan="eager")
    alone, _ = two_layers(keras, made(0.05, 0.0), [])
    orbitlite.fit(model, **given)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((alone(np.eye(2)) - 1) ** 2)
    own = alone.layers[0].trainable_variables
    alone.optimizer.apply_gradients(zip(tape.gradient(loss, own), own, strict=True))
    np.testing.assert_allclose(vector(model), vector(alone), **ROUNDING)


def test_an_optimizer_that_passes_a_groups_setting_by_is_refused():
    import keras

    class Own(keras.optimizers.SGD):
        def _backend_update_step(self, grads, variables, rate):
            for gradient, variable in zip(grads, variables, strict=True):
                variable.assign_sub(rate * gradient)

    model, given = two_layers(keras, Own(), [ParameterGroup("^a/", learning_rate_scale=0.5)])
    with pytest.raises(ValueError, match="`learning_rate_scale` = 0.5, but Own .* an `optimizer`"):
        orbitlite.fit(model, **given)


@pytest.mark.costly
@pytest.mark.parametrize("by", ["callback", pytest.param("schedule", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", ["Adam", pytest.param("Ftrl", marks=pytest.mark.thorough)])
def test_nothing_moves_at_a_rate_of_zero(keras, by, name):
    rate = keras.optimizers.schedules.PolynomialDecay(0.1, 1, 0.0) if by == "schedule" else 0.1
    groups = [ParameterGroup("^a/", optimizer=getattr(keras.optimizers, name)(0.1))]
    model, given = two_layers(keras, keras.optimizers.Adam(rate), groups)
    seen = [vector(model)]
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(vector(model)))]
    if by == "callback":
        callbacks += [keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * (epoch == 0))]
    orbitlite.fit(model, **given, epochs=2, callbacks=callbacks)
    assert (seen[1] != seen[0]).all()
    np.testing.assert_array_equal(seen[2], seen[1])


@pytest.mark.costly
@pytest.mark.parametrize("kind", ["fused", pytest.param("unfused", marks=pytest.mark.thorough)])
def test_a_groups_rate_follows_a_callback_through_a_resume(keras, tmp_path, kind):
    class Unfused(keras.optimizers.SGD):
        pass

    def trained(groups, *stages, **settings):
        model, given = two_layers(keras, keras.optimizers.SGD(0.1), groups)
        callbacks = [keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) / 2)]
        for epochs in stages:
            orbitlite.fit(model, **given, epochs=epochs, callbacks=callbacks, **settings)
        return vector(model)

    def own():
        make = keras.optimizers.SGD if kind == "fused" else Unfused
        if kind == "unfused" and hasattr(keras.optimizers, "legacy") and keras.__name__ != "keras":
            make = keras.optimizers.legacy.SGD
        return [ParameterGroup("^a/", optimizer=make(0.3))]

    wanted = trained([ParameterGroup("^a/", learning_rate_scale=3)], 3)
    trained(own(), 2, model_dir=tmp_path)
    np.testing.assert_allclose(trained(own(), 3, model_dir=tmp_path), wanted, **ROUNDING)
    if kind == "unfused":
        np.testing.assert_allclose(trained(own(), 2, 1), wanted, **ROUNDING)
