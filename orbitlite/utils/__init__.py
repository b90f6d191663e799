"""Helpers for writing your own trainers and evaluators."""

from orbitlite.utils.common import create_global_step, get_value, make_distributed_dataset
from orbitlite.utils.epoch_helper import EpochHelper
from orbitlite.utils.loop_fns import (
    LoopFnWithSummaries,
    create_loop_fn,
    create_tf_while_loop_fn,
    create_tf_while_loop_fn_with_state,
)
from orbitlite.utils.summary_manager import SummaryManager
from orbitlite.utils.summary_manager_interface import SummaryManagerInterface
from orbitlite.utils.tpu_summaries import OptionalSummariesFunction

__all__ = [
    "EpochHelper",
    "LoopFnWithSummaries",
    "OptionalSummariesFunction",
    "SummaryManager",
    "SummaryManagerInterface",
    "create_global_step",
    "create_loop_fn",
    "create_tf_while_loop_fn",
    "create_tf_while_loop_fn_with_state",
    "get_value",
    "make_distributed_dataset",
]
