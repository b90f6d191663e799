"""Models on a mesh train, save and export as they do on one device."""

import contextlib
import functools
import weakref

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.experimental import dtensor

import orbitlite
from orbitlite import cli
from orbitlite._compat.variables import stored_variable, variables_of
from orbitlite.cli._errors import UsageError
from orbitlite.data import ArraySource
from orbitlite.dtensor import (
    LazyInitVariable,
    Sharding,
    create_mesh,
    gathered,
    lazy_init_scope,
    materialize,
)
from orbitlite.dtensor._layouts import scatter
from tests.reporting import runs

pytestmark = [pytest.mark.costly, pytest.mark.xdist_group("dtensor")]

KERNEL_RULES = {"up/kernel": (None, "model"), "down/kernel": ("model", None)}
RULES = {**KERNEL_RULES, "up/bias": ("model",)}
LAYOUTS = {
    "data": lambda: Sharding(create_mesh({"batch": 4})),
    "tensor": lambda: Sharding(create_mesh({"model": 2}), RULES, batch_axis=None),
    "full": lambda: Sharding(create_mesh({"batch": 2}), fsdp=True),
    # DTensor left to itself gets this one wrong, by 0.02.
    "kernels": lambda: Sharding(create_mesh({"batch": 2, "model": 2}), KERNEL_RULES),
    "2d": lambda: Sharding(create_mesh({"batch": 2, "model": 2}), RULES, fsdp=True),
}

rng = np.random.default_rng(0)
# Batches of 7 divide over no mesh, and the last has 2 rows.
X, Y = rng.normal(size=(37, 8)).astype(np.float32), rng.integers(0, 4, 37).astype(np.int32)


def mlp(keras, *, lazy=True, dropout=0.0, seed=0):
    keras.utils.set_random_seed(seed)
    with lazy_init_scope() if lazy else contextlib.nullcontext():
        up = keras.layers.Dense(16, activation="gelu", kernel_regularizer="l2", name="up")
        down = keras.layers.Dense(4, name="down")
        return keras.Sequential([keras.Input((8,)), up, keras.layers.Dropout(dropout), down])


def cross_entropy(keras):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def trainer_of(keras, sharding, model=None, data=None, optimizer=None, **options):
    model = model or mlp(keras)
    materialize(model, sharding)
    return orbitlite.Trainer(
        model,
        optimizer or keras.optimizers.Adam(0.01),
        cross_entropy(keras),
        ArraySource((X, Y), 7) if data is None else data,
        strategy=sharding,
        metrics=[keras.metrics.SparseCategoricalAccuracy()],
        options=orbitlite.TrainerOptions(plan="graph", **options),
    )


def state_of(trainer):
    return {key: variable.numpy() for key, variable in trainer.checkpointed_variables().items()}


def assert_close(actual, expected, tolerance=2e-6):
    compare = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    tf.nest.map_structure(compare, actual, expected)


def axes_of(variable):
    return dtensor.fetch_layout(stored_variable(variable)).sharding_specs


@functools.cache
def unsharded_run(keras):
    trainer = trainer_of(keras, None)
    return (trainer.train(6), state_of(trainer)), trainer.diagnostics()


def test_time_spent_waiting_for_input_is_reported_on_a_mesh():
    trainer = runs.trainer_for(tf_keras, runs.slow_batches(0.1), strategy=LAYOUTS["data"]())
    controller, listener = runs.controller_for(trainer)
    controller.train(8)
    assert listener.loops[8]["seconds/input"] > 0.3


def test_a_model_that_the_trainer_builds_has_its_slots_before_the_first_step(keras):
    model, optimizer = keras.Sequential([keras.layers.Dense(4)]), keras.optimizers.Adam()
    data, sharding = ArraySource((X, Y), 7), LAYOUTS["full"]()
    orbitlite.Trainer(model, optimizer, cross_entropy(keras), data, strategy=sharding).build()
    assert [tuple(v.shape) for v in variables_of(optimizer)].count((8, 4)) == 2


# Materializing.


def test_materialize_gives_the_unsharded_values_in_shards(keras):
    model, sharding = mlp(keras), LAYOUTS["2d"]()
    assert sharding.table(model).splitlines() == [
        "variable     shape    layout         bytes a device",
        "up/kernel    (8, 16)  (None, model)             256",
        "up/bias      (16,)    (model)                    32",
        "down/kernel  (16, 4)  (model, None)             128",
        "down/bias    (4,)     (batch)                     8",
        "total                                           424",
    ]
    assert not any(stored_variable(v).is_initialized() for v in model.weights)
    materialize(model, sharding)
    assert_close(model.get_weights(), mlp(keras, lazy=False).get_weights(), 0)
    shards = dtensor.unpack(stored_variable(model.weights[0]).read_value())
    assert [(s.shape, s.device[-1]) for s in shards] == [([8, 8], str(i)) for i in range(4)]

    materialize(model, LAYOUTS["full"]())  # On to another mesh.
    assert axes_of(model.weights[0]) == ["unsharded", "batch"]
    assert_close(model.get_weights(), mlp(keras, lazy=False).get_weights(), 0)


def test_materialize_frees_each_whole_value_before_the_next():
    values = []

    def initializer():
        assert not any(value() is not None for value in values)
        value = tf.ones([4, 4]) * 2
        values.append(weakref.ref(value))
        return value

    module = tf.Module()
    module.kernels = [LazyInitVariable(initializer, shape=[4, 4], dtype="float32") for _ in "ab"]
    materialize(module, LAYOUTS["full"]())
    assert len(values) == 2


def test_a_rule_that_does_not_fit_raises_and_an_unused_one_warns(keras):
    model, mesh = mlp(keras), create_mesh({"batch": 1, "model": 3})
    with pytest.raises(ValueError, match="'down/k'.*'down/kernel'.*16 does not divide by 3"):
        materialize(model, Sharding(mesh, {"down/k": ("model", None)}))
    with pytest.raises(ValueError, match="rules 'sideways'.*paths up/kernel, down/kernel"):
        materialize(model, Sharding(mesh, {"sideways": (None,)}, strict=True))
    assert not any(stored_variable(v).is_initialized() for v in model.weights)
    with pytest.warns(UserWarning, match="rules 'sideways'"):
        materialize(model, Sharding(mesh, {"sideways": (None,)}))


def test_a_listed_path_is_a_rule_for_the_model_of_that_name_alone(keras):
    def unnamed():
        return keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(4)])

    rules = {"model/dense/kernel": (None, "model"), "critic/dense_1/kernel": ("model", None)}
    sharding = Sharding(create_mesh({"model": 2}), rules, batch_axis=None)
    given = keras.optimizers.SGD(), cross_entropy(keras), ArraySource((X, Y), 7)
    with pytest.warns(UserWarning, match="rules 'critic/dense_1/kernel'"):
        trainer = orbitlite.Trainer(unnamed(), *given, strategy=sharding)
    trainer.critic = unnamed()
    trainer.build()
    materialize(trainer.critic, sharding)  # Alone, it must not be taken for `model`.
    infos = [i for i in trainer.checkpointed_variables().entries() if i.role == "weight"]
    assert {info.path for info in infos if info.layout.regions()[0]} == rules.keys()


def test_create_mesh_refuses_devices_that_this_process_lacks():
    with pytest.raises(RuntimeError, match="needs 6 CPUs.*Call `create_mesh` first"):
        create_mesh({"batch": 2, "model": 3}, device_type="CPU")
    with pytest.raises(ValueError, match="needs 64 GPUs in each process"):
        create_mesh({"batch": 64}, device_type="GPU")
    with pytest.raises(ValueError, match="`axes` is {'batch': 0}"):
        create_mesh({"batch": 0})


def test_the_binary_names_a_rule_that_does_not_fit(tmp_path):
    runtime = {"mesh": {"batch": 3}, "sharding_rules": {"up/bias": ["batch"]}}
    with pytest.raises(UsageError, match="'block_0_up/bias'.*256 does not divide by 3"):
        cli.run_experiment("text_lm", "train", tmp_path, params_override={"runtime": runtime})


def test_a_lazy_variable_takes_the_layout_of_a_dtensor_initial_value():
    layout = dtensor.Layout(["batch"], LAYOUTS["full"]().mesh)
    ones = functools.partial(dtensor.call_with_layout, tf.ones, layout, [4])
    variable = LazyInitVariable(ones, shape=[4], dtype=tf.float32)
    variable.create_and_initialize()
    assert dtensor.fetch_layout(variable) == layout
    assert tf.reduce_sum(variable).numpy() == 4


# Training.


# Each layout costs a compilation. The other two are compared with one device further down.
@pytest.mark.parametrize("layout", ["data", "tensor", "kernels"])
def test_each_layout_trains_as_one_device_does(keras, layout):
    trainer = trainer_of(keras, LAYOUTS[layout]())
    results, diagnostics = unsharded_run(keras)
    assert_close((trainer.train(6), state_of(trainer)), results)
    assert trainer.diagnostics() == pytest.approx(diagnostics, rel=1e-4)


def test_dtensor_does_not_merge_all_reduces(monkeypatch):
    """With that optimization, these plain DVariables end up wrong, and nothing says so."""
    mesh = LAYOUTS["data"]().mesh

    @tf.function(autograph=False)
    def step(x, weights, moments):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ weights[0] + weights[1]))
        gradients = tape.gradient(loss, weights)
        for gradient, weight, moment in zip(gradients, weights, moments, strict=True):
            moment.assign_add((gradient - moment) * 0.1)
            weight.assign_sub(moment)

    def run(x, make):
        weights, moments = ([make(a * scale) for a in (X[:8], X[8])] for scale in (1, 0))
        step(x, weights, moments)
        return [weight.numpy() for weight in weights]

    def replicated(array):
        return dtensor.DVariable(scatter(array, dtensor.Layout.replicated(mesh, array.ndim)))

    x = scatter(X[:8], dtensor.Layout.batch_sharded(mesh, "batch", 2))
    assert_close(run(x, replicated), run(X[:8], tf.Variable))

    monkeypatch.delenv("DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION")
    with pytest.raises(RuntimeError, match="DTensor has already started"):
        Sharding(mesh)


def test_accumulation_clipping_averages_evaluation_and_prediction_match_one_device(keras):
    def run(sharding):
        weights = np.linspace(0, 2, len(X), dtype=np.float32)
        data = tf.data.Dataset.from_tensor_slices((X, Y, weights)).batch(9)
        options = {"accumulation_steps": 2, "clip_norm": 0.1, "ema_decay": 0.5}
        trainer = trainer_of(keras, sharding, data=data, **options)
        evaluator = orbitlite.Evaluator(
            trainer.model,
            cross_entropy(keras),
            data,
            strategy=sharding,
            metrics=[keras.metrics.SparseCategoricalAccuracy()],
            weights=trainer.averages,
        )
        results = [trainer.train(-1), evaluator.evaluate()]
        outputs = orbitlite.predict(trainer.model, X, strategy=sharding)
        return trainer, (results, outputs, state_of(trainer))

    trainer, results = run(LAYOUTS["2d"]())
    assert_close(results, run(None)[1])
    kernel, (_, average) = trainer.model.weights[0], next(iter(trainer.averages))
    slots = [v for v in variables_of(trainer.optimizer) if v.shape == kernel.shape]
    assert [axes_of(v) for v in (average, *slots)] == [["unsharded", "model"]] * 3


def test_fit_gives_the_history_of_one_device(keras):
    def run(sharding):
        model = mlp(keras, lazy=sharding is not None)
        model.compile(keras.optimizers.Adam(0.01), cross_entropy(keras), metrics=["accuracy"])
        history = orbitlite.fit(
            model,
            X,
            Y,
            batch_size=7,
            epochs=2,
            verbose=0,
            validation_split=0.25,
            class_weight={0: 2.0, 1: 1.0, 2: 1.0, 3: 0.5},
            strategy=sharding,
            options=orbitlite.TrainerOptions(plan="graph"),
        )
        return history.history, model.get_weights()

    assert_close(run(LAYOUTS["full"]()), run(None))


def test_stock_layers_on_a_mesh_match_one_device(keras):
    layers = keras.layers

    def build():
        keras.utils.set_random_seed(0)
        tokens = keras.Input((4,), dtype="int32")
        x = layers.Embedding(10, 8, name="tokens")(tokens)
        x = x + layers.MultiHeadAttention(2, 4, use_bias=False)(x, x, use_causal_mask=True)
        x = layers.Conv1D(8, 1)(layers.LayerNormalization()(x))
        image = layers.Conv2D(4, 2, use_bias=False)(layers.Reshape((4, 4, 2))(x))
        image = layers.MaxPooling2D()(layers.BatchNormalization(momentum=0.999)(image))
        x = layers.Concatenate()([layers.Flatten()(image), layers.GlobalAveragePooling1D()(x)])
        return keras.Model(tokens, layers.Dense(4)(x))

    def run(sharding):
        data = ArraySource((np.abs(X[:32, :4] * 3).astype(np.int32) % 10, Y[:32]), 16, repeat=True)
        trainer = trainer_of(keras, sharding, build(), data, keras.optimizers.SGD(0.01))
        return trainer.train(2), trainer.model.get_weights()

    rules = {"tokens": ("model", None), "(query|key|value)/kernel": (None, "model", None)}
    mesh = create_mesh({"batch": 2, "model": 2})
    assert_close(run(Sharding(mesh, rules, fsdp=True)), run(None), 1e-5)


def test_a_custom_step_trains_an_unbuilt_model_on_a_mesh(keras):
    class Autoencoder(orbitlite.Trainer):
        def step(self, batch):
            def losses():
                return tf.reduce_mean((self.model(batch[0]) - batch[0]) ** 2, axis=-1)

            if not self.model.built:
                losses()
            return {"error": self.minimize(losses, self.optimizer, self.model.trainable_variables)}

    def run(sharding):
        initializer = keras.initializers.GlorotUniform(seed=1)
        model = keras.layers.Dense(8, kernel_initializer=initializer, name="up")
        optimizer = keras.optimizers.RMSprop(0.01)
        trainer = Autoencoder(model, optimizer, None, ArraySource((X,), 7), strategy=sharding)
        return model, (trainer.train(6), model.get_weights())

    model, results = run(LAYOUTS["full"]())
    assert axes_of(model.kernel) == ["unsharded", "batch"]
    assert_close(results, run(None)[1])


def test_what_dtensor_cannot_run_is_named(keras):
    sharding = LAYOUTS["full"]()
    noise = keras.layers.Lambda(
        lambda x: x + tf.random.poisson([], x * x), output_shape=(8,), name="m"
    )
    model = keras.Sequential([keras.Input((8,)), noise])
    with pytest.raises(ValueError, match=r"cannot run the layer 'm' \(Lambda\).*RandomPoisson"):
        orbitlite.predict(model, X, strategy=sharding)
    with pytest.raises(ValueError, match="'xla_loop', which cannot run on Sharding.*graph"):
        orbitlite.Evaluator(model, None, ArraySource((X, Y), 8), strategy=sharding, plan="xla_loop")
    (optimizer := keras.optimizers.Adam()).build(mlp(keras, lazy=False).trainable_variables)
    with pytest.raises(ValueError, match="Adam already has slots"):
        trainer_of(keras, sharding, optimizer=optimizer)


# Saving.


def test_a_controller_resumes_exactly_and_onto_any_mesh(keras, tmp_path):
    def start(folder, layout="2d", seed=0):
        sharding = LAYOUTS[layout]() if layout else None
        data = ArraySource((X, Y), 8, shuffle=True, repeat=True)
        trainer = trainer_of(keras, sharding, mlp(keras, dropout=0.25, seed=seed), data)
        manager = orbitlite.CheckpointManager(tmp_path / folder, trainer, every_steps=2)
        controller = orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            strategy=sharding,
            steps_per_loop=2,
            summary_dir=str(tmp_path / "summaries"),
            summary_interval=2,
            checkpoint_manager=manager,
        )
        return trainer, manager, controller

    trainer, manager, controller = start("run")
    with manager:
        controller.train(2)
    at_two = state_of(trainer)
    trainer.train(2)
    assert trainer.global_step.numpy() == 4

    for layout in ("full", None):
        other, manager, _ = start("run", layout, seed=1)
        manager.close()
        assert_close(state_of(other), at_two, 0)
    resumed, manager, controller = start("run")
    with manager:
        controller.train(4)
    assert_close(state_of(resumed), state_of(trainer), 0)


def test_an_unsharded_checkpoint_restores_into_shards(keras, tmp_path):
    model, optimizer = mlp(keras, lazy=False, seed=1), keras.optimizers.Adam()
    optimizer.apply_gradients([(tf.ones_like(v), v) for v in model.trainable_variables])
    saved = {"model": model, "optimizer": optimizer}
    with orbitlite.CheckpointManager(tmp_path, saved) as manager:
        manager.save()

    state, sharding = {"model": mlp(keras), "optimizer": keras.optimizers.Adam()}, LAYOUTS["2d"]()
    with orbitlite.CheckpointManager(tmp_path, state, strategy=sharding) as manager:
        manager.restore_or_initialize()
    for name in state:
        assert_close(*([v.numpy() for v in variables_of(s[name])] for s in (state, saved)), 0)
        kernels = [v for v in variables_of(state[name]) if v.shape == (8, 16)]
        assert {tuple(axes_of(v)) for v in kernels} == {("unsharded", "model")}


def counted(keras, calls):
    """A lazy model whose kernels note each time that their initializer runs."""

    class Counting(keras.initializers.Constant):
        def __call__(self, shape, dtype=None):
            if tf.executing_eagerly():  # Keras 3.15 gives no shape, so there it is traced too.
                calls.append(tuple(shape))
            return super().__call__(shape, dtype)

    up = keras.layers.Dense(16, kernel_initializer=Counting(0.5), name="up")
    down = keras.layers.Dense(4, kernel_initializer=Counting(0.25), name="down")
    return keras.Sequential([keras.Input((8,)), up, down])


def test_a_restore_runs_no_initializer_and_a_first_read_runs_each_once(keras, tmp_path):
    def start(layout, calls):
        with (sharding := LAYOUTS[layout]()).scope():
            model = counted(keras, calls)
        options = orbitlite.TrainerOptions(ema_decay=0.5, shard_optimizer=layout == "data")
        parts = model, keras.optimizers.Adam(0.01), cross_entropy(keras), ArraySource((X, Y), 8)
        trainer = orbitlite.Trainer(*parts, strategy=sharding, options=options)
        with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
            if not manager.restore_or_initialize():
                trainer.build()
                assert not calls
                assert trainer.model.get_weights()[2].min() == 0.25
                assert next(iter(trainer.averages))[1].numpy().min() == 0.5
                trainer.train(1)
                manager.save()
        return state_of(trainer)

    first, second = [], []
    assert_close(start("2d", first), start("data", second), 0)
    assert (first, second) == ([(8, 16), (16, 4)], [])


@pytest.mark.parametrize("name", ["a.safetensors", "a.weights.h5"])
def test_weights_stream_into_shards_and_out_again(keras, tmp_path, name):
    plain, calls = mlp(keras, lazy=False), []
    orbitlite.checkpoint.export_weights(plain, tmp_path / name)
    with LAYOUTS["2d"]().scope():
        model = counted(keras, calls)
    orbitlite.warm_start(model, tmp_path / name, skip=["down"])
    assert not calls and axes_of(model.weights[0]) == ["unsharded", "model"]
    orbitlite.checkpoint.export_weights(model, tmp_path / name)
    assert calls == [(16, 4)]
    orbitlite.warm_start(again := mlp(keras), tmp_path / name)
    assert_close(again.get_weights(), [*plain.get_weights()[:2], *model.get_weights()[2:]], 0)


def test_tf_checkpoints_restore_onto_a_mesh_and_from_one(keras, tmp_path):
    sharded, plain = mlp(keras, seed=1), mlp(keras)
    materialize(sharded, LAYOUTS["2d"]())
    tf.train.Checkpoint(m=plain).read(tf.train.Checkpoint(m=sharded).write(tmp_path / "a"))
    assert_close(plain.get_weights(), sharded.get_weights(), 0)
    plain = mlp(keras, lazy=False, seed=2)
    tf.train.Checkpoint(m=sharded).read(tf.train.Checkpoint(m=plain).write(tmp_path / "b"))
    assert_close(sharded.get_weights(), plain.get_weights(), 0)
    assert axes_of(sharded.weights[0]) == ["unsharded", "model"]


def test_a_sharded_model_exports_as_an_ordinary_one(keras, tmp_path):
    module = tf.Module()
    module.model = model = mlp(keras)
    module.weights = list(map(stored_variable, variables_of(model)))
    module.serve = tf.function(lambda x: model(x), [tf.TensorSpec([None, 8])], autograph=False)
    materialize(model, LAYOUTS["2d"]())
    files = orbitlite.actions.ExportFileManager(str(tmp_path / "export"))
    export = orbitlite.actions.ExportSavedModel(module, files, {"serve": module.serve})
    for seed in (1, 2):
        plain = mlp(keras, lazy=False, seed=seed)
        model.set_weights(plain.get_weights())
        export({})
        loaded = tf.saved_model.load(files.managed_files[-1])
        assert_close(loaded.serve(X), plain(X))

    with gathered(model):
        model.save(path := str(tmp_path / "model.keras"))
    assert_close(keras.models.load_model(path)(X), plain(X))
    assert axes_of(model.weights[0]) == ["unsharded", "model"]
    with pytest.raises(ValueError, match="gathered"):
        tf.saved_model.save(tf.train.Checkpoint(weights=module.weights), str(tmp_path / "no"))
