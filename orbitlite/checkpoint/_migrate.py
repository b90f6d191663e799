"""Upgrades what earlier releases stored, so that all other code knows only the current form.

| Written by | Lacks | Upgraded by |
|---|---|---|
| 0.1.0 | Pieces: format 1 has each variable whole, in one bundle | `upgrade_json` |
| 0.1.0 | Paths, and the kind of optimizer that made each slot | `upgrade_variables` |
| 0.1.0 | The learning rate that the program gave | `hyperparameter_histories` |
| 0.2.0 and earlier | The slots of an optimizer inside another | `recorded_variables` |
| 0.2.0 and earlier | Whether training had finished on its data | `upgrade_state` |
| 0.2.0 and earlier | Seeds, and parts of the input's position | `upgrade_state`, `seed_of_fit` |

Upgrades happen in memory. The stored files stay readable by the release that wrote them. Some
gaps only their owners can fill: a Trainer's `seed` and `draws_by_row` and an action's `goal`, since
a user's subclass may nest those states in its own, and the `seeds` of a dataset that is not open.
"""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base.seeds import UNRECORDED
from orbitlite._base.types import Json
from orbitlite._input.feed import Feed
from orbitlite._input.resuming import ResumableInput
from orbitlite._input.user_step.own_iterators import IteratorState, OwnIterators
from orbitlite._variables.paths import stem_of
from orbitlite.checkpoint._hyperparameters import changed_values
from orbitlite.checkpoint._manifest import Manifest, Records, VariableRecord
from orbitlite.checkpoint._matching import grouped, without_numbers

_OF_HELD_OPTIMIZER = re.compile(r".+/held_\d+(?=/)")
_ITERATOR = "an iterator"
_FIELDS_OF_FORMAT_1 = ("name", "dtype", "shape")
_KEYS_NEW_IN_FORMAT_2 = ("keras_layers", "optimizers", "settings")
_DATASET, _PYTHON = "a dataset of global batches", "a Python source of global batches"


def upgrade_json(stored: dict[str, Json]) -> dict[str, Json]:
    """Converts a manifest's JSON, not yet validated, from format 1 to the current structure."""
    if stored["format"] > 1 or not isinstance(stored.get("variables"), dict):
        return stored

    def upgraded(key: str, fields: Json) -> Json:
        if not isinstance(fields, dict):
            return fields
        pieces = [{"bundle": stored.get("bundle"), "key": key}]
        return {**_as_in_format_1(fields), "key": key, "pieces": pieces}

    return {**stored, "variables": {k: upgraded(k, v) for k, v in stored["variables"].items()}}


def downgrade_json(stored: dict[str, Json]) -> dict[str, Json]:
    """Converts an upgraded manifest's JSON back to format 1, if it was stored in that format."""
    if stored["format"] > 1:
        return stored
    kept = {key: value for key, value in stored.items() if key not in _KEYS_NEW_IN_FORMAT_2}
    return {**kept, "variables": {k: _as_in_format_1(v) for k, v in stored["variables"].items()}}


def has_paths(manifest: Manifest) -> bool:
    """Whether a manifest lists its variables by path. Format 1 lists them by position."""
    return manifest.format > 1


def upgrade_variables(manifest: Manifest, live: Records) -> Manifest:
    """Fills in the paths and slot kinds that an old manifest lacks, from the `live` variables."""
    paths = {record.key: path for path, record in live.items()}

    def path_of(saved: str) -> str:
        if has_paths(manifest):
            return saved
        return paths.get(saved, f"{saved}#" if saved in live else saved)  # Never another's path.

    def upgraded(path: str, record: VariableRecord) -> VariableRecord:
        if (own := live.get(path if path in live else paths.get(record.key, ""))) is None:
            return record
        if own.made_by and not record.made_by:
            record = dataclasses.replace(record, made_by=_optimizer_of_slot(record, own))
        return record if has_paths(manifest) else dataclasses.replace(record, name=own.name)

    return dataclasses.replace(
        manifest,
        variables={path_of(n): upgraded(path_of(n), v) for n, v in manifest.variables.items()},
        trained_by={name: [*map(path_of, each)] for name, each in manifest.trained_by.items()},
        infinite=[*map(path_of, manifest.infinite)],
    )


def recorded_variables(manifest: Manifest, live: Records) -> Records:
    """Returns the `live` variables without those of held optimizers that `manifest` never saw."""
    held = {m[0] for record in live.values() if (m := _OF_HELD_OPTIMIZER.match(record.key))}
    unseen = tuple(f"{name}/" for name in held - manifest.optimizers.keys())
    return {
        p: v for p, v in live.items() if p in manifest.variables or not v.key.startswith(unseen)
    }


def pairs_by_position(manifest: Manifest, live: Records, saved: Records) -> dict[str, str] | None:
    """Maps `live` paths to `saved` names by variable order. Returns None unless in format 1."""
    if has_paths(manifest):
        return None
    names = {record.key: name for name, record in saved.items()}
    return {path: names[record.key] for path, record in live.items() if record.key in names}


def ambiguous_weights(
    manifest: Manifest, live: Records, variables: Mapping[str, tf.Variable]
) -> dict[str, str]:
    """Finds the weights that format 1 may mix up: of equal shapes, in layers that were renamed.

    Format 1 has the `tf.Variable`'s name. That name starts with the scope in which the variable was
    created, so only its end counts, and only where it is distinct in both file and program.

    Returns:
        For the path of each such weight, the saved name at the same index in the model's variables.
    """
    if has_paths(manifest):
        return {}
    weights = {p: v for p, v in live.items() if v.role == "weight" and v.key in manifest.variables}
    saved_names = {path: manifest.variables[record.key].name for path, record in weights.items()}

    def ends(path: str) -> tuple[str, ...]:
        both = (variables[path].name.removesuffix(":0"), saved_names[path])
        return tuple(without_numbers("/".join(name.split("/")[-2:])) for name in both)

    renamed = [path for path in weights if len({*ends(path)}) > 1]
    twins = grouped(renamed, lambda path: (str(live[path]), ends(path)[0].rpartition("/")[2]))
    return {
        path: saved_names[path]
        for alike in twins.values()
        if all(len({*side}) > 1 for side in zip(*map(ends, alike), strict=True))
        for path in alike
    }


def hyperparameter_histories(
    path: str, manifest: Manifest, config: Json, values: Mapping[str, tuple[float, float]]
) -> dict[str, Json]:
    """Returns the saved history, or None, of each hyperparameter that a restore has to set.

    `values` maps each name to `(restored value, program's value)`. An old checkpoint without
    histories cannot tell a rate that the user changed from one that a callback lowered, so the
    restored value stays, with a warning, unless the program's `config` shows the change.
    """
    if manifest.settings is not None:
        return {name: manifest.settings.get(name) for name in values}
    changes = changed_values(manifest.config or {}, config or {}).values()
    numbers = [pair for pair in changes if all(isinstance(v, int | float) for v in pair)]
    histories = {}
    for name, (restored, given) in values.items():
        if restored == given:
            continue
        if any(np.allclose(pair, [restored, given], rtol=1e-6, atol=0) for pair in numbers):
            histories[name] = {"value": restored, "given": {}, "found": {}}
        else:
            logging.warning(
                "`%s` is %g here, but goes on at %g: %s is too old to say whether the run had "
                "changed it. If you have, assign it after the restore, this once.",
                *(name, given, restored, path),
            )
    return histories


def seed_of_fit(manifest: Manifest) -> int:
    """Returns the seed that `fit` saved, or `UNRECORDED` for a checkpoint of the first release."""
    return (manifest.config or {}).get("seed", UNRECORDED)


def upgrade_state(
    owner: object, state: Json, states: Mapping[str, Json], is_final: bool = False
) -> Json:
    """Adds the keys that an older release's saved `state` lacks, for `owner.set_state`.

    This goes by missing keys and not by the format, which stayed 2 while these states grew.
    `states` has all saved states of the checkpoint, by key. `is_final`: it was its run's last.
    """
    state = _upgrade_input(owner, state, states)
    if isinstance(owner, ResumableInput) and "is_finished" not in state:
        # Which data came before this one was not recorded.
        return {**state, "is_finished": is_final, "earlier": [{"position": None}]}
    return state


def _upgrade_input(owner: object, state: Json, states: Mapping[str, Json]) -> Json:
    if isinstance(owner, OwnIterators) and not isinstance(state, Mapping):
        if isinstance(owner, IteratorState):
            state = [{"kind": _ITERATOR, "bookmark": {"iterator": state}}]
        return {"inputs": state and [*map(_upgrade_position, state)], "lost": None}
    if not isinstance(owner, Feed):
        return state
    is_of_dataset = "counts_at_start" in state.get("bookmark", ())
    if is_of_dataset and owner.source.identity == _PYTHON and state["kind"] in (_DATASET, _PYTHON):
        # `fit` saved a Python source as the dataset that it made of it, and counted passes itself.
        count = 0 if state["is_exhausted"] else state["batches"]
        bookmark = {"pass": states.get("epochs", {}).get("passes", 0), "count": count}
        return {**state, "kind": _PYTHON, "bookmark": bookmark}
    return _upgrade_position(state)


def _upgrade_position(position: dict[str, Json]) -> dict[str, Json]:
    """Adds the keys that an older release's input position lacks, each marked as not recorded."""
    if position.get("kind") == _ITERATOR:
        return {"mode": "unchecked", **position}
    if "cursor" in position:
        return {"seed": UNRECORDED, **position}
    if "counts_at_start" in (bookmark := position.get("bookmark") or {}):
        return {**position, "bookmark": {"pipeline": None, "seeds": None, **bookmark}}
    return position


def _as_in_format_1(fields: Mapping[str, Json]) -> dict[str, Json]:
    return {name: fields[name] for name in _FIELDS_OF_FORMAT_1 if name in fields}


def _optimizer_of_slot(saved: VariableRecord, live: VariableRecord) -> str | None:
    one, other = (
        [stem_of(part).lower().replace("adamw", "adam") for part in slot.name.split("/")]
        for slot in (saved, live)
    )
    is_same = one[0] in other or other[0] in one
    return live.made_by if is_same else f"one with the slot `{saved.name}`"
