import pathlib
import re
import runpy

import pytest

DOCS = pathlib.Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["orbit.md", "controller.md"])
def test_the_example_runs_and_its_own_assertion_holds(tmp_path, monkeypatch, page):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert "\nassert " in code
    monkeypatch.setattr("tempfile.mkdtemp", lambda: str(tmp_path))
    script = tmp_path / "example.py"  # AutoGraph reads the source from a file.
    script.write_text(code)
    runpy.run_path(str(script))
