"""Seeds the stateful random ops of a step whose beginning and end are not known."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import tensorflow as tf

from orbitlite._base.seeds import Seed
from orbitlite._base.types import Json
from orbitlite._compat.variables import components_of
from orbitlite._graph import graphs
from orbitlite._placement.replicas import outside_strategy
from orbitlite._placement.workers import workers_of

_SEED_RANGE = 2**31 - 1  # XLA keeps only 32 bits of each half of a seed.
_STREAMS_PER_SEED = 1_000_003
_STRIDE = 1_327_217_884  # The range over the golden ratio, whose multiples stay far apart.
_NAME = "counted_seed"


class CountedDraws:
    """Gives each random op a seed of the run's seed, its replica and the number of earlier draws.

    Each replica has a stream, and what is drawn outside the replicas has one that all workers
    share. All workers must create this together, to agree on a drawn seed.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy, self._workers = strategy, workers_of(strategy)
        self._seed = Seed(None)
        self._seed.agree(self._workers.exchange)
        self._initializers = itertools.count(1)
        self._given: dict[object, tf.Tensor] = {}  # The seeds of traced ops that have a `seed`.
        # The counts of training at the latest evaluation, and the evaluations' own since then.
        self._aside: tuple[list[int], list[int]] = [], []
        self._paused: list[int] | None = None  # The counts of training, during an evaluation.
        # Each copy holds a stream's seed and its count, as a restore may come after the tracing.
        self._shared, self._own = outside_strategy(self._new_variables)
        self._copies = [self._shared, *components_of(self._own)]
        self._assign([0] * len(self._copies))

    @property
    def variables(self) -> list[tf.Variable]:
        return [self._shared, self._own]

    def seed_for(self, op_seed: int | None) -> tf.Tensor:
        """Returns the `(2,)` seed of the random op that is being traced or run."""
        if op_seed is None or tf.executing_eagerly():
            return self._next()
        # Ops of one graph with equal seeds draw equal numbers, as paired augmentations need.
        key = tf.compat.v1.get_default_graph(), tf.distribute.get_replica_context(), op_seed
        if key not in self._given:
            self._given[key] = self._next()
        return self._given[key]

    def forget_graphs(self) -> None:
        """Lets go of the graphs that have been traced. Call it between traces."""
        self._given.clear()

    def detach(self, initial_value: object) -> None:
        """Gives constant seeds to the draws in a new variable's traced `initial_value`.

        `tf.function` moves an initial value out of its graph, which fails if it reads a variable.
        """
        if not tf.is_symbolic_tensor(initial_value):
            return
        seeds = (op for op in graphs.ancestors(initial_value) if op.type == "Cast")
        for op in sorted((op for op in seeds if _NAME in op.name), key=lambda op: op.name):
            with op.graph.as_default():
                fixed = tf.constant([self._seed.value % _SEED_RANGE, -next(self._initializers)])
            graphs.replace_uses(op.outputs[0], fixed)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Context manager whose draws come from other streams, and change no later draw."""
        counts, (latest, own) = self._counts(), self._aside
        self._assign(own if counts == latest else [0] * len(counts), (sum(counts) + 1) * _STRIDE)
        self._paused = counts
        try:
            yield
        finally:
            self._paused = None
            self._aside = counts, self._counts()
            self._assign(counts)

    def get_state(self) -> dict[str, Json]:
        return {"seed": self._seed.value, "counts": self._paused or self._counts()}

    def set_state(self, state: Mapping[str, Json]) -> None:
        seed, counts = int(state["seed"]), [*map(int, state["counts"])]
        if len(counts) != len(self._copies):  # The replicas have changed: none repeats a draw.
            counts = [max(counts)] * len(self._copies)
        self._seed.restore(seed)
        self._assign(counts)

    def _stream(self) -> tf.Variable:
        is_replica = not tf.distribute.in_cross_replica_context()
        is_own = is_replica and tf.distribute.get_strategy() is self._strategy
        return self._own if is_own else self._shared

    def _next(self) -> tf.Tensor:
        stream = self._stream()
        stream.assign_add(tf.constant([0, 1], tf.int64), read_value=False)
        return tf.cast(stream.read_value(), tf.int32, name=_NAME)

    def _counts(self) -> list[int]:
        return [int(copy.numpy()[1]) for copy in self._copies]

    def _assign(self, counts: list[int], offset: int = 0) -> None:
        base = self._seed.value * _STREAMS_PER_SEED + offset
        first = self._workers.index * (local := len(self._copies) - 1) + 1
        streams = [0, *range(first, first + local)]
        for copy, stream, count in zip(self._copies, streams, counts, strict=True):
            copy.assign([(base + stream) % _SEED_RANGE, count])

    def _new_variables(self) -> tuple[tf.Variable, tf.Variable]:
        shared = tf.Variable([0, 0], False, dtype=tf.int64, name="shared_draws")
        with self._strategy.scope():
            return shared, tf.Variable(
                [0, 0],
                trainable=False,
                dtype=tf.int64,
                name="draws",
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )
