"""The program whose runs `test_any_sequence.py` mistreats, and what an unbroken run of it does."""

import dataclasses
import functools
import itertools
import pathlib
import tempfile
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import orbitlite
from orbitlite._compat.variables import backing_variable
from orbitlite.checkpoint import _hyperparameters
from tests.checkpoint.small_runs import X, Y

_SCRATCH = tempfile.TemporaryDirectory()
# A pipeline fails at the batch whose number is in this file.
BAD_BATCH = pathlib.Path(_SCRATCH.name, "bad")
CHOICES = {
    "rate": (0.125, 0.03125, "schedule"),
    "weight": (1.0, 0.5),
    "optimizer": ("Adam", "Adamax"),
    "width": (2, 3),
    "seed": (0, 1),
    "accumulation": (1, 2),
    "batch_size": (4, 6),
    "data": ("pipeline", "other pipeline", "source"),
}
Settings = NamedTuple("Settings", [(name, object) for name in CHOICES])
FIRST = Settings(*(values[0] for values in CHOICES.values()))


def data_of(kind, batch_size):
    if kind == "source":
        return orbitlite.data.ArraySource((X, Y), batch_size, shuffle=True, repeat=True)

    def checked(index, batch):
        path = tf.where(index >= 0, str(BAD_BATCH), "")  # A constant one would be read only once.
        bad = tf.strings.to_number(tf.io.read_file(path), tf.int64)
        zero = tf.strings.to_number(tf.where(index == bad, "bad batch", "0"))
        return batch[0] + zero, batch[1]

    rows = tf.data.Dataset.from_tensor_slices((X if kind == "pipeline" else -X, Y))
    options = tf.data.Options()
    options.autotune.enabled = False  # Nothing may read that file ahead of its time.
    batches = rows.shuffle(20, seed=1).repeat().batch(batch_size).enumerate()
    return batches.map(checked).with_options(options)


@functools.cache
def _batches(kind, batch_size):
    """The first batches of a pipeline, or the first examples of the source."""
    data = data_of(kind, batch_size)
    return [
        *itertools.islice((data.dataset() if kind == "source" else data).as_numpy_iterator(), 999)
    ]


def batch_at(kind, batch_size, place):
    if kind != "source":
        return _batches(kind, batch_size)[place]
    return tuple(
        map(np.concatenate, zip(*_batches(kind, 1)[place : place + batch_size], strict=True))
    )


class Program:
    """Has dropout, slots, and a loss with a running mean and a weight that no model lists."""

    def __init__(self, settings, data, plan):
        start, layers = keras.initializers.GlorotUniform(1), keras.layers
        dense = [layers.Dense(units, None, False, start) for units in (settings.width, 1)]
        model = keras.Sequential([keras.Input((3,)), dense[0], layers.Dropout(0.25), dense[1]])
        self.weight, mean = tf.Variable(1.0, False, name="weight"), tf.Variable([0.0], False)

        def loss(y, predicted):
            mean.assign(0.5 * mean + tf.reduce_mean(y))
            return self.weight * tf.square(y - predicted + mean)

        schedule = keras.optimizers.schedules.InverseTimeDecay(0.25, 1, 1.0)
        optimizer = getattr(keras.optimizers, settings.optimizer)(
            schedule if settings.rate == "schedule" else 1.0
        )
        optimizer.build(model.trainable_variables)
        options = orbitlite.TrainerOptions(
            plan=plan, seed=settings.seed, accumulation_steps=settings.accumulation
        )
        self.trainer = trainer = orbitlite.Trainer(model, optimizer, loss, data, options=options)
        slots = [v for v in optimizer.variables if v.name != "learning_rate"]
        # Listed here, so that the test does not rest on what a checkpoint thinks the state is.
        self.state = [*map(backing_variable, (trainer.global_step, *model.weights, *slots, mean))]
        self.first = self.read()

    def read(self):
        return [variable.numpy() for variable in self.state]

    def write(self, values, rate, weight):
        for variable, value in zip([*self.state, self.weight], [*values, weight], strict=True):
            variable.assign(value)
        if rate != "schedule":
            self.trainer.optimizer.learning_rate = rate


def _traced_as(settings):
    """Returns the settings less those that are in variables, and so need no trace of their own."""
    return settings._replace(rate=settings.rate if settings.rate == "schedule" else 0, weight=0)


@functools.cache
def _program(settings, plan):
    program = Program(settings, data_of(settings.data, settings.batch_size), plan)
    feed = program.trainer.checkpointed_input()
    feed.prepare_to_save()
    return program, feed.get_state()


def started(settings, plan):
    """Returns the program as a new process would have it. Only its traces are from before."""
    program, beginning = _program(_traced_as(settings), plan)
    program.write(program.first, settings.rate, settings.weight)
    feed = program.trainer.checkpointed_input()
    feed.set_state(beginning)
    if "bookmark" in beginning:  # A dataset counts its shuffle's epochs for as long as it lives.
        feed.source._cursor.counts.set(beginning["bookmark"]["counts_at_start"])
    _hyperparameters._histories.clear()
    return program


@functools.cache
def _unbroken(settings, plan):
    """Returns a program that is never saved, and the list from which it takes its batches."""
    queue, spec = [], (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1]))
    data = orbitlite.data.Batches(lambda: iter(lambda: queue.pop(0), None), element_spec=spec)
    return Program(settings, data, plan), queue


@dataclasses.dataclass(frozen=True)
class Life:
    """Where a run should stand, had every change been made in one process that never ended.

    Attributes:
        settings: What the program gives.
        rate: What the run has made of that setting.
        weight: Likewise.
        place: The batches that a pipeline has given, or the examples of the source.
        values: Those of the program's state.
    """

    settings: Settings
    rate: object
    weight: float
    place: int
    values: list

    @property
    def step(self):
        return int(self.values[0])

    def under(self, new):
        """Returns the life that goes on with those settings."""
        old = self.settings
        return Life(
            new,
            self.rate if new.rate == old.rate else new.rate,
            self.weight if new.weight == old.weight else new.weight,
            self.place if (new.data == "source") == (old.data == "source") else 0,
            self.values,
        )

    def stepped(self, plan):
        settings, place = self.settings, self.place
        program, queue = _unbroken(_traced_as(settings)._replace(data=None, batch_size=0), plan)
        for _ in range(settings.accumulation):
            queue.append(batch_at(settings.data, settings.batch_size, place))
            place += settings.batch_size if settings.data == "source" else 1
        program.write(self.values, self.rate, self.weight)
        program.trainer.train(1)
        return dataclasses.replace(self, place=place, values=program.read())
