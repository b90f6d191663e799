"""What the engine needs to know of a model, be it of either Keras or a plain `tf.Module`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import backing_variable, parts_of


def takes_training(model: Any) -> bool:
    if is_keras(model, "layers.Layer"):
        return True
    parameters = inspect.signature(model).parameters.values()
    return any(p.name == "training" or p.kind is p.VAR_KEYWORD for p in parameters)


def outermost_layers(owner: Any) -> list[Any]:
    """Returns `[owner]` for a Keras layer, or the top-level layers inside a `tf.Module`."""
    if is_keras(owner, "layers.Layer"):
        return [owner]
    if not isinstance(owner, tf.Module):
        return []
    found = (layer for part in parts_of(owner).values() for layer in outermost_layers(part))
    return list({id(layer): layer for layer in found}.values())


def all_layers(*owners: Any) -> list[Any]:
    """Returns each Keras layer in `owners` once, in a stable order."""
    outermost = (layer for owner in owners for layer in outermost_layers(owner))
    found = (inner for layer in outermost for inner in layer._flatten_layers())
    return list({id(layer): layer for layer in found}.values())


def normalizations(*owners: Any) -> list[Any]:
    """Returns the Normalization layers, which need `finalize_state` once their weights change."""
    return [x for x in all_layers(*owners) if is_keras(x, "layers.Normalization") and x.weights]


def is_built(model: Any) -> bool:
    """Whether the model is a Keras layer with all sublayers built. False for a `tf.Module`."""
    return is_keras(model, "layers.Layer") and all(layer.built for layer in all_layers(model))


def added_losses(model: Any) -> list[tf.Tensor]:
    """Returns the regularisers, and the losses that layers added during the last call."""
    return [loss for layer in outermost_layers(model) for loss in layer.losses]


@contextlib.contextmanager
def keeping_added_losses(*models: Any) -> Iterator[None]:
    """Context manager for a replica's step, in which no other replica replaces its added losses.

    Keras 3 keeps them in one list on each layer, and a collective lets another replica's thread
    run, whose call of the layer clears that list. tf_keras has a list for each thread.
    """
    context = tf.distribute.get_replica_context()
    is_shared = context is not None and context.num_replicas_in_sync > 1
    layers = (
        [x for x in all_layers(*models) if flavour_of(x) is Flavour.KERAS_3] if is_shared else []
    )
    merge_call = context and context.merge_call

    @tf.autograph.experimental.do_not_convert
    def keeping(*args: Any, **kwargs: Any) -> Any:
        kept = [[*layer._losses] for layer in layers]
        result = merge_call(*args, **kwargs)
        for layer, losses in zip(layers, kept, strict=True):
            layer._losses[:] = losses
        return result

    with patched(context, merge_call=keeping) if layers else contextlib.nullcontext():
        yield


def unfuse_normalization(*models: Any) -> None:
    """Switches tf_keras's built normalization layers from fused ops to plain ones."""
    for layer in all_layers(*models):
        for switch in ("_fused", "fused"):
            if flavour_of(layer) is Flavour.TF_KERAS and vars(layer).get(switch) is True:
                setattr(layer, switch, False)


def dense_kernel(layer: Any) -> Any:
    """Returns a built Dense layer's kernel, or None for any other layer, even a Dense subclass."""
    flavour = flavour_of(layer)
    if flavour is None or type(layer) is not flavour.module.layers.Dense or not layer.built:
        return None
    return layer._kernel if flavour is Flavour.KERAS_3 else layer.kernel


def wrapping_linear_part(
    layer: Any, wrapper: Callable[[Callable[[Any], Any], Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """Context manager: the Dense `layer` computes `activation(wrapper(its linear part, x))`."""
    own_call, activation = layer.call, layer.activation

    @functools.wraps(own_call)
    def call(inputs: Any, **kwargs: Any) -> Any:
        outputs = wrapper(functools.partial(own_call, **kwargs), inputs)
        return outputs if activation is None else activation(outputs)

    return patched(layer, call=call, activation=None)


def computes_in_float16(*models: Any) -> bool:
    return any(layer.compute_dtype == "float16" for layer in all_layers(*models))


def running_statistics(*models: Any, only_synchronized: bool = False) -> list[tf.Variable]:
    """Returns BatchNorm's moving means and variances, which each replica updates by itself."""
    return [
        backing_variable(statistic)
        for layer in all_layers(*models)
        if not only_synchronized or getattr(layer, "synchronized", False)
        for name in ("moving_mean", "moving_variance")
        if (statistic := getattr(layer, name, None)) is not None
    ]


def chained_layers(model: Any) -> list[Any] | None:
    """Returns the layers of a Sequential or functional model, from a declared `Input` on.

    Returns None for any other model, since only its `call` knows which sublayer gets the input.
    """
    keras_3 = flavour_of(model) is Flavour.KERAS_3
    if not is_keras(model, "models.Sequential"):
        if keras_3:
            return model.layers if isinstance(model, Flavour.KERAS_3.module.Function) else None
        return model.layers if getattr(model, "_is_graph_network", False) else None
    # `layers` leaves out the Input. A Sequential that was given none makes one up when it is
    # built, from the first batch that it sees, and that declares nothing.
    layers = list(model._flatten_layers(include_self=False, recursive=False))
    if keras_3:
        in_order_of_arrival = model._tracker.config["layers"][1]
        declared = bool(layers) and in_order_of_arrival[0] is layers[0]
    else:
        declared = model._has_explicit_input_shape
    return layers if declared else model.layers


def batch_input_shape(layer: Any) -> tuple[int | None, ...] | None:
    """Returns the shape that an `Input`, or a layer's `input_shape` argument, declares."""
    if flavour_of(layer) is not Flavour.KERAS_3:
        return getattr(layer, "_batch_input_shape", None) or None
    if is_keras(layer, "layers.InputLayer"):
        return layer.batch_shape
    shape = getattr(layer, "_input_shape_arg", None)
    return None if shape is None else (None, *shape)


def trainable_flags(layer: Any) -> list[Any]:
    """Lists the objects that hold `layer`'s `trainable` flags: itself and its Keras 3 weights."""
    return [layer, *layer._trainable_variables] if flavour_of(layer) is Flavour.KERAS_3 else [layer]


def freezable(*owners: Any) -> list[Any]:
    """Returns the objects with a `trainable` flag: the layers, then the variables of Keras 3."""
    layers = all_layers(*owners)
    variables = (
        variable
        for layer in layers
        if flavour_of(layer) is Flavour.KERAS_3
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables)
    )
    return [*layers, *{id(variable): variable for variable in variables}.values()]


def count_own_weights(layer: Any) -> int:
    """Counts the trainable weights that the layer itself has created, frozen ones included."""
    held = vars(layer)  # Asking for the flavour would cost more than all the rest.
    return len(held.get("_trainable_variables", held.get("_trainable_weights", ())))


def set_own_trainable(layer_or_variable: Any, trainable: bool) -> None:
    """Sets `trainable` on this object alone. The public setter would also set it on sublayers."""
    layer_or_variable._trainable = trainable
