"""How often a start calls the model: once for the step, and once at most for all analyses."""

import pytest
import tensorflow as tf

import orbitlite
from orbitlite._engine.plans import choice, trials, tuner
from tests.conformance.scenarios import FEATURES, TARGETS


def calls_of_the_model(keras, monkeypatch, folder, features):
    """Trains for 20 steps with those features. Returns how often Python ran a layer's `call`."""
    calls = []

    class Counting(keras.layers.Layer):
        def call(self, x):
            calls.append(None)
            return x

    dropout = keras.layers.Dropout(0.5 if "dropout" in features else 0)
    model = keras.Sequential([keras.Input((3,)), Counting(), dropout, keras.layers.Dense(2)])
    optimizer, loss, labels = keras.optimizers.SGD(), keras.losses.MeanSquaredError(), TARGETS
    if "chunks" in features:
        loss, labels = orbitlite.losses.ChunkedCrossentropy(), TARGETS.argmax(-1)
    data = tf.data.Dataset.from_tensors((FEATURES, labels)).repeat()
    options = orbitlite.TrainerOptions(
        plan="auto" if "auto" in features else "graph",
        memory_limit="1TiB" if "limit" in features else None,
    )
    # The tuner runs its trials of the graph plan. Each XLA candidate would be one more trace.
    tried = []
    monkeypatch.setenv("ORBITLITE_CACHE_DIR", "off")
    monkeypatch.setattr(tuner, "_INPUT_BOUND", float("inf"))
    monkeypatch.setattr(choice.Pace, "affords_from", lambda *_: 0)
    monkeypatch.setattr(trials.Trials, "admit", lambda _, name: tried.append(name) or "skipped")
    calls.clear()
    if "fit" in features:
        model.compile(optimizer, loss)
        settings = {"model_dir": str(folder)} if "saved" in features else {}
        orbitlite.fit(model, data, steps_per_epoch=220, options=options, verbose=0, **settings)
    else:
        trainer = orbitlite.Trainer(model, optimizer, loss, data, options=options)
        trainer.expect_steps(1000)
        if "saved" in features:
            with orbitlite.CheckpointManager(folder, trainer) as manager:
                manager.restore_or_initialize()
        trainer.train(20)
    assert bool(tried) == ("auto" in features)
    return len(calls)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("features", "calls"),
    [
        ("", 1),
        ("saved", 2),
        ("limit", 2),
        ("auto", 2),
        ("saved auto dropout", 2),
        ("saved auto chunks", 3),
        ("limit auto", 2),
        ("saved limit auto", 3),  # Only the budget needs gradients, and a real batch's shapes.
        ("fit", 2),
        ("fit saved auto", 2),
        ("fit saved auto dropout", 2),
    ],
)
def test_analyses_share_one_trace(keras, monkeypatch, tmp_path, features, calls):
    if keras.__name__ == "tf_keras" and {"fit", "dropout"} <= {*features.split()}:
        calls += 1  # The trace that builds the model has stateful random ops, unlike training.
    assert calls_of_the_model(keras, monkeypatch, tmp_path, features.split()) == calls


def test_the_cached_analysis_is_dropped_when_a_layer_is_frozen(keras):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(2)])
    data = tf.data.Dataset.from_tensors((FEATURES, TARGETS.argmax(-1)))
    loss = orbitlite.losses.ChunkedCrossentropy()  # The constructor traces the step to check it.
    analyzer = orbitlite.Trainer(model, keras.optimizers.SGD(), loss, data)._builder.analyzer
    model.layers[0].trainable = False
    assert [len(variables) for _, variables in analyzer.analysis().trained] == [2]


def test_the_memory_budgets_trace_shows_captured_variables_to_a_later_manager(keras, tmp_path):
    count = tf.Variable(0.0, trainable=False)

    def loss(y_true, y_pred):
        return (y_true - y_pred) ** 2 + 0 * count.assign_add(1.0)

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    data = tf.data.Dataset.from_tensors((FEATURES, TARGETS))
    options = orbitlite.TrainerOptions(memory_limit="1TiB")
    trainer = orbitlite.Trainer(model, keras.optimizers.SGD(), loss, data, options=options)
    trainer.train(1)
    with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
        manager.save()
        count.assign(7.0)
        manager.restore_or_initialize()
    assert count.numpy() == 1
