"""A sharded optimizer holds less on each replica, and changes no number and no checkpoint."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import orbitlite
from orbitlite._update.rules import fused
from orbitlite._variables.split import Share
from tests._engine import small_models as small
from tests._engine.small_models import LABELS, ROUNDING, TOKENS

FLAT = {"model": {"blocks": 0}, "batches": small.data(11)}


def clipped_amsgrad(keras):
    return keras.optimizers.Adam(0.02, epsilon=0.01, amsgrad=True, clipnorm=0.05)


def scaled(keras):
    return keras.mixed_precision.LossScaleOptimizer(small.adamw(keras), initial_scale=64.0)


def state_of(trainer):
    variables = trainer.checkpointed_variables().entries()
    kept = [entry.variable for entry in variables if entry.role != "counter"]
    return np.hstack([np.ravel(variable) for variable in kept])


@hypothesis.given(st.lists(st.integers(1, 9), max_size=4), st.integers(1, 7))
def test_the_shares_of_any_array_make_it_whole(shape, replicas):
    whole = tf.reshape(tf.range(np.prod(shape, dtype=int)), shape)
    shares = [Share.of(shape, replica, replicas) for replica in range(replicas)]
    if shares[0] is None:
        assert replicas == 1 or not shape or shape[0] < replicas
    else:
        parts = tf.stack([share.cut(whole) for share in shares])
        np.testing.assert_array_equal(shares[-1].joined(parts), whole)
        assert (shares[0].size - 1) * replicas < shares[0].length


@pytest.mark.costly
@pytest.mark.parametrize(
    ("replicas", "options"),
    [
        (2, {"ema_decay": 0.5, "clip_norm": 0.1, "accumulation_steps": 2}),
        (3, {"rule": small.adagrad, "model": {"norm": True}}),
        (2, {"rule": clipped_amsgrad, "lazy_rows": True, "plan": "xla_step", **FLAT}),
        (2, {"rule": scaled, "model": {"dtype": "mixed_float16", "tied": True}}),
        (2, {"plan": "eager", **FLAT}),
    ],
)
@pytest.mark.sampled
def test_weights_slots_and_averages_are_the_plain_ones(
    keras, strategy_of, replicas, options, monkeypatch
):
    monkeypatch.setattr(fused, "_COMPILED_FROM", 190)  # The blocks' kernels.
    plain, sharded = (
        small.trainer_of(keras, strategy_of(replicas), shard_optimizer=on, **options)
        for on in (False, True)
    )
    np.testing.assert_allclose(small.outcome(sharded), small.outcome(plain), **ROUNDING)
    np.testing.assert_allclose(state_of(sharded), state_of(plain), **ROUNDING)
    assert small.share_held(sharded) == pytest.approx(1 / replicas, abs=0.03)


@pytest.mark.costly
def test_checkpoints_open_on_any_replicas_and_without_the_option(keras, strategy_of, tmp_path):
    def restored(replicas, is_sharded):
        options = {"shard_optimizer": is_sharded, "ema_decay": 0.5, "model": {"blocks": 1}}
        trainer = small.trainer_of(keras, strategy_of(replicas), **options)
        with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
            if not manager.restore_or_initialize():
                trainer.train(1)
                manager.save()
        return trainer

    first = restored(2, True)
    for other in (restored(3, True), restored(2, False), restored(1, True)):
        np.testing.assert_array_equal(state_of(other), state_of(first))
    np.testing.assert_array_equal(small.outcome(restored(2, True)), small.outcome(first))

    path = tf.train.Checkpoint(trainer=first).write(str(tmp_path / "plain" / "own"))
    tf.train.Checkpoint(trainer=(second := restored(3, True))).read(path)
    np.testing.assert_array_equal(state_of(second), state_of(first))


@pytest.mark.costly
@pytest.mark.thorough
def test_fit_with_recurrence_convolutions_and_a_constraint(keras, strategy_of, tmp_path):
    def fitted(is_sharded):
        layers = keras.layers
        with strategy_of(2).scope():
            parts = [keras.Input((6,), dtype="int32"), layers.Embedding(23, 8), layers.Conv1D(9, 1)]
            parts += [layers.LSTM(4, return_sequences=True)]
            parts += [layers.Dense(23, "softmax", kernel_constraint="unit_norm")]
            model = small.scenarios.seeded(keras.Sequential(parts))
            model.compile(small.adamw(keras), "sparse_categorical_crossentropy")
        options = orbitlite.TrainerOptions(shard_optimizer=is_sharded)
        orbitlite.fit(model, TOKENS, LABELS, batch_size=8, options=options, verbose=0)
        return model

    def state(model):
        return np.hstack(
            [np.ravel(v.numpy()) for v in [*model.weights, *model.optimizer.variables]]
        )

    sharded, plain = fitted(True), fitted(False)
    np.testing.assert_allclose(state(sharded), state(plain), **ROUNDING)
    sharded.save(path := str(tmp_path / "model.keras"))
    np.testing.assert_array_equal(state(keras.models.load_model(path)), state(sharded))
    with pytest.raises(ValueError, match="only orbitlite can train with it"):
        sharded.fit(TOKENS, LABELS, verbose=0)


@pytest.mark.costly
def test_a_step_of_ones_own_with_a_layer_that_is_unfrozen_midway(keras, strategy_of):
    class Stepping(orbitlite.Trainer):
        def step(self, batch):
            def losses():
                return self.loss(batch[1], self.model(batch[0]))

            return {"loss": self.minimize(losses, self.optimizer, self.model.trainable_variables)}

    def trained(**options):
        plain = small.trainer_of(keras, strategy_of(2), model={"blocks": 0})
        (table := plain.model.get_layer("tokens")).trainable = False
        options = orbitlite.TrainerOptions(ema_decay=0.5, **options)
        parts = plain.model, plain.optimizer, None, small.data()
        trainer = Stepping(*parts, strategy=plain.strategy, options=options)
        trainer.loss = small.whole_loss(keras, reduction="none")
        trainer.train(1)
        trainer.set_trainable(table, True)
        trainer.train(1)
        return trainer

    sharded = trained(shard_optimizer=True, memory_limit="1TiB")
    np.testing.assert_allclose(state_of(sharded), state_of(trained()), **ROUNDING)
    assert small.share_held(sharded) == pytest.approx(0.5, abs=0.03)


def test_of_a_table_that_is_updated_by_rows_only_those_travel(keras, strategy_of):
    options = {"rule": small.adagrad, "shard_optimizer": True, **FLAT}
    trainer = small.trainer_of(keras, strategy_of(2), **options)
    trainer.train(1)
    graph = trainer._loop._plan.traced.graph.as_graph_def()
    ops = [node.op for called in graph.library.function for node in called.node_def]
    # On each replica: rows of the table and of its slot, then the others' rows. And the head's two.
    assert (ops.count("ResourceScatterUpdate"), ops.count("ResourceStridedSliceAssign")) == (6, 4)


def test_a_bad_gradient_on_one_replica_changes_no_share(keras, strategy_of):
    weights = np.where(np.arange(22)[:, None] == 7, np.nan, small.WEIGHTS).astype(np.float32)
    data = tf.data.Dataset.from_tensor_slices((TOKENS, LABELS, weights)).batch(8)
    options = {"batches": data, "model": {"blocks": 0}, "shard_optimizer": True}
    trainer = small.trainer_of(keras, strategy_of(2), **options)
    before = state_of(trainer)
    with pytest.raises(FloatingPointError, match="step 1"):
        trainer.train(1)
    np.testing.assert_array_equal(state_of(trainer), before)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda keras: keras.optimizers.Nadam(), "this Nadam runs Keras's own update"),
        (lambda keras: keras.optimizers.Adam(use_ema=True), "Use the option `ema_decay`"),
    ],
)
def test_an_optimizer_that_needs_whole_arrays_is_refused(keras, strategy_of, rule, message):
    with pytest.raises(ValueError, match=f"`shard_optimizer` is True, but .*{message}"):
        small.trainer_of(keras, strategy_of(2), rule=rule, shard_optimizer=True)


def test_slots_that_an_earlier_trainer_split_still_train_without_the_option(strategy_of):
    import keras

    def trained(is_sharded):
        first = small.trainer_of(keras, strategy_of(2), shard_optimizer=is_sharded, **FLAT)
        first.train(1)
        parts = first.model, first.optimizer, small.whole_loss(keras), small.data(11)
        (second := orbitlite.Trainer(*parts, strategy=first.strategy)).train(2)
        return small.scenarios.weights_of(second.strategy, second.model)

    np.testing.assert_allclose(trained(True), trained(False), **ROUNDING)
