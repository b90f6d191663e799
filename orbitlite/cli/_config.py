"""The sections of a config, with their defaults and ranges."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any

from orbitlite._base import checks
from orbitlite._base.checks import require
from orbitlite._base.redaction import HIDDEN, TRACKERS
from orbitlite._engine.options import ParameterGroup, TrainerOptions
from orbitlite._placement.options import StrategyOptions, check_mesh
from orbitlite.cli import _nests
from orbitlite.dtensor._rules import MeshRules

WARM_START_SETTINGS = ("init_rename", "init_skip", "init_transpose", "init_lora_alpha")

_DTYPES = ("float32", "bfloat16", "float16", None)
_MAX_MESH_DEVICES = _MAX_PACKS = 2**16


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuntimeConfig(StrategyOptions):
    """The config's `runtime` section. docs/reference/cli.md describes its keys."""

    mixed_precision_dtype: str | None = None
    mesh: dict[str, int] | None = None
    mesh_device_type: str | None = None
    sharding_rules: dict[str, Any] | None = None
    batch_axis: str | None = "batch"
    fsdp: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_choice("mixed_precision_dtype", self.mixed_precision_dtype, _DTYPES)
        checks.check_count("num_cpus", self.num_cpus, most=2**10, or_none="no replicas")
        checks.check_count("num_packs", self.num_packs, 0, most=_MAX_PACKS)
        if self.mesh is None:
            for name in ("mesh_device_type", "sharding_rules", "fsdp"):
                value = getattr(self, name)
                require(name, value, not value, "Set `mesh` too, or leave it out")
            return
        check_mesh(self.mesh, self.mesh_device_type, names=("mesh", "mesh_device_type"))
        remedy = f"Use at most {_MAX_MESH_DEVICES:,} devices"
        require("mesh", self.mesh, math.prod(self.mesh.values()) <= _MAX_MESH_DEVICES, remedy)
        remedy = "Leave it out: `mesh` takes the place of a strategy"
        for name in ("distribution_strategy", "num_gpus", "num_cpus", "all_reduce_alg", "tpu"):
            value = getattr(self, name)
            require(name, value, value == getattr(StrategyOptions, name), remedy)
        MeshRules(self.mesh, self.sharding_rules, self.batch_axis, self.fsdp)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainerConfig(TrainerOptions):
    """The config's `trainer` section. docs/reference/cli.md describes its keys."""

    train_steps: int = 1000
    steps_per_loop: int = 100
    summary_interval: int | None = None
    checkpoint_interval: int = 1000
    checkpoint_secs: float | None = None
    max_to_keep: int | None = 3
    restart_input: bool = False
    init_checkpoint: str | None = None
    init_rename: dict[str, str] | None = None
    init_skip: list[str] | None = None
    init_strict: bool = True
    init_transpose: dict[str, bool] | None = None
    init_lora_alpha: float | None = None
    best_checkpoint_eval_metric: str | None = None
    best_checkpoint_metric_comp: str | None = None
    keep_best: int = 1
    validation_steps: int = -1
    validation_interval: int = 1000
    continuous_eval_timeout: float = 3600.0
    profile_steps: list[int] | None = None
    watchdog_secs: float | None = 1800.0
    trackers: Any | None = dataclasses.field(default=None, repr=False)  # They may hold keys.

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("train_steps", "checkpoint_interval", "validation_interval"):
            checks.check_count(name, getattr(self, name), most=checks.MAX_INT64)
        for name in ("steps_per_loop", "keep_best"):
            checks.check_count(name, getattr(self, name))
        checks.check_count("max_to_keep", self.max_to_keep, or_none="all checkpoints")
        for name in (*WARM_START_SETTINGS, "init_strict"):
            is_idle = (value := getattr(self, name)) == getattr(TrainerConfig, name)
            remedy = "Set `init_checkpoint` too, or leave it out"
            require(name, value, is_idle or bool(self.init_checkpoint), remedy)
        checks.check_positive("init_lora_alpha", self.init_lora_alpha, or_none="the source's own")
        checks.check_eval_steps("validation_steps", self.validation_steps)
        checks.check_summary_interval(self.summary_interval, self.steps_per_loop)
        if self.profile_steps is not None:
            checks.check_step_range("profile_steps", self.profile_steps)
        checks.check_positive("checkpoint_secs", self.checkpoint_secs, or_none="no such interval")
        checks.check_positive("watchdog_secs", self.watchdog_secs, or_none="no watchdog")
        wait, better = self.continuous_eval_timeout, self.best_checkpoint_metric_comp
        require("continuous_eval_timeout", wait, 0 <= wait < math.inf, "Use 0 seconds or more")
        checks.check_choice("best_checkpoint_metric_comp", better, ("higher", "lower", None))
        _check_trackers({} if self.trackers is None else self.trackers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run. `task` is an instance of the experiment's own dataclass."""

    runtime: RuntimeConfig
    trainer: TrainerConfig
    task: Any
    # No field, so that a config's fields are its sections. `dataclasses.replace` still keeps it.
    references: dataclasses.InitVar[Mapping[_nests.Path, str] | None] = None

    def __post_init__(self, references: Mapping[_nests.Path, str] | None) -> None:
        vars(self)["references"] = references or {}

    @property
    def unresolved(self) -> Mapping[_nests.Path, str]:
        """Maps the key path of each setting that reads the environment to its `${...}` text."""
        return vars(self)["references"]


class _TrackerTexts(typing.TypedDict, total=False):
    experiment: str | None
    project: str | None
    entity: str | None
    group: str | None
    job_type: str | None
    name: str | None
    notes: str | None
    dir: str | None
    tags: dict[str, str] | list[str] | None


# The real types of the fields that are declared `Any` because OmegaConf cannot express them.
_READ_AS: dict[type, dict[str, object]] = {
    RuntimeConfig: {"sharding_rules": dict[str, list[str | None]] | None},
    TrainerConfig: {
        "recompute": str | list[str] | None,
        "groups": list[ParameterGroup] | None,
        "trackers": dict[str, _TrackerTexts] | None,
    },
}


def hints_of(section: type) -> dict[str, object]:
    """Maps each field of a config dataclass to the type as which its YAML text is parsed."""
    return typing.get_type_hints(section) | _READ_AS.get(section, {})


def _check_trackers(trackers: object) -> None:
    is_sound = isinstance(trackers, dict) and all(
        name in TRACKERS and isinstance(arguments, dict | None)
        for name, arguments in trackers.items()
    )
    remedy = f"Name {' or '.join(TRACKERS)} with its arguments, as in {{mlflow: {{experiment: a}}}}"
    shown = _nests.replaced(trackers, lambda p, v: HIDDEN if p and isinstance(v, str) else v)
    require("trackers", shown, is_sound, remedy)
