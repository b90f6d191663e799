"""Stops a resume if a vocabulary has changed, since the saved weights would mean other tokens.

A vocabulary is any state that decides which weight an input reaches, and that no variable holds:
a static lookup table, a tokenizer's tokens, the boundaries of bins. A manifest has a hash of each.
"""

import collections
import functools
import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base.errors import CheckpointError
from orbitlite._compat.detect import is_keras
from orbitlite._compat.variables import is_variable, stored_variable, variables_of
from orbitlite._input.tfdata.lookup_tables import CapturedBins, CapturedTable, bins_in, tables_in
from orbitlite._variables.paths import is_unnamed
from orbitlite.checkpoint._errors import listed
from orbitlite.checkpoint._manifest import VocabularyRecord
from orbitlite.checkpoint._matching import grouped, without_numbers

# Takes an object that holds a vocabulary, and returns the object that is the vocabulary, or None.
_Getter = Callable[[Any], Any]
_IN_A_TOKENIZER = ("vocabulary", "merges", "proto")
_PIPELINE = "pipeline/"


class VocabularyChanged(CheckpointError, ValueError):
    """A lookup layer, table or tokenizer maps its inputs otherwise than in the saved run."""


class _Holder(NamedTuple):
    """An `owner`, such as a layer, from which `get` takes a vocabulary. See `VocabularyRecord`."""

    name: str
    place: str
    owner: Any
    get: _Getter


class Vocabularies:
    """The vocabularies in `owners`, such as models, and in the pipelines that `datasets` returns.

    They are searched for at the first use, and each is hashed again only if it has been replaced.
    """

    def __init__(
        self, owners: Iterable[object], datasets: Callable[[], Iterable[tf.data.Dataset]] = tuple
    ) -> None:
        self._owners, self._datasets = [*owners], datasets
        self._hashed: dict[int, tuple[object, tuple[int, str]]] = {}

    def records(self) -> list[VocabularyRecord]:
        return [record for record, _ in self._live()]

    def check(self, path: str, saved: Sequence[VocabularyRecord]) -> None:
        """Raises `VocabularyChanged` if another one has replaced a vocabulary `saved` in `path`.

        Adding, dropping and moving one are allowed, and so are bins that `restore_bins` can set.
        """
        live = self.records() if saved else []
        pairs = [
            (old if old and _bins_to_restore(now, old) else now, old)
            for now, old in zip(live, _counterparts(live, saved), strict=True)
        ]
        kept = [now for now, _ in pairs]
        new, gone = _without(kept, saved), _without(saved, kept)
        changed = [(now, old) for now, old in pairs if old and old.hash != now.hash]
        if new and gone:
            changed = [(now, old or gone[0]) for now, old in pairs if now in new]
        if not changed:
            return
        changes = listed([_describe_change(*pair) for pair in changed], "; ")
        raise VocabularyChanged(
            f"A vocabulary is not the one that {path} was trained with: {changes}. "
            "The saved weights would belong to other inputs, so nothing was loaded. Give it the "
            "vocabulary of that run, in the same order: save it to a file in place of calling "
            "`adapt` at each start, and sort one that comes from a `set`. Or train in a new "
            "folder, from the weights that `orbitlite.warm_start` loads."
        )

    def restore_bins(self, saved: Sequence[VocabularyRecord]) -> None:
        """Gives each adapted `Discretization` layer its `saved` bins.

        `adapt` only estimates quantiles, so even the same data in another order gives other bins.
        """
        live = self._live() if saved else []
        counterparts = _counterparts([record for record, _ in live], saved)
        for (now, layer), old in zip(live, counterparts, strict=True):
            if old and (bins := _bins_to_restore(now, old)):
                logging.info("%s gets its saved bins back.", now.name.replace("the", "The", 1))
                layer.bin_boundaries = list(bins)

    def _live(self) -> list[tuple[VocabularyRecord, Any]]:
        """Returns the record and the owner of each vocabulary."""
        known, self._hashed, found = self._hashed, {}, []
        for name, place, owner, get in self._holders:
            if (value := get(owner)) is None or id(value) in self._hashed:
                continue
            self._hashed[id(value)] = known.get(id(value)) or (value, _size_and_hash(value))
            is_adapted = is_keras(owner, "layers.Discretization") and owner.num_bins is not None
            bins = [*map(float, value)] if is_adapted and np.isfinite(value).all() else None
            found.append((VocabularyRecord(name, *self._hashed[id(value)][1], place, bins), owner))
        # The order in which a function looks its features up means nothing.
        return sorted(found, key=lambda f: f[0].hash if f[0].place.startswith(_PIPELINE) else "")

    @functools.cached_property
    def _holders(self) -> list[_Holder]:
        seen: set[int] = set()
        found = [each for owner in self._owners for each in _holders_in(owner, "", seen)]
        datasets = [*self._datasets()]
        for kind, parts in (("a lookup table", tables_in), ("a set of bins", bins_in)):
            for part in parts(*datasets):
                name = f"`{part.layer}`" if part.layer else kind
                place = _PIPELINE + without_numbers(name)
                found.append(_Holder(f"{name} in the input pipeline", place, part, _itself))
        return found


def _holders_in(value: Any, name: str, seen: set[int]) -> Iterator[_Holder]:
    """Yields the holders of vocabularies among `value` and its parts. `name` is its attribute's."""
    if id(value) in seen:
        return
    seen.add(id(value))
    is_layer = is_keras(value, "layers.Layer")
    if isinstance(value, tf.lookup.StaticHashTable):
        label = f"the lookup table `{name}`" if name else "a lookup table"
        yield _Holder(label, label, value, _itself)
    elif is_layer and (getters := _getters_of(value)):
        yield from (_Holder(*_name_and_place(value, name), value, get) for get in getters)
    elif is_layer or isinstance(value, tf.Module | tf.lookup.StaticVocabularyTable):
        outer = "" if is_layer else name  # A model's places must not depend on what holds it.
        # Public attributes come first, as they give the better name.
        for key, part in sorted(vars(value).items(), key=lambda item: item[0].startswith("_")):
            for holder in _holders_in(part, outer if key[:1] == "_" else key, seen):
                if is_keras(value, "layers.TextVectorization"):  # Its inner layer has no name.
                    holder = _Holder(*_name_and_place(value, name), holder.owner, holder.get)
                yield holder
    elif isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        if not isinstance(next(iter(parts), None), str | bytes | int | float):  # Maybe millions.
            if isinstance(value, Mapping):
                parts = [value[key] for key in sorted(value, key=str)]
            for part in parts:
                yield from _holders_in(part, name, seen)


def _name_and_place(layer: Any, attribute: str) -> tuple[str, str]:
    name = f"the {type(layer).__name__} `{layer.name}`"
    return name, f"{attribute}/{type(layer).__name__}" if is_unnamed(layer) else name


def _getters_of(layer: Any) -> list[_Getter]:
    if is_keras(layer, "layers.StringLookup") or is_keras(layer, "layers.IntegerLookup"):
        return [lambda lookup: getattr(lookup, "lookup_table", None), _unsaved_idf_weights]
    if is_keras(layer, "layers.Discretization"):
        return [operator.attrgetter("bin_boundaries")]
    bases = ((cls.__module__.partition(".")[0], cls.__name__) for cls in type(layer).__mro__)
    names = _IN_A_TOKENIZER if ("keras_hub", "Tokenizer") in bases else ()
    return [operator.attrgetter(name) for name in names if name in vars(layer)]


def _unsaved_idf_weights(layer: Any) -> Any:
    """Returns a lookup layer's idf weights, unless they are among its variables, and so saved."""
    if not is_variable(weights := getattr(layer, "idf_weights", None)):
        return None
    is_saved = any(stored_variable(v) is stored_variable(weights) for v in variables_of(layer))
    return None if is_saved else layer.idf_weights_const


def _itself(value: Any) -> Any:
    return value


def _size_and_hash(vocabulary: Any) -> tuple[int, str]:
    if isinstance(vocabulary, tf.lookup.StaticHashTable | CapturedTable):
        with tf.init_scope(), tf.device("CPU:0"):
            keys, values = vocabulary.export()
            if not (size := len(keys)):
                return 0, ""
            pairs = tf.concat([tf.fingerprint(keys), tf.fingerprint(values)], axis=1)
            hashes = tf.fingerprint(pairs).numpy().view("<u8")
        return size, f"{int(hashes.sum()):016x}"  # A sum, since a table has no order.
    if isinstance(vocabulary, CapturedBins):
        vocabulary = vocabulary.boundaries
    if isinstance(vocabulary, Mapping):
        vocabulary = sorted(vocabulary.items())
    if not isinstance(vocabulary, bytes):
        vocabulary = vocabulary.numpy().tolist() if tf.is_tensor(vocabulary) else [*vocabulary]
        vocabulary = [each.item() if isinstance(each, np.generic) else each for each in vocabulary]
        # A pipeline's bins are in single precision, and must equal those of their layer.
        vocabulary = [float(np.float32(x)) if isinstance(x, float) else x for x in vocabulary]
    return len(vocabulary), hashlib.sha256(repr(vocabulary).encode()).hexdigest()[:16]


def _counterparts(
    live: Sequence[VocabularyRecord], saved: Sequence[VocabularyRecord]
) -> list[VocabularyRecord | None]:
    """Returns for each of `live` the saved record in its place, or None if that cannot be told."""
    before, now = (grouped(records, lambda record: record.place) for records in (saved, live))
    queues = {place: iter(old) for place, old in before.items() if len(old) == len(now[place])}
    return [next(queues[record.place]) if record.place in queues else None for record in live]


def _bins_to_restore(now: VocabularyRecord, old: VocabularyRecord) -> list[float] | None:
    is_alike = old.bins and now.bins and len(old.bins) == len(now.bins)
    return old.bins if is_alike and old.bins != now.bins else None


def _describe_change(now: VocabularyRecord, old: VocabularyRecord) -> str:
    if now.place == old.place and now.size != old.size:
        return f"{now.name} has {now.size} entries, where it had {old.size}"
    return f"{now.name} has other entries, or another order"


def _without(
    records: Sequence[VocabularyRecord], others: Sequence[VocabularyRecord]
) -> list[VocabularyRecord]:
    """Returns the `records` that are left after each of `others` has taken one with its hash."""
    counts, left = collections.Counter(each.hash for each in others), []
    for record in records:
        counts[record.hash] -= 1
        left += [record] if counts[record.hash] < 0 else []
    return left
