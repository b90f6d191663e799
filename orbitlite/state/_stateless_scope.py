"""A scope in which variables read as other values, and assignments are only recorded."""

import contextlib
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import tensorflow as tf

from orbitlite._base.types import Nest, Variable
from orbitlite._compat.detect import is_keras
from orbitlite._compat.models import outermost_layers
from orbitlite._compat.patches import override_attributes
from orbitlite._compat.variables import is_variable, stored_variable, variables_of
from orbitlite.state import _private, _stand_in

# A variable, and anything that converts to a tensor for it.
Pair = tuple[Variable, tf.Tensor]

_unconverted = tf.autograph.experimental.do_not_convert


class StatelessScope:
    """A context in which mapped variables read as given values, and assignments are only recorded.

    It leaves each mapped variable exactly as it was. Open it inside a `tf.function`, not around
    one. Other threads see the real variables. An inner scope sees the outer one's values, and keeps
    its own assignments.

    Gradients flow to the values, to any order and through recorded assignments:
    `tape.gradient(loss, variable)` is the gradient for the variable's current value. Variables that
    are mapped to one tensor share its gradient. An optimizer is captured if it is built and its
    variables are mapped. A scope may be inside a replica function or around `strategy.run`; it
    follows the optimizer's cross-replica update, and variables aggregate as usual. Mapped variable
    objects change class meanwhile; no TensorFlow or Keras class is patched.

    Args:
      state_mapping: `(variable, value)` pairs, for `tf.Variable`s and those of either Keras. Each
        value is converted to its variable's dtype. One that is itself a variable is read when the
        scope is made, so open a gradient tape first.
      collect_losses: Whether the `add_loss` calls of Keras 3 layers land in `losses`. As in
        Keras, a layer keeps only the losses of its last call.

    Raises:
      ValueError: A key is no variable, or a value has another shape than its variable.

    Examples:
      >>> counter = tf.Variable(1.0)
      >>> with orbitlite.state.StatelessScope([(counter, 10.0)]) as scope:
      ...     _ = counter.assign_add(5.0)
      >>> float(counter), float(scope.get_current_value(counter))
      (1.0, 15.0)
    """

    def __init__(self, state_mapping: Iterable[Pair] | None = None, collect_losses: bool = False):
        self.collect_losses = collect_losses
        self.losses: list[tf.Tensor] = []
        self._frame = ScopeFrame()
        for pair in () if state_mapping is None else state_mapping:
            self._frame.map(*_checked(pair))

    @property
    def state_mapping(self) -> Mapping[int, tf.Tensor]:
        """The mapped variables' current values, read-only, by the `id` of each variable."""
        frame = self._frame
        return types.MappingProxyType({i: frame.joined(key) for i, key in frame.keys.items()})

    @property
    def updates(self) -> list[Pair]:
        """A `(variable, value)` pair for each variable that was assigned to."""
        return [
            (key.variable, self._frame.joined(key))
            for key in self._frame.keys.values()
            if any(id(copy) in self._frame.assigned for copy in key.copies)
        ]

    @_unconverted
    def get_current_value(self, variable: Variable) -> tf.Tensor | None:
        """Returns the variable's value in this scope or one around it, or None if it has none."""
        key = VariableCopies(variable)
        owner = self._frame.owner_of(key.copies[0])
        return None if owner is None else owner.joined(key)

    @_unconverted
    def add_update(self, update: Pair) -> None:
        """Records a `(variable, value)` assignment, and maps the variable if it was not mapped."""
        key, values = _checked(update)
        self._frame.check_graph(key.copies[0])
        self._frame.map(key, values)
        self._frame.assigned.update(map(id, key.copies))

    def add_loss(self, loss: tf.Tensor) -> None:
        """Appends to `losses`."""
        self.losses.append(loss)

    def __enter__(self) -> Self:
        if self._frame.scope is not None:
            raise RuntimeError("This StatelessScope is open already. Make a new one to nest.")
        self._frame.open(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._frame.cleanup.close()


def in_stateless_scope() -> bool:
    """Whether this thread is inside a `StatelessScope`."""
    return _stand_in.innermost() is not None


def get_stateless_scope() -> StatelessScope | None:
    """Returns this thread's innermost scope, or None. In a merge call, the first replica's."""
    frame = _stand_in.innermost()
    return None if frame is None else frame.scope


class StatelessResult(NamedTuple):
    """The result of `stateless_call`: the outputs, and what the call would have changed.

    Attributes:
      outputs: What the model returned.
      updates: A `(variable, value)` pair for each variable that the call assigned to.
      losses: The losses that layers added, and the regularisers of the mapped weights.
    """

    outputs: Nest
    updates: list[Pair]
    losses: list[tf.Tensor]


def stateless_call(
    model: Callable[..., Nest], state_mapping: Iterable[Pair] | None, /, *args: Any, **kwargs: Any
) -> StatelessResult:
    """Returns the outputs, updates and losses of `model(*args, **kwargs)`, and changes nothing.

    Args:
      model: A built layer or model of either Keras, or a callable `tf.Module`.
      state_mapping: `(variable, value)` pairs. The model's other variables keep their values.
      *args: For the model.
      **kwargs: For the model, such as `training=True`.

    Raises:
      ValueError: The model is not built, or the mapping is not valid for a `StatelessScope`.

    Examples:
      >>> dense = keras.layers.Dense(1)
      >>> dense.build((None, 1))
      >>> result = orbitlite.state.stateless_call(dense, [(dense.kernel, [[2.0]])], tf.ones((1, 1)))
      >>> result.outputs.numpy().tolist()
      [[2.0]]
    """
    # AutoGraph converts this function, and through it the model, but has no use for the rest.
    scope = _ModelScope(model, state_mapping)
    with _private.keeping_losses(scope.layers), scope:
        outputs = model(*args, **kwargs)
        losses = scope.losses + _private.uncollected_losses(scope.layers)
    return StatelessResult(outputs, scope.updates, losses)


class _ModelScope(StatelessScope):
    """A scope over all of a model's variables. Those not in the mapping keep their values."""

    def __init__(self, model: object, state_mapping: Iterable[Pair] | None):
        if not isinstance(model, tf.Module) and not is_keras(model, "layers.Layer"):
            raise ValueError(
                f"model is {model!r}, but must be a Keras layer or a tf.Module. For a plain "
                "function, use a StatelessScope."
            )
        self.layers = outermost_layers(model)
        if unbuilt := [layer.name for layer in self.layers if not layer.built]:
            raise ValueError(
                f"stateless_call would have to build {unbuilt}, and so change the model. Call the "
                "model once first."
            )
        super().__init__(state_mapping, collect_losses=True)
        for key in map(VariableCopies, variables_of(model)):
            if id(key.copies[0]) not in self._frame.values:
                self._frame.map(key, key.read())


class VariableCopies:
    """A variable and its copies: the ordinary `tf.Variable`s that store it on each local replica.

    Scopes replace only the copies, so Keras and distributed variables still cast and aggregate.
    """

    def __init__(self, variable: Variable):
        if not is_variable(variable):
            raise ValueError(
                f"A StatelessScope takes (variable, value) pairs, but {variable!r} is no "
                "tf.Variable or Keras variable."
            )
        self.variable = variable
        self._whole = stored_variable(variable)
        self.copies = _private.copies_of(self._whole)

    def read(self) -> list[tf.Tensor]:
        """Returns each replica's value of the variable, or in a replica its own value for all."""
        if (replica := self._replica()) is None:
            return [copy.read_value() for copy in self.copies]
        return [self.copies[replica].read_value()] * len(self.copies)

    def split(self, value: tf.Tensor) -> list[tf.Tensor]:
        """Returns what each replica must hold for the whole variable to read as `value`."""
        summed = self._aggregation_on_read() is tf.VariableAggregation.SUM
        return [value, *(tf.zeros_like(value) if summed else value for _ in self.copies[1:])]

    def join(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Combines the replicas' `values` as a read would: aggregated, or the current one's."""
        aggregation = self._aggregation_on_read()
        if aggregation is tf.VariableAggregation.SUM:
            return tf.add_n(values)
        if aggregation is tf.VariableAggregation.MEAN:
            return tf.add_n(values) / len(values)
        return values[self._replica() or 0]

    def _replica(self) -> int | None:
        if len(self.copies) == 1:
            return 0
        if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
            return None
        mine = _private.copy_of_this_replica(self._whole)
        return next(index for index, copy in enumerate(self.copies) if copy is mine)

    def _aggregation_on_read(self) -> tf.VariableAggregation | None:
        on_read = self._whole.synchronization is tf.VariableSynchronization.ON_READ
        return self._whole.aggregation if on_read and self._replica() is None else None


class ScopeFrame:
    """One `StatelessScope`'s state: a substitute value for each replica's copy of a variable."""

    def __init__(self) -> None:
        self.keys: dict[int, VariableCopies] = {}  # Mapped variables, by their `id` as given.
        self.mapped: dict[int, VariableCopies] = {}  # The same, by the `id` of each plain copy.
        self.values: dict[int, tf.Tensor] = {}  # The value of each copy, by its `id`.
        self.assigned: set[int] = set()  # The ids of the copies that were assigned to.
        self.scope: StatelessScope | None = None  # None while the scope is not open.
        self.graph: tf.Graph | None = None  # The graph that the scope is open in, if any.
        self._outer: ScopeFrame | AllReplicas | None = None
        self.cleanup = contextlib.ExitStack()  # Closes the scope. The values stay.

    def open(self, scope: StatelessScope) -> None:
        """Makes mapped variables read this frame's values, until `self.cleanup` is closed."""
        with contextlib.ExitStack() as stack:
            graph, outer = _stand_in.current_graph(), _stand_in.innermost()
            stack.enter_context(override_attributes(self, scope=scope, graph=graph, _outer=outer))
            for key in self.keys.values():
                _stand_in.swap(key.copies, until=stack)
            stack.enter_context(_stand_in.in_force(self, merged=AllReplicas))
            stack.enter_context(_private.keras_3_reporting_to(scope))
            if graph is None:
                # Only under a tape does a traced function announce its variables before it runs.
                stack.enter_context(tf.GradientTape(watch_accessed_variables=False))
            self.cleanup = stack.pop_all()

    def map(self, key: VariableCopies, values: Sequence[tf.Tensor]) -> None:
        """Maps each per-replica copy of the variable `key` to its entry of `values`."""
        if id(key.variable) not in self.keys:
            self.keys[id(key.variable)] = key
            if self.scope is not None:
                _stand_in.swap(key.copies, until=self.cleanup)
        for copy, value in zip(key.copies, values, strict=True):
            self.mapped[id(copy)], self.values[id(copy)] = key, value

    def joined(self, key: VariableCopies) -> tf.Tensor:
        """Returns the mapped value of the variable `key`, combined over its per-replica copies."""
        return key.join([self.values[id(copy)] for copy in key.copies])

    def owner_of(self, copy: tf.Variable) -> "ScopeFrame | None":
        """Returns the nearest frame, from this one out, that maps the variable `copy`, or None."""
        if id(copy) in self.values:
            return self
        return None if self._outer is None else self._outer.owner_of(copy)

    def record(self, copy: tf.Variable, value: tf.Tensor) -> None:
        """Records `value` as assigned to `copy`, a variable that this or an outer frame maps."""
        self.check_graph(copy)
        owner = self.owner_of(copy)
        if owner is not None and owner is not self:
            key = owner.mapped[id(copy)]
            self.map(key, [owner.values[id(each)] for each in key.copies])
        self.values[id(copy)] = value
        self.assigned.add(id(copy))

    def check_graph(self, copy: tf.Variable) -> None:
        """Refuses to assign a variable in a `tf.cond`, loop or `tf.function` inside the scope."""
        if self.scope is not None and _stand_in.current_graph() is not self.graph:
            raise RuntimeError(
                f"The variable {copy.name!r} was assigned to in a tf.cond, tf.while_loop or "
                "tf.function inside a StatelessScope, where the new value cannot get out. Return "
                "the value and assign it afterwards, or open the scope inside the branch or body."
            )


class AllReplicas:
    """The stateless scope in a `merge_call`: routes each variable copy to its replica's frame."""

    def __init__(self, frames: Sequence[ScopeFrame]):
        self.scope = frames[0].scope
        self._frames = frames

    def owner_of(self, copy: tf.Variable) -> ScopeFrame | None:
        frames = self._serving(copy)
        return frames[0].owner_of(copy) if frames else None

    def record(self, copy: tf.Variable, value: tf.Tensor) -> None:
        for frame in self._serving(copy):
            frame.record(copy, value)

    def _serving(self, copy: tf.Variable) -> Sequence[ScopeFrame]:
        if (owner := self._frames[0].owner_of(copy)) is None:
            return []
        copies = owner.mapped[id(copy)].copies
        if len(copies) != len(self._frames):
            return self._frames
        return [frame for frame, own in zip(self._frames, copies, strict=True) if own is copy]


def _checked(pair: Pair) -> tuple[VariableCopies, list[tf.Tensor]]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(
            f"A StatelessScope takes (variable, value) pairs, but got {pair!r}. Pair them up, as "
            "in zip(variables, values)."
        )
    key, value = VariableCopies(pair[0]), pair[1]
    like = key.copies[0]
    try:
        value = stored_variable(value) if is_variable(value) else value
        value = tf.convert_to_tensor(value, dtype_hint=like.dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The value {value!r} for {like.name!r} is no tensor.") from error
    return key, key.split(_stand_in.fitted(like, tf.cast(value, like.dtype)))
