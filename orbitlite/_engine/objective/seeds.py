"""Derives all random seeds from the run's seed, the step and the replica, so resumes are exact."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.seeds import UNRECORDED, Seed
from orbitlite._base.types import Nest
from orbitlite._compat.patches import PerThread, patched
from orbitlite._compat.seeds import drawing_from, generators_of, given_seed
from orbitlite._engine.objective import _private
from orbitlite._graph import rewriting
from orbitlite._graph.passes.interface import Microbatch
from orbitlite._graph.random_ops import stateless_random_ops
from orbitlite._placement.placement import Placement

T = TypeVar("T")

_SEED_RANGE = 2**31 - 1  # XLA keeps only 32 bits of each half of a seed.
_STREAMS_PER_SEED = 1_000_003
# The range over the golden ratio. Its multiples stay far from each other and from the seeds of the
# step's other batches and replicas, which are the next few numbers.
_STRIDE = 1_327_217_884


class RunSeed(tf.train.experimental.PythonState):
    """A Trainer's seed, from which the seeds of its batches and stateful random ops derive.

    All workers must create it together, to agree on a drawn seed.

    Attributes:
        variable: Holds the seed, since a restore may come after the step was traced.
        op_counter: The step of the latest random op, and the number of such ops in that step.
        on_restore: Called with the seed after each restore.
    """

    def __init__(self, given: int | None, placement: Placement, global_step: tf.Variable) -> None:
        self._placement, self._global_step = placement, global_step
        self.on_restore: Callable[[int], None] = lambda seed: None
        self._seed = Seed(given)
        self._seed.agree(placement.workers.exchange)
        with placement.scope():
            self.variable = tf.Variable(self.value, False, dtype=tf.int64, name="seed")
            self.op_counter = tf.Variable([0, 0], False, dtype=tf.int64, name="draws")

    @property
    def value(self) -> int:
        return int(self._seed.value)

    def restore(self, saved: int) -> None:
        """Adopts the seed `saved` in a checkpoint, unless the user passed an explicit seed."""
        self._seed.restore(saved)
        self.variable.assign(self.value)
        self.op_counter.assign(tf.zeros([2], tf.int64))  # The latest step may run again.
        self.on_restore(self.value)

    # Traced, on a replica.

    def for_batch(self, index: int | tf.Tensor = 0) -> tf.Tensor:
        """Returns the stateless seed of batch `index` of this step on this replica."""
        stream = self._placement.replica_id() + index * self._placement.num_replicas
        first = tf.convert_to_tensor(self.variable) * _STREAMS_PER_SEED + tf.cast(stream, tf.int64)
        step = tf.convert_to_tensor(self._global_step)
        return tf.cast(tf.stack([first, step]) % _SEED_RANGE, tf.int32)

    def seeding_ops(self, graph: tf.Graph | None) -> contextlib.AbstractContextManager[None]:
        """Context manager that seeds `tf.random` ops in `graph` (None: eager) from the run seed."""
        given: dict[tuple[tf.Graph, int], tf.Tensor] = {}

        def next_seed() -> tf.Tensor:
            # As one op that writes, it is never copied by the passes that compute a tensor again.
            advance = self._advance if tf.executing_eagerly() else graph_function(self._advance)
            return advance(self.for_batch())

        def draw(op_seed: int | None) -> tf.Tensor | None:
            # The asynchronous steps of parameter servers never repeat anyway.
            if self._placement.scheduler or not _private.is_inline_in(graph):
                return None
            if op_seed is None or graph is None:
                return next_seed()
            # Ops of one graph with equal seeds draw equal numbers, as paired augmentations need.
            key = tf.compat.v1.get_default_graph(), op_seed
            if key not in given:
                given[key] = next_seed()
            return given[key]

        return stateless_random_ops(draw)

    def _advance(self, batch_seed: tf.Tensor) -> tf.Tensor:
        first, step = tf.unstack(tf.cast(batch_seed, tf.int64))
        last_step, count = tf.unstack(self.op_counter.read_value())
        count = tf.where(last_step == step, count, tf.zeros_like(count)) + 1
        self.op_counter.assign(tf.stack([step, count]))
        return tf.cast(tf.stack([(first + count * _STRIDE) % _SEED_RANGE, step]), tf.int32)

    # For `tf.train.Checkpoint`.

    def is_default(self) -> bool:
        return self._seed.is_given or self.value == UNRECORDED

    def reset(self) -> None:
        self.restore(UNRECORDED)

    def serialize(self) -> str:
        return str(self.value)

    def deserialize(self, string_value: str | bytes) -> None:
        self.restore(int(string_value))


@dataclasses.dataclass
class _Draws:
    """The seeds that the random layers have drawn so far in one batch's forward pass.

    Attributes:
        table: Each layer's base seed, in a row. A last row holds the `Microbatch`, if any.
        calls: How many seeds each layer has drawn, or None once a variable counts them.
        graph: Where the forward pass is traced, or None if it runs eagerly.
    """

    table: tf.Tensor
    calls: dict[int, int | None]
    graph: tf.Graph | None


class LayerSeeds:
    """Supplies the seeds of dropout and the other random layers, while a Trainer runs them.

    By default Keras 3 draws the same masks on all replicas, and tf_keras cannot repeat them. Here
    a seed is the layer's base seed for this batch, plus the number of the call. That number is
    fixed while tracing, so a seed reads and writes no state.

    Tracing cannot number the calls in a loop, a branch or a `tf.function` of the model's own. A
    layer that is called there counts in a variable instead, which gives it the same seeds.
    """

    def __init__(self, models: Sequence[object], run_seed: RunSeed) -> None:
        self._run_seed = run_seed
        self._generators = generators_of(*models)
        self.counters = [tf.Variable([0, 0], False, dtype=tf.int64) for _ in self._generators]
        self._counting: set[int] = set()  # Never shrinks: a `tf.function` keeps its trace.
        self._current: PerThread[_Draws | None] = PerThread(None)  # A replica has a thread.
        # Layers that were given equal seeds draw equal numbers, as paired augmentations need.
        first: dict[int, int] = {}
        given = enumerate(map(given_seed, self._generators))
        self._rows = [i if seed is None else first.setdefault(seed, i) for i, seed in given]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Context manager in which the random layers take their seeds from this object."""
        with contextlib.ExitStack() as stack:
            for layer, generator in enumerate(self._generators):
                stack.enter_context(drawing_from(generator, functools.partial(self._draw, layer)))
            yield

    def inspecting(self) -> contextlib.AbstractContextManager[None]:
        """Context manager that, on exit, resets which layers count their calls in a variable."""
        return patched(self, _counting=set(self._counting))

    # Traced, on a replica.

    def table(self, seed: tf.Tensor, microbatch: Microbatch | None = None) -> tf.Tensor | None:
        """Derives a `[layers, 2]` table of base seeds from a batch's `seed`. None if no layers."""
        if not self._generators:
            return None
        shape = [len(self._generators), 2]
        table = tf.random.stateless_uniform(shape, seed, 0, _SEED_RANGE // 2, tf.int32)
        return table if microbatch is None else tf.concat([table, tf.stack(microbatch)[None]], 0)

    def repeatable(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wraps `function` to take the layers' base seeds, from `table()`, as a last argument.

        Every call or trace of the wrapper draws the same seeds: the ones that follow the draws
        made before `repeatable` was called.
        """
        outer = self._current.value
        before: Mapping[int, int | None] = dict(outer.calls) if outer else {}

        def call(*args: Nest) -> T:
            inner = _Draws(args[-1], dict(before), _graph())
            for layer in sorted(self._counting):
                self._start_counter(inner, layer)
            with (
                self._current.set_to(inner),
                self._run_seed.seeding_ops(inner.graph),
                rewriting.scope(microbatch=self._microbatch_in(inner.table)),
            ):
                result = function(*args[:-1])
            if outer:
                outer.calls = inner.calls
            return result

        return call

    @tf.autograph.experimental.do_not_convert
    def _draw(self, layer: int) -> tf.Tensor:
        if current := self._current.value:
            calls = current.calls.get(layer, 0)
            if calls is not None and _graph() is current.graph:
                current.calls[layer] = calls + 1
                return current.table[self._rows[layer]] + [0, calls + 1]
            # The op that is being traced joins the pass's graph later, and so runs after this.
            with current.graph.as_default() if current.graph else tf.init_scope():
                self._start_counter(current, layer)
        self._counting.add(layer)
        seed = self.counters[layer] + tf.constant([0, 1], tf.int64)
        self.counters[layer].assign(seed)
        return tf.cast(seed, tf.int32)

    def _microbatch_in(self, table: tf.Tensor | None) -> Microbatch | None:
        is_whole = table is None or table.shape[0] == len(self._generators)
        return None if is_whole else Microbatch(*tf.unstack(table[-1]))  # type: ignore[index]

    def _start_counter(self, current: _Draws, layer: int) -> None:
        if (calls := current.calls.get(layer, 0)) is not None:
            # Draws in the model's own loops cannot be offset, so each micro-batch gets new seeds.
            start = microbatch.start if (microbatch := self._microbatch_in(current.table)) else 0
            latest = current.table[self._rows[layer]] + [start, calls]
            self.counters[layer].assign(tf.cast(latest, tf.int64))
            current.calls[layer] = None


def _graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
