"""The data of `model.fit` under `Resume`: every example once a pass, and an unbroken run's bits."""

import contextlib
import itertools
import signal

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._base import seeds
from orbitlite.callbacks import Resume, _fit_input

N = 22  # With batches of 6, a pass has four steps, and the last is short.
X = np.stack([np.arange(N), np.sin(np.arange(N)), np.cos(np.arange(N))], axis=1).astype("float32")
Y = X[:, 1:2] * X[:, 2:]


def counter(keras, is_random=True, **settings):
    """A model whose first weight counts each example's uses. The others depend on their order."""

    class Counter(keras.Model):
        def __init__(self):
            super().__init__()
            self.uses = self.add_weight(name="uses", shape=(2 * N,), initializer="zeros")
            self.dropout = keras.layers.Dropout(0.3 * is_random, seed=1)
            self.dense = keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, x, training=False):
            used = tf.reduce_sum(tf.one_hot(tf.cast(x[:, 0], tf.int32), 2 * N) * self.uses, axis=1)
            features = self.dropout(x[:, 1:], training=training)
            if is_random:  # Also in validation, as a variational autoencoder does.
                features += tf.random.normal(tf.shape(features), stddev=0.1)
            return tf.concat([used[:, None], self.dense(features)], axis=1)

    class Loss(keras.losses.Loss):
        def call(self, y, output):
            return tf.square(output[:, 1] - y[:, 0]) / 50 - output[:, 0]

    def error(y, output):
        return tf.abs(output[:, 1] - y[:, 0])

    model = Counter()
    model(X[:1])
    model.compile(keras.optimizers.SGD(1.0), Loss(reduction="sum"), metrics=[error], **settings)
    return model


def uses(model):
    return model.uses.numpy().round().astype(int).tolist()


def fit(keras, model, folder, data, kill_at=None, hook="on_train_batch_end", **resume):
    """Fits, with SIGTERM in the `kill_at`th call of `hook`."""
    calls = itertools.count(1)

    class Killer(keras.callbacks.Callback):
        pass

    setattr(Killer, hook, lambda *_, **__: next(calls) == kill_at and signal.raise_signal(15))
    callbacks = [Resume(folder, **resume), Killer()]
    with pytest.raises(orbitlite.Preempted) if kill_at else contextlib.nullcontext():
        return model.fit(**{"epochs": 3, "verbose": 0, **data}, callbacks=callbacks).history


def examples():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def augmented(dataset):
    return dataset.map(lambda x, y: (x, y + tf.random.normal([1]))).batch(6)


def sequence(keras):
    class Shuffling(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.order = np.random.permutation(N)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            rows = self.order[6 * index : 6 * index + 6]
            return X[rows], Y[rows] + np.random.normal(size=(len(rows), 1)).astype("float32")

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    return Shuffling()


def generator():
    for start in itertools.cycle(range(0, N, 6)):
        yield X[start : start + 6], Y[start : start + 6]


def noting(seen):
    def note(x, y):
        tf.numpy_function(lambda rows: seen.extend(rows[:, 0]), [x], [])
        return x, y

    return note


def unknown_length(dataset):
    return dataset.filter(lambda *_: True)


# The arguments of `fit`, and how often three epochs use each example, in sorted order.
ARRAYS = {"x": X, "y": Y, "batch_size": 6}
LONG_EPOCHS = {"steps_per_epoch": 6, "epochs": 2}
DATA = {
    "arrays": (lambda _: ARRAYS, [3] * N),
    "validation_split": (lambda _: ARRAYS | {"validation_split": 0.18}, [0] * 4 + [3] * 18),
    "half_passes": (lambda _: ARRAYS | {"steps_per_epoch": 2, "epochs": 6}, [3] * N),
    "augmented": (lambda _: {"x": augmented(examples().shuffle(N))}, [3] * N),
    "unknown_length": (lambda _: {"x": unknown_length(examples().shuffle(N).batch(6))}, [3] * N),
    "endless": (lambda _: {"x": augmented(examples().shuffle(N)).repeat()} | LONG_EPOCHS, [3] * N),
    "sequence": (lambda keras: {"x": sequence(keras)}, [3] * N),
    "generator": (lambda _: {"x": generator(), "steps_per_epoch": 2, "epochs": 6}, [3] * N),
}


def assert_resumes(keras, tmp_path, monkeypatch, data, kills, make=counter, **killing):
    """Returns a model that was killed after each of `kills` further calls, and ends as unbroken."""

    def start(seed, folder, kill_at=None):
        monkeypatch.setattr(seeds, "draw", lambda: seed)
        np.random.seed(seed)
        model = make(keras)
        return model, fit(keras, model, tmp_path / folder, data(keras), kill_at, **killing)

    expected, expected_history = start(1, "unbroken")
    for seed, kill_at in enumerate([*kills, None], start=1):
        model, history = start(seed, "killed", kill_at)
    assert [w.tolist() for w in model.get_weights()] == [w.tolist() for w in expected.get_weights()]
    assert history == {name: pytest.approx(values) for name, values in expected_history.items()}
    return model


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.costly
@pytest.mark.parametrize(
    "kind", [kind if kind in ("arrays", "endless") else thorough(kind) for kind in DATA]
)
def test_a_killed_unseeded_fit_ends_as_an_unbroken_one(keras, tmp_path, monkeypatch, kind):
    data, expected = DATA[kind]
    model = assert_resumes(keras, tmp_path, monkeypatch, data, kills=[7])
    assert sorted(uses(model)[:N]) == expected


@pytest.mark.thorough
@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("how", ["steps_per_execution", "replicas", "eager"])
def test_a_fit_killed_at_an_epochs_end_resumes_however_its_steps_run(
    keras, tmp_path, monkeypatch, strategy_of, kind, how
):
    if (kind, how, keras.__name__) == ("unknown_length", "steps_per_execution", "tf_keras"):
        pytest.skip("tf_keras refuses that")
    if (kind, how, keras.__name__) == ("generator", "replicas", "keras"):
        pytest.skip("Keras 3 drops batches before it calls any callback")

    def make(keras):
        with strategy_of(2).scope() if how == "replicas" else contextlib.nullcontext():
            fused = 2 if how == "steps_per_execution" else 1
            return counter(keras, steps_per_execution=fused, run_eagerly=how == "eager")

    data, expected = DATA[kind]
    model = assert_resumes(keras, tmp_path, monkeypatch, data, [1, 3], make)
    assert sorted(uses(model)[:N]) == expected


@pytest.mark.thorough
def test_an_interrupted_validation_is_repeated_with_the_same_draws(keras, tmp_path, monkeypatch):
    def data(_):
        return ARRAYS | {"epochs": 2, "validation_data": generator(), "validation_steps": 3}

    assert_resumes(keras, tmp_path, monkeypatch, data, [2], hook="on_test_batch_end")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "steps", "fused"),
    [
        pytest.param("arrays", 3, 2, marks=pytest.mark.costly),
        *(thorough(kind, steps, 1) for kind in ("arrays", "dataset") for steps in (None, 2, 3, 4)),
        thorough("dataset", 5, 1),
        thorough("dataset", 4, 3),
        thorough("arrays", None, 3),
        thorough("unknown_length", None, 1),
    ],
)
def test_each_epoch_has_the_steps_that_it_has_without_resume(keras, tmp_path, kind, steps, fused):
    data = {
        "arrays": ARRAYS,
        "dataset": {"x": examples().batch(6)},
        "unknown_length": {"x": unknown_length(examples().batch(6))},
    }[kind] | {"steps_per_epoch": steps, "shuffle": False, "validation_data": (X, Y)}

    def run(*callbacks):
        model, seen = counter(keras, is_random=False, steps_per_execution=fused), []
        notes = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: seen.append(batch))
        history = model.fit(**data, epochs=3, verbose=0, callbacks=[notes, *callbacks]).history
        return uses(model), seen, history

    *expected, history = run()
    history = {name: pytest.approx(values, rel=1e-5) for name, values in history.items()}
    assert run(Resume(tmp_path)) == (*expected, history)


@pytest.mark.thorough
def test_examples_cut_from_a_shuffle_for_validation_are_never_trained_on(keras, tmp_path):
    for kill_at in (4, None):
        shuffled, model, validated = examples().shuffle(N), counter(keras), []
        held_out = shuffled.take(4).batch(4).map(noting(validated))
        data = {"x": shuffled.skip(4).batch(6), "validation_data": held_out}
        fit(keras, model, tmp_path, data, kill_at)
    assert uses(model)[:N] == [0 if example in validated else 3 for example in range(N)]


@pytest.mark.thorough
def test_another_batch_size_keeps_the_place(keras, tmp_path):
    fit(keras, counter(keras), tmp_path, ARRAYS | {"batch_size": 2, "epochs": 1}, kill_at=5)
    fit(keras, model := counter(keras), tmp_path, ARRAYS | {"batch_size": 8, "epochs": 1})
    assert uses(model) == [1] * N + [0] * N


@pytest.mark.costly
def test_other_data_stops_an_unfinished_run_and_follows_a_finished_one(keras, tmp_path):
    monday, tuesday = ARRAYS | {"epochs": 2}, ARRAYS | {"x": X + N * np.eye(3)[0], "epochs": 2}
    fit(keras, counter(keras), tmp_path, monday | {"shuffle": False}, kill_at=5)
    with pytest.raises(orbitlite.CheckpointError, match="restart_input=True"):
        fit(keras, counter(keras), tmp_path, tuesday)
    fit(keras, model := counter(keras), tmp_path, tuesday, restart_input=True)
    assert uses(model) == [2] * 6 + [1] * (N - 6) + [1] * N

    wednesday = monday | {"y": -Y, "epochs": 1}
    for _ in ("trains", "has finished"):
        history = fit(keras, model := counter(keras), tmp_path, wednesday)
        assert uses(model) == [3] * 6 + [2] * (N - 6) + [1] * N
        assert len(history["loss"]) == 1


def test_a_generator_that_does_not_repeat_itself_stops_the_resume(keras, tmp_path):
    def data():
        order = np.random.default_rng().permutation(N)  # Drawn before any callback is called.
        batches = ((X[rows], Y[rows]) for rows in itertools.cycle(np.array_split(order, 4)))
        return {"x": batches, "steps_per_epoch": 4}

    fit(keras, counter(keras, run_eagerly=True), tmp_path, data(), kill_at=2)
    with pytest.raises(orbitlite.CheckpointError, match="restart_input=True"):
        fit(keras, counter(keras, run_eagerly=True), tmp_path, data())


@pytest.mark.costly
def test_arrays_that_divide_evenly_give_batches_of_a_static_length(keras, tmp_path):
    model, lengths = counter(keras), set()

    def train_step(batch):
        lengths.add(batch[0].shape[0])
        type(model).train_step(model, batch)
        return {}

    model.train_step = train_step
    fit(keras, model, tmp_path, ARRAYS | {"batch_size": 11, "epochs": 1})
    assert lengths == {11}


@pytest.mark.thorough
def test_data_that_keras_reads_itself_resumes_only_between_passes(
    tmp_path, monkeypatch, strategy_of
):
    import tf_keras

    monkeypatch.setattr(_fit_input, "_MIRRORED", ())  # So it is treated as a TPU is.

    def start(kill_at=None, **resume):
        with strategy_of(2).scope():
            model = counter(tf_keras, is_random=False)
        fit(tf_keras, model, tmp_path, ARRAYS | {"shuffle": False, "epochs": 2}, kill_at, **resume)
        return uses(model)[:N]

    start(kill_at=5)
    with pytest.raises(orbitlite.CheckpointError, match="Keras reads the data itself"):
        start()
    assert start(restart_input=True) == [3] * 6 + [2] * (N - 6)


def test_resume_names_a_keras_whose_internals_it_does_not_know(tmp_path, monkeypatch):
    import tf_keras
    from tf_keras.src.engine.data_adapter import DataHandler

    model, made = counter(tf_keras), DataHandler.__init__

    def renaming(self, *args, **kwargs):
        made(self, *args, **kwargs)
        del self._adapter

    monkeypatch.setattr(DataHandler, "__init__", renaming)
    with pytest.raises(RuntimeError, match=r"does not know how tf_keras 2\.\d+.* reads data"):
        fit(tf_keras, model, tmp_path, ARRAYS)


def test_resume_refuses_a_loop_that_is_not_that_of_fit(keras, tmp_path):
    callbacks = keras.callbacks.CallbackList([Resume(tmp_path)], model=counter(keras))
    with pytest.raises(RuntimeError, match="not being called by Keras's own `fit`"):
        callbacks.on_train_begin()
