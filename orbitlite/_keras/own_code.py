"""Detects the user overrides that require running a Keras model's step instead of the engine's."""

from orbitlite._base.types import CompiledModel, Nest
from orbitlite._compat import compiled, optimizers
from orbitlite._compat.detect import is_keras


def reason_for_own_function(model: CompiledModel, kind: str) -> str | None:
    """Describes an override like `make_train_function`, or None. `kind` is "train" or "test"."""
    for name in compiled.function_factories(model, kind):
        if not compiled.is_stock(getattr(model, name)):
            return f"the model overrides `{name}`"
    return None


def reason_for_own_step(model: CompiledModel, step: str) -> str | None:
    """Describes the customization that `CompiledObjective` cannot run, or returns None."""
    return reason_in_step(model, step) or _reason_in_loss(model)


def has_only_own_loss(model: CompiledModel, step: str) -> bool:
    """Whether `model.<step>` is Keras's, but the model computes its loss or metrics by itself."""
    return not reason_in_step(model, step) and bool(_reason_in_loss(model))


def reason_in_step(model: CompiledModel, step: str) -> str | None:
    """Describes what makes `model.<step>` itself necessary, whatever its loss, or returns None."""
    if not compiled.is_stock(getattr(model, step)):
        return f"the model overrides `{step}`"
    for name in compiled.GRADIENT_METHODS if step == "train_step" else ():
        kind = type(optimizers.unwrapped(model.optimizer))
        if hasattr(kind, name) and not compiled.is_stock(getattr(kind, name)):
            return f"the optimizer overrides `{name}`"
    for loss in _loss_objects(model):
        if loss.reduction in (None, "none"):
            return f"the loss {type(loss).__name__} has no reduction"
    return None


def _reason_in_loss(model: CompiledModel) -> str | None:
    for name in ("compute_loss", "compute_metrics"):
        if not compiled.is_stock(getattr(model, name)):
            return f"the model overrides `{name}`"
    for loss in _loss_objects(model):
        if not compiled.is_stock(type(loss).__call__):
            return f"the loss {type(loss).__name__} overrides `__call__`"
    return None


def _loss_objects(model: CompiledModel) -> list[Nest]:
    return [loss for loss in compiled.losses_of(model) if is_keras(loss, "losses.Loss")]
