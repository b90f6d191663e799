"""Takes a snapshot on the training thread, then writes and commits it in the background."""

import concurrent.futures
import dataclasses
import os
import threading
import time
import uuid
from collections.abc import Callable

from absl import logging

from orbitlite._base import files
from orbitlite._base.types import Json
from orbitlite._placement.destinations import Destination, assign_writers
from orbitlite._placement.workers import Workers
from orbitlite.checkpoint import _format, _frozen
from orbitlite.checkpoint._contents import Contents
from orbitlite.checkpoint._errors import CannotWrite, together, writing_to
from orbitlite.checkpoint._folder import Retention, RunFolder
from orbitlite.checkpoint._lock import FolderLock
from orbitlite.checkpoint._manifest import Manifest
from orbitlite.checkpoint._snapshot import Receipt, Snapshot

# How long the writer waits for the other workers' files, once its own are on disk.
_PEER_SECONDS = 600.0
_PEER_SECONDS_AT_EXIT = 10.0
_LONGEST_POLL_SECONDS = 1.0


class Saver:
    """Writes checkpoints, one at a time. All workers must make the same calls in the same order.

    Each worker writes its share of the variables, its input's position and its other Python state.
    Of the workers that share a folder, the first waits for the others' files and commits. The
    background thread never joins a collective.
    """

    def __init__(self, folder: RunFolder, retention: Retention, workers: Workers) -> None:
        self._folder, self._retention, self._workers = folder, retention, workers
        self.destination = Destination(os.path.join(folder.directory, _format.POINTER))
        assign_writers(workers, [self])
        self._lock: FolderLock | None = None
        with together(workers), writing_to(folder.directory):
            if self.destination.is_mine:
                folder.refuse_links()
                files.make_folder(folder.directory)
                self._lock = FolderLock(folder.directory)
                folder.open_for_writing()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "orbitlite-checkpoint")
        self._jobs: list[concurrent.futures.Future[None]] = []
        self._peer_failed = threading.Event()
        self._is_closed = False
        self._unpruned_step: int | None = None

    def save(self, contents: Contents, **fields: Json) -> None:
        """Snapshots `contents`, and writes it in the background. `fields` go to the manifest."""
        self.sync()
        token = self._workers.exchange(uuid.uuid4().hex[:8])[0]
        snapshot = Snapshot(contents, self.destination.workers, token, **fields)
        step = snapshot.manifest.step
        path = self._folder.save_path(step)
        with together(self._workers), writing_to(path):
            if self.destination.is_mine:
                with self._folder.changing(step):
                    _format.begin(path)
        work = self._write_and_commit if self.destination.is_mine else self._write_with_receipt
        self._submit(path, work, path, snapshot)
        if len(self.destination.workers) < self._workers.count:
            self._unpruned_step = step

    def set_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Adds metrics to a step's checkpoint, if it exists or is being written."""

        def amend() -> None:
            if manifest := self._folder.own_manifest(step):
                with self._folder.changing(step):
                    _format.commit(path, dataclasses.replace(manifest, metrics=metrics))
                if self._unpruned_step is None:
                    self._folder.prune(self._folder.newest() or step, self._retention)

        path = self._folder.path(step)
        if self.destination.is_mine:
            self._submit(path, amend)

    @property
    def has_failed(self) -> bool:
        """Whether a background save has failed on this worker. Does not wait."""
        return any(job.done() and job.exception() for job in self._jobs)

    @property
    def is_busy(self) -> bool:
        return not all(job.done() for job in self._jobs)

    def wait(self) -> None:
        """Waits for this worker's background saves, and raises nothing. Not a collective."""
        concurrent.futures.wait(self._jobs)

    def sync(self) -> None:
        """Waits until all saves are on disk, and raises any worker's error. A collective."""
        try:
            # The writers go last, or they would wait for the part of a worker that has failed.
            for writers in (False, True):
                with together(self._workers):
                    for job in self._jobs if self.destination.is_mine == writers else ():
                        job.result()
        except Exception:
            self._peer_failed.set()
            self.wait()
            self._peer_failed.clear()
            self._jobs, self._unpruned_step = [], None
            raise
        self._jobs = []
        # With several folders, the old checkpoints are needed until all have the new one.
        step, self._unpruned_step = self._unpruned_step, None
        if step is not None:
            with together(self._workers), writing_to(self._folder.directory):
                if self.destination.is_mine:
                    self._folder.prune(step, self._retention)

    def close(self) -> None:
        """Waits for the background thread, and releases the folder's lock. Not a collective."""
        self._is_closed = True
        self._thread.shutdown()
        if self._lock is not None:
            self._lock.release()

    def _is_ending(self) -> bool:
        return self._is_closed or not threading.main_thread().is_alive()

    def _submit(self, path: str, work: Callable[..., None], *args: object) -> None:
        def run() -> None:
            try:
                with writing_to(path):
                    work(*args)
            except Exception as error:
                if self._is_ending():  # No one is left to raise it.
                    logging.error("%s", error)
                raise

        self._jobs.append(self._thread.submit(run))

    # In the background.

    def _previous(self, snapshot: Snapshot) -> Manifest | None:
        earlier = self._folder.newest(up_to=snapshot.manifest.step)
        return None if earlier is None else self._folder.manifest(earlier)

    def _write_with_receipt(self, path: str, snapshot: Snapshot) -> None:
        text = snapshot.write(path, self._previous(snapshot)).to_text()
        receipt = os.path.join(path, _receipt_of(self._workers.index, snapshot.token))
        files.create(f"{receipt}.partial", text)
        files.rename(f"{receipt}.partial", receipt)

    def _write_and_commit(self, path: str, snapshot: Snapshot) -> None:
        step, token = snapshot.manifest.step, snapshot.token
        try:
            previous = self._previous(snapshot)
            receipts = [snapshot.write(path, previous), *self._collect(path, token)]
        except Exception:
            if len(self.destination.workers) == 1:  # Else others may still be writing there.
                _format.abandon(path, token)
            raise
        manifest = snapshot.manifest_with(receipts)
        try:
            # First, so that after a kill the newest checkpoint still shows what is left to repair.
            if previous is not None:
                _frozen.repoint(self._folder, previous, manifest)
        finally:
            with self._folder.changing(step):
                _format.commit(path, manifest)
                if path != self._folder.path(step):
                    self._folder.replace_links()
        if len(self.destination.workers) == self._workers.count:
            self._folder.prune(step, self._retention)

    def _collect(self, path: str, token: str) -> list[Receipt]:
        names = {_receipt_of(worker, token): worker for worker in self.destination.workers[1:]}
        start = time.monotonic()
        while names and (missing := names.keys() - files.names_in(path)):
            waited = time.monotonic() - start
            limit = _PEER_SECONDS_AT_EXIT if self._is_ending() else _PEER_SECONDS
            pause = min(0.01 + waited / 4, _LONGEST_POLL_SECONDS)
            if self._peer_failed.wait(pause) or waited > limit:
                raise CannotWrite(
                    f"Worker {min(names[name] for name in missing)} did not write its part of "
                    f"{path}. Earlier checkpoints are intact. See that worker's log."
                )
        return [Receipt.from_text(files.read(os.path.join(path, name))) for name in names]


def _receipt_of(worker: int, token: str) -> str:
    return f"worker-{worker}-{token}.json"
