"""The interface through which a Controller writes summaries."""

import abc
from collections.abc import Mapping
from typing import Any

__all__ = ["SummaryManagerInterface"]


class SummaryManagerInterface(abc.ABC):
    """Implement this to send a Controller's summaries somewhere of your own."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Flushes all summaries written so far."""

    @abc.abstractmethod
    def summary_writer(self, relative_path: str = "") -> Any:
        """Returns a subfolder's writer. That of `""` gets the `tf.summary` calls inside steps."""

    @abc.abstractmethod
    def write_summaries(self, summary_dict: Mapping[str, Any]) -> None:
        """Writes named values, which may be nested, at the current step."""
