"""Reads the settings of Keras's own optimizers, and puts other arithmetic inside their update."""

# ruff: noqa: SLF001

import contextlib
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.models import outermost_layers
from orbitlite._compat.optimizers import learning_rate, members, unwrapped
from orbitlite._compat.patches import patched

_CHANGE_THE_UPDATE = ("gradient_accumulation_steps", "adaptive_epsilon")
_Adjustment = tuple[float, float | None]  # The factor of a rate, and what replaces a decay.


class Clipping(NamedTuple):
    """An optimizer's own limits, of which at most one is above 0."""

    clipnorm: float
    global_clipnorm: float
    clipvalue: float


def name_of(optimizer: Any) -> str | None:
    """Returns the name of the optimizer's class, unless it is a subclass or updates otherwise."""
    inner = unwrapped(optimizer)
    flavour, name = flavour_of(inner), type(inner).__name__
    if flavour is None or type(inner) is not getattr(flavour.module.optimizers, name, None):
        return None
    is_changed = any(getattr(inner, setting, None) for setting in _CHANGE_THE_UPDATE)
    return None if is_changed or "update_step" in vars(inner) else name


def settings_of(optimizer: Any, names: Iterable[str]) -> dict[str, Any] | None:
    """Returns those settings, or None if one is a tensor or a function in place of a number."""
    values = {name: getattr(unwrapped(optimizer), name) for name in names}
    if not all(isinstance(value, numbers.Real) for value in values.values()):
        return None
    return {name: float(value) for name, value in values.items()}


def clipping_of(optimizer: Any) -> Clipping:
    """Returns how the optimizer clips gradients by itself."""
    return Clipping(*(max(getattr(unwrapped(optimizer), n) or 0, 0) for n in Clipping._fields))


def decay_of(optimizer: Any, variable: Any, instead: float | None = None) -> Any:
    """Returns the weight decay of a variable that `updating_with` hands out, or None."""
    inner = unwrapped(optimizer)
    decay = inner.weight_decay if instead is None else instead or None
    return decay if decay is not None and inner._use_weight_decay(variable) else None


def setting_for_all(optimizer: Any) -> str | None:
    """Returns the name of a setting in use that takes all variables to be this optimizer's."""
    names = ("use_ema", "global_clipnorm")
    return next(
        (n for n in names for member in members(optimizer) if getattr(member, n, None)), None
    )


def described(description: Any, model: Any) -> Any:
    """Makes an optimizer of the model's Keras, from its class's name or its serialised form."""
    layers = outermost_layers(model)
    keras = ((flavour_of(layers[0]) if layers else None) or Flavour.KERAS_3).module
    spelt: Any = {"class_name": description} if isinstance(description, str) else dict(description)
    kind = getattr(keras.optimizers, str(spelt.get("class_name")), None)
    try:
        return kind.from_config(dict(spelt.get("config") or {}))  # type: ignore[union-attr]
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"A group's `optimizer` is {description!r}{f': {error}' if kind else ''}. Use the name "
            f"of a class in `{keras.__name__}.optimizers`, or its `class_name` and `config`."
        ) from None


def is_adjustable(optimizer: Any) -> bool:
    """Whether `adjusting` works on it, as it does on all but the legacy optimizers."""
    return hasattr(unwrapped(optimizer), "update_step")


@contextlib.contextmanager
def adjusting(optimizer: Any, settings: Iterable[tuple[Any, _Adjustment]]) -> Iterator[None]:
    """Has Keras's own update scale the rate of each variable, and replace its weight decay."""
    by_key = {unwrapped(optimizer)._var_key(variable): pair for variable, pair in settings}
    with contextlib.ExitStack() as stack:
        for member in members(optimizer):
            stack.enter_context(_adjusting(member, by_key))
        yield


def _adjusting(
    inner: Any, by_key: dict[object, _Adjustment]
) -> contextlib.AbstractContextManager[None]:
    step, decay = inner.update_step, inner._apply_weight_decay

    def adjusted(variable: Any) -> contextlib.AbstractContextManager[None]:
        scale, instead = by_key[inner._var_key(variable)]
        rate = {"_learning_rate": learning_rate(inner) * scale} if scale != 1 else {}
        return patched(inner, **rate, **({} if instead is None else {"weight_decay": instead}))

    def update_step(gradient: Any, variable: Any, *rate: Any) -> None:
        with adjusted(variable):  # Only Keras 3 passes the rate.
            step(gradient, variable, *(inner.learning_rate for _ in rate))

    def apply_weight_decay(variables: Sequence[Any]) -> None:
        for variable in variables:
            with adjusted(variable):
                decay([variable])

    return patched(inner, update_step=update_step, _apply_weight_decay=apply_weight_decay)


def squares_each_slice(optimizer: Any) -> bool:
    """Whether the square of a row that repeats is the sum of its slices' squares.

    That is so in Keras 3, unless a global clip has made the gradient dense. tf_keras always takes
    the square of their sum.
    """
    return flavour_of(optimizer) is Flavour.KERAS_3 and not clipping_of(optimizer).global_clipnorm


def updating_with(
    optimizer: Any,
    clip: Callable[[Sequence[Any]], Sequence[Any]],
    update: Callable[[Any, tf.Variable], None],
) -> contextlib.AbstractContextManager[None]:
    """Has the optimizer call `clip(gradients)`, and then `update(gradient, variable)` for each.

    Weight decay is left to `update`. Counting, constraints and moving averages stay Keras's own.
    """
    inner = unwrapped(optimizer)
    changes: dict[str, Any] = {
        "_clip_gradients": clip,
        "_apply_weight_decay": lambda _: None,
        "update_step": lambda gradient, variable, *_: update(gradient, variable),
    }
    if flavour_of(inner) is Flavour.TF_KERAS:
        changes["_deduplicate_sparse_grad"] = list
    return patched(inner, **changes)
