"""Options that an update cannot combine are refused."""

import keras
import pytest

import orbitlite
from orbitlite.data import ArraySource
from tests.accelerators import stand_ins
from tests.accelerators.test_graphs import runners
from tests.checkpoint.test_format_2 import X, stack


def test_use_ema_is_refused_beside_a_groups_own_optimizer():
    options = orbitlite.TrainerOptions(groups=[{"pattern": "a/bias", "optimizer": "SGD"}])
    data = ArraySource((X, X), 2)
    given = stack(keras, "a"), keras.optimizers.SGD(use_ema=True), keras.losses.Huber(), data
    with pytest.raises(ValueError, match="`use_ema`.*option `ema_decay`"):
        orbitlite.Trainer(*given, options=options)


def test_a_tpu_refuses_to_shard_the_optimizer():
    with pytest.raises(ValueError, match="`shard_optimizer` is True, but a TPUStrategy"):
        runners(keras, stand_ins.tpu(), "graph", shard_optimizer=True)
