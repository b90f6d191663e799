"""Trains and evaluates a drawn program in a process of its own: split, or whole and by hand."""

import contextlib
import dataclasses
import gc
import io
import logging
import os
import re
import traceback
import warnings
from unittest import mock

import numpy as np
import tensorflow as tf

import orbitlite
from orbitlite import dtensor
from orbitlite._engine.memory import budget, footprint
from orbitlite._placement.placement import Placement
from tests.conformance.drawn import programs
from tests.conformance.drawn.programs import STEP_ROWS

REPLICAS = {"one device": 1, "2 replicas": 2, "3 replicas": 3, "2 workers": 2, "a mesh": 1}
_EVALUATION_BATCH, _MIB = 10, 1 << 20


@dataclasses.dataclass(frozen=True)
class Split:
    placement: str = "one device"
    plan: str = "graph"
    accumulation: int = 1
    memory: float | None = None  # The limit, as a share of what the plain step takes.


@dataclasses.dataclass
class Outcome:
    numbers: dict = dataclasses.field(default_factory=dict)
    by_hand: dict = dataclasses.field(default_factory=dict)  # Some of the same numbers.
    stop: str | None = None  # The message of a ValueError that came before any weight changed.
    error: str | None = None
    has_microbatches: bool = False


def _batches(program, rows, batch_size):
    arrays = programs.arrays_of(program, rows)
    if program.uses("dataset"):
        return tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size)
    return orbitlite.data.ArraySource(arrays, batch_size)


def _flat_weights(model):
    return np.hstack([weight.ravel() for weight in model.get_weights()])


def _by_trainer(program, model, data, held_out, strategy, options):
    trainer_class, evaluator_class = orbitlite.Trainer, orbitlite.Evaluator
    losses = programs.losses_of(program)
    loss = losses if len(losses) > 1 else losses[0]

    def compute_loss(self, batch, training):
        outputs = self.model(batch[0], training=training)
        each = zip(losses, tf.nest.flatten(batch[1]), tf.nest.flatten(outputs), strict=True)
        return tf.nest.pack_sequence_as(outputs, [one(y, p) for one, y, p in each]), outputs

    if program.door == "compute_loss":
        loss = None
        trainer_class = type("Own", (trainer_class,), {"compute_loss": compute_loss})
        evaluator_class = type("Own", (evaluator_class,), {"compute_loss": compute_loss})
    with _scope(strategy):
        optimizer, metrics = programs.optimizer_of(program), programs.metrics_of(program)
        running = programs.metrics_of(program, without="over_all")
    trainer = trainer_class(
        model, optimizer, loss, data, strategy=strategy, metrics=running, options=options
    )
    evaluator = evaluator_class(
        model, loss, held_out, strategy=strategy, metrics=metrics, plan=options.plan
    )
    return {"first": trainer.train(1), "later": trainer.train(-1), "held-out": evaluator.evaluate()}


def _by_fit(program, model, data, held_out, strategy, options):
    with _scope(strategy):
        losses, metrics = programs.losses_of(program), programs.metrics_of(program) or None
        given = {"weighted_metrics" if program.uses("weights") else "metrics": metrics}
        model.compile(
            programs.optimizer_of(program), losses if len(losses) > 1 else losses[0], **given
        )
    history = orbitlite.fit(model, data, verbose=0, strategy=strategy, options=options).history
    results = orbitlite.evaluate(model, held_out, verbose=0, return_dict=True, strategy=strategy)
    return {"epoch": history, "held-out": results}


def _scope(strategy):
    """A mesh's scope would make the weights lazy. It adopts a model that has values instead."""
    return contextlib.nullcontext() if isinstance(strategy, dtensor.Sharding) else strategy.scope()


def _train(program, split, strategy):
    batch_size = STEP_ROWS // split.accumulation
    rows = -(-batch_size // REPLICAS[split.placement])
    options = orbitlite.TrainerOptions(
        plan=split.plan,
        seed=program.seed,
        accumulation_steps=split.accumulation,
        memory_limit=split.memory and round(split.memory * rows * _MIB),
    )
    data = _batches(program, 2 * STEP_ROWS + program.last_rows, batch_size)
    held_out = _batches(program, _EVALUATION_BATCH + program.last_rows, _EVALUATION_BATCH)
    with _scope(strategy):
        model = programs.model_of(program)
    first, door = _flat_weights(model), _by_fit if program.door == "fit" else _by_trainer
    try:
        results = door(program, model, data, held_out, strategy, options)
    except ValueError as error:
        if not np.array_equal(_flat_weights(model), first):
            raise
        return Outcome(stop=str(error))
    numbers = {
        f"{phase} {name}": np.asarray(value)
        for phase, values in results.items()
        for name, value in values.items()
    }
    return Outcome({"weights": _flat_weights(model), **numbers})


def _by_hand(program):
    """Returns the weights and the first loss of a loop that leaves all to Keras and a tape."""
    if program.loss == "chunked":
        program = dataclasses.replace(program, loss="tokens")
    model, optimizer = programs.model_of(program), programs.optimizer_of(program)
    arrays, history = programs.arrays_of(program, 2 * STEP_ROWS + program.last_rows), []

    def reduced(loss, y, output, weights=1.0):
        if isinstance(loss, program.keras.losses.Loss):
            return loss(y, output, weights if program.uses("weights") else None)
        return tf.reduce_mean(loss(y, output) * weights)

    for x, y, *weights in tf.data.Dataset.from_tensor_slices(arrays).batch(STEP_ROWS):
        with tf.GradientTape() as tape:
            columns = map(tf.nest.flatten, (y, model(x, training=True), *weights))
            loss = sum(map(reduced, programs.losses_of(program), *columns)) + sum(model.losses)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        history.append(loss.numpy())
    first = {} if program.door == "fit" else {"first loss": history[0]}
    return {"weights": _flat_weights(model), **first}


def _pretend_that_a_row_takes_a_mib():
    """Or half of that with recomputation. A real limit would be lost in TensorFlow's own memory."""

    def of_step(analyzer, batch):
        learner, rows = analyzer.learner, tf.nest.flatten(batch)[0].shape[0]
        size = rows * _MIB // (2 if learner.recomputation.layers else 1)
        return footprint.StepMemory(0, size // learner.placement.host_devices, 0, 0)

    mock.patch.object(footprint, "of_step", of_step).start()
    mock.patch.object(budget, "_MARGIN", 1).start()
    mock.patch.object(Placement, "bytes_in_use", lambda *_: 0).start()


def _strategy(placement):
    if placement == "a mesh":
        return dtensor.Sharding(dtensor.create_mesh({"batch": 2}), fsdp=True)
    if placement == "2 workers":
        return orbitlite.distribute.get_strategy("multi_worker_mirrored", connect_timeout=120)
    if placement == "one device":
        return orbitlite.distribute.get_strategy("off")
    return orbitlite.distribute.get_strategy("mirrored", num_cpus=REPLICAS[placement])


def serve(send, cases):
    """Sends the `Outcome` of each program with its split. All splits are of one placement."""
    os.environ["ORBITLITE_CACHE_DIR"] = "off"
    warnings.simplefilter("ignore")
    tf.get_logger().setLevel(logging.ERROR)
    logger, strategy = logging.getLogger("absl"), _strategy(cases[0][1].placement)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    _pretend_that_a_row_takes_a_mib()
    for program, split in cases:
        logger.handlers = [logging.StreamHandler(log := io.StringIO())]
        try:
            outcome = _train(program, split, strategy)
            # Keras draws other masks, and its optimizers count a repeated row in their own ways.
            if split == Split() and not program.uses("dropout", "embedding", "positions"):
                outcome.by_hand = _by_hand(program)
        except Exception:
            outcome = Outcome(error=traceback.format_exc(-4))
        outcome.has_microbatches = bool(re.search(r"Memory: \d+ micro-batches", log.getvalue()))
        send(outcome)
        gc.freeze()  # As in conftest.py.
