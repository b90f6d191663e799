"""Reporters of a run's progress: log lines, a progress bar, `metrics.jsonl`, MLflow and W&B."""

from orbitlite.reporting._log_lines import LogLines
from orbitlite.reporting._metrics_file import MetricsFile
from orbitlite.reporting._mlflow import MLflowTracker
from orbitlite.reporting._progress import ProgressBar
from orbitlite.reporting._reporter import Reporter, Totals
from orbitlite.reporting._tracker import Tracker, TrackerError
from orbitlite.reporting._wandb import WandbTracker

__all__ = [
    "LogLines",
    "MLflowTracker",
    "MetricsFile",
    "ProgressBar",
    "Reporter",
    "Totals",
    "Tracker",
    "TrackerError",
    "WandbTracker",
]
