"""Keeps a config's secrets out of checkpoints, `params.yaml`, trackers and error messages.

Secrets are the values of environment variables, the arguments of trackers, and URL credentials.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from absl import logging
from omegaconf import DictConfig, OmegaConf, read_write

from orbitlite._base.redaction import HIDDEN, redact
from orbitlite.cli import _nests, _references, _yaml
from orbitlite.cli._config import Config
from orbitlite.cli._errors import UsageError
from orbitlite.cli._nests import Path

_TRACKERS = ("trainer", "trackers")
_HIDDEN_IN_URL = re.compile(r"://\*\*\*@|[?&;#][\w.-]+=\*\*\*")
# A shorter value, such as `1` or `true`, turns up in other text by chance.
_SHORTEST_SECRET = 6
_REMEDY = "Give it again, best as `${oc.env:NAME}`, which params.yaml keeps."


def recorded(config: Config) -> dict[str, Any]:
    """Returns the config as nested dicts without secrets, safe to store or print.

    A setting that depends on the environment keeps its `${...}` text. `***` replaces every other
    tracker argument, and credentials in URLs.
    """
    references = config.unresolved

    def record(path: Path, value: object) -> object:
        if path in references:
            return _yaml.Unresolved(redact(references[path]))
        if isinstance(value, dict):
            return {redact(key) if type(key) is str else key: item for key, item in value.items()}
        is_tracker_argument = path[:2] == _TRACKERS and len(path) > 3
        if is_tracker_argument and value is not None and not isinstance(value, list | tuple):
            return HIDDEN
        return redact(value) if type(value) is str else value

    return _nests.replaced(dataclasses.asdict(config), record)


def derived_references(
    settings: object, given: object, references: Mapping[Path, str]
) -> dict[Path, str]:
    """Finds strings in which a `__post_init__` embedded an environment variable's value.

    Compares the config before (`given`) and after (`settings`), and puts `${oc.env:NAME}` back.
    """
    variables = _references.variables_in(references.values())
    before = _nests.texts(given)
    made = {path: text for path, text in _nests.texts(settings).items() if text != before.get(path)}
    found = {}
    for path, text in made.items():
        if (hidden := _without(escaped := _yaml.escaped(text), variables)) != escaped:
            found[path] = hidden
    return found


@contextlib.contextmanager
def hidden_in_errors(references: Mapping[Path, str], trackers: object = None) -> Iterator[None]:
    """A context that redacts environment values, tracker arguments and credentials in errors."""

    def cleaned(text: str) -> str:
        variables = _references.variables_in(references.values())
        arguments = {repr(each): repr(HIDDEN) for each in _nests.texts(trackers).values()}
        text = redact(_without(text, arguments, shortest=_SHORTEST_SECRET + len("''")))
        text = _without(text, {repr(value): repr(name) for value, name in variables.items()}, 0)
        return _without(text, variables)

    try:
        yield
    except UsageError as error:
        if (message := cleaned(str(error))) == str(error):
            raise
        raise UsageError(message) from None  # Its cause has them too.
    except Exception as error:  # It keeps its type and its traceback.
        error.args = tuple(cleaned(arg) if type(arg) is str else arg for arg in error.args)
        if isinstance(error, OSError) and isinstance(error.filename, str | os.PathLike):
            error.filename = cleaned(os.fspath(error.filename))
        raise


def leave_out_incomplete_trackers(tree: DictConfig) -> None:
    """Drops trackers whose arguments were redacted to `***`: they could log to the wrong place."""
    settings: Any = OmegaConf.to_container(tree.trainer)
    trackers = settings["trackers"]
    hidden = {
        path[0]: ".".join(map(str, (*_TRACKERS, *path)))
        for path, text in _nests.texts(trackers).items()
        if len(path) > 1 and (text == HIDDEN or _HIDDEN_IN_URL.search(text))
    }
    for name, key in hidden.items():
        logging.warning("This job does not report to %s: `%s` is hidden. %s", name, key, _REMEDY)
        with read_write(tree.trainer):
            del tree.trainer.trackers[name]


def warn_of_hidden_credentials(settings: object) -> None:
    """Warns of URLs with `***` credentials, as from a `params.yaml`. The job may not need them."""
    for path, text in _nests.texts(settings).items():
        if _HIDDEN_IN_URL.search(text):
            logging.warning("`%s` lacks its credentials. %s", ".".join(map(str, path)), _REMEDY)


def _without(text: str, secrets: Mapping[str, str], shortest: int = _SHORTEST_SECRET) -> str:
    """Replaces each key of `secrets` in `text` by its value, the longest key first."""
    known = sorted((secret for secret in secrets if len(secret) >= shortest), key=len, reverse=True)
    pattern = "|".join(map(re.escape, known))
    return re.sub(pattern, lambda match: secrets[match[0]], text) if known else text
