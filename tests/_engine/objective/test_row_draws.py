"""A step draws the same random numbers on every plan, and however its batch is split."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._engine.memory.budget import Budget, MemoryPlan
from orbitlite._graph import row_draws

ROWS, WIDTH = 12, 7
FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
SPLITS = {
    "xla_step": {"plan": "xla_step"},
    "replicas": {"replicas": 2},
    "accumulated": {"batch": 4, "accumulation_steps": 3},
    "microbatches": {"microbatches": 3},
    "eager": {"plan": "eager", "replicas": 2, "batch": 6, "accumulation_steps": 2},
    "xla_loop": {"plan": "xla_loop", "batch": 4, "accumulation_steps": 3},
    "uneven": {"replicas": 2, "batch": 7, "accumulation_steps": 2, "microbatches": 2},
    "xla_replicas": {"plan": "xla_step", "replicas": 2, "microbatches": 2},
}
CHECKSUMS_OF_0_3_0 = {
    "xla_step": 25.486,
    "replicas": -26.914,
    "accumulated": -27.972,
    "microbatches": -52.139,
    "eager": 7.419,
    "xla_loop": 14.783,
    "uneven": -35.082,
    "xla_replicas": -2.201,
}
QUICK = ("xla_step", "replicas")


def cases(quick=QUICK):
    thorough = pytest.mark.thorough
    return [name if name in quick else pytest.param(name, marks=thorough) for name in SPLITS]


class Noisy(tf.Module):
    """Row `i` of the kernel's gradient is the `noise` of example `i`, the `i`th unit vector."""

    def __init__(self, noise, width):
        self.noise = noise
        self.kernel = tf.Variable(tf.zeros([ROWS, width]))

    def __call__(self, x):
        ones = tf.ones_like(x[:, :WIDTH])
        parts = [tf.cast(part, tf.float32) for part in self.noise(ones, x)]
        return tf.reduce_sum(x[:, :ROWS] @ self.kernel * tf.concat(parts, 1), 1)


class Summing(orbitlite.Trainer):
    def compute_loss(self, batch, training):
        return self.model(batch), None


@pytest.fixture
def trainer_of(keras, strategy_of):
    def make(noise, layers=(), width=WIDTH, *, strategy=None, batch=ROWS, data=None, **options):
        with (strategy := strategy or strategy_of(1)).scope():
            model, optimizer = Noisy(noise, width), keras.optimizers.SGD(float(ROWS))
        if data is None:
            data = tf.data.Dataset.from_tensor_slices(np.eye(ROWS, dtype="float32")).batch(batch)
            data = data.repeat()
        options = orbitlite.TrainerOptions(**{"plan": "graph", "seed": 3, **options})
        trainer = Summing(model, optimizer, None, data, strategy=strategy, options=options)
        trainer.random_layers = keras.Model()
        trainer.random_layers.parts = [*layers]
        return trainer

    return make


def drawn(trainer, microbatches=1):
    """Returns each example's noise in one step."""
    trainer._learner.num_microbatches = microbatches
    trainer.train(1)
    return -trainer.model.kernel.numpy()


def all_kinds(keras, strategy_of, trainer_of, microbatches=1, is_old=False, **options):
    kinds, options["strategy"] = keras.layers, strategy_of(options.pop("replicas", 1))
    with options["strategy"].scope():
        plain, looped, inner = (kinds.Dropout(0.5) for _ in range(3))
        gaussian, half = kinds.GaussianNoise(1.0), kinds.Dropout(0.5, dtype="float16")
        flip = kinds.RandomFlip("horizontal")
    layers = plain, gaussian, half, looped, inner, flip
    in_function = tf.function(lambda x: inner(x, training=True), autograph=False)

    def noise(ones, _):
        def body(i, x):
            return i + 1, x + looped(ones, training=True) + tf.random.normal(tf.shape(x))

        shape, image = tf.shape(ones), (ones * tf.range(float(WIDTH)))[:, None, :, None]
        return [
            *(layer(ones, training=True) for layer in (plain, plain, gaussian, half)),
            tf.while_loop(lambda i, _: i < 2, body, (0, ones))[1],
            ones if is_old else in_function(ones),
            flip(image, training=True)[:, 0, :, 0],
            tf.random.uniform(shape),
            tf.random.truncated_normal(shape),
            tf.random.categorical(ones, WIDTH),
            tf.random.uniform([]) * ones,
            tf.random.stateless_normal(shape, trainer.step_seed()),
        ]

    trainer = trainer_of(noise, layers, 12 * WIDTH, **options)
    if is_old:
        drawn(trainer, microbatches)  # The restore comes after a trace.
        trainer.model.kernel.assign(trainer.model.kernel * 0)
        trainer.set_state({k: v for k, v in trainer.get_state().items() if k != "draws_by_row"})
    return drawn(trainer, microbatches)


ON_ONE_DEVICE = {}


@pytest.mark.costly
@pytest.mark.parametrize("split", cases())
def test_an_example_gets_one_devices_numbers(split, keras, strategy_of, trainer_of):
    if keras not in ON_ONE_DEVICE:
        ON_ONE_DEVICE[keras] = all_kinds(keras, strategy_of, trainer_of)
    found = all_kinds(keras, strategy_of, trainer_of, **SPLITS[split])
    np.testing.assert_allclose(found, ON_ONE_DEVICE[keras], rtol=1e-4, atol=1e-5)
    assert len(np.unique(found[:, : 2 * WIDTH].round(), axis=0)) == ROWS


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
@pytest.mark.parametrize("split", cases(quick=["replicas"]))
def test_an_earlier_releases_run_draws_as_it_did(split, keras, strategy_of, trainer_of):
    found = all_kinds(keras, strategy_of, trainer_of, is_old=True, **SPLITS[split])
    checksum = np.sum(found * np.cos(np.arange(found.size)).reshape(found.shape))
    assert checksum == pytest.approx(CHECKSUMS_OF_0_3_0[split], abs=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("split", [*SPLITS, "train_step"])
def test_fit_trains_attention_and_recurrent_dropout_as_on_one_device(split, keras, strategy_of):
    class OwnStep(keras.Model):
        def train_step(self, data):
            return super().train_step(data)

    def weights(replicas=1, batch=ROWS, microbatches=1, kind=keras.Model, **options):
        with (strategy := strategy_of(replicas)).scope():
            inputs, layers = keras.Input((3, 4)), keras.layers
            x = layers.MultiHeadAttention(2, 2, dropout=0.3)(inputs, inputs)
            x = layers.LSTM(3, dropout=0.3, recurrent_dropout=0.3)(x)
            model = kind(inputs, layers.Dense(1)(x))
            model.compile(keras.optimizers.SGD(1.0), "mse")
        rng = np.random.default_rng(0)
        model.set_weights([rng.normal(size=w.shape) / 2 for w in model.get_weights()])
        x = rng.normal(size=(ROWS, 3, 4)).astype("float32")
        limit = {"memory_limit": "1 TiB"} if microbatches > 1 else {}
        options = orbitlite.TrainerOptions(**{"plan": "graph", "seed": 3, **limit, **options})
        settings = {"batch_size": batch, "epochs": 2, "shuffle": False, "verbose": 0}
        with mock.patch.object(Budget, "_candidates", lambda *_: [MemoryPlan(microbatches)]):
            orbitlite.fit(model, x, x[:, 0, :1], strategy=strategy, options=options, **settings)
        return np.concatenate([w.ravel() for w in model.get_weights()])

    found = weights(**SPLITS.get(split, {"kind": OwnStep, **SPLITS["accumulated"]}))
    np.testing.assert_allclose(found, weights(), atol=1e-4)


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
@pytest.mark.parametrize("split", cases(quick=["accumulated"]))
def test_a_loss_of_the_whole_batch_draws_as_on_one_device(split, keras, strategy_of):
    class Jitter(keras.layers.Layer):
        def call(self, x):
            return x + tf.random.normal(tf.shape(x))

    def loss(y, x):
        logits = tf.matmul(x + tf.random.normal(tf.shape(x)), y, transpose_b=True)
        return tf.reduce_logsumexp(logits, 1) - tf.linalg.diag_part(logits)

    def kernel(replicas=1, batch=ROWS, microbatches=1, **options):
        with (strategy := strategy_of(replicas)).scope():
            dense = keras.layers.Dense(3, kernel_initializer="ones")
            model = keras.Sequential(
                [keras.Input((3,)), dense, keras.layers.Dropout(0.5), Jitter()]
            )
            optimizer = keras.optimizers.SGD(1.0)
        x = np.sin(np.arange(3 * ROWS, dtype="float32")).reshape(ROWS, 3)
        data = tf.data.Dataset.from_tensor_slices((x, x)).batch(batch)
        limit = {"memory_limit": "1 TiB"} if microbatches > 1 else {}
        options = orbitlite.TrainerOptions(**{"plan": "graph", "seed": 3, **limit, **options})
        trainer = orbitlite.Trainer(
            model, optimizer, loss, data, strategy=strategy, options=options
        )
        with mock.patch.object(Budget, "_candidates", lambda *_: [MemoryPlan(microbatches)]):
            trainer.train(1)
        return dense.kernel.numpy()

    np.testing.assert_allclose(kernel(**SPLITS[split]), kernel(), atol=1e-4)


def test_xla_makes_the_numbers_that_tensorflows_kernels_make():
    def draw(seed, rows=5):
        kinds = tf.random.stateless_uniform, tf.random.stateless_normal
        floats = [kind([rows, 3], seed, dtype=dtype) for kind in kinds for dtype in FLOATS]
        return floats + [kinds[0]([rows, 3], seed, 3, 999, dtype) for dtype in (tf.int32, tf.int64)]

    @tf.function(jit_compile=True, autograph=False)
    def compiled(seed):
        with row_draws.in_use(lambda: True):
            shard = row_draws.shard_seed(seed, tf.constant([3, 2]), may_share=True)
            ours = draw(shard.seed, rows=2)
        return ours, tf.random.stateless_uniform([5, 3], seed)

    expected, (ours, of_xla) = draw(seed := tf.constant([1, 2])), compiled(seed)
    for found, whole in zip(ours, expected, strict=True):
        np.testing.assert_allclose(*(tf.cast(x, tf.float64) for x in (found, whole[3:])), 1e-5)
    assert not np.allclose(of_xla, expected[2], atol=0.01)


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
@pytest.mark.parametrize("source", ["lengths", pytest.param("own", marks=pytest.mark.thorough)])
def test_no_number_is_drawn_for_two_examples(source, strategy_of, trainer_of):
    def noise(ones, x):
        rows = tf.shape(x)[0]
        return [
            tf.random.uniform(tf.shape(x), dtype=tf.float64)[:, :WIDTH],
            tf.transpose(tf.random.uniform([WIDTH, rows])),
            tf.transpose(tf.random.uniform([1, rows])),
            tf.map_fn(lambda _: tf.random.uniform([]), ones[:, 0])[:, None],
            tf.random.gamma([rows, 1], 2.0),
        ]

    def batches():  # The second batch's rows would start within the first's numbers.
        yield from (np.eye(ROWS, 2 * ROWS, dtype="float32")[:6], np.eye(ROWS, dtype="float32")[6:])

    def own_batches(input_context):
        return tf.data.Dataset.from_tensor_slices(tf.eye(ROWS)).batch(3)

    spec = tf.TensorSpec([None, None])
    data = tf.data.Dataset.from_generator(batches, output_signature=spec)
    if source == "own":
        data = own_batches
    options = {"strategy": strategy_of(2), "data": data, "accumulation_steps": 2}
    found = drawn(trainer_of(noise, (), 2 * WIDTH + 3, **options))
    assert len(np.unique(found)) == found.size


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_the_draws_that_microbatches_would_change_are_found(keras, trainer_of):
    dropout = keras.layers.Dropout(0.5)
    in_function = tf.function(lambda x: dropout(x, training=True), autograph=False)
    uniform = tf.random.uniform
    changed = {
        "weights": lambda x: x * uniform([ROWS, WIDTH])[0],
        "time_major": lambda x: tf.transpose(uniform([WIDTH, tf.shape(x)[0]])),
        "by_example": lambda x: tf.map_fn(lambda row: row * uniform([]), x),
        "derived": lambda x: tf.random.stateless_normal(tf.shape(x), trainer.step_seed() + 1),
        "shuffled": lambda x: x * tf.random.shuffle(tf.range(float(WIDTH))),
    }
    kept = {
        "none": lambda x: x,
        "rows": lambda x: dropout(x, training=True) * uniform([]) * uniform(tf.shape(x)),
        "sliced_shape": lambda x: uniform([tf.shape(x)[0], WIDTH]),
        "branch": lambda x: tf.cond(x[0, 0] > 0, lambda: dropout(x, training=True), lambda: x),
        "function": in_function,
        "negatives": lambda x: x * tf.cast(sample([[0]], 1, WIDTH, True, 99)[0], tf.float32),
    }
    found, sample = set(), tf.random.log_uniform_candidate_sampler
    for name, noise in (changed | kept).items():
        trainer = trainer_of(lambda ones, _, noise=noise: [noise(ones)], [dropout])
        trainer.build()
        if trainer._budget._analyzer.microbatches_change_draws(tf.eye(ROWS)):
            found.add(name)
    assert found == {*changed}
