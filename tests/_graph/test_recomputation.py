"""Recomputation changes what a step holds, and no number."""

import re

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._graph import rewriting
from orbitlite._graph.recomputation import Recomputation
from tests._engine import small_models as small
from tests._engine.small_models import LABELS, ROUNDING, TOKENS


def recomputed(trainer, kind):
    """Counts the ops of that kind that the traced step runs a second time."""
    graph = trainer._loop._plan.traced.graph.as_graph_def()
    nodes = [node for called in graph.library.function for node in called.node_def]
    return sum(node.op == kind and "recomputed" in node.name for node in nodes)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("replicas", "dtype", "options", "setting", "blocks"),
    [
        (1, "float32", {}, "auto", 2),
        (1, "mixed_bfloat16", {"accumulation_steps": 2}, "block_1", 1),
        (2, "float32", {}, ["^block_0/up$", "block_0/batch", "block_1$"], 2),
        (1, "float32", {"plan": "xla_step", "batches": small.data(11)}, "auto", 2),
    ],
)
@pytest.mark.sampled
def test_recomputation_keeps_masks_statistics_and_added_losses(
    keras, strategy_of, replicas, dtype, options, setting, blocks
):
    given = {"model": {"norm": True, "dtype": dtype}, **options}
    plain, trainer = (
        small.trainer_of(keras, strategy_of(replicas), recompute=one, **given)
        for one in (None, setting)
    )
    np.testing.assert_allclose(small.outcome(trainer), small.outcome(plain), **ROUNDING)
    assert recomputed(plain, "Tanh") == 0
    assert recomputed(trainer, "Tanh") == blocks * replicas


@pytest.mark.costly
@pytest.mark.parametrize("kind", ["lstm", "convolutions", "own_step"])
def test_recomputation_keeps_the_weights_that_fit_gives(keras, kind, caplog):
    class Stepping(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    def run(recompute):
        layers = keras.layers
        middle = [layers.LSTM(8, return_sequences=True), layers.Dense(8, "tanh")]
        if kind != "lstm":
            middle = [layers.Conv1D(8, 3, padding="same"), layers.BatchNormalization()]
            middle += [layers.GaussianNoise(0.1), layers.Activation("tanh")]
        parts = [keras.Input((6,), dtype="int32"), layers.Embedding(23, 8), *middle]
        model = (Stepping if kind == "own_step" else keras.Sequential)(
            [*parts, layers.Dense(23, "softmax")]
        )
        small.scenarios.seeded(model).compile("sgd", "sparse_categorical_crossentropy")
        options = orbitlite.TrainerOptions(recompute=recompute)
        orbitlite.fit(model, TOKENS, LABELS, batch_size=8, options=options, verbose=0)
        return np.hstack([np.ravel(weight) for weight in model.get_weights()])

    np.testing.assert_allclose(run("auto"), run(None), **ROUNDING)
    assert "saves nothing" not in caplog.text


def test_recomputation_keeps_the_numbers_of_lora_with_frozen_layers():
    import keras

    def run(recompute):
        trainer = small.trainer_of(keras, recompute=recompute)
        for layer in trainer.model.layers[:3]:
            layer.trainable = False
        trainer.model.get_layer("block_1").up.enable_lora(2)
        small.scenarios.seeded(trainer.model)
        return small.outcome(trainer), recomputed(trainer, "Tanh")

    (actual, count), (wanted, _) = run("auto"), run(None)
    np.testing.assert_allclose(actual, wanted, **ROUNDING)
    assert count == 1  # No gradient reaches the first block.


def test_xla_does_not_merge_recomputed_ops_with_the_originals(keras):
    def tanhs(recompute):
        model = small.language_model(keras)
        recomputation = Recomputation({"model": model}, recompute)

        @tf.function(jit_compile=True, autograph=False)
        def gradients(tokens):
            with recomputation.step(), tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(tokens) ** 2)
                found = tape.gradient(loss, model.trainable_variables[1:])
                rewriting.after_backward()
            return found

        with recomputation.in_use():
            program = gradients.experimental_get_compiler_ir(TOKENS)("optimized_hlo")
        return len(re.findall(r" tanh\(", program))

    assert tanhs("auto") >= tanhs(None) + 2


def test_recomputation_that_saves_nothing_logs_a_warning(keras, caplog):
    trainer = small.trainer_of(keras, recompute="block_0")
    for layer in trainer.model.layers[:-1]:
        layer.trainable = False
    trainer.train(1)
    assert "`recompute` saves nothing" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recompute": "blok_1"}, "'blok_1', which matches no layer. The nearest .* block_1"),
        ({"recompute": "block("}, r"`recompute` has 'block\('"),
        ({"recompute": True}, "`recompute` is True. Use 'auto'"),
        ({"recompute": []}, r"`recompute` is \[\]"),
        ({"recompute": "auto", "plan": "eager"}, "works on a traced step"),
    ],
)
def test_bad_recompute_settings_are_refused_at_construction(options, message):
    import keras

    with pytest.raises(ValueError, match=message):
        small.trainer_of(keras, **options)
