"""`raise`, `skip` and `rollback`, in every plan and on several replicas."""

import importlib
import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite.reporting._metrics_file import MetricsFile
from tests.checkpoint.small_runs import X, Y, bits, trainer_of

everywhere = pytest.mark.parametrize(
    "flavour, replicas, plan",
    [
        ("keras", 1, "eager"),
        ("tf_keras", 1, "graph"),
        ("keras", 1, "xla_step"),
        ("tf_keras", 1, "xla_loop"),
        ("keras", 2, "graph"),
        ("tf_keras", 2, "xla_step"),
    ],
)


def batches(*bad):
    """Returns 11 batches, of which those counted here from 1 have a NaN in their last row."""
    x = X.copy()
    x[[4 * batch - 1 for batch in bad]] = np.nan
    return tf.data.Dataset.from_tensor_slices((x, Y)).batch(4, drop_remainder=True)


def trainer_in(flavour, replicas, plan, data, **options):
    devices = [f"CPU:{i}" for i in range(replicas)]
    strategy = None
    if replicas > 1:
        strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    return trainer_of(importlib.import_module(flavour), data, strategy, plan=plan, **options)


def controller_of(trainer, folder, steps_per_loop=2, **settings):
    return orbitlite.Controller(
        global_step=trainer.global_step,
        trainer=trainer,
        strategy=trainer.strategy,
        steps_per_loop=steps_per_loop,
        checkpoint_manager=orbitlite.CheckpointManager(folder, trainer, every_steps=4),
        reporters=[MetricsFile(folder / "metrics.jsonl")],
        **settings,
    )


@everywhere
@pytest.mark.sampled
def test_skip_drops_the_whole_step_counts_it_and_has_a_limit(flavour, replicas, plan):
    options = {"non_finite": "skip", "max_skips_in_a_row": 2, "ema_decay": 0.9}
    trainer = trainer_in(flavour, replicas, plan, batches(2, 3, 6, 7, 8), **options)
    trainer.train(1)
    before = bits(trainer, "model", "optimizer", "averages")
    assert trainer.train(2)["skipped_updates"] == 2
    assert bits(trainer, "model", "optimizer", "averages") == before
    assert np.isfinite(trainer.train(3)["loss"])
    assert (int(trainer.global_step.numpy()), int(trainer.optimizer.iterations.numpy())) == (6, 3)
    with pytest.raises(FloatingPointError, match="At step 8.*`max_skips_in_a_row` = 2"):
        trainer.train(4)


@everywhere
@pytest.mark.sampled
def test_rollback_equals_a_run_without_those_batches(tmp_path, flavour, replicas, plan):
    trainer = trainer_in(flavour, replicas, plan, batches(7, 8), non_finite="rollback")
    controller = controller_of(trainer, tmp_path)
    controller.train(7)
    rolled_back = bits(trainer)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [2, 4, 6, 7]

    # Step 7 was bad, and then step 5 on the batch after it. So batches 5 to 8 are left out.
    feed = trainer.checkpointed_input()
    controller.restore_checkpoint(f"{tmp_path}/ckpt-4")
    feed.rewind()
    feed.skip(8)
    trainer.train(2), trainer.train(1)
    assert bits(trainer) == rolled_back

    # Without a Controller to go back, as with "raise", the error names the first bad step.
    feed.rewind()
    with pytest.raises(FloatingPointError, match="at step 14, whose update was not applied"):
        trainer.train(9)


def test_raise_leaves_the_last_good_checkpoint_the_newest(tmp_path):
    controller = controller_of(trainer_of(tf_keras, batches(6)), tmp_path)
    with pytest.raises(FloatingPointError, match="at step 6"):
        controller.train(8)
    with pytest.raises(FloatingPointError, match="Step 6 was not saved.*moving_mean"):
        controller.save_checkpoint()
    assert controller.checkpoint_manager.checkpoints == [f"{tmp_path}/ckpt-4"]


def test_rollbacks_pass_all_of_a_loops_bad_batches_and_are_counted_across_restarts(tmp_path):
    options = {"non_finite": "rollback", "max_rollbacks": 1}
    trainer = trainer_of(tf_keras, batches(1, 3, 9), **options)
    controller = controller_of(trainer, tmp_path, steps_per_loop=4)
    controller.train(4)
    controller.checkpoint_manager.close()
    with pytest.raises(FloatingPointError, match="step 6, after `max_rollbacks` = 1"):
        controller_of(trainer, tmp_path).train(8)


def test_a_rollback_repeats_the_evaluations_that_it_took_back(tmp_path):
    class Evaluator(orbitlite.AbstractEvaluator):
        def evaluate(self, _):
            return {}

    trainer = trainer_of(tf_keras, batches(4), non_finite="rollback")
    controller_of(trainer, tmp_path, 1, evaluator=Evaluator()).train_and_evaluate(5, -1, 2)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if line["split"] == "eval"] == [2, 4, 5]


class Wrapper:
    def __init__(self, trainer):
        self.trainer = trainer

    def __getattr__(self, name):
        return getattr(self.trainer, name)


@pytest.mark.parametrize("wrap", [lambda trainer: trainer, Wrapper], ids=["itself", "wrapped"])
def test_rollback_needs_checkpoints(wrap):
    trainer = wrap(trainer_of(tf_keras, batches(), non_finite="rollback"))
    with pytest.raises(ValueError, match="orbitlite.CheckpointManager"):
        orbitlite.Controller(
            global_step=trainer.global_step, trainer=trainer, steps_per_loop=1
        ).train(1)
