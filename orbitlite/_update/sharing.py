"""The sharded optimizer: a replica holds a share of each slot, and updates that share of a weight.

All replicas get the whole gradient, so every clip and the guard work as ever. After the update
they exchange their shares of the new weights.
"""

from collections.abc import Sequence

import tensorflow as tf

from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers
from orbitlite._compat.variables import backing_variable, stored_variable
from orbitlite._placement.placement import Placement
from orbitlite._placement.shares import Share
from orbitlite._update.gradients import Gradient, Replacement
from orbitlite._update.rows import write_rows
from orbitlite._update.rules import UpdateRule, fused


def check(optimizer: Optimizer, placement: Placement) -> None:
    """Raises ValueError unless the optimizer can be sharded there."""
    inner, place = optimizers.unwrapped(optimizer), type(placement.strategy).__name__
    if not placement.can_share:
        reason = f"a {place} cannot split slots. Use a mirrored strategy or a mesh"
    elif placement.num_replicas == 1 or not placement.has_whole_variables:
        return
    elif not fused.Rule.serves(optimizer, placement):
        reason = (
            f"this {type(inner).__name__} runs Keras's own update, which needs whole slots. Use "
            "Keras's SGD, Adagrad, Adam, AdamW, RMSprop or Lion itself, with numbers as settings"
        )
    elif inner.use_ema:
        reason = "the optimizer's `use_ema` needs whole weights. Use the option `ema_decay`"
    else:
        return
    raise ValueError(f"`shard_optimizer` is True, but {reason}, or use False.")


def laid_out(
    placement: Placement, grads: Sequence[Gradient], variables: Sequence[Variable]
) -> list[Gradient]:
    """Returns the gradients in the layout of the slots, where layouts exist. Traced."""
    pairs = zip(grads, map(stored_variable, variables), strict=True)
    return [
        g if g is None or isinstance(g, Replacement) else placement.for_shares(g, weight)
        for g, weight in pairs
    ]


def exchange(
    placement: Placement, rule: UpdateRule, pairs: Sequence[tuple[Gradient, Variable]]
) -> None:
    """Completes each weight of which `rule` has updated a share. Traced, on every replica."""
    if placement.num_replicas == 1 or not isinstance(rule, fused.Rule):
        return
    used = [(gradient, backing_variable(v)) for gradient, v in pairs if gradient is not None]
    shares = rule.shares([weight for _, weight in used], placement.own_copy)
    whole: list[tuple[tf.Variable, Share]] = []
    for (gradient, weight), share in zip(used, shares, strict=True):
        if share is None:
            continue
        copy = placement.own_copy(stored_variable(weight))
        if isinstance(gradient, tf.IndexedSlices) and not share.axis and rule.is_row_wise(weight):
            _exchange_rows(placement, copy, share, tf.unique(gradient.indices).y)
        else:
            whole.append((copy, share))
    stacks = placement.all_stack([share.cut(copy.read_value()) for copy, share in whole])
    for (copy, share), parts in zip(whole, stacks, strict=True):
        copy.assign(share.joined(parts), read_value=False)


def _exchange_rows(placement: Placement, table: tf.Variable, share: Share, rows: tf.Tensor) -> None:
    """Only the rows of the batch travel, each from the first replica whose share has it."""
    own = rows[rows // share.size == tf.cast(placement.replica_id(), rows.dtype)]
    changed = placement.all_sum(tf.IndexedSlices(tf.gather(table.read_value(), own), own))
    write_rows(table, changed.indices, changed.values)
