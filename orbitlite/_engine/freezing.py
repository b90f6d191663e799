"""Detects and records the freezing and unfreezing of layers, for a resumed run to replay."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._base.checks import require
from orbitlite._base.types import Json, Model, Nest
from orbitlite._compat import models
from orbitlite._variables.paths import nodes_of


class TrainableChange(NamedTuple):
    """One change of the `trainable` flag of some of a Trainer's layers or Keras 3 variables."""

    places: Sequence[int]  # Indices in `models.freezable`. Checkpoints of format 1 have no paths.
    trainable: bool
    paths: Sequence[str] = ()  # They hold even if the layers are created in another order.
    is_shallow: bool = False  # Whether a layer's sublayers and variables keep their own flags.

    def to_json(self) -> list[Json]:
        return [[*self.places], self.trainable, [*self.paths], *[True] * self.is_shallow]


class FreezingHistory:
    """Records each change of `trainable` in a run. `parts()` returns the Trainer's models by path.

    A direct `layer.trainable = ...` is detected by comparing with a snapshot of the flags. The
    comparison walks no model, so it is cheap enough for each training loop.
    """

    def __init__(self, parts: Callable[[], Mapping[str, object]]) -> None:
        self.changes: tuple[TrainableChange, ...] = ()  # Oldest first. Checkpoints hold them.
        self._parts = parts
        self._flags: list[tuple[Any, bool]] = []
        self._weight_counts: list[tuple[Model, int]] = []

    def watch(self) -> None:
        """Snapshots the layers' `trainable` flags and weight counts, to detect later changes."""
        layers = models.all_layers(*self._parts().values())
        self._weight_counts = [(layer, models.count_own_weights(layer)) for layer in layers]
        self._flags = [(one, one.trainable) for one in self._freezable()]

    def accept_flags(self) -> None:
        """Takes the current `trainable` flags as the baseline, without recording a change."""
        if self._grown():
            self.watch()
        self._flags = [(one, one.trainable) for one, _ in self._flags]

    def change_of(self, layers: Nest, trainable: bool, is_shallow: bool = False) -> TrainableChange:
        """Builds, without applying it, the change that sets `trainable` on a Trainer's `layers`."""
        require("trainable", trainable, isinstance(trainable, bool), "Use True or False")
        places = {id(one): place for place, one in enumerate(self._freezable())}
        paths = {id(one): path for path, one in self._by_path().items()}
        for layer in (layers := tf.nest.flatten(layers)):
            if id(layer) not in places:
                raise ValueError(f"`layers` holds {layer!r}. Use layers of the Trainer's models.")
        named = [paths.get(id(layer), "") for layer in layers]
        return TrainableChange([places[id(x)] for x in layers], trainable, named, is_shallow)

    def apply(self, change: TrainableChange) -> None:
        """Applies and records `change`. Skips unknown layers: a restore rejects such a model."""
        known, everyone = self._by_path(), self._freezable()
        chosen = [everyone[place] for place in sorted(change.places) if place < len(everyone)]
        if change.paths and known.keys() >= set(change.paths):
            chosen = [known[path] for path in change.paths]
        for one in chosen:
            if change.is_shallow:
                models.set_own_trainable(one, change.trainable)
            else:
                one.trainable = change.trainable
        self.accept_flags()
        self.changes = _without_repeat((*self.changes, change))

    def unrecorded(self) -> list[TrainableChange]:
        """Returns the `trainable` changes since the snapshot. Raises if a layer gained weights."""
        if grown := self._grown():
            raise ValueError(
                f"The layer {grown[0].name!r} has got new weights since the Trainer was built, as "
                "from `enable_lora`, and a resumed run could not add them again. Do that before "
                "you make the Trainer, or make a new Trainer with a new optimizer and folder."
            )
        changed = [one for one, seen in self._flags if one.trainable != seen]
        return [
            self.change_of(layers, flag, is_shallow=True)
            for flag in (False, True)
            if (layers := [one for one in changed if one.trainable == flag])
        ]

    def _grown(self) -> list[Model]:
        return [layer for layer, n in self._weight_counts if models.count_own_weights(layer) != n]

    def _freezable(self) -> list[Any]:
        return models.freezable(*self._parts().values())

    def _by_path(self) -> dict[str, Any]:
        """Returns the Trainer's layers and variables by path, omitting any path that two share."""
        owners = ((name, x) for name, x in self._parts().items() if models.outermost_layers(x))
        pairs = [(f"{name}/{n.path}", n.value) for name, owner in owners for n in nodes_of(owner)]
        found = dict(pairs)
        shared = {path for path, one in pairs if found[path] is not one}
        return {path: one for path, one in found.items() if path not in shared}


def _without_repeat(changes: tuple[TrainableChange, ...]) -> tuple[TrainableChange, ...]:
    """Drops a final cycle of changes that repeats the one before, to keep the history short."""
    for period in range(1, len(changes) // 2 + 1):
        cycle = changes[-period:]
        if cycle == changes[-2 * period : -period] and all(one.is_shallow for one in cycle):
            return changes[:-period]
    return changes
