"""The tuner of `predict`, which times real batches, since predicting changes no state."""

import collections
from collections.abc import Callable

import tensorflow as tf
from absl import logging

from orbitlite._base.types import Nest
from orbitlite._engine.plans import choice, obstacles, shapes
from orbitlite._graph.traced_step import TracedStep

_RACED_CALLS = 6


class TunedCall:
    """Calls a prediction function as a graph, tries XLA on a long input, and keeps the faster.

    Args:
        trace: Takes `jit_compile`, and returns the traced function of a batch.
        batches: The number of batches, or a negative number if it is unknown.
    """

    def __init__(self, trace: Callable[[bool], Callable[[Nest], Nest]], batches: int) -> None:
        self._trace, self._batches = trace, batches
        self._plan, self._functions = "graph", {"graph": trace(False)}
        self._is_tuning = True
        self._calls = 0
        self._shapes: set[shapes.Shape] = set()
        self._secs: dict[str, list[tuple[shapes.Shape, float]]] = collections.defaultdict(list)

    def __call__(self, batch: Nest) -> Nest:
        if self._is_tuning or self._plan != "graph":
            self._reconsider(batch)
        start, plan = choice.clock(), self._plan
        try:
            result = self._functions[plan](batch)
        except tf.errors.OpError as error:
            if plan == "graph":
                raise
            self._decide("graph", f"xla_step does not compile ({obstacles.gist(error)}).")
            return self(batch)
        if self._is_tuning:
            tf.nest.flatten(result)[0].numpy()  # Waits for a GPU, which runs behind the host.
            self._secs[plan].append((shapes.of(batch), choice.clock() - start))
        self._calls += 1
        return result

    def _reconsider(self, batch: Nest) -> None:
        self._shapes.add(shapes.of(batch))
        if len(self._shapes) > shapes.MAX_SHAPES:
            self._decide("graph", f"Batches have come in {len(self._shapes)} shapes.")
        elif self._is_tuning and len(self._secs["xla_step"]) == _RACED_CALLS:
            self._compare()
        elif self._is_tuning and self._plan == "graph" and self._calls >= choice.FIRST_STEPS:
            self._try_xla()

    def _try_xla(self) -> None:
        timed = self._secs["graph"]
        pace = choice.Pace(timed[0][1], min(secs for _, secs in timed[-choice.FIRST_STEPS :]))
        left = self._calls if self._batches < 0 else self._batches - self._calls
        if pace.affords_from(pace.trial_secs(len(self._shapes))) > left:
            self._is_tuning = self._batches < 0
        elif obstacle := obstacles.in_step(TracedStep.of(self._functions["graph"])):
            self._decide("graph", f"No other was tried, as {obstacle}.")
        else:
            self._plan, self._functions["xla_step"] = "xla_step", self._trace(True)

    def _compare(self) -> None:
        common = collections.Counter(shape for shape, _ in self._secs["xla_step"]).most_common()[0]
        best = {
            plan: min((secs for shape, secs in timed if shape == common[0]), default=0.0)
            for plan, timed in self._secs.items()
        }
        timings = ", ".join(f"{plan} {secs * 1e3:.3g} ms" for plan, secs in best.items())
        self._decide(choice.fastest(best), f"A batch takes: {timings}.")

    def _decide(self, plan: str, reason: str) -> None:
        self._plan, self._is_tuning = plan, False
        logging.info("Plan for prediction: %s. %s", plan, reason)
