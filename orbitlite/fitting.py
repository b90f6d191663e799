"""`orbitlite.fit` and `orbitlite.evaluate`: the arguments of Keras, on the engine."""

from orbitlite._keras.evaluate import evaluate
from orbitlite._keras.fit import fit

__all__ = ["evaluate", "fit"]
