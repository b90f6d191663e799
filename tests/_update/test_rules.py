"""The fused rule against Keras's own update: the same weights, and the same slots."""

import logging

import keras as keras_3
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import orbitlite
from orbitlite._placement.placement import placement_of
from orbitlite._update import rules
from orbitlite._update.exchange import Exchange
from orbitlite._update.rules import fused
from orbitlite._update.rules.base import UpdateRule
from tests.conformance import scenarios

ROWS = 7
OWN_SETTINGS = {
    "SGD": {"momentum": [0.0, 0.8], "nesterov": [False, True]},
    "Adagrad": {"initial_accumulator_value": [0.1, 0.5], "epsilon": [1e-7, 0.1]},
    "Adam": {"beta_1": [0.9, 0.5], "beta_2": [0.999, 0.6], "amsgrad": [False, True]},
    "AdamW": {"epsilon": [1e-7, 0.1], "amsgrad": [False, True]},
    "RMSprop": {"rho": [0.9, 0.5], "momentum": [0.0, 0.7], "centered": [False, True]},
    "Lion": {"beta_1": [0.9, 0.5], "beta_2": [0.99, 0.7]},
}
CLIPS = [{}, {"clipnorm": 0.7}, {"global_clipnorm": 0.9}, {"clipvalue": 0.4}]
AVERAGING = [{}, {"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": 2}]


def rule_for(optimizer, lazy_rows=False):
    placement = placement_of(None)
    settings = placement, {}, lazy_rows, Exchange(placement).extent_of
    return rules.rule_class_for(optimizer, placement)(optimizer, *settings)


class Problem:
    """A table, a kernel with a constraint, and a bias that is excluded from weight decay."""

    def __init__(self, keras, name, options, *, has_schedule=False):
        layer, random = keras.layers.Layer(), np.random.default_rng(0)
        self.variables = [
            layer.add_weight(name="table", shape=(ROWS, 2)),
            layer.add_weight(name="kernel", shape=(2, 3), constraint=keras.constraints.MaxNorm(1)),
            layer.add_weight(name="bias", shape=(3,)),
        ]
        for variable in self.variables:
            variable.assign(random.normal(size=tuple(variable.shape)).astype(np.float32))
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5) if has_schedule else 0.1
        own = {"jit_compile": False} if keras is not keras_3 else {}
        self.optimizer = getattr(keras.optimizers, name)(rate, **options, **own)
        self.optimizer.exclude_from_weight_decay(var_names=["bias"])
        self.optimizer.build(self.variables)

    def by_keras(self, gradients):
        self.optimizer.apply_gradients(zip(gradients, self.variables, strict=True))

    def by_rule(self, **options):
        rule = rule_for(self.optimizer, **options)
        assert rule.is_fused
        return lambda gradients: rule.apply(gradients, self.variables)

    def state(self):
        slots = self.optimizer.variables
        if type(self.optimizer).__name__ == "SGD" and not self.optimizer.momentum:
            slots = [slot for slot in slots if "m/" not in slot.name]  # tf_keras never reads it.
        return [variable.numpy() for variable in (*self.variables, *slots)]


def gradients_for(seed, rows):
    """Returns one for each variable. That of the table is dense if `rows` is None."""
    random = np.random.default_rng(seed)
    shapes = [(ROWS if rows is None else len(rows), 2), (2, 3), (3,)]
    table, *others = (tf.constant(random.normal(size=shape), tf.float32) for shape in shapes)
    if rows is not None:
        table = tf.IndexedSlices(table, tf.constant(rows), tf.constant([ROWS, 2]))
    return [table, *others]


def assert_same(ours, theirs):
    for actual, wanted in zip(ours.state(), theirs.state(), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize("name", OWN_SETTINGS)
@settings(max_examples=20)
@given(data=st.data())
@pytest.mark.sampled
def test_the_fused_rule_gives_the_numbers_of_keras(keras, name, data):
    def draw(values):
        return data.draw(st.sampled_from(values))

    options = {setting: draw(values) for setting, values in OWN_SETTINGS[name].items()}
    options |= draw(CLIPS) | draw(AVERAGING) | draw([{}, {"weight_decay": 0.3}])
    has_schedule, is_sparse = draw([False, True]), draw([True, False])
    ours, theirs = (Problem(keras, name, options, has_schedule=has_schedule) for _ in range(2))
    # With rows that repeat, Keras 3's centred RMSprop can index out of range.
    is_unique = keras is keras_3 and options.get("centered", False)
    some_rows = st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=6, unique=is_unique)
    apply = ours.by_rule()
    for step in range(3):
        gradients = gradients_for(step, data.draw(some_rows) if is_sparse else None)
        apply(gradients)
        theirs.by_keras(gradients)
    assert_same(ours, theirs)


@pytest.mark.parametrize("name", OWN_SETTINGS)
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.sampled
def test_the_fused_rule_equals_keras_when_compiled_alone_or_within_a_step(
    keras, name, jit_compile, monkeypatch
):
    monkeypatch.setattr(fused, "_COMPILED_FROM", 2 * ROWS)
    options = {setting: values[-1] for setting, values in OWN_SETTINGS[name].items()}
    ours, theirs = (Problem(keras, name, options) for _ in range(2))
    apply = tf.function(ours.by_rule(), autograph=False, jit_compile=jit_compile)
    for step, rows in enumerate([[6, 0, 6, 2], [1, 1, 1, 1]]):
        apply(gradients_for(step, rows))
        theirs.by_keras(gradients_for(step, rows))
    assert_same(ours, theirs)


@pytest.mark.parametrize("name", OWN_SETTINGS)
def test_lazy_rows_move_as_in_keras_and_other_rows_stay_unchanged(keras, name):
    options = {setting: values[-1] for setting, values in OWN_SETTINGS[name].items()}
    ours, theirs = (Problem(keras, name, {**options, "weight_decay": 0.3}) for _ in range(2))
    apply, used, idle = ours.by_rule(lazy_rows=True), [1, 4], [0, 2, 3, 5, 6]
    for step, rows in enumerate([[4, 0, 1, 2, 3], [1, 4, 4], [4, 1]]):
        before = ours.state()
        apply(gradients_for(step, rows))
        theirs.by_keras(gradients_for(step, rows))
    for actual, wanted, old in zip(ours.state(), theirs.state(), before, strict=True):
        is_table = actual.shape == (ROWS, 2)
        moved = used if is_table else ...
        np.testing.assert_allclose(actual[moved], wanted[moved], rtol=2e-4, atol=2e-6)
        if is_table:
            np.testing.assert_array_equal(actual[idle], old[idle])


def test_an_optimizer_without_a_formula_runs_the_keras_update_and_refuses_lazy_rows(keras):
    class Own(keras.optimizers.Adam):
        pass

    changing = keras.optimizers.Adam(beta_1=tf.Variable(0.5))
    for optimizer in (Own(), keras.optimizers.Adamax(), changing):
        assert not rule_for(optimizer).is_fused
        with pytest.raises(ValueError, match="`lazy_rows` is True.*runs Keras's own update"):
            rule_for(optimizer, lazy_rows=True)


@pytest.mark.parametrize(
    ("name", "lazy_rows", "lines"), [("Adam", False, 1), ("Adam", True, 0), ("Adagrad", False, 0)]
)
def test_the_fused_rule_logs_once_when_lazy_rows_would_help(
    monkeypatch, caplog, name, lazy_rows, lines
):
    monkeypatch.setattr(fused, "_LARGE_TABLES", 2 * ROWS)
    caplog.set_level(logging.INFO, "absl")
    problem = Problem(keras_3, name, {})
    del problem.variables[1]
    apply = problem.by_rule(lazy_rows=lazy_rows)
    for step in range(2):
        apply(gradients_for(step, [1])[::2])
    assert caplog.text.count("`lazy_rows=True`") == lines


@pytest.mark.parametrize("plan", ["graph", "eager"])
def test_the_nadam_of_tf_keras_which_counts_in_python_keeps_replicas_equal(strategy_of, plan):
    import tf_keras

    def weights(strategy):
        with strategy.scope():
            model, optimizer = scenarios.mlp(tf_keras), tf_keras.optimizers.Nadam(0.1)
        data = orbitlite.data.ArraySource((scenarios.FEATURES, scenarios.TARGETS), 8)
        parts = model, optimizer, tf_keras.losses.MeanSquaredError(), data
        options = orbitlite.TrainerOptions(plan=plan)
        orbitlite.Trainer(*parts, strategy=strategy, options=options).train(3)
        return scenarios.weights_of(strategy, model)

    np.testing.assert_allclose(weights(strategy_of(2)), weights(strategy_of(1)), atol=1e-6)


def test_an_optimizer_gets_the_first_listed_rule_that_supports_it(strategy_of, monkeypatch):
    class SignRule(UpdateRule):
        @staticmethod
        def supports(optimizer, placement):
            return type(optimizer).__name__ == "SGD"

        def apply(self, grads, variables):
            for gradient, variable in zip(grads, variables, strict=True):
                variable.assign_sub(self.optimizer.learning_rate * tf.sign(gradient))

    def kernel_after_one_step(kind):
        with strategy_of(2).scope():
            model, optimizer = keras_3.layers.Dense(1, None, False, "zeros"), kind(0.25)
        data = orbitlite.data.ArraySource((np.ones((2, 1), "f"), np.full((2, 1), 3, "f")), 2)
        loss = keras_3.losses.MeanSquaredError()
        orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy_of(2)).train(1)
        return model.kernel.numpy().item()

    monkeypatch.setattr(rules, "RULES", [SignRule, *rules.RULES])
    assert kernel_after_one_step(keras_3.optimizers.SGD) == 0.25  # The gradient is -6.
    assert kernel_after_one_step(type("Other", (keras_3.optimizers.SGD,), {})) == 1.5
