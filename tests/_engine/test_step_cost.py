"""What a step's graph holds: nothing that grows with a table, the window or the loss's terms."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph

import orbitlite
from tests.conformance.scenarios import FEATURES, TARGETS, TOKENS, mlp, seeded, weights_of

TABLE_ROWS = 1009


def trained(model, optimizer, loss, arrays, strategy, batch_size=4, **options):
    data = tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size).repeat()
    options = orbitlite.TrainerOptions(plan="graph", **options)
    trainer = orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)
    trainer.train(1)
    return trainer


def nodes_of(trainer):
    graph = trainer._loop._plan.traced.graph.as_graph_def(add_shapes=True)
    return [node for function in graph.library.function for node in function.node_def]


@pytest.mark.parametrize(
    ("replicas", "name", "options"),
    [
        (1, "SGD", {}),
        (2, "Adagrad", {"clip_norm": 0.1, "accumulation_steps": 3}),
        (1, "AdamW", {"lazy_rows": True}),
    ],
)
def test_no_op_computes_a_tensor_of_a_tables_size(keras, strategy_of, replicas, name, options):
    with (strategy := strategy_of(replicas)).scope():
        layers = [keras.layers.Embedding(TABLE_ROWS, 2), keras.layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
        optimizer = keras.mixed_precision.LossScaleOptimizer(getattr(keras.optimizers, name)())
    loss = keras.losses.MeanSquaredError()
    trainer = trained(model, optimizer, loss, (TOKENS, TARGETS[:17]), strategy, **options)
    whole = {
        node.op
        for node in nodes_of(trainer)
        for shape in node.attr["_output_shapes"].list.shape
        if TABLE_ROWS in [dim.size for dim in shape.dim]
    }
    assert whole <= {"ReadVariableOp", "Identity"}  # Neither copies.
    assert "ResourceScatterUpdate" in {node.op for node in nodes_of(trainer)}


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.sampled
def test_the_graph_does_not_grow_with_the_window(keras, strategy_of, replicas):
    def size(window):
        with (strategy := strategy_of(replicas)).scope():
            parts = mlp(keras), keras.optimizers.SGD(), keras.losses.MeanSquaredError()
        trainer = trained(*parts, (FEATURES, TARGETS), strategy, accumulation_steps=window)
        return len(nodes_of(trainer))

    assert size(2) == size(30)


@pytest.mark.sampled
def test_terms_with_counts_of_their_own_share_one_backward_pass(keras, strategy_of):
    passes = []

    @tf.custom_gradient
    def counted(x):
        return tf.identity(x), lambda upstream: tf.py_function(note, [upstream], tf.float32) + 0 * x

    def note(upstream):
        passes.append(len(upstream))
        return upstream

    class TwoHeads(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed = keras.layers.Embedding(6, 3)
            self.each = keras.layers.Dense(6, kernel_regularizer="l2")
            self.whole = keras.layers.Dense(2)

        def call(self, tokens):
            hidden = counted(self.embed(tokens))
            return self.each(hidden), self.whole(hidden[:, 0])

    def run(replicas, batch_size, **options):
        with (strategy := strategy_of(replicas)).scope():
            model, optimizer = TwoHeads(), keras.optimizers.SGD(0.5)
            model(TOKENS)
            seeded(model)
        skipping = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
        losses, arrays = (skipping, keras.losses.Huber()), (TOKENS, (TOKENS, TARGETS[:17]))
        trained(model, optimizer, losses, arrays, strategy, batch_size, **options)
        return weights_of(strategy, model)

    np.testing.assert_allclose(run(2, 4, accumulation_steps=3), run(1, 12), atol=1e-6)
    assert passes[-7:] == [2] * 6 + [12]  # The probe of the split step comes first.
    assert len(passes) <= 7 + 6


@pytest.mark.parametrize("has_rank", [True, False])
def test_a_short_last_window_of_full_batches_with_an_embedding(keras, strategy_of, has_rank):
    def run(plan):
        layers = [keras.layers.Embedding(6, 2), keras.layers.GlobalAveragePooling1D()]
        model = seeded(keras.Sequential([keras.Input((2,), dtype="int32"), *layers]))
        data = tf.data.Dataset.from_tensor_slices((TOKENS, TARGETS[:17])).batch(5, True)
        if not has_rank:
            data = data.map(lambda x, y: (x, tf.numpy_function(np.abs, [y], tf.float32)))
        options = orbitlite.TrainerOptions(plan=plan, accumulation_steps=2)

        def loss(y_true, y_pred):
            return (tf.reshape(y_true, tf.shape(y_pred)) - y_pred) ** 2

        orbitlite.Trainer(model, keras.optimizers.SGD(1.0), loss, data, options=options).train(-1)
        return weights_of(strategy_of(1), model)

    np.testing.assert_allclose(run("graph"), run("eager"), atol=1e-6)


def test_a_random_mask_is_counted_from_the_draw_that_is_summed(keras):
    class Masking(orbitlite.Trainer):
        def compute_loss(self, batch, training):
            ones = 1 + 0 * self.model(batch[0])
            return tf.boolean_mask(ones, tf.random.uniform(tf.shape(ones)) < 0.5), None

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, bias_regularizer="l2")])
    data = tf.data.Dataset.from_tensors((FEATURES, TARGETS)).repeat()
    options = orbitlite.TrainerOptions(accumulation_steps=2)
    trainer = Masking(model, keras.optimizers.SGD(), None, data, options=options)
    assert [trainer.train(1)["loss"] for _ in range(5)] == pytest.approx([1] * 5)


def test_autograph_converts_the_users_code_and_none_of_ours(keras, monkeypatch):
    converted, convert = set(), autograph._convert_actual

    def noting(function, context):
        converted.add(f"{function.__module__}.{function.__name__}")
        return convert(function, context)

    def branching(y_true, y_pred):
        if tf.reduce_sum(y_true) > 0:
            y_pred = -y_pred
        return tf.square(y_true - y_pred)

    monkeypatch.setattr(autograph, "_convert_actual", noting)
    data = tf.data.Dataset.from_tensors((FEATURES, TARGETS))
    metrics = [keras.metrics.MeanAbsoluteError(), branching]
    orbitlite.Trainer(mlp(keras), keras.optimizers.SGD(), branching, data, metrics=metrics).train(1)
    assert converted - {"orbitlite._engine.tracing._call"} == {f"{__name__}.branching"}
