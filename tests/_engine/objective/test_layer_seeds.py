"""A random layer's seed is a function of the batch's seed table and the number of the call."""

import numpy as np
import pytest
import tensorflow as tf

from orbitlite._engine.objective.layer_seeds import LayerSeeds
from orbitlite._engine.objective.seeds import RunSeed
from orbitlite._placement.placement import placement_of


def layer_seeds(layer):
    placement = placement_of(None)
    return LayerSeeds([layer], RunSeed(0, placement, tf.Variable(0, dtype=tf.int64)), placement)


def test_a_recomputed_layer_draws_the_same_mask_and_touches_no_state(keras):
    dropout, x = keras.layers.Dropout(0.5), tf.ones([256])
    dropout(x)
    seeds = layer_seeds(dropout)

    def forward(table):
        first = dropout(x, training=True)
        block = seeds.repeatable(lambda: dropout(x, training=True))
        return first, block(table), block(table), dropout(x, training=True)

    @tf.function(autograph=False)
    def masks(seed):
        table = seeds.table(seed)
        return seeds.repeatable(forward)(table, table)

    with seeds.in_use():
        traced = masks.get_concrete_function(tf.TensorSpec([2], tf.int32))
    first, second, again, third = (mask.numpy().tobytes() for mask in traced(tf.constant([1, 2])))
    assert second == again
    assert len({first, second, third}) == 3
    assert not traced.variables


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_layer_draws_alike_inside_and_outside_the_models_own_graphs(keras, is_traced):
    def masks(nests):
        dropout, x = keras.layers.Dropout(0.5), tf.ones([64])
        dropout(x)
        seeds = layer_seeds(dropout)

        def draw():
            return dropout(x, training=True)

        inner = tf.function(draw, autograph=False) if nests else draw

        def step(seed):
            four = seeds.repeatable(lambda: [draw(), inner(), inner(), draw()])
            return four(seeds.table(seed))

        # The second trace finds the first one of `inner`, and so never sees it draw.
        steps = [tf.function(step, autograph=False) if is_traced else step for _ in range(2)]
        with seeds.in_use():
            return [steps[i // 2](tf.constant([0, i])) for i in range(4)]

    np.testing.assert_array_equal(masks(nests=True), masks(nests=False))
