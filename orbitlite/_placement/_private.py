"""The private names of TensorFlow that devices, clusters and replicas need."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

from orbitlite._compat.patches import patched, swap_class


def device_config() -> tf.compat.v1.ConfigProto:
    """Returns the `tf.config` settings as a proto, since a `tf.distribute.Server` ignores them."""
    return context.context().config


def client_port(port: int) -> contextlib.AbstractContextManager[object]:
    """Returns a context manager in which `connect_to_cluster` starts its local server on `port`."""
    return patched(pywrap_tfe, TF_PickUnusedPortOrDie=lambda: port)


def publish(key: str, value: str) -> None:
    """Stores a value in the coordination service for other workers. It is not a collective."""
    context.context().set_config_key_value(key, value)


def published(key: str, timeout_secs: float) -> str:
    """Waits for the value that a worker stored under `key`, or raises DeadlineExceededError."""
    return context.context().get_config_key_value(key, max(int(1000 * timeout_secs), 1))


def all_reduce_algorithm(strategy: tf.distribute.Strategy) -> str | None:
    """Returns `"nccl"` or `"hierarchical_copy"` if the strategy was given either, else None."""
    return getattr(getattr(strategy.extended, "_cross_device_ops", None), "_all_reduce_alg", None)


@contextlib.contextmanager
def posing_as(copies: Sequence[tuple[tf.Variable, tf.Variable]]) -> Iterator[None]:
    """Context manager in which each `(distributed variable, local copy)` acts as just that copy."""
    with contextlib.ExitStack() as stack:
        for variable, copy in {id(pair[0]): pair for pair in copies}.values():
            if copy is variable:
                continue
            # Optimizers find a variable's slots by this id.
            attributes = {**vars(copy), "_unique_id": variable._unique_id}
            attributes.pop("_distributed_container", None)
            stack.callback(swap_class(variable, type(copy), attributes))
        yield
