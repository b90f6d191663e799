"""A signal makes a run save and exit with status 75, and a second Ctrl-C stops it at once."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite import CheckpointManager, actions
from orbitlite._base import signal_count
from orbitlite._input.python.iterator_reader import IteratorReader
from orbitlite.checkpoint import _signals
from tests._loop.test_default_saves import Rows, run, steps_in
from tests._loop.test_resume import Job
from tests.checkpoint import grain_job
from tests.toy_runners import Summer


def signalling(number, *steps):
    def make(job):
        return [lambda _: job.summer.step in steps and os.kill(os.getpid(), number)]

    return make


@pytest.fixture
def earlier_handler():
    handler = mock.Mock()
    before = signal.signal(signal.SIGTERM, handler)
    yield handler
    assert signal.signal(signal.SIGTERM, before) is handler
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    "when, step", [("train_actions", 2), ("eval_actions", 6), ("eval_actions", 9)]
)
def test_a_signal_saves_and_exits_with_75(tmp_path, earlier_handler, number, when, step):
    with Job(tmp_path, **{when: signalling(number, step)}) as job:
        with pytest.raises(orbitlite.Preempted) as raised:
            job.controller.train_and_evaluate(9, eval_interval=6)
        assert (raised.value.code, raised.value.path) == (75, f"{tmp_path}/ckpt-{step}")
        assert earlier_handler.call_count == (number == signal.SIGTERM)
    with Job(tmp_path) as resumed:
        resumed.controller.train_and_evaluate(9, eval_interval=6)
    assert (resumed.summer.total, resumed.manager.final) == (45, "finished")
    assert job.recorder.evaluations + resumed.recorder.evaluations == [6, 9]


def test_a_second_ctrl_c_stops_at_once(tmp_path, earlier_handler):
    with Job(tmp_path, train_actions=lambda job: 2 * signalling(signal.SIGINT, 2)(job)) as job:
        with pytest.raises(KeyboardInterrupt):
            job.controller.train(9)
        assert job.manager.checkpoints == []


def test_a_second_ctrl_c_stops_even_a_loop_that_never_returns_to_python():
    script = f"""
import hashlib, runpy
with runpy.run_path({_signals.__file__!r})["Signals"]().handling():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert b"Ctrl-C again" in process.stdout.readline() + process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()


def test_signals_are_left_alone_on_other_threads_and_with_tensorflows_manager(tmp_path):
    seen = []
    note = [lambda _: seen.append(signal.getsignal(signal.SIGINT))]
    thread = threading.Thread(target=Job(tmp_path, train_actions=note).controller.train, args=[2])
    thread.start()
    thread.join()
    summer = Summer()
    summer.controller(checkpoint_manager=summer.manager(tmp_path / "a"), train_actions=note).train(
        2
    )
    assert seen == [signal.default_int_handler] * 2


def test_the_preemption_action_may_keep_the_run_going_after_the_save(tmp_path, earlier_handler):
    def train_actions(job):
        saver = actions.SaveCheckpointIfPreempted(None, job.manager, keep_running_after_save=True)
        return [*signalling(signal.SIGTERM, 2)(job), saver]

    with Job(tmp_path, train_actions=train_actions) as job:
        job.controller.train(3)
        assert job.manager.checkpoints == [f"{tmp_path}/ckpt-2", f"{tmp_path}/ckpt-3"]
        with pytest.raises(ValueError, match="not the Controller's"):
            Summer().controller(train_actions=train_actions(job))


def test_a_loop_of_ones_own_saves_on_a_signal(tmp_path, earlier_handler):
    step = tf.Variable(0)
    manager = orbitlite.CheckpointManager(tmp_path, {"step": step}, step_counter=step)
    action = actions.SaveCheckpointIfPreempted(None, manager)
    with pytest.raises(orbitlite.Preempted), manager.handling_signals():
        for _ in range(9):
            if step.assign_add(1) == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            action({})
    assert manager.checkpoints == [f"{tmp_path}/ckpt-3"]


@pytest.mark.parametrize("keeps_running", [False, True])
def test_the_preemption_action_asks_the_watcher_of_tensorflows_manager(
    tmp_path, monkeypatch, keeps_running
):
    # The real one would call the cloud's metadata address.
    fake = mock.create_autospec(tf.distribute.experimental.PreemptionCheckpointHandler)
    monkeypatch.setattr(tf.distribute.experimental, "PreemptionCheckpointHandler", fake)
    summer = Summer()
    manager = summer.manager(tmp_path)
    action = actions.SaveCheckpointIfPreempted("cluster", manager, summer.step, keeps_running)
    summer.controller(checkpoint_manager=manager, train_actions=[action]).train(4)

    assert fake.call_args.args == ("cluster", manager)
    config = fake.call_args.kwargs["termination_config"]
    assert config.exit_fn() is None if keeps_running else config is None
    asked = mock.call(checkpoint_number=summer.step, check_interval=False)
    assert fake.return_value.save_checkpoint_if_preempted.call_args_list == [asked] * 2


def test_a_signal_that_breaks_the_input_for_good_still_ends_with_status_75(tmp_path):
    def batches():
        yield from itertools.islice(Rows(), 23)
        os.kill(os.getpid(), signal.SIGTERM)
        raise OSError("The loader's processes are gone.")

    with pytest.raises(orbitlite.Preempted) as preempted:
        run(tmp_path, data=orbitlite.data.Batches(batches))
    assert (preempted.value.code, steps_in(tmp_path)) == (75, [23])


@pytest.mark.parametrize("peeks", [0, 3])
@pytest.mark.parametrize("bad", [0, 1, 4, 7])
def test_a_source_that_a_signal_has_broken_is_opened_again_at_its_place(bad, peeks):
    reader = IteratorReader(Rows(bad, signal_count.increment))
    reader.is_saved = True
    got = []
    for index in range(12):
        if index % 5 == 0:
            reader.keep_from(index + 4)
        list(itertools.islice(reader.peek(), peeks))
        got.append(next(reader))
    np.testing.assert_equal(got, [*itertools.islice(Rows(), 12)])


def test_a_source_is_opened_again_only_once_for_a_signal():
    reader = IteratorReader(Rows(bad=2))
    next(reader)
    signal_count.increment()
    with pytest.raises(OSError, match="broken"):
        [*itertools.islice(reader, 5)]


@pytest.mark.parametrize(
    ("door", "number"),
    [
        ("fit", signal.SIGINT),
        pytest.param("trainer", signal.SIGTERM, marks=pytest.mark.thorough),
        pytest.param("trainer", signal.SIGHUP, marks=pytest.mark.thorough),
    ],
)
def test_a_signal_to_grains_processes_too_saves_and_exits_with_75(tmp_path, door, number):
    folder = str(tmp_path / "signalled")
    command = [sys.executable, grain_job.__file__, folder, door, str(int(number))]
    job = subprocess.run(command, capture_output=True, timeout=240, start_new_session=True)
    assert job.returncode == 75 and b"Starting them again" in job.stderr, job.stderr
    assert steps_in(tmp_path / "signalled") == [40]
    assert grain_job.main(folder, door) == grain_job.main(str(tmp_path / "whole"), door)


def test_a_forked_process_keeps_none_of_the_runs_signal_handling(tmp_path):
    context = multiprocessing.get_context("fork")
    with CheckpointManager(tmp_path, {"a": tf.Variable(1)}) as manager, manager.handling_signals():
        is_up, count = context.Event(), signal_count.current()
        child = context.Process(target=lambda: (is_up.set(), time.sleep(20)))
        child.start()
        assert is_up.wait(20)
        child.terminate()
        child.join(20)
        assert child.exitcode == -signal.SIGTERM
        assert not signal_count.rises_above(count) and not manager.is_preempted()
