"""Finds the public modules, names and members, for the tests that hold them to their promises."""

import functools
import importlib
import inspect
import pkgutil
import re

import orbitlite


def public_modules():
    """Yields each module that has an `__all__` and no private part in its name."""
    found = (module.name for module in pkgutil.walk_packages(orbitlite.__path__, "orbitlite."))
    for name in ("orbitlite", *sorted(found)):
        if "._" not in name and hasattr(module := importlib.import_module(name), "__all__"):
            yield module


def plain_text(text):
    """Shortens the `repr` of each class and function to its name."""
    return re.sub(r"<(?:class '|(?:built-in )?function )?(?:\w+\.)*(\w+)[^<>]*>", r"\1", text)


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "orbitlite"


def bases_of(cls, exported):
    """Returns the base classes that users can name."""
    return [base for base in cls.__mro__[1:-1] if base in exported or not is_ours(base)]


def members_of(cls, exported):
    """Yields the name and value of each property and method that the reference lists."""
    bases = bases_of(cls, exported)
    owners = [base for base in cls.__mro__[:-1] if base not in bases]
    for member, value in {m: v for base in owners[::-1] for m, v in vars(base).items()}.items():
        is_override = any(hasattr(base, member) for base in bases if not is_ours(base)) or (
            any(hasattr(base, member) for base in bases) and not value.__doc__
        )
        is_hook = member.startswith("on_") or member in ("set_model", "set_params")  # For Keras.
        if member != "__call__" and (member.startswith("_") or is_override or is_hook):
            continue
        if isinstance(value, property | functools.cached_property):
            yield member, value
        elif inspect.isroutine(value) and not inspect.ismethoddescriptor(getattr(cls, member)):
            yield member, getattr(cls, member)


def public_objects():
    """Returns each public class and function of ours, by the first of its names."""
    found = {}
    for module in public_modules():
        for name in module.__all__:
            value = getattr(module, name)
            if is_ours(value) and (inspect.isclass(value) or inspect.isfunction(value)):
                found.setdefault(value, f"{module.__name__}.{name}")
    return {name: value for value, name in found.items()}
