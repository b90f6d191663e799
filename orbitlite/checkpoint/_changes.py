"""Compares a checkpoint's config and optimizers with those of the program that restores it."""

from collections.abc import Iterator, Mapping

from absl import logging

from orbitlite._base.redaction import hide_resolved, redact_config
from orbitlite._base.types import Json
from orbitlite.checkpoint._errors import Mismatch

# An optimizer's state starts from these, or is counted in them, so a run cannot change them.
_FIXED = ("initial_accumulator_value", "initial_scale", "gradient_accumulation_steps")


def changed_values(old: Mapping[str, Json], new: Mapping[str, Json]) -> dict[str, Json]:
    """Returns both values under each path, such as `a/b`, at which two nested dicts differ.

    Keys that only one dict has are left out.
    """
    before, after = dict(_flattened(old, "/")), dict(_flattened(new, "/"))
    return {k: (was, after[k]) for k, was in before.items() if k in after and after[k] != was}


def log_config_changes(old: Mapping[str, Json], new: Mapping[str, Json]) -> None:
    """Warns of the settings that differ between two configs, and shows no credentials."""
    old, new = redact_config(old), redact_config(new)
    before, after = (
        {key: repr(value) for key, value in _flattened(config, ".")}
        for config in (hide_resolved(old, new), new)
    )
    changes = [
        f"{key}: {before.get(key, 'not set')} -> {after.get(key, 'not set')}"
        for key in {**before, **after}
        if before.get(key, "None") != after.get(key, "None")
    ]
    if changes:
        logging.warning("The config differs from the checkpoint's. %s.", "; ".join(changes))


def check_optimizers(path: str, saved: Mapping[str, Json], live: Mapping[str, Json]) -> str:
    """Returns a sentence that lists the optimizers' changed arguments, or "" if there are none.

    Raises:
        Mismatch: If the saved slots depend on one of the changed arguments.
    """
    found = []
    for name, (old, new) in changed_values(saved, live).items():
        if name.rpartition("/")[2] in _FIXED:
            raise Mismatch(
                f"`{name}` is {new}, but {path} was trained with {old}, on which the optimizer's "
                "state rests. Nothing was loaded. Set it back, or use a new folder. "
                "`orbitlite.warm_start` loads a model's weights alone."
            )
        found.append(f"`{name}` was {old} and is {new}")
    return f" Since that run, {', '.join(found)}." if found else ""


def _flattened(nest: Mapping[str, Json], separator: str) -> Iterator[tuple[str, Json]]:
    for name, value in nest.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}{separator}{k}", v) for k, v in _flattened(value, separator))
        else:
            yield name, value
