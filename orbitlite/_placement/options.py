"""Checks the settings of a strategy or a mesh. This module does not import TensorFlow."""

import dataclasses
from collections.abc import Mapping

from orbitlite._base.checks import check_choice, check_count, check_positive, is_count, require
from orbitlite._placement.hosts import check_allow_hosts

# Each strategy, and the values of `all_reduce_alg` that it takes.
_STRATEGIES: dict[str, tuple[str, ...]] = {
    "auto": ("nccl", "hierarchical_copy", "ring"),
    "off": (),
    "one_device": (),
    "mirrored": ("nccl", "hierarchical_copy"),
    "multi_worker_mirrored": ("nccl", "ring"),
    "parameter_server": (),
    "tpu": (),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StrategyOptions:
    """The arguments of `get_strategy`, under the names that they have in a config."""

    distribution_strategy: str = "auto"
    num_gpus: int | None = None
    num_cpus: int | None = None
    all_reduce_alg: str | None = None
    num_packs: int = 1
    tpu: str | None = None
    connect_timeout: float = 300.0
    allow_hosts: list[str] | None = None

    def __post_init__(self) -> None:
        for name in ("distribution_strategy", "all_reduce_alg"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, value.lower())
        strategy, gpus, cpus = self.distribution_strategy, self.num_gpus, self.num_cpus
        check_choice("distribution_strategy", strategy, list(_STRATEGIES))
        check_count("num_gpus", gpus, 0, or_none="all GPUs")
        check_count("num_cpus", cpus, or_none="no CPU replicas")
        check_count("num_packs", self.num_packs, 0)
        check_positive("connect_timeout", self.connect_timeout)
        check_allow_hosts(self.allow_hosts)

        algorithm, packs = self.all_reduce_alg, self.num_packs
        may_mirror = strategy in ("auto", "mirrored")
        remedy = "Replicas run on CPUs or on GPUs: leave out either `num_cpus` or `num_gpus`"
        require("num_cpus", cpus, not (cpus and gpus), remedy)
        remedy = f"Leave it out with {strategy}: only mirrored has several CPU replicas"
        require("num_cpus", cpus, cpus in (None, 1) or may_mirror, remedy)
        if strategy in ("off", "one_device", "tpu"):
            remedy = f"Use the strategy mirrored, not {strategy}, for several GPUs"
            require("num_gpus", gpus, gpus in (None, 0, 1), remedy)
        known = (*_STRATEGIES[strategy], None)
        remedy = f"With the strategy {strategy}, use {' or '.join(map(str, known))}"
        require("all_reduce_alg", algorithm, algorithm in known, remedy)
        remedy = "Leave it out, or use the strategy mirrored with an `all_reduce_alg`"
        require("num_packs", packs, packs == 1 or (algorithm and may_mirror), remedy)
        remedy = f"Use the strategy tpu, not {strategy}, or give no TPU address"
        require("tpu", self.tpu, not self.tpu or strategy in ("auto", "tpu"), remedy)


def check_mesh(axes: object, device_type: object, *, names: tuple[str, str]) -> None:
    """Raises ValueError for bad `axes` or `device_type`. `names` are their names in the message."""
    are_sizes = isinstance(axes, Mapping) and all(
        isinstance(axis, str) and axis.isidentifier() and is_count(size)
        for axis, size in axes.items()
    )
    remedy = "Give each axis a name and a size of 1 or more, as in {'batch': 2, 'model': 4}"
    require(names[0], axes, are_sizes and axes, remedy)
    is_known = device_type is None or str(device_type).upper() in ("CPU", "GPU", "TPU")
    require(names[1], device_type, is_known, "Use CPU, GPU or TPU")
