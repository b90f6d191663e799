"""Models that DTensor cannot run by itself."""

import functools
import logging

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import orbitlite
from orbitlite._base.runtime import graph_function
from orbitlite._engine.memory.budget import Budget, MemoryPlan
from orbitlite._graph import rewriting
from orbitlite._update.rules import fused
from orbitlite.data import ArraySource
from orbitlite.dtensor import Sharding, _refusals, create_mesh
from tests._engine.objective.test_chunked_loss import with_a_borrowing_head

pytestmark = [pytest.mark.costly, pytest.mark.xdist_group("dtensor")]

rng = np.random.default_rng(0)
# In batches of 4, the second does not divide over the mesh.
TOKENS = rng.integers(1, 8, (7, 5)).astype(np.int32) * (np.arange(5) < rng.integers(2, 6, (7, 1)))
IMAGES = rng.normal(size=(7, 7, 6, 2)).astype(np.float32)
ANSWERS = np.float32([[0], [1], [1], [0], [1], [0], [0]])


def fully_sharded():
    return Sharding(create_mesh({"batch": 2}), fsdp=True)


def assert_close(actual, expected):
    compare = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=2e-6)
    tf.nest.map_structure(compare, actual, expected)


def trained(keras, sharding, build, data, loss, metrics=(), optimizer=None, **options):
    """Returns the logs and the weights after an epoch."""
    keras.utils.set_random_seed(0)
    trainer = orbitlite.Trainer(
        build(),
        optimizer or keras.optimizers.SGD(0.5),
        loss,
        ArraySource(data, 4),
        strategy=sharding,
        metrics=list(metrics),
        options=orbitlite.TrainerOptions(plan="graph", **options),
    )
    return trainer.train(-1), trainer.model.get_weights()


def assert_classifies_as_one_device(keras, x, body):
    def build():
        inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
        return keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(body(inputs)))

    def run(sharding):
        metrics = [keras.metrics.AUC(name="auc")]
        loss = keras.losses.BinaryCrossentropy()
        return trained(keras, sharding, build, (x, ANSWERS), loss, metrics)

    assert_close(run(fully_sharded()), run(None))


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("kind", [pytest.param("LSTM", marks=pytest.mark.thorough), "GRU"])
def test_recurrent_layers_with_masks_and_auc_match_one_device(keras, kind):
    layers, recurrent = keras.layers, getattr(keras.layers, kind)

    def body(tokens):
        x = layers.Embedding(8, 4, mask_zero=True)(tokens)
        _, *states = recurrent(4, go_backwards=True, return_state=True)(x)
        x = recurrent(4, return_sequences=True)(x, initial_state=states)
        return layers.Flatten()(x)

    assert_classifies_as_one_device(keras, TOKENS, body)


def test_depthwise_convolutions_and_auc_match_one_device(keras):
    def body(images):
        x = keras.layers.Conv2D(2, 1, activation="softplus")(images)
        x = keras.layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2, activation="softsign")(x)
        return keras.layers.Flatten()(keras.layers.SeparableConv2D(2, (2, 3))(x))

    assert_classifies_as_one_device(keras, IMAGES, body)


def test_an_op_without_a_dtensor_rule_runs_unsplit_and_is_logged(caplog):
    x = IMAGES[:4, :2, 0]
    with caplog.at_level(logging.WARNING):
        result = fully_sharded().placement.launcher(tf.linalg.det)(tf.constant(x))
    assert_close(result.numpy(), np.linalg.det(x))
    assert "cannot split the op MatrixDeterminant" in caplog.text


def test_the_gradient_of_a_branch_is_refused_each_time():
    """To run it unsplit, or to run again what DTensor has refused, would crash the process."""

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(x * 2) * x, lambda: x * x)
        return tape.gradient(y, x)

    launch = fully_sharded().placement.launcher(gradient)
    for _ in range(2):
        with pytest.raises(ValueError, match="DTensor cannot run .* of its op Optional"):
            launch(tf.ones([2, 2]))


def test_a_compiled_loop_leaves_its_name_free_for_the_next():
    """DTensor may use the name again at any time, which depends on its allocator."""

    def doubled(x):
        body, start = lambda i, x: (i + 1, x * 2), (tf.constant(0), x)
        return tf.while_loop(lambda i, _: i < 3, body, start, name="doubling")[1]

    launch, before = (
        fully_sharded().placement.launcher(doubled),
        context.context().list_function_names(),
    )
    assert_close([launch(tf.ones([2])).numpy() for _ in range(2)], [8.0, 8.0])
    bodies = [name for name in context.context().list_function_names() - before if "_body" in name]
    assert any("_on_mesh_" in name for name in bodies)
    assert not any(name.endswith("_body") for name in bodies)


@pytest.mark.parametrize("is_nested", [False, True], ids=["plain", "as under accumulation"])
def test_silu_in_a_loop_with_many_constants_runs_on_a_mesh(is_nested):
    """As in keras-hub's Llama. DTensor moved the op of its custom gradient out of the loop."""
    placement = fully_sharded().placement

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nn.silu(x * 1.5)
        total = y + tape.gradient(y, x)
        if is_nested:
            rewriting.after_backward()
        return sum((i / 100 for i in range(1, 20)), total)

    def twice(x):
        run = graph_function(step) if is_nested else step
        body, start = lambda i, x: (i + 1, placement.run(run, [x])), (tf.constant(0), x)
        return tf.while_loop(lambda i, _: i < 2, body, start)[1]

    x = tf.constant(IMAGES[:2, 0, 0])
    assert_close(placement.launcher(twice)(x).numpy(), step(step(x)).numpy())


# The memory options.

NEXT_TOKENS = (TOKENS, np.roll(TOKENS, -1, axis=1))


def language_model(keras):
    layers, tokens = keras.layers, keras.Input((5,), dtype="int32")
    x = layers.Embedding(8, 8)(tokens)
    x = x + layers.Dense(8, name="down")(layers.Dense(16, "gelu", name="up")(x))
    return keras.Model(tokens, layers.Dense(8, name="head")(x))


@pytest.fixture
def launched(monkeypatch):
    """Gains the ops of each function that runs on a mesh."""
    nodes, make = [], _refusals.RetryingFunction

    def noting(function):
        graph = function.graph.as_graph_def()
        nodes.extend(node for called in graph.library.function for node in called.node_def)
        return make(function)

    monkeypatch.setattr(_refusals, "RetryingFunction", noting)
    return nodes


@pytest.mark.parametrize("accumulation_steps", [1, 2])
@pytest.mark.sampled
def test_a_chunked_loss_and_recomputation_match_one_device(keras, accumulation_steps, launched):
    def run(sharding, loss, **options):
        build = functools.partial(language_model, keras)
        metrics = [keras.metrics.SparseCategoricalAccuracy()]
        options["accumulation_steps"] = accumulation_steps
        return trained(keras, sharding, build, NEXT_TOKENS, loss, metrics, **options)

    sharding = fully_sharded()
    if accumulation_steps == 1:  # The vocabulary is split too.
        mesh = create_mesh({"batch": 2, "model": 2})
        sharding = Sharding(mesh, {"head/kernel": (None, "model")}, fsdp=True)
    chunked = orbitlite.losses.ChunkedCrossentropy(ignore_class=0, chunk_size=4)
    whole = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    assert_close(run(sharding, chunked, recompute="up|down"), run(None, whole))
    assert any("recomputed/" in node.name for node in launched)
    assert any(node.op == "TensorScatterUpdate" for node in launched)  # The loop over chunks.


@pytest.mark.thorough
def test_all_that_a_chunked_head_borrows_gets_its_gradient(keras):
    def run(sharding, loss):
        build = functools.partial(with_a_borrowing_head, keras, 8)
        return trained(keras, sharding, build, (TOKENS, TOKENS[::-1].copy()), loss)

    chunked = orbitlite.losses.ChunkedCrossentropy("head", chunk_size=4)
    whole = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    assert_close(run(fully_sharded(), chunked), run(None, whole))


# The update.


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {"weight_decay": 0.1, "epsilon": 1e-3, "global_clipnorm": 0.1}),
        ("RMSprop", {"momentum": 0.9, "epsilon": 1e-3, "clipvalue": 0.01}),
    ],
)
def test_a_large_weight_has_a_compiled_update(keras, name, settings, launched):
    def build():
        dense = keras.layers.Dense
        return keras.Sequential([keras.Input((84,)), dense(784, "tanh", name="up"), dense(1)])

    def run(sharding):
        optimizer, x = getattr(keras.optimizers, name)(0.01, **settings), IMAGES.reshape(7, -1)
        # The step in the middle is dropped.
        data = np.concatenate([x[:4], x[:4] * np.nan, x[4:]]), np.resize(ANSWERS, (11, 1))
        loss = keras.losses.MeanSquaredError()
        return trained(keras, sharding, build, data, loss, (), optimizer, non_finite="skip")

    mesh = create_mesh({"batch": 2, "model": 2})
    assert_close(run(Sharding(mesh, {"up/kernel": (None, "model")}, fsdp=True)), run(None))
    assert any(node.op == "Sqrt" and "_XlaCompile" in node.attr for node in launched)


def test_lazy_rows_are_refused_on_a_mesh(keras):
    build, loss = functools.partial(language_model, keras), keras.losses.MeanSquaredError()
    with pytest.raises(ValueError, match="`lazy_rows` is True, but on a mesh"):
        trained(keras, fully_sharded(), build, NEXT_TOKENS, loss, lazy_rows=True)


@pytest.mark.parametrize("kind", ["Adam", "Adamax"])
@pytest.mark.sampled
def test_a_sharded_optimizer_with_groups_and_micro_batches_matches_one_device(
    keras, kind, monkeypatch
):
    monkeypatch.setattr(fused, "_COMPILED_FROM", 24)
    monkeypatch.setattr(Budget, "_candidates", lambda *_: [MemoryPlan(2, recomputes=True)])
    x, y = IMAGES[:, 0, :, 0], IMAGES[:, 1, :4, 1]
    groups = [orbitlite.ParameterGroup("down", learning_rate_scale=0.5)]

    def run(sharding, **options):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(8, "tanh", name="up"), keras.layers.Dense(4, name="down")]
        trainer = orbitlite.Trainer(
            keras.Sequential([keras.Input((6,)), *layers]),
            getattr(keras.optimizers, kind)(0.1, epsilon=0.1),
            keras.losses.MeanSquaredError(),
            ArraySource((x, y), 4),
            strategy=sharding,
            options=orbitlite.TrainerOptions(groups=groups, ema_decay=0.5, **options),
        )
        logs, entries = trainer.train(-1), trainer.checkpointed_variables().entries()
        return trainer, [logs, *(e.variable.numpy() for e in entries if e.role != "counter")]

    sharding = Sharding(create_mesh({"batch": 2, "model": 2}), {"up/kernel": (None, "model")})
    trainer, results = run(sharding, shard_optimizer=True, memory_limit="1TiB")
    assert_close(results, run(None)[1])
    weights, shared = 4 * (48 // 2 + 8 + 32 + 4), 4 * (48 // 4 + 8 // 2 + 32 // 2 + 4 // 2)
    rows = f"weights {weights} B optimizer slots {2 * shared} B averages {shared} B"
    assert f"2 micro-batches of 1 and recomputation: {rows}" in " ".join(
        trainer.describe_memory().split()
    )
