"""Imports on first use: a package's public names, and optional dependencies."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def on_first_use(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Returns a `__getattr__` and a `__dir__` that import a package's public names on first use.

    `homes` maps a module to the names that it defines. Any other name in `__all__` is a submodule.
    """
    namespace = vars(sys.modules[package])
    modules = {name: home for home, names in homes.items() for name in names.split()}

    def get(name: str) -> object:
        if name not in namespace["__all__"]:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if name not in modules:
            return importlib.import_module(f"{package}.{name}")
        return getattr(importlib.import_module(f"orbitlite.{modules[name]}"), name)

    return get, lambda: sorted({*namespace, *namespace["__all__"]})


def import_extra(module: str) -> Any:
    """Imports `module`, or raises an error that names the orbitlite extra that installs it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (package, module):
            raise
        message = f"This needs the package {package}. Run: pip install 'orbitlite[{package}]'"
        raise ModuleNotFoundError(message, name=package) from None
