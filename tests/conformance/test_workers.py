"""Real processes on loopback. One launch serves all the tests of its cluster."""

import importlib
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.conformance import expected, on_workers

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("workers")]


def launch(module, *arguments, flags=()):
    command = [sys.executable, "-m", f"tests.conformance.{module}", *arguments]
    launcher = [sys.executable, "-m", "orbitlite.launch", "--num_workers=2", *flags, "--"]
    done = subprocess.run([*launcher, *command], capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    (folder / "ids.txt").write_text("".join(f"{i}\n" for i in range(24)))
    launch("on_workers", folder)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return [pickle.loads((folder / f"{who}.pickle").read_bytes()) for who in ("chief", "other")]


def test_all_workers_get_the_same_results_and_plan(results):
    np.testing.assert_equal(*results)


def test_buffers_of_any_size_add_up_exactly(results):
    pairs = zip(on_workers.addends(0), on_workers.addends(1), strict=True)
    np.testing.assert_equal(results[0]["sums"], [first + second for first, second in pairs])


@pytest.mark.parametrize(("flavour", "plan", "scenario"), on_workers.CASES)
def test_a_scenario_gives_the_reference_numbers_on_two_workers(results, flavour, plan, scenario):
    keras = importlib.import_module(flavour)
    expected.check(scenario, keras, results[0][flavour, plan, scenario.__name__])


@pytest.mark.parametrize("batches", [(5, 3), (5, 0), (0, 5)])
def test_workers_with_uneven_data_finish_each_epoch_together(results, batches):
    counts = np.zeros(24)
    counts[: 2 * batches[0]] = counts[10 : 10 + 2 * batches[1]] = 2
    assert results[0][batches] == {"steps": [5, 10], "counts": [*counts], "sum": counts.sum()}


def test_one_file_and_an_unseeded_shuffle_give_each_example_once_an_epoch(results):
    assert results[0]["one file"] == {"steps": [5, 10], "counts": [2] * 24, "sum": 48}


def test_the_workers_shares_of_one_record_file_give_each_example_once_an_epoch(results):
    result = results[0]["record files"]
    assert (result["counts"], result["sum"]) == ([2] * 24, 48)


@pytest.mark.parametrize("rule", ["adamw", "adagrad"])
def test_a_sharded_optimizer_resumes_to_the_plain_numbers_with_half_the_state(results, rule):
    (plain, all_of_it), (sharded, share) = results[0][rule]
    np.testing.assert_allclose(sharded, plain, rtol=2e-4, atol=2e-5)
    assert (all_of_it, share) == pytest.approx((1, 0.5), abs=0.02)  # 23 rows round up.


def test_a_metric_over_all_examples_gets_those_of_every_worker(results):
    seen = results[0]["all examples"]
    assert seen["arrays"] == (9, [[*range(9)]])
    assert seen["texts"] == (9, [[[b"a" * i] * (i % 3) for i in range(9)]])
    assert seen["uneven"] == seen["coupled"] == (8, [[0, 1, 10, 11, 12, 13, 14, 15]])
    assert seen["one has none"] == 4
    assert sorted(*seen["files"][1]) == [*range(24)]
    assert seen["compiled"] == np.arange(24) @ np.arange(24)


def test_diagnostics_count_the_examples_of_all_workers(results):
    diagnostics = results[0]["whole run"]["diagnostics"]
    assert diagnostics["examples_per_step"] == 8
    assert diagnostics["gradient_norm"] > 0


def test_one_folder_gets_one_set_of_summaries_and_exports(folder):
    def names(path):
        return sorted(entry.name.partition(".")[0] for entry in path.iterdir())

    assert names(folder / "run") == ["eval", "events", "export-0"]
    assert names(folder / "run" / "eval") == ["events"]


@pytest.mark.thorough
def test_parameter_servers_converge_and_count_exactly():
    output = launch("on_parameter_servers", flags=["--num_ps=1"])
    results = json.loads(output.partition("RESULTS")[2].splitlines()[0])
    assert results.keys() == {"tf_keras", "keras"}
    for result in results.values():
        assert result["steps"] == [150, 150]
        assert result["losses"][1] < result["losses"][0] / 20
        assert result["is_in_order"]
        assert result["diagnostics"]["examples_per_step"] == 8
        assert result["diagnostics"]["learning_rate"] == pytest.approx(0.03)
        assert result["diagnostics"]["gradient_norm"] > 0
    assert results["keras"]["diagnostics"]["waited"] > 0.4
