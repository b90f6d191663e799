"""Reads Python data that can only be iterated: streams, loaders, generators and their functions."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from absl import logging

from orbitlite._base import host_state
from orbitlite._base.types import Json, Nest
from orbitlite._input.errors import DataChanged, PositionLost
from orbitlite._input.host import host_random
from orbitlite._input.python import cursors, python_data, python_identity, row_keys
from orbitlite._input.python.cursors import Cursor, Place, Trail
from orbitlite._input.python.iterables import Opener
from orbitlite._input.python.python_bookmarks import is_same_start
from orbitlite._input.python.python_identity import ROWS_COMPARED, Sample
from orbitlite._input.python.reader import Bookmark, PassReader

_SEED_REMEDY = "give a seed to each random draw of the data, and use a new folder"


@dataclasses.dataclass
class _Origin:
    """How the first pass that was opened began, and the keys of its first rows by column."""

    start: Mapping[str, Json]
    seed: int | None
    rows: dict[str, str] = dataclasses.field(default_factory=dict)
    batch_rows: int | None = None
    has_drawn: bool = False  # Whether those rows depend on the seed.


class IteratorReader(PassReader):
    """Iterates over the data once for each pass, or over what the function `data` returns.

    A bookmark has a running hash of the pass's rows. Seeking loads the data's own state from a few
    rows earlier, if it has one, and reads up to the bookmark. If the hash then differs, the state
    was incomplete, and the pass is read again from its start. If that fails too, the place is lost.
    """

    def __init__(self, data: Any, transform: Callable[[Any], Nest] | None = None) -> None:
        self._opener = Opener(data)
        self._origin: _Origin | None = None
        self._noisy: set[str] = set()  # Columns that need not match, as others show the order.
        self._is_random = False  # Whether the data was seen to differ each time it is read.
        self._examples: int | None = None  # In the latest pass that was read to its end.
        self._draws: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        super().__init__(data, transform)

    def rewind(self) -> None:
        """Restarts the current pass. A one-shot iterator cannot, and continues where it is."""
        is_used_up = self._has_ended and not self._peeked
        may_be_stale = self.count or self._opener.is_stream  # See `expect`.
        if may_be_stale and (is_used_up or not self._opener.is_one_shot):
            self._begin_at(self.passes, {"state": (self._start or {}).get("state")})

    def restart(self) -> None:
        self._expected = self._is_restored = None
        if self._opener.is_one_way and self._was_reread:
            raise ValueError(
                "The training data is an iterator, which cannot start again, and looking for its "
                "saved position has used some of it. Pass `orbitlite.data.Batches(function)`, with "
                "a function that makes the iterator."
            )
        if (self.passes or self.count) and not self._opener.is_one_way:
            self._begin_at(0, self._origin.start if self._origin else {})

    def use_seed(self, seed: int | None) -> None:
        origin, is_new, self.seed = self._origin, seed != self.seed, seed
        if not (origin and is_new) or self.count:
            return
        if not origin.has_drawn:  # What has been read is the same with any seed.
            origin.seed, self._draws = seed, self._draws_of_pass()
        elif not self._opener.is_one_shot:
            # Without a seed, later draws depend on the program's having made these.
            peeked = len(self._peeked) + self._has_ended if seed is None else 0
            self._begin_at(self.passes, self._start or {})
            collections.deque(itertools.islice(self.peek(), peeked), maxlen=0)

    def set_draws(self, draws: Mapping[str, Json]) -> Callable[[], None]:
        if self._peeked and not (self.count or self._opener.is_one_shot):
            self._begin_at(self.passes, {"state": (self._start or {}).get("state")})
        return super().set_draws(draws)

    def expect(self, bookmark: Bookmark) -> None:
        super().expect(bookmark)
        # Validation data may have been cut from the same shuffle, and may be read before `seek`.
        if self._opener.is_stream and "draws" in (start := bookmark.get("start") or {}):
            _ = self._first_contents
            self.set_draws(start["draws"])

    def keep_from(self, index: int) -> None:
        super().keep_from(index)
        self._trail.drop_places_before(self._trail.at(min(self.count, index + 1)))

    # Reading.

    def _begin(self, number: int) -> None:
        super()._begin(number)
        self._start: Mapping[str, Json] | None = None  # What the data held as this pass opened.
        self._trail, self._is_origin, self._was_reread = Trail(), False, False

    def _begin_at(self, number: int, start: Mapping[str, Json]) -> None:
        """Begins pass `number` with the data as it was at `start`, a result of `_start_here`."""
        self._opener.load_between_passes(start.get("state"))
        self._begin(number)
        if "draws" in start:
            _ = self._first_contents
            self.set_draws(start["draws"])
            if not self._opener.has_own_state:
                self.held.set_counters(start["counters"])

    def _start_here(self) -> dict[str, Json]:
        start = {"state": self._opener.state_between_passes()}
        if self.is_saved and not self._opener.is_one_shot:
            start |= {"draws": self.get_draws(), "counters": self.held.get_counters()}
        return start

    def _draws_of_pass(self) -> contextlib.AbstractContextManager[Any]:
        if self._opener.is_one_shot and self.seed is not None:
            return host_random.for_iterator(self.seed)
        return self._seeded(self.passes)

    def _open(self, state: Json = None) -> Iterator[Any]:
        self._start = self._start_here()
        if self._origin is None:
            self._origin, self._is_origin = _Origin(self._start, self.seed), True
            if self.is_saved:  # These are of the data as it was given.
                _ = self._first_contents, self._sizes
        if self._is_origin or not self._opener.is_one_shot:
            self._draws = self._draws_of_pass()
        with self._draws:
            self._iterator = self._opener.open(self.passes, state)
        return self._iterator

    def _load(self) -> Nest:
        cursor = self._trail.end
        if (iterator := self._iterator) is None:  # Some data does not know its state until it runs.
            iterator = self._open()
        elif self.is_saved and self._opener.can_seek:
            self._trail.note_place(self._due, self._state_here)
        if isinstance(draws := self._draws, host_random.Generators):
            # Seeding the process's generators is slow. That is skipped if nothing relies on it.
            is_exact = self.is_saved or self.is_shared or cursor.batches < ROWS_COMPARED
            draws.is_exclusive = is_exact or draws.used_process_wide
        # Data that can seek must not draw from a stream that began with its pass.
        with self._seeded_batch(cursor.examples) if self._opener.can_seek else self._draws:
            try:
                batch = next(iterator)
            except StopIteration:
                self._examples = cursor.examples
                raise
        rows = row_keys.count_rows(batch)
        keys = row_keys.of_batch(batch) if self.is_saved else None
        is_origin = self._is_origin and cursor.examples < ROWS_COMPARED and self.seed is not None
        texts = python_identity.texts_of(batch) if is_origin else {}
        batch = self._converted(batch, cursor.examples)
        self._trail.add(rows, keys)
        if self._is_origin and (origin := self._origin):
            origin.rows |= {path: origin.rows.get(path, "") + text for path, text in texts.items()}
            origin.batch_rows = origin.batch_rows or rows
            origin.has_drawn |= getattr(self._draws, "has_drawn", True) or self._calls.has_drawn
        return batch

    def _state_here(self) -> Json:
        generators = host_state.with_types(self.held.get_generators())
        return (state := self._opener.state()) and {**state, "generators": generators}

    def _reopen(self) -> bool:
        if not self._opener.can_seek:
            return False
        bookmark: dict[str, Json] = {"pass": self.passes, "identity": self.identity}
        bookmark |= self._mark_within(self._trail.end.batches)
        handed_out = self.count, self._due, self._trail, self._start, [*self._peeked]
        try:
            self._begin_at(self.passes, bookmark["start"])
            self._seek(bookmark)
        finally:  # If this fails too, the run is saved with the bookmark that it had.
            self.count, self._due, self._trail, self._start, self._peeked[:] = handed_out
        return True

    # Bookmarks.

    def _mark_within(self, count: int) -> dict[str, Json]:
        cursor, rows = self._trail.at(count), self._origin and self._origin.batch_rows
        place = self._trail.place_before(cursor)
        bookmark = {"start": self._start or self._start_here(), "cursor": [*cursor], "rows": rows}
        return bookmark | {"place": place and [[*place.cursor], place.state]}

    def _mark_between(self) -> dict[str, Json]:
        return {"start": self._start_here(), "cursor": [*Cursor()], "rows": None, "place": None}

    def _restore(self, bookmark: Bookmark) -> bool:
        if "cursor" not in bookmark or bookmark["count"] or self._opener.is_one_shot:
            return False  # Its pass began before this hook, and is read again from there.
        self._begin_at(int(bookmark["pass"]), bookmark["start"])
        return True

    def _seek(self, bookmark: Bookmark) -> None:
        if "cursor" not in bookmark:
            return self._seek_by_count(bookmark)
        number, target = int(bookmark["pass"]), Cursor.parse(bookmark["cursor"])
        self._examples = bookmark["identity"]["examples"]
        if self._is_restored:
            return None
        is_rebatched = bookmark["rows"] != (self._origin and self._origin.batch_rows)
        may_jump = not (self._opener.is_one_way or (is_rebatched and self._origin))
        if bookmark["place"] and may_jump:
            place = Place(Cursor.parse(bookmark["place"][0]), bookmark["place"][1])
            if self._jump(number, bookmark["start"], place, lambda: not self._read_to(target)):
                return None
        if not self._go_to_start(number, bookmark["start"], target):
            return None
        if batches := target.batches - self.count:
            logging.info("Reading about %d batches, to get to where the input was.", batches)
        if cause := self._read_to(target):
            if is_rebatched:
                raise PositionLost(f"with another batch size, {cause}", "use the earlier one")
            raise PositionLost(cause, _SEED_REMEDY) if self._is_random else DataChanged(cause)
        return None

    def _jump(self, number: int, start: Json, place: Place, arrives: Callable[[], bool]) -> bool:
        """Loads the state of `place`, and returns whether reading on from there `arrives`."""
        self._begin_at(number, start)
        try:
            self._open(place.state)
            self.count, self._trail = place.cursor.batches, Trail(place.cursor)
            self._trail.add_place(place)
            self.held.set_generators(host_state.from_types(place.state.get("generators", {})))
            if arrives():
                return True
        except Exception as error:  # Each library refuses in its own way, some only when read.
            logging.info("The data refuses its state (%s: %.300s).", type(error).__name__, error)
        finally:
            self._opener.drop_loaded_state()
        self._begin_at(number, start)
        return False

    def _go_to_start(self, number: int, start: Json, target: Cursor) -> bool:
        """Gets to a point of pass `number` before `target`. False if the data cannot go back."""
        here = self._trail.at(self.count)
        is_behind = (self.passes, here.examples) <= (number, target.examples)
        if self._opener.is_one_way:
            while self.passes < number:  # Most have only one pass, and so are left with nothing.
                collections.deque(self, maxlen=0)
                self.next_pass()
            self._was_reread = is_behind and target.examples > here.examples
            return is_behind  # It is not after a rollback, which drops the batches in between.
        # Some data goes on where it was when it is opened again, so what was peeked at is kept.
        is_open = self.passes == number and not self.count and self._start is not None
        if not (is_open and target.since == 0 and is_same_start(self._start or {}, start)):
            self._begin_at(number, start)
            self._trail = Trail(Cursor(since=target.since))
        return True

    def _read_to(self, target: Cursor) -> str | None:
        """Reads up to `target`, cutting a batch if need be. Returns what differs there, if any."""
        self._due = max(self._due, target.batches)
        while (start := self._trail.at(self.count).examples) < target.examples:
            if not [*itertools.islice(self.peek(), 1)]:
                return f"it ends after {start} examples, and {target.examples} were used"
            rows = self._trail.at(self.count + 1).examples - start
            if start + rows <= target.examples:
                next(self)
            elif row_keys.count_rows(self._peeked[0]) == rows:
                unused = np.arange(target.examples - start, rows)
                self._peeked[0] = row_keys.take(self._peeked[0], unused)
                self._trail.split(self.count, target.examples)
                self.has_cut_batches = True
            else:
                return "its `transform` changes the number of rows, so no batch can be cut"
        if differing := self._trail.at(self.count).differing(target) - self._noisy:
            return f"`{min(differing)}` differs in the {target.examples} examples that were used"
        return None

    def _seek_by_count(self, bookmark: Bookmark) -> None:
        """Seeks to a bookmark of an earlier release, which has only its last batch's digest."""
        number, count = int(bookmark["pass"]), int(bookmark["count"])
        start = {"state": bookmark.get("start")}

        def arrives() -> bool:
            self._due = count
            last = collections.deque(itertools.islice(self, max(count - self.count, 0)), maxlen=1)
            digests = (None, *map(cursors.unrecorded_digest, last))
            return self.count == count and (not last or bookmark.get("last") in digests)

        rows = max(count - 1, 0) * ((self._origin and self._origin.batch_rows) or 1)
        cursor, state = Cursor(count - 1, rows, rows), bookmark.get("place")
        may_jump = state and self._origin and self._opener.can_seek
        is_there = may_jump and self._jump(number, start, Place(cursor, state), arrives)
        if not is_there and self._go_to_start(number, start, Cursor(0, rows)) and not arrives():
            raise PositionLost(f"its batch number {count} is not what it was", _SEED_REMEDY)
        collections.deque(itertools.islice(self, int(bookmark.get("further", 0))), maxlen=0)

    # What tells data apart.

    @property
    def identity(self) -> dict[str, Json]:
        origin = self._origin or _Origin({}, self.seed)
        if self._trail.end.batches == self._length:  # `fit` does not read past a known length.
            self._examples = self._trail.end.examples
        return {
            "contents": self._first_contents,
            "sample": self._origin and self.sample(),
            "rows": origin.batch_rows,
            "seed": origin.seed,
            "generators": origin.start.get("draws", {}).get("generators"),
            "sizes": self._sizes,
            "examples": self._examples,
        }

    @functools.cached_property
    def _length(self) -> int | float | None:
        return python_data.length_of(self.data)

    @functools.cached_property
    def _sizes(self) -> str:
        """A hash of the data's length and its files' sizes. Those may be logs, so it is a hint."""
        sizes = self._length, self.held.file_sizes()
        return hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]

    def check(self, bookmark: Bookmark) -> None:
        self._is_random = False
        if (saved := bookmark.get("identity")) is None:
            return
        if "sample" not in saved:
            raise DataChanged("it gave its batches by index, and is now an iterable")
        is_redrawn = python_identity.compare_contents(saved, self._first_contents)
        if saved["sample"] and not is_redrawn:
            self._check_first_rows(saved)
        # Within a pass, training comes to any appended rows.
        is_at_end = Cursor.parse(bookmark["cursor"]).examples in (0, saved["examples"])
        if is_at_end and saved["examples"] and saved["sizes"] != self._sizes:
            self._check_length(saved)

    def _check_length(self, saved: Mapping[str, Json]) -> None:
        """Reads a whole pass to count its examples."""
        if saved["rows"] != self.identity["rows"]:
            return  # It may drop the examples that fill no batch.
        if self._opener.is_one_way:  # If it is the same, it has been used up anyway.
            collections.deque(self, maxlen=0)
            now, self._was_reread = self._trail.end.examples, True
        else:
            with self._read_apart(self.seed, None) as other:
                now = sum(map(row_keys.count_rows, other))
        if now != saved["examples"]:
            raise DataChanged(f"it had {saved['examples']} examples and now has {now}")

    def _check_first_rows(self, saved: Mapping[str, Json]) -> None:
        if not (differing := python_identity.differing(saved["sample"], self.sample())):
            return
        origin = self._origin
        if self._opener.is_one_way and origin and origin.has_drawn and origin.seed != saved["seed"]:
            raise PositionLost(
                "it is an iterator that drew random numbers before the saved seed was known",
                "pass `orbitlite.data.Batches(generator_function)`, and use a new folder",
            )
        if not self._opener.is_one_way and saved["seed"] is not None:
            seed, generators = int(saved["seed"]), saved["generators"]
            now = self._sample_with(seed, generators)
            if differing := python_identity.differing(saved["sample"], now):
                # Draws may interleave otherwise with another batch size.
                is_rebatched = saved["rows"] != self.identity["rows"]
                again = self._sample_with(seed + is_rebatched, generators)
                noisy = python_identity.differing(now, again)
                differing, self._is_random = differing - noisy, True
                self._noisy = noisy if python_identity.tells_order(now, {*now} - noisy) else set()
        if differing:
            raise python_identity.other_rows(differing)

    def sample(self) -> Sample:
        if self._origin is None:
            for _ in self.peek():
                if self._trail.end.examples >= ROWS_COMPARED:
                    break
        return {path: [text] for path, text in (self._origin.rows if self._origin else {}).items()}

    def noisy_columns(self) -> set[str]:
        if self._opener.is_one_way or self.seed is None:
            return set()
        generators = host_state.with_types(self.held.get_generators())
        first, second = (self._sample_with(self.seed, generators) for _ in range(2))
        return python_identity.differing(first, second)

    def _sample_with(self, seed: int, generators: Json) -> Sample:
        with self._read_apart(seed, generators) as other:
            return other.sample()

    @contextlib.contextmanager
    def _read_apart(self, seed: int | None, generators: Json) -> Iterator["IteratorReader"]:
        """Yields a reader of the data as it was given, with other draws. Restarts this pass."""
        start, other = self._start or self._start_here(), IteratorReader(self.data)
        self._begin_at(self.passes, self._origin.start if self._origin else start)
        try:
            self.held.set_generators(host_state.from_types(generators) or {})
            other.seed = seed
            yield other
        finally:
            self._begin_at(self.passes, start)
