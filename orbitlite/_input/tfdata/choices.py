"""What a process chooses of a pipeline's order: its seeds, buffers and the order of its files.

The same code may choose otherwise in another process, for instance by `seed=random.randint(...)`.
So a position holds the choices, and a resume rebuilds the pipeline with them.
"""

import functools
import hashlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._input import pipelines
from orbitlite._input.tfdata import epochs, opaque, splits, stages, tables
from orbitlite._input.tfdata.stages import argument_of, kind_of

_SEEDED = ("Shuffle", "ShuffleAndRepeat", "GlobalShuffle", "Random")
_INTERLEAVES = ("Interleave", "ParallelInterleave")
_LONGEST_CYCLE = 1 << 16
# The constructor's arguments that are choices, and so no part of a pipeline's identity.
SETTINGS = ("seed", "seed2", "buffer_size", "cycle_length")


class Choices(NamedTuple):
    """The choices of one pipeline, in the order of its stages."""

    settings: list[dict[str, int]]  # Of each stage that has any. Two seeds of 0 mean unseeded.
    orders: list[tf.Tensor | None]  # The `ranks` of each table, or None if it is sorted.

    def fit(self, other: "Choices") -> bool:
        """Whether both are of pipelines with the same kinds of stages."""
        keys = [[sorted(setting) for setting in each.settings] for each in (self, other)]
        return keys[0] == keys[1] and len(self.orders) == len(other.orders)


class Chooser:
    """Reads the choices of the user's pipeline `dataset`, and rebuilds it with others."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset, self.tables = dataset, tables.tables_in(dataset)
        self._stages = [s for s in stages.walk(dataset) if kind_of(s) in _SEEDED + _INTERLEAVES]
        self._deciding = set(map(id, splits.deciding(dataset)))
        # A mixture is unseeded and alike in each pass too, but `take` of it is rarely a split.
        skipped = set(map(id, splits.deciding(dataset, ["Skip"])))
        self._pinned = {id(s) for s in self._stages if kind_of(s) == "Shuffle"} & self._deciding
        self._pinned |= {id(s) for s in self._stages if kind_of(s) == "Random"} & skipped
        settings = [*map(self._settings_of, self._stages)]
        self.own = Choices(settings, [order_of(table.ranks) for table in self.tables])

    @property
    def split_seeds(self) -> list[list[int]]:
        """The two seeds of each shuffle that decides a split."""
        pairs = zip(self._stages, self.own.settings, strict=True)
        pinned = (own for s, own in pairs if id(s) in self._pinned and kind_of(s) == "Shuffle")
        return [[own["seed"], own["seed2"]] for own in pinned]

    def merged(self, base: Choices, other: Choices, ids: Collection[int]) -> Choices:
        """Returns `base`, but with the choices of `other` for the stages whose ids are in `ids`."""

        def pick(owners: list[Any], first: list[Any], second: list[Any]) -> list[Any]:
            triples = zip(owners, first, second, strict=True)
            return [b if id(owner) in ids else a for owner, a, b in triples]

        sources = [table.sources[0] for table in self.tables]
        settings = pick(self._stages, base.settings, other.settings)
        return Choices(settings, pick(sources, base.orders, other.orders))

    def kept_splits(self, choices: Choices) -> Choices:
        """Returns `choices`, but with the pipeline's own where they decide a split."""
        return self.merged(choices, self.own, self._deciding)

    def settle_splits(self, choices: Choices) -> None:
        """Applies those of `choices` that decide a split, in place. That outdates this object."""
        arguments = self._arguments(self.merged(self.own, choices, self._deciding))
        changed = [stage for stage in stages.walk(self._dataset) if id(stage) in arguments]
        splits.change_in_place(changed, arguments)

    def applied(self, choices: Choices) -> tf.data.Dataset:
        """Returns the pipeline with `choices`, but for those that decide a split."""
        arguments = self._arguments(self.kept_splits(choices))
        for stage, own in zip(self._stages, self.own.settings, strict=True):
            if id(stage) in self._pinned and not any(stages.seeds_of(stage)):
                arguments[id(stage)] = {"seed": (own["seed"], own["seed2"])}

        def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
            given = arguments.get(id(stage))
            return None if given is None else stages.remade(stage, inputs, **given)

        return stages.rebuild(self._dataset, edit)

    def for_next_pass(self, choices: Choices) -> Choices:
        """Returns `choices` with the program's own buffers, which only a begun pass cannot take."""
        pairs = zip(self.own.settings, choices.settings, strict=True)
        seeds = ("seed", "seed2")
        settings = [own | {key: old[key] for key in seeds if key in old} for own, old in pairs]
        return self.kept_splits(choices._replace(settings=settings))

    def is_seeded_here(self, stage: Any) -> bool:
        """Whether `stage`, of a remake of the pipeline, has no seed that the user gave it."""
        original = stages.original_of(stage)
        is_own = any(original is each for each in self._stages)
        return not (is_own and any(stages.seeds_of(original)))

    def _settings_of(self, stage: Any) -> dict[str, int]:
        if kind_of(stage) in _INTERLEAVES:
            return {"cycle_length": _cycle_length(stage)}
        seeds = stages.seeds_of(stage)
        if id(stage) in self._pinned and not any(seeds):
            # The program may have read its test set already, so the split has to stay as it is.
            seeds = epochs.drawn_seeds(stage)
        settings = {"seed": seeds[0], "seed2": seeds[1]}
        if kind_of(stage) in ("Shuffle", "ShuffleAndRepeat"):
            settings["buffer_size"] = int(argument_of(stage, "buffer_size"))
        return settings

    def _arguments(self, choices: Choices) -> dict[int, dict[str, Any]]:
        """Returns the constructor's arguments, by id, for each stage that `choices` changes."""
        arguments: dict[int, dict[str, Any]] = {}
        for stage, own, new in zip(self._stages, self.own.settings, choices.settings, strict=True):
            if new != own:
                seeds = {"seed": (new["seed"], new["seed2"])} if "seed" in new else {}
                arguments[id(stage)] = new | seeds
        for table, present, order in zip(self.tables, self.own.orders, choices.orders, strict=True):
            ranks = _ranks(order, table.size)
            if len(ranks) == table.size and not np.array_equal(ranks, _ranks(present, table.size)):
                arguments |= table.arguments_for(ranks)
        return arguments


def order_of(ranks: np.ndarray) -> tf.Tensor | None:
    """Returns a table's `ranks` as a position holds them."""
    if np.array_equal(ranks, np.arange(len(ranks))):
        return None
    with tf.device("CPU:0"):
        return tf.constant(ranks.astype(np.min_scalar_type(len(ranks))))


def seeded(dataset: tf.data.Dataset, seed_for: Callable[[Any], int]) -> tf.data.Dataset:
    """Returns `dataset` with seeds for each unseeded stage, which follow from `seed_for(stage)`."""
    random = [s for s in stages.walk(dataset) if kind_of(s) in _SEEDED or opaque.is_opaque(s)]
    places = {id(stage): place for place, stage in enumerate(random)}

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if id(stage) not in places:
            return None
        seed = derived(seed_for(stage), places[id(stage)])
        if opaque.is_opaque(stage):
            return opaque.seeded(stage, seed)
        return None if any(stages.seeds_of(stage)) else stages.remade(stage, inputs, seed=(seed, 1))

    return stages.rebuild(dataset, edit)


def derived(seed: int, index: int) -> int:
    """Returns the seed number `index` of many that follow from `seed`. It has 31 bits."""
    return int.from_bytes(hashlib.sha256(b"%d %d" % (seed, index)).digest()[:4], "little") >> 1


def _ranks(order: tf.Tensor | None, size: int) -> np.ndarray:
    return np.arange(size) if order is None else np.asarray(order).astype(np.int64)


def _cycle_length(interleave: Any) -> int:
    if (given := int(argument_of(interleave, "cycle_length"))) != tf.data.AUTOTUNE:
        return given
    is_parallel = kind_of(interleave) == "ParallelInterleave"
    calls = int(argument_of(interleave, "num_parallel_calls")) if is_parallel else None
    return _default_cycle_length(calls)


@functools.cache
def _default_cycle_length(num_parallel_calls: int | None) -> int:
    """Measures how many inputs `interleave` opens at once. That depends on the machine's cores."""

    @tf.autograph.experimental.do_not_convert
    def twice(index: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(index).repeat(2)

    options = pipelines.on_demand()
    options.deterministic = True
    probe = tf.data.Dataset.range(_LONGEST_CYCLE).interleave(twice, None, 1, num_parallel_calls)
    indices = enumerate(probe.with_options(options).as_numpy_iterator())
    return next(place for place, index in indices if place and not index)
