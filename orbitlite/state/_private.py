"""The private names of TensorFlow and Keras that stateless scopes and tracked containers need."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.models import all_layers
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import components_of

Trackable: Any = tf.__internal__.tracking.Trackable


class TrackableContainer(Trackable):
    """A container whose items a `tf.train.Checkpoint` saves, and that no `tf.Module` wraps."""

    def _named_items(self) -> Iterable[tuple[str, object]]:
        """Returns the items, each with its name in a checkpoint."""
        raise NotImplementedError

    def _restore_late_items(self) -> None:
        """Applies a checkpoint's deferred restore to items added since `restore` was called."""
        if vars(self).get("_self_unconditional_deferred_dependencies"):  # A restore sets it.
            for name, child in self._trackable_children().items():
                self._handle_deferred_dependencies(name, child)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # TensorFlow asks several times in one save, and expects the same proxy for a tuple.
        known, self._proxies = vars(self).get("_proxies", {}), {}
        children = {}
        for name, item in self._named_items():
            if isinstance(item, tuple):
                entry = known.get(id(item)) or (item, tf.__internal__.tracking.wrap(item))
                known[id(item)] = self._proxies[id(item)] = entry
                item = entry[1]
            if isinstance(item, Trackable):
                children[name] = item
        return children

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return (cached_dependencies or self._trackable_children()).get(name)


def copies_of(variable: tf.Variable) -> Sequence[tf.Variable]:
    """Returns a variable's component on each local replica, or just itself if not distributed."""
    while "_v" in vars(variable):  # The wrappers of central storage and parameter servers.
        variable = variable._v
    return components_of(variable)


def copy_of_this_replica(variable: tf.distribute.DistributedValues) -> tf.Variable:
    return variable._get()


def container_of(variable: tf.Variable) -> Any:
    """Returns the distributed variable that has this component, or raises AttributeError."""
    return variable.handle._distributed_container


def tape_identity(value: tf.Tensor) -> dict[str, Any]:
    """Returns the attributes by which a gradient tape recognizes a tensor."""
    return {"_id": value._id, "_shape_tuple": value._shape_tuple}


def wrapping_merge_calls(
    replica: tf.distribute.ReplicaContext, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Context manager that sends `replica`'s merge calls to `wrapper(real, fn, args, kwargs)`."""
    return patched(replica, _merge_call=functools.partial(wrapper, replica._merge_call))


def keras_3_reporting_to(scope: Any) -> contextlib.AbstractContextManager[None]:
    """Context manager that sends this thread's Keras 3 losses and assignments to `scope`."""
    # Any layer may be called in the scope, so there is no object to ask. But without the package
    # there is no such layer.
    return _Listener(scope) if Flavour.KERAS_3.value in sys.modules else contextlib.nullcontext()


class _Listener:
    """Takes the place of Keras 3's own stateless scope, which its layers and variables consult."""

    collect_losses = True

    def __init__(self, scope: Any):
        from keras.src.backend.common import global_state, variables

        self._global_state, self._variables = global_state, variables
        self._scope = scope
        self._outer = global_state.get_global_attribute("stateless_scope")
        # `layer.losses` reads these, so they are kept even if the scope does not want them.
        self.losses = scope.losses if scope.collect_losses else []
        self.add_loss = self.losses.append

    def __enter__(self) -> None:
        self._global_state.set_global_attribute("stateless_scope", self)

    def __exit__(self, *exc_info: object) -> None:
        self._create_variables()
        self._global_state.set_global_attribute("stateless_scope", self._outer)

    def get_current_value(self, variable: Any) -> Any:
        self._create_variables()
        if self._outer is not None and self._scope.get_current_value(variable) is None:
            return self._outer.get_current_value(variable)
        # Not a tensor, as optimizers assign to what they get here.
        return variable._value

    def add_update(self, update: tuple[Any, Any]) -> None:
        self._create_variables()
        variable, value = update
        if self._scope.get_current_value(variable) is None:
            self._scope.add_update(update)
        else:
            variable._value.assign(value)  # Which aggregates over replicas, if it should.

    def _create_variables(self) -> None:
        """Initializes new Keras 3 variables, which Keras defers while in a stateless scope."""
        if self._global_state.get_global_attribute("uninitialized_variables"):
            self._global_state.set_global_attribute("stateless_scope", None)
            try:
                self._variables.initialize_all_variables()
            finally:
                self.__enter__()


@tf.autograph.experimental.do_not_convert
def uncollected_losses(layers: Sequence[Any]) -> list[tf.Tensor]:
    """Returns the losses that a `StatelessScope` misses: Keras 3's regularisers, all tf_keras's."""
    losses = []
    for layer in layers:
        keras_3 = flavour_of(layer) is Flavour.KERAS_3
        losses += layer._get_regularization_losses() if keras_3 else layer.losses
    return losses


@contextlib.contextmanager
def keeping_losses(layers: Sequence[Any]) -> Iterator[None]:
    """Context manager that restores each `layer.losses` on exit, which a call inside would wipe."""
    with contextlib.ExitStack() as restore:
        for layer in all_layers(*layers):
            if flavour_of(layer) is Flavour.KERAS_3:
                restore.callback(layer._losses.__setitem__, slice(None), list(layer._losses))
                restore.callback(layer._loss_ids.clear)
            else:
                restore.callback(setattr, layer._thread_local, "_eager_losses", layer._eager_losses)
                layer._thread_local._eager_losses = []
        yield
