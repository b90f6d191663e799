"""What each worker runs for `test_record_files`: jobs that go on where other workers stopped."""

import json
import pathlib
import sys
import time

import keras
import tensorflow as tf

import orbitlite
from orbitlite.data import RecordFiles

EXAMPLES = 120


class Tally(tf.Module):
    """With the loss below and SGD(1), each weight counts the uses of its example."""

    def __init__(self):
        self.counts = tf.Variable(tf.zeros([EXAMPLES]))

    def __call__(self, ids):
        return tf.reduce_sum(tf.one_hot(ids, EXAMPLES) * self.counts, axis=1)


class Outputs(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return -y_pred


def parse(records):
    return (tf.strings.to_number(records, tf.int64),) * 2


def tally(data, strategy=None, **options):
    with (strategy or tf.distribute.get_strategy()).scope():
        model, optimizer = Tally(), keras.optimizers.SGD(1.0)
    loss, options = Outputs(reduction="sum"), orbitlite.TrainerOptions(plan="graph", **options)
    return orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)


def go_on(folder, trainer, *loops, **arguments):
    """Resumes the run in `folder` for some loops, and returns how often each example was used."""
    with orbitlite.CheckpointManager(folder, trainer, **arguments) as manager:
        manager.restore_or_initialize()
        for steps in loops:
            trainer.train(steps)
        manager.save()
    return trainer.model.counts.numpy().astype(int).tolist()


class GatheringEvaluator(orbitlite.Evaluator):
    def compute_loss(self, batch, training):
        tf.distribute.get_replica_context().all_reduce("sum", tf.constant(1.0))
        return tf.cast(batch[0], tf.float32), batch[0]


def main(folder, steps):
    strategy = orbitlite.distribute.get_strategy("multi_worker_mirrored", connect_timeout=120)
    files, results = folder / "data", {}
    for name, repeat in {"once": False, "repeated": True}.items():
        data = RecordFiles(files, 11, parse, shuffle=True, repeat=repeat)
        results[name] = go_on(
            folder / name, trainer := tally(data, strategy), steps * (1 + 3 * repeat)
        )
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.FILE
    names = tf.data.Dataset.list_files(f"{folder}/plain/*")
    by_file = names.interleave(tf.data.TFRecordDataset).shuffle(9).batch(11).map(parse)
    run = folder / f"by_file_{strategy.num_replicas_in_sync}"
    for loop in (3, -1):
        results["by file"] = go_on(run, tally(by_file.with_options(options), strategy), loop)
    data = RecordFiles(files, 11, parse)
    evaluator = GatheringEvaluator(trainer.model, Outputs(), data, strategy=strategy)
    results["mean"] = float(evaluator.evaluate()["loss"])
    results["rows"] = orbitlite.predict(keras.layers.Identity(), data, strategy=strategy).tolist()
    # Some workers have no record or no row of a batch, and one is slow.
    delay = 0.0 if orbitlite.distribute.is_chief(strategy) else 0.2

    def slowly(records):
        late = tf.numpy_function(lambda x: time.sleep(delay) or x, [records], tf.string)
        return parse(tf.ensure_shape(late, records.shape))

    data = RecordFiles(folder / "single", 2, slowly, shuffle=True, repeat=True)
    for _ in range(2):
        results["single"] = go_on(folder / "single_run", tally(data, strategy), 2)
    if orbitlite.distribute.is_chief(strategy):
        (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
