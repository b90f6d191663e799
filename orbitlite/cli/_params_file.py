"""Writes `params.yaml`, the record of the config that trained."""

import os
from collections.abc import Mapping

from orbitlite._base import files
from orbitlite._base.types import Nest
from orbitlite.reporting import Reporter


class ParamsFile(Reporter):
    """A reporter that keeps `params.yaml` in step with the newest checkpoint.

    A job that resumes replaces it once a step of its own is saved. So one that is refused, has
    nothing left to train, or dies before that save leaves the record of the earlier job. A job that
    starts from step 0 writes it after its first loop already, for those who evaluate beside it.
    """

    def __init__(self, model_dir: str, text: str) -> None:
        self._path = os.path.join(model_dir, "params.yaml")
        self._text = text
        self._first_step = 0
        self._has_trained = self._is_written = False

    def restored(self, step: int, path: str) -> None:
        if not self._has_trained:  # Or it is a rollback.
            self._first_step = step

    def trained(self, step: int, output: Mapping[str, Nest], steps_per_second: float) -> None:
        self._has_trained = True
        if not self._first_step:
            self._write()

    def saved(self, step: int, path: str) -> None:
        if step > self._first_step or not self._first_step:
            self._write()

    def _write(self) -> None:
        if not self._is_written:
            files.replace(self._path, self._text)
            self._is_written = True
