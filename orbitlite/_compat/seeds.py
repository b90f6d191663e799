"""Finds the seed generators of either Keras's random layers, and patches what they return."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.models import all_layers
from orbitlite._compat.patches import patched


def global_seed() -> int | None:
    """Returns what `set_random_seed` of either Keras, or `tf.random.set_seed`, was given."""
    return context.global_seed()


def has_peers() -> bool:
    """Whether this process has joined a cluster of several tasks that run collective ops."""
    server = context.context()._collective_ops_server_def
    return server is not None and sum(len(job.tasks) for job in server.cluster.job) > 1


def generators_of(*models: Any) -> list[Any]:
    """Returns the seed generators of the models' layers, in a stable order."""
    # The order decides each layer's masks, so another filter would change resumed runs.
    layers = [layer for layer in all_layers(*models) if not _is_idle_dropout(layer)]
    return [*{id(one): one for layer in layers for one in _generators(layer)}.values()]


def may_draw(model: Any) -> bool:
    """Whether `model` has a random layer, not counting layers whose dropout rates are all 0."""

    def is_idle(layer: Any) -> bool:
        names = ("rate", "dropout", "recurrent_dropout")
        rates = [getattr(layer, name) for name in names if hasattr(layer, name)]
        return bool(rates) and all(isinstance(rate, int | float) and not rate for rate in rates)

    return any(_generators(layer) and not is_idle(layer) for layer in all_layers(model))


def _is_idle_dropout(layer: Any) -> bool:
    rate = getattr(layer, "rate", None)
    return isinstance(rate, int | float) and rate == 0


def _generators(layer: Any) -> list[Any]:
    if flavour_of(layer) is Flavour.KERAS_3:
        return list(layer._seed_generators)
    return [layer._random_generator] if hasattr(layer, "_random_generator") else []


def given_seed(generator: Any) -> int | None:
    return generator._initial_seed if flavour_of(generator) is Flavour.KERAS_3 else generator._seed


def drawing_from(
    generator: Any, draw: Callable[[], tf.Tensor]
) -> contextlib.AbstractContextManager[None]:
    """Context manager that makes a Keras seed generator get each `(2,)` seed from `draw()`."""
    if flavour_of(generator) is Flavour.KERAS_3:
        return patched(generator, next=lambda ordered=True: draw())
    # By default tf_keras draws from stateful kernels, which can be neither seeded nor saved.
    kind = generator.RNG_STATELESS
    return patched(generator, _built=True, _rng_type=kind, make_seed_for_stateless_op=draw)
