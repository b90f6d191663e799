"""A mesh that spans two processes trains, saves and restores as one device does."""

import json

import numpy as np
import pytest

from benchmarks import forked
from orbitlite import cli
from tests.dtensor import in_processes

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("dtensor")]


def records(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [(r["step"], r["split"], r["loss"], r["bits_per_byte"]) for r in map(json.loads, lines)]


def test_text_lm_on_a_2x2_mesh_of_two_processes_matches_one_device(tmp_path):
    sharded, plain = tmp_path / "sharded", tmp_path / "plain"
    with forked.job(in_processes.run_text_lm, sharded, num_workers=2) as workers:
        for worker in workers:
            assert "different values for 'w'" in worker.receive()
        # A shuffle without a seed gets one, in a dataset and in what a function returns.
        orders, others = (worker.receive() for worker in workers)
        assert orders == others and all(order != sorted(order) for order in orders)
        for worker in workers:  # What a metric over all examples gets.
            np.testing.assert_array_equal(worker.receive(), in_processes.TABLE[:7])
        # Each reads only its own shards, and both fall back when those of one are damaged.
        for index, worker in enumerate(workers):
            read, tables, initializations = worker.receive()
            assert read == {f"ckpt-2/shards-{index}", f"ckpt-2/frozen/shards-{index}"}
            np.testing.assert_array_equal(tables, [in_processes.TABLE + 1, in_processes.TABLE])
            assert initializations == 1
        expected = cli.run_experiment(
            "text_lm", "train_and_eval", plain, params_override=in_processes.SMALL
        )
        assert [worker.receive(timeout=600) for worker in workers] == ["done"] * 2

    assert [record[:2] for record in records(sharded)] == [(2, "train"), (4, "train"), (4, "eval")]
    np.testing.assert_allclose(*([r[2:] for r in records(f)] for f in (sharded, plain)), rtol=1e-5)
    # What two processes saved serves one, without a mesh.
    results = cli.run_experiment("text_lm", "eval", sharded, params_override=in_processes.SMALL)
    np.testing.assert_allclose(results["loss"], expected["loss"], rtol=1e-5)
