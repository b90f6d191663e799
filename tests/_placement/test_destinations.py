"""Workers are threads here, and their one collective is a barrier."""

import concurrent.futures
import functools
import os
import threading
import types

import pytest
import tensorflow as tf

from orbitlite import actions
from orbitlite._loop.checkpointing import TfManager
from orbitlite._placement.destinations import Destination, assign_writers
from orbitlite._placement.workers import Workers
from orbitlite.reporting._metrics_file import MetricsFile
from tests.toy_runners import Summer, saved_steps


@pytest.fixture
def assign():
    """Runs `assign_writers` for several workers at once, each with its list of owners."""

    def run(*owners):
        barrier, values = threading.Barrier(len(owners), timeout=30), {}

        def exchange(worker, value):
            values[worker] = value
            barrier.wait()
            gathered = [values[index] for index in range(len(owners))]
            barrier.wait()
            return gathered

        count = len(owners)
        workers = [Workers(i, count, functools.partial(exchange, i)) for i in range(count)]
        with concurrent.futures.ThreadPoolExecutor(len(owners)) as pool:
            list(pool.map(assign_writers, workers, owners))

    return run


def test_each_destination_is_written_by_the_first_worker_that_names_it(tmp_path, assign):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    names = [["real/a"], ["link/a", "real/b"], ["real/b", "real/c"], []]
    owners = [
        [types.SimpleNamespace(destination=Destination(tmp_path / name)) for name in own]
        for own in names
    ]
    assign(*owners)
    mine = [[owner.destination.is_mine for owner in own] for own in owners]
    assert mine == [[True], [False, True], [False, True], []]
    assert os.listdir(tmp_path / "real") == []


def test_a_follower_saves_when_the_writer_does_and_restores_its_files(tmp_path, assign):
    summers = [Summer(), Summer()]
    strategy, options = tf.distribute.get_strategy(), tf.train.CheckpointOptions()
    adapters = [TfManager(summer.manager(tmp_path, 3), strategy, options) for summer in summers]
    assign(*[[adapter] for adapter in adapters])
    for step, check_interval in [(1, True), (3, True), (4, True), (4, False), (5, False)]:
        paths = []
        for total, (summer, adapter) in enumerate(zip(summers, adapters, strict=True)):
            summer.step.assign(step)
            summer.total.assign(total)
            paths.append(adapter.save(step, check_interval))
        assert paths[0] == paths[1]
    assert saved_steps(tmp_path) == [1, 4, 5]
    assert adapters[1].restore_or_initialize() == f"{tmp_path}/ckpt-5"
    assert summers[1].total == 0


def test_a_follower_leaves_no_metrics_best_value_or_export(tmp_path, assign):
    def writers():
        files = actions.ExportFileManager(f"{tmp_path}/model")
        return [
            MetricsFile(tmp_path / "metrics.jsonl"),
            actions.NewBestMetric("m", filename=tmp_path / "best"),
            actions.ExportSavedModel(tf.Module(), files, None),
        ]

    metrics, best, export = follower = writers()
    assign(writers(), follower)
    before = (tmp_path / "best").read_text()
    metrics.evaluated(1, {"m": 1.0}, 1.0)
    assert best({"m": 1.0})
    export({})
    assert (os.listdir(tmp_path), (tmp_path / "best").read_text()) == (["best"], before)
