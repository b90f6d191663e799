"""Which layers `model.fit` trains when `trainable` was set after `compile`.

Either Keras reads the flags when it traces the first step after `compile`, and keeps that trace.
But tf_keras first puts them back as they were at `compile`, so there only a callback's change
counts. The flags that count end up in the model's record of its compiled state. A change that would
leave nothing to train never counts.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from orbitlite._compat import models
from orbitlite._compat.detect import Flavour, flavour_of

# For each model that orbitlite has trained, an object that its next `compile` replaces.
_trained: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def changed_since_compile(model: Any) -> list[Any]:
    """Returns the layers that have been frozen or unfrozen since."""
    flags = model._compiled_trainable_state
    return [layer for layer, trainable in flags.items() if layer.trainable != trainable]


def flags_of(model: Any) -> dict[Any, bool]:
    """Returns each layer's `trainable`."""
    return {layer: layer.trainable for layer in models.all_layers(model)}


def count_as_compiled(model: Any) -> None:
    """Has the model count as compiled with the layers that are trainable now."""
    vars(model)["_compiled_trainable_state"] = flags_of(model)


def is_settled(model: Any) -> bool:
    """Whether the model has trained since `compile`, so that Keras would not trace it again."""
    is_ours = model in _trained and _trained[model]() is _made_by_compile(model)
    return is_ours or model.train_function is not None


def settle(model: Any) -> None:
    """Notes that the model has begun to train, with the flags that count as compiled."""
    _trained[model] = weakref.ref(_made_by_compile(model))


def late_changes(model: Any) -> list[Any]:
    """Returns the layers whose new flags Keras 3 would read in a new trace."""
    is_keras_3 = flavour_of(model) is Flavour.KERAS_3
    return _unless_all_frozen(model, changed_since_compile(model)) if is_keras_3 else []


def count_changes_by_callbacks(model: Any, before: Mapping[Any, bool]) -> None:
    """Has the flags count that differ from those `before` the callbacks began."""
    changed = [x for x in changed_since_compile(model) if x.trainable != before.get(x)]
    if changed := _unless_all_frozen(model, changed):
        flags = {layer: layer.trainable for layer in changed}
        vars(model)["_compiled_trainable_state"] = {**model._compiled_trainable_state, **flags}


def keeping_compiled_state() -> dict[str, Callable[[], None]]:
    """Returns the methods to lend a model so that Keras 3's `evaluate` leaves that record alone."""
    return {"_warn_if_trainable_state_changed": lambda: None}


def _unless_all_frozen(model: Any, changed: list[Any]) -> list[Any]:
    """A GAN's discriminator is frozen after its `compile`, for the sake of the model around it."""
    if not changed or not model.trainable:
        return []
    return changed if not models.is_built(model) or model.trainable_weights else []


def _made_by_compile(model: Any) -> Any:
    return model._loss_tracker if flavour_of(model) is Flavour.KERAS_3 else model.compiled_loss
