"""The real clients of MLflow and W&B, against servers on loopback that fail."""

import json
import os
import signal
import sys
import traceback

import pytest

import orbitlite
from orbitlite.reporting import MLflowTracker, WandbTracker, _sender, _wandb
from tests.reporting.jobs import job, wait_for_senders, wait_until
from tests.reporting.services import LOCAL_ONLY, MLflowServer, WandbServer

KEY = "k" * 40


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    places = {f"WANDB_{kind}DIR": str(folder) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in (LOCAL_ONLY | places | {"NETRC": str(folder / "netrc")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(_sender, "_RETRY_SECONDS", (0.01,) * 6)


@pytest.fixture
def mlflow():
    with MLflowServer() as server:
        yield server
    wait_for_senders()


@pytest.fixture
def wandb(monkeypatch):
    with WandbServer() as server:
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY}
        online["WANDB__DISABLE_VIEWER"] = "true"  # In an outage it would ask for 10 s who we are.
        for name, value in online.items():
            monkeypatch.setenv(name, value)
        yield server
        wait_for_senders()
        sys.modules["wandb"].teardown()


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def setting(server, fault):
    return lambda: setattr(server, "fault", fault)


def texts_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.parametrize("fault", [503, "hang"])
def test_a_job_is_saved_while_mlflow_is_down_and_the_next_sends_its_numbers(
    mlflow, tmp_path, monkeypatch, caplog, capsys, fault, first_step
):
    uri = mlflow.url.replace("//", "//ada:hunter2@")

    def fail():
        wait_until(lambda: not first_step or mlflow.steps() == [1])
        mlflow.fault = fault

    with monkeypatch.context() as patch:
        patch.setattr(_sender, "_INTERRUPTED_SECONDS", 0.1)
        if not first_step:
            patch.setattr(_sender, "_OPEN_SECONDS", 0.1)
            fail()
        tracker = MLflowTracker(tracking_uri=uri)
        with (
            job(tmp_path, tracker, at={first_step: fail, 4: terminate}) as controller,
            pytest.raises(orbitlite.Preempted) as stop,
        ):
            controller.train(9)
    assert (stop.value.code, stop.value.path) == (75, f"{tmp_path}/ckpt-4")
    mlflow.released.set()
    wait_for_senders()
    assert b"train/loss" in (stored := texts_in(tmp_path))

    mlflow.fault, mlflow.batches = None, 0
    with job(tmp_path, MLflowTracker(tracking_uri=uri)) as controller:
        controller.train(5)
    assert mlflow.steps() == [1, 2, 3, 4, 5]
    assert mlflow.batches <= 2
    assert [run["status"] for run in mlflow.runs.values()] == ["FINISHED"]
    assert "503" in caplog.text
    assert "hunter2" not in f"{stored}{caplog.text}{capsys.readouterr()}{mlflow.received}"


@pytest.mark.parametrize(
    ("uri", "fault"),
    [
        ("http://ada:hunter2@{}", 401),
        ("http://ada:hunter2@{}", 403),
        ("http://ada:hunter2@{}", 404),
        ("htp://ada:hunter2@{}", None),
        ("http://ada:hunter2/more@{}", None),
    ],
)
def test_a_wrong_mlflow_address_or_password_stops_the_job_before_training(mlflow, uri, fault):
    mlflow.fault = fault
    tracker = MLflowTracker(tracking_uri=uri.format(mlflow.url.removeprefix("http://")))
    with job(None, tracker) as controller, pytest.raises(ValueError, match="Check `track") as error:
        controller.train(1)
    assert int(controller.global_step) == 0
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


def helper_process():
    return sys.modules["wandb"].setup()._connection._proc._process


def kill_helper():
    (process := helper_process()).terminate()
    process.wait(60)


def test_wandb_goes_on_with_a_new_helper_process_when_its_own_dies(wandb, tmp_path):
    with job(tmp_path, tracker := WandbTracker("p"), at={3: kill_helper}) as controller:
        controller.train(5)
    if list(tmp_path.glob("unsent*")):  # It may notice only at the end.
        with job(tmp_path, WandbTracker("p")) as controller:
            controller.train(5)
    assert set(wandb.steps(tracker.run_id)) == {1, 2, 3, 4, 5}


def test_a_sigterm_to_wandbs_helper_too_costs_neither_the_save_nor_numbers(wandb, tmp_path):
    at = {3: lambda: (kill_helper(), terminate())}
    with (
        job(tmp_path, tracker := WandbTracker("p"), at=at) as controller,
        pytest.raises(orbitlite.Preempted) as stop,
    ):
        controller.train(9)
    assert (stop.value.code, stop.value.path) == (75, f"{tmp_path}/ckpt-3")
    wait_for_senders()
    with job(tmp_path, WandbTracker("p")) as controller:
        controller.train(4)
    assert set(wandb.steps(tracker.run_id)) == {1, 2, 3, 4}


@pytest.mark.parametrize("status", [409, 410])
def test_a_deleted_wandb_run_is_replaced(wandb, tmp_path, status):
    (tmp_path / "tracked_runs.json").write_text('{"WandbTracker/0": "old"}')
    wandb.deleted["old"] = status
    with job(tmp_path, tracker := WandbTracker("p", settings={"init_timeout": 1})) as controller:
        controller.train(2)
    assert wandb.steps(tracker.run_id) == [1, 2]
    assert [*json.loads((tmp_path / "tracked_runs.json").read_text()).values()] == [tracker.run_id]


def test_wandb_continues_its_run_after_an_outage_at_the_start(wandb, tmp_path, caplog):
    (tmp_path / "tracked_runs.json").write_text('{"WandbTracker/0": "old"}')
    wandb.fault, tracker = 503, WandbTracker("p", settings={"init_timeout": 1})
    with job(tmp_path, tracker, at={2: setting(wandb, None)}) as controller:
        controller.train(3)
    assert "WandbTracker cannot open its run" in caplog.text
    assert wandb.steps("old") == [1, 2, 3]


def test_numbers_that_wandb_could_not_upload_in_time_are_kept(wandb, tmp_path):
    tracker = WandbTracker("p", settings={"finish_timeout": 0.5})
    with job(tmp_path, tracker, at={1: setting(wandb, 503)}) as controller:
        controller.train(2)
    wandb.fault = None
    with job(tmp_path, WandbTracker("p")) as controller:
        controller.train(3)
    assert wandb.steps(tracker.run_id) == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [({}, 401), ({"project": "a/b"}, None), ({"settings": {"api_token": "hunter2"}}, None)],
)
def test_a_wrong_wandb_setting_stops_the_job_before_training(wandb, arguments, fault):
    wandb.fault = fault
    with (
        job(None, WandbTracker(**arguments)) as controller,
        pytest.raises(ValueError, match="(?s)W&B cannot record this run.*Check the") as error,
    ):
        controller.train(1)
    assert int(controller.global_step) == 0
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


def test_a_wandb_settings_object_keeps_the_time_limit_unless_it_sets_one(wandb):
    import wandb as client

    for own, limit in [({}, 15), ({"finish_timeout": 7}, 7)]:
        tracker = WandbTracker(mode="offline", settings=client.Settings(run_notes="n", **own))
        with tracker.running(None, {}):
            settings = tracker._run.settings
        assert (settings.finish_timeout, settings.run_notes) == (limit, "n")


@pytest.mark.parametrize(
    ("word", "is_secret"),
    [
        ("--data=https://host/corpus", False),
        ("--data=https://ada:hunter2@host/corpus", True),
        ("--params_override=trainer.trackers.wandb.settings.api_key=hunter2", True),
    ],
)
def test_wandb_is_told_not_to_record_a_command_line_with_secrets(monkeypatch, word, is_secret):
    """It is not run with its metadata on, which may ask a cloud's address about the machine."""
    monkeypatch.setattr(sys, "argv", ["train", word])
    assert _wandb._default_settings().get("x_disable_meta", False) == is_secret
