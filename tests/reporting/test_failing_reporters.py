"""Users' reporters and trackers that raise, lag or hang, and a disk that is full for a while."""

import json
import os
import shutil
import signal
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import orbitlite
from orbitlite._base import files
from orbitlite._loop import recording
from orbitlite.reporting import MetricsFile, Reporter, Tracker, _outbox, _relay, _sender
from orbitlite.reporting._failures import TrackerError
from tests.reporting.jobs import job, wait_for_senders, wait_until


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(_sender, "_RETRY_SECONDS", (0.001,) * 6)


@pytest.fixture
def short_waits(monkeypatch):
    for name in ("_OPEN_SECONDS", "_SILENCE_SECONDS", "_INTERRUPTED_SECONDS"):
        monkeypatch.setattr(_sender, name, 0.1)
    for name in ("_END_SECONDS", "_INTERRUPTED_SECONDS"):
        monkeypatch.setattr(recording, name, 0.1)
    monkeypatch.setattr(_relay, "_CREDIT_SECONDS", 0.1)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


class Hearer(Reporter):
    def __init__(self, act=lambda step: None):
        self.act, self.steps = act, []

    def trained(self, step, output, steps_per_second):
        self.act(step)
        self.steps.append(step)


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit])
def test_a_reporter_that_raises_is_logged_once_and_ends_nothing(tmp_path, caplog, kind):
    def fail(step):
        if step < 4:
            raise kind("Cannot reach https://ada:hunter2@chat/hook")

    failing, other = Hearer(fail), Hearer()
    with job(tmp_path, failing, other) as controller:
        controller.train(5)
    assert (failing.steps, other.steps) == ([4, 5], [1, 2, 3, 4, 5])
    (message,) = [line for line in caplog.messages if "Hearer failed in `trained`" in line]
    assert "https://***@chat/hook" in message and __file__ in message


def test_a_quick_reporter_hears_each_loop_before_the_run_moves_on():
    seen = []
    with job(None, Hearer(lambda _: seen.append(int(controller.global_step)))) as controller:
        controller.train(20)
    assert seen == [*range(1, 21)]
    assert "orbitlite-Hearer" not in [thread.name for thread in threading.enumerate()]


def test_a_reporter_that_hangs_holds_up_neither_training_nor_a_signal(tmp_path, short_waits):
    released = threading.Event()
    hanging = Hearer(lambda _: released.wait(60))
    with (
        job(tmp_path, hanging, at={5: terminate}) as controller,
        pytest.raises(orbitlite.Preempted) as stop,
    ):
        controller.train(9)
    assert (stop.value.code, stop.value.path) == (75, f"{tmp_path}/ckpt-5")
    assert hanging.steps == []
    released.set()
    wait_until(lambda: hanging.steps == [1, 2, 3, 4, 5])


def test_a_reporter_that_lags_has_heard_everything_when_the_call_returns(monkeypatch):
    monkeypatch.setattr(_relay, "_CREDIT_SECONDS", 0.05)
    monkeypatch.setattr(_relay, "_MAX_EVENTS", 5)
    released = threading.Event()
    lagging = Hearer(lambda _: released.wait(60) and time.sleep(0.01))
    with job(None, lagging, at={9: released.set}) as controller:
        controller.train(9)
    assert lagging.steps in ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 9])  # The rest passed the limit.


def test_a_metrics_file_that_cannot_be_made_stops_the_job_before_training(tmp_path):
    (tmp_path / "file").touch()
    with job(None, MetricsFile(tmp_path / "file" / "metrics.jsonl")) as controller:
        with pytest.raises(OSError, match="Cannot write to .*file/metrics.jsonl"):
            controller.train(1)
        assert int(controller.global_step) == 0


def test_a_metrics_file_that_cannot_be_rewound_stops_the_job_before_training(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text('{"step": 1, "split": "train"}\n')
    (tmp_path / "metrics.jsonl.superseded").symlink_to("/dev/full")
    with job(tmp_path, MetricsFile(path)) as controller:
        with pytest.raises(OSError, match="Cannot write to .*metrics.jsonl: .*No space left"):
            controller.train(1)
        assert int(controller.global_step) == 0


@given(st.lists(st.none() | st.integers(0, 150), max_size=6))
def test_a_metrics_file_is_whole_after_writes_that_failed_halfway(tmp_path_factory, rooms):
    path, append = tmp_path_factory.mktemp("full") / "metrics.jsonl", files.append
    history = MetricsFile(path)

    def fill(path, data):
        append(path, data[:room])
        if room is not None:
            raise OSError("No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "append", fill)
        for step, room in enumerate([*rooms, None]):
            try:
                history.trained(step, {}, 1.0)
            except OSError:
                assert room is not None
    steps = [json.loads(line)["step"] for line in path.read_text().splitlines()]
    assert steps == [*range(len(rooms) + 1)]


class Flaky(Tracker):
    """Calls `check` with the name of each method first, and the step if it has one."""

    def __init__(self, check=lambda *_: None, **arguments):
        super().__init__(**arguments)
        self.check, self.opened, self.rows, self.outcomes, self.threads = check, [], [], [], set()

    @property
    def steps(self):
        return [step for step, _ in self.rows]

    def open(self, run_id, config):
        self.check("open", None)
        self.config = config
        self.opened.append(run_id)
        self.threads.add(threading.current_thread())
        return run_id or f"run{len(self.opened)}"

    def write(self, step, numbers):
        self.check("write", step)
        self.rows.append((step, numbers))
        self.threads.add(threading.current_thread())

    def close(self, outcome):
        self.check("close", None)
        self.outcomes.append(outcome)
        self.threads.add(threading.current_thread())


def failing_if(condition):
    def check(method, step):
        if condition(method, step):
            raise ConnectionError("503")

    return check


@pytest.mark.parametrize("methods", [["open", "write"], ["write"]])
def test_numbers_from_an_outage_are_sent_when_it_ends(tmp_path, methods):
    is_up = threading.Event()
    tracker = Flaky(failing_if(lambda method, _: method in methods and not is_up.is_set()))
    with job(tmp_path, tracker, at={4: is_up.set}) as controller:
        controller.train(6)
    assert sorted((step, numbers["train/loss"]) for step, numbers in tracker.rows) == [
        (step, step) for step in range(1, 7)
    ]
    assert (tracker.opened, tracker.outcomes, len(tracker.threads)) == ([None], ["finished"], 1)
    assert not list(tmp_path.glob("unsent*"))


@pytest.mark.parametrize("method", ["open", "write"])
def test_the_next_job_sends_undelivered_metrics(tmp_path, caplog, method):
    with job(tmp_path, Flaky(failing_if(lambda name, _: name == method))) as controller:
        controller.train(3)
    assert f"evaluations (3). They are kept in {tmp_path}/unsent-Flaky-0" in caplog.text
    with job(tmp_path, tracker := Flaky()) as controller:
        controller.train(3)  # Nothing is left to train.
    assert tracker.steps == [1, 2, 3]
    assert tracker.opened == [None if method == "open" else "run1"]
    assert not list(tmp_path.glob("unsent*"))


@pytest.mark.parametrize("method", ["open", "write", "close"])
def test_a_tracker_that_hangs_holds_up_neither_training_nor_a_signal(tmp_path, short_waits, method):
    released = threading.Event()
    tracker = Flaky(lambda name, _: name == method and released.wait(60))
    with (
        job(tmp_path, tracker, at={3: terminate}) as controller,
        pytest.raises(orbitlite.Preempted) as stop,
    ):
        controller.train(9)
    assert (stop.value.code, stop.value.path) == (75, f"{tmp_path}/ckpt-3")
    assert tracker.outcomes == []
    released.set()
    wait_for_senders()
    assert (tracker.steps, tracker.outcomes) == ([1, 2, 3], ["interrupted"])


def test_a_kill_loses_no_numbers_that_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(_outbox, "_MAX_ROWS_IN_MEMORY", 2)
    released, left = threading.Event(), tmp_path / "left"

    def kill():
        shutil.copytree(tmp_path / "a", left)
        released.set()

    hanging = Flaky(lambda method, _: method == "write" and released.wait(60))
    with job(tmp_path / "a", hanging, at={5: kill}) as controller:
        controller.train(5)
    with max(left.glob("unsent*/*")).open("a") as file:
        file.write('{"step": 5, "time')
    monkeypatch.undo()
    with job(left, tracker := Flaky()) as controller:
        controller.train(1)
    assert (tracker.opened, tracker.steps) == (["run1"], [1, 2, 3, 4, 1])


def test_rows_that_a_client_may_still_lose_are_kept_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(_sender, "_MAX_BUFFERED_ROWS", 3)
    buffering = Flaky(failing_if(lambda method, _: method == "close"))
    buffering._buffer_seconds = 600
    with job(tmp_path, buffering) as controller:
        controller.train(5)
    with job(tmp_path, tracker := Flaky()) as controller:
        controller.train(6)
    assert (buffering.steps, tracker.steps) == ([1, 2, 3, 4, 5], [3, 4, 5, 6])


def test_the_calls_of_an_outage_share_one_thread_and_one_run(short_waits):
    released = threading.Event()
    tracker = Flaky(lambda *_: released.wait(60))
    with job(None, tracker) as controller:
        for step in (1, 2, 3):
            controller.train(step)
    assert [thread.name for thread in threading.enumerate()].count("orbitlite-Flaky-sender") == 1
    released.set()
    wait_for_senders()
    assert (tracker.opened, tracker.steps, tracker.outcomes) == ([None], [1, 2, 3], ["finished"])


def test_late_numbers_of_one_fit_do_not_go_to_the_run_of_the_next(short_waits):
    released, runs = threading.Event(), []
    tracker = Flaky(
        lambda method, _: method == "write" and released.wait(60) and runs.append(tracker.run_id)
    )
    for steps in (2, 1):
        with job(None, tracker) as controller:
            controller.train(steps)
    released.set()
    wait_for_senders()
    assert runs == ["run1", "run1", "run2"]


@given(st.sets(st.integers(1, 8), max_size=4), st.sets(st.integers(0, 12), max_size=2))
def test_each_row_arrives_once_unless_it_is_always_refused(tmp_path_factory, refused, bad_calls):
    folder, calls = tmp_path_factory.mktemp("refused"), iter(range(10**6))

    def fails(method, step):
        return method != "close" and (next(calls) in bad_calls or step in refused)

    def run(tracker, steps):
        outbox = _outbox.Outbox("Flaky/0")
        outbox.keep_in(str(folder))
        with tracker.running(None, {}, outbox):
            for step in steps:
                tracker.evaluated(step, {"score": 1.0}, 1.0)
            # A row that fails by chance at the wrong moment may wait for the end.
            wait_until(lambda: bad_calls or set(tracker.steps) >= set(steps) - refused)
        return tracker

    first = run(Flaky(failing_if(fails)), range(1, 9))
    assert sorted(first.steps + run(Flaky(), []).steps) == [*range(1, 9)]


def test_rows_that_come_long_after_a_refused_one_are_sent():
    tries = []
    tracker = Flaky(failing_if(lambda _, step: step in (1, 4) and not tries.append(step)))
    with tracker.running(None, {}):
        for step in (1, 2, 3, 4):
            tracker.evaluated(step, {}, 1.0)
            wait_until(lambda: len(tries) > 10)
        wait_until(lambda: sorted(tracker.steps) == [2, 3])
    assert tracker.outcomes == ["finished"]


def test_a_wrong_setting_of_a_users_tracker_stops_the_job_before_training(tmp_path):
    def refuse(*_):
        raise TrackerError("No project at https://ada:hunter2@host/a.")

    with job(tmp_path, tracker := Flaky(refuse)) as controller:
        with pytest.raises(TrackerError, match=r"No project at https://\*\*\*@host/a"):
            controller.train(1)
        assert int(controller.global_step) == 0
        tracker.check = lambda *_: None
        controller.train(1)
    assert (tracker.steps, tracker.outcomes) == ([1], ["finished"])


def test_a_folder_that_cannot_keep_numbers_does_not_keep_them_from_being_sent(tmp_path):
    (tmp_path / "unsent-Flaky-0").touch()
    with job(tmp_path, tracker := Flaky()) as controller:
        controller.train(2)
    assert tracker.steps == [1, 2]


def test_a_trackers_config_holds_no_credentials_and_no_arguments_of_trackers():
    config = {"data": ["s3://id:hunter2@a/b"], "t": {"trackers": {"wandb": {"key": "hunter2"}}}}
    with (tracker := Flaky(config=config)).running(None, {"db": "x://a:hunter2@b"}):
        assert tracker.config == {
            "data": ["s3://***@a/b"],
            "t.trackers.wandb": None,
            "db": "x://***@b",
        }
