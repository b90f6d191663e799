"""The loop of an evaluation whose steps return rows: Python launches one step at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._compat.patches import override_attributes
from orbitlite._engine.over_all_examples import recording
from orbitlite._engine.over_all_examples.metric import OverAllExamples
from orbitlite._engine.plans.loops import Program
from orbitlite._input.shards import Shard, trimmed
from orbitlite._placement.replicas import spec_of


@dataclasses.dataclass(eq=False)
class CollectingLoop:
    """Runs each step as `plan` would, on any placement, and hands its rows to `keep`."""

    plan: str
    program: Program
    metrics: dict[str, OverAllExamples]  # Filled in, by name, as the step is traced.
    keep: Callable[[list[recording.Recorded]], None]  # Takes the rows of each local replica.

    def __call__(self, iterator: tf.data.Iterator, steps: int) -> int:
        read, step = (self._read, self._step) if self.plan == "eager" else self._traced
        ends_together = self.program.gathers or self.program.feed.source.has_worker_batches
        for done in range(steps):
            has_data, shards = read(iterator)
            if ends_together:  # A collective needs every worker.
                has_data = any(self.program.placement.workers.exchange(bool(has_data)))
            if not has_data:
                return done
            self.keep(step(shards))
        return steps

    @functools.cached_property
    def _traced(self) -> tuple[Callable[..., Nest], Callable[..., Nest]]:
        iterator = tf.data.IteratorSpec(self.program.feed.element_spec)
        read = graph_function(self._read).get_concrete_function(iterator)
        if self.program.placement.is_mesh:
            return read, self._on_mesh()
        step: Any = self.program.placement.launcher(self._step)
        specs = tf.nest.map_structure(spec_of, read.structured_outputs[1])
        return read, step.get_concrete_function(specs)

    def _on_mesh(self) -> Callable[..., Nest]:
        """Returns the step of a mesh, which masks a batch's padding or else must not get it."""
        feed, placement = self.program.feed, self.program.placement

        def masking(shards: list[list[Shard]]) -> list[recording.Recorded]:
            with override_attributes(placement, pads=True):
                return self._step(shards)

        padded, exact = placement.launcher(masking), placement.launcher(self._step)
        return lambda shards: (
            padded(shards) if feed.tolerates_padding else exact([[*map(trimmed, shards[0])]])
        )

    def _read(self, iterator: tf.data.Iterator) -> tuple[tf.Tensor, list[list[Shard]]]:
        pulled = self.program.feed.pull(iterator)
        return pulled[0].has_value(), self.program.feed.shards(pulled, has_data=False)

    def _step(self, shards: list[list[Shard]]) -> list[recording.Recorded]:
        def on_replica(own: list[Shard]) -> recording.Recorded:
            with recording.recording(own[0], self.metrics) as rows:
                self.program.plain_step(own, compiles_parts=self.plan.startswith("xla"))
            return rows

        placement = self.program.placement
        rows = placement.run(on_replica, shards)
        is_alone = placement.num_replicas == 1
        return [rows] if is_alone else [*placement.strategy.experimental_local_results(rows)]
