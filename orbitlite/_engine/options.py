"""The Trainer's settings. Imports no TensorFlow, so that a config can be validated quickly."""

import dataclasses
from collections.abc import Mapping, Sequence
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
from orbitlite._update.options import ParameterGroup, UpdateOptions, check_pattern

PLANS = ("auto", "eager", "graph", "xla_step", "xla_loop")
NON_FINITE = ("raise", "skip", "rollback")
LOSS_SCOPES = ("batch", "shard")
MAX_ACCUMULATION_STEPS = 2**16  # A step reads all of its batches before it runs.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """How a Trainer runs its steps. A value outside its limits raises ValueError.

    Attributes:
        plan: How steps are compiled: `"eager"`, `"graph"`, `"xla_step"`, `"xla_loop"` or `"auto"`.
            `"auto"` begins as a graph, and changes to XLA if that is faster and the run is long
            enough to find out. Name a plan to repeat a run bit for bit.
        accumulation_steps: The number of batches whose gradients make one update and one step, at
            most 65,536. Three batches of 4 equal one of 12, also if their lengths differ, with one
            all-reduce. A short last window is applied too. The batches run in a graph loop, except
            on a mesh, for input of unknown rank, and where a stateful op decides the loss's count.
        clip_norm: The largest global norm of the combined, unscaled gradient. Above 0.
        ema_decay: The decay, between 0 and 1, of a moving average of the trainable weights. See
            `Trainer.averages` and `Trainer.averaged_weights`.
        non_finite: What follows a NaN or infinite loss or gradient, whose update is never applied.
            `"raise"` ends the loop with an error that names the step. `"skip"` continues, and
            counts `skipped_updates`. With `"rollback"` the Controller restores the newest
            checkpoint of its `CheckpointManager`, and skips all batches up to the last bad one.
        max_skips_in_a_row: How many steps in a row `"skip"` may skip before it raises.
        max_rollbacks: How many rollbacks a run may have, across restarts.
        seed: With the step and an example's row in the step's batch, decides its dropout masks and
            what `tf.random` ops and `Trainer.step_seed` draw for it, on any plan and split. In
            `[0, 2**31)`. None takes the seed of `set_random_seed` if the program has set one, and
            else draws one; a resumed run then keeps the seed that it began with.
        flops_per_example: The floating-point operations of training on one example. If it is set,
            the run reports `flops_per_second`.
        lazy_rows: Whether Adam, momentum, weight decay and the like skip the embedding rows that a
            batch does not use. It is far faster on large tables, and gives other numbers. It needs
            Keras's own SGD, Adagrad, Adam, AdamW, RMSprop or Lion, and neither a mesh nor
            parameter servers.
        recompute: The layers whose activations the backward pass computes again instead of keeping
            them: `"auto"` for the model's blocks, or regular expressions on layer paths. Not with
            the `"eager"` plan.
        shard_optimizer: Whether each replica keeps and updates only its part of the optimizer's
            slots and of the averages. Every replica still gets the whole gradient. Of a table that
            is updated by rows, only the batch's rows are exchanged. A weight with a constraint
            keeps whole slots. Mirrored replicas need one of the optimizers that `lazy_rows` needs,
            without `use_ema`. A mesh splits slots along its batch axis, on their last free
            dimension that divides. It has no effect on one replica, and is refused on a TPU and
            with parameter servers.
        memory_limit: What one GPU or TPU core may hold, in bytes or as `"6GiB"`. On a CPU it covers
            the whole process, or outside Linux the Trainer's part. The Trainer chooses
            micro-batches and recomputation so that a step fits, with a margin of 15% for the
            passes, and `"auto"` tries XLA only if the step takes under half of the limit. A
            checkpoint records the choice; another limit, batch size, device or `trainable` flag
            leads to a new one. Not with the `"eager"` plan.
        groups: A list of `ParameterGroup`s, or of dicts of their arguments, with distinct names.
            Variables that match no group are trained as usual.
        exact_resume: Whether a run that is saved stops if it has state that a resume would lose,
            such as a lookup table that the step writes. False accepts that a resumed run differs,
            and resets captured state that holds NaN.
        loss_scope: What a loss, metric or layer sees if it compares examples. With `"batch"`, a
            loss or metric gets all examples of a step, and a model that needs them stops a split.
            With `"shard"`, each sees only one replica's, accumulated batch's or micro-batch's, so
            the numbers depend on the split; `memory_limit` may then split BatchNorm's batch too.

    Examples:
        >>> options = orbitlite.TrainerOptions(accumulation_steps=4, clip_norm=1.0)
        >>> options.plan
        'auto'
        >>> orbitlite.TrainerOptions(clip_norm=0)
        Traceback (most recent call last):
        ValueError: `clip_norm` is 0. Use a number above 0, or None for no clipping.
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
    loss_scope: str = "batch"

    def __post_init__(self) -> None:
        check_choice("plan", self.plan, PLANS)
        check_choice("non_finite", self.non_finite, NON_FINITE)
        check_choice("loss_scope", self.loss_scope, LOSS_SCOPES)
        check_count("accumulation_steps", self.accumulation_steps, most=MAX_ACCUMULATION_STEPS)
        check_count("max_skips_in_a_row", self.max_skips_in_a_row, most=MAX_INT64)
        check_count("max_rollbacks", self.max_rollbacks, most=MAX_INT64)
        check_positive("flops_per_example", self.flops_per_example, or_none="no such rate")
        is_flag = isinstance(self.exact_resume, bool)
        require("exact_resume", self.exact_resume, is_flag, "Use True or False")
        if (given := self.recompute) is not None:
            patterns = given if isinstance(given, list | tuple) else [given]
            remedy = "Use 'auto', a regular expression or a list of them, or None"
            is_text = patterns and all(isinstance(pattern, str) for pattern in patterns)
            require("recompute", given, is_text, remedy)
            for pattern in patterns:
                check_pattern("recompute", pattern, remedy)
        update_options(self, groups_of(self))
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


def update_options(options: TrainerOptions, groups: Sequence[ParameterGroup]) -> UpdateOptions:
    """Returns the `Updater`'s share of `options`. `groups` is `options.groups`, validated."""
    return UpdateOptions(
        clip_norm=options.clip_norm,
        max_skips_in_a_row=options.max_skips_in_a_row if options.non_finite == "skip" else 0,
        lazy_rows=options.lazy_rows,
        shard_optimizer=options.shard_optimizer,
        groups=groups,
    )


def groups_of(options: TrainerOptions) -> list[ParameterGroup]:
    """Validates `options.groups`, and returns them as `ParameterGroup`s, converting any dicts."""
    given = [] if options.groups is None else options.groups
    keys = [field.name for field in dataclasses.fields(ParameterGroup)]

    def is_group(item: object) -> bool:
        is_dict = isinstance(item, Mapping) and {"pattern"} <= set(item) <= set(keys)
        return is_dict or isinstance(item, ParameterGroup)

    remedy = f"Use a list of `ParameterGroup`s, or of dicts with the keys {', '.join(keys)}"
    require("groups", given, isinstance(given, list | tuple) and all(map(is_group, given)), remedy)
    try:
        groups = [ParameterGroup(**one) if isinstance(one, Mapping) else one for one in given]
    except ValueError as error:
        raise ValueError(f"`groups` has a group whose {error}") from None
    labels = [group.label for group in groups]
    require("groups", labels, len(set(labels)) == len(labels), "Give each group its own `name`")
    return groups
