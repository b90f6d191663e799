"""Decides whether what was computed on the parts of a batch adds up to what the whole gives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._engine.objective.losses import Term

# How a term adds up: as the engine takes it, with a scalar as the mean over its rows, or only if
# a scalar is taken as their sum.
MEAN, SUM = "mean", "sum"

ROUNDING = 2e-4  # How far, relative to its size, float32 rounding may move a result.
_NEGLIGIBLE = 1e-6  # A total this small may be all rounding, as where positive and negative cancel.


class Totals(NamedTuple):
    """A loss term's values for some rows. `gradients` are those of `total`, if they were taken."""

    total: float
    divisor: float
    rows: int
    is_scalar: bool
    gradients: Sequence[np.ndarray] = ()

    @classmethod
    def of(cls, term: Term, rows: int, gradients: Sequence[np.ndarray] = ()) -> "Totals":
        divisor = 0.0 if term.divisor is None else float(term.divisor)
        return cls(float(term.total), divisor, rows, bool(term.was_scalar), gradients)

    @classmethod
    def of_scalar(cls, loss: tf.Tensor, rows: int) -> "Totals":
        return cls(float(loss) * rows, rows, rows, is_scalar=True)

    def as_sum(self) -> "Totals":
        gradients = [gradient / self.rows for gradient in self.gradients]
        return self._replace(total=self.total / self.rows, gradients=gradients)


def ways_to_add(pieces: Sequence[Sequence[Totals]], rounding: float) -> list[set[str]]:
    """Returns which of MEAN and SUM hold for each term. `pieces` are the whole, then its parts."""
    if len({len(terms) for terms in pieces}) > 1:
        return [set() for _ in pieces[0]]
    found = []
    for same_term in zip(*pieces, strict=True):
        ways = {MEAN: same_term}
        if same_term[0].is_scalar:
            ways[SUM] = tuple(each.as_sum() for each in same_term)
        found.append({name for name, each in ways.items() if _add_up(each, rounding)})
    return found


def are_close(one: Nest, other: Nest, rounding: float, floor: float = 0.0) -> bool:
    """Whether two arrays differ by at most `rounding` times their largest value, or `floor`'s."""
    one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
    if one.shape != other.shape or (np.isfinite(one) != (is_finite := np.isfinite(other))).any():
        return False
    one, other = one[is_finite], other[is_finite]
    largest = max(np.abs(one).max(initial=0), np.abs(other).max(initial=0), floor)
    return bool(np.abs(one - other).max(initial=0) <= rounding * largest)


def _add_up(pieces: Sequence[Totals], rounding: float) -> bool:
    whole, *parts = pieces
    size = max(
        sum(np.nan_to_num(abs(part.total), posinf=0) for part in parts), _NEGLIGIBLE / rounding
    )
    gradients = zip(whole.gradients, *(part.gradients for part in parts), strict=True)
    return (
        are_close(whole.total, sum(part.total for part in parts), rounding, size)
        and are_close(whole.divisor, sum(part.divisor for part in parts), rounding)
        and all(are_close(own, sum(rest), rounding, _NEGLIGIBLE) for own, *rest in gradients)
    )
