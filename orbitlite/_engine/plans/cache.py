"""Caches the tuner's decisions across runs, in one small JSON file per decision."""

import hashlib
import json
import os
import pathlib
import platform
import sys
import uuid
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._base import files
from orbitlite._base.types import Json

_VARIABLE = "ORBITLITE_CACHE_DIR"
_LIBRARIES = ("orbitlite", "tensorflow", "keras", "tf_keras")
_MAX_BYTES = 1000


class Decision(NamedTuple):
    """A cached choice of `plan`, which is worth its cost in runs of `repays_from` steps or more.

    A `plan` of `"auto"` means that no plan has been timed yet, so a run that long must time them.
    """

    plan: str
    repays_from: int


def load(key: Json, plans: Collection[str]) -> Decision | None:
    """Returns the decision stored under `key`, if it is readable and names one of `plans`."""
    if (path := _path_of(key)) is None:
        return None
    try:
        with path.open("rb") as file:
            stored = Decision(**json.loads(file.read(_MAX_BYTES)))
        if stored.plan in plans and isinstance(stored.repays_from, int):
            return stored
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, RecursionError):
        pass
    logging.info("%s cannot be read, so the plan is tuned anew.", path)
    return None


def store(key: Json, decision: Decision) -> None:
    """Stores a decision under `key`, atomically, since several runs may do so at once."""
    if (path := _path_of(key)) is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(str(path), json.dumps(decision._asdict()), f"{path}.{uuid.uuid4().hex}")
    except (OSError, tf.errors.OpError) as error:
        cause = f"{path.parent} cannot be written ({type(error).__name__})"
        remedy = f"Set {_VARIABLE} to another folder, or to `off`"
        logging.info("The next run will tune again, as %s. %s.", cause, remedy)


def _path_of(key: Json) -> pathlib.Path | None:
    if (folder := os.environ.get(_VARIABLE)) == "off":
        return None
    usual = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "orbitlite")
    digest = hashlib.sha256(json.dumps([key, _environment()]).encode()).hexdigest()
    return pathlib.Path(os.path.expanduser(folder or usual), "plans", f"{digest[:32]}.json")


def _environment() -> Json:
    """Describes the hardware and library versions, to keep unlike machines' entries apart."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices())
    return [
        [platform.machine(), os.cpu_count(), np.show_config("dicts")["SIMD Extensions"]],
        [device.get("device_name") for device in details],
        [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES],
    ]
