"""The events that a Controller reports, and the helpers with which reporters format them."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from orbitlite._base.timing import Phase
from orbitlite._base.types import Json, Nest


@dataclasses.dataclass
class Totals:
    """Running totals of time, steps and examples over one Controller's calls in this process.

    Attributes:
        seconds: Wall time by phase: `compiling` (and tuning), `input`, `step`, `evaluation`,
            `saving`, `actions` and `other`. Each moment of a call counts in exactly one.
        steps: The training steps taken.
        examples: The examples in those steps, over all replicas, if the trainer counts them.
    """

    seconds: Mapping[Phase, float]
    steps: int = 0
    examples: float = 0

    def rates(self) -> list[str]:
        """Describes the speed over the whole wall time."""
        counts, total = {"steps": self.steps, "examples": self.examples}, sum(self.seconds.values())
        return [describe_rate(count / total, unit) for unit, count in counts.items() if count]

    def shares(self) -> list[str]:
        """Describes the phases that took a thousandth of the time or more, the longest first."""
        total = sum(self.seconds.values())
        phases = sorted(self.seconds.items(), key=lambda phase: -phase[1])
        return [f"{name} {s / total:.1%}" for name, s in phases if s > total / 1000]


class Reporter:
    """The base class for observers of a run. Override the events that you need.

    An `output` holds NumPy values, and may be nested.

    The methods are called in order, on a thread that serves this reporter alone. A quick one
    returns before the run moves on, and a slow one falls behind. An error is logged, and the run
    goes on. Work that needs the model as it is at that step belongs in an action.
    """

    def restored(self, step: int, path: str) -> None:
        """The checkpoint at `path` was loaded."""

    def rewound(self, step: int, evaluated: bool) -> None:
        """The run went back to `step`, whose evaluation is repeated unless `evaluated`."""

    def training(self, step: int, last_step: int | None) -> None:
        """Training starts or continues, up to `last_step`, or with None to the end of the data."""

    def measured(self, step: int, diagnostics: Mapping[str, float]) -> None:
        """Gives the diagnostics, such as the gradient norm, of the loop that `trained` reports.

        This and `finished` need a trainer with a `diagnostics` method, such as `Trainer`.
        """

    def trained(self, step: int, output: Mapping[str, Nest], steps_per_second: float) -> None:
        """A training loop ended, with the results `output`."""

    def evaluated(self, step: int, output: Mapping[str, Nest], seconds: float) -> None:
        """An evaluation ended, with the results `output`."""

    def saved(self, step: int, path: str) -> None:
        """The checkpoint of `step` is on disk. Training may be further by now."""

    def stopped(self, step: int, reason: str) -> None:
        """An action ended training early."""

    def finished(self, step: int, totals: Totals) -> None:
        """A call of `train` or `train_and_evaluate` took some steps, and is returning."""

    def preempted(self, step: int) -> None:
        """A signal asked the job to end, and the run is saved."""


class DiagnosticsReporter(Reporter):
    """A reporter that keeps what `measured` gives, to report it with the loop's output."""

    _diagnostics: Mapping[str, float] = {}

    def measured(self, step: int, diagnostics: Mapping[str, float]) -> None:
        self._diagnostics = diagnostics


def describe_rates(steps_per_second: float, diagnostics: Mapping[str, float]) -> list[str]:
    """Describes the speed of one loop in each unit that is known."""
    rates = [describe_rate(steps_per_second, "steps")]
    if examples := diagnostics.get("examples_per_second"):
        rates.append(describe_rate(examples, "examples"))
    if flops := diagnostics.get("flops_per_second"):
        scale, prefix = (1e12, "T") if flops >= 1e12 else (1e9, "G")
        rates.append(describe_rate(flops / scale, f"{prefix}FLOP"))
    return rates


def describe_rate(rate: float, unit: str) -> str:
    """Formats a rate, as in `1,250 steps/s`."""
    return f"{rate:,.0f} {unit}/s" if rate >= 100 else f"{rate:.3g} {unit}/s"


def flatten(output: Mapping[str, Nest], prefix: str = "") -> dict[str, Json]:
    """Joins nested names with "/", and turns NumPy values into numbers, strings and lists."""
    flat = {}
    for name, value in output.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}/"))
        else:
            flat[f"{prefix}{name}"] = _plain(value)
    return flat


def readings(diagnostics: Mapping[str, float]) -> dict[str, float]:
    """Returns the diagnostics that are neither rates nor times, such as the gradient norm."""
    pairs = diagnostics.items()
    return {k: v for k, v in pairs if not (k.endswith("_per_second") or k.startswith("seconds/"))}


def _plain(value: object) -> Json:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, int | float | str) else str(value)
