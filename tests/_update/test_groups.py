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
