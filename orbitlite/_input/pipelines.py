"""Inspects `tf.data` pipelines, seeds their shuffles, and saves the epoch of each shuffle."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from orbitlite._base.seeds import Seed
from orbitlite._graph import graphs
from orbitlite._input import _private, iterators
from orbitlite._input._private import argument_of, undistributed

# The random ops of `tf.data`, with the place of the first of their two seeds among their inputs.
_SEED_INPUT = {"ShuffleDataset": 2, "ShuffleDatasetV3": 2, "RandomDataset": 0, "RandomDatasetV2": 0}
_COUNT_KEY = b"::Shuffle@@epoch_num_random_samples@@"
_DRAWS_PER_EPOCH = 2


def dataset_of(elements: Sequence[Any], spec: Any) -> tf.data.Dataset:
    """Returns a dataset of `elements`, which may differ in shape, with the element spec `spec`.

    `Dataset.from_generator` would do, but it makes glibc map and unmap every buffer of 128 KiB or
    more, in the whole process and for good. That slows a step on a CPU by up to a third.
    """

    def unboxed(box: tf.Tensor) -> Any:
        optional = tf.nest.pack_sequence_as(tf.OptionalSpec(spec), [box], expand_composites=True)
        return optional.get_value()

    with tf.device("CPU:0"):
        optionals = [tf.experimental.Optional.from_value(element) for element in elements]
        optionals.append(tf.experimental.Optional.empty(spec))  # There may be no other to stack.
        boxes = tf.stack(tf.nest.flatten(optionals, expand_composites=True))
    options = tf.data.Options()
    options.autotune.enabled = False  # Its thread can delay the freeing of an iterator.
    unbox = tf.autograph.experimental.do_not_convert(unboxed)
    dataset = tf.data.Dataset.from_tensor_slices(boxes).take(len(elements))
    return dataset.map(unbox).with_options(options)


def on_demand() -> tf.data.Options:
    """Returns options under which a pipeline is not rewritten, and nothing is read ahead."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_warm_start = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return options


def _stages(dataset: tf.data.Dataset, kind: Any = object) -> list[Any]:
    """Returns each dataset op in the pipeline that is a `kind`, once, in a stable order."""
    inputs = [*_private.inputs_of(dataset), *origins_of(dataset)]
    found = [dataset, *(stage for source in inputs for stage in _stages(source))]
    return list({id(stage): stage for stage in found if isinstance(stage, kind)}.values())


def _rebuilt_from(dataset: tf.data.Dataset, *origins: tf.data.Dataset) -> tf.data.Dataset:
    """Tags `dataset` with the `origins` it was rebuilt from, so their stages can still be found."""
    dataset.orbitlite_origins = origins
    return dataset


def origins_of(dataset: tf.data.Dataset) -> Sequence[tf.data.Dataset]:
    return getattr(dataset, "orbitlite_origins", ())


def local_dataset(distributed: Any) -> tf.data.Dataset:
    """Returns this worker's part of a distributed dataset. Each element is one replica's batch."""
    dataset, device = _private.worker_dataset(distributed)
    with tf.device(device):
        local = dataset.with_options(tf.data.Options())
    origin = undistributed(distributed)  # Sharding rebuilds a dataset from its graph.
    return _rebuilt_from(local, origin) if isinstance(origin, tf.data.Dataset) else local


def with_seed(dataset: tf.data.Dataset, seed: Seed) -> tf.data.Dataset:
    """Tags `dataset` with the `Seed` object that its shuffling uses, so checkpoints save it too."""
    dataset.orbitlite_seed = seed
    return dataset


def seeds_in(dataset: tf.data.Dataset) -> list[Seed]:
    """Returns the seeds that `with_seed` attached anywhere in the pipeline, in a stable order."""
    return [stage.orbitlite_seed for stage in _stages(dataset) if hasattr(stage, "orbitlite_seed")]


def functions_in(dataset: tf.data.Dataset) -> list[tuple[Any, tf.Graph]]:
    """Returns each function that a stage such as `map` was given, with its traced graph."""
    return [pair for stage in _stages(dataset) for pair in _private.functions_of(stage)]


def has_unseeded_stage(dataset: tf.data.Dataset) -> bool:
    """Whether the pipeline has an unseeded shuffle or random dataset, outside mapped functions."""
    stages = _stages(dataset, _private.SEEDED)
    return any(_are_zero([argument_of(s, "seed"), argument_of(s, "seed2")]) for s in stages)


def has_unseeded_function(dataset: tf.data.Dataset) -> bool:
    """Whether a function given to `interleave`, `map` or the like has an unseeded shuffle."""
    random = (op for op in _function_ops(dataset) if op.type in _SEED_INPUT)
    return any(_are_zero(op.inputs[_SEED_INPUT[op.type] :][:2]) for op in random)


def outside_state(dataset: tf.data.Dataset) -> str | None:
    """Names a part of the pipeline whose state no checkpoint can hold, or returns None."""
    for op in _function_ops(dataset):
        if "PyFunc" in op.type and op.op_def.is_stateful:
            return "a generator or another Python function"
        is_random = op.type.startswith(("Random", "TruncatedNormal", "Multinomial", "SampleDist"))
        if is_random and op.op_def.is_stateful and "Dataset" not in op.type:
            return f"a stateful random op ({op.type})"
    return None


def has_mixture_that_runs_dry(dataset: tf.data.Dataset) -> bool:
    """Whether a mixture such as `sample_from_datasets` continues until all its inputs end.

    A restored iterator forgets which inputs had ended, and later waits for those for ever.
    """
    for stage in _stages(dataset, _private.MIXTURE):
        sizes = (source.cardinality() for source in argument_of(stage, "data_inputs"))
        stops_early = argument_of(stage, "stop_on_empty_dataset")
        if not stops_early and tf.data.INFINITE_CARDINALITY not in sizes:
            return True
    mixtures = (op for op in _function_ops(dataset) if op.type == "DirectedInterleaveDataset")
    return not all(op.get_attr("stop_on_empty_dataset") for op in mixtures)


def seeded(dataset: tf.data.Dataset, seed: int) -> tf.data.Dataset:
    """Returns a copy of `dataset` in which each unseeded shuffle has a seed derived from `seed`."""
    graph = _graph_of(dataset)
    donors: list[Any] = []
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        inputs = _seed_inputs(node, nodes)
        if inputs and not any(tf.make_ndarray(const.attr["value"].tensor) for const in inputs[:2]):
            # A shuffle takes its seeds from a generator, which comes with a tiny one of our own.
            anew = any(node.attr[key].b for key in node.attr if key.endswith("_each_iteration"))
            donor = tf.data.Dataset.range(1).shuffle(1, seed + len(donors), anew)
            donors.append(donor)
            given = {const.name: const for const in _graph_of(donor).node}
            new = next(filter(None, (_seed_inputs(other, given) for other in given.values())))
            for const, replacement in zip(inputs, new, strict=False):
                const.attr["value"].CopyFrom(replacement.attr["value"])
    with tf.device("CPU:0"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    rebuilt = tf.data.experimental.from_variant(variant, dataset.element_spec)
    return _rebuilt_from(rebuilt, dataset, *donors)  # The graph only borrows their resources.


def _graph_of(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    text = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset),
        external_state_policy=1,  # Ignore it: the graph stays in this process.
        strip_device_assignment=True,
    )
    return tf.compat.v1.GraphDef.FromString(text.numpy())


def _seed_inputs(node: Any, nodes: dict[str, Any]) -> list[Any]:
    """Returns the NodeDefs that feed a random dataset op its seeds and seed generator, or []."""
    first = _SEED_INPUT.get(node.op, len(node.input))
    return [nodes[name] for name in node.input[first:]]


def _function_ops(dataset: tf.data.Dataset) -> Iterator[tf.Operation]:
    return (op for _, graph in functions_in(dataset) for op in graphs.ops_in(graph))


def _are_zero(seeds: Any) -> bool:
    return all(tf.get_static_value(seed) == 0 for seed in seeds)


class EpochCounts:
    """Reads and sets how far each shuffle of a dataset is in its sequence of epochs.

    An iterator's saved state holds this count only while the shuffle still has elements. Saved
    after a short last batch or between passes, it would resume with the second epoch's order. But
    all iterators of a shuffle share the count, so a spare one that never runs can read and set it.

    A shuffle that repeats for ever has elements until another stage, such as `take`, ends the pass.
    The counts of such shuffles come last, so that a shorter list can leave them out.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        endless = [s for s in _stages(dataset, _private.REPEAT) if argument_of(s, "count") < 0]
        never_empty = {id(_private.inputs_of(stage)[0]) for stage in endless}
        options = on_demand()
        options.experimental_symbolic_checkpoint = False
        shuffles = _stages(dataset, _private.SHUFFLES)
        stages = [stage for stage in shuffles if argument_of(stage, "reshuffle_each_iteration")]
        stages.sort(key=lambda stage: id(stage) in never_empty)
        self._may_run_dry = sum(id(stage) not in never_empty for stage in stages)
        self._is_endless = dataset.cardinality() == tf.data.INFINITE_CARDINALITY
        self._spares = [iter(stage.with_options(options)) for stage in stages]
        for spare in self._spares:
            _set_count(spare, _count(spare) - _DRAWS_PER_EPOCH)  # Making it began an epoch.

    def get(self, *, beside_iterator: bool = False) -> list[int]:
        """Returns each shuffle's epoch counter, which decides the order of its next epoch.

        `beside_iterator` omits the counters that a serialized iterator is sure to hold itself.
        """
        last = self._may_run_dry if beside_iterator and self._is_endless else None
        return [_count(spare) for spare in self._spares[:last]]

    def set(self, counts: list[int]) -> None:
        """Restores each shuffle's epoch counter, unless the number of shuffles has changed."""
        if len(counts) in (self._may_run_dry, len(self._spares)):
            for spare, count in zip(self._spares, counts, strict=False):
                _set_count(spare, count)


def _count(spare: tf.data.Iterator) -> int:
    with tf.device("CPU:0"):
        state = tf.raw_ops.SerializeIterator(resource_handle=iterators.handle_of(spare))
        for entry in state:  # There is one for each place in the buffer too.
            content = TensorProto.FromString(tf.io.serialize_tensor(entry).numpy()).tensor_content
            if _COUNT_KEY in content:
                break
        record = TensorProto().variant_val.add()
        record.ParseFromString(content[content.index(b"\n\x14tensorflow::Iterator") :])
        values = tf.raw_ops.UncompressElement(
            compressed=tf.io.parse_tensor(record.tensors[0].SerializeToString(), tf.variant),
            output_types=[tf.int64] * record.metadata.count(b"@@"),
            output_shapes=[[]] * record.metadata.count(b"@@"),
        )
    return int(values[0])


def _set_count(spare: tf.data.Iterator, count: int) -> None:
    """Sets a shuffle's epoch counter by restoring a made-up state into its unused iterator."""
    names = "num_random_samples seed seed2 end_of_input_sequence epoch num_elements slices_size"
    entries = {
        "Shuffle": {"epoch_num_random_samples": count, **dict.fromkeys(names.split(), 0)},
        "Shuffle:buffer": {"num_elements": 0},
    }
    entries["Shuffle"]["end_of_input_sequence"] = 1
    state = TensorProto(dtype=tf.variant.as_datatype_enum)
    state.tensor_shape.dim.add(size=len(entries))
    for prefix, values in entries.items():
        state.variant_val.add(
            type_name="tensorflow::Iterator",
            metadata="@@".join([f"Iterator::Root::{prefix}", *values]).encode(),
            tensors=[tf.make_tensor_proto(value, tf.int64) for value in values.values()],
        )
    with tf.device("CPU:0"):
        iterators.restore(spare, tf.io.parse_tensor(state.SerializeToString(), tf.variant))
