"""Counts and hashes what has been read of a pass, in terms that hold for any batch size."""

import collections
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Json, Nest
from orbitlite._input.python import row_keys

_CURSORS_KEPT = 1 << 14  # More than a loop can have read ahead.
_KEYS_KEPT = _PLACES_KEPT = 64
# Rows that are read again after loading a state. One that omits a buffer cannot match so many.
_ROWS_REREAD = 16


class Cursor(NamedTuple):
    """How much of a pass has been read. `digests` hash each column's rows from `since` on."""

    batches: int = 0
    examples: int = 0
    since: int = 0
    digests: Mapping[str, int] = {}

    @classmethod
    def parse(cls, saved: Json) -> "Cursor":
        *counts, digests = saved
        batches, examples, since = map(int, counts)
        return cls(batches, examples, since, {path: int(n) for path, n in digests.items()})

    def after(self, rows: int, keys: Mapping[str, row_keys.Keys] | None) -> "Cursor":
        """Returns the cursor after the first `rows` rows of a batch whose columns have `keys`."""
        if keys is None:
            return Cursor(self.batches + 1, self.examples + rows, self.examples + rows)
        digests, skipped = dict(self.digests), max(self.since - self.examples, 0)
        for path, column in keys.items() if skipped < rows else ():
            digest = row_keys.in_order(column[skipped:rows], self.examples + skipped)
            digests[path] = (digests.get(path, 0) + digest) % 2**63
        return Cursor(self.batches + 1, self.examples + rows, self.since, digests)

    def differing(self, other: "Cursor") -> set[str]:
        """Returns the columns whose rows differ between the two."""
        paths = {*self.digests, *other.digests} if self.since == other.since else ()
        return {path for path in paths if self.digests.get(path) != other.digests.get(path)}


class Place(NamedTuple):
    """A cursor with the data's own state there, from which reading can begin."""

    cursor: Cursor
    state: Json


class Trail:
    """The cursors after the latest batches of a pass, and some places before those."""

    def __init__(self, start: Cursor = Cursor()) -> None:  # noqa: B008 (immutable)
        self._cursors = collections.deque([start], _CURSORS_KEPT)
        self._keys: collections.deque[Any] = collections.deque(maxlen=_KEYS_KEPT)
        self._places: list[Place] = []

    @property
    def end(self) -> Cursor:
        return self._cursors[-1]

    def at(self, batches: int) -> Cursor:
        """Returns the cursor after that many batches, or the nearest that is known."""
        index = max(batches - self._cursors[0].batches, 0)
        return self._cursors[min(index, len(self._cursors) - 1)]

    def add(self, rows: int, keys: Mapping[str, row_keys.Keys] | None) -> None:
        self._cursors.append(self.end.after(rows, keys))
        self._keys.append(keys)

    def split(self, batches: int, examples: int) -> None:
        """Moves the cursor before batch number `batches`, a recent one, to `examples` inside it."""
        before, keys = self.at(batches), self._keys[batches - self.end.batches]
        inside = before.after(examples - before.examples, keys)._replace(batches=batches)
        self._cursors[batches - self._cursors[0].batches] = inside

    def note_place(self, due: int, get_state: Callable[[], Json]) -> None:
        """Records the data's state at the end, if a bookmark after `due` batches may need it."""
        end = self.end
        rows = max(end.examples // max(end.batches, 1), 1)
        is_near = (due - end.batches - 1) * rows < _ROWS_REREAD
        is_new = not self._places or end.examples >= self._places[-1].cursor.examples + _ROWS_REREAD
        if is_near and is_new and (state := get_state()) is not None:
            self.add_place(Place(end, state))

    def add_place(self, place: Place) -> None:
        self._places.append(place)
        del self._places[2 : -_PLACES_KEPT + 2]

    def place_before(self, cursor: Cursor) -> Place | None:
        """Returns the latest place from which reading up to `cursor` shows that it is complete."""
        return next(reversed(self._places_before(cursor)), None)

    def drop_places_before(self, cursor: Cursor) -> None:
        """Drops all but two of those, in case an error forces a bookmark before the next is due."""
        del self._places[: max(len(self._places_before(cursor)) - 2, 0)]

    def _places_before(self, cursor: Cursor) -> list[Place]:
        return [p for p in self._places if p.cursor.examples + _ROWS_REREAD <= cursor.examples]


def unrecorded_digest(batch: Nest) -> str:
    """Returns the hash by which bookmarks that have no cursor know their last batch."""
    digest = hashlib.sha256()
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        array = np.asarray(leaf)
        if array.dtype == object:
            texts = [item for item in array.flat if isinstance(item, str | bytes)]
            digest.update(repr(texts).encode())
        else:
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]
