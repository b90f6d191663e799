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
        """Formats the steps and the examples per second of wall time, as in `1,250 steps/s`."""
        counts, total = {"steps": self.steps, "examples": self.examples}, sum(self.seconds.values())
        return [describe_rate(count / total, unit) for unit, count in counts.items() if count]

    def shares(self) -> list[str]:
        """Formats each phase's time share above 0.1%, largest first, as in `step 92.0%`."""
        total = sum(self.seconds.values())
        phases = sorted(self.seconds.items(), key=lambda phase: -phase[1])
        return [f"{name} {s / total:.1%}" for name, s in phases if s > total / 1000]


class Reporter:
    """The base class for observers of a run. Override the events that you need.

    An `output` holds NumPy values, and may be nested.

    The methods are called in order, on a thread that serves this reporter alone. Training waits
    only briefly for a call, so a slow reporter falls behind. An error is logged, and training
    continues. Work that needs the model's weights at the reported step belongs in an action.
    """

    def restored(self, step: int, path: str) -> None:
        """The checkpoint at `path` was loaded."""

    def rewound(self, step: int, evaluated: bool) -> None:
        """A restore went back to `step`. If not `evaluated`, that step is yet to be evaluated."""

    def training(self, step: int, last_step: int | None) -> None:
        """Training starts or resumes, and runs to `last_step`, or if None until the data ends."""

    def measured(self, step: int, diagnostics: Mapping[str, float]) -> None:
        """Called just before `trained`, with that loop's diagnostics, such as the gradient norm.

        This and `finished` need a trainer with a `diagnostics` method, such as `Trainer`.
        """

    def trained(self, step: int, output: Mapping[str, Nest], steps_per_second: float) -> None:
        """A training loop ended, with the results `output`."""

    def evaluated(self, step: int, output: Mapping[str, Nest], seconds: float) -> None:
        """An evaluation ended, with the results `output`."""

    def saved(self, step: int, path: str) -> None:
        """The checkpoint of `step` is on disk at `path`. Training may have passed `step` by now."""

    def stopped(self, step: int, reason: str) -> None:
        """An action ended training early."""

    def finished(self, step: int, totals: Totals) -> None:
        """A call of `train` or `train_and_evaluate` took some steps, and is returning."""

    def preempted(self, step: int) -> None:
        """A signal such as SIGTERM asked the job to end, and a checkpoint of `step` is saved."""


class DiagnosticsReporter(Reporter):
    """A reporter that stores the diagnostics from `measured`, for use in the next `trained`."""

    _diagnostics: Mapping[str, float] = {}

    def measured(self, step: int, diagnostics: Mapping[str, float]) -> None:
        self._diagnostics = diagnostics


def describe_rates(steps_per_second: float, diagnostics: Mapping[str, float]) -> list[str]:
    """Formats a loop's steps per second, and its examples and FLOPs if `diagnostics` has them."""
    rates = [describe_rate(steps_per_second, "steps")]
    if examples := diagnostics.get("examples_per_second"):
        rates.append(describe_rate(examples, "examples"))
    if flops := diagnostics.get("flops_per_second"):
        scale, prefix = (1e12, "T") if flops >= 1e12 else (1e9, "G")
        rates.append(describe_rate(flops / scale, f"{prefix}FLOP"))
    return rates


def describe_rate(rate: float, unit: str) -> str:
    return f"{rate:,.0f} {unit}/s" if rate >= 100 else f"{rate:.3g} {unit}/s"


def flatten(output: Mapping[str, Nest], prefix: str = "") -> dict[str, Json]:
    """Flattens nested dicts to "a/b" keys, and NumPy values to Python numbers, text and lists."""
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
