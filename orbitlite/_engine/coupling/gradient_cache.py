"""Differentiates a loss of the whole batch while holding only one shard's activations.

The model first runs on each shard without a tape. The loss of all outputs gives its gradient by
each output, the cache. Then the model runs on each shard again, with the same seeds, and its rows
of the cache are backpropagated. See Gao et al., "Scaling Deep Contrastive Learning Batch Size under
Memory Limited Setup" (2021).
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._compat.variables import backing_variable
from orbitlite._engine import tracing
from orbitlite._engine.backward import Backward, SeedTable, after
from orbitlite._engine.coupling import sandbox
from orbitlite._engine.coupling.comparison import Columns
from orbitlite._engine.coupling.empty_shards import EmptyShards
from orbitlite._engine.coupling.whole_batch import Rows, WholeBatch
from orbitlite._engine.objective.layer_seeds import Calls
from orbitlite._engine.objective.losses import Term, divided
from orbitlite._graph import graphs, rewriting
from orbitlite._graph.traced_step import TracedStep
from orbitlite._input.shards import Shard
from orbitlite._input.windows import Window
from orbitlite._placement.gathering import concat_padded, cropped
from orbitlite._update import gradients
from orbitlite._update.gradients import GradientSums
from orbitlite._update.precision import widened

Tables = Callable[[int | tf.Tensor], SeedTable]


def coupled_sums(
    whole: WholeBatch, backward: Backward, window: Window, seed_table: Tables
) -> GradientSums:
    """Is `backward.on_window` for a step whose loss or metrics need the whole batch."""
    if window.size > 1 or (backward.jit_compile and not whole.placement.static_shapes):
        # XLA cannot compile a gather, but it can the two passes on either side of it.
        return GradientCache(whole, backward, window, seed_table).sums()
    measure = functools.partial(whole.measure, around_loss=backward.seeds.on_whole_batch)
    in_one_pass = dataclasses.replace(
        backward, measure=measure, has_collective=True, empty_shards=EmptyShards()
    )
    return in_one_pass.on_window(window, seed_table)


@dataclasses.dataclass
class GradientCache:
    """Computes one replica's part of a coupled step, in two passes over the shards of `window`.

    Attributes:
        backward: The step's backward pass. Its `measure` is replaced.
        seed_table: Returns the seeds of the shard at an index.
    """

    whole: WholeBatch
    backward: Backward
    window: Window
    seed_table: Tables
    _columns: Columns = dataclasses.field(init=False)  # As the first pass has traced them.
    _is_used: list[bool] = dataclasses.field(init=False)  # By the loss, for each float column.
    # The draws that a shard's forward pass has made, and its counters. The loss's follow them.
    _calls: Calls = dataclasses.field(init=False)
    _counts: list[tuple[tf.Variable, tf.Tensor]] = dataclasses.field(init=False)

    def sums(self) -> GradientSums:
        """Returns what `Backward.on_window` does, and updates the metrics once."""
        whole, window = self.whole, self.window
        own = self._first_pass()
        gathered = whole.gather(own)
        if not whole.coupling.in_loss:
            whole.compare(gathered, self._columns)
            with after(gathered.origins):
                by_shards = dataclasses.replace(self.backward, measure=self._shard_terms)
                return by_shards.on_window(window, self.seed_table)
        of_loss, cache = self._differentiate_loss(gathered)

        def with_cache(index: int | tf.Tensor) -> Shard:
            shard, rows = window.shard(index), self._rows_in(own, index)
            return Shard((shard.batch, [tf.gather(each, rows) for each in cache]), shard.rows)

        # The weights that are trained may all be the loss's, as a temperature is.
        has_own = any(gradient is not None for gradient in of_loss.gradients)
        second_pass = dataclasses.replace(
            self.backward, measure=self._surrogate, may_be_constant=has_own
        )
        of_model = second_pass.on_window(window._replace(shard=with_cache), self.seed_table)
        triples = zip(of_model.gradients, of_loss.gradients, self.backward.variables, strict=True)
        return of_loss._replace(gradients=[_sum_of(*each) for each in triples])

    def _first_pass(self) -> Rows:
        """Runs the model on each shard, and then puts back what it wrote, such as statistics."""
        window, backward = self.window, self.backward
        function = graph_function(self._forward, jit_compile=backward.jit_compile)
        first = window.shard(0), tf.constant(0), self.seed_table(0)
        traced = tracing.unless_collective(lambda: function.get_concrete_function(*first))
        if traced is not None and self.whole.coupling.in_loss:
            _check_draws_repeat(traced.graph)
        if traced is None or graphs.has_collective(traced.graph) or backward.placement.is_mesh:
            with self._undoing(traced):
                return self._unrolled()

        def append(index: int | tf.Tensor, rows: Rows) -> Rows:
            shard, table = window.shard(index), self.seed_table(index)
            return tf.cond(  # A model may fail on no rows.
                shard.rows > 0,
                lambda: _joined(rows, function(shard, tf.convert_to_tensor(index), table)),
                lambda: rows,
            )

        like = traced.structured_outputs
        rows = tf.nest.map_structure(lambda t: tf.zeros([0, *_known(t.shape[1:])], t.dtype), like)
        shapes = tf.nest.map_structure(lambda t: tf.TensorShape([None]) + t.shape[1:], like)
        with self._undoing(traced):
            if window.is_packed:
                _, rows = tf.while_loop(
                    lambda index, _: index < window.size,
                    lambda index, rows: (index + 1, _shaped(append(index, rows), shapes)),
                    (tf.constant(0), rows),
                    (tf.TensorShape([]), shapes),
                    parallel_iterations=1,
                )
            for index in () if window.is_packed else range(window.size):
                with after(rows):
                    rows = append(index, rows)
        return _shaped(rows, shapes)

    def _unrolled(self) -> Rows:
        """The first pass with no loop and no branch, which a collective cannot be inside of."""
        parts: list[Rows] = []
        for index in range(self.window.size):
            shard = self.window.shard(index)
            with after(parts[-1:]), self.backward.unpadded(shard) as given:
                parts.append(self._forward(given, tf.constant(index), self.seed_table(index)))
        return self._join(parts)

    def _join(self, parts: list[Rows]) -> Rows:
        return _joined(*parts)

    def _own_rows(self, gathered: Rows, tensor: tf.Tensor) -> tf.Tensor:
        """Returns this replica's rows of a `tensor` that has one for each of `gathered`."""
        is_own = gathered.replicas == self.whole.placement.replica_id()
        return tf.gather(tensor, tf.where(is_own)[:, 0])

    def _rows_in(self, own: Rows, index: int | tf.Tensor) -> tf.Tensor:
        """Returns the indices among this replica's rows of those that shard `index` gave."""
        return tf.where(own.shards == index)[:, 0]

    @contextlib.contextmanager
    def _undoing(self, traced: tf.types.experimental.ConcreteFunction | None) -> Iterator[None]:
        seeds = self.backward.seeds
        if tf.executing_eagerly():
            with sandbox.undoing_writes():
                yield
                self._counts = seeds.counts(self._calls)
            return
        written = [*self.backward.statistics.variables, *seeds.written]
        if traced is not None:
            step = TracedStep.of(traced)
            written = [*filter(step.writes, step.variables)]
        before = [variable.read_value() for variable in written]
        yield
        self._counts = seeds.counts(self._calls)
        for variable, value in zip(written, before, strict=True):
            variable.assign(value)

    def _forward(self, shard: Shard, index: tf.Tensor, table: SeedTable) -> Rows:
        def run(shard: Shard) -> Rows:
            outputs = self.whole.objective.forward(shard.batch, training=True)
            batch = index // self.window.num_microbatches
            rows, self._columns = self.whole.rows_of(outputs, shard, batch, index)
            self._calls = self.backward.seeds.calls()
            return rows

        with rewriting.scope(layer_spans=None):
            return self.backward.seeds.repeatable(run)(shard, table)

    def _differentiate_loss(self, gathered: Rows) -> tuple[GradientSums, list[tf.Tensor]]:
        """Returns the loss with its gradients by weights, and those by this replica's columns."""
        whole, backward = self.whole, self.backward
        columns = [tensor for tensor in gathered.tensors if tensor.dtype.is_floating]
        weights = [*map(backing_variable, backward.variables)]  # A learned temperature, say.

        def run() -> list[Term]:
            with backward.seeds.on_whole_batch(), _holding(self._counts):
                return whole.compare(gathered, self._columns)

        compare = backward.seeds.repeatable(run, after=self._calls)
        with rewriting.scope(layer_spans=None), tf.GradientTape(False, False) as tape:
            tape.watch([columns, weights])
            losses = [divided(term.total, term.divisor) for term in compare(self.seed_table(0))]
            loss = tf.add_n([tf.cast(each, tf.float32) for each in losses])
        scale = backward.updater.loss_scale()
        by_column, by_weight = tape.gradient(loss, [columns, weights], scale)
        self._is_used = [gradient is not None for gradient in by_column]

        used = (tf.convert_to_tensor(gradient) for gradient in by_column if gradient is not None)
        own = (self._own_rows(gathered, gradient) for gradient in used)
        cache = [divided(widened(each), scale) for each in own]
        by_weight = gradients.divide(gradients.canonical(by_weight, backward.variables), scale)
        counts = whole.reports_loss(gathered)
        sums = GradientSums(loss, None, by_weight)
        return gradients.map_by_kind(lambda kind, x: kind.zero_unless(counts, x), sums), cache

    def _surrogate(self, shard: Shard) -> list[Term]:
        """Returns a function of a shard's outputs whose gradient by them is the cached one."""
        batch, cache = shard.batch
        outputs = self.whole.objective.forward(batch, training=True)
        rows, _ = self.whole.rows_of(outputs, Shard(batch, shard.rows))
        columns = [tensor for tensor in rows.tensors if tensor.dtype.is_floating]
        used = [column for column, is_used in zip(columns, self._is_used, strict=True) if is_used]
        products = [
            tf.reduce_sum(tf.cast(column, gradient.dtype) * cropped(gradient, like=column))
            for column, gradient in zip(used, cache, strict=True)
        ]
        return [Term(product, None) for product in products or [tf.constant(0.0)]]

    def _shard_terms(self, shard: Shard) -> list[Term]:
        return self.whole.shard_terms(self.whole.objective.forward(shard.batch, True), shard)


def _check_draws_repeat(graph: tf.Graph) -> None:
    for op in graphs.ops_in(graph):
        if graphs.KERNEL_RANDOM_OPS.fullmatch(op.type):
            raise ValueError(
                f"The loss compares examples, so the model runs twice on each shard, but "
                f"{op.name!r} would draw other random numbers each time, as a SavedModel's dropout "
                'does. Use one batch a step on the `"graph"` plan, or set `loss_scope="shard"`.'
            )


@contextlib.contextmanager
def _holding(values: Sequence[tuple[tf.Variable, tf.Tensor]]) -> Iterator[None]:
    """Context manager in which each variable has the value that it is paired with."""
    before = [(variable, variable.read_value()) for variable, _ in values]
    for variable, value in values:
        variable.assign(value)
    yield
    for variable, value in before:
        variable.assign(value)


def _joined(*parts: Rows) -> Rows:
    return tf.nest.map_structure(lambda *tensors: concat_padded(tensors), *parts)


def _shaped(rows: Rows, shapes: Rows) -> Rows:
    return tf.nest.map_structure(tf.ensure_shape, rows, shapes)


def _known(shape: tf.TensorShape) -> list[int]:
    return [size or 0 for size in shape]


def _sum_of(first: Nest, second: Nest, variable: Nest) -> Nest:
    """Adds two gradients of `variable`, of which either may be None, dense or sparse."""
    if first is None or second is None or type(first) is type(second):
        return gradients.add(first, second)
    dense = (
        tf.convert_to_tensor(gradients.kind_of(g).for_optimizer(g, variable))
        for g in (first, second)
    )
    return tf.add_n([*dense])
