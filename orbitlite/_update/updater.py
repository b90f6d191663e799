"""Turns one optimizer's gradients into new weights: exchange > finite check > clip > rule."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers
from orbitlite._compat.variables import backing_variable, stored_variable, variables_of
from orbitlite._graph.passes.interface import MeshLayouts
from orbitlite._graph.rewriting import mesh_layouts
from orbitlite._placement.placement import Placement
from orbitlite._update import _private, gradients, groups, precision, rates
from orbitlite._update.exchange import exchange_for
from orbitlite._update.gauges import Gauges, LoopCounter
from orbitlite._update.gradients import Gradient, GradientSums
from orbitlite._update.guard import Guard, LossScale
from orbitlite._update.options import ParameterGroup, UpdateOptions
from orbitlite._update.rules import UpdateRule, rule_class_for


class UpdateResult(NamedTuple):
    """The global batch's mean loss and size, and whether its update was applied."""

    loss: tf.Tensor
    num_examples: tf.Tensor
    applied: tf.Tensor


class Updater:
    """All-reduces, checks, clips and applies one optimizer's gradients. Create it outside a trace.

    Args:
        optimizer: A Keras optimizer. It is built for `variables`, unless it is built already.
        group_of: The `ParameterGroup` of each variable that has one, by the variable's id.
        counter: Supplies the step number for errors, and marks timing runs, which update nothing.
        computes_in_float16: Whether to scale the loss even if the optimizer does not.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        variables: Sequence[Variable],
        placement: Placement,
        options: UpdateOptions,
        *,
        group_of: Mapping[int, ParameterGroup] | None = None,
        counter: LoopCounter | None = None,
        computes_in_float16: bool = False,
    ) -> None:
        groups.check(optimizer, options.groups)
        rates.record(optimizer, options.groups)
        self.placement, self._main, self._counter = placement, optimizer, counter
        self._clip_norm, self._group_of = options.clip_norm, group_of or {}
        own_optimizers = (groups.optimizer_of(group, optimizer) for group in options.groups)
        used = {id(one): one for one in (optimizer, *own_optimizers)}.values()
        self._exchange = exchange_for(placement, options, used)
        settings = placement, self._group_of, options.lazy_rows, self._exchange.extent_of
        self.rules = [rule_class_for(one, placement)(one, *settings) for one in used]
        for one in used:
            self._exchange.check(one)
        self._trained: set[int] = set()
        for rule, own in self._partition(variables):
            # Another Updater may have built a group's optimizer for other variables.
            extends = rule.optimizer is not optimizer
            self._create_slots(rule, [variables[i] for i in own], extends)
        with placement.scope():
            self._scale = LossScale.of(optimizer, computes_in_float16)
            self.guard = Guard(options.max_skips_in_a_row)
            self.gauges = Gauges(optimizer, options.groups, self._scale)

    # On the host.

    @property
    def variables(self) -> list[tf.Variable]:
        """The counts of skipped updates, and the loss scale. Checkpoints save both."""
        return [self.guard.counts, *(self._scale.variables if self._scale else ())]

    def extend(self, variables: Sequence[Variable]) -> None:
        """Creates slots for any of `variables` that has none, such as an unfrozen one."""
        for rule, own in self._partition(variables):
            self._create_slots(rule, [variables[i] for i in own], extends=True)

    def trains(self, variable: tf.Variable) -> bool:
        return id(stored_variable(variable)) in self._trained

    def _partition(self, variables: Sequence[Variable]) -> Iterator[tuple[UpdateRule, list[int]]]:
        """Yields each optimizer's `UpdateRule`, and the indices in `variables` that it updates."""
        found = (self._group_of.get(id(backing_variable(variable))) for variable in variables)
        owners = [groups.optimizer_of(group, self._main) for group in found]
        for rule in self.rules:
            yield rule, [i for i, owner in enumerate(owners) if owner is rule.optimizer]

    def _create_slots(self, rule: UpdateRule, variables: list[Variable], extends: bool) -> None:
        """Creates optimizer slots, sharding each as it is made, as whole ones may fill memory."""
        placement, weights = self.placement, [backing_variable(v) for v in variables]
        optimizer = rule.optimizer
        self._trained.update(id(stored_variable(weight)) for weight in weights)
        constrained = {id(backing_variable(v)) for v in variables if v.constraint is not None}

        def place(weight: tf.Variable, slot: Variable) -> None:
            # A constraint needs the whole new weight. A 16-bit slot is about to be replaced.
            if id(weight) not in constrained and not (rule.is_fused and precision.is_narrow(slot)):
                self._exchange.place_slot(stored_variable(slot))

        with placement.scope(), optimizers.making_slots(optimizer, placement.colocate_with, place):
            optimizers.build(optimizer, variables)
            if extends:
                _private.extend(optimizer, variables)
        precision.check(optimizer, weights, rule.is_fused)
        for weight, _, slot in optimizers.slots_of(optimizer, weights):
            if rule.is_fused and precision.is_narrow(slot):
                old = stored_variable(slot)
                new = precision.wide_copy(old, old.name.partition(":")[0], placement)
                _private.replace_slot(optimizer, slot, new)
                slot = new
            place(weight, slot)
        held = [*optimizers.held_by(optimizer).values()]
        if held and (extends or not all(map(optimizers.is_built, held))):
            for each, own in self._delegated(optimizer, held, variables):
                with placement.scope(), optimizers.making_slots(each, placement.colocate_with):
                    optimizers.build(each, own)
                    _private.extend(each, own)
                precision.check(each, weights, is_fused=False)

    def _delegated(
        self, wrapper: Optimizer, held: list[Optimizer], variables: list[Variable]
    ) -> list[tuple[Optimizer, list[Variable]]]:
        """Returns the variables that `wrapper` hands to each optimizer that it holds, by a trace.

        Such a wrapper leaves it to their first update to build them, which is too late to restore.
        """
        found: dict[int, tuple[Optimizer, list[Variable]]] = {}

        def note(optimizer: Optimizer, own: list[Variable]) -> None:
            found[id(optimizer)] = optimizer, own

        def update(_: int) -> None:
            wrapper.apply_gradients([(tf.zeros_like(backing_variable(v)), v) for v in variables])

        with contextlib.ExitStack() as stack:
            for each in held:
                if not optimizers.held_by(each):
                    record = functools.partial(note, each)
                    stack.enter_context(optimizers.recording_updates(each, record))
            run = functools.partial(self.placement.run, update, self.placement.local_replicas)
            graph_function(run).get_concrete_function()
        return [*found.values()]

    # Traced, on every replica.

    def loss_scale(self) -> tf.Tensor | None:
        return self._scale.value() if self._scale else None

    def apply(
        self,
        sums: GradientSums,
        variables: Sequence[Variable],
        num_examples: tf.Tensor | int = 1,
        *,
        jit_compile: bool = False,
    ) -> UpdateResult:
        """Sums gradients over replicas and updates `variables`, unless any is NaN or infinite.

        Args:
            sums: This replica's loss and its unscaled gradients, one for each variable.
            num_examples: This replica's examples. If no replica has any, nothing is updated.
            jit_compile: Whether XLA compiles the finite check, the clip and the update.
        """
        for rule in self.rules:
            self._exchange.check(rule.optimizer)  # A setting may have become a tensor since.
        num_examples = tf.cast(num_examples, tf.float32)
        sums, num_examples = self._exchange.reduce(sums, num_examples, variables)
        if layouts := mesh_layouts():
            sums = sums._replace(gradients=self._for_mesh(sums.gradients, variables, layouts))
        if jit_compile:
            sums = gradients.map_by_kind(lambda kind, leaf: kind.pad_for_xla(leaf), sums)
        used = [rule.optimizer for rule in self.rules]
        used += [held for each in used for held in optimizers.held_by(each).values()]
        state = [variable for optimizer in used for variable in variables_of(optimizer)]
        state += [*variables, *self.variables, *self.gauges.variables]
        state += self._counter.variables if self._counter else []
        state = [backing_variable(variable) for variable in state]
        update = functools.partial(self._apply_if_finite, variables)
        result = self.placement.update(update, sums, num_examples, variables=state, jit=jit_compile)
        for rule, own in self._partition(variables):
            reduced, weights = [sums.gradients[i] for i in own], [variables[i] for i in own]
            self._exchange.sync_weights(rule, reduced, weights)
        return result

    def _for_mesh(
        self, grads: Sequence[Gradient], variables: Sequence[Variable], layouts: MeshLayouts
    ) -> list[Gradient]:
        """Gives sparse gradients their table's shape, or sums them now if that changes nothing."""
        results, sparse = list(grads), gradients.of_kind(gradients.SPARSE, grads)
        for rule, own in self._partition(variables):
            for i in sparse.keys() & own:
                slices = gradients.SPARSE.for_optimizer(sparse[i], variables[i])
                split = functools.partial(layouts.as_rows_of, stored_variable(variables[i]))
                slices = gradients.SPARSE.scale(slices, split)
                results[i] = slices if rule.reads_slices else tf.convert_to_tensor(slices)
        return results

    def _apply_if_finite(
        self, variables: Sequence[Variable], sums: GradientSums, num_examples: tf.Tensor
    ) -> UpdateResult:
        """Checks all-reduced `sums` for NaN, then clips and applies them, on one replica alone."""
        # One read of the gradients serves the finite check, the clip and the logs.
        loss, norm = sums.mean(sums.loss), self._exchange.global_norm(sums.gradients)
        had_data, finite = num_examples > 0, tf.math.is_finite(loss + norm)
        norm = tf.abs(sums.mean(norm))
        applied, failed, step = had_data & finite, had_data & ~finite, tf.constant(1, tf.int64)
        if self._counter:  # Read here and not passed in, which would cost each replica more ops.
            applied, step = applied & ~self._counter.is_trial(), self._counter.global_step + 1
        self.gauges.record(norm, had_data)
        tf.cond(applied, lambda: self._clip_and_apply(variables, sums, norm), lambda: None)
        if self._scale:
            failed &= ~self._scale.adjust(applied, failed)
        self.guard.record(applied, failed, step)
        return UpdateResult(loss, num_examples, applied)

    def _clip_and_apply(
        self, variables: Sequence[Variable], sums: GradientSums, norm: tf.Tensor
    ) -> None:
        divisor = sums.divisor  # Divided only here, where XLA can fuse that with the update.
        if self._clip_norm is not None:
            excess = tf.maximum(norm / self._clip_norm, 1.0)
            divisor = excess if divisor is None else tf.cast(excess, divisor.dtype) * divisor
        pairs = zip(gradients.divide(sums.gradients, divisor), variables, strict=True)
        used = [(gradients.kind_of(g).for_optimizer(g, v), v) for g, v in pairs if g is not None]
        # Before the main optimizer's update, which moves its schedule on.
        factors = {rule: rates.factor_for(rule.optimizer, self._main) for rule in self.rules}
        for rule, own in self._partition([variable for _, variable in used]):
            if own:
                _apply_rule(rule, [used[i] for i in own], factors[rule])
            elif rule.optimizer is self._main:  # Schedules and callbacks go by its count.
                _private.count_update(rule.optimizer)


def _apply_rule(
    rule: UpdateRule, pairs: Sequence[tuple[Gradient, Variable]], factor: tf.Tensor | None
) -> None:
    """Runs `rule`, with its learning rate multiplied by any `factor`."""
    apply = functools.partial(rule.apply, *zip(*pairs, strict=True))

    def apply_scaled() -> None:
        with _private.scaling_rate(rule.optimizer, factor):
            apply()

    if factor is None:
        apply()
    else:  # At a rate of 0 a momentum would still move the weights, and Ftrl would divide by it.
        tf.cond(factor != 0, apply_scaled, lambda: None)
