"""Reads Python data pass by pass, and seeks to a saved position in it."""

import collections
import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base import signal_count
from orbitlite._base.types import Json, Nest
from orbitlite._input import python_data
from orbitlite._input.python_data import IndexedIterator, LoaderOptions, StateMethods

_REREADS = (
    "The training data's position cannot be saved: %s. On resume its pass is read again, up to "
    "where it was. That takes time, and is exact only if it gives the same batches each time. To "
    "cure this, give it `state_dict` and `load_state_dict`."
)
_REFUSES = "The training data refuses the saved position (%s: %.300s), so its pass is read again."
_DIFFERS = (
    "The training data gives other batches than in the run that was saved, so this run will not "
    "repeat an unbroken one. It goes on after batch %d of its pass. If the data has not changed, "
    "give each of its shuffles and random transformations a seed."
)


class _Read(NamedTuple):
    batch: Nest
    place: Json  # The data's own state just before this batch, or None.


class PassReader(Iterator[Nest]):
    """An iterator over the current pass of Python data, whose position can be bookmarked.

    A bookmark has the data's own state from before the last batch that was used, and a digest of
    that batch. Reading the batch again shows whether the state was complete. It often is not: a
    Hugging Face stream's state omits the shuffle buffer. After an error in the middle of a loop, a
    bookmark is that of an earlier batch, and says how many batches `further` to read.

    The data is an iterable, an object that gives batches by index, or a function for each pass.
    `seed` and `loading` apply to indexed data, and `convert` to each batch.
    """

    passes: int  # The number of passes before the current one.
    count: int  # The batches of this pass that `next` has returned.
    _kept: dict[int, _Read]  # By index, those that a bookmark may need.
    _first: str | None  # The digest of the pass's first batch.

    def __init__(
        self,
        source: Any,
        convert: Callable[..., Nest] = lambda x: x,
        seed: int | None = None,
        loading: LoaderOptions | None = None,
    ) -> None:
        self._source, self.convert, self._seed, self._loading = source, convert, seed, loading
        self._is_indexed = python_data.is_indexed(source)
        self.varying: list[list[int]] = []  # Each `[array, axis]` that varies, unlike its spec.
        self._own_state = None if self._is_indexed else StateMethods.of(source)
        # Hugging Face's only says where the latest iterator is, and each new one starts afresh.
        self._is_stream = python_data.is_from(source, "datasets") and self._own_state is not None
        self._unsavable: str | None = None  # Why the state cannot be saved.
        self._peeked: list[_Read] = []
        self._begin(0)

    def __next__(self) -> Nest:
        read = self._peeked.pop(0) if self._peeked else self._read()
        if self.count == 0:
            self._first = self._digest(read.batch)
        if self.count >= self._keep_from:
            self._kept[self.count] = read
        self.count += 1
        return read.batch

    def peek(self) -> Iterator[Nest]:
        with contextlib.suppress(StopIteration):
            for index in itertools.count():
                if index == len(self._peeked):
                    self._peeked.append(self._read())
                yield self._peeked[index].batch

    def keep_from(self, index: int) -> None:
        """Pauses recording the data's state until batch `index`, when a checkpoint is next due.

        The latest recorded state is kept, in case an error forces an earlier checkpoint.
        """
        self._keep_from = index
        oldest = max((i for i in self._kept if i <= min(index, self.count - 1)), default=0)
        self._kept = {i: read for i, read in self._kept.items() if i >= oldest}

    def rewind(self) -> None:
        """Restarts the current pass. A one-shot iterator cannot, and continues where it is."""
        is_used_up = self._has_ended and not self._peeked
        if self.count and (is_used_up or not python_data.is_iterator(self._source)):
            self._begin(self.passes, self._start)

    def next_pass(self) -> None:
        self._begin(self.passes + 1)

    # For checkpoints.

    def prepare(self) -> None:
        """Warns, ahead of saving, if the data has no state to save, so a resume must reread it."""
        if not (self._own_state or self._is_indexed or StateMethods.of(self._opened())):
            self._unsavable = f"a {type(self._source).__name__} has none"
        if self._unsavable:
            logging.warning(_REREADS, self._unsavable)

    def mark(self, unused: int = 0) -> dict[str, Json]:
        """Returns the position as JSON for `seek`, as if the last `unused` batches were unread."""
        count = self.count - unused
        if self._has_ended and not (unused or self._peeked):
            return {**self.mark_next_pass(), "ended_after": count}
        bookmark = {"pass": self.passes, "start": self._start, "count": count, "first": self._first}
        bookmark["varying"] = self.varying
        usable = (i for i, read in self._kept.items() if read.place or i == count - 1)
        if (index := max((i for i in usable if i < count), default=None)) is None:
            return bookmark
        last = self._kept[index]
        bookmark |= {"count": index + 1, "place": last.place, "last": self._digest(last.batch)}
        return bookmark | ({"further": further} if (further := count - index - 1) else {})

    def mark_next_pass(self) -> dict[str, Json]:
        start = self._start_here()
        return {"pass": self.passes + 1, "start": start, "count": 0, "varying": self.varying}

    def seek(self, bookmark: Mapping[str, Json]) -> None:
        """Resumes at a position from `mark`, by loading the data's state or else by rereading."""
        self._seek(bookmark)
        self._skip(bookmark.get("further", 0))

    def _seek(self, bookmark: Mapping[str, Json]) -> None:
        self.varying = bookmark.get("varying") or self.varying
        if "ended_after" in bookmark:
            self._replay(bookmark)
            self.passes, self.count = self.passes - 1, bookmark["ended_after"]
            self._has_ended = True
            return
        if bookmark.get("place") is not None and not self._is_one_way and self._jump(bookmark):
            if self._is_at(bookmark):
                return
            if not self._is_indexed:
                self._begin_as_saved(bookmark)
            if self._is_indexed or self._digest(next(self.peek(), None)) != bookmark["first"]:
                self._jump(bookmark)  # Rereading would not help.
                logging.warning(_DIFFERS, self.count)
                return
            logging.warning(
                "The training data's own position leads to another batch than it did. A shuffle "
                "buffer does that, as in Hugging Face's `IterableDataset.shuffle`. To resume "
                "exactly, its pass is read again. To cure this, shuffle the data by index."
            )
        self._replay(bookmark)
        if not self._is_at(bookmark):
            logging.warning(_DIFFERS, self.count)

    @property
    def _is_one_way(self) -> bool:
        return python_data.is_iterator(self._source) and self._start is None

    def _jump(self, bookmark: Mapping[str, Json]) -> bool:
        """Loads the state in `bookmark` and rereads its last used batch. Returns False on error."""
        self._begin_as_saved(bookmark)
        try:
            self._opened(bookmark["place"])
            self.count = self._keep_from = bookmark["count"] - 1
            self._first = bookmark["first"]
            next(self, None)
        except Exception as error:  # Each library refuses in its own way, some only when read.
            logging.warning(_REFUSES, type(error).__name__, error)
            self._begin(bookmark["pass"], self._start)
            return False
        finally:
            if self._is_stream:  # Or each later iterator of this epoch would start there too.
                self._source.load_state_dict({})
        return True

    def _is_at(self, bookmark: Mapping[str, Json]) -> bool:
        if self.count != bookmark["count"]:
            return False
        digest, last = bookmark.get("last"), self._kept.get(self.count - 1)
        return digest is None or last is None or digest == self._digest(last.batch)

    def _replay(self, bookmark: Mapping[str, Json]) -> None:
        number, count = bookmark["pass"], bookmark["count"]
        is_behind = (self.passes, self.count) <= (number, count)
        if self._is_one_way:
            if not is_behind:
                logging.warning("An iterator cannot go back, so the data goes on where it is.")
                return
            while self.passes < number:  # Most have only one pass, and so are left with nothing.
                collections.deque(self, maxlen=0)
                self.next_pass()
        elif self.passes != number or not is_behind or (self._own_state and not self._is_stream):
            self._begin_as_saved(bookmark)
        self._skip(count - self.count)

    def _skip(self, batches: int) -> None:
        if batches > 0:
            logging.info("Reading %d batches, to get to where the input was.", batches)
            self.keep_from(self.count + batches - 1)
            collections.deque(itertools.islice(self, batches), maxlen=0)

    def _begin_as_saved(self, bookmark: Mapping[str, Json]) -> None:
        try:
            self._begin(bookmark["pass"], bookmark.get("start") or self._start)
        except Exception as error:
            logging.warning(_REFUSES, type(error).__name__, error)
            self._begin(bookmark["pass"], self._start)

    # The source's side.

    def _begin(self, number: int, start: Json = None) -> None:
        """Starts pass `number`, first loading `start`, if given, as the data's `state_dict`."""
        if start is not None and self._own_state:
            self._own_state.set(start)
        self._start = self._start_here()
        self._iterator: Iterator[Any] | None = None  # Opened late, after the epoch's hooks.
        self._peeked.clear()
        self._kept, self._first, self._has_ended = {}, None, False
        self.passes, self.count, self._keep_from = number, 0, 0

    def _opened(self, place: Json = None) -> Iterator[Any]:
        if self._iterator is not None:
            return self._iterator
        source = self._source
        if callable(getattr(source, "set_epoch", None)):
            source.set_epoch(self.passes)
        is_early = self._own_state is not None and not python_data.is_iterator(source)
        if place is not None and self._own_state and is_early:
            self._own_state.set(place)
        iterator: Iterator[Any]
        if self._is_indexed:
            seed = None if self._seed is None else [self._seed, self.passes]
            iterator = IndexedIterator(source, seed, self._loading)
        else:
            is_function = callable(source) and not isinstance(source, Iterable)
            iterator = iter(source() if is_function else source)
        self._position = self._own_state or StateMethods.of(iterator)
        if place is not None and not is_early:
            if self._position is None:
                raise ValueError(f"a {type(source).__name__} has no position")
            self._position.set(place)
        self._iterator, self._resumed_at = iterator, place
        self._is_new, self._signals = True, signal_count.current()
        return iterator

    def _read(self) -> _Read:
        if self._has_ended:
            raise StopIteration
        iterator, place = self._opened(), None
        if self._is_new:  # A source may not know its place before it has run.
            place, self._is_new = self._resumed_at, False
        elif self.count + len(self._peeked) >= self._keep_from:
            place = self._place(self._position)
        try:
            batch = next(iterator)
        except StopIteration:
            self._has_ended = True
            raise
        except Exception:
            can_seek = self._position is not None and not self._unsavable
            if not (can_seek and signal_count.rises_above(self._signals)):
                raise
            self._reopen()
            return self._read()
        return _Read(self.convert(batch), place)

    def _reopen(self) -> None:
        """Restarts a loader whose processes died of a signal such as SIGTERM, at the same batch."""
        logging.info("The signal has ended the data's worker processes. Starting them again.")
        peeked, bookmark = [*self._peeked], self.mark(unused=-len(self._peeked))
        handed_out = self.count, self._keep_from, self._kept, self._first
        try:
            self._begin(self.passes, self._start)
            self.seek(bookmark)
        finally:  # If this fails too, the run is saved with the bookmark that it had.
            self.count, self._keep_from, self._kept, self._first = handed_out
            self._peeked[:] = peeked

    def _start_here(self) -> Json:
        return None if self._is_stream else self._place(self._own_state)

    def _place(self, position: StateMethods | None) -> Json:
        try:
            return position.get() if position and not self._unsavable else None
        except (TypeError, NotImplementedError) as error:
            self._unsavable = str(error).rstrip(".")
            return None

    def _digest(self, batch: Nest) -> str | None:
        # Such a hook may change the batches between the reading of one and the next save.
        return None if hasattr(self._source, "on_epoch_end") else digest_of(batch)


def digest_of(batch: Nest) -> str:
    """Returns a hash of a batch's numbers and strings, which is the same in every process."""
    digest = hashlib.sha256()
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        array = np.asarray(leaf)
        if array.dtype == object:
            texts = [item for item in array.flat if isinstance(item, str | bytes)]
            digest.update(repr(texts).encode())
        else:
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]
