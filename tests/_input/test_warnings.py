"""Input that cannot resume exactly says so."""

import pytest
import tensorflow as tf

from tests._input.test_position import feed_of
from tests.accelerators import stand_ins
from tests.test_standard_runner import Hasher


@pytest.mark.parametrize("call", [tf.py_function, tf.numpy_function])
def test_a_pipeline_with_a_python_function_warns_at_the_start(caplog, call):
    rows = tf.data.Dataset.range(8).batch(2)
    feed_of(rows.map(lambda x: tf.ensure_shape(call(abs, [x], tf.int64), [None])))
    assert "Python function" in caplog.text and "To cure this" in caplog.text


def test_a_standard_trainers_dataset_for_tpus_warns_at_the_start(tmp_path, caplog):
    data = tf.data.Dataset.range(8).batch(2)
    trainer = Hasher(data, 1)
    trainer.train_dataset = stand_ins.tpu().experimental_distribute_dataset(data)
    trainer.manager(tmp_path).close()
    assert "has a DistributedDataset, whose position cannot be saved" in caplog.text
