"""`orbitlite.fit` in real processes, on loopback, against one device of this process."""

import contextlib
import importlib
import signal

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import forked
from orbitlite._placement.cluster import Cluster
from orbitlite.launch import _free_ports
from tests._keras import on_clusters

pytestmark = pytest.mark.xdist_group("fit on clusters")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    strategy, folder = tf.distribute.get_strategy(), tmp_path_factory.mktemp("alone")
    flavours = map(importlib.import_module, ("keras", "tf_keras"))
    return [on_clusters.train(keras, strategy, folder) for keras in flavours]


def assert_close(actual, expected):
    def compare(ours, theirs):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)

    tf.nest.map_structure(compare, actual, expected)


def test_keras_3_on_two_workers_matches_one_and_resumes_to_the_same_bits(alone, tmp_path):
    with forked.job(on_clusters.until_killed, tmp_path, num_workers=2) as workers:
        unbroken, of_the_other = (worker.receive() for worker in workers)
        workers[1].process.join(120)
        assert workers[1].process.exitcode == -signal.SIGKILL
    np.testing.assert_equal(unbroken, of_the_other)
    assert_close(unbroken, alone[0])

    with forked.job(on_clusters.resumed, tmp_path, num_workers=2) as workers:
        for worker in workers:
            result, batches = worker.receive()
            np.testing.assert_equal(result, unbroken)
            # From step 7, or from step 4 if that save was still being written. Both in mid-epoch.
            assert batches in ([3, 4, 1, 3, 4], [4, 1, 3, 4, 1, 3, 4])
    logs = [(tmp_path / run / "log.csv").read_text() for run in ("unbroken", "broken")]
    assert logs[0] == logs[1] and len(logs[0].splitlines()) == 4


def test_a_sharded_model_matches_one_device(alone, tmp_path):
    with forked.job(on_clusters.on_a_mesh, tmp_path) as (worker,):
        assert_close([worker.receive() for _ in alone], alone)


def test_parameter_servers_with_one_worker_match_one_device(alone, tmp_path):
    ports = zip(("chief", "worker", "ps"), _free_ports(3), strict=True)
    jobs = {job: [f"localhost:{port}"] for job, port in ports}
    with contextlib.ExitStack() as stack:
        tasks = {}
        for job in jobs:
            config = Cluster(jobs, job, 0).to_tf_config()
            task = forked.Worker(on_clusters.on_parameter_servers, (tmp_path,), config)
            tasks[job] = stack.enter_context(contextlib.closing(task))
        assert_close([tasks["chief"].receive() for _ in alone], alone)
        heard = tasks["chief"].receive()
    assert heard == [4] * 6  # Once an epoch.
