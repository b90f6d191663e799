"""`memory_limit` makes a step fit with the plain run's numbers, or says why it cannot."""

import logging
import re

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import orbitlite
from orbitlite._base import sizes
from orbitlite._engine.memory import budget, footprint
from orbitlite._engine.memory.budget import MemoryPlan
from orbitlite._graph import liveness, rewriting
from orbitlite._graph.passes.interface import Microbatch
from orbitlite._input import shards
from orbitlite._placement import placement
from tests._engine import small_models as small
from tests._engine.small_models import LABELS, ROUNDING, TOKENS

MIB = 1 << 20


@pytest.fixture
def a_mib_a_row(monkeypatch):
    """A row takes a MiB, or half of that with recomputation, and nothing else takes any."""

    def of_step(analyzer, batch):
        learner = analyzer.learner
        size = shards.count_rows(batch) * MIB // (2 if learner.recomputation.layers else 1)
        return footprint.StepMemory(0, size // learner.placement.host_devices, 0, 0)

    monkeypatch.setattr(footprint, "of_step", of_step)
    monkeypatch.setattr(budget, "_MARGIN", 1)
    monkeypatch.setattr(placement.Placement, "bytes_in_use", lambda *_: 0)


def chosen(trainer):
    trainer.describe_plan()
    return MemoryPlan(*(trainer.get_state()["memory"][field] for field in ("pieces", "recomputes")))


def table_of(trainer):
    rows = [re.split(r"\s\s+", row.strip()) for row in trainer.describe_memory().splitlines()[1:]]
    return {name: sizes.in_bytes(name, size) if "MiB" in size else 0 for name, size in rows}


@pytest.mark.costly
@pytest.mark.parametrize(
    ("replicas", "limit", "fit", "options"),
    [
        (1, "3MiB", MemoryPlan(3), {"model": {"blocks": 1}}),
        (2, "1MiB", MemoryPlan(4), {"accumulation_steps": 2, "shard_optimizer": True}),
        (1, "2MiB", MemoryPlan(4), {"plan": "xla_loop", "batches": small.data(8, LABELS, True)}),
        (
            1,
            "3MiB",
            MemoryPlan(2),
            {"plan": "xla_step", "recompute": "auto", "batches": small.data(11)},
        ),
        (1, "4MiB", MemoryPlan(1, True), {"model": {"norm": True, "dtype": "mixed_bfloat16"}}),
        (1, "2MiB", MemoryPlan(4), {"loss": orbitlite.losses.ChunkedCrossentropy(chunk_size=5)}),
    ],
)
@pytest.mark.sampled
def test_a_memory_limit_keeps_masks_dropout_and_added_losses(
    keras, strategy_of, a_mib_a_row, replicas, limit, fit, options
):
    plain, trainer = (
        small.trainer_of(keras, strategy_of(replicas), memory_limit=one, **options)
        for one in (None, limit)
    )
    assert chosen(trainer) == fit
    np.testing.assert_allclose(small.outcome(trainer), small.outcome(plain), **ROUNDING)


@pytest.mark.costly
def test_a_resumed_run_keeps_its_memory_plan_and_its_bits(
    keras, a_mib_a_row, tmp_path, monkeypatch
):
    def restored(limit):
        trainer = small.trainer_of(keras, memory_limit=limit, model={"blocks": 1}, plan="auto")
        with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
            if not manager.restore_or_initialize():
                trainer.train(2)
                manager.save()
        return trainer

    first = restored("3MiB")
    assert first.get_state()["plan"]["retune_at"] is None  # XLA is not to be tried.
    monkeypatch.setattr(placement.Placement, "bytes_in_use", lambda *_: 2 * MIB)
    np.testing.assert_array_equal(small.outcome(second := restored("3MiB")), small.outcome(first))
    assert chosen(second) == MemoryPlan(3)
    assert chosen(restored("9MiB")) == MemoryPlan(2)  # For 8 rows; the next batch has 6.


@pytest.mark.costly
def test_microbatches_keep_the_numbers_with_varying_lengths_and_shared_noise(keras, a_mib_a_row):
    def weights(limit):
        layers = keras.layers
        noise = [layers.SpatialDropout1D(0.3), layers.Dropout(0.3, noise_shape=(1, 1, 4))]
        parts = [keras.Input((None,), dtype="int32"), layers.Embedding(23, 4), *noise]
        model = small.scenarios.seeded(keras.Sequential([*parts, layers.GRU(4, dropout=0.2)]))
        model.compile("sgd", keras.losses.MeanSquaredError(reduction="sum"))
        tokens = tf.constant(TOKENS[:4])
        data = tf.data.Dataset.range(2, 6).map(lambda n: (tokens[:, :n], tf.ones([4, 4])))
        options = orbitlite.TrainerOptions(memory_limit=limit)
        history = orbitlite.fit(model, data, options=options, verbose=0).history
        return np.hstack([history["loss"], *map(np.ravel, model.get_weights())])

    np.testing.assert_allclose(weights("2MiB"), weights(None), **ROUNDING)


def test_batch_norm_is_split_only_in_the_shard_scope(keras, a_mib_a_row, caplog):
    caplog.set_level(logging.INFO, "absl")
    options = {"memory_limit": "2MiB", "model": {"norm": True}, "loss_scope": "shard"}
    assert chosen(small.trainer_of(keras, **options)) == MemoryPlan(4)
    assert "4 micro-batches of 2 and no recomputation, for about 2.0 MiB of the 2.0" in caplog.text


def test_unfreezing_at_the_end_of_a_pass_is_sized_by_a_whole_batch(keras, a_mib_a_row):
    options = {"memory_limit": "4MiB", "model": {"blocks": 0}, "batches": small.data(11)}
    trainer = small.trainer_of(keras, **options)
    trainer.train(2)
    trainer.set_trainable(trainer.model.get_layer("tokens"), False)
    assert trainer.train(1) == {}
    assert chosen(trainer) == MemoryPlan(3)


def test_a_custom_train_step_is_not_split_into_microbatches(keras, a_mib_a_row):
    class Stepping(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    model = Stepping([keras.Input((6,)), keras.layers.Dense(6), keras.layers.Dense(6)])
    model.compile("sgd", "mse")
    options = orbitlite.TrainerOptions(memory_limit="3MiB")
    with pytest.raises(ValueError, match="at least 4.0 MiB, with whole batches and recomputation"):
        orbitlite.fit(model, TOKENS, LABELS, batch_size=8, options=options, verbose=0)


def test_what_cannot_fit_is_refused_before_a_step_and_a_roomy_limit_changes_nothing(keras):
    trainer = small.trainer_of(keras, memory_limit="100MB", model={"blocks": 0})
    with pytest.raises(
        ValueError, match=r"(?s)95\.4 MiB, but the process needs at .*logits.*total"
    ):
        trainer.train(1)
    assert trainer.global_step.numpy() == 0
    assert chosen(small.trainer_of(keras, memory_limit="1TiB", model={"blocks": 0})) == MemoryPlan()


def test_describe_memory_has_the_sizes_that_arithmetic_gives(keras):
    def trainer(loss=None, **options):
        layers = [keras.layers.Dense(64, "tanh") for _ in range(16)]
        blocks = [keras.Sequential(layers[start : start + 4]) for start in range(0, 16, 4)]
        model = keras.Sequential([keras.Input((2048, 64)), *blocks, keras.layers.Dense(4096)])
        data = tf.data.Dataset.from_tensors((tf.zeros([2, 2048, 64]), tf.zeros([2, 2048], "int32")))
        parts = model, keras.optimizers.Adam(), loss or small.whole_loss(keras), data
        return orbitlite.Trainer(*parts, options=orbitlite.TrainerOptions(**options))

    plain = table_of(trainer())
    state = (16 * 65 * 64 + 65 * 4096) * 4
    wanted = {"weights": state, "optimizer slots": 2 * state, "gradients": state}
    wanted |= {"activations": 16 * MIB, "logits": 64 * MIB}
    assert {name: plain[name] for name in wanted} == pytest.approx(wanted, rel=0.15)
    loss = orbitlite.losses.ChunkedCrossentropy(chunk_size=128)
    saving = table_of(trainer(loss, recompute="sequential"))
    assert 2 * MIB <= saving["logits"] <= 8 * MIB
    assert saving["activations"] < 0.7 * plain["activations"]


def test_peak_memory_counts_an_activation_for_each_loop_iteration():
    @tf.function(autograph=False)
    def gradient(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            total = tf.reduce_sum(tf.scan(lambda state, x: tf.tanh(state + x), inputs)[-1])
        return tape.gradient(total, inputs)

    traced = gradient.get_concrete_function(tf.TensorSpec([50, 1000]))
    assert 1 <= liveness.peak_of(traced.outputs).size / (50 * 1000 * 4) < 4


@pytest.mark.sampled
def test_an_out_of_memory_error_shows_the_memory_table_and_remedies(keras):
    def greedy(y_true, y_pred):
        return tf.reduce_sum(y_pred, -1) * tf.reduce_sum(tf.random.uniform([1 << 46]))

    trainer = small.trainer_of(keras, loss=greedy, model={"blocks": 0})
    with pytest.raises(tf.errors.ResourceExhaustedError) as caught:
        trainer.train(1)
    table, advice = caught.value.__notes__
    assert re.search(r"activations +256\.0 TiB", table)
    assert 'Try `memory_limit`, `recompute="auto"`' in advice


@hypothesis.given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 3), st.data())
def test_the_microbatches_of_a_shard_hold_each_real_row_once(total, count, groups, data):
    real = data.draw(st.integers(0, total))
    batch = tf.range(total), tf.ragged.constant([[row] * row for row in range(total)], tf.int32)
    found = []
    for index in range(count):
        piece, _ = shards.microbatch(shards.Shard(batch, tf.constant(real)), index, count, groups)
        ids, ragged = shards.trimmed(piece).batch
        np.testing.assert_array_equal(ragged.row_lengths(), ids)
        found += ids.numpy().tolist()
    assert sorted(found) == [*range(real)]


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64, tf.bfloat16])
def test_a_microbatch_of_an_earlier_releases_run_draws_the_numbers_of_its_rows(dtype, jit_compile):
    def draw(rows):
        kinds = tf.random.stateless_uniform, tf.random.stateless_normal
        numbers = [kind([rows, 7], [1, 2], dtype=dtype) for kind in kinds]
        return *numbers, tf.random.stateless_uniform([rows, 7], [1, 2], 0, 10**6, tf.int32)

    @tf.function(jit_compile=jit_compile, autograph=False)
    def both(start):
        with rewriting.scope(microbatch=Microbatch(start, tf.constant(2))):
            piece = draw(2)
        return piece, draw(5)

    piece, whole = both(tf.constant(3))
    for kind in range(1 if jit_compile else 2):  # XLA pairs normal numbers up by their shape.
        np.testing.assert_array_equal(piece[kind], whole[kind][3:])
    assert not np.isin(piece[2], whole[2]).any()
