"""Replaces stateful random ops such as `tf.random.normal` by stateless ones, on given seeds.

A stateful op keeps its state in its kernel, where no checkpoint can reach it.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_candidate_sampling_ops, gen_image_ops, gen_random_ops

from orbitlite._compat.patches import PerThread, override_attributes
from orbitlite._graph import stateless_ops

# Takes the `seed` that an op was given. Returns one of shape `(2,)`, or None to leave the op as is.
Draw = Callable[[int | None], tf.Tensor | None]

# The functions through which TensorFlow makes the ops, each named as its op's type in snake case.
_FUNCTIONS = {
    gen_random_ops: "random_standard_normal truncated_normal random_uniform random_uniform_int "
    "random_shuffle multinomial random_gamma random_poisson_v2",
    gen_candidate_sampling_ops: "uniform_candidate_sampler log_uniform_candidate_sampler "
    "fixed_unigram_candidate_sampler",
    gen_image_ops: "sample_distorted_bounding_box_v2",
}
_draw: PerThread[Draw | None] = PerThread(None)
_replica_draws: list[Draw] = []  # For the threads in which a strategy runs its replicas.
_op_seed: PerThread[int | None] = PerThread(None)
_get_seed = random_seed.get_seed


def _replacement_for(module: ModuleType, name: str) -> Callable[..., Any]:
    stateful, op_type = getattr(module, name), name.title().replace("_", "")
    stateless = stateless_ops.EQUIVALENTS[op_type]
    defaults = {key: each.default for key, each in inspect.signature(stateful).parameters.items()}

    def call(*args: Any, **kwargs: Any) -> Any:
        inherits = _replica_draws and tf.distribute.has_strategy()
        draw = _draw.value or (_replica_draws[-1] if inherits else None)
        op_seed, _op_seed.value = _op_seed.value, None  # Not all ops call `get_seed`.
        given = dict(zip(defaults, args, strict=False)) | kwargs
        given = defaults | {key: value for key, value in given.items() if value is not None}
        seed = draw(op_seed) if draw and stateless_ops.has_equivalent(op_type, given) else None
        return stateful(*args, **kwargs) if seed is None else stateless(seed, given)

    return call


def _record_seed(op_seed: int | None) -> tuple[int | None, int | None]:
    """Replaces TensorFlow's `get_seed`, which random ops call first, to record each op's seed."""
    _op_seed.value = op_seed
    return _get_seed(op_seed)


_REPLACEMENTS = {
    module: {name: _replacement_for(module, name) for name in names.split()}
    for module, names in _FUNCTIONS.items()
}


@contextlib.contextmanager
def stateless_random_ops(draw: Draw, *, on_replicas: bool = False) -> Iterator[None]:
    """Context manager that makes this thread's random ops stateless, with seeds from `draw`.

    `on_replicas` includes the threads that `strategy.run` starts.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_draw.set_to(draw))
        for module, replacements in _REPLACEMENTS.items():
            stack.enter_context(override_attributes(module, **replacements))
        stack.enter_context(override_attributes(random_seed, get_seed=_record_seed))
        if on_replicas:
            _replica_draws.append(draw)
            stack.callback(_replica_draws.remove, draw)
        yield
