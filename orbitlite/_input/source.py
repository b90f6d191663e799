"""The contract of an input source: what its batches look like, how to read them, where it is."""

# ruff: noqa: B027 (the optional hooks are empty on purpose)

import abc
import contextlib
import functools
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import tensorflow as tf

from orbitlite._base import seeds
from orbitlite._base.types import Json, Model, Nest
from orbitlite._input.errors import DataChanged
from orbitlite._input.preprocessing import Stage, stage_for
from orbitlite._input.python.python_data import LoaderOptions
from orbitlite._placement.workers import Workers

InputPosition: TypeAlias = Mapping[str, Json]


class ReadOptions(NamedTuple):
    """How data is to be read. A source ignores the options that do not apply to its kind."""

    context: tf.distribute.InputContext | None = None  # Of the dataset function that made the data.
    seed: int | None = None  # For the draws that the data leaves unseeded; by default, drawn.
    is_repeatable: bool = False  # Every job must get the same order, so no seed may be drawn.
    is_saved: bool | None = None  # If True, `seed` is a resumed run's. None: not known yet.
    for_own_step: bool = False  # The user's step reads the iterator, and not a `Feed`.
    is_eager: bool = False  # That step runs eagerly, so it can read a Python iterator.
    floatx: str | None = None  # The dtype for all floats in batches that Python makes.
    shuffle_seed: int | None = None  # Shuffles the batches of data that has indices.
    loading: LoaderOptions | None = None  # For data that has indices; by default, as it asks.


class PassProgress(NamedTuple):
    """How much of the current pass over a source has been used."""

    iterator: Any = None  # The open iterator, if there is one.
    batches: Any = 0  # Used by completed steps. It may be None unless the source `needs_count`.
    unused: int | None = 0  # Further batches taken from the iterator. None after an error.
    has_ended: bool = False
    is_finished: bool = False  # Whether training has ended, though the pass may not have.


class Source(abc.ABC):
    """Input that is read in passes, and can be reopened at a position that a checkpoint stored.

    A kind of input sets `dataset`, defines `accepts`, `identity`, `open` and `position`, and is
    listed in `kinds.KINDS`. Everything else has a default. If its batches can be computed from a
    position, it derives from `SeekableSource`.

    A source never decides what to do about other data: it raises `DataChanged` or `PositionLost`
    for `resuming`. After either, `rewind` and `open(None)` must give the data from its beginning.
    """

    dataset: tf.data.Dataset  # The batches of the current pass, after all stages.
    batches_per_step = 1  # Its reader sets it.

    # What a kind of input may declare about its batches.
    max_rows: int | None = None  # The length of the longest batch, if known without reading.
    has_full_batches = False  # Whether all batches are known to have `max_rows` rows.
    has_worker_batches = False  # Whether local replicas split each batch, though it is not global.

    # And about reading them.
    needs_count = True  # Whether `position` needs the number of batches used.
    may_sample = True  # Whether reading from `dataset` leaves the order of later passes alone.
    may_fail_in_graph = True  # Whether reading a batch may raise inside a running graph.
    defers_errors = False  # Whether an error only ends the iterator, until `raise_deferred`.
    repeats_by_passes = False  # Whether it is endless, but all workers begin each pass together.

    def __init__(self, data: Any, options: ReadOptions) -> None:
        self.data, self.options = data, options
        # Replicas split a global batch. Else each takes whole batches of its worker's share.
        self.is_global = options.context is None
        self._stages: list[Stage] = []
        default = seeds.repeatable_seed if options.is_repeatable else seeds.default_seed
        # Decides every draw that the data leaves unseeded. A position holds it, and restores it.
        self.seed = default() if options.seed is None else options.seed

    # What the data is.

    @classmethod
    @abc.abstractmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        """Whether this class can read `data`, the user's input object."""

    @property
    def spec(self) -> Nest:
        return self.dataset.element_spec

    @property
    def length(self) -> int | float | None:
        """The number of batches in a pass: `math.inf` if it has no end, and None if unknown."""
        return None

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """The kind of input, as a phrase like "an ArraySource of 9 examples". See also `check`."""

    # Setting it up, before `open`.

    def add_stage(self, stage: Stage) -> None:
        """Applies `stage`, a dataset-to-dataset function, to every pass."""
        dataset = self.dataset
        self._stages.append(stage)
        with tf.device("CPU:0"):
            self.dataset = stage(dataset)

    def add_preprocessor(self, model: Model) -> None:
        """Passes all batches through the preprocessor of `model`, a keras-hub task."""
        self.add_stage(stage_for(model, self.dataset, may_sample=self.may_sample))

    def use_seed(self, seed: int) -> None:
        """Makes every pass over validation data draw alike, and by `seed`."""
        self.seed = seed

    def synchronize(self, workers: Workers) -> None:
        """Makes all workers read the same batches, or else raises. All must call it."""

    def synchronize_shares(self, workers: Workers) -> None:
        """Like `synchronize`, for a dataset function: the workers' shares must not overlap."""

    def read_own_share(self, shard: tf.distribute.InputContext) -> None:
        """Offers a source of global batches to read only a share of the data, in its own order.

        A source that accepts clears `is_global`. It is not asked if the order matters.
        """

    def keep_own_rows(self, shard: tf.distribute.InputContext) -> None:
        """Offers a source of global batches to read only the rows that the worker `shard` needs.

        A source that accepts gives `shards.OwnRows` from then on. It must decline if a stage or a
        transform looks across the rows of a batch. It is asked after `add_stage`.
        """

    # Reading it.

    @abc.abstractmethod
    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        """Returns an iterator from `position` (None: the current pass's start) to the pass's end.

        `shard` says which worker is reading. A source of global batches ignores it.
        """

    def next_pass(self, progress: PassProgress) -> None:
        """Prepares for `open` to start the next pass over the data, after the current one ended."""

    def rewind(self) -> None:
        """Goes back to the start of the current pass."""

    def notify(self, hook: str, epoch: int | None = None) -> None:
        """Calls the data's `on_epoch_begin` or `on_epoch_end`, if it has that method.

        Training gives its `epoch`, since it repeats the calls of earlier epochs after a restart.
        """

    def relax_spec(self) -> bool:
        """Widens `spec` if a batch's shape did not fit, and returns True: call `open` again."""
        return False

    def explaining_errors(self, batches: int) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which to read on after `batches`, whose errors name the example."""
        return contextlib.nullcontext()

    def raise_deferred(self) -> None:
        """Raises the input error, if any, that was held back so that no step is half done."""

    # Saving the position.

    def prepare_to_save(self) -> None:
        """Tells the source that `position` will be called. Other runs pay nothing for it."""

    def expect_position_after(self, batches: int) -> None:
        """Hints that `position` will next be called after `batches` more batches are read."""

    @abc.abstractmethod
    def position(self, progress: PassProgress) -> InputPosition:
        """Returns the position after the used batches, or the next pass's start if this ended."""

    # Resuming: these come before and after `open(position)`.

    def prepare_to_restore(self, position: InputPosition) -> None:
        """Restores state such as a seed before `open`, even if the saved `identity` differs."""

    def check(self, position: InputPosition) -> None:
        """Raises `DataChanged` or `PositionLost` unless `open` can continue from `position`.

        `position` may be of any kind of source: its `"kind"` is that source's `identity`. This
        reads little or no data, so `open` may still raise either error. It changes nothing, and
        needs no `prepare_to_restore`: a position of long ago may be checked, with None for tensors.
        """
        if position["kind"] != self.identity:
            raise DataChanged(f"it was {position['kind']} and is now {self.identity}")

    def batches_before(self, position: InputPosition) -> int:
        """Returns how many batches of the pass count as used, once `open(position)` has returned.

        After a change of batch size, that is `length` less the batches left. If the length is not
        known, it is the examples used over the new batch size. `PassProgress.batches` counts on
        from this number.
        """
        return position["batches"]

    # For subclasses.

    def _staged(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        with tf.device("CPU:0"):
            return functools.reduce(lambda staged, stage: stage(staged), self._stages, dataset)

    def _identity_of(self, noun: str) -> str:
        if (context := self.options.context) is None:
            return noun if self.options.for_own_step else f"{noun} of global batches"
        workers, replicas = context.num_input_pipelines, context.num_replicas_in_sync
        return f"{noun} function for {replicas} replicas on {workers} workers"


class SeekableSource(Source):
    """A source whose batches are a pure function of a position.

    A subclass defines `accepts`, `identity`, `length` and `batches_from`. The default position has
    the number of the `"pass"`, and the `"batches"` that were used of it.
    """

    first_position: ClassVar[InputPosition] = {"pass": 0, "batches": 0}

    def __init__(self, data: Any, options: ReadOptions) -> None:
        super().__init__(data, options)
        self._start, self._shard = self.first_position, tf.distribute.InputContext()

    @abc.abstractmethod
    def batches_from(self, start: InputPosition, shard: tf.distribute.InputContext) -> Any:
        """Returns a dataset from position `start` to the pass's end. `shard` names the worker."""

    @functools.cached_property
    def dataset(self) -> tf.data.Dataset:
        return self._staged(self.batches_from(self._start, self._shard))

    def batch_numbers(self) -> range:
        """Numbers the batches of `dataset`. No two batches of a run may get the same number."""
        return range((self._start["pass"] << 40) + self._start["batches"], 2**62)

    def add_preprocessor(self, model: Model) -> None:
        source = weakref.proxy(self)  # It holds the stage.

        def numbering() -> tuple[int, range]:
            worker = 0 if source.is_global else source.options.context.input_pipeline_id
            return source.seed + worker * seeds.SEED_LIMIT, source.batch_numbers()

        may_sample = self.may_sample
        self.add_stage(stage_for(model, self.dataset, may_sample=may_sample, numbering=numbering))

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        self._shard = shard
        if position is not None or not self.is_global:
            self._move_to(position or self._start)
        return iter(self.dataset)

    def position(self, progress: PassProgress) -> InputPosition:
        if progress.has_ended:
            return {"pass": self._start["pass"] + 1, "batches": 0}
        return {"pass": self._start["pass"], "batches": progress.batches}

    def next_pass(self, progress: PassProgress) -> None:
        self._move_to(self.position(progress))

    def prepare_to_restore(self, position: InputPosition) -> None:
        self._move_to(self.first_position)

    def _move_to(self, start: InputPosition) -> None:
        self._start = start
        vars(self).pop("dataset", None)
