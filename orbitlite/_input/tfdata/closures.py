"""Finds the objects that a Python function holds between its calls."""

import collections
import dis
import functools
import inspect
import re
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

_MAX_OBJECTS = 5000
_MAX_ITEMS = 64  # A longer list or dict is data.
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OPAQUE = ("tensorflow", "keras", "tf_keras", "logging", "absl", "threading", "_pytest")
# In the result of `_bytecode`: `count += n`, `self.count = (self.count + n) % m`, `state[0] += 1`.
_COUNTING = re.compile(
    r"ARITHMETIC (STORE_OUTER|(LOAD_\w+ )?STORE_ATTR)|INTEGER ARITHMETIC STORE_SUBSCR"
)


def held_by(function: Callable[..., Any]) -> Iterator[Any]:
    """Yields what `function` reaches by closures, globals and attributes, the nearest first.

    The order is the same in each process. The globals of installed libraries are not followed.
    """
    seen: dict[int, object] = {}
    unseen = collections.deque[object]([function])
    while unseen and len(seen) < _MAX_OBJECTS:
        if id(value := unseen.popleft()) not in seen:
            seen[id(value)] = value
            yield value
            unseen.extend(_parts(value))


def texts_in(function: Callable[..., Any]) -> set[str]:
    """Returns the strings that are written in the program's own code in `function`."""
    unseen, texts = [each.__code__ for each in _own_functions(function)], set[str]()
    while unseen:
        constants = unseen.pop().co_consts
        texts.update(each for each in constants if isinstance(each, str))
        unseen += [each for each in constants if isinstance(each, types.CodeType)]
    return texts


def keeps_count(function: Callable[..., Any]) -> bool:
    """Whether the program's own code in `function` adds to a number that outlives the call."""
    return any(_COUNTING.search(_bytecode(each.__code__)) for each in _own_functions(function))


def _own_functions(function: Callable[..., Any]) -> list[types.FunctionType]:
    """Returns the program's functions that `function` holds, and the methods that those name."""
    held = [*held_by(function)]
    own = [*filter(_is_own_function, held)]
    names = {name for each in own for name in _names(each.__code__)}
    methods = (vars(kind).get(name) for kind in {*map(type, held)} for name in names)
    return own + [method for method in methods if _is_own_function(method)]


def _bytecode(code: types.CodeType) -> str:
    """Returns the names of the instructions, simplified to be alike in all versions of Python."""
    steps = [*dis.get_instructions(code)]
    read = {step.argval for step in steps if step.opname == "LOAD_ATTR"}

    def name_of(step: dis.Instruction) -> str:
        is_sum = step.opname == "BINARY_OP" and step.argrepr[0] in "+-%"
        if is_sum or step.opname.endswith(("_ADD", "_SUBTRACT", "_MODULO")):
            return "ARITHMETIC"
        is_nonlocal = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        if is_nonlocal or step.opname == "STORE_GLOBAL":
            return "STORE_OUTER"
        if step.opname == "STORE_ATTR" and step.argval not in read:
            return "OVERWRITE"
        is_constant = step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        return "INTEGER" if is_constant and type(step.argval) is int else step.opname

    names = map(name_of, steps)
    return " ".join(name for name in names if not name.startswith(("SWAP", "ROT", "EXTENDED")))


def _is_own_function(value: Any) -> TypeGuard[types.FunctionType]:
    is_function = isinstance(value, types.FunctionType)
    return is_function and not value.__code__.co_filename.startswith(_LIBRARIES)


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, types.FunctionType):
        names = _names(value.__code__) if _is_own_function(value) else []
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        return [*_cells(value), *used, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, list | tuple | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        return items if len(items) <= _MAX_ITEMS else ()
    kind = type(value)
    if kind.__name__ == "_GeneratorState":  # Where `from_generator` keeps the program's function.
        return [*filter(callable, vars(value).values())]
    if isinstance(value, type | types.ModuleType) or kind.__module__.partition(".")[0] in _OPAQUE:
        return ()
    call = inspect.getattr_static(kind, "__call__", None)
    return [*getattr(value, "__dict__", {}).values(), call]


def _cells(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
