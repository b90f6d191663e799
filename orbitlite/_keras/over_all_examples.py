"""Takes the `OverAllExamples` metrics of a compiled model out of Keras's hands.

`compile` sees a function, and wraps it in a mean over batches. That wrapper only keeps the metric's
place among the outputs: it gets no update, and its result is an empty dict, which logs leave out.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from orbitlite._base.types import CompiledModel, Nest, Variable
from orbitlite._compat import compiled
from orbitlite._compat import metrics as keras_metrics
from orbitlite._compat.patches import patched
from orbitlite._compat.variables import variables_of
from orbitlite._engine.over_all_examples import recording
from orbitlite._engine.over_all_examples.metric import among, check_takes_weights
from orbitlite._engine.tracing import call_user_code, create_eagerly


@contextlib.contextmanager
def intercepted(model: CompiledModel) -> Iterator[None]:
    """Context manager in which an update of the compiled metrics records these metrics' rows."""
    plain, weighted = keras_metrics.as_compiled(model)
    if not among([plain, weighted]):
        yield
        return
    check_takes_weights(*among(weighted))
    container = keras_metrics.container_of(model)
    update_others = container.update_state

    @tf.autograph.experimental.do_not_convert
    def update_state(y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> None:
        with tf.variable_creator_scope(create_eagerly):
            compiled.compiled_metrics(model, y_true, y_pred)
        calls = keras_metrics.update_calls(container, y_true, y_pred, sample_weight)
        with contextlib.ExitStack() as stack:
            names = set()
            for name, wrapper, labels, output, weights in calls:
                for metric in among(wrapper):
                    if name in names:
                        raise ValueError(f"Two metrics are called {name!r}. Give one another name.")
                    names.add(name)
                    vars(wrapper)["result"] = dict  # For good: it would read 0 to a callback.
                    stack.enter_context(patched(wrapper, update_state=_skip))
                    recording.record(name, metric, labels, output, weights)
            call_user_code(update_others, y_true, y_pred, sample_weight)

    with patched(container, update_state=update_state):
        yield


def saved_variables(model: CompiledModel) -> list[Variable]:
    """Returns the variables of the model's metrics, but not the idle ones of these wrappers.

    A run can therefore resume with an `OverAllExamples` added or removed.
    """
    idle = {id(v) for one in compiled.all_metrics(model) if among(one) for v in variables_of(one)}
    return [v for metric in model.metrics for v in variables_of(metric) if id(v) not in idle]


@tf.autograph.experimental.do_not_convert
def _skip(*_: Nest, **__: Nest) -> None:
    pass
