"""A tiny experiment for the tests, which is also a binary: `python -m tests.cli.line`."""

import dataclasses
import json

from orbitlite import cli

SHORT = {"plan": "eager", "train_steps": 4, "steps_per_loop": 2, "validation_interval": 2}


@dataclasses.dataclass
class Task:
    rate: float = 0.1
    rows: int = 0  # If given, it trains on an `ArraySource` of that many rows.
    key: str = ""
    url: str = ""
    headers: list[str] = dataclasses.field(default_factory=list)
    metric: str = "distance"  # The name of a mean absolute error.
    chatty: bool = False
    fails: bool = False


def halved(labels, predictions):
    return abs(labels - predictions) / 2


def build(config, strategy):
    import numpy as np
    import tensorflow as tf
    import tf_keras

    import orbitlite

    task = config.task
    for _ in range(task.chatty * 5):
        print("Reading", task.url, flush=True)
    if task.fails:
        raise RuntimeError(f"Cannot read {task.url}")
    x = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer="zeros")])
    model.build(x.shape)
    loss, data = tf_keras.losses.MeanSquaredError(), tf.data.Dataset.from_tensors((x, 2 * x))
    optimizer = tf_keras.optimizers.SGD(task.rate)
    metrics = [
        tf_keras.metrics.MeanAbsoluteError(name=task.metric),
        tf_keras.metrics.MeanMetricWrapper(halved, name="halved"),
    ]
    train_data = data.repeat()
    if task.rows:
        train_data = orbitlite.data.ArraySource((x[: task.rows],) * 2, 2, repeat=True)
    return (
        orbitlite.Trainer(model, optimizer, loss, train_data, options=config.trainer),
        orbitlite.Evaluator(model, loss, data, metrics=metrics, plan="eager"),
    )


def register():
    cli.register_experiment("line", task=Task, defaults={"trainer": SHORT})(build)


def run(folder, override="", mode="train", **arguments):
    return cli.run_experiment("line", mode, folder, params_override=override, **arguments)


def rewrite_config(checkpoint, **sections):
    """Gives a manifest those settings, as an earlier release would have written them."""
    from orbitlite.checkpoint._format import checksum

    record = json.loads((path := checkpoint / "manifest.json").read_text())
    del record["crc32"]
    for name, settings in sections.items():
        record["config"][name] |= settings
    path.write_text(json.dumps({**record, "crc32": checksum(record)}))


if __name__ == "__main__":
    register()
    cli.main()
