"""The source for batches that Python makes: any iterable, or an object that has indices."""

import functools
import itertools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base.types import Model, Nest
from orbitlite._input import conversion, pipelines, preprocessing, python_data
from orbitlite._input.reader import PassReader, digest_of
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, Source
from orbitlite._placement.workers import Workers
from orbitlite.data._batches import Batches

_SAMPLED = 16
_MAX_BYTES_SAMPLED = 32 << 20


class PythonSource(Source):
    """Reads an iterable, a Keras `Sequence` or `orbitlite.data.Batches`, through a `PassReader`.

    Graphs read a dataset that never prefetches, so the reader counts only batches that steps took.
    (A graph loop overlaps reading with the previous step anyway.) A `StandardTrainer` gets the
    batches unconverted, from a Python iterator.
    """

    needs_count = may_fail_in_graph = False
    defers_errors = True

    def __init__(self, data: Any, options: ReadOptions) -> None:
        given = data if isinstance(data, Batches) else Batches(data)
        super().__init__(given.source, options)
        convert = functools.partial(_converted, given, options)
        self._reader = PassReader(self.data, convert, options.shuffle_seed, options.loading)
        self._raw_spec = given.element_spec  # Before any stage.
        # Workers that have a source each would not change their specs at the same step.
        is_shared = options.context is None or options.context.num_input_pipelines == 1
        self._may_relax = self._raw_spec is None and is_shared
        self._varying: list[list[int]] = []  # The varying axes that the spec allows for.
        self._first_digest: str | None = None
        self._error: Exception | None = None
        self._ready: list[list[np.ndarray]] = []  # The batches that the step has yet to take.

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        if options.for_own_step:
            return options.is_eager and not python_data.is_from(data, "tensorflow")
        return python_data.gives_batches(data)

    @property
    def length(self) -> int | float | None:
        return python_data.length_of(self.data)

    @property
    def identity(self) -> str:
        return self._identity_of("a Python source")

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        if position is not None:
            self._reader.seek(position["bookmark"])
        self._error, self._ready = None, []
        return self._own_batches() if self.options.for_own_step else iter(self.dataset)

    def position(self, progress: PassProgress) -> InputPosition:
        reader, unused = self._reader, progress.unused
        if unused is None:
            unused = max(reader.count - progress.batches, 0)
        return {"bookmark": reader.mark_next_pass() if progress.has_ended else reader.mark(unused)}

    def add_preprocessor(self, model: Model) -> None:
        self._reader.convert = functools.partial(self._reader.convert, raw_for=model)

    def synchronize(self, workers: Workers) -> None:
        """Warns unless all workers have the same first batch."""
        self._infer_spec()
        if len(set(workers.exchange(self._first_digest))) > 1:
            logging.warning(
                "The data's first batch differs among the workers, which each take their own rows "
                "of it. If that is from a shuffle, some examples will be seen twice and others "
                "never: give it a seed. To shard the data yourself, pass a function that makes it."
            )

    def next_pass(self, progress: PassProgress) -> None:
        self._reader.next_pass()

    def rewind(self) -> None:
        self._reader.rewind()

    def relax_spec(self) -> bool:
        if self._varying == self._reader.varying:
            return False
        self._varying = self._reader.varying
        self._raw_spec = conversion.relaxed(self._raw_spec, self._varying)
        del self.dataset
        return True

    def raise_deferred(self) -> None:
        if self._error is not None:
            raise self._error

    def prepare_to_save(self) -> None:
        self._reader.prepare()

    def expect_position_after(self, batches: int) -> None:
        self._reader.keep_from(self._reader.count + batches - 1)

    def _own_batches(self) -> Iterator[Nest]:
        for batch in self._reader:
            self.expect_position_after(0)
            yield batch

    def _infer_spec(self) -> None:
        if self._raw_spec is not None:
            return
        batches = self._reader.peek()
        if python_data.is_indexed(self.data) and (count := self.length):
            last = _SAMPLED - 1 if math.isinf(count) else int(count) - 1
            others = np.linspace(0, last, _SAMPLED, dtype=int).tolist()
            indices = dict.fromkeys([0, last, last // 2, *others])  # The ends differ most often.
            batches = (self._reader.convert(self.data[index]) for index in indices)
        sample, size = [], 0
        for batch in batches:
            sample.append(batch)
            size += sum(getattr(leaf, "nbytes", 0) for leaf in tf.nest.flatten(batch))
            if len(sample) == _SAMPLED or (size > _MAX_BYTES_SAMPLED and len(sample) >= 3):
                break
        if not sample:
            raise ValueError("The data has no batch. Check its length, and its batch size.")
        spec = conversion.spec_of(sample)
        scalars = [leaf.shape.rank == 0 for leaf in tf.nest.flatten(spec) if leaf is not None]
        if all(scalars) or (any(scalars) and python_data.is_from(self.data, "datasets", "grain")):
            raise ValueError(
                f"The data, a {type(self.data).__name__}, gives single examples: {spec}. Batch it "
                "first, with `.batch(32)` say."
            )
        self._raw_spec, self._first_digest = spec, digest_of(sample[0])

    @functools.cached_property
    def dataset(self) -> tf.data.Dataset:
        """The remaining batches of the current pass. Use only one of its iterators at a time.

        It avoids `Dataset.from_generator`, which slows all later steps: see `pipelines.dataset_of`.
        """
        self._infer_spec()
        spec, fetch = self._raw_spec, weakref.WeakMethod(self._fetch)
        parts = [part for part in tf.nest.flatten(spec, expand_composites=True) if part is not None]

        def next_arrays() -> list[np.ndarray]:  # TensorFlow keeps this function for good.
            method = fetch()
            arrays = method() if method else None
            blanks = (np.zeros(0, part.dtype.as_numpy_dtype) for part in parts)
            return [np.array(arrays is not None), *(blanks if arrays is None else arrays)]

        def read(_: tf.Tensor) -> tuple[tf.Tensor, ...]:
            return tuple(tf.numpy_function(next_arrays, [], [tf.bool, *(p.dtype for p in parts)]))

        def assemble(_: tf.Tensor, *tensors: tf.Tensor) -> Nest:
            shaped = map(tf.ensure_shape, tensors, (part.shape for part in parts))
            return tf.nest.map_structure(
                lambda part: None if part is None else next(shaped), spec, expand_composites=True
            )

        plain = tf.autograph.experimental.do_not_convert
        has_batch = plain(lambda flag, *_: tf.reshape(flag, []))
        with tf.device("CPU:0"):
            reads = tf.data.Dataset.from_tensors(0).repeat().map(plain(read))
            batches = reads.take_while(has_batch).map(plain(assemble))
            return self._staged(batches).with_options(pipelines.on_demand())

    def _fetch(self) -> list[np.ndarray] | None:
        """Returns the next batch's arrays, or None at the end, on a new shape or on an error.

        The error is kept for `raise_deferred`, so that steps stay whole and it keeps its type.
        """
        reader, spec = self._reader, self._raw_spec
        try:
            # All batches of a step are checked before it takes the first.
            step = [] if self._ready else [*itertools.islice(reader.peek(), self.batches_per_step)]
            if self._may_relax and self._varying == reader.varying:
                for batch in step:
                    reader.varying = reader.varying + conversion.varying_axes(batch, spec)
            if self._varying != reader.varying:
                return None
            self._ready += [conversion.components(batch, spec) for batch in step]
            next(reader)
            return self._ready.pop(0)
        except StopIteration:
            return None
        except Exception as error:
            self._error = error
            return None


def _converted(given: Batches, options: ReadOptions, batch: Any, raw_for: Any = None) -> Nest:
    """Returns `batch` transformed, preprocessed by the model `raw_for` if given, and as arrays."""
    batch = given.transform(batch) if given.transform else batch
    if options.for_own_step:
        return batch
    has_columns = python_data.is_from(given.source, "datasets")
    if raw_for is not None:
        batch = preprocessing.in_python(raw_for, conversion.from_batch(batch, None, has_columns))
    return conversion.from_batch(batch, options.floatx, has_columns)
