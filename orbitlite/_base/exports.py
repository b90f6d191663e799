"""Loads a package's public names on first use."""

import importlib
import sys
from collections.abc import Callable, Mapping


def on_first_use(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Returns a `__getattr__` and a `__dir__` for a package that should not wait for TensorFlow.

    `homes` maps each module to the names of `__all__` that it defines. The others are submodules.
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
