"""A pass that is added to the list reaches every kind of step, and the CPU pass keeps results."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._graph import graphs, passes, rewriting
from orbitlite._graph.passes.interface import Pass

X = np.random.default_rng(0).normal(size=[4, 3, 2]).astype("float32")
DATA = X, np.zeros_like(X)


class SinToCosByOp(Pass):
    def rewrite_op(self, op, context):
        return tf.cos(op.inputs[0]) if op.type == "Sin" else None


class SinToCosByGraph(Pass):
    def rewrite_graph(self, graph, context):
        for op in graph.get_operations():
            if op.type == "Sin":
                graphs.replace_uses(op.outputs[0], tf.cos(op.inputs[0]))


class Model(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.dense = keras.layers.EinsumDense("abc,cd->abd", (3, 2), kernel_initializer="identity")
        self.dense.build(X.shape)
        self.built = True
        self.compile("sgd", "mse", jit_compile=False)

    def call(self, x):
        return self.function(self.dense(x))


class OwnSteps(Model):
    def train_step(self, data):
        return super().train_step(data)

    def test_step(self, data):
        return super().test_step(data)


class OwnStepTrainer(orbitlite.Trainer):
    def step(self, batch):
        return {"loss": self.minimize(lambda: self.model(batch[0]) ** 2, *self.to_train())}

    def to_train(self):
        return self.optimizer, self.model.trainable_variables


def parts(model):
    loss = keras.losses.MeanSquaredError()
    return model, model.optimizer, loss, tf.data.Dataset.from_tensors(DATA)


def fit(model, **options):
    options = orbitlite.TrainerOptions(**options)
    history = orbitlite.fit(model, *DATA, 2, shuffle=False, options=options, verbose=0).history
    return history["loss"][0]


# Each takes the model's last function, and returns the mean square of the model's outputs.
RUNS = {
    "training": lambda f: orbitlite.Trainer(*parts(Model(f))).train(1)["loss"],
    "Trainer.step": lambda f: OwnStepTrainer(*parts(Model(f))).train(1)["loss"],
    "evaluation": lambda f: orbitlite.Evaluator(Model(f), *parts(Model(f))[2:]).evaluate()["loss"],
    "predict": lambda f: np.mean(orbitlite.predict(Model(f), X) ** 2),
    "train_step": lambda f: fit(OwnSteps(f), accumulation_steps=2),
    "test_step": lambda f: orbitlite.evaluate(OwnSteps(f), *DATA, verbose=0),
}


def sin_in_a_loop(x):
    return tf.while_loop(lambda i, _: i < 1, lambda i, x: (i + 1, tf.sin(x)), (0, x))[1]


@pytest.fixture(params=[SinToCosByOp, SinToCosByGraph])
def added_pass(request):
    passes.PASSES.append(request.param())
    yield
    passes.PASSES.pop()


@pytest.mark.parametrize("run", RUNS)
def test_an_added_pass_acts_in_every_kind_of_step(added_pass, run):
    assert RUNS[run](tf.sin) == pytest.approx(np.mean(np.cos(X) ** 2), rel=1e-5)


@pytest.mark.parametrize("inside", ["loop", "function"])
def test_an_added_pass_acts_inside_a_loop_or_a_function_and_on_its_gradient(added_pass, inside):
    model = Model(sin_in_a_loop if inside == "loop" else tf.function(lambda x: tf.sin(x)))
    reference = Model(tf.cos)
    results = [orbitlite.Trainer(*parts(one)).train(1)["loss"] for one in (model, reference)]
    assert results[0] == pytest.approx(results[1])
    np.testing.assert_allclose(model.get_weights()[0], reference.get_weights()[0], atol=1e-6)


def test_passes_stop_at_the_end_of_their_scope(added_pass):
    @tf.function(autograph=False)
    def twice(x):
        with rewriting.scope():
            inside = tf.identity(tf.sin(x))
        return inside, tf.sin(x), sin_in_a_loop(x)

    assert [float(value) for value in twice(tf.constant(0.0))] == [1, 0, 0]


@pytest.mark.parametrize("run", RUNS)
def test_the_cpu_pass_acts_in_every_kind_of_step_and_keeps_the_result(run, monkeypatch):
    products = []

    def noting(x):
        if tf.is_symbolic_tensor(x):
            products[:] = [op.type for op in graphs.ancestors(x) if "MatMul" in op.type]
        return tf.tanh(x)

    result = RUNS[run](noting)
    assert products == ["MatMul"]
    monkeypatch.setattr(rewriting, "PASSES", [])
    assert result == pytest.approx(RUNS[run](noting), rel=1e-5)
    assert products == ["BatchMatMulV2"]


@pytest.mark.parametrize("plan", ["graph", "xla_step"])
def test_the_cpu_pass_keeps_the_update_of_a_train_step_with_a_gradient_penalty(plan, monkeypatch):
    class Critic(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(data[0])
                    score = self(data[0])
                loss = tf.reduce_sum(inner.gradient(score, data[0]) ** 2)
            self.optimizer.apply(outer.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    def trained():
        keras.utils.set_random_seed(0)
        layers = [
            keras.layers.Conv1D(3, 2, activation="tanh"),
            keras.layers.EinsumDense("abc,cd->abd", (2, 2), "tanh"),
        ]
        model = Critic([keras.Input(X.shape[1:]), *layers])
        model.compile("sgd")
        fit(model, plan=plan)
        return np.hstack([np.ravel(weight) for weight in model.get_weights()])

    weights = trained()
    monkeypatch.setattr(rewriting, "PASSES", [])
    np.testing.assert_allclose(weights, trained(), atol=1e-6)
