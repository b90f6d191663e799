"""Keeps an experiment tracker's run id and unsent metrics on disk, beside the checkpoints."""

import collections
import contextlib
import dataclasses
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping

from orbitlite._base import files
from orbitlite.reporting._failures import FailureLog, TrackerError

# Beside the checkpoints and not in them, since a job may be killed before its first.
_IDS_FILE = "tracked_runs.json"
_IDS_LOCK = threading.Lock()  # The trackers of a run share that file.
_ROWS_PER_FILE = 100  # An object store uploads a whole file to append to it.
_MAX_ROWS_IN_MEMORY = 200_000


@dataclasses.dataclass(eq=False)
class Row:
    """The metrics of one training loop or evaluation, to be sent to a tracking service."""

    step: int
    numbers: Mapping[str, float]
    timestamp: float  # The `time.time()` at which they were reported.
    file: str | None = None  # The file that holds them until they are delivered, if any.


class Outbox:
    """Holds a tracker's rows of metrics until they are delivered, also on disk after `keep_in`.

    Thread-safe. A row is stored before it is sent, so a kill loses none; disk errors are only
    logged. `key`, such as `MLflowTracker/0`, names the files. `run_id` identifies the tracking
    service's run, unless `keep_in` finds an id that an earlier job saved.
    """

    def __init__(self, key: str, run_id: str | None = None) -> None:
        self.run_id = run_id
        self.folder: str | None = None  # Where the rows are stored.
        self._key = key
        self._ids_path: str | None = None
        self._stored_id: str | None = None
        self._lock = threading.Lock()
        self._rows: dict[Row, None] = {}  # A set that keeps its order.
        self._counts: collections.Counter[str] = collections.Counter()  # Undelivered, by file.
        self._open_file: str | None = None
        self._failures = FailureLog()

    def __len__(self) -> int:
        return len(self._rows)

    def keep_in(self, run_folder: str) -> None:
        """Stores unsent metrics in `run_folder` from now on, and loads those of earlier jobs."""
        self._ids_path = os.path.join(run_folder, _IDS_FILE)
        self._stored_id = _read_ids(self._ids_path).get(self._key)
        self.run_id = self._stored_id or self.run_id
        folder = os.path.join(run_folder, f"unsent-{self._key.replace('/', '-')}")
        if folder == self.folder:
            return
        with self._lock:
            self.folder, self._open_file = folder, None
            for name in files.names_in(folder):
                if name.endswith(".jsonl"):
                    self._load(os.path.join(folder, name))

    def set_run_id(self, run_id: str) -> None:
        """Stores the tracking service's run id, so that a resumed job reports to the same run."""
        self.run_id = run_id
        if self._ids_path is None or run_id == self._stored_id:
            return
        with _IDS_LOCK, self._writing():
            ids = _read_ids(self._ids_path) | {self._key: run_id}
            files.make_folder(os.path.dirname(self._ids_path))
            files.replace(self._ids_path, json.dumps(ids, indent=2, default=str) + "\n")
            self._stored_id = run_id

    def add(self, row: Row) -> None:
        """Queues a row of metrics. If the queue is full it goes only to disk, for the next job."""
        with self._lock, self._writing():
            if len(self._rows) < _MAX_ROWS_IN_MEMORY:
                self._rows[row] = None
            if self.folder is None:
                return
            path, self._open_file = self._open_file, None  # A failed write may tear its last line.
            if path is None or self._counts[path] >= _ROWS_PER_FILE:
                files.make_folder(self.folder)
                path = _new_file(self.folder)
            files.append(path, _line(row).encode())
            self._counts[path] += 1
            self._open_file = row.file = path

    def rows(self) -> list[Row]:
        """Returns the rows of metrics that are not yet delivered, oldest first."""
        with self._lock:
            return list(self._rows)

    def remove(self, rows: Iterable[Row]) -> None:
        """Forgets delivered rows of metrics, and deletes each file that holds no others."""
        with self._lock:
            for row in rows:
                if row in self._rows:
                    del self._rows[row]
                    self._release(row.file)

    def compact(self) -> None:
        """Rewrites the files to hold only undelivered metrics, so that no job sends any twice."""
        if self.folder is None:
            return
        with self._lock, self._writing():
            self._open_file = None
            if rows := list(self._rows):
                files.make_folder(self.folder)
                files.replace(path := _new_file(self.folder), "".join(map(_line, rows)))
                self._counts[path] = len(rows)
                for row in rows:
                    self._release(row.file)
                    row.file = path
            else:
                files.remove_if_empty(self.folder)

    def _load(self, path: str) -> None:
        rows = []
        for line in files.read(path).splitlines():
            # A kill may have torn it.
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                stored = json.loads(line)
                numbers = {name: float(n) for name, n in stored["numbers"].items()}
                rows.append(Row(int(stored["step"]), numbers, float(stored["timestamp"]), path))
        self._rows.update(dict.fromkeys(rows))
        self._counts[path] = len(rows) + 1
        self._release(path)

    def _release(self, path: str | None) -> None:
        if path is None:
            return
        if path == self._open_file:  # Later rows would keep these from ever being removed.
            self._open_file = None
        self._counts[path] -= 1
        if not self._counts[path]:
            del self._counts[path]
            with self._writing():
                files.remove(path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (*files.ERRORS, TrackerError) as error:
            self._failures.add(f"The state of the tracker {self._key} cannot be stored.", error)


def _new_file(folder: str) -> str:
    return os.path.join(folder, f"{time.time_ns()}.jsonl")


def _line(row: Row) -> str:
    return json.dumps({"step": row.step, "timestamp": row.timestamp, "numbers": row.numbers}) + "\n"


def _read_ids(path: str) -> dict[str, str]:
    folder, name = os.path.split(path)
    try:
        return dict(json.loads(files.read(path))) if name in files.names_in(folder) else {}
    except (ValueError, TypeError):
        raise TrackerError(f"{path} is damaged. Remove it to start new tracked runs.") from None
