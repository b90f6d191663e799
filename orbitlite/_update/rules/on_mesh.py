"""The fused update on a mesh, where each device runs it on its own shards."""

import tensorflow as tf

from orbitlite._base.types import Optimizer
from orbitlite._placement.placement import Placement
from orbitlite._update.formulas import Formula
from orbitlite._update.rules import fused


class Rule(fused.Rule):
    """Marks the formula's ops for XLA, which compiles them once DTensor has split them.

    A function with `jit_compile` would not do: DTensor inlines it, and it then runs op by op.
    """

    has_lazy_rows = False  # Every gradient is dense there.

    @staticmethod
    def serves(optimizer: Optimizer, placement: Placement) -> bool:
        is_mesh = not placement.has_whole_variables and placement.scheduler is None
        return is_mesh and fused.formula_of(optimizer) is not None

    @staticmethod
    def update_large(
        formula: Formula, gradient: tf.Tensor, rates: fused.Rates, state: fused.State
    ) -> None:
        with tf.xla.experimental.jit_scope():
            fused.write_step(formula, None, gradient, rates, state)
