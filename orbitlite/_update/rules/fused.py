"""Updates for Keras's common optimizers that make one pass over a weight, or only its used rows."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers, tf_private
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.variables import backing_variable, stored_variable
from orbitlite._placement.placement import Placement
from orbitlite._placement.replicas import outside_strategy, spec_of
from orbitlite._update import _private, formulas, gradients
from orbitlite._update.formulas import Formula, Slots
from orbitlite._update.gradients import Gradient
from orbitlite._update.precision import wide, widened
from orbitlite._update.rows import Rows, write_rows
from orbitlite._update.rules.base import Extent, UpdateRule

# With fewer elements a weight stays in the cache, and its few plain ops are not worth compiling.
_COMPILED_FROM = 1 << 16
_LARGE_TABLES = 1 << 22
_WEIGHT = "weight"

_State = dict[str, tf.Variable]  # A weight and its slots, by kind.


class _Rates(NamedTuple):
    """An update's step size, and the fraction of a weight that weight decay removes, if any."""

    size: tf.Tensor
    decay: tf.Tensor | None


class FusedRule(UpdateRule):
    """Updates weights by a `Formula`. Keras still counts iterations and applies constraints.

    A 16-bit weight has float32 slots and arithmetic, and only its new value is rounded.
    """

    is_fused = True
    supports_extents = True
    _has_advised = False

    @staticmethod
    def supports(optimizer: Optimizer, placement: Placement) -> bool:
        return not placement.scheduler and formulas.of(optimizer) is not None

    def check_lazy_rows(self) -> None:
        if self.placement.is_mesh:
            raise ValueError(
                "`lazy_rows` is True, but on a mesh every update writes a whole table. Use "
                "False, or a `tf.distribute` strategy."
            )

    def apply(self, grads: Sequence[Gradient], variables: Sequence[Variable]) -> None:
        optimizer = self.optimizer
        if (formula := formulas.of(optimizer)) is None:  # A setting has become a tensor since.
            return super().apply(grads, variables)
        weights = [backing_variable(variable) for variable in variables]
        slots = self.slots_of(weights)
        rate = optimizers.learning_rate(optimizer)
        iterations = tf.convert_to_tensor(optimizers.unwrapped(optimizer).iterations)
        size_in = functools.cache(lambda dtype: formula.step_size(tf.cast(rate, dtype), iterations))
        tables = (weights[i] for i in gradients.of_kind(gradients.SPARSE, grads))
        moved_whole = {id(table): table for table in tables if not self.is_row_wise(table)}
        self._advise(() if self.placement.is_mesh else moved_whole.values(), weights)

        def update(gradient: Gradient, weight: tf.Variable) -> None:
            state = {_WEIGHT: stored_variable(weight), **slots[id(weight)]}
            scale, group_decay = self._adjustment(weight)
            decay = _private.decay_of(optimizer, weight, group_decay)
            dtype = wide(state[_WEIGHT].dtype)
            decay = None if decay is None else tf.cast(decay, dtype) * tf.cast(rate, dtype)
            rates = _Rates(size_in(dtype), decay)
            if scale != 1:
                rates = _Rates(*(None if one is None else one * scale for one in rates))
            extent = self.extent_of(slots[id(weight)].values())
            if not isinstance(gradient, tf.IndexedSlices) or extent.axis:
                dense = tf.cast(tf.convert_to_tensor(gradient), dtype)
                return self._update_dense(formula, extent, dense, rates, state)
            if self.placement.is_mesh:
                return self._update_table(formula, gradient, rates, state)
            is_row_wise = id(weight) not in moved_whole
            return self._update_rows(formula, extent, gradient, rates, state, is_row_wise)

        with _private.updating_with(optimizer, self._clip, update):
            _private.apply_gradients(optimizer, grads, variables, deduplicate=list)

    @property
    def reads_slices(self) -> bool:
        is_linear = isinstance(formulas.of(self.optimizer), formulas.SGD | formulas.Lion)
        is_clipped = any(map(self._limit, ("clipnorm", "global_clipnorm", "clipvalue")))
        return is_clipped or (self._squares_slices and not is_linear)

    @property
    def _squares_slices(self) -> bool:
        """Keras 3 adds the squares of a row's slices, unless a global clip has made them dense.

        tf_keras always squares their sum.
        """
        return flavour_of(self.optimizer) is Flavour.KERAS_3 and not self._limit("global_clipnorm")

    def is_row_wise(self, weight: tf.Variable) -> bool:
        formula = formulas.of(self.optimizer)
        decay = _private.decay_of(self.optimizer, weight, self._adjustment(weight)[1])
        is_noop = formula is not None and formula.is_noop_on_zero_gradient and decay is None
        return self.lazy_rows or is_noop

    def _uses_slot(self, kind: str) -> bool:
        return bool((formula := formulas.of(self.optimizer)) and formula.kinds.get(kind))

    def _update_dense(
        self,
        formula: Formula,
        extent: Extent,
        gradient: tf.Tensor,
        rates: _Rates,
        state: _State,
        square: tf.Tensor | None = None,
    ) -> None:
        is_small = state[_WEIGHT].shape.num_elements() < _COMPILED_FROM
        if is_small or tf.executing_eagerly() or tf_private.is_in_xla():
            write_step(formula, extent, gradient, rates, state, square)
        elif self.placement.is_mesh:
            # DTensor would inline a function with `jit_compile`, and run it op by op. Ops that are
            # marked like this are compiled once DTensor has split them.
            with tf.xla.experimental.jit_scope():
                write_step(formula, extent, gradient, rates, state, square)
        else:
            specs = tf.nest.map_structure(spec_of, (gradient, rates))
            variables = tuple((kind, spec_of(variable)) for kind, variable in state.items())
            _program(formula, extent, *specs, variables)(gradient, rates, state, None)

    def _update_table(
        self, formula: Formula, slices: tf.IndexedSlices, rates: _Rates, state: _State
    ) -> None:
        """Applies a sparse gradient by dense ops, since DTensor cannot write a variable's rows."""
        slices = gradients.cast(slices, rates.size.dtype)
        squares = gradients.SPARSE.scale(slices, tf.square)
        square = tf.convert_to_tensor(squares) if self._squares_slices else None
        self._update_dense(formula, Extent(), tf.convert_to_tensor(slices), rates, state, square)

    def _update_rows(
        self,
        formula: Formula,
        extent: Extent,
        slices: tf.IndexedSlices,
        rates: _Rates,
        state: _State,
        is_row_wise: bool,
    ) -> None:
        """Applies a sparse gradient. Unless `is_row_wise`, other rows get a zero-gradient step."""
        slices = extent.select(slices)
        rows, values = Rows.of(slices), tf.cast(slices.values, rates.size.dtype)
        in_slots = rows.indices - extent.start if extent.start else rows.indices
        indices = dict.fromkeys(state, in_slots) | {_WEIGHT: rows.indices}
        gradient = rows.sum(values)
        square = rows.sum(tf.square(values)) if self._squares_slices else tf.square(gradient)
        old = {kind: tf.gather(variable, indices[kind]) for kind, variable in state.items()}
        new = _new_values(formula, gradient, square, rates, old)
        if not is_row_wise:
            self._update_dense(formula, extent, tf.zeros([], values.dtype), rates, state)
        for kind, variable in state.items():
            write_rows(variable, indices[kind], new[kind])

    def _limit(self, name: str) -> float:
        return max(getattr(optimizers.unwrapped(self.optimizer), name) or 0, 0)

    def _clip(self, grads: Sequence[Gradient]) -> list[Gradient]:
        """Applies the optimizer's clip settings as Keras does, without summing repeated rows."""

        def by_norm(some: Sequence[Gradient], limit: float) -> list[Gradient]:
            norm = gradients.global_norm([*map(gradients.values_of, some)])
            return gradients.divide(some, tf.maximum(norm / limit, 1.0))

        if limit := self._limit("clipnorm"):
            return [by_norm([gradient], limit)[0] for gradient in grads]
        if limit := self._limit("global_clipnorm"):
            return by_norm(grads, limit)
        if limit := self._limit("clipvalue"):
            clip = functools.partial(tf.clip_by_value, clip_value_min=-limit, clip_value_max=limit)
            return [gradients.kind_of(gradient).scale(gradient, clip) for gradient in grads]
        return list(grads)

    def _advise(self, tables: Iterable[tf.Variable], weights: Iterable[tf.Variable]) -> None:
        in_tables, in_all = (sum(v.shape.num_elements() for v in vs) for vs in (tables, weights))
        if in_tables >= max(_LARGE_TABLES, 0.75 * in_all) and not self._has_advised:
            self._has_advised = True
            logging.info(
                "%s moves all %s weights of the embedding tables in each step. `lazy_rows=True` "
                "moves only the batch's rows, which is far faster and gives other numbers.",
                *(type(optimizers.unwrapped(self.optimizer)).__name__, f"{in_tables:,}"),
            )


def write_step(
    formula: Formula,
    extent: Extent,
    gradient: tf.Tensor,
    rates: _Rates,
    state: _State,
    square: tf.Tensor | None = None,
) -> None:
    """Updates the slice `extent` of a weight, and its slots (both in `state`), from `gradient`."""
    old = {kind: variable.read_value() for kind, variable in state.items()}
    old[_WEIGHT] = extent.cut(old[_WEIGHT])
    gradient = extent.cut(gradient) if gradient.shape.rank else gradient
    square = tf.square(gradient) if square is None else square
    for kind, value in _new_values(formula, gradient, square, rates, old).items():
        if kind == _WEIGHT and extent.stop is not None:
            extent.cut(state[kind]).assign(value)
        else:
            state[kind].assign(value, read_value=False)


def _new_values(
    formula: Formula, gradient: tf.Tensor, square: tf.Tensor, rates: _Rates, old: Slots
) -> Slots:
    weight = widened(old[_WEIGHT])
    weight = weight if rates.decay is None else weight - weight * rates.decay
    change, slots = formula.step(gradient, square, rates.size, old)
    return {_WEIGHT: tf.cast(weight - change, old[_WEIGHT].dtype), **slots}


@functools.lru_cache(maxsize=256)
def _program(
    formula: Formula,
    extent: Extent,
    gradient: tf.TensorSpec,
    rates: _Rates,
    state: tuple[tuple[str, tf.TypeSpec], ...],
) -> tf.types.experimental.ConcreteFunction:
    """Returns `write_step` compiled by XLA. Cached across runs, since XLA never frees a program.

    It is traced on specs, since a trace keeps alive its variables and the strategy in scope.
    """
    compiled = graph_function(functools.partial(write_step, formula, extent), jit_compile=True)
    return outside_strategy(
        lambda: compiled.get_concrete_function(gradient, rates, dict(state), None)
    )
