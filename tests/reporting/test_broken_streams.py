"""Processes whose stdout and stderr are closed, hung up, full or never read."""

import contextlib
import os
import pty
import subprocess
import sys

import pytest

from orbitlite._base import streams

# It loads the module by itself, to spare each case the import of TensorFlow.
PRELUDE = f"""
import logging, runpy, sys
protected = runpy.run_path({streams.__file__!r})["protected"]
logging.basicConfig()
"""
CHATTY = """
with protected():
    for index in range(300):
        print(index, "x" * 1000, flush=index % 2)
        logging.warning("y" * 1000)
    sys.stdout.buffer.write(b"bytes")
    print("no end of line", end="")
print("afterwards")
sys.exit(75)
"""


@contextlib.contextmanager
def broken(kind):
    """Yields a descriptor to write to."""
    if kind == "full disk":
        ends = [os.open("/dev/full", os.O_WRONLY)]
    else:
        ends = list(pty.openpty() if "terminal" in kind else os.pipe())
        if "unread" not in kind:
            os.close(ends.pop(0))
    try:
        yield ends[-1]
    finally:
        for end in ends:
            os.close(end)


def start(program, *flags, **files):
    environment = {name: text for name, text in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.Popen([sys.executable, *flags, "-c", program], env=environment, **files)


def status_of(process):
    try:
        return process.wait(200)
    finally:
        process.kill()


@pytest.mark.parametrize("flags", [[], ["-u"]], ids=["buffered", "unbuffered"])
@pytest.mark.parametrize(
    "kind", ["closed pipe", "hung-up terminal", "full disk", "unread pipe", "unread terminal"]
)
def test_a_program_ends_with_its_own_status(kind, flags):
    with broken(kind) as end:
        assert status_of(start(PRELUDE + CHATTY, *flags, stdout=end, stderr=end)) == 75


def test_a_reader_that_comes_late_gets_everything_in_order():
    program = """
with protected():
    for index in range(30_000):
        print(index)
    print("trained", file=sys.stderr)
    sys.stdin.read()
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with start(PRELUDE + program, **pipes) as process:
        assert process.stderr.readline() == b"trained\n"
        output, errors = process.communicate(timeout=60)
    assert (output.split(), errors) == ([b"%d" % index for index in range(30_000)], b"")


def test_a_sound_stream_is_left_as_it_was():
    program = """
with protected(), protected():
    print("inside")
assert "write" not in vars(sys.stdout.buffer.raw)
print("outside")
"""
    with start(PRELUDE + program, stdout=subprocess.PIPE) as process:
        assert process.communicate(timeout=60)[0] == b"inside\noutside\n"
    assert process.returncode == 0


def test_a_run_goes_on_whoever_prints_to_a_closed_pipe(tmp_path):
    program = f"""
import os, signal
from rich.console import Console
from orbitlite.reporting import LogLines, ProgressBar
from tests.reporting.jobs import job

with job({str(tmp_path)!r}, LogLines(), at={{1: lambda: print("x" * 10**5)}}) as controller:
    controller.train(3)
at = {{6: lambda: os.kill(os.getpid(), signal.SIGTERM)}}
with ProgressBar(9, Console(force_terminal=True)) as bar:
    with job({str(tmp_path)!r}, bar, at=at) as controller:
        controller.train(9)
"""
    with broken("closed pipe") as end:
        assert status_of(start(program, stdout=end, stderr=end)) == 75
    assert sorted(path.name for path in tmp_path.glob("ckpt-*")) == ["ckpt-3", "ckpt-6"]
