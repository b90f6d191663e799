"""Chooses the cheapest micro-batches and recomputation with which a step fits `memory_limit`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from absl import logging

from orbitlite._base import sizes
from orbitlite._base.sizes import in_units
from orbitlite._base.types import Json, Nest
from orbitlite._engine.memory import footprint
from orbitlite._engine.memory.footprint import Passes
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.step import Body, Learner
from orbitlite._input import shards
from orbitlite._input.feed import Feed
from orbitlite._input.shards import Shard
from orbitlite._variables.table import VariableTable

# The executor's order and the allocator's gaps add to what the passes need on paper.
_MARGIN = 1.15
# The time that each choice adds, as a share of a plain step's.
_RECOMPUTING = 0.3
_A_MICRO_BATCH = 0.02
# XLA's trials hold a second program, and its peak is not estimated.
_ROOM_FOR_XLA = 2


class Fit(NamedTuple):
    """How a step is run: each batch in so many `pieces`, and whether `recompute` is made "auto"."""

    pieces: int = 1
    recomputes: bool = False

    @property
    def cost(self) -> float:
        """The time of a step, where that of a plain one is 1."""
        return (1 + _RECOMPUTING * self.recomputes) * (1 + _A_MICRO_BATCH * (self.pieces - 1))


@dataclasses.dataclass
class Budget:
    """The memory of one Trainer.

    Attributes:
        learner: What runs its steps.
        feed: Its input.
        options: Its settings.
        body: Returns its step.
        variables: Returns its variables.
        may_split: Whether that step can take a batch in pieces.
        has_own_loss: Whether the user's code sees a whole batch to compute the loss.
        fit: The choice, once it is made.
    """

    learner: Learner
    feed: Feed
    options: TrainerOptions
    body: Callable[[], Body]
    variables: Callable[[], VariableTable]
    may_split: bool
    has_own_loss: Callable[[], bool]
    fit: Fit | None = None
    _rows: int = 0  # Of the largest batch that has been seen, on a replica.
    _is_checked: bool = False

    def get_state(self) -> Json:
        """Returns the choice, since another would round otherwise."""
        return self.fit and {"for": self._setting(), "rows": self._rows, **self.fit._asdict()}

    def set_state(self, state: Json) -> None:
        """Takes over a choice that was made for the same settings."""
        state = state if self.options.memory_limit else None
        has_alike_input = state and state["for"]["input"] == self._setting()["input"]
        is_alike = state and state["for"] == self._setting()
        self.fit = Fit(state["pieces"], state["recomputes"]) if is_alike else None
        self._rows, self._is_checked = state["rows"] if has_alike_input else 0, False

    def forget(self) -> None:
        """Has `settle` choose again, for a step that has changed."""
        self.fit, self._is_checked = None, False

    @property
    def is_settled(self) -> bool:
        """Whether the learner is set up for the limit, or there is none."""
        return self.options.memory_limit is None or self._is_checked

    def settle(self) -> bool:
        """Sets the learner up, and returns whether XLA has room too. All workers must call it.

        At the end of a pass there is no batch to go by, nor a step to take, so it does nothing.

        Raises:
            ValueError: If nothing fits.
        """
        has_room = True
        if self.fit is None:
            shard, exchange = self._largest_shard(), self.learner.placement.workers.exchange
            if not any(exchange(int(shard.rows))):
                return True
            self._rows = max(exchange(int(shards.count_rows(shard.batch))))
            self.fit, has_room = self._choose(self._largest_shard().batch)
        else:
            logging.info("Memory: %s, as in the checkpoint.", self._in_words(self.fit))
        self.learner.pieces = self.fit.pieces
        self._recompute_for(self.fit)
        self._is_checked = True
        return has_room

    def describe(self) -> str:
        """Returns a table of what a device holds in a step, and what was chosen for it."""
        fit = self.fit or Fit()
        passes = self._traced(self._largest_shard().batch, fit)
        how = f", with {self._in_words(fit)}" if self.fit else ""
        parts = {**self._stored(), **self._parts_of(passes, fit)}
        return f"Memory on a device{how}:\n{footprint.table(parts)}"

    def advice(self) -> str:
        """Says what else there is to try."""
        options, placement = self.options, self.learner.placement
        can_shard = placement.can_share and placement.num_replicas * placement.rows_multiple > 1
        remedies = {
            "a lower `memory_limit`": options.memory_limit is not None and self._is_checked,
            "`memory_limit`": options.memory_limit is None,
            '`recompute="auto"`': options.recompute is None and options.memory_limit is None,
            "`orbitlite.losses.ChunkedCrossentropy` for wide logits": True,
            "`shard_optimizer=True`": can_shard and not options.shard_optimizer,
            "mixed precision": True,
            "freezing layers": True,
        }
        return f"Try {', '.join(name for name, helps in remedies.items() if helps)}, or a mesh."

    def _choose(self, batch: Nest) -> tuple[Fit, bool]:
        limit = sizes.in_bytes("memory_limit", self.options.memory_limit)
        placement = self.learner.placement
        exchange, devices = placement.workers.exchange, max(placement.host_devices, 1)
        base = max(exchange(placement.bytes_in_use(sum(self._stored().values()))))

        @functools.cache
        def traced(fit: Fit) -> Passes:
            each = exchange(dataclasses.astuple(self._traced(batch, fit)))
            return Passes(*map(max, zip(*each, strict=True)))

        def parts_of(fit: Fit) -> dict[str, int]:
            """Memory is convex in the rows, so the line between two traces is on the safe side."""
            passes, last = traced(fit._replace(pieces=1)), fit._replace(pieces=counts[-1])
            if fit.pieces > 1:
                most, own, least = (-(-self._rows // k) for k in (1, fit.pieces, last.pieces))
                passes = passes.between(traced(last), (most - own) / (most - least))
            return self._parts_of(passes, fit)

        counts, needs = [*self._piece_counts()], dict[Fit, int]()
        change = self._what_pieces_change(traced(Fit()))
        for fit in self._candidates(counts, bool(change)):
            needs[fit] = base + round(_MARGIN * devices * sum(parts_of(fit).values()))
            if needs[fit] <= limit:
                self._announce(fit, needs[fit], limit, change)
                return fit, _ROOM_FOR_XLA * needs[fit] <= limit
        best = min(needs, key=needs.__getitem__)
        whose = "the process" if placement.host_devices else "a device"
        raise ValueError(
            f"`memory_limit` is {in_units(limit)}, but {whose} needs at least "
            f"{in_units(needs[best])}, with {self._in_words(best)}. Raise the limit. "
            f"{self.advice()} Training then takes, on a device:\n"
            + footprint.table({**self._stored(), **parts_of(best)})
        )

    def _candidates(self, counts: list[int], changes: bool) -> list[Fit]:
        """Returns the cheapest first, but last those that change the numbers, by how much."""
        may_recompute = self.options.recompute is None and self.learner.has_layers
        fits = [Fit(k, recomputes) for k in counts for recomputes in {False, may_recompute}]
        return sorted(fits, key=lambda fit: (fit.pieces if changes else 0, fit.cost))

    def _piece_counts(self) -> Iterator[int]:
        """Yields the least count for each length of piece. Fixed shapes need equal pieces."""
        placement = self.learner.placement
        rows = max(self._rows // placement.rows_multiple, 1) if self.may_split else 1
        is_fixed = placement.static_shapes or shards.static_rows(self.feed.element_spec)
        for count in range(1, rows + 1):
            if not rows % count if is_fixed else -(-rows // -(-rows // count)) == count:
                yield count

    def _what_pieces_change(self, passes: Passes) -> str | None:
        if self.learner.statistics:
            return "BatchNorm now takes its statistics over a micro-batch"
        if passes.scalar_losses:
            return (
                "a scalar loss, as from `add_loss`, keeps its value only if it is a mean over rows"
            )
        if self.has_own_loss():
            return "if your own loss compares examples, it now sees fewer"
        return None

    def _announce(self, fit: Fit, need: int, limit: int, change: str | None) -> None:
        message = "Memory: %s, for about %s of the %s allowed."
        logging.info(message, self._in_words(fit), in_units(need), in_units(limit))
        if fit.pieces > 1 and change:
            logging.warning("Micro-batches can change the numbers: %s.", change)

    def _in_words(self, fit: Fit) -> str:
        size = -(-self._rows // (fit.pieces * self.learner.placement.rows_multiple))
        batches = f"{fit.pieces} micro-batches of {size}" if fit.pieces > 1 else "whole batches"
        is_recomputed = fit.recomputes or self.options.recompute is not None
        return f"{batches} and {'' if is_recomputed else 'no '}recomputation"

    def _recompute_for(self, fit: Fit) -> None:
        self.learner.recompute("auto" if fit.recomputes else self.options.recompute)

    def _traced(self, batch: Nest, fit: Fit) -> Passes:
        before = self.learner.recomputation
        self._recompute_for(fit)
        try:
            piece = shards.split(batch, 0, fit.pieces).batch
            return footprint.trace_passes(self.learner, self.body(), piece)
        finally:
            self.learner.recomputation = before

    def _largest_shard(self) -> Shard:
        """A pass may be at its short last batch, so that is filled up to the known rows."""
        shard = self.feed.largest_shard()
        if (rows := max(self._rows, self.feed.known_rows())) > shards.count_rows(shard.batch):
            return shards.padded(shard, rows, filler=shard.batch)
        return shard

    def _parts_of(self, passes: Passes, fit: Fit) -> dict[str, int]:
        is_accumulated = fit.pieces * self.options.accumulation_steps > 1
        return passes.parts(is_accumulated, bool(self.learner.placement.host_devices))

    def _stored(self) -> dict[str, int]:
        return footprint.stored_parts(self.variables().entries(), self.learner.placement)

    def _setting(self) -> Mapping[str, Json]:
        options, placement = self.options, self.learner.placement
        return {
            "limit": sizes.in_bytes("memory_limit", options.memory_limit),
            "options": repr(
                [options.recompute, options.shard_optimizer, options.accumulation_steps]
            ),
            "host_devices": placement.host_devices,
            "input": [
                str(self.feed.element_spec),
                self.feed.known_rows(),
                placement.num_replicas,
                placement.rows_multiple,
            ],
        }
