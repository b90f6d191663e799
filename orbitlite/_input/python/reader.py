"""What reading Python data takes, whatever its kind: passes, seeded draws and bookmarks."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from absl import logging

from orbitlite._base import host_state, signal_count
from orbitlite._base.types import Json, Nest
from orbitlite._compat import hugging_face
from orbitlite._input.host import global_generators, host_random
from orbitlite._input.python import python_data, python_identity
from orbitlite._input.python.held_state import HeldState
from orbitlite._input.python.python_identity import Sample

Bookmark: TypeAlias = Mapping[str, Json]

_EMPTY_HOOKS = ("PyDataset.", "Sequence.")  # Those of Keras's base classes.


class PassReader(Iterator[Nest], abc.ABC):
    """An iterator over the current pass of Python data, whose position can be bookmarked.

    Attributes:
        data: The user's data, or a copy of it in the order that a bookmark had.
        transform: The user's function of each batch, if any. Batches are compared without it.
        convert: Makes the batch to return from one of the data's. It has to apply `transform`.
        seed: Decides what the data leaves unseeded. With None, it uses the program's generators.
        is_saved: Whether to keep what a bookmark needs.
        is_shared: Whether other workers read the same batches.
        is_preprocessed: Whether `convert` runs a model's preprocessor.
        passes: The number of passes before the current one.
        count: The batches of this pass that `next` has returned, or that count as such.
        has_cut_batches: Whether `seek` has left this pass with batches that lack their used rows.
        varying: Each `[array, axis]` that varies, unlike its spec. Bookmarks hold it for the owner.
    """

    passes: int
    count: int

    def __init__(self, data: Any, transform: Callable[[Any], Nest] | None = None) -> None:
        self.data, self.transform = data, transform
        self.convert: Callable[..., Nest] = transform or (lambda batch: batch)
        self.seed: int | None = None
        self.is_saved = self.is_shared = self.is_preprocessed = False
        self.varying: list[list[int]] = []
        self.held = HeldState(self)
        self._calls = host_random.ParallelCalls()
        self._hook = -1  # The number of the latest hook: even before an epoch, and odd after it.
        self._expected: Bookmark | None = None  # The bookmark that `seek` is going to get.
        self._is_restored: bool | None = None  # Whether its draws are restored, once that is tried.
        self._peeked: list[Nest] = []
        self._begin(0)

    def __next__(self) -> Nest:
        batch = self._peeked.pop(0) if self._peeked else self._read()
        self.count += 1
        return batch

    def peek(self) -> Iterator[Nest]:
        with contextlib.suppress(StopIteration):
            for index in itertools.count():
                if index == len(self._peeked):
                    self._peeked.append(self._read())
                yield self._peeked[index]

    def next_pass(self) -> None:
        self._begin(self.passes + 1)

    def notify(self, hook: str, epoch: int | None) -> bool:
        """Calls the data's `on_epoch_begin` or `on_epoch_end`. False if it has no such method.

        A restarted run calls the hooks of earlier epochs again. The saved draws are restored after
        the last of those. Without `epoch`, each call counts as new.
        """
        method: Any = getattr(self.data, hook, None)
        is_inherited = getattr(method, "__qualname__", "").startswith(_EMPTY_HOOKS)
        if is_inherited and method.__module__.startswith(("keras.", "tf_keras.")):
            method = None
        if not callable(method):
            return False
        number = self._hook + 1 if epoch is None else 2 * epoch + (hook == "on_epoch_end")
        if self.is_saved:
            _ = self.identity  # That is of the data as it was given.
        if (saved := self._expected) and number > saved["hook"] and self._is_restored is None:
            self._is_restored = self._restore(saved)
        self._hook = number
        with self._seeded("hook", number):
            method()
        self._forget()
        return True

    def keep_from(self, index: int) -> None:
        """Says that the next bookmark is due after batch `index`, so earlier ones can be rough."""
        self._due = index + 1

    # For checkpoints.

    def mark(self, unused: int = 0) -> dict[str, Json]:
        """Returns the position as JSON for `seek`, as if the last `unused` batches were unread."""
        count = self.count - unused
        if self._has_ended and not (unused or self._peeked):
            return {**self.mark_next_pass(), "ended_after": count}
        return {**self._bookmark(self.passes, count), **self._mark_within(count)}

    def mark_next_pass(self) -> dict[str, Json]:
        return {**self._bookmark(self.passes + 1, 0), **self._mark_between()}

    def expect(self, bookmark: Bookmark) -> None:
        """Adopts a bookmark's seed, ahead of the hooks that precede `seek`."""
        self._expected = self._is_restored = None
        if "seed" in bookmark:
            self.use_seed(None if bookmark["seed"] is None else int(bookmark["seed"]))
            self._expected = bookmark
        elif (
            global_generators.program_seed() is not None
        ):  # Its release left the draws to the program.
            self.use_seed(None)

    def seek(self, bookmark: Bookmark) -> None:
        """Resumes at a position from `mark`, or raises `InputMismatch`."""
        if self._expected is None:
            self.expect(bookmark)
        self.varying = bookmark.get("varying") or self.varying
        try:
            self._seek(bookmark)
        finally:
            self._expected = self._is_restored = None
        self._hook = max(self._hook, int(bookmark.get("hook", -1)))
        if "ended_after" in bookmark:
            length = python_data.length_of(self.data)
            self.passes, self._has_ended = self.passes - 1, True
            self.count = length if isinstance(length, int) else int(bookmark["ended_after"])
            self._peeked.clear()

    def restart(self) -> None:
        """Goes to the data's beginning, after `expect` or any `seek`."""
        self._expected = self._is_restored = None
        self._begin(0)

    def use_seed(self, seed: int | None) -> None:
        self.seed = seed

    def get_draws(self) -> dict[str, Json]:
        """Returns the generators and orders that the data holds now."""
        generators = host_state.with_types(self.held.get_generators())
        return {"generators": generators, "orders": self._orders}

    def set_draws(self, draws: Mapping[str, Json]) -> Callable[[], None]:
        """Restores the result of `get_draws`. Returns a function that undoes the reordering."""
        self.held.set_generators(host_state.from_types(draws["generators"]))
        revert = self.held.set_orders(draws["orders"])
        self._forget_own()

        def undo() -> None:
            revert()
            self._forget_own()

        return undo

    @property
    @abc.abstractmethod
    def identity(self) -> dict[str, Json]:
        """What tells this data, as it was given, from other data. `check` compares it."""

    @abc.abstractmethod
    def check(self, bookmark: Bookmark) -> None:
        """Raises `DataChanged` if `bookmark` is of other data."""

    @abc.abstractmethod
    def sample(self) -> Sample:
        """Returns the keys of some rows, which another worker's data must have too."""

    @abc.abstractmethod
    def noisy_columns(self) -> set[str]:
        """Returns the columns that differ each time they are read, whatever the seed."""

    @abc.abstractmethod
    def rewind(self) -> None:
        """Restarts the current pass."""

    # For subclasses.

    @abc.abstractmethod
    def _load(self) -> Nest:
        """Returns the next batch, converted, or raises StopIteration."""

    @abc.abstractmethod
    def _reopen(self) -> bool:
        """Starts the data's loader again at the batch that failed. False if it cannot seek."""

    @abc.abstractmethod
    def _mark_within(self, count: int) -> dict[str, Json]:
        """Returns the rest of the bookmark after `count` batches of this pass."""

    @abc.abstractmethod
    def _mark_between(self) -> dict[str, Json]:
        """Returns the rest of the bookmark at the next pass's start."""

    @abc.abstractmethod
    def _seek(self, bookmark: Bookmark) -> None: ...

    @abc.abstractmethod
    def _restore(self, bookmark: Bookmark) -> bool:
        """Restores a bookmark's draws ahead of `_seek`, and returns whether that worked."""

    def _begin(self, number: int) -> None:
        self.passes, self.count, self._due, self._has_ended = number, 0, 0, False
        self._iterator: Iterator[Any] | None = None  # Opened late, after the epoch's hooks.
        self._peeked.clear()
        self.has_cut_batches = False
        self._forget()

    def _read(self) -> Nest:
        if self._has_ended:
            raise StopIteration
        if is_new := self._iterator is None:
            self._signals = signal_count.current()
        try:
            batch = self._load()
        except StopIteration:
            self._has_ended = True
            self._forget()
            raise
        except Exception:
            if not (signal_count.rises_above(self._signals) and self._reopen()):
                raise
            logging.info("The signal has ended the data's worker processes. Starting them again.")
            self._signals = signal_count.current()
            return self._read()
        if is_new:  # Some data shuffles itself when its first batch is read.
            self._forget()
        return batch

    def _seeded(self, *numbers: int | str) -> contextlib.AbstractContextManager[object]:
        """Returns the context for a rare call of the user's code."""
        if self.seed is None:
            return contextlib.nullcontext()
        return host_random.seeded(self.seed, *numbers)

    def _seeded_batch(self, *numbers: int | str) -> contextlib.AbstractContextManager[object]:
        """Returns the context for a call of the user's code that each batch makes."""
        if self.seed is None:
            return contextlib.nullcontext()
        return self._calls.seeded(self.seed, self.passes, *numbers)

    def _converted(self, batch: Any, place: int) -> Nest:
        """Converts a batch of the data's. `place` tells it from the pass's other batches."""
        if self.transform is None and not self.is_preprocessed:
            return self.convert(batch)
        with self._seeded_batch("transform", place):
            return self.convert(batch)

    def _bookmark(self, number: int, count: int) -> dict[str, Json]:
        identity = {**self.identity}
        identity["changed"] = python_identity.changed(self._first_contents, self.held.contents)
        bookmark = {"pass": number, "count": count, "seed": self.seed, "hook": self._hook}
        return bookmark | {"varying": self.varying, "identity": identity}

    @functools.cached_property
    def _first_contents(self) -> dict[str, Json]:
        return self.held.contents

    @functools.cached_property
    def _orders(self) -> dict[str, Json]:
        return self.held.get_orders(self._first_contents)

    @property
    def _may_change(self) -> bool:
        """Whether reading the data runs code that may change what it holds."""
        return not (isinstance(self.data, list) or hugging_face.is_table(self.data))

    def _forget(self) -> None:
        """Drops what is known of the data's collections, since its own code has run."""
        if self._may_change:
            self.held.forget()
            self._forget_own()

    def _forget_own(self) -> None:
        vars(self).pop("_orders", None)
