"""The launcher, with real processes that do not load TensorFlow."""

import json
import os
import signal
import subprocess
import sys

import pytest

from orbitlite import launch

PRELUDE = """
import json, os, pathlib, signal, sys, time
config = json.loads(os.environ["TF_CONFIG"])
job, index = config["task"]["type"], config["task"]["index"]
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(script, *options):
        task = [sys.executable, "-c", PRELUDE + script]
        command = [sys.executable, "-m", "orbitlite.launch", *options, "--", *task]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()


def finish(process):
    out, err = process.communicate(timeout=60)
    return process.returncode, sorted(out.splitlines()), err


def test_each_task_gets_its_place_in_one_cluster_and_a_prefix(start):
    script = "print(os.environ['TF_CONFIG']); print('oh', end='', file=sys.stderr)"
    status, lines, err = finish(start(script, "--num_workers=3"))
    configs = [json.loads(line.removeprefix(f"[worker {i}] ")) for i, line in enumerate(lines)]
    assert status == 0
    assert [config["task"]["index"] for config in configs] == [0, 1, 2]
    assert all(config["cluster"] == configs[0]["cluster"] for config in configs)
    assert len(set(configs[0]["cluster"]["worker"])) == 3
    assert sorted(err.splitlines()) == [f"[worker {i}] oh" for i in range(3)]


def test_a_failure_ends_all_even_a_task_that_ignores_sigterm(start):
    script = """
if index == 1:
    wait_for("ready")
    sys.exit(3)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(os.getpid())
pathlib.Path("ready").touch()
time.sleep(100)
"""
    status, lines, err = finish(start(script, "--grace_period=1"))
    assert status == 3
    assert "worker 1 exited with status 3" in err
    with pytest.raises(ProcessLookupError):
        os.kill(int(lines[0].split()[-1]), 0)


def test_a_killed_task_fails_the_job(start):
    script = "os.kill(os.getpid(), signal.SIGKILL) if index else time.sleep(100)"
    assert finish(start(script))[0] == 128 + signal.SIGKILL


@pytest.mark.parametrize(("ps_does", "status"), [("time.sleep(100)", 0), ("sys.exit(4)", 4)])
def test_servers_end_with_the_chief_and_their_failure_counts(start, ps_does, status):
    script = f"""
if job == "ps":
    {ps_does}
if job == "worker" or {status}:
    time.sleep(100)
"""
    assert finish(start(script, "--num_ps=1"))[0] == status


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_each_worker_once_and_nothing_restarts(start, number):
    script = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
print("ready")
first = signal.sigwait([signal.SIGINT, signal.SIGTERM])
time.sleep(0.3 * index)
print(int(first), len(signal.sigpending()))
sys.exit(75)
"""
    process = start(script, "--max_restarts=1")
    assert "ready" in process.stdout.readline() and "ready" in process.stdout.readline()
    process.send_signal(number)
    assert finish(process)[:2] == (75, [f"[worker {i}] {int(number)} 0" for i in range(2)])


def test_tasks_that_ignore_a_signal_are_killed_after_the_grace_period(start):
    script = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print('ready'); time.sleep(100)"
    process = start(script, "--num_workers=1", "--grace_period=0")
    process.stdout.readline()
    process.terminate()
    assert finish(process)[0] == 128 + signal.SIGTERM


@pytest.mark.parametrize(("restarts", "status", "runs"), [(0, 75, 1), (1, 1, 2), (5, 0, 3)])
def test_restarts_after_preemption_and_failure(start, restarts, status, runs):
    script = """
run = len(os.listdir())
pathlib.Path(str(run)).touch()
print(run)
sys.exit([75, 1, 0][run])
"""
    result = finish(start(script, "--num_workers=1", f"--max_restarts={restarts}"))
    assert (result[0], len(result[1])) == (status, runs)


def test_output_that_nobody_reads_neither_stalls_the_tasks_nor_changes_the_status(start):
    process = start("print(('x' * 999 + '\\n') * 1000); sys.exit(75)", "--num_workers=1")
    assert process.wait(timeout=60) == 75


def test_a_missing_command_is_named_and_exits_with_127(tmp_path, capfd):
    assert launch.main(["--max_restarts=2", "--", str(tmp_path / "absent")]) == 127
    assert capfd.readouterr().err.count("Cannot run") == 1


@pytest.mark.parametrize(
    ("argv", "message"), [([], "COMMAND"), (["--num_workers=0", "--", "true"], "1 or more")]
)
def test_wrong_launcher_arguments_are_refused(argv, message, capsys):
    with pytest.raises(SystemExit):
        launch.main(argv)
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_tensorflow_is_not_imported():
    check = "import sys, orbitlite.launch; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
