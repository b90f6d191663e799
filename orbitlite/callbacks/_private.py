"""Reaches into a running `model.fit` of either Keras: its arguments, and the loop over its data."""

import contextlib
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, cast

import tensorflow as tf

from orbitlite._base.types import CompiledModel, Nest
from orbitlite._compat.callbacks import ignore
from orbitlite._compat.detect import Flavour, flavour_of, is_keras
from orbitlite._compat.patches import override_attributes, patched, swap_class
from orbitlite._input.python.python_data import LoaderOptions, is_iterator


class AtDataEnd(enum.Enum):
    """What Keras does when the data ends before the epoch has had its `steps_per_epoch`."""

    NEXT_PASS = enum.auto()  # tf_keras, for arrays.
    END_EPOCH = enum.auto()  # Keras 3, and any validation.
    END_TRAINING = enum.auto()  # tf_keras, for other data.


class OutOfData(Exception):
    """Ends Keras's loop over an epoch, from a call of the model's function that had no batch."""


class Loop(Protocol):
    """Decides which calls of the train or test function Keras makes in an epoch."""

    def executions(self) -> Iterator[range]:
        """Yields the batch numbers of each call, as the callbacks are to see them."""

    def finish(self) -> None:
        """Is called after an epoch's last call, unless that raised an error."""


@dataclasses.dataclass(frozen=True)
class FitArguments:
    """What the running `model.fit` was given, after `validation_split` has been applied."""

    data: Nest  # `(x, y, sample_weight)`, as is `validation_data` if there is any.
    validation_data: Nest
    batch_size: int | None
    validation_batch_size: int | None
    steps_per_epoch: int | None
    validation_steps: int | None
    epochs: range
    shuffle: bool
    class_weight: Any
    loading: LoaderOptions | None
    at_data_end: AtDataEnd


class RunningFit:
    """The call of Keras's `fit` that is running `model`. Make it in `on_train_begin`.

    Raises:
        RuntimeError: If there is no such call, or its variables are not those of a known release.
    """

    def __init__(self, model: CompiledModel) -> None:
        self.model, self._is_keras_3 = model, flavour_of(model) is Flavour.KERAS_3
        names = _variables_of("fit", model)
        with _known_internals(model):
            self._handler = self._handler_in(names)
            self.arguments = self._arguments(names)

    def read_through(self, loop: Loop) -> None:
        """Makes `loop` decide the training steps, and frees Keras's own copy of the data."""
        _replace(self._handler, self._stand_in(loop, self.arguments.epochs))

    def evaluate_through(self, loop: Loop) -> None:
        """Makes `loop` decide the steps of the running `evaluate`. Call it in `on_test_begin`."""
        with _known_internals(self.model):
            handler = self._handler_in(_variables_of("evaluate", self.model))
        _replace(handler, self._stand_in(loop, range(1)))

    @contextlib.contextmanager
    def validating_through(self, loop: Loop) -> Iterator[None]:
        """Context manager in which `loop` decides the steps of this `fit`'s validation."""
        model, stand_in = self.model, self._stand_in(loop, range(1))
        if self._is_keras_3:  # Under a strategy it would read a batch, to build what is built.
            patch = patched(model, _eval_epoch_iterator=stand_in, _maybe_symbolic_build=ignore)
        else:
            patch = override_attributes(model, _eval_data_handler=stand_in)
        with patch:
            yield

    def _handler_in(self, names: Mapping[str, Any]) -> Any:
        return names["epoch_iterator" if self._is_keras_3 else "data_handler"]

    def _stand_in(self, loop: Loop, epochs: range) -> object:
        return _EpochIterator(loop) if self._is_keras_3 else _DataHandler(loop, epochs)

    def _arguments(self, names: Mapping[str, Any]) -> FitArguments:
        x, handler = names["x"], self._handler
        if self._is_keras_3:
            steps, loading, at_end = handler.steps_per_epoch, None, AtDataEnd.END_EPOCH
            x = handler.data_adapter.generator() if inspect.isgenerator(x) else x
        else:
            steps, adapter = names["steps_per_epoch"], handler._adapter
            loading = LoaderOptions(*(names[name] for name in LoaderOptions._fields))
            is_arrays = adapter.get_size() is not None and not is_keras(x, "utils.Sequence")
            at_end = AtDataEnd.NEXT_PASS if is_arrays else AtDataEnd.END_TRAINING
            x = _with_peeked_batch(adapter) if is_iterator(x) else x
        parts = "val_x", "val_y", "val_sample_weight"
        return FitArguments(
            data=(x, names["y"], names["sample_weight"]),
            validation_data=tuple(names[part] for part in parts) if "val_x" in names else None,
            batch_size=names["batch_size"],
            validation_batch_size=names["validation_batch_size"] or names["batch_size"],
            steps_per_epoch=_count(steps),
            validation_steps=_count(names["validation_steps"]),
            epochs=range(names["initial_epoch"], names["epochs"]),
            shuffle=bool(names["shuffle"]),
            class_weight=names["class_weight"] or None,
            loading=loading,
            at_data_end=at_end,
        )


class _StandIn:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    @contextlib.contextmanager
    def catch_stop_iteration(self) -> Iterator[None]:
        with contextlib.suppress(OutOfData):
            yield
        self._loop.finish()


class _EpochIterator(_StandIn):
    """Takes the place of Keras 3's `TFEpochIterator`."""

    num_batches = None
    reset = ignore

    def __iter__(self) -> Iterator[tuple[int, int, None]]:
        return ((batches[0], batches[-1], None) for batches in self._loop.executions())


class _DataHandler(_StandIn):
    """Takes the place of tf_keras's `DataHandler`."""

    inferred_steps, should_sync, step_increment = None, False, 0

    def __init__(self, loop: Loop, epochs: range) -> None:
        super().__init__(loop)
        self._initial_epoch, self._epochs = epochs.start, epochs.stop  # `fit` sets the first.

    def enumerate_epochs(self) -> Iterator[tuple[int, None]]:
        return ((epoch, None) for epoch in range(self._initial_epoch, self._epochs))

    def steps(self) -> Iterator[int]:
        for batches in self._loop.executions():
            self.step_increment = len(batches) - 1
            yield batches.start


def replace_next_call(model: CompiledModel, kind: str, function: Callable[[], Nest]) -> None:
    """Makes Keras call `function` once, in place of the model's train or test function.

    Call it in the last `on_{kind}_batch_begin`. `kind` is "train" or "test".
    """
    owner, name, patch = model, f"{kind}_function", contextlib.ExitStack()
    if kind == "test" and flavour_of(model) is Flavour.TF_KERAS:
        with _known_internals(model):
            owner, name = _variables_of("evaluate", model)["test_function_runner"], "_function"

    def once(_: object) -> Nest:
        patch.close()
        return function()

    patch.enter_context(patched(owner, **{name: once}))


def call_hooks_in_turn(callback_list: Any) -> None:
    """Stops Keras 3 from calling batch hooks on other threads, as it does for a bare callback."""
    if flavour_of(callback_list) is Flavour.KERAS_3:
        callback_list._async_train &= False  # `&=` raises if it is renamed.
        callback_list._async_test &= False


def step_of(model: CompiledModel, kind: str) -> Callable[[Nest], Nest]:
    """Returns an untraced copy of the model's stock train or test function, for one given batch."""
    name, is_keras_3 = f"{kind}_function", flavour_of(model) is Flavour.KERAS_3
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched(model, **{name: None}))
        if not is_keras_3:
            one_step = {"_steps_per_execution": None, "_autotune_steps_per_execution": False}
            stack.enter_context(patched(model, **one_step))
        function = getattr(model, f"make_{name}")() or getattr(model, name)
    on_iterator = getattr(function, "python_function", function)

    def step(batch: Nest) -> Nest:
        return on_iterator(iter([batch]))

    if on_iterator is function:  # It is eager, or Keras 3 has a `tf.function` inside it.
        return step
    traced = tf.function(functools.partial(step))  # See `graph_function` for the partial.
    if kind == "train":
        vars(model)["train_tf_function"] = traced  # TensorBoard draws its graph.
    return traced


def _variables_of(method: str, model: CompiledModel) -> Mapping[str, Any]:
    """Returns the local variables of the innermost running call of Keras's own `model.<method>`."""
    code = inspect.unwrap(getattr(cast(Flavour, flavour_of(model)).module.Model, method)).__code__
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is code and frame.f_locals["self"] is model:
            return frame.f_locals
    raise RuntimeError(
        f"`Resume` is not being called by Keras's own `{method}`, so it cannot keep the data's "
        "position. In a loop of your own, use an `orbitlite.CheckpointManager`."
    )


@contextlib.contextmanager
def _known_internals(model: CompiledModel) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError) as error:
        flavour = cast(Flavour, flavour_of(model))
        raise RuntimeError(
            f"`Resume` does not know how {flavour} {flavour.module.__version__} reads data "
            f"({type(error).__name__}: {error}). Use `orbitlite.fit(model_dir=...)`, or install a "
            "release that orbitlite supports: `pip check` names those that it does not."
        ) from error


def _replace(handler: object, stand_in: object) -> None:
    swap_class(handler, type(stand_in), vars(stand_in))


def _count(steps: int | None) -> int | None:
    return int(steps) if steps and steps > 0 else None


def _with_peeked_batch(adapter: Any) -> Iterator[Nest]:
    """Returns the generator of a tf_keras adapter, preceded by the batch that Keras took from it.

    Only the closures behind its `Dataset.from_generator` hold that batch.
    """

    def captured(function: Any, name: str) -> Any:
        return inspect.getclosurevars(function).nonlocals[name]

    dataset: tf.data.Dataset = adapter.get_dataset()
    while not hasattr(dataset, "_map_func"):
        dataset = dataset._input_dataset
    state = captured(captured(dataset._map_func._func, "finalize_fn"), "generator_state")
    return captured(captured(state._generator, "generator_fn"), "x")
