"""One backward pass for each batch of a step, however many terms its loss has.

A term is a sum, to be divided by a count over all batches and replicas. Terms that share their
count are added, and divided at the very end. Otherwise the counts are needed before the backward
pass, so they are computed first, by only the forward ops that they depend on.
They come first too where a gradient is not linear in the one that reaches it: float8 layers round
it, and a custom gradient may clip it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest, Variable
from orbitlite._compat import tf_private
from orbitlite._compat.variables import backing_variable
from orbitlite._engine import tracing
from orbitlite._engine.coupling.empty_shards import EmptyShards
from orbitlite._engine.objective.layer_seeds import LayerSeeds
from orbitlite._engine.objective.losses import Term, divided
from orbitlite._graph import graphs, rewriting
from orbitlite._input.shards import Shard
from orbitlite._input.windows import Window
from orbitlite._placement import gathering
from orbitlite._update import gradients
from orbitlite._update.gradients import GradientSums
from orbitlite._update.updater import Updater

Measure: TypeAlias = Callable[[Shard], Sequence[Term]]  # A forward pass, to the loss's terms.
SeedTable: TypeAlias = tf.Tensor | None  # The random layers' seeds for one batch.

_COUNTS = tf.TensorSpec([None], tf.float32)


@dataclasses.dataclass
class Backward:
    """Computes one replica's loss and gradients over the batches of a step, while it is traced.

    Attributes:
        updater: Supplies the placement and any loss scale. The gradients come back unscaled.
        statistics: Has the BatchNorm variables that the forward pass may write.
        jit_compile: Whether XLA compiles the forward and backward pass of a batch.
        has_custom_gradient: Whether the user's code defines a gradient. A trace may show that too.
        has_collective: Whether `measure` is known to run one, which saves a trace.
        may_be_constant: Whether it is no error if `measure` depends on none of `variables`.
    """

    measure: Measure
    variables: Sequence[Variable]
    updater: Updater
    seeds: LayerSeeds
    statistics: tracing.StatisticsRollback
    jit_compile: bool
    has_custom_gradient: bool = False
    empty_shards: EmptyShards = dataclasses.field(default_factory=EmptyShards)
    has_collective: bool = False
    may_be_constant: bool = False

    def __post_init__(self) -> None:
        self.placement = self.updater.placement
        self._seeded_measure = self.seeds.repeatable(self.measure)
        self._weights = [backing_variable(variable) for variable in self.variables]
        self._function = graph_function(self._on_shard, jit_compile=self.jit_compile)

    def on_window(
        self, window: Window, seed_table: Callable[[int | tf.Tensor], SeedTable]
    ) -> GradientSums:
        """Sums this replica's loss and gradients over `window`. `seed_table(i)` seeds batch `i`."""
        first = window.shard(0), seed_table(0)
        if window.size == self.placement.num_replicas == 1:
            run = self.on_whole_batch
            return (graph_function(run, jit_compile=True) if self.jit_compile else run)(*first)
        is_padded, traced = self.placement.static_shapes, None
        if is_padded or not self.has_collective:
            traced = tracing.unless_collective(lambda: self._traced(*first))
        has_collective = traced is not None and graphs.has_collective(traced.graph)
        if traced is None or not _can_count_first(traced) or (has_collective and not is_padded):
            return self._unrolled([(window.shard(i), seed_table(i)) for i in range(window.size)])

        def over_shards(function: Callable[..., Nest], like: Nest, *args: tf.Tensor) -> Nest:
            def at(index: int | tf.Tensor) -> Nest:
                shard, table = window.shard(index), seed_table(index)
                if has_collective:
                    with self.statistics.if_empty(shard):
                        return tracing.call_even_if_empty(
                            lambda s: function(s, table, *args), shard
                        )
                return tracing.unless_empty(shard, lambda: function(shard, table, *args))

            return sum_over_window(at, like, window)

        def sums_of(shard: Shard, table: SeedTable, counts: tf.Tensor) -> GradientSums:
            return self._traced(shard, table)(shard, table, counts)[0]

        (like, own_counts), counts = traced.structured_outputs, tf.ones([1])
        if own_counts is not None:
            count = graph_function(self._count, jit_compile=self.jit_compile)
            counts = self.placement.all_sum(over_shards(count, own_counts))
        return over_shards(sums_of, like, counts)

    def on_whole_batch(self, shard: Shard, table: SeedTable) -> GradientSums:
        """Returns the loss and gradients of a step that has only one batch and one replica."""
        tape, terms = self._forward(shard, table)
        return self._backward(tape, terms, [term.divisor for term in terms])

    def _on_shard(
        self, shard: Shard, table: SeedTable, counts: tf.Tensor
    ) -> tuple[GradientSums, tf.Tensor | None]:
        """Returns one shard's summed loss and gradients, and its loss terms' local divisors.

        `counts` holds the terms' global divisors. If dividing the loss by them can wait until
        after the all-reduce, `counts` is ignored and the second result is None.
        """
        tape, terms = self._forward(shard, table)
        if self._divides_last(terms):
            return self._backward(tape, terms, None), None
        return self._backward(tape, terms, _divisors(terms, counts)), _counts_of(terms)

    def _divides_last(self, terms: Sequence[Term]) -> bool:
        share_a_count = len(terms) == 1 or all(t.by_rows for t in terms)
        has_float8 = any(map(gradients.is_replaced, self.variables))
        is_linear = not (self.has_custom_gradient or has_float8)
        return (share_a_count and is_linear) or all(t.divisor is None for t in terms)

    def _traced(self, shard: Shard, table: SeedTable) -> tf.types.experimental.ConcreteFunction:
        return self._function.get_concrete_function(shard, table, _COUNTS)

    def _count(self, shard: Shard, table: SeedTable) -> tf.Tensor:
        traced = self._traced(shard, table)
        return graphs.only(traced.structured_outputs[1], traced, (shard, table, tf.ones([1])))

    def _unrolled(self, batches: Sequence[tuple[Shard, SeedTable]]) -> GradientSums:
        """Sums the loss and gradients over `batches`, without a `tf.while_loop`.

        If the loss terms must be divided before the backward pass, all forward passes run first,
        and their tapes are kept until the divisors have been all-reduced.
        """
        if tf.executing_eagerly() and self.placement.num_replicas == 1:  # Nothing waits for them.
            batches = [each for each in batches if each[0].rows] or batches
        totals: list[GradientSums] = []
        waiting = []
        for shard, table in batches:
            with after(totals), self.statistics.if_empty(shard), self.unpadded(shard) as given:
                tape, terms = self._forward(given, table)
            if self._divides_last(terms):
                sums = self._backward(tape, terms, None)
                totals = [gradients.add(*totals, tracing.zero_if_empty(shard, sums))]
            else:
                waiting.append((shard, tape, terms))
        if waiting:
            own = [tracing.zero_if_empty(shard, _counts_of(terms)) for shard, _, terms in waiting]
            counts = self.placement.all_sum(tf.add_n(own))
        for shard, tape, terms in waiting:
            sums = self._backward(tape, terms, _divisors(terms, counts))
            totals = [gradients.add(*totals, tracing.zero_if_empty(shard, sums))]
        return totals[0]

    def unpadded(self, shard: Shard) -> contextlib.AbstractContextManager[Shard]:
        """Context manager that yields what the model gets of `shard` outside a graph's branch."""
        if self.placement.static_shapes:
            return contextlib.nullcontext(shard)
        return self.empty_shards.filling(shard)

    def _forward(self, shard: Shard, table: SeedTable) -> tuple[tf.GradientTape, Sequence[Term]]:
        with (
            rewriting.scope(),
            tf_private.finding_custom_gradients() as custom_gradients,
            gathering.is_called.set_to(False),
            tf.GradientTape(watch_accessed_variables=False) as tape,
        ):
            tape.watch(self._weights)
            terms = self._seeded_measure(shard, table)
            self.has_collective |= gathering.is_called.value and self.placement.num_replicas > 1
        self.has_custom_gradient |= bool(custom_gradients)
        return tape, terms

    def _backward(
        self,
        tape: tf.GradientTape,
        terms: Sequence[Term],
        divisors: Sequence[tf.Tensor | None] | None,
    ) -> GradientSums:
        """Differentiates the sum of `term / divisor`. With `divisors` None, the Updater divides."""
        later = terms[0].divisor if divisors is None else None
        pairs = list(zip(terms, divisors or [None] * len(terms), strict=True))
        # The scale applies to the mean, so that what overflows does not depend on the batch size.
        scale = None if (value := self.updater.loss_scale()) is None else divided(value, later)
        top = tf.constant(1.0) if scale is None else scale
        factors = [divided(tf.cast(top, term.total.dtype), divisor) for term, divisor in pairs]
        targets = [term.total for term in terms]
        with rewriting.scope():
            if self.has_collective and len(terms) > 1:
                # A tape takes several targets in any order, and replicas must gather in one.
                with tape:
                    products = zip(targets, factors, strict=True)
                    targets = [tf.add_n([tf.cast(t * f, tf.float32) for t, f in products])]
                factors = [tf.constant(1.0)]
            found = tape.gradient(targets, self._weights, factors)
            rewriting.after_backward()
        if all(gradient is None for gradient in found) and not self.may_be_constant:
            raise ValueError(
                f"The loss depends on none of the {len(found)} variables to train. Check that the "
                "model is not frozen, and that TensorFlow ops compute the loss from its output."
            )
        totals = [tf.cast(divided(term.total, divisor), tf.float32) for term, divisor in pairs]
        found = gradients.divide(gradients.canonical(found, self.variables), scale)
        return GradientSums(tf.add_n(totals), later, found)


def _can_count_first(traced: tf.types.experimental.ConcreteFunction) -> bool:
    """Whether the loss divisors can be computed in advance: no stateful op may affect them."""
    counts = traced.structured_outputs[1]
    return counts is None or graphs.is_repeatable(counts)


def _counts_of(terms: Sequence[Term]) -> tf.Tensor:
    return tf.stack([tf.cast(0 if t.divisor is None else t.divisor, tf.float32) for t in terms])


def _divisors(terms: Sequence[Term], counts: tf.Tensor) -> list[tf.Tensor | None]:
    pairs = zip(terms, tf.unstack(counts, len(terms)), strict=True)
    return [None if term.divisor is None else count for term, count in pairs]


def after(results: Nest) -> contextlib.AbstractContextManager[None]:
    """Context manager that orders new ops after `results`, to hold one batch's activations only."""
    tensors = tf.nest.flatten(results, expand_composites=True)
    return tf.control_dependencies([tensor for tensor in tensors if tensor is not None])


def sum_over_window(at: Callable[[int | tf.Tensor], Nest], like: Nest, window: Window) -> Nest:
    """Sums `at(i)`, the result for batch `i`, over `window`. `like` shows a result's structure."""
    if not window.is_packed:
        total = at(0)
        for index in range(1, window.size):
            with after(total):
                total = gradients.add(total, at(index))
        return total

    def leaves(structure: Nest) -> list[Nest]:
        return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]

    def add(index: tf.Tensor, states: list[Nest]) -> Nest:
        triples = zip(map(gradients.kind_of, leaves(like)), states, leaves(at(index)), strict=True)
        return index + 1, [kind.add_to_sum(state, index, leaf) for kind, state, leaf in triples]

    empty = [gradients.kind_of(leaf).start_sum(leaf, window.size) for leaf in leaves(like)]
    _, states = tf.while_loop(lambda i, _: i < window.size, add, (tf.constant(0), empty), None, 1)
    totals = iter(states)
    return gradients.map_by_kind(lambda kind, _: kind.finish_sum(next(totals)), like)
