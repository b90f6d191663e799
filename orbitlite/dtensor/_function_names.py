"""Keeps the loops that DTensor compiles from clashing in the runtime's library of functions.

Its compiler names a loop's functions by a table of addresses that it never clears. So now and then
a new loop gets the name of an old one, and the runtime refuses the program.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from orbitlite.dtensor._private import eager_context

# Functions that were traced in Python end in a number.
_ENDINGS = ("_cond", "_body", "_then", "_else")
_numbers = itertools.count()


@contextlib.contextmanager
def renaming_new_loops() -> Iterator[None]:
    """Gives the loops that are compiled inside names that the compiler will not come up with."""
    runtime = eager_context()
    before = runtime.list_function_names()
    try:
        yield
    finally:
        _rename(runtime, runtime.list_function_names() - before)


def _rename(runtime: Any, names: set[str]) -> None:
    new_names = {n: f"{n}_on_mesh_{next(_numbers)}" for n in sorted(names) if n.endswith(_ENDINGS)}
    for name in names if new_names else ():
        definition = runtime.get_function_def(name)  # A copy.
        values = (value for node in definition.node_def for value in node.attr.values())
        called = (function for value in values for function in (value.func, *value.list.func))
        mentions = [each for each in (definition.signature, *called) if each.name in new_names]
        if not mentions:
            continue
        # The runtime removes only what it was asked to add by itself, even if it then refused.
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            runtime.add_function_def(definition)
        while runtime.has_function(name):  # The runtime counts how often that was.
            runtime.remove_function(name)
        for mention in mentions:
            mention.name = new_names[mention.name]
        runtime.add_function_def(definition)
