"""The path of one optimizer's gradients: reducer > guard > clip > update rule."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base.types import Variable
from orbitlite._compat import optimizers, sparse_updates
from orbitlite._compat.variables import backing_variable, stored_variable, variables_of
from orbitlite._engine.objective.losses import divided
from orbitlite._engine.options import TrainerOptions
from orbitlite._placement.placement import Placement
from orbitlite._update import gradients, sharing
from orbitlite._update.gauges import Gauges, Odometer
from orbitlite._update.gradients import Part
from orbitlite._update.groups import Rules
from orbitlite._update.guard import Guard
from orbitlite._update.loss_scale import LossScale
from orbitlite._update.reducer import Reducer
from orbitlite._update.rules import UpdateRule


class Outcome(NamedTuple):
    """What one update came to. It is the same on every replica."""

    loss: tf.Tensor
    rows: tf.Tensor
    applied: tf.Tensor


class Updater:
    """Builds the rules for `variables`, and leads gradients to them.

    Attributes:
        rules: That of the optimizer, and those of any groups with their own.
        guard: Counts the updates that were dropped.
        gauges: What the logs say about an update.
    """

    def __init__(
        self,
        rules: Rules,
        reducer: Reducer,
        variables: Sequence[Variable],
        *,
        placement: Placement,
        options: TrainerOptions,
        global_step: tf.Variable,
        odometer: Odometer,
        computes_in_float16: bool,
    ) -> None:
        self.optimizer = rules.main.optimizer
        self.rules = rules
        self._reducer = reducer
        self._placement = placement
        self._clip_norm = options.clip_norm
        self._global_step = global_step
        self._odometer = odometer
        self._is_sharded = options.shard_optimizer
        self._trained: set[int] = set()
        self._check_sharding()
        for rule, own in self._dealt(variables):
            with self._making_slots(rule, own):
                rule.build(own)
                if rule is not rules.main:  # Another updater may have built it for its own share.
                    rule.extend(own)
        with placement.scope():
            self._scale = LossScale.of(self.optimizer, computes_in_float16)
            self.guard = Guard(options)
            self.gauges = Gauges(rules, self._scale)

    @property
    def variables(self) -> list[tf.Variable]:
        """The state of the path, beyond the optimizer's own."""
        return [self.guard.counts, *(self._scale.variables if self._scale else ())]

    def extend(self, variables: Sequence[Variable]) -> None:
        """Gives the optimizer slots for those of `variables` that have none."""
        for rule, own in self._dealt(variables):
            with self._making_slots(rule, own):
                rule.extend(own)

    def trains(self, variable: tf.Variable) -> bool:
        """Whether it was built or extended for that variable."""
        return id(stored_variable(variable)) in self._trained

    def _dealt(self, variables: Sequence[Variable]) -> list[tuple[UpdateRule, list[Variable]]]:
        return [(rule, [variables[i] for i in own]) for rule, own in self.rules.dealt(variables)]

    def _check_sharding(self) -> None:
        for rule in self.rules if self._is_sharded else ():
            sharing.check(rule.optimizer, self._placement)

    @contextlib.contextmanager
    def _making_slots(self, rule: UpdateRule, variables: Sequence[Variable]) -> Iterator[None]:
        """Slots are split one by one as they are made, since all of them may not fit whole."""
        placement, weights = self._placement, [backing_variable(v) for v in variables]
        self._trained.update(id(stored_variable(weight)) for weight in weights)
        constrained = {id(backing_variable(v)) for v in variables if v.constraint is not None}

        def shard_variable(weight: tf.Variable, slot: Variable) -> None:
            if self._is_sharded and id(weight) not in constrained:  # That needs the whole weight.
                placement.shard_variable(stored_variable(slot))

        with (
            placement.scope(),
            optimizers.making_slots(rule.optimizer, placement.colocate_with, shard_variable),
        ):
            yield
        for weight, _, slot in optimizers.slots_of(rule.optimizer, weights):
            shard_variable(weight, slot)

    def loss_scale(self) -> tf.Tensor | None:
        """Returns what to multiply the loss by, if anything."""
        return self._scale.value() if self._scale else None

    def __call__(
        self, part: Part, rows: tf.Tensor, variables: Sequence[Variable], jit_compile: bool
    ) -> Outcome:
        """Updates `variables` from the part and the row count of every replica. Traced."""
        self._check_sharding()  # A setting may have become a tensor since.
        part, rows = self._reducer.reduce(part, rows)
        if self._is_sharded:
            part = part._replace(
                gradients=sharing.laid_out(self._placement, part.gradients, variables)
            )
        if jit_compile:
            part = part._replace(gradients=[*map(gradients.in_few_shapes, part.gradients)])
        state = [variable for rule in self.rules for variable in variables_of(rule.optimizer)]
        state += [*variables, *self.variables, self._global_step]
        state += [*self.gauges.variables, self._odometer.counts]
        outcome = self._placement.update(
            functools.partial(self._apply, variables),
            part,
            rows,
            variables=[backing_variable(variable) for variable in state],
            jit=jit_compile,
        )
        for rule, own in self.rules.dealt(variables):
            sharing.exchange(
                self._placement, rule, [(part.gradients[i], variables[i]) for i in own]
            )
        return outcome

    def _keeping_shapes(self, rule: UpdateRule) -> contextlib.AbstractContextManager[None]:
        if not self._placement.static_shapes:
            return contextlib.nullcontext()
        return sparse_updates.merging_with(rule.optimizer, gradients.merged)

    def _apply(self, variables: Sequence[Variable], part: Part, rows: tf.Tensor) -> Outcome:
        # One read of the gradients serves the finite check, the clip and the logs.
        loss, norm = divided(part.total, part.divisor), self._reducer.norm(part.gradients)
        had_data, finite = rows > 0, tf.math.is_finite(loss + norm)
        norm = tf.abs(divided(norm, part.divisor))
        applied, failed = had_data & finite & ~self._odometer.is_trial(), had_data & ~finite

        def apply() -> None:
            # Divided in the branch, where XLA can fuse that with the update.
            divisor = part.divisor
            if self._clip_norm is not None:
                excess = tf.maximum(norm / self._clip_norm, 1.0)
                divisor = excess if divisor is None else tf.cast(excess, divisor.dtype) * divisor
            pairs = zip(gradients.divided(part.gradients, divisor), variables, strict=True)
            used = [(gradients.for_optimizer(g, v), v) for g, v in pairs if g is not None]
            for rule, own in self.rules.dealt([variable for _, variable in used]):
                if own:
                    with self._keeping_shapes(rule):
                        rule.apply(*zip(*(used[i] for i in own), strict=True))
                elif rule is self.rules.main:  # Schedules and callbacks go by its count.
                    optimizers.count_update(rule.optimizer)

        self.gauges.take(norm, had_data)
        tf.cond(applied, apply, lambda: None)
        if self._scale:
            overflowed = self._scale.adjust(applied, failed)
            self.gauges.count_overflow(overflowed)
            failed &= ~overflowed
        self.guard.record(applied, failed, self._global_step + 1)
        return Outcome(loss, rows, applied)
