"""The learning rate, gradient norm, loss scale and rates, against values worked out in NumPy."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import orbitlite
from orbitlite.reporting._log_lines import LogLines
from orbitlite.reporting._metrics_file import MetricsFile
from orbitlite.utils import SummaryManager
from tests.reporting import runs
from tests.reporting.runs import X, Y
from tests.toy_runners import summary_steps


def by_hand(steps, last_rows=None):
    """Returns the rate and the gradient norm of each step of SGD on `runs.line`, from 1."""
    x, weights, readings = np.c_[X, np.ones(len(X))], np.zeros((4, 1)), {}
    for step in range(steps):
        rows = slice(last_rows if step + 1 == steps else None)
        gradient = 2 * x[rows].T @ (x @ weights - Y)[rows] / len(x[rows])
        rate = 0.1 * 0.9**step
        readings[step + 1] = {"learning_rate": rate, "gradient_norm": np.linalg.norm(gradient)}
        weights -= rate * gradient
    return readings


def decaying(keras, optimizers=None):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    return lambda: (optimizers or keras.optimizers).SGD(schedule)


@pytest.mark.parametrize(
    ("replicas", "plan"), [(1, "eager"), (1, "graph"), (1, "xla_loop"), (2, "xla_step")]
)
def test_readings_are_those_of_a_loops_last_step(keras, replicas, plan):
    strategy = runs.mirrored() if replicas > 1 else None
    trainer = runs.trainer_for(keras, strategy=strategy, optimizer=decaying(keras), plan=plan)
    assert trainer.diagnostics() == {}
    for steps, step in [(3, 3), (1, 4), (2, 6)]:
        assert list(trainer.train(steps)) == ["loss"]
        expected = {"examples_per_step": 8, **by_hand(6)[step]}
        assert trainer.diagnostics() == pytest.approx(expected, rel=1e-4)


def test_a_loop_that_the_data_ends_has_the_readings_of_its_last_step_and_counts_each_example():
    data = tf.data.Dataset.from_tensor_slices((np.tile(X, (4, 1))[:29], np.tile(Y, (4, 1))[:29]))
    optimizer = decaying(tf_keras, tf_keras.optimizers.legacy)
    trainer = runs.trainer_for(tf_keras, data.batch(8), optimizer=optimizer)
    trainer.train(2)
    trainer.train(10)
    expected = {"examples_per_step": (8 + 5) / 2, **by_hand(4, last_rows=5)[4]}
    assert trainer.diagnostics() == pytest.approx(expected, rel=1e-4)


def test_the_norm_is_taken_before_clipping_over_the_whole_window():
    trainer = runs.trainer_for(tf_keras, clip_norm=0.01, accumulation_steps=2)
    trainer.train(1)
    expected = {"examples_per_step": 16, **by_hand(1)[1]}
    assert trainer.diagnostics() == pytest.approx(expected, rel=1e-4)


def test_diagnostics_report_the_loss_scale_overflows_and_skipped_updates(keras):
    model = runs.line(keras, dtype="mixed_float16")
    data = tf.data.Dataset.from_tensors((X, 4 * Y)).repeat()
    options = orbitlite.TrainerOptions(plan="graph", non_finite="skip")
    optimizer = keras.optimizers.SGD(0.01)
    trainer = orbitlite.Trainer(model, optimizer, runs.squared_error, data, options=options)
    trainer.train(8)
    values, overflows = trainer.diagnostics(), 8 - int(optimizer.iterations.numpy())
    assert values["loss_scale_overflows"] == overflows > 0
    assert values["loss_scale"] == 2.0 ** (15 - overflows)
    assert values["skipped_updates"] == 0
    assert 1 < values["gradient_norm"] < 100  # Unscaled.

    bad = tf.data.Dataset.from_tensor_slices(([X, X, X], [Y, Y * np.nan, Y]))
    trainer = runs.trainer_for(keras, bad, non_finite="skip")
    trainer.train(3)
    assert trainer.diagnostics()["skipped_updates"] == 1


def test_each_optimizer_of_an_own_step_has_its_readings():
    class Two(orbitlite.Trainer):
        def step(self, batch):
            def loss():
                return runs.squared_error(batch[1], self.model(batch[0]))

            self.minimize(loss, self.optimizer, self.model.weights[:1])
            self.minimize(loss, self.other, self.model.weights[1:])

    data = tf.data.Dataset.from_tensors((X, Y))
    trainer = Two(runs.line(tf_keras), tf_keras.optimizers.SGD(0.5), None, data)
    trainer.other = tf_keras.optimizers.SGD(0.25)
    trainer.train(1)
    values = trainer.diagnostics()
    assert (values["learning_rate"], values["learning_rate_2"]) == (0.5, 0.25)
    assert values["gradient_norm"] != values["gradient_norm_2"]
    assert values["examples_per_step"] == 8


def test_diagnostics_reach_the_logs_the_file_and_tensorboard_but_not_actions(tmp_path, capsys):
    trainer = runs.trainer_for(tf_keras, optimizer=decaying(tf_keras), flops_per_example=1e6)
    outputs, reporters = [], [LogLines(), MetricsFile(tmp_path / "metrics.jsonl")]
    controller, listener = runs.controller_for(
        trainer, reporters=reporters, summary_dir=str(tmp_path), train_actions=[outputs.append]
    )
    controller.train(8)
    assert [list(output) for output in outputs] == [["loss"]] * 2

    measured = listener.loops[8]
    assert measured["examples_per_second"] == pytest.approx(8 * listener.rates[8])
    assert measured["flops_per_second"] == pytest.approx(8e6 * listener.rates[8])
    assert measured["learning_rate"] == pytest.approx(by_hand(8)[8]["learning_rate"])
    record = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert record.items() > measured.items()
    events = EventAccumulator(str(tmp_path)).Reload()
    shown = {tag: events.Tensors(tag)[-1] for tag in measured}
    numbers = {tag: float(tf.make_ndarray(event.tensor_proto)) for tag, event in shown.items()}
    assert numbers == pytest.approx(measured)
    assert events.SummaryMetadata("gradient_norm") == events.SummaryMetadata("loss")
    assert {event.step for event in shown.values()} == {8}

    *_, trained, closing = capsys.readouterr().out.splitlines()
    for part in ["examples/s", "GFLOP/s", "learning_rate: 0.0478297", "gradient_norm: "]:
        assert part in trained
    assert closing.startswith(" time | step      8 |")
    assert all(part in closing for part in ["steps/s", "examples/s", "compiling "])
    assert listener.totals == [controller.totals]
    assert (controller.totals.steps, controller.totals.examples) == (8, 64)


def test_a_custom_summary_manager_gets_the_diagnostics(tmp_path):
    trainer = runs.trainer_for(tf_keras)
    manager = SummaryManager(tmp_path, tf.summary.scalar, trainer.global_step)
    runs.controller_for(trainer, summary_manager=manager)[0].train(4)
    assert summary_steps(tmp_path)["gradient_norm"] == [4]


@pytest.mark.parametrize("count", [0, -1.0, "1e9", float("inf")])
def test_a_bad_flop_count_is_refused(count):
    with pytest.raises(ValueError, match="`flops_per_example` is .*Use a number above 0"):
        orbitlite.TrainerOptions(flops_per_example=count)
