"""A live progress bar for a terminal, and a summary when the run ends."""

import contextlib
import datetime
import sys
import time
from collections.abc import Mapping
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar as Bar
from rich.table import Table
from rich.text import Text

from orbitlite._base import streams
from orbitlite._base.types import Nest
from orbitlite.reporting import _reporter
from orbitlite.reporting._reporter import DiagnosticsReporter, Totals, flatten, readings

_NARROWEST_BAR = 10


class ProgressBar(DiagnosticsReporter):
    """A reporter that draws the step, speed, time left and metrics. Use it as a context manager.

    Args:
        train_steps: The step at which the bar is full.
        console: The `rich` console to draw on.
    """

    def __init__(self, train_steps: int, console: Console) -> None:
        self._train_steps = train_steps
        self._console = console
        self._start = time.monotonic()
        self._first_step: int | None = None
        self._step = 0
        self._steps_per_second = 0.0
        self._metrics = {"train": "", "eval": ""}
        self._totals: Totals | None = None
        self._checkpoint = ""
        # Log lines go above the bar, unless the user sent them elsewhere.
        is_tty = sys.stderr is not None and sys.stderr.isatty()
        self._live = Live(
            console=console, get_renderable=self._render, transient=True, redirect_stderr=is_tty
        )

    def __enter__(self) -> Self:
        self._protection = contextlib.ExitStack()
        self._protection.enter_context(streams.protected())
        self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._protection:
            self._live.stop()
            self._console.print(self._summary())

    def restored(self, step: int, path: str) -> None:
        self._step, self._checkpoint = step, path
        self._console.print(Text(f"Restored step {step:,} from {path}"), soft_wrap=True)

    def training(self, step: int, last_step: int | None) -> None:
        self._step = step
        if self._first_step is None:
            self._first_step = step

    def trained(self, step: int, output: Mapping[str, Nest], steps_per_second: float) -> None:
        self._step, self._steps_per_second = step, steps_per_second
        values = {**output, **readings(self._diagnostics), **output}
        self._metrics["train"] = "  ".join(_scalars(values))

    def evaluated(self, step: int, output: Mapping[str, Nest], seconds: float) -> None:
        self._metrics["eval"] = "  ".join([*_scalars(output), f"(step {step:,})"])

    def saved(self, step: int, path: str) -> None:
        self._checkpoint = path

    def stopped(self, step: int, reason: str) -> None:
        self._console.print(Text(f"Stopped at step {step:,}: {reason}"), soft_wrap=True)

    def finished(self, step: int, totals: Totals) -> None:
        self._totals = totals

    def preempted(self, step: int) -> None:
        self._console.print(f"Interrupted and saved at step {step:,}. The same command resumes.")

    def _render(self) -> RenderableType:
        metrics = _table(self._metrics)
        if self._first_step is None:
            return metrics
        status = f"{self._step:,}/{self._train_steps:,}  "
        if rate := self._steps_per_second:
            left = _clock(max(self._train_steps - self._step, 0) / rate)
            status += f"{_reporter.describe_rate(rate, 'steps')}  {left} left"
        else:
            status += "compiling"

        room = self._console.width - len(status) - 2
        if room < _NARROWEST_BAR:
            return Group(_beside(Bar(self._train_steps, self._step)), status, metrics)
        return Group(_beside(Bar(self._train_steps, self._step, room), status), metrics)

    def _summary(self) -> Table:
        rows = {}
        if self._first_step is not None and self._step > self._first_step:
            elapsed = _clock(time.monotonic() - self._start)
            rows["steps"] = f"{self._first_step:,} to {self._step:,} in {elapsed}"
            rates = _reporter.describe_rates(self._steps_per_second, self._diagnostics)
            rows["last loop"] = ", ".join(rates)
        if self._totals:
            rows["time"] = ", ".join(self._totals.shares())
        return _table({**rows, **self._metrics, "checkpoint": self._checkpoint})


def _beside(*cells: RenderableType) -> Table:
    row = Table.grid(padding=(0, 2))
    row.add_row(*cells)
    return row


def _table(rows: Mapping[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows.items():
        if text:
            table.add_row(label, Text(text))
    return table


def _scalars(output: Mapping[str, Nest]) -> list[str]:
    values = flatten(output).items()
    return [f"{name}={value:.4g}" for name, value in values if isinstance(value, int | float)]


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
