"""Reads and builds the optimizers of Keras 3, tf_keras and tf_keras's legacy package."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import backing_variable, is_variable, scales_loss

_MAX_NESTING = 3  # Of the containers in which a wrapper may keep an optimizer.


class ScaleState(NamedTuple):
    """An optimizer's loss scale. If dynamic, it doubles after `growth_steps` finite steps."""

    scale: Any
    good_steps: tf.Variable | None = None
    growth_steps: int = 0


def is_optimizer(value: object) -> bool:
    return flavour_of(value) is not None and hasattr(type(value), "apply_gradients")


def unwrapped(optimizer: Any) -> Any:
    """Returns the optimizer inside a LossScaleOptimizer, and any other as it is."""
    return optimizer.inner_optimizer if scales_loss(optimizer) else optimizer


def members(optimizer: Any) -> list[Any]:
    """Returns the optimizers inside a MultiOptimizer, or else the one unwrapped optimizer."""
    inner = unwrapped(optimizer)
    return list(inner.optimizers) if is_multi(inner) else [inner]


def held_by(optimizer: Any) -> dict[str, Any]:
    """Returns the optimizers that a wrapper of the user's or of a library holds, at any depth.

    They are named `held_0`, `held_1` and so on. Keras's own wrappers list none: see `members`.
    """
    found: dict[int, Any] = {}
    seen = set(map(id, [optimizer, unwrapped(optimizer), *members(optimizer)]))
    unseen = [(value, 0) for member in members(optimizer) for value in vars(member).values()]
    for value, depth in unseen:
        if isinstance(value, list | tuple | dict) and depth < _MAX_NESTING:
            items = value.values() if isinstance(value, dict) else value
            unseen += [(x, depth + 1) for x in items if not isinstance(x, tf.Variable | int)]
        elif id(value) not in seen and is_optimizer(value):
            found[id(value)] = value
            seen |= set(map(id, [value, unwrapped(value), *members(value)]))
            unseen += [(x, 0) for member in members(value) for x in vars(member).values()]
    return {f"held_{index}": held for index, held in enumerate(found.values())}


def has_slots(optimizer: Any) -> bool:
    """Whether `optimizer` is built, or is a legacy wrapper that has made slots of its own."""
    inner = unwrapped(optimizer)
    return is_built(optimizer) or bool(vars(inner).get("_slots"))


def recording_updates(
    optimizer: Any, record: Callable[[list[Any]], object]
) -> contextlib.AbstractContextManager[None]:
    """Context manager in which the optimizer passes the variables to `record`, and updates none."""
    if flavour_of(optimizer) is Flavour.KERAS_3:
        return patched(optimizer, apply=lambda _, variables=None: record([*(variables or ())]))
    return patched(optimizer, apply_gradients=lambda pairs, *_, **__: record([v for _, v in pairs]))


def is_multi(inner: Any) -> bool:
    return hasattr(inner, "_optimizer_map")


def is_built(optimizer: Any) -> bool:
    if flavour_of(optimizer) is Flavour.KERAS_3:
        return optimizer.built
    inner = unwrapped(optimizer)
    return inner._hypers_created if is_legacy(inner) else getattr(inner, "_built", False)


def built_for(optimizer: Any, variables: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the `variables` that a built optimizer trains, in its own order."""
    inner, keys = unwrapped(optimizer), {id(backing_variable(v)): k for k, v in variables.items()}
    owners = _owners(inner, [backing_variable(variable) for variable in variables.values()])
    found = [keys[id(owner)] for owner in owners if owner is not None]
    # A legacy one without slots has nothing to tell by, and needs nothing in particular.
    return found or (list(variables) if is_legacy(inner) else [])


def _owners(inner: Any, weights: Sequence[tf.Variable]) -> list[tf.Variable | None]:
    """Returns the variables that optimizer `inner` trains, with None for any not in `weights`."""
    if flavour_of(inner) is Flavour.KERAS_3:
        known = {id(weight): weight for weight in weights}
        return [known.get(id(backing_variable(v))) for v in inner._trainable_variables]
    known = {weight._unique_id: weight for weight in weights}
    return [known.get(key) for key in (inner._slots if is_legacy(inner) else inner._index_dict)]


def slots_of(optimizer: Any, weights: Sequence[tf.Variable]) -> Iterator[tuple[Any, str, Any]]:
    """Yields `(weight, slot name, slot variable)` for each optimizer slot of the `weights`."""
    for inner in filter(is_built, members(optimizer)):
        owners = _owners(inner, weights)
        if is_legacy(inner):
            kinds = {k: [s.get(k) for s in inner._slots.values()] for k in inner._slot_names}
        else:  # Each kind is a list in the order of the weights.
            others = ("_variables", "_trainable_variables", "_self_tracked_trackables")
            kinds = {name: value for name, value in vars(inner).items() if name not in others}
        for kind, slots in kinds.items():
            if isinstance(slots, list) and len(slots) == len(owners):
                for owner, slot in zip(owners, slots, strict=True):
                    if owner is not None and is_variable(slot):
                        yield owner, kind.strip("_"), slot


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Creates the optimizer's slots for `variables`, unless it has them."""
    if flavour_of(optimizer) is Flavour.KERAS_3:
        if not optimizer.built:
            optimizer.build(list(variables))
        return
    inner = unwrapped(optimizer)
    if is_legacy(inner):
        inner._create_all_weights(variables)
    else:
        inner.build(list(variables))


@contextlib.contextmanager
def making_slots(
    optimizer: Any,
    context_for: Callable[[tf.Variable], contextlib.AbstractContextManager[Any]],
    then: Callable[[tf.Variable, Any], None] = lambda weight, slot: None,  # Gets each new slot.
) -> Iterator[None]:
    """Context manager that makes the optimizer create each slot inside `context_for(weight)`."""
    inner = unwrapped(optimizer)
    name = "add_slot" if is_legacy(inner) else "add_variable_from_reference"
    watched: set[int] = set()

    def make_in_context(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        weight = backing_variable(next(filter(is_variable, (*args, *kwargs.values()))))
        with context_for(weight):
            slot = make(*args, **kwargs)
        then(weight, slot)
        return slot

    def watch(member: Any) -> Any:
        if is_optimizer(member) and id(member) not in watched:
            watched.add(id(member))
            make = functools.partial(make_in_context, getattr(member, name))
            stack.enter_context(patched(member, **{name: make}))
        return member

    with contextlib.ExitStack() as stack:
        for member in members(inner):
            watch(member)
        if is_multi(inner):  # A function may bring up further members while it is built.
            choose = inner._optimizer_map
            stack.enter_context(patched(inner, _optimizer_map=lambda v: watch(choose(v))))
        yield


def scale_state(optimizer: Any) -> ScaleState | None:
    """Returns a built optimizer's loss scale, or None. A dynamic one is its live variable."""
    is_wrapper = unwrapped(optimizer) is not optimizer
    if flavour_of(optimizer) is Flavour.KERAS_3:
        if not is_wrapper:
            factor = optimizer.loss_scale_factor
            return None if factor is None else ScaleState(float(factor))
        scale, good_steps = map(backing_variable, (optimizer.dynamic_scale, optimizer.step_counter))
        return ScaleState(scale, good_steps, optimizer.dynamic_growth_steps)
    if not is_wrapper:
        return None
    if not optimizer.dynamic:
        return ScaleState(float(optimizer.initial_scale))
    scale = optimizer._loss_scale.current_loss_scale
    return ScaleState(scale, optimizer.dynamic_counter, optimizer.dynamic_growth_steps)


def learning_rate(optimizer: Any) -> tf.Tensor:
    """Returns the learning rate of the optimizer's next update, or NaN if it has none.

    A MultiOptimizer gives the rate of its default optimizer, or else of its first.
    """
    inner = unwrapped(optimizer)
    if is_multi(inner):
        inner = getattr(inner._optimizer_map, "default_optimizer", inner.optimizers[0])
    if is_legacy(inner):
        rate = inner._decayed_lr(tf.float32) if "learning_rate" in inner._hyper else None
    elif flavour_of(inner) is Flavour.KERAS_3:
        rate = inner.learning_rate
    else:  # For a schedule, the public attribute holds the rate of the previous update.
        rate = inner._learning_rate
        rate = rate(inner.iterations) if callable(rate) else rate
    return tf.convert_to_tensor(float("nan") if rate is None else rate)


def is_legacy(optimizer: Any) -> bool:
    """Whether an unwrapped optimizer is from `tf_keras.optimizers.legacy`."""
    return hasattr(optimizer, "_create_all_weights")
