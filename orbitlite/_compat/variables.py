"""Finds the `tf.Variable`s behind models, optimizers and metrics."""

import functools
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._compat.detect import Flavour, flavour_of, is_keras


def is_variable(value: object) -> bool:
    """Whether `value` is a `tf.Variable` or a Keras 3 variable, which only wraps one."""
    if isinstance(value, tf.Variable):
        return True
    keras_3 = Flavour.KERAS_3
    return flavour_of(value) is keras_3 and isinstance(value, keras_3.module.Variable)


def backing_variable(variable: Any) -> tf.Variable:
    """Returns the `tf.Variable` inside a Keras 3 variable. A `tf.Variable` is returned as it is."""
    # The public `.value` gives a cast tensor under mixed precision, and a substitute in a scope.
    return variable if isinstance(variable, tf.Variable) else variable._value


def stored_variable(variable: Any) -> tf.Variable:
    """Returns the `tf.Variable` inside a Keras 3 variable or a tf_keras `AutoCastVariable`."""
    variable = backing_variable(variable)
    return variable._variable if flavour_of(variable) is Flavour.TF_KERAS else variable


def set_handle(variable: Any, handle: Any, shape: Any = None) -> None:
    """Points a non-distributed variable at the resource `handle`, and at any new `shape`."""
    handle._name, handle._unique_id = variable.name, variable._unique_id
    handle._parent_trackable = weakref.ref(variable)
    variable._handle, variable._shape = handle, variable.shape if shape is None else shape


def id_only(handle: tf.Tensor) -> object:
    """Returns a non-tensor with `handle`'s id, so eager ops can't read its variable directly."""
    return types.SimpleNamespace(_id=handle._id)


def draw_initializer_seed(initial_value: Any) -> None:
    """Makes the initializer behind a variable's `initial_value` draw its seed now.

    Keras 3 draws it when the initializer is made. tf_keras waits for the first call, by when
    dropout layers may have drawn from the same generator.
    """
    initializer: Any = initial_value.func if isinstance(initial_value, functools.partial) else None
    if flavour_of(initializer) is Flavour.TF_KERAS and hasattr(initializer, "_random_generator"):
        initializer._random_generator._maybe_init()


def parts_of(module: tf.Module) -> dict[str, Any]:
    """Returns the layers, modules, optimizers, metrics and variables that `module` holds directly.

    The keys are attribute paths, such as `"blocks/0"`. An object held twice is listed once.
    """
    found: dict[int, tuple[str, Any]] = {}
    for path, part in module._flatten(recursive=False, predicate=_holds_state, with_path=True):
        state = part.state if isinstance(part, tf.random.Generator) else part
        found.setdefault(id(state), ("/".join(map(str, path)), state))
    return dict(found.values())


def sublayers(layer: Any) -> list[Any]:
    """Returns the direct child layers of a Keras layer. In tf_keras, a metric is a layer too."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def components_of(variable: Any) -> Sequence[tf.Variable]:
    """Returns a distributed variable's copy on each local replica, or else the variable alone."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def variables_of(owner: Any, *, trainable_only: bool = False) -> list[Any]:
    """Returns each variable of a layer, module, optimizer, metric or variable once, in order.

    That includes random state, and Keras 3 layers inside a plain `tf.Module`, both of which the
    owner's own `variables` can miss. Keras 3 variables come back as they are, still wrapped.
    """
    return list({id(v): v for v in _variables_of(owner, trainable_only, set())}.values())


def _variables_of(owner: Any, trainable_only: bool, seen: set[int]) -> Iterable[Any]:
    if id(owner) in seen:
        return
    seen.add(id(owner))
    flavour = flavour_of(owner)
    if is_variable(owner):
        if owner.trainable or not trainable_only:
            yield owner
    elif flavour is None:
        for part in parts_of(owner).values():
            yield from _variables_of(part, trainable_only, seen)
    elif trainable_only:
        # A tf_keras model that is not built raises when asked.
        if flavour is Flavour.KERAS_3 or not is_keras(owner, "models.Model") or owner.built:
            yield from getattr(owner, "trainable_variables", ())
    elif flavour is Flavour.KERAS_3:
        yield from owner.variables
    elif hasattr(owner, "apply_gradients"):
        yield from _of_tf_keras_optimizer(owner.inner_optimizer if scales_loss(owner) else owner)
    else:
        yield from _of_tf_keras_layer(owner)


def scales_loss(optimizer: object) -> bool:
    """Whether `optimizer` is a LossScaleOptimizer of either Keras, around an `inner_optimizer`."""
    return any("LossScaleOptimizer" in cls.__name__ for cls in type(optimizer).__mro__)


def recurrent_states(layers: Iterable[Any]) -> list[tf.Variable]:
    """Returns the state variables of stateful RNN layers, which tf_keras omits from `weights`."""
    stateful = (x for x in layers if vars(x).get("stateful") or vars(x).get("_stateful"))
    states = tf.nest.flatten([getattr(layer, "states", ()) for layer in stateful])
    return [backing_variable(state) for state in states if is_variable(state)]


def _holds_state(value: object) -> bool:
    if is_variable(value) or isinstance(value, tf.Module | tf.random.Generator):
        return True
    return flavour_of(value) is not None and hasattr(type(value), "variables")


def _of_tf_keras_optimizer(optimizer: Any) -> Iterable[tf.Variable]:
    yield optimizer.iterations
    yield from optimizer.variables()
    # The learning rate is a variable too, but is not listed.
    held = [*vars(optimizer).values(), *getattr(optimizer, "_hyper", {}).values()]
    yield from (value for value in held if isinstance(value, tf.Variable))


def _of_tf_keras_layer(owner: Any) -> Iterable[tf.Variable]:
    # Layer by layer, as `variables` changes its order when a layer is frozen, and raises while a
    # model is not built.
    for module in owner._flatten_modules():
        if not hasattr(module, "_trainable_weights"):
            yield from module.variables
            continue
        weights = (*module._trainable_weights, *module._non_trainable_weights)
        yield from (weight for weight in weights if isinstance(weight, tf.Variable))
        generator = getattr(getattr(module, "_random_generator", None), "_generator", None)
        if generator is not None:
            yield generator.state
