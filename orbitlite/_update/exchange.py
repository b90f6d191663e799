"""What replicas send each other for an update: gradients before it, and perhaps weights after it.

`Exchange` all-reduces dense gradients and gathers the rows of sparse ones. `ShardedExchange` adds
optimizer state sharding, which no other module of this package needs to know about.
"""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers, tf_private
from orbitlite._compat.variables import backing_variable, stored_variable, variables_of
from orbitlite._placement.placement import Placement
from orbitlite._update import gradients, lookups
from orbitlite._update.gradients import DENSE, REPLACEMENT, SPARSE, Gradient, GradientSums, of_kind
from orbitlite._update.options import UpdateOptions
from orbitlite._update.precision import widened
from orbitlite._update.rows import write_rows
from orbitlite._update.rules import rule_class_for
from orbitlite._update.rules.base import Extent, UpdateRule
from orbitlite._variables.split import Share, share_of


class Exchange:
    """Sums gradients over replicas, so that each applies the same update to its own weights."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    # On the host.

    def check(self, optimizer: Optimizer) -> None:
        """Hook that raises ValueError for an unsupported optimizer. By default all are accepted."""

    def place_slot(self, slot: tf.Variable) -> None:
        """Hook to shard a slot or a moving average over replicas. By default it stays whole."""

    # Traced, on every replica.

    def reduce(
        self, sums: GradientSums, num_examples: tf.Tensor, variables: Sequence[Variable]
    ) -> tuple[GradientSums, tf.Tensor]:
        """Returns `sums` (the loss and gradients) and `num_examples`, summed over all replicas."""
        grads = sums.gradients
        sparse = {i: self._gather_rows(g) for i, g in of_kind(SPARSE, grads).items()}
        sparse = {i: lookups.merged(slices, variables[i]) for i, slices in sparse.items()}
        # Each replica fills a row of its own, so the one all-reduce also gathers the replacements.
        stacks = {i: self._in_own_row(g.value) for i, g in of_kind(REPLACEMENT, grads).items()}
        loss, divisor, dense, num_examples, stacks = self.placement.all_sum(
            (sums.loss, sums.divisor, of_kind(DENSE, grads), num_examples, stacks)
        )
        largest = {i: gradients.Replacement(tf.reduce_max(s, axis=0)) for i, s in stacks.items()}
        reduced = dense | sparse | largest
        return GradientSums(loss, divisor, [*map(reduced.get, range(len(grads)))]), num_examples

    def global_norm(self, reduced: Sequence[Gradient]) -> tf.Tensor:
        """Returns the norm of the whole gradient, given the gradients that `reduce` returned."""
        return gradients.global_norm(reduced)

    def extent_of(self, slots: Iterable[tf.Variable]) -> Extent:
        """Returns the slice of a weight that this replica updates, given the weight's `slots`."""
        return Extent()

    def sync_weights(
        self, rule: UpdateRule, reduced: Sequence[Gradient], variables: Sequence[Variable]
    ) -> None:
        """Hook after a sharded update: all-gathers each replica's new slice of `variables`."""

    def _gather_rows(self, slices: tf.IndexedSlices) -> tf.IndexedSlices:
        gather = self.placement.all_gather
        if self.placement.num_replicas == 1:
            return slices
        if tf_private.is_in_xla():  # All have as many. Those of no example have a negative index.
            return tf.IndexedSlices(gather(slices.values), gather(slices.indices))
        # Each adds a row to be dropped again: a gather of no rows crashes the worker's process.
        values = gather(tf.pad(slices.values, [[0, 1]] + [[0, 0]] * (slices.values.shape.rank - 1)))
        indices = gather(tf.pad(slices.indices, [[0, 1]], constant_values=-1))
        return tf.IndexedSlices(values[indices >= 0], indices[indices >= 0])

    def _in_own_row(self, value: tf.Tensor) -> tf.Tensor:
        if (count := self.placement.num_replicas) == 1:
            return tf.expand_dims(value, 0)
        ids = tf.reshape(tf.range(count), [count, *[1] * value.shape.rank])
        return tf.where(ids == self.placement.replica_id(), value, tf.zeros_like(value))


class ShardedExchange(Exchange):
    """The sharded optimizer: a replica holds part of each slot, and updates that part of a weight.

    All replicas still get the whole gradient, so clipping and the finite check do not change. After
    the update they all-gather the new weights. On a mesh, DTensor does that gather by itself.
    """

    def check(self, optimizer: Optimizer) -> None:
        inner, placement = optimizers.unwrapped(optimizer), self.placement
        if not placement.can_share:
            strategy = type(placement.strategy).__name__
            reason = f"a {strategy} cannot split slots. Use a mirrored strategy or a mesh"
        elif placement.num_replicas == 1:
            return
        elif not rule_class_for(optimizer, placement).supports_extents:
            reason = (
                f"this {type(inner).__name__} runs Keras's own update, which needs whole slots. "
                "Use Keras's SGD, Adagrad, Adam, AdamW, RMSprop or Lion itself, with numbers as "
                "settings"
            )
        elif inner.use_ema:
            reason = "the optimizer's `use_ema` needs whole weights. Use the option `ema_decay`"
        else:
            return
        raise ValueError(f"`shard_optimizer` is True, but {reason}, or use False.")

    def place_slot(self, slot: tf.Variable) -> None:
        self.placement.shard_variable(slot)

    def reduce(
        self, sums: GradientSums, num_examples: tf.Tensor, variables: Sequence[Variable]
    ) -> tuple[GradientSums, tf.Tensor]:
        sums, num_examples = super().reduce(sums, num_examples, variables)
        for i, gradient in of_kind(DENSE, sums.gradients).items():
            sums.gradients[i] = self.placement.for_shares(gradient, stored_variable(variables[i]))
        return sums, num_examples

    def extent_of(self, slots: Iterable[tf.Variable]) -> Extent:
        share = _first_share(slots)
        return Extent(share.axis, share.start, share.start + share.size) if share else Extent()

    def sync_weights(
        self, rule: UpdateRule, reduced: Sequence[Gradient], variables: Sequence[Variable]
    ) -> None:
        placement, weights = self.placement, [backing_variable(v) for v in variables]
        if placement.num_replicas == 1:
            return
        slots, sparse = rule.slots_of(weights), of_kind(SPARSE, reduced)
        whole: list[tuple[tf.Variable, Share]] = []
        for i, weight in enumerate(weights):
            share = _first_share(map(placement.own_copy, slots[id(weight)].values()))
            if reduced[i] is None or share is None:
                continue
            copy = placement.own_copy(stored_variable(weight))
            if i in sparse and not share.axis and rule.is_row_wise(weight):
                self._sync_rows(copy, share, tf.unique(sparse[i].indices).y)
            else:
                whole.append((copy, share))
        # The collectives of GPUs have no bfloat16.
        stacks = placement.all_stack([widened(share.cut(v.read_value())) for v, share in whole])
        for (copy, share), parts in zip(whole, stacks, strict=True):
            copy.assign(share.joined(tf.cast(parts, copy.dtype)), read_value=False)

    def _sync_rows(self, table: tf.Variable, share: Share, rows: tf.Tensor) -> None:
        """All-gathers the updated `rows` of an embedding `table`, each from its owning replica."""
        own = rows[rows // share.size == tf.cast(self.placement.replica_id(), rows.dtype)]
        values = widened(tf.gather(table.read_value(), own))
        changed = self._gather_rows(tf.IndexedSlices(values, own))
        write_rows(table, changed.indices, changed.values)


def exchange_for(
    placement: Placement, options: UpdateOptions, used: Iterable[Optimizer] = ()
) -> Exchange:
    """Returns a `ShardedExchange` if `shard_optimizer` is set or `used` optimizers are sharded."""
    # An earlier run may have split the slots, and they stay so.
    copies = (placement.copies(stored_variable(v))[0] for one in used for v in variables_of(one))
    is_sharded = options.shard_optimizer or _first_share(copies)
    return ShardedExchange(placement) if is_sharded else Exchange(placement)


def _first_share(copies: Iterable[tf.Variable]) -> Share | None:
    return next(filter(None, map(share_of, copies)), None)
