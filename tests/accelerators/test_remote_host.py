"""A TPU on another machine. A server on loopback, in a folder of its own, stands for its host."""

import json
import os
from unittest import mock

import pytest
import tensorflow as tf

import orbitlite
from benchmarks import forked
from tests.checkpoint import small_runs


def serve(send, folder, cluster):
    os.chdir(folder)
    serve.server = tf.distribute.Server(cluster, "worker", 0)
    send(serve.server.target)


def by_get_strategy(resolver):
    with (
        mock.patch.object(
            tf.distribute.cluster_resolver, "TPUClusterResolver", lambda tpu: resolver
        ),
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system"),
        mock.patch.object(tf.distribute, "TPUStrategy"),
    ):
        orbitlite.distribute.get_strategy("tpu", tpu_address=resolver.master())


def save_and_restore(send, folder, cluster, connect):
    import keras

    os.chdir(folder)
    spec, master = tf.train.ClusterSpec(cluster), cluster["worker"][0]
    connect(tf.distribute.cluster_resolver.SimpleClusterResolver(spec, master, rpc_layer="grpc"))
    strategy = tf.distribute.OneDeviceStrategy("/job:worker/replica:0/task:0/device:CPU:0")
    first, second = (small_runs.trainer_of(keras, small_runs.source(), strategy) for _ in range(2))
    with orbitlite.CheckpointManager("run", first) as manager:
        first.train(2)
        manager.save()
    orbitlite.CheckpointManager("run", second).restore_or_initialize()
    send([small_runs.bits(trainer) for trainer in (first, second) if trainer.train(1)])


@pytest.mark.thorough
@pytest.mark.parametrize("connect", [by_get_strategy, tf.config.experimental_connect_to_cluster])
def test_a_run_on_a_remote_host_is_saved_and_restored_locally(tmp_path, connect):
    here, there = (tmp_path / name for name in ("here", "there"))
    here.mkdir(), there.mkdir()
    cluster = {"worker": json.loads(forked.tf_configs(2)[0])["cluster"]["worker"][:1]}
    with forked.job(serve, there, cluster) as (server,):
        server.receive()
        with forked.job(save_and_restore, here, cluster, connect) as (client,):
            unbroken, resumed = client.receive()
    assert resumed == unbroken
    assert not any(there.iterdir())
