"""Reads what `compile` left in a model: its losses, its metrics, its optimizers and its steps.

Keras's own containers still match labels and weights with outputs, and name the results. So every
form of `loss` and `metrics` that either Keras accepts means the same in orbitlite.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from orbitlite._compat import models, optimizers
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.patches import patched

# The methods by which an optimizer of tf_keras takes part in the backward pass.
GRADIENT_METHODS = ("minimize", "compute_gradients", "_compute_gradients", "_get_gradients")
# The method by which Keras 3's `evaluate` replaces a model's `trainable_state`.
TRAINABLE_STATE_CHECK = "_warn_if_trainable_state_changed"


def is_compiled(model: Any) -> bool:
    return bool(getattr(model, "compiled" if _is_keras_3(model) else "_is_compiled", False))


def steps_per_execution(model: Any) -> int:
    steps = model.steps_per_execution
    if hasattr(steps, "initialize"):  # tf_keras has a variable, which a lazy scope leaves empty.
        steps.initialize()
    return int(steps.numpy() if isinstance(steps, tf.Variable) else steps or 1)


def wish_for_xla(model: Any) -> bool | None:
    """Returns the `jit_compile` that the user passed to `compile`, or None for the default.

    Keras 3 stores only what `"auto"` resolved to, so an explicit equal value also gives None.
    """
    is_default = _is_keras_3(model) and model.jit_compile == model._resolve_auto_jit_compile()
    return None if is_default else model.jit_compile


def trainable_state(model: Any) -> Mapping[Any, bool]:
    """Returns each layer's `trainable` as it was at `compile`. Each `compile` makes a new dict."""
    return model._compiled_trainable_state


def set_trainable_state(model: Any, flags: Mapping[Any, bool]) -> None:
    """Replaces the `trainable` flags that `compile` recorded, bypassing Keras's tracking."""
    vars(model)["_compiled_trainable_state"] = flags


def in_order(model: Any, logs: Mapping[str, Any]) -> list[Any]:
    """Returns the values of `logs` in the order in which `model.evaluate` lists them."""
    outer: Any = model._compile_metrics if _is_keras_3(model) else None
    names = [m.name for one in model.metrics for m in (one.metrics if one is outer else [one])]
    known = [name for name in names if name in logs]
    return [logs[name] for name in (*known, *sorted(logs.keys() - set(known)))]


def optimizers_of(model: Any) -> list[Any]:
    """Returns each optimizer that the model or a model inside it holds, once."""
    found = {}
    for layer in models.all_layers(model):
        for value in vars(layer).values():
            members = value.values() if isinstance(value, Mapping) else [value]
            for member in value if isinstance(value, list | tuple) else members:
                if optimizers.is_optimizer(member):
                    found[id(member)] = member
    return list(found.values())


def count_updates(model: Any) -> int:
    """Returns the highest `iterations` among the model's optimizers."""
    built = filter(optimizers.is_built, optimizers_of(model))
    return max((int(optimizer.iterations.numpy()) for optimizer in built), default=0)


def function_factories(model: Any, kind: str) -> list[str]:
    """Names the model's methods that create its `{kind}_function`. `kind` is "train" or "test"."""
    return [f"make_{kind}_function", *["_make_function"] * _is_keras_3(model)]


@contextlib.contextmanager
def own_function(model: Any, kind: str, batch: Any) -> Iterator[Callable[[Any], Any]]:
    """Context manager yielding Keras's `train_function` or `test_function`, at one step a call."""
    with contextlib.ExitStack() as stack:
        if _is_keras_3(model):
            model._maybe_symbolic_build(data_batch=batch)
        else:
            stack.enter_context(model.distribute_strategy.scope())
        function = getattr(model, f"make_{kind}_function")() or getattr(model, f"{kind}_function")
        if _is_keras_3(model):
            stack.enter_context(patched(model, steps_per_execution=1))
        else:
            stack.callback(model._steps_per_execution.assign, steps_per_execution(model))
            model._steps_per_execution.assign(1)
        yield function


def is_task(model: Any) -> bool:
    """Whether the model is like a keras-hub `Task`: it overrides `fit` and preprocesses samples."""
    is_model = is_keras(model, "models.Model")
    return is_model and hasattr(model, "preprocess_samples") and not is_stock(model.fit)


def preprocessing_of(model: Any) -> Callable[[Any, Any, Any], Any] | None:
    """Returns the function that a keras-hub task's `fit` maps over `x, y, weight`, or None."""
    if not is_task(model):
        return None
    method = model.preprocess_samples
    is_idle = _package_of(method) == "keras_hub" and getattr(model, "preprocessor", None) is None
    return None if is_idle else method


def all_metrics(model: Any) -> list[Any]:
    """Returns `model.metrics`, plus the nested metrics in which Keras 3 keeps the compiled ones."""
    metrics = list(model.metrics)
    if _is_keras_3(model):
        for metric in metrics:  # It grows.
            metrics += getattr(metric, "metrics", ())
    return metrics


def losses_of(model: Any) -> list[Any]:
    return tf.nest.flatten(getattr(model, "loss", None))


def loss_tracker(model: Any) -> Any:
    """Returns the compiled model's `Mean` metric that reports `"loss"`, weighted by examples."""
    return model._loss_tracker if _is_keras_3(model) else model.compiled_loss._total_loss_mean


def passes_training(model: Any) -> bool:
    """Whether Keras's step passes `training`. Keras 3 does only if `call` has that parameter."""
    return not _is_keras_3(model) or bool(model._call_has_training_arg)


def own_loss_function(model: Any, training: bool) -> Callable[[Any, Any, Any, Any], Any]:
    """Returns `compute_loss` as Keras's step calls it: a function of `x, y, y_pred, weights`."""
    if _is_keras_3(model) and model._compute_loss_has_training_arg:
        return functools.partial(model.compute_loss, training=training)
    return model.compute_loss


def loss_calls(model: Any, y: Any, y_pred: Any, weights: Any) -> list[tuple[Any, ...]]:
    """Lists each compiled loss as `(loss, y, y_pred, sample_weight, loss weight, its Mean)`."""
    container = model._compile_loss if _is_keras_3(model) else model.compiled_loss
    if container is None:
        return []
    found: list[tuple[Any, ...]] = []
    # A copy of the container does the matching, with recorders where the losses were.
    probe = object.__new__(type(container))

    def build(*args: Any) -> None:
        if not container.built:
            container.build(*args)
        vars(probe).update(vars(container), **_with_recorders(container, found))

    vars(probe).update(vars(container), build=build)
    if container.built:
        build()
    probe(y, y_pred, weights)
    return found


def _with_recorders(container: Any, found: list[tuple[Any, ...]]) -> dict[str, Any]:
    """Returns attributes for a copy of `container`, whose losses only append calls to `found`."""

    def recorder(loss: Any, factor: Any, tracker: Any) -> Any:
        def record(y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
            found.append((loss, y_true, y_pred, sample_weight, factor, tracker))
            return tf.constant(0.0)

        vars(record)["reduction"] = "none"
        return None if loss is None else record

    if _is_keras_3(container):
        entries = container._flat_losses
        untracked = [None] * len(entries)
        entries = [
            entry._replace(loss=recorder(entry.loss, entry.loss_weights, metric), loss_weights=None)
            for entry, metric in zip(entries, container.metrics or untracked, strict=True)
        ]
        return {"_flat_losses": entries, "_metrics": untracked}
    lists = container._losses, container._loss_weights, container._per_output_metrics
    return {
        "_losses": [*map(recorder, *lists)],
        "_loss_weights": [None] * len(container._losses),
        "_per_output_metrics": [None] * len(container._losses),
        "_total_loss_mean": types.SimpleNamespace(update_state=lambda *_, **__: None),
    }


def compiled_metrics(model: Any, y: Any, y_pred: Any) -> Any:
    """Returns Keras's container of the compiled metrics, built for `y` and `y_pred`, or None."""
    container = model._compile_metrics if _is_keras_3(model) else model.compiled_metrics
    if container is not None and not container.built:
        if _is_keras_3(model):
            container.build(y, y_pred)
        else:
            container.build(y_pred, container._conform_to_outputs(y_pred, y))
    return container


def has_built_metrics(model: Any) -> bool:
    """Whether Keras has created the compiled metrics and loss trackers, as it does on first use."""
    if _is_keras_3(model):
        containers = model._compile_loss, model._compile_metrics
    else:
        containers = model.compiled_loss, model.compiled_metrics
    return all(container is None or container.built for container in containers)


def is_stock(method: Any) -> bool:
    """Whether a function, method or class is defined by Keras 3 or tf_keras, not by the user."""
    return _package_of(method) in (flavour.value for flavour in Flavour)


def _package_of(method: Any) -> str:
    return (getattr(method, "__module__", None) or "").partition(".")[0]


def _is_keras_3(value: Any) -> bool:
    return flavour_of(value) is Flavour.KERAS_3
