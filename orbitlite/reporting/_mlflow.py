"""The tracker for MLflow."""

import contextlib
import hashlib
import os
import re
import time
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from absl import logging

from orbitlite._base.checks import require
from orbitlite._base.imports import import_extra
from orbitlite._base.redaction import redact
from orbitlite._base.types import Json
from orbitlite.reporting._failures import TrackerError
from orbitlite.reporting._outbox import Row
from orbitlite.reporting._sender import Outcome
from orbitlite.reporting._tracker import Tracker

_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_WRONG_SETTING = (400, 401, 403, 404)  # HTTP statuses that no second try will change.
_NO_LINKS = "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"
_LONGEST_NAME = 250
_LONGEST_VALUE = 6000
_WORDS = str.maketrans({"<": "_lt_", ">": "_gt_", "=": "_eq_", "@": "_at_"})


class MLflowTracker(Tracker):
    """Records a run in MLflow. It leaves MLflow's active run and its global settings alone.

    Args:
        experiment: The experiment's name. It is created if missing. By default it is the one that
            `mlflow.set_experiment`, `MLFLOW_EXPERIMENT_ID` or `MLFLOW_EXPERIMENT_NAME` chose, or
            else `Default`.
        name: The name of a new run.
        tracking_uri: The server or the database; by default, the one that MLflow is set to use.
        tags: The tags of a new run.
        config: Settings to record, as for `Tracker`.
    """

    _reopens = True  # Which notices that the run was deleted.

    def __init__(
        self,
        experiment: str | None = None,
        *,
        name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, object] | None = None,
        config: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(config)
        for setting, value in {"experiment": experiment, "name": name}.items():
            require(setting, value, isinstance(value, str | None), "Use text, or None")
        if not isinstance(tracking_uri, str | None):  # Its value may hold a password.
            kind = type(tracking_uri).__name__
            raise ValueError(f"`tracking_uri` is of type {kind}. Use text, or None.")
        require("tags", tags, isinstance(tags, Mapping | None), "Pass a dict")
        self._mlflow = import_extra("mlflow")
        self._experiment, self._name, self._tracking_uri = experiment, name, tracking_uri
        self._tags = {_valid_name(str(k)): redact(str(v)) for k, v in (tags or {}).items()}
        self._half_opened: str | None = None  # A new run whose config is yet to be sent.

    def open(self, run_id: str | None, config: Mapping[str, Json]) -> str:
        invalid_url = self._mlflow.exceptions.InvalidUrlException
        unusable: Any = (invalid_url, ImportError, PermissionError, NotADirectoryError)
        try:
            self._client = self._mlflow.MlflowClient(self._tracking_uri)
            if (run := self._resume(self._half_opened or run_id)) is None:
                experiment = self._experiment_id()
                run = self._client.create_run(experiment, tags=self._tags, run_name=self._name)
                self._half_opened = run.info.run_id
            self._log_config(run, config)
        except (self._mlflow.MlflowException, *unusable) as error:
            if not (isinstance(error, unusable) or error.get_http_status_code() in _WRONG_SETTING):
                raise
            raise TrackerError(
                f"MLflow cannot record this run: {str(error).rstrip('.')}. Check `tracking_uri`, "
                "the credentials and `experiment`."
            ) from error
        self._half_opened = None
        return run.info.run_id

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        self._log_rows([Row(step, numbers, time.time())])

    def close(self, outcome: Outcome) -> None:
        # MLflow prints links to the run, with any password that the address holds.
        is_hiding, earlier = redact(self._uri()) != self._uri(), os.environ.get(_NO_LINKS)
        if is_hiding:
            os.environ[_NO_LINKS] = "true"
        try:
            self._client.set_terminated(self.run_id, _STATUSES[outcome])
        finally:
            if earlier is not None:
                os.environ[_NO_LINKS] = earlier
            elif is_hiding:
                os.environ.pop(_NO_LINKS, None)

    def _write_rows(self, rows: Sequence[Row]) -> int:
        if type(self).write is not MLflowTracker.write:  # A subclass wants to see each row.
            return super()._write_rows(rows)
        self._log_rows(rows)
        return len(rows)

    def _log_rows(self, rows: Sequence[Row]) -> None:
        """Sends metrics with their original timestamps, by which MLflow drops duplicates."""
        metric = self._mlflow.entities.Metric
        metrics = [
            metric(_valid_name(name), number, int(row.timestamp * 1000), row.step)
            for row in rows
            for name, number in row.numbers.items()
        ]
        self._client.log_batch(self.run_id, metrics, synchronous=True)

    def _log_config(self, run: Any, config: Mapping[str, Json]) -> None:
        entities, params, tags = self._mlflow.entities, [], []
        for setting, value in config.items():
            name, text = _valid_name(setting), str(value)[:_LONGEST_VALUE]
            changed = _valid_name(f"changed.{name}")
            if name not in run.data.params:
                params.append(entities.Param(name, text))
            elif text != run.data.tags.get(changed, run.data.params[name]):
                tags.append(entities.RunTag(changed, text))
        self._client.log_batch(run.info.run_id, params=params, tags=tags, synchronous=True)

    def _resume(self, run_id: str | None) -> Any:
        """Marks the MLflow run as running and returns it, or None if it is missing or deleted."""
        if run_id is None:
            return None
        run = None
        with self._ignoring("RESOURCE_DOES_NOT_EXIST"):
            run = self._client.get_run(run_id)
        if run is None or run.info.lifecycle_stage == "deleted":
            message = "The MLflow run %s is deleted or in another store. A new run takes its place."
            logging.warning(message, run_id)
            return None
        self._client.update_run(run_id, status="RUNNING")
        return run

    def _experiment_id(self) -> str:
        client, experiment = self._client, None
        # `mlflow.set_experiment` sets this variable, and wins over the other.
        if not self._experiment and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            with self._ignoring("RESOURCE_DOES_NOT_EXIST"):
                experiment = client.get_experiment(chosen)
            if experiment is None:
                raise TrackerError(
                    f"`MLFLOW_EXPERIMENT_ID` is {chosen!r}, but this MLflow store has no such "
                    "experiment. Correct it or `tracking_uri`, or pass `experiment`."
                )
        else:
            name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
            if (experiment := client.get_experiment_by_name(name)) is None:
                with self._ignoring("RESOURCE_ALREADY_EXISTS"):  # Another job was faster.
                    client.create_experiment(name)
                experiment = client.get_experiment_by_name(name)
        if experiment.lifecycle_stage == "deleted":
            raise TrackerError(
                f"The MLflow experiment {experiment.name!r} is deleted. Restore it with `mlflow "
                f"experiments restore -x {experiment.experiment_id}`, or pass another `experiment`."
            )
        return experiment.experiment_id

    @contextlib.contextmanager
    def _ignoring(self, error_code: str) -> Iterator[None]:
        try:
            yield
        except self._mlflow.MlflowException as error:
            if error.error_code != error_code:
                raise

    def _uri(self) -> str:
        return self._tracking_uri or self._mlflow.get_tracking_uri()

    def _secret_texts(self) -> list[str]:
        """Returns the URI's password and its pieces, which MLflow's parse errors may quote."""
        password = self._uri().partition("://")[2].rpartition("@")[0].partition(":")[2]
        parts = [password, urllib.parse.unquote(password), *re.split("[/?#@]", password)]
        return [part for part in parts if len(part) > 3]  # Shorter ones occur in any text.


def _valid_name(name: str) -> str:
    """Returns a key that MLflow accepts. An altered name gets a hash suffix, to stay unique."""
    parts = re.sub(r"[^\w./ -]", "_", name.translate(_WORDS)).split("/")
    legal = "/".join(part if part.strip(".") and part[:2] != ".." else f"_{part}" for part in parts)
    if legal == name and len(name) <= _LONGEST_NAME:
        return name
    suffix = "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return legal[: _LONGEST_NAME - len(suffix)] + suffix
