"""The tuner's decisions, on a clock that the test sets, and that its trials leave no trace."""

import contextlib
import gc
import json
import logging
import weakref

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._engine.plans import calls, choice, loops, trials, tuner
from orbitlite._input.feed import Feed
from orbitlite._placement.placement import Placement
from tests.conformance.scenarios import FEATURES, TARGETS, seeded


@pytest.fixture
def speeds(monkeypatch, caplog):
    """The seconds that a step of each plan seems to take. The steps themselves are real."""
    seconds, now = {"graph": 1.0, "xla_step": 0.9, "xla_loop": 0.5}, [0.0]

    def timed(call):
        def run(plan, iterator, steps):
            name = "xla_loop" if isinstance(plan, loops.BlockLoop) else "graph"
            if name == "graph" and plan.step.__name__ == "xla_step":
                name = "xla_step"
            done = call(plan, iterator, steps)
            now[0] += seconds[name] * done
            return done

        return run

    for plan in (loops.GraphLoop, loops.BlockLoop):
        monkeypatch.setattr(plan, "__call__", timed(plan.__call__))
    monkeypatch.setattr(choice, "clock", lambda: now[0])
    caplog.set_level(logging.INFO, "absl")
    return seconds


def plan_lines(caplog):
    return [message for message in caplog.messages if message.startswith("Plan")]


def endless():
    return tf.data.Dataset.from_tensors((FEATURES, TARGETS)).repeat()


def values_of(trainer):
    return [variable.numpy() for variable in trainer.checkpointed_variables().values()]


def once_through():
    """Returns batches from a generator that cannot start again."""
    rows = ((FEATURES[i : i + 4], TARGETS[i : i + 4]) for i in range(25))
    spec = (tf.TensorSpec([4, 3]), tf.TensorSpec([4, 2]))
    return tf.data.Dataset.from_generator(lambda: rows, output_signature=spec)


def trainer_for(model, data, plan="auto", loss=None, steps=10_000, keras=keras_3):
    trainer = orbitlite.Trainer(
        model,
        keras.optimizers.Adam(0.01),
        loss or keras.losses.MeanSquaredError(),
        data,
        metrics=[keras.metrics.MeanAbsoluteError()],
        options=orbitlite.TrainerOptions(plan=plan, ema_decay=0.9),
    )
    trainer.expect_steps(steps)
    return trainer


def dense(*first):
    return keras_3.Sequential([*first, keras_3.layers.Dense(2)])


@pytest.mark.parametrize("replicas", [1, 4])
@pytest.mark.sampled
def test_trials_change_no_variable_and_no_result(keras, speeds, caplog, replicas):
    speeds.update(xla_step=1.1, xla_loop=1.1)
    strategy = orbitlite.distribute.get_strategy("off")
    if replicas > 1:
        strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))

    class Shrinking(keras.layers.Dense):
        def call(self, x):
            if replicas == 1:
                self.kernel.assign(self.kernel * 0.99)
            return super().call(x)

    def run(plan):
        with strategy.scope():
            layers = [Shrinking(2), keras.layers.BatchNormalization()]
            model = seeded(
                keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.3, seed=1), *layers])
            )
            trainer = trainer_for(model, once_through(), plan, keras=keras)
        return [trainer.train(steps) for steps in (5, 14, 30)], values_of(trainer)

    np.testing.assert_equal(run("auto"), run("graph"))
    assert "xla_step 1.1e+03 ms" in caplog.text


@pytest.mark.sampled
def test_trials_hold_no_weight_and_free_the_loser(keras, speeds, monkeypatch):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(7), keras.layers.Dense(2)])
    trainer, kept, tried = trainer_for(model, endless(), keras=keras), [], []
    trainer.train(16)
    build, read = trials.build_plan, type(trainer.global_step).read_value

    def read_value(variable):
        kept.extend([variable.shape] if tf.executing_eagerly() else [])
        return read(variable)

    def build_plan(*args):
        tried.append(weakref.ref(plan := build(*args)))
        return plan

    speeds.update(xla_loop=1.5)
    monkeypatch.setattr(type(trainer.global_step), "read_value", read_value)
    monkeypatch.setattr(trials, "build_plan", build_plan)
    trainer.train(1)
    gc.collect()
    assert kept
    assert not [shape for shape in kept if 7 in shape]
    assert (trainer.plan, [plan() is None for plan in tried]) == ("xla_step", [True, False])


@pytest.mark.parametrize(
    ("changes", "chosen", "logged"),
    [
        ({}, "xla_loop", "A step takes: graph 1e+03 ms, xla_loop 500 ms. Tuned"),
        ({"xla_loop": 37.0}, "xla_step", "Dropped xla_loop: it is 37 times slower."),
        ({"xla_loop": 1.2, "xla_step": 0.99}, "graph", "xla_step 990 ms"),
    ],
)
def test_auto_trains_as_a_graph_first_and_then_keeps_the_fastest_plan(
    speeds, caplog, changes, chosen, logged
):
    speeds.update(changes)
    trainer = trainer_for(dense(), once_through())
    trainer.train(16)
    assert (trainer.plan, plan_lines(caplog)) == ("graph", [])
    trainer.train(3)
    trainer.train(4)
    (line,) = plan_lines(caplog)
    assert trainer.plan == chosen
    assert line.startswith(f"Plan: {chosen}.")
    assert logged in line
    assert line.endswith("Adam's update is fused.")


@pytest.mark.parametrize(("steps", "seconds"), [(20, 1.0), (1000, 1e-5)])
def test_a_short_run_is_tuned_only_once_it_is_longer(speeds, caplog, steps, seconds):
    speeds.update(graph=seconds, xla_loop=seconds / 2)
    trainer = trainer_for(dense(), endless(), steps=steps)
    trainer.train(17)
    assert (trainer.plan, "too short to tune" in caplog.text) == ("graph", True)
    trainer.expect_steps(10**8)
    trainer.train(3)
    assert (trainer.plan, trainer.global_step.numpy()) == ("xla_loop", 20)


@pytest.mark.parametrize("steps", [330, 700, 2000])
@pytest.mark.sampled
def test_trials_take_about_a_twentieth_of_the_run_at_most(speeds, caplog, steps):
    speeds.update(xla_loop=1.0, xla_step=1.0)
    trainer = trainer_for(dense(), endless(), steps=steps)
    trainer.train(17)
    assert 0 < choice.clock() - 17 < 0.055 * steps
    assert ("the run is too short to try it too" in caplog.text) == (steps == 330)


def test_estimates_add_the_update_and_the_input():
    timed, pace = {"graph": 6.0, "xla_step": 6.5, "xla_loop": 5.0}, choice.Pace(1, 10.0)
    assert [*choice.step_estimates(timed, pace, 0, 0.5).values()] == [10, 8.5, 7]
    assert [*choice.step_estimates(timed, pace, 0, 1.0).values()] == [10, 10.5, 9]
    assert [*choice.step_estimates(timed, pace, 4, 0.5).values()] == [10, 8.5, 11]


@pytest.mark.parametrize("stop", [7, 16, 21])
@pytest.mark.sampled
def test_a_resumed_run_changes_plan_where_the_unbroken_one_does(speeds, tmp_path, stop):
    def new():
        source = orbitlite.data.ArraySource((FEATURES, TARGETS), 4, repeat=True)
        return trainer_for(seeded(dense(keras_3.Input((3,)), keras_3.layers.Dense(9))), source)

    unbroken, resumed = new(), new()
    unbroken.train(stop)
    with orbitlite.CheckpointManager(tmp_path, unbroken) as manager:
        manager.save()
    orbitlite.CheckpointManager(tmp_path, resumed).restore_or_initialize()
    for _ in range(stop, 24):
        unbroken.train(1), resumed.train(1)
        assert resumed.plan == unbroken.plan
    assert resumed.plan == "xla_loop"
    np.testing.assert_equal(values_of(resumed), values_of(unbroken))


@contextlib.contextmanager
def stalling(monkeypatch, secs):
    """Has each of the tuner's looks at the input seem to take that long."""
    look_ahead, clock, lost = Feed.look_ahead, choice.clock, []
    with monkeypatch.context() as patch:
        patch.setattr(Feed, "look_ahead", lambda *args: lost.append(secs) or look_ahead(*args))
        patch.setattr(choice, "clock", lambda: clock() + sum(lost))
        yield


class TestCache:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch, speeds):
        monkeypatch.delenv("ORBITLITE_CACHE_DIR")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        return tmp_path / "orbitlite"

    def run(self, caplog, *first, steps=10_000):
        caplog.clear()
        trainer = trainer_for(seeded(dense(keras_3.Input((3,)), *first)), endless(), steps=steps)
        trainer.train(20)
        return trainer.plan, "Tuned in" in caplog.text, values_of(trainer)

    def test_a_second_run_has_no_trials_and_the_same_bits(self, caplog):
        first, second = self.run(caplog), self.run(caplog, steps=250)
        assert (first[:2], second[:2]) == (("xla_loop", True), ("xla_loop", False))
        np.testing.assert_equal(first[2], second[2])

    def test_a_run_of_unknown_length_changes_at_the_same_step_again(self, caplog):
        def plans():
            trainer = trainer_for(dense(), endless(), steps=0)
            return [trainer.train(50) and trainer.plan for _ in range(7)]

        assert plans() == plans() == ["graph"] * 5 + ["xla_loop"] * 2
        assert caplog.text.count("Tuned in") == 1

    @pytest.mark.parametrize(
        ("first", "then", "plan"),
        [
            ({}, {"wait": 5.0}, "xla_loop"),
            ({"wait": 5.0}, {}, "graph"),
            ({"step": 1e-5}, {}, "graph"),
        ],
        ids=["a stall later", "a stall at first", "too short at first"],
    )
    @pytest.mark.sampled
    def test_no_timing_parts_a_resumed_run_from_an_earlier_one(
        self, speeds, monkeypatch, tmp_path, first, then, plan
    ):
        def goes_on(trainer, wait=0.0, step=1.0):
            speeds.update(graph=step, xla_loop=step / 2)
            with stalling(monkeypatch, wait):
                trainer.train(20 - int(trainer.global_step))
            return trainer.plan, values_of(trainer)

        def new():
            data = tf.data.Dataset.from_tensor_slices((FEATURES, TARGETS)).batch(4, True).repeat()
            return trainer_for(seeded(dense(keras_3.Input((3,)))), data)

        earlier, resumed = new(), new()
        earlier.train(14)
        with orbitlite.CheckpointManager(tmp_path / "run", earlier) as manager:
            manager.save()
        orbitlite.CheckpointManager(tmp_path / "run", resumed).restore_or_initialize()
        expected = goes_on(earlier, **first)
        np.testing.assert_equal(goes_on(resumed, **then), expected)
        assert expected[0] == plan

    @pytest.mark.thorough
    def test_a_longer_run_or_another_pipeline_gets_its_trials(self, speeds, monkeypatch):
        def plan_of(data, steps, wait=0.0):
            trainer = trainer_for(dense(), data, steps=steps)
            with stalling(monkeypatch, wait):
                return trainer.train(20) and trainer.plan

        assert plan_of(endless(), 220) == plan_of(endless(), 10_000, wait=5.0) == "graph"
        assert plan_of(endless().prefetch(1), 220) == "graph"
        assert plan_of(endless().prefetch(1), 10_000) == "xla_loop"

    @pytest.mark.thorough
    def test_trials_add_nothing_to_the_count_of_shapes(self, speeds):
        def state():
            data = tf.data.Dataset.from_tensor_slices((FEATURES, TARGETS)).batch(29).repeat()
            trainer = trainer_for(dense(), data)
            return trainer.train(20) and trainer.get_state()["plan"]

        speeds.update(xla_loop=1.5)
        tuned = state()
        assert (tuned["name"], len(tuned["shapes"]), state()) == ("xla_step", 1, tuned)

    def test_another_step_or_library_is_tuned_anew(self, caplog, monkeypatch):
        assert self.run(caplog)[1]
        assert self.run(caplog, keras_3.layers.ReLU())[1]
        monkeypatch.setattr(tf, "__version__", "9.0")
        assert self.run(caplog)[1]

    def test_damage_costs_one_tuning(self, caplog, folder):
        self.run(caplog)
        (path,) = folder.rglob("*.json")
        for damage in (b"\xff{", b"[1]", b'{"plan": "eager", "repays_from": 0}'):
            path.write_bytes(damage)
            assert self.run(caplog)[:2] == ("xla_loop", True)
            assert json.loads(path.read_text())["plan"] == "xla_loop"

    def test_a_folder_that_cannot_be_written_is_named(self, caplog, folder):
        folder.write_text("a file")
        assert self.run(caplog)[:2] == ("xla_loop", True)
        assert "cannot be written" in caplog.text

    def test_the_plan_cache_can_be_turned_off(self, caplog, monkeypatch, tmp_path):
        monkeypatch.setenv("ORBITLITE_CACHE_DIR", "off")
        monkeypatch.chdir(tmp_path)
        assert self.run(caplog)[1]
        assert not list(tmp_path.iterdir())


def test_a_variable_of_no_fixed_shape_does_not_rule_out_xla(speeds):
    seen = tf.Variable([0.0], shape=[None], trainable=False)
    trainer = trainer_for(dense(), endless(), loss=lambda y, p: (y - p) ** 2 + seen[0])
    trainer.train(17)
    assert trainer.plan == "xla_loop"


def test_a_mesh_or_a_tpu_takes_no_plan_from_a_checkpoint(monkeypatch):
    state = trainer_for(dense(), endless()).get_state()
    monkeypatch.setattr(Placement, "tunable", False)
    trainer = trainer_for(dense(), endless())
    trainer.set_state(state)
    assert (trainer.plan, trainer.get_state()["plan"]["retune_at"]) == ("graph", None)


def test_tuning_makes_no_generator_dataset(speeds, monkeypatch):
    # One would change the allocator of the whole process, and so slow every later step.
    monkeypatch.delattr(tf.data.Dataset, "from_generator")
    trainer = trainer_for(dense(), endless())
    trainer.train(19)
    assert (trainer.plan, trainer.global_step.numpy()) == ("xla_loop", 19)


def test_evaluations_are_tuned_once_they_add_up(speeds, caplog):
    model = seeded(dense(keras_3.Input((3,))))
    data = tf.data.Dataset.from_tensor_slices((FEATURES, TARGETS)).batch(1).repeat().take(90)
    plain, tuned = (
        orbitlite.Evaluator(
            model,
            keras_3.losses.MeanSquaredError(),
            data,
            metrics=[keras_3.metrics.MeanAbsoluteError()],
            plan=plan,
        )
        for plan in ("graph", "auto")
    )
    expected = pytest.approx(plain.evaluate(), rel=1e-5)
    assert (tuned.evaluate(), plan_lines(caplog)) == (expected, [])
    for _ in range(5):
        assert (tuned.evaluate(), tuned.steps_taken) == (expected, 90)
    assert [line.split(".")[0] for line in plan_lines(caplog)] == ["Plan for evaluation: xla_loop"]


@pytest.mark.parametrize(
    ("xla_secs", "layer", "logged"),
    [
        (0.5, tf.identity, "xla_step. A batch takes"),
        (2.0, tf.identity, "graph. A batch takes"),
        (0.5, lambda x: tf.strings.to_number(tf.strings.as_string(x)), "graph. xla_step does not"),
    ],
)
def test_a_long_prediction_keeps_the_faster_plan(monkeypatch, caplog, xla_secs, layer, logged):
    now, call = [0.0], calls.TunedCall.__call__

    def timed(tuned, batch):
        def clock():
            now[0] += 1.0 if tuned._plan == "graph" else xla_secs
            return now[0]

        monkeypatch.setattr(choice, "clock", clock)
        return call(tuned, batch)

    class Doubling(tf.Module):
        def __call__(self, x):
            return 2 * layer(x)

    monkeypatch.setattr(calls.TunedCall, "__call__", timed)
    caplog.set_level(logging.INFO, "absl")
    x = np.arange(801, dtype=np.float32)
    np.testing.assert_array_equal(orbitlite.predict(Doubling(), x, batch_size=2), 2 * x)
    (line,) = plan_lines(caplog)
    assert line.startswith(f"Plan for prediction: {logged}")


def test_a_named_plan_predicts_the_same(keras):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    compiled = orbitlite.predict(model, FEATURES, batch_size=64, plan="xla_step")
    np.testing.assert_allclose(compiled, model(FEATURES), atol=1e-5)
    with pytest.raises(ValueError, match="`plan` is 'xla_loop'"):
        orbitlite.predict(model, FEATURES, plan="xla_loop")


class Lengths(tf.Module):
    """Takes strings or ragged rows."""

    def __init__(self):
        self.scale = tf.Variable([1.0, 2.0])

    def __call__(self, x):
        lengths = tf.strings.length(x) if x.dtype == tf.string else x.row_lengths()
        return tf.cast(lengths, tf.float32)[:, None] * self.scale


def on_the_host(y_true, y_pred):
    labels = tf.numpy_function(np.abs, [y_true], tf.float32)
    return (tf.reshape(labels, tf.shape(y_pred)) - y_pred) ** 2


def through_strings(y_true, y_pred):
    return (tf.strings.to_number(tf.strings.as_string(y_true)) - y_pred) ** 2


@pytest.mark.parametrize(
    ("inputs", "loss", "reason"),
    [
        (lambda: ["a", "bc"], None, "hold strings"),
        (lambda: tf.ragged.constant([[1], [2, 3]]), None, "ragged"),
        (None, on_the_host, "PyFunc"),
        (None, through_strings, "does not compile"),
    ],
)
def test_a_step_or_input_that_xla_cannot_compile_stays_on_the_graph_plan(
    speeds, caplog, inputs, loss, reason
):
    def trainer(plan):
        batch = (inputs() if inputs else FEATURES[:2], TARGETS[:2])
        data = tf.data.Dataset.from_tensors(batch).repeat()
        return trainer_for(Lengths() if inputs else dense(), data, plan, loss)

    tuned = trainer("auto")
    tuned.train(19)
    assert (tuned.plan, tuned.global_step.numpy(), reason in caplog.text) == ("graph", 19, True)
    with pytest.raises(ValueError, match="`plan` is 'xla_loop', but XLA cannot.*Use 'graph'"):
        trainer("xla_loop").train(1)


@pytest.mark.parametrize(
    ("optimizer", "plan"),
    [(keras_3.optimizers.Adam, "graph"), (keras_3.optimizers.Adamax, "xla_step")],
)
def test_a_large_model_on_a_cpu_tries_xla_only_for_keras_own_update(
    speeds, monkeypatch, optimizer, plan
):
    monkeypatch.setattr(tuner, "_LARGE_BYTES", 10)
    trainer = orbitlite.Trainer(dense(), optimizer(), keras_3.losses.Huber(), endless())
    trainer.expect_steps(10_000)
    trainer.train(17)
    assert trainer.plan == plan


def test_a_seeded_random_op_keeps_its_stream(speeds, caplog):
    @tf.function  # Outside one, the op would draw from the run's seed, under XLA too.
    def noisy(y_true, y_pred):
        return (y_true + tf.random.normal([], seed=1) - y_pred) ** 2

    trainer = trainer_for(dense(), endless(), loss=noisy)
    trainer.train(17)
    assert (trainer.plan, "XLA would ignore the seed" in caplog.text) == ("graph", True)


def test_batches_of_ever_new_shapes_are_not_compiled(speeds, caplog):
    data = tf.data.Dataset.range(1, 40).map(lambda n: (tf.ones([n, 3]), tf.ones([n, 2])))
    trainer = trainer_for(dense(), data)
    trainer.train(28)
    assert (trainer.plan, "12 batches have 12 shapes" in caplog.text) == ("graph", True)


def test_numbers_of_rows_that_begin_to_vary_end_the_compiling(speeds):
    rows = tf.data.Dataset.range(100).map(lambda n: tf.maximum(n - 18, 1))
    trainer = trainer_for(dense(), rows.map(lambda n: (tf.ones([n, 3]), tf.ones([n, 2]))))
    assert [trainer.train(18) and trainer.plan for _ in range(3)] == [*["xla_loop"] * 2, "graph"]


@pytest.mark.thorough
def test_lengths_that_begin_to_vary_end_the_compiling_also_after_a_resume(speeds, tmp_path):
    def new():
        lengths = tf.data.Dataset.range(100).map(lambda n: tf.maximum(n - 36, 1))
        data = lengths.map(lambda n: (tf.ones([2, n, 3]), tf.ones([2, n, 2])))
        return trainer_for(dense(), data)

    first, resumed = new(), new()
    first.train(50)
    assert first.plan == "xla_step"
    with orbitlite.CheckpointManager(tmp_path, first) as manager:
        manager.save()
    orbitlite.CheckpointManager(tmp_path, resumed).restore_or_initialize()
    resumed.train(14)
    assert resumed.plan == "xla_step"
    resumed.train(1)
    assert resumed.plan == "graph"


def test_blocks_have_one_shape_for_loops_of_any_length():
    data = tf.data.Dataset.from_tensors((FEATURES, TARGETS)).repeat()
    feed = trainer_for(dense(), data).checkpointed_input()
    blocks = loops.Blocks(feed)
    taken = [blocks.take(feed.iterator, None, steps) for steps in (1, 7, 500)]
    assert [int(count) for _, count, _ in taken] == [1, 7, 128]
    assert {block[0][0].batch[0].shape[0] for block, _, _ in taken} == {128}


def test_blocks_keep_their_byte_budget():
    image = tf.zeros([1, 3 << 18])  # 3 MiB.
    trainer = trainer_for(dense(), tf.data.Dataset.from_tensors((image, TARGETS[:1])).repeat())
    feed = trainer.checkpointed_input()
    block, count, _ = loops.Blocks(feed).take(feed.iterator, None, 100)
    assert block[0][0].batch[0].shape[0] == count == 2


def test_an_xla_evaluator_sees_lora_weights_that_were_added_after_its_first_evaluation():
    model = dense(keras_3.Input((3,)))
    given = model, keras_3.losses.MeanSquaredError(), endless().take(1)
    evaluator = orbitlite.Evaluator(*given, plan="xla_step")
    evaluator.evaluate()
    model.layers[0].enable_lora(1)
    model.layers[0].lora_kernel_b.assign([[5.0, 5.0]])
    expected = orbitlite.Evaluator(*given).evaluate()["loss"]
    assert evaluator.evaluate()["loss"] == pytest.approx(expected, rel=1e-5)
