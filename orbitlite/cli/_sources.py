"""Parses config files and `--params_override` into plain dicts, refusing oversized input."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from orbitlite.cli import _nests, _yaml
from orbitlite.cli._errors import UsageError

_MAX_BYTES = 1_000_000

# Text copied from a web page has these. YAML takes them for letters, and so misreads the structure.
_NO_BREAK_SPACE = "the text has a no-break space (U+00A0) where YAML needs a plain one. Retype it"

_ASSIGNMENT = r"\s*[\w.-]+\s*="
_QUOTED = r"""'(?:[^'\n]|'')*'|"(?:\\.|[^"\\\n])*\""""


def read_file(path: str, schema: type) -> dict[str, object]:
    """Returns the settings in a YAML or JSON file. The dataclass `schema` gives their types."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path!r}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 MB, too large for a config. Is it the right file?")
    return _parse(data, path, schema, _nests.Size())


def read_override(text: str, schema: type) -> dict[str, object]:
    """Returns the settings in `--params_override`, which is YAML, JSON or `a.b=1,c=2`."""
    source, size = "--params_override", _nests.Size()
    if not re.match(_ASSIGNMENT, text):
        return _parse(text, source, schema, size)
    settings: dict[str, object] = {}
    # A comma separates only where an assignment follows, so `sizes=[1,2]` stays whole.
    pattern = rf"({_ASSIGNMENT})(\s*(?:{_QUOTED})?.*?)(?:,(?={_ASSIGNMENT})|\Z)"
    for start, value in re.findall(pattern, text.rstrip(", \n"), re.DOTALL):
        key, value = start.removesuffix("=").strip(), value.strip()
        if key in settings:
            raise UsageError(f"{source}: `{key}` is set twice. Keep one.")
        hint = _yaml.hint_at(schema, key)
        if _yaml.is_text(hint) and not re.match(r"""['"]|!!|.*\n""", value):
            settings[key] = None if _yaml.means_none(value, hint) else value
        else:
            settings |= _parse(f"{key}: {value}", source, schema, size)
    return settings


def _parse(text: str | bytes, source: str, schema: type, size: _nests.Size) -> dict[str, object]:
    """Returns the settings in a YAML document, or raises a UsageError that names the line."""
    try:
        if not _scan(text, source, size):
            return {}
        loader: Any = _yaml.Loader(text)
        return loader.value_of(loader.get_single_node(), schema, depth=0)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        kind = "" if isinstance(error, _yaml.InvalidConfig) else "invalid YAML: "
        hint = " Indent with spaces." if r"'\t'" in str(error.problem) else ""
        if "escape" in str(error.problem):
            hint = " Put text with backslashes, such as a Windows path, in single quotes."
        if kind and "\xa0" in str(error):  # The message quotes the lines at fault.
            hint = f" Also, {_NO_BREAK_SPACE}."
        raise UsageError(f"{source}{line}: {kind}{error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        problem = f"{str(error).splitlines()[0]}, at offset {error.position}"
        raise UsageError(f"{source} is not plain text: {problem}. Save it as UTF-8.") from None
    except UsageError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{source}: {str(error).splitlines()[0]}") from None


def _scan(text: str | bytes, source: str, size: _nests.Size) -> bool:
    """Adds a YAML document, aliases expanded, to `size`, and raises if that exceeds a limit.

    Runs before the document is built. Returns whether the document has any settings.
    """
    starts: list[tuple[str | None, _nests.Size]] = []  # Each open collection's anchor and start.
    anchored: dict[str | None, _nests.Size] = {}
    found = False
    events: Iterator[Any] = yaml.parse(text, _yaml.Loader)
    for event in events:
        value = getattr(event, "value", "")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in dict(starts):
                raise _yaml.InvalidConfig("a config cannot have recursive aliases", event)
            size.update(anchored.get(event.anchor))
        elif isinstance(event, yaml.ScalarEvent):
            if not event.style and re.search(r"^-?\xa0|:\xa0", value):
                raise _yaml.InvalidConfig(_NO_BREAK_SPACE, event)
            anchored[event.anchor] = _nests.size_of(value)
            size.update(anchored[event.anchor])
        elif isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, size.copy()))
            size.update(_nests.size_of())
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            anchored[anchor] = size - start
        if not found and (starts or value):
            found = True
            if not isinstance(event, yaml.MappingStartEvent):
                raise UsageError(
                    f"{source} holds no settings. Write YAML such as `trainer: {{train_steps: 10}}`"
                    ", with a space after each colon, or in --params_override also "
                    "`trainer.train_steps=10`. Files go in --config_file."
                )

        if len(starts) > _nests.MAX_DEPTH:
            problem = f"over {_nests.MAX_DEPTH} levels of nesting are too many for a config"
            raise _yaml.InvalidConfig(problem, event)
        if excess := _nests.excess(size):
            raise _yaml.InvalidConfig(excess, event)
    return found
