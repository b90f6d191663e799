"""A Controller with orbitlite's manager resumes its own state and its records."""

import json
from unittest import mock

import pytest

import orbitlite
from orbitlite import actions
from orbitlite.reporting._metrics_file import MetricsFile
from tests.toy_runners import Recorder, Summer, summary_steps


class Killed(BaseException):
    pass


class Job:
    """One start of the same command."""

    def __init__(self, folder, batches=None, manager=None, **settings):
        self.summer, self.recorder = Summer(batches), Recorder()
        self.summer.train_dataset = data = iter(self.summer.train_dataset)
        self.manager = orbitlite.CheckpointManager(
            folder,
            {"total": self.summer.total, "data": data},
            step_counter=self.summer.step,
            **{"every_steps": 4, **(manager or {})},
        )
        settings = {k: v(self) if callable(v) else v for k, v in settings.items()}
        self.controller = self.summer.controller(
            checkpoint_manager=self.manager,
            summary_dir=folder / "train",
            eval_summary_dir=folder / "eval",
            reporters=[self.recorder, MetricsFile(folder / "metrics.jsonl")],
            **settings,
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.manager.close()
        return kind is Killed


def history(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    records = [(line["step"], line.get("total"), line.get("score")) for line in lines]
    return records, {tag: sorted(steps) for tag, steps in summary_steps(folder).items()}


def test_killed_at_any_report_a_run_has_the_same_history_and_stops_at_the_same_step(tmp_path):
    def run(folder, reports_to_live=None):
        stopper = actions.EarlyStopping("score", higher_is_better=False, patience=2)
        guarded = actions.ConditionalAction(lambda _: True, stopper)
        with Job(folder, eval_actions=[guarded], summary_interval=2) as job:
            if reports_to_live is not None:
                effects = [None] * reports_to_live + [Killed]
                job.recorder.trained = job.recorder.evaluated = mock.Mock(side_effect=effects)
            job.controller.train_and_evaluate(100, eval_interval=6)
        return job

    whole = run(tmp_path / "whole")
    assert (whole.summer.step, whole.recorder.evaluations) == (18, [6, 12, 18])
    for reports in range(12):
        folder = tmp_path / str(reports)
        run(folder, reports)
        with open(folder / "metrics.jsonl", "a") as file:
            file.write('{"step": 1, "spl')
        assert run(folder).controller.stop_reason == whole.controller.stop_reason
        assert history(folder) == history(tmp_path / "whole"), reports

    again = run(tmp_path / "whole")
    assert (again.summer.loops, again.recorder.evaluations) == ([], [])
    assert again.recorder.stops == whole.recorder.stops


def test_a_fresh_start_leaves_other_runs_summaries_and_loses_none_of_its_own(tmp_path):
    with Job(tmp_path / "train" / "other") as other:
        other.controller.train(2)
    with Job(tmp_path) as job:
        job.controller.train(2, checkpoint_at_completion=False)
    with Job(tmp_path) as job:
        job.controller.train(2)
    steps = summary_steps(tmp_path / "train")
    assert steps["total"] == steps["other/train/total"] == [2]
    assert len(list(tmp_path.glob("train/superseded.*"))) == 1
    assert json.loads((tmp_path / "metrics.jsonl.superseded").read_text())["step"] == 2


def test_a_run_to_the_end_of_the_data_takes_no_second_pass_after_a_restart(tmp_path):
    for _ in range(2):
        with Job(tmp_path, batches=5) as job:
            job.controller.train_and_evaluate(-1)
        assert (job.summer.step, job.summer.total) == (5, 15)
    assert job.summer.loops == job.recorder.evaluations == []


def test_a_standard_trainer_resumes_the_iterator_that_it_made(tmp_path):
    for goal in (3, 7):
        summer = Summer()
        state = {"total": summer.total}
        with orbitlite.CheckpointManager(tmp_path, state, step_counter=summer.step) as manager:
            summer.controller(checkpoint_manager=manager).train(goal)
    assert (summer.loops, summer.total) == ([2, 2], 28)


def test_the_best_evaluation_is_saved_even_between_intervals(tmp_path):
    keep = {"max_to_keep": 1, "keep_best": 1, "best_metric": "score", "higher_is_better": False}
    with Job(tmp_path, manager=keep) as job:
        job.controller.train_and_evaluate(9, eval_interval=3)
    assert job.manager.checkpoints == [f"{tmp_path}/ckpt-3", f"{tmp_path}/ckpt-9"]


@pytest.mark.parametrize("stops, last_step, seen", [(0, None, [6]), (6, 9, [6]), (0, 9, [6, 9])])
def test_continuous_evaluation_ends_after_the_final_checkpoint(tmp_path, stops, last_step, seen):
    def stop(_):
        if job.summer.step == stops:
            raise orbitlite.StopTraining

    def train_on():
        job.controller.train(9)
        return False

    job = Job(tmp_path, train_actions=[stop])
    job.controller.train(6)
    reader = Job(tmp_path, manager={"read_only": True}, trainer=None)
    reader.controller.evaluate_continuously(timeout=0, timeout_fn=train_on, last_step=last_step)
    assert reader.recorder.evaluations == seen
