"""The Controller's output: events for reporters, and summaries for TensorBoard."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from orbitlite._base import files, streams, summaries
from orbitlite._loop.progress import Progress
from orbitlite._placement.destinations import Destination
from orbitlite.reporting import LogLines, Reporter
from orbitlite.reporting._relay import Relay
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


class Records:
    """Sends events to the reporters, each with its step, and holds the summary folders.

    Attributes:
        reporters: The reporters that get the events.
        writers: The folders and reporters that may write files, for `assign_writers`.
    """

    def __init__(
        self,
        global_step: tf.Variable,
        reporters: Iterable[Reporter] | None,
        summary_dir: str | None,
        eval_summary_dir: str | None,
        summary_interval: int | None,
    ) -> None:
        self._global_step = global_step
        self.reporters = (LogLines(),) if reporters is None else tuple(reporters)
        self._relays = [Relay(reporter) for reporter in self.reporters]
        self._is_running = False
        self._records_inside_steps = summary_interval is not None
        self.train_folder = SummaryFolder(summary_dir)
        self.eval_folder = SummaryFolder(eval_summary_dir or summary_dir)
        self.writers = [self.train_folder, self.eval_folder, *self.reporters]

    def step(self) -> int:
        """Returns the global step."""
        return int(self._global_step.numpy())

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context of a call of the Controller. It may be nested.

        Inside, reporters may fall behind, and stdout and stderr cannot fail.
        """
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

    def report(self, event: str, *details: object, step: int | None = None) -> None:
        """Calls the method `event` of each reporter, by default with the global step."""
        step = self.step() if step is None else step
        with self.running():
            for relay in self._relays:
                relay.send(event, step, *details)

    def rewind(self, progress: Progress) -> None:
        """Retracts the records of the steps that a restored run is about to repeat."""
        step = self.step()
        evaluated = not progress.is_evaluation_due(step)
        self.report("rewound", evaluated)
        # A summary inside a step bears the number from before that step.
        self.train_folder.rewind(
            step if self._records_inside_steps else step + 1, progress.saved_at
        )
        self.eval_folder.rewind(step + 1 if evaluated else step, progress.saved_at)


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
        return _ScalarManager(self._path if writes else None, tf.summary.scalar, step)

    def rewind(self, first_step: int, since: float | None) -> None:
        """Hides the summaries that earlier jobs wrote from `first_step` on, after time `since`.

        Without a checkpoint, subfolders are left alone: they may belong to other runs.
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
def every(
    interval: int | None, manager: SummaryManagerInterface, step: tf.Variable
) -> Iterator[None]:
    """Records `tf.summary` calls at multiples of `interval`, and never without one."""
    condition = (lambda: step % interval == 0) if interval else False
    with into(manager, step), tf.summary.record_if(condition):
        yield


@contextlib.contextmanager
def into(manager: SummaryManagerInterface, step: tf.Variable) -> Iterator[None]:
    """Sends `tf.summary` calls to the manager's top folder."""
    tf.summary.experimental.set_step(step)  # A newer Controller may have set its own.
    with summaries.writing(), manager.summary_writer().as_default():
        yield


def write(manager: SummaryManagerInterface, output: Output, /, **numbers: float) -> None:
    """Writes and flushes `output`, and each of `numbers` whose name is not in `output`."""
    numbers = {name: number for name, number in numbers.items() if name not in output}
    if numbers and isinstance(manager, _ScalarManager):
        manager.write_numbers(numbers)
        numbers = {}
    manager.write_summaries({**output, **numbers})
    manager.flush()


def _supersede(path: str, is_repeated: Callable[[tf.compat.v1.Event], bool]) -> None:
    """Moves the repeated summaries of a closed event file to a file that TensorBoard ignores."""

    def is_moved(record: bytes) -> bool:
        event = tf.compat.v1.Event.FromString(record)
        return event.HasField("summary") and is_repeated(event)

    if not any(map(is_moved, _records(path))):
        return
    folder, name = os.path.split(path)
    aside = os.path.join(folder, f"superseded.{name.removeprefix(_PREFIX)}")
    earlier = list(_records(aside)) if tf.io.gfile.exists(aside) else []
    files.unshare(aside)
    with tf.io.TFRecordWriter(aside) as gone, tf.io.TFRecordWriter(f"{aside}.partial") as kept:
        for record in earlier:
            gone.write(record)
        for record in _records(path):
            (gone if is_moved(record) else kept).write(record)
    tf.io.gfile.rename(f"{aside}.partial", path, overwrite=True)


def _records(path: str) -> Iterator[bytes]:
    with contextlib.suppress(tf.errors.DataLossError):  # A kill may have torn the last.
        yield from tf.data.TFRecordDataset(path).as_numpy_iterator()
