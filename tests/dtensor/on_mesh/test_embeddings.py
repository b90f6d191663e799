"""Optimizers square and clip an embedding's gradient slice by slice on a mesh, as on one device."""

import functools
import operator

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite._engine.memory.budget import Budget, MemoryPlan
from orbitlite.data import ArraySource
from orbitlite.dtensor import Sharding, create_mesh

pytestmark = [pytest.mark.costly, pytest.mark.xdist_group("dtensor")]

rng = np.random.default_rng(0)
# Ids repeat. Row 0 is used in the first batch alone, and row 5 never.
TOKENS = np.maximum(rng.integers(0, 5, (12, 3)), np.arange(12)[:, None] > 3).astype(np.int32)
TARGETS = rng.normal(size=(12, 3, 4)).astype(np.float32)
RULES = {
    "whole": {},
    "rows": {"embeddings": ("model", None)},
    "columns": {"embeddings": (None, "model")},
}


def embedder(keras):
    class Embedder(keras.Model):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = keras.layers.Embedding(6, 4), keras.layers.Embedding(4, 4)

        def call(self, ids):
            pairs = self.tokens(ids) + self.tokens(ids[:, :1]) / 2
            return pairs + self.positions(tf.range(3))

    model = Embedder()
    model(TOKENS)
    return model


def assert_trains_alike(keras, name, settings, rules="whole", rows=12, **options):
    def trained(sharding):
        keras.utils.set_random_seed(0)
        trainer = orbitlite.Trainer(
            embedder(keras),
            operator.attrgetter(name)(keras.optimizers)(0.1, **settings),
            keras.losses.MeanSquaredError(),
            ArraySource((TOKENS[:rows], TARGETS[:rows]), 4),
            strategy=sharding,
            options=orbitlite.TrainerOptions(plan="graph", **options),
        )
        return trainer.train(-1), trainer.diagnostics(), trainer.model.get_weights()

    sharding = Sharding(create_mesh({"batch": 2, "model": 2}), RULES[rules], fsdp=True)
    compare = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-6)
    tf.nest.map_structure(compare, trained(sharding), trained(None))


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("name", "settings", "rules"),
    [
        ("Adam", {}, "rows"),
        thorough("Adadelta", {"clipvalue": 0.03}, "columns"),
        thorough("AdamW", {"clipnorm": 0.1, "amsgrad": True}, "columns"),
        thorough("Adagrad", {"global_clipnorm": 0.1}, "whole"),
        thorough("RMSprop", {"clipvalue": 0.03, "momentum": 0.5}, "rows"),
        thorough("SGD", {"clipnorm": 0.1}, "whole"),
        thorough("SGD", {"momentum": 0.5}, "columns"),
        thorough("Lion", {}, "whole"),
        thorough("Adamax", {"clipnorm": 0.1}, "rows"),
        thorough("Nadam", {"global_clipnorm": 0.1}, "whole"),
        thorough("Nadam", {}, "columns"),
        thorough("Ftrl", {}, "rows"),
        thorough("Adafactor", {}, "whole"),
    ],
)
def test_repeated_ids_move_a_table_as_on_one_device(keras, name, settings, rules):
    assert_trains_alike(keras, name, settings, rules)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "settings"), [("Adam", {"clipnorm": 0.1}), ("SGD", {"momentum": 0.5}), ("Nadam", {})]
)
def test_a_legacy_optimizer_moves_the_rows_that_it_does_on_one_device(name, settings):
    assert_trains_alike(tf_keras, f"legacy.{name}", settings)


@pytest.mark.thorough
def test_a_table_that_is_tied_to_the_head_trains_as_on_one_device():
    def weights(sharding):
        keras_3.utils.set_random_seed(0)
        table, ids = keras_3.layers.ReversibleEmbedding(6, 4), keras_3.Input((3,), dtype="int32")
        model = keras_3.Model(ids, table(table(ids), reverse=True))
        model.compile("adam", keras_3.losses.SparseCategoricalCrossentropy(from_logits=True))
        orbitlite.fit(model, TOKENS, TOKENS[::-1], 4, shuffle=False, verbose=0, strategy=sharding)
        return model.get_weights()

    sharding = Sharding(create_mesh({"batch": 2}), fsdp=True)
    np.testing.assert_allclose(weights(sharding), weights(None), atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["Adam", "Adadelta"])
@pytest.mark.parametrize(
    "options",
    [
        {"accumulation_steps": 2},
        {"memory_limit": "1TiB", "shard_optimizer": True, "clip_norm": 0.1},
    ],
    ids=["accumulated", "micro-batches"],
)
def test_the_slices_of_several_batches_add_up_as_on_one_device(keras, name, options, monkeypatch):
    monkeypatch.setattr(Budget, "_candidates", lambda *_: [MemoryPlan(2)])
    if name != "Adam":
        options = options | {"shard_optimizer": False}
    assert_trains_alike(keras, name, {"clipvalue": 0.03}, "columns", rows=11, **options)
