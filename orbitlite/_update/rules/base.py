"""The contract of an update rule, and its default: the Keras optimizer's own update."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import tensorflow as tf

from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers
from orbitlite._compat.variables import backing_variable, stored_variable
from orbitlite._placement.placement import Placement
from orbitlite._update import _private, rows
from orbitlite._update.gradients import Gradient
from orbitlite._update.options import ParameterGroup

_UNADJUSTED = (1.0, None)


@dataclasses.dataclass(frozen=True)
class Extent:
    """The part of a weight that one replica updates. This base class is the whole weight."""

    @property
    def first_row(self) -> int | None:
        """The weight's row at which the slots begin, or None if they do not hold whole rows."""
        return 0

    def cut(self, whole: tf.Tensor) -> tf.Tensor:
        """Returns this part of a tensor that has the weight's shape."""
        return whole

    def select(self, slices: tf.IndexedSlices) -> tf.IndexedSlices:
        """Returns the slices of a sparse gradient that fall into this part."""
        return slices

    def assign(self, weight: tf.Variable, value: tf.Tensor) -> None:
        """Writes this part of the weight."""
        weight.assign(value, read_value=False)


@dataclasses.dataclass(eq=False)
class UpdateRule:
    """Applies gradients with the optimizer's own update, which every subclass must equal.

    Every rule writes the optimizer's own slots, as saved Keras models need.

    Attributes:
        group_of: The `ParameterGroup` of each variable that has one, by the variable's id.
        lazy_rows: Whether a sparse gradient must change only its own rows.
        extent_of: Given this replica's copies of a weight's slots, returns the part they cover.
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
            self._check_lazy_rows()

    @staticmethod
    def supports(optimizer: Optimizer, placement: Placement) -> bool:
        """Whether the rule covers the optimizer's class and hyperparameters on this placement."""
        return True

    def apply(self, grads: Sequence[Gradient], variables: Sequence[Variable]) -> None:
        """Updates the variables, their slots and the optimizer's count of iterations.

        It is traced as for one device. The gradients are those of the global batch: finite,
        unscaled and clipped. Some may be `IndexedSlices`, with rows that repeat.
        """
        weights = [backing_variable(variable) for variable in variables]
        with contextlib.ExitStack() as stack:
            if self.placement.static_shapes:
                stack.enter_context(_private.deduplicating_with(self.optimizer, rows.deduplicate))
            settings = [(weight, self._adjustment(weight)) for weight in weights]
            if any(adjustment != _UNADJUSTED for _, adjustment in settings):
                stack.enter_context(_private.adjusting(self.optimizer, settings))
            _private.apply_gradients(self.optimizer, grads, variables)

    def slots_of(self, weights: Sequence[tf.Variable]) -> dict[int, dict[str, tf.Variable]]:
        """Returns the slots that the rule reads and writes, by the weight's id and by kind."""
        found: dict[int, dict[str, tf.Variable]] = {id(weight): {} for weight in weights}
        for weight, kind, slot in optimizers.slots_of(self.optimizer, weights):
            if self._uses_slot(kind):
                found[id(weight)][kind] = stored_variable(slot)
        return found

    def is_row_wise(self, weight: tf.Variable) -> bool:
        """Whether a sparse gradient is known to change only its own rows of this weight."""
        return False

    def _uses_slot(self, kind: str) -> bool:
        return True

    def _adjustment(self, weight: tf.Variable) -> tuple[float, float | None]:
        """Returns the weight's learning-rate scale, and its group's weight decay or None."""
        group = self.group_of.get(id(weight))
        return (group.learning_rate_scale, group.weight_decay) if group else _UNADJUSTED

    def _check_lazy_rows(self) -> None:
        raise ValueError(
            f"`lazy_rows` is True, but on {type(self.placement.strategy).__name__} this "
            f"{type(optimizers.unwrapped(self.optimizer)).__name__} runs Keras's own update. Use "
            "False, or Keras's SGD, Adagrad, Adam, AdamW, RMSprop or Lion itself, with numbers as "
            "its settings, and neither a mesh nor parameter servers."
        )
