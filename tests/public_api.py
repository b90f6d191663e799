"""Writes the API reference from the source: `python -m tests.public_api > docs/api.md`."""

import functools
import importlib
import inspect
import pkgutil
import re

import orbitlite

HEAD = """# API reference

Every public name, with its signature and the first line of its docstring; `help()` shows the rest.
What is not listed is private. A program written against these keeps working in later releases.

This page is [generated](architecture.md#contributing), and a test holds the source to it.
"""


def public_modules():
    """Yields each module that has an `__all__` and no private part in its name."""
    found = (module.name for module in pkgutil.walk_packages(orbitlite.__path__, "orbitlite."))
    for name in ("orbitlite", *sorted(found)):
        if "._" not in name and hasattr(module := importlib.import_module(name), "__all__"):
            yield module


def signature(function):
    """Without annotations, which each version of Python prints in its own way."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return plain_text(str(inspect.Signature(parameters)))


def plain_text(text):
    """Shortens the `repr` of each class and function to its name."""
    return re.sub(r"<(?:class '|(?:built-in )?function )?(?:\w+\.)*(\w+)[^<>]*>", r"\1", text)


def line(name, value, indent=""):
    summary = (inspect.getdoc(value) or "").partition("\n")[0]
    return f"{indent}- `{name}`" + (f"  \n{indent}  {summary}" if summary else "")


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


def class_lines(name, cls, exported):
    constructor = cls.__init__
    yield line(name + (signature(constructor) if is_ours(constructor) else ""), cls)
    if bases := bases_of(cls, exported):
        yield f"  - Extends `{bases[0].__name__}`"
    for member, value in members_of(cls, exported):
        yield line(member + (signature(value) if callable(value) else ""), value, "  ")


def reference():
    lines, seen = [HEAD], set()
    exported = [getattr(module, name) for module in public_modules() for name in module.__all__]
    for module in public_modules():
        described, repeated = [], []
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if inspect.ismodule(value) or id(value) in seen:
                repeated.append(f"`{name}`")
            elif not is_ours(value):
                described.append(f"- `{name}`")
            elif inspect.isclass(value):
                described += class_lines(name, value, exported)
            else:
                described.append(line(name + signature(value), value))
            seen.add(id(value))
        if described:
            lines += [f"## `{module.__name__}`\n", *described, ""]
        if repeated:
            lines += [f"`{module.__name__}` also has {', '.join(repeated)}.\n"]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
