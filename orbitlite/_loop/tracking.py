"""Opens the runs of experiment trackers, such as MLflow, around each call of a Controller."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator

from orbitlite._base.host_state import by_class
from orbitlite._engine.options import TrainerOptions
from orbitlite._loop.checkpointing import Manager
from orbitlite._placement.workers import Workers
from orbitlite.reporting._outbox import Outbox
from orbitlite.reporting._reporter import Reporter
from orbitlite.reporting._tracker import Tracker


class Tracking:
    """Opens the trackers among a Controller's reporters, on the chief only."""

    def __init__(self, reporters: Iterable[Reporter], trainer: object, workers: Workers) -> None:
        trackers = [reporter for reporter in reporters if isinstance(reporter, Tracker)]
        self._trackers = by_class(trackers) if workers.is_chief else {}
        self._outboxes = {key: Outbox(key) for key in self._trackers}
        self._trains = trainer is not None
        self._settings = _options_of(trainer)
        self._is_running = False

    @contextlib.contextmanager
    def running(self, manager: Manager | None) -> Iterator[None]:
        """The context of a call of the Controller. It may be nested."""
        if self._is_running or not self._trackers:
            yield
            return
        # A job that only evaluates has runs of its own: the one that trains may be writing.
        if manager is not None and self._trains and not getattr(manager, "read_only", False):
            for outbox in self._outboxes.values():
                outbox.keep_in(os.fspath(manager.directory))
        with contextlib.ExitStack() as stack:
            for key, tracker in self._trackers.items():
                outbox = self._outboxes[key]
                stack.enter_context(tracker.running(outbox.run_id, self._settings, outbox))
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False


def _options_of(trainer: object) -> dict[str, object]:
    """Returns the trainer's options, without a subclass's fields: the binary's hold secrets."""
    options = getattr(trainer, "options", None)
    if not isinstance(options, TrainerOptions):
        return {}
    names = [field.name for field in dataclasses.fields(TrainerOptions)]
    return {"trainer": {name: getattr(options, name) for name in names}}
