"""A scope must give what really assigning the values gives, and leave the variables alone."""

import concurrent.futures
import copy
import functools
import gc
import threading
import weakref

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from orbitlite.state import StatelessScope, get_stateless_scope, in_stateless_scope

START = np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
matrices = arrays(np.float32, (3, 3), elements=st.integers(1, 9).map(lambda n: n / 2))


def autocast_variable():
    layer = tf_keras.layers.Layer(dtype="mixed_float16")
    return layer.add_weight("w", (3, 3), initializer=tf_keras.initializers.Constant(START))


def mirrored_variable():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        return tf.Variable(START)


KINDS = {
    "plain": lambda: tf.Variable(START),
    "tf_keras": autocast_variable,
    "keras": lambda: keras_3.Variable(START),
    "mirrored": mirrored_variable,
}
READS = [
    "v + x", "x - v", "v * v", "2 / v", "v ** 2", "-v", "abs(v)", "v @ x", "x @ v", "v > x",
    "v % 2", "v[1]", "v[:, ::-1]", "tf.identity(v)", "tf.matmul(v, v)", "tf.reduce_sum(v, 0)",
    "tf.reshape(v, [-1])", "tf.transpose(v)", "tf.cast(v, tf.float64)", "tf.stack([v, x])",
    "tf.concat([v, v], 0)", "tf.add_n([v, x])", "tf.gather(v, [2, 0])", "tf.equal(v, x)",
    "tf.gather(v, [1], axis=1)", "tf.gather_nd(v, [[0, 1]])", "tf.nn.embedding_lookup(v, [1, 1])",
    "tf.einsum('ij,jk->ik', v, x)", "tf.where(x > 2, v, x)", "tf.nn.softmax(v)", "tf.shape(v)",
    "tf.convert_to_tensor([v, v])", "tf.raw_ops.Square(x=v)", "tf.linalg.global_norm([v])",
    "keras_3.ops.dot(v, x)", "tf.cond(x[0, 0] > 2, lambda: v * 2, lambda: v * 3)",
    "tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * v), (0, x))[1]",
]  # fmt: skip
NOT_ON_KERAS_3 = ["tf.stack([v, x])", "tf.convert_to_tensor([v, v])"]
WRITES = ["v.assign(x)", "v.assign_add(x)", "v.assign_sub(v * x / 8)"]
PARTIAL_WRITES = [
    "v[1:, 0].assign(x[0, 1:])",
    "v.scatter_update(tf.IndexedSlices(x[:2], [2, 0]))",
    "v.scatter_add(tf.IndexedSlices(1.0, [1]))",
    *(
        f"v.scatter_{op}(tf.IndexedSlices(x, [2, 0, 2]))"
        for op in ["add", "sub", "mul", "div", "min", "max"]
    ),
    *(
        f"v.scatter_nd_{op}([[0, 1], [2, 2]], x[0, 1:])"
        for op in ["update", "add", "sub", "min", "max"]
    ),
]


def evaluate(program, v, x):
    results = []
    for line in program:
        result = eval(line, {"v": v, "x": x, "tf": tf, "keras_3": keras_3})
        results.append(result if line in READS else tf.convert_to_tensor(v))
    return [*results, tf.convert_to_tensor(v)]


def scoped(program, variable, value, x):
    with StatelessScope([(variable, value)]) as scope:
        results = evaluate(program, variable, x)
    return [*results[:-1], scope.get_current_value(variable)]


def compare(run, program, variable, value, x):
    before = type(variable), set(vars(variable))
    ours = run(tf.constant(value), tf.constant(x))
    np.testing.assert_array_equal(variable.numpy(), START)
    assert (type(variable), set(vars(variable))) == before
    variable.assign(value)
    real = evaluate(program, variable, tf.constant(x))
    variable.assign(START)
    for line, mine, other in zip([*program, "the end"], ours, real, strict=True):
        np.testing.assert_allclose(mine, other, rtol=2e-5, atol=1e-6, err_msg=line, strict=True)


def lines_for(kind):
    """Leaves out what this kind of variable cannot do outside a scope either."""
    reads = [line for line in READS if kind != "keras" or line not in NOT_ON_KERAS_3]
    return reads, WRITES + (PARTIAL_WRITES if kind == "plain" else [])


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_op_in_a_stateless_scope_matches_a_real_variable(kind, mode):
    variable, (reads, writes) = KINDS[kind](), lines_for(kind)
    program = reads + writes
    run = functools.partial(scoped, program, variable)
    if mode != "eager":
        run = tf.function(run, jit_compile=mode == "xla", autograph=False)

    @settings(max_examples=3)
    @given(matrices, matrices)
    def check(value, x):
        compare(run, program, variable, value, x)

    check()


@pytest.mark.parametrize("kind", KINDS)
def test_random_programs_in_a_stateless_scope_match_real_variables(kind):
    variable, (reads, writes) = KINDS[kind](), lines_for(kind)
    line = st.sampled_from(reads) | st.sampled_from(writes)

    @settings(max_examples=12)
    @given(st.lists(line, max_size=6), matrices, matrices, st.booleans())
    def check(program, value, x, in_graph):
        run = functools.partial(scoped, program, variable)
        run = tf.function(run, autograph=False) if in_graph else run
        compare(run, program, variable, value, x)

    check()


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
@pytest.mark.parametrize("make", [tf.Variable, keras_3.Variable])
def test_gradients_flow_to_the_values_to_second_order(make, wrap):
    variable = make(10.0)

    def derivatives(value):
        with tf.GradientTape() as outer:
            outer.watch(value)
            with tf.GradientTape() as inner, StatelessScope([(variable, value)]):
                inner.watch(value)
                variable.assign(variable * variable)
                fourth_power = variable * variable
            first = inner.gradient(fourth_power, value)
        return first, outer.gradient(first, value)

    assert [float(d) for d in wrap(derivatives)(tf.constant(2.0))] == [32, 48]


@pytest.mark.parametrize("make", [tf.Variable, keras_3.Variable])
def test_the_gradient_for_a_mapped_variable_is_that_for_its_current_value(make):
    used, unused = make(10.0), tf.Variable([1.0, 1.0])
    with StatelessScope([(used, 3.0), (unused, [2.0, 2.0])]):
        with tf.GradientTape() as tape:
            square = used * used
        gradients = tape.gradient(square, [used, unused], unconnected_gradients="zero")
    assert [g.numpy().tolist() for g in gradients] == [6, [0, 0]]


def test_a_scope_reports_its_mapping_updates_and_losses():
    a, b, other = tf.Variable(1.0), keras_3.Variable(2.0), tf.Variable(np.float64(5))
    made = StatelessScope(iter([(a, b), (b, a)]))
    assert (in_stateless_scope(), get_stateless_scope(), made.collect_losses) == (
        False,
        None,
        False,
    )
    with pytest.raises(KeyError), made as scope:
        assert scope is made is get_stateless_scope() and in_stateless_scope()
        assert (float(a), int(a), np.asarray(a), b.numpy(), bool(a == 2)) == (2, 2, 2, 1, True)
        assert scope.get_current_value(other) is None
        scope.add_update((other, tf.constant(7)))
        scope.add_loss(0.5)
        assert other.numpy() == 7 and other.value().dtype == tf.float64
        assert a.ref().deref() is a
        with pytest.raises(RuntimeError, match="open already"), scope:
            pass
        raise KeyError
    assert scope.state_mapping == {id(a): 2, id(b): 1, id(other): 7}
    assert [(id(v), float(x)) for v, x in scope.updates] == [(id(other), 7)]
    assert ([v.numpy() for v in (a, b, other)], scope.losses) == ([1, 2, 5], [0.5])
    assert type(a) is type(other) is type(tf.Variable(0)) and not in_stateless_scope()


def test_bad_mappings_and_assignments_are_named():
    variable = tf.Variable([1.0, 2.0], name="w")
    for mapping, message in [
        ([("kernel", 1.0)], "'kernel' is no tf.Variable"),
        ([(variable, [1.0])], r"'w:0' has shape \(2,\), but .* shape \(1,\)"),
        ([(variable, None)], "None for 'w:0' is no tensor"),
        ([variable], "Pair them up"),
    ]:
        with pytest.raises(ValueError, match=message):
            StatelessScope(mapping)
    with StatelessScope([(variable, variable)]), pytest.raises(ValueError, match="has shape"):
        variable.assign_add(1.0)


@pytest.mark.parametrize("make", [tf.Variable, keras_3.Variable])
def test_an_inner_scope_sees_the_outer_one_and_does_not_change_it(make):
    a, b = make(1.0), make(2.0)
    with StatelessScope([(a, 10.0), (b, 20.0)]) as outer:
        with StatelessScope([(b, 200.0)]) as inner:
            assert (a.numpy(), b.numpy(), inner.get_current_value(a)) == (10, 200, 10)
            a.assign_add(b)
        assert (a.numpy(), b.numpy(), get_stateless_scope()) == (10, 20, outer)
    assert (inner.get_current_value(a), a.numpy()) == (210, 1)


def test_other_threads_see_the_real_variable_or_their_own_scope():
    variable, all_inside = tf.Variable(1.0), threading.Barrier(3, timeout=20)
    square = tf.function(lambda v: v * v, autograph=False)

    def own_scope(value):
        with StatelessScope([(variable, value)]):
            all_inside.wait()
            variable.assign_add(1.0)
            all_inside.wait()
            return float(variable)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = pool.map(own_scope, [10.0, 20.0], timeout=30)
        all_inside.wait()
        variable.assign_add(2.0)
        with tf.GradientTape() as tape:
            y = square(variable) + variable
        seen = in_stateless_scope(), float(y), float(tape.gradient(y, variable))
        all_inside.wait()
        assert (list(results), seen) == ([11, 21], (False, 12, 7))
    assert (float(variable), float(square(variable))) == (3, 9)


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial(tf.function, autograph=False)])
@pytest.mark.parametrize("traced_before", [True, False])
def test_a_function_called_inside_a_scope_is_refused_and_stays_right(wrap, traced_before):
    variable = tf.Variable(1.0, trainable=False, name="w")
    increment = tf.function(lambda: variable.assign_add(1.0), autograph=False)
    if traced_before:
        increment.get_concrete_function()

    def call_in_scope():
        with StatelessScope([(variable, 10.0)]):
            increment()

    with pytest.raises(RuntimeError, match="'w:0' was called inside a StatelessScope"):
        wrap(call_in_scope)()
    assert (float(variable), float(increment())) == (1, 2)


def test_assigning_in_graph_control_flow_is_refused():
    variable = tf.Variable(1.0)

    @tf.function
    def loop(steps):
        with StatelessScope([(variable, 10.0)]):
            for _ in tf.range(steps):
                variable.assign_add(1.0)

    with pytest.raises(RuntimeError, match="assigned to in a tf.cond, tf.while_loop"):
        loop(tf.constant(2))
    assert float(variable) == 1


def test_a_scope_inside_a_loop_body_carries_state_out():
    variable = tf.Variable(1.0)

    @tf.function
    def loop(value):
        for _ in tf.range(3):
            with StatelessScope([(variable, value)]) as scope:
                variable.assign_add(2.0)
            value = scope.get_current_value(variable)
        return value

    assert (float(loop(tf.constant(0.0))), float(variable)) == (6, 1)


def test_a_variable_that_was_mapped_can_be_freed():
    variable = tf.Variable(1.0)
    with StatelessScope([(variable, 2.0)]):
        variable.assign_add(1.0)
    references = weakref.ref(variable), weakref.ref(variable.handle)
    del variable
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_saving_or_copying_a_mapped_variable_is_refused(tmp_path):
    variable = tf.Variable(1.0)
    path = tf.train.Checkpoint(v=tf.Variable(5.0)).write(tmp_path / "saved")
    for use in [
        lambda: tf.train.Checkpoint(v=variable).write(tmp_path / "refused"),
        lambda: tf.train.Checkpoint(v=variable).read(path).expect_partial(),
        lambda: copy.deepcopy(variable),
        lambda: tf_keras.optimizers.legacy.SGD().apply_gradients([(tf.ones([]), variable)]),
    ]:
        with (
            StatelessScope([(variable, 2.0)]),
            pytest.raises(RuntimeError, match="needs its real storage"),
        ):
            use()
    assert float(variable) == 1


def test_a_mapped_random_generator_is_refused():
    generator = tf.random.Generator.from_seed(1)
    with (
        StatelessScope([(generator.state, generator.state)]),
        pytest.raises(RuntimeError, match="'StateVar:0' .* needs its real storage"),
    ):
        generator.normal([])
    assert generator.normal([]) == tf.random.Generator.from_seed(1).normal([])


def test_an_unmapped_variable_really_changes_unless_keras_3_reports_it():
    plain, reported = tf.Variable(1.0), keras_3.Variable(1.0)
    with StatelessScope() as scope:
        plain.assign_add(1.0)
        reported.assign_add(1.0)
        assert reported.numpy() == 2
    assert (plain.numpy(), reported.numpy(), scope.get_current_value(reported)) == (2, 1, 2)


def test_a_traced_function_that_only_assigns_escapes_the_scope():
    variable = tf.Variable(1.0)

    @tf.function
    def blind():
        variable.assign(5.0, read_value=False)

    blind.get_concrete_function()
    with StatelessScope([(variable, 10.0)]):
        blind()
    assert float(variable) == 5


def test_a_gradient_recomputed_after_the_scope_uses_the_real_variable():
    variable, x = tf.Variable(1.0, trainable=False), tf.constant(2.0)
    with tf.GradientTape(persistent=True) as tape, StatelessScope([(variable, 10.0)]):
        tape.watch(x)
        y = tf.recompute_grad(lambda x: x * variable)(x)
    with StatelessScope([(variable, 10.0)]):
        assert float(tape.gradient(y, x)) == 10
    assert float(tape.gradient(y, x)) == 1
