"""Probes the second phase of a step by itself: the losses and metrics, given outputs and labels."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._engine.coupling import loss_graph, samples
from orbitlite._engine.coupling.additivity import ROUNDING, Totals, are_close, ways_to_add
from orbitlite._engine.coupling.comparison import Comparison
from orbitlite._engine.coupling.trial import Trial
from orbitlite._engine.objective.losses import Term, divided
from orbitlite._placement.gathering import padded_to

# What a metric's variables hold at first. From 0, a maximum of negative numbers would add up.
_STARTS = (64, -64)

Update = Callable[[Nest], object]


class LossProbe:
    """Tries the losses and metrics of a trial's objective on the outputs of a few rows."""

    def __init__(self, trial: Trial) -> None:
        self.objective, self.training = trial.objective, trial.training
        self.isolated = trial.isolated
        # Whether the parts stand for replicas, and not for batches that follow in turn.
        self._is_parallel = trial.placement.num_replicas > 1

    def terms(self, comparison: Comparison) -> list[Term]:
        with self.isolated():  # So that each call draws the same, as a candidate sampler does.
            return comparison.terms(self.objective, self.training)

    def ways_to_add_losses(self, real: Comparison) -> list[set[str]] | None:
        """Returns the ways in which each output's loss adds up, or None if some loss cannot."""
        real = _sample_of(real)
        try:
            ways = self._ways_to_add(real, samples.FIRST_PART)
        except Exception:
            return None
        for variant, first in self._variants(real):
            with contextlib.suppress(Exception):  # The user's loss may check its arguments.
                ways = [a & b for a, b in zip(ways, self._ways_to_add(variant, first), strict=True)]
            if not all(ways):
                return ways

        def totals(whole: Comparison) -> list[tf.Tensor]:
            return [term.total for term in whole.terms(self.objective, self.training)]

        return None if self._graph_mixes_rows(totals, real) else ways

    def metrics_add_up(self, real: Sequence[Comparison]) -> bool:
        """Whether the metrics' state is the same after `real[0]` and after its parts, the rest."""
        if not self.objective.metrics.variables():
            return True
        if not real[0].has_rows():
            return self._changes_add_up(real, _STARTS[0])
        sample = _sample_of(real[0])
        if not self._changes_add_up([sample, *_parts_of(sample)], _STARTS[0]):
            return False
        with contextlib.suppress(Exception):
            made_up = _made_up(sample)
            if not self._changes_add_up([made_up, *_parts_of(made_up)], _STARTS[1]):
                return False

        def update(whole: Comparison) -> list[tf.Tensor]:
            self.objective.update_metrics(whole.outputs, whole.shard)
            return []

        return not self._graph_mixes_rows(update, sample)

    def updates_add_up(self, pieces: Sequence[Nest], update: Update) -> bool:
        """Is `metrics_add_up` for batches, which `update` runs the model and the metrics on."""
        return all(self._changes_add_up(pieces, start, update) for start in _STARTS)

    def metric_changes(
        self, in_turn: Sequence[Nest], start: int, update: Update | None = None
    ) -> list[np.ndarray]:
        """Returns how updating the metrics with each of `in_turn` changes their variables."""
        variables = [v for v in self.objective.metrics.variables() if v.dtype.is_numeric]
        with self.isolated():
            for variable in variables:
                variable.assign(tf.cast(tf.fill(tf.shape(variable), start), variable.dtype))
            for piece in in_turn:
                if update:
                    update(piece)
                else:
                    self.objective.update_metrics(piece.outputs, piece.shard)
            return [variable.numpy().astype(np.float64) - start for variable in variables]

    def ignores_padding(self, real: Comparison, lengths: set[int]) -> bool:
        """Whether zeros at the end of each axis with one of these `lengths` change no result."""

        def longer(column: tf.Tensor) -> tf.Tensor:
            widths = [size + 2 * (size in lengths) for size in column.shape[1:]]
            return padded_to(column, tf.constant([column.shape[0], *widths]))

        with contextlib.suppress(Exception):
            padded = real.edited(lambda columns: [*map(longer, columns)], real.rows)
            return bool(lengths) and self._give_the_same(real, padded)
        return False

    def masks_padded_rows(self, real: Comparison) -> bool:
        """Whether rows that are marked as padding change no result, as sample weights of 0 do."""

        def masks(whole: Comparison) -> bool:
            kept = whole.rows // 2
            part = whole.edited(lambda columns: [column[:kept] for column in columns], kept)
            return self._give_the_same(part, whole.replace(padded_rows=whole.rows - kept))

        try:
            is_masked = masks(real)
        except Exception:  # The mask does not fit a loss that has no row for each example.
            return False
        with contextlib.suppress(Exception):
            return is_masked and masks(_made_up(_sample_of(real)))
        return is_masked

    def _graph_mixes_rows(
        self, function: Callable[[Comparison], list[tf.Tensor]], sample: Comparison
    ) -> bool:
        with contextlib.suppress(Exception), self.isolated():  # The code may run only eagerly.
            return loss_graph.mixes_rows(function, sample)
        return False

    def _give_the_same(self, *comparisons: Comparison) -> bool:
        def results(comparison: Comparison) -> list[np.ndarray]:
            losses = [divided(term.total, term.divisor) for term in self.terms(comparison)]
            return [*losses, *self.metric_changes([comparison], 0)]

        pairs = zip(*map(results, comparisons), strict=True)
        return all(are_close(one, other, ROUNDING) for one, other in pairs)

    def _variants(self, real: Comparison) -> Iterator[tuple[Comparison, int]]:
        """Yields batches that may show a coupling which `real` hides, and where to cut each."""
        yield _made_up(real), samples.FIRST_PART
        yield real.edited_outputs(samples.with_nan_row), samples.FIRST_PART
        # A mean of the hardest examples needs many. And a ratio passes for a sum if one part is 0.
        columns = real.columns()
        many = samples.repeated(columns.tensors)
        yield columns.decode(many, len(many[0])), real.rows
        if any(term.was_scalar for term in self.terms(real)):
            for labels in samples.with_ignored_row(real.y):
                yield real.replace(y=labels), samples.FIRST_PART

    def _ways_to_add(self, whole: Comparison, first: int) -> list[set[str]]:
        columns = whole.replace(y=None, weights=None).columns().tensors
        outputs = [column for column in columns if column.dtype.is_floating]
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(outputs)
            pieces = [(each.rows, self.terms(each)) for each in (whole, *_parts_of(whole, first))]

        def totals(term: Term, rows: int) -> Totals:
            gradients = tape.gradient(term.total, outputs, unconnected_gradients="zero")
            return Totals.of(term, rows, [tf.convert_to_tensor(g).numpy() for g in gradients])

        return ways_to_add([[totals(t, rows) for t in terms] for rows, terms in pieces], ROUNDING)

    def _changes_add_up(
        self, pieces: Sequence[Nest], start: int, update: Update | None = None
    ) -> bool:
        whole, *parts = pieces
        runs = [[part] for part in parts] if self._is_parallel else [parts]
        changes = [self.metric_changes(run, start, update) for run in ([whole], *runs)]
        return all(are_close(a, sum(b), ROUNDING, 1.0) for a, *b in zip(*changes, strict=True))


def _sample_of(comparison: Comparison) -> Comparison:
    """Returns some rows of the outputs and labels, in no type narrower than float32."""

    def widened(columns: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        narrow = (tf.float16, tf.bfloat16)
        return [tf.cast(c, tf.float32) if c.dtype in narrow else c for c in columns]

    rows = samples.ROWS
    return comparison.for_metrics().edited(lambda c: widened(samples.spread(c, rows)), rows)


def _made_up(comparison: Comparison) -> Comparison:
    relabelled = comparison.replace(y=samples.made_up_labels(comparison.y))
    return relabelled.edited_outputs(samples.made_up_output)


def _parts_of(whole: Comparison, first: int = samples.FIRST_PART) -> list[Comparison]:
    return [
        whole.edited(lambda columns: [column[:first] for column in columns], first),
        whole.edited(lambda columns: [column[first:] for column in columns], whole.rows - first),
    ]
