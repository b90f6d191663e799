"""The Controller's output: events for reporters, and summaries for TensorBoard."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base import files, streams, summaries
from orbitlite._base.host_state import by_class
from orbitlite._engine.options import TrainerOptions
from orbitlite._loop.progress import Progress
from orbitlite._placement.destinations import Destination
from orbitlite._placement.workers import Workers
from orbitlite.reporting import Reporter
from orbitlite.reporting._outbox import Outbox
from orbitlite.reporting._relay import Relay
from orbitlite.reporting._tracker import Tracker
from orbitlite.runner import Output
from orbitlite.utils import SummaryManager, SummaryManagerInterface

_PREFIX = "events.out.tfevents."
_CLOCK_SKEW_SECONDS = 600
# How long the end of a call waits for reporters that are behind. After a signal, a kill is near.
_END_SECONDS = 20.0
_INTERRUPTED_SECONDS = 3.0
# What `tf.summary.scalar` writes, but for the name and the number.
_SCALAR = tf.compat.v1.Summary.Value(
    metadata={"plugin_data": {"plugin_name": "scalars"}},
    tensor={"dtype": tf.float32.as_datatype_enum, "tensor_shape": {}},
)


@dataclasses.dataclass(eq=False)
class Recorder:
    """Sends the Controller's events to reporters, and on the chief starts experiment trackers."""

    progress: Progress
    reporters: tuple[Reporter, ...]
    trainer: object
    workers: Workers
    train_folder: "SummaryFolder"
    eval_folder: "SummaryFolder"
    has_step_summaries: bool = False  # Whether `tf.summary` calls inside the trainer are recorded.
    is_ahead: bool = False  # Whether a restore has gone back behind what is recorded.
    _is_running: bool = False

    def __post_init__(self) -> None:
        self._relays = [Relay(reporter) for reporter in self.reporters]
        trackers = [r for r in self.reporters if isinstance(r, Tracker) and self.workers.is_chief]
        self._trackers = [(one, Outbox(key)) for key, one in by_class(trackers).items()]

    @contextlib.contextmanager
    def running(self, manager: Any) -> Iterator[None]:
        """Reentrant context that opens tracker runs, in the checkpoint `manager`'s folder."""
        with contextlib.ExitStack() as stack:
            for tracker, outbox in () if self._is_running else self._trackers:
                # A job that only evaluates has runs of its own: the one that trains may be writing.
                is_writer = manager is not None and not getattr(manager, "read_only", False)
                if is_writer and self.trainer is not None:
                    outbox.keep_in(os.fspath(manager.directory))
                stack.enter_context(tracker.running(outbox.run_id, self._settings(), outbox))
            with self._relaying():
                yield

    def report(self, event: str, *details: object, step: int | None = None) -> None:
        """Calls each reporter's method `event` with `step` (default: global) and `details`."""
        step = self.progress.step if step is None else step
        with self._relaying():
            for relay in self._relays:
                relay.send(event, step, *details)

    def rewind(self) -> None:
        """After a restore, retracts the reports and summaries of steps that will be repeated."""
        self.is_ahead, step, saved_at = False, self.progress.step, self.progress.saved_at
        evaluated = not self.progress.is_evaluation_due()
        self.report("rewound", evaluated)
        # A summary inside a step bears the number from before that step.
        self.train_folder.rewind(step if self.has_step_summaries else step + 1, saved_at)
        self.eval_folder.rewind(step + 1 if evaluated else step, saved_at)

    def _settings(self) -> dict[str, object]:
        """Returns the `TrainerOptions` for trackers. Omits subclass fields, which may be secret."""
        options, fields = getattr(self.trainer, "options", None), dataclasses.fields(TrainerOptions)
        if not isinstance(options, TrainerOptions):
            return {}
        return {"trainer": {field.name: getattr(options, field.name) for field in fields}}

    @contextlib.contextmanager
    def _relaying(self) -> Iterator[None]:
        """Context manager that ignores a broken stdout or stderr, and awaits reporters on exit."""
        if self._is_running:
            yield
            return
        self._is_running, seconds = True, _END_SECONDS
        with streams.protected():
            try:
                yield
            except (KeyboardInterrupt, SystemExit):
                seconds = _INTERRUPTED_SECONDS
                raise
            finally:
                self._is_running, deadline = False, time.monotonic() + seconds
                for relay in self._relays:
                    relay.finish(deadline)


def _write_result(name: str, value: Any, step: tf.Variable) -> None:
    """Writes a number as a scalar, and an array, such as an F1 for each class, as a histogram."""
    write = tf.summary.histogram if np.ndim(value) else tf.summary.scalar
    write(name, value, step=step)


class _ScalarManager(SummaryManager):
    def write_numbers(self, numbers: Mapping[str, float]) -> None:
        """Writes all scalars with one op, which costs less than one call of `tf.summary.scalar`."""
        if not self._enabled:
            return
        summary = tf.compat.v1.Summary()
        for name, number in numbers.items():
            value = summary.value.add(tag=name)
            value.MergeFrom(_SCALAR)
            value.tensor.tensor_content = np.float32(number).tobytes()
        with summaries.writing(), self.summary_writer().as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), self._global_step)


class SummaryFolder:
    """A folder of TensorBoard event files. With a path of None, nothing is written."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self.destination = None if path is None else Destination(os.path.join(path, "events"))
        found = [] if path is None else files.below(os.fspath(path))
        self._earlier_files = [file for file in found if os.path.basename(file).startswith(_PREFIX)]

    def open(self, step: tf.Variable) -> SummaryManager:
        """Returns a summary manager, which writes nothing if another worker writes the folder."""
        writes = self.destination is not None and self.destination.is_mine
        return _ScalarManager(self._path if writes else None, _write_result, step)

    def rewind(self, first_step: int, since: float | None) -> None:
        """Hides summaries of steps from `first_step` on that were written before this process.

        Only those newer than `since`, the restored checkpoint's time, are hidden. With None (no
        checkpoint), subfolders are left alone: they may belong to other runs.
        """
        earlier, self._earlier_files = self._earlier_files, []
        if self.destination is None or not self.destination.is_mine:
            return
        top, start = os.path.normpath(os.path.dirname(self.destination.prefix)), since or 0.0
        for file in filter(tf.io.gfile.exists, earlier):
            if tf.io.gfile.stat(file).mtime_nsec / 1e9 < start - _CLOCK_SKEW_SECONDS:
                continue  # It holds nothing so late, and may be large.
            if since is not None or os.path.normpath(os.path.dirname(file)) == top:
                with summaries.writing(os.path.dirname(file)):
                    _supersede(file, lambda e: e.step >= first_step and e.wall_time > start)


@contextlib.contextmanager
def into(
    manager: SummaryManagerInterface, step: tf.Variable, condition: object = None
) -> Iterator[None]:
    """Context manager that sends `tf.summary` calls to `manager`, under `record_if(condition)`."""
    is_recorded = contextlib.nullcontext() if condition is None else tf.summary.record_if(condition)
    tf.summary.experimental.set_step(step)  # A newer Controller may have set its own.
    with summaries.writing(), manager.summary_writer().as_default(), is_recorded:
        yield


def write(manager: SummaryManagerInterface, output: Output, /, **numbers: float) -> None:
    """Writes `output` and `numbers` as summaries, and flushes. On a name clash, `output` wins."""
    numbers = {name: number for name, number in numbers.items() if name not in output}
    if numbers and isinstance(manager, _ScalarManager):
        manager.write_numbers(numbers)
        numbers = {}
    manager.write_summaries({**output, **numbers})
    manager.flush()


def _supersede(path: str, is_repeated: Callable[[tf.compat.v1.Event], bool]) -> None:
    """Moves a closed event file's `is_repeated` summaries to a file that TensorBoard ignores."""

    def is_moved(record: bytes) -> bool:
        event = tf.compat.v1.Event.FromString(record)
        return event.HasField("summary") and is_repeated(event)

    if not any(map(is_moved, _read_events(path))):
        return
    folder, name = os.path.split(path)
    aside = os.path.join(folder, f"superseded.{name.removeprefix(_PREFIX)}")
    earlier = list(_read_events(aside)) if tf.io.gfile.exists(aside) else []
    files.unshare(aside)
    with tf.io.TFRecordWriter(aside) as gone, tf.io.TFRecordWriter(f"{aside}.partial") as kept:
        for record in earlier:
            gone.write(record)
        for record in _read_events(path):
            (gone if is_moved(record) else kept).write(record)
    tf.io.gfile.rename(f"{aside}.partial", path, overwrite=True)


def _read_events(path: str) -> Iterator[bytes]:
    with contextlib.suppress(tf.errors.DataLossError):  # A kill may have torn the last.
        yield from tf.data.TFRecordDataset(path).as_numpy_iterator()
