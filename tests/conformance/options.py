"""One language model's training under each option, on any placement and plan."""

import gc
import importlib
from unittest import mock

import numpy as np

import orbitlite
from orbitlite._engine.memory.budget import Budget, MemoryPlan
from tests._engine import small_models

GROUPS = [
    orbitlite.ParameterGroup("bias", weight_decay=0),
    orbitlite.ParameterGroup("up/kernel", learning_rate_scale=0.25),
]
OPTIONS = {
    "groups": {"groups": GROUPS},
    "chunks": {"loss": orbitlite.losses.ChunkedCrossentropy("head", chunk_size=5)},
    "recompute": {"recompute": "auto"},
    "memory_limit": {"memory_limit": "1TiB"},
    "shard_optimizer": {"shard_optimizer": True},
}
OPTIONS["all"] = {name: value for each in OPTIONS.values() for name, value in each.items()}


def train(keras, strategy, plan, options):
    """Returns the loss and the weights after one epoch, and the Trainer's memory table.

    Each replica has another count of tokens. The last batch is short.
    """
    model, batches = {"blocks": 1, "dropout": 0.0}, small_models.data()
    # A model of this size fits any real limit, so the budget is offered only micro-batches.
    with mock.patch.object(Budget, "_candidates", lambda *_: [MemoryPlan(2)]):
        trainer = small_models.trainer_of(
            keras, strategy, model=model, batches=batches, plan=plan, **options
        )
        loss = trainer.train(-1)["loss"]
        memory = trainer.describe_memory() if "memory_limit" in options else ""
    return np.hstack([loss, *(np.ravel(w.numpy()) for w in trainer.model.weights)]), memory


def on_two_workers(send, cases):
    strategy = orbitlite.distribute.get_strategy("multi_worker_mirrored", num_cpus=1)
    _send_results(send, strategy, cases)


def on_a_mesh(send, cases):
    mesh = orbitlite.dtensor.create_mesh({"batch": 2, "model": 2}, device_type="CPU")
    sharding = orbitlite.dtensor.Sharding(mesh, {"up/kernel": (None, "model")})
    _send_results(send, sharding, cases)


def _send_results(send, strategy, cases):
    for flavour, plan, option in cases:
        send(train(importlib.import_module(flavour), strategy, plan, OPTIONS[option]))
        gc.freeze()  # As in conftest.py.
