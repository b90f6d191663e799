"""Shows a loss or a metric the outputs of the whole batch, though the model ran on its shards."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._compat.patches import override_attributes, override_property
from orbitlite._engine.coupling.answer import Coupling
from orbitlite._engine.coupling.comparison import Columns, Comparison
from orbitlite._engine.coupling.empty_shards import EmptyShards
from orbitlite._engine.coupling.sandbox import variables_in
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.objective.objective import ModelOutputs, Objective
from orbitlite._input.shards import Shard
from orbitlite._placement.gathering import gather_rows, is_whole, padded_to
from orbitlite._placement.placement import Placement
from orbitlite._variables.queries import is_metric_state

UNEQUAL_LENGTHS = (
    "The loss or a metric compares the examples of a batch, so it gets the outputs of all of a "
    "step's batches at once. But their lengths differ, and zeros as padding would change its "
    'result. Pad all batches to one length, or let it see each alone, with `loss_scope="shard"`.'
)


class Rows(NamedTuple):
    """The columns of a `Comparison`, and where each of their rows came from.

    Attributes:
        origins: For each row: its replica, its batch among those of the step, its shard among the
            replica's, and then the widths that its dense columns had before any padding.
    """

    tensors: list[tf.Tensor]
    origins: tf.Tensor

    @property
    def replicas(self) -> tf.Tensor:
        return self.origins[:, 0]

    @property
    def batches(self) -> tf.Tensor:
        return self.origins[:, 1]

    @property
    def shards(self) -> tf.Tensor:
        return self.origins[:, 2]


@dataclasses.dataclass(eq=False)
class WholeBatch:
    """Runs an objective whose loss or metrics couple examples. All of it is traced on a replica.

    Every replica gathers the outputs of all, and computes the same loss and metrics from them.

    Attributes:
        fixed_rows: The number of rows that the whole batch always has, if that is known.
        parts: The model, and whatever else holds layers and metrics of the step.
    """

    objective: Objective
    placement: Placement
    coupling: Coupling
    training: bool
    fixed_rows: int | None
    parts: Sequence[object]
    empty_shards: EmptyShards

    def measure(
        self, shard: Shard, around_loss: Callable[[], Any] = contextlib.nullcontext
    ) -> list[Term]:
        """Is `Objective.measure` for a step of one batch. Each replica must call it, even empty.

        `around_loss` returns a context manager for the code that sees the whole batch.
        """
        with self._filling(shard) as given:
            outputs = self.objective.forward(given.batch, self.training)
            own, columns = self.rows_of(outputs, given)
            terms = [] if self.coupling.in_loss else self.shard_terms(outputs, given)
        gathered = self.gather(own)
        with around_loss():
            whole = self.compare(gathered, columns)
        if not self.coupling.in_loss:
            return terms
        share = tf.cast(self.reports_loss(gathered), tf.float32)

        def shared(value: tf.Tensor | None) -> tf.Tensor | None:
            return None if value is None else value * tf.cast(share, value.dtype)

        return [Term(shared(term.total), shared(term.divisor)) for term in whole]

    def _filling(self, shard: Shard) -> contextlib.AbstractContextManager[Shard]:
        is_static = self.placement.static_shapes
        return contextlib.nullcontext(shard) if is_static else self.empty_shards.filling(shard)

    def shard_terms(self, outputs: ModelOutputs, shard: Shard) -> list[Term]:
        """Returns a shard's own loss terms, for a step in which only the metrics need it whole."""
        with override_attributes(self.objective, defers_metrics=True):
            return self.objective.loss_terms(outputs, shard, self.training, update_metrics=True)

    def rows_of(
        self, outputs: ModelOutputs, shard: Shard, batch: object = 0, index: object = 0
    ) -> tuple[Rows, Columns]:
        """Encodes the `outputs` of the forward pass that has just run on shard `index`."""
        comparison = Comparison.of(self.objective, outputs, shard)
        columns = (comparison if self.coupling.in_loss else comparison.for_metrics()).columns()
        pairs = zip(columns.tensors, columns.is_ragged, strict=True)
        widths = [tf.shape(tensor)[1:] for tensor, is_ragged in pairs if not is_ragged]
        origin = tf.concat([tf.stack([self.placement.replica_id(), batch, index]), *widths], 0)
        tensors = columns.tensors
        if not tf.get_static_value(shard.rows) and not self.placement.static_shapes:
            tensors = [tensor[: shard.rows] for tensor in tensors]  # Without any row of zeros.
        return Rows(tensors, tf.tile(origin[None], [shard.rows, 1])), columns

    def gather(self, own: Rows) -> Rows:
        *tensors, origins = gather_rows(self.placement, [*own.tensors, own.origins])
        return Rows(tensors, origins)

    def reports_loss(self, gathered: Rows) -> tf.Tensor:
        """Whether this is the one replica whose loss counts: the first that has any examples."""
        return tf.reduce_any(gathered.replicas[:1] == self.placement.replica_id())

    def compare(self, gathered: Rows, columns: Columns) -> list[Term]:
        """Updates the metrics once, and returns the whole batch's terms if the loss needs it."""
        count = tf.shape(gathered.origins)[0]
        with tf.control_dependencies(self._checks(gathered, columns)):
            order = tf.argsort(gathered.batches, stable=True)
        # Once the data has ended on all workers, a row of zeros keeps the user's code working.
        rows = self.fixed_rows or tf.maximum(count, 1)
        tensors = [_with_rows(tf.gather(tensor, order), rows) for tensor in gathered.tensors]
        with self._counted_once(count > 0):
            return self._run(columns.decode(tensors, rows))

    def _run(self, whole: Comparison) -> list[Term]:
        objective = self.objective
        with (
            override_attributes(objective, sees_whole_batch=True),
            _as_only_replica(self.placement),
        ):
            if self.coupling.in_loss:
                outputs, shard = whole.outputs, whole.shard
                return objective.loss_terms(outputs, shard, self.training, update_metrics=True)
            objective.update_metrics(whole.outputs, whole.shard)
            return []

    def _checks(self, gathered: Rows, columns: Columns) -> Sequence[tf.Operation]:
        pairs = zip(columns.tensors, columns.is_ragged, strict=True)
        may_vary = any(not (t.shape[1:].is_fully_defined() or is_ragged) for t, is_ragged in pairs)
        if self.coupling.ignores_padding or not (may_vary or tf.executing_eagerly()):
            return []
        widths = gathered.origins[:, 3:]
        check = tf.debugging.Assert(tf.reduce_all(widths == widths[:1]), [UNEQUAL_LENGTHS])
        return [] if check is None else [check]

    @contextlib.contextmanager
    def _counted_once(self, has_rows: tf.Tensor) -> Iterator[None]:
        """Context manager in which every replica updates the metrics alike, as if it were alone.

        A metric's variable is read as the sum of its copies. So each replica starts from that sum,
        and afterwards only the first keeps its value, which suits a state that does not add up.
        """
        variables = metric_state_of(self.objective, self.parts)
        totals = self.placement.all_sum([variable.read_value() for variable in variables])
        before = {id(v): total for v, total in zip(variables, totals, strict=True)}
        for variable in variables:
            variable.assign(before[id(variable)])
        yield
        is_first = self.placement.replica_id() == 0
        for variable in metric_state_of(
            self.objective, self.parts
        ):  # The update may have created more.
            zeros = tf.zeros(variable.shape, variable.dtype)
            value = tf.where(has_rows, variable.read_value(), before.get(id(variable), zeros))
            variable.assign(tf.where(is_first, value, zeros))


def metric_state_of(objective: Objective, parts: Sequence[object]) -> list[tf.Variable]:
    """Returns the variables of all metrics that a step may update, of which replicas have own."""
    owners = [*parts, *objective.metrics.variables()]
    variables = filter(is_metric_state, variables_in(owners))
    return [v for v in variables if v.shape.is_fully_defined() and v.dtype.is_numeric]


@contextlib.contextmanager
def _as_only_replica(placement: Placement) -> Iterator[None]:
    """Context manager in which the user's code finds one replica, and so gathers no more."""
    if placement.num_replicas == 1:
        yield
        return
    with override_property(placement.strategy, "num_replicas_in_sync", 1), is_whole.set_to(True):
        yield


def _with_rows(tensor: tf.Tensor, rows: int | tf.Tensor) -> tf.Tensor:
    result = padded_to(tensor, tf.concat([[rows], tf.shape(tensor)[1:]], axis=0))
    result.set_shape(tf.TensorShape([rows if isinstance(rows, int) else None]) + tensor.shape[1:])
    return result
