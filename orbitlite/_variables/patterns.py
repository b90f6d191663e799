"""Matches the patterns of parameter groups, mesh rules and `recompute` to variables and layers.

A variable or a layer has two kinds of name. Its *path*, such as `model/dense_1/kernel`, is what
checkpoints store and `orbitlite list` prints, and is the same in every process. Its *live path*,
such as `dense_7/kernel`, is made of the names that Keras gave the layers in this process. The layer
that a path calls `dense_1` need not be the one that Keras calls `dense_1`, so a pattern is read as
a path only if it starts as paths do, with the name of a model.

This module does not import TensorFlow, so that a config is checked at once.
"""

import dataclasses
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any

from orbitlite._base.checks import unmatched


@dataclasses.dataclass(eq=False)
class Named:
    """A variable or a layer, with every name by which a pattern can select it.

    Attributes:
        value: The layer, or the variable as its model holds it.
        paths: The path that checkpoints store, and then any aliases.
        live_paths: Paths made of the names that Keras gave in this process, as `dense_7/kernel`.
            A layer that several parents share has one through each parent.
    """

    value: Any
    paths: list[str] = dataclasses.field(default_factory=list)
    live_paths: list[str] = dataclasses.field(default_factory=list)


def select(pattern: str, candidates: Sequence[Named]) -> list[Named]:
    """Returns the candidates that a regular expression selects.

    The pattern is searched for in their `live_paths` (Keras's names). If it is found in none, and
    starts with a model's name, it selects the `paths` (checkpoint names) that it matches whole or
    up to a slash: `model/dense` selects `model/dense/kernel`, but not `model/dense_1/kernel`.

    Both readings can match, as when a nested model is itself named `model`. The live paths then
    win, with a warning if the paths would have selected something else.
    """
    by_live_path = [c for c in candidates if any(re.search(pattern, p) for p in c.live_paths)]
    by_path = _select_by_path(pattern, candidates)
    if by_live_path and by_path and by_live_path != by_path and "/" in pattern:
        chosen = ", ".join(path for named in by_live_path for path in named.paths[:1])
        warnings.warn(
            f"The pattern {pattern!r} is ambiguous. It is found in the names of layers, and so "
            f"selects {chosen:.200}, not what `orbitlite list` prints under that path. To select "
            "that, rename the inner layer.",
            stacklevel=2,
        )
    return by_live_path or by_path


def select_or_raise(
    setting: str, pattern: str, kind: str, candidates: Sequence[Named], remedy: str
) -> list[Named]:
    """Like `select`, but no match is a ValueError that names `setting` and the nearest names."""
    if selected := select(pattern, candidates):
        return selected
    as_path = _from_model_name(pattern, candidates) is not None
    known = (name for c in candidates for name in (c.paths if as_path else c.live_paths))
    raise unmatched(setting, pattern, kind, dict.fromkeys(known), remedy)


def _select_by_path(pattern: str, candidates: Sequence[Named]) -> list[Named]:
    if (rest := _from_model_name(pattern, candidates)) is None:
        return []

    def selected_by(expression: str) -> list[Named]:
        return [c for c in candidates if any(_matches(expression, path) for path in c.paths)]

    return selected_by(re.escape(rest)) or selected_by(rest)  # A path may hold a `+`, say.


def _from_model_name(pattern: str, candidates: Sequence[Named]) -> str | None:
    """Strips what precedes a model's name in `pattern`. Returns None if it names no model.

    Plain words may come before that name: a manager of `{"gan": trainer}` stores `gan/model/...`.
    """
    models = {path.partition("/")[0] for candidate in candidates for path in candidate.paths}
    words = pattern.removeprefix("^").split("/")
    for index, word in enumerate(words):
        if word.removesuffix("$") in models and (index == 0 or index < len(words) - 1):
            return "/".join(words[index:])
        if not re.fullmatch(r"[\w .-]+", word):
            break
    return None


def _matches(expression: str, path: str) -> bool:
    prefixes = itertools.accumulate(path.split("/"), lambda head, word: f"{head}/{word}")
    return any(re.fullmatch(expression, prefix) for prefix in prefixes)
