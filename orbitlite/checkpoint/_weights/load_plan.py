"""Decides what `warm_start` loads into each weight, and finds all mismatches before it loads."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from orbitlite._base import regions
from orbitlite._base.checks import unmatched
from orbitlite._base.types import Json
from orbitlite.checkpoint import _matching, _private
from orbitlite.checkpoint._errors import Mismatch, listed
from orbitlite.checkpoint._manifest import VariableRecord
from orbitlite.checkpoint._weights import keras_layout
from orbitlite.checkpoint._weights.stored import LazyArray, LiveModel, StoredWeights, nesting


class LoadReport(str):
    """What `warm_start` did. As a string, it is the path of the checkpoint or the file.

    Attributes:
        loaded: The paths of the model's weights that have new values.
        skipped: The model's paths and the source's names that `skip` left out.
        missing: The paths of the model's weights that the source lacks. They are as they were.
        unused: The names in the source that no weight took.
        reset: The LoRA factors that were set to zero, since their kernel came without an adapter.
    """

    def __init__(self, path: str) -> None:
        self.loaded: list[str] = []
        self.skipped: list[str] = []
        self.missing: list[str] = []
        self.unused: list[str] = []
        self.reset: list[str] = []

    def __repr__(self) -> str:
        others = {kind: getattr(self, kind) for kind in ("skipped", "missing", "unused", "reset")}
        lines = [f"{kind.title()}: {listed(names)}." for kind, names in others.items() if names]
        return " ".join([f"Loaded {len(self.loaded)} weights from {self}.", *lines])


class LoadPlan:
    """The stored array that each of a model's variables will get from `warm_start`.

    A *path* is that of a variable of the model, and a *name* is that of an array of the source.
    `arrays` has the array for each path. `loaders` has each layer that loads itself, with the
    arrays to give it, and `left_to_loaders` the paths of the variables that those layers set.
    """

    def __init__(
        self,
        live: LiveModel,
        source: StoredWeights,
        rename: Mapping[str, str],
        skip: Sequence[str],
        transpose: Mapping[str, bool],
        lora_alpha: float | None,
    ) -> None:
        self._live, self._ours, self._source = live, live.records, source
        self._rename, self._skip, self._transpose = rename, skip, transpose
        self.adapters = [
            (live.path_of(base), live.path_of(a), live.path_of(b), scale)
            for base, a, b, scale in keras_layout.adapters_of(live.model)
        ]
        renamed = _renamed(source.arrays, rename)
        self._new_names = {name: new for new, name in renamed.items()}
        for setting, patterns in {"skip": skip, "transpose": transpose}.items():
            _check_found(setting, patterns, [*self._ours, *source.arrays, *renamed])

        self.arrays: dict[str, LazyArray] = {}
        self.loaders: list[tuple[Any, dict[str, LazyArray]]] = []
        self.left_to_loaders: list[str] = []
        self.report = LoadReport(source.path)
        self._pair(renamed)
        self._choose_arrays()
        self._of_unknown_alpha: list[str] = []
        self._fit_adapters(lora_alpha)

    def check(self, is_strict: bool) -> None:
        """Raises Mismatch if an array does not fit its variable, or could load in several ways.

        With `is_strict`, or if nothing would load, a missing or unused weight is an error too.
        """
        faults = [
            f"`{path}` is {self._ours[path]} here, but `{self._pairs[path]}` is {array} in it"
            for path, array in self.arrays.items()
            if not _fits(array, self._ours[path])
        ]
        unused = [name for name in self.report.unused if name not in self._outside]
        if is_strict or not self.report.loaded:
            faults += [f"it lacks {listed(self.report.missing)}"] * bool(self.report.missing)
            faults += [f"the model lacks {listed(unused)}"] * bool(unused)
        if faults:
            raise Mismatch(
                f"{self._source.path} does not fit: {listed(faults, '; ')}. Nothing was loaded. "
                "Name what is meant to differ in `skip`, or match names with `rename`. With "
                "`strict=False`, whatever has no partner is passed over."
            )
        self._check_positions(unused)
        self._check_squares()
        if self._of_unknown_alpha:
            raise Mismatch(
                f"{self._source.path} does not record the `lora_alpha` of its adapters, on which "
                f"their effect depends: {listed(self._of_unknown_alpha)}. Nothing was loaded. Pass "
                "the `lora_alpha` that they were trained with. If none was set, it is their rank."
            )

    def _pair(self, renamed: Mapping[str, str]) -> None:
        ours, source = self._ours, self._source
        wanted = {path: path for path in ours} | {n: path for path, n in source.aliases.items()}
        weights = sum(stored.role == "weight" for stored in ours.values())
        theirs = {new for new, name in renamed.items() if name not in source.optional}
        # Neither side need have the adapters that the other has.
        ours_within, theirs_within = nesting(wanted, theirs, weights - 2 * len(self.adapters))
        left = {new: name for new, name in renamed.items() if new.startswith(theirs_within)}
        self._outside = set(renamed.values()) - set(left.values())

        def in_source(names: Iterable[str]) -> dict[str, str]:
            within = (name for name in names if name.startswith(ours_within))
            return {name: theirs_within + name.removeprefix(ours_within) for name in within}

        self._stores: list[tuple[Any, dict[str, str]]] = []
        for label, start in in_source(source.loaders).items():
            keys = [new.removeprefix(start) for new in left if new.startswith(start)]
            if store := {key: left.pop(start + key) for key in keys if "/" not in key}:
                self._stores.append((source.loaders[label], store))
        self._pairs: dict[str, str] = {}
        self._sought: dict[str, str] = {}  # The name that each path would have in the source.
        for known_as, new in in_source(wanted).items():
            path = wanted[known_as]
            self._sought[path] = new
            if path not in self._pairs and new in left:
                self._pairs[path] = left.pop(new)

    def _choose_arrays(self) -> None:
        source, report = self._source, self.report
        self_loaded = self._choose_loaders()
        for path, stored in self._ours.items():
            name, is_weight = self._pairs.get(path), stored.role == "weight"
            if self._matches(self._skip, path, name) or self_loaded.get(path) is False:
                report.skipped += [path] * is_weight
            elif path in self_loaded:
                self.left_to_loaders.append(path)
                report.loaded += [path] * is_weight
            elif name is None:
                report.missing += [path] * is_weight
            elif is_weight or _fits(source.arrays[name], stored):
                array, patterns = source.arrays[name], self._matches(self._transpose, path, name)
                if patterns and self._transpose[patterns[0]]:
                    array = _transposed(array, stored.shape)
                self.arrays[path] = array
                report.loaded += [path] * is_weight
        settled = {*self._pairs.values(), *source.optional}
        settled.update(name for _, store in self._stores for name in store.values())
        for name in (name for name in source.arrays if name not in settled):
            is_skipped = self._matches(self._skip, None, name)
            (report.skipped if is_skipped else report.unused).append(name)

    def _choose_loaders(self) -> dict[str, bool]:
        """Lists self-loading layers in `loaders`. Maps their weights to False if skipped."""
        found: dict[str, bool] = {}
        for layer, store in self._stores:
            paths = [*filter(None, map(self._live.path_of, _private.own_variables_of(layer)))]
            is_skipped = any(self._matches(self._skip, None, name) for name in store.values())
            is_skipped |= bool(paths) and all(self._matches(self._skip, p, None) for p in paths)
            if not is_skipped:
                self.loaders.append((layer, {k: self._source.arrays[n] for k, n in store.items()}))
            found |= dict.fromkeys(paths, not is_skipped)
        return found

    def _fit_adapters(self, lora_alpha: float | None) -> None:
        """Rescales or resets LoRA factors, so that each layer computes what the saved one did."""
        report = self.report
        for base, a, b, scale in self.adapters:
            if b in self.arrays:
                given = lora_alpha and lora_alpha / self._ours[b].shape[0]
                if (saved := self._source.lora_scales.get(self._pairs[b], given)) is None:
                    self._of_unknown_alpha.append(b)
                elif scale and saved != scale and _fits(self.arrays[b], self._ours[b]):
                    self.arrays[b] = self.arrays[b].cast(tf.float64).scaled(saved / scale)
            elif base in self.arrays and a in report.missing and b in report.missing:
                # Keras zeroes both factors, after which neither ever gets a gradient.
                zeros = tf.zeros(self._ours[b].shape, self._ours[b].dtype)
                self.arrays[b] = LazyArray.of_tensor(zeros)
                report.missing = [path for path in report.missing if path not in (a, b)]
                report.reset.append(b)

    def _check_positions(self, unused: Sequence[str]) -> None:
        """Raises if layers are paired by position, and their shapes allow another pairing."""
        source, ours = self._source, self._ours
        by_default = [
            path
            for path in self.report.loaded
            if path in self._pairs and not self._matches(self._rename, None, self._pairs[path])
        ]
        renamed = {path: source.renamed[path] for path in by_default if path in source.renamed}
        if twins := _matching.twin_layers({path: ours[path].shape for path in renamed}):
            were = [f"`{path}` has the place of `{renamed[path]}`" for path in twins]
            raise Mismatch(
                f"{source.path} has other names for layers of the same shapes, so they may have "
                f"changed places: {listed(were, '; ')}. Nothing was loaded. Say which is which "
                f"with `rename`. Its names are {listed([self._pairs[path] for path in twins])}."
            )

        def known_as(path: str) -> str | None:
            """Returns the name that the file would give a missing weight, or None if unknown."""
            if path in source.aliases:
                return self._sought[path]
            return None if source.is_by_position else path

        missing = [path for path in self.report.missing if path in self._sought]
        if spare := _matching.rival_layers(
            {name: ours[path].shape for path in by_default for name in (path, self._pairs[path])},
            [
                {name: (self._new_names[name], source.arrays[name].shape) for name in unused},
                {path: (known_as(path), ours[path].shape) for path in missing},
            ],
            [*self._new_names.values(), *ours],
            None if source.is_by_position else self._live.layer_classes,
        ):
            raise Mismatch(
                f"Layers go by their places in {source.path}, and {listed(spare)}, which found no "
                "partner, would fit where others did. Nothing was loaded. If those are the ones "
                "that were added or dropped, name them in `skip`. If not, use `rename`."
            )

    def _check_squares(self) -> None:
        """Raises for a square PyTorch kernel that `transpose` does not cover: it fits both ways."""
        if square := [
            path
            for path, name in self._pairs.items()
            if path in self.arrays
            and name in self._source.from_torch
            and not self._matches(self._transpose, path, name)
            and "embedding" not in path.rpartition("/")[2]  # They have one order in both libraries.
            and _fits_either_way(self.arrays[path].shape)
        ]:
            raise Mismatch(
                f"{self._source.path} is from PyTorch, and {listed(square)} would fit with the "
                "axes in either order. Nothing was loaded. Name the kernels of `nn.Linear` and of "
                'convolutions in `transpose`, as in `transpose=["kernel$"]`. For those that have '
                "Keras's order, as GPT-2's do, pass a dict: `transpose={\"kernel$\": False}`."
            )

    def _matches(self, patterns: Iterable[str], path: str | None, name: str | None) -> list[str]:
        names = [*filter(None, [path, name, self._new_names.get(name or "")])]
        return [pattern for pattern in patterns if any(re.search(pattern, each) for each in names)]


def _renamed(names: Collection[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Applies all `rename` patterns to `names` in one pass, and maps each new name to the old."""
    _check_found("rename", rename, names)
    patterns = {re.compile(pattern): new for pattern, new in rename.items()}
    renamed: dict[str, str] = {}
    for name in names:
        matches = [(match, new) for p, new in patterns.items() for match in p.finditer(name)]
        new, done = "", 0
        for match, template in sorted(matches, key=lambda pair: pair[0].start()):
            if match.start() >= done:
                new, done = new + name[done : match.start()] + match.expand(template), match.end()
        new += name[done:]
        if renamed.setdefault(new, name) != name:
            both = f"{renamed[new]!r} and {name!r}"
            raise Mismatch(f"`rename` turns both {both} into {new!r}. Rename the other too.")
    return renamed


def _fits(array: LazyArray, stored: VariableRecord) -> bool:
    dtype = tf.as_dtype(stored.dtype)
    is_castable = array.dtype == dtype or (array.dtype.is_floating and dtype.is_floating)
    return is_castable and tf.TensorShape(stored.shape).is_compatible_with(array.shape)


def _check_found(setting: str, patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not any(re.search(pattern, name) for name in names):
            known = dict.fromkeys(names)
            raise unmatched(setting, pattern, "weight", known, "Correct it, or drop it")


def _transposed(array: LazyArray, target: Json) -> LazyArray:
    """Turns PyTorch's `[out, in, *window]` into `[*window, in, out]`, for the shape `target`.

    A depthwise kernel is `[in * multiplier, 1, *window]`, and becomes `[*window, in, multiplier]`.
    """
    if len(array.shape) < 2:
        return array
    order = _keras_order(array.shape)

    def read(wanted: Sequence[regions.Region]) -> list[tf.Tensor]:
        there = [tuple(at[order.index(axis)] for axis in range(len(at))) for at in wanted]
        return [tf.transpose(value, order) for value in array.read(there)]

    shape = [array.shape[axis] for axis in order]
    is_kernel = target and len(target) >= 3 and None not in target and target[-2] != 1
    if is_kernel and shape == [*target[:-2], 1, target[-2] * target[-1]]:  # A depthwise one.
        return LazyArray.of_whole(
            target, array.dtype, lambda: tf.reshape(read([regions.WHOLE])[0], target)
        )
    return array._replace(shape=shape, read=read)


def _fits_either_way(shape: Json) -> bool:
    has_two_axes = sum(size > 1 for size in shape) > 1
    return has_two_axes and [shape[axis] for axis in _keras_order(shape)] == [*shape]


def _keras_order(shape: Json) -> list[int]:
    return [*range(2, len(shape)), 1, 0]
