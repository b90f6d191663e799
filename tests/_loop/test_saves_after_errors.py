"""A run that is saved after an error resumes to the same bits, or else it is not saved."""

import itertools

import keras
import pytest
import tensorflow as tf

import orbitlite
from orbitlite._base import signal_count
from orbitlite._input.python.iterator_reader import IteratorReader
from tests._loop.test_default_saves import Rows, steps_in, summer_job
from tests.checkpoint.small_runs import X, Y, bits, source, trainer_of

SPEC = tf.TensorSpec([4, 3]), tf.TensorSpec([4, 1])


def halve_the_rate(optimizer):
    optimizer.learning_rate.assign(optimizer.learning_rate * 0.5)


def negate_the_weights(model):
    for weight in model.trainable_weights:
        weight.assign(-weight)


def fail(*_):
    raise OSError("broken")


def controller_of(trainer, manager, **settings):
    return orbitlite.Controller(
        global_step=trainer.global_step,
        trainer=trainer,
        steps_per_loop=10,
        checkpoint_manager=manager,
        reporters=[],
        **settings,
    )


def test_an_interrupted_loop_keeps_its_end_through_train_calls_for_past_steps(tmp_path):
    def run(folder, bad=-1):
        keras.utils.set_random_seed(1)
        trainer = trainer_of(keras, orbitlite.data.Batches(Rows(bad), element_spec=SPEC))
        with orbitlite.CheckpointManager(tmp_path / folder, trainer) as manager:
            actions = [lambda _: halve_the_rate(trainer.optimizer)]
            controller = controller_of(trainer, manager, train_actions=actions)
            for step in (20, 40):
                controller.train(step)
        return bits(trainer)

    with pytest.raises(OSError, match="broken"):
        run("broken", bad=23)
    assert steps_in(tmp_path / "broken") == [20, 23]
    assert run("broken") == run("unbroken")


@pytest.mark.parametrize("fault", ["rate", "weights", "evaluator", "evaluation in an action"])
def test_a_call_that_changed_the_run_before_it_raised_is_not_saved(tmp_path, fault):
    trainer = trainer_of(keras, source())

    class Evaluator(orbitlite.AbstractEvaluator):
        def evaluate(self, num_steps):
            if fault == "evaluator":  # As one does that swaps averaged weights in.
                negate_the_weights(trainer.model)
            fail()

    class Counting:
        calls = 0

        def __call__(self, _):
            self.calls += 1
            controller.evaluate()

    actions = {
        "rate": [lambda _: fail(halve_the_rate(trainer.optimizer))],
        "weights": [lambda _: fail(negate_the_weights(trainer.model))],
        "evaluation in an action": [Counting()],
    }
    with orbitlite.CheckpointManager(tmp_path, trainer) as manager:
        settings = {"evaluator": Evaluator(), "train_actions": actions.get(fault)}
        controller = controller_of(trainer, manager, **settings)
        with pytest.raises(OSError, match="broken"):
            controller.train_and_evaluate(10)
    assert steps_in(tmp_path) == []


def test_a_loop_whose_action_raised_is_reported_with_its_rate_after_the_restart(tmp_path):
    rates = []

    class Rates(orbitlite.reporting.Reporter):
        def trained(self, step, output, steps_per_second):
            rates.append((step, steps_per_second > 0))

    def run(action):
        manager, controller = summer_job(tmp_path, train_actions=[action], reporters=[Rates()])
        with manager:
            controller.train(4)

    with pytest.raises(OSError, match="broken"):
        run(fail)
    run(len)
    assert rates == [(2, True), (4, True)]


def fit(folder, callback, **settings):
    keras.utils.set_random_seed(1)
    model = trainer_of(keras, source()).model
    model.compile(keras.optimizers.Adam(0.01), "mse")
    settings |= {"model_dir": folder, "options": orbitlite.TrainerOptions(plan="graph")}
    return orbitlite.fit(model, X, Y, 11, 3, 0, [callback], **settings).history


def test_a_callback_that_lowered_the_rate_before_it_raised_is_not_saved(tmp_path):
    class Halve(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            fail(halve_the_rate(self.model.optimizer))

    with pytest.raises(OSError, match="broken"):
        fit(tmp_path, Halve())
    assert steps_in(tmp_path) == []


def test_an_interrupted_validation_is_repeated_from_its_start(tmp_path):
    class Collect(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.losses = []

        def on_test_batch_end(self, batch, logs):
            self.losses.append(logs["loss"])

    def run(folder, bad=-1):
        held_out = orbitlite.data.Batches(iter(Rows(bad)), element_spec=SPEC)
        settings = {"validation_data": held_out, "validation_steps": 3}
        return fit(tmp_path / folder, collect := Collect(), **settings), collect.losses

    with pytest.raises(OSError, match="broken"):
        run("broken", bad=5)
    assert steps_in(tmp_path / "broken") == [8]
    assert run("broken") == run("unbroken")


def test_fit_reads_the_callbacks_state_once_an_epoch(tmp_path):
    class Counting(keras.callbacks.Callback):
        reads = 0

        def get_state(self):
            self.reads += 1

        def set_state(self, state):
            pass

    fit(tmp_path, counting := Counting(), validation_data=(X, Y), checkpoint_every_steps=1000)
    assert counting.reads == 3 + 1  # The last is for the final checkpoint.


def test_a_source_that_cannot_be_opened_again_keeps_its_bookmark():
    class Gone(Rows):
        def __iter__(self):
            return super().__iter__() if self.bad > 0 else map(fail, [0])

    reader = IteratorReader(Gone(5, signal_count.increment))
    list(itertools.islice(reader, 5))
    bookmark = reader.mark()
    with pytest.raises(OSError, match="broken"):
        next(reader)
    assert reader.mark() == bookmark


def test_a_manager_that_is_assigned_during_a_run_saves_after_an_error(tmp_path):
    trainer = trainer_of(keras, source())

    def action(_):
        if controller.checkpoint_manager is second:
            fail()
        controller.checkpoint_manager = second

    with (
        orbitlite.CheckpointManager(tmp_path / "first", trainer) as first,
        orbitlite.CheckpointManager(tmp_path / "second", trainer) as second,
    ):
        controller = controller_of(trainer, first, train_actions=[action])
        with pytest.raises(OSError, match="broken"):
            controller.train(40)
    assert (tmp_path / "second" / "ckpt-20").exists()
