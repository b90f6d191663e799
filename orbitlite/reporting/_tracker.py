"""The base class of experiment trackers."""

import abc
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from orbitlite._base import streams
from orbitlite._base.checks import require
from orbitlite._base.redaction import HIDDEN, redact, redact_config
from orbitlite._base.types import Json, Nest
from orbitlite.reporting._failures import FailureLog, TrackerError
from orbitlite.reporting._outbox import Outbox, Row
from orbitlite.reporting._reporter import DiagnosticsReporter, flatten
from orbitlite.reporting._sender import Outcome, Sender

_SCALAR = str | float | int


class Tracker(DiagnosticsReporter, abc.ABC):
    """Sends a run's config and numbers to a service. A subclass writes `open`, `write` and `close`.

    The service's run is open during each call of a Controller, and its id is kept in the run
    folder, so that a resumed job continues it. A `with` block keeps one run open over all the
    Controller and `fit` calls inside the block.

    Only the chief calls the three methods, in order, on one background thread. A failed `open` or
    `write` is retried with a backoff of up to 30 s. Metrics that the service refuses while it
    accepts later ones are retried at the end. A resumed job sends any that remain undelivered.

    Args:
        config: Settings to record, which may be nested. The trainer's options are recorded too.

    Attributes:
        run_id: The id of the run that was opened last, or None.
    """

    _reopens = False  # These two are described in `Sender`.
    _buffer_seconds = 0.0

    def __init__(self, config: Mapping[str, object] | None = None) -> None:
        require("config", config, isinstance(config, Mapping | None), "Pass a dict of settings")
        self.run_id: str | None = None
        self._config = _settings(config or {})
        self._holders = 0
        self._active_sender: Sender | None = None
        self._last_sender: Sender | None = None

    @abc.abstractmethod
    def open(self, run_id: str | None, config: Mapping[str, Json]) -> str:
        """Continues the run `run_id`, or with None starts one, and returns its id.

        `config` is flat, with names such as `trainer.seed`. It may differ from an earlier job's.
        Raise `TrackerError` for a wrong setting, to stop the job before it trains.
        """

    @abc.abstractmethod
    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        """Records metrics such as `train/loss`. A `step` may repeat after a resume or rollback."""

    @abc.abstractmethod
    def close(self, outcome: Outcome) -> None:
        """Flushes buffered metrics, and marks the run `finished`, `failed` or `interrupted`."""

    @contextlib.contextmanager
    def running(
        self, run_id: str | None, defaults: Mapping[str, object], outbox: Outbox | None = None
    ) -> Iterator[str | None]:
        """A context that keeps the service's run open, continuing `run_id`, and yields its id.

        The id is None until the service answers. `defaults` are settings to record, unless the
        constructor's `config` overrides them. `outbox` stores the id and the undelivered metrics.
        """
        outbox = Outbox(type(self).__name__, run_id) if outbox is None else outbox
        with self:
            if self._active_sender is not None:
                self._active_sender.include(outbox)
            elif self._last_sender is not None and self._last_sender.resume(outbox):
                self._active_sender = self._last_sender
            else:
                self._start_sender(outbox, _settings(defaults) | self._config)
            yield outbox.run_id

    def __enter__(self) -> Self:
        self._holders += 1
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._holders -= 1
        if not self._holders and (sender := self._active_sender):
            self._active_sender = None
            ended: Outcome = "failed" if kind and issubclass(kind, Exception) else "interrupted"
            with streams.protected():
                sender.finish(ended if kind else "finished")

    def trained(self, step: int, output: Mapping[str, Nest], steps_per_second: float) -> None:
        diagnostics, self._diagnostics = self._diagnostics, {}
        self._send(step, "train", {"steps_per_second": steps_per_second, **diagnostics, **output})

    def evaluated(self, step: int, output: Mapping[str, Nest], seconds: float) -> None:
        self._send(step, "eval", output)

    def _send(self, step: int, split: str, output: Mapping[str, Nest]) -> None:
        if sender := self._active_sender:
            values = flatten(output, f"{split}/").items()
            numbers = {name: float(n) for name, n in values if isinstance(n, int | float)}
            sender.add(Row(int(step), numbers, time.time()))

    def _start_sender(self, outbox: Outbox, config: Mapping[str, Json]) -> None:
        def open_run(run_id: str | None) -> str:
            self.run_id = self.open(run_id, config)
            return self.run_id

        previous = self._last_sender
        self._active_sender = self._last_sender = sender = Sender(
            name=type(self).__name__,
            open=open_run,
            write=self._write_rows,
            close=self.close,
            failures=FailureLog(self._conceal),
            reopens=self._reopens,
            buffer_seconds=self._buffer_seconds,
            outboxes=[outbox],
        )
        try:
            with streams.protected():
                sender.start(previous)
        except TrackerError as error:
            self._active_sender = None
            raise TrackerError(self._conceal(str(error))) from None  # Its cause may show secrets.

    def _write_rows(self, rows: Sequence[Row]) -> int:
        """Sends one or more rows of metrics from the start of `rows`, and returns how many."""
        self.write(rows[0].step, dict(rows[0].numbers))
        return 1

    def _secret_texts(self) -> list[str]:
        """Returns the passwords and API keys to redact from the service's error messages."""
        return []

    def _conceal(self, text: str) -> str:
        text = redact(text)
        for secret in sorted(filter(None, self._secret_texts()), key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return text


def _settings(value: object, name: str = "") -> dict[str, Json]:
    """Flattens nested settings, dataclasses and `get_config` objects to redacted dotted keys."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "get_config") and not isinstance(value, type):
        value = {"class_name": type(value).__name__, "config": value.get_config()}
    elif isinstance(value, list | tuple) and not all(isinstance(v, _SCALAR) for v in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return redact_config(flatten({name: value}))
    if "trackers" in value:  # As in the binary's config. Their arguments may hold a key.
        value = {**value, **redact_config({"trackers": value["trackers"]})}
    parts = (_settings(item, f"{name}.{key}" if name else str(key)) for key, item in value.items())
    return {key: item for part in parts for key, item in part.items()}
