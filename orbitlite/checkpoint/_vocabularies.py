"""Stops a resume if a vocabulary has changed, since the saved weights would mean other tokens.

A vocabulary is any state that decides which weight an input reaches, and that no variable holds:
a static lookup table, a tokenizer's tokens, the boundaries of bins. A manifest has a hash of each.
"""

import collections
import functools
import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.errors import CheckpointError
from orbitlite._compat.detect import is_keras
from orbitlite._compat.variables import is_variable, stored_variable, variables_of
from orbitlite._input.tfdata.lookup_tables import CapturedTable, tables_in
from orbitlite.checkpoint._errors import listed
from orbitlite.checkpoint._manifest import VocabularyRecord

# Takes an object that holds a vocabulary, and returns the object that is the vocabulary, or None.
_Getter = Callable[[Any], Any]
_IN_A_TOKENIZER = ("vocabulary", "merges", "proto")


class VocabularyChanged(CheckpointError, ValueError):
    """A lookup layer, table or tokenizer maps its inputs otherwise than in the saved run."""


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
        found = [(name, get(holder)) for name, holder, get in self._holders]
        present = {id(value): (name, value) for name, value in found[::-1] if value is not None}
        self._hashed = {
            key: self._hashed.get(key) or (value, _size_and_hash(value))
            for key, (_, value) in present.items()
        }
        return [VocabularyRecord(name, *self._hashed[key][1]) for key, (name, _) in present.items()]

    def check(self, path: str, saved: Sequence[VocabularyRecord]) -> None:
        """Raises `VocabularyChanged` if another one has replaced a vocabulary `saved` in `path`.

        They are paired by content, since the names of layers can differ between two processes. So
        adding a vocabulary is allowed, and so is dropping one.
        """
        live = self.records() if saved else []
        new, gone = _without(live, saved), _without(saved, live)
        if not (new and gone):
            return
        changes = [_describe_change(record, gone) for record in new]
        raise VocabularyChanged(
            f"A vocabulary is not the one that {path} was trained with: {listed(changes, '; ')}. "
            "The saved weights would belong to other inputs, so nothing was loaded. Give it the "
            "vocabulary of that run, in the same order: save it to a file in place of calling "
            "`adapt` at each start, and sort one that comes from a `set`. Or train in a new "
            "folder, from the weights that `orbitlite.warm_start` loads."
        )

    @functools.cached_property
    def _holders(self) -> list[tuple[str, Any, _Getter]]:
        seen: set[int] = set()
        found = [each for owner in self._owners for each in _holders_in(owner, "", seen)]
        for table in tables_in(*self._datasets()):
            name = f"`{table.layer}`" if table.layer else "a lookup table"
            found.append((f"{name} in the input pipeline", table, _itself))
        return found


def _holders_in(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any, _Getter]]:
    """Yields the holders of vocabularies among `value` and its parts. `name` is its attribute's."""
    if id(value) in seen:
        return
    seen.add(id(value))
    is_layer = is_keras(value, "layers.Layer")
    if isinstance(value, tf.lookup.StaticHashTable):
        yield f"the lookup table `{name}`" if name else "a lookup table", value, _itself
    elif is_layer and (getters := _getters_of(value)):
        label = f"the {type(value).__name__} `{value.name}`"
        yield from ((label, value, get) for get in getters)
    elif is_layer or isinstance(value, tf.Module | tf.lookup.StaticVocabularyTable):
        # Public attributes come first, as they give the better name.
        for key, part in sorted(vars(value).items(), key=lambda item: item[0].startswith("_")):
            for label, holder, get in _holders_in(part, name if key[:1] == "_" else key, seen):
                if is_keras(value, "layers.TextVectorization"):  # Its inner layer has no name.
                    label = f"the TextVectorization `{value.name}`"
                yield label, holder, get
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            if isinstance(part, str | bytes | int | float):
                break  # It may be a vocabulary of millions.
            yield from _holders_in(part, name, seen)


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
    if isinstance(vocabulary, Mapping):
        vocabulary = sorted(vocabulary.items())
    if not isinstance(vocabulary, bytes):
        vocabulary = vocabulary.numpy().tolist() if tf.is_tensor(vocabulary) else [*vocabulary]
        vocabulary = [each.item() if isinstance(each, np.generic) else each for each in vocabulary]
    return len(vocabulary), hashlib.sha256(repr(vocabulary).encode()).hexdigest()[:16]


def _describe_change(record: VocabularyRecord, gone: Sequence[VocabularyRecord]) -> str:
    sizes = {old.size for old in gone if old.name == record.name or len(gone) == 1}
    if len(sizes) == 1 and record.size not in sizes:
        return f"{record.name} has {record.size} entries, where it had {sizes.pop()}"
    return f"{record.name} has other entries, or another order"


def _without(
    records: Sequence[VocabularyRecord], others: Sequence[VocabularyRecord]
) -> list[VocabularyRecord]:
    """Returns the `records` that are left after each of `others` has taken one with its hash."""
    counts, left = collections.Counter(each.hash for each in others), []
    for record in records:
        counts[record.hash] -= 1
        left += [record] if counts[record.hash] < 0 else []
    return left
