"""Imports optional dependencies."""

import importlib
from typing import Any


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
