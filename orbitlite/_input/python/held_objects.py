"""Searches Python data for the random number generators, collections and file names it holds."""

import contextlib
import copy
import dis
import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from orbitlite._compat import hugging_face
from orbitlite._compat.detect import is_keras
from orbitlite._input.host.generator_states import is_generator
from orbitlite._input.python.python_data import is_from
from orbitlite._input.python.row_keys import length_of

MAX_ITEMS = 16  # A longer list or dict holds examples, and is not searched.
_MAX_DEPTH, _MAX_OBJECTS = 32, 2000
_NOT_SEARCHED = (
    *("tensorflow", "keras", "tf_keras", "keras_hub", "transformers", "orbitlite", "pandas"),
    *("absl", "logging", "threading", "queue", "multiprocessing", "concurrent", "unittest"),
)
_LOADERS = ("datasets", "grain", "torch", "torchvision", "torchdata")
_BOOKKEEPING = ("state_dict", "_cache", "_stats", "_info")  # How such attributes' names end.
_METHODS = ("__getitem__", "__iter__", "__next__", "__call__", "on_epoch_begin", "on_epoch_end")
_PLAIN = (bytes, int, float, type, types.ModuleType, types.NoneType)

Put: TypeAlias = Callable[[Any], object]


class Held(NamedTuple):
    """A generator, or something that has rows. `put` replaces it in the object that holds it.

    A function's variables have no `put`: the rest of the program may rely on their order.
    """

    value: Any
    put: Put | None = None


class Found(NamedTuple):
    """The result of `search`."""

    held: dict[str, Held]  # By paths such as `data.indices`.
    other_lengths: set[int | None]  # Of whatever else has rows, and cannot be reordered with those.
    texts: set[str]  # Any of which may name a file.


def search(roots: Mapping[str, Held]) -> Found:
    """Returns what `roots` hold in their attributes, and in their functions' variables."""
    found, other_lengths, texts = result = Found({}, set(), set())
    seen: dict[int, tuple[str, Any]] = {}
    packages = {*_LOADERS, *(_package_of(root.value) for root in roots.values())}

    def visit(path: str, held: Held, depth: int, is_data: bool) -> None:
        value, put = held
        if isinstance(value, str | os.PathLike):
            return texts.add(str(value))
        if id(value) in seen:
            if (first := found.get(known := seen[id(value)][0])) and first.put and put:
                found[known] = Held(value, functools.partial(_put_in_all, (first.put, put)))
            elif isinstance(value, dict):  # Only its first holder would get the reordered copy.
                other_lengths.update(_column_lengths(value))
            return None
        if isinstance(value, _PLAIN) or depth > _MAX_DEPTH or len(seen) >= _MAX_OBJECTS:
            return None
        seen[id(value)] = path, value
        is_data &= not _is_foreign(value, packages)
        is_listed = isinstance(value, list) or (type(value) is tuple and len(value) > MAX_ITEMS)
        if is_generator(value):
            found[path] = held
        elif is_data and hugging_face.is_table(value):
            # Its rows are whole examples, so it may change in place.
            found[path] = Held(value, put or (lambda new: vars(value).update(vars(new))))
        elif is_data and (_has_shape(value) or (put and is_listed)):
            found[path] = held
        elif is_listed or _has_shape(value):
            other_lengths.add(length_of(value))
        is_batches = isinstance(value, list) and not depth
        if is_batches or is_generator(value) or hugging_face.is_table(value):
            return None
        if _has_unsearched_columns(value):
            other_lengths.update(_column_lengths(value))
        for name, part in _parts(value, put):
            visit(path + name, part, depth + 1, is_data)
        return None

    for name, root in roots.items():
        visit(name, root, 0, True)
    return result


def _has_unsearched_columns(value: object) -> bool:
    if isinstance(value, dict):
        return len(value) > MAX_ITEMS
    is_encoding = isinstance(value, Mapping) and is_from(value, "transformers")
    return is_encoding or (isinstance(value, list) and len(value) <= MAX_ITEMS)


def _column_lengths(columns: Any) -> Iterator[int | None]:
    items = columns.values() if isinstance(columns, Mapping) else columns
    return map(length_of, itertools.islice(items, MAX_ITEMS))


def _has_shape(value: object) -> bool:
    return hasattr(type(value), "shape") or "shape" in _attributes(value)


def _package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def _is_foreign(value: object, packages: Container[str]) -> bool:
    """Whether `value` is a library's, such as a progress bar, whose lists are no examples."""
    if _package_of(value) in packages or _has_shape(value) or is_keras(value, "utils.Sequence"):
        return False
    return "-packages" in (getattr(sys.modules.get(type(value).__module__), "__file__", None) or "")


def _put_in_all(puts: tuple[Put, ...], value: Any) -> None:
    for put in puts:
        put(value)


def _attributes(value: object) -> dict[str, Any]:
    with contextlib.suppress(TypeError):
        return attributes if isinstance(attributes := vars(value), dict) else {}
    return {}


def _items(mapping: dict[Any, Any], put: Put | None) -> Iterator[tuple[str, Held]]:
    """Yields a dict's parts. They are replaced in a copy, as other code may share the dict."""
    own = copy.copy(mapping)

    def put_item(key: object, item: object) -> None:
        own[key] = item
        if put:
            put(own)

    for key, item in [*own.items()]:
        if isinstance(key, str | int):
            yield f"[{key!r}]", Held(item, put and functools.partial(put_item, key))


def _parts(value: Any, put: Put | None) -> Iterator[tuple[str, Held]]:
    if isinstance(value, dict):
        yield from _items(value, put) if len(value) <= MAX_ITEMS else ()
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value) if len(value) <= MAX_ITEMS else ():
            # A list that can be reordered is known by its rows, and not by what is at each place.
            is_row = isinstance(value, list) and put and hasattr(type(item), "shape")
            yield from () if is_row else [(f"[{index}]", Held(item))]
    elif isinstance(value, functools.partial):
        yield from [(".func", Held(value.func)), (".args", Held((*value.args, value.keywords)))]
    elif isinstance(value, types.MethodType):
        yield from [(".__self__", Held(value.__self__)), (".__func__", Held(value.__func__))]
    elif isinstance(value, types.FunctionType | types.GeneratorType):
        yield from ((f":{name}", Held(item)) for name, item in _variables(value).items())
    elif is_keras(value, "utils.Sequence") or not is_from(value, *_NOT_SEARCHED):
        attributes = _attributes(value)
        for name, item in [*attributes.items()]:
            if not name.endswith(_BOOKKEEPING):
                yield f".{name}", Held(item, functools.partial(attributes.__setitem__, name))
        for method in (getattr(type(value), name, None) for name in _METHODS):
            if isinstance(method, types.FunctionType):
                yield f".{method.__name__}", Held(method)


def _variables(function: Any) -> dict[str, Any]:
    """Returns the globals, outer variables, arguments and strings of a function or generator."""
    if isinstance(function, types.GeneratorType):
        if (frame := function.gi_frame) is None:
            return {}
        code, module = frame.f_code, frame.f_globals
        given = {*code.co_freevars, *code.co_varnames[: code.co_argcount]}
        outer = {name: item for name, item in frame.f_locals.items() if name in given}
    else:
        code, module = function.__code__, function.__globals__
        outer = {f"default {i}": item for i, item in enumerate(function.__defaults__ or ())}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                outer[name] = cell.cell_contents
    file = code.co_filename
    if "-packages" in file or file.startswith((os.path.dirname(os.__file__), "<frozen")):
        return outer  # A library's globals are no data.
    used = {name: module[name] for name in _global_names(code) if name in module}
    return used | outer | {repr(text): text for text in _strings(code)}


def _strings(code: types.CodeType) -> Iterator[str]:
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _strings(const)
        elif isinstance(const, str):
            yield const


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> list[str]:
    own = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return [*own, *(name for each in inner for name in _global_names(each))]
