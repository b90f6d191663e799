"""A shard without rows can be given one."""

import tensorflow as tf

from orbitlite._input import shards


def test_an_empty_batch_of_any_kind_of_tensor_gets_one_blank_row():
    dense = tf.ones([2, 3])
    batch = dense, tf.RaggedTensor.from_tensor(dense), tf.sparse.from_dense(dense)
    plain, ragged, sparse = shards.one_blank_row(shards.between(batch, 0, 0))
    assert plain.numpy().tolist() == tf.sparse.to_dense(sparse).numpy().tolist() == [[0, 0, 0]]
    assert ragged.to_list() == [[]]
