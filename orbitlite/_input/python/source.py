"""The source for batches that Python makes: any iterable, or an object that has indices."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Json, Model, Nest
from orbitlite._compat.seeds import global_seed
from orbitlite._input import conversion, pipelines, preprocessing, shards
from orbitlite._input.errors import InputMismatch, PositionLost
from orbitlite._input.host import global_generators
from orbitlite._input.python import own_rows, python_bookmarks, python_data
from orbitlite._input.python.indexed_reader import IndexedReader
from orbitlite._input.python.iterator_reader import IteratorReader
from orbitlite._input.python.python_dataset import dataset_from
from orbitlite._input.python.python_workers import agree
from orbitlite._input.python.reader import PassReader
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
        self._reader = reader = _reader_of(given, options)
        if global_seed() is None and (seed := global_generators.program_seed()) is not None:
            self.seed = seed
        elif options.context is not None and global_seed() is None:
            self.seed += options.context.input_pipeline_id  # Workers may each sample at random.
        # The first batches are read for the spec, before a manager can say that it will save.
        if options.is_saved is not False:
            reader.seed = self.seed
        is_bookmarked = not options.is_repeatable or python_data.is_iterator(self.data)
        self._will_be_saved = is_bookmarked and options.is_saved is True
        reader.is_saved = is_bookmarked and options.is_saved is not False
        self._raw_spec = given.element_spec  # Before any stage.
        # Workers that have a source each would not change their specs at the same step.
        is_shared = options.context is None or options.context.num_input_pipelines == 1
        self._may_relax = self._raw_spec is None and is_shared
        self._varying: list[list[int]] = []  # The varying axes that the spec allows for.
        self._workers, self._is_restoring = Workers(), False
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

    def check(self, position: InputPosition) -> None:
        super().check(position)
        python_bookmarks.validate(position["bookmark"])
        self._reader.check(position["bookmark"])

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        reader = self._reader
        if position is not None:
            reader.is_saved = True
            reader.seek(position["bookmark"])
            self._check_next_fits()
        reader.is_saved, self._is_restoring = self._will_be_saved, False
        self._error, self._ready = None, []
        return self._own_batches() if self.options.for_own_step else iter(self.dataset)

    def batches_before(self, position: InputPosition) -> int:
        return self._reader.count

    def position(self, progress: PassProgress) -> InputPosition:
        reader, unused = self._reader, progress.unused
        if unused is None:
            unused = max(reader.count - progress.batches, 0)
        return {"bookmark": reader.mark_next_pass() if progress.has_ended else reader.mark(unused)}

    def add_preprocessor(self, model: Model) -> None:
        self._reader.convert = functools.partial(self._reader.convert, raw_for=model)
        self._reader.is_preprocessed = True

    def keep_own_rows(self, shard: tf.distribute.InputContext) -> None:
        reader = self._reader
        if reader.is_preprocessed or not (self._may_relax and isinstance(reader, IndexedReader)):
            return
        if own_rows.is_possible(reader.data, reader.transform):
            reader.own_span = functools.partial(shards.own_span, shard=shard)
            vars(self).pop("dataset", None)

    def get_validation_state(self) -> Json:
        """Returns an iterator's position, or else the draws that may decide which rows it has."""
        if python_data.is_iterator(self.data):
            return self._reader.mark()
        return {"draws": self._reader.get_draws()}

    def set_validation_state(self, state: Json) -> None:
        """Undoes `get_validation_state`. Other data than the saved is read as it is."""
        if "pass" not in state:
            python_bookmarks.validate_draws(state["draws"])
            self._reader.set_draws(state["draws"])
        elif python_data.is_iterator(self.data):
            python_bookmarks.validate(state)
            with contextlib.suppress(InputMismatch):
                self._reader.check(state)
                self._reader.seek(state)

    def synchronize(self, workers: Workers) -> None:
        """Gives all workers the chief's seed and draws, or raises if their batches still differ."""
        if workers.count > 1:
            self.use_seed(workers.exchange(self.seed)[0])
            self._reader.is_shared = True
            agree(self._reader, workers)
            self._workers = workers
        self._infer_spec()

    def use_seed(self, seed: int) -> None:
        self.seed = seed
        self._reader.use_seed(seed)

    def notify(self, hook: str, epoch: int | None = None) -> None:
        if self._reader.notify(hook, epoch) and self._workers.count > 1:
            agree(self._reader, self._workers, compares_batches=False)

    def next_pass(self, progress: PassProgress) -> None:
        self._reader.next_pass()

    def rewind(self) -> None:
        if self._is_restoring:
            self._reader.restart()
        self._reader.rewind()
        self._is_restoring = False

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
        self._will_be_saved = self._reader.is_saved = True
        if self._reader.seed is None and not self._is_restoring:
            self._reader.use_seed(self.seed)

    def prepare_to_restore(self, position: InputPosition) -> None:
        self._is_restoring = True
        if position.get("kind", self.identity) == self.identity:
            python_bookmarks.validate(position["bookmark"])
            self._reader.expect(position["bookmark"])

    def expect_position_after(self, batches: int) -> None:
        reader = self._reader
        reader.keep_from(reader.count + batches - 1)
        if not (self._will_be_saved or reader.is_shared or self.options.is_repeatable):
            reader.seed = None  # Training has begun with no checkpoints, so no draw need repeat.

    def _own_batches(self) -> Iterator[Nest]:
        for batch in self._reader:
            self.expect_position_after(0)
            yield batch

    def _check_next_fits(self) -> None:
        """Raises `PositionLost` if a batch had to be cut, and the given spec fixes its length."""
        specs = (spec for spec in tf.nest.flatten(self._raw_spec) if hasattr(spec, "shape"))
        rows = next((spec.shape[0] for spec in specs if spec.shape.rank), None)
        if rows is not None and self._reader.has_cut_batches:
            cause = f"its `element_spec` has {rows} rows, which the rest of its pass does not fill"
            raise PositionLost(cause, "use the earlier batch size, or None for the first axis")

    def _infer_spec(self) -> None:
        if self._raw_spec is not None:
            return
        reader = self._reader
        batches = reader.peek()
        if isinstance(reader, IndexedReader) and (count := self.length):
            last = _SAMPLED - 1 if math.isinf(count) else int(count) - 1
            others = np.linspace(0, last, _SAMPLED, dtype=int).tolist()
            indices = dict.fromkeys([0, last, last // 2, *others])  # The ends differ most often.
            batches = map(reader.batch_at, indices)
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
        self._raw_spec = spec

    @functools.cached_property
    def dataset(self) -> tf.data.Dataset:
        """The remaining batches of the current pass. Use only one of its iterators at a time."""
        self._infer_spec()
        batches = self._staged(dataset_from(self._fetch, self._read_spec()))
        with tf.device("CPU:0"):
            return batches.with_options(pipelines.on_demand())

    def _read_spec(self) -> Nest:
        """Returns the spec of what the reader gives."""
        if getattr(self._reader, "own_span", None) is None:
            return self._raw_spec
        return shards.OwnRows(tf.TensorSpec([None, 0], tf.bool), self._raw_spec)

    def _fetch(self) -> list[np.ndarray] | None:
        """Returns the next batch's arrays, or None at the end, on a new shape or on an error.

        The error is kept for `raise_deferred`, so that steps stay whole and it keeps its type.
        """
        reader, spec = self._reader, self._raw_spec
        try:
            # All batches of a step are checked before it takes the first.
            step = [] if self._ready else [*itertools.islice(reader.peek(), self.batches_per_step)]
            if self._may_relax and self._varying == reader.varying:
                for own in map(shards.unwrapped, step):
                    reader.varying = reader.varying + conversion.varying_axes(own, spec)
            if self._varying != reader.varying:
                return None
            self._ready += [conversion.components(batch, self._read_spec()) for batch in step]
            next(reader)
            return self._ready.pop(0)
        except StopIteration:
            return None
        except Exception as error:
            self._error = error
            return None


def _reader_of(given: Batches, options: ReadOptions) -> PassReader:
    data, transform = given.source, given.transform
    reader: PassReader
    if python_data.is_indexed(data):
        reader = IndexedReader(data, transform, options.shuffle_seed, options.loading)
    else:
        reader = IteratorReader(data, transform)
    reader.convert = functools.partial(_converted, given, options)
    return reader


def _converted(given: Batches, options: ReadOptions, batch: Any, raw_for: Any = None) -> Nest:
    """Returns `batch` transformed, preprocessed by the model `raw_for` if given, and as arrays."""
    batch = given.transform(batch) if given.transform else batch
    if options.for_own_step:
        return batch
    has_columns = python_data.is_from(given.source, "datasets")
    if raw_for is not None:
        batch = preprocessing.in_python(raw_for, conversion.from_batch(batch, None, has_columns))
    return conversion.from_batch(batch, options.floatx, has_columns)
