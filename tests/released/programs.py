"""Programs that use only released names, and whose run folders are kept for each release.

Each takes a Keras, a folder and a part: "first" stops midway, and "whole" goes on to the end from
whatever the folder holds. Initial weights follow from `seed`, so a run that is resumed under
another seed can reach the recorded result only through its checkpoint.

Do not change what a program computes: its folder was written by a release.
"""

import contextlib
import functools
import os
import signal

import numpy as np
import tensorflow as tf

import orbitlite
from orbitlite import TrainerOptions, actions, callbacks, cli

X = np.sin(np.arange(120, dtype=np.float32)).reshape(40, 3)
Y = X[:, :1] - X[:, 1:2] * X[:, 2:]


def _seeded(model, seed):
    for index, variable in enumerate(model.trainable_variables):
        values = np.cos(seed + 7 * index + np.arange(np.prod(variable.shape), dtype=np.float32))
        variable.assign(values.reshape(variable.shape) / 2)
    return model


def _mlp(keras, seed, dropout=0.25, model=None):
    layers = keras.layers
    inputs = keras.Input((3,))
    x = layers.BatchNormalization()(layers.Dense(4, "tanh", use_bias=False, name="up")(inputs))
    return _seeded(
        (model or keras.Model)(inputs, layers.Dense(1)(layers.Dropout(dropout)(x))), seed
    )


def _much_dropout(keras, seed):
    """One layer draws twice in a row, and another before, inside and after a graph loop."""

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.up, self.down = keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)
            self.twice, self.looped = keras.layers.Dropout(0.2), keras.layers.Dropout(0.1)

        def call(self, x, training=False):
            def body(i, x):
                return i + 1, self.looped(x, training=training)

            x = self.twice(self.twice(self.up(x), training=training), training=training)
            x = tf.while_loop(lambda i, _: i < 3, body, body(0, x), maximum_iterations=2)[1]
            return self.down(body(0, x)[1])

    model = Model()
    model(X)
    return _seeded(model, seed)


def _weights(model):
    return np.concatenate([w.ravel() for w in model.get_weights() if w.dtype == np.float32])


def _shuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(40, seed=1).batch(8, True).repeat()


def _trainer(keras, model, data, strategy=None, **options):
    with (strategy or tf.distribute.get_strategy()).scope():
        model, optimizer = model(), keras.optimizers.Adam(0.02)
    options = TrainerOptions(**{"plan": "graph", "ema_decay": 0.8, "seed": 5, **options})
    loss = keras.losses.MeanSquaredError()
    return orbitlite.Trainer(model, optimizer, loss, data, strategy=strategy, options=options)


def _run(trainer, manager, part, evaluator=None, **settings):
    controller = orbitlite.Controller(
        global_step=trainer.global_step,
        trainer=trainer,
        evaluator=evaluator,
        strategy=trainer.strategy,
        steps_per_loop=2,
        checkpoint_manager=manager,
        reporters=[],
        **settings,
    )
    steps = 4 if part == "first" else 8
    controller.train_and_evaluate(steps, eval_interval=4) if evaluator else controller.train(steps)
    with trainer.averaged_weights():
        averages = _weights(trainer.model)
    return {"weights": _weights(trainer.model), "averages": averages}


def trainer(keras, folder, part, seed):
    """Accumulation, clipping, a layer that is frozen on the way, and an action with state."""

    def freeze(_):
        if int(trainer.global_step) == 2:
            trainer.set_trainable(trainer.model.get_layer("up"), False)

    options = {"accumulation_steps": 2, "clip_norm": 0.5}
    trainer = _trainer(keras, lambda: _mlp(keras, seed), _shuffled(), **options)
    data = orbitlite.data.ArraySource((X, Y), 40)
    evaluator = orbitlite.Evaluator(trainer.model, keras.losses.MeanSquaredError(), data)
    worst = actions.NewBestMetric("loss")
    with orbitlite.CheckpointManager(folder, trainer, max_to_keep=1) as manager:
        results = _run(
            trainer, manager, part, evaluator, train_actions=[freeze], eval_actions=[worst]
        )
    return results | {"worst": worst.best_value}


def dropout(keras, folder, part, seed):
    data = orbitlite.data.ArraySource((X, Y), 8, shuffle=True, repeat=True)
    trainer = _trainer(keras, lambda: _much_dropout(keras, seed), data, accumulation_steps=2)
    with orbitlite.CheckpointManager(folder, trainer) as manager:
        return _run(trainer, manager, part)


def own_checkpoint(keras, folder, part, seed):
    """TensorFlow's checkpoint holds no position, so all batches are the same."""
    data = tf.data.Dataset.from_tensors((X, Y)).repeat()
    trainer = _trainer(keras, lambda: _mlp(keras, seed), data, plan="xla_loop")
    manager = tf.train.CheckpointManager(
        tf.train.Checkpoint(trainer=trainer),
        folder,
        max_to_keep=1,
        step_counter=trainer.global_step,
        checkpoint_interval=100,
    )
    return _run(trainer, manager, part)


def two_workers(keras, folder, part, seed, **options):
    def data(input_context):
        return _shuffled().shard(2, input_context.input_pipeline_id)

    strategy = orbitlite.distribute.get_strategy("multi_worker_mirrored", num_cpus=1)
    trainer = _trainer(keras, lambda: _mlp(keras, seed), data, strategy, **options)
    with orbitlite.CheckpointManager(folder, trainer) as manager:
        return _run(trainer, manager, part)


def sharded_optimizer(keras, folder, part, seed):
    return two_workers(keras, folder, part, seed, shard_optimizer=True)


def frozen_and_groups(keras, folder, part, seed):
    """The table has the 1 MiB that puts it in `frozen/`. Its rows repeat, so git stores little."""
    layers = keras.layers
    table = layers.Embedding(2**16, 4, trainable=False, name="table")
    dense = [layers.Dense(4, "tanh", name="up"), layers.Dense(1, name="head")]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table, layers.Flatten(), *dense])
    rows = np.cos(seed + np.arange(32, dtype=np.float32)).reshape(8, 4)
    table.embeddings.assign(np.tile(rows, (2**13, 1)))
    groups = [
        orbitlite.ParameterGroup("bias", optimizer=keras.optimizers.Adagrad(0.05)),
        orbitlite.ParameterGroup("up", learning_rate_scale=0.1, weight_decay=0.5),
    ]
    ids = (X * 99 + 99).astype("int32")
    data = orbitlite.data.ArraySource((ids, Y), 8, shuffle=True, repeat=True)
    trainer = _trainer(keras, lambda: _seeded(model, seed), data, groups=groups)
    with orbitlite.CheckpointManager(folder, trainer, every_steps=2) as manager:
        results = _run(trainer, manager, part)
    return {name: np.concatenate([w[:32], w[-99:]]) for name, w in results.items()}


def captured(keras, folder, part, seed):
    """A stateful RNN, and a variable that only the loss's closure holds."""
    calls = tf.Variable(0.0, trainable=False, name="calls")

    def loss(y, predicted):
        return tf.square(y - predicted) * (1 + calls.assign_add(0.5))

    rnn = keras.layers.SimpleRNN(1, stateful=True, unroll=True)
    model = _seeded(keras.Sequential([keras.Input((3, 1), batch_size=8), rnn]), seed)
    data = tf.data.Dataset.from_tensor_slices((X[..., None], Y)).batch(8, True).repeat()
    options = TrainerOptions(plan="graph", ema_decay=0.8)
    trainer = orbitlite.Trainer(model, keras.optimizers.SGD(0.05), loss, data, options=options)
    with orbitlite.CheckpointManager(folder, trainer) as manager:
        return _run(trainer, manager, part) | {"calls": calls.numpy()}


def python_source(keras, folder, part, seed):
    """Its state has a tuple and bytes. Its first row follows from `seed`, so it has to seek."""

    class Rows:
        def __init__(self):
            self.row = seed

        def __iter__(self):
            while True:
                row, self.row = self.row, (self.row + 7) % 32
                yield X[row : row + 8], Y[row : row + 8]

        def state_dict(self):
            return {"place": (self.row, b"rows")}

        def load_state_dict(self, state):
            self.row = state["place"][0]

    trainer = _trainer(keras, lambda: _mlp(keras, seed), Rows())
    with orbitlite.CheckpointManager(folder, trainer) as manager:
        return _run(trainer, manager, part)


def standard_trainer(keras, folder, part, seed):
    model, optimizer = _mlp(keras, seed, dropout=0.0), keras.optimizers.Adam(0.02)
    optimizer.build(model.trainable_variables)

    class Stepper(orbitlite.StandardTrainer):
        def train_step(self, iterator):
            x, y = next(iterator)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(y - model(x, training=True)))
            weights = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    state, step = {"model": model, "optimizer": optimizer}, optimizer.iterations
    with orbitlite.CheckpointManager(folder, state, step_counter=step) as manager:
        orbitlite.Controller(
            global_step=step,
            trainer=Stepper(_shuffled()),
            steps_per_loop=2,
            checkpoint_manager=manager,
            reporters=[],
        ).train(4 if part == "first" else 8)
    return {"weights": _weights(model)}


def mesh(keras, folder, part, seed):
    mesh = orbitlite.dtensor.create_mesh({"batch": 2, "model": 2}, device_type="CPU")
    sharding = orbitlite.dtensor.Sharding(mesh, {"up/kernel": (None, "model")})
    trainer = _trainer(keras, lambda: _mlp(keras, seed), _shuffled(), sharding)
    with orbitlite.CheckpointManager(folder, trainer) as manager:
        return _run(trainer, manager, part)


def _fit(keras, model, part, fit, *own_callbacks):
    """The first part ends by SIGTERM, in the middle of the second epoch."""

    def hear(batch, logs):
        if part == "first" and int(model.optimizer.iterations.numpy()) == 7:
            os.kill(os.getpid(), signal.SIGTERM)

    model.compile(keras.optimizers.Adam(0.02), "mse", metrics=["mae"], jit_compile=False)
    stock = [
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9.0, factor=0.5),
        keras.callbacks.LambdaCallback(on_train_batch_end=hear),
    ]
    with contextlib.suppress(orbitlite.Preempted):
        fit(X, Y, 8, 3, 0, [*stock, *own_callbacks], validation_data=(X[:16], Y[:16]))
    history = model.history.history
    return {"weights": _weights(model), "history": [history[k] for k in ("loss", "val_mae")]}


def fit(keras, folder, part, seed, kind=None):
    model, options = _mlp(keras, seed, model=kind), TrainerOptions(plan="graph", ema_decay=0.8)
    settings = {"model_dir": folder, "steps_per_loop": 2, "options": options}
    return _fit(keras, model, part, lambda *a, **k: orbitlite.fit(model, *a, **k, **settings))


def fit_own_step(keras, folder, part, seed):
    class Model(keras.Model):
        def train_step(self, data):
            return super().train_step((data[0] * 2, data[1]))

    return fit(keras, folder, part, seed, Model)


def fit_stages(keras, folder, part, seed):
    """A frozen layer, then all of them with early stopping and the best checkpoint kept."""
    model = _mlp(keras, seed)
    settings = {"model_dir": folder, "steps_per_loop": 2, "options": TrainerOptions(plan="graph")}
    model.get_layer("up").trainable = False
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    orbitlite.fit(model, X, Y, 8, 1, 0, **settings)
    model.get_layer("up").trainable = True
    settings |= {"keep_best": 1, "best_metric": "val_loss", "higher_is_better": False}
    stopper = keras.callbacks.EarlyStopping(patience=2, min_delta=9.0, restore_best_weights=True)
    fit = functools.partial(orbitlite.fit, model, **settings)
    return _fit(keras, model, part, fit, stopper)


def resume_callback(keras, folder, part, seed):
    """`model.fit` of tf_keras cannot repeat its dropout masks."""
    model = _mlp(keras, seed, dropout=0.0 if keras.__name__ == "tf_keras" else 0.25)
    if keras.__name__ == "keras":
        model.layers[3].seed_generator.state.assign([seed, 0])
    resume = callbacks.Resume(folder, max_to_keep=1)
    return _fit(keras, model, part, lambda *a, **k: model.fit(*a, **k, shuffle=False), resume)


def binary(keras, folder, part, seed):
    @cli.register_experiment(name := f"released_{keras.__name__}_{part}_{seed}")
    def build(config, strategy):
        model, loss = _mlp(keras, seed), keras.losses.MeanSquaredError()
        optimizer, held_out = keras.optimizers.AdamW(0.02), orbitlite.data.ArraySource((X, Y), 16)
        trainer = orbitlite.Trainer(model, optimizer, loss, _shuffled(), options=config.trainer)
        return trainer, orbitlite.Evaluator(model, loss, held_out, weights=trainer.averages)

    settings = {"train_steps": 4 if part == "first" else 8, "steps_per_loop": 2, "plan": "graph"}
    settings |= {"validation_interval": 4, "ema_decay": 0.8, "best_checkpoint_eval_metric": "loss"}
    results = cli.run_experiment(
        name, "train_and_eval", folder, params_override={"trainer": settings}
    )
    with open(os.path.join(folder, "metrics.jsonl")) as lines:
        return {"loss": results["loss"], "lines": len(list(lines))}


ALL = (
    trainer,
    dropout,
    own_checkpoint,
    two_workers,
    sharded_optimizer,
    frozen_and_groups,
    captured,
    python_source,
    standard_trainer,
    mesh,
    fit,
    fit_own_step,
    fit_stages,
    resume_callback,
    binary,
)
ON_TWO_WORKERS = (two_workers, sharded_optimizer)
