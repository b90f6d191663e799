"""Keeps credentials out of what is stored or shown. This module does not import TensorFlow."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
TRACKERS = ("mlflow", "wandb")

# What follows a scheme, up to white space or to the `://` of the next URL.
_AFTER_SCHEME = re.compile(r"(?<=://)(?:(?!://)\S)+")
_END_OF_AUTHORITY = re.compile(r"[/?#]")
_HOST_AND_PORT = re.compile(r"(?:\[[^\]@]*\]|[^:@]*)(?::\d*)?")
# Azure puts the name of a container where other URLs have the user's.
_AZURE_SCHEMES = ("abfs://", "abfss://", "wasb://", "wasbs://")
_SECRET_PARAMETER = re.compile(
    r"(?i)([?&;#][\w.-]*?(?:token|secret|password|passwd|pwd|signature|sig|credentials?|key|keyid"
    r"|auth|authorization|jwt|odbc_connect)=)([^&]+)"
)
_ENVIRONMENT_REFERENCE = re.compile(r"\$\{oc\.env:\w+\}")
_CLOSING_PUNCTUATION = "'\"`)]}>,.:;"


def redact(text: str) -> str:
    """Returns the text with `***` for each URL's user info and token-like query values.

    A password that is only a `${oc.env:NAME}` reference is no secret, and stays. The running time
    is linear in the length of the text.

    >>> redact("Cannot reach postgresql://ada:hunter2@db/runs?sslpassword=x&sslmode=require")
    'Cannot reach postgresql://***@db/runs?sslpassword=***&sslmode=require'
    """
    return _AFTER_SCHEME.sub(_redact_url, text)


def redact_config(value: Any) -> Any:
    """Returns a copy of a JSON value with each string redacted, and no arguments of trackers.

    A tracker's arguments may hold an API key, so `{"trackers": {"wandb": {...}}}` becomes
    `{"trackers": {"wandb": None}}`, at any depth. What is not JSON is returned as it is.
    """
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list | tuple):
        return [redact_config(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    redacted = {redact(k) if isinstance(k, str) else k: redact_config(v) for k, v in value.items()}
    if isinstance(trackers := redacted.get("trackers"), dict):
        trackers.update({name: None for name in TRACKERS if name in trackers})
    return redacted


def hide_resolved(old: Any, new: Any) -> Any:
    """Returns `old` with `***` for each value in whose place `new` has a `${...}` reference.

    Use it before showing how two configs differ. Older checkpoints stored the value of an
    environment variable in place of the reference, and that value may be an API key.
    """
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {key: hide_resolved(value, new.get(key)) for key, value in old.items()}
    return HIDDEN if "${" in repr(new) and "${" not in repr(old) else old


def _redact_url(match: re.Match[str]) -> str:
    url = match[0]
    authority = _END_OF_AUTHORITY.split(url, maxsplit=1)[0]
    # A password may hold an unescaped `@`, `/`, `?` or `#`, so it runs to the last `@` of all.
    has_password = ":" in authority.partition("@")[0] and not _HOST_AND_PORT.fullmatch(authority)
    user_info = (url if has_password else authority).rpartition("@")[0]
    rest = _SECRET_PARAMETER.sub(_redact_parameter, url[len(user_info) :])
    is_container = not has_password and match.string.endswith(_AZURE_SCHEMES, 0, match.start())
    is_reference = any(map(_ENVIRONMENT_REFERENCE.fullmatch, _possible_secrets(user_info)))
    return (HIDDEN if user_info and not (is_container or is_reference) else user_info) + rest


def _possible_secrets(user_info: str) -> tuple[str, str]:
    """Returns all of a URL's `user:password`, which may be a token, and the password alone."""
    user = _ENVIRONMENT_REFERENCE.match(user_info)
    return user_info, user_info[user.end() if user else 0 :].partition(":")[2]


def _redact_parameter(match: re.Match[str]) -> str:
    name, value = match.groups()
    secret = value.rstrip(_CLOSING_PUNCTUATION)  # Of the sentence or the quotes around the URL.
    if _ENVIRONMENT_REFERENCE.fullmatch(value[: len(secret) + 1]):
        return match[0]
    return name + HIDDEN + (value[len(secret) :] if secret else "")
