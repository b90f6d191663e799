"""Replaces stateful random ops such as `tf.random.normal` by stateless ones, on given seeds.

A stateful op keeps its state in its kernel, where no checkpoint can reach it.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_random_ops

from orbitlite._compat.patches import PerThread, override_attributes
from orbitlite._graph import stateless_ops

# Takes the `seed` that an op was given. Returns one of shape `(2,)`, or None to leave the op as is.
Draw = Callable[[int | None], tf.Tensor | None]

# The type of the op that each of TensorFlow's functions makes.
_OP_TYPES = {
    "random_standard_normal": "RandomStandardNormal",
    "truncated_normal": "TruncatedNormal",
    "random_uniform": "RandomUniform",
    "random_uniform_int": "RandomUniformInt",
    "random_shuffle": "RandomShuffle",
    "multinomial": "Multinomial",
    "random_gamma": "RandomGamma",
    "random_poisson_v2": "RandomPoissonV2",
}
_draw: PerThread[Draw | None] = PerThread(None)
_replica_draws: list[Draw] = []  # For the threads in which a strategy runs its replicas.
_op_seed: PerThread[int | None] = PerThread(None)
_get_seed = random_seed.get_seed


def _replacement_for(name: str) -> Callable[..., tf.Tensor]:
    stateful, stateless = getattr(gen_random_ops, name), stateless_ops.EQUIVALENTS[_OP_TYPES[name]]
    defaults = {key: each.default for key, each in inspect.signature(stateful).parameters.items()}

    def call(*args: Any, **kwargs: Any) -> tf.Tensor:
        inherits = _replica_draws and tf.distribute.has_strategy()
        draw = _draw.value or (_replica_draws[-1] if inherits else None)
        if draw is None or (seed := draw(_op_seed.value)) is None:
            return stateful(*args, **kwargs)
        given = dict(zip(defaults, args, strict=False)) | kwargs
        return stateless(seed, defaults | {k: v for k, v in given.items() if v is not None})

    return call


def _record_seed(op_seed: int | None) -> tuple[int | None, int | None]:
    """Replaces TensorFlow's `get_seed`, which random ops call first, to record each op's seed."""
    _op_seed.value = op_seed
    return _get_seed(op_seed)


_REPLACEMENTS = {name: _replacement_for(name) for name in _OP_TYPES}


@contextlib.contextmanager
def stateless_random_ops(draw: Draw, *, on_replicas: bool = False) -> Iterator[None]:
    """Context manager that makes this thread's random ops stateless, with seeds from `draw`.

    `on_replicas` includes the threads that `strategy.run` starts.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_draw.set_to(draw))
        stack.enter_context(override_attributes(gen_random_ops, **_REPLACEMENTS))
        stack.enter_context(override_attributes(random_seed, get_seed=_record_seed))
        if on_replicas:
            _replica_draws.append(draw)
            stack.callback(_replica_draws.remove, draw)
        yield
