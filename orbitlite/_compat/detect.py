"""Tells which Keras an object comes from."""

import enum
import importlib
import sys
from types import ModuleType


class Flavour(enum.Enum):
    """Which Keras an object belongs to: Keras 3 or tf_keras. The value is the package's name."""

    TF_KERAS = "tf_keras"
    KERAS_3 = "keras"

    def __str__(self) -> str:
        return "Keras 3" if self is Flavour.KERAS_3 else "tf_keras"

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(self.value)


_BY_PACKAGE = {flavour.value: flavour for flavour in Flavour}


def flavour_of(value: object) -> Flavour | None:
    """Returns the Keras that defines the class of `value` or a base of it, else None."""
    for cls in type(value).__mro__:
        if flavour := _BY_PACKAGE.get((cls.__module__ or "").partition(".")[0]):
            if flavour is Flavour.KERAS_3 and sys.modules["keras"].config.backend() != "tensorflow":
                raise ValueError(
                    f"Keras 3's backend is {flavour.module.config.backend()!r}, but orbitlite "
                    "trains with TensorFlow. Set KERAS_BACKEND=tensorflow before Keras is imported."
                )
            return flavour
    return None


def is_keras(value: object, kind: str) -> bool:
    """Whether `value` is an instance of the class `kind`, as `"layers.Layer"`, in either Keras."""
    if (flavour := flavour_of(value)) is None:
        return False
    package, name = kind.split(".")
    return isinstance(value, getattr(getattr(flavour.module, package), name))
