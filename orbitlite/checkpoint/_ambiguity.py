"""Finds where pairing variables by position is a guess: shapes allow another pairing.

A restore or a warm start stops on any such variable. An unchanged program has none, even if it
builds its model a second time in one process, which shifts the numbers in Keras's names.
"""

import collections
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from orbitlite._base.regions import Shape
from orbitlite._variables.paths import is_made_up, stem_of
from orbitlite.checkpoint._manifest import Records

_T = TypeVar("_T")
_NUMBER = re.compile(r"_?(\d{1,18})")
# As in `layer_with_weights-2/kernel`, `layers/dense_2/0` and `blocks/2/kernel`.
_INDEX = re.compile(r"([-_]|(?<![^/]))\d+(?![^/])")


def among_renamed(live: Records, pairs: Mapping[str, str]) -> list[str]:
    """Returns the renamed weights whose layer has the same shapes as another renamed layer.

    What was renamed is what the two paths of a pair have before their common end. So the layers in
    a renamed backbone are told apart by their own names, and those of two equal towers are not.
    """
    parts = grouped(pairs, lambda path: _without_common_end(path, pairs[path]))
    renumbered = {
        part
        for alike in grouped(parts, lambda part: without_numbers(part[0])).values()
        if all(len({*map(without_numbers, part)}) == 1 for part in alike) and _keep_order(alike)
        for part in alike
    }
    unknown = (part for part in parts if part not in renumbered)
    twins = grouped(unknown, lambda part: _shapes(live, parts[part])).values()
    return [path for alike in twins if len(alike) > 1 for part in alike for path in parts[part]]


def among_unnamed(live: Records, saved: Records, paths: Iterable[str]) -> list[str]:
    """Returns the weights of unnamed layers with equal shapes that were created in another order.

    Layers with names like `dense_1` go by position, and the numbers show when they were created.
    """
    layers = _by_layer(path for path in paths if live[path].role == "weight")
    twins = grouped(layers, lambda own: (without_numbers(live[own[0]].name), _shapes(live, own)))
    return [
        path
        for alike in twins.values()
        if not _keep_order([(live[first].name, saved[first].name) for first, *_ in alike])
        for layer in alike
        for path in layer
    ]


def among_captured(live: Records, saved: Records) -> dict[str, str]:
    """Returns the captured variables whose values may be saved under another path, with that path.

    A new variable may be a saved one that was renamed. And variables of one name are numbered in
    order, so when one of them is added or removed there is no telling which.
    """
    here, there = (
        {path: str(record) for path, record in side.items() if record.role == "captured"}
        for side in (live, saved)
    )
    gone = [path for path in there if path not in here]
    shapes = here | there
    changed = {(path.partition("#")[0], shapes[path]) for path in here.keys() ^ there.keys()}
    found = {}
    for path, shape in here.items():
        if path in there and (path.partition("#")[0], shape) in changed:
            found[path] = path
        elif path not in there and (like := [old for old in gone if there[old] == shape]):
            found[path] = like[0]
    return found


def renamed_layers(
    names: Mapping[str, tuple[str, str]], classes: Collection[str]
) -> dict[str, str]:
    """Returns the saved name of each weight's layer, where the layer now has another name.

    Generated names say nothing. Nor do numbers that have shifted, unless they were only shuffled.

    Args:
        names: For each path, the name of the layer saved in its position, and of its own layer.
        classes: The class names of the model's layers, from which Keras generates names.
    """
    saved, own = ({pair[side] for pair in names.values()} for side in (0, 1))
    return {
        path: then
        for path, (then, now) in names.items()
        if then != now
        and not (is_made_up(then, classes, saved) or is_made_up(now, classes, own))
        and (saved == own or without_numbers(then) != without_numbers(now))
    }


def twin_layers(shapes: Mapping[str, Shape]) -> list[str]:
    """Returns one path for each layer whose weights have the same shapes as another layer's."""
    alike = grouped(_by_layer(shapes), lambda layer: str([shapes[path] for path in layer]))
    return [layer[0] for layers in alike.values() if len(layers) > 1 for layer in layers]


def rival_layers(
    paired: Mapping[str, Shape],
    spares: Iterable[Mapping[str, tuple[str | None, Shape]]],
    names: Iterable[str],
    classes: Collection[str] | None,
) -> list[str]:
    """Returns the unpaired weights whose whole layer would fit in a paired layer's position.

    Args:
        paired: The shape of each paired weight, by its name.
        spares: For each side, its unpaired weights, each with its name in the file and its shape.
            The name None stands for any index.
        names: All names on either side.
        classes: The class names of the model's layers, if only generated names such as `dense_2`
            are positions. None if every number in a name is one.
    """
    siblings = {part for name in names for part in name.split("/")}

    def without_indices(name: str) -> str:
        if classes is None:
            return _INDEX.sub("", name)
        *layers, last = name.split("/")
        stems = [stem_of(x) if is_made_up(x, classes, siblings) else x for x in layers]
        return "/".join([*stems, "" if last.isdigit() else last])

    taken = {(without_indices(name), str(shape)) for name, shape in paired.items()}
    indexed = {str(shape) for name, shape in paired.items() if has_index(name)}

    def would_fit(name: str | None, shape: Shape) -> bool:
        return (
            str(shape) in indexed if name is None else (without_indices(name), str(shape)) in taken
        )

    layers = ((spare, layer) for spare in spares for layer in _by_layer(spare))
    return [k for spare, layer in layers if all(would_fit(*spare[k]) for k in layer) for k in layer]


def has_index(name: str) -> bool:
    """Whether a name from a file that goes by position has an index in it, or only attributes."""
    return bool(_INDEX.search(name))


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> dict[Any, list[_T]]:
    """Groups items by a key, and keeps their order."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def without_numbers(name: str) -> str:
    """Turns `block_3/dense_1` into `block/dense`."""
    return _NUMBER.sub("", name)


def _by_layer(paths: Iterable[str]) -> Iterable[list[str]]:
    return grouped(paths, lambda path: path.rpartition("/")[0]).values()


def _without_common_end(first: str, second: str) -> tuple[str, str]:
    one, other = first.split("/"), second.split("/")
    while one and other and one[-1] == other[-1]:
        del one[-1], other[-1]
    return "/".join(one), "/".join(other)


def _shapes(variables: Records, paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(str(variables[path]) for path in paths))


def _keep_order(names: list[tuple[str, str]]) -> bool:
    """Whether sorting pairs of names by their numbers gives one order for both sides."""

    def numbers(name: str) -> list[list[int]]:
        return [[*map(int, _NUMBER.findall(part))] for part in name.split("/")]

    others = [other for _, other in sorted((numbers(a), numbers(b)) for a, b in names)]
    return others == sorted(others)
