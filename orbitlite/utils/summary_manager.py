"""Writes summaries for TensorBoard."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from orbitlite._base import files, summaries
from orbitlite._compat.variables import backing_variable, is_variable
from orbitlite.utils.summary_manager_interface import SummaryManagerInterface

__all__ = ["SummaryManager"]


class SummaryManager(SummaryManagerInterface):
    """Writes nested values to nested folders, which TensorBoard shows as curves of one chart.

    Args:
        summary_dir: The top folder, created with its writer. With None, nothing is written.
        summary_fn: Called as `summary_fn(name, value, step=step)`, like `tf.summary.scalar`.
        global_step: The step to write at; by default `tf.summary.experimental.get_step()`.
    """

    def __init__(
        self,
        summary_dir: str | os.PathLike[str] | None,
        summary_fn: Callable[..., object],
        global_step: tf.Variable | None = None,
    ) -> None:
        if summary_dir is not None:
            files.checked("summary_dir", summary_dir)
        step = tf.summary.experimental.get_step() if global_step is None else global_step
        # Subclasses written for Orbit, the Model Garden's among them, set these names.
        self._enabled = summary_dir is not None
        self._summary_dir = summary_dir
        self._summary_fn = summary_fn
        self._summary_writers: dict[str, tf.summary.SummaryWriter] = {}
        self._global_step = backing_variable(step) if is_variable(step) else step

    def summary_writer(self, relative_path: str = "") -> tf.summary.SummaryWriter:
        """Returns the writer of the subfolder `relative_path`, which is created once."""
        if relative_path not in self._summary_writers:
            writer = tf.summary.create_noop_writer()
            if (folder := self._summary_dir) is not None:
                with summaries.writing(folder):
                    writer = tf.summary.create_file_writer(os.path.join(folder, relative_path))
            self._summary_writers[relative_path] = writer
        return self._summary_writers[relative_path]

    def flush(self) -> None:
        """Flushes every writer to disk."""
        for writer in self._summary_writers.values():
            with summaries.writing():
                writer.flush()

    def write_summaries(self, summary_dict: Mapping[str, Any]) -> None:
        """Writes each value under its name, and each nested dict to a subfolder of its name."""
        if self._enabled:
            self._write_summaries(summary_dict)

    def _write_summaries(self, summary_dict: Mapping[str, Any], relative_path: str = "") -> None:
        for name, value in summary_dict.items():
            if isinstance(value, Mapping):
                self._write_summaries(value, os.path.join(relative_path, name))
            else:
                with summaries.writing(), self.summary_writer(relative_path).as_default():
                    self._summary_fn(name, value, step=self._global_step)
