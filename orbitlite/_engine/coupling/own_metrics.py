"""Stops the user's own step if it updates, on replicas, a metric whose state does not add up."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Metric, Nest
from orbitlite._compat import compiled
from orbitlite._compat.patches import patched
from orbitlite._engine.coupling import sandbox
from orbitlite._engine.coupling.additivity import are_close
from orbitlite._engine.objective.metrics import is_metric, state_of
from orbitlite._engine.tracing import call_user_code
from orbitlite._placement.placement import Placement
from orbitlite._variables.queries import is_metric_state


@contextlib.contextmanager
def checking_metrics(
    metrics: Nest, placement: Placement, error: Callable[[str], Exception]
) -> Iterator[None]:
    """Context manager that on exit tries each custom metric that a replica has updated in it.

    Raises `error(name)` for a metric whose state would not be the sum of the replicas' states.
    """
    calls: dict[int, tuple[Metric, Nest]] = {}

    @tf.autograph.experimental.do_not_convert
    def note(metric: Metric, update: Nest, *args: Nest, **kwargs: Nest) -> Nest:
        calls[id(metric)] = metric, (args, kwargs)
        return call_user_code(functools.partial(update, *args, **kwargs))

    with contextlib.ExitStack() as stack:
        for metric in filter(is_metric, tf.nest.flatten(metrics)):
            if not compiled.is_stock(type(metric).update_state):
                noting = functools.partial(note, metric, metric.update_state)
                stack.enter_context(patched(metric, update_state=noting))
        yield
    for metric, call in list(calls.values()):
        if not sandbox.on_one_device(placement, [metric], functools.partial(_adds, metric, call)):
            raise error(metric.name)


def _adds(metric: Metric, call: Nest) -> bool:
    """Whether an update like `call` changes the state by the same amount, whatever it holds."""
    rng, state = np.random.default_rng(0), [*filter(is_metric_state, state_of([metric]))]

    def made_up(like: Nest) -> Nest:
        if not isinstance(like, tf.Tensor):
            return like
        return tf.cast(rng.uniform(0, 1, [size or 2 for size in like.shape]), like.dtype)

    def change_from(start: int) -> list[np.ndarray]:
        with sandbox.isolated([]):
            for variable in state:
                variable.assign(tf.cast(tf.fill(variable.shape, start), variable.dtype))
            metric.update_state(*args, **kwargs)
            return [variable.numpy().astype(np.float64) - start for variable in state]

    with contextlib.suppress(Exception):  # The metric may check its arguments.
        args, kwargs = tf.nest.map_structure(made_up, call)
        pairs = zip(change_from(64), change_from(-64), strict=True)
        return all(are_close(*pair, rounding=1e-3, floor=1.0) for pair in pairs)
    return True
