"""Runs, extends and patches Keras's optimizers through their private names."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled as is_deterministic

from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.optimizers import (
    held_by,
    is_legacy,
    is_multi,
    learning_rate,
    members,
    unwrapped,
)
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import backing_variable, is_variable
from orbitlite._graph.rewriting import mesh_layouts

__all__ = ["is_deterministic"]


def apply_gradients(
    optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any], deduplicate: Any = None
) -> None:
    """Runs the Keras optimizer's own update on gradients that are all-reduced and unscaled.

    `deduplicate` replaces the `tf.unique` with which tf_keras adds up the slices of repeated rows.
    """
    inner = unwrapped(optimizer)
    if is_multi(inner):  # Its own update refuses a variable without a gradient.
        for member, own in _by_member(inner, variables):
            apply_gradients(member, [gradients[i] for i in own], [variables[i] for i in own])
        count_update(inner)
        return
    pairs = list(zip(gradients, variables, strict=True))
    with contextlib.ExitStack() as stack:
        for each in (inner, *map(unwrapped, held_by(inner).values())):
            stack.enter_context(_on_this_device(each, deduplicate))
        if flavour_of(inner) is Flavour.KERAS_3:
            inner.apply_gradients(pairs)
        elif is_legacy(inner):
            _apply_summed(inner, pairs, experimental_aggregate_gradients=False)
        else:
            _apply_summed(inner, pairs, skip_gradients_aggregation=True)


@contextlib.contextmanager
def _on_this_device(inner: Any, deduplicate: Any) -> Iterator[None]:
    """Context manager in which an optimizer updates the variables as it sees them, and no more."""
    # An optimizer remembers the strategy that it was made in, but may now see one device alone.
    changes: dict[str, Any] = {"_distribution_strategy": tf.distribute.get_strategy()}
    count: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if flavour_of(inner) is Flavour.KERAS_3:
        # Keras 3 has no argument to skip its all-reduce. And it counts by reading and assigning,
        # which loses the updates of asynchronous workers.
        changes |= {"_all_reduce_sum_gradients": list, "loss_scale_factor": None}
        count = patched(inner._iterations, assign_add=inner._iterations._value.assign_add)
    elif is_legacy(inner):
        changes["_distribution_strategy"] = None
        if mesh_layouts():
            by_dense_ops = functools.partial(_apply_rows_densely, inner)
            changes["_resource_apply_sparse_duplicate_indices"] = by_dense_ops
    else:
        # Its own compiled update is cached by variable, and would serve every device from one.
        changes["jit_compile"] = False
        if deduplicate:
            changes["_deduplicate_sparse_grad"] = deduplicate
        if hasattr(inner, "_u_product_counter"):
            # Nadam counts in Python, so each replica would find it where the one before left it.
            changes["_u_product_counter"] = (
                int(inner.iterations) + 1 if tf.executing_eagerly() else 1
            )
    with count, patched(inner, **changes):
        yield


def _apply_rows_densely(
    legacy: Any, values: tf.Tensor, table: tf.Variable, ids: tf.Tensor, **state: Any
) -> tf.Operation:
    """Is a legacy optimizer's sparse update, whose ops DTensor lacks, by its dense update."""
    # These two leave unused rows as they are. The others that run on a mesh treat them as zeros.
    names = {kind.__name__ for kind in type(legacy).__mro__}
    lazy = [table] if names & {"SGD", "Nadam"} else []
    lazy += [legacy.get_slot(table, name) for name in legacy.get_slot_names() if "SGD" in names]
    kept = [(variable, variable.read_value()) for variable in lazy]
    by_row = functools.partial(
        tf.math.unsorted_segment_sum, segment_ids=ids, num_segments=table.shape[0]
    )
    gradient = mesh_layouts().like(table, by_row(values))  # Or DTensor crashes the process.
    update = legacy._resource_apply_dense(gradient, table, **state)
    is_used = tf.reshape(by_row(tf.ones_like(ids)) > 0, [-1, *[1] * (table.shape.rank - 1)])
    for variable, old in kept:
        variable.assign(tf.where(is_used, variable.read_value(), old))
    return update


def _apply_summed(inner: Any, pairs: list[tuple[Any, Any]], **no_sum: bool) -> None:
    """Applies `(gradient, variable)` pairs with the optimizer `inner`, without an all-reduce.

    `no_sum` is Keras's keyword for that. It is passed only under a strategy, since a subclass's
    `apply_gradients` may reject it.
    """
    if tf.distribute.has_strategy():
        inner.apply_gradients(pairs, **no_sum)
        return
    # A sum over one replica registers a gradient, with which TensorFlow 2.21 keeps the step's
    # graph and its variables for good.
    alone = tf.distribute.get_replica_context()
    with patched(alone, all_reduce=lambda reduce_op, value, options=None: value):
        inner.apply_gradients(pairs)


def count_update(optimizer: Any) -> None:
    """Advances the optimizer's `iterations` without an update."""
    backing_variable(unwrapped(optimizer)._iterations).assign_add(1)


def extend(optimizer: Any, variables: Sequence[Any]) -> None:
    """Creates slots for any of `variables` that has none, and leaves the other slots alone.

    An optimizer keeps each kind of slot in a list or a dict. So this builds the optimizer again,
    for the new variables alone, and prepends the old slots to each list or dict.
    """
    inner = unwrapped(optimizer)
    if is_legacy(inner):  # A legacy optimizer can grow by itself.
        inner._create_all_weights(variables)
        return
    is_keras_3 = flavour_of(inner) is Flavour.KERAS_3
    index = "_trainable_variables_indices" if is_keras_3 else "_index_dict"
    known = list(getattr(inner, index))
    if not (new := [v for v in variables if inner._var_key(v) not in known]):
        return
    before, attributes = dict(vars(inner)), vars(inner)
    attributes["built" if is_keras_3 else "_built"] = False
    inner.build(new)
    for name, old in before.items():
        if attributes[name] is old:
            continue
        if isinstance(old, list):
            attributes[name] = [*old, *attributes[name]]
        elif isinstance(old, dict):
            attributes[name] = {**old, **attributes[name]}
        else:  # Such as Nadam's running product, which all variables share.
            attributes[name] = old
    attributes[index] = {key: i for i, key in enumerate([*known, *map(inner._var_key, new)])}
    for member, own in _by_member(inner, new) if is_multi(inner) else ():
        extend(member, [new[i] for i in own])


def _by_member(multi: Any, variables: Sequence[Any]) -> Iterator[tuple[Any, list[int]]]:
    owners = [multi._var_to_optimizer_idx[multi._var_key(variable)] for variable in variables]
    for index, member in enumerate(multi.optimizers):
        if own := [i for i, owner in enumerate(owners) if owner == index]:
            yield member, own


def variables_built_for(optimizer: Any) -> list[Any]:
    """Returns the variables that Keras 3's `optimizer.apply(gradients)` updates by default."""
    return optimizer._trainable_variables


def decay_of(optimizer: Any, variable: Any, group_decay: float | None = None) -> Any:
    """Returns a variable's weight decay, or None. `group_decay` replaces the optimizer's."""
    inner = unwrapped(optimizer)
    decay = inner.weight_decay if group_decay is None else group_decay or None
    return decay if decay is not None and inner._use_weight_decay(variable) else None


def adjusting(
    inner: Any, settings: Iterable[tuple[Any, tuple[float, float | None]]], reached: set[Any]
) -> contextlib.AbstractContextManager[None]:
    """Context manager that makes optimizer `inner` use per-variable rates and weight decays.

    `settings` holds `(variable, (learning-rate scale, weight decay or None for the optimizer's))`.
    `reached` gets `(id(variable), the group's name for the setting)` as each is applied.
    """
    by_key = {inner._var_key(variable): (id(variable), *pair) for variable, pair in settings}
    decays = [name for name in vars(inner) if name in ("weight_decay", "adam_weight_decay")]  # Muon
    step, decay = inner.update_step, inner._apply_weight_decay

    def adjusted(variable: Any, setting: str) -> contextlib.AbstractContextManager[None]:
        owner, scale, group_decay = by_key[inner._var_key(variable)]
        reached.add((owner, setting))
        rate = {"_learning_rate": learning_rate(inner) * scale} if scale != 1 else {}
        decayed = {} if group_decay is None else dict.fromkeys(decays, group_decay)
        return patched(inner, **rate, **decayed)

    def update_step(gradient: Any, variable: Any, *rate: Any) -> None:
        with adjusted(variable, "learning_rate_scale"):
            if by_key[inner._var_key(variable)][1]:  # Ftrl divides by its rate.
                step(gradient, variable, *(inner.learning_rate for _ in rate))  # Keras 3 passes it.

    def apply_weight_decay(variables: Sequence[Any]) -> None:
        for variable in variables:
            with adjusted(variable, "weight_decay"):
                decay([variable])

    return patched(inner, update_step=update_step, _apply_weight_decay=apply_weight_decay)


def assignable_rate(optimizer: Any) -> Any:
    """Returns the learning rate that a callback can set, or None if it follows a schedule."""
    inner = unwrapped(optimizer)
    if is_multi(inner):
        inner = getattr(inner._optimizer_map, "default_optimizer", inner.optimizers[0])
    rate = inner._hyper.get("learning_rate") if is_legacy(inner) else inner._learning_rate
    return backing_variable(rate) if is_variable(rate) else None if callable(rate) else rate


@contextlib.contextmanager
def scaling_rate(optimizer: Any, factor: tf.Tensor) -> Iterator[None]:
    """Context manager in which the optimizer's learning rate is multiplied by `factor`."""
    inners = [*members(optimizer), *map(unwrapped, held_by(optimizer).values())]
    rates = [(rate := learning_rate(inner)) * tf.cast(factor, rate.dtype) for inner in inners]
    with contextlib.ExitStack() as stack:
        for inner, scaled in zip(inners, rates, strict=True):
            legacy = {"_decayed_lr": functools.partial(tf.cast, scaled)}
            changes = legacy if is_legacy(inner) else {"_learning_rate": scaled}
            stack.enter_context(patched(inner, **changes))
        yield


def replace_slot(optimizer: Any, slot: Any, new: tf.Variable) -> None:
    """Makes the variable `new`, which may have another dtype, one of the optimizer's slots."""
    inner = unwrapped(optimizer)
    if flavour_of(inner) is Flavour.KERAS_3:
        slot._value, slot._dtype = new, new.dtype.name
        return
    for held in (value for value in vars(inner).values() if isinstance(value, list)):
        for index in [i for i, item in enumerate(held) if item is slot]:
            held[index] = new


def updating_with(
    optimizer: Any,
    clip: Callable[[Sequence[Any]], Sequence[Any]],
    update: Callable[[Any, tf.Variable], None],
) -> contextlib.AbstractContextManager[None]:
    """Context manager that makes the optimizer run `clip` and `update` instead of its own math.

    `clip(gradients)` runs first, then `update(gradient, variable)`, which must apply weight decay.
    Keras still advances `iterations`, and applies constraints and moving averages.
    """
    return patched(
        unwrapped(optimizer),
        _clip_gradients=clip,
        _apply_weight_decay=lambda _: None,
        update_step=lambda gradient, variable, *_: update(gradient, variable),
    )
