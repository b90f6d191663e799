"""What losses and metrics look at, in a form that can be cut, concatenated and gathered by rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat import layer_calls
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.objective.objective import ModelOutputs, Objective
from orbitlite._input.shards import Shard
from orbitlite._update.precision import widened

_Decode = Callable[..., Nest]  # From one leaf's columns to the leaf.


class Columns(NamedTuple):
    """A `Comparison` as dense tensors with a row for each example.

    Attributes:
        is_ragged: For each tensor, whether `decode` cuts its padding off again.
        decode: Takes such tensors and their number of rows, and returns their `Comparison`.
    """

    tensors: list[tf.Tensor]
    is_ragged: list[bool]
    decode: Callable[[Sequence[tf.Tensor], Any], "Comparison"]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The outputs of a forward pass over `rows` examples, with their labels and sample weights.

    Attributes:
        losses: Those that the user's `compute_loss` has computed already, or None.
        added: The model's regularizers and `add_loss` losses, which are scalars.
        sums: For each of `added`, whether it is a sum over the examples, and not their mean.
        padded_rows: How many of the last rows are padding.
    """

    predictions: Nest
    losses: Nest
    added: Sequence[tf.Tensor]
    y: Nest
    weights: Nest
    rows: Any
    sums: Sequence[bool] = ()
    padded_rows: int = 0

    @classmethod
    def of(cls, objective: Objective, outputs: ModelOutputs, shard: Shard) -> Self:
        """Collects what the forward pass that has just run on `shard` has computed."""
        added = objective.added_losses() if outputs.added is None else outputs.added
        y, weights = objective.targets_of(shard.batch)
        sums = [index in objective.summed_terms for index in range(-len(added), 0)]
        rows = int(shard.rows) if tf.executing_eagerly() else shard.rows
        return cls(outputs.predictions, outputs.losses, added, y, weights, rows, sums)

    @property
    def outputs(self) -> ModelOutputs:
        return ModelOutputs(self.predictions, losses=self.losses, added=self.added)

    @property
    def shard(self) -> Shard:
        """The batch for `Objective.loss_terms`, with an empty array in place of the inputs."""
        batch = tf.zeros([self.rows, 0]), self.y, self.weights
        real = self.rows - self.padded_rows if self.padded_rows else self.rows
        return Shard(batch, tf.convert_to_tensor(real))

    def terms(self, objective: Objective, training: bool) -> list[Term]:
        return objective.loss_terms(self.outputs, self.shard, training, update_metrics=False)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def for_metrics(self) -> Self:
        return self.replace(losses=None, added=(), sums=())

    def has_rows(self) -> bool:
        """Whether outputs and labels have a row for each example, unlike a time-major output."""
        tensors = self.for_metrics().columns().tensors
        return all(isinstance(t, tf.Tensor) and t.shape[:1] == [self.rows] for t in tensors)

    def size(self) -> int:
        return sum(tensor.shape.num_elements() for tensor in self.for_metrics().columns().tensors)

    def edited(self, edit: Callable[[list[tf.Tensor]], Sequence[tf.Tensor]], rows: int) -> Self:
        """Returns the comparison whose columns, of `rows` rows, are `edit(columns)`."""
        columns = self.columns()
        return columns.decode(edit(columns.tensors), rows)  # type: ignore[return-value]

    def edited_outputs(self, edit: Callable[[tf.Tensor], tf.Tensor]) -> Self:
        """Returns the comparison with `edit` applied to each floating-point column of outputs."""
        edited = self.replace(y=None, weights=None).edited(
            lambda columns: [edit(c) if c.dtype.is_floating else c for c in columns], self.rows
        )
        return self.replace(predictions=edited.predictions)

    def columns(self) -> Columns:
        nest = [self.predictions, self.losses, self.y, self.weights]
        leaves, sums = tf.nest.flatten(nest), self.sums
        encoded = [_encode(leaf, self.rows) for leaf in leaves]
        encoded += [_encode_scalar(x, self.rows, s) for x, s in zip(self.added, sums, strict=True)]
        layout = [(len(tensors), decode) for tensors, decode in encoded]
        structure, count = tf.nest.map_structure(lambda _: None, nest), len(leaves)

        def decode(tensors: Sequence[tf.Tensor], rows: Any) -> Comparison:
            rest = iter(tensors)
            flat = [decode(*(next(rest) for _ in range(size))) for size, decode in layout]
            predictions, losses, y, weights = tf.nest.pack_sequence_as(structure, flat[:count])
            return Comparison(predictions, losses, flat[count:], y, weights, rows, sums)

        pairs = zip([*leaves, *self.added], encoded, strict=True)
        is_ragged = [isinstance(leaf, tf.RaggedTensor) for leaf, (own, _) in pairs for _ in own]
        return Columns([tensor for tensors, _ in encoded for tensor in tensors], is_ragged, decode)


def _encode(leaf: Nest, rows: int | tf.Tensor) -> tuple[list[tf.Tensor], _Decode]:
    if leaf is None:
        return [], lambda: None
    if isinstance(leaf, tf.RaggedTensor) and leaf.ragged_rank == 1:
        return [leaf.to_tensor(), leaf.row_lengths()], tf.RaggedTensor.from_tensor
    if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        return [leaf], lambda same: same
    # Keras attaches a mask to an output, and to a softmax its logits, which the loss prefers.
    marks, tensor = layer_calls.marks_of(leaf), tf.convert_to_tensor(leaf)
    if tensor.shape.rank == 0:
        return _encode_scalar(tensor, rows, is_sum=False)
    names = [*marks]

    def decode(values: tf.Tensor, *attached: tf.Tensor) -> tf.Tensor:
        return layer_calls.marked(tf.identity(values), dict(zip(names, attached, strict=True)))

    return [tensor, *marks.values()], decode


def _encode_scalar(
    scalar: tf.Tensor, rows: int | tf.Tensor, is_sum: bool
) -> tuple[list[tf.Tensor], _Decode]:
    """Spreads a sum or a mean over the rows, so that any rows together give theirs."""
    dtype = scalar.dtype
    if not dtype.is_floating:
        return [tf.fill([rows], scalar)], lambda column: column[0]
    wide = widened(scalar)
    each = tf.math.divide_no_nan(wide, tf.cast(rows, wide.dtype)) if is_sum else wide
    reduce = tf.reduce_sum if is_sum else tf.reduce_mean
    return [each * tf.ones([rows], wide.dtype)], lambda column: tf.cast(reduce(column), dtype)
