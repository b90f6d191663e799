"""Lets one thread see a stand-in for a variable, while the others see the variable itself.

While any scope maps a variable, the class of that one object is `Swapped`. It is deliberately no
ResourceVariable: TensorFlow's eager fast path reads those in C++, past any Python method.

A "scope" here is a `ScopeFrame` of `_stateless_scope.py`, or in a merge call an `AllReplicas`.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from orbitlite._compat import tf_private
from orbitlite._compat.patches import PerThread, swap_class
from orbitlite.state import _private

_unconverted = tf.autograph.experimental.do_not_convert
_scope: PerThread[Any] = PerThread(None)
_lock = threading.RLock()
_open_swaps: collections.Counter[int] = collections.Counter()
# For each variable that was ever swapped, an object of its true class with the same `__dict__`.
# It lives as long as the variable, since a function that another thread traces refers to it.
_twins: dict[int, tf.Variable] = {}


def innermost() -> Any:
    """Returns this thread's innermost stateless scope, also one around `strategy.run`, or None."""
    if _scope.value is not None:
        return _scope.value
    carriers = [c for c in tf_private.variable_creators() if isinstance(c, _Carrier)]
    return carriers[-1].scope if carriers else None


@contextlib.contextmanager
def in_force(scope: Any, merged: Callable[[Any], Any]) -> Iterator[None]:
    """Context manager that makes `scope` the current stateless scope, across replica threads too.

    A mirrored strategy runs each replica in its own thread, and a `merge_call`, such as an
    optimizer's update, in the thread that called `run`. There the scope is `merged(scopes)`, made
    from the scopes of all replicas.
    """

    def merge_call(original: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def merge(strategy: Any, scopes: Any, *args: Any, **kwargs: Any) -> Any:
            with _scope.set_to(merged(strategy.experimental_local_results(scopes))):
                return fn(strategy, *args, **kwargs)

        return original(merge, (scope, *args), kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_scope.set_to(scope))
        stack.enter_context(tf.variable_creator_scope(_Carrier(scope)))
        if tf.distribute.has_strategy() and (replica := tf.distribute.get_replica_context()):
            stack.enter_context(_private.wrapping_merge_calls(replica, merge_call))
        yield


class _Carrier(NamedTuple):
    """A no-op variable creator that takes `scope` to replica threads, which inherit creators."""

    scope: Any

    def __call__(self, create: Callable[..., Any], **kwargs: Any) -> Any:
        return create(**kwargs)


def swap(variables: Iterable[tf.Variable], until: contextlib.ExitStack) -> None:
    """Makes `variables` read and write each calling thread's stateless scope, till `until` ends."""
    with _lock:
        for variable in variables:
            if (key := id(variable)) not in _twins:
                _twins[key] = object.__new__(type(variable))
                weakref.finalize(variable, _twins.pop, key)
            if not _open_swaps[key]:
                swap_class(_twins[key], type(variable), vars(variable))
                swap_class(variable, Swapped)
            _open_swaps[key] += 1
            until.callback(_unswap, variable)


def _unswap(variable: tf.Variable) -> None:
    with _lock:
        _open_swaps[id(variable)] -= 1
        if not _open_swaps[id(variable)]:
            del _open_swaps[id(variable)]
            swap_class(variable, type(_twins[id(variable)]))


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _traced_function_error(variable: tf.Variable) -> RuntimeError:
    return RuntimeError(
        f"A tf.function that uses the variable {variable.name!r} was called inside a "
        "StatelessScope that maps it. Its trace serves calls inside and outside the scope alike, "
        "so it cannot follow the mapping. Open the scope inside the tf.function, or call the "
        "plain Python function."
    )


def _assignment(compute: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> Any:
    def assign(
        self: "StandIn",
        value: Any = None,
        use_locking: Any = None,
        name: Any = None,
        read_value: bool = True,
        *,
        delta: Any = None,
    ) -> tf.Tensor | None:
        value = self._converted(delta if value is None else value)
        result = self._write(compute(self.value(), fitted(self._variable, value)))
        return result if read_value else None

    return _unconverted(assign)


def _scatter_nd(compute: Callable[..., tf.Tensor]) -> Any:
    def scatter_nd(self: "StandIn", indices: Any, updates: Any, name: Any = None) -> tf.Tensor:
        return self._write(compute(self.value(), indices, self._converted(updates)))

    return _unconverted(scatter_nd)


def _scatter(compute: Callable[..., tf.Tensor]) -> Any:
    def scatter(
        self: "StandIn", sparse_delta: tf.IndexedSlices, use_locking: Any = None, name: Any = None
    ) -> tf.Tensor:
        if not isinstance(sparse_delta, tf.IndexedSlices):
            raise TypeError(f"sparse_delta must be a tf.IndexedSlices, but is {sparse_delta!r}.")
        old, rows = self.value(), tf.convert_to_tensor(sparse_delta.indices)
        shape = tf.concat([tf.shape(rows), tf.shape(old)[1:]], axis=0)
        updates = tf.broadcast_to(self._converted(sparse_delta.values), shape)
        return self._write(compute(old, rows[..., None], updates))

    return _unconverted(scatter)


def _by_product(combine: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def compute(old: tf.Tensor, rows: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
        return combine(old, tf.math.unsorted_segment_prod(factors, rows[..., 0], tf.shape(old)[0]))

    return compute


def fitted(variable: tf.Variable, value: tf.Tensor) -> tf.Tensor:
    """Returns `value` with the static shape of `variable`, or raises ValueError."""
    if not variable.shape.is_compatible_with(value.shape):
        raise ValueError(
            f"The variable {variable.name!r} has shape {variable.shape}, but was given a value of "
            f"shape {value.shape}. The two must match."
        )
    known = value.shape.is_subtype_of(variable.shape)
    return value if known else tf.ensure_shape(value, variable.shape)


class StandIn:
    """Reads and assigns a variable's value in a `StatelessScope`. Assignments return that value."""

    def __init__(self, variable: tf.Variable, scope: Any):
        self._variable = variable
        self._scope = scope

    @_unconverted
    def value(self) -> tf.Tensor:
        owner = self._scope.owner_of(self._variable)
        graph: Any = current_graph()
        while graph is not owner.graph and getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        if graph is not None and graph is not owner.graph:
            raise _traced_function_error(self._variable)
        if self._variable.trainable:
            tf_private.watch_on_tapes(self._variable)
        return owner.values[id(self._variable)]

    read_value = read_value_no_copy = _as_graph_element = value

    @_unconverted
    def _dense_var_to_tensor(self, dtype: Any = None, name: Any = None, as_ref: Any = None) -> Any:
        return tf.convert_to_tensor(self.value(), dtype, name=name)

    def numpy(self) -> Any:
        return self.value().numpy()

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.value(), indices, name=name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self.value(), indices, name=name)

    @property
    def handle(self) -> "_Handle":
        owner = self._scope.owner_of(self._variable)
        return _Handle(self._variable.name, owner.values[id(self._variable)])

    assign = _assignment(lambda old, new: tf.identity(new))
    assign_add = _assignment(tf.add)
    assign_sub = _assignment(tf.subtract)
    scatter_update = _scatter(tf.tensor_scatter_nd_update)
    scatter_add = _scatter(tf.tensor_scatter_nd_add)
    scatter_sub = _scatter(tf.tensor_scatter_nd_sub)
    scatter_min = _scatter(tf.tensor_scatter_nd_min)
    scatter_max = _scatter(tf.tensor_scatter_nd_max)
    scatter_mul = _scatter(_by_product(tf.multiply))
    scatter_div = _scatter(_by_product(lambda x, y: tf.raw_ops.Div(x=x, y=y)))
    scatter_nd_update = _scatter_nd(tf.tensor_scatter_nd_update)
    scatter_nd_add = _scatter_nd(tf.tensor_scatter_nd_add)
    scatter_nd_sub = _scatter_nd(tf.tensor_scatter_nd_sub)
    scatter_nd_min = _scatter_nd(tf.tensor_scatter_nd_min)
    scatter_nd_max = _scatter_nd(tf.tensor_scatter_nd_max)

    def _strided_slice_assign(self, value: Any, **where: Any) -> tf.Tensor:
        """Implements `variable[1:].assign(value)`."""
        update = tf.raw_ops.TensorStridedSliceUpdate
        return self._write(update(input=self.value(), value=self._converted(value), **where))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.handle.refuse()

    _serialize_to_tensors = _restore_from_tensors = _gather_saveables_for_checkpoint = _refuse
    _export_to_saved_model_graph = _copy_trackable_to_cpu = __deepcopy__ = __reduce_ex__ = _refuse
    batch_scatter_update = count_up_to = _refuse

    def _converted(self, value: Any) -> tf.Tensor:
        return tf.convert_to_tensor(value, self._variable.dtype)

    def _write(self, value: tf.Tensor) -> tf.Tensor:
        self._scope.record(self._variable, value)
        return value


class _Handle:
    """Fake `handle` of a variable in a `StatelessScope`. Tapes see the mapped value; ops raise."""

    def __init__(self, name: str, value: tf.Tensor):
        self._name = name
        vars(self).update(_private.tape_identity(value))
        self.dtype, self.shape, self.device = value.dtype, value.shape, value.device

    def is_tensor_like(self) -> bool:
        return True

    def refuse(self, dtype: Any = None, name: Any = None) -> NoReturn:
        raise RuntimeError(
            f"The variable {self._name!r} is mapped by a StatelessScope, but something needs its "
            "real storage, as saving, copying, legacy optimizers and tf.random.Generator do. Do "
            "that outside the scope, or leave the variable out of the mapping."
        )

    __tf_tensor__ = refuse


# Wrappers call operators by name, as in `variable.__neg__()`, and those must not reach the twin.
_OPERATORS = {*tf.Tensor.OVERLOADABLE_OPERATORS, "__iter__"} & set(vars(tf.Variable))
_OWN = frozenset({"__class__", "__dict__", "ref", "experimental_ref", *_OPERATORS})
_STAND_IN = frozenset(vars(StandIn)) - {"__init__", "__weakref__"}


class Swapped(tf.Variable, tf.__internal__.types.Tensor):
    """A variable's class while a `StatelessScope` maps it. Other threads see the real variable.

    In the scope, a `StandIn` supplies the methods that read and assign. `tf.Variable`'s operators
    need no override, since they all call `value()`.
    """

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN or name in vars(Swapped):
            return object.__getattribute__(self, name)
        twin = _twins[id(self)]
        if name == "trainable" or name in _STAND_IN:
            scope = innermost()
            if scope is not None and scope.owner_of(self) is not None:
                if name != "trainable":
                    return getattr(StandIn(self, scope), name)
                if tf_private.traced_function_is_asking():
                    raise _traced_function_error(self)
        if name == "_distributed_container":
            # TensorFlow looks for this on the handle only if the class is ResourceVariable.
            return _private.container_of(twin)
        return getattr(twin, name)

    def _should_act_as_resource_variable(self) -> None:
        """The presence of this method makes a gradient tape use `handle`."""

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.value(), dtype, name=name)

    def __tf_tracing_type__(self, context: Any) -> tf.types.experimental.TraceType:
        return _ThisVariable(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.value())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __complex__(self) -> complex:
        return complex(self.numpy())

    def __repr__(self) -> str:
        return f"<tf.Variable {self.name!r} shape={self.shape}, mapped by a StatelessScope>"


class _ThisVariable(tf.types.experimental.TraceType):
    """Hands a variable argument to a `tf.function` as it is, as if the function closed over it."""

    def __init__(self, variable: tf.Variable):
        self.variable = weakref.ref(variable)
        self._id = id(variable)

    def is_subtype_of(self, other: Any) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Any) -> Any:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, context: Any) -> Any:
        return self.variable()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ThisVariable) and other.variable() is self.variable()

    def __hash__(self) -> int:
        return self._id
