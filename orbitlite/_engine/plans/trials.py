"""Times plans on the user's own step and batches, and then restores all that the steps wrote."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterator

import tensorflow as tf

from orbitlite._base import runtime
from orbitlite._engine.plans import choice, obstacles
from orbitlite._engine.plans.loops import GraphLoop, Plan, build_plan
from orbitlite._engine.plans.shapes import SeenShapes

_ROUND_SECS = 0.06
# A candidate this many times slower than the best so far is dropped at once.
_HOPELESS = 3.0


@dataclasses.dataclass
class Trials:
    """Times XLA plans against the `graph` plan. All workers use the slowest worker's timings.

    Attributes:
        graph: The `graph` plan, which has run before.
        seen: Where a candidate records the shapes of its batches, if they can differ.
        sample: A few batches, repeated for ever.
        loop_steps: The most steps that the run takes in one call.
        plans: The plans that are still candidates, by name.
        secs: The best time of a step on each candidate: noise only ever adds time.
    """

    graph: GraphLoop
    seen: SeenShapes | None
    sample: tf.data.Dataset
    loop_steps: int

    def __post_init__(self) -> None:
        self.program = self.graph.program
        self.plans: dict[str, Plan] = {"graph": self.graph}
        self.secs: dict[str, float] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Context manager that suspends optimizer updates for the trials, and first times `graph`.

        Weights and slots therefore need no copy. Other variables that a step writes, such as
        metrics, BatchNorm's statistics and the step counter, are restored on exit.
        """
        step, updates = self.graph.analysis, self.program.updates
        written = step.written - (updates.untouched() if updates else set())
        copies = [copy for v in step.variables for copy in self.program.placement.copies(v)]
        before = {id(c): (c, c.read_value()) for c in copies if id(c.handle) in written}
        self._written = min((copy for copy, _ in before.values()), key=lambda v: v.shape.rank or 0)
        try:
            if updates:
                updates.suspend()
            self.secs["graph"] = self._time(self.graph, 1, iter(self.sample))
            self.run_a_round()
            yield
        finally:
            for copy, value in before.values():
                copy.assign(value)

    def admit(self, name: str) -> str | None:
        """Compiles and times plan `name`. Returns None to keep it, or why it was dropped."""
        runtime.release_freed_memory()
        plan, iterator = build_plan(name, self.program, self.seen), iter(self.sample)
        try:
            plan(iterator, 1)
            failure = None
        except Exception as error:  # The graph plan ran, so compiling is to blame.
            failure = f"it does not compile ({obstacles.gist(error)})"
        if failures := list(filter(None, self.program.placement.workers.exchange(failure))):
            return failures[0]
        # The median of three new batches. XLA compiles some steps again for each value of a batch,
        # which the rounds would not see: they repeat their batches.
        best = min(self.secs.values())
        limit = _HOPELESS * best + _ROUND_SECS / 2  # One step bears a whole call's cost.
        looks = [self._time(plan, 1, iterator) for _ in range(2)]
        if min(looks) <= limit < max(looks):
            looks.append(self._time(plan, 1, iterator))
        if (secs := statistics.median(looks)) > limit:
            return f"it is {secs / best:.0f} times slower"
        self.plans[name], self.secs[name] = plan, secs
        return None

    def run_a_round(self) -> None:
        """Times each remaining plan once more. Alternating spreads the machine's noise evenly."""
        steps = min(self.loop_steps, math.ceil(_ROUND_SECS / min(self.secs.values())))
        for name, plan in self.plans.items():
            self.secs[name] = min(self.secs[name], self._time(plan, steps, iter(self.sample)))

    def _time(self, plan: Plan, steps: int, iterator: tf.data.Iterator) -> float:
        start = choice.clock()
        plan(iterator, steps)
        self._written.numpy()  # Waits for a GPU, which runs behind the host.
        return max(self.program.placement.workers.exchange(choice.clock() - start)) / steps
