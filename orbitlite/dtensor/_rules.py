"""Sharding rules: which dimension of which variable is split along which axis of the mesh."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from orbitlite._variables.patterns import Named, select

# The mesh axis for each dimension of a variable, or None where it is not split.
Axes = tuple[str | None, ...]


class RuleError(ValueError):
    """The sharding rules do not fit the model."""


class Assignment(NamedTuple):
    """The mesh axes that one variable is split along, and the rule that says so, if any."""

    variable: Any
    path: str
    shape: tuple[int, ...]
    axes: Axes
    num_shards: int
    rule: str | None


class MeshRules:
    """The arguments of `Sharding`, checked against the sizes of the mesh's axes.

    This module does not import TensorFlow, so that a config is checked at once.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        rules: Mapping[str, Sequence[str | None]] | None,
        batch_axis: str | None,
        fsdp: bool,
    ) -> None:
        self._sizes = dict(sizes)
        if batch_axis not in (None, *sizes) or (fsdp and batch_axis is None):
            raise ValueError(
                f"`batch_axis` is {batch_axis!r}. Use an axis of the mesh ({', '.join(sizes)}) or, "
                "without `fsdp`, None to give every device the whole batch."
            )
        self.batch_axis, self._fsdp = batch_axis, fsdp
        if not isinstance(rules, Mapping | None):
            raise ValueError(f"`rules` is {rules!r}. Use a dict: {{'kernel': (None, 'model')}}.")
        self._rules = {pattern: _checked(pattern, axes) for pattern, axes in (rules or {}).items()}

    def assign(self, variables: Sequence[Named]) -> list[Assignment]:
        """Picks each variable's mesh axes by the first rule that selects it, or else by `fsdp`."""
        rule_of = {
            named: pattern
            for pattern in reversed(self._rules)
            for named in select(pattern, variables)
        }
        return [self._assignment(named, rule_of.get(named)) for named in variables]

    def _assignment(self, named: Named, rule: str | None) -> Assignment:
        variable, path = named.value, named.live_paths[0]
        shape = tuple(variable.shape)
        axes: Axes = (None,) * len(shape)
        if rule is not None:
            axes = self._rules[rule]
            if fault := self._fault(axes, shape):
                raise RuleError(
                    f"The rule {rule!r}: {axes} does not fit the variable {path!r} of shape "
                    f"{shape}: {fault}."
                )
        elif self._fsdp and variable.trainable:
            axes = self.with_batch_axis(shape, axes)
        return Assignment(variable, path, shape, axes, self.num_shards(axes), rule)

    def with_batch_axis(self, shape: Sequence[int], axes: Axes) -> Axes:
        """Adds the mesh's batch axis to `axes`, if absent, on an unsplit dimension it divides."""
        if self.batch_axis is None or self.batch_axis in axes:
            return axes
        size = self._sizes[self.batch_axis]
        fitting = [i for i, length in enumerate(shape) if not (axes[i] or length % size)]
        # The last: with a kernel split by its outputs, DTensor never holds all of it.
        return tuple(self.batch_axis if [i] == fitting[-1:] else a for i, a in enumerate(axes))

    def num_shards(self, axes: Axes) -> int:
        return math.prod(self._sizes[axis] for axis in axes if axis)

    def unused(self, assignments: Sequence[Assignment]) -> list[str]:
        used = {assignment.rule for assignment in assignments}
        return [pattern for pattern in self._rules if pattern not in used]

    def _fault(self, axes: Axes, shape: Sequence[int]) -> str | None:
        if len(axes) != len(shape):
            return f"give an axis or None for each of its {len(shape)} dimensions"
        for axis, length in zip(axes, shape, strict=True):
            if axis is None:
                continue
            if axis not in self._sizes:
                return f"the mesh has no axis {axis!r}, only {', '.join(self._sizes)}"
            if axes.count(axis) > 1:
                return f"the axis {axis!r} can split only one dimension"
            if length % self._sizes[axis]:
                return (
                    f"{length} does not divide by {self._sizes[axis]}, the size of the axis "
                    f"{axis!r}. Change either, or use None"
                )
        return None


def _checked(pattern: str, axes: Sequence[str | None]) -> Axes:
    try:
        re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(f"The rule {pattern!r} is no regular expression: {error}.") from None
    if not isinstance(axes, list | tuple) or not all(isinstance(a, str | None) for a in axes):
        raise ValueError(
            f"The rule {pattern!r} is {axes!r}. Give a mesh axis or None for each dimension, as "
            "in (None, 'model')."
        )
    return tuple(axes)
