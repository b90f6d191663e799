"""Reads a model's input shape, and sets `trainable` flags as they were when it was compiled."""

from typing import Any, Self

from orbitlite._base.types import Model
from orbitlite._compat import compiled, models


def get_input_shape_and_dtype(layer: Any) -> tuple[tuple[int | None, ...] | None, str | None]:
    """Returns the batch input shape and dtype that `layer` declares, or `(None, None)`.

    It looks through nested Sequential and functional models. A declared `Input` wins over the
    `input_shape` of the layer after it. Of several inputs, it takes the first in `layers`. A
    shape that the model only saw when it was built does not count.

    Raises:
      ValueError: A model on the way has no layers.
    """
    while (layers := models.chained_layers(layer)) is not None:
        if not layers:
            raise ValueError(f"The model {layer.name!r} is empty. Add an Input or a layer to it.")
        layer = layers[0]
    shape = models.batch_input_shape(layer)
    return (None, None) if shape is None else (tuple(shape), layer.dtype)


def get_static_batch_size(layer: Model) -> int | None:
    """Returns the batch size that `layer`, a layer or a model, declares, or None."""
    shape, _ = get_input_shape_and_dtype(layer)
    return int(shape[0]) if shape and shape[0] is not None else None


class RespectCompiledTrainableState:
    """Context manager that sets each layer's `trainable` as it was at `model`'s last `compile`.

    On exit, also by an exception, the flags are restored. It writes only those that differ, and
    can be nested and reused. A layer added since `compile` is left alone. The classic GAN recipe
    needs it on Keras 3, which reads `trainable` at the first training step.

    Raises:
      ValueError: On entry, if the model was never compiled.

    Examples:
      >>> critic = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
      >>> critic.compile("adam", "mse")
      >>> critic.trainable = False
      >>> with orbitlite.keras_utils.RespectCompiledTrainableState(critic):
      ...     len(critic.trainable_weights)
      2
    """

    def __init__(self, model: Model):
        self._model = model
        self._on_entry: list[list[tuple[Any, bool]]] = []  # One record for each open `with`.

    def __enter__(self) -> Self:
        if not compiled.is_compiled(self._model):
            raise ValueError(
                f"{getattr(self._model, 'name', self._model)!r} was never compiled, so it has no "
                "compiled trainable state. Call its compile() first."
            )
        state = compiled.trainable_state(self._model)
        layers = [*state, *models.all_layers(self._model)]
        owners = [owner for layer in layers for owner in models.trainable_flags(layer)]
        self._on_entry.append([(owner, owner.trainable) for owner in owners])
        for layer in [layer for layer in state if layer.trainable != state[layer]]:
            _write([(owner, state[layer]) for owner in models.trainable_flags(layer)])
        return self

    def __exit__(self, *exc_info: object) -> None:
        _write(self._on_entry.pop())


def _write(flags: list[tuple[Any, bool]]) -> None:
    for owner, trainable in flags:
        if owner.trainable != trainable:
            models.set_own_trainable(owner, trainable)
