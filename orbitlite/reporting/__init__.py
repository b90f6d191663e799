"""What a run tells people and tools: log lines, a progress bar, `metrics.jsonl`."""

from orbitlite.reporting.log_lines import LogLines
from orbitlite.reporting.metrics_file import MetricsFile
from orbitlite.reporting.progress import ProgressBar
from orbitlite.reporting.reporter import Reporter
from orbitlite.reporting.totals import Totals

__all__ = ["LogLines", "MetricsFile", "ProgressBar", "Reporter", "Totals"]
