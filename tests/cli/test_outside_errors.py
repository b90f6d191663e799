"""A reader that leaves, a full disk and a lack of memory, as the command's user meets them."""

import errno
import os
import pathlib
import subprocess
import sys

import pytest
import tensorflow as tf
from absl import flags

from orbitlite import cli
from orbitlite.cli import _modes
from tests.cli import line

ROOT = pathlib.Path(__file__).parents[2]


def into_head(*arguments, lines=0, stderr=subprocess.PIPE):
    """Runs the binary as `... | head -LINES` would, and returns its status and its stderr."""
    command = [sys.executable, "-m", "tests.cli.line", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=stderr) as process:
        try:
            assert all(process.stdout.readline() for _ in range(lines))
            process.stdout.close()
            return process.wait(timeout=240), process.stderr and process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize(
    "stderr", [subprocess.STDOUT, pytest.param(subprocess.PIPE, marks=pytest.mark.thorough)]
)
def test_training_goes_on_when_the_reader_of_its_output_leaves(tmp_path, stderr):
    settings = "--params_override=task.chatty=true,trainer.train_steps=40"
    arguments = "--experiment=line", f"--model_dir={tmp_path}", settings
    status, errors = into_head(*arguments, lines=3, stderr=stderr)
    assert status == 0 and b"BrokenPipe" not in (errors or b"")
    assert (tmp_path / "ckpt-40").is_dir()


def test_help_ends_quietly_without_a_reader():
    assert into_head("--help") == (141, b"")


@pytest.mark.thorough
def test_list_and_dry_run_end_quietly_without_a_reader(with_line, tmp_path):
    line.run(run := tmp_path / "run")
    for arguments, expected in [
        (["list", run], 141),
        (["--experiment=line", "--dry_run"], 141),
        (["export", run, tmp_path / "a.safetensors"], 0),
        (["pack", run, tmp_path / "packed"], 0),
    ]:
        status, errors = into_head(*arguments)
        assert status == expected and b"BrokenPipe" not in errors


def main(*arguments):
    flag_values = flags.FlagValues()
    cli.define_flags(flag_values)
    cli.main(flag_values(["", "--experiment=line", *arguments]), flag_values)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "a"), "device: 'a'. Free some space"),
        (PermissionError(errno.EACCES, "Permission denied", "a"), "denied: 'a'. --verbosity=1"),
        (tf.errors.ResourceExhaustedError(None, None, "a; No space left on device"), "Free some"),
        (tf.errors.ResourceExhaustedError(None, None, "{{n}} OOM\n at"), "Error: OOM. If memory"),
        (MemoryError(), "Error: MemoryError. If memory ran out"),
    ],
)
def test_a_disk_or_memory_error_exits_with_one_line(
    with_line, tmp_path, monkeypatch, error, message
):
    def refuse(*_):
        raise error

    monkeypatch.setattr(_modes, "_make_folder", refuse)
    with pytest.raises(SystemExit, match=message):
        main(f"--model_dir={tmp_path}")


def test_a_folder_on_an_unknown_file_system_is_named(with_line):
    with pytest.raises(SystemExit, match="Error: `--model_dir` .*s3"):
        main("--model_dir=s3://bucket/run")
