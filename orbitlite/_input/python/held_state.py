"""Saves and restores the draws that Python data made before a run began, or makes between passes.

A loader often shuffles in its `__init__`, or makes a generator without a seed, so a restarted
program has the same examples in another order. A collection is only ever reordered, and only if it
has the rows that it had: restoring never changes which examples the data has.
"""

import contextlib
import copy
import functools
import glob
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from orbitlite._base.types import Json
from orbitlite._compat import hugging_face
from orbitlite._input.host import generator_states
from orbitlite._input.python import held_objects, row_collections, row_keys
from orbitlite._input.python.held_objects import Held
from orbitlite._input.python.python_data import is_from
from orbitlite._input.python.row_collections import Rows
from orbitlite._input.python.row_keys import Keys

EXAMPLES = "examples"  # The path of the rows in all batches of a list or a `Dataset`.

_MAX_BYTES_HASHED = 256 << 20
_MAX_ROWS = 1 << 24  # Whose order is saved, at four bytes each.
_MAX_BYTES_SAVED = 64 << 20  # Of one array whose values have changed.
_FILES_SAMPLED = 16
_MAX_PAIRS = 4
_MAX_NAME = 1024


class HeldState:
    """The generators, counters and collections that `holder.data` and `holder.transform` hold.

    Each is known by its path. Restoring ignores the paths that the data no longer has.
    """

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self._first_counters = _counters(holder.data)

    def forget(self) -> None:
        """Drops what is known of the data, after code has run that may have changed it."""
        for name in ("_search", "_found", "_generators", "_keys", "contents"):
            vars(self).pop(name, None)

    # Random number generators.

    def get_generators(self) -> dict[str, Json]:
        """Returns the generators' states, which `host_state.with_types` makes fit for saving."""
        return {
            path: (generator_states.given_seed(generator), generator_states.get(generator))
            for path, generator in self._generators.items()
        }

    def set_generators(self, saved: Mapping[str, Json]) -> None:
        """Restores each generator, unless the program now gives it another seed."""
        for path, generator in self._generators.items():
            if path in saved and saved[path][0] == generator_states.given_seed(generator):
                generator_states.put(generator, saved[path][1])

    @contextlib.contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        """Context manager: seeds the generators, and afterwards puts back them and the counters."""
        generators, counters = self.get_generators(), self.get_counters()
        for generator in self._generators.values():
            generator_states.seed(generator, seed)
        try:
            yield
        finally:
            self.set_generators(generators)
            self.set_counters(counters)

    # Counters, such as the number of its epoch that an iterable keeps.

    def get_counters(self) -> dict[str, int]:
        """Returns the data's whole-number attributes that have changed since it was given."""
        now, first = _counters(self._holder.data), self._first_counters
        return {name: n for name, n in now.items() if first.get(name, n) != n}

    def set_counters(self, saved: Mapping[str, int]) -> None:
        for name in {*saved, *self.get_counters()} & {*self._first_counters}:
            vars(self._holder.data)[name] = int(saved.get(name, self._first_counters[name]))

    # Collections.

    @functools.cached_property
    def contents(self) -> dict[str, Json]:
        """Each collection's `length`, and digests of its `rows` and their `order`, or else None.

        Labels also have `pairs`: see `is_relabelled`.
        """
        return {
            path: {**_summary(self._found[path].value, rows, keys), "pairs": self._pairs(path)}
            for path, (rows, keys) in self._keys.items()
        }

    def file_sizes(self) -> list[int]:
        """Returns the sizes of the local files whose names or patterns the data holds."""
        names = (t for t in self._search.texts if len(t) < _MAX_NAME and t.isprintable())
        files = (glob.glob(name) if "*" in name and "." in name else [name] for name in names)
        return sorted(os.path.getsize(f) for each in files for f in each if os.path.isfile(f))

    def get_orders(self, first: Mapping[str, Json]) -> dict[str, Json]:
        """Returns `contents`, with what restores each order. `first` is their earliest version.

        An array whose values have changed since then is no data but state, and is saved whole.
        """
        saved = copy.deepcopy(self.contents)
        for path, (_, keys) in self._keys.items():
            (value, put), entry = self._found[path], saved[path]
            if keys is None or put is None:
                continue
            is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            if not is_numbers or first.get(path, {}).get("rows") == entry["rows"]:
                entry["ranks"] = np.argsort(keys, kind="stable").astype(np.int32)
            elif value.nbytes <= _MAX_BYTES_SAVED:
                entry["value"] = np.array(value)
        return saved

    def set_orders(self, saved: Mapping[str, Json]) -> Callable[[], None]:
        """Puts collections into their saved orders, and returns a function that undoes that.

        Collections of one length may be parallel, as inputs and labels are, so either all of them
        are reordered or none.
        """
        found, now, copies = self._found, self.contents, {}
        stuck = self._unknown_lengths()
        for path, entry in now.items():
            if entry["order"] not in (None, saved.get(path, entry)["order"]):
                if (restored := self._restored(path, saved[path])) is None:
                    stuck.add(entry["length"])
                else:
                    copies[path] = restored
        if "data" in copies:  # Moving whole batches is enough.
            copies.pop(EXAMPLES, None)
        undo = []
        for path, restored in copies.items():
            value, put = found[path]
            stands_alone = path in ("data", EXAMPLES) or _is_permutation(value)
            if put and (stands_alone or now[path]["length"] not in stuck):
                is_table = hugging_face.is_table(value)
                undo.append(functools.partial(put, copy.copy(value) if is_table else value))
                put(restored)

        def revert() -> None:
            for put_back in undo:
                put_back()
            self.forget()

        if undo:
            self.forget()
        return revert

    def _restored(self, path: str, saved: Mapping[str, Json]) -> Any:
        """Returns a copy of a collection as it was saved, or None if that cannot be made."""
        (rows, keys), value = self._keys[path], self._found[path].value
        if isinstance(value, np.ndarray) and np.shape(saved.get("value", 0)) == value.shape:
            return np.array(saved["value"], value.dtype)
        now = self.contents[path]
        if keys is None or "ranks" not in saved or saved["rows"] != now["rows"]:
            return None
        if is_relabelled(saved, now):
            return None
        if not np.array_equal(np.sort(saved["ranks"]), np.arange(len(keys))):
            return None
        order = np.empty(len(keys), np.int64)
        order[saved["ranks"]] = np.argsort(keys, kind="stable")
        with contextlib.suppress(ValueError):  # Rows that were padded unequally cannot be mixed.
            return rows.reordered(order)
        return None

    def _unknown_lengths(self) -> set[int | None]:
        """Returns the lengths of the collections that have no keys, and so may be in any order."""
        keyed = {path for path, (_, keys) in self._keys.items() if keys is not None}
        unkeyed = (x for path, (x, _) in self._found.items() if path not in keyed)
        # A short list of objects is no collection of examples.
        long = (x for x in unkeyed if not isinstance(x, list) or len(x) > held_objects.MAX_ITEMS)
        return {*map(row_keys.length_of, long), *self._search.other_lengths}

    def _pairs(self, path: str) -> list[str]:
        """If a collection looks like labels, returns a digest of it with each parallel one."""
        if (keys := self._keys[path][1]) is None or path in ("data", EXAMPLES):
            return []
        if not _has_few_values(keys) or len(keys) in self._unknown_lengths():
            return []
        others = (each for name, (_, each) in sorted(self._keys.items()) if name != path)
        parallel = (each for each in others if each is not None and len(each) == len(keys))
        varied = itertools.islice((each for each in parallel if np.ptp(each)), _MAX_PAIRS)
        pairs = (row_keys.combined([keys, other], len(keys)) for other in varied)
        return [f"{row_keys.in_any_order(each):x}" for each in pairs]

    @functools.cached_property
    def _search(self) -> held_objects.Found:
        holder = self._holder
        data = Held(holder.data, functools.partial(setattr, holder, "data"))
        return held_objects.search({"data": data, "transform": Held(holder.transform)})

    @functools.cached_property
    def _found(self) -> dict[str, Held]:
        found = self._search.held
        return found | ({EXAMPLES: found["data"]} if "data" in found else {})

    @functools.cached_property
    def _generators(self) -> dict[str, Any]:
        return {path: x for path, (x, _) in self._found.items() if generator_states.is_generator(x)}

    @functools.cached_property
    def _keys(self) -> dict[str, tuple[Rows, Keys | None]]:
        """Each collection's rows and their keys. The cheapest get keys first, within the limits."""
        collections = {
            path: (row_collections.examples_of if path == EXAMPLES else row_collections.rows_of)(x)
            for path, (x, _) in self._found.items()
        }
        sized = {path: rows for path, rows in collections.items() if rows and rows.length > 1}
        keyed: dict[str, tuple[Rows, Keys | None]] = {}
        cost = length = 0
        for path, rows in sorted(sized.items(), key=lambda pair: pair[1].cost):
            cost, length = cost + rows.cost * (path != EXAMPLES), length + rows.length
            keyed[path] = rows, None
            if cost <= _MAX_BYTES_HASHED and length <= _MAX_ROWS:
                with contextlib.suppress(TypeError, ValueError):
                    keyed[path] = rows, rows.keys()
        return keyed


def is_relabelled(saved: Mapping[str, Json], now: Mapping[str, Json]) -> bool:
    """Whether labels have moved, but not with any other collection, as a shuffle would move them.

    Each class then has as many examples as before, but other ones.
    """
    has_moved = saved["order"] != now["order"] and saved["pairs"] and now["pairs"]
    return bool(has_moved) and {*saved["pairs"]}.isdisjoint(now["pairs"])


def _has_few_values(keys: Keys) -> bool:
    return 2 * int(np.count_nonzero(np.diff(np.sort(keys)))) < len(keys)


def _is_permutation(value: Any) -> bool:
    if hugging_face.is_table(value):
        return False
    is_ints = type(value[0]) is int if isinstance(value, list | tuple) else np.ndim(value) == 1
    is_ints = is_ints and np.asarray(value).dtype.kind in "iu"
    return is_ints and np.array_equal(np.sort(value), np.arange(len(value)))


def _counters(data: object) -> dict[str, int]:
    is_own = not is_from(data, "datasets", "grain")
    attributes = [*getattr(data, "__dict__", {}).items()] if is_own else []
    return {name: value for name, value in attributes if type(value) is int}


def _summary(value: Any, rows: Rows, keys: Keys | None) -> dict[str, Json]:
    if keys is None:
        return {"length": rows.length, "rows": None, "order": None}
    digest = row_keys.in_any_order(keys)
    is_listed = isinstance(value, list | tuple | np.ndarray) and len(value) == len(keys)
    if is_listed and isinstance(value[0], str | os.PathLike):  # Files may change under their names.
        names = (value[index] for index in np.argsort(keys)[:_FILES_SAMPLED])
        paths = (name for name in names if isinstance(name, str | os.PathLike))
        digest += sum(map(os.path.getsize, filter(os.path.isfile, paths)))
    return {"length": rows.length, "rows": f"{digest:x}", "order": f"{row_keys.in_order(keys):x}"}
