"""Finds out whether a step is a sum over examples, from a `Trial` of it on a few rows.

The model runs forward three times. The losses and metrics, which are cheap, also run on made-up
outputs and labels, as the first batch of an untrained model may not show what they can do.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat import layer_calls, models
from orbitlite._compat.patches import override_attributes
from orbitlite._engine.coupling import layer_metrics, samples
from orbitlite._engine.coupling.additivity import MEAN, SUM, Totals, are_close, ways_to_add
from orbitlite._engine.coupling.answer import Coupling
from orbitlite._engine.coupling.gradient_probe import gradients_add_up
from orbitlite._engine.coupling.loss_probe import LossProbe
from orbitlite._engine.coupling.split_forward import SplitForward, leading_outputs
from orbitlite._engine.coupling.trial import Result, Sizes, Trial
from orbitlite._engine.objective.losses import divided
from orbitlite._graph import traced_step
from orbitlite._input.conversion import unpacked
from orbitlite._placement import gathering

_ADDED_LOSS = "a loss that the model adds with `add_loss`"
_BY_PADDING = (
    ", whose output is as long as the batch makes it (if by padding, mask that or fix the length),"
)


def probe(
    trial_of: Callable[[Sizes], Trial],
    lengths: set[int],
    usual_rows: int,
    most_rows: int,
    known: Coupling | None,
) -> Coupling:
    """Probes a step, or returns `known` if that is the answer for a step with the same ops.

    Args:
        lengths: The sizes of those axes of the batch that may differ between batches.
        usual_rows: The rows of a replica's shard, which may be all that the model takes.
        most_rows: The rows that the model gets at once, of which memory may hold few more.
    """
    six, two = Sizes(samples.FIRST_PART, samples.ROWS), Sizes(1, 2)
    attempts = [two] if most_rows < samples.ROWS else []
    attempts += [six, six._replace(thins=False), two._replace(fills=max(usual_rows, 2))]
    attempts += [attempts[0]._replace(traces=True)]
    errors = []
    for trial in map(trial_of, attempts):
        try:
            fingerprint = _fingerprint(trial)
            if known and known.fingerprint == fingerprint:
                return known
            results = [*map(trial.run, trial.pieces())]
        except Exception as error:
            errors.append(error)
            continue
        found = _Probe(trial, results, lengths).answer()
        in_model, in_loss = _after_gathers(trial, found)
        # A `compute_loss` that reduces by itself has to pass the probe of losses, too.
        reduces = any(not trial.has_rows(*each) for each in _losses_in(results))
        if trial.objective.has_custom_forward and (found.in_model or reduces):
            found = _with_split_forward(trial, results[0], lengths, bool(found.in_model)) or found
        return dataclasses.replace(
            found,
            in_model_after_gathers=in_model,
            in_loss_after_gathers=in_loss,
            fingerprint=fingerprint,
        )
    if usual_rows > 1:
        raise errors[0]
    # A model that takes only one row has none to compare it with.
    return Coupling(has_fixed_rows=True, fingerprint=_fingerprint(trial_of(Sizes(1, 1))))


def _fingerprint(trial: Trial) -> str:
    """Returns a hash of the types and ranks of the step's ops, after one small call of it."""
    ops, placement = set(), trial.placement

    def note(op_type: str, _: object, outputs: Sequence[tf.Tensor] | None) -> None:
        if not op_type.startswith("__"):  # A traced function's name differs in each process.
            ops.add((op_type, *(output.shape.rank for output in outputs or ())))

    with traced_step.on_each_op(note):
        comparison = trial.run(trial.pieces()[1]).comparison
        with contextlib.suppress(Exception):
            LossProbe(trial).metric_changes([comparison], 0)
    questions = placement.num_replicas > 1, placement.static_shapes
    return f"{zlib.crc32(repr([questions, *sorted(ops)]).encode()):08x}"


def _after_gathers(trial: Trial, found: Coupling) -> tuple[str, bool]:
    """Returns the `in_model` and `in_loss` that are left if `all_gather` gets the whole batch."""
    is_coupled = found.in_model or found.in_loss
    if not is_coupled or trial.placement.num_replicas == 1 or trial.is_traced or trial.sizes.fills:
        return "", False
    gathered: list[Nest] = []

    def record(tensor: Nest) -> Nest:
        gathered.append(tensor)
        return tensor

    trial = dataclasses.replace(trial, sizes=trial.sizes._replace(thins=False))
    with gathering.stand_in.set_to(record):
        trial.run(trial.sample)
    if gathered:
        trial = dataclasses.replace(trial, gathered=gathered)
        with contextlib.suppress(Exception):  # Code that counts from its replica cannot run here.
            return _Probe(trial, [*map(trial.run, trial.pieces())], set()).left_over(found)
    return "", False


def _losses_in(results: Sequence[Result]) -> Iterator[tuple[Nest, ...]]:
    """Yields each loss that a `compute_loss` returned, for the whole and for each part."""
    losses = (tf.nest.flatten(result.comparison.losses) for result in results)
    return (each for each in zip(*losses, strict=False) if each[0] is not None)


def _with_split_forward(
    trial: Trial, whole: Result, lengths: set[int], is_coupled: bool
) -> Coupling | None:
    """Returns the answer for a `SplitForward` of a `compute_loss` that needs one and allows it."""
    if trial.sizes.fills:
        return None

    def outputs_on(piece: Nest) -> list[Nest]:
        with trial.isolated():
            return leading_outputs(trial.parts, lambda: objective.forward(piece, trial.training))

    def is_by_rows(same_call: Sequence[Nest]) -> bool:
        leaves = zip(*map(tf.nest.flatten, same_call), strict=True)
        return all(trial.has_rows(*each) and not trial.rows_differ(*each) for each in leaves)

    def losses_of(result: Result) -> list[tf.Tensor]:
        return [divided(term.total, term.divisor) for term in result.terms or ()]

    objective = trial.objective
    with contextlib.suppress(Exception):  # Then the first answer stands.
        calls = zip(*map(outputs_on, trial.pieces()), strict=False)
        if count := [*map(is_by_rows, calls), False].index(False):
            forward = SplitForward(objective, trial.parts, count)
            split = dataclasses.replace(
                trial, objective=forward, sizes=trial.sizes._replace(thins=False)
            )
            results = [*map(split.run, split.pieces())]
            found = _Probe(split, results, lengths).answer(is_coupled)
            is_same = are_close(losses_of(results[0]), losses_of(whole), trial.rounding)
            if is_same and found.in_loss and not found.in_model:
                return dataclasses.replace(found, leading_calls=count)
    return None


@dataclasses.dataclass
class _Probe:
    """Judges the `results` of a trial: those of the whole, and then those of its parts."""

    trial: Trial
    results: Sequence[Result]
    lengths: set[int]

    def __post_init__(self) -> None:
        self._objective, self._losses = self.trial.objective, LossProbe(self.trial)
        self._comparisons = [result.comparison for result in self.results]

    def answer(self, is_coupled: bool = False) -> Coupling:
        """Returns what the trial shows. `is_coupled` says that the loss is known to be."""
        trial, objective, whole = self.trial, self._objective, self._comparisons[0]
        can_gather = not objective.is_chunked and all(c.has_rows() for c in self._comparisons)
        ways = self._confirmed_ways(trial.sample, self.results)
        if objective.has_custom_forward and (relabelled := self._relabelled_ways()):
            ways = [a & b for a, b in zip(ways, relabelled, strict=True)]

        in_loss, losses = False, len(ways) - len(whole.added)
        if can_gather and trial.is_loss_separate:
            is_coupled = is_coupled or any(result.terms is None for result in self.results)
            own = None if is_coupled else self._losses.ways_to_add_losses(whole)
            in_loss = own is None or not all(own)
            # If a loss adds up by itself, but not on the parts' own outputs, the model is to blame.
            ways[:losses] = [{MEAN}] * losses if in_loss else map(set.intersection, ways, own or ())
        in_metrics = self._couples_metrics()
        mean_updates, spoiled = layer_metrics.probe(trial)
        found = Coupling(
            in_model=self._culprit(ways, losses) or spoiled,
            mean_updates=mean_updates,
            in_loss=in_loss or (in_metrics and objective.loss_updates_metrics),
            in_metrics=in_metrics,
            can_gather=can_gather,
            summed_terms=tuple(i - len(ways) for i, way in enumerate(ways) if way == {SUM}),
            masks_padded_rows=trial.placement.static_shapes and self._masks_padded_rows(),
            has_custom_gradient=bool(trial.custom_gradients),
            has_fixed_rows=bool(trial.sizes.fills),
        )
        if found.has_custom_gradient and not (found.in_model or gradients_add_up(trial, found)):
            culprit = f"the custom gradient of `{trial.custom_gradients[0]}`"
            return dataclasses.replace(found, in_model=culprit)
        if not (found.in_model or found.in_loss) and self._scalars_mislead(found):
            return dataclasses.replace(found, in_model=self._own_code() or _ADDED_LOSS)
        if found.is_sum or not can_gather:
            return found
        return dataclasses.replace(
            found,
            ignores_padding=self._losses.ignores_padding(whole, self.lengths),
            output_bytes=4 * self.results[0].size // trial.sizes.whole,
        )

    def left_over(self, found: Coupling) -> tuple[str, bool]:
        """Is `_after_gathers`, for a trial in which each part gathers the whole's tensors."""
        trial, ways = self.trial, self._ways_to_add(self.results)
        losses = len(ways) - len(self._comparisons[0].added)
        has_rows = trial.is_loss_separate and all(c.has_rows() for c in self._comparisons)
        for index, terms in enumerate(zip(*(r.terms or () for r in self.results), strict=False)):
            # Each part may return the losses of all rows, which leaves their mean as it is.
            whole, *parts = (divided(term.total, term.divisor) for term in terms)
            if terms[0].divisor is not None and all(
                are_close(whole, x, trial.rounding) for x in parts
            ):
                ways[index] |= {MEAN}
        in_loss = has_rows and (found.in_loss or not all(ways[:losses]))
        culprit = self._culprit([{MEAN}] * losses + ways[losses:] if in_loss else ways, losses)
        by_outputs = dataclasses.replace(found, in_loss=True)
        if trial.custom_gradients and not (culprit or gradients_add_up(trial, by_outputs)):
            culprit = f"the custom gradient of `{trial.custom_gradients[0]}`"
        return culprit, in_loss

    def _scalars_mislead(self, found: Coupling) -> bool:
        """Whether the scalar losses of the forward pass add up, but their gradients do not.

        All tokens of a new language model have about one loss, so any weighting gives that value.
        """
        if not self.trial.training or self._objective.is_chunked:
            return False
        _, *parts = ([*tf.nest.flatten(c.losses), *c.added] for c in self._comparisons)
        pairs = ((a, b) for a, b in zip(*parts, strict=False) if a is not None and not a.shape.rank)
        if all(a == b for a, b in pairs):  # None depends on the examples.
            return False
        with contextlib.suppress(Exception):  # The step itself will report what has no gradient.
            return not gradients_add_up(self.trial, found, roughly=True)
        return False

    def _relabelled_ways(self) -> list[set[str]] | None:
        trial = self.trial
        if unpacked(trial.sample)[1] is not None:
            x, y, *weights = trial.sample
            with contextlib.suppress(Exception):  # The user's code may check its labels.
                sample = x, samples.made_up_labels(y), *weights
                return self._confirmed_ways(sample, [*map(trial.run, trial.pieces(sample))])
        return None

    def _confirmed_ways(self, sample: Nest, results: Sequence[Result]) -> list[set[str]]:
        """Is `_ways_to_add`, but a sum must also double with the rows, as a ratio does not."""
        trial, ways = self.trial, self._ways_to_add(results)
        if {SUM} not in ways or trial.sizes.fills:
            return ways
        twice = trial.run(samples.taken(sample, np.tile(range(trial.sizes.whole), 2)))
        doubled = self._ways_to_add([twice, results[0], results[0]])
        return [a & b for a, b in zip(ways, doubled, strict=True)]

    def _ways_to_add(self, results: Sequence[Result]) -> list[set[str]]:
        """Returns, for each loss term, the ways in which those of the parts give the whole's."""
        rounding, sizes = self.trial.rounding, self.trial.sizes
        if any(result.terms is None for result in results):
            added = [[Totals.of_scalar(x, c.rows) for x in c.added] for c, *_ in results]
            return [set(), *ways_to_add(added, rounding)]
        totals = [[Totals.of(term, c.rows) for term in terms or ()] for c, terms, _ in results]
        ways = ways_to_add(totals, rounding)
        if sizes.fills % sizes.whole:  # Some rows were repeated more often than others.
            pairs = zip(ways, totals[0], strict=True)
            return [way or {MEAN} if term.is_scalar else way for way, term in pairs]
        return ways

    def _masks_padded_rows(self) -> bool:
        scalars = ([t for t in part.terms or () if t.was_scalar] for part in self.results[1:])
        means = [[divided(term.total, term.divisor) for term in terms] for terms in scalars]
        if not all(are_close(a, b, 1e-6) for a, b in zip(*means, strict=False)):
            return False  # A scalar that depends on the examples, as from `add_loss`, has no mask.
        if self._objective.is_chunked:  # It pads its chunks, so its metrics take a mask anyway.
            return not self.trial.has_other_outputs
        with override_attributes(self.trial.placement, pads=True):
            return self._losses.masks_padded_rows(self._comparisons[0])

    def _couples_metrics(self) -> bool:
        trial = self.trial
        if self._objective.is_chunked:
            is_probed = trial.has_other_outputs and not trial.sizes.fills
            return is_probed and not self._losses.updates_add_up(trial.pieces(), trial.traced_step)
        try:
            return not self._losses.metrics_add_up(self._comparisons)
        except Exception:
            if not self._comparisons[0].has_rows():
                raise
            return True  # The whole batch is what one device gives them.

    def _culprit(self, ways: list[set[str]], losses: int) -> str:
        """Names what couples examples inside the forward pass, or returns ""."""
        own_code = self._own_code()
        leaves = [tf.nest.flatten([c.predictions, c.losses]) for c in self._comparisons]
        if any(self.trial.rows_differ(*each) for each in zip(*leaves, strict=True)):
            return self._coupled_layer() or own_code or "the model"
        if not all(ways[losses:]):
            return self._coupled_layer() or _ADDED_LOSS
        if all(ways):
            return ""
        return self._coupled_layer() or own_code or "the loss, whose inputs cannot be gathered,"

    def _own_code(self) -> str:
        return "`compute_loss`" if self._objective.has_custom_forward else ""

    def _coupled_layer(self) -> str:
        """Names the first layer whose rows differ, from more calls. Only an error needs that."""
        trial, calls = self.trial, list[list[tuple[Any, tf.Tensor, tf.TensorShape]]]()

        def record(call: layer_calls.Call) -> Nest:
            result = call.run()
            first = next(iter(tf.nest.flatten(result)), None)
            if isinstance(first, tf.Tensor) and first.dtype.is_floating and first.shape.rank:
                sizes = tf.reduce_mean(abs(tf.cast(first, tf.float32)), range(1, first.shape.rank))
                calls[-1].append((call.layer, sizes, first.shape[1:]))
            return result

        if trial.sizes.fills or trial.is_traced:
            return ""
        with contextlib.ExitStack() as stack:
            for layer in models.all_layers(*trial.parts):
                stack.enter_context(layer_calls.intercepting(layer, record))
            for piece in trial.pieces():
                calls.append([])
                trial.run(piece)
        for same_call in zip(*calls, strict=False):
            layers, sizes, shapes = zip(*same_call, strict=True)
            if len({*map(id, layers)}) == 1 and trial.rows_differ(*sizes):
                name = f"the layer {layers[0].name!r} ({type(layers[0]).__name__})"
                return name + _BY_PADDING * any(shape != shapes[0] for shape in shapes)
        return ""
