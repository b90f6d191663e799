"""Chooses the cheapest micro-batches and recomputation with which a step fits `memory_limit`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from absl import logging

from orbitlite._base.sizes import in_bytes, in_units
from orbitlite._base.types import Json, Nest
from orbitlite._compat.patches import override_attributes
from orbitlite._engine.analysis import StepAnalyzer
from orbitlite._engine.coupling.check import CouplingCheck
from orbitlite._engine.memory import footprint
from orbitlite._engine.memory.footprint import StepMemory
from orbitlite._engine.options import TrainerOptions
from orbitlite._input import shards
from orbitlite._variables.table import VariableTable

# The executor's order and the allocator's gaps add to the estimate.
_MARGIN = 1.15
# The time that each choice adds, as a fraction of a plain step's.
_RECOMPUTATION_COST = 0.3
_MICROBATCH_COST = 0.02
# XLA's trials hold a second program, and its peak is not estimated.
_ROOM_FOR_XLA = 2
# The whole batch's outputs are held as collected, in order, by the loss, and as their gradient.
_COPIES_OF_OUTPUTS = 6
_ALLOW = '`loss_scope="shard"` allows that. '


class MemoryPlan(NamedTuple):
    """How many micro-batches each batch is split into, and whether `recompute` is set to "auto"."""

    num_microbatches: int = 1
    recomputes: bool = False

    @property
    def cost(self) -> float:
        """The time of a step, relative to a plain step's."""
        splitting = 1 + _MICROBATCH_COST * (self.num_microbatches - 1)
        return (1 + _RECOMPUTATION_COST * self.recomputes) * splitting


class Budget:
    """Fits one Trainer's step into its `memory_limit`, and describes the step's memory."""

    def __init__(
        self,
        analyzer: StepAnalyzer,
        options: TrainerOptions,
        table: Callable[[], VariableTable],
        check: CouplingCheck,
    ) -> None:
        self._analyzer, self._options, self._table = analyzer, options, table
        self._learner, self._feed, self._check = analyzer.learner, analyzer.feed, check
        self._placement = analyzer.learner.placement
        self._limit = in_bytes("memory_limit", options.memory_limit) if options.memory_limit else 0
        self._plan: MemoryPlan | None = None
        self._rows = 0  # Of the largest batch that has been seen, on a replica.
        self._is_applied = False

    def get_state(self) -> Json:
        """Returns the `MemoryPlan`, for a resume to reuse: another changes float rounding."""
        if self._plan is None:
            return None
        plan = {"pieces": self._plan.num_microbatches, "recomputes": self._plan.recomputes}
        return {"for": self._settings(), "rows": self._rows, **plan}

    def set_state(self, state: Json) -> None:
        """Restores the saved `MemoryPlan`, unless the limit, options, input or devices changed."""
        state = state if self._limit else None
        has_same_input = state and state["for"]["input"] == self._settings()["input"]
        is_same = state and state["for"] == self._settings()
        self._plan = MemoryPlan(state["pieces"], state["recomputes"]) if is_same else None
        self._rows, self._is_applied = state["rows"] if has_same_input else 0, False

    def reset(self) -> None:
        """Forgets the chosen `MemoryPlan` after the step changed, so that `apply` chooses again."""
        self._plan, self._is_applied = None, False

    @property
    def is_applied(self) -> bool:
        """Whether `apply` has fitted the step to `memory_limit`, or no limit is set."""
        return self._is_applied or not self._limit

    def apply(self) -> bool:
        """Sets micro-batches and recomputation to fit `memory_limit`. All workers must call it.

        Returns whether there is room to try XLA too, and raises ValueError if nothing fits. Does
        nothing at the end of an epoch, where there is no batch to measure, nor a step to take.
        """
        has_room = True
        if self._plan is None:
            shard, exchange = self._largest_shard(), self._placement.workers.exchange
            if not any(exchange(int(shard.rows))):
                return True
            self._rows = max(exchange(int(shards.count_rows(shard.batch))))
            self._plan, has_room = self._choose(self._largest_shard().batch)
        else:
            logging.info("Memory: %s, as in the checkpoint.", self._in_words(self._plan))
        self._learner.num_microbatches = self._plan.num_microbatches
        self._set_recomputation(self._plan)
        self._is_applied = True
        return has_room

    def describe(self) -> str:
        plan = self._plan or MemoryPlan()
        step = self._by_category(self._measure(self._largest_shard().batch, plan), plan)
        how = f", with {self._in_words(plan)}" if self._plan else ""
        return f"Memory on a device{how}:\n{footprint.table(self._of_variables() | step)}"

    def advice(self) -> str:
        options, placement = self._options, self._placement
        can_shard = placement.can_share and placement.num_replicas * placement.rows_multiple > 1
        remedies = {
            "a lower `memory_limit`": options.memory_limit is not None and self._is_applied,
            "`memory_limit`": options.memory_limit is None,
            '`recompute="auto"`': options.recompute is None and options.memory_limit is None,
            "`orbitlite.losses.ChunkedCrossentropy` for wide logits": True,
            "`shard_optimizer=True`": can_shard and not options.shard_optimizer,
            "mixed precision": True,
            "freezing layers": True,
        }
        return f"Try {', '.join(name for name, helps in remedies.items() if helps)}, or a mesh."

    def _choose(self, batch: Nest) -> tuple[MemoryPlan, bool]:
        limit, placement = self._limit, self._placement
        exchange, devices = placement.workers.exchange, max(placement.host_devices, 1)
        base = max(exchange(placement.bytes_in_use(sum(self._of_variables().values()))))

        @functools.cache
        def measured(plan: MemoryPlan) -> StepMemory:
            return StepMemory(*map(max, zip(*exchange(self._measure(batch, plan)), strict=True)))

        def estimated(plan: MemoryPlan) -> dict[str, int]:
            """Bounds `plan`'s bytes, convex in rows, by interpolating from no and finest split."""
            count, memory = plan.num_microbatches, measured(MemoryPlan(1, plan.recomputes))
            if count > 1:
                most, own, least = (-(-self._rows // k) for k in (1, count, counts[-1]))
                smallest = measured(MemoryPlan(counts[-1], plan.recomputes))
                share, pairs = (most - own) / (most - least), zip(memory, smallest, strict=True)
                memory = StepMemory(*(round(big + share * (small - big)) for big, small in pairs))
            return self._by_category(memory, plan)

        def need_of(plan: MemoryPlan) -> int:
            return base + round(_MARGIN * devices * sum(estimated(plan).values()))

        counts, needs, obstacle = [*self._microbatch_counts()], dict[MemoryPlan, int](), None
        if len(counts) > 1 and (plain := need_of(MemoryPlan())) > limit:
            rows_that_fit = max(self._rows * (limit - base) // (plain - base), 1)
            obstacle = self._obstacle_to_microbatches(batch, rows_that_fit)
        for plan in self._candidates([1] if obstacle else counts):
            needs[plan] = need = need_of(plan)
            if need <= limit:
                message = "Memory: %s, for about %s of the %s allowed."
                logging.info(message, self._in_words(plan), in_units(need), in_units(limit))
                return plan, _ROOM_FOR_XLA * need <= limit
        best = min(needs, key=needs.__getitem__)
        whose = "the process" if placement.host_devices else "a device"
        unsplit = obstacle and f"Micro-batches would change the numbers, since {obstacle}. {_ALLOW}"
        raise ValueError(
            f"`memory_limit` is {in_units(limit)}, but {whose} needs at least "
            f"{in_units(needs[best])}, with {self._in_words(best)}, of which it holds "
            f"{in_units(base)} already. {unsplit or ''}Raise the limit. {self.advice()} "
            "Training then takes, on a device:\n"
            + footprint.table(self._of_variables() | estimated(best))
        )

    def _candidates(self, counts: list[int]) -> list[MemoryPlan]:
        """Lists memory plans, fastest first."""
        may_recompute = self._options.recompute is None and self._learner.has_layers
        plans = [MemoryPlan(k, recomputes) for k in counts for recomputes in {False, may_recompute}]
        return sorted(plans, key=lambda plan: plan.cost)

    def _microbatch_counts(self) -> Iterator[int]:
        """Yields the fewest micro-batches for each micro-batch size. Static shapes split evenly."""
        may_split = not self._analyzer.body.is_custom
        rows = max(self._rows // self._placement.rows_multiple, 1) if may_split else 1
        is_static = self._placement.static_shapes or shards.static_rows(self._feed.element_spec)
        for count in range(1, rows + 1):
            if not rows % count if is_static else -(-rows // -(-rows // count)) == count:
                yield count

    def _obstacle_to_microbatches(self, batch: Nest, rows: int) -> str | None:
        """Returns why micro-batches of about `rows` rows would change the numbers, or None."""
        if self._options.loss_scope == "batch":
            for variable in self._analyzer.state_written_by_forward(batch):
                return f"each would update {variable.name!r}, as BatchNorm does its statistics"
        obstacle = self._check.obstacle_to_microbatches(rows)
        if obstacle or self._options.loss_scope == "shard":
            return obstacle
        with self._check.without_loss():
            if not self._analyzer.microbatches_change_draws(batch):
                return None
        why = "on a mesh" if self._placement.is_mesh else "whose first axis is not the examples'"
        return f"the step draws random numbers {why}"

    def _in_words(self, plan: MemoryPlan) -> str:
        count = plan.num_microbatches
        size = -(-self._rows // (count * self._placement.rows_multiple))
        batches = f"{count} micro-batches of {size}" if count > 1 else "whole batches"
        is_recomputed = plan.recomputes or self._options.recompute is not None
        return f"{batches} and {'' if is_recomputed else 'no '}recomputation"

    def _set_recomputation(self, plan: MemoryPlan) -> None:
        self._learner.recompute("auto" if plan.recomputes else self._options.recompute)

    def _measure(self, batch: Nest, plan: MemoryPlan) -> StepMemory:
        with override_attributes(self._learner, recomputation=None):  # Restored on exit.
            self._set_recomputation(plan)
            microbatch = shards.split(batch, 0, plan.num_microbatches).batch
            with (
                self._check.without_loss()
                if plan.num_microbatches > 1
                else contextlib.nullcontext()
            ):
                return footprint.of_step(self._analyzer, microbatch)

    def _largest_shard(self) -> shards.Shard:
        """Returns an upcoming shard to measure, padded to full size in case it is a short one."""
        shard = self._feed.largest_shard()
        if (rows := max(self._rows, self._feed.known_rows())) > shards.count_rows(shard.batch):
            return shards.padded(shard, rows, filler=shard.batch)
        return shard

    def _by_category(self, memory: StepMemory, plan: MemoryPlan) -> dict[str, int]:
        """Returns a step's bytes by category. Gradients count twice if they are accumulated."""
        is_accumulated = plan.num_microbatches * self._options.accumulation_steps > 1
        held = {"gradients": memory.gradients * (2 if is_accumulated else 1)}
        held |= {"activations": memory.activations, "logits": memory.logits}
        if is_accumulated and (size := self._check.gathered_bytes()):
            rows = self._rows * self._placement.num_replicas * self._options.accumulation_steps
            held["gathered outputs"] = _COPIES_OF_OUTPUTS * rows * size
        return held | ({"runtime": memory.runtime} if self._placement.host_devices else {})

    def _of_variables(self) -> dict[str, int]:
        return footprint.of_variables(self._table().entries(), self._placement)

    def _settings(self) -> Mapping[str, Json]:
        options, placement, feed = self._options, self._placement, self._feed
        chosen = [options.recompute, options.shard_optimizer, options.accumulation_steps]
        chosen += ["shard"] * (options.loss_scope == "shard")
        devices = placement.num_replicas, placement.rows_multiple
        return {
            "limit": self._limit,
            "options": repr(chosen),
            "host_devices": placement.host_devices,
            "input": [str(feed.element_spec), feed.known_rows(), *devices],
        }
