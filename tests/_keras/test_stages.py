"""`fit` on a folder that holds a run, with other data. Each weight counts an example's uses."""

import contextlib
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.checkpoint._folder import RunFolder
from orbitlite.cli._checkpoints import stage_with

A, B, C = (np.arange(start, start + 12) for start in (0, 12, 24))


class Killed(BaseException):
    pass


def counter(keras):
    table = keras.layers.Embedding(36, 1, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((), dtype="int64"), table])
    # Each row comes with the size of its batch, so that a short batch counts alike.
    rows = lambda output: tf.cast(tf.shape(output)[0], tf.float32)  # noqa: E731
    model.compile(keras.optimizers.SGD(1.0), lambda _, output: -output * rows(output))
    return model


def fit(keras, folder, ids, *, model=None, kill=None, accumulation=1, callbacks=(), **settings):
    """Returns how often the examples of A, B and C were used, and leaves the model in `last`."""

    def hear(batch, logs):
        batches.append(batch)
        if len(batches) == kill:
            raise Killed

    fit.last, fit.batches = model, batches = model or counter(keras), []
    orbitlite.fit(
        model,
        ids,
        ids,
        **{"batch_size": 2, "epochs": 2, **settings},
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=hear), *callbacks],
        model_dir=folder,
        checkpoint_every_steps=1,
        verbose=0,
        options=orbitlite.TrainerOptions(plan="eager", accumulation_steps=accumulation),
    )
    counts = model.get_weights()[0].reshape(3, 12) * accumulation
    return [sorted({*part}) for part in counts.round(3).tolist()]


def killed(*args, **kwargs):
    with pytest.raises(Killed):
        fit(*args, **kwargs)


@pytest.mark.costly
def test_each_days_job_is_a_stage_that_resumes_and_trains_nothing_twice(keras, tmp_path, caplog):
    fit(keras, tmp_path, A)
    killed(keras, tmp_path, B, kill=9)
    assert caplog.text.count("a new stage begins") == 1
    with pytest.raises(orbitlite.CheckpointError, match="restart_input=True"):
        fit(keras, tmp_path, C)
    for _ in range(2):
        assert fit(keras, tmp_path, B) == [[2], [2], [0]]
        assert fit.last.history.history["loss"] == pytest.approx([0, -2])
    assert caplog.text.count("only restores") == 1
    assert fit(keras, tmp_path, C, epochs=1) == [[2], [2], [1]]
    assert int(fit.last.optimizer.iterations) == 30
    assert "stage-3/ckpt-30" in repr(orbitlite.warm_start(counter(keras), tmp_path))
    folders = [stage_with(str(tmp_path), choice).directory[-7:] for choice in ("24", "best")]
    assert folders == ["stage-2", "stage-3"]


@pytest.mark.costly
def test_a_loop_over_days_resumes_with_fresh_early_stopping_for_each(keras, tmp_path):
    def script(days, kill=None):
        model, stop = counter(keras), keras.callbacks.EarlyStopping("loss", patience=1)
        settings = {"model": model, "callbacks": [stop], "epochs": 3, "batch_size": 6}
        for ids in days:
            counts = fit(keras, tmp_path, ids, **settings, kill=kill if ids is B else None)
        return counts

    with pytest.raises(Killed):
        script([A, B], kill=4)
    assert script([A, B, C]) == [[3], [3], [3]]


@pytest.mark.costly
def test_a_second_call_for_the_same_epochs_trains_again_and_one_for_more_goes_on(keras, tmp_path):
    for _ in range(2):  # The second time, the script is only replayed.
        calls = {"model": counter(keras), "batch_size": 12}
        counts = [fit(keras, tmp_path, A, **calls, epochs=n)[0] for n in (1, 1, 2)]
        assert counts[-1] == [3]


def days(count):
    return [np.roll(A, day)[: 12 - day] for day in range(count)]


@pytest.mark.thorough
def test_a_daily_job_keeps_the_weights_of_three_stages_and_knows_all_its_data(keras, tmp_path):
    def with_weights():
        folders = map(RunFolder(str(tmp_path)).stage, range(1, 8))
        return [sum(bool(f.manifest(step).variables) for step in f.steps()) for f in folders]

    for ids in days(6):
        fit(keras, tmp_path, ids, epochs=1)
    assert with_weights() == [0, 0, 0, 3, 3, 3, 0]
    with pytest.raises(orbitlite.CheckpointError, match=r"already.*delete .*stage-2/ckpt-12"):
        fit(keras, tmp_path, days(2)[1], epochs=1)
    shutil.rmtree(tmp_path / "stage-2")
    fit(keras, tmp_path, days(2)[1], epochs=1)
    assert with_weights() == [0, 0, 0, 0, 3, 3, 3]
    assert fit.last.get_weights()[0].sum() == pytest.approx(sum(map(len, days(6))) + 11)


@pytest.mark.thorough
def test_stages_that_the_script_comes_through_or_has_ranked_keep_their_weights(keras, tmp_path):
    ranked = {"validation_data": (C, C), "keep_best": 1, "best_metric": "loss"}
    for day, ids in enumerate(days(5)):
        fit(keras, tmp_path, B, epochs=1)
        fit(keras, tmp_path, ids, epochs=1, model=fit.last, **ranked if day == 0 else {})
    folders = [*map(RunFolder(str(tmp_path)).stage, range(1, 7))]
    has_weights = [bool(f.manifest(f.newest()).variables) for f in folders]
    assert has_weights == [True, True, False, True, True, True]


@pytest.mark.thorough
def test_data_that_comes_back_never_trains_an_earlier_stage_on(keras, tmp_path, caplog):
    fit(keras, tmp_path, A, epochs=1, batch_size=12)
    fit(keras, tmp_path, B, initial_epoch=1, epochs=2, batch_size=12)
    with pytest.raises(orbitlite.CheckpointError, match="`initial_epoch=1`"):
        fit(keras, tmp_path, A, epochs=3)
    assert fit(keras, tmp_path, A, epochs=1) == [[1], [0], [0]]
    assert "Other data followed it" in caplog.text
    assert fit(keras, tmp_path, A, initial_epoch=2, epochs=3, batch_size=12) == [[2], [1], [0]]

    model = counter(keras)
    with orbitlite.CheckpointManager(tmp_path, {"model": model}, read_only=True) as reader:
        assert [*reader.follow(timeout=0)] == [reader.latest_checkpoint]
    np.testing.assert_array_equal(model.get_weights(), fit.last.get_weights())


@pytest.mark.thorough
def test_a_loop_over_days_whose_generators_run_out_can_be_run_again(keras, tmp_path):
    for _ in range(2):
        model = counter(keras)
        for ids in (A, B):
            batches = ((each, each) for each in ids.reshape(6, 2))
            orbitlite.fit(model, batches, epochs=5, steps_per_epoch=4, model_dir=tmp_path)
        assert model.get_weights()[0].ravel().tolist() == [1] * 24 + [0] * 12


@pytest.mark.thorough
def test_a_job_that_is_preempted_in_its_last_validation_has_finished(keras, tmp_path):
    class Preempt(keras.callbacks.Callback):
        def on_test_end(self, logs=None):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(orbitlite.checkpoint.Preempted):
        fit(keras, tmp_path, A, epochs=1, validation_data=(C, C), callbacks=[Preempt()])
    assert fit(keras, tmp_path, B, epochs=1) == [[1], [1], [0]]


@pytest.mark.thorough
@pytest.mark.parametrize("door", ["fit", "killed fit", "Resume"])
def test_a_split_that_is_drawn_anew_stops_the_run(keras, tmp_path, door):
    def run(seed, kill=None, **settings):
        held, ids = np.split(np.random.default_rng(seed).permutation(36), [8])
        if door != "Resume":
            return fit(keras, tmp_path, ids, validation_data=(held, held), kill=kill, **settings)
        resume = orbitlite.callbacks.Resume(tmp_path, **settings)
        return counter(keras).fit(ids, ids, validation_data=(held, held), callbacks=[resume])

    with contextlib.suppress(Killed):
        run(0, kill=3 if door == "killed fit" else None)
    with pytest.raises(orbitlite.CheckpointError, match=r"divided anew.*accepts the leak"):
        run(1)
    run(1, restart_input=True)
    run(1)


@pytest.mark.thorough
def test_a_new_day_with_another_optimizer_starts_from_the_last_weights(keras, tmp_path):
    fit(keras, tmp_path, A, epochs=1)
    (model := counter(keras)).compile(keras.optimizers.Adagrad(0.0), model.loss)
    assert fit(keras, tmp_path, B, model=model, epochs=1) == [[1], [0], [0]]


@pytest.mark.costly
def test_restart_input_gives_the_unfinished_epoch_a_whole_pass(keras, tmp_path):
    killed(keras, tmp_path, A, kill=10)
    assert fit(keras, tmp_path, B, restart_input=True) == [[1, 2], [1], [0]]
    assert fit.batches == [*range(6)]


@pytest.mark.costly
@pytest.mark.parametrize(
    "before, after, batches",
    [
        ({}, {"batch_size": 4}, [1, 2, 0, 1, 2]),
        ({"steps_per_epoch": 6}, {"batch_size": 4, "steps_per_epoch": 3}, [1, 2, 0, 1, 2]),
        pytest.param({}, {"batch_size": 12}, [0, 0], marks=pytest.mark.thorough),
        pytest.param({}, {"accumulation": 2}, [1, 2, 0, 1, 2], marks=pytest.mark.thorough),
    ],
)
def test_an_epoch_ends_with_its_examples_at_another_step_size(
    keras, tmp_path, before, after, batches
):
    killed(keras, tmp_path, A, kill=3, **before)
    counts = fit(keras, tmp_path, A, **after)
    assert fit.batches == batches
    assert counts[0] == ([2, 3] if "accumulation" in after else [2])  # The first four count double.


@pytest.mark.costly
def test_unseeded_validation_data_draws_alike_after_a_restart(keras, tmp_path, unseeded):
    def history(folder, **settings):
        rows = tf.data.Dataset.range(36).shuffle(36).map(lambda i: (i, i))
        validation = {"validation_data": rows.batch(9), "validation_steps": 1, "batch_size": 6}
        fit(keras, tmp_path / folder, A, **validation, **settings)
        return fit.last.history.history["val_loss"]

    with pytest.raises(Killed):
        history("broken", kill=4)
    assert history("broken") == history("unbroken")
    data = tf.data.Dataset.range(36).shuffle(36).map(lambda i: (i, i)).batch(1)
    evaluators = [
        orbitlite.Evaluator(keras.layers.Rescaling(1.0), lambda _, p: p, data) for _ in "ab"
    ]
    assert len({float(each.evaluate(3)["loss"]) for each in evaluators * 2}) == 1


@pytest.mark.thorough
def test_other_validation_data_alone_resumes_the_run(keras, tmp_path):
    def batches(ids):
        while True:
            yield ids, ids

    killed(keras, tmp_path, A, kill=10, validation_data=batches(B), validation_steps=2)
    counts = fit(keras, tmp_path, A, validation_data=batches(C[:4]), validation_steps=2)
    assert (counts, fit.batches) == ([[2], [0], [0]], [3, 4, 5])
