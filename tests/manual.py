"""Finds and runs the manual's code. A block marked `py` is a fragment, and is not run."""

import importlib
import os
import pathlib
import re
import runpy
import tempfile
import traceback

from benchmarks import forked
from orbitlite._base import seeds

ROOT = pathlib.Path(__file__).parents[1]


def pages(root=ROOT):
    return {page.name: page for page in sorted([*root.glob("*.md"), *root.glob("docs/*.md")])}


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def failure_of(code, folder):
    """Runs the code in a new process in that folder. Returns its traceback, if it raised."""
    script = folder / "page.py"  # AutoGraph reads the source from a file.
    script.write_text(code)
    with forked.job(_run_script, script) as (process,):
        return process.receive()


def _run_script(send, script):
    importlib.reload(seeds)  # A reader's run draws its seed, which `forked` has fixed.
    os.chdir(script.parent)
    tempfile.tempdir = str(script.parent)
    try:
        runpy.run_path(str(script))
        send("")
    except BaseException:
        send(traceback.format_exc())
