"""The trigger for periodic checkpoints."""

from collections.abc import Callable

from orbitlite._base.checks import MAX_INT64, check_count, check_positive


class Trigger:
    """Fires after `every_secs`, or on crossing a multiple of `every_steps`, as loops skip steps."""

    def __init__(
        self,
        every_steps: int | None,
        every_secs: float | None,
        clock: Callable[[], float],
        step: int,
    ) -> None:
        check_count("every_steps", every_steps, most=MAX_INT64, or_none="no such interval")
        check_positive("every_secs", every_secs, or_none="no such interval")
        self._every_steps = every_steps
        self._every_secs = every_secs
        self._clock = clock
        self.restart(step)

    def restart(self, step: int) -> None:
        """Starts both intervals again, from `step` and the present time."""
        self._step, self._time = step, self._clock()

    def has_passed(self, step: int) -> bool:
        """Whether the step interval or the time interval has passed since the last `restart`."""
        if self._every_steps and step // self._every_steps > self._step // self._every_steps:
            return True
        return self._every_secs is not None and self._clock() - self._time >= self._every_secs
