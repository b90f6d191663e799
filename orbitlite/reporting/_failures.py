"""The errors of reporters and trackers. Once a run is training, they are only logged."""

import time
import traceback
from collections.abc import Callable

from absl import logging

from orbitlite._base.redaction import redact

_REPEAT_SECONDS = 600.0


class TrackerError(ValueError):
    """A tracker has a wrong setting. Raised by `Tracker.open`, it stops a job before training."""


class FailureLog:
    """Logs each kind of failure at most once in ten minutes, with URL credentials redacted."""

    def __init__(self, conceal: Callable[[str], str] = str) -> None:
        self._conceal = conceal
        self._logged_at: dict[tuple[str, type], float] = {}

    def add(self, message: str, error: BaseException) -> None:
        """Logs `message`, `error` and its source line, with secrets removed by `conceal`."""
        kind, now = (message, type(error)), time.monotonic()
        if kind in self._logged_at and now - self._logged_at[kind] < _REPEAT_SECONDS:
            return
        self._logged_at[kind] = now
        cause = "".join(traceback.format_exception_only(error)).strip()
        for frame in traceback.extract_tb(error.__traceback__)[-1:]:
            cause += f" (at {frame.filename}:{frame.lineno})"
        logging.error("%s %s", message, redact(self._conceal(cause)))
