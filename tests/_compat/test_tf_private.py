"""Pins what is relied on of each private name, so that a new TensorFlow fails here first."""

import pytest
import tensorflow as tf
from tensorflow.dtensor.python import api as dtensor_api
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce

from orbitlite._compat import tf_private
from orbitlite._variables import lazy
from orbitlite.dtensor._variables import MeshVariable
from orbitlite.state import _private, _stand_in


def test_every_name_in_tf_private_has_a_test():
    tests = " ".join(name for name in globals() if name.startswith("test_")).replace("_", "")
    own = [
        n for n, v in vars(tf_private).items() if getattr(v, "__module__", "").endswith("_private")
    ]
    names = [*own, *tf_private.__all__]
    assert [name for name in names if name.lower().replace("_", "") not in tests] == []


def test_finding_custom_gradients_and_its_noting_see_only_the_users_eagerly_and_traced():
    @tf.custom_gradient
    def doubled(x):
        return tf.nn.silu(x), lambda upstream: 2 * upstream

    with tf_private.finding_custom_gradients() as names:
        doubled(tf.constant(1.0))
        tf.function(doubled, autograph=False).get_concrete_function(tf.TensorSpec([]))
    doubled(tf.constant(1.0))
    assert names == ["doubled", "doubled"]


def test_resource_variable_is_what_tf_variable_makes_but_passes_creators_by():
    assert type(tf.Variable(1.0)) is tf_private.ResourceVariable
    with tf.variable_creator_scope(lambda *_, **__: "intercepted"):
        assert tf_private.ResourceVariable(2.0).numpy() == 2


def test_uninitialized_variable_has_the_attributes_of_any_other_and_no_value():
    variable = tf_private.UninitializedVariable(shape=[2], dtype=tf.float32)
    assert set(vars(variable)) == set(vars(tf.Variable([1.0, 2.0])))
    assert not variable.is_initialized()
    assert variable.assign([1.0, 2.0]).numpy().tolist() == [1, 2]


def test_deferred_tensor_is_how_a_variable_saves():
    (saved,) = tf.Variable(3.0)._serialize_to_tensors().values()
    assert isinstance(saved, tf_private.DeferredTensor)
    assert tf_private.DeferredTensor(lambda: saved.tensor, tf.float32, "CPU:0").tensor.numpy() == 3


def test_last_variable_creator_runs_after_an_outer_scope():
    def outer(next_creator, **kwargs):
        return ["outer", next_creator(**kwargs)]

    with tf.variable_creator_scope(outer), tf_private.last_variable_creator(lambda _, **k: "last"):
        assert tf.Variable(1.0) == ["outer", "last"]


def test_dtensor_has_started_once_its_device_is_asked_for(monkeypatch):
    # A real device would clash with the strategies of other tests.
    monkeypatch.setattr(dtensor_api, "_dtensor_singleton", None)
    monkeypatch.setattr(dtensor_api.dtensor_device, "DTensorDevice", lambda **_: object())
    assert not tf_private.dtensor_has_started()
    dtensor_api._dtensor_device()
    assert tf_private.dtensor_has_started()


def test_is_in_xla_only_while_tracing_for_it():
    def traced(jit_compile):
        function = tf.function(lambda: tf.constant(tf_private.is_in_xla()), jit_compile=jit_compile)
        return bool(function())

    assert [tf_private.is_in_xla(), traced(False), traced(True)] == [False, False, True]


def test_optimization_barrier_keeps_value_and_shape():
    barrier = tf.function(tf_private.optimization_barrier, jit_compile=True, autograph=False)
    assert barrier(tf.constant([1.0, 2.0])).numpy().tolist() == [1, 2]
    assert barrier.get_concrete_function(tf.TensorSpec([2])).output_shapes == [2]


def test_variable_creators_lists_the_innermost_last():
    with tf.variable_creator_scope(min), tf.variable_creator_scope(max):
        assert tf_private.variable_creators() == [min, max]


def test_watch_on_tapes_watches_without_a_read():
    variable = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        tf_private.watch_on_tapes(variable)
    assert tape.watched_variables()[0] is variable


def test_traced_function_is_asking_before_it_runs():
    answers = []

    class Asked(tf_private.ResourceVariable):
        @property
        def trainable(self):
            answers.append(tf_private.traced_function_is_asking())
            return False

    variable = Asked(1.0)
    function = tf.function(lambda: variable + 1, autograph=False).get_concrete_function()
    answers.clear()
    assert not variable.trainable
    with tf.GradientTape():
        function()
    assert answers == [False, True]


def test_evaluated_gives_a_value_in_the_middle_of_a_trace():
    values = []
    tf.function(lambda: values.append(tf_private.evaluated(tf.range(3) * 2)), autograph=False)()
    assert values[0].numpy().tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    ("ours", "theirs", "own_names"),
    [
        (lazy.LazyInitVariable, tf_private.ResourceVariable, {"_checked", "_handle"}),
        (
            MeshVariable,
            tf.experimental.dtensor.DVariable,
            {"_as_operand", "_by_row", "_ensure_initialized", "_save_as_bf16"},
        ),
        (_stand_in.StandIn, tf_private.ResourceVariable, {"_converted", "_refuse", "_write"}),
        (_private.TrackableContainer, _private.Trackable, {"_named_items", "_restore_late_items"}),
    ],
)
def test_every_private_override_still_overrides_something(ours, theirs, own_names):
    private = {name for name in vars(ours) if name[0] == "_" and name[1] != "_"}
    assert {name for name in private if not hasattr(theirs, name)} == own_names


def test_is_watched_and_with_gradients_work_on_the_handles_of_variables():
    trained, frozen = tf.Variable(1.0), tf.Variable(1.0, trainable=False)
    with tf.GradientTape() as tape:
        tape.watch(trained)
        assert [tf_private.is_watched(v.handle) for v in (trained, frozen)] == [True, False]
        value = 2 * tf_private.with_gradients(trained * 7, [trained.handle], lambda g: [3 * g])
    assert (value.numpy(), tape.gradient(value, trained).numpy()) == (14, 6)


def test_gather_alike_is_one_collective_on_each_replica():
    """It is only traced. test_workers.py runs it, in processes that have no other group."""
    devices, options = ["CPU:0", "CPU:1"], tf.distribute.experimental.CommunicationOptions()
    strategy = tf.distribute.MirroredStrategy(devices, CollectiveAllReduce(devices, 2, options))

    def gather():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf_private.gather_alike(tf.fill([2], tf.cast(replica, tf.float32)))

    graph = tf.function(lambda: strategy.run(gather)).get_concrete_function().graph
    gathers = [op for op in graph.get_operations() if op.type.startswith("Collective")]
    assert [(op.type, op.device[-5:]) for op in gathers] == [
        ("CollectiveGatherV2", d) for d in devices
    ]


def test_pipeline_stages_leave_out_options():
    data = tf.data.Dataset.range(3)
    plain, with_options, cached = (
        tf_private.pipeline_stages(iter(one))
        for one in (data, data.with_options(tf.data.Options()), data.cache())
    )
    assert plain == with_options < cached


def test_keeping_default_writer_ends_what_a_failed_flush_would_leave(tmp_path, monkeypatch):
    def flush():
        raise tf.errors.OutOfRangeError(None, None, "full")

    monkeypatch.setattr(writer := tf.summary.create_file_writer(str(tmp_path)), "flush", flush)
    with (
        pytest.raises(tf.errors.OutOfRangeError),
        tf_private.keeping_default_writer(),
        writer.as_default(),
    ):
        assert tf.summary.should_record_summaries()
    assert not tf.summary.should_record_summaries()
