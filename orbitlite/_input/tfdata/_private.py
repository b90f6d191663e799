"""What rebuilding needs to know of the private classes behind `tf.data`'s transformations."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import structured_function
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.data.util import nest, random_seed, structure

from orbitlite._compat.patches import patched

# Stages that only present another dataset, by the attribute that holds it.
_FACADES = ("_impl", "_mapped_dataset", "_dataset")
_DETERMINISTIC = {"default": None, "true": True, "false": False}


class Function:
    """A function that a stage such as `map` has traced. Calling it calls that trace."""

    def __init__(self, wrapper: StructuredFunctionWrapper) -> None:
        self.wrapper, self.python = wrapper, wrapper._func
        self.concrete = wrapper.function  # Takes and returns flat tensors.
        self.graph = self.concrete.graph
        self.input_spec, self.output_spec = wrapper._input_structure, wrapper.output_structure

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *arguments: Any) -> Any:
        element = arguments if type(self.input_spec) is tuple else arguments[0]
        return self.through(lambda inputs: self.concrete(*inputs), element)

    def through(self, run: Callable[[list[tf.Tensor]], Any], element: Any) -> Any:
        """Returns the result for `element`, with `run` doing the trace's work on flat tensors."""
        results = run(structure.to_tensor_list(self.input_spec, element))
        return structure.from_compatible_tensor_list(self.output_spec, results)


def trace(function: Callable[..., Any], spec: Any) -> Function:
    """Traces `function` as `map` would for elements of `spec`."""
    return Function(StructuredFunctionWrapper(function, "Dataset.map()", input_structure=spec))


def kind_of(stage: Any) -> str:
    """Returns the short name of a stage's class, such as "Shuffle" or "ParallelMap"."""
    return type(stage).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


def argument_of(stage: Any, name: str) -> Any:
    return getattr(stage, f"_{name}")


def arguments_of(stage: Any) -> dict[str, Any]:
    """Returns all that `stage` holds, sorted by name. Most of it was given to its constructor."""
    return {name[1:]: value for name, value in sorted(vars(stage).items()) if name[0] == "_"}


def is_facade(stage: Any) -> bool:
    """Whether `stage` only presents its input, as `TFRecordDataset` does a `flat_map`."""
    return _behind(stage) is not None


def is_eager(stage: Any) -> bool:
    """Whether `stage` was made completely, and outside any graph."""
    variant = vars(stage).get("_variant_tensor_attr")
    return variant is not None and not tf.is_symbolic_tensor(variant)


def inputs_of(stage: Any) -> list[tf.data.Dataset]:
    """Returns the datasets that `stage` reads. A reader such as `TextLineDataset` has one too."""
    inner = _behind(stage)
    return list(stage._inputs()) if inner is None else [inner]


def declared_inputs_of(stage: Any) -> list[tf.data.Dataset]:
    """Returns the inputs that TensorFlow lists, which for some readers is none."""
    return stage._inputs()


def functions_of(stage: Any) -> dict[str, Function]:
    """Returns the traced functions of a stage, by the names of its constructor's arguments."""
    wrappers = {k: v for k, v in vars(stage).items() if isinstance(v, StructuredFunctionWrapper)}
    return {name[1:]: Function(wrapper) for name, wrapper in wrappers.items()}


def device_of(stage: Any) -> contextlib.AbstractContextManager[None]:
    return tf.device(stage._variant_tensor.device)


def construct(
    stage: Any, inputs: Sequence[tf.data.Dataset], changes: Mapping[str, Any]
) -> tf.data.Dataset:
    """Calls the constructor of `stage` as it was called, but with `inputs` and `changes`."""
    if _behind(stage) is not None:
        facade = object.__new__(type(stage))
        vars(facade).update(vars(stage), _variant_tensor_attr=inputs[0]._variant_tensor)
        vars(facade).update({name: inputs[0] for name in _FACADES if name in vars(stage)})
        return facade
    if not type(stage).__module__.startswith("tensorflow."):
        raise TypeError(
            f"The dataset has a stage of the class {type(stage).__name__}, which cannot be rebuilt "
            "to seed what comes before it. Give each shuffle and random op before it a `seed`."
        )
    held = {name[1:].removesuffix("_t"): value for name, value in vars(stage).items()}
    held |= functions_of(stage) | _irregular_arguments(stage, inputs) | dict(changes)
    names = inspect.signature(type(stage).__init__).parameters
    with _reusing_traces_and_seeds():
        return type(stage)(**{name: held[name] for name in names if name in held})


def use_seed_generator(shuffle: Any, handle: tf.Tensor) -> None:
    """Makes a new `shuffle` take each epoch's seeds from the resource `handle`."""
    shuffle._variant_tensor_attr = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=shuffle._input_dataset._variant_tensor,
        buffer_size=shuffle._buffer_size,
        seed=shuffle._seed,
        seed2=shuffle._seed2,
        seed_generator=handle,
        reshuffle_each_iteration=True,
        **shuffle._common_args,
    )


def _behind(stage: Any) -> tf.data.Dataset | None:
    inner = (vars(stage).get(name) for name in _FACADES)
    datasets = (each for each in inner if isinstance(each, tf.data.Dataset))
    is_known = type(stage).__module__.startswith("tensorflow.")
    return next(
        (d for d in datasets if is_known or d._variant_tensor is stage._variant_tensor), None
    )


def _irregular_arguments(stage: Any, inputs: Sequence[tf.data.Dataset]) -> dict[str, Any]:
    """Returns the constructor's arguments that `stage` does not hold as `_name`."""
    held, arguments = vars(stage), dict[str, Any](input_dataset=inputs[0] if inputs else None)
    if "_seed2" in held:
        arguments["seed"] = stage._seed, stage._seed2
    if "_deterministic" in held:
        arguments["deterministic"] = value = _DETERMINISTIC[stage._deterministic]
        arguments["sloppy"] = None if value is None else not value
    match kind_of(stage):
        case "Zip":
            arguments["datasets"] = nest.pack_sequence_as(stage._datasets, list(inputs))
        case "Concatenate":
            arguments["dataset_to_concatenate"] = inputs[1]
        case "DirectedInterleave":
            arguments |= {"selector_input": inputs[0], "data_inputs": inputs[1:]}
        case "Options":
            arguments["options"] = stage.options()
        case "Random":
            arguments["rerandomize_each_iteration"] = stage._rerandomize
        case "IgnoreErrors":
            arguments["log_warning"] = True  # The stage does not remember.
        case "CopyToDevice":
            arguments["source_device"] = stage._source_device_string
        case "Restructured":
            arguments["dataset"] = inputs[0]
        case "GroupByReducer":
            parts = (functions_of(stage)[f"{part}_func"] for part in ("init", "reduce", "finalize"))
            arguments["reducer"] = tf.data.experimental.Reducer(*parts)
        case "ParseExample":  # The stage holds them with the batch's dimension added.
            arguments["features"] = {k: _unbatched(v) for k, v in stage._features.items()}
    return arguments


def _unbatched(feature: Any) -> Any:
    is_sequence = isinstance(feature, tf.io.FixedLenSequenceFeature)
    return feature._replace(shape=feature.shape[1:]) if is_sequence else feature


@contextlib.contextmanager
def _reusing_traces_and_seeds() -> Iterator[None]:
    """Lets constructors take a `Function` without tracing it again, and a pair of seeds as it is.

    `get_seed` would mix the global seed into a seed. Other arguments, such as those of other
    threads, are treated as ever.
    """
    trace, get_seed = StructuredFunctionWrapper, random_seed.get_seed

    def traced(function: Any, *arguments: Any, **options: Any) -> StructuredFunctionWrapper:
        if isinstance(function, Function):
            spec = options.get("input_structure") or options["dataset"].element_spec
            if spec == function.input_spec:
                return function.wrapper
        return trace(function, *arguments, **options)

    def seeds(seed: Any) -> Any:
        is_pair = isinstance(seed, tuple)
        return tuple(tf.constant(int(s), tf.int64) for s in seed) if is_pair else get_seed(seed)

    with (
        patched(structured_function, StructuredFunctionWrapper=traced),
        patched(random_seed, get_seed=seeds),
    ):
        yield
