"""Keras's common optimizers, in one pass over each weight, or over the rows of a batch alone."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers, tf_private
from orbitlite._compat.variables import backing_variable, stored_variable
from orbitlite._engine.options import TrainerOptions
from orbitlite._placement.placement import Placement
from orbitlite._placement.replicas import outside_strategy
from orbitlite._placement.shares import Share, share_of
from orbitlite._update import formulas, gradients, stock_optimizers
from orbitlite._update.formulas import Formula, Slots
from orbitlite._update.gradients import Gradient
from orbitlite._update.rows import Rows
from orbitlite._update.rules import keras

# With fewer elements a weight stays in the cache, and its few plain ops are not worth compiling.
_COMPILED_FROM = 1 << 16
_LARGE_TABLES = 1 << 22
_WEIGHT = "weight"

State = dict[str, tf.Variable]  # A weight and its slots, by kind.


class Rates(NamedTuple):
    """The formula's step size, and the share of a weight that decays, if any does."""

    size: tf.Tensor
    decay: tf.Tensor | None


class Rule(keras.Rule):
    """Runs a formula inside the optimizer's own update, which keeps its count and constraints."""

    is_fused = True
    has_lazy_rows = True

    def __init__(self, optimizer: Optimizer, options: TrainerOptions) -> None:
        super().__init__(optimizer, options)
        self._has_advised = False

    @staticmethod
    def update_large(formula: Formula, gradient: tf.Tensor, rates: Rates, state: State) -> None:
        """Updates a large weight and its slots, under XLA."""
        specs = tf.nest.map_structure(_spec_of, (gradient, rates))
        variables = tuple((kind, _spec_of(variable)) for kind, variable in state.items())
        _program(formula, _share_in(state), *specs, variables)(gradient, rates, state)

    @staticmethod
    def serves(optimizer: Optimizer, placement: Placement) -> bool:
        return placement.has_whole_variables and formula_of(optimizer) is not None

    def apply(self, grads: Sequence[Gradient], variables: Sequence[Variable]) -> None:
        optimizer = self.optimizer
        if (formula := formula_of(optimizer)) is None:  # A setting has become a tensor since.
            return super().apply(grads, variables)
        weights = [backing_variable(variable) for variable in variables]
        states = self._states(weights)
        rate = optimizers.learning_rate(optimizer)
        iterations = tf.convert_to_tensor(optimizers.unwrapped(optimizer).iterations)
        size_in = functools.cache(lambda dtype: formula.step_size(tf.cast(rate, dtype), iterations))
        tables = (w for g, w in zip(grads, weights, strict=True) if isinstance(g, tf.IndexedSlices))
        row_wise = {id(table) for table in tables if self.is_row_wise(table)}
        idle_elements = 0

        def update(gradient: Gradient, weight: tf.Variable) -> None:
            nonlocal idle_elements
            state, (scale, instead) = states[id(weight)], self.adjustment(weight)
            decay = stock_optimizers.decay_of(optimizer, weight, instead)
            dtype = state[_WEIGHT].dtype
            decay = None if decay is None else tf.cast(decay, dtype) * tf.cast(rate, dtype)
            rates = Rates(size_in(dtype), decay)
            if scale != 1:
                rates = Rates(*(None if one is None else one * scale for one in rates))
            share = _share_in(state)
            if not isinstance(gradient, tf.IndexedSlices) or (share and share.axis):
                dense = tf.cast(tf.convert_to_tensor(gradient), dtype)
                return self._update_whole(formula, dense, rates, state)
            is_row_wise = id(weight) in row_wise
            idle_elements += 0 if is_row_wise else weight.shape.num_elements()
            return self._update_rows(formula, gradient, rates, state, is_row_wise)

        clip = functools.partial(_clipped, stock_optimizers.clipping_of(optimizer))
        with stock_optimizers.updating_with(optimizer, clip, update):
            optimizers.apply(optimizer, grads, variables)
        return self._advise(idle_elements, sum(weight.shape.num_elements() for weight in weights))

    def is_row_wise(self, weight: tf.Variable) -> bool:
        """Whether a sparse gradient changes only its own rows of this weight."""
        formula = formula_of(self.optimizer)
        decay = stock_optimizers.decay_of(self.optimizer, weight, self.adjustment(weight)[1])
        return self.options.lazy_rows or (formula is not None and formula.rests and decay is None)

    def shares(
        self, weights: Sequence[tf.Variable], copy_of: Callable[[tf.Variable], tf.Variable]
    ) -> list[Share | None]:
        """Returns the share of each weight that the replica with those copies updates, or None."""
        states = self._states(weights)
        copies = ({kind: copy_of(v) for kind, v in states[id(w)].items()} for w in weights)
        return [_share_in(state) for state in copies]

    def _states(self, weights: Sequence[tf.Variable]) -> dict[int, State]:
        states = {id(weight): {_WEIGHT: stored_variable(weight)} for weight in weights}
        formula = formula_of(self.optimizer)
        for weight, kind, slot in optimizers.slots_of(self.optimizer, weights):
            if formula and formula.kinds.get(kind):
                states[id(weight)][kind] = stored_variable(slot)
        return states

    def _update_whole(
        self, formula: Formula, gradient: tf.Tensor, rates: Rates, state: State
    ) -> None:
        is_large = state[_WEIGHT].shape.num_elements() >= _COMPILED_FROM
        if is_large and not tf.executing_eagerly() and not tf_private.is_in_xla():
            self.update_large(formula, gradient, rates, state)
        else:
            write_step(formula, _share_in(state), gradient, rates, state)

    def _update_rows(
        self, formula: Formula, slices: tf.IndexedSlices, rates: Rates, state: State, alone: bool
    ) -> None:
        """Updates the rows that have a gradient, and unless they are `alone` the rest with zero."""
        if share := _share_in(state):
            slices = Rows.between(slices, share.start, share.start + share.size)
        rows, values = Rows.of(slices), tf.cast(slices.values, state[_WEIGHT].dtype)
        in_slots = rows._replace(indices=rows.indices - share.start) if share else rows
        rows_in = {kind: rows if kind == _WEIGHT else in_slots for kind in state}
        gradient = rows.sum(values)
        by_slice = stock_optimizers.squares_each_slice(self.optimizer)
        square = rows.sum(tf.square(values)) if by_slice else tf.square(gradient)
        old = {kind: rows_in[kind].read(variable) for kind, variable in state.items()}
        new = _stepped(formula, gradient, square, rates, old)
        if not alone:
            self._update_whole(formula, tf.zeros([], values.dtype), rates, state)
        for kind, variable in state.items():
            rows_in[kind].write(variable, new[kind])

    def _advise(self, idle_elements: int, all_elements: int) -> None:
        if idle_elements >= max(_LARGE_TABLES, 0.75 * all_elements) and not self._has_advised:
            self._has_advised = True
            logging.info(
                "%s moves all %s weights of the embedding tables in each step. `lazy_rows=True` "
                "moves only the batch's rows, which is far faster and gives other numbers.",
                *(type(optimizers.unwrapped(self.optimizer)).__name__, f"{idle_elements:,}"),
            )


def formula_of(optimizer: Optimizer) -> Formula | None:
    if (kind := formulas.BY_NAME.get(stock_optimizers.name_of(optimizer) or "")) is None:
        return None
    settings = stock_optimizers.settings_of(optimizer, (f.name for f in dataclasses.fields(kind)))
    return None if settings is None else kind(**settings)


def _stepped(
    formula: Formula, gradient: tf.Tensor, square: tf.Tensor, rates: Rates, old: Slots
) -> Slots:
    """Returns the new values of a weight and its slots."""
    weight = old[_WEIGHT] if rates.decay is None else old[_WEIGHT] - old[_WEIGHT] * rates.decay
    change, slots = formula.step(gradient, square, rates.size, old)
    return {_WEIGHT: weight - change, **slots}


def _share_in(state: State) -> Share | None:
    return next(filter(None, map(share_of, state.values())), None)


@functools.lru_cache(maxsize=256)
def _program(
    formula: Formula,
    share: Share | None,
    gradient: tf.TensorSpec,
    rates: Rates,
    state: tuple[tuple[str, tf.TypeSpec], ...],
) -> tf.types.experimental.ConcreteFunction:
    """Returns the update of all such weights, in this run and in later ones: XLA frees no program.

    A trace would keep alive the variables that it was given, and the strategy that was in scope.
    """
    compiled = graph_function(functools.partial(write_step, formula, share), jit_compile=True)
    return outside_strategy(lambda: compiled.get_concrete_function(gradient, rates, dict(state)))


def _spec_of(value: tf.Tensor | tf.Variable | None) -> tf.TypeSpec | None:
    return None if value is None else tf.type_spec_from_value(value)


def write_step(
    formula: Formula, share: Share | None, gradient: tf.Tensor, rates: Rates, state: State
) -> None:
    """Updates a weight and its slots, or only that share of them."""
    old = {kind: variable.read_value() for kind, variable in state.items()}
    if share:
        old[_WEIGHT] = share.cut(old[_WEIGHT])
        gradient = share.cut(gradient) if gradient.shape.rank else gradient
    for kind, value in _stepped(formula, gradient, tf.square(gradient), rates, old).items():
        if share and kind == _WEIGHT:
            state[kind][share.key].assign(value)
        else:
            state[kind].assign(value, read_value=False)


def _clipped(limits: stock_optimizers.Clipping, grads: Sequence[Gradient]) -> list[Gradient]:
    """Clips as both Kerases do, which take the slices of a sparse gradient as they come."""
    values = [gradients.values_of(gradient) for gradient in grads]
    if limits.clipnorm:
        pairs = zip(grads, values, strict=True)
        return [gradients.clipped([g], gradients.norm([v]), limits.clipnorm)[0] for g, v in pairs]
    if limits.global_clipnorm:
        return gradients.clipped(grads, gradients.norm(values), limits.global_clipnorm)
    if limit := limits.clipvalue:
        return [gradients.mapped(lambda v: tf.clip_by_value(v, -limit, limit), g) for g in grads]
    return list(grads)
