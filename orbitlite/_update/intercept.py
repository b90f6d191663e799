"""Catches the `apply_gradients` calls of a user's own step, so that an `Updater` can run them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._base.types import Optimizer, Variable
from orbitlite._compat import optimizers
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.patches import PerThread, patched
from orbitlite._update import _private, gradients
from orbitlite._update.gradients import Gradient, GradientSums
from orbitlite._update.updater import Updater


class ApplyCall(NamedTuple):
    """One intercepted call of `optimizer.apply_gradients`, or of Keras 3's `optimizer.apply`."""

    optimizer: Optimizer
    gradients: list[Gradient]
    variables: list[Variable]
    is_summed: bool = False  # Whether the caller has already all-reduced the gradients.

    def to_sums(self, updater: Updater, num_examples: tf.Tensor | int | None = 1) -> GradientSums:
        """Converts the call's gradients to the `GradientSums` of `updater.apply`, with loss 0.

        Keras's convention for summing replicas' gradients assumes shards of equal size. To allow
        unequal ones, the gradients are weighted by `num_examples`, the size of this replica's
        shard. None skips the weighting, for an update from one batch on one replica.
        """
        if all(gradient is None for gradient in self.gradients):
            raise ValueError(
                "An optimizer was given no gradient. Check that the model is not frozen, and that "
                "the loss is computed from its output, inside the `tf.GradientTape`."
            )
        grads = gradients.canonical(self.gradients, self.variables)
        # Keras 3 unscales gradients in the optimizer. With tf_keras the caller has done so.
        if _is_keras_3(self.optimizer) and optimizers.scale_state(self.optimizer) is not None:
            grads = gradients.divide(grads, updater.loss_scale())
        if num_examples is None:
            return GradientSums(tf.constant(0.0), None, grads)
        count = tf.cast(num_examples, tf.float32)
        weight = count / (1.0 if self.is_summed else 1 / updater.placement.num_replicas)
        grads = gradients.map_by_kind(lambda kind, g: kind.weighted(g, weight), grads)
        return GradientSums(tf.constant(0.0), count, grads)


Handler = Callable[[ApplyCall], object]


class Interceptor:
    """Redirects optimizers' `apply_gradients` calls to a handler, while inside `redirect_to`.

    Args:
        watched: The optimizers whose calls to catch.
        on_nested: Handles calls made inside a `tf.function`, a branch or a graph loop of the
            user's step, since a cached trace must not capture a handler of one particular step.

    Attributes:
        used: The optimizers that were called so far, by id.
    """

    def __init__(self, watched: Iterable[Optimizer], on_nested: Handler) -> None:
        self._watched = list(watched)
        self._on_nested = on_nested
        self._target: PerThread[tuple[tf.Graph, Handler] | None] = PerThread(None)
        self.used: dict[int, Optimizer] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Context manager that patches the watched optimizers' update methods, for all threads."""
        with contextlib.ExitStack() as stack:
            for optimizer in self._watched:
                names = ["apply_gradients", *["apply"] * _is_keras_3(optimizer)]
                methods = {name: self._wrap(optimizer, name) for name in names}
                stack.enter_context(patched(optimizer, **methods))
            yield

    def redirect_to(self, handler: Handler) -> contextlib.AbstractContextManager[None]:
        """Context manager that sends this thread's `apply_gradients` calls to `handler`."""
        return self._target.set_to((tf.compat.v1.get_default_graph(), handler))

    def _wrap(self, optimizer: Optimizer, name: str) -> Callable[..., object]:
        original = getattr(optimizer, name)
        parse: Callable[..., ApplyCall] = _parse_apply if name == "apply" else _parse_pairs

        @tf.autograph.experimental.do_not_convert
        def intercept(*args: Any, **kwargs: Any) -> object:
            if self._target.value is None:  # As when an update rule calls the optimizer.
                return original(*args, **kwargs)
            self.used[id(optimizer)] = optimizer
            call, (graph, handler) = parse(optimizer, *args, **kwargs), self._target.value
            with self._target.set_to(None):
                (handler if graph is tf.compat.v1.get_default_graph() else self._on_nested)(call)
            return None

        return intercept


def _parse_pairs(optimizer: Optimizer, grads_and_vars: Any, *_: Any, **flags: Any) -> ApplyCall:
    pairs = list(grads_and_vars)
    is_summed = flags.get("skip_gradients_aggregation", False)
    is_summed = is_summed or not flags.get("experimental_aggregate_gradients", True)
    return ApplyCall(optimizer, [g for g, _ in pairs], [v for _, v in pairs], is_summed)


def _parse_apply(optimizer: Optimizer, grads: Any, trainable_variables: Any = None) -> ApplyCall:
    if trainable_variables is None:
        trainable_variables = _private.variables_built_for(optimizer)
    return ApplyCall(optimizer, [*grads], [*trainable_variables])


def _is_keras_3(optimizer: Optimizer) -> bool:
    return flavour_of(optimizer) is Flavour.KERAS_3
