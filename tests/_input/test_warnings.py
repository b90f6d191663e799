"""Input that cannot resume exactly says so."""

import tensorflow as tf

from tests.accelerators import stand_ins
from tests.test_standard_runner import Hasher


def test_a_standard_trainers_dataset_for_tpus_warns_at_the_start(tmp_path, caplog):
    data = tf.data.Dataset.range(8).batch(2)
    trainer = Hasher(data, 1)
    trainer.train_dataset = stand_ins.tpu().experimental_distribute_dataset(data)
    trainer.manager(tmp_path).close()
    assert "has a DistributedDataset, whose position cannot be saved" in caplog.text
