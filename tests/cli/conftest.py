import pytest

from orbitlite.cli import _console, _registry
from tests.cli import line


@pytest.fixture
def with_line(monkeypatch):
    """Registers the experiment of `tests.cli.line`."""
    monkeypatch.setattr(_registry, "_experiments", {})
    monkeypatch.setattr(_console, "set_up_logging", lambda: None)
    line.register()
