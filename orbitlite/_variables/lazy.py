"""Variables that have a shape, a dtype and a name, but no memory until they are filled."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from orbitlite._compat import tf_private
from orbitlite._compat.patches import PerThread
from orbitlite._compat.variables import draw_initializer_seed, id_only, set_handle

_REMEDY = "Call `orbitlite.dtensor.materialize(model)`, or restore a checkpoint, first."
# They mean something in TensorFlow 1's graphs alone, and may only have their defaults.
_UNSUPPORTED = ("caching_device", "collections", "expected_shape", "import_scope", "variable_def")
# Strategies and Keras pass these to every variable creator.
_IGNORED = ("use_resource", "experimental_enable_variable_lifting")

_serial_numbers = itertools.count()
_is_lazy = PerThread(True)  # A replica's thread inherits the creator, but not this flag.
# Whether the graph being traced will never run, or only after its variables have got values.
needs_no_values = PerThread(False)


class LazyInitVariable(tf_private.ResourceVariable):
    """A `tf.Variable` whose initializer runs later, or never if a value is assigned first.

    Models build and trace with it. Reading or saving it before it has a value raises a
    `tf.errors.FailedPreconditionError` that names it. `lazy_init_scope` makes all new variables
    of this class.

    Args:
        initial_value: A tensor, or a callable that returns one. If `shape` or `dtype` is missing,
            the callable is traced to learn them, which computes nothing.
        trainable: As for `tf.Variable`, like `validate_shape`, `name`, `dtype`, `constraint`,
            `synchronization`, `aggregation`, `shape` and `distribute_strategy`.
        **others: TensorFlow 1's arguments may only have their defaults, like `caching_device`,
            `variable_def` and `import_scope`.

    Raises:
        ValueError: If an argument is missing, unsupported, or does not fit the others.

    Examples:
        >>> table = orbitlite.dtensor.LazyInitVariable(lambda: tf.ones([2, 3]))
        >>> table
        <LazyInitVariable 'Variable:0' shape=(2, 3) dtype=float32, empty>
        >>> table.initialize()
        >>> float(tf.reduce_sum(table))
        6.0
    """

    def __init__(
        self,
        initial_value: Any = None,
        trainable: bool | None = None,
        validate_shape: bool = True,
        caching_device: None = None,
        name: str | None = None,
        variable_def: None = None,
        dtype: Any = None,
        import_scope: None = None,
        constraint: Callable[[tf.Tensor], tf.Tensor] | None = None,
        synchronization: tf.VariableSynchronization = tf.VariableSynchronization.AUTO,
        aggregation: tf.VariableAggregation = tf.VariableAggregation.NONE,
        shape: Any = None,
        *,
        distribute_strategy: tf.distribute.Strategy | None = None,
        **others: Any,
    ) -> None:
        others.update(
            caching_device=caching_device, variable_def=variable_def, import_scope=import_scope
        )
        label = name or "Variable"
        _check_arguments(label, initial_value, constraint, **others)
        with tf.init_scope():
            if callable(initial_value):
                draw_initializer_seed(initial_value)
                if shape is None or dtype is None:
                    found = _traced_result(label, initial_value, dtype)
                    shape, dtype = found.shape if shape is None else shape, found.dtype
            else:
                initial_value = _as_tensor(label, initial_value, shape, dtype)
                shape, dtype = initial_value.shape if shape is None else shape, initial_value.dtype
        empty = tf_private.UninitializedVariable(
            trainable=trainable,
            name=name,
            shape=shape,
            dtype=dtype,
            constraint=constraint,
            synchronization=synchronization,
            aggregation=aggregation,
            distribute_strategy=distribute_strategy,
        )
        self.__dict__.update(vars(empty), _validate_shape=validate_shape)
        set_handle(self, empty.handle)
        self.pending_value = initial_value
        # Random initializers give what they would have given at once only if they keep their order.
        self.serial_number = next(_serial_numbers)

    @property
    def handle(self) -> tf.Tensor:
        """The resource behind the variable."""
        return vars(self)["_handle"]

    @property
    def _handle(self) -> Any:
        # An eager op reads the tensor that it finds here by itself, past every guard. Finding none,
        # it asks for the value. A `tf.function` tells its arguments apart by the id.
        is_filled = vars(self).get("pending_value") is None
        return self.handle if is_filled else id_only(self.handle)

    @_handle.setter
    def _handle(self, handle: tf.Tensor) -> None:
        self.__dict__.update(_handle=handle)

    def initialize(self) -> None:
        """Runs the initializer and fills the variable where it is, unless it has a value."""
        with tf.init_scope():
            if is_empty(self):
                with tf.device(self.device):
                    self.assign(value_of(self))

    def create_and_initialize(self) -> None:
        """Like `initialize`, but the variable moves to the device on which its value lands.

        A function that was traced before the move still looks for it in the old place, and raises.
        """
        with tf.init_scope():
            if not is_empty(self):
                return
            value = value_of(self)
            if value.device != self.device:
                make = tf_private.ResourceVariable
                if "CUSTOM" in value.device:
                    make = tf.experimental.dtensor.DVariable
                with tf.device(value.device):
                    handle = make(value, shape=self.shape).handle
                # The old handle may also name the mirrored variable that this is a copy of.
                vars(handle).update(vars(self.handle) | vars(handle))
                set_handle(self, handle)
            self.assign(value)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        """Sets the value. If it is the first, the initializer never runs."""
        result = super().assign(value, *args, **kwargs)
        if tf.executing_eagerly():
            self.pending_value = None
        return result

    def __repr__(self) -> str:
        if not is_empty(self):
            return super().__repr__()
        return f"<LazyInitVariable {self.name!r} shape={self.shape} dtype={self.dtype.name}, empty>"

    def _serialize_to_tensors(self) -> dict[str, Any]:
        # TensorFlow would leave an empty variable out of the checkpoint without a word.
        ((key, read),) = super()._serialize_to_tensors().items()

        def checked_read() -> tf.Tensor:
            with self._checked():
                return read.tensor

        return {key: tf_private.DeferredTensor(checked_read, self.dtype, self.device)}

    def _checked(self) -> contextlib.AbstractContextManager[Any]:
        """Raises if the variable is empty. In a graph, returns a context whose ops assert that."""
        if not is_empty(self):
            return contextlib.nullcontext()
        message = f"The lazy variable `{self.name}` has no value yet. {_REMEDY}"
        if tf.executing_eagerly():
            raise tf.errors.FailedPreconditionError(None, None, message)
        message += " If it has moved since this function was traced, trace it again."
        return tf.control_dependencies([tf.debugging.Assert(self.is_initialized(), [message])])


def _guard(name: str) -> None:
    """Makes the method `name` raise on an empty lazy variable, which has no data to read."""
    method = getattr(tf_private.ResourceVariable, name)

    @functools.wraps(method)
    def guarded(self: LazyInitVariable, *args: Any, **kwargs: Any) -> Any:
        with self._checked():
            return method(self, *args, **kwargs)

    setattr(LazyInitVariable, name, guarded)


_READS = ("_read_variable_op", "sparse_read", "gather_nd")
_EDITS = ("_strided_slice_assign", "assign_add", "assign_sub", "batch_scatter_update")
_SCATTERS = [name for name in dir(tf_private.ResourceVariable) if name.startswith("scatter_")]
for _name in (*_READS, *_EDITS, *_SCATTERS):
    _guard(_name)


@contextlib.contextmanager
def lazy_init_scope() -> Iterator[None]:
    """Context manager that makes each variable that this thread creates a `LazyInitVariable`.

    Under a strategy, each copy of a variable is lazy, whichever scope is entered first.

    Examples:
        >>> with orbitlite.dtensor.lazy_init_scope():
        ...     model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2)])
        >>> model.count_params()
        10
        >>> orbitlite.dtensor.materialize(model)
    """
    with _is_lazy.set_to(True), tf_private.last_variable_creator(_create):
        yield


def disable_init_variable_creator() -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that suspends `lazy_init_scope` for this thread."""
    return _is_lazy.set_to(False)


@contextlib.contextmanager
def tracing_only() -> Iterator[None]:
    """Context manager that traces ops into a discarded graph, so that no lazy initializer runs."""
    with tf.__internal__.FuncGraph("discarded").as_default(), needs_no_values.set_to(True):
        yield


def is_empty(variable: tf.Variable) -> bool:
    """Whether `variable` is lazy and still has no value."""
    if not isinstance(variable, LazyInitVariable) or variable.pending_value is None:
        return False
    with tf.init_scope():
        if variable.is_initialized():  # By a checkpoint or in a graph, unseen by `assign`.
            variable.pending_value = None
    return variable.pending_value is not None


def value_of(variable: tf.Variable) -> tf.Tensor:
    """Returns a variable's value. For an empty lazy one, runs the initializer without assigning."""
    if not is_empty(variable):
        return variable.read_value()
    return _first_value(variable.name, variable.pending_value, variable.shape, variable.dtype)


def initializer_of(variable: tf.Variable) -> Callable[[], tf.Tensor] | None:
    """Returns an empty lazy variable's initial value if that is a callable, or else None."""
    if not is_empty(variable) or not callable(pending := variable.pending_value):
        return None
    return functools.partial(_first_value, variable.name, pending, variable.shape, variable.dtype)


def creation_order(variable: tf.Variable) -> int:
    """Returns a sort key: ordinary variables first, then lazy ones in order of creation."""
    return variable.serial_number if isinstance(variable, LazyInitVariable) else -1


def _first_value(name: str, initial_value: Any, shape: Any, dtype: Any) -> tf.Tensor:
    with disable_init_variable_creator():
        value = initial_value() if callable(initial_value) else initial_value
    return _as_tensor(name, value, shape, dtype)


def _create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
    return (LazyInitVariable if _is_lazy.value else next_creator)(**arguments)


def _check_arguments(name: str, initial_value: Any, constraint: Any, **others: Any) -> None:
    for argument, value in others.items():
        if argument not in _IGNORED and (value or argument not in _UNSUPPORTED):
            raise ValueError(
                f"`{argument}` is {value!r}, which the lazy variable {name!r} does not support. "
                "Leave it out, or create the variable in `disable_init_variable_creator()`."
            )
    if initial_value is None:
        raise ValueError(f"`initial_value` of {name!r} is missing. Pass a callable or a tensor.")
    if constraint is not None and not callable(constraint):
        raise ValueError(f"`constraint` of {name!r} is {constraint!r}. Use a callable, or None.")
    if any(map(tf.is_symbolic_tensor, tf.nest.flatten(initial_value))):
        raise ValueError(
            f"`initial_value` of {name!r} is a tensor from inside a `tf.function`, which will be "
            "gone when it is needed. Pass a callable, such as `lambda: tf.zeros(shape)`."
        )


def _traced_result(name: str, initializer: Callable[[], Any], dtype: Any) -> tf.Tensor:
    traced = tf.function(lambda: _as_tensor(name, initializer(), None, dtype), autograph=False)
    try:
        with disable_init_variable_creator():
            return traced.get_concrete_function().structured_outputs
    except (AttributeError, NotImplementedError, TypeError) as error:
        raise ValueError(
            f"`initial_value` of {name!r} cannot be traced to learn its shape and dtype. Pass "
            "`shape` and `dtype`."
        ) from error


def _as_tensor(name: str, value: Any, shape: Any, dtype: Any) -> tf.Tensor:
    if isinstance(value, tf.__internal__.tracking.CheckpointInitialValue):
        value = value.wrapped_value
    try:
        value = tf.convert_to_tensor(value, dtype)
    except (TypeError, ValueError) as error:
        wanted = "a tensor" if dtype is None else f"the `dtype` {tf.as_dtype(dtype).name}"
        raise ValueError(f"The initial value of {name!r} does not give {wanted}: {error}") from None
    if not value.shape.is_compatible_with(shape):
        raise ValueError(
            f"The initial value of {name!r} has the shape {value.shape}, but `shape` is "
            f"{tf.TensorShape(shape)}. Make them agree."
        )
    return value
