"""The settings of an update. Imports no TensorFlow, so that a config can be validated quickly."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from orbitlite._base.checks import check_positive, is_between, require


@dataclasses.dataclass(frozen=True)
class ParameterGroup:
    """Variables that get another learning rate, weight decay or optimizer than the rest.

    Attributes:
        pattern: A regular expression, searched for in variable paths such as
            `"block_0/query/kernel"`. A variable belongs to the first group that matches it, also
            while it is frozen. A pattern that gets no variable raises ValueError, which shows the
            nearest paths.
        learning_rate_scale: Multiplies the optimizer's learning rate, also one from a schedule or
            a callback. 0 or more.
        weight_decay: Replaces the optimizer's weight decay. 0 or more. The optimizer's
            `exclude_from_weight_decay` still holds.
        optimizer: A separate optimizer for these variables, created in the strategy's scope. A
            config gives `"Adagrad"`, or `{"class_name": "Adagrad", "config": {...}}`. It is in the
            Trainer's checkpoints, but not in `model.save`. When a callback scales the main
            optimizer's rate, this one's is scaled alike. No optimizer may then set
            `global_clipnorm` or `use_ema`: use the options `clip_norm` and `ema_decay`.
        name: The logs report the group's rate as `learning_rate/<name>`. By default the pattern.

    Examples:
        >>> groups = [
        ...     orbitlite.ParameterGroup("bias", weight_decay=0.0),
        ...     orbitlite.ParameterGroup("^backbone/", learning_rate_scale=0.1, name="backbone"),
        ... ]
        >>> options = orbitlite.TrainerOptions(groups=groups)
    """

    pattern: str
    _: dataclasses.KW_ONLY
    learning_rate_scale: float = 1.0
    weight_decay: float | None = None
    optimizer: Any = None
    name: str | None = None

    def __post_init__(self) -> None:
        check_pattern("pattern", self.pattern, "Use a regular expression on variables' paths")
        for name in ("learning_rate_scale", *(["weight_decay"] * (self.weight_decay is not None))):
            value = getattr(self, name)
            is_valid = value is not False and (value == 0 or is_between(value, 0))
            require(name, value, is_valid, "Use a number of 0 or more")
        require("name", self.name, isinstance(self.name, str | None), "Use text, or None")

    @property
    def label(self) -> str:
        return self.name or self.pattern

    @property
    def is_adjusted(self) -> bool:
        """Whether the group overrides its optimizer's learning rate or weight decay."""
        return self.learning_rate_scale != 1 or self.weight_decay is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateOptions:
    """The settings of an `Updater`. `TrainerOptions` documents the fields of the same names."""

    clip_norm: float | None = None
    max_skips_in_a_row: int = 0
    lazy_rows: bool = False
    shard_optimizer: bool = False
    groups: Sequence[ParameterGroup] = ()

    def __post_init__(self) -> None:
        check_positive("clip_norm", self.clip_norm, or_none="no clipping")
        for name in ("lazy_rows", "shard_optimizer"):
            value = getattr(self, name)
            require(name, value, isinstance(value, bool), "Use True or False")


def check_pattern(setting: str, pattern: Any, remedy: str) -> None:
    require(setting, pattern, pattern and isinstance(pattern, str), remedy)
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"`{setting}` has {pattern!r}: {error}. {remedy}.") from None
