"""Names each variable and layer by where it is in its model, alike in Keras 3 and tf_keras."""

import collections
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from orbitlite._compat import layer_calls, models
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.variables import (
    is_variable,
    parts_of,
    stored_variable,
    sublayers,
    variables_of,
)
from orbitlite._variables.patterns import Named

_DEFAULT_VARIABLE_NAME = re.compile(r"[Vv]ariable(_\d+)?")
# Keras's own lists of what a layer holds, whose order is that of creation.
_BOOKKEEPING = re.compile(
    r"_(layers|operations\w*|metrics|self_\w+|(in|out)put_(layers|coordinates)"
    r"|(non_)?trainable_(variables|weights))"
)
_PLAIN = str | bytes | int | float  # These hold no layer, and a vocabulary has millions of them.


class PathNode(NamedTuple):
    """A layer or a variable, and where it is in a model.

    Attributes:
        value: The layer, or the variable as the model holds it.
        path: The names of the layers around `value`, less the outermost model's, and then its own,
            such as `block/up/kernel`. It is the same in every process: a layer that was given no
            name goes by the attribute that holds it, also through lists and dicts, or else is
            numbered among the layers of its class in the same parent. A `tf.Module` adds the
            attribute that holds a part, in place of the part's name.
        live_path: Like `path`, but with the names that Keras gave in this process, as `dense_7`.
        saved_name: Like `path`, but a layer with neither name nor attribute keeps Keras's number.
            A checkpoint records it, to tell whether such layers were made in another order.
        parent: The innermost layer around `value`, if any.
    """

    value: Any
    path: str = ""
    live_path: str = ""
    saved_name: str = ""
    parent: Any = None


def nodes_of(model: Any) -> list[PathNode]:
    """Lists the layers and variables of a model, module or metric. A shared one appears once."""
    is_bare_layer = is_keras(model, "layers.Layer") and not is_keras(model, "models.Model")
    return list(_walk(PathNode(model, live_path=model.name if is_bare_layer else ""), set()))


def variable_nodes_of(model: Any) -> list[PathNode]:
    return [node for node in nodes_of(model) if is_variable(node.value)]


def named_variables(owners: Iterable[tuple[str, Any]]) -> list[Named]:
    """Returns each variable of some models once, given `(name in a checkpoint, model)` pairs.

    Variables that would share a path are told apart by `#2`, `#3` and so on.
    """
    found: dict[int, Named] = {}
    counts: collections.Counter[str] = collections.Counter()
    for name, owner in owners:
        for node in variable_nodes_of(owner):
            named = found.setdefault(id(stored_variable(node.value)), Named(node.value))
            path = joined(name, node.path)
            named.paths.append(path if named.paths else numbered(path, counts))
            named.live_paths.append(node.live_path or _name(node.value, owner))
    return list(found.values())


def named_layers(owners: Iterable[tuple[str, Any]]) -> list[Named]:
    """Returns a `Named` for each layer, given `(name in a checkpoint, model)` pairs.

    A layer's `paths` include those of its variables, so a pattern for a kernel selects its layer.
    """
    found: dict[int, Named] = {}
    for name, owner in owners:
        for root in models.outermost_layers(owner):
            for live_path, layer in _routes(root, ""):
                found.setdefault(id(layer), Named(layer)).live_paths.append(live_path)
        counts: collections.Counter[str] = collections.Counter()
        for node in nodes_of(owner):
            layer, path = node.value, joined(name, node.path)
            if is_variable(node.value):
                layer, path = node.parent, numbered(path, counts)
            if layer is not None and not is_keras(layer, "metrics.Metric"):
                found.setdefault(id(layer), Named(layer)).paths.append(path)
    return list(found.values())


def joined(head: str, tail: str) -> str:
    return f"{head}/{tail}" if head and tail else head or tail


def numbered(path: str, counts: collections.Counter[str]) -> str:
    """Counts a use of `path` in `counts`, and returns it, with `#2`, `#3`... added to repeats."""
    counts[path] += 1
    return path if counts[path] == 1 else f"{path}#{counts[path]}"


def lone_names(variables: Iterable[Any]) -> dict[str, Any]:
    """Returns variables by name, less Keras's layer numbers: `dense_7/w:0` becomes `dense/w`."""
    counts: collections.Counter[str] = collections.Counter()
    return {
        numbered("/".join(map(stem_of, v.name.removesuffix(":0").split("/"))), counts): v
        for v in variables
    }


def stem_of(name: str) -> str:
    """Strips the number that Keras appends to a layer's name: `dense_7` becomes `dense`."""
    return re.sub(r"_\d+$", "", name)


def is_made_up(name: str, kinds: Iterable[str], siblings: Container[str] = ()) -> bool:
    """Whether Keras may have generated `name` for a layer whose class is named in `kinds`.

    Keras never numbers from 0, so `dense_1` is the user's if `dense_0` is among the `siblings`.
    """
    stem = stem_of(name).replace("_", "").removeprefix("private")
    is_alike = stem in (kind.lower().replace("_", "") for kind in (*kinds, "model"))
    return is_alike and f"{stem_of(name)}_0" not in siblings


def is_unnamed(layer: Any, siblings: Container[str] = ()) -> bool:
    """Whether Keras may have generated the layer's name. `siblings` are its siblings' names."""
    return is_made_up(layer.name, [type(layer).__name__], siblings)


def _walk(node: PathNode, seen: set[int]) -> Iterator[PathNode]:
    owner = node.value
    if id(owner) in seen:
        return
    seen.add(id(owner))
    is_layer = is_keras(owner, "layers.Layer")

    def child(value: Any, name: str, live_name: str, saved_name: str) -> PathNode:
        paths = map(joined, node[1:4], (name, live_name, saved_name))
        return PathNode._make((value, *paths, owner if is_layer else node.parent))

    if is_variable(owner):
        yield node
    elif flavour_of(owner) is None:
        for attribute, part in parts_of(owner).items():
            yield from _walk(child(part, attribute, attribute, attribute), seen)
    else:
        if is_layer:
            yield node
        for value, *names in _members(owner, sublayers(owner) if is_layer else []):
            yield from _walk(child(value, *names), seen)


def _members(parent: Any, layers: list[Any]) -> Iterator[tuple[Any, str, str, str]]:
    """Yields `layers`, then `parent`'s variables, each with the ends of its 3 `PathNode` paths."""
    attributes, siblings = _attributes(parent), {layer.name for layer in layers}
    counts: collections.Counter[str] = collections.Counter()
    # A wrapper names its copies after the layer that it was given, as in `forward_lstm_3`.
    is_wrapper = is_keras(parent, "layers.Bidirectional")
    # A parent's generated name is dropped from names such as `f"{self.name}_query"`.
    borrowed = re.compile(f"^{re.escape(parent.name)}[-_.]" if is_unnamed(parent) else "^")
    for layer in layers:
        if not (is_unnamed(layer, siblings) or is_wrapper):
            name = saved_name = borrowed.sub("", layer.name)
        elif id(layer) in attributes:
            name = saved_name = attributes[id(layer)]
        else:
            stem, saved_name = stem_of(layer.name), layer.name
            name = f"{stem}_{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1
        yield layer, name, layer.name, saved_name
    for variable in variables_of(parent):
        live = _name(variable, parent)
        name = attributes.get(id(variable), live) if live == "variable" else borrowed.sub("", live)
        yield variable, name, live, name


def _routes(parent: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields `(path of Keras names, layer)` for all nested layers, a shared one once per path."""
    for layer in layer_calls.inner_layers(parent):
        yield prefix + layer.name, layer
        yield from _routes(layer, f"{prefix}{layer.name}/")


def _attributes(owner: Any) -> dict[int, str]:
    """Maps the `id` of each object in `owner` to its shortest attribute path, as `tables/user`."""
    found: dict[int, str] = {}
    level = [(n.lstrip("_"), v) for n, v in vars(owner).items() if not _BOOKKEEPING.fullmatch(n)]
    while level:
        below: list[tuple[str, Any]] = []
        for path, value in sorted(level, key=lambda pair: pair[0]):
            if id(value) not in found:
                found[id(value)] = path
                if isinstance(value, list | tuple | Mapping):
                    items = value.items() if isinstance(value, Mapping) else enumerate(value)
                    below += [(f"{path}/{key}", v) for key, v in items if not isinstance(v, _PLAIN)]
        level = below
    return found


def _name(variable: Any, owner: Any) -> str:
    """Returns the variable's name or, if it was given none, the attribute that holds it."""
    name = variable.name
    if flavour_of(variable) is not Flavour.KERAS_3:
        name = name.rpartition("/")[2].removesuffix(":0")
    if not _DEFAULT_VARIABLE_NAME.fullmatch(name):
        return name
    return next((key for key, value in vars(owner).items() if value is variable), "variable")
