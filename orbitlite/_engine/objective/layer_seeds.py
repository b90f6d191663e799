"""Hands out the seeds of a forward pass: to random layers, `tf.random` ops and `step_seed`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat import tf_private
from orbitlite._compat.patches import PerThread, patched
from orbitlite._compat.seeds import drawing_from, generators_of, given_seed
from orbitlite._engine.objective import _private
from orbitlite._engine.objective.seeds import RunSeed
from orbitlite._graph import rewriting, row_draws
from orbitlite._graph.passes.interface import Microbatch
from orbitlite._graph.random_ops import stateless_random_ops
from orbitlite._input.shards import count_rows
from orbitlite._input.windows import Window
from orbitlite._placement.placement import Placement

T = TypeVar("T")
# The static shape of each draw of a traced step. None for one that a split would change.
DrawnShapes = list[tf.TensorShape | None]
Calls = dict[int, int | None]  # How many seeds each layer has drawn. None: a variable counts them.

_OPS = -1  # The index of the `tf.random` ops, after the layers'.


@dataclasses.dataclass
class _Draws:
    """The seeds that have been drawn so far in one shard's forward pass.

    Attributes:
        table: Each layer's base seed, in a row. If the batch is split, two more rows follow: the
            batch's seed and the `position`.
        position: The shard's first row in the batch, and its number of rows.
        graph: Where the forward pass is traced, or None if it runs eagerly.
        given: The seeds of the traced ops that have a `seed` argument, by their graph and that.
    """

    table: tf.Tensor
    position: tf.Tensor | None
    calls: Calls
    graph: tf.Graph | None
    given: dict[object, tf.Tensor] = dataclasses.field(default_factory=dict)

    def at_top_level(self) -> contextlib.AbstractContextManager[object]:
        """Context manager for ops that run before the loop or function that is being traced."""
        return self.graph.as_default() if self.graph else tf.init_scope()

    def may_compile(self) -> bool:
        """Whether XLA may compile an op made now. All plans share a user's `tf.function`."""
        is_traced = not tf.executing_eagerly()
        return is_traced and (tf_private.is_in_xla() or not _private.is_inline_in(self.graph))


class LayerSeeds:
    """Supplies the seeds of dropout and all else that is random, while a Trainer runs a step.

    By default Keras 3 draws the same masks on all replicas, and tf_keras cannot repeat them. Here
    a seed is the layer's base seed for this step, plus the number of the call. That number is
    fixed while tracing, so a seed reads and writes no state. `row_draws.py` then gives each shard
    its own rows of the numbers.

    Tracing cannot number the calls in a loop, a branch or a `tf.function` of the model's own. A
    layer that is called there counts in a variable instead, which gives it the same seeds.

    Attributes:
        counters: Each layer's variable: its latest seed, and the shard's position.
    """

    def __init__(self, models: Sequence[object], run_seed: RunSeed, placement: Placement) -> None:
        self._run_seed, self._placement = run_seed, placement
        self._generators = generators_of(*models)
        self.counters = [tf.Variable([0] * 4, False, dtype=tf.int64) for _ in self._generators]
        self._counting: set[int] = set()  # Never shrinks: a `tf.function` keeps its trace.
        # A trace that a model's `tf.function` has from before would not use these seeds.
        self._trace_owner = object() if self._generators else None
        self._inspected: list[row_draws.ShardSeed | None] | None = None
        self._current: PerThread[_Draws | None] = PerThread(None)  # A replica has a thread.
        # Layers that were given equal seeds draw equal numbers, as paired augmentations need.
        first: dict[int, int] = {}
        given = enumerate(map(given_seed, self._generators))
        self._rows = [i if seed is None else first.setdefault(seed, i) for i, seed in given]

    @property
    def by_row(self) -> bool:
        """Whether draws follow from rows. On a mesh DTensor gives each device its own numbers."""
        return self._run_seed.by_row and not self._placement.is_mesh

    @property
    def written(self) -> list[tf.Variable]:
        """The variables that drawing may write. Each shard's forward pass sets them anew."""
        return [*self.counters, self._run_seed.op_counter]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Context manager in which the random layers take their seeds from this object."""
        with contextlib.ExitStack() as stack:
            for layer, generator in enumerate(self._generators):
                stack.enter_context(drawing_from(generator, functools.partial(self._draw, layer)))
            yield

    @contextlib.contextmanager
    def inspecting(self) -> Iterator[DrawnShapes]:
        """Context manager for a trace that will not run. On exit, its list has what was drawn."""
        shapes: DrawnShapes = []
        seeds: list[row_draws.ShardSeed | None] = []
        with patched(self, _counting=set(self._counting), _trace_owner=object(), _inspected=seeds):
            yield shapes
        for seed in seeds:
            shapes += seed.traced_shapes() if seed else [None]

    # Traced, on a replica.

    def for_shard(self, window: Window, index: int | tf.Tensor) -> tf.Tensor | None:
        """Returns the `table` of shard `index` of `window`."""
        batch, start = window.origin(index) if window.origin else (index, None)
        seed = self._run_seed.for_batch(batch)
        if self.by_row and window.totals is not None:
            replica, replicas = self._placement.replica_id(), self._placement.num_replicas
            start = window.first_row(batch, replica, replicas) + (0 if start is None else start)
            # Rows of another length would start amid the numbers of other rows.
            seed = self._run_seed.for_stream(batch * window.differs_from_first(index))
        elif self.by_row and start is None and window.size > 1:
            start = 0  # The table has to carry the batch's seed, for `tf.random` ops.
        if start is None or not (self.by_row or self._generators):
            return self.table(seed)
        return self.table(seed, tf.stack([start, count_rows(window.shard(index).batch)]))

    def table(self, seed: tf.Tensor, position: tf.Tensor | None = None) -> tf.Tensor | None:
        """Derives a `[layers, 2]` table of base seeds from a batch's `seed`. None if no layers.

        With a shard's `position`, the table always exists, and ends with `seed` and `position`.
        """
        parts = [] if position is None else [tf.stack([seed, position])]
        if self._generators:
            shape, limit = [len(self._generators), 2], row_draws.SEED_RANGE // 2
            parts.insert(0, tf.random.stateless_uniform(shape, seed, 0, limit, tf.int32))
        return tf.concat(parts, 0) if parts else None

    def repeatable(
        self, function: Callable[..., T], after: Calls | None = None
    ) -> Callable[..., T]:
        """Wraps `function` to take a shard's seeds, from `table()`, as a last argument.

        Every call or trace of the wrapper draws the same seeds: the ones that follow the draws
        made before `repeatable` was called, or those that `after`, from `calls()`, has counted.
        """
        outer = self._current.value
        before = self.calls() if after is None else after

        def call(*args: Nest) -> T:
            table = args[-1]
            is_whole = table is None or table.shape[0] == len(self._generators)
            position = None if is_whole else table[-1]
            inner = _Draws(table, position, dict(before), _graph())
            for layer in sorted(self._counting):
                self._start_counter(inner, layer)
            microbatch = None if is_whole or self.by_row else Microbatch(*tf.unstack(position))
            with (
                self._current.set_to(inner),
                row_draws.in_use(inner.may_compile) if self.by_row else contextlib.nullcontext(),
                _private.traces_of(self._trace_owner if self._run_seed.by_row else None),
                stateless_random_ops(functools.partial(self._for_op, inner)),
                rewriting.scope(microbatch=microbatch),
            ):
                result = function(*args[:-1])
            if outer:
                outer.calls = inner.calls
            return result

        return call

    def calls(self) -> Calls:
        """Returns the count of the draws that this thread's forward pass has made so far."""
        return dict(self._current.value.calls) if self._current.value else {}

    def counts(self, calls: Calls) -> list[tuple[tf.Variable, tf.Tensor]]:
        """Returns each variable to which `calls` has left the counting, with its value."""
        variables = (self.written[layer] for layer, count in calls.items() if count is None)
        return [(variable, variable.read_value()) for variable in variables]

    @contextlib.contextmanager
    def on_whole_batch(self) -> Iterator[None]:
        """Context manager in which a shard's pass draws for all rows, alike on each replica."""
        position = tf.zeros([2], tf.int32)
        table = self.table(self._run_seed.for_stream(0), position)
        settings = {"table": table, "position": position} if self.by_row else {}
        with patched(self._current.value, **settings):
            yield

    @tf.autograph.experimental.do_not_convert
    def step_seed(self) -> tf.Tensor:
        """Returns a seed that differs for each step and each shard."""
        current = self._current.value
        if current and _private.is_inline_in(current.graph):
            return self._of_shard(self._batch_seed(current), current.position, False)
        if self._inspected is not None:
            self._inspected.append(None)
        return self._run_seed.for_batch()

    def _for_op(self, current: _Draws, op_seed: int | None) -> tf.Tensor | None:
        # The asynchronous steps of parameter servers never repeat anyway.
        if self._placement.scheduler or not _private.is_inline_in(current.graph):
            return None
        if self.by_row and _OPS not in current.calls:  # Each shard counts its ops from the start.
            with current.at_top_level():
                self._run_seed.op_counter.assign(tf.zeros([2], tf.int64))
        current.calls[_OPS] = None
        # Ops of one graph with equal seeds draw equal numbers, as paired augmentations need.
        key = tf.compat.v1.get_default_graph(), op_seed
        if (seed := current.given.get(key)) is None:
            seed = self._run_seed.for_next_op(self._batch_seed(current))
        if op_seed is not None and current.graph:
            current.given[key] = seed
        return self._of_shard(seed, current.position, True)

    @tf.autograph.experimental.do_not_convert
    def _draw(self, layer: int) -> tf.Tensor:
        if current := self._current.value:
            calls = current.calls.get(layer, 0)
            if calls is not None and _graph() is current.graph:
                current.calls[layer] = calls + 1
                seed = current.table[self._rows[layer]] + [0, calls + 1]
                return self._of_shard(seed, current.position, True)
            with current.at_top_level():
                self._start_counter(current, layer)
        self._counting.add(layer)
        state = self.counters[layer] + tf.constant([0, 1, 0, 0], tf.int64)
        self.counters[layer].assign(state)
        seed = tf.cast(state[:2], tf.int32)
        if current and _private.is_inline_in(current.graph):
            return self._of_shard(seed, current.position, True)
        # A `tf.function` keeps its trace for other shards, and may be called in a loop.
        return self._of_shard(seed, state[2:], False)

    def _of_shard(self, seed: tf.Tensor, position: tf.Tensor | None, may_share: bool) -> tf.Tensor:
        shard = row_draws.shard_seed(seed, position, may_share) if self.by_row else None
        if self._inspected is not None:
            self._inspected.append(shard)
        return shard.seed if shard else seed

    def _batch_seed(self, current: _Draws) -> tf.Tensor:
        is_in_table = self.by_row and current.position is not None
        return current.table[-2] if is_in_table else self._run_seed.for_batch()

    def _start_counter(self, current: _Draws, layer: int) -> None:
        if (calls := current.calls.get(layer, 0)) is not None:
            latest = current.table[self._rows[layer]] + [0, calls]
            position = tf.zeros([2], tf.int32) if current.position is None else current.position
            if not self.by_row:  # Then each micro-batch has its own seeds.
                latest, position = latest + position * [1, 0], tf.zeros_like(position)
            self.counters[layer].assign(tf.cast(tf.concat([latest, position], 0), tf.int64))
            current.calls[layer] = None


def _graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
