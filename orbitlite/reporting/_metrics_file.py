"""A reporter that writes a run's training and evaluation metrics to a JSON Lines file."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping

import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.types import Json, Nest
from orbitlite._placement.destinations import Destination
from orbitlite.checkpoint._errors import CannotWrite
from orbitlite.reporting._reporter import DiagnosticsReporter, Totals, flatten

# An object store uploads a whole file to append to it. Once the metrics file is longer than this,
# training's lines wait in the `.recent` file, which is merged in when it reaches this size.
_UPLOAD_BYTES = 64 << 10


class MetricsFile(DiagnosticsReporter):
    """A reporter that appends a JSON line to a file for each training loop and each evaluation.

    Each has `step`, `split` (`"train"` or `"eval"`) and the output's values, with nested names
    joined by "/". Training adds `steps_per_second` and the diagnostics. NaN and infinities, which
    JSON lacks, are written as null. Of workers that name the same file, only the first writes.
    Lines for steps that a resumed run repeats move to a file whose name ends in `.superseded`.

    Args:
        path: The file, on any file system that `tf.io.gfile` knows. If it is unwritable from the
            start, the job stops.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.destination = Destination(files.checked("path", path))
        self._recent = f"{self.destination.prefix}.recent"
        self._waiting = ""  # The lines in the `.recent` file, and those that failed to write.
        self._is_long = False
        self._is_torn = False  # Whether a write has failed, perhaps halfway.
        self._is_checked = False

    def rewound(self, step: int, evaluated: bool) -> None:
        if not self.destination.is_mine:
            return
        path = self.destination.prefix
        with self._writing():
            self._recover_recent()
            self._merge()
            kept: list[bytes] = []
            gone: list[bytes] = []
            for line in _lines_of(path):
                (kept if _survives_rewind(line, step, evaluated) else gone).append(line)
            if gone:
                files.append(f"{path}.superseded", b"".join(gone))
                files.replace(path, b"".join(kept).decode())

    def training(self, step: int, last_step: int | None) -> None:
        if self.destination.is_mine:
            with self._writing():
                self._recover_recent()
                if not self._is_checked:  # A wrong path shows before any training.
                    files.make_folder(os.path.dirname(self.destination.prefix))
                    files.append(self.destination.prefix, b"")
                    self._is_checked = True

    def trained(self, step: int, output: Mapping[str, Nest], steps_per_second: float) -> None:
        diagnostics = {name: n for name, n in self._diagnostics.items() if name not in output}
        self._append(step, "train", {**output, "steps_per_second": steps_per_second, **diagnostics})
        self._diagnostics = {}

    def evaluated(self, step: int, output: Mapping[str, Nest], seconds: float) -> None:
        self._append(step, "eval", output)

    def saved(self, step: int, path: str) -> None:
        self._merge()

    def finished(self, step: int, totals: Totals) -> None:
        self._merge()

    def _append(self, step: int, split: str, output: Mapping[str, Nest]) -> None:
        if not self.destination.is_mine:
            return
        record = {"step": int(step), "split": split}
        for name, value in flatten(output).items():
            record[f"output/{name}" if name in ("step", "split") else name] = _finite(value)
        line = json.dumps(record) + "\n"
        if split == "train" and self._is_long and len(self._waiting + line) <= _UPLOAD_BYTES:
            self._waiting += line
            with self._writing():
                files.write(self._recent, self._waiting)
        else:
            self._merge(line)

    def _merge(self, line: str = "") -> None:
        path, had_waiting = self.destination.prefix, bool(self._waiting)
        self._waiting += line
        if not self._waiting:
            return
        with self._writing():
            files.make_folder(os.path.dirname(path))
            data = self._waiting.encode()
            if self._is_torn:
                data = data[_overlap(path, data) :]
            self._is_torn = True
            files.append(path, data)
            self._waiting, self._is_torn = "", False
            if had_waiting:
                files.remove(self._recent)
            if files.local_path(path) is None and not self._is_long:
                self._is_long = tf.io.gfile.stat(path).length > _UPLOAD_BYTES

    def _recover_recent(self) -> None:
        """Appends the lines that a killed job left in its `.recent` buffer file, unless present."""
        if recent := _lines_of(self._recent):
            merged = set(_lines_of(self.destination.prefix))
            known = merged | set(self._waiting.encode().splitlines(keepends=True))
            self._waiting = b"".join(n for n in recent if n not in known).decode() + self._waiting
            self._merge()
            files.remove(self._recent)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except files.ERRORS as error:
            raise CannotWrite(
                f"Cannot write to {self.destination.prefix}: {files.reason(error)}. Free some "
                "space or make the file writable."
            ) from error


def _lines_of(path: str) -> list[bytes]:
    try:
        return files.read(path).splitlines(keepends=True)
    except tf.errors.NotFoundError:
        return []


def _overlap(path: str, data: bytes) -> int:
    """Returns how many leading bytes of `data` a failed write left at the end of the file."""
    if not tf.io.gfile.exists(path) or not tf.io.gfile.stat(path).length:
        return 0
    stored, first_line = files.read(path), data[: data.index(b"\n") + 1]
    starts = stored.rfind(first_line), stored.rfind(b"\n") + 1
    return next((len(stored) - n for n in starts if n >= 0 and data.startswith(stored[n:])), 0)


def _survives_rewind(line: bytes, step: int, evaluated: bool) -> bool:
    try:
        record = json.loads(line)
        is_past = record["step"] == step and (evaluated or record["split"] == "train")
        return line.endswith(b"\n") and (record["step"] < step or is_past)
    except (ValueError, KeyError, TypeError):  # A kill may have torn it.
        return False


def _finite(value: Json) -> Json:
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
