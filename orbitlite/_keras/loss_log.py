"""Keeps the running losses that `fit` and `evaluate` report, however their batches are split."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Metric
from orbitlite._compat.patches import PerThread
from orbitlite._engine.objective.losses import Term, divided
from orbitlite._engine.objective.metrics import Means
from orbitlite._placement.placement import Placement


class TokenTerm(Term):
    """A `Term` whose divisor does not follow from its rows: it counts tokens, or adds weights."""


class LossLog:
    """Updates a compiled model's loss trackers, and reports a masked loss as a mean over tokens.

    A tracker is a Keras `Mean` of each batch's loss, weighted by the batch's rows. That is no mean
    over tokens. So a loss with a `TokenTerm` is also kept here, as a sum and a count for each term.
    """

    def __init__(self, placement: Placement) -> None:
        # By `name/i`, `TokenTerm` `i` of the tracker `name`. By `name`, its other terms and rows.
        self._sums = Means(placement)
        self._trackers: dict[str, Any] = {}
        self._step_rows: PerThread[tf.Tensor | None] = PerThread(None)

    def variables(self) -> list[tf.Variable]:
        return self._sums.variables()

    def reset(self) -> None:
        self._sums.reset()

    def recording(self, step_rows: tf.Tensor) -> contextlib.AbstractContextManager[None]:
        """Context manager for a step of `step_rows` rows in all. Outside it, `add` is idle."""
        return self._step_rows.set_to(step_rows)

    def add(
        self,
        tracker: Metric | None,
        terms: Sequence[Term],
        rows: tf.Tensor,
        training: bool,
        is_whole: bool,
    ) -> None:
        """Adds the loss of a shard of `rows` rows, which is the sum of `terms`, to `tracker`.

        `is_whole` says that the shard holds all rows of its step.
        """
        if tracker is None or not terms or (step_rows := self._step_rows.value) is None:
            return
        rows, step_rows = tf.cast(rows, tracker.dtype), rows if is_whole else step_rows

        def value_of(term: Term) -> tf.Tensor:
            if term.divisor is not None:
                return tf.cast(divided(term.total, term.divisor), rows.dtype)
            # Weighted by their rows, these values of a step's shards average to the step's sum.
            return tf.cast(term.total, rows.dtype) * divided(tf.cast(step_rows, rows.dtype), rows)

        values = [*map(value_of, terms)]
        loss = tf.add_n(values)
        # The engine drops the update of a loss that is not finite.
        counts = tf.math.is_finite(loss) if training else rows > 0

        def counted(*tensors: tf.Tensor) -> list[tf.Tensor]:
            return [tf.where(counts, tensor, tf.zeros_like(tensor)) for tensor in tensors]

        tracker.update_state(*counted(loss, rows))
        if by_tokens := {i: term for i, term in enumerate(terms) if isinstance(term, TokenTerm)}:
            counts &= rows > 0
            self._trackers[tracker.name] = tracker
            others = sum(value for i, value in enumerate(values) if i not in by_tokens)
            self._sums.add(tracker.name, *counted(others * rows, rows))
            for i, term in by_tokens.items():
                self._sums.add(f"{tracker.name}/{i}", *counted(term.total, term.divisor))

    def results(self) -> dict[str, np.float32]:
        """Returns the losses that have a `TokenTerm`, by their trackers' names.

        One is left out if its tracker has seen other rows: after a callback's `reset_metrics`, or
        in an epoch that goes on from a checkpoint without these sums.
        """
        sums, results = self._sums.sums(), {}
        for name, tracker in self._trackers.items():
            if math.isclose(sums[name][1], tracker.count.numpy(), rel_tol=1e-6):
                own = (pair for key, pair in sums.items() if name in (key, key.rpartition("/")[0]))
                results[name] = np.float32(sum(total / count for total, count in own if count))
        return results
