"""Runs the user's model on a few rows of a batch, together and in two parts, for the probe."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._compat import models, tf_private
from orbitlite._engine.coupling import samples, sandbox
from orbitlite._engine.coupling.additivity import ROUNDING, are_close
from orbitlite._engine.coupling.comparison import Columns, Comparison
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.objective.objective import ModelOutputs, Objective
from orbitlite._input import shards
from orbitlite._placement import gathering
from orbitlite._placement.placement import Placement

# An accelerator may choose another algorithm for another batch size, and 16 bits round sooner.
_ROUNDING_OFF_CPU, _ROUNDING_16_BIT = 3e-3, 4e-2


class Sizes(NamedTuple):
    """The rows that a `Trial` gives the model."""

    first: int  # Of the first part.
    whole: int
    thins: bool = True  # Whether the loss may be tried on only some positions of a long sequence.
    fills: int = 0  # If set, rows are repeated up to this number, the only one the model takes.
    traces: bool = False  # Whether the model runs only in a graph, as `tf.gradients` does.


class Result(NamedTuple):
    """What the model and the loss have made of some rows."""

    comparison: Comparison
    terms: list[Term] | None  # None if the loss cannot be computed on these rows.
    size: int  # The elements of the outputs and labels, of which `comparison` may hold fewer.


@dataclasses.dataclass
class Trial:
    """Calls an objective on rows of `batch`. Use it inside `sandbox.on_one_device`.

    Attributes:
        parts: The model, and whatever else holds layers that the step may call.
        gathered: What the calls of `all_gather` return, in turn. By default, their arguments.
        custom_gradients: The names of the user's custom gradients that the calls have met.
    """

    objective: Objective
    placement: Placement
    parts: Sequence[object]
    training: bool
    batch: Nest
    sizes: Sizes
    gathered: Sequence[Nest] | None = None

    def __post_init__(self) -> None:
        self.sample = samples.spread(self.batch, self.sizes.whole)
        self.custom_gradients: list[str] = []
        self.has_other_outputs = False  # Than a chunked loss's logits.

    @property
    def is_loss_separate(self) -> bool:
        """Whether the loss is a function of the outputs and labels, which can run by itself."""
        return not (self.objective.has_custom_forward or self.objective.is_chunked)

    @property
    def is_traced(self) -> bool:
        return self.objective.is_chunked or self.sizes.traces

    @functools.cached_property
    def rounding(self) -> float:
        """How far, relative to their size, rounding moves the outputs with the batch size."""
        dtypes = {layer.compute_dtype for layer in models.all_layers(*self.parts)}
        if dtypes & {"float16", "bfloat16"}:
            return _ROUNDING_16_BIT
        is_on_cpu = self.placement.is_on_cpu or self.placement.host_devices
        return ROUNDING if is_on_cpu else _ROUNDING_OFF_CPU

    def pieces(self, rows: Nest = None) -> list[Nest]:
        """Returns `rows`, by default the sample, and then its two parts."""
        rows, (first, whole, *_) = self.sample if rows is None else rows, self.sizes
        return [rows, shards.between(rows, 0, first), shards.between(rows, first, whole)]

    def filled(self, piece: Nest) -> Nest:
        """Returns `piece`, with its rows repeated if the model takes only `sizes.fills` of them."""
        rows, fills = shards.count_rows(piece), self.sizes.fills
        return samples.taken(piece, np.arange(fills) % rows) if fills else piece

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Context manager for one call of the step; see `sandbox.isolated`."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(sandbox.isolated(self.parts))
            if self.gathered is not None:
                known = iter(self.gathered)
                stack.enter_context(gathering.stand_in.set_to(lambda _: next(known)))
            yield

    def run(self, piece: Nest) -> Result:
        """Runs the model and the loss. Raises if the model cannot take this number of rows."""
        rows, fills = shards.count_rows(piece), self.sizes.fills
        with self.isolated(), self._noting_custom_gradients():
            comparison, terms = self._forward(self.filled(piece))
            if fills:
                comparison = comparison.edited(lambda columns: [c[:rows] for c in columns], rows)
                terms = terms and [Term(t.total * rows / fills, None) for t in terms]
            size = comparison.size() if comparison.has_rows() else 0
            if self.sizes.thins and self.is_loss_separate and size:
                comparison = comparison.edited(samples.thinned, rows)
            try:
                terms = terms or comparison.terms(self.objective, self.training)
            except Exception:  # As a loss may whose labels number the rows of a full batch.
                if not (self.is_loss_separate and size) or comparison.size() < size:
                    raise
            return Result(comparison, terms, size)

    def has_rows(self, whole: Nest, *parts: Nest) -> bool:
        """Whether what was computed on each of the `pieces` has a row for each of its examples."""
        first, count, *_ = self.sizes
        leaves = whole, *parts
        if not all(isinstance(leaf, tf.Tensor | tf.RaggedTensor) for leaf in leaves):
            return False
        is_alike = len({leaf.shape.rank for leaf in leaves}) == 1
        return is_alike and [x.shape[:1] for x in leaves] == [[count], [first], [count - first]]

    def rows_differ(self, whole: Nest, *parts: Nest) -> bool:
        """Whether the parts have other rows than the whole, as far as all of them are wide."""
        if not (self.has_rows(whole, *parts) and whole.dtype.is_floating):
            return False
        dense = [x.to_tensor() if isinstance(x, tf.RaggedTensor) else x for x in (whole, *parts)]
        common = [*map(slice, np.min([x.shape[1:] for x in dense], axis=0))]
        together, *apart = (x.numpy()[:, *common] for x in dense)
        return not are_close(together, np.concatenate(apart), self.rounding)

    def as_graph(self, function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
        """Traces a function of a batch. On a mesh it runs there, as the weights must stay split."""
        if self.placement.is_mesh:
            return self.placement.launcher(lambda batch: self.placement.run(function, [batch]))
        spec = samples.spec_of(self.sample, self.sizes.fills or None)
        return graph_function(function).get_concrete_function(spec)

    @functools.cached_property
    def traced_step(self) -> Callable[[Nest], Nest]:
        """The step as a graph. A chunked loss has no logits, so their head's input stands in."""

        def run(batch: Nest) -> Nest:
            objective, shard = self.objective, shards.split(batch, 0, 1)
            outputs = objective.forward(batch, self.training)
            # A metric of chunked logits is a mean over tokens. One of another output may not be.
            updates = self.has_other_outputs = len(tf.nest.flatten(outputs.predictions)) > 1
            terms = objective.loss_terms(outputs, shard, self.training, update_metrics=updates)
            if objective.is_chunked:
                outputs = ModelOutputs([call.hidden for call in outputs.head_calls or ()])
            self._columns: Columns = Comparison.of(objective, outputs, shard).columns()
            return self._columns.tensors, terms

        return self.as_graph(run)

    def _forward(self, batch: Nest) -> tuple[Comparison, list[Term] | None]:
        """Runs the model. Also returns the loss terms if they cannot be computed afterwards."""
        if self.is_traced:
            tensors, terms = self.traced_step(batch)
            return self._columns.decode(tensors, shards.count_rows(batch)), terms
        outputs = self.objective.forward(batch, self.training)
        return Comparison.of(self.objective, outputs, shards.split(batch, 0, 1)), None

    @contextlib.contextmanager
    def _noting_custom_gradients(self) -> Iterator[None]:
        with tf_private.finding_custom_gradients() as names:
            yield
        self.custom_gradients += names
