"""The ops of an update on GPUs, as traced. What is expected is from TensorFlow's source alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._update import _private, rows
from tests._update.test_precision import adam, trainer_of
from tests.accelerators import inspection, stand_ins
from tests.accelerators.test_graphs import step_of


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"shard_optimizer": True, "lazy_rows": True}])
def test_no_collective_gets_bfloat16(options):
    trainer = trainer_of(keras, adam, strategy=stand_ins.gpus(), **options)
    trainer.describe_plan()
    types = {visit.node.attr["T"].type for visit in inspection.collectives(step_of(trainer))}
    assert tf.float32.as_datatype_enum in types
    assert tf.bfloat16.as_datatype_enum not in types


def test_rows_are_written_without_a_scatter_on_a_deterministic_gpu(monkeypatch):
    table = tf.Variable(np.zeros((3, 2), np.float32))
    saved = table.read_value()
    monkeypatch.setattr(_private, "is_deterministic", lambda: True)
    monkeypatch.setattr(type(table), "device", "/device:GPU:0")
    write = tf.function(lambda: rows.write_rows(table, tf.constant([2]), tf.ones([1, 2])))
    types = [op.type for op in graphs.ops_in(write.get_concrete_function().graph)]
    assert [name for name in types if "Scatter" in name] == []
    monkeypatch.undo()
    write()
    np.testing.assert_array_equal(table, [[0, 0], [0, 0], [1, 1]])
    np.testing.assert_array_equal(saved, 0)
