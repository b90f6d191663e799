"""Runs a step on the requested plan, or for `"auto"` as a graph until the tuner has chosen."""

import gc
import math
import os
import platform
from collections.abc import Callable, Mapping
from typing import cast

import tensorflow as tf
from absl import logging

from orbitlite._base import runtime, timing
from orbitlite._base.types import Json, Nest
from orbitlite._engine.plans import choice, obstacles, shapes, tuner
from orbitlite._engine.plans.choice import BUDGET, FIRST_STEPS, MIN_STEPS, Pace
from orbitlite._engine.plans.loops import GraphLoop, Plan, Program, build_plan
from orbitlite._placement.placement import Placement

_STEPS_AT_A_TIME = 1000  # Of a loop that runs to the end of the data.


class InnerLoop:
    """Runs training or evaluation steps on a plan, and switches to the plan the tuner picks.

    Attributes:
        plan: The plan in use, or `"auto"` before the first step.
        expected_steps: How many steps the run has left, if that is known.
    """

    def __init__(
        self, program: Program, plan: str, build: Callable[..., Plan] = build_plan
    ) -> None:
        self._build = build
        self._program, placement = program, program.placement
        self._is_tuned = plan == "auto" and placement.tunable
        self.plan = placement.plans[0] if plan == "auto" and not self._is_tuned else plan
        self._retune_at = 0 if self._is_tuned else math.inf  # A length of run.
        self.steps_done = 0
        self._pace = Pace(0, 0)
        self._shapes: shapes.SeenShapes | None = None
        self._is_warm = False
        self.expected_steps: int | None = None
        self._use(self.plan)

    def get_state(self) -> dict[str, Json]:
        """Returns the plan, the hardware that it was chosen on, and the tuner's progress."""
        state = {"name": self.plan, "retune_at": None, "hardware": self._hardware()}
        if math.isfinite(self._retune_at):
            progress = {"steps": self.steps_done, "pace": list(self._pace)}
            return {**state, "retune_at": self._retune_at, **progress}
        if self._shapes:
            return {**state, "steps": self.steps_done, "shapes": self._shapes.read()}
        return state

    def set_state(self, state: Mapping[str, Json]) -> None:
        """Restores the tuned plan on the same hardware, since plans differ in float rounding."""
        exchange = self._program.placement.workers.exchange
        if self._is_tuned and all(exchange(state["hardware"] == self._hardware())):
            self._retune_at = math.inf if state["retune_at"] is None else state["retune_at"]
            self.steps_done, self._pace = state.get("steps", 0), Pace(*state.get("pace", (0, 0)))
            if state["name"] != self.plan or "shapes" in state:
                self._shapes = shapes.SeenShapes(state["shapes"]) if "shapes" in state else None
                self._use(state["name"])
                logging.info("Plan: %s, as in the checkpoint.", self.plan)

    def retrace(self, program: Program) -> None:
        """Replaces the step and its input with `program`, to be traced anew on the same plan."""
        self._program = program
        self._use(self.plan)

    def rule_out_xla(self, obstacle: str) -> None:
        """Makes `plan="auto"` settle on `graph`. `obstacle` is the reason that is logged."""
        if self._is_tuned:
            self._adopt(tuner.ruled_out(obstacle))

    def outlook(self, run_steps: int | None) -> str:
        """Returns text that predicts the plan of a run of `run_steps` steps (None if unknown)."""
        if self.plan != "auto":
            return f"{self.plan}."
        if obstacle := obstacles.in_input(self._program.feed.element_spec):
            return f"graph, as {obstacle}."
        if run_steps is not None and run_steps < MIN_STEPS:
            return f"graph. {tuner.too_short(run_steps, MIN_STEPS).reason}"
        return (
            f"graph for {FIRST_STEPS} steps. Then XLA if it is faster, and finding that out takes "
            f"under {BUDGET:.0%} of the run."
        )

    def run(self, steps: int) -> int:
        """Runs `steps` steps (-1 for all the data), and returns how many ran before data ended."""
        if steps < -1:
            raise ValueError(f"`num_steps` is {steps}. Use a count, or -1 for all of the data.")
        try:
            return self._run(steps)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if self.plan.startswith("xla") and "XLA" in error.message.upper():
                raise _cannot_compile(self.plan, obstacles.gist(error)) from error
            raise
        except (TypeError, AttributeError, NotImplementedError) as error:
            if "symbolic" in str(error).lower():
                error.add_note('To run a step that cannot be traced, set `plan="eager"`.')
            raise

    def _run(self, steps: int) -> int:
        done = 0
        while done != steps:
            wanted = _STEPS_AT_A_TIME if steps == -1 else steps - done
            # A run of unknown length is expected to continue for as long as it has so far.
            run_steps = self.steps_done + (0 if steps == -1 else wanted)
            if self.expected_steps is not None and self.expected_steps > 0:
                run_steps = self.expected_steps
            self._change_plan_if_due(wanted, wanted + done, run_steps)
            burst = min(wanted, self._steps_to_next_check(run_steps))
            done += (taken := self._take(burst))
            self.steps_done += taken
            if self.expected_steps is not None:
                self.expected_steps -= taken
            if taken < burst and self._program.feed.is_exhausted:
                break
        return done

    def _take(self, steps: int) -> int:
        feed, done = self._program.feed, 0
        if feed.element_spec is not self._spec:
            self._use(self.plan)
        if not self._is_warm and self.plan != "eager":
            # A plan compiles in its first step. Taken alone, that can be timed apart from the rest.
            with timing.phase("compiling"):
                start, done = choice.clock(), feed.run(self._plan, 1)
                self._pace = self._pace._replace(first_secs=choice.clock() - start)
                runtime.release_freed_memory()
            self._is_warm = True
            if not done or steps == 1:
                return done
        start, more = choice.clock(), feed.run(self._plan, steps - done)
        if more:
            self._pace = self._pace._replace(step_secs=(choice.clock() - start) / more)
        return done + more

    def _steps_to_next_check(self, run_steps: int) -> int:
        if self._shapes and shapes.may_vary(self._program.feed.element_spec):
            return shapes.CHECK_EVERY - self.steps_done % shapes.CHECK_EVERY
        if run_steps >= self._retune_at and self.steps_done < FIRST_STEPS:
            return FIRST_STEPS - self.steps_done
        return 2**31 - 1

    def _change_plan_if_due(self, steps_ahead: int, loop_steps: int, run_steps: int) -> None:
        if self.plan == "auto":
            self.plan = "graph"
        workers = self._program.placement.workers
        counts = workers.exchange(len(self._shapes.read())) if self._shapes else []
        if (count := max(counts, default=0)) > shapes.MAX_SHAPES:
            reason = f"Batches have come in {count} shapes, each compiled."
            self._adopt(tuner.Choice("graph", reason))
        if run_steps < self._retune_at:
            return
        if run_steps < MIN_STEPS:
            self._adopt(tuner.too_short(run_steps, MIN_STEPS))
        elif self.steps_done >= FIRST_STEPS and self._pace.step_secs:
            graph = cast(GraphLoop, self._plan)  # No other plan is ever tuned again.
            is_guessed = run_steps != self.expected_steps
            tuning = tuner.Tuner(graph, self._pace, loop_steps, run_steps, is_guessed)
            with timing.phase("compiling"):
                if chosen := tuning.choose(steps_ahead):
                    self._adopt(chosen)

    def _adopt(self, chosen: tuner.Choice) -> None:
        was_open, self._retune_at = self._retune_at == 0, chosen.retune_at
        if chosen.name != self.plan:
            self._shapes = None if chosen.name == "graph" else chosen.seen
            self._use(chosen.name, chosen.plan)
        if chosen.plan:  # Traced functions are cycles, so those that lost need the collector.
            gc.collect()
            runtime.release_freed_memory()
        updates, is_final = self._program.updates, math.isinf(chosen.retune_at)
        if updates and (was_open or is_final):
            logging.info("Plan: %s. %s %s", chosen.name, chosen.reason, updates.describe())
        elif is_final:
            logging.info("Plan for evaluation: %s. %s", chosen.name, chosen.reason)

    def _use(self, name: str, plan: Plan | None = None) -> None:
        """Switches to plan `name`, reusing `plan` if compiled. Raises ValueError if unsupported."""
        check_plan(name, self._program.placement, self._program.feed.element_spec)
        self._plan = plan or self._build(name, self._program, self._shapes)
        self.plan, self._spec = name, self._program.feed.element_spec
        self._is_warm = plan is not None  # Trials have compiled it.

    def _hardware(self) -> str:
        devices = ",".join(device.device_type for device in tf.config.list_logical_devices())
        replicas = self._program.placement.num_replicas
        return f"{replicas} replicas; {devices}; {os.cpu_count()} {platform.machine()} cores"


def check_plan(name: str, placement: Placement, element_spec: Nest) -> None:
    if name not in ("auto", *placement.plans):
        raise ValueError(
            f"`plan` is {name!r}, which cannot run on {type(placement.strategy).__name__} with "
            f"{placement.num_replicas} replicas. Use one of {', '.join(placement.plans)}."
        )
    if name.startswith("xla") and (reason := obstacles.in_input(element_spec)):
        raise _cannot_compile(name, reason)


def _cannot_compile(plan: str, reason: str) -> ValueError:
    return ValueError(
        f"`plan` is {plan!r}, but XLA cannot compile this step: {reason}. Use 'graph' or 'auto'."
    )
