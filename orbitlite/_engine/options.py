"""The Trainer's settings. This module does not import TensorFlow, so configs check at once."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from orbitlite._base import sizes
from orbitlite._base.checks import (
    MAX_INT64,
    check_choice,
    check_count,
    check_positive,
    is_between,
    is_count,
    require,
)

PLANS = ("auto", "eager", "graph", "xla_step", "xla_loop")
NON_FINITE = ("raise", "skip", "rollback")
MAX_ACCUMULATION_STEPS = 2**16  # A step reads all of its batches before it runs.


@dataclasses.dataclass(frozen=True)
class ParameterGroup:
    """Variables that are trained differently from the rest.

    Attributes:
        pattern: A regular expression, searched for in paths such as `"block_0/query/kernel"`.
        learning_rate_scale: What the optimizer's rate, or its schedule, is multiplied by.
        weight_decay: What replaces the optimizer's. Its `exclude_from_weight_decay` still holds.
        optimizer: One of the group's own. A config gives its class as `"Adagrad"`, or as
            `{"class_name": "Adagrad", "config": {"learning_rate": 0.05}}`.
        name: What the logs call the group; by default its pattern.
    """

    pattern: str
    _: dataclasses.KW_ONLY
    learning_rate_scale: float = 1.0
    weight_decay: float | None = None
    optimizer: Any = None
    name: str | None = None

    def __post_init__(self) -> None:
        _check_pattern("pattern", self.pattern, "Use a regular expression on variables' paths")
        for name in ("learning_rate_scale", *(["weight_decay"] * (self.weight_decay is not None))):
            value = getattr(self, name)
            is_sound = value is not False and (value == 0 or is_between(value, 0, math.inf))
            require(name, value, is_sound, "Use a number of 0 or more")
        require("name", self.name, isinstance(self.name, str | None), "Use text, or None")

    @property
    def label(self) -> str:
        """What the logs call it."""
        return self.name or self.pattern

    @property
    def is_adjusted(self) -> bool:
        """Whether it changes a setting of its optimizer."""
        return self.learning_rate_scale != 1 or self.weight_decay is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """How a Trainer runs its steps.

    Attributes:
        plan: How steps are compiled. `"auto"` begins as a graph, and changes to XLA if that is
            faster and the run is long enough to find out. Name one to repeat a run bit for bit.
        accumulation_steps: The number of batches whose gradients make one update, and one step.
            At most 65,536.
        clip_norm: The largest global norm of the combined, unscaled gradient.
        ema_decay: The decay of a moving average of the weights, kept in `trainer.averages`.
        non_finite: What follows a NaN or infinite loss or gradient. Its update is never applied.
            `"raise"` ends the loop with an error that names the step. `"skip"` goes on, and
            raises only after `max_skips_in_a_row` such steps. `"rollback"` has the Controller
            restore the last checkpoint and go on past the bad batches, `max_rollbacks` times.
        max_skips_in_a_row: The limit for `non_finite="skip"`.
        max_rollbacks: The limit for `non_finite="rollback"`.
        seed: With the step and the replica, decides dropout masks and `trainer.step_seed()`. None
            is the seed of `set_random_seed` if the program has set one, and else a drawn one. A
            resumed run then keeps the seed that it began with.
        flops_per_example: The floating-point operations that training on one example takes. With
            it, a run reports `flops_per_second`.
        lazy_rows: Whether Adam, momentum, weight decay and the like pass over the embedding rows
            that a batch does not use. It is far faster on large tables, and gives other numbers.
        recompute: Which layers' activations the backward pass computes again, so that they need
            not be kept: `"auto"` for the model's blocks, or regular expressions on layer paths.
        shard_optimizer: Whether each replica keeps and updates only its share of the optimizer's
            slots and of the averages.
        memory_limit: What a device may hold, such as `"6GiB"`. The Trainer chooses micro-batches,
            recomputation and the plan so that a step fits. On a CPU it is the whole process's.
        groups: A list of `ParameterGroup`s, or of dicts of their arguments. A variable belongs to
            the first that matches it, and the rest are trained as usual.
        exact_resume: Whether a run that is saved stops if it has state that a resume would lose,
            such as a lookup table that the step writes. False accepts that.
    """

    plan: str = "auto"
    accumulation_steps: int = 1
    clip_norm: float | None = None
    ema_decay: float | None = None
    non_finite: str = "raise"
    max_skips_in_a_row: int = 10
    max_rollbacks: int = 3
    seed: int | None = None
    flops_per_example: float | None = None
    lazy_rows: bool = False
    recompute: Any | None = None  # A string or a list of them, which a config cannot declare.
    shard_optimizer: bool = False
    memory_limit: str | int | None = None
    groups: Any | None = None
    exact_resume: bool = True

    def __post_init__(self) -> None:
        check_choice("plan", self.plan, PLANS)
        check_choice("non_finite", self.non_finite, NON_FINITE)
        check_count("accumulation_steps", self.accumulation_steps, most=MAX_ACCUMULATION_STEPS)
        check_count("max_skips_in_a_row", self.max_skips_in_a_row, most=MAX_INT64)
        check_count("max_rollbacks", self.max_rollbacks, most=MAX_INT64)
        check_positive("clip_norm", self.clip_norm, or_none="no clipping")
        check_positive("flops_per_example", self.flops_per_example, or_none="no such rate")
        for name in ("lazy_rows", "shard_optimizer", "exact_resume"):
            value = getattr(self, name)
            require(name, value, isinstance(value, bool), "Use True or False")
        if self.recompute is not None:
            _check_patterns("recompute", self.recompute)
        groups_of(self)
        if self.memory_limit is not None:
            sizes.in_bytes("memory_limit", self.memory_limit)
        for name in ("recompute", "memory_limit") if self.plan == "eager" else ():
            remedy = "It works on a traced step, so leave it out or use another `plan` than 'eager'"
            require(name, getattr(self, name), getattr(self, name) is None, remedy)
        decay, seed = self.ema_decay, self.seed
        remedy = "Use a number between 0 and 1, such as 0.999, or None for no averages"
        require("ema_decay", decay, decay is None or is_between(decay, 0, 1), remedy)
        remedy = "Use a whole number in [0, 2**31), or None for the global seed or a drawn one"
        require("seed", seed, seed is None or (is_count(seed, 0) and seed < 2**31), remedy)


def groups_of(options: TrainerOptions) -> list[ParameterGroup]:
    """Returns the option `groups`, whose items a config gives as dicts."""
    given = [] if options.groups is None else options.groups
    keys = [field.name for field in dataclasses.fields(ParameterGroup)]

    def is_group(item: object) -> bool:
        is_spelt_out = isinstance(item, Mapping) and {"pattern"} <= set(item) <= set(keys)
        return is_spelt_out or isinstance(item, ParameterGroup)

    remedy = f"Use a list of `ParameterGroup`s, or of dicts with the keys {', '.join(keys)}"
    require("groups", given, isinstance(given, list | tuple) and all(map(is_group, given)), remedy)
    try:
        groups = [ParameterGroup(**one) if isinstance(one, Mapping) else one for one in given]
    except ValueError as error:
        raise ValueError(f"`groups` has a group whose {error}") from None
    labels = [group.label for group in groups]
    require("groups", labels, len(set(labels)) == len(labels), "Give each group its own `name`")
    return groups


def _check_patterns(setting: str, value: Any) -> None:
    patterns = value if isinstance(value, list | tuple) else [value]
    remedy = "Use 'auto', a regular expression or a list of them, or None"
    require(setting, value, patterns and all(isinstance(p, str) for p in patterns), remedy)
    for pattern in patterns:
        _check_pattern(setting, pattern, remedy)


def _check_pattern(setting: str, pattern: Any, remedy: str) -> None:
    require(setting, pattern, pattern and isinstance(pattern, str), remedy)
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"`{setting}` has {pattern!r}: {error}. {remedy}.") from None
