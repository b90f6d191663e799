"""Detects and records the freezing and unfreezing of layers, for a resumed run to replay."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from orbitlite._base.types import Json, Model, Nest
from orbitlite._compat import models
from orbitlite._variables.paths import nodes_of


class TrainableChange(NamedTuple):
    """The new `trainable` of some layers of a Trainer, or of some variables of Keras 3.

    Attributes:
        places: The layers' indices in `models.freezable`. Checkpoints of format 1 have only these.
        paths: The layers' paths, which hold even if the layers are created in another order.
        is_shallow: Whether a layer's sublayers and variables keep their own flags.
    """

    places: Sequence[int]
    trainable: bool
    paths: Sequence[str] = ()
    is_shallow: bool = False

    @classmethod
    def of(
        cls, layers: Nest, trainable: bool, parts: Mapping[str, object], is_shallow: bool = False
    ) -> "TrainableChange":
        """Returns the change for `layers`, or raises ValueError if one is not inside `parts`."""
        if not isinstance(trainable, bool):
            raise ValueError(f"`trainable` is {trainable!r}. Use True or False.")
        places = {id(one): place for place, one in enumerate(models.freezable(*parts.values()))}
        paths = {id(one): path for path, one in _by_path(parts).items()}
        for layer in (layers := tf.nest.flatten(layers)):
            if id(layer) not in places:
                raise ValueError(f"`layers` holds {layer!r}. Use layers of the Trainer's models.")
        named = [paths.get(id(layer), "") for layer in layers]
        return cls([places[id(layer)] for layer in layers], trainable, named, is_shallow)

    def apply(self, parts: Mapping[str, object]) -> None:
        """Sets the flags. A model that has too few layers will be refused by its checkpoint."""
        known, everyone = _by_path(parts), models.freezable(*parts.values())
        chosen = [everyone[place] for place in sorted(self.places) if place < len(everyone)]
        if self.paths and known.keys() >= set(self.paths):
            chosen = [known[path] for path in self.paths]
        for one in chosen:
            if self.is_shallow:
                models.set_own_trainable(one, self.trainable)
            else:
                one.trainable = self.trainable

    def to_json(self) -> list[Json]:
        """Returns the constructor's arguments, as a checkpoint stores them."""
        return [[*self.places], self.trainable, [*self.paths], *[True] * self.is_shallow]


def _appended(
    history: Sequence[TrainableChange], change: TrainableChange
) -> tuple[TrainableChange, ...]:
    """Appends `change`, but drops a repeated cycle, so that alternating phases add nothing."""
    longer = (*history, change)
    for period in range(1, len(longer) // 2 + 1):
        cycle = longer[-period:]
        if cycle == longer[-2 * period : -period] and all(one.is_shallow for one in cycle):
            return longer[:-period]
    return longer


class TrainableFlags:
    """A snapshot of the `trainable` flags of some models, and of the number of their weights.

    Comparing with the snapshot walks no model, so it is cheap enough for each loop.
    """

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = [*owners]
        self._list()
        self.accept()

    def accept(self) -> None:
        """Takes a new snapshot."""
        if self.grown():
            self._list()
        self._seen = [one.trainable for one in self._freezable]

    def grown(self) -> list[Model]:
        """Returns the layers that have gained weights since the snapshot."""
        counts = zip(self._layers, self._counts, strict=True)
        return [layer for layer, count in counts if models.count_own_weights(layer) != count]

    def changed(self) -> list[Any]:
        """Returns the layers and variables that have been frozen or unfrozen since the snapshot."""
        pairs = zip(self._freezable, self._seen, strict=True)
        return [one for one, seen in pairs if one.trainable != seen]

    def _list(self) -> None:
        self._layers = models.all_layers(*self._owners)
        self._counts = [models.count_own_weights(layer) for layer in self._layers]
        self._freezable = models.freezable(*self._owners)


class FreezingHistory:
    """The changes of `trainable` during one Trainer's run.

    Args:
        parts: Returns the Trainer's models and other parts, by attribute path.

    Attributes:
        changes: The changes so far, oldest first. Checkpoints hold them.
    """

    def __init__(self, parts: Callable[[], Mapping[str, object]]) -> None:
        self._parts = parts
        self._flags = TrainableFlags(())
        self.changes: tuple[TrainableChange, ...] = ()

    def watch(self) -> None:
        """Starts to look for flags that the program sets directly."""
        self._flags = TrainableFlags(self._parts().values())

    def accept_flags(self) -> None:
        """Takes the flags as they are now, without recording a change."""
        self._flags.accept()

    def apply(self, change: TrainableChange) -> None:
        """Sets the flags that `change` names, and records it."""
        change.apply(self._parts())
        self.accept_flags()
        self.changes = _appended(self.changes, change)

    def unrecorded(self) -> list[TrainableChange]:
        """Returns the changes that the program has made directly. Raises if a layer has grown."""
        if grown := self._flags.grown():
            raise ValueError(
                f"The layer {grown[0].name!r} has got new weights since the Trainer was built, as "
                "from `enable_lora`, and a resumed run could not add them again. Do that before "
                "you make the Trainer, or make a new Trainer with a new optimizer and folder."
            )
        changed = self._flags.changed()
        return [
            TrainableChange.of(layers, flag, self._parts(), is_shallow=True)
            for flag in (False, True)
            if (layers := [one for one in changed if one.trainable == flag])
        ]


def _by_path(parts: Mapping[str, object]) -> dict[str, Any]:
    """Returns the layers and variables of `parts` by path, without any ambiguous path."""
    pairs = [
        (f"{name}/{node.path}", node.value)
        for name, part in parts.items()
        if models.outermost_layers(part)
        for node in nodes_of(part)
    ]
    found = dict(pairs)
    shared = {path for path, one in pairs if found[path] is not one}
    return {path: one for path, one in found.items() if path not in shared}
