"""Reads data that gives each batch by its index: a list, a `PyDataset` or a batched `Dataset`."""

import collections
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from orbitlite._base import host_state
from orbitlite._base.types import Json, Nest
from orbitlite._input.errors import DataChanged, PositionLost
from orbitlite._input.host import host_random
from orbitlite._input.python import own_rows, python_data, python_identity, row_keys
from orbitlite._input.python.held_state import EXAMPLES
from orbitlite._input.python.python_data import LoaderOptions
from orbitlite._input.python.python_identity import ROWS_COMPARED, Sample
from orbitlite._input.python.reader import Bookmark, PassReader
from orbitlite._input.python.rebatching import Batching, RestOfPass
from orbitlite._input.shards import OwnRows

_ENDLESS_SAMPLED = 16
_NOISE_TRIALS = 4
_STATES_KEPT = 256


class IndexedReader(PassReader):
    """Yields each `data[i]` once a pass, loaded as `loading` says. `shuffle_seed` shuffles them.

    Seeking restores the orders that the data holds, and loads a few batches to see that their rows
    are as they were. After a change of batch size, the pass goes on with the unused rows of each.

    Attributes:
        own_span: If set, only these rows of each batch are loaded, and returned as `OwnRows`.
    """

    def __init__(
        self,
        data: Any,
        transform: Callable[[Any], Nest] | None = None,
        shuffle_seed: int | None = None,
        loading: LoaderOptions | None = None,
    ) -> None:
        super().__init__(data, transform)
        self.own_span: own_rows.Span | None = None
        self._shuffle_seed, self._loading = shuffle_seed, loading or python_data.loading_of(data)

    def batch_at(self, index: int) -> Nest:
        """Returns a batch, converted, apart from any pass."""
        with self._seeded("sample", index) if self.is_shared else contextlib.nullcontext():
            return self.convert(self.data[index])

    def rewind(self) -> None:
        if self.count or self._stages:
            self._begin(self.passes)

    def _begin(self, number: int) -> None:
        super()._begin(number)
        self._stages: list[tuple[Batching, int]] = []  # The pass's earlier batchings.
        self._generators: collections.deque[tuple[int, Json]]  # Before each of the latest reads.
        self._generators = collections.deque(maxlen=_STATES_KEPT)

    def _load(self) -> Nest:
        count = self.count + len(self._peeked)
        if self._iterator is None:
            if self.is_saved and self._may_change:
                _ = self.identity  # That is of the data as it was given.
            self._iterator = self._batches_from(count)
        if self.is_saved and count >= self._due and (generators := self.held.get_generators()):
            self._generators.append((count, generators))
        return next(self._iterator)

    def _batches_from(self, count: int) -> Iterator[Nest]:
        def load(index: int) -> Any:
            with self._seeded_batch(index):
                return self.data[index]

        if callable(getattr(self.data, "set_epoch", None)):
            with self._seeded("set_epoch", self.passes):
                self.data.set_epoch(self.passes)
        length = self._length()
        rest = RestOfPass(self._stages, self.passes) if self._stages else None
        batching = self._batching() if rest else Batching(0, length, None, self._shuffle_seed)
        indices = rest.indices(batching) if rest else batching.order(self.passes)
        indices = indices[count - (rest.count_done(batching) if rest else 0) :]
        span = self.own_span
        loads_own = span is not None and rest is None
        batches = python_data.loaded(
            own_rows.loader(self.data, span) if span and loads_own else load, indices, self._loading
        )
        for index, batch in zip(indices, batches, strict=False):
            if rest:
                rows = rest.unused_rows(index * batching.rows, total := row_keys.count_rows(batch))
                batch = batch if len(rows) == total else row_keys.take(batch, rows)
            if span is None:
                yield self._converted(batch, index)
            else:
                total, own = batch if loads_own else own_rows.cut(batch, span)
                yield OwnRows(np.zeros((total, 0), bool), self._converted(own, index))

    def _reopen(self) -> bool:
        self._iterator = None
        return True

    def _length(self) -> int | None:
        length = python_data.length_of(self.data) or 0
        return None if math.isinf(length) else int(length)

    # Bookmarks.

    def _mark_within(self, count: int) -> dict[str, Json]:
        bookmark = self._mark_between()
        if (generators := dict(self._generators).get(count)) is not None:
            bookmark["draws"]["generators"] = host_state.with_types(generators)
        return bookmark | {"stages": [[[*batching], used] for batching, used in self._stages]}

    def _mark_between(self) -> dict[str, Json]:
        order: dict[str, Json] = {"shuffle_seed": self._shuffle_seed, "stages": []}
        return {"draws": self.get_draws(), "probe": self._probe, **order}

    def _seek(self, bookmark: Bookmark) -> None:
        count = int(bookmark["count"])
        if "probe" not in bookmark:  # An earlier release's, or one of data that is iterated.
            if count and "seed" in bookmark:
                raise PositionLost("it was read in turn, and is now read by index")
            self._begin(int(bookmark["pass"]))
            self.count = count + int(bookmark.get("further", 0))
            return
        self._begin(int(bookmark["pass"]))
        is_restored = self._restore(bookmark) if self._is_restored is None else self._is_restored
        if None not in (self._shuffle_seed, bookmark["shuffle_seed"]):
            self._shuffle_seed = int(bookmark["shuffle_seed"])
        if not count and not bookmark["stages"]:
            return
        if not is_restored:
            remedy = "use the earlier batch size, or seed each of its shuffles and use a new folder"
            raise PositionLost("its examples are not in the order that they had", remedy)
        saved, now = _batching_of(bookmark["probe"], bookmark["shuffle_seed"]), self._batching()
        self._stages = [(Batching(*batching), used) for batching, used in bookmark["stages"]]
        if saved.has_batches_of(now):
            self.count = count
            return
        if not (bookmark["probe"]["is_even"] and self._probe["is_even"]):
            cause = "its batches differ in size, and are not cut or ordered as they were"
            raise PositionLost(cause, "use the earlier batch size and `shuffle`")
        self._stages.append((saved, count))
        is_prefix = saved.shuffle_seed is None and count * saved.rows % now.rows == 0
        self.has_cut_batches = saved.rows % now.rows != 0 and not is_prefix
        self.count = RestOfPass(self._stages, self.passes).count_done(now)

    def _restore(self, bookmark: Bookmark) -> bool:
        """Restores a bookmark's draws, and returns whether the rows are then in their saved order.

        One column is enough to show that. Another may be augmented, or changed by a callback.
        """
        if "probe" not in bookmark:
            return False
        _ = self.identity
        revert, saved = self.set_draws(bookmark["draws"]), bookmark["probe"]
        differing = python_identity.differing(saved["sample"], now := self._sample(saved))
        if not differing:
            return True
        wrong = differing - self._noisy(saved)
        if self.held.contents and not wrong:
            return True
        revert()
        # If one column came into place while a wrong one did not move, examples were torn apart.
        moved = python_identity.differing(self._sample(saved), now)
        varies = functools.partial(python_identity.tells_order, now)
        if not varies({*now} - differing) or (varies(moved - differing) and varies(wrong - moved)):
            return False
        self.set_draws(bookmark["draws"])
        return True

    # What tells data apart.

    @functools.cached_property
    def identity(self) -> dict[str, Json]:
        identity = {"contents": self._first_contents, "probe": self._probe}
        if self._may_change:  # An array that loading has written to is a buffer, and no data.
            self.held.forget()
        return identity

    def check(self, bookmark: Bookmark) -> None:
        if (saved := bookmark.get("identity")) is None:
            return self._check_unrecorded(bookmark)
        if "probe" not in saved:
            raise DataChanged("it was an iterable, and now gives its batches by index")
        old, new, contents = saved["probe"], self.identity["probe"], self._first_contents
        if None in (old["rows"], new["rows"]):  # A batch could not be loaded.
            python_identity.compare_contents(saved, contents)
            return None
        is_rebatched, ignored = old["rows"] != new["rows"], []
        if is_rebatched and old["length"] != new["length"]:  # Some collections have a row a batch.
            ignored = [path for path, entry in contents.items() if entry["length"] == new["length"]]
        if old["examples"] != new["examples"] and _has_as_many_examples(old, new):
            ignored.append(EXAMPLES)
        is_redrawn = python_identity.compare_contents(saved, contents, ignored)
        digests = (each.get(EXAMPLES, {}).get("rows") for each in (saved["contents"], contents))
        if EXAMPLES not in ignored and all(digests):  # Every example has been compared.
            return None
        if not (is_redrawn or _has_as_many_examples(old, new)):
            before, now = (each["examples"] or "endless" for each in (old, new))
            raise DataChanged(f"it had {before} examples and now has {now}")
        # After a hook, only the sample of the data as it was given can be compared.
        if is_redrawn or (is_rebatched and self._hook >= 0):
            return None
        now = self._sample(old) if is_rebatched else new["sample"]
        differing = python_identity.differing(old["sample"], now)
        if differing and (differing := differing - self._noisy(old)):
            raise python_identity.other_rows(differing)
        return None

    def _check_unrecorded(self, bookmark: Bookmark) -> None:
        """Checks the little that an earlier release's bookmark has."""
        state = host_state.from_types((bookmark.get("place") or {}).get("state"))
        before = state.get("of") if isinstance(state, dict) else None
        if before not in (None, now := str(python_data.length_of(self.data))):
            raise DataChanged(f"it had {before} batches and now has {now}")

    def sample(self) -> Sample:
        return self._probe["sample"]

    def noisy_columns(self) -> set[str]:
        return self._noisy(self._probe)

    def _batching(self) -> Batching:
        return _batching_of(self._probe, self._shuffle_seed)

    @functools.cached_property
    def _probe(self) -> dict[str, Json]:
        """The data's sizes, and a `sample` of the rows that begin at its `offsets`."""
        length, load = self._length(), functools.cache(self._load_apart)
        last = (_ENDLESS_SAMPLED if length is None else length) - 1
        probe: dict[str, Json] = {"length": length, "rows": None, "examples": None}
        probe |= {"is_even": False, "offsets": [], "sample": {}}
        # Saving must not fail for a batch that is broken. Training says so when it gets there.
        with contextlib.suppress(Exception):
            rows = max(row_keys.count_rows(load(0)), 1)
            examples = None if length is None else last * rows + row_keys.count_rows(load(last))
            indices = np.linspace(0, last, max(-(-ROWS_COMPARED // rows), 3), dtype=int).tolist()
            probe |= {"rows": rows, "examples": examples}
            sizes = {row_keys.count_rows(load(index)) for index in indices if index < last}
            counted = self.held.contents.get(EXAMPLES, {}).get("length", examples)
            probe["is_even"] = sizes <= {rows} and counted == examples
            offsets = sorted({index * rows for index in indices})
            probe |= {"offsets": offsets, "sample": _sample_at(offsets, rows, last, load)}
        return probe

    def _sample(self, saved: Mapping[str, Json], seed: int = 0) -> Sample:
        """Returns the sample of the rows that the probe `saved` has, whatever the batch size."""
        own = self._probe
        if own["rows"] is None or not saved["sample"] or not own["sample"]:
            return saved["sample"]
        last = sys.maxsize if own["length"] is None else own["length"] - 1
        load = functools.partial(self._load_apart, seed=seed)
        return _sample_at(saved["offsets"], own["rows"], last, load)

    def _noisy(self, saved: Mapping[str, Json]) -> set[str]:
        """Returns the columns that are too random to compare with the probe `saved`."""
        # Seeded draws are by batch, so another batch size gives other draws.
        is_rebatched = saved["rows"] != self._probe["rows"]
        first, *others = (self._sample(saved, i * is_rebatched) for i in range(_NOISE_TRIALS))
        return set().union(*(python_identity.differing(first, other) for other in others))

    def _load_apart(self, index: int, seed: int = 0) -> Any:
        """Loads a batch with fixed draws, and leaves no trace of that in the data."""
        with self.held.borrowed(seed), host_random.seeded("probe", seed, index):
            return self.data[index]

    def _forget_own(self) -> None:
        super()._forget_own()
        vars(self).pop("_probe", None)


def _batching_of(probe: Mapping[str, Json], shuffle_seed: int | None) -> Batching:
    return Batching(probe["rows"] or 1, probe["length"], probe["examples"], shuffle_seed)


def _sample_at(offsets: list[int], rows: int, last: int, load: Callable[[int], Any]) -> Sample:
    sample = collections.defaultdict(list)
    for index, row in (divmod(offset, rows) for offset in offsets):
        texts = python_identity.texts_of(load(index), row) if index <= last else {}
        for path, text in texts.items():
            sample[path].append(text)
    return dict(sample)


def _has_as_many_examples(old: Mapping[str, Json], new: Mapping[str, Json]) -> bool:
    """Whether two probes agree, given that data may drop the examples that fill no batch."""
    if old["examples"] == new["examples"] or None in (old["examples"], new["examples"]):
        return old["examples"] == new["examples"]
    are_full = all(p["is_even"] and p["examples"] % p["rows"] == 0 for p in (old, new))
    fewer = min(old, new, key=lambda each: each["examples"])
    return are_full and abs(old["examples"] - new["examples"]) < fewer["rows"]
