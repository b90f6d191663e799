"""Finds the `tf.Variable`s behind models, optimizers and metrics."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from orbitlite._flavours.detect import Flavour, flavour_of


def is_variable(value: object) -> bool:
    """Whether `value` is a `tf.Variable` or a Keras 3 variable, which only wraps one."""
    if isinstance(value, tf.Variable):
        return True
    return flavour_of(value) is Flavour.KERAS_3 and isinstance(
        value, Flavour.KERAS_3.module.Variable
    )


def backing_variable(variable: Any) -> tf.Variable:
    """Returns the `tf.Variable` that holds the value of a variable of any kind."""
    # The public `.value` gives a cast tensor under mixed precision, and a substitute in a scope.
    return variable if isinstance(variable, tf.Variable) else variable._value


def variables_of(owner: Any, *, trainable_only: bool = False) -> list[Any]:
    """Returns each variable of a layer, module, optimizer, metric or variable once, in order.

    That includes random state, and Keras 3 layers inside a plain `tf.Module`, both of which the
    owner's own `variables` can miss. Keras 3 variables come back as they are, still wrapped.
    """
    if is_variable(owner):
        return [owner] if owner.trainable or not trainable_only else []
    flavour = flavour_of(owner)
    if flavour is None:
        parts = owner._flatten(predicate=_holds_state, recursive=False)
        return _unique(
            v for part in _parts(parts) for v in variables_of(part, trainable_only=trainable_only)
        )
    if trainable_only:
        return _unique(getattr(owner, "trainable_variables", ()))
    listed = owner.variables
    # Legacy tf_keras optimizers have a method where all others have a property.
    found = list(listed if isinstance(listed, list) else listed())
    if flavour is Flavour.TF_KERAS:
        found += _unlisted_in_tf_keras(owner)
    return _unique(found)


def _holds_state(value: object) -> bool:
    if is_variable(value) or isinstance(value, tf.Module | tf.random.Generator):
        return True
    return flavour_of(value) is not None and hasattr(type(value), "variables")


def _parts(values: Iterable[Any]) -> Iterable[Any]:
    return (value.state if isinstance(value, tf.random.Generator) else value for value in values)


def _unlisted_in_tf_keras(owner: Any) -> Iterable[tf.Variable]:
    """Yields the layers' random generators, and an optimizer's learning rate and step."""
    if hasattr(owner, "_flatten_layers"):
        for layer in owner._flatten_layers():
            generator = getattr(getattr(layer, "_random_generator", None), "_generator", None)
            if generator is not None:
                yield generator.state
    elif hasattr(owner, "apply_gradients"):
        held = [owner.iterations, *vars(owner).values(), *getattr(owner, "_hyper", {}).values()]
        yield from (value for value in held if isinstance(value, tf.Variable))


def _unique(variables: Iterable[Any]) -> list[Any]:
    return list({id(variable): variable for variable in variables}.values())
