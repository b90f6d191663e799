"""The contract of an input source: what its batches look like, how to read them, where it is."""

# ruff: noqa: B027 (the optional hooks are empty on purpose)

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import tensorflow as tf

from orbitlite._base.types import Json, Nest
from orbitlite._input.indexed import LoaderOptions
from orbitlite._placement.workers import Workers

# A transformation of a dataset that gives one batch for each batch that it takes.
Stage: TypeAlias = Callable[[tf.data.Dataset], tf.data.Dataset]
# What `Source.position` returns, and a checkpoint stores.
InputPosition: TypeAlias = Mapping[str, Json]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How data is to be read. A source ignores the options that do not apply to its kind.

    Attributes:
        context: If a dataset function made the data for one worker, the context of that call.
        is_repeatable: Whether every job must get the same order, so that no seed may be drawn.
        for_own_step: Whether the user's step reads the iterator, and not a `Feed`.
        is_eager: Whether such a step runs eagerly, and so can read a Python iterator.
        floatx: The dtype for all floats of batches that Python makes. None keeps their dtypes.
        shuffle_seed: Shuffles the batches of data that has indices. None keeps their order.
        loading: How batches that have indices are loaded; by default, as the data asks.
    """

    context: tf.distribute.InputContext | None = None
    is_repeatable: bool = False
    for_own_step: bool = False
    is_eager: bool = False
    floatx: str | None = None
    shuffle_seed: int | None = None
    loading: LoaderOptions | None = None


class PassProgress(NamedTuple):
    """How much of the current pass over a source has been used.

    Attributes:
        iterator: The open iterator, if there is one.
        batches: The batches that completed steps have used, or None if nobody counts them.
        unused: The further batches taken from the iterator, or None if an error left that unknown.
        has_ended: Whether the pass is over.
    """

    iterator: Any = None
    batches: Any = 0
    unused: int | None = 0
    has_ended: bool = False


class BatchTransform(Protocol):
    """A function of a batch, in the two forms in which a source can apply it."""

    def in_python(self, batch: Nest) -> Nest:
        """Transforms one batch of NumPy arrays."""

    def stage_for(self, dataset: tf.data.Dataset, *, may_sample: bool) -> Stage:
        """Returns the stage for datasets like `dataset`, which it reads only if `may_sample`."""


class Source(abc.ABC):
    """Input that is read in passes, and can be reopened at a position that a checkpoint stored.

    A kind of input defines `accepts`, `spec`, `length`, `identity`, `open` and `position`, and is
    listed in `kinds.KINDS`. The other methods are optional hooks. If batches can be computed from
    a position, derive from `SeekableSource`, which needs less.

    Attributes:
        data: The user's object.
        options: How to read it.
        is_global: Whether batches are global, so that each replica takes some of their rows.
            Otherwise each batch is for one replica, and each worker reads only its share.
        batches_per_step: How many batches one step reads. The `Feed` sets it.
        max_rows: The length of the longest batch, if that is known without reading.
        has_full_batches: Whether all batches are known to have `max_rows` rows.
        needs_count: Whether `position` needs `PassProgress.batches`.
        may_fail_in_graph: Whether reading a batch may raise inside a running graph.
        defers_errors: Whether an error only ends the iterator, for `raise_deferred` to raise.
    """

    batches_per_step = 1
    max_rows: int | None = None
    has_full_batches = False
    needs_count = True
    may_fail_in_graph = True
    defers_errors = False

    def __init__(self, data: Any, options: ReadOptions) -> None:
        self.data = data
        self.options = options
        self.is_global = options.context is None
        self._stages: list[Stage] = []

    @classmethod
    @abc.abstractmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        """Whether this class reads `data`."""

    @property
    @abc.abstractmethod
    def spec(self) -> Nest:
        """The element spec of a batch, after all stages."""

    @property
    def length(self) -> int | float | None:
        """The number of batches in a pass: `math.inf` if it has no end, and None if unknown."""
        return None

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """A phrase that names all that a position depends on. Checkpoints store and compare it."""

    @abc.abstractmethod
    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        """Returns an iterator over the rest of a pass.

        Args:
            position: Where to resume, or None to read the current pass.
            shard: Which worker is reading. A source of global batches ignores it.
        """

    @abc.abstractmethod
    def position(self, progress: PassProgress) -> InputPosition:
        """Returns the position after the used batches; once a pass has ended, that of the next."""

    # Setting up.

    def add_stage(self, stage: Stage) -> None:
        """Passes all batches through `stage`. Call this before `spec` or `open`."""
        self._stages.append(stage)

    def add_transform(self, transform: BatchTransform) -> None:
        """Applies `transform` to all batches, in the form that suits this kind of source."""
        raise NotImplementedError(f"{self.identity} cannot be preprocessed.")

    def synchronize(self, workers: Workers) -> None:
        """Makes all workers read the same batches, or says why they do not. A collective."""

    # Reading.

    def next_pass(self, progress: PassProgress) -> None:
        """Makes the pass after the one that has ended the current pass."""

    def rewind(self) -> None:
        """Goes back to the start of the current pass."""

    def relax_spec(self) -> bool:
        """Returns whether the iterator ended early at a batch that needs a more general `spec`.

        `spec` is then the new one, and `open(None, shard)` continues with that batch.
        """
        return False

    def raise_deferred(self) -> None:
        """Raises the error that ended the iterator, if there was one."""

    # Checkpoints.

    def prepare_to_save(self) -> None:
        """Starts to track the position, and warns of what a resumed run will not repeat."""

    def expect_position_after(self, batches: int) -> None:
        """Announces that `position` is next needed after that many more batches are read."""

    def prepare_to_restore(self, position: InputPosition) -> None:
        """Takes what is needed at once, such as a seed, from a position of any identity."""

    def _staged(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        with tf.device("CPU:0"):
            return functools.reduce(lambda staged, stage: stage(staged), self._stages, dataset)

    def _identity_of(self, noun: str) -> str:
        """Returns `noun`, qualified by how the batches are divided among replicas."""
        if (context := self.options.context) is None:
            return noun if self.options.for_own_step else f"{noun} of global batches"
        workers, replicas = context.num_input_pipelines, context.num_replicas_in_sync
        return f"{noun} function for {replicas} replicas on {workers} workers"


class SeekableSource(Source):
    """A source whose batches are a pure function of a position.

    A subclass defines `accepts`, `identity`, `length` and `dataset`. The default position has the
    number of the `"pass"`, and the `"batches"` that were used of it.
    """

    first_position: ClassVar[InputPosition] = {"pass": 0, "batches": 0}
    _cached: tf.data.Dataset | None

    def __init__(self, data: Any, options: ReadOptions) -> None:
        super().__init__(data, options)
        self._move_to(self.first_position)

    @abc.abstractmethod
    def dataset(self, start: InputPosition, shard: tf.distribute.InputContext) -> tf.data.Dataset:
        """Returns the batches from `start` to the end of that pass. See `open` for `shard`."""

    @functools.cached_property
    def spec(self) -> Nest:
        return self._staged_dataset(tf.distribute.InputContext()).element_spec

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        if position is not None:
            self._move_to(position)
        return iter(self._staged_dataset(shard))

    def position(self, progress: PassProgress) -> InputPosition:
        if progress.has_ended:
            return {"pass": self._start["pass"] + 1, "batches": 0}
        return {"pass": self._start["pass"], "batches": progress.batches}

    def add_stage(self, stage: Stage) -> None:
        super().add_stage(stage)
        self._cached = None

    def add_transform(self, transform: BatchTransform) -> None:
        dataset = self._staged_dataset(tf.distribute.InputContext())
        self.add_stage(transform.stage_for(dataset, may_sample=True))

    def next_pass(self, progress: PassProgress) -> None:
        self._move_to(self.position(progress))

    def prepare_to_restore(self, position: InputPosition) -> None:
        self._move_to(self.first_position)

    def _move_to(self, start: InputPosition) -> None:
        self._start = start
        self._cached = None

    def _staged_dataset(self, shard: tf.distribute.InputContext) -> tf.data.Dataset:
        """Caches the dataset, since every evaluation opens the same one and stages cost a trace."""
        if self._cached is None or not self.is_global:
            self._cached = self._staged(self.dataset(self._start, shard))
        return self._cached
