"""`orbitlite.fit`: the arguments of `model.fit`, on the engine."""

from orbitlite.fitting._fit import fit

__all__ = ["fit"]
