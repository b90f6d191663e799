"""The public metric that calls a NumPy function on all labels and predictions of an evaluation."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from orbitlite._base.checks import require
from orbitlite._base.types import Json, Nest
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._compat.metrics import wrapped_function


class OverAllExamples:
    """A metric that calls `function(labels, predictions)` once an evaluation, on all its examples.

    Use it for a score that is no mean over batches, such as F1 or a rank correlation. It goes into
    the `metrics` of an Evaluator, or of `compile` for `orbitlite.fit` and `orbitlite.evaluate`.
    Training steps skip it, and Keras's own `fit` and `evaluate` raise an error.

    Both arguments are NumPy arrays with one row for each example, in the order of the data, and
    bfloat16 comes as float32. Positions that the output's Keras mask hides are left out. If there
    is such a mask for each token, or if rows differ in shape, an argument is an array of objects
    with one array for each example, which `np.concatenate` joins. If the metric gets sample
    weights, `function` must take them as `sample_weight`.

    The rows wait in the host's memory, of each worker, until the evaluation ends. That includes
    the logits of a `ChunkedCrossentropy`. Every worker calls `function`, and reports the chief's
    result. Workers that read their own data have no common order, so their batches alternate.

    To load a model saved with this metric, pass this class in `custom_objects`, and `function`
    under the metric's name. Or use `compile=False`.

    Args:
        function: Returns a number or an array. Or a dict of those, each reported under its key.
        name: The name of the result; by default, that of `function`.

    Examples:
        >>> def median_error(labels, predictions):
        ...     return np.median(np.abs(labels - predictions))
        >>> metrics = [orbitlite.metrics.OverAllExamples(median_error)]
        >>> data = orbitlite.data.ArraySource((np.zeros((3, 1)), np.array([[1.0], [2], [9]])), 2)
        >>> model, loss = keras.layers.Identity(), keras.losses.Huber()
        >>> orbitlite.Evaluator(model, loss, data, metrics=metrics).evaluate()["median_error"]
        2.0
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        is_plain = callable(function) and not flavour_of(function)
        require("function", function, is_plain, "Use a NumPy function of `(labels, predictions)`")
        require("name", name, isinstance(name, str | None), "Use a string, or None")
        inner = getattr(function, "func", function)  # Of a `functools.partial`.
        self.function = function
        own_name = getattr(inner, "__name__", type(inner).__name__).strip("<>")  # Of a lambda.
        self.name = self.__name__ = name or own_name

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Nest, y_pred: Nest) -> NoReturn:
        """Raises ValueError. `compile` takes any callable, but Keras would average over batches."""
        raise ValueError(
            f"The metric {self.name!r} is an OverAllExamples, which has no value for one batch. "
            "Pass it in `metrics`, and use `orbitlite.fit`, `orbitlite.evaluate` or an Evaluator "
            "in place of Keras's own `fit` and `evaluate`."
        )

    def get_config(self) -> dict[str, Json]:
        """Returns the name, for Keras to save with a compiled model. No code is saved."""
        return {"name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Json]) -> "OverAllExamples":
        """Returns the metric whose function is the Keras custom object called `config["name"]`."""
        name = config["name"]
        for keras in (flavour.module for flavour in Flavour if flavour.value in sys.modules):
            if function := keras.utils.get_registered_object(name):
                return cls(function, name)
        raise ValueError(
            f"The function of the metric {name!r} is not saved with a model. Pass it to "
            f"`load_model` as `custom_objects[{name!r}]`, or use `compile=False`."
        )


def among(metrics: Nest) -> list[OverAllExamples]:
    """Returns each `OverAllExamples` in nested `metrics`, also from inside Keras's wrapper."""
    unwrapped = (wrapped_function(one) or one for one in tf.nest.flatten(metrics))
    return [one for one in unwrapped if isinstance(one, OverAllExamples)]


def check_takes_weights(*metrics: OverAllExamples) -> None:
    """Raises ValueError unless each metric's function can be called with a `sample_weight`."""
    for metric in metrics:
        try:
            inspect.signature(metric.function).bind_partial(sample_weight=None)
        except (TypeError, ValueError):
            raise ValueError(
                f"The metric {metric.name!r} gets sample weights, but its function does not take "
                "them. Give the function a parameter `sample_weight`, even if it is to ignore it."
            ) from None
