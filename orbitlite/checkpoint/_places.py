"""Finds where matching layers by their places is a guess, since shapes allow another pairing."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping

from orbitlite._base.regions import Shape
from orbitlite._variables.paths import is_made_up, stem_of

# As in `layer_with_weights-2/kernel`, `layers/dense_2/0` and `blocks/2/kernel`.
_COUNT = re.compile(r"([-_]|(?<![^/]))\d+(?![^/])")


def is_counted(name: str) -> bool:
    """Whether a name from a file that goes by places has a count in it, or only attributes."""
    return bool(_COUNT.search(name))


def renamed(names: Mapping[str, tuple[str, str]], classes: Collection[str]) -> dict[str, str]:
    """Returns the saved name of each weight's layer, where the layer is now called otherwise.

    Made-up names say nothing. Nor do numbers that have moved on, unless they were only shuffled.

    Args:
        names: For each path, the name of the layer that was saved in that place, and its own.
        classes: Those of the model's layers.
    """
    saved, own = ({pair[side] for pair in names.values()} for side in (0, 1))
    return {
        path: then
        for path, (then, now) in names.items()
        if then != now
        and not (is_made_up(then, classes, saved) or is_made_up(now, classes, own))
        and (saved == own or re.sub(r"_?\d+", "", then) != re.sub(r"_?\d+", "", now))
    }


def twins(shapes: Mapping[str, Shape]) -> list[str]:
    """Returns a path for each layer whose weights have the same shapes as another's."""
    alike = collections.defaultdict(list)
    for paths in _by_layer(shapes):
        alike[str([shapes[path] for path in paths])].append(paths[0])
    return [path for paths in alike.values() if len(paths) > 1 for path in paths]


class Places:
    """The arrays that were taken, by their shapes and by their names less any count.

    Args:
        taken: The shape of each, by its name.
        names: All names on either side.
        classes: Those of the model's layers, if only names made up from them are counts, as
            `dense_2` is. None if every number in a name is one.
    """

    def __init__(
        self, taken: Mapping[str, Shape], names: Iterable[str], classes: Collection[str] | None
    ) -> None:
        self._classes = classes
        self._parts = {part for name in names for part in name.split("/")}
        self._taken: set[tuple[str | None, str]] = set()
        for name, shape in taken.items():
            self._taken.add((self._uncounted(name), str(shape)))
            if is_counted(name):
                self._taken.add((None, str(shape)))

    def rivals(self, spare: Mapping[str, tuple[str | None, Shape]]) -> list[str]:
        """Returns those of the spare weights whose whole layer would fit in another's place.

        Args:
            spare: For each, its shape and its name in the source. None stands for any count.
        """

        def would_fit(name: str | None, shape: Shape) -> bool:
            return (name and self._uncounted(name), str(shape)) in self._taken

        layers = (keys for keys in _by_layer(spare) if all(would_fit(*spare[k]) for k in keys))
        return [key for keys in layers for key in keys]

    def _uncounted(self, name: str) -> str:
        if (classes := self._classes) is None:
            return _COUNT.sub("", name)
        *layers, last = name.split("/")
        stems = [stem_of(x) if is_made_up(x, classes, self._parts) else x for x in layers]
        return "/".join([*stems, "" if last.isdigit() else last])


def _by_layer(names: Iterable[str]) -> Iterable[list[str]]:
    found = collections.defaultdict(list)
    for name in names:
        found[name.rpartition("/")[0]].append(name)
    return found.values()
