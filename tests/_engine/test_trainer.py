"""The Trainer on each kind of model, loss and optimizer, against Keras's own results."""

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.data import ArraySource
from tests.conformance.expected import ROUNDING
from tests.conformance.scenarios import FEATURES, TARGETS, TOKENS, mlp, seeded

DATA = ArraySource((FEATURES, TARGETS), 8)


def make_trainer(model, optimizer, loss, data=DATA, plan="graph", cls=orbitlite.Trainer, **kwargs):
    return cls(model, optimizer, loss, data, options=orbitlite.TrainerOptions(plan=plan), **kwargs)


def assert_same_weights(first, second):
    assert len(first.trainable_variables) == len(second.trainable_variables) > 0
    for ours, theirs in zip(first.trainable_variables, second.trainable_variables, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), **ROUNDING)


def check_against_fit(strategy, build, optimizer, loss, data=DATA, plan="graph"):
    reference = seeded(build())
    reference.compile(optimizer(), loss, run_eagerly=True)
    reference.fit(data.dataset(), verbose=0, shuffle=False)
    with strategy.scope():
        model, ours = seeded(build()), optimizer()
    make_trainer(model, ours, loss, data, plan, strategy=strategy).train(-1)
    assert_same_weights(model, reference)


@pytest.mark.parametrize(("replicas", "plan"), [(1, "xla_loop"), (2, "xla_step")])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adam", {"amsgrad": True, "weight_decay": 0.1, "global_clipnorm": 0.1}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "use_ema": False}),
        ("Adamax", {"clipvalue": 0.05}),
    ],
)
@pytest.mark.sampled
def test_updates_match_model_fit_with_optimizer_settings(
    keras, strategy_of, replicas, plan, name, settings
):
    def build():
        dense = keras.layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(0.5))
        layers = [keras.layers.Embedding(6, 3), keras.layers.Flatten(), dense]
        return keras.Sequential([keras.Input((2,), dtype="int32"), *layers])

    def optimizer():
        return getattr(keras.optimizers, name)(0.05, **settings)

    data = ArraySource((TOKENS[:16], TARGETS[:16]), 8)
    loss = keras.losses.MeanSquaredError()
    check_against_fit(strategy_of(replicas), build, optimizer, loss, data, plan)


@pytest.mark.parametrize("replicas", [1, 2])
def test_legacy_tf_keras_optimizers_match_model_fit(strategy_of, replicas):
    import tf_keras

    loss, adam = tf_keras.losses.Huber(), tf_keras.optimizers.legacy.Adam
    check_against_fit(strategy_of(replicas), lambda: mlp(tf_keras), lambda: adam(0.05), loss)


def test_a_loss_with_sum_reduction_matches_model_fit(keras, strategy_of):
    loss = keras.losses.MeanSquaredError(reduction="sum")
    check_against_fit(strategy_of(2), lambda: mlp(keras), keras.optimizers.SGD, loss)


def test_masked_time_steps_do_not_count(keras, strategy_of):
    def build():
        layers = [keras.layers.Embedding(6, 3, mask_zero=True), keras.layers.Dense(6, "softmax")]
        return keras.Sequential([keras.Input((2,), dtype="int32"), *layers])

    assert (TOKENS == 0).any()
    data = ArraySource((TOKENS[:16], TOKENS[:16, ::-1]), 8)
    loss = keras.losses.SparseCategoricalCrossentropy()
    check_against_fit(strategy_of(2), build, lambda: keras.optimizers.SGD(0.5), loss, data)


def test_several_outputs_train_with_sample_weights_for_only_one(keras, strategy_of):
    def build():
        inputs = keras.Input((3,))
        outputs = {name: keras.layers.Dense(2, name=name)(inputs) for name in "ab"}
        return seeded(keras.Model(inputs, outputs))

    losses = {"a": keras.losses.MeanSquaredError(), "b": keras.losses.MeanAbsoluteError()}
    labels, weights = {"a": TARGETS, "b": -TARGETS}, np.abs(FEATURES[:, 0])
    reference = build()
    reference.compile(keras.optimizers.SGD(0.1), losses)
    both = {"a": weights, "b": np.ones_like(weights)}
    reference.fit(FEATURES, labels, 8, sample_weight=both, shuffle=False, verbose=0)
    strategy = strategy_of(2)
    with strategy.scope():
        model, optimizer = build(), keras.optimizers.SGD(0.1)
    data = ArraySource((FEATURES, labels, {"a": weights}), 8)
    metrics = {name: [keras.metrics.MeanAbsoluteError("mae")] for name in "ab"}
    result = make_trainer(model, optimizer, losses, data, strategy=strategy, metrics=metrics).train(
        4
    )
    assert_same_weights(model, reference)
    assert result.keys() == {"loss", "a_mae", "b_mae"}


def test_synchronized_batch_norm_is_as_on_one_device(keras, strategy_of):
    def build():
        norm = keras.layers.BatchNormalization(synchronized=True)
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "tanh"), norm])

    loss = keras.losses.MeanSquaredError()
    check_against_fit(strategy_of(2), build, keras.optimizers.SGD, loss)


class Line(tf.Module):
    """Makes its variable at the first call."""

    kernel = None

    def __call__(self, x):
        if self.kernel is None:
            self.kernel = tf.Variable(tf.ones([3, 2]))
        return x @ self.kernel


def squared_error(y_true, y_pred):
    return (y_true - y_pred) ** 2


def line_after_one_step():
    x, y = FEATURES[:8], TARGETS[:8]
    errors = x @ np.ones((3, 2)) - y
    return np.mean(errors**2), 1 - 0.1 * x.T @ errors / 8


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_unbuilt_tf_module_is_built_and_trained(keras, strategy_of, replicas):
    strategy = strategy_of(replicas)
    with strategy.scope():
        model, optimizer = Line(), keras.optimizers.SGD(0.1)
    trainer = make_trainer(
        model, optimizer, squared_error, strategy=strategy, metrics=[squared_error]
    )
    result, (loss, kernel) = trainer.train(1), line_after_one_step()
    np.testing.assert_allclose([result["loss"], result["squared_error"]], loss, **ROUNDING)
    np.testing.assert_allclose(model.kernel.numpy(), kernel, **ROUNDING)


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_unbuilt_keras_model_is_built_and_trained(keras, strategy_of, replicas):
    strategy = strategy_of(replicas)
    with strategy.scope():
        model = keras.Sequential([keras.layers.Dense(2, use_bias=False, kernel_initializer="ones")])
        optimizer = keras.optimizers.SGD(0.1)
    make_trainer(model, optimizer, squared_error, strategy=strategy).train(1)
    np.testing.assert_allclose(model.weights[0].numpy(), line_after_one_step()[1], **ROUNDING)


def test_a_custom_compute_loss_gives_the_expected_update(keras, strategy_of):
    class Own(orbitlite.Trainer):
        def compute_loss(self, batch, training):
            return squared_error(batch["y"], self.model(batch["x"])), None

    strategy = strategy_of(4)
    with strategy.scope():
        model, optimizer = Line(), keras.optimizers.SGD(0.1)
    data = ArraySource({"x": FEATURES, "y": TARGETS}, 8)
    make_trainer(model, optimizer, None, data, cls=Own, strategy=strategy).train(1)
    np.testing.assert_allclose(model.kernel.numpy(), line_after_one_step()[1], **ROUNDING)


class Pair(orbitlite.Trainer):
    """Fits one model to the targets, and then a second to the first."""

    def __init__(self, keras, strategy, **options):
        with strategy.scope():
            super().__init__(
                *(mlp(keras), keras.optimizers.Adam(0.05), None, DATA),
                strategy=strategy,
                options=orbitlite.TrainerOptions(**options),
            )
            self.student = {"model": Line(), "optimizer": keras.optimizers.Adam(0.05)}
            self.seen = keras.metrics.Sum(name="seen")

    def step(self, batch):
        x, y = batch
        self.seen.update_state(tf.shape(x)[0])
        student, optimizer = self.student["model"], self.student["optimizer"]
        student(x)
        return {
            "first": self.minimize(
                lambda: (self.model(x) - y) ** 2, self.optimizer, self.model.trainable_variables
            ),
            "second": self.minimize(
                lambda: (student(x) - self.model(x)) ** 2, optimizer, [student.kernel]
            ),
        }


@pytest.mark.parametrize(("replicas", "plan"), [(1, "xla_loop"), (4, "graph"), (2, "xla_step")])
@pytest.mark.sampled
def test_a_custom_step_gives_the_same_results_on_every_plan(keras, strategy_of, replicas, plan):
    reference = Pair(keras, strategy_of(1), plan="eager")
    pair = Pair(keras, strategy_of(replicas), plan=plan)
    result = pair.train(-1)
    assert result == pytest.approx(reference.train(-1), rel=1e-5)
    assert (result["seen"], pair.global_step.numpy()) == (29, 4)
    assert_same_weights(pair.student["model"], reference.student["model"])


def test_what_a_subclass_holds_is_in_a_plain_checkpoint(keras, strategy_of, tmp_path):
    first, second = (Pair(keras, strategy_of(1), plan="graph") for _ in range(2))
    first.train(-1)
    path = tf.train.Checkpoint(trainer=first).write(tmp_path / "pair")
    tf.train.Checkpoint(trainer=second).read(path).assert_consumed()
    assert first.train(2) == second.train(2)
    assert second.global_step.numpy() == 6


def test_step_seeds_differ_by_step_and_replica_and_repeat(keras, strategy_of):
    class Noisy(orbitlite.Trainer):
        def step(self, batch):
            noise = tf.random.stateless_uniform([], self.step_seed())
            return {"mean": noise, "square": noise**2}

    def draws():
        trainer = make_trainer(Line(), None, None, cls=Noisy, strategy=strategy_of(2))
        return [trainer.train(1) for _ in range(2)]

    first, second = draws()
    assert first["mean"] != second["mean"]
    assert first["square"] - first["mean"] ** 2 > 1e-4
    assert draws() == [first, second]


def test_accumulation_makes_one_all_reduce_for_each_update(keras, strategy_of, monkeypatch):
    calls, all_reduce = [], tf.distribute.ReplicaContext.all_reduce

    def counted(context, op, values):
        if context.num_replicas_in_sync > 1:  # An optimizer sees one device, and sums over that.
            calls.append(len(values))
        return all_reduce(context, op, values)

    monkeypatch.setattr(tf.distribute.ReplicaContext, "all_reduce", counted)
    strategy = strategy_of(2)
    with strategy.scope():
        model, optimizer = mlp(keras), keras.optimizers.SGD()
    options = orbitlite.TrainerOptions(plan="eager", accumulation_steps=3)
    orbitlite.Trainer(
        model, optimizer, squared_error, DATA, strategy=strategy, options=options
    ).train(1)
    assert calls == [1, 1]  # On each replica, one call with one buffer.


def test_float16_gets_a_loss_scale_unasked(keras):
    def moved(dtype):
        model = mlp(keras, dtype)
        before = model.weights[0].numpy()
        # The gradients are far below what float16 can hold.
        make_trainer(model, keras.optimizers.SGD(1e7), lambda y, p: 1e-8 * (y - p) ** 2).train(1)
        return model.weights[0].numpy() - before

    np.testing.assert_allclose(moved("mixed_float16"), moved("float32"), atol=1e-3)
    assert np.abs(moved("float32")).max() > 1e-2


@pytest.mark.parametrize("plan", ["eager", "graph", "xla_loop"])
def test_a_loop_reads_exactly_its_own_batches(plan):
    import keras

    sizes = [2] * 20 + [3, 2, 3, 3]
    rows = ((np.full((size, 3), i), np.full((size, 2), i)) for i, size in enumerate(sizes))
    spec = (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 2]))
    data = tf.data.Dataset.from_generator(lambda: rows, output_signature=spec)

    def label(y_true, y_pred):
        return y_true

    trainer = make_trainer(
        Line(), keras.optimizers.SGD(0.0), squared_error, data, plan, metrics=[label]
    )
    for start, stop in [(0, 1), (1, 19), (19, 22), (22, 24)]:
        mean = np.average(range(start, stop), weights=sizes[start:stop])
        assert trainer.train(stop - start)["label"] == pytest.approx(mean)
    assert (trainer.train(5), trainer.data_exhausted) == ({}, True)
    assert trainer.global_step.numpy() == 24


def test_a_dataset_function_gives_each_replica_its_own_batches(keras, strategy_of):
    def data(input_context):
        size = input_context.get_per_replica_batch_size(8)
        return tf.data.Dataset.from_tensor_slices((FEATURES, TARGETS)).batch(size)

    strategy = strategy_of(4)
    with strategy.scope():
        model, optimizer = mlp(keras), keras.optimizers.SGD(0.1)
    make_trainer(model, optimizer, squared_error, data, strategy=strategy).train(-1)
    reference = mlp(keras)
    make_trainer(reference, keras.optimizers.SGD(0.1), squared_error).train(-1)
    assert_same_weights(model, reference)


def test_evaluation_uses_averages_and_leaves_the_weights(keras, strategy_of):
    strategy = strategy_of(2)
    with strategy.scope():
        model, optimizer = Line(), keras.optimizers.SGD(0.1)
    options = orbitlite.TrainerOptions(plan="graph", ema_decay=0.75)
    trainer = orbitlite.Trainer(
        model, optimizer, squared_error, DATA, strategy=strategy, options=options
    )
    evaluator = orbitlite.Evaluator(
        model, squared_error, DATA, strategy=strategy, weights=trainer.averages
    )
    trainer.train(1)
    kernel = line_after_one_step()[1]
    loss = np.mean((FEATURES @ (0.75 + 0.25 * kernel) - TARGETS) ** 2)
    np.testing.assert_allclose(evaluator.evaluate(-1)["loss"], loss, **ROUNDING)
    np.testing.assert_allclose(model.kernel.numpy(), kernel, **ROUNDING)


def test_a_mask_that_keras_3_keeps_off_the_tensor_is_found():
    from keras.src.backend.common.masking import set_keras_mask

    from orbitlite._compat.layer_calls import mask_of

    # An array takes no attribute, so Keras notes its mask in a table of its own.
    outputs, mask = np.zeros([2, 3]), tf.constant([True, False])
    set_keras_mask(outputs, mask)
    assert mask_of(outputs) is mask
    assert mask_of(tf.zeros([2])) is None


def test_a_loss_that_is_assigned_after_build_is_the_one_that_trains(keras):
    trainer = make_trainer(mlp(keras), keras.optimizers.SGD(), keras.losses.MeanSquaredError())
    trainer.build()
    trainer.compute_loss = lambda batch, training: (0 * trainer.model(batch[0]) + 7, None)
    assert trainer.train(1)["loss"] == 7
