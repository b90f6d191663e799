"""A run changes nothing but what it wrote, in a folder of any name."""

import os
import resource
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite import CheckpointError, cli
from orbitlite._base import files
from orbitlite._loop.recording import SummaryFolder
from orbitlite.actions import ExportFileManager, ExportSavedModel
from orbitlite.checkpoint import _bundles, _loading, _reading, pack
from orbitlite.reporting import MetricsFile
from orbitlite.utils import SummaryManager
from tests._keras.models import CLASSES, X, classifier
from tests.actions.test_export_saved_model import Scaler
from tests.checkpoint.test_format_2 import Tuning, frozen_files
from tests.checkpoint.test_manager import Run, flip, restored


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(os.listdir(folder))


# Links.


def link_checkpoints(original, fork):
    fork.mkdir()
    for path in original.glob("ckpt-*"):
        (fork / path.name).symlink_to(os.path.relpath(path, fork))


def link_files(original, fork):
    shutil.copytree(original, fork, copy_function=os.symlink)


def hard_link_files(original, fork):
    shutil.copytree(original, fork, copy_function=os.link)


@pytest.mark.parametrize("link", [link_checkpoints, link_files, hard_link_files])
def test_whatever_a_fork_does_the_original_stays_as_it_is_and_may_train(tmp_path, link):
    original, fork = tmp_path / "original", tmp_path / "fork"
    first = Tuning(original)
    first.save(3)
    MetricsFile(original / "metrics.jsonl").evaluated(3, {"score": 0}, 0)
    (original / "ckpt-3" / "unfinished").touch()  # Its job is about to amend that one.
    link(original, fork)
    before = contents(original)

    run = Tuning(fork, max_to_keep=1, keep_best=1, best_metric="score", higher_is_better=True)
    assert run.manager.restore_or_initialize() == f"{fork}/ckpt-3"
    MetricsFile(fork / "metrics.jsonl").evaluated(3, {"score": 1}, 0)
    is_unsaved = run.manager.record_metrics(3, {"score": 1.0})
    assert is_unsaved == (link is link_checkpoints)
    run.manager.save(3)
    assert run.manager.best_checkpoint == f"{fork}/ckpt-3"
    assert run.is_restored_from(fork / "ckpt-3")
    run.manager.save(0)  # It goes back, and sets the others aside.
    assert run.is_restored_from(fork / "set-aside" / "ckpt-3.1") or link is link_checkpoints
    for weight in run.module.base:
        weight.assign(-weight)
    assert run.is_restored_from(run.save(3))
    assert contents(original) == before
    assert first.is_restored_from(original / "ckpt-3")


def test_a_linked_checkpoint_is_never_pruned_and_takes_no_place_among_the_kept(tmp_path):
    Run(tmp_path / "original").save(10)
    link_checkpoints(tmp_path / "original", tmp_path / "fork")
    assert Run(tmp_path / "fork", max_to_keep=2).save(11, 12, 13).steps() == [10, 12, 13]
    assert restored(tmp_path / "original", read_only=True) == 10


def test_a_link_that_is_saved_over_gives_way_whenever_the_job_is_killed(tmp_path, monkeypatch):
    Run(tmp_path / "original").save(1)
    link_checkpoints(tmp_path / "original", fork := tmp_path / "fork")
    run, copies = Run(fork), []
    with monkeypatch.context() as patch:
        for name in ("write", "rename"):

            def copying_first(*args, operation=getattr(files, name)):  # noqa: B008
                copies.append(shutil.copytree(fork, tmp_path / str(len(copies)), symlinks=True))
                operation(*args)

            patch.setattr(files, name, copying_first)
        run.save(1)
    assert {restored(folder) for folder in copies} == {1}
    assert {(folder / "ckpt-1").is_symlink() for folder in copies} == {True, False}
    assert not list(tmp_path.glob("*/ckpt-1.*"))
    assert (fork / "set-aside" / "ckpt-1.1").resolve() == tmp_path / "original" / "ckpt-1"


def test_a_link_that_has_lost_its_checkpoint_is_no_reason_to_start_afresh(tmp_path):
    original = Run(tmp_path / "original", max_to_keep=1).save(1)
    link_checkpoints(tmp_path / "original", tmp_path / "fork")
    original.save(2)
    with pytest.raises(CheckpointError, match="ckpt-1 is a link to .*original/ckpt-1, where"):
        restored(tmp_path / "fork")


def test_of_a_damaged_checkpoint_that_is_linked_only_the_link_is_set_aside(tmp_path):
    Run(tmp_path / "original").save(1, 2)
    flip(tmp_path / "original" / "ckpt-2" / "manifest.json")
    link_checkpoints(tmp_path / "original", tmp_path / "fork")
    before = contents(tmp_path / "original")
    assert restored(tmp_path / "fork") == 1
    assert contents(tmp_path / "original") == before


@pytest.mark.parametrize("name", ["frozen", "set-aside", "stage-2"])
def test_a_linked_folder_that_the_run_would_prune_is_refused(tmp_path, name):
    (tmp_path / "other").mkdir()
    (tmp_path / name).symlink_to("other")
    folder = tmp_path / name if name == "stage-2" else tmp_path
    with pytest.raises(CheckpointError, match=f"{name} is a link.*link single checkpoints"):
        Run(folder)
    assert restored(folder, read_only=True) == 0


def test_the_runs_own_folder_may_be_a_link(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "run").symlink_to("disk")
    assert Run(tmp_path / "run", max_to_keep=1).save(1, 2).steps() == [2]
    assert names(tmp_path / "disk") == [".lock", "checkpoint", "ckpt-2"]


def test_a_link_is_packed_only_into_a_copy(tmp_path):
    run = Tuning(tmp_path / "original")
    run.save()
    link_checkpoints(tmp_path / "original", tmp_path / "fork")
    with pytest.raises(CheckpointError, match="ckpt-1 is a link.*Give a `destination`"):
        pack(tmp_path / "fork")
    assert run.is_restored_from(pack(tmp_path / "fork", tmp_path / "copy"))


def test_a_lock_holds_for_its_own_folder_when_a_copy_shares_the_file(tmp_path):
    first = Run(tmp_path / "original")
    hard_link_files(tmp_path / "original", tmp_path / "fork")
    with pytest.raises(CheckpointError, match="Another CheckpointManager"):
        Run(tmp_path / "original")
    first.manager.close()
    assert restored(tmp_path / "original") == 0
    assert (tmp_path / "original" / ".lock").samefile(tmp_path / "fork" / ".lock")


@pytest.mark.parametrize("subdirectory", [None, "sub"])
def test_old_exports_are_not_removed_through_a_link(tmp_path, subdirectory):
    (kept := tmp_path / "other" / "sub" / "kept").parent.mkdir(parents=True)
    kept.touch()
    (tmp_path / "model-0").symlink_to("other")
    exports = ExportFileManager(f"{tmp_path}/model", 1, subdirectory=subdirectory)
    for _ in range(2):
        os.makedirs(path := exports.next_name())
        os.symlink(tmp_path / "other", f"{path}/assets")
        exports.clean_up()
    assert [path.removesuffix("/sub")[-1] for path in exports.managed_files] == ["0", "2"]
    again = ExportFileManager(f"{tmp_path}/model", 1, lambda: 0, subdirectory)
    export = ExportSavedModel(model := Scaler(), again, model.__call__)
    if subdirectory:
        with pytest.raises(ValueError, match="model-0/sub is inside a link"):
            export({})
    else:
        export({})
    assert list(contents(tmp_path / "other")) == [kept]


def test_a_file_that_is_linked_to_one_of_another_name_is_written_there(tmp_path):
    (tmp_path / "dashboard.jsonl").touch()
    (tmp_path / "metrics.jsonl").symlink_to("dashboard.jsonl")
    MetricsFile(tmp_path / "metrics.jsonl").evaluated(1, {}, 0)
    assert (tmp_path / "dashboard.jsonl").read_text() == '{"step": 1, "split": "eval"}\n'


def test_a_fork_that_supersedes_summaries_leaves_the_originals_files(tmp_path):
    original, step = tmp_path / "original", tf.Variable(0, dtype=tf.int64)
    manager = SummaryManager(original, tf.summary.scalar, step)
    for _ in range(3):
        step.assign_add(1)
        manager.write_summaries({"loss": 1.0})
    manager.flush()
    SummaryFolder(str(original)).rewind(3, None)
    hard_link_files(original, fork := tmp_path / "fork")
    before = contents(original)
    SummaryFolder(str(fork)).rewind(2, None)
    assert contents(original) == before
    assert set(contents(fork).values()).isdisjoint(before.values())


def test_summaries_are_not_sought_in_linked_subfolders(tmp_path):
    (tmp_path / "events").touch()
    (tmp_path / "again").symlink_to(".")
    for folder in (str(tmp_path), f"file://{tmp_path}"):
        assert files.below(folder) == [f"{folder}/events"]


# The user's own files.


def test_what_the_user_has_put_into_the_folder_stays_and_is_no_checkpoint(tmp_path, caplog):
    run = Tuning(tmp_path, max_to_keep=1)
    data = next(run.save().glob("variables-*.index"))
    own = ["ckpt-0", "ckpt-1/notes.txt", "ckpt-1/plots/a.png", f"ckpt-1/{data.name}.bak"]
    own += [f"frozen/{min(frozen_files(tmp_path))}.bak", "ckpt-7/checkpoint", "ckpt-7/a.index"]
    own += [os.fsdecode(b"ckpt-1/caf\xe9")]
    for path in map(tmp_path.joinpath, own):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    run.save(2)
    assert all((tmp_path / name).read_text() == "mine" for name in own)
    assert len(contents(tmp_path / "ckpt-1")) == 4
    assert (
        run.manager.checkpoints == [run.manager.restore_or_initialize()] == [f"{tmp_path}/ckpt-3"]
    )
    assert not caplog.text


def test_a_folder_with_no_checkpoint_is_not_called_damaged(tmp_path):
    run = Run(tmp_path / "run").save(1)
    (tmp_path / "ckpt-5").mkdir()
    (tmp_path / "ckpt-5" / "notes.txt").touch()
    with pytest.raises(CheckpointError, match="no checkpoint at .*run. .* such as .*run/ckpt-1"):
        run.manager.restore(tmp_path / "run")
    for read in (run.manager.restore, pack, lambda path: orbitlite.warm_start(Scaler(), path)):
        with pytest.raises(CheckpointError, match="There is no checkpoint at .*ckpt-5"):
            read(tmp_path / "ckpt-5")


# Names.

NAMES = ["run[1]", "a\\b", "*?", "[", "{a,b} %s 'é\"\n"]


@pytest.mark.parametrize("name", [*NAMES, os.fsdecode(b"caf\xe9"), "ram://run[1]", "file://[a]"])
def test_a_run_resumes_in_a_folder_of_any_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    folder = name.replace("://", f"://{tmp_path}/" if "file" in name else f"://{tmp_path.name}/")
    first = Tuning(folder, max_to_keep=1)
    first.save(2)
    assert first.is_restored_from(f"{folder}/ckpt-2")
    assert first.is_restored_from(pack(folder, f"{folder}-packed"))
    first.manager.close()
    second = Tuning(folder, read_only=True)
    orbitlite.warm_start(second.module, folder)
    assert np.array_equal(second.module.base[1], first.module.base[1])


@pytest.mark.parametrize("name", NAMES[:2])
def test_tensorflow_checkpoints_and_exports_take_paths_with_pattern_characters(tmp_path, name):
    model, other = Scaler(), Scaler()
    model.scale.assign(3.0)
    tf.train.Checkpoint(model=model).save(tmp_path / name / "ckpt")
    orbitlite.warm_start(other, tmp_path / name)
    assert other.scale == 3
    exports = ExportFileManager(f"{tmp_path}/{name}/model")
    ExportSavedModel(model, exports, model.__call__)({})
    orbitlite.warm_start(other := Scaler(), exports.managed_files[0])
    assert other.scale == 3


@pytest.mark.thorough
def test_the_binary_resumes_and_forks_in_a_folder_with_pattern_characters(tmp_path):
    def train(folder, steps):
        settings = f"trainer.train_steps={steps},trainer.steps_per_loop=2,trainer.max_to_keep=1,"
        settings += "trainer.plan=graph,runtime.distribution_strategy=off"
        cli.run_experiment("digits", "train_and_eval", folder, params_override=settings)
        return (folder / "metrics.jsonl").read_text().count('"train"')

    original, fork = tmp_path / "run[1]", tmp_path / "a\\b"
    assert (train(original, 2), train(original, 4)) == (1, 2)
    hard_link_files(original, fork)
    before = contents(original)
    assert train(fork, 6) == 3
    assert contents(original) == before


# Failures.


def test_a_read_that_keeps_failing_is_raised_and_sets_nothing_aside(tmp_path, monkeypatch):
    Run(tmp_path).save(1, 2).manager.close()

    def fail(*_):
        raise tf.errors.NotFoundError(None, None, "No luck")

    monkeypatch.setattr(_bundles.Bundle, "read", fail)
    with pytest.raises(OSError, match="Cannot read .*ckpt-2: No luck"):
        restored(tmp_path)
    assert not (tmp_path / "set-aside").exists()


@pytest.mark.parametrize(
    "owner, name", [(_reading.CheckpointReader, "verify"), (_bundles.Bundle, "read")]
)
def test_a_reader_that_is_always_overtaken_gives_up(tmp_path, monkeypatch, owner, name):
    writer, read = Run(tmp_path, max_to_keep=1).save(1), getattr(owner, name)
    monkeypatch.setattr(_loading, "ATTEMPTS", 3)
    monkeypatch.setattr(
        owner, name, lambda *args: writer.save(int(writer.step) + 1) and read(*args)
    )
    with pytest.raises(CheckpointError, match="3 times in a row.*keep more, or save less often"):
        restored(tmp_path, read_only=True)


def test_records_that_cannot_be_written_name_their_file_and_the_cause(tmp_path):
    (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
    with pytest.raises(
        OSError, match="Cannot write to .*metrics.jsonl: .*No space left.*Free some"
    ):
        MetricsFile(tmp_path / "metrics.jsonl").trained(1, {"loss": 1.0}, 1.0)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write summaries to .*file/train"):
        SummaryManager(tmp_path / "file" / "train", tf.summary.scalar).summary_writer()


@pytest.mark.parametrize("outputs", [1, 30])  # So many make the writer flush by itself.
def test_summaries_on_a_full_disk_name_their_folder_and_the_cause(tmp_path, outputs):
    class Idle(orbitlite.AbstractTrainer):
        def train(self, num_steps):
            step.assign_add(tf.cast(num_steps, step.dtype))
            return {f"number_{index}": 1.0 for index in range(outputs)}

    step = tf.Variable(0, dtype=tf.int64)
    controller = orbitlite.Controller(
        global_step=step, trainer=Idle(), steps_per_loop=1, summary_dir=tmp_path, reporters=[]
    )
    controller.train(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"Cannot write summaries: .*tfevents.*File too large\. Free"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
            controller.train(3)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not tf.summary.should_record_summaries()


def test_a_callbacks_last_summaries_on_a_full_disk_name_the_cause(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        tf.summary.scalar("own", 1.0)

    model, filling = classifier(tf_keras), tf_keras.callbacks.LambdaCallback(on_train_end=fill)
    with pytest.raises(OSError, match=r"Cannot write summaries: .*tfevents.*File too large\. Free"):
        try:
            orbitlite.fit(model, X, CLASSES, verbose=0, callbacks=[filling], summary_dir=tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not tf.summary.should_record_summaries()


@pytest.mark.parametrize("room", [0, 200])  # For the lock's line, or for that and no more.
def test_a_restart_on_a_full_disk_names_the_cause_and_loses_nothing(tmp_path, room):
    class Idle(orbitlite.AbstractTrainer):
        def train(self, num_steps):
            step.assign_add(tf.cast(num_steps, step.dtype))
            return {f"number_{index}": 1.0 for index in range(9)}

    def start(steps, saves):
        with orbitlite.CheckpointManager(tmp_path, {"step": step}, step_counter=step) as manager:
            controller = orbitlite.Controller(
                global_step=step,
                trainer=Idle(),
                steps_per_loop=1,
                checkpoint_manager=manager,
                summary_dir=tmp_path,
                reporters=[],
            )
            controller.train(steps, checkpoint_at_completion=saves)
            return manager.latest_checkpoint

    step, limits = tf.Variable(0, dtype=tf.int64), resource.getrlimit(resource.RLIMIT_FSIZE)
    start(1, saves=True)
    start(3, saves=False)  # Its summaries are ahead of the checkpoint.
    with pytest.raises(OSError, match="Cannot write .*File too large.*Free some space") as error:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            start(4, saves=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(tmp_path) in str(error.value)
    assert start(4, saves=True) == f"{tmp_path}/ckpt-4"
