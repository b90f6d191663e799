"""Pairs the program's variables with a checkpoint's, by path or else by position.

A position is an index among a model's or an optimizer's variables. Pairing by it is ambiguous if
the shapes allow another pairing, and a restore or a warm start then fails. That never happens to an
unchanged program, even if it rebuilds its model in one process, which renumbers Keras's names.
"""

import collections
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from absl import logging

from orbitlite._base.regions import Shape
from orbitlite._variables.paths import is_made_up, stem_of
from orbitlite.checkpoint._errors import Mismatch, listed
from orbitlite.checkpoint._manifest import Records, VariableRecord

_T = TypeVar("_T")
_NUMBER = re.compile(r"_?(\d{1,18})")
# As in `layer_with_weights-2/kernel`, `layers/dense_2/0` and `blocks/2/kernel`.
_INDEX = re.compile(r"([-_]|(?<![^/]))\d+(?![^/])")


class VariableMatch(NamedTuple):
    """How the live variables pair up with a checkpoint's.

    Attributes:
        pairs: For each live path, the saved path.
        faults: A message for each variable without a partner, or with another dtype or shape.
        ambiguous: The variables whose shapes allow another pairing, each with the name of the saved
            variable that it would be loaded from. They must not be loaded by that guess.
    """

    pairs: dict[str, str]
    faults: list[str]
    ambiguous: dict[str, str]
    guessed: list[str]
    new_captures: list[str]

    def warn(self, checkpoint: str) -> None:
        """Warns of captured variables that `checkpoint` lacks, and weights paired by position."""
        if self.new_captures:
            logging.warning(
                f"The step uses variables that {checkpoint} lacks, or has in another shape, and "
                f"that start from the values that they have now: {listed(self.new_captures)}."
            )
        if guessed := listed(self.guessed, "; "):
            logging.warning(
                f"Some weights have other names than in {checkpoint}, and were matched by their "
                f"place, as their shapes or numbers allow nothing else: {guessed}."
            )


def match(ours: Records, saved: Records, *, may_guess: bool = True) -> VariableMatch:
    """Pairs the running program's variables with a checkpoint's, by path.

    With `may_guess`, the variables left over are paired by their index in their model or optimizer,
    provided that this pairs all of them and no other pairing would fit.
    """
    common = [path for path in ours if path in saved]
    ambiguous = {path: saved[path].name for path in _among_unnamed(ours, saved, common)}
    ambiguous |= _among_captured(ours, saved)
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
        if twins := _among_renamed(ours, renamed):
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
    return VariableMatch(pairs, faults, ambiguous, guessed, new_captures)


def ambiguity_error(path: str, ours: Records, ambiguous: Mapping[str, str]) -> Mismatch:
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
    """Whether a variable may go unpaired.

    It may if it is captured, a learning rate (schedules have none), or a running sum of `fit`'s
    masked losses (other losses and earlier releases have none).
    """
    is_rate = stored.role == "counter" and "learning_rate" in path.rpartition("/")[2]
    return is_rate or stored.role == "captured" or "loss_sums" in stored.key.split("/")


def _named(path: str, stored: VariableRecord) -> str:
    is_nameless = stored.role == "counter" and path == stored.key
    return f"`{path}` ({stored.name}, {stored})" if is_nameless else f"`{path}` ({stored})"


def _differ_in_names(ours: Records, saved: Records, by_position: Mapping[str, str]) -> bool:
    def is_alike(path: str, theirs: str) -> bool:
        own, other = ours[path], saved[theirs]
        if own.owner is None:
            return own.fits(other)
        # Not the slot of another weight, or of another kind of optimizer.
        is_of_its_weight = other.owner in (None, by_position.get(own.owner, own.owner))
        kinds = {name.rpartition("/")[2] for name in (path, theirs)}
        return own.fits(other) and is_of_its_weight and (own.role != "slot" or len(kinds) == 1)

    return all(theirs and is_alike(path, theirs) for path, theirs in by_position.items())


def _among_renamed(live: Records, pairs: Mapping[str, str]) -> list[str]:
    """Returns the renamed weights whose layer has the same shapes as another renamed layer.

    `pairs` maps live paths to saved ones. `new/conv/bias` from `old/conv/bias` renames only `old`.
    So a renamed backbone's layers are told apart by their own names, but two equal towers are not.
    """

    def renamed_part(path: str) -> tuple[str, str]:
        one, other = path.split("/"), pairs[path].split("/")
        while one and other and one[-1] == other[-1]:
            del one[-1], other[-1]
        return "/".join(one), "/".join(other)

    parts = grouped(pairs, renamed_part)
    renumbered = {
        part
        for alike in grouped(parts, lambda part: without_numbers(part[0])).values()
        if all(len({*map(without_numbers, part)}) == 1 for part in alike) and _keep_order(alike)
        for part in alike
    }
    unknown = (part for part in parts if part not in renumbered)
    twins = grouped(unknown, lambda part: _shapes(live, parts[part])).values()
    return [path for alike in twins if len(alike) > 1 for part in alike for path in parts[part]]


def _among_unnamed(live: Records, saved: Records, paths: Iterable[str]) -> list[str]:
    """Returns the weights of unnamed, equal-shaped layers whose creation order is not as saved.

    Such layers are paired by their order in the model. The 1 in `dense_1` shows creation order.
    """
    layers = _by_layer(path for path in paths if live[path].role == "weight")
    twins = grouped(layers, lambda own: (without_numbers(live[own[0]].name), _shapes(live, own)))
    return [
        path
        for alike in twins.values()
        if not _keep_order([(live[first].name, saved[first].name) for first, *_ in alike])
        for layer in alike
        for path in layer
    ]


def _among_captured(live: Records, saved: Records) -> dict[str, str]:
    """Maps the path of each ambiguous captured variable to a saved variable that could be it.

    A new variable may be a saved one that was renamed. And variables of one name are numbered in
    order, so when one of them is added or removed there is no telling which.
    """
    here, there = (
        {path: str(record) for path, record in side.items() if record.role == "captured"}
        for side in (live, saved)
    )
    gone = [path for path in there if path not in here]
    shapes = here | there
    changed = {(path.partition("#")[0], shapes[path]) for path in here.keys() ^ there.keys()}
    found = {}
    for path, shape in here.items():
        if path in there and (path.partition("#")[0], shape) in changed:
            found[path] = path
        elif path not in there and (like := [old for old in gone if there[old] == shape]):
            found[path] = like[0]
    return found


def renamed_layers(
    names: Mapping[str, tuple[str, str]], classes: Collection[str]
) -> dict[str, str]:
    """Maps the path of each weight whose layer was renamed to the layer's saved name.

    A name that Keras generated never counts as renamed. Nor does a change of number alone, as from
    `block_1` to `block_2`, unless the saved and the live layers have the same set of names.

    Args:
        names: For each weight's path, the names of the saved layer paired with it and of its own.
        classes: The class names of the model's layers, from which Keras generates names.
    """
    saved, own = ({pair[side] for pair in names.values()} for side in (0, 1))
    return {
        path: then
        for path, (then, now) in names.items()
        if then != now
        and not (is_made_up(then, classes, saved) or is_made_up(now, classes, own))
        and (saved == own or without_numbers(then) != without_numbers(now))
    }


def twin_layers(shapes: Mapping[str, Shape]) -> list[str]:
    """Returns one path for each layer whose weights have the same shapes as another layer's."""
    alike = grouped(_by_layer(shapes), lambda layer: str([shapes[path] for path in layer]))
    return [layer[0] for layers in alike.values() if len(layers) > 1 for layer in layers]


def rival_layers(
    paired: Mapping[str, Shape],
    spares: Iterable[Mapping[str, tuple[str | None, Shape]]],
    names: Iterable[str],
    classes: Collection[str] | None,
) -> list[str]:
    """Returns the unpaired weights of layers that equal a paired layer in all but their index.

    Args:
        paired: The shape of each paired weight, by its name.
        spares: The unpaired weights of the file, and those of the model, each with its name in the
            file and its shape. The name None matches any name that has an index, such as `dense_2`.
        names: The names of all weights, in the file and in the model.
        classes: The class names of the model's layers, if only generated names such as `dense_2`
            hold an index. None if every number in a name is an index.
    """
    siblings = {part for name in names for part in name.split("/")}

    def without_indices(name: str) -> str:
        if classes is None:
            return _INDEX.sub("", name)
        *layers, last = name.split("/")
        stems = [stem_of(x) if is_made_up(x, classes, siblings) else x for x in layers]
        return "/".join([*stems, "" if last.isdigit() else last])

    taken = {(without_indices(name), str(shape)) for name, shape in paired.items()}
    indexed = {str(shape) for name, shape in paired.items() if has_index(name)}

    def would_fit(name: str | None, shape: Shape) -> bool:
        if name is None:
            return str(shape) in indexed
        return (without_indices(name), str(shape)) in taken

    layers = ((spare, layer) for spare in spares for layer in _by_layer(spare))
    return [k for spare, layer in layers if all(would_fit(*spare[k]) for k in layer) for k in layer]


def has_index(name: str) -> bool:
    """Whether a saved weight's name has an index in it, as in `layer_with_weights-2/kernel`."""
    return bool(_INDEX.search(name))


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> dict[Any, list[_T]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def without_numbers(name: str) -> str:
    """Turns `block_3/dense_1` into `block/dense`."""
    return _NUMBER.sub("", name)


def _by_layer(paths: Iterable[str]) -> Iterable[list[str]]:
    return grouped(paths, lambda path: path.rpartition("/")[0]).values()


def _shapes(variables: Records, paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(str(variables[path]) for path in paths))


def _keep_order(names: list[tuple[str, str]]) -> bool:
    """Whether `(live, saved)` pairs sort the same by either name's numbers, as in `dense_2`."""

    def numbers(name: str) -> list[list[int]]:
        return [[*map(int, _NUMBER.findall(part))] for part in name.split("/")]

    others = [other for _, other in sorted((numbers(a), numbers(b)) for a, b in names)]
    return others == sorted(others)
