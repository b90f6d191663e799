"""Detects the user overrides that require running a Keras model's step instead of the engine's."""

from orbitlite._base.types import CompiledModel
from orbitlite._compat import compiled, optimizers
from orbitlite._compat.detect import flavour_of, is_keras


def reason_for_own_function(model: CompiledModel, kind: str) -> str | None:
    """Describes an override like `make_train_function`, or None. `kind` is "train" or "test"."""
    for name in compiled.function_factories(model, kind):
        if not compiled.is_stock(getattr(model, name)):
            return f"the model overrides `{name}`"
    return None


def reason_for_own_step(model: CompiledModel, step: str) -> str | None:
    """Describes the customization that requires calling `model.<step>`, or returns None."""
    for name in (step, "compute_loss", "compute_metrics"):
        if not compiled.is_stock(getattr(model, name)):
            return f"the model overrides `{name}`"
    for name in compiled.GRADIENT_METHODS if step == "train_step" else ():
        kind = type(optimizers.unwrapped(model.optimizer))
        if hasattr(kind, name) and not compiled.is_stock(getattr(kind, name)):
            return f"the optimizer overrides `{name}`"
    for loss in compiled.losses_of(model):
        if (flavour := flavour_of(loss)) is None or not is_keras(loss, "losses.Loss"):
            continue
        if type(loss).__call__ is not flavour.module.losses.Loss.__call__:
            return f"the loss {type(loss).__name__} overrides `__call__`"
        if loss.reduction in (None, "none"):
            return f"the loss {type(loss).__name__} has no reduction"
    return None
