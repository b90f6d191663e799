import contextlib

import pytest
import tensorflow as tf

import orbitlite
from orbitlite import StandardEvaluatorOptions, StandardTrainerOptions, utils
from tests.toy_runners import EAGER, IN_GRAPH, TRACED, Summer, summary_steps


class Decayer(orbitlite.StandardTrainer):
    """Has updates that need no batch, and a slow one that does."""

    def __init__(self, strategy, options, static):
        self.strategy = strategy
        with strategy.scope():
            self.step = utils.create_global_step()
            self.weight = tf.Variable(1.0, aggregation=tf.VariableAggregation.SUM)
        # A distributed iterator finds its end in another way when shapes are static.
        data = tf.data.Dataset.range(10, output_type=tf.float32).batch(2, drop_remainder=static)
        super().__init__(utils.make_distributed_dataset(strategy, data), options)

    def train_step(self, iterator):
        def update(batch):
            slow_zero = 0 * tf.reduce_sum(tf.sin(tf.fill([200_000], tf.reduce_sum(batch))))
            self.weight.assign_add(tf.reduce_sum(batch) + slow_zero)

        batch = next(iterator)
        self.step.assign_add(1)
        self.weight.assign(self.weight * 0.5)
        self.strategy.run(update, (batch,))


class DecoratedDecayer(Decayer):
    train_step = tf.function(Decayer.train_step)


@pytest.mark.parametrize(
    "cls, options", [(Decayer, TRACED), (Decayer, IN_GRAPH), (DecoratedDecayer, IN_GRAPH)]
)
@pytest.mark.parametrize("replicas, static", [(1, False), (2, False), (2, True)])
@pytest.mark.sampled
def test_the_end_of_the_data_leaves_only_whole_steps(cls, options, replicas, static):
    strategy = tf.distribute.get_strategy()
    if replicas == 2:
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    trainer = cls(strategy, options, static)
    controller = orbitlite.Controller(global_step=trainer.step, trainer=trainer, steps_per_loop=50)
    expected = 1.0
    for passes in range(1, 11):  # Unordered, this is a race. One pass might win it.
        controller.train(-1)
        for batch_sum in (1, 5, 9, 13, 17):
            expected = expected * 0.5 + batch_sum
        assert trainer.step.numpy() == 5 * passes
        for copy in strategy.experimental_local_results(trainer.weight):
            assert copy.numpy() == pytest.approx(expected)


@pytest.mark.parametrize("options", [TRACED, IN_GRAPH])
def test_a_step_may_create_its_variables_without_losing_a_batch(options):
    class Lazy(Summer):
        weight = None

        def train_step(self, iterator):
            super().train_step(iterator)
            if self.weight is None:
                self.weight = tf.Variable(lambda: tf.random.normal([2]))

    lazy = Lazy(5, options)
    assert lazy.train(tf.constant(3)) == {"total": 6}


def test_called_directly_only_an_in_graph_loop_raises_at_the_end_of_the_data():
    assert Summer(3, TRACED).train(tf.constant(5)) == {"total": 6}
    with pytest.raises(tf.errors.OutOfRangeError):
        Summer(3, IN_GRAPH).train(tf.constant(5))


@pytest.mark.parametrize("options", [EAGER, IN_GRAPH])
def test_a_new_dataset_is_read_from_its_start(options):
    summer = Summer(options=options)
    summer.train(tf.constant(2))
    summer.train_dataset = tf.data.Dataset.range(10, 13)
    summer.controller(steps_per_loop=20).train(-1)
    assert (summer.step, summer.total) == (5, 3 + 33)


def test_the_tpu_optimisation_records_only_the_first_step_of_a_loop(tmp_path):
    summer = Summer(options=StandardTrainerOptions(use_tpu_summary_optimization=True))
    summer.controller(summary_dir=tmp_path, summary_interval=4).train(7)
    assert summer.total == 28
    assert summary_steps(tmp_path)["inside"] == [0, 4]


def test_a_subclass_may_wrap_the_train_and_eval_loop_functions():
    calls = []

    def counted(loop_fn):
        return lambda *args, **kwargs: (calls.append(int(args[1])), loop_fn(*args, **kwargs))[1]

    class Wrapping(Summer):
        def create_train_loop_fn(self):
            return counted(super().create_train_loop_fn())

        def create_eval_loop_fn(self, has_state):
            return counted(super().create_eval_loop_fn(has_state))

    assert Wrapping().controller().train_and_evaluate(3) == {"score": 6}
    assert calls == [2, 1, -1]


def shuffled():
    return tf.data.Dataset.range(10).shuffle(10, seed=1)


def generated():
    spec = tf.TensorSpec([], tf.int64)
    return tf.data.Dataset.from_generator(lambda: range(10), output_signature=spec)


class Numbers:
    def __iter__(self):
        return (tf.constant([i, i + 1], tf.int64) for i in range(3))


class Hasher(orbitlite.StandardTrainer):
    """Folds two batches a step into a number that depends on their order, and on each replica's."""

    def __init__(self, data, replicas, options=IN_GRAPH):
        self.strategy = tf.distribute.get_strategy()
        if replicas > 1:
            devices, ops = (
                [f"CPU:{i}" for i in range(replicas)],
                tf.distribute.ReductionToOneDevice(),
            )
            self.strategy = tf.distribute.MirroredStrategy(devices, ops)
            data = utils.make_distributed_dataset(self.strategy, data)
        self.hash = tf.Variable(0, dtype=tf.int64)
        super().__init__({"rows": data}, options)

    def train_step(self, iterator):
        for _ in range(2):
            for rows in self.strategy.experimental_local_results(next(iterator["rows"])):
                self.hash.assign((self.hash * 31 + tf.reduce_sum(rows * rows + 1)) % 1_000_003)

    def hash_after_a_step(self):
        with contextlib.suppress(tf.errors.OutOfRangeError):
            self.train(tf.constant(1))
        return int(self.hash)

    def manager(self, folder):
        manager = orbitlite.CheckpointManager(folder, {"hash": self.hash}, max_to_keep=None)
        manager.track("input", self.checkpointed_input())
        return manager


@pytest.mark.parametrize(
    "data, replicas, options, rereads",
    [
        (lambda: shuffled().batch(3).prefetch(2), 2, IN_GRAPH, False),
        (lambda: lambda: shuffled().batch(2, drop_remainder=True).repeat(), 2, TRACED, False),
        (lambda: generated().batch(2).prefetch(2), 1, TRACED, True),
        (Numbers, 1, EAGER, True),
    ],
    ids=["distributed", "function", "generator", "python"],
)
def test_a_standard_trainers_input_resumes_in_any_pass(
    data, replicas, options, rereads, tmp_path, caplog
):
    plain, saved, resumed = (Hasher(data(), replicas, options) for _ in range(3))
    expected, paths = [plain.hash_after_a_step() for _ in range(8)], []
    with saved.manager(tmp_path) as manager:
        for value in expected[:4]:
            assert saved.hash_after_a_step() == value
            paths.append(manager.save())
    with resumed.manager(tmp_path) as manager, caplog.at_level("INFO", "absl"):
        for done in (4, 2, 3):
            manager.restore(paths[done - 1])
            assert [resumed.hash_after_a_step() for _ in range(4)] == expected[done : done + 4]
    assert ("Reading" in caplog.text) == rereads


class Adder(orbitlite.StandardEvaluator):
    def eval_begin(self):
        return tf.constant(0, tf.int64)

    def eval_step(self, iterator):
        return next(iterator["a"]) * next(iterator["b"])

    def eval_reduce(self, state, step_outputs):
        return state + step_outputs

    def eval_end(self, state):
        return int(state)


@pytest.mark.parametrize("modes", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("recreate, sums", [(True, [1, 1, 30]), (False, [1, 13, 16])])
def test_evaluation_reduces_over_nested_datasets(modes, recreate, sums):
    data = {"a": tf.data.Dataset.range(5), "b": tf.data.Dataset.range(9)}
    adder = Adder(data, StandardEvaluatorOptions(*modes, recreate))
    assert [adder.evaluate(tf.constant(steps)) for steps in (2, 2, -1)] == sums
    adder.eval_dataset = data
    assert adder.evaluate(tf.constant(3)) == 5


def test_options_that_contradict_each_other_are_refused():
    with pytest.raises(ValueError, match="needs `use_tf_function=True`"):
        Summer(options=StandardTrainerOptions(use_tf_function=False))
    with pytest.raises(ValueError, match="needs `use_tf_while_loop=True`"):
        Summer(options=StandardTrainerOptions(True, False, True))
    with pytest.raises(ValueError, match="needs `use_tf_function=True`"):
        Adder(None, StandardEvaluatorOptions(use_tf_function=False, use_tf_while_loop=True))
