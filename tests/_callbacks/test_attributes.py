"""A callback's or an action's plain attributes resume without `get_state`, through every door."""

import collections
import contextlib
import json
import math
import os
import pathlib
import random
import signal
from copy import deepcopy

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import strategies as st

import orbitlite
from orbitlite._base import host_state
from orbitlite._callbacks.user_state import PlainAttributes, states_of_actions
from tests._keras import models
from tests._keras.models import CLASSES, X
from tests.toy_runners import Summer

TOKEN = "hf_0123456789abcdef"
SCORES = [3.0, 1.0, 2.0, 4.0, 5.0, 6.0]
Best = collections.namedtuple("Best", "score epoch")


def stored(state):
    """Returns the state as it comes back from a checkpoint."""
    tensors = {}
    text = json.dumps(host_state.encode(state, "state", tensors))
    return host_state.decode(json.loads(text), lambda key, _: tensors[key])


def described(value):
    if isinstance(value, dict):
        return type(value), {repr(key): described(item) for key, item in value.items()}
    if isinstance(value, set):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, getattr(value, "maxlen", None), [*map(described, value)]
    return repr(value)


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def resumed(first, change, second):
    """Changes the first object as training would, and returns the state that the second gets."""
    attributes = PlainAttributes(first)
    change(first)
    PlainAttributes(second).set_state(state := stored(attributes.get_state()))
    return state


def keeper(keras, path, patience, signal_in=None):
    class KeepBest(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.path, self.patience, self.token = path, patience, TOKEN
            self.held_out, self.best_weights = np.ones(2**20), None

        def on_train_begin(self, logs=None):
            self.wait, self.best = 0, np.inf
            self.first_weights = self.model.get_weights()
            self.first_rate = float(self.model.optimizer.learning_rate.numpy())

        def on_epoch_end(self, epoch, logs=None):
            self.wait += 1
            if SCORES[epoch] < self.best:
                self.wait, self.best, self.best_epoch = 0, SCORES[epoch], epoch
                self.best_weights = self.model.get_weights()
                self.path.write_text(f"epoch {epoch}")
            self.model.optimizer.learning_rate.assign(self.first_rate / (epoch + 2))
            self.model.stop_training = self.wait >= self.patience
            if epoch == signal_in:
                signal.raise_signal(signal.SIGTERM)

    return KeepBest()


def train(door, keras, folder, callback):
    model, x = models.classifier(keras, metrics=None), X.astype("float32")
    if door == "fit":
        orbitlite.fit(model, x, CLASSES, 37, 6, 0, [callback], shuffle=False, model_dir=folder)
    elif door == "Resume":
        callbacks = [callback, orbitlite.callbacks.Resume(folder)]
        model.fit(x, CLASSES, 37, 6, 0, callbacks, shuffle=False)
    else:
        data = orbitlite.data.ArraySource((x, CLASSES), 37, repeat=True)
        loss = keras.losses.SparseCategoricalCrossentropy()
        trainer = orbitlite.Trainer(model, model.optimizer, loss, data)
        hooks = orbitlite.actions.KerasCallbacks([callback], model)
        with orbitlite.CheckpointManager(folder, trainer) as manager:
            controller = orbitlite.Controller(
                global_step=trainer.global_step,
                trainer=trainer,
                steps_per_loop=1,
                train_actions=[hooks],
                checkpoint_manager=manager,
            )
            with hooks:
                controller.train(6)
    return model


@pytest.mark.costly
@pytest.mark.parametrize("door", ["fit", "Resume", "KerasCallbacks"])
def test_a_callbacks_best_resumes_and_its_settings_come_from_the_program(keras, door, tmp_path):
    folder, old, new = tmp_path / "run", tmp_path / "old.txt", tmp_path / "new.txt"
    expected = train(door, keras, tmp_path / "unbroken", unbroken := keeper(keras, old, 3))
    with pytest.raises(orbitlite.Preempted):
        train(door, keras, folder, keeper(keras, old, patience=9, signal_in=2))
    model = train(door, keras, folder, callback := keeper(keras, new, patience=3))

    assert (callback.best, callback.best_epoch, callback.wait, callback.path) == (1.0, 1, 3, new)
    assert old.read_text() == "epoch 1" and not new.exists()
    np.testing.assert_equal(callback.best_weights, unbroken.best_weights)
    np.testing.assert_equal(callback.first_weights, unbroken.first_weights)
    models.assert_same_weights(model, expected, 0)
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert TOKEN.encode() not in written and len(written) < callback.held_out.nbytes / 8


def test_a_rate_that_is_set_at_the_start_does_not_undo_a_restored_one(tmp_path):
    def run(first_rate, epochs):
        model = models.classifier(tf_keras, run_eagerly=True)
        rate = model.optimizer.learning_rate
        hooks = tf_keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: rate.assign(first_rate),
            on_epoch_end=lambda *_: rate.assign(rate / 2),
        )
        orbitlite.fit(model, X, CLASSES, 37, epochs, 0, [hooks], model_dir=tmp_path)
        return rate.numpy()

    assert [run(1.0, epochs=1), run(1.0, epochs=2), run(4.0, epochs=3)] == [0.5, 0.25, 2.0]


def test_a_callback_that_two_fits_share_resumes_from_the_second(tmp_path):
    def script(ends):
        model = models.classifier(tf_keras, run_eagerly=True)
        callback = keeper(tf_keras, tmp_path / "best.txt", 9, signal_in=2 if ends else None)
        callback.on_train_begin, callback.best = lambda logs: None, math.inf
        callback.wait, callback.first_rate = 0, 0.1
        for epochs in (2, 4):
            orbitlite.fit(model, X, CLASSES, 37, epochs, 0, [callback], model_dir=tmp_path / "run")
        return callback

    with pytest.raises(orbitlite.Preempted):
        script(ends=True)
    assert script(ends=False).best == 1.0


class Count:
    def __init__(self, signal_at=None):
        self.losses, self.signal_at = [], signal_at

    def __call__(self, output):
        self.losses.append(output["loss"])
        if len(self.losses) == self.signal_at:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("door", ["RunActions", "Controller"])
def test_an_actions_attributes_resume(door, tmp_path):
    def run(folder, signal_at=None):
        model, count = models.classifier(tf_keras, run_eagerly=True), Count(signal_at)
        if door == "RunActions":
            hooks = [orbitlite.callbacks.RunActions(count, every_steps=1)]
            orbitlite.fit(model, X, CLASSES, 10, 1, 0, hooks, shuffle=False, model_dir=folder)
            return count.losses
        data = orbitlite.data.ArraySource((X.astype("float32"), CLASSES), 10)
        loss = tf_keras.losses.SparseCategoricalCrossentropy()
        trainer = orbitlite.Trainer(model, model.optimizer, loss, data)
        with orbitlite.CheckpointManager(folder, trainer) as manager:
            settings = {"train_actions": [count], "checkpoint_manager": manager}
            settings |= {"global_step": trainer.global_step, "steps_per_loop": 1}
            orbitlite.Controller(trainer=trainer, **settings).train(4)
        return count.losses

    with pytest.raises(orbitlite.Preempted):
        run(tmp_path / "run", signal_at=2)
    assert run(tmp_path / "run") == run(tmp_path / "unbroken")


keys = st.one_of(st.integers(0, 2), st.sampled_from(["a", "b", "__tensor__", (1, "a"), None]))
samples = [
    *(np.float32(0.1), np.bool_(True), np.str_("é"), np.complex64(1j), b"\xff", pathlib.Path("a")),
    *(np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.zeros((0, 2)), np.array(math.nan)),
    *(np.ones(2, tf.bfloat16.as_numpy_dtype), [0.5] * 40, Best(math.inf, 0), "tuple"),
]
values = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.sampled_from(samples)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.tuples(inner),
        st.sets(keys),
        st.lists(inner, max_size=2).map(lambda items: collections.deque(items, 3)),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(lambda pairs: collections.defaultdict(list, pairs)),
    ),
    max_leaves=6,
)
attribute_sets = st.dictionaries(st.sampled_from("abc"), values)


def edit(now, wanted, in_place):
    for key in now.keys() - wanted.keys():
        del now[key]
    for key, value in wanted.items():
        if in_place and type(now.get(key)) is type(value) is dict:
            edit(now[key], value, in_place)
        elif in_place and type(now.get(key)) is type(value) is list:
            now[key][:] = value
        else:
            now[key] = value


@hypothesis.settings(max_examples=100)
@hypothesis.given(attribute_sets, st.lists(st.tuples(attribute_sets, st.booleans()), max_size=3))
def test_any_plain_values_come_back_after_a_restart_and_after_a_rollback(start, edits):

    running = Holder(**deepcopy(start))
    attributes, saves = PlainAttributes(running), []
    for wanted, in_place in [(start, True), *edits]:
        edit(vars(running), deepcopy(wanted), in_place)
        saves.append((stored(attributes.get_state()), wanted))
    for state, wanted in saves:
        PlainAttributes(restarted := Holder(**deepcopy(start))).set_state(state)
        attributes.set_state(state)
        assert described(vars(restarted)) == described(vars(running)) == described(wanted)


def test_a_container_that_the_program_holds_is_filled_in_place_and_keeps_its_settings():
    def make(path):
        return Holder(log=[], sums=np.zeros(2), config={"key": TOKEN, "path": path, "step": 0})

    def change(holder):
        holder.log.append(tf.constant(1.0))
        holder.sums += 2
        holder.config["step"] = 7

    log, sums, config = vars(second := make("new")).values()
    state = resumed(make("old"), change, second)
    assert (log, [*sums], config) == ([1.0], [2, 2], {"key": TOKEN, "path": "new", "step": 7})
    assert TOKEN not in repr(state) and "old" not in repr(state)


def test_what_training_makes_of_a_secret_is_not_saved():
    def change(holder):
        holder.headers = {"Auth": f"Bearer {holder.api_key}"}
        holder.password, holder.url = "read from a file", "https://ada:hunter2@host"
        holder.sample, holder.tokens = f"Hello{holder.eos_token}", 5

    first, second = (Holder(api_key=TOKEN, eos_token="<|endoftext|>") for _ in range(2))
    resumed(first, change, second)
    assert vars(second).keys() == {"api_key", "eos_token", "sample", "tokens"}


@pytest.mark.parametrize(
    "make",
    [
        lambda holder: {"headers": {"Authorization": f"Bearer {TOKEN}"}},
        lambda holder: {"password": TOKEN, "dsn": f"host=db password={TOKEN}"},
        lambda holder: {"last_request": {"url": holder.webhook, "epoch": 1}},
        lambda holder: {"commands": [f"upload --as {os.environ['HUB_TOKEN']}"]},
    ],
    ids=["header", "password", "webhook", "environment"],
)
def test_a_secret_that_training_fetches_or_copies_is_not_saved(make, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", f"{TOKEN}, from the environment")
    first, second = (Holder(webhook=f"https://hooks.invalid/{TOKEN}") for _ in range(2))
    state = resumed(first, lambda holder: vars(holder).update(make(holder), count=2), second)
    assert TOKEN not in repr(state) and second.count == 2


@pytest.mark.costly
def test_a_callbacks_own_weights_generators_and_helpers_resume(keras, tmp_path):
    class Keeper(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.trained, self.copy = self.model, keras.models.clone_model(self.model)
            self.teacher = tf.Variable(np.zeros(2**18, np.float32))
            self.meter = Holder(total=0.0, sums=[tf.Variable(0.0)], callback=self)
            self.generators = np.random.default_rng(1), np.random.RandomState(1), random.Random(1)

        def on_epoch_end(self, epoch, logs):
            if epoch == 0:
                self.copy.set_weights(self.model.get_weights())
            self.meter.total += sum(generator.random() for generator in self.generators)
            self.meter.sums[0].assign_add(logs["loss"])

    def run(folder, epochs):
        model, keeper = models.classifier(keras), Keeper()
        options = orbitlite.TrainerOptions(plan="graph")
        settings = {"model_dir": tmp_path / folder, "options": options}
        orbitlite.fit(model, X, CLASSES, 13, epochs, 0, [keeper], **settings)
        return keeper.copy.get_weights(), keeper.meter.total, keeper.meter.sums[0].numpy()

    run("resumed", 2)
    np.testing.assert_equal(run("resumed", 3), run("unbroken", 3))
    manifest = next(tmp_path.glob("unbroken/ckpt-*/manifest.json")).read_text()
    assert '"copy"' in manifest and '"trained"' not in manifest and '"teacher"' not in manifest


def test_an_actions_own_variable_resumes_and_the_runs_are_not_saved_twice(tmp_path):
    class Add:
        def __init__(self, total):
            self.total, self.sum = total, tf.Variable(0.0)

        def __call__(self, output):
            self.sum.assign_add(tf.cast(self.total, tf.float32))

    def run(folder, steps):
        summer = Summer()
        state = {"total": summer.total}
        with orbitlite.CheckpointManager(folder, state, step_counter=summer.step) as manager:
            add = Add(summer.total)
            settings = {"train_actions": [add], "steps_per_loop": 2}
            summer.controller(checkpoint_manager=manager, **settings).train(steps)
        return add.sum.numpy()

    run(tmp_path / "resumed", 4)
    assert run(tmp_path / "resumed", 8) == run(tmp_path / "unbroken", 8) > 0
    manifest = json.loads((tmp_path / "unbroken/ckpt-8/manifest.json").read_text())
    assert [*manifest["parts"][0]["tracked"]["attributes/Add/0"]["held"]] == ["sum"]


def test_an_object_that_is_made_on_first_use_is_made_again(caplog):
    def change(holder):
        holder.writer, holder.is_open, holder.best = contextlib.ExitStack(), True, 0.5
        holder.loop.append(holder.loop)

    first, second = (Holder(writer=None, is_open=False, best=1.0, loop=[]) for _ in range(2))
    resumed(first, change, second)
    assert vars(second) == {"writer": None, "is_open": False, "best": 0.5, "loop": []}
    assert "Holder, so they start afresh: writer, loop, is_open." in caplog.text


def test_an_action_that_is_given_its_controller_later_keeps_its_flags():
    def change(holder):
        holder.controller, holder.has_fired = Summer().controller(), True

    first, second = (Holder(controller=None, has_fired=False) for _ in range(2))
    assert "unsaved" not in resumed(first, change, second)
    assert vars(second) == {"controller": None, "has_fired": True}


def test_only_the_users_own_attributes_are_saved(keras):
    class Logger(keras.callbacks.CSVLogger):
        __slots__ = ["rows"]

    def change(logger):
        logger.rows, logger.append_header = 3, False

    resumed(Logger("unused"), change, second := Logger("unused"))
    assert (second.rows, second.append_header) == (3, True)

    class Chooses(Count):
        def get_state(self):
            return {}

        def set_state(self, state):
            pass

    class Stopper(orbitlite.actions.EarlyStopping):
        pass

    actions = [Count(), Chooses(), Stopper("loss"), orbitlite.actions.Profile("unused", (1, 2)), []]
    assert [*states_of_actions(actions, list)] == ["attributes/Count/0", "attributes/Stopper/0"]
