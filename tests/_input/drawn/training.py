"""One life of a drawn program: a process that counts in its weights how often it used each example.

The model has one weight per example, which SGD(1) raises by 1 at each use. A further weight depends
on the order of the batches, on their augmentation and on dropout.
"""

import importlib
import secrets
import sys
import traceback

import numpy as np
import tensorflow as tf
from absl import logging

import orbitlite
from orbitlite._base import seeds
from tests._input.drawn import inputs

EPOCHS = 2  # Of `fit`. The other doors take one pass over data that ends.
STEPS = 14  # A day's steps on endless data.


def _model(keras):
    class Counter(keras.Model):
        def __init__(self):
            super().__init__()
            self.uses = keras.layers.Embedding(inputs.SIZE * inputs.DAYS, 1, "zeros")
            self.dropout = keras.layers.Dropout(0.3)
            self.history_of = keras.layers.Dense(1, tf.sin, kernel_initializer="ones")

        def call(self, x, training=False):
            ids, noise = (tf.reshape(part, [-1]) for part in x)
            noise = self.dropout(noise[:, None], training=training)
            return self.uses(ids) + 0.1 * self.history_of(noise)

    model = Counter()
    model((np.zeros(1, "int64"), np.zeros(1, "float32")))
    return model


def _loss(keras):
    class MinusTheSum(keras.losses.Loss):
        def call(self, labels, outputs):
            return -outputs[:, 0]

    return MinusTheSum(reduction="sum")


class _OrbitTrainer(orbitlite.StandardTrainer):
    def __init__(self, model, optimizer, data, strategy):
        super().__init__(strategy.experimental_distribute_dataset(data))
        self.model, self.optimizer, self.strategy = model, optimizer, strategy
        self.global_step = orbitlite.utils.create_global_step()

    def train_step(self, iterator):
        def step(batch):
            with tf.GradientTape() as tape:
                loss = -tf.reduce_sum(self.model(batch[0], training=True))
            weights = self.model.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            self.global_step.assign_add(1)

        self.strategy.run(step, (next(iterator),))


def _by_controller(program, life, keras, model, strategy, after_step):
    data, _ = inputs.data_of(program, life, keras)
    with strategy.scope():
        if program.door == "trainer":
            options = orbitlite.TrainerOptions(plan="graph")
            state = trainer = orbitlite.Trainer(
                model, model.optimizer, model.loss, data, strategy=strategy, options=options
            )
        else:
            trainer = _OrbitTrainer(model, model.optimizer, data, strategy)
            state = {"model": model, "optimizer": model.optimizer}
    with orbitlite.CheckpointManager(
        life.folder,
        state,
        step_counter=trainer.global_step,
        every_steps=1,
        restart_input=life.restart_input,
    ) as manager:
        controller = orbitlite.Controller(
            global_step=trainer.global_step,
            trainer=trainer,
            strategy=strategy,
            steps_per_loop=1,
            checkpoint_manager=manager,
            train_actions=[lambda _: after_step()],
            reporters=[],
        )
        controller.train(STEPS * (life.day + 1) if program.repeat else -1)


def _by_fit(program, life, keras, model, strategy, after_step):
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: after_step())]
    given = {"epochs": EPOCHS, "verbose": 0, "callbacks": callbacks}
    if program.source == "arrays":
        data = inputs.arrays(life)
        given |= {"batch_size": life.batch_size, "shuffle": bool(program.buffer)}
    else:
        data, given["validation_data"] = inputs.data_of(program, life, keras)
        if program.is_function:
            data = strategy.distribute_datasets_from_function(data)
        data = (data,)
    if program.repeat:
        given["steps_per_epoch"] = STEPS // EPOCHS
    if program.door == "resume_callback":
        resume = orbitlite.callbacks.Resume(
            life.folder, every_steps=1, restart_input=life.restart_input
        )
        model.fit(*data, **given | {"callbacks": [*callbacks, resume]})
    else:
        given |= {"model_dir": life.folder, "checkpoint_every_steps": 1}
        options = orbitlite.TrainerOptions(plan="graph")
        orbitlite.fit(model, *data, **given, options=options, restart_input=life.restart_input)
    return given.get("validation_data")


def live(send, program, life):
    """Sends `("at the kill", None)` after `life.steps` steps, and at the end its outcome."""
    seeds.draw = lambda: secrets.randbelow(seeds.SEED_LIMIT)
    np.random.set_bit_generator(np.random.MT19937())  # A fork inherits NumPy's state.
    logging.set_verbosity(logging.ERROR)
    sys.stdout = sys.stderr = (life.folder.parent / "output.txt").open("a")
    keras, steps = importlib.import_module(program.keras), []

    def after_step():
        steps.append(None)
        if len(steps) == life.steps:
            send(("at the kill", None))
            life.wait_to_go_on()

    try:
        strategy = orbitlite.distribute.get_strategy()
        with strategy.scope():
            model = _model(keras)
            model.compile(keras.optimizers.SGD(1.0), _loss(keras))
        train = _by_fit if program.door in ("fit", "resume_callback") else _by_controller
        held_out = train(program, life, keras, model, strategy, after_step) or ()
        held_out = [int(id_) for (ids, _), _ in held_out for id_ in ids]
        send(("finished", (model.get_weights(), held_out)))
    except orbitlite.CheckpointError as error:
        send(("stopped", (str(error), len(steps))))
    except BaseException:
        send(("failed", traceback.format_exc(-6)))
