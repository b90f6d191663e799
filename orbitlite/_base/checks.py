"""Argument checks. This module avoids TensorFlow, so that a config is checked before it loads."""

import difflib
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import TypeGuard

# The default limit of a count, which is that of the int32 in which a graph loop counts its steps.
MAX_COUNT = 2**31 - 1
# The limit of a count that may stand for "never", as `sys.maxsize` does.
MAX_INT64 = 2**63 - 1


def require(setting: str, value: object, holds: object, remedy: str) -> None:
    """Raises ValueError naming the `setting`, its `value` and the `remedy`, unless `holds`."""
    if not holds:
        raise ValueError(f"`{setting}` is {value!r}. {remedy}.")


def is_count(value: object, least: int = 1) -> TypeGuard[int]:
    """Whether `value` is a whole number of at least `least`. Booleans do not count."""
    return isinstance(value, numbers.Integral) and _is_number(value) and int(value) >= least


def check_count(
    setting: str,
    value: object,
    least: int = 1,
    *,
    most: int = MAX_COUNT,
    or_none: str | None = None,
) -> None:
    """Requires an integer in `[least, most]`, or None if `or_none` describes what None means."""
    is_too_large = _is_number(value) and value > most
    bound = f"at most {most:,}" if is_too_large else f"{least} or more"
    remedy = f"Use {'' if type(value) is int else 'a whole number of '}{bound}"
    remedy += f", or None for {or_none}" if or_none else ""
    is_sound = or_none if value is None else is_count(value, least) and not is_too_large
    require(setting, value, is_sound, remedy)


def check_positive(setting: str, value: object, *, or_none: str | None = None) -> None:
    """Requires a finite number above 0, or None if `or_none` describes what None means."""
    remedy = "Use a number above 0" + (f", or None for {or_none}" if or_none else "")
    require(setting, value, or_none if value is None else is_between(value, 0), remedy)


def check_seed(seed: object) -> None:
    """Requires a whole number that fits int64, or None."""
    is_seed = seed is None or (isinstance(seed, numbers.Integral) and abs(int(seed)) <= MAX_INT64)
    require("seed", seed, is_seed, "Use a whole number that fits int64, or None")


def check_choice(setting: str, value: object, choices: Sequence[object]) -> None:
    require(setting, value, value in choices, f"Use one of {', '.join(map(str, choices))}")


def is_between(value: object, low: float, high: float = math.inf) -> bool:
    """Whether `value` is a number above `low` and below `high`."""
    return _is_number(value) and low < float(value) < high


def check_step_range(setting: str, value: object) -> None:
    """Raises ValueError unless `value` is a pair of steps, `[start, stop]`, in order."""
    start, stop = value if isinstance(value, list | tuple) and len(value) == 2 else (None, None)
    remedy = "Use a start of 0 or more and a later stop, such as [100, 110]"
    require(setting, value, is_count(start, 0) and is_count(stop, start + 1), remedy)
    check_count(f"{setting}[1]", stop, most=MAX_INT64)


def check_eval_steps(setting: str, steps: int) -> None:
    """Raises ValueError unless `steps`, which may be a tensor, is positive or -1 (all data)."""
    is_too_large = steps > MAX_COUNT
    bound = f"at most {MAX_COUNT:,}" if is_too_large else "1 or more"
    is_sound = not is_too_large and (steps == -1 or steps >= 1)
    require(setting, steps, is_sound, f"Use {bound}, or -1 for all the data")


def check_summary_interval(interval: int | None, steps_per_loop: object) -> None:
    """Raises ValueError unless `interval` is None or a multiple of a fixed `steps_per_loop`."""
    check_count("summary_interval", interval, or_none="no summaries inside steps")
    if interval and is_count(steps_per_loop):
        remedy = f"Use a multiple of `steps_per_loop`, which is {steps_per_loop}"
        require("summary_interval", interval, not interval % steps_per_loop, remedy)


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def unmatched(
    setting: str, pattern: str, kind: str, paths: Iterable[str], remedy: str
) -> ValueError:
    """Builds the error for a `pattern` that matches no path of a `kind`, such as "weight"."""
    nearest = difflib.get_close_matches(pattern, list(paths), n=4, cutoff=0)
    return ValueError(
        f"`{setting}` has the pattern {pattern!r}, which matches no {kind}. The nearest paths are "
        f"{', '.join(nearest) or 'none'}. {remedy}."
    )
