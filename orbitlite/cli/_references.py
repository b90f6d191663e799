"""Resolves a config's `${...}` references on a copy, before OmegaConf resolves the real config.

Nested references can grow exponentially, so each is resolved once, in dependency order, under a
size limit. A second pass withholds `${oc.env:...}`, to find the settings that depend on it.
"""

import contextlib
import functools
import operator
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orbitlite.cli import _nests, _yaml
from orbitlite.cli._errors import UsageError
from orbitlite.cli._nests import Path

_ENVIRONMENT = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w*)""")
_PENDING = "${not_resolved_yet}"  # Whatever refers to this fails.


def to_environment(tree: DictConfig) -> dict[Path, str]:
    """Maps the key path of each setting that depends on `${oc.env:...}` to its unresolved text."""
    settings = OmegaConf.to_container(tree)
    texts = {path: text for path, text in _nests.texts(settings).items() if "${" in text}
    if not texts:
        return {}
    _check(sum(map(_nests.references_in, texts.values()), _nests.Size()))
    _unresolvable(settings, texts, withheld=())
    unescaped = {path: re.sub(r"\\[\\$]", "", text) for path, text in texts.items()}
    direct = [path for path, text in unescaped.items() if _ENVIRONMENT.search(text)]
    return _unresolvable(settings, texts, withheld=direct) if direct else {}


def variables_in(texts: Iterable[str]) -> dict[str, str]:
    """Maps the value of each environment variable that `texts` read to its `${oc.env:...}`."""
    names = (name for text in texts for name in _ENVIRONMENT.findall(text))
    return {os.environ[name]: f"${{oc.env:{name}}}" for name in names if os.environ.get(name)}


def _unresolvable(
    settings: object, texts: Mapping[Path, str], withheld: Iterable[Path]
) -> dict[Path, str]:
    """Returns the `${...}` `texts` that cannot be resolved without the settings at `withheld`."""
    blanked = _nests.replaced(settings, lambda path, item: _PENDING if path in texts else item)
    copy = OmegaConf.create(blanked, flags={"allow_objects": True})
    remaining, withheld = dict(texts), set(withheld)
    size = _nests.Size()
    most_lookups = 1  # An upper bound for resolving any one text of the rounds so far.
    for _ in range(_nests.MAX_DEPTH + 1):
        values = {}
        for path in [path for path in remaining if path not in withheld]:
            with contextlib.suppress(OmegaConfBaseException):
                values[path] = _resolved(copy, path, texts[path])
                size["look-ups of references"] += texts[path].count("${") * most_lookups
                for _, item in _nests.walk(values[path]):
                    size.update(entries=1, characters=len(item) if isinstance(item, str) else 0)
            _check(size)
        if not values:
            return remaining
        most_lookups *= max(remaining.pop(path).count("${") for path in values)
        for path, value in values.items():
            _parent(copy, path)[path[-1]] = _yaml.escaped(value)
    raise UsageError(f"A chain of over {_nests.MAX_DEPTH} references is too long for a config.")


def _resolved(copy: DictConfig, path: Path, text: str) -> object:
    parent, key = _parent(copy, path), path[-1]
    try:
        parent[key] = text
        value = parent[key]
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    finally:
        parent[key] = _PENDING


def _parent(copy: DictConfig, path: Path) -> Any:
    return functools.reduce(operator.getitem, path[:-1], copy)


def _check(size: _nests.Size) -> None:
    if excess := _nests.excess(size):
        raise UsageError(f"With its references followed, {excess}. Write some values out.")
