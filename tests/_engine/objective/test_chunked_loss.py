"""The loss in chunks gives the numbers of the whole one."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.losses import ChunkedCrossentropy
from tests._engine import small_models as small
from tests._engine.small_models import LABELS, ROUNDING, TOKENS, VOCABULARY, WEIGHTS
from tests._keras.models import masked_losses_as_in_keras


def metrics_of(keras):
    def is_sure(labels, logits):
        return tf.cast(tf.reduce_max(logits, axis=-1) > 2, tf.float32)

    top = keras.metrics.SparseTopKCategoricalAccuracy(3)
    entropy = keras.metrics.SparseCategoricalCrossentropy("entropy", from_logits=True)
    return [keras.metrics.SparseCategoricalAccuracy(), top, entropy, is_sure]


def with_a_borrowing_head(keras, vocabulary):
    """Its head has no weights. It gets a matrix as an argument, and the rest from closures."""

    class Head(keras.layers.Layer):
        def call(self, hidden, matrix):
            return tf.matmul(hidden, matrix, transpose_b=True) * scales[-1] + model.bias

    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.table, self.head = keras.layers.Embedding(vocabulary, 4), Head(name="head")
            self.bias = self.add_weight(name="bias", shape=(vocabulary,))
            self.log_scale = self.add_weight(name="log_scale", shape=(1,))

        def call(self, tokens):
            hidden = self.table(tokens)
            scales.append(tf.exp(self.log_scale))
            return self.head(hidden, tf.convert_to_tensor(self.table.embeddings))

    scales, model = [], Tied()
    model(tf.zeros([1, 6], tf.int32))
    return small.scenarios.seeded(model)


@hypothesis.given(st.floats(0, 0.9), st.sampled_from([None, -100, 3]), st.integers(0, 99))
def test_chunked_loss_equals_crossentropy_of_smoothed_one_hot_labels(smoothing, ignored, seed):
    random = np.random.default_rng(seed)
    logits, labels = random.normal(0, 5, (2, 4, 5)), random.integers(5, size=(2, 4))
    targets = np.eye(5)[labels] * (1 - smoothing) + smoothing / 5
    wanted = np.log(np.exp(logits).sum(-1)) - (targets * logits).sum(-1)
    if ignored is not None:
        labels[0, 1] = ignored
        wanted[labels == ignored] = 0
    np.testing.assert_allclose(
        ChunkedCrossentropy(None, ignored, smoothing)(labels, logits), wanted
    )


@pytest.mark.costly
@pytest.mark.parametrize(
    ("replicas", "model", "options"),
    [
        (1, {}, {}),
        (1, {"tied": True}, {"plan": "xla_step", "batches": 11}),
        (2, {"tied": True}, {"accumulation_steps": 2, "recompute": "auto"}),
    ],
)
@pytest.mark.sampled
def test_chunked_loss_trains_and_evaluates_as_the_whole_loss(
    keras, strategy_of, replicas, model, options
):
    strategy, options = strategy_of(replicas), dict(options)
    batches = small.data(options.pop("batches", 8))

    def run(loss):
        given = {"model": model, "batches": batches, "metrics": metrics_of(keras)}
        trainer = small.trainer_of(keras, strategy, loss=loss, **given, **options)
        trained = small.outcome(trainer)
        given = {"strategy": strategy, "metrics": metrics_of(keras)}
        evaluated = orbitlite.Evaluator(trainer.model, loss, batches, **given).evaluate()
        return np.hstack([trained, *evaluated.values()])

    actual = run(ChunkedCrossentropy(ignore_class=3, chunk_size=7))
    np.testing.assert_allclose(actual, run(small.whole_loss(keras, ignore_class=3)), **ROUNDING)


@pytest.mark.costly
@pytest.mark.parametrize(("dtype", "frozen"), [("mixed_float16", ""), ("float32", "head")])
def test_chunks_match_whole_logits_in_float16_and_with_a_frozen_head(keras, dtype, frozen):
    loss = ChunkedCrossentropy("head", label_smoothing=0.1, chunk_size=10)

    def run(loss):
        trainer = small.trainer_of(keras, loss=loss, model={"dtype": dtype})
        if frozen:
            trainer.model.get_layer(frozen).trainable = False
        return small.outcome(trainer)

    np.testing.assert_allclose(run(loss), run(loss.__call__), atol=1e-5 if frozen else 3e-3)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("replicas", "chunk_size", "options"),
    [
        (2, 7, {}),
        pytest.param(1, None, {}, marks=pytest.mark.thorough),
        pytest.param(1, 7, {"plan": "xla_step"}, marks=pytest.mark.thorough),
        pytest.param(1, 7, {"plan": "xla_loop"}, marks=pytest.mark.thorough),
        pytest.param(1, 7, {"plan": "eager"}, marks=pytest.mark.thorough),
        pytest.param(
            2, 7, {"accumulation_steps": 2, "recompute": "auto"}, marks=pytest.mark.thorough
        ),
    ],
)
def test_all_that_the_head_borrows_gets_its_gradient(
    keras, strategy_of, replicas, chunk_size, options
):
    def run(loss):
        with (strategy := strategy_of(replicas)).scope():
            model, optimizer = with_a_borrowing_head(keras, VOCABULARY), keras.optimizers.SGD(0.5)
        settings = {"strategy": strategy, "options": orbitlite.TrainerOptions(**options)}
        return small.outcome(orbitlite.Trainer(model, optimizer, loss, small.data(), **settings))

    actual = run(ChunkedCrossentropy("head", chunk_size=chunk_size))
    np.testing.assert_allclose(actual, run(small.whole_loss(keras)), **ROUNDING)


def test_a_head_with_an_argument_for_each_example_is_refused(keras):
    class Head(keras.layers.Layer):
        def call(self, hidden, scales):
            return hidden * scales

    tokens = keras.Input((6,), dtype="int32")
    hidden, scales = (keras.layers.Embedding(VOCABULARY, n)(tokens) for n in (VOCABULARY, 1))
    model, loss = (
        keras.Model(tokens, Head(name="head")(hidden, scales)),
        ChunkedCrossentropy("head"),
    )
    with pytest.raises(ValueError, match="'head' uses .* besides its input"):
        orbitlite.Trainer(model, keras.optimizers.SGD(), loss, small.data()).train(1)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("reduction", "plan"),
    [
        ("mean_with_sample_weight", "graph"),
        pytest.param("mean_with_sample_weight", "eager", marks=pytest.mark.thorough),
        pytest.param("sum", "graph", marks=pytest.mark.thorough),
    ],
)
def test_the_reduction_applies_and_is_never_ignored(keras, reduction, plan):
    model = small.language_model(keras, dropout=0, blocks=0, tied=True)
    loss = ChunkedCrossentropy(reduction=reduction, chunk_size=7)
    loss = ChunkedCrossentropy.from_config(loss.get_config())
    answers = (np.median(WEIGHTS) < WEIGHTS).astype("float32")
    total = np.sum(ChunkedCrossentropy()(LABELS, model(TOKENS)) * answers)
    wanted = pytest.approx(total if reduction == "sum" else total / answers.sum(), rel=1e-5)
    batch = orbitlite.data.ArraySource((TOKENS, LABELS, answers), len(TOKENS))
    assert orbitlite.Evaluator(model, loss, batch, plan=plan).evaluate()["loss"] == wanted
    model.compile("sgd", loss)
    options = orbitlite.TrainerOptions(plan=plan)
    assert orbitlite.fit(model, batch, verbose=0, options=options).history["loss"] == [wanted]
    with pytest.raises(ValueError, match="which `model.fit`, .* would ignore"):
        model.evaluate(TOKENS, LABELS, verbose=0)


@pytest.mark.costly
def test_the_head_sees_each_token_once_and_never_more_than_a_chunk(keras):
    class Head(keras.layers.Dense):
        def call(self, hidden):
            def note(values):
                seen.append(values.size // values.shape[-1])
                return values

            noted = tf.numpy_function(note, [hidden], hidden.dtype, stateful=False)
            return super().call(hidden + tf.stop_gradient(tf.reshape(noted, tf.shape(hidden)) * 0))

    seen, layers = [], [keras.layers.Embedding(VOCABULARY, 4), Head(VOCABULARY)]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers])
    loss = ChunkedCrossentropy(chunk_size=12)
    model.compile("sgd", loss, metrics=["accuracy"])
    seen.clear()
    orbitlite.fit(model, small.data(12), validation_data=small.data(12), verbose=0)
    assert seen == [12] * 22


@pytest.mark.costly
def test_fit_gives_the_history_of_keras_and_the_model_saves(keras, tmp_path):
    def compiled(loss):
        model = small.language_model(keras, dropout=0, blocks=0)
        model.compile("sgd", loss, metrics=["accuracy"], weighted_metrics=metrics_of(keras)[2:])
        return model

    arguments = {"sample_weight": WEIGHTS, "batch_size": 11, "shuffle": False, "verbose": 0}
    arguments |= {"x": TOKENS, "y": LABELS, "validation_data": (TOKENS, LABELS)}
    ours, theirs = compiled(ChunkedCrossentropy(chunk_size=9)), compiled(small.whole_loss(keras))
    with masked_losses_as_in_keras():
        actual, wanted = orbitlite.fit(ours, **arguments).history, theirs.fit(**arguments).history
    assert actual == {name: pytest.approx(values, rel=1e-4) for name, values in wanted.items()}

    ours.compile("sgd", ChunkedCrossentropy(ours.layers[-1], ignore_class=3))
    theirs.compile("sgd", small.whole_loss(keras, ignore_class=3))
    ours.save(path := str(tmp_path / "model.keras"))
    loaded = keras.models.load_model(path, {"ChunkedCrossentropy": ChunkedCrossentropy})
    losses = [
        model.evaluate(TOKENS, LABELS, verbose=0, return_dict=True)["loss"]
        for model in (loaded, theirs)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_chunks_match_whole_logits_with_lora_and_a_second_output():
    import keras

    def run(loss):
        hidden = keras.layers.Dense(4)(inputs := keras.Input((6,)))
        head = keras.layers.Dense(VOCABULARY)
        model = keras.Model(inputs, [head(hidden), keras.layers.Dense(1)(hidden)])
        small.scenarios.seeded(model)
        head.enable_lora(2)
        small.scenarios.seeded(model)
        batches = orbitlite.data.ArraySource((WEIGHTS, (LABELS[:, :1], WEIGHTS[:, 0])), 8)
        losses, metrics = (
            [loss, keras.losses.Huber()],
            [metrics_of(keras)[:1], [keras.metrics.RootMeanSquaredError()]],
        )
        optimizer = keras.optimizers.SGD(0.1)
        return small.outcome(orbitlite.Trainer(model, optimizer, losses, batches, metrics=metrics))

    actual = run(ChunkedCrossentropy(chunk_size=3))
    np.testing.assert_allclose(actual, run(small.whole_loss(keras)), **ROUNDING)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("ending", "metric", "message"),
    [
        (lambda k: [k.layers.Dense(23, "softmax")], None, "straight from the head.*Softmax"),
        (lambda k: [k.layers.Dense(23), k.layers.Rescaling(2.0)], None, "straight from the head"),
        (lambda k: [k.layers.Dense(23, activity_regularizer="l2")], None, "adds a loss on"),
        (lambda k: [], None, "`head` is None, and the model has no such layer"),
        (lambda k: [k.layers.Dense(23)], lambda k: k.metrics.AUC(name="area"), "'area' needs"),
        (lambda k: [k.layers.Dense(23)], lambda k: lambda y, p: tf.reduce_max(p), "'<lambda>' ne"),
    ],
)
def test_what_needs_the_whole_logits_is_refused(keras, ending, metric, message):
    layers = [keras.Input((6,), dtype="int32"), keras.layers.Embedding(23, 23), *ending(keras)]
    given = keras.Sequential(layers), keras.optimizers.SGD(), ChunkedCrossentropy(), small.data()
    with pytest.raises(ValueError, match=message):
        orbitlite.Trainer(*given, metrics=[metric(keras)] if metric else [])


def test_chunked_loss_refuses_a_custom_compute_loss_or_train_step(keras):
    class Own(orbitlite.Trainer):
        def compute_loss(self, batch, training):
            return super().compute_loss(batch, training)

    class Stepping(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    model = Stepping([keras.Input((6,)), keras.layers.Dense(3)])
    model.compile("sgd", ChunkedCrossentropy())
    with pytest.raises(ValueError, match="never holds the predictions"):
        Own(model, model.optimizer, model.loss, small.data())
    with pytest.raises(ValueError, match="overrides `train_step`.*holds the whole logits"):
        orbitlite.fit(model, WEIGHTS, LABELS[:, 0])


@pytest.mark.parametrize(
    "bad",
    [
        {"head": 3},
        {"ignore_class": 0.5},
        {"label_smoothing": 1},
        {"reduction": "none"},
        {"chunk_size": 0},
    ],
)
def test_chunked_loss_names_a_bad_argument(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` is"):
        ChunkedCrossentropy(**bad)
