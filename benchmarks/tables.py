"""Prints results as Markdown, ready for the docs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    """A measured ratio, and the bound that it should keep."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_met(self) -> bool:
        return self.value >= self.at_least if self.at_most is None else self.value <= self.at_most


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table whose columns line up."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print(f"| {' | '.join(map(str.ljust, line, widths))} |", flush=True)


def report(targets: Sequence[Target]) -> bool:
    """Prints each target with its result, and returns whether all were met."""
    rows = [
        (
            target.name,
            f"{target.value:.3g}",
            f"{target.at_least} or more" if target.at_most is None else f"{target.at_most} or less",
            "met" if target.is_met else "MISSED",
        )
        for target in targets
    ]
    print_table("Targets", ("Ratio", "Measured", "Target", ""), rows)
    return all(target.is_met for target in targets)
