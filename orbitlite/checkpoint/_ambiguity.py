"""Finds the matches by place that may be wrong, because shapes allow another and names do not tell.

Each function returns the run's paths of such variables. A program that has not changed has none,
even if it is the second in its process and Keras's numbers in its names have all moved on.
"""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from orbitlite.checkpoint._manifest import VariableRecord

_T = TypeVar("_T")
_Variables = Mapping[str, VariableRecord]
_NUMBER = re.compile(r"_?(\d{1,18})")


def among_renamed(ours: _Variables, pairs: Mapping[str, str]) -> list[str]:
    """Of weights that are paired with one of another path, those of two like layers.

    What was renamed is what the two paths have in front of their common end. So the layers inside
    a renamed backbone are told apart by their own names, and those of two like towers are not.
    """
    parts = grouped(pairs, lambda path: _less_common_end(path, pairs[path]))
    renumbered = {
        part
        for alike in grouped(parts, lambda part: without_numbers(part[0])).values()
        if all(without_numbers(new) == without_numbers(old) for new, old in alike)
        and _keep_their_order(alike)
        for part in alike
    }
    unknown = (part for part in parts if part not in renumbered)
    twins = grouped(unknown, lambda part: _shapes(ours, parts[part])).values()
    return [path for alike in twins if len(alike) > 1 for part in alike for path in parts[part]]


def among_unnamed(ours: _Variables, saved: _Variables, pairs: Iterable[str]) -> list[str]:
    """Of weights that have one path on both sides, those of like layers made in another order.

    Layers with names like `dense_1` go by their place, and the numbers show when they were made.
    """
    weights = (path for path in pairs if ours[path].role == "weight")
    layers = grouped(weights, lambda path: path.rpartition("/")[0]).values()
    twins = grouped(
        layers, lambda paths: (without_numbers(ours[paths[0]].name), _shapes(ours, paths))
    )
    return [
        path
        for alike in twins.values()
        if not _keep_their_order([(ours[first].name, saved[first].name) for first, *_ in alike])
        for paths in alike
        for path in paths
    ]


def among_captured(ours: _Variables, saved: _Variables) -> list[str]:
    """Of captured variables, those whose values may be in the checkpoint under other paths.

    A new one may be a saved one that was renamed. And those of one name are numbered in order, so
    when one comes or goes there is no telling which.
    """
    here, there = (
        {path: stored for path, stored in side.items() if stored.role == "captured"}
        for side in (ours, saved)
    )
    new, gone = (
        {(_base(path), str(one[path])) for path in one.keys() - other.keys()}
        for one, other in ((here, there), (there, here))
    )
    gone_shapes = {shape for _, shape in gone}
    return [
        path
        for path, stored in here.items()
        if (str(stored) in gone_shapes and path not in there)
        or ((_base(path), str(stored)) in new | gone and path in there)
    ]


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> dict[Any, list[_T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _less_common_end(first: str, second: str) -> tuple[str, str]:
    one, other = first.split("/"), second.split("/")
    while one and other and one[-1] == other[-1]:
        del one[-1], other[-1]
    return "/".join(one), "/".join(other)


def _shapes(variables: _Variables, paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(str(variables[path]) for path in paths))


def without_numbers(name: str) -> str:
    return _NUMBER.sub("", name)


def _base(path: str) -> str:
    return path.partition("#")[0]


def _keep_their_order(names: list[tuple[str, str]]) -> bool:
    """Whether sorting pairs of names by their numbers gives one order for both sides."""

    def numbers(name: str) -> list[list[int]]:
        return [[*map(int, _NUMBER.findall(part))] for part in name.split("/")]

    others = [other for _, other in sorted((numbers(a), numbers(b)) for a, b in names)]
    return others == sorted(others)
