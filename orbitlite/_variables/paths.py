"""Names each variable by where it is in its model, alike on both flavours."""

# ruff: noqa: SLF001

import collections
import functools
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.variables import is_variable, parts_of, variables_of

_MADE_UP_NAME = re.compile(r"[Vv]ariable(_\d+)?")
# Keras's own lists of what a layer holds, whose order is that of creation.
_BOOKKEEPING = re.compile(
    r"_(layers|operations\w*|metrics|self_\w+|(in|out)put_(layers|coordinates)"
    r"|(non_)?trainable_(variables|weights))"
)

# Given a layer, these return a name for each of its own layers, and for each of its variables.
_Namer = Callable[[Any, list[Any], list[Any]], tuple[list[str], list[str]]]


def paths_of(owner: Any) -> list[tuple[str, Any]]:
    """Returns each variable of `variables_of(owner)` with its path, such as `"block/up/kernel"`.

    A path has the names of the layers around the variable, less the outermost model's, and then
    its own. A `tf.Module` adds the attribute that holds a part, in place of the part's name.
    """
    is_layer = is_keras(owner, "layers.Layer") and not is_keras(owner, "models.Model")
    found: dict[int, str] = {}
    for path, variable in _walk(owner, (owner.name,) if is_layer else (), _given_names, set()):
        found.setdefault(id(variable), "/".join(path))
    return [(found.get(id(v)) or _name(v, owner), v) for v in variables_of(owner)]


def lasting_paths_of(owner: Any, *, renumbers: bool = True) -> list[tuple[str, Any]]:
    """Like `paths_of`, without the numbers that Keras counts up in each process, as in `dense_7`.

    A layer that was given no name goes by the attribute that holds it, also through lists and
    dicts. Without one, it is numbered among the layers of its kind in the same parent; or, without
    `renumbers`, keeps the name that it has in this process.
    """
    return [pair for pair in _lasting(owner, renumbers) if is_variable(pair[1])]


def lasting_layer_paths_of(owner: Any) -> list[tuple[str, Any]]:
    """Returns each layer of `owner` with the path that those of its variables start with."""
    return [pair for pair in _lasting(owner, renumbers=True) if not is_variable(pair[1])]


def _lasting(owner: Any, renumbers: bool) -> Iterable[tuple[str, Any]]:
    found: dict[int, tuple[str, Any]] = {}
    names_of = functools.partial(_lasting_names, renumbers=renumbers)
    for path, part in _walk(owner, (), names_of, set()):
        found.setdefault(id(part), ("/".join(path), part))
    return found.values()


def lone_names(variables: Iterable[Any]) -> dict[str, Any]:
    """Names variables that no model lists: by their own names, less the numbers of this process."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for variable in variables:
        counts[name := "/".join(map(stem_of, variable.name.removesuffix(":0").split("/")))] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = variable
    return named


def stem_of(name: str) -> str:
    """Returns a name less the number that Keras appends to tell layers of one kind apart."""
    return re.sub(r"_\d+$", "", name)


def in_order_of_numbers(names: Iterable[str]) -> list[str]:
    """Sorts names that differ in such numbers, as `dense`, `dense_2` and `dense_10` do."""

    def numbers(name: str) -> list[int]:
        return [int(part[len(stem_of(part)) + 1 :] or -1) for part in name.split("/")]

    return sorted(names, key=numbers)


def is_made_up(name: str, kinds: Iterable[str], siblings: Container[str] = ()) -> bool:
    """Whether Keras may have made the name up for one of those classes. It never numbers from 0."""
    stem = stem_of(name).replace("_", "").removeprefix("private")
    is_alike = stem in (kind.lower().replace("_", "") for kind in (*kinds, "model"))
    return is_alike and f"{stem_of(name)}_0" not in siblings


def is_unnamed(layer: Any, siblings: Container[str] = ()) -> bool:
    """Whether the layer's name may be made up, given the names of its parent's layers."""
    return is_made_up(layer.name, [type(layer).__name__], siblings)


def _walk(
    owner: Any, path: tuple[str, ...], names_of: _Namer, seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each layer and each variable with its path."""
    if id(owner) in seen:
        return
    seen.add(id(owner))
    if is_variable(owner):
        yield path, owner
    elif flavour_of(owner) is None:
        for attribute, part in parts_of(owner).items():
            yield from _walk(part, (*path, attribute), names_of, seen)
    else:
        layers, variables = [], variables_of(owner)
        if is_keras(owner, "layers.Layer"):
            yield path, owner
            layers = list(owner._flatten_layers(include_self=False, recursive=False))
        of_layers, of_variables = names_of(owner, layers, variables)
        for layer, name in zip(layers, of_layers, strict=True):
            yield from _walk(layer, (*path, name), names_of, seen)
        # The variables of inner layers come again here, but the first path wins.
        for variable, name in zip(variables, of_variables, strict=True):
            yield (*path, name), variable


def _given_names(
    parent: Any, layers: list[Any], variables: list[Any]
) -> tuple[list[str], list[str]]:
    return [layer.name for layer in layers], [_name(variable, parent) for variable in variables]


def _lasting_names(
    parent: Any, layers: list[Any], variables: list[Any], renumbers: bool
) -> tuple[list[str], list[str]]:
    attributes, siblings = _attributes(parent), {layer.name for layer in layers}
    counts: collections.Counter[str] = collections.Counter()
    # A wrapper names its copies after the layer that it was given, as in `forward_lstm_3`.
    is_wrapper = is_keras(parent, "layers.Bidirectional")
    borrowed = re.compile(f"^{re.escape(parent.name)}[-_.]") if is_unnamed(parent) else None

    def own_part(name: str) -> str:
        """Drops the parent's made-up name, as in `f"{self.name}_query"`."""
        return borrowed.sub("", name) if borrowed else name

    def of_layer(layer: Any) -> str:
        if not (is_unnamed(layer, siblings) or is_wrapper):
            return own_part(layer.name)
        if id(layer) in attributes or not renumbers:
            return attributes.get(id(layer), layer.name)
        counts[stem := stem_of(layer.name)] += 1
        return stem if counts[stem] == 1 else f"{stem}_{counts[stem] - 1}"

    def of_variable(variable: Any) -> str:
        name = _name(variable, parent)
        return attributes.get(id(variable), name) if name == "variable" else own_part(name)

    return [*map(of_layer, layers)], [*map(of_variable, variables)]


def _attributes(owner: Any) -> dict[int, str]:
    """Returns the shortest way from `owner` to each thing that it holds, such as `tables/user`."""
    found: dict[int, str] = {}
    level = [(n.lstrip("_"), v) for n, v in vars(owner).items() if not _BOOKKEEPING.fullmatch(n)]
    while level:
        below: list[tuple[str, Any]] = []
        for path, value in sorted(level, key=lambda pair: pair[0]):
            if id(value) not in found:
                found[id(value)] = path
                if isinstance(value, list | tuple | Mapping):
                    items = value.items() if isinstance(value, Mapping) else enumerate(value)
                    below += [(f"{path}/{key}", item) for key, item in items if _may_hold(item)]
        level = below
    return found


def _may_hold(value: object) -> bool:
    """Passes over the words of a vocabulary, say, of which there may be millions."""
    return not isinstance(value, str | bytes | int | float)


def _name(variable: Any, owner: Any) -> str:
    """Returns the variable's name or, if it was given none, the attribute that holds it."""
    name = variable.name
    if flavour_of(variable) is not Flavour.KERAS_3:
        name = name.rpartition("/")[2].removesuffix(":0")
    if not _MADE_UP_NAME.fullmatch(name):
        return name
    return next((key for key, value in vars(owner).items() if value is variable), "variable")
