"""`orbitlite.fit` and `orbitlite.evaluate`, which take the arguments of Keras's own methods."""

from orbitlite._keras.evaluate import evaluate
from orbitlite._keras.fit import fit

__all__ = ["evaluate", "fit"]
