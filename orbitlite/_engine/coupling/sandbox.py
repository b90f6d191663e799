"""Runs the user's code so that it leaves no trace, and so that equal rows give equal results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from orbitlite._compat import layer_calls, models
from orbitlite._compat.variables import stored_variable, variables_of
from orbitlite._engine.coupling import _private
from orbitlite._engine.coupling._private import inlining_functions
from orbitlite._graph import graphs, traced_step
from orbitlite._graph.traced_step import TracedStep
from orbitlite._input.host import host_random
from orbitlite._placement.placement import Placement

T = TypeVar("T")

_SILENCED_OPS = ("Print", "Write", "LookupTableInsert", "LookupTableRemove")  # Prefixes.
_LARGEST_GATE = 1 << 22  # Reading a larger variable, an embedding table, may copy it.
_LEVEL = 0.9  # What a random op draws. With it, dropout keeps everything.
_STEADY_DRAWS = 500  # More than a deep model has dropout layers.


def variables_in(parts: Sequence[object]) -> list[tf.Variable]:
    """Returns each variable of `parts` once, also of their layers' metrics, which Keras 3 omits."""
    layers = (layer for part in parts for layer in models.outermost_layers(part))
    metrics = [metric for layer in layers for metric in layer.metrics]
    found = (stored_variable(v) for owner in (*parts, *metrics) for v in variables_of(owner))
    return [*{id(variable): variable for variable in found}.values()]


def on_one_device(placement: Placement, parts: Sequence[object], function: Callable[[], T]) -> T:
    """Calls `function` with no strategy, on the first replica's variables of `parts`."""
    variables = variables_in(parts)
    on_read = [v for v in variables if v.synchronization == tf.VariableSynchronization.ON_READ]

    def call() -> T:
        with undoing_writes(), _in_full_float32():
            _open_gates([v for v in variables if v.trainable], placement)
            return function()

    return placement.call_alone(call, on_read)


@contextlib.contextmanager
def isolated(parts: Sequence[object]) -> Iterator[None]:
    """Context manager for one call of the user's code, after which all that it wrote is put back.

    Noise is the same for every row, and BatchNorm uses its moving statistics. What is left to
    make a row's result depend on the rest of its batch is the coupling that the probe looks for.
    """
    noise = _SteadyNoise()
    with (
        undoing_writes(),
        inlining_functions(),  # A `tf.function` would keep a trace without noise.
        _private.around_eager_ops(noise.around_eager_op),
        traced_step.on_each_op(noise.after_traced_op),
        host_random.seeded(0),
        tf.summary.record_if(False),
        without_batch_statistics(parts),
    ):
        yield


@contextlib.contextmanager
def without_batch_statistics(parts: Sequence[object]) -> Iterator[None]:
    """Context manager in which BatchNorm layers run as in inference.

    So do layers that hold a loaded SavedModel, whose BatchNorm and dropout are out of reach.
    """

    def infer(call: layer_calls.Call) -> Any:
        if "training" in call.kwargs:
            call.kwargs["training"] = False
        return call.run()

    with contextlib.ExitStack() as stack:
        for layer in models.all_layers(*parts):
            is_loaded = any(hasattr(part, "tensorflow_version") for part in vars(layer).values())
            if is_loaded or getattr(layer, "moving_mean", None) is not None:
                stack.enter_context(layer_calls.intercepting(layer, infer))
        yield


@contextlib.contextmanager
def undoing_writes() -> Iterator[None]:
    """Context manager that, on exit, restores each variable that this thread has written eagerly.

    A saved value shares its variable's memory until the write, so only what is written is copied.
    """
    saved: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}

    def save(handle: tf.Tensor) -> None:
        if id(handle) not in saved and tf.raw_ops.VarIsInitializedOp(resource=handle):
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=_private.dtype_behind(handle))
            saved[id(handle)] = handle, value

    def around_op(op_type: str, arguments: Sequence[Any], run: _private.Run) -> Any:
        if op_type.startswith(graphs.WRITING_OPS):
            save(arguments[0])
        return run()

    def before_call(function: tf.types.experimental.ConcreteFunction) -> None:
        step = TracedStep.of(function)
        for copy in filter(step.writes, step.variables):
            save(copy.handle)

    try:
        with _private.around_eager_ops(around_op), _private.before_traced_calls(before_call):
            yield
    finally:
        for handle, value in saved.values():
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


@contextlib.contextmanager
def _in_full_float32() -> Iterator[None]:
    """Context manager without a GPU's TensorFloat-32, whose rounding would hide a weak coupling."""
    config = tf.config.experimental
    was_enabled = config.tensor_float_32_execution_enabled()
    config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        config.enable_tensor_float_32_execution(was_enabled)


def _open_gates(variables: Sequence[tf.Variable], placement: Placement) -> None:
    """Fills the weights that are all 0, which hide what lies behind them until training starts."""
    for variable in variables:
        copy, size = placement.copies(variable)[0], variable.shape.num_elements()
        if copy.dtype.is_floating and size and size <= _LARGEST_GATE and not copy.numpy().any():
            values = 0.1 * np.sin(np.arange(1, size + 1, dtype=np.float32)).reshape(copy.shape)
            copy.assign(tf.cast(values, copy.dtype))


class _SteadyNoise:
    """Replaces what random ops draw with values that no row's position affects."""

    def __init__(self) -> None:
        self._draws = 0

    def around_eager_op(self, op_type: str, arguments: Sequence[Any], run: _private.Run) -> Any:
        if op_type.startswith(_SILENCED_OPS):
            return None
        result = run()
        if op_type == "TopKV2" and _is_steady_vector(arguments[0]):
            # Keras shuffles by sorting noise. If that left the order alone, mixup would go unseen.
            return [result[0], tf.roll(result[1], 1, axis=0)]
        steady = self._steady(op_type, arguments, result)
        return result if steady is None else steady

    def after_traced_op(self, op_type: str, inputs: Any, outputs: Any) -> list[tf.Tensor] | None:
        if not outputs or not tf.is_symbolic_tensor(outputs[0]):
            return None
        steady = self._steady(op_type, inputs, outputs[0])
        return None if steady is None else [steady]

    def _steady(self, op_type: str, inputs: Sequence[Any], drawn: tf.Tensor) -> tf.Tensor | None:
        """Returns a result that the op could give, or None to keep its own."""
        kind = op_type.removeprefix("Stateless").removesuffix("V2").removesuffix("V3")
        if kind == "RandomUniform" and drawn.dtype == tf.float64 and drawn.shape.rank == 1:
            return None  # A candidate sampler's classes, which must differ, and serve all rows.
        if kind in ("RandomUniform", "RandomNormal", "TruncatedNormal", "RandomGamma"):
            return tf.zeros_like(drawn) + self._next_level()
        if kind in ("RandomPoisson", "RandomBinomial"):
            return tf.ones_like(drawn)
        if kind == "RandomUniformInt":  # The bounds are its last inputs, and attributes follow.
            low, high = [tf.cast(x, drawn.dtype) for x in inputs if tf.is_tensor(x)][-2:]
            offset = self._next_level() * (tf.cast(high, tf.float64) - tf.cast(low, tf.float64))
            return tf.zeros_like(drawn) + low + tf.cast(offset, drawn.dtype)
        if kind == "Multinomial":
            return tf.zeros_like(drawn) + tf.argmax(inputs[0], -1, drawn.dtype)[:, None]
        return None

    def _next_level(self) -> float:
        """Returns `_LEVEL` at first, and later others, for a loop that redraws until one suits."""
        self._draws += 1
        return _LEVEL if self._draws <= _STEADY_DRAWS else self._draws * np.pi % 1


def _is_steady_vector(values: Any) -> bool:
    is_vector = isinstance(values, tf.Tensor) and values.shape.rank == 1
    return is_vector and bool(np.all(np.abs(values) == np.float32(_LEVEL)))
