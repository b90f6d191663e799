"""The contract of an update rule, and its default: the Keras optimizer's own update."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers, tf_private
from orbitlite._compat.variables import backing_variable, stored_variable
from orbitlite._placement.placement import Placement
from orbitlite._update import _private, gradients, rows
from orbitlite._update.gradients import Gradient
from orbitlite._update.options import ParameterGroup

_SETTINGS, _UNADJUSTED = ("learning_rate_scale", "weight_decay"), (1.0, None)


class Extent(NamedTuple):
    """The range of a weight, along one axis, that one replica updates. By default all of it."""

    axis: int = 0
    start: int = 0
    stop: int | None = None

    def cut(self, whole: tf.Tensor) -> tf.Tensor:
        """Returns `whole[start:stop]` along `axis`. A variable's slice can be assigned."""
        key = (*[slice(None)] * self.axis, slice(self.start, self.stop))
        return whole if self.stop is None else whole[key]

    def select(self, slices: tf.IndexedSlices) -> tf.IndexedSlices:
        """Returns the part of a sparse gradient whose row indices are in `[start, stop)`."""
        if self.stop is None:
            return slices
        is_own = (slices.indices >= self.start) & (slices.indices < self.stop)
        if tf_private.is_in_xla():  # XLA needs static shapes, and skips a negative index.
            return tf.IndexedSlices(slices.values, tf.where(is_own, slices.indices, -1))
        return tf.IndexedSlices(slices.values[is_own], slices.indices[is_own])


@dataclasses.dataclass(eq=False)
class UpdateRule:
    """Applies gradients with Keras's own update. Subclasses must compute the same result.

    Every rule writes the optimizer's own slots, as saved Keras models need.

    Attributes:
        group_of: The `ParameterGroup` of each variable that has one, by the variable's id.
        lazy_rows: Whether a sparse gradient must change only its own rows.
        extent_of: Given a weight's slots, returns the slice of it that this replica updates.
        is_fused: Whether the rule makes one pass over a weight.
        supports_extents: Whether the rule can update a part of a weight.
    """

    optimizer: Optimizer
    placement: Placement
    group_of: Mapping[int, ParameterGroup]
    lazy_rows: bool
    extent_of: Callable[[Iterable[tf.Variable]], Extent]

    is_fused = False
    supports_extents = False

    def __post_init__(self) -> None:
        if self.lazy_rows:
            self.check_lazy_rows()

    @staticmethod
    def supports(optimizer: Optimizer, placement: Placement) -> bool:
        return True

    def check_lazy_rows(self) -> None:
        """Raises ValueError if the rule cannot update only the rows of a sparse gradient."""
        parts = self.placement.strategy, optimizers.unwrapped(self.optimizer)
        strategy, optimizer = (type(part).__name__ for part in parts)
        raise ValueError(
            f"`lazy_rows` is True, but on {strategy} this {optimizer} runs Keras's own update. Use "
            "False, or Keras's SGD, Adagrad, Adam, AdamW, RMSprop or Lion itself, with numbers as "
            "its settings, and neither a mesh nor parameter servers."
        )

    def apply(self, grads: Sequence[Gradient], variables: Sequence[Variable]) -> None:
        """Updates the variables, their slots and the optimizer's count of iterations.

        It is traced as for one device. The gradients are those of the global batch: finite,
        unscaled and clipped. Some may be `IndexedSlices`, with rows that repeat.
        """
        settings = [(w, self._adjustment(w)) for w in map(backing_variable, variables)]
        deduplicate = rows.deduplicate if self.placement.static_shapes else None
        grads = [
            gradients.cast(g, stored_variable(v).dtype)
            for g, v in zip(grads, variables, strict=True)
        ]
        reached: set[tuple[int, str]] = set()
        with contextlib.ExitStack() as stack:
            if any(adjustment != _UNADJUSTED for _, adjustment in settings):
                for member in optimizers.members(self.optimizer):
                    stack.enter_context(_private.adjusting(member, settings, reached))
            _private.apply_gradients(self.optimizer, grads, variables, deduplicate)
        # Eagerly, Keras's own accumulation leaves the update out of most calls.
        inner = optimizers.unwrapped(self.optimizer)
        if not (tf.executing_eagerly() and getattr(inner, "gradient_accumulation_steps", None)):
            self._check_adjusted([v for v in variables if not gradients.is_replaced(v)], reached)

    def _check_adjusted(self, variables: Sequence[Variable], reached: set[tuple[int, str]]) -> None:
        """Raises ValueError if the optimizer's update has passed a group's setting by."""
        for weight in map(backing_variable, variables):
            for name, value, default in zip(
                _SETTINGS, self._adjustment(weight), _UNADJUSTED, strict=True
            ):
                if value != default and (id(weight), name) not in reached:
                    raise ValueError(
                        f"The group {self.group_of[id(weight)].label!r} has `{name}` = {value}, "
                        f"but {type(optimizers.unwrapped(self.optimizer)).__name__} updates "
                        "weights in a way of its own. Give the group an `optimizer` instead."
                    )

    def slots_of(self, weights: Sequence[tf.Variable]) -> dict[int, dict[str, tf.Variable]]:
        """Returns the slots that the rule reads and writes, by the weight's id and by kind."""
        found: dict[int, dict[str, tf.Variable]] = {id(weight): {} for weight in weights}
        for weight, kind, slot in optimizers.slots_of(self.optimizer, weights):
            if self._uses_slot(kind):
                found[id(weight)][kind] = stored_variable(slot)
        return found

    @property
    def reads_slices(self) -> bool:
        """Whether a sparse gradient may give another update than the dense sum of its slices."""
        return True

    def is_row_wise(self, weight: tf.Variable) -> bool:
        """Whether a sparse gradient is known to change only its own rows of this weight."""
        return False

    def _uses_slot(self, kind: str) -> bool:
        return True

    def _adjustment(self, weight: tf.Variable) -> tuple[float, float | None]:
        """Returns the learning-rate scale and the weight decay (or None) of the weight's group."""
        group = self.group_of.get(id(weight))
        return (group.learning_rate_scale, group.weight_decay) if group else _UNADJUSTED
