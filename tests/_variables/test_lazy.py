import concurrent.futures
import contextlib

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.dtensor import (
    LazyInitVariable,
    disable_init_variable_creator,
    lazy_init_scope,
    materialize,
)

TOO_EARLY = r"lazy variable `w:0` has no value yet.*materialize"
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


class Counting:
    """An initializer that counts its runs. Keras 3.15 gives no shape, so there it is traced too."""

    def __init__(self, device=None):
        self.calls, self.device = 0, device

    def __call__(self, shape=(2,), dtype=None):
        self.calls += tf.executing_eagerly()
        with tf.device(self.device):
            return tf.ones(shape) * 3


def lazy(initial_value=None, **kwargs):
    return LazyInitVariable(
        initial_value or Counting(), **{"shape": [2], "dtype": tf.float32, "name": "w", **kwargs}
    )


def build(keras, seed=0, scope=lazy_init_scope, initializer="glorot_uniform"):
    keras.utils.set_random_seed(seed)
    with scope():
        inputs = keras.Input((4,))
        x = keras.layers.Dense(6, kernel_initializer=initializer, name="up")(inputs)
        x = keras.layers.BatchNormalization(name="norm")(keras.layers.Dropout(0.5)(x))
        return keras.Model(inputs, keras.layers.Dense(2, name="down")(x))


def assert_same_weights(model, other):
    for mine, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(mine, theirs)


def test_a_lazy_variable_has_a_name_shape_and_dtype_but_no_value():
    initializer = Counting()
    variable = lazy(initializer, trainable=False)
    assert isinstance(variable, tf.Variable)
    assert (variable.name, variable.shape, variable.dtype) == ("w:0", [2], tf.float32)
    assert "empty" in repr(variable)
    assert not (variable.trainable or variable.is_initialized() or initializer.calls)


def test_shape_and_dtype_are_learnt_from_the_initializer_without_using_up_its_randomness():
    def draw():
        return tf.random.uniform([2, 3], dtype=tf.float64)

    tf.random.set_seed(1)
    expected = [draw(), draw()]
    tf.random.set_seed(1)
    module = tf.Module()
    with lazy_init_scope():
        module.z, module.a = tf.Variable(draw), tf.Variable(draw)
    assert (module.z.shape, module.z.dtype) == ([2, 3], tf.float64)
    assert not module.z.is_initialized()
    materialize(module)
    np.testing.assert_array_equal([module.z, module.a], expected)


@pytest.mark.parametrize("method", ["initialize", "create_and_initialize"])
class TestFilling:
    def test_a_callable_initializer_runs_once(self, method):
        initializer = Counting()
        variable = lazy(initializer)
        getattr(variable, method)()
        variable.assign_add([1.0, 2.0])
        getattr(variable, method)()
        assert (variable.numpy().tolist(), initializer.calls) == ([4, 5], 1)

    def test_a_tensor_becomes_the_initial_value(self, method):
        variable = LazyInitVariable(tf.constant([1, 2]))
        assert not variable.is_initialized()
        getattr(variable, method)()
        assert variable.numpy().tolist() == [1, 2]

    def test_a_deferred_restore_becomes_the_initial_value(self, method, tmp_path):
        path = tf.train.Checkpoint(w=tf.Variable([5.0, 6.0])).save(tmp_path / "ckpt")
        root = tf.train.Checkpoint()
        root.restore(path).expect_partial()
        restored = root._preload_simple_restoration("w")
        for initial_value in (restored, restored()):
            variable = lazy(initial_value)
            getattr(variable, method)()
            assert variable.numpy().tolist() == [5, 6]

    def test_only_create_and_initialize_moves_the_variable_to_its_values_device(self, method):
        variable = lazy(Counting("CPU:1"))
        getattr(variable, method)()
        assert variable.device.endswith("CPU:0" if method == "initialize" else "CPU:1")

    def test_a_filled_variable_behaves_as_an_ordinary_one(self, method, keras, tmp_path):
        module = tf.Module()
        module.w = lazy(Counting("CPU:1"), constraint=lambda w: tf.maximum(w, 1.0))
        getattr(module.w, method)()
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(module.w**2 * [1.0, 0.125])
        gradient = tape.gradient(loss, module.w)
        assert gradient.numpy().tolist() == [6, 0.75]
        assert module.w.constraint(module.w - gradient).numpy().tolist() == [1, 2.25]
        keras.optimizers.SGD(0.125).apply_gradients([(gradient * [1, 0], module.w)])

        module.double = tf.function(lambda: module.w * 2, input_signature=[], autograph=False)
        tf.saved_model.save(module, str(tmp_path))
        assert tf.saved_model.load(str(tmp_path)).double().numpy().tolist() == [4.5, 6]
        other = tf.Variable([0.0, 0.0])
        tf.train.Checkpoint(w=other).read(tf.train.Checkpoint(w=module.w).write(tmp_path / "c"))
        assert other.numpy().tolist() == [2.25, 3]

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [({"shape": [3]}, r"'w:0' has the shape \(2,\).*\(3,\)"), ({"dtype": "int32"}, "int32")],
    )
    def test_an_initializer_whose_result_does_not_fit_is_refused(self, method, arguments, message):
        with pytest.raises(ValueError, match=message):
            getattr(lazy(**arguments), method)()


@pytest.mark.parametrize(
    "read",
    [
        lambda v: v + 1,
        lambda v: v[0],
        lambda v: tf.gather(v, [0]),
        lambda v: v.gather_nd([[0]]),
        lambda v: v.assign_add([1.0, 1.0]),
        lambda v: v.scatter_update(tf.IndexedSlices(tf.ones([1]), tf.constant([0]))),
    ],
)
@pytest.mark.parametrize("run", [lambda f, **_: f, tf.function], ids=["eager", "graph"])
def test_reading_an_empty_variable_names_it_and_the_remedy(read, run):
    variable = lazy()
    function = run(lambda: tf.reduce_sum(read(variable)), autograph=False)
    with pytest.raises(tf.errors.OpError, match=TOO_EARLY):
        function()
    variable.initialize()
    assert function() >= 3


@pytest.mark.parametrize(
    "operation",
    [
        tf.reduce_sum,
        tf.square,
        tf.nn.softmax,
        tf.argmax,
        lambda v: tf.stack([v, v]),
        lambda v: tf.concat([v, v], 0),
        lambda v: tf.add_n([v, v]),
        lambda v: tf.reshape(v, [-1]),
        lambda v: tf.cast(v, tf.float64),
        lambda v: tf.maximum(0.0, v),
        tf.function(lambda v: v * 2, autograph=False),
    ],
)
def test_no_operation_takes_an_empty_variable_for_an_empty_tensor(operation):
    variable = lazy()
    with pytest.raises(tf.errors.OpError, match=TOO_EARLY):
        operation(variable)
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=[1.0, 2.0])  # As a restore does.
    np.testing.assert_array_equal(operation(variable), operation(tf.Variable([1.0, 2.0])))


def test_saving_an_empty_variable_raises(tmp_path):
    with pytest.raises(tf.errors.FailedPreconditionError, match=TOO_EARLY):
        tf.train.Checkpoint(w=lazy()).save(tmp_path / "ckpt")


def test_a_value_assigned_in_a_graph_fills_a_lazy_variable():
    initializer = Counting()
    variable = lazy(initializer)
    tf.function(lambda: variable.assign([7.0, 8.0]))()
    variable.initialize()
    assert (variable.numpy().tolist(), initializer.calls) == ([7, 8], 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"initial_value": None}, "`initial_value` of 'w' is missing"),
        ({"shape": [3]}, r"shape \(2,\), but `shape` is \(3,\)"),
        ({"dtype": tf.int32}, "the `dtype` int32"),
        ({"constraint": 3}, "`constraint` of 'w' is 3"),
        ({"caching_device": "CPU:0"}, "`caching_device` is 'CPU:0'"),
        ({"variable_def": "proto"}, "`variable_def` is 'proto'"),
        ({"colour": "red"}, "`colour` is 'red'"),
        ({"initial_value": lambda: tf.ones([2]).numpy()}, "Pass `shape` and `dtype`"),
    ],
)
def test_bad_arguments_of_a_lazy_variable_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        LazyInitVariable(**{"initial_value": tf.ones([2]), "name": "w", **arguments})


def test_a_symbolic_initial_value_is_refused():
    with pytest.raises(ValueError, match="from inside a `tf.function`"):
        tf.function(lambda x: LazyInitVariable(x + 1))(tf.ones([2]))


def makes_lazy():
    return isinstance(tf.Variable(1.0), LazyInitVariable)


def test_lazy_scopes_nest_and_survive_exceptions():
    with lazy_init_scope():
        with contextlib.suppress(KeyError), disable_init_variable_creator():
            with contextlib.suppress(KeyError), lazy_init_scope():
                assert makes_lazy()
                raise KeyError
            with disable_init_variable_creator():
                assert not makes_lazy()
            assert not makes_lazy()
            raise KeyError
        assert makes_lazy()
    assert not makes_lazy()


def test_a_lazy_scope_holds_for_its_thread_alone():
    def in_own_scope():
        with lazy_init_scope():
            return makes_lazy()

    with concurrent.futures.ThreadPoolExecutor(1) as thread, lazy_init_scope():
        assert not thread.submit(makes_lazy).result()
        with disable_init_variable_creator():
            assert thread.submit(in_own_scope).result()
            assert not makes_lazy()


def test_a_model_traces_while_empty_and_gets_the_weights_of_an_ordinary_one(keras):
    ordinary, model = build(keras, scope=contextlib.nullcontext), build(keras)
    traced = tf.function(model).get_concrete_function(tf.TensorSpec([3, 4]))
    assert traced.structured_outputs.shape == [3, 2]
    with pytest.raises(tf.errors.OpError, match="kernel:0` has no value yet"):
        model(X)
    materialize(model)
    assert_same_weights(model, ordinary)
    np.testing.assert_allclose(traced(tf.constant(X)), ordinary(X), rtol=1e-6)
    assert model(X, training=True).shape == [3, 2]  # Dropout's seed has its value too.


@pytest.mark.parametrize("how", ["tf", "set_weights", "load_weights"])
def test_restoring_runs_no_initializer(keras, how, tmp_path):
    saved, initializer = build(keras, seed=1, scope=contextlib.nullcontext), Counting()
    model = build(keras, initializer=initializer)
    if how == "tf":
        path = tf.train.Checkpoint(model=saved).save(tmp_path / "ckpt")
        tf.train.Checkpoint(model=model).restore(path).assert_consumed()
    elif how == "set_weights":
        model.set_weights(saved.get_weights())
    else:
        saved.save_weights(path := str(tmp_path / "saved.weights.h5"))
        model.load_weights(path)
    materialize(model)
    assert initializer.calls == 0
    assert_same_weights(model, saved)
    assert model(X, training=True).shape == [3, 2]


@pytest.mark.parametrize("lazy_first", [True, False])
def test_a_lazy_scope_nests_with_a_mirrored_scope_in_either_order(keras, lazy_first):
    strategy = orbitlite.distribute.get_strategy("mirrored", num_cpus=2)

    @contextlib.contextmanager
    def both():
        outer, inner = (lazy_init_scope, strategy.scope)[:: 1 if lazy_first else -1]
        with outer(), inner():
            yield

    ordinary, model = build(keras, scope=contextlib.nullcontext), build(keras, scope=both)
    kernel = orbitlite._compat.variables.backing_variable(model.get_layer("up").kernel)
    assert [bool(copy.is_initialized()) for copy in kernel.values] == [False, False]
    materialize(model)
    assert [copy.device[-5:] for copy in kernel.values] == ["CPU:0", "CPU:1"]
    np.testing.assert_array_equal(kernel.values[1], ordinary.get_weights()[0])
    np.testing.assert_allclose(orbitlite.predict(model, X, strategy=strategy), ordinary(X), 1e-6)


def test_a_lazy_model_works_under_mixed_precision(keras):
    def dense():
        keras.utils.set_random_seed(0)
        layer = keras.layers.Dense(2, dtype="mixed_bfloat16")
        layer.build((None, 4))
        return layer

    with lazy_init_scope():
        layer = dense()
    materialize(layer)
    assert_same_weights(layer, dense())
