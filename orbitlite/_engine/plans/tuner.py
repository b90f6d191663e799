"""Decides whether a run that started as a graph switches to XLA: by rules, a cache or trials."""

import dataclasses
import math

from orbitlite._base import timing
from orbitlite._base.types import Json
from orbitlite._compat import tf_private
from orbitlite._engine.plans import cache, choice, obstacles, shapes
from orbitlite._engine.plans.loops import GraphLoop, Plan
from orbitlite._engine.plans.trials import Trials
from orbitlite._input import pipelines
from orbitlite._variables.queries import bytes_of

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
    """The tuner's verdict: the name of the plan to use, and the reason to log."""

    name: str
    reason: str
    plan: Plan | None = None  # The plan itself, if trials have compiled it.
    seen: shapes.SeenShapes | None = None  # Where a compiled plan records its batches' shapes.
    retune_at: float = math.inf  # The length of run from which it would pay to choose again.


def too_short(run_steps: int, retune_at: float) -> Choice:
    run = f"A run of {run_steps} steps is" if run_steps else "A run of unknown length begins as"
    return Choice("graph", f"{run} too short to tune.", retune_at=retune_at)


def ruled_out(obstacle: str) -> Choice:
    return Choice("graph", f"No other was tried, as {obstacle}.")


@dataclasses.dataclass
class Tuner:
    """Chooses the plan of a training or evaluation loop, once. All workers choose alike.

    Attributes:
        loop_steps: The length of the current loop.
        run_steps: The number of steps left in the run.
        is_guessed: Whether `run_steps` is a guess: the number of steps taken so far.
    """

    graph: GraphLoop
    pace: choice.Pace
    loop_steps: int
    run_steps: int
    is_guessed: bool

    def __post_init__(self) -> None:
        self.program, self._workers = self.graph.program, self.graph.program.placement.workers
        self.pace = choice.Pace(*(max(self._workers.exchange(secs)) for secs in self.pace))
        is_fixed = shapes.are_fixed(self.program.feed.element_spec)
        self._seen = None if is_fixed else shapes.SeenShapes()

    def choose(self, steps_ahead: int) -> Choice | None:
        """Picks a plan, sampling at most `steps_ahead` steps' batches. None if the data ended."""
        if obstacle := self._obstacle():
            return ruled_out(obstacle)
        if not self._take_sample(min(steps_ahead, _SAMPLE_STEPS)):
            return None
        if found := [*filter(None, self._workers.exchange(obstacles.in_shapes(self._shapes)))]:
            return ruled_out(found[0])
        # So that runs choose alike, the cache comes first, and holds all that a timing decides.
        return self._from_cache() or self._from_pace() or self._from_trials()

    def _obstacle(self) -> str | None:
        feed = self.program.feed
        if shapes.may_vary(feed.element_spec) and (feed.window_size > 1 or self._workers.count > 1):
            return "lengths may vary, among the batches of one step"
        if self.program.placement.is_on_cpu and self._is_compiled_already():
            return "on a CPU, XLA adds no speed to a large model with a fused update"
        return obstacles.in_input(feed.element_spec) or obstacles.in_step(self.graph.analysis)

    def _take_sample(self, steps: int) -> bool:
        """Peeks at `steps` steps' batches, noting shapes and read time. False if none are left."""
        feed = self.program.feed
        first = feed.look_ahead(1)
        start = choice.clock()
        batches = feed.look_ahead(steps)
        wait = (choice.clock() - start) * len(first) / max(len(batches) - len(first), 1)
        wait = max(self._workers.exchange(wait))
        self._wait_secs = wait if wait > _MIN_WAIT_SECS else 0.0
        self._shapes = [*map(shapes.of, batches)]
        self._shape_count = max(self._workers.exchange(len(set(self._shapes))))
        self._alike = [batch for batch in batches if shapes.of(batch) == self._shapes[0]]
        return any(self._workers.exchange(len(batches)))

    def _cache_key(self) -> Json:
        """Describes what a plan's speed depends on, beyond the machine. None of it is timed."""
        placement, step = self.program.placement, self.graph.analysis
        return [
            sorted(step.op_counts.items()),
            sorted(str(variable.shape) for variable in step.variables),
            sorted(set(self._shapes)),
            [placement.num_replicas, self._workers.count, placement.is_on_cpu],
            sorted(tf_private.pipeline_stages(self.program.feed.iterator)),
            self.loop_steps.bit_length(),
        ]

    def _from_cache(self) -> Choice | None:
        plans = ["auto", "graph", *self._candidates()]
        own = cache.load(self._cache_key(), plans) if self._workers.is_chief else None
        if (stored := self._workers.exchange(own)[0]) is None:
            return None
        plan, repays_from = stored
        if repays_from > self.run_steps:
            return too_short(self.run_steps, repays_from)
        if plan == "auto":
            return None
        return Choice(plan, "An earlier run of this step chose it.", seen=self._seen)

    def _from_pace(self) -> Choice | None:
        step_secs, is_on_cpu = self.pace.step_secs, self.program.placement.is_on_cpu
        if self._wait_secs > _INPUT_BOUND * step_secs:
            return self._cached(ruled_out("the steps wait for their input"))
        convolves = any(op.startswith(_CONVOLUTIONS) for op in self.graph.analysis.op_types)
        if is_on_cpu and convolves and step_secs > _KERNEL_BOUND_SECS:
            return self._cached(ruled_out("XLA's convolutions are slow on a CPU"))
        return None

    def _cached(self, chosen: Choice, repays_from: int = 0) -> Choice:
        """Caches and returns `chosen`, so that a rerun switches its plan at the same step."""
        if math.isfinite(chosen.retune_at):
            decision = cache.Decision("auto", int(chosen.retune_at))
        else:
            steps = self.run_steps if self.is_guessed else min(repays_from, self.run_steps)
            decision = cache.Decision(chosen.name, steps)
        if self._workers.is_chief:
            cache.store(self._cache_key(), decision)
        return chosen

    def _from_trials(self) -> Choice:
        start, pace = choice.clock(), self.pace
        cost = pace.trial_secs(self._shape_count)
        if (affords_from := pace.affords_from(cost)) > self.run_steps:
            return self._cached(too_short(self.run_steps, affords_from))
        sample = pipelines.dataset_of(self._alike, self.program.feed.element_spec).cache()
        sample.reduce(0, lambda count, _: count)  # Fills the cache.
        trials = Trials(self.graph, self._seen, sample.repeat(), self.loop_steps)
        dropped: dict[str, str | None] = {}
        with timing.phase("compiling", whole=True), trials.running():
            for name in self._candidates():
                spent = max(self._workers.exchange(choice.clock() - start)) if dropped else 0
                if self._is_xla_loop_far_ahead(trials):
                    break
                if pace.affords_from(spent + cost) > self.run_steps:
                    dropped[name] = "the run is too short to try it too"
                else:
                    dropped[name] = trials.admit(name)
                for _ in range(_ROUNDS if name in trials.secs else 0):
                    trials.run_a_round()

        if self._seen:  # A run that loads the choice has no trials, and must count alike.
            self._seen.clear()
        estimates = self._estimates(trials)
        name = choice.fastest(estimates)
        saved = estimates["graph"] - estimates[name]
        timings = ", ".join(f"{plan} {secs * 1e3:.3g} ms" for plan, secs in estimates.items())
        reason = f"A step takes: {timings}. Tuned in {choice.clock() - start:.1f} s."
        reason += "".join(f" Dropped {plan}: {why}." for plan, why in dropped.items() if why)
        chosen = Choice(name, reason, trials.plans[name], self._seen)
        return self._cached(chosen, math.ceil(cost / saved) if saved > 0 else 0)

    def _candidates(self) -> list[str]:
        program = self.program
        may_loop = program.is_one_program and not shapes.may_vary(program.feed.element_spec)
        names = ["xla_loop", "xla_step"] if may_loop and not self._is_large() else ["xla_step"]
        return [name for name in names if name in program.placement.plans]

    def _is_large(self) -> bool:
        step = self.graph.analysis
        return sum(map(bytes_of, filter(step.writes, step.variables))) > _LARGE_BYTES

    def _is_compiled_already(self) -> bool:
        """Whether XLA has little to gain: the model is large, and its update is fused anyway."""
        updates = self.program.updates
        return updates is not None and updates.are_fused() and self._is_large()

    def _estimates(self, trials: Trials) -> dict[str, float]:
        share = 1.0 if self._is_compiled_already() else 0.5
        return choice.step_estimates(trials.secs, self.pace, self._wait_secs, share)

    def _is_xla_loop_far_ahead(self, trials: Trials) -> bool:
        """Whether `xla_loop` beats `graph` by so much that `xla_step` is not worth timing."""
        if self._wait_secs or "xla_loop" not in trials.secs:
            return False
        estimates = self._estimates(trials)
        return estimates["xla_loop"] < _CLEAR_LEAD * estimates["graph"]
