"""The tracker for Weights & Biases."""

import contextlib
import inspect
import os
import re
import sys
import uuid
from collections.abc import Mapping
from typing import Any

from absl import logging

from orbitlite._base.imports import import_extra
from orbitlite._base.redaction import redact
from orbitlite._base.types import Json
from orbitlite.reporting._failures import TrackerError
from orbitlite.reporting._sender import Outcome
from orbitlite.reporting._tracker import Tracker

# W&B drops what is logged for an earlier step of its own, so ours is a value like the others.
_STEP = "global_step"
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}
_SETTINGS = {
    # By default W&B waits for ever for its server, also as Python exits after a SIGTERM.
    "finish_timeout": 15.0,
    "finish_timeout_raises": True,
    "init_timeout": 30.0,  # Only then does it tell that a run was deleted.
    "x_transaction_log_flush_interval": 1.0,  # Or a kill would lose its last 15 seconds.
}
_DECIDED_HERE = ("resume", "reinit", "allow_val_change")
# W&B's errors have no codes.
_DELETED = re.compile("previously created and deleted|HTTP (status )?410")
_OUTAGE = re.compile("retrying|giving up|timed out|deadline|context canceled", re.IGNORECASE)


class WandbTracker(Tracker):
    """Records a run in Weights & Biases, against `global_step`. It leaves `wandb.run` alone.

    Args:
        project: The project's name; by default, the one that W&B is set to use.
        config: Settings to record, as for `Tracker`.
        **arguments: More for `wandb.init`, such as `name`, `entity`, `tags`, `dir` and `mode`.
    """

    # W&B hands rows to its helper process, `wandb-core`, and never tells which are uploaded. That
    # process may be waiting out an outage, or die of a SIGTERM to all processes of the job.
    _reopens = True
    _buffer_seconds = 600.0

    def __init__(
        self,
        project: str | None = None,
        *,
        config: Mapping[str, object] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(config)
        self._wandb = import_extra("wandb")
        parameters = inspect.signature(self._wandb.init).parameters
        known = [name for name in parameters if name not in _DECIDED_HERE]
        for name in arguments:  # The errors here show no values, which may be keys.
            if name not in known:
                remedy = f"Leave it out, or use one of {', '.join(known)}"
                raise ValueError(f"`{name}` is no argument of this tracker. {remedy}.")
        settings = arguments.pop("settings", None) or {}
        if isinstance(settings, self._wandb.Settings):
            settings = {name: getattr(settings, name) for name in settings.model_fields_set}
        if not isinstance(settings, Mapping):
            kind = type(settings).__name__
            raise ValueError(f"`settings` is of type {kind}. Pass a dict or a `wandb.Settings`.")
        self._arguments = {"project": project, **arguments}
        self._wandb_settings = {**_default_settings(), **settings}

    def open(self, run_id: str | None, config: Mapping[str, Json]) -> str:
        named = self._arguments.get("id") or self._wandb_settings.get("run_id")
        wanted = run_id or named or os.environ.get("WANDB_RUN_ID") or _new_id()
        try:
            self._init(wanted, config, resumes=run_id is not None)
        except self._wandb.Error as error:
            if not _DELETED.search(str(error)):
                raise
            logging.warning("The W&B run %s is deleted. A new run takes its place.", wanted)
            self._init(_new_id(), config, resumes=False)
        return self._run.id

    def write(self, step: int, numbers: Mapping[str, float]) -> None:
        try:
            self._run.log({**numbers, _STEP: step})
        except Exception:
            self._release(self._run.id)
            raise

    def close(self, outcome: Outcome) -> None:
        try:
            self._run.finish(exit_code=_EXIT_CODES[outcome])
        except Exception:
            self._release(self._run.id)
            raise

    def _init(self, run_id: str, config: Mapping[str, Json], resumes: bool) -> None:
        arguments = self._arguments | {"id": run_id} | ({"resume": "allow"} if resumes else {})
        try:
            run = self._wandb.init(**arguments, settings=self._wandb_settings, reinit="create_new")
            run.config.update(dict(config), allow_val_change=True)
            run.define_metric(_STEP, hidden=True)
            run.define_metric("*", step_metric=_STEP)
        except Exception as error:
            # After these, the id was never taken, or it is that of the program's own W&B run.
            is_usage = isinstance(error, self._wandb.errors.UsageError | ValueError)
            if not is_usage and "is in use" not in str(error):
                self._release(run_id)
            # A CommError that W&B did not retry is a refusal by its server.
            may_pass = _OUTAGE.search(str(error)) or _DELETED.search(str(error))
            if not (is_usage or (isinstance(error, self._wandb.errors.CommError) and not may_pass)):
                raise
            # Without the values that pydantic quotes, which may be keys.
            cause = re.sub(r" \[type=.*", "", str(error)).rstrip(".")
            raise TrackerError(
                f"W&B cannot record this run: {cause}. Check the tracker's arguments and the login."
            ) from error
        self._run = run

    def _release(self, run_id: str) -> None:
        """Frees a failed run's id for reopening. Otherwise W&B refuses the id as in use."""
        try:
            self._wandb.setup().ensure_service().inform_finish(run_id)
        except ConnectionError:  # It has died. After this, W&B starts another.
            with contextlib.suppress(ConnectionError, SystemExit):
                self._wandb.teardown()

    def _secret_texts(self) -> list[str]:
        keys = self._wandb_settings.get("api_key"), os.environ.get("WANDB_API_KEY")
        return [str(key) for key in keys if key]


def _default_settings() -> dict[str, object]:
    unset = (n for n in _SETTINGS if f"WANDB_{n.removeprefix('x').upper()}" not in os.environ)
    settings: dict[str, object] = {name: _SETTINGS[name] for name in unset}
    # W&B's metadata holds the command line, which may hold a password or a tracker's arguments.
    if any(redact(word) != word or "trackers" in word for word in sys.argv[1:]):
        settings["x_disable_meta"] = True
    return settings


def _new_id() -> str:
    return uuid.uuid4().hex[:12]
