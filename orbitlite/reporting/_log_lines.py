"""Reporters that print one plain line on stdout for each event."""

import reprlib
from collections.abc import Mapping

from orbitlite._base.types import Nest
from orbitlite.reporting import _reporter
from orbitlite.reporting._reporter import Totals, describe_rates, flatten, readings


class ClosingLine(_reporter.DiagnosticsReporter):
    """A reporter that prints one line when training ends: its speed, and its time by phase."""

    def finished(self, step: int, totals: Totals) -> None:
        seconds = sum(totals.seconds.values())
        _print("time", step, f"{seconds:.1f} s", *totals.rates(), ", ".join(totals.shares()))


class LogLines(ClosingLine):
    """The Controller's default reporter. Prints a line per loop, evaluation or save, per worker."""

    _saved_path: str | None = None

    def restored(self, step: int, path: str) -> None:
        self._saved_path = None
        _print("ckpt", step, f"restored from {path}")

    def training(self, step: int, last_step: int | None) -> None:
        goal = "the end of the data" if last_step is None else f"step {last_step}"
        _print("train", step, f"training to {goal}")

    def trained(self, step: int, output: Mapping[str, Nest], steps_per_second: float) -> None:
        diagnostics, self._diagnostics = self._diagnostics, {}
        _, *other_rates = describe_rates(steps_per_second, diagnostics)
        values = _describe({**output, **readings(diagnostics), **output})
        _print("train", step, f"{steps_per_second:.1f} steps/s", *other_rates, *values)

    def evaluated(self, step: int, output: Mapping[str, Nest], seconds: float) -> None:
        _print("eval", step, f"{seconds:.1f} s", *_describe(output))

    def saved(self, step: int, path: str) -> None:
        if path != self._saved_path:  # A step is saved again after its evaluation, or as final.
            _print("ckpt", step, f"saved to {path}")
        self._saved_path = path

    def stopped(self, step: int, reason: str) -> None:
        _print("train", step, f"stopped early: {reason}")

    def preempted(self, step: int) -> None:
        _print("train", step, "interrupted and saved: the same command resumes it")


def _describe(output: Mapping[str, Nest]) -> list[str]:
    return [
        f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {reprlib.repr(value)}"
        for name, value in flatten(output).items()
    ]


def _print(topic: str, step: int, *parts: str) -> None:
    print(f"{topic:>5}", f"step {step:>6}", *parts, sep=" | ", flush=True)
