"""Runs the step of a model's own train or test function on the batches of a `Feed`."""

import contextlib
import functools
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

_Step: TypeAlias = Callable[[Pulled], Nest]  # Returns the logs.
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
                    self._traced(self._new_step())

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
        if self._is_eager:
            return functools.partial(self._host_loop, self._new_step())
        # They stay with Keras's function, so that another `fit` need not trace the model again.
        copies = vars(self._original).setdefault("orbitlite_steps", {})
        if (key := (repr(self._feed.element_spec), self._feed.fixed_rows())) not in copies:
            copies[key] = _private.step_of(self._model, self._kind)
        try:
            step = self._traced(lambda pulled: copies[key](self._batch(pulled)))
        except Exception:
            if flavour_of(self._model) is Flavour.TF_KERAS:
                raise
            # Keras 3.16 traces for each batch's own shape, which a model may rely on.
            return functools.partial(self._host_loop, self._new_step())
        # A graph loop cannot call a function that has collectives: it loses their instance keys.
        if self._placement.num_replicas > 1:
            return functools.partial(self._host_loop, step)
        return self._graph_loop(step)

    def _new_step(self) -> _Step:
        step = _private.step_of(self._model, self._kind)
        return lambda pulled: step(self._batch(pulled))

    def _traced(self, step: _Step) -> tf.types.experimental.ConcreteFunction:
        """Traces `step` once for all batches, so its rounding is the same wherever a run starts."""
        return graph_function(step).get_concrete_function(self._feed.nothing())

    def _graph_loop(self, step: tf.types.experimental.ConcreteFunction) -> _Loop:
        box, feed = tf.experimental.Optional, self._feed
        # The logs go with a number, since an optional must hold a tensor and they may have none.
        logs_spec = tf.nest.map_structure(tf.type_spec_from_value, (0, step.structured_outputs))

        def loop(iterator: tf.data.Iterator, steps: tf.Tensor) -> Nest:
            def body(done: tf.Tensor, _: tf.Tensor, logs: tf.experimental.Optional) -> Nest:
                has_data = (pulled := feed.pull(iterator))[0].has_value()
                logs = tf.cond(has_data, lambda: box.from_value((0, step(pulled))), lambda: logs)
                return done + tf.cast(has_data, tf.int32), has_data, logs

            start = tf.constant(0), tf.constant(True), box.empty(logs_spec)
            done, _, logs = tf.while_loop(lambda done, more, _: more & (done < steps), body, start)
            return done, logs

        specs = tf.data.IteratorSpec(feed.element_spec), tf.TensorSpec([], tf.int32)
        traced = graph_function(loop).get_concrete_function(*specs)

        def run(iterator: tf.data.Iterator, steps: int) -> int:
            count, logs = traced(iterator, tf.constant(steps))
            if done := int(count):
                _, self.logs = logs.get_value()
            return done

        return run

    def _host_loop(self, step: _Step, iterator: tf.data.Iterator, steps: int) -> int:
        for done in range(steps):
            pulled = self._feed.pull(iterator)
            has_data = bool(pulled[0].has_value())
            if not self._feed.is_global:  # The workers' shares may differ in length.
                has_data = any(self._placement.workers.exchange(has_data))
            if not has_data:
                return done
            self.logs = step(pulled)
        return steps

    def _batch(self, pulled: Pulled) -> Nest:
        """Returns one step's input as Keras's function would read it: with a part per replica."""
        feed, placement = self._feed, self._placement
        may_lack = not feed.is_global and placement.num_replicas > 1
        own = [shard for (shard,) in feed.shards(pulled, has_data=not may_lack)]
        batches = [(shards.trimmed(shard) if may_lack else shard).batch for shard in own]
        rows = feed.fixed_rows() if feed.is_global and feed.source.has_full_batches else None
        if rows and rows % placement.num_replicas == 0:  # A step may rely on it, as with Keras.
            batches = _with_static_rows(batches, rows // placement.num_replicas)
        if placement.num_replicas == 1:
            return batches[0]

        def distribute(*parts: tf.Tensor | None) -> Nest:
            if parts[0] is None:
                return None
            by_id = dict(zip(placement.local_replicas, parts, strict=True))
            per_replica = placement.strategy.experimental_distribute_values_from_function
            return per_replica(lambda context: by_id[context.replica_id_in_sync_group])

        return tf.nest.map_structure(distribute, *batches)


def _with_static_rows(batches: Nest, rows: int) -> Nest:
    def shaped(leaf: Nest) -> Nest:
        is_open = isinstance(leaf, tf.Tensor) and leaf.shape.rank and leaf.shape[0] is None
        return tf.ensure_shape(leaf, [rows, *leaf.shape[1:]]) if is_open else leaf

    return tf.nest.map_structure(shaped, batches)
