"""The ways to turn gradients into new weights. A new one is a module here, and a line below."""

import abc
import importlib
from collections.abc import Mapping, Sequence

import tensorflow as tf

from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers
from orbitlite._engine.options import ParameterGroup, TrainerOptions
from orbitlite._placement.placement import Placement
from orbitlite._update.gradients import Gradient

# Each of these modules defines a `Rule`. An optimizer gets the first that serves it.
_MODULES = [
    "fused",
    "on_mesh",
    "keras",
]


class UpdateRule(abc.ABC):
    """One optimizer's update. It writes the optimizer's own slots, as saved models need.

    Attributes:
        has_lazy_rows: Whether it honours that option.
        is_fused: Whether it takes one pass over a weight.
        groups: By a variable's id, the group that scales its rate or replaces its decay.
    """

    is_fused = False
    has_lazy_rows = False

    def __init__(self, optimizer: Optimizer, options: TrainerOptions) -> None:
        self.optimizer = optimizer
        self.options = options
        self.groups: Mapping[int, ParameterGroup] = {}

    @staticmethod
    @abc.abstractmethod
    def serves(optimizer: Optimizer, placement: Placement) -> bool:
        """Whether this rule covers the optimizer's class and all of its settings, there."""

    def build(self, variables: Sequence[Variable]) -> None:
        """Creates the slots of `variables`, unless the optimizer is built. On the host."""
        optimizers.build(self.optimizer, variables)

    def extend(self, variables: Sequence[Variable]) -> None:
        """Creates slots for those of `variables` that were frozen so far. On the host."""
        optimizers.extend(self.optimizer, variables)

    def adjustment(self, weight: tf.Variable) -> tuple[float, float | None]:
        """Returns the factor of a weight's rate, and what replaces its decay, if anything."""
        group = self.groups.get(id(weight))
        return (group.learning_rate_scale, group.weight_decay) if group else (1.0, None)

    @abc.abstractmethod
    def apply(self, grads: Sequence[Gradient], variables: Sequence[Variable]) -> None:
        """Updates the variables, their slots and the optimizer's count of iterations.

        It is traced as for one device. The gradients are those of the global batch: finite,
        unscaled and clipped. Some may be `IndexedSlices`, with rows that repeat.
        """


def rule_for(optimizer: Optimizer, options: TrainerOptions, placement: Placement) -> UpdateRule:
    """Returns the rule that updates for this optimizer."""
    rules = (importlib.import_module(f"{__name__}.{name}").Rule for name in _MODULES)
    rule = next(rule for rule in rules if rule.serves(optimizer, placement))
    if options.lazy_rows and rule.is_fused and not rule.has_lazy_rows:
        raise ValueError(
            "`lazy_rows` is True, but on a mesh an embedding's gradient is dense, and names no "
            "rows. Use False, or a `tf.distribute` strategy."
        )
    if options.lazy_rows and not rule.has_lazy_rows:
        raise ValueError(
            f"`lazy_rows` is True, but on {type(placement.strategy).__name__} this "
            f"{type(optimizers.unwrapped(optimizer)).__name__} runs Keras's own update. Use False, "
            "or Keras's SGD, Adagrad, Adam, AdamW, RMSprop or Lion itself, with numbers as its "
            "settings, and neither a mesh nor parameter servers."
        )
    return rule(optimizer, options)
