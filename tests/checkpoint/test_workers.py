"""Real processes: two workers on loopback, the launcher, and a short run of `make chaos`."""

import pathlib
import subprocess
import sys

import pytest
import tf_keras

import orbitlite
from benchmarks import chaos, forked
from tests.checkpoint import two_workers
from tests.checkpoint.small_runs import bits, source, trainer_of


def test_two_workers_roll_back_are_preempted_resume_and_fail_together(tmp_path):
    alone = trainer_of(tf_keras, source())
    alone.checkpointed_input().skip(5)
    with orbitlite.CheckpointManager(tmp_path / "alone", alone) as manager:
        manager.save()

    with forked.job(two_workers.scenarios, tmp_path, num_workers=2) as workers:

        def both():
            return [worker.receive() for worker in workers]

        # Worker 1 alone met a NaN at step 4, which cost both 2 batches. It alone had the SIGTERM.
        assert both() == [(75, f"{tmp_path}/shared/ckpt-6", 8)] * 2
        assert both() == [True, True]
        assert both() == [["ckpt-12", 12]] * 2
        # Shuffled without a seed, the examples are still shared out.
        first, second = both()
        assert sorted(first + second) == list(range(40)) and first != sorted(first)
        assert both() == [(bits(alone), 5 * 12)] * 2
        # Worker 1 has now been killed.
        workers[0].process.join(60)
        assert workers[0].process.exitcode not in (None, 0)

    alone = trainer_of(tf_keras, two_workers.own_data)
    orbitlite.CheckpointManager(tmp_path / "shared", alone).restore_or_initialize()
    assert alone.global_step == 10
    with pytest.raises(ValueError, match=r"on 2 workers and is now .* on 1 workers.*RecordFiles"):
        alone.checkpointed_input().resume()


def test_the_launcher_restarts_a_job_that_lost_a_worker_and_it_resumes(tmp_path):
    launcher = [sys.executable, "-m", "orbitlite.launch", "--max_restarts=1", "--grace_period=1"]
    result = subprocess.run(
        [*launcher, "--", sys.executable, "-m", two_workers.__name__, tmp_path],
        cwd=pathlib.Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"reached 8 from {tmp_path}/ckpt-4") == 2


def test_runs_killed_at_seeded_moments_resume_to_the_same_bits():
    setups = [
        chaos.Setup("one device", "keras", "graph", "Adagrad"),
        chaos.Setup("mirrored", "tf_keras", "graph", "lazy Adam"),
        chaos.Setup("two workers", "keras", "graph", with_options=True),
    ]
    trials = chaos.run_trials(setups, seed=0)
    assert [trial.is_identical for trial in trials] == [True] * 3
    assert any(trial.has_resumed for trial in trials)
