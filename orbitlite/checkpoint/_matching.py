"""Decides which saved variable each live variable is restored from."""

import dataclasses
from collections.abc import Mapping

from absl import logging

from orbitlite.checkpoint import _ambiguity
from orbitlite.checkpoint._errors import Mismatch, listed
from orbitlite.checkpoint._manifest import Records, VariableRecord


@dataclasses.dataclass
class VariableMatch:
    """How the live variables pair up with a checkpoint's.

    Attributes:
        pairs: For each live path, the saved path.
        faults: A message for each variable without a partner, or with another dtype or shape.
        guessed: The renamed weights that were paired by position, since no other pairing fits.
        ambiguous: The variables whose shapes allow another pairing, each with the name saved in its
            position. They must not be loaded by position.
        new_captures: The captured variables that have no partner, and keep their current values.
    """

    pairs: dict[str, str]
    faults: list[str]
    guessed: list[str]
    ambiguous: dict[str, str]
    new_captures: list[str]

    def warn(self, checkpoint: str) -> None:
        """Logs the weights that were renamed, and the captured variables that are new."""
        if self.new_captures:
            logging.warning(
                "The step uses variables that %s lacks, or has in another shape, and that start "
                "from the values that they have now: %s.",
                checkpoint,
                listed(self.new_captures),
            )
        if self.guessed:
            logging.warning(
                "Some weights have other names than in %s, and were matched by their place, as "
                "their shapes or numbers allow nothing else: %s.",
                checkpoint,
                listed(self.guessed, "; "),
            )


def match(ours: Records, saved: Records, *, may_guess: bool = True) -> VariableMatch:
    """Pairs the running program's variables with a checkpoint's, by path.

    With `may_guess`, the variables that are left over are paired by position, provided that this
    pairs all of them and no other pairing would fit.
    """
    common = [path for path in ours if path in saved]
    ambiguous = {path: saved[path].name for path in _ambiguity.among_unnamed(ours, saved, common)}
    ambiguous |= _ambiguity.among_captured(ours, saved)
    pairs = {p: p for p in common if ours[p].role != "captured" or ours[p].fits(saved[p])}
    new_captures = [f"`{p}`" for p in ours if ours[p].role == "captured" and p not in pairs]
    ours, saved = (
        {path: v for path, v in side.items() if path in pairs or not _is_optional(path, v)}
        for side in (ours, saved)
    )
    keys = {saved[path].key: path for path in saved if path not in pairs}
    by_position = {path: keys.get(ours[path].key, "") for path in ours if path not in pairs}
    renamed = {}
    if may_guess and len(by_position) == len(keys) and _differ_in_names(ours, saved, by_position):
        renamed = {own: old for own, old in by_position.items() if ours[own].role == "weight"}
        if twins := _ambiguity.among_renamed(ours, renamed):
            ambiguous |= {path: saved[renamed[path]].name for path in twins}
            renamed = {}
        else:
            pairs |= by_position

    taken = set(pairs.values())
    # A slot may have the right shape and another meaning, as SGD's momentum has for Lion.
    kinds = dict.fromkeys((ours[own].made_by, saved[old].made_by) for own, old in pairs.items())
    faults = [f"the optimizer is {a} here, but {b} in it" for a, b in kinds if a and b and a != b]
    faults += [f"{_named(p, ours[p])} is not in it" for p in ours if p not in pairs]
    faults += [f"{_named(p, saved[p])} is only in it" for p in saved if p not in taken]
    faults += [
        f"`{path}` is {ours[path]} here, but {saved[theirs]} in it"
        for path, theirs in pairs.items()
        if not ours[path].fits(saved[theirs])
    ]
    guessed = [f"`{ours[path].name}` from `{saved[old].name}`" for path, old in renamed.items()]
    return VariableMatch(pairs, faults, guessed, ambiguous, new_captures)


def ambiguity_error(path: str, ours: Records, ambiguous: Mapping[str, str]) -> Mismatch:
    """Returns the error for variables of equal shapes that may have swapped positions."""
    if weights := [own for own in ambiguous if ours[own].role != "captured"]:
        found = [f"`{ours[own].name}` has the place of `{ambiguous[own]}`" for own in weights]
        remedy = "Give the layers the names that they had, and make unnamed ones in the same order"
    else:
        found = [
            f"`{own}` may be the saved `{old}`" if own != old else f"`{own}` shares its name"
            for own, old in ambiguous.items()
        ]
        remedy = (
            "Give the variables that the step uses the names that they had, and any new one a "
            "`name` of its own, or accept this with `TrainerOptions(exact_resume=False)`"
        )
    return Mismatch(
        f"The checkpoint {path} fits in more than one way, as variables of the same shapes may "
        f"have changed places: {listed(found, '; ')}. Nothing was loaded. {remedy}. Or start a new "
        "folder from these weights, with `orbitlite.warm_start(model, path, rename={old: new})`."
    )


def _is_optional(path: str, stored: VariableRecord) -> bool:
    """Whether a variable may lack a partner. A rate is a variable only if it is no schedule."""
    is_rate = stored.role == "counter" and "learning_rate" in path.rpartition("/")[2]
    return is_rate or stored.role == "captured"


def _named(path: str, stored: VariableRecord) -> str:
    """Describes a variable for an error, with its name if its path is only a position."""
    is_nameless = stored.role == "counter" and path == stored.key
    return f"`{path}` ({stored.name}, {stored})" if is_nameless else f"`{path}` ({stored})"


def _differ_in_names(ours: Records, saved: Records, by_position: Mapping[str, str]) -> bool:
    """Whether each pair by position can be one variable under two names."""

    def is_alike(path: str, theirs: str) -> bool:
        own, other = ours[path], saved[theirs]
        if own.owner is None:
            return own.fits(other)
        # Not the slot of another weight, or of another kind of optimizer.
        is_of_its_weight = other.owner in (None, by_position.get(own.owner, own.owner))
        kinds = {name.rpartition("/")[2] for name in (path, theirs)}
        return own.fits(other) and is_of_its_weight and (own.role != "slot" or len(kinds) == 1)

    return all(theirs and is_alike(path, theirs) for path, theirs in by_position.items())
