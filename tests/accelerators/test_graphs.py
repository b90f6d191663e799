"""What can be seen of GPUs and TPUs without one: the graphs that their strategies trace."""

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._base.runtime import graph_function
from orbitlite._engine.plans import loops
from tests.accelerators import inspection, stand_ins

TOKENS = np.arange(26, dtype=np.int32).reshape(13, 2) % 6
TARGETS = np.ones((13, 2), np.float32)


def runners(keras, strategy, plan, *, synchronized=False, optimizer="Adam", **options):
    """Returns a Trainer and an Evaluator, with an embedding, a metric and a short last batch."""
    layers = keras.layers
    with strategy.scope():
        table = [keras.Input((2,), dtype="int32"), layers.Embedding(6, 3), layers.Flatten()]
        hidden = [layers.BatchNormalization(synchronized=synchronized), layers.Dropout(0.1)]
        model = keras.Sequential([*table, *hidden, layers.Dense(2)])
        optimizer = getattr(keras.optimizers, optimizer)()
    given = keras.losses.MeanSquaredError(), orbitlite.data.ArraySource((TOKENS, TARGETS), 4)
    shared = {"strategy": strategy, "metrics": [keras.metrics.MeanAbsoluteError()]}
    options = orbitlite.TrainerOptions(plan=plan, **options)
    trainer = orbitlite.Trainer(model, optimizer, *given, options=options, **shared)
    trainer.describe_plan()
    return trainer, orbitlite.Evaluator(model, *given, plan=plan, **shared)


def step_of(runner):
    """Traces one step on all replicas, with their shards as the arguments."""
    program = runner._loop._program
    feed, step = (
        program.feed,
        program.plain_step if runner._loop.plan == "graph" else program.xla_step,
    )
    cut = graph_function(lambda iterator: feed.shards(feed.pull(iterator), has_data=False))
    shards = cut.get_concrete_function(tf.data.IteratorSpec(feed.element_spec)).structured_outputs
    run = graph_function(lambda shards: program.placement.run(step, shards))
    return run.get_concrete_function(tf.nest.map_structure(tf.type_spec_from_value, shards))


def loop_of(runner):
    plan = runner._loop._plan
    return plan._traced if isinstance(plan, loops.BlockLoop) else plan.traced


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("devices", "plan", "settings"),
    [
        (stand_ins.tpu, "xla_loop", {"synchronized": True}),
        thorough(stand_ins.tpu, "graph", {}),
        thorough(stand_ins.tpu, "xla_step", {"synchronized": True, "accumulation_steps": 2}),
        thorough(stand_ins.gpus, "xla_step", {"synchronized": True}),
        thorough(stand_ins.gpus, "xla_step", {"synchronized": True, "accumulation_steps": 2}),
        thorough(stand_ins.gpus, "graph", {"synchronized": True}),
    ],
)
def test_no_replica_can_pass_over_a_collective(keras, devices, plan, settings):
    trainer, evaluator = runners(keras, devices(), plan, **settings)
    in_training = inspection.collectives(step_of(trainer))
    assert in_training
    visits = in_training + inspection.collectives(step_of(evaluator))
    assert [visit.node.name for visit in visits if visit.is_conditional] == []


@pytest.mark.costly
@pytest.mark.parametrize(
    ("plan", "settings"),
    [
        ("xla_loop", {"clip_norm": 1.0}),
        thorough("xla_loop", {"synchronized": True, "accumulation_steps": 2}),
        thorough("xla_step", {"optimizer": "Adagrad"}),
        thorough("xla_loop", {"optimizer": "Adamax"}),
        thorough("xla_loop", {"memory_limit": "1GiB", "recompute": "auto"}),
        thorough("graph", {"lazy_rows": True, "ema_decay": 0.9}),
    ],
)
def test_a_tpu_gets_static_shapes(keras, plan, settings):
    for runner in runners(keras, stand_ins.tpu(), plan, **settings):
        assert inspection.dynamic_shapes(loop_of(runner)) == []


@pytest.mark.parametrize(
    ("layer", "culprit"),
    [
        (lambda layers: layers.BatchNormalization(), "the statistics of '.*batch_normalization"),
        thorough(lambda layers: layers.ActivityRegularization(l2=1.0), "a scalar loss"),
    ],
    ids=["BatchNorm", "add_loss"],
)
def test_a_tpu_stops_before_padding_reaches_a_result(layer, culprit):
    strategy, layers = stand_ins.tpu(), keras_3.layers
    with strategy.scope():
        model = keras_3.Sequential([keras_3.Input((2,)), layers.Dense(2), layer(layers)])
        optimizer = keras_3.optimizers.SGD()
    data = orbitlite.data.ArraySource((TOKENS.astype(np.float32), TARGETS), 4)
    trainer = orbitlite.Trainer(model, optimizer, keras_3.losses.Huber(), data, strategy=strategy)
    with pytest.raises(ValueError, match=f"{culprit}.*`drop_remainder=True`"):
        trainer.train(1)


def test_inspection_finds_conditional_collectives_and_dynamic_shapes():
    def on_core(x):
        total = tf.distribute.get_replica_context().all_reduce("sum", x)
        tf.cond(total[0] > 0, lambda: tf.compat.v1.tpu.cross_replica_sum(x, name="safe"), lambda: x)
        tf.cond(x[0] > 0, lambda: tf.compat.v1.tpu.cross_replica_sum(x, name="stuck"), lambda: x)
        return tf.size(tf.where(x > 0)) + tf.size(x[: tf.argmax(x)]) + tf.size(x[: tf.size(x) - 1])

    run = graph_function(lambda x: stand_ins.tpu().run(on_core, [x]))
    traced = run.get_concrete_function(tf.TensorSpec([3]))
    found = [visit.node.name for visit in inspection.collectives(traced) if visit.is_conditional]
    assert [name.rpartition("/")[2] for name in found] == ["stuck"]
    assert [name.split()[0] for name in inspection.dynamic_shapes(traced)] == [
        "StridedSlice",
        "Where",
    ]


@pytest.mark.parametrize(("plan", "window"), [("graph", 1), thorough("xla_step", 2)])
def test_a_batch_goes_to_a_gpu_once(plan, window):
    """An optional's kernels prefer the CPU, and a loop's variables the GPU."""
    trainer, _ = runners(keras_3, stand_ins.gpus(), plan, accumulation_steps=window)
    traced = loop_of(trainer)
    loop = [op for op in traced.graph.get_operations() if op.type == "While"][-1]
    assert tf.variant not in loop.get_attr("T")
    assert inspection.devices_of_optionals(traced) == {"/device:CPU:0"}


@pytest.mark.thorough
def test_a_block_of_batches_is_stacked_on_the_cpu():
    trainer, _ = runners(keras_3, stand_ins.gpus(), "graph")
    ops = loops.Blocks(trainer.checkpointed_input())._take.graph.get_operations()
    assert {op.device for op in ops if op.type.endswith("While")} == {"/device:CPU:0"}
