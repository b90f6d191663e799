"""The sources for iterators that a user's program made itself, and for input with no position."""

import weakref
from collections.abc import Iterator
from typing import Any, Literal

import tensorflow as tf

from orbitlite._input import _private, iterators, pipelines
from orbitlite._input.errors import PositionLost
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, Source
from orbitlite._input.tfdata.epochs import EpochCounts
from orbitlite._input.tfdata.source import DatasetSource
from orbitlite._input.user_step.own_reading import OwnReading

_OWN_STEP = ReadOptions(for_own_step=True)
_BEFORE_READING = "make the checkpoint manager before anything reads from the iterator"
_NO_END = 2**62


class IteratorSource(Source):
    """Saves the position of a `tf.data` iterator, and moves that very iterator on resume."""

    identity = "an iterator"
    needs_count = False

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        return options.for_own_step and _private.dataset_behind(data) is not None

    @property
    def dataset(self) -> tf.data.Dataset:
        return _private.dataset_behind(self.data)

    def check(self, position: InputPosition) -> None:
        super().check(position)
        self._mover.check(position)

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        if position is not None:
            self._mover.move_to(position)
        return self.data

    def position(self, progress: PassProgress) -> InputPosition:
        return self._mover.position()

    def rewind(self) -> None:
        self._mover.rewind()

    def prepare_to_save(self) -> None:
        _ = self._mover

    def prepare_to_restore(self, position: InputPosition) -> None:
        self._mover.saved = position.get("dataset")

    @property
    def _mover(self) -> "_Mover":
        # One for each iterator, which may be both `train_dataset` and in a manager's `state`.
        if not hasattr(self.data, "orbitlite_mover"):
            self.data.orbitlite_mover = _Mover(self.data)
        return self.data.orbitlite_mover


class _Mover:
    """Saves and sets the position of one iterator, in one of four modes.

    - `direct`: its pipeline is seeded and savable, so its own serialized state is exact.
    - `relayed`: it is not, but nothing had been read. The iterator is made to pass on the batches
      of a `DatasetSource`, which seeds the pipeline. Functions that captured it follow.
    - `lost`: it is not, and had been read from.
    - `unchecked`: the run began in an earlier release, which saved the state and no more.

    Attributes:
        saved: The dataset's position in the latest checkpoint, for the seeds of a restart.
    """

    def __init__(self, iterator: tf.data.Iterator) -> None:
        self._iterator, self._handle = weakref.ref(iterator), iterators.handle_of(iterator)
        self._dataset = _private.dataset_behind(iterator)
        self._reading = OwnReading(source := DatasetSource(self._dataset, _OWN_STEP), is_saved=True)
        self._start = self._reading.position(is_open=False)
        self.saved: InputPosition | None = None
        self._mode: Literal["direct", "relayed", "lost", "unchecked"] = "lost"
        self._was_moved = False
        if source.is_savable_as_given:
            self._mode, self._counts = "direct", EpochCounts(self._dataset)
        elif _private.is_unread(iterator) and "CPU" in self._handle.device:
            self._relay(None)

    def position(self) -> InputPosition:
        position = {"mode": self._mode, "dataset": self._start, "bookmark": {"iterator": None}}
        if self._mode == "relayed":
            return position | {"dataset": self._reading.position(is_open=True)}
        if self._mode == "lost":
            return position
        try:
            while True:  # A thread that prefetches may begin an epoch meanwhile.
                counts, state = self._epoch_counts(), iterators.serialize(self._handle)
                if counts == self._epoch_counts():
                    return position | {"bookmark": {"iterator": state, "counts": counts}}
        except tf.errors.OpError:
            return position

    def check(self, position: InputPosition) -> None:
        if (mode := position["mode"]) == "unchecked":
            return
        self._reading.source.check(saved := position["dataset"])
        if mode == "lost":
            raise PositionLost(
                "it is an iterator of a pipeline that is unseeded or calls Python, and it was in "
                "use before there was a checkpoint manager",
                f"it is too late, but in the next run {_BEFORE_READING}",
            )
        sizes = (each["bookmark"]["batch_sizes"] for each in (saved, self._start))
        if mode == "direct" and next(sizes) != next(sizes):
            raise PositionLost(
                "it is an iterator, and its batch size has changed",
                "keep the batch size (a dataset, unlike its iterator, keeps its place at any size)",
            )

    def move_to(self, position: InputPosition) -> None:
        self._was_moved = True
        if (mode := position["mode"]) == "relayed":
            return self._relay(position["dataset"])
        if self._mode == "relayed":
            self._read_from(self._dataset)
        if mode == "unchecked" or self._mode != "direct":
            self._mode = "unchecked"
        if (state := position["bookmark"]["iterator"]) is None:
            if mode == "direct":
                raise PositionLost("TensorFlow could not save the state of its iterator")
            return
        try:
            iterators.restore(self._handle, state)
        except tf.errors.OpError as error:
            cause = f"its iterator is not of the pipeline that was saved ({iterators.gist(error)})"
            raise PositionLost(cause) from error
        if self._mode == "direct":
            self._counts.set(position["bookmark"]["counts"])

    def rewind(self) -> None:
        if self._mode == "relayed":
            self._reading.restart(self.saved)
            self._relay(None)
        elif self._was_moved:
            self._read_from(self._dataset)

    def _epoch_counts(self) -> list[int]:
        return self._counts.get(beside_iterator=True) if self._mode == "direct" else []

    def _relay(self, position: InputPosition | None) -> None:
        opened: Any = self._reading.open(position)
        plain = tf.autograph.experimental.do_not_convert
        with tf.device(self._handle.device):
            batches = tf.data.Dataset.range(_NO_END)
            batches = batches.map(plain(lambda _: opened.get_next_as_optional()))
            batches = batches.take_while(plain(lambda batch: batch.has_value()))
            batches = batches.map(plain(lambda batch: batch.get_value()))
            self._read_from(batches.with_options(pipelines.on_demand()))
        _private.checkpoint_as(self._iterator(), opened)  # TensorFlow cannot save these stages.
        self._mode = "relayed"

    def _read_from(self, dataset: tf.data.Dataset) -> None:
        self._kept = dataset  # An iterator needs its dataset's functions to stay alive.
        _private.checkpoint_as(self._iterator(), None)
        with tf.device(self._handle.device):
            variant = tf.data.experimental.to_variant(dataset)
            tf.raw_ops.MakeIterator(dataset=variant, iterator=self._handle)


class UnsavableSource(Source):
    """Stands for input whose position cannot be saved, so that a resume within a pass stops.

    That is a distributed iterator, a dataset for TPUs or parameter servers, or a Python iterator
    that only the user's code can read.
    """

    needs_count = False

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        return options.for_own_step

    @property
    def identity(self) -> str:
        return f"a {type(self.data).__name__}"

    def check(self, position: InputPosition) -> None:
        super().check(position)
        if position.get("is_begun"):
            raise PositionLost(
                f"it is {self.identity}, whose position cannot be saved",
                "it is too late, but in the next run give a `StandardTrainer` the dataset and not "
                "an iterator, and on TPUs and parameter servers use `orbitlite.Trainer`",
            )

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        return iter(self.data)

    def position(self, progress: PassProgress) -> InputPosition:
        is_one_pass = isinstance(self.data, Iterator)
        is_begun = progress.iterator is not None and (is_one_pass or not progress.has_ended)
        return {"bookmark": None, "is_begun": is_begun}
