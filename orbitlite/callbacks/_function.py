"""Runs the step of a model's own train or test function on the batches of a `Feed`."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import CompiledModel, Nest
from orbitlite._compat import compiled
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._input import shards
from orbitlite._input.feed import Feed, Pulled
from orbitlite._keras.own_function import OwnFunction
from orbitlite._placement.placement import Placement
from orbitlite.callbacks import _private

_Step: TypeAlias = Callable[[Nest], Nest]  # From a batch to its logs.
_Loop: TypeAlias = Callable[[tf.data.Iterator, int], int]


class KerasFunction:
    """Takes the place of Keras's `train_function` or `test_function`, with the same step.

    Keras's function reads its iterator itself. It does not tell how many steps it took, prefetches
    for its replicas, and may run half a step when the data ends. So the loop around the step is
    ours, and no batch is read but those that steps use.

    Args:
        kind: "train" or "test".

    Attributes:
        scope: Returns a context manager to enter around all tracing and all steps.
        logs: What the latest step returned.
    """

    def __init__(self, model: CompiledModel, kind: str, feed: Feed, placement: Placement) -> None:
        self._model, self._kind, self._feed, self._placement = model, kind, feed, placement
        self.scope: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._made_for: tuple[object, object] = None, None
        self.logs: Nest = {}

    def run(self, steps: int) -> int:
        """Takes `steps` steps, or fewer as `Feed.run` does, and returns how many."""
        if compiled.is_stock(self._original):
            return self._feed.run(self._take_steps, steps)
        own = OwnFunction(self._model, self._kind, self._feed, reason=None, latest=self.logs)
        with self.scope():
            done, self.logs = own.run(steps), own.latest
        return done

    def build_metrics(self) -> None:
        """Creates the metrics' variables by tracing the step, unless it cannot be traced."""
        if not compiled.is_stock(self._original):
            return
        with self.scope():
            self._loop()
            if self._is_eager:
                with contextlib.suppress(Exception):
                    self._traced(_private.step_of(self._model, self._kind))

    @property
    def _original(self) -> object:
        return getattr(self._model, f"{self._kind}_function")

    @property
    def _is_eager(self) -> bool:
        return bool(self._model.run_eagerly) or tf.config.functions_run_eagerly()

    def _take_steps(self, iterator: tf.data.Iterator, steps: int) -> int:
        with self.scope():
            return self._loop()(iterator, steps)

    def _loop(self) -> _Loop:
        """Returns the loop, which is made anew for a recompiled model or other shapes."""
        original, spec = self._original, self._feed.element_spec
        if original is not self._made_for[0] or spec is not self._made_for[1]:
            self._made, self._made_for = self._new_loop(), (original, spec)
        return self._made

    def _new_loop(self) -> _Loop:
        model, kind = self._model, self._kind
        if self._is_eager:
            return functools.partial(self._host_loop, _private.step_of(model, kind))
        # They stay with Keras's function, so that another `fit` need not trace the model again.
        steps = vars(self._original).setdefault("orbitlite_steps", {})
        key = repr(self._feed.element_spec)
        try:
            steps[key] = steps.get(key) or _private.step_of(model, kind)
            return self._graph_loop(self._traced(steps[key]))
        except Exception:
            if flavour_of(model) is Flavour.TF_KERAS:
                raise
        # Keras 3.16 traces for each batch's own shape, which a model may rely on.
        return functools.partial(self._host_loop, _private.step_of(model, kind))

    def _traced(self, step: _Step) -> tf.types.experimental.ConcreteFunction:
        """Traces `step` once for all batches, so its rounding is the same wherever a run starts."""
        on_pulled = graph_function(lambda pulled: step(self._batch(pulled)))
        return on_pulled.get_concrete_function(self._feed.nothing())

    def _graph_loop(self, step: tf.types.experimental.ConcreteFunction) -> _Loop:
        box, feed = tf.experimental.Optional, self._feed
        logs_spec = tf.nest.map_structure(tf.type_spec_from_value, step.structured_outputs)

        def loop(iterator: tf.data.Iterator, steps: tf.Tensor) -> Nest:
            def body(done: tf.Tensor, _: tf.Tensor, logs: tf.experimental.Optional) -> Nest:
                has_data = self._has_data(pulled := feed.pull(iterator))
                logs = tf.cond(has_data, lambda: box.from_value(step(pulled)), lambda: logs)
                return done + tf.cast(has_data, tf.int32), has_data, logs

            start = tf.constant(0), tf.constant(True), box.empty(logs_spec)
            done, _, logs = tf.while_loop(lambda done, more, _: more & (done < steps), body, start)
            return done, logs

        specs = tf.data.IteratorSpec(feed.element_spec), tf.TensorSpec([], tf.int32)
        traced = graph_function(loop).get_concrete_function(*specs)

        def run(iterator: tf.data.Iterator, steps: int) -> int:
            count, logs = traced(iterator, tf.constant(steps))
            if done := int(count):
                self.logs = logs.get_value()
            return done

        return run

    def _host_loop(self, step: _Step, iterator: tf.data.Iterator, steps: int) -> int:
        pulls = (self._feed.pull(iterator) for _ in range(steps))
        done = 0
        for pulled in itertools.takewhile(self._has_data, pulls):
            self.logs, done = step(self._batch(pulled)), done + 1
        return done

    def _has_data(self, pulled: Pulled) -> tf.Tensor:
        """Whether any worker has a batch for this step."""
        placement, has_data = self._placement, pulled[0].has_value()
        if self._feed.is_global or placement.workers.count == 1:
            return has_data
        flags = [tf.cast(has_data, tf.int32)] * len(placement.local_replicas)
        return placement.first(placement.run(placement.all_sum, flags)) > 0

    def _batch(self, pulled: Pulled) -> Nest:
        """Returns one step's input as Keras's function would read it: with a part per replica."""
        feed, placement = self._feed, self._placement
        may_lack = not feed.is_global and placement.num_replicas > 1
        own = [shard for (shard,) in feed.shards(pulled, has_data=not may_lack)]
        batches = [(shards.trimmed(shard) if may_lack else shard).batch for shard in own]
        if placement.num_replicas == 1:
            return batches[0]

        def distribute(*parts: tf.Tensor | None) -> Nest:
            if parts[0] is None:
                return None
            by_id = dict(zip(placement.local_replicas, parts, strict=True))
            per_replica = placement.strategy.experimental_distribute_values_from_function
            return per_replica(lambda context: by_id[context.replica_id_in_sync_group])

        return tf.nest.map_structure(distribute, *batches)
