"""Decides when a periodic checkpoint is due."""

import dataclasses
from collections.abc import Callable

from orbitlite._base.checks import MAX_INT64, check_count, check_positive


@dataclasses.dataclass(eq=False)
class Trigger:
    """Fires after `every_secs` seconds, or when the step passes a multiple of `every_steps`."""

    every_steps: int | None  # A loop takes many steps, so it may never stop on a multiple.
    every_secs: float | None
    clock: Callable[[], float]
    step: int

    def __post_init__(self) -> None:
        check_count("every_steps", self.every_steps, most=MAX_INT64, or_none="no such interval")
        check_positive("every_secs", self.every_secs, or_none="no such interval")
        self.restart(self.step)

    def restart(self, step: int) -> None:
        self.step, self._time = step, self.clock()

    def has_passed(self, step: int) -> bool:
        """Whether the step interval or the time interval has passed since the last `restart`."""
        if self.every_steps and step // self.every_steps > self.step // self.every_steps:
            return True
        return self.every_secs is not None and self.clock() - self._time >= self.every_secs
