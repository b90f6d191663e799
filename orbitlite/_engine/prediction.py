"""Runs a model over inputs on any strategy, and returns its outputs in their order."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.checks import check_choice, require
from orbitlite._base.runtime import free_iterators, graph_function
from orbitlite._base.types import Model, Nest, Strategy
from orbitlite._compat import compiled
from orbitlite._compat.detect import is_keras
from orbitlite._engine import checks, overrides
from orbitlite._engine.objective.metrics import widened
from orbitlite._engine.plans import obstacles
from orbitlite._engine.plans.calls import TunedCall
from orbitlite._engine.plans.inner_loop import check_plan
from orbitlite._engine.tracing import call_model, call_user_code
from orbitlite._graph import rewriting
from orbitlite._input import conversion, kinds, shards
from orbitlite._input.source import ReadOptions
from orbitlite._placement import gathering
from orbitlite._placement.placement import Placement, placement_of
from orbitlite.data._array_source import ArraySource


def predict(
    model: Model,
    inputs: Nest,
    *,
    strategy: Strategy | None = None,
    batch_size: int = 256,
    plan: str = "auto",
) -> Nest:
    """Returns the model's outputs in NumPy, one row for each input, in order, on every worker.

    Rows of several shapes come as a `tf.RaggedTensor`, and bfloat16 comes as float32. If a Keras
    model overrides `predict` or `predict_step`, the override runs.

    Args:
        model: A model of either Keras, or a `tf.Module`.
        inputs: Arrays, nested as the model takes them. Or a finite dataset, `ArraySource` or Python
            source of global batches, of whose `(x, y, ...)` only `x` is used.
        strategy: Where to run; by default, the strategy in scope.
        batch_size: The global batch size, if `inputs` are arrays.
        plan: `"graph"`, `"xla_step"`, or `"auto"` for the faster of the two on a long input.

    Examples:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        >>> orbitlite.predict(model, np.ones((5, 3), "float32"), batch_size=2).shape
        (5, 2)
    """
    check_choice("plan", plan, ("auto", "graph", "xla_step"))
    placement = placement_of(strategy)
    checks.check_model(model)
    placement.adopt([model])
    ours = functools.partial(_predict, placement=placement, plan=plan, default_size=batch_size)
    return overrides.call_around(model, "predict", ours, inputs)


def _predict(
    model: Model,
    x: Nest,
    batch_size: int | None = None,
    verbose: object = None,
    steps: int | None = None,
    callbacks: object = None,
    *,
    placement: Placement,
    plan: str,
    default_size: int,
) -> Nest:
    """Runs `model` over `x`. Has Keras's signature, to serve as an override's `super().predict`."""
    remedy = "`orbitlite.predict` calls none, so use the model's own `predict`"
    require("callbacks", callbacks, not callbacks, remedy)
    if not kinds.kind_of(x):
        if callable(x):
            raise ValueError(
                "`inputs` is a function, whose batches have no order across replicas. Pass arrays "
                "or a dataset of global batches."
            )
        if hasattr(x, "tocoo") or hasattr(x, "columns"):  # Of SciPy or pandas.
            x = conversion.to_lazy_array(x)
        x = x if compiled.preprocessing_of(model) is None else conversion.like_keras_hub(x)
        x = ArraySource((x,), batch_size or default_size)
    source = kinds.source_of(x, placement, model, ReadOptions(is_saved=False))
    if (worker := placement.input_context).num_input_pipelines > 1:
        source.keep_own_rows(worker)
    if not steps and source.length == math.inf:
        raise ValueError("`inputs` repeats for ever. Pass it without `repeat`.")
    batches = -1 if source.length is None else int(min(source.length, steps or math.inf))
    outputs: Nest = None
    done = 0
    while True:
        run = _compiled(model, source.spec, batches, placement, plan)
        held = [source.open(None, worker)]
        with source.explaining_errors(0):
            for batch in itertools.islice(held[0], steps - done if steps else None):
                results = run(batch)
                outputs = outputs if done else tf.nest.map_structure(lambda _: _Output(), results)
                tf.nest.map_structure(_Output.append, outputs, results)
                done += 1
        if steps and done == steps:
            break
        free_iterators(held)
        if not source.relax_spec():
            break
    source.raise_deferred()
    if not done:
        raise ValueError("`inputs` has no batch. Give at least one example.")
    return tf.nest.map_structure(_Output.joined, outputs)


def _compiled(
    model: Any, spec: Nest, batches: int, placement: Placement, plan: str
) -> Callable[[Nest], Nest]:
    """Returns a function that predicts one batch. `batches` (-1 if unknown) is for the tuner."""
    parts = placement.num_replicas
    check_plan(plan, placement, spec)
    has_own_step = is_keras(model, "models.Model") and not compiled.is_stock(model.predict_step)

    gathers = False  # Whether a trace has shown that the model calls `all_gather` on replicas.

    def on_replica(x: Nest) -> Nest:
        nonlocal gathers
        with rewriting.scope(is_on_cpu=placement.is_on_cpu), gathering.is_called.set_to(False):
            try:
                if has_own_step:
                    outputs = call_user_code(model.predict_step, x)
                else:
                    outputs = call_model(model, x, training=False)
            finally:
                gathers |= gathering.is_called.value and parts > 1 and not placement.static_shapes
            # A pass replaces a tensor for the ops that read it, so each output needs a reader.
            return tf.nest.map_structure(tf.identity, outputs)

    def forward(jit_compile: bool, batch: Nest) -> Nest:
        x, y, _ = conversion.unpacked(arrays := shards.unwrapped(batch))
        # An own step gets the whole batch, in the packing that Keras would give it.
        x = arrays if has_own_step and (y is not None or isinstance(x, tuple)) else x
        whole = batch._replace(batch=x) if isinstance(batch, shards.OwnRows) else x
        rows, worker = shards.count_rows(whole), placement.input_context
        local = [shards.split(whole, index, parts, worker) for index in placement.local_replicas]
        if gathers:  # Padding would reach the other rows, and XLA cannot compile the gather.
            own = [shards.trimmed(shard).batch for shard in local]
            joined = placement.run(lambda x: gathering.all_gather(on_replica(x)), own)
            return placement.first(joined)
        if parts > 1:  # Padding is the simple way to fill the replicas.
            local = [shards.padded(shard, (rows + parts - 1) // parts, x) for shard in local]
        call = graph_function(on_replica, jit_compile=True) if jit_compile else on_replica
        outputs = placement.run(lambda x: call(x), [shard.batch for shard in local])
        return tf.nest.map_structure(lambda output: output[:rows], placement.gather(outputs))

    def on_mesh(launch: Callable[[Nest], Nest], batch: Nest) -> Nest:
        x = conversion.unpacked(batch)[0]
        rows = shards.count_rows(x)
        full = shards.padded(shards.split(x, 0, 1), rows + -rows % placement.rows_multiple, x)
        return tf.nest.map_structure(lambda output: output[:rows], launch((full.batch,)))

    def trace(jit_compile: bool) -> Callable[[Nest], Nest]:
        function = functools.partial(forward, jit_compile)
        if placement.is_mesh:
            return functools.partial(on_mesh, placement.launcher(function))
        was_known = gathers
        try:
            traced = graph_function(function).get_concrete_function(spec)
        except RuntimeError:
            if gathers == was_known:
                raise
        return traced if gathers == was_known else trace(jit_compile)

    is_tuned = plan == "auto" and placement.tunable and placement.workers.count == 1
    is_tuned = is_tuned and not obstacles.in_input(spec)
    return TunedCall(trace, batches) if is_tuned else trace(plan == "xla_step")


class _Output:
    """Collects the batches of one output of a model, so that joining them copies no numbers."""

    def __init__(self) -> None:
        self._numbers = bytearray()  # It grows in place, by `realloc`.
        self._others: list[Any] = []  # Batches of strings, or ragged ones.
        self._shapes: list[tuple[int, ...]] = []

    def append(self, batch: tf.Tensor | tf.RaggedTensor) -> None:
        if isinstance(batch := widened(batch), tf.RaggedTensor):
            self._others.append(batch)
            return
        array = batch.numpy()
        self._shapes.append(array.shape)
        self._dtype = array.dtype
        if array.dtype == object:
            self._others.append(array.ravel())
        else:
            self._numbers += array.ravel().view(np.uint8).data

    def joined(self) -> np.ndarray | tf.RaggedTensor:
        """Returns all rows as one array, which is ragged up to the last axis that varied."""
        if not (shapes := self._shapes):
            return tf.concat(self._others, axis=0)
        texts = self._others
        values = np.concatenate(texts) if texts else np.frombuffer(self._numbers, self._dtype)
        sizes = zip(*(shape[1:] for shape in shapes), strict=True)
        depth = max((axis for axis, each in enumerate(sizes, 1) if len(set(each)) > 1), default=0)
        count = sum(math.prod(shape[: depth + 1]) for shape in shapes)
        values = values.reshape(count, *shapes[0][depth + 1 :])
        lengths = [
            np.concatenate([np.full(math.prod(shape[:axis]), shape[axis]) for shape in shapes])
            for axis in range(1, depth + 1)
        ]
        return tf.RaggedTensor.from_nested_row_lengths(values, lengths) if depth else values
