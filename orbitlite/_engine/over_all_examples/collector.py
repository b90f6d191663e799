"""Keeps the rows of an evaluation's steps, gathers them, and calls each metric's function."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Json, Nest
from orbitlite._engine.over_all_examples import arrays, recording
from orbitlite._engine.over_all_examples.loop import CollectingLoop
from orbitlite._engine.over_all_examples.metric import OverAllExamples
from orbitlite._engine.plans.loops import Plan, Program
from orbitlite._placement.placement import Placement

# For each shard of a step and each metric, the name of the result and its flattened arguments.
_Step: TypeAlias = list[tuple[str, list[np.ndarray | None]]]


class Collector:
    """Holds the rows that the `OverAllExamples` metrics of one Evaluator need, on the host."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._metrics: dict[str, OverAllExamples] = {}
        self._structures: dict[str, Nest] = {}  # Of each metric's arguments.
        self._steps: list[_Step] = []

    def build_plan(self, name: str, program: Program, _: object) -> Plan:
        """Takes the place of `loops.build_plan`, whose loops return nothing but a count."""
        return CollectingLoop(name, program, self._metrics, self._keep)

    def results(self, taken_names: Collection[str]) -> dict[str, Nest]:
        """Calls each metric's function on all workers' rows. All return the same, or all raise."""
        by_name, exchange = self._gathered(), self._placement.workers.exchange
        results: dict[str, Json] = {}
        try:
            for name in self._structures:  # A worker that has run no step has none.
                for key, value in self._scores(name, by_name.pop(name)).items():
                    if key in results or key in taken_names:
                        raise ValueError(
                            f"Two results would be called {key!r}. Give the metric {name!r} "
                            "another name, or the dict that it returns other keys."
                        )
                    results[key] = value
        except Exception as error:
            exchange([repr(error), {}])
            raise
        errors, of_workers = zip(*exchange([None, results]), strict=True)
        if failure := next(filter(None, errors), None):
            raise RuntimeError(f"On another worker, an OverAllExamples metric raised {failure}.")
        first: dict[str, Json] = next(filter(None, of_workers), {})
        return {k: np.array(v) if isinstance(v, list) else v for k, v in first.items()}

    def clear(self) -> None:
        self._steps, self._structures = [], {}

    def _keep(self, of_replicas: list[recording.Recorded]) -> None:
        """Keeps the real rows of one step, given what each local replica has recorded."""
        self._steps.append(step := [])
        for recorded in of_replicas:
            for name, updates in recorded.items():
                self._structures[name] = updates[0].arguments
                for rows in filter(lambda rows: np.any(rows.is_real), updates):
                    step.append((name, arrays.real_rows(name, rows)))

    def _gathered(self) -> dict[str, list[list[np.ndarray | None]]]:
        """Returns each metric's arguments for every shard, in order of step, then of replica."""
        steps, exchange = self._steps, self._placement.workers.exchange
        if self._placement.input_context.num_input_pipelines > 1:  # A mesh has gathered them.
            steps += [[]] * (max(exchange(len(steps))) - len(steps))
            for i, step in enumerate(steps):  # One at a time, as a message takes several copies.
                sent = [(name, [*map(arrays.to_json, leaves)]) for name, leaves in step]
                received = [one for of_worker in exchange(sent) for one in of_worker]
                steps[i] = [(name, [*map(arrays.from_json, leaves)]) for name, leaves in received]
        by_name: dict[str, list[list[np.ndarray | None]]] = {}
        for name, leaves in (one for step in steps for one in step):
            by_name.setdefault(name, []).append(leaves)
        self._steps = []
        return by_name

    def _scores(self, name: str, shards: list[list[np.ndarray | None]]) -> dict[str, Json]:
        metric, leaves = self._metrics[name], [*map(arrays.joined, zip(*shards, strict=True))]
        shards.clear()  # The function may need their memory.
        labels, predictions, weights = tf.nest.pack_sequence_as(self._structures[name], leaves)
        keywords = {} if weights is None else {"sample_weight": weights}
        try:
            result = metric.function(labels, predictions, **keywords)
        except Exception as error:
            given = ", ".join(f"{a.dtype}{list(a.shape)}" for a in leaves if a is not None)
            error.add_note(f"The function of the metric {name!r} was called with {given}.")
            raise
        # With several outputs, `name` starts with that of its output, and so does each key.
        is_dict, prefix = isinstance(result, Mapping), name.removesuffix(metric.name)
        return _numbers(
            {f"{prefix}{k}": v for k, v in result.items()} if is_dict else {name: result}
        )


def _numbers(results: Mapping[str, object]) -> dict[str, Json]:
    """Returns each result as a float or as nested lists, and `{"a": {"b": 1}}` as `{"a_b": 1}`."""
    flat: dict[str, Json] = {}
    for name, value in results.items():
        if isinstance(value, Mapping):
            flat |= _numbers({f"{name}_{key}": inner for key, inner in value.items()})
        elif (array := np.asarray(value)).dtype.kind in "biuf":
            flat[name] = array.tolist() if array.ndim else float(array)
        else:
            raise ValueError(
                f"The result {name!r} of an OverAllExamples metric is {value!r:.80}. Return a "
                "number, an array of numbers, or a dict of those."
            )
    return flat
