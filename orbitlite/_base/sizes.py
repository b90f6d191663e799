"""Parses and formats byte sizes such as `6GiB`, and groups items by total size."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from orbitlite._base.checks import is_count, require

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([KMGT])(i?)B\s*", re.IGNORECASE)
_LEAST = 1 << 20  # A bare number below this has lost its unit.
_T = TypeVar("_T")


def in_bytes(setting: str, value: object) -> int:
    """Converts `"6GiB"`, `"500 MB"` or an int to bytes, or raises ValueError naming `setting`."""
    size = value if is_count(value) else 0
    if match := isinstance(value, str) and _SIZE.fullmatch(value):
        number, prefix, is_binary = match.groups()
        power = 1 + "KMGT".index(prefix.upper())
        size = int(float(number) * (1024 if is_binary else 1000) ** power)
    remedy = "Use a size of 1 MiB or more with its unit, such as '6GiB'"
    require(setting, value, size >= _LEAST, remedy)
    return size


def in_units(size: int) -> str:
    """Formats a number of bytes, as in `1.5 MiB`."""
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def in_batches(items: Iterable[_T], size_of: Callable[[_T], int], most: int) -> Iterator[list[_T]]:
    """Groups `items` into lists of at most `most` bytes. A larger item gets a list of its own."""
    batch: list[_T] = []
    size = 0
    for item in items:
        if batch and size + size_of(item) > most:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += size_of(item)
    if batch:
        yield batch
