"""Makes the iterators that a user's own step reads, in such a way that they can be saved."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import tensorflow as tf
from absl import logging

from orbitlite._base.types import Json, Nest
from orbitlite._input import distributed_input, sources
from orbitlite._input.iterators import Bookmarks, IteratorState
from orbitlite._input.reader import Reader
from orbitlite._placement.replicas import outside_strategy


class _Track(Protocol):
    """One of the datasets. Its `kind` has all that a position in it depends on."""

    kind: str

    def open(self, bookmark: Json) -> object:
        """Returns an iterator at the bookmark, or with None that of the next pass."""

    def mark(self, is_open: bool) -> Json:
        """Returns the place of the latest iterator, or else that of the next pass."""


class OwnIterators:
    """The iterators of a `StandardTrainer`. Until they are to be saved, they are plain `iter`s.

    Attributes:
        is_open: Whether the latest iterators are still to be read.
        was_moved: Whether a position has been restored since they were made.
    """

    def __init__(self) -> None:
        self._is_saved = self._is_traced = False
        self._data: list[object] = []
        self._tracks: list[_Track] | None = None
        self._resume_at: list[Json] | None = None
        self.is_open = self.was_moved = False

    def use(self, data: Nest) -> None:
        """Has the next iterators start at the first batch of `data`."""
        self._take(data)
        self._resume_at, self.is_open = None, False

    def open(self, data: Nest) -> Nest:
        """Returns iterators nested as `data` is: at the restored position, or for a new pass."""
        self._take(data)
        self.is_open, self.was_moved = True, False
        if not self._is_saved:
            return tf.nest.map_structure(iter, data)
        tracks, saved, self._resume_at = self._made_tracks(), self._resume_at, None
        kinds = [track.kind for track in tracks]
        if saved is not None and (before := [entry["kind"] for entry in saved]) != kinds:
            message = "`train_dataset` was %s and is now %s, so it starts from its beginning."
            logging.warning(message, " and ".join(before), " and ".join(kinds))
            saved = None
        bookmarks = [entry["bookmark"] for entry in saved] if saved else [None] * len(tracks)
        iterators = [track.open(mark) for track, mark in zip(tracks, bookmarks, strict=True)]
        return tf.nest.pack_sequence_as(data, iterators)

    def prepare_to_save(self, data: Nest, *, is_traced: bool) -> None:
        """Has the next iterators keep their position, and warns of those that cannot."""
        if self.is_open and not self._is_saved:
            logging.warning(
                "Training began before there was a checkpoint manager, so no checkpoint has a "
                "position in this pass over `train_dataset`. To cure this, make the manager first."
            )
        self._is_saved, self._is_traced = True, is_traced
        self._take(data)
        if not self.is_open and data is not None:
            self._made_tracks()

    def get_state(self) -> list[Json] | None:
        """Returns the position of each iterator."""
        if self._resume_at is not None or self._tracks is None:
            return self._resume_at
        return [{"kind": t.kind, "bookmark": t.mark(self.is_open)} for t in self._tracks]

    def set_state(self, state: list[Json] | None) -> None:
        """Has the next iterators go on from there."""
        self._resume_at, self.is_open, self.was_moved = state, False, True

    def _take(self, data: Nest) -> None:
        leaves = tf.nest.flatten(data)
        if [*map(id, leaves)] != [*map(id, self._data)]:
            self._data, self._tracks = leaves, None

    def _made_tracks(self) -> list[_Track]:
        if self._tracks is None:
            self._tracks = [self._track_of(data) for data in self._data]
        return self._tracks

    def _track_of(self, data: Any) -> _Track:
        if isinstance(data, tf.data.Dataset):
            return _Pipeline(data)
        if isinstance(data, tf.data.Iterator):
            return _Given(data)
        if (local := distributed_input.local_dataset(data)) is not None:
            return _Distributed(data, local)
        if self._is_traced or sources.is_from(data, "tensorflow"):
            return _Unsaved(data)
        return _Python(data)


class _Pipeline:
    kind = "a dataset"

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._bookmarks = Bookmarks(dataset)
        self._bookmarks.prepare()
        self._taken: tf.Variable | None = None
        if not self._bookmarks.can_save:  # It will be read again, and only a count says how far.
            self._taken = outside_strategy(_new_count)
            self._bookmarks.dataset = _counted(dataset, self._taken)

    def open(self, bookmark: Json) -> object:
        if self._taken is not None:
            self._taken.assign(0)
        if bookmark is None:
            self._iterator = self._bookmarks.open()
            return self._iterator
        if bookmark["taken"] is None and bookmark["iterator"] is None:
            logging.warning("The checkpoint has no position in `train_dataset`, so it starts anew.")
        self._iterator = self._bookmarks.reopen(bookmark, bookmark["taken"] or 0)
        return self._iterator

    def mark(self, is_open: bool) -> Json:
        if not is_open:
            return {**self._bookmarks.mark_next_pass(), "taken": 0}
        taken = None if self._taken is None else int(self._taken.numpy())
        return {**self._bookmarks.mark(self._iterator), "taken": taken}


class _Distributed(_Pipeline):
    def __init__(self, distributed: object, local: tf.data.Dataset) -> None:
        super().__init__(local)
        self._distributed = distributed
        replicas, own = distributed_input.replica_counts(distributed)
        self.kind = f"a dataset for {own} of {replicas} replicas"

    def open(self, bookmark: Json) -> object:
        return distributed_input.dealt(self._distributed, super().open(bookmark))


class _Given:
    kind = "an iterator"

    def __init__(self, iterator: tf.data.Iterator) -> None:
        self._iterator = iterator
        self._state = IteratorState(iterator, "train_dataset")

    def open(self, bookmark: Json) -> object:
        if bookmark is not None:
            self._state.set_state(bookmark["iterator"])
        return self._iterator

    def mark(self, is_open: bool) -> Json:
        return {"iterator": self._state.get_state()}


class _Python:
    kind = "a Python source"

    def __init__(self, source: object) -> None:
        self._reader = Reader(source)
        self._reader.prepare()
        self._has_begun = False

    def open(self, bookmark: Mapping[str, Json] | None) -> object:
        if bookmark is not None:
            self._reader.seek(bookmark)
        elif self._has_begun:
            self._reader.next_pass()
        self._has_begun = True
        return self._batches()

    def mark(self, is_open: bool) -> Json:
        is_over = self._has_begun and not is_open
        return self._reader.mark_next_pass() if is_over else self._reader.mark()

    def _batches(self) -> Iterator[Nest]:
        for batch in self._reader:
            self._reader.keep_from(self._reader.count - 1)
            yield batch


class _Unsaved:
    def __init__(self, data: Iterable[object]) -> None:
        self._data = data
        self.kind = f"a {type(data).__name__}"
        logging.warning(
            "`train_dataset` has %s, whose position cannot be saved, so a resumed run takes it "
            "from its start. To cure this, pass a dataset, distributed or not, and no iterator of "
            "it. On TPUs and parameter servers, use `orbitlite.Trainer`.",
            self.kind,
        )

    def open(self, bookmark: Json) -> object:
        return iter(self._data)

    def mark(self, is_open: bool) -> Json:
        return None


def _new_count() -> tf.Variable:
    with tf.device("CPU:0"):
        return tf.Variable(0, dtype=tf.int64, trainable=False, name="batches_taken")


def _counted(dataset: tf.data.Dataset, count: tf.Variable) -> tf.data.Dataset:
    """Returns the dataset with a last stage that adds each element to `count` as it is taken."""

    @tf.autograph.experimental.do_not_convert
    def add(*parts: Nest) -> Nest:
        count.assign_add(1)
        return tf.nest.pack_sequence_as(dataset.element_spec, tf.nest.flatten(parts))

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return dataset.map(add).with_options(options)
