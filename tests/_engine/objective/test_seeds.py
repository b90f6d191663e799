"""`seed=None`: the global seed, or else a drawn one that workers share and checkpoints keep."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from benchmarks import forked
from orbitlite import CheckpointManager
from orbitlite._base import seeds
from orbitlite.data import ArraySource
from tests.checkpoint.small_runs import X, Y, bits, trainer_of
from tests.released import programs, record

pytestmark = pytest.mark.usefixtures("unseeded")


class Recorder(orbitlite.Trainer):
    """Returns a step's seed and first example. The seed comes from a trace that is never redone."""

    def __init__(self, data=None, strategy=None, **options):
        data = source() if data is None else data
        options = orbitlite.TrainerOptions(**{"plan": "graph", **options})
        super().__init__(tf.Module(), None, None, data, strategy=strategy, options=options)
        self.draw = tf.function(lambda: self.step_seed()[0] % 10**6, autograph=False)

    def step(self, batch):
        return {"seed": self.draw(), "example": batch[0]}

    def draws(self, steps=4):
        results = [self.train(1) for _ in range(steps)]
        return {key: [int(result[key]) for result in results] for key in ("seed", "example")}


def source(seed=None, repeat=True):
    return ArraySource(np.arange(1000), 400, shuffle=True, seed=seed, repeat=repeat)


def order(dataset, batches=3):
    return np.concatenate([*dataset.take(batches)]).tolist()


def test_two_runs_without_a_seed_differ_in_masks_and_in_order():
    first, second = Recorder().draws(), Recorder().draws()
    assert first["seed"] != second["seed"] and first["example"] != second["example"]
    assert order(source().dataset()) != order(source().dataset())


@pytest.mark.parametrize("setter", ["keras", "tf_keras", "tensorflow"])
def test_the_global_seed_is_used_when_no_seed_is_given(setter):
    expected, early = Recorder(source(seed=7), seed=7).draws(), source()
    library = __import__(setter)
    (tf.random.set_seed if library is tf else library.utils.set_random_seed)(7)
    assert Recorder(early).draws() == expected
    assert order(source().dataset()) == order(source(seed=7).dataset())
    assert Recorder(seed=0).options.seed == source(seed=0).seed == 0


@pytest.mark.costly
def test_an_unseeded_run_resumes_to_the_bits_of_an_unbroken_one(keras, tmp_path):
    def new_trainer(seed=None, order=None):
        data = ArraySource((X, Y), 12, shuffle=True, repeat=True, seed=order)
        trainer = trainer_of(keras, data)
        parts = trainer.model, trainer.optimizer, keras.losses.MeanSquaredError(), data
        options = orbitlite.TrainerOptions(plan="xla_loop", seed=seed)
        return orbitlite.Trainer(*parts, options=options), data

    (killed, data), (resumed, _) = new_trainer(), new_trainer()
    killed.train(3)
    with CheckpointManager(tmp_path, killed) as manager:
        manager.save()
    resumed.train(1)  # The restore comes after a trace.
    CheckpointManager(tmp_path, resumed, read_only=True).restore_or_initialize()
    resumed.train(5)
    unbroken, _ = new_trainer(killed.options.seed, data.seed)
    unbroken.train(8)
    assert bits(resumed, "optimizer") == bits(unbroken, "optimizer")
    np.testing.assert_equal(resumed.model.get_weights(), unbroken.model.get_weights())
    assert resumed.options.seed == killed.options.seed


def resumed_draws(folder, first, new_trainer):
    """Returns what the first Trainer draws after a save, and what a new one does after loading."""
    with CheckpointManager(folder, first) as manager:
        first.train(1)
        manager.save()
    with CheckpointManager(folder, resumed := new_trainer()) as manager:
        manager.restore_or_initialize()
    return first.draws(), resumed.draws()


def test_a_resumed_run_keeps_its_seed_under_another_global_one(tmp_path):
    def new_trainer():
        tf.random.set_seed(2)
        return Recorder()

    tf.random.set_seed(1)
    expected, resumed = resumed_draws(tmp_path, Recorder(), new_trainer)
    assert resumed == expected


def test_a_given_seed_that_changes_applies_on_resume_but_to_the_order_only_next_epoch(tmp_path):
    def new_trainer():
        return Recorder(source(seed=2), seed=2)

    old, resumed = resumed_draws(tmp_path, Recorder(), new_trainer)
    (unbroken := new_trainer()).train(1)
    new = unbroken.draws()
    assert resumed == {"seed": new["seed"], "example": old["example"][:2] + new["example"][2:]}


@pytest.mark.parametrize("repeat", [True, False])
def test_a_pipeline_on_an_unseeded_source_resumes_in_its_order(repeat, tmp_path, caplog):
    def new_trainer():
        return Recorder(source(repeat=repeat).dataset().map(lambda x: x + 1).repeat().prefetch(1))

    expected, resumed = resumed_draws(tmp_path, new_trainer(), new_trainer)
    assert resumed == expected
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_standard_trainer_resumes_an_unseeded_source(replicas, strategy_of, tmp_path):
    strategy = strategy_of(replicas)

    class Reader(orbitlite.StandardTrainer):
        def __init__(self):
            options = orbitlite.StandardTrainerOptions(False, False)
            super().__init__(strategy.experimental_distribute_dataset(source().dataset()), options)
            self.seen, self.step = [], tf.Variable(0, dtype=tf.int64)

        def train_step(self, iterator):
            self.seen.append(int(strategy.experimental_local_results(next(iterator))[0][0]))

    def run(steps):
        reader = Reader()
        with CheckpointManager(tmp_path, {"step": reader.step}) as manager:
            manager.track("input", reader.checkpointed_input())
            if not manager.restore_or_initialize():
                reader.train(1)
                manager.save()
            reader.train(steps)
        return reader.seen[-steps:]

    assert run(7) == run(7)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tensorflow_checkpoint_keeps_a_drawn_seed(is_async, tmp_path):
    first, resumed = Recorder(), Recorder()
    first.train(1)
    checkpoint = tf.train.Checkpoint(trainer=first)
    options = tf.train.CheckpointOptions(enable_async=is_async)
    path = tf.train.CheckpointManager(checkpoint, tmp_path, 1).save(options=options)
    checkpoint.sync()
    resumed.train(3)
    tf.train.Checkpoint(trainer=resumed).restore(path).assert_consumed()
    assert resumed.draws()["seed"] == first.draws()["seed"]
    assert resumed.get_state()["draws_by_row"]


def test_a_tensorflow_checkpoint_without_a_seed_resumes_with_seed_zero(tmp_path):
    old, resumed = Recorder(seed=0), Recorder()
    old.set_state({**old.get_state(), "draws_by_row": False})
    path = tf.train.Checkpoint(trainer=old).save(tmp_path / "ckpt")
    assert not [name for name, _ in tf.train.list_variables(path) if "host-state" in name]
    tf.train.Checkpoint(trainer=resumed).restore(path).assert_consumed()
    assert resumed.draws()["seed"] == old.draws()["seed"]
    assert not resumed.get_state()["draws_by_row"]


@pytest.mark.parametrize("release", ["154cc1d", "ad62173"])
def test_a_released_run_resumes_with_the_default_seed_of_its_time(release, tmp_path):
    shutil.copytree(record.HERE / release / "dropout-keras", tmp_path / "run")
    expected = json.loads((record.HERE / release / "results.json").read_text())["dropout-keras"]
    weights = programs.dropout(__import__("keras"), tmp_path / "run", "whole", 1)["weights"]
    np.testing.assert_allclose(weights, expected["weights"], rtol=1e-5, atol=2e-6)

    trainer = Recorder()
    old_state = {key: value for key, value in trainer.get_state().items() if key != "seed"}
    trainer.set_state(old_state)
    assert trainer.options.seed == 0


def test_each_job_evaluates_on_the_same_part_of_an_unseeded_source():
    class Mean(orbitlite.Evaluator):
        def compute_loss(self, batch, training):
            return tf.cast(batch, tf.float32), None

    def loss(data):
        return Mean(tf.Module(), None, data).evaluate(1)["loss"]

    assert loss(shared := source()) == loss(source()) == loss(source(seed=0)) != loss(source(1))
    assert shared.seed != 0  # A Trainer on the same source still gets a drawn one.


def _on_a_worker(send):
    strategy = orbitlite.distribute.get_strategy("multi_worker_mirrored", num_cpus=1)
    seeds.draw = lambda: 5 + strategy.cluster_resolver.task_id
    trained = source()
    trainer = Recorder(trained, strategy)
    trainer.train(1)

    class Same(tf.Module):
        def __call__(self, x):
            return x

    predicted = orbitlite.predict(Same(), source(repeat=False), strategy=strategy).tolist()
    agreed = [trainer.options.seed, trained.seed]
    send([agreed, predicted, order(source().dataset())])


def test_workers_agree_on_a_drawn_seed():
    with forked.job(_on_a_worker, num_workers=2) as workers:
        chief, other = (worker.receive() for worker in workers)
    assert chief == other
    assert chief[:2] == [[5, 5], order(source(seed=5, repeat=False).dataset())]


@pytest.mark.parametrize("seed", [1.5, "1", 2**70])
def test_a_seed_that_is_no_whole_number_in_range_is_refused(seed):
    for make in (source, orbitlite.TrainerOptions):
        with pytest.raises(ValueError, match="`seed` is .* whole number .* or None"):
            make(seed=seed)
