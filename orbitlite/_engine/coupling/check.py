"""Probes a step once it is going to be split, and decides how it has to run, or stops it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from orbitlite._base import timing
from orbitlite._base.types import Json, Nest
from orbitlite._compat import models
from orbitlite._compat.patches import override_attributes
from orbitlite._engine.coupling import replica_traces, samples, sandbox
from orbitlite._engine.coupling.answer import Coupling
from orbitlite._engine.coupling.comparison import Comparison
from orbitlite._engine.coupling.empty_shards import EmptyShards
from orbitlite._engine.coupling.layer_metrics import WeightedUpdates, held_state
from orbitlite._engine.coupling.probe import probe
from orbitlite._engine.coupling.split_forward import SplitForward
from orbitlite._engine.coupling.trial import Trial
from orbitlite._engine.coupling.whole_batch import WholeBatch, metric_state_of
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.objective.objective import Objective
from orbitlite._input import shards
from orbitlite._input.feed import Feed
from orbitlite._input.shards import Shard
from orbitlite._placement.placement import Placement

_ACCEPT = 'accept other numbers than one device gives, with `loss_scope="shard"`'
_UNMASKED = "a scalar loss, a metric that ignores sample weights, or code that compares examples"


class CouplingError(ValueError):
    """Raised before the first step if a split would change a step's numbers."""


class Split(NamedTuple):
    """What a step has to do, beyond adding up its shards' results, to give one device's numbers.

    Attributes:
        whole_batch: Runs the objective, if its loss or metrics need all examples at once.
        summed_terms: See `Coupling`.
        has_custom_gradient: Whether the loss must be divided before its backward pass.
        exchanges: Whether the objective runs collectives, so that replicas must keep in step.
        empty_shards: How the model runs on a shard that has no rows.
        updates: Weights the metrics that the model updates by itself, if they need that.
    """

    whole_batch: WholeBatch | None = None
    summed_terms: tuple[int, ...] = ()
    has_custom_gradient: bool = False
    exchanges: bool = False
    empty_shards: EmptyShards = EmptyShards()
    updates: WeightedUpdates | None = None

    def step(self, rows: tf.Tensor) -> contextlib.AbstractContextManager[None]:
        """Context manager for a replica's step of `rows` rows."""
        return self.updates.step(rows) if self.updates else contextlib.nullcontext()


@dataclasses.dataclass(eq=False)
class CouplingCheck:
    """Holds the probe's answer for one objective. All workers must call its methods together.

    Attributes:
        parts: Returns the model, and whatever else holds layers and variables of the step.
        loss_scope: As in `TrainerOptions`.
        coupling: The answer, or None before the probe.
        split: What `settle` has made of the answer.
    """

    objective: Objective
    placement: Placement
    feed: Feed
    parts: Callable[[], Sequence[object]]
    loss_scope: str
    training: bool
    coupling: Coupling | None = None
    split: Split = dataclasses.field(default_factory=Split)
    _saved: Coupling | None = None
    _settled_for: object = None
    _padding_checked_for: list[bool] | None = None  # Each layer's `trainable`.

    def get_state(self) -> Json:
        return (answer := self.coupling or self._saved) and answer.to_json()

    def set_state(self, state: Json) -> None:
        """Adopts a saved answer, as other rows might give another, and other rounding with it."""
        if state:
            self._saved, self.coupling = Coupling.from_json(state), None

    def find(self, rows: int | None = None) -> Coupling | None:
        """Returns the answer, or None at the data's end. The model may get `rows` rows at once."""
        if self.coupling is None:
            with timing.phase("compiling"):
                self.coupling = self._probe(rows)
        return self.coupling

    def settle(self, num_microbatches: int = 1) -> bool:
        """Prepares the objective for its split. Returns whether the step must be traced again.

        Raises:
            CouplingError: If the split would change the numbers, unless `loss_scope` is "shard".
        """
        replicas, batches = self.placement.num_replicas, self.feed.window_size
        is_split = replicas * batches * num_microbatches > 1
        if is_split and self.find() is None:
            return False
        self._check_padding()
        coupling, before = self.coupling if is_split and self.coupling else Coupling(), self.split
        if (key := (coupling, in_turn := batches * num_microbatches > 1)) != self._settled_for:
            empty = self._empty_shards(coupling) if is_split else EmptyShards()
            whole_batch = self._whole_batch(coupling, in_turn, empty)
            means = [
                v for i, v in enumerate(held_state(self.parts())) if i in coupling.mean_updates
            ]
            updates = WeightedUpdates(means, self.objective, self.placement) if means else None
            exchanges = bool(whole_batch or updates or (not coupling.is_sum and self._exchanges))
            found = coupling.summed_terms, coupling.has_custom_gradient
            self.split = Split(whole_batch, *found, exchanges, empty, updates)
            self.objective.summed_terms, self._settled_for = coupling.summed_terms, key
        # No trace depends on `empty_shards` alone.
        return self.split._replace(empty_shards=before.empty_shards) != before

    def _empty_shards(self, coupling: Coupling) -> EmptyShards:
        parts, own = self.parts(), {replica_traces.OWN_GATHER}
        is_synchronized = models.running_statistics(*parts, only_synchronized=True)
        exchanges = set() if coupling.is_sum else self._exchanges
        if self.placement.num_replicas > 1 and (is_synchronized or not exchanges <= own):
            return EmptyShards()
        state = functools.partial(metric_state_of, self.objective, parts)
        is_static = self.placement.static_shapes
        return EmptyShards(True, not (coupling.is_sum or is_static), state)

    def refuse_padding(self, culprit: str) -> None:
        """Raises CouplingError if batches must be padded, which `culprit` would take for data."""
        if self.feed.must_pad and self.loss_scope != "shard":
            raise CouplingError(
                f"A TPU pads batches to one size that divides by {self.placement.num_replicas}, "
                f"and {culprit} would take the padding for examples. Use such a size, with "
                f"`drop_remainder=True` or arrays whose length divides by it. Or {_ACCEPT}."
            )

    def _check_padding(self) -> None:
        """Tells the feed whether the step tolerates padded rows, or stops if it must get them."""
        feed = self.feed
        if not (feed.may_pad or (self.placement.is_mesh and self.coupling)):
            return
        trainable = [layer.trainable for layer in models.all_layers(*self.parts())]
        if trainable == self._padding_checked_for:  # A frozen BatchNorm keeps its statistics.
            return
        try:
            if (coupling := self.find()) is None:
                return
            is_masked = coupling.is_sum and coupling.masks_padded_rows
            forward = functools.partial(self._forward, self.objective)
            written = functools.partial(replica_traces.written_statistic, forward, feed)
            culprit = written(self.placement) if is_masked else _UNMASKED
        except Exception:
            if feed.must_pad:
                raise
            culprit = _UNMASKED  # A mesh can do without padding.
        if culprit:
            self.refuse_padding(culprit)
        feed.tolerates_padding, self._padding_checked_for = not culprit, trainable

    def obstacle_to_microbatches(self, rows: int) -> str | None:
        """Returns why micro-batches of `rows` rows would change the numbers, or None."""
        coupling = self.find(rows) or Coupling()
        if coupling.has_fixed_rows:
            return "the model takes only one batch size"
        if self.loss_scope == "shard" or coupling.is_sum:
            return None
        culprit = self._culprit(coupling, in_turn=True)
        return culprit and f"{culprit} couples the examples of a batch"

    def gathered_bytes(self) -> int:
        """Returns the size of one example's outputs, if a split step has to gather them."""
        return self.coupling.output_bytes if self.coupling and self.loss_scope == "batch" else 0

    def without_loss(self) -> contextlib.AbstractContextManager[None]:
        """Context manager for measuring a micro-batch, on which a coupled loss never runs."""
        if self.loss_scope == "shard" or not (self.coupling and self.coupling.in_loss):
            return contextlib.nullcontext()
        objective = self._two_phases(self.coupling)

        def measure(shard: Shard, training: bool) -> list[Term]:
            outputs = objective.forward(shard.batch, training)
            columns = Comparison.of(objective, outputs, shard).columns().tensors
            return [Term(tf.reduce_sum(c * c), None) for c in columns if c.dtype.is_floating]

        return override_attributes(self.objective, measure=measure)

    def _whole_batch(
        self, coupling: Coupling, in_turn: bool, empty: EmptyShards
    ) -> WholeBatch | None:
        """Decides how to run a step. `in_turn` is whether a replica has several shards of it."""
        if self.loss_scope == "shard":
            return None
        if (coupling.in_model or coupling.in_loss) and not in_turn and self._exchanges:
            # The probe can play only our own gather. Code that does more is trusted.
            is_known = self._exchanges == {replica_traces.OWN_GATHER}
            in_model = coupling.in_model_after_gathers if is_known else ""
            in_loss = is_known and coupling.in_loss_after_gathers
            coupling = dataclasses.replace(
                coupling, in_model=in_model, in_loss=in_loss, leading_calls=0
            )
        if coupling.is_sum:
            return None
        if culprit := self._culprit(coupling, in_turn):
            self._stop(culprit, in_turn)
        what = "The loss" if coupling.in_loss else "A metric"
        logging.info("%s compares examples, so it gets the outputs of the whole batch.", what)
        is_one_batch = self.feed.is_global and self.feed.window_size == 1
        rows = shards.static_rows(self.feed.element_spec) if is_one_batch else None
        objective = self._two_phases(coupling)
        return WholeBatch(
            objective, self.placement, coupling, self.training, rows, self.parts(), empty
        )

    def _two_phases(self, coupling: Coupling) -> Objective:
        """Returns the objective whose forward pass runs on shards, and whose loss on all."""
        if not coupling.leading_calls:
            return self.objective
        split = SplitForward(self.objective, self.parts(), coupling.leading_calls)
        split.summed_terms = coupling.summed_terms
        return split

    def _culprit(self, coupling: Coupling, in_turn: bool) -> str | None:
        """Names what keeps the loss and the metrics from getting the whole batch, if anything."""
        if coupling.in_model:
            return coupling.in_model
        # On the whole batch, our own gather is the identity. No other exchange can be left out.
        if in_turn and coupling.in_loss and self._exchanges:
            in_forward = self._exchanges_in(
                functools.partial(self._forward, self._two_phases(coupling))
            )
            if in_forward or self._exchanges != {replica_traces.OWN_GATHER}:
                return "the model" if in_forward else "the loss, which is written for replicas,"
        return self._what_cannot_be_gathered(coupling, in_turn)

    def _what_cannot_be_gathered(self, coupling: Coupling, in_turn: bool) -> str | None:
        what = "the loss" if coupling.in_loss else "a metric"
        if self.objective.is_chunked:
            return f"{what}, which beside a ChunkedCrossentropy cannot get the whole batch,"
        if not coupling.can_gather:
            return f"{what}, whose outputs or labels are sparse or have no row for each example,"
        if self.placement.static_shapes and not self.placement.is_mesh:
            rows = self.feed.fixed_rows()
            if in_turn or rows is None or rows % self.placement.num_replicas:
                return f"{what}, which on a TPU needs one batch a step and `drop_remainder=True`,"
        return None

    def _stop(self, culprit: str, in_turn: bool) -> None:
        replicas, batches = self.placement.num_replicas, self.feed.window_size
        split = [f"over {replicas} replicas"] * (replicas > 1)
        split += [f"into {batches} accumulated batches"] * (batches > 1)
        gather = "call `orbitlite.distribute.all_gather` where it needs the other examples"
        if in_turn:
            gather = f"use one batch a step, and on replicas {gather}"
        raise CouplingError(
            f"{culprit[0].upper()}{culprit[1:]} makes an example's result depend on the others in "
            f"its batch, but a step is split {' and '.join(split) or 'into micro-batches'}. Return "
            "each example's outputs from the model and compare them in `loss`, which gets the "
            f"whole batch. Or {gather}. Or {_ACCEPT}."
        )

    @functools.cached_property
    def _exchanges(self) -> set[str]:
        """How the user's code exchanges tensors among replicas, which the probe cannot see."""
        return self._exchanges_in(functools.partial(self.objective.measure, training=self.training))

    def _forward(self, objective: Objective, shard: Shard) -> None:
        objective.forward(shard.batch, self.training)

    def _exchanges_in(self, run: Callable[[Shard], object]) -> set[str]:
        with sandbox.without_batch_statistics(self.parts()):  # BatchNorm may be synchronized.
            return replica_traces.exchanges_in(run, self.feed, self.placement)

    def _probe(self, rows: int | None) -> Coupling | None:
        answer, failure = None, None
        batch = samples.upcoming_rows(self.feed)
        try:
            answer = None if batch is None else self._probe_rows(batch, rows)
        except Exception as error:
            failure = error
        own = [
            failure and f"{type(failure).__name__}: {failure}"[:500],
            answer and answer.to_json(),
        ]
        failures, answers = zip(*self.placement.workers.exchange(own), strict=True)
        if any(failures) and self.loss_scope == "shard":
            return Coupling(has_custom_gradient=True)
        if any(failures):
            failure = failure or CouplingError(
                f"Another worker failed: {max(filter(None, failures))}"
            )
            failure.add_note(
                "This came from running the step on a few rows, to see whether a split changes its "
                f"numbers. If the step is fine, {_ACCEPT}."
            )
            raise failure
        found = [Coupling.from_json(each) for each in answers if each]
        return Coupling.strictest(found) if found else None

    def _probe_rows(self, batch: Nest, rows: int | None) -> Coupling:
        feed, parts = self.feed, self.parts()
        specs, leaves = map(tf.nest.flatten, (shards.unwrapped(feed.element_spec), batch))
        lengths = {
            size
            for spec, leaf in zip(specs, leaves, strict=True)
            if isinstance(leaf, tf.Tensor) and spec.shape.rank
            for size, static in zip(leaf.shape[1:], spec.shape[1:], strict=True)
            if static is None
        }
        usual = feed.shard_rows(feed.look_ahead(1)[0])
        most = rows or usual // self.placement.rows_multiple
        trial_of = functools.partial(
            Trial, self.objective, self.placement, parts, self.training, batch
        )
        run = functools.partial(probe, trial_of, lengths, usual, most, self._saved)
        with override_attributes(self.objective, summed_terms=()):
            everything = [*parts, *self.objective.metrics.variables()]
            return sandbox.on_one_device(self.placement, everything, run)
