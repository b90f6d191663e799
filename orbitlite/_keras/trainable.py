"""Mimics which layers `model.fit` trains when `layer.trainable` is set after `compile`.

Both Kerases read the flags once, when tracing the first step after `compile`. tf_keras first resets
them to their values at `compile`, so only a callback's change takes effect. Effective changes go
into the model's `_compiled_trainable_state`. A change that would freeze every weight is ignored.
"""

import weakref
from collections.abc import Mapping
from typing import Any

from absl import logging

from orbitlite._compat import compiled, models
from orbitlite._compat.detect import Flavour, flavour_of

# For each model that orbitlite has trained, its loss tracker, which `compile` replaces.
_trained: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def changed_since_compile(model: Any) -> list[Any]:
    flags = compiled.trainable_state(model)
    return [layer for layer, trainable in flags.items() if layer.trainable != trainable]


def flags_of(model: Any) -> dict[Any, bool]:
    return {layer: layer.trainable for layer in models.all_layers(model)}


def count_as_compiled(model: Any) -> None:
    compiled.set_trainable_state(model, flags_of(model))


def is_settled(model: Any) -> bool:
    """Whether the model has trained since `compile`, so that Keras would not trace it again."""
    is_ours = model in _trained and _trained[model]() is compiled.loss_tracker(model)
    return is_ours or model.train_function is not None


def settle(model: Any) -> None:
    """Marks the model as trained, so `trainable` changes are ignored until the next `compile`."""
    _trained[model] = weakref.ref(compiled.loss_tracker(model))


def count_late_changes(model: Any) -> None:
    """On Keras 3, lets `trainable` flags set after `compile` take effect, or warns if too late."""
    if flavour_of(model) is Flavour.TF_KERAS:
        return
    late = _unless_all_frozen(model, changed_since_compile(model))
    if late and (model.run_eagerly or not is_settled(model)):
        count_as_compiled(model)
    elif late:
        logging.warning(
            "`trainable` of %s was set after the model had trained. As in `model.fit`, it counts "
            "only after you call `compile` again.",
            ", ".join(layer.name for layer in late[:3]) + (" and others" if late[3:] else ""),
        )


def count_changes_by_callbacks(model: Any, before: Mapping[Any, bool]) -> None:
    """Lets the `trainable` flags that callbacks changed from `before` take effect in training."""
    changed = [x for x in changed_since_compile(model) if x.trainable != before.get(x)]
    if changed := _unless_all_frozen(model, changed):
        flags = {layer: layer.trainable for layer in changed}
        compiled.set_trainable_state(model, {**compiled.trainable_state(model), **flags})


def _unless_all_frozen(model: Any, changed: list[Any]) -> list[Any]:
    """Returns the `changed` layers, or [] if the whole model is frozen, as a GAN's critic is."""
    if not changed or not model.trainable:
        return []
    return changed if not models.is_built(model) or model.trainable_weights else []
