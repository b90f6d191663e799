"""An Orbit program under orbitlite's manager resumes to the same bits, with no seed set."""

import importlib
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from benchmarks import forked
from orbitlite._engine.user_step import unlisted
from orbitlite.checkpoint import CheckpointError
from tests.toy_runners import EAGER, IN_GRAPH, TRACED

pytestmark = pytest.mark.usefixtures("unseeded")
LOOPS = {"in_graph": IN_GRAPH, "traced": TRACED, "eager": EAGER}
thorough = pytest.mark.thorough


class Program(orbitlite.StandardTrainer):
    """Calls `work(self)` in each step. Only the step and `listed` are in the manager's state."""

    def __init__(self, work, options=TRACED, strategy=None, listed=(), **attributes):
        super().__init__(tf.data.Dataset.counter(), options)
        self.strategy, self.work = strategy or tf.distribute.get_strategy(), work
        self.step, self.listed = orbitlite.utils.create_global_step(), dict(listed)
        vars(self).update(attributes)

    def train_step(self, iterator):
        next(iterator)
        self.strategy.run(lambda: self.work(self))
        self.step.assign_add(1)


def train(trainer, folder, *goals, after=lambda controller: None):
    state = {"step": trainer.step, **getattr(trainer, "listed", {})}
    with orbitlite.CheckpointManager(folder, state, step_counter=trainer.step) as manager:
        controller = orbitlite.Controller(
            global_step=trainer.step,
            trainer=trainer,
            steps_per_loop=2,
            checkpoint_manager=manager,
            reporters=[],
        )
        for goal in goals:
            controller.train(goal)
            after(controller)
    return trainer


def unbroken_and_resumed(make, folder):
    """Returns a trainer that took 6 steps, and one that resumed from its third."""

    def fork(controller):
        if controller.global_step == 3:
            shutil.copytree(folder / "whole", folder / "resumed")

    return train(make(), folder / "whole", 3, 6, after=fork), train(make(), folder / "resumed", 6)


def total(shape=()):
    return tf.Variable(tf.zeros(shape), trainable=False)


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


@pytest.mark.parametrize(
    ("flavour", "loop", "replicas"),
    [
        ("tf_keras", "in_graph", 2),
        ("keras", "eager", 1),
        pytest.param("tf_keras", "eager", 2, marks=thorough),
        pytest.param("tf_keras", "traced", 1, marks=thorough),
        pytest.param("keras", "in_graph", 1, marks=thorough),
        pytest.param("keras", "traced", 2, marks=thorough),
    ],
)
def test_dropout_and_an_unlisted_optimizer_resume(flavour, loop, replicas, strategy_of, tmp_path):
    keras, strategy = importlib.import_module(flavour), strategy_of(replicas)

    def work(self):
        with tf.GradientTape() as tape:
            x = tf.random.normal([4, 3]) + self.generator.normal([3])
            loss = tf.reduce_sum(tf.square(self.model(x, training=True) - 1))
        weights = self.model.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    def make():
        with strategy.scope():
            layers = [keras.Input([3]), keras.layers.Dense(8), keras.layers.Dropout(0.5)]
            model, optimizer = keras.Sequential(layers), keras.optimizers.Adam(0.1)
            generator = tf.random.Generator.from_non_deterministic_state()
        held = {"model": model, "optimizer": optimizer, "generator": generator}
        return Program(work, LOOPS[loop], strategy, {"model": model}, **held)

    whole, resumed = unbroken_and_resumed(make, tmp_path)
    assert_same(whole.model.weights, resumed.model.weights)


def test_draws_differ_among_steps_replicas_and_runs(strategy_of, tmp_path):
    def draws(folder):
        seen = []
        work = lambda _: seen.append(float(tf.random.uniform([])))  # noqa: E731
        train(Program(work, EAGER, strategy_of(2)), tmp_path / folder, 3)
        return seen

    assert len({*draws("a"), *draws("b")}) == 12


@thorough
def test_an_evaluation_that_shares_a_function_changes_no_draw_of_the_step(tmp_path):
    def run(folder, evaluations):
        noise, seen = tf.function(lambda: tf.random.normal([])), []

        class Evaluator(orbitlite.AbstractEvaluator):
            def evaluate(self, num_steps):
                seen.append(float(noise()))

        def evaluate(controller):
            controller.evaluator = Evaluator()
            for _ in range(evaluations):
                controller.evaluate()
            if folder == "whole" and controller.global_step == 3:
                shutil.copytree(tmp_path / "whole", tmp_path / "resumed")

        trainer = Program(lambda self: self.sum.assign_add(noise()), sum=total())
        train(trainer, tmp_path / folder, 3, 6, after=evaluate)
        assert len(set(seen)) == 2 * evaluations
        return trainer.sum.numpy()

    assert run("whole", 2) == run("resumed", 1)


def test_ops_with_equal_seeds_draw_equal_numbers(tmp_path):
    def work(self):
        self.pair.assign([tf.random.uniform([], seed=5) for _ in range(2)])

    seen = []
    trainer = Program(work, pair=total([2]))
    train(trainer, tmp_path, 1, 2, after=lambda _: seen.append(trainer.pair.numpy()))
    assert seen[0][0] == seen[0][1] != seen[1][0] == seen[1][1]


def test_tensorflows_manager_keeps_the_draws_of_a_bare_loop(tmp_path):
    def make():
        tf.random.set_seed(3)
        return Program(lambda self: self.sum.assign_add(tf.random.normal([])), sum=total())

    (bare := make()).train(tf.constant(4))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), tmp_path, 1)
    trainer = make()
    orbitlite.Controller(
        global_step=trainer.step, trainer=trainer, steps_per_loop=2, checkpoint_manager=manager
    ).train(4)
    assert_same([bare.sum], [trainer.sum])


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=thorough)])
def test_an_abstract_trainer_resumes_through_its_own_functions(jit_compile, tmp_path):
    traces = []

    def make():
        hidden = iter([total()] * 2)  # No attribute, closure or container leads to this variable.

        class Own(orbitlite.AbstractTrainer):
            def __init__(self):
                self.step, self.sum, self.late = orbitlite.utils.create_global_step(), total(), None

            @tf.function(jit_compile=jit_compile)
            def noise(self):
                return tf.random.normal([])

            @tf.function
            def train(self, num_steps):
                traces.append(self)
                if self.late is None:
                    self.late = tf.Variable(tf.random.normal([]))
                unreachable = next(hidden)
                for _ in tf.range(num_steps):
                    unreachable.assign_add(self.late.assign_add(self.noise()))
                    self.sum.assign_add(unreachable)
                    self.step.assign_add(1)

        return Own()

    whole, resumed = unbroken_and_resumed(make, tmp_path)
    assert_same([whole.sum, whole.late], [resumed.sum, resumed.late])
    assert len(traces) == 4  # `tf.function` traces twice if the first trace creates a variable.


def test_a_finished_run_has_its_variables_without_a_step(tmp_path):
    def make():
        count = total()
        return Program(lambda _: count.assign_add(2), EAGER), count

    train(make()[0], tmp_path, 3)
    trainer, count = make()
    train(trainer, tmp_path)
    assert count == 6


def test_slots_that_are_not_made_yet_survive_a_save(tmp_path):
    def work(self):
        self.slot = getattr(self, "slot", None) or tf.Variable(1.0)
        self.slot.assign_add(1)

    train(Program(work, EAGER), tmp_path, 2)
    train(Program(work, EAGER), tmp_path, 2, after=orbitlite.Controller.save_checkpoint)
    assert train(Program(work, EAGER), tmp_path, 3).slot == 4


def test_each_replica_keeps_its_own_value(strategy_of, tmp_path):
    def make(replicas=2):
        with (strategy := strategy_of(replicas)).scope():
            state = total()
        work = lambda self: self.state.assign_add(tf.random.normal([]))  # noqa: E731
        return Program(work, EAGER, strategy, state=state)

    whole, resumed = unbroken_and_resumed(make, tmp_path)
    assert_same(whole.state.values, resumed.state.values)
    with pytest.raises(CheckpointError, match="2 replicas had its own value of `trainer/state`"):
        train(make(1), tmp_path / "whole")


def test_the_program_decides_what_the_step_only_reads(tmp_path):
    def run(rate, weights, goal):
        def work(self):
            self.sum.assign(self.rate * tf.reduce_sum(self.weights))

        held = {"rate": tf.Variable(rate), "weights": tf.Variable(weights), "sum": total()}
        trainer = Program(work, **held)

        def lower(controller):
            trainer.rate.assign(trainer.rate / 2)
            controller.save_checkpoint()

        return float(train(trainer, tmp_path, goal, after=lower).sum)

    assert run(8.0, [1.0, 1.0], 1) == 16
    assert run(8.0, [1.0, 2.0], 2) == 4 * 3
    assert run(5.0, [1.0, 2.0], 3) == 5 * 3


@pytest.mark.parametrize("loop", [pytest.param("traced", marks=thorough), "eager"])
def test_a_frozen_random_projection_keeps_its_values(loop, tmp_path):
    def work(self):
        self.sum.assign_add(tf.matmul(tf.ones([1, 9]), self.projection)[0] + self.shift)

    def make():
        drawn = {"projection": tf.random.uniform([9, 20]), "shift": tf.random.normal([20])}
        return Program(
            work, LOOPS[loop], sum=total([20]), **{k: tf.Variable(drawn[k]) for k in drawn}
        )

    whole, resumed = unbroken_and_resumed(make, tmp_path)
    again = train(make(), tmp_path / "resumed")
    assert_same([whole.sum, whole.projection], [resumed.sum, again.projection])


@pytest.mark.parametrize(
    ("loop", "room", "weight", "cause"),
    [
        ("eager", 100, 1.0, "`trainer/teacher`, which .* omits for their size"),
        pytest.param("traced", 1000, 2.0, "`trainer/weights`, which seem to be", marks=thorough),
    ],
)
def test_random_values_that_cannot_be_restored_stop_a_resume(
    loop, room, weight, cause, tmp_path, monkeypatch
):
    def make(weight):
        held = {"teacher": tf.random.normal([99]), "weights": tf.fill([99], weight)}
        work = lambda self: self.sum.assign_add(tf.multiply(self.teacher, self.weights))  # noqa: E731
        return Program(
            work, LOOPS[loop], sum=total([99]), **{k: tf.Variable(held[k]) for k in held}
        )

    monkeypatch.setattr(unlisted, "_MAX_UNCHANGED_BYTES", room)
    train(make(1.0), tmp_path, 1)
    with pytest.raises(CheckpointError, match=f"{cause}.*`exact_resume = False`"):
        train(trainer := make(weight), tmp_path, 2)
    trainer.exact_resume = False
    assert train(trainer, tmp_path, 2).step == 2


@pytest.mark.parametrize("loop", ["eager", pytest.param("in_graph", marks=thorough)])
def test_sampled_classes_resume(loop, tmp_path):
    def work(self):
        drawn = tf.random.log_uniform_candidate_sampler([[1]], 1, 5, True, 1000)
        self.sum.assign_add(tf.cast(drawn.sampled_candidates, tf.float32))

    make = lambda: Program(work, LOOPS[loop], sum=total([5]))  # noqa: E731
    whole, resumed = unbroken_and_resumed(make, tmp_path)
    assert_same([whole.sum], [resumed.sum])


def test_a_large_unchanged_variable_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(unlisted, "_MAX_UNCHANGED_BYTES", 1 << 16)
    work = lambda self: self.sum.assign_add(self.teacher[0])  # noqa: E731
    train(Program(work, sum=total(), teacher=tf.Variable(tf.ones([1 << 18]))), tmp_path, 1)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 1 << 18


def test_going_back_resets_what_had_not_changed_then(tmp_path):
    def go_back(controller):
        if controller.global_step == 0:
            controller.save_checkpoint()
        else:
            controller.restore_checkpoint(str(tmp_path / "ckpt-0"))

    trainer = Program(lambda self: self.sum.assign_add(1), EAGER, sum=total())
    assert train(trainer, tmp_path, 0, 2, after=go_back).sum == 0


def test_a_renamed_attribute_resumes_unless_it_is_ambiguous(tmp_path):
    def make(*names):
        work = lambda self: [getattr(self, name).assign_add(1) for name in names]  # noqa: E731
        return Program(work, EAGER, **{name: total() for name in names})

    train(make("a"), tmp_path, 2)
    assert train(make("b"), tmp_path, 3).b == 3
    with pytest.raises(CheckpointError, match="`trainer/b` may be any of `trainer/c`, `trainer/d`"):
        train(make("c", "d"), tmp_path)


def test_state_that_cannot_be_saved_stops_only_a_resume(tmp_path):
    def make():
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
        return Program(lambda self: table.insert(self.step, self.step))

    train(make(), tmp_path, 2)
    trainer = make()
    with pytest.raises(CheckpointError, match="LookupTableInsert.*`exact_resume = False`"):
        train(trainer, tmp_path, 4)
    assert trainer.step == 2
    trainer.exact_resume = False
    assert train(trainer, tmp_path, 4).step == 4


def test_a_pipeline_that_the_trainer_makes_gets_no_counter(tmp_path):
    def work(self):
        self.data = tf.data.Dataset.range(1).map(lambda _: tf.random.normal([]))

    trainer = train(Program(work, EAGER), tmp_path, 1)
    assert not trainer.data._map_func.function.captured_inputs


@thorough
def test_a_function_that_the_step_traced_can_be_exported(tmp_path):
    class Noisy(tf.Module):
        dropout = tf_keras.layers.Dropout(0.5)

        @tf.function
        def __call__(self, x):
            return self.dropout(x, training=True)

    trainer = Program(lambda self: self.model(tf.ones([9])), model=Noisy())
    train(trainer, tmp_path / "run", 1)
    tf.saved_model.save(trainer.model, str(tmp_path / "export"))
    assert tf.saved_model.load(str(tmp_path / "export"))(tf.ones([9])).shape == [9]


def on_two_workers(send, folder):
    strategy = orbitlite.distribute.get_strategy()

    class Noisy(orbitlite.StandardTrainer):
        def __init__(self):
            data = tf.data.Dataset.range(99, output_type=tf.float32).shuffle(99).batch(2)
            super().__init__(strategy.experimental_distribute_dataset(data))
            with strategy.scope():
                self.step, self.sum = orbitlite.utils.create_global_step(), total()

        def train_step(self, iterator):
            def add(rows):
                self.sum.assign_add(tf.reduce_sum(rows) + tf.random.uniform([]))

            strategy.run(add, (next(iterator),))
            self.step.assign_add(1)

    def run(name, *goals, **options):
        with strategy.scope():
            return float(train(Noisy(), folder / name, *goals, **options).sum.values[0].numpy())

    def go_back(controller):
        if not has_gone_back:
            has_gone_back.append(controller.restore_checkpoint(str(folder / "run" / "ckpt-3")))

    has_gone_back = []
    whole = run("run", 3, 6)
    send([whole, run("run", 3, 6, after=go_back)])


@thorough
def test_two_workers_draw_their_own_numbers_and_resume(tmp_path):
    with forked.job(on_two_workers, tmp_path, num_workers=2) as workers:
        (whole, resumed), (other_whole, other_resumed) = (worker.receive() for worker in workers)
    assert whole == resumed and other_whole == other_resumed
    assert whole % 1 != other_whole % 1
