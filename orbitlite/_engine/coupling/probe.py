"""Finds out whether a step is a sum over examples, by running it on a few rows and on their parts.

The model runs forward three times. The losses and metrics, which are cheap, also run on made-up
outputs and labels, as the first batch of an untrained model may not show what they can do.
"""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._compat import layer_calls, models, tf_private
from orbitlite._compat.patches import override_attributes
from orbitlite._compat.variables import backing_variable, variables_of
from orbitlite._engine.coupling import samples, sandbox
from orbitlite._engine.coupling.additivity import MEAN, SUM, Totals, are_close, ways_to_add
from orbitlite._engine.coupling.answer import Coupling
from orbitlite._engine.coupling.comparison import Columns, Comparison
from orbitlite._engine.coupling.loss_probe import LossProbe
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.objective.objective import ModelOutputs, Objective
from orbitlite._graph import traced_step
from orbitlite._input import shards
from orbitlite._input.conversion import unpacked
from orbitlite._input.shards import Shard
from orbitlite._placement.placement import Placement

# How far, relative to their size, rounding alone moves the outputs when the batch size changes.
_ROUNDING, _ROUNDING_TF32, _ROUNDING_16_BIT = 2e-4, 3e-3, 4e-2
_LARGE_GRADIENT = 1e3  # So that a gradient which clips by a norm does clip.


class Sizes(NamedTuple):
    """How the probe calls the model."""

    first: int  # The rows of the first part.
    whole: int
    thins: bool = True  # Whether the loss may be tried on only some positions of a long sequence.
    fills: int = 0  # If set, rows are repeated up to this number, the only one the model takes.


class _Result(NamedTuple):
    comparison: Comparison
    terms: list[Term] | None  # None if the loss cannot be computed on these rows.
    size: int  # The elements of the outputs and labels, of which `comparison` may hold fewer.


@dataclasses.dataclass
class Probe:
    """Tries one objective on rows of `batch`. Run it by `sandbox.on_one_device`.

    Attributes:
        parts: The model, and whatever else holds layers that the step may call.
        lengths: The sizes of those axes of `batch` that may differ between batches.
    """

    objective: Objective
    placement: Placement
    parts: Sequence[object]
    training: bool
    batch: Nest
    lengths: set[int]
    sizes: Sizes

    def __post_init__(self) -> None:
        self._custom_gradients: list[str] = []
        self._sample = samples.spread(self.batch, self.sizes.whole)
        # Whether the losses are a function of the outputs and labels, which can run by itself.
        self._is_separate = not (self.objective.has_custom_forward or self.objective.is_chunked)
        layers = models.all_layers(*self.parts)
        is_narrow = any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)
        is_on_cpu = self.placement.is_on_cpu or self.placement.host_devices
        self._precise = _ROUNDING if is_on_cpu else _ROUNDING_TF32
        self._rounding = _ROUNDING_16_BIT if is_narrow else self._precise

    def fingerprint(self) -> str:
        """Returns a hash of the types and ranks of the step's ops, after one small call of it."""
        ops = set()

        def note(op_type: str, _: object, outputs: Sequence[tf.Tensor] | None) -> None:
            ops.add((op_type, *(output.shape.rank for output in outputs or ())))

        with traced_step.on_each_op(note):
            comparison = self._run(self._pieces(self._sample)[1]).comparison
            with contextlib.suppress(Exception):
                self._losses.metric_changes([comparison], 0)
        questions = [self.placement.num_replicas > 1, *["padding"] * self.placement.static_shapes]
        return f"{zlib.crc32(repr([*questions, *sorted(ops)]).encode()):08x}"

    def run_model(self) -> None:
        """Runs the model on the rows and on their parts. Raises if it cannot take these sizes."""
        self._results = [*map(self._run, self._pieces(self._sample))]

    def answer(self) -> Coupling:
        """Judges what `run_model` has found."""
        results, custom_gradients = self._results, self._custom_gradients
        comparisons = [result.comparison for result in results]
        can_gather = not self.objective.is_chunked and all(c.has_rows() for c in comparisons)
        ways = self._ways_to_add(results)
        if self.objective.has_custom_forward and (relabelled := self._relabelled()):
            ways = [a & b for a, b in zip(ways, self._ways_to_add(relabelled), strict=True)]

        in_loss, losses = False, len(ways) - len(comparisons[0].added)
        if can_gather and self._is_separate:
            has_failed = any(result.terms is None for result in results)
            own = None if has_failed else self._losses.ways_to_add_losses(comparisons[0])
            in_loss = own is None or not all(own)
            # If a loss adds up by itself, but not on the parts' own outputs, the model is to blame.
            ways[:losses] = [{MEAN}] * losses if in_loss else map(set.intersection, ways, own or ())
        in_metrics = self._couples_metrics(comparisons)
        found = Coupling(
            in_loss=in_loss or (in_metrics and self.objective.loss_updates_metrics),
            in_metrics=in_metrics,
            can_gather=can_gather,
            summed_terms=tuple(i - len(ways) for i, way in enumerate(ways) if way == {SUM}),
            masks_padded_rows=self.placement.static_shapes and self._masks_padded_rows(results),
            has_custom_gradient=bool(custom_gradients),
            has_fixed_rows=bool(self.sizes.fills),
        )
        in_model = self._culprit(comparisons, ways, losses)
        if not in_model and custom_gradients and not self._gradients_add_up(found):
            in_model = f"the custom gradient of `{custom_gradients[0]}`"
        gathers = can_gather and not found.is_sum
        pads = gathers and self._losses.ignores_padding(comparisons[0], self.lengths)
        size = 4 * results[0].size // self.sizes.whole if gathers else 0
        return dataclasses.replace(
            found, in_model=in_model, ignores_padding=pads, output_bytes=size
        )

    @functools.cached_property
    def _losses(self) -> LossProbe:
        is_parallel = self.placement.num_replicas > 1
        isolated = functools.partial(sandbox.isolated, self.parts)
        return LossProbe(self.objective, self.training, is_parallel, self._precise, isolated)

    def _pieces(self, batch: Nest) -> list[Nest]:
        """Returns `batch`, and its two parts."""
        first, whole = self.sizes.first, self.sizes.whole
        return [batch, shards.between(batch, 0, first), shards.between(batch, first, whole)]

    def _forward(self, batch: Nest) -> tuple[Comparison, list[Term] | None]:
        """Runs the model. Also returns the loss terms if they cannot be computed afterwards."""
        if not self.objective.is_chunked:
            outputs = self.objective.forward(batch, self.training)
            return Comparison.of(self.objective, outputs, shards.split(batch, 0, 1)), None
        function, traces = self._traced
        tensors, terms = function(batch)
        return traces[-1].decode(tensors, shards.count_rows(batch)), terms

    @functools.cached_property
    def _traced(self) -> tuple[Callable[[Nest], Nest], list[Columns]]:
        """The step of a chunked loss, whose logits must not exist. The head's input stands in."""
        traced: list[Columns] = []

        def run(batch: Nest) -> Nest:
            objective, shard = self.objective, shards.split(batch, 0, 1)
            outputs = objective.forward(batch, self.training)
            # A metric of chunked logits is a mean over tokens. One of another output may not be.
            self._has_others = len(tf.nest.flatten(outputs.predictions)) > 1
            terms = objective.loss_terms(
                outputs, shard, self.training, update_metrics=self._has_others
            )
            hidden = ModelOutputs([call.hidden for call in outputs.head_calls or ()])
            traced.append(Comparison.of(objective, hidden, shard).columns())
            return traced[-1].tensors, terms

        return self._as_graph(run), traced

    def _as_graph(self, function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
        """Traces a function of a batch. On a mesh it runs there, as the weights must stay split."""
        if self.placement.is_mesh:
            return self.placement.launcher(lambda batch: self.placement.run(function, [batch]))
        spec = samples.spec_of(self._sample, self.sizes.fills or None)
        return graph_function(function).get_concrete_function(spec)

    def _run(self, piece: Nest) -> _Result:
        rows, fills = shards.count_rows(piece), self.sizes.fills
        given = samples.taken(piece, np.arange(fills) % rows) if fills else piece
        with sandbox.isolated(self.parts), self._noting_custom_gradients():
            comparison, terms = self._forward(given)
            if fills:
                comparison = comparison.edited(lambda columns: [c[:rows] for c in columns], rows)
                terms = terms and [Term(t.total * rows / fills, None) for t in terms]
            size = comparison.size() if comparison.has_rows() else 0
            if self.sizes.thins and self._is_separate and size:
                comparison = comparison.edited(samples.thinned, rows)
            try:
                return _Result(comparison, terms or self._losses.terms(comparison), size)
            except Exception:  # As a loss may whose labels number the rows of a full batch.
                if not (self._is_separate and size) or comparison.size() < size:
                    raise
                return _Result(comparison, None, size)

    @contextlib.contextmanager
    def _noting_custom_gradients(self) -> Iterator[None]:
        """Wraps every call, since a traced step shows them only in its first."""
        with tf_private.finding_custom_gradients() as names:
            yield
        self._custom_gradients += names

    def _relabelled(self) -> list[_Result] | None:
        x, y, *weights = self._sample if unpacked(self._sample)[1] is not None else (None, None)
        if y is None:
            return None
        with contextlib.suppress(Exception):  # The user's code may check its labels.
            return [*map(self._run, self._pieces((x, samples.made_up_labels(y), *weights)))]
        return None

    def _ways_to_add(self, results: Sequence[_Result]) -> list[set[str]]:
        """Returns, for each loss term, the ways in which those of the parts give the whole's."""
        if any(result.terms is None for result in results):
            added = [[Totals.of_scalar(x, c.rows) for x in c.added] for c, *_ in results]
            return [set(), *ways_to_add(added, self._rounding)]
        totals = [[Totals.of(term, c.rows) for term in terms or ()] for c, terms, _ in results]
        ways = ways_to_add(totals, self._rounding)
        if self.sizes.fills % self.sizes.whole:  # Some rows were repeated more often than others.
            return [
                way or {MEAN} if t.is_scalar else way
                for way, t in zip(ways, totals[0], strict=True)
            ]
        return ways

    def _masks_padded_rows(self, results: Sequence[_Result]) -> bool:
        first, second = ([t for t in r.terms or () if t.was_scalar] for r in results[1:])
        means = [[t.total / (t.divisor or 1) for t in terms] for terms in (first, second)]
        if not all(are_close(a, b, 1e-6) for a, b in zip(*means, strict=False)):
            return False  # A scalar that depends on the examples, as from `add_loss`, has no mask.
        if self.objective.is_chunked:  # It pads its chunks, so its metrics take a mask anyway.
            return not self._has_others
        with override_attributes(self.placement, pads=True):
            return self._losses.masks_padded_rows(results[0].comparison)

    def _couples_metrics(self, comparisons: Sequence[Comparison]) -> bool:
        if self.objective.is_chunked:
            if not self._has_others or self.sizes.fills:
                return False
            return not self._losses.updates_add_up(self._pieces(self._sample), self._traced[0])
        try:
            return not self._losses.metrics_add_up(comparisons)
        except Exception:
            if not comparisons[0].has_rows():
                raise
            return True  # The whole batch is what one device gives them.

    def _culprit(self, comparisons: Sequence[Comparison], ways: list[set[str]], losses: int) -> str:
        """Names what couples examples inside the forward pass, or returns ""."""
        own_code = "`compute_loss`" if self.objective.has_custom_forward else ""
        leaves = [tf.nest.flatten([c.predictions, c.losses]) for c in comparisons]
        if not all(self._rows_agree(*each) for each in zip(*leaves, strict=True)):
            return self._coupled_layer() or own_code or "the model"
        if not all(ways[losses:]):
            return self._coupled_layer() or "a loss that the model adds with `add_loss`"
        if all(ways):
            return ""
        return self._coupled_layer() or own_code or "the loss, in outputs that cannot be gathered,"

    def _rows_agree(self, whole: Nest, *parts: Nest) -> bool:
        """Whether the parts' rows are the whole's. True for a leaf that has no row per example."""
        first, count = self.sizes.first, self.sizes.whole
        dense = [x.to_tensor() if isinstance(x, tf.RaggedTensor) else x for x in (whole, *parts)]
        if not all(isinstance(x, tf.Tensor) and x.dtype.is_floating for x in dense):
            return True
        if [x.shape[:1] for x in dense] != [[count], [first], [count - first]]:
            return True
        if len({x.shape.rank for x in dense}) > 1:
            return True
        common = [*map(slice, np.min([x.shape[1:] for x in dense], axis=0))]
        together, *apart = (x.numpy()[:, *common] for x in dense)
        return are_close(together, np.concatenate(apart), self._rounding)

    def _coupled_layer(self) -> str:
        """Names the first layer whose rows differ, from more calls. Only an error needs that."""
        calls: list[list[tuple[Any, Nest]]] = []

        def record(call: layer_calls.Call) -> Nest:
            result = call.run()
            first = next(iter(tf.nest.flatten(result)), None)
            if isinstance(first, tf.Tensor) and first.dtype.is_floating and first.shape.rank:
                size = tf.reduce_mean(
                    tf.abs(tf.cast(first, tf.float32)), range(1, first.shape.rank)
                )
                calls[-1].append((call.layer, size))
            return result

        if self.sizes.fills or self.objective.is_chunked:
            return ""
        with contextlib.ExitStack() as stack:
            for layer in models.all_layers(*self.parts):
                stack.enter_context(layer_calls.intercepting(layer, record))
            for piece in self._pieces(self._sample):
                calls.append([])
                self._run(piece)
        for same_call in zip(*calls, strict=False):
            layers, sizes = zip(*same_call, strict=True)
            if len({*map(id, layers)}) == 1 and not self._rows_agree(*sizes):
                return f"the layer {layers[0].name!r} ({type(layers[0]).__name__})"
        return ""

    def _gradients_add_up(self, found: Coupling) -> bool:
        """Whether the parts' gradients give the whole's, though the user's code defines some."""
        if self.sizes.fills:
            return True
        trainable = (v for part in self.parts for v in variables_of(part, trainable_only=True))
        weights = [*map(backing_variable, trainable)]

        def project(piece: Nest) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                total = _LARGE_GRADIENT * self._additive_total(shards.split(piece, 0, 1), found)
            gradients = tape.gradient(total, weights)
            return [_projection(gradient) for gradient in gradients if gradient is not None]

        with sandbox.isolated(self.parts):
            run = self._as_graph(project) if self.objective.is_chunked else project

        def sketch(piece: Nest) -> list[np.ndarray]:
            with sandbox.isolated(self.parts):
                return [projection.numpy() for projection in run(piece)]

        whole, first, second = map(sketch, self._pieces(self._sample))
        if not len(whole) == len(first) == len(second):  # The rows took different branches.
            return True
        largest = max((np.abs(each).max() for each in whole), default=0)
        triples = zip(whole, first, second, strict=True)
        return all(are_close(w, a + b, 10 * self._rounding, 1e-3 * largest) for w, a, b in triples)

    def _additive_total(self, shard: Shard, found: Coupling) -> tf.Tensor:
        """Runs the model, and returns a function of its outputs that is a sum over the rows."""
        outputs = self.objective.forward(shard.batch, self.training)
        if found.in_loss:
            leaves = tf.nest.flatten(outputs.predictions, expand_composites=True)
            floats = (x for x in leaves if x is not None and x.dtype.is_floating and x.shape.rank)
            return tf.add_n([tf.reduce_sum(tf.sin(tf.cast(x, tf.float32))) for x in floats])
        terms = self.objective.loss_terms(outputs, shard, self.training, update_metrics=False)
        totals = [tf.cast(term.total, tf.float32) for term in terms]
        for index in found.summed_terms:
            totals[index] /= tf.cast(shard.rows, tf.float32)
        return tf.add_n(totals)


def _projection(gradient: Nest) -> tf.Tensor:
    """Sums a gradient over all but its last axis, which is linear and takes little memory."""
    values = tf.cast(getattr(gradient, "values", gradient), tf.float32)
    return (
        tf.reduce_sum(values, [*range(values.shape.rank - 1)]) if values.shape.rank > 1 else values
    )


def run_probe(
    make: Callable[[Sizes], Probe], usual_rows: int, most_rows: int, known: Coupling | None
) -> Coupling:
    """Probes a step, or returns `known` if that is the answer for a step with the same ops.

    Args:
        usual_rows: The rows of a replica's shard, which may be all that the model takes.
        most_rows: The rows that the model gets at once, of which memory may hold few more.
    """
    six, two = Sizes(samples.FIRST_PART, samples.ROWS), Sizes(1, 2)
    attempts = [two] if most_rows < samples.ROWS else []
    attempts += [six, six._replace(thins=False), two._replace(fills=max(usual_rows, 2))]
    errors = []
    for sizes in attempts:
        try:
            probe = make(sizes)
            fingerprint = probe.fingerprint()
            if known and known.fingerprint == fingerprint:
                return known
            probe.run_model()
        except Exception as error:
            errors.append(error)
        else:
            return dataclasses.replace(probe.answer(), fingerprint=fingerprint)
    if usual_rows > 1:
        raise errors[0]
    # A model that takes only one row has none to compare it with.
    return Coupling(has_fixed_rows=True, fingerprint=make(Sizes(1, 1)).fingerprint())
