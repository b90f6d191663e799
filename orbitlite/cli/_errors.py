"""The error for a wrong flag or setting."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class UsageError(ValueError):
    """A wrong flag or setting. The binary prints its message without a traceback."""


@contextlib.contextmanager
def as_usage_error(*kinds: type[Exception], setting: str | None = None) -> Iterator[None]:
    """A context or decorator that re-raises errors of `kinds` as UsageError, naming `setting`."""
    try:
        yield
    except kinds as error:
        raise UsageError(f"In `{setting}`: {error}" if setting else str(error)) from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns "Did you mean ...?" for a mistyped `word`, or lists `choices` if none is similar."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.75)
    return f"Did you mean `{nearest[0]}`?" if nearest else f"Use one of {', '.join(choices)}."
