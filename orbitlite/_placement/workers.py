"""The workers of one job: which is the chief, and how they exchange small values."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Json, Strategy

_MULTI_WORKER = (
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.experimental.MultiWorkerMirroredStrategy,
)


@dataclasses.dataclass(frozen=True)
class Workers:
    """The processes that run the same program synchronously. By default, only this one."""

    index: int = 0  # This process's rank.
    count: int = 1
    _exchange: Callable[[Json], list[Json]] | None = None  # The collective, for several processes.

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def exchange(self, value: Json) -> list[Json]:
        """All-gathers a small JSON value, and returns each worker's in order of rank.

        This is a collective: every worker must call it, at the same point of the program.
        """
        return self._exchange(value) if self._exchange and self.count > 1 else [value]


class OwnPlacement:
    """Base class of what users pass in place of a `tf.distribute` strategy, such as `Sharding`."""

    placement: Any
    scope: Callable[..., contextlib.AbstractContextManager[object]]


def workers_of(strategy: Strategy) -> Workers:
    """Returns the workers behind any strategy, also one that the engine cannot run on."""
    if isinstance(strategy, OwnPlacement):
        return strategy.placement.workers
    return _of_cluster(strategy) if isinstance(strategy, _MULTI_WORKER) else Workers()


def is_chief(strategy: Strategy | None = None) -> bool:
    """Whether this process is the one that writes summaries, metrics and exports.

    Args:
        strategy: The job's strategy. Without it, the one in scope decides; outside any scope,
            `TF_CONFIG` does, and a process that belongs to no cluster is its own chief.
    """
    if strategy is not None or tf.distribute.has_strategy():
        return workers_of(strategy or tf.distribute.get_strategy()).is_chief
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    jobs = resolver.cluster_spec().jobs
    if not jobs or resolver.task_type in ("chief", "evaluator"):
        return True
    return "chief" not in jobs and (resolver.task_type, resolver.task_id) == ("worker", 0)


@functools.cache
def _of_cluster(strategy: tf.distribute.Strategy) -> Workers:
    devices = len(strategy.extended.worker_devices)
    if (count := strategy.num_replicas_in_sync // devices) == 1:
        return Workers()

    @tf.function(autograph=False)  # Called eagerly, `strategy.gather` would trace each time.
    def gather(line: tf.Tensor) -> tf.Tensor:
        copies = strategy.experimental_distribute_values_from_function(lambda _: line)
        return strategy.gather(copies, axis=0)

    traced = functools.cache(lambda: gather.get_concrete_function(tf.TensorSpec([None], tf.int32)))

    def exchange(value: Json) -> list[Json]:
        line = np.frombuffer(f"{json.dumps(value)}\n".encode(), np.uint8).astype(np.int32)
        lines = traced()(tf.constant(line)).numpy().astype(np.uint8).tobytes().splitlines()
        return [json.loads(text) for text in lines[::devices]]

    resolver = strategy.cluster_resolver
    follows_chief = resolver.task_type != "chief" and "chief" in resolver.cluster_spec().jobs
    return Workers(int(resolver.task_id) + follows_chief, count, exchange)
