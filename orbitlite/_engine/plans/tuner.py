"""Decides whether a run that began as a graph goes on under XLA: from facts, memory or trials."""

import dataclasses
import math
from collections.abc import Callable

from orbitlite._base import timing
from orbitlite._base.types import Json
from orbitlite._compat import tf_private
from orbitlite._compat.variables import bytes_of
from orbitlite._engine.plans import cache, choice, obstacles, shapes
from orbitlite._engine.plans.choice import Pace
from orbitlite._engine.plans.loops import GraphLoop, Plan, Program
from orbitlite._engine.plans.shapes import SeenShapes
from orbitlite._engine.plans.trials import Trials
from orbitlite._input import pipelines

_CONVOLUTIONS = ("Conv", "DepthwiseConv")
_SAMPLE_STEPS = 16
_ROUNDS = 3
_CLEAR_LEAD = 0.85
# Waiting for a batch cannot be told from Python's overhead below this.
_MIN_WAIT_SECS = 0.001
_INPUT_BOUND = 0.9
# A step that writes more than this is bound by memory, and gains nothing from a compiled loop.
_LARGE_BYTES = 64 << 20
# Beyond this, a step's time is in its kernels, and not between them.
_KERNEL_BOUND_SECS = 0.02


@dataclasses.dataclass
class Choice:
    """What the tuner has found.

    Attributes:
        name: The plan to go on with.
        reason: Why, in a sentence or more.
        plan: That plan, if trials have compiled it.
        seen: Where a compiled plan notes the shapes of its batches, if they can differ.
        retune_at: The length of run from which it would pay to choose again.
    """

    name: str
    reason: str
    plan: Plan | None = None
    seen: SeenShapes | None = None
    retune_at: float = math.inf


def too_short(run_steps: int, retune_at: float) -> Choice:
    """Returns the choice for a run that cannot repay trials."""
    run = f"A run of {run_steps} steps is" if run_steps else "A run of unknown length begins as"
    return Choice("graph", f"{run} too short to tune.", retune_at=retune_at)


def ruled_out(obstacle: str) -> Choice:
    """Returns the choice for a step that XLA is no use for."""
    return Choice("graph", f"No other was tried, as {obstacle}.")


class Tuner:
    """Chooses a plan, once. All workers reach the same choice.

    Args:
        program: What to run.
        graph: Its `graph` plan.
        pace: How fast that has run.
        loop_steps: The length of the current loop.
        run_steps: The number of steps left in the run.
        is_guessed: Whether that number is only how many it has taken so far.
        clock: Returns the time in seconds.
    """

    def __init__(
        self,
        program: Program,
        graph: GraphLoop,
        pace: Pace,
        *,
        loop_steps: int,
        run_steps: int,
        is_guessed: bool,
        clock: Callable[[], float],
    ) -> None:
        self._program = program
        self._graph = graph
        self._workers = program.placement.workers
        self._pace = Pace(*(max(self._workers.exchange(secs)) for secs in pace))
        self._loop_steps = loop_steps
        self._run_steps = run_steps
        self._is_guessed = is_guessed
        self._clock = clock
        self._seen = None if shapes.are_fixed(program.feed.element_spec) else SeenShapes()

    def choose(self, steps_ahead: int) -> Choice | None:
        """Returns None if the data has ended. It reads no more than `steps_ahead` steps of it."""
        if obstacle := self._obstacle():
            return ruled_out(obstacle)
        if not self._take_sample(min(steps_ahead, _SAMPLE_STEPS)):
            return None
        if found := [*filter(None, self._workers.exchange(shapes.are_too_many(self._shapes)))]:
            return ruled_out(found[0])
        # So that runs choose alike, memory comes first, and keeps all that a timing decides.
        return self._from_memory() or self._from_pace() or self._from_trials()

    def _obstacle(self) -> str | None:
        feed = self._program.feed
        if shapes.may_vary(feed.element_spec) and (feed.window_size > 1 or self._workers.count > 1):
            return "lengths may vary, among the batches of one step"
        if self._program.placement.is_on_cpu and self._is_compiled_already():
            return "on a CPU, XLA adds no speed to a large model with a fused update"
        return obstacles.in_input(feed.element_spec) or obstacles.in_step(self._graph.analysis)

    def _take_sample(self, steps: int) -> bool:
        """Reads the next batches, which the feed then replays. Returns whether there are any."""
        feed = self._program.feed
        first = feed.look_ahead(1)
        start = self._clock()
        batches = feed.look_ahead(steps)
        wait = (self._clock() - start) * len(first) / max(len(batches) - len(first), 1)
        wait = max(self._workers.exchange(wait))
        self._wait_secs = wait if wait > _MIN_WAIT_SECS else 0.0
        self._shapes = [*map(shapes.of, batches)]
        self._shape_count = max(self._workers.exchange(len(set(self._shapes))))
        self._alike = [batch for batch in batches if shapes.of(batch) == self._shapes[0]]
        return any(self._workers.exchange(len(batches)))

    def _situation(self) -> Json:
        """Describes what a plan's speed depends on, beyond the machine. None of it is timed."""
        placement, step = self._program.placement, self._graph.analysis
        return [
            sorted(step.op_counts.items()),
            sorted(str(variable.shape) for variable in step.variables),
            sorted(set(self._shapes)),
            [placement.num_replicas, self._workers.count, placement.is_on_cpu],
            sorted(tf_private.stages_behind(self._program.feed.iterator)),
            self._loop_steps.bit_length(),
        ]

    def _from_memory(self) -> Choice | None:
        plans = ["auto", "graph", *self._candidates()]
        own = cache.recall(self._situation(), plans) if self._workers.is_chief else None
        if (stored := self._workers.exchange(own)[0]) is None:
            return None
        plan, repays_from = stored
        if repays_from > self._run_steps:
            return too_short(self._run_steps, repays_from)
        if plan == "auto":
            return None
        return Choice(plan, "An earlier run of this step chose it.", seen=self._seen)

    def _from_pace(self) -> Choice | None:
        step_secs, is_on_cpu = self._pace.step_secs, self._program.placement.is_on_cpu
        if self._wait_secs > _INPUT_BOUND * step_secs:
            return self._remembered(ruled_out("the steps wait for their input"))
        convolves = any(op.startswith(_CONVOLUTIONS) for op in self._graph.analysis.op_types)
        if is_on_cpu and convolves and step_secs > _KERNEL_BOUND_SECS:
            return self._remembered(ruled_out("XLA's convolutions are slow on a CPU"))
        return None

    def _remembered(self, chosen: Choice, repays_from: int = 0) -> Choice:
        """The next run of this length, or of unknown length, changes its plan at the same step."""
        if math.isfinite(chosen.retune_at):
            decision = cache.Decision("auto", int(chosen.retune_at))
        else:
            steps = self._run_steps if self._is_guessed else min(repays_from, self._run_steps)
            decision = cache.Decision(chosen.name, steps)
        if self._workers.is_chief:
            cache.remember(self._situation(), decision)
        return chosen

    def _from_trials(self) -> Choice:
        start, pace = self._clock(), self._pace
        cost = pace.trial_secs(self._shape_count)
        if (affords_from := pace.affords_from(cost)) > self._run_steps:
            return self._remembered(too_short(self._run_steps, affords_from))
        sample = pipelines.holding(self._alike, self._program.feed.element_spec).cache()
        sample.reduce(0, lambda count, _: count)  # Fills the cache.
        setting = self._seen, sample, self._loop_steps, self._clock
        trials = Trials(self._program, self._graph, *setting)
        dropped: dict[str, str | None] = {}
        with timing.phase("compiling", whole=True), trials.running():
            for name in self._candidates():
                spent = max(self._workers.exchange(self._clock() - start)) if dropped else 0
                if self._loop_settles_it(trials):
                    break
                if pace.affords_from(spent + cost) > self._run_steps:
                    dropped[name] = "the run is too short to try it too"
                else:
                    dropped[name] = trials.admit(name)
                for _ in range(_ROUNDS if name in trials.secs else 0):
                    trials.run_a_round()

        if self._seen:  # A run that recalls the choice has no trials, and must count alike.
            self._seen.clear()
        estimates = self._estimates(trials)
        name = choice.fastest(estimates)
        saved = estimates["graph"] - estimates[name]
        timings = ", ".join(f"{plan} {secs * 1e3:.3g} ms" for plan, secs in estimates.items())
        reason = f"A step takes: {timings}. Tuned in {self._clock() - start:.1f} s."
        reason += "".join(f" Dropped {plan}: {why}." for plan, why in dropped.items() if why)
        chosen = Choice(name, reason, trials.plans[name], self._seen)
        return self._remembered(chosen, choice.repays_from(pace, saved, self._shape_count))

    def _candidates(self) -> list[str]:
        program = self._program
        may_loop = program.is_one_program and not shapes.may_vary(program.feed.element_spec)
        names = ["xla_loop", "xla_step"] if may_loop and not self._is_large() else ["xla_step"]
        return [name for name in names if name in program.placement.plans]

    def _is_large(self) -> bool:
        step = self._graph.analysis
        return sum(map(bytes_of, filter(step.writes, step.variables))) > _LARGE_BYTES

    def _is_compiled_already(self) -> bool:
        """Whether the update is, as a fused one of large weights is. Any other halves under XLA."""
        updates = self._program.updates
        return updates is not None and updates.are_fused() and self._is_large()

    def _estimates(self, trials: Trials) -> dict[str, float]:
        share = 1.0 if self._is_compiled_already() else 0.5
        return choice.step_estimates(trials.secs, self._pace, self._wait_secs, share)

    def _loop_settles_it(self, trials: Trials) -> bool:
        """Whether `xla_loop` is so far ahead that the same steps, called one by one, cannot win."""
        if self._wait_secs or "xla_loop" not in trials.secs:
            return False
        estimates = self._estimates(trials)
        return estimates["xla_loop"] < _CLEAR_LEAD * estimates["graph"]
