"""`tf.random.normal` and its like follow from the run's seed, or a run that is saved stops."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointManager
from tests.checkpoint.small_runs import X, Y, bits

COUNT = 4000
# Each op, with the mean and the deviation of what it draws.
OPS = {
    "normal": (lambda: tf.random.normal([COUNT], 1.0, 2.0), 1.0, 2.0),
    "truncated": (lambda: tf.random.truncated_normal([COUNT]), 0.0, 0.88),
    "uniform": (lambda: tf.random.uniform([COUNT], 1.0, 3.0, tf.float64), 2.0, 0.577),
    "integers": (lambda: tf.random.uniform([COUNT], 0, 3, tf.int64), 1.0, 0.816),
    "shuffle": (lambda: tf.random.shuffle(tf.range(2 * COUNT) % 2)[:COUNT], 0.5, 0.5),
    "categorical": (lambda: tf.random.categorical([[0.0, np.log(3)]], COUNT), 0.75, 0.433),
    "gamma": (lambda: tf.random.gamma([COUNT // 2], [4.0, 4.0], 2.0), 2.0, 1.0),
    "poisson": (lambda: tf.random.poisson([COUNT // 2], [4.0, 4.0]), 4.0, 2.0),
    "dropout": (lambda: tf.nn.dropout(tf.ones([COUNT]), 0.5), 1.0, 1.0),
}


def trainer_of(noise, strategy=None, kind=orbitlite.Trainer, **options):
    strategy = strategy or tf.distribute.get_strategy()
    with strategy.scope():
        dense = keras.layers.Dense(1, kernel_initializer="zeros")
        model, optimizer = keras.Sequential([keras.Input((3,)), dense]), keras.optimizers.SGD(0.1)

    def loss(y, predicted):
        return tf.square(y - predicted + noise())

    data = orbitlite.data.ArraySource((X, Y), 4, repeat=True)
    options = orbitlite.TrainerOptions(**{"plan": "graph", **options})
    return kind(model, optimizer, loss, data, strategy=strategy, options=options)


def results_of(step, steps=1, **options):
    """Returns what each of some steps of a Trainer gives, whose `step` is that function."""

    class Own(orbitlite.Trainer):
        def step(self, batch):
            return step()

    trainer = trainer_of(None, kind=Own, **options)
    return [trainer.train(1) for _ in range(steps)]


def test_each_op_keeps_its_distribution_and_shape_and_follows_the_seed():
    def step():
        results = {}
        for name, (draw, _, _) in OPS.items():
            values = tf.cast(draw(), tf.float32)
            assert values.shape.num_elements() == COUNT
            results |= {name: tf.reduce_mean(values), f"{name}_std": tf.math.reduce_std(values)}
        return results

    first, second = results_of(step, 2, seed=1)
    for name, (_, mean, deviation) in OPS.items():
        assert [first[name], first[f"{name}_std"]] == pytest.approx([mean, deviation], abs=0.1)
        assert first[name] != second[name]
    assert results_of(step, seed=1) == [first] != results_of(step, seed=2)


def test_only_ops_with_equal_seeds_draw_equal_numbers():
    def step():
        draws = {
            name: tf.random.uniform([], seed=s) for name, s in zip("abc", (1, 1, 2), strict=True)
        }
        draws |= {name: tf.random.uniform([]) for name in "de"}
        looped = tf.map_fn(lambda _: tf.random.uniform([], seed=1), tf.zeros([2]))
        rows = tf.vectorized_map(lambda x: x + tf.random.uniform([]), tf.zeros([2]))
        return draws | dict(zip("fghi", tf.unstack(tf.concat([looped, rows], 0)), strict=True))

    tf.random.set_seed(3)  # With it, TensorFlow gives every op a seed.
    (draws,) = results_of(step)
    assert draws["a"] == draws["b"] and len(set(draws.values())) == len(draws) - 1


@pytest.mark.parametrize(
    ("plan", "replicas", "accumulation_steps"),
    [("graph", 2, 2), ("xla_loop", 1, 2), ("eager", 1, 1)],
)
def test_a_run_with_a_random_op_resumes_to_the_same_bits(
    plan, replicas, accumulation_steps, strategy_of, tmp_path, unseeded
):
    def new_trainer():
        options = {"plan": plan, "accumulation_steps": accumulation_steps}
        return trainer_of(lambda: tf.random.normal([]), strategy_of(replicas), **options)

    first, second = new_trainer(), new_trainer()
    with CheckpointManager(tmp_path, first) as manager:
        first.train(2)
        manager.save()
        first.train(1)
        expected = bits(first)
        manager.restore_or_initialize()  # The step whose draws were counted last comes again.
    CheckpointManager(tmp_path, second, read_only=True).restore_or_initialize()
    for trainer in (first, second):
        trainer.train(1)
        assert bits(trainer) == expected


def test_recomputation_repeats_the_numbers_that_were_drawn():
    class Noisy(keras.layers.Layer):
        def call(self, x):
            return tf.tanh(x * tf.random.normal(tf.shape(x))) * tf.random.normal(tf.shape(x))

    def weights(recompute):
        first, last = (keras.layers.Dense(n, kernel_initializer="ones") for n in (3, 1))
        block = keras.Sequential([first, Noisy(), Noisy()], name="block")
        model = keras.Sequential([keras.Input((3,)), block, last])
        options = orbitlite.TrainerOptions(plan="graph", recompute=recompute, seed=1)
        data, loss = orbitlite.data.ArraySource((X, Y), 8), keras.losses.MeanSquaredError()
        orbitlite.Trainer(model, keras.optimizers.SGD(0.1), loss, data, options=options).train(2)
        return first.kernel.numpy()

    np.testing.assert_allclose(weights("block"), weights(None), atol=1e-6)


def test_replicas_draw_different_random_numbers(strategy_of):
    def step():
        mine = tf.random.uniform([1])
        both = tf.distribute.get_replica_context().all_gather(mine, axis=0)
        return {"gap": tf.abs(both[0] - both[1])}

    assert results_of(step, strategy=strategy_of(2))[0]["gap"] > 0


def test_a_models_own_function_with_a_random_op_can_still_be_exported(tmp_path):
    module = tf.Module()
    module.noise = tf.function(lambda: tf.random.normal([]))
    trainer_of(module.noise).train(1)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert loaded.noise() != loaded.noise()


def in_a_function():
    return tf.function(lambda: tf.random.normal([]))


def in_a_table():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    key = tf.constant(0, tf.int64)
    return lambda: (table.insert(key, table.lookup(key) + 1), 0.0)[1]


def in_untraceable_code():
    hidden = tf.Variable(0.0, False, name="hidden")
    return lambda: hidden.assign_add(1.0).numpy() * 0


@pytest.mark.parametrize(
    ("state", "plan", "cause", "steps"),
    [
        (in_a_function, "graph", "uses RandomStandardNormal.* outside any `tf.function`", 0),
        (in_a_table, "graph", "uses LookupTableInsertV2", 0),
        (in_untraceable_code, "eager", "cannot be traced, and changes hidden:0, which", 1),
    ],
)
def test_state_that_a_resume_would_lose_stops_a_saved_run(state, plan, cause, steps, tmp_path):
    trainer = trainer_of(state(), plan=plan)
    with CheckpointManager(tmp_path, trainer), pytest.raises(ValueError, match=cause) as caught:
        trainer.train(1)
    assert "exact_resume=False" in str(caught.value) and trainer.global_step == steps

    accepting = trainer_of(state(), plan=plan, exact_resume=False)
    with CheckpointManager(tmp_path, accepting):
        accepting.train(1)
    assert accepting.global_step == 1


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_untraceable_step_without_hidden_state_still_trains(
    replicas, strategy_of, tmp_path, caplog
):
    only_read = tf.Variable(1.0, False)
    trainer = trainer_of(
        lambda: (only_read * tf.random.normal([])).numpy(), strategy_of(replicas), plan="eager"
    )
    with CheckpointManager(tmp_path, trainer):
        trainer.train(2)
    assert trainer.global_step.numpy() == 2 and "cannot be traced" not in caplog.text


def test_an_untraceable_subclass_resumes_whole_or_is_refused(tmp_path):
    class OwnLoss(orbitlite.Trainer):
        def compute_loss(self, batch, training):
            return tf.square(self.model(batch[0]) - batch[1].numpy()), None

    class OwnStep(OwnLoss):
        def step(self, batch):
            return super().step((batch[0].numpy(), batch[1]))

    def restart(kind, folder):
        first, second = (trainer_of(None, kind=kind, plan="eager") for _ in range(2))
        with CheckpointManager(folder, first) as manager:
            first.train(2)
            manager.save()
        with CheckpointManager(folder, second) as manager:
            manager.restore_or_initialize()
        return bits(first), bits(second)

    saved, restored = restart(OwnLoss, tmp_path / "loss")
    assert restored == saved
    with pytest.raises(orbitlite.checkpoint.CheckpointError, match="does not fit"):
        restart(OwnStep, tmp_path / "step")
