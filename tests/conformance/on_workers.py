"""What each process of `test_workers` runs. It writes its results to a file of its own."""

import functools
import gc
import importlib
import itertools
import pathlib
import pickle
import sys

import numpy as np
import tensorflow as tf

import orbitlite
from orbitlite._placement.placement import placement_of
from tests import thinning
from tests._engine import small_models
from tests.conformance import scenarios

CASES = thinning.pairwise(
    [*itertools.product(thinning.FLAVOURS, ("graph", "xla_step"), scenarios.ALL)]
)


class Tally(tf.Module):
    """With the loss below and SGD, each example that is trained on lowers its own entry."""

    def __init__(self):
        self.counts = tf.Variable(tf.zeros([24]))

    def __call__(self, ids):
        return tf.reduce_sum(tf.one_hot(ids, 24) * self.counts, axis=1)


def tally(keras, strategy, data, epochs=1, plan="graph"):
    """Returns the step after each epoch, and how often each example was trained on."""

    class Outputs(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return -y_pred

    with strategy.scope():
        model, optimizer = Tally(), keras.optimizers.SGD(1.0)
    loss, options = Outputs(reduction="sum"), orbitlite.TrainerOptions(plan=plan)
    trainer = orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)
    steps = []
    for _ in range(epochs):
        trainer.train(-1)
        steps.append(int(trainer.global_step.numpy()))
    evaluated = orbitlite.Evaluator(model, loss, data, strategy=strategy).evaluate(-1)
    return {"steps": steps, "counts": model.counts.numpy().tolist(), "sum": -evaluated["loss"]}


def parse_ids(lines):
    return (tf.strings.to_number(lines, tf.int64),) * 2


def uneven(batches, input_context):
    worker = input_context.input_pipeline_id
    ids = tf.data.Dataset.range(10 * worker, 10 * worker + 2 * batches[worker])
    return ids.map(lambda i: (i, i)).batch(2)


def all_examples(keras, strategy, folder):
    """Returns what an `OverAllExamples` gets of several kinds of data, on this worker."""

    def seen(data, loss=lambda _, y_pred: y_pred):
        calls = []
        metric = orbitlite.metrics.OverAllExamples(lambda y, _: calls.append(y) or len(y), "count")
        evaluator = orbitlite.Evaluator(model, loss, data, strategy=strategy, metrics=[metric])
        return evaluator.evaluate()["count"], [[row.tolist() for row in y] for y in calls]

    with strategy.scope():
        model = Tally()
        model.counts.assign(np.arange(24.0, dtype="float32"))
        compiled = keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Identity()])
        compiled.compile(loss="mse", metrics=[orbitlite.metrics.OverAllExamples(np.dot)])
    texts = tf.ragged.constant([[b"a" * i] * (i % 3) for i in range(9)])
    records = orbitlite.data.RecordFiles(folder / "ids.txt", 5, parse_ids)
    return {
        "arrays": seen(orbitlite.data.ArraySource((np.arange(9),) * 2, 4)),
        "texts": seen(tf.data.Dataset.from_tensor_slices((np.arange(9), texts)).batch(4)),
        "uneven": seen(functools.partial(uneven, (1, 3))),
        "coupled": seen(functools.partial(uneven, (1, 3)), lambda _, p: p / tf.reduce_sum(p)),
        "one has none": seen(functools.partial(uneven, (0, 2)))[0],
        "files": seen(records),
        "compiled": orbitlite.evaluate(compiled, records, verbose=0)[1],
    }


def whole_run(keras, strategy, folder):
    """Runs a Controller with a tuned plan, summaries and an export, all in one folder."""
    with strategy.scope():
        model, optimizer = scenarios.mlp(keras), keras.optimizers.SGD(0.1)
    arrays, loss = (scenarios.FEATURES, scenarios.TARGETS), keras.losses.MeanSquaredError()
    data = orbitlite.data.ArraySource(arrays, 8, shuffle=True, repeat=True)
    trainer = orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy)
    trainer.expect_steps(10**8)
    trainer.train(20)
    files = orbitlite.actions.ExportFileManager(str(folder / "export"))
    evaluator = orbitlite.Evaluator(
        model, loss, orbitlite.data.ArraySource(arrays, 8), strategy=strategy
    )
    with strategy.scope():
        exported = Tally()
    orbitlite.Controller(
        global_step=trainer.global_step,
        trainer=trainer,
        evaluator=evaluator,
        strategy=strategy,
        steps_per_loop=10,
        summary_interval=10,
        summary_dir=str(folder),
        eval_summary_dir=str(folder / "eval"),
        eval_actions=[orbitlite.actions.ExportSavedModel(exported, files, {})],
    ).train_and_evaluate(train_steps=30, eval_interval=20)
    weights = scenarios.weights_of(strategy, model)
    return {"plan": trainer.plan, "weights": weights, "diagnostics": trainer.diagnostics()}


def sharded(keras, strategy, folder, rule, shard_optimizer):
    """Returns the weights and averages of a run that was resumed, and the share of slots held."""
    options = {"rule": rule, "ema_decay": 0.5, "shard_optimizer": shard_optimizer}
    folder /= f"{rule.__name__}{shard_optimizer}"
    for _ in range(2):
        trainer = small_models.trainer_of(keras, strategy, model={"blocks": 0}, **options)
        with orbitlite.CheckpointManager(folder, trainer) as saves:
            saves.restore_or_initialize()
            outcome = small_models.outcome(trainer, 1)
            saves.save()
    averages = [average.numpy().ravel() for _, average in trainer.averages]
    return np.hstack([outcome, *averages]), small_models.share_held(trainer)


def addends(worker):
    """Buffers that are packed together, two too large for that, and one of another type."""
    random = np.random.default_rng(worker)
    kinds = [((), "f"), ((5, 3), "f"), ((1 << 17,), "f"), ((1 << 18,), "f"), ((4,), "d")]
    return [random.normal(size=shape).astype(dtype) for shape, dtype in kinds]


def sums(strategy):
    placement = placement_of(strategy)

    def add(_):
        return placement.all_sum([tf.identity(array) for array in addends(placement.workers.index)])

    return [total.numpy() for total in tf.function(lambda: placement.run(add, [0]))()]


def main(folder):
    strategy = orbitlite.distribute.get_strategy("multi_worker_mirrored", connect_timeout=120)
    results = {"sums": sums(strategy)}
    for name, plan, scenario in CASES:
        keras = importlib.import_module(name)
        results[name, plan, scenario.__name__] = scenario(keras, strategy, plan)
        gc.freeze()  # As in conftest.py.
    for batches in ((5, 3), (5, 0), (0, 5)):
        results[batches] = tally(keras, strategy, functools.partial(uneven, batches), epochs=2)
    lines = tf.data.TextLineDataset(str(folder / "ids.txt")).shuffle(24)
    ids = lines.map(parse_ids)
    results["one file"] = tally(keras, strategy, ids.batch(5), epochs=2)
    records = orbitlite.data.RecordFiles(folder / "ids.txt", 5, parse_ids, shuffle=True)
    results["record files"] = tally(keras, strategy, records, epochs=2)
    for rule in (small_models.adamw, small_models.adagrad):
        results[rule.__name__] = [
            sharded(keras, strategy, folder, rule, on) for on in (False, True)
        ]
    results["all examples"] = all_examples(keras, strategy, folder)
    results["whole run"] = whole_run(keras, strategy, folder / "run")
    is_chief = orbitlite.distribute.is_chief(strategy)
    (folder / f"{'chief' if is_chief else 'other'}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
