"""Makes a pipeline whose draws are seeded into the dataset of a pass that can be resumed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._graph import copying, graphs
from orbitlite._input import iterators
from orbitlite._input.tfdata import draws, opaque, seeding, stages
from orbitlite._input.tfdata.digests import RunningDigest
from orbitlite._input.tfdata.stages import argument_of, kind_of

_NO_END = 2**62


class Passes:
    """The passes over `whole`, a seeded pipeline of a saved run.

    `localized` turns it into what this worker reads. If it `is_plain`, it gets no stage that would
    keep an earlier release's iterator from being restored. If it `counts_itself`, the state of its
    iterator tells how many batches were taken.
    """

    def __init__(
        self,
        whole: tf.data.Dataset,
        localized: Callable[[tf.data.Dataset], tf.data.Dataset],
        *,
        is_plain: bool,
        counts_itself: bool,
    ) -> None:
        self.whole, self._localized, self._is_plain = whole, localized, is_plain
        every = stages.walk(whole)
        self.outside_state = draws.outside_state(whole)
        self._digest = RunningDigest() if self.outside_state else None
        restores_wrongly = any(_may_run_dry(stage) or _skips_csv_header(stage) for stage in every)
        self.is_savable = not (self.outside_state or restores_wrongly)
        is_on_device = any(kind_of(stage) == "CopyToDevice" for stage in every)
        self._counts_itself = counts_itself and self.is_savable and not (is_plain or is_on_device)

    def dataset_of(self, part: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the dataset to read for `part`, which is `whole` or its rest."""
        dataset = self._localized(part)
        with stages.device_of(dataset):
            if self._digest:
                return self._digest.watching(dataset)
            if self._counts_itself:  # Nothing may read ahead of the stage that counts.
                options = tf.data.Options()
                options.experimental_optimization.inject_prefetch = False
                dataset = _prefetched(dataset).take(_NO_END).with_options(options)
            if dataset.options().experimental_symbolic_checkpoint and not self._is_plain:
                # Such a state replays its input on restore, which would advance the epochs.
                options = tf.data.Options()
                options.experimental_symbolic_checkpoint = False
                dataset = dataset.with_options(options)
        return dataset

    def digest_after(self, batches: int) -> int | None:
        """Returns a hash of the first `batches` batches of the latest iterator, if it keeps one."""
        return self._digest.after(batches) if self._digest else None

    def forget_digests(self) -> None:
        if self._digest:
            self._digest.clear()

    def lacks_cache_files(self) -> bool:
        """Whether a `cache(filename)` has written nothing yet, as on a new machine.

        A saved iterator goes on in those files. Without them, TensorFlow crashes as it restores it.
        """
        caches = (stage for stage in stages.walk(self.whole) if kind_of(stage) == "Cache")
        names = filter(None, (argument_of(cache, "filename").numpy() for cache in caches))
        exists = tf.io.gfile.exists  # The first part of an unfinished cache has the suffix `_0`.
        return not all(exists(name + b".index") or exists(name + b"_0.index") for name in names)

    def batches_in(self, state: tf.Tensor | None) -> int | None:
        """Returns how many batches the iterator had given whose `state` this is, if that tells."""
        if state is None or not self._counts_itself:
            return None
        return iterators.integers_in(state, "FiniteTake")["i"]


def in_fixed_order(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns `dataset` without any `deterministic=False`, under which no order is repeated."""

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if stages.arguments_of(stage).get("deterministic") != "false":
            return None
        return stages.remade(stage, inputs, deterministic=True, sloppy=False)

    dataset = stages.rebuild(dataset, edit)
    if dataset.options().deterministic is not False:
        return dataset
    options = tf.data.Options()
    options.deterministic = True
    return dataset.with_options(options)


def check_seeded(shared: Sequence[Any]) -> None:
    """Raises ValueError if one of the stages on whose order all workers rely is still unseeded."""
    if any(seeding.is_unseeded_dataset(op) for stage in shared for op in _ops_of(stage)):
        raise ValueError(
            "The dataset shuffles without a seed inside a function, so the workers would see some "
            "examples twice and others never. Give it a `seed`."
        )
    if any(map(opaque.is_unreadable, shared)):
        raise ValueError(
            "The dataset was made by a `tf.function` or holds other datasets, and cannot be "
            "serialized, as with over 2 GiB of data. So any shuffle in it cannot be given one "
            "order on all workers. Make it outside the `tf.function`, and mix datasets with "
            "`sample_from_datasets` or `choose_from_datasets`."
        )


def _ops_of(stage: Any) -> Iterator[tf.Operation]:
    return (op for each in stages.functions_of(stage).values() for op in graphs.ops_in(each.graph))


def _prefetched(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Adds the `prefetch` that TensorFlow would."""
    last, options = dataset, dataset.options()
    while kind_of(last) == "Options":
        (last,) = stages.inputs_of(last)
    is_off = False in (options.autotune.enabled, options.experimental_optimization.inject_prefetch)
    return dataset if is_off or kind_of(last) == "Prefetch" else dataset.prefetch(tf.data.AUTOTUNE)


def _skips_csv_header(stage: Any) -> bool:
    """Whether `stage` has a `CsvDataset(header=True)`, as `make_csv_dataset` does.

    A restored iterator reads the header again before it seeks, and so loses a buffer full of rows.
    """
    if kind_of(stage) == "Csv":
        return bool(argument_of(stage, "header"))
    readers = (op for op in _ops_of(stage) if "CSVDataset" in op.type)
    headers = (copying.by_argument(op, op.inputs)["header"][0] for op in readers)
    return any((value := tf.get_static_value(header)) is None or value for header in headers)


def _may_run_dry(stage: Any) -> bool:
    """Whether `stage` has a mixture such as `sample_from_datasets` that lasts until all inputs end.

    A restored iterator forgets which inputs had ended, and later waits for those for ever.
    """
    if kind_of(stage) == "DirectedInterleave":
        sizes = (source.cardinality() for source in argument_of(stage, "data_inputs"))
        stops_early = argument_of(stage, "stop_on_empty_dataset")
        return not stops_early and tf.data.INFINITE_CARDINALITY not in sizes
    mixtures = (op for op in _ops_of(stage) if op.type == "DirectedInterleaveDataset")
    return not all(op.get_attr("stop_on_empty_dataset") for op in mixtures)
