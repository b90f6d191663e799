"""Replaces stateful random ops such as `tf.random.normal` by stateless ones, on given seeds.

A stateful op keeps its state in its kernel, where no checkpoint can reach it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import control_flow_v2_func_graphs, gen_random_ops

from orbitlite._compat.patches import PerThread, patched

# Takes the `seed` that an op was given. Returns one of shape `(2,)`, or None to leave the op as is.
Draw = Callable[[int | None], tf.Tensor | None]

_draw: PerThread[Draw | None] = PerThread(None)
_replica_draws: list[Draw] = []  # For the threads in which a strategy runs its replicas.
_op_seed: PerThread[int | None] = PerThread(None)
_get_seed = random_seed.get_seed


def _sample_shape(shape: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameters, shape.dtype)], axis=0)


def _seed_first(sample: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda seed, shape, dtype: sample(shape, seed, dtype=dtype)


# By the name of TensorFlow's function. Each takes a seed, and then that function's arguments.
_STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "random_standard_normal": _seed_first(tf.random.stateless_normal),
    "truncated_normal": _seed_first(tf.random.stateless_truncated_normal),
    "random_uniform": _seed_first(tf.random.stateless_uniform),
    "random_uniform_int": lambda seed, shape, minval, maxval: tf.random.stateless_uniform(
        shape, seed, minval, maxval, minval.dtype
    ),
    "random_shuffle": lambda seed, value: tf.random.experimental.stateless_shuffle(value, seed),
    "multinomial": lambda seed, logits, num_samples, output_dtype: tf.random.stateless_categorical(
        logits, num_samples, seed, output_dtype
    ),
    "random_gamma": lambda seed, shape, alpha: tf.random.stateless_gamma(
        _sample_shape(shape, alpha), seed, alpha, dtype=alpha.dtype
    ),
    "random_poisson_v2": lambda seed, shape, rate, dtype: tf.random.stateless_poisson(
        _sample_shape(shape, rate), seed, rate, dtype
    ),
}


def _replacement_for(name: str) -> Callable[..., tf.Tensor]:
    stateful, stateless = getattr(gen_random_ops, name), _STATELESS[name]

    def call(*args: Any, **kwargs: Any) -> tf.Tensor:
        inherits = _replica_draws and tf.distribute.has_strategy()
        draw = _draw.value or (_replica_draws[-1] if inherits else None)
        if draw is None or (seed := draw(_op_seed.value)) is None:
            return stateful(*args, **kwargs)
        rest = {key: value for key, value in kwargs.items() if key not in ("seed", "seed2", "name")}
        return stateless(seed, *args, **rest)

    return call


def _record_seed(op_seed: int | None) -> tuple[int | None, int | None]:
    """Replaces TensorFlow's `get_seed`, which random ops call first, to record each op's seed."""
    _op_seed.value = op_seed
    return _get_seed(op_seed)


_REPLACEMENTS = {name: _replacement_for(name) for name in _STATELESS}


@contextlib.contextmanager
def stateless_random_ops(draw: Draw, *, on_replicas: bool = False) -> Iterator[None]:
    """Context manager that makes this thread's random ops stateless, with seeds from `draw`.

    `on_replicas` includes the threads that `strategy.run` starts.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_draw.set_to(draw))
        stack.enter_context(patched(gen_random_ops, **_REPLACEMENTS))
        stack.enter_context(patched(random_seed, get_seed=_record_seed))
        if on_replicas:
            _replica_draws.append(draw)
            stack.callback(_replica_draws.remove, draw)
        yield


def is_vectorized() -> bool:
    """Whether an op made now is in the body of a `tf.vectorized_map`, or in a function of it."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and "loop_body" not in graph.get_name_scope():
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def is_inline_in(graph: tf.Graph | None) -> bool:
    """Whether an op made now is in `graph`, or in a loop or a branch of it. None stands for eager.

    It is False in a `tf.function`, whose trace is kept and may be exported, and in the body of a
    `tf.vectorized_map`, where one seed would give all rows the same numbers.
    """
    if tf.executing_eagerly():
        return graph is None
    current = tf.compat.v1.get_default_graph()
    while "loop_body" not in current.get_name_scope():
        if current is graph:
            return True
        if not isinstance(current, control_flow_v2_func_graphs.ControlFlowFuncGraph):
            return False
        current = current.outer_graph
    return False
