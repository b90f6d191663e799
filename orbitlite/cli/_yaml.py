"""Turns YAML into values and back. The type of a setting decides how its text is read."""

import dataclasses
import enum
import itertools
import math
import pathlib
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from orbitlite.cli._config import hints_of
from orbitlite.cli._nests import MAX_DEPTH

NONE_WORDS = ("None", "none")

_TAG = "tag:yaml.org,2002:"
_UNTAGGED = "?"  # The tag of a scalar that has neither quotes nor a tag.
_PATH = _TAG + "python/object/apply:pathlib."
# YAML 1.1 wants a dot and a sign in `1e3`.
_EXPONENT = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+")
_OCTAL = re.compile(r"[-+]?0[0-7]*[1-7][0-7]+")  # Where octal and decimal differ.


class InvalidConfig(yaml.MarkedYAMLError):
    """Valid YAML that a config cannot have, such as a duplicate key."""

    def __init__(self, problem: str, where: yaml.Node | yaml.Event) -> None:
        super().__init__(problem=problem, problem_mark=typing.cast(yaml.Mark, where.start_mark))


class Unresolved(str):
    """A string in which `dump` leaves `${...}` unescaped, to be read back as a reference."""


def dump(value: object) -> str:
    """Returns YAML that `Loader` and OmegaConf read back as `value`."""
    options: dict[str, Any] = {"allow_unicode": True, "sort_keys": False, "width": math.inf}
    return yaml.dump(escaped(value), Dumper=_Dumper, **options)


def kinds_of(hint: object) -> tuple[Any, ...]:
    """Returns the members of a union type, or a plain type by itself."""
    is_union = typing.get_origin(hint) in (typing.Union, type(int | None))
    return typing.get_args(hint) if is_union else (hint,)


def hint_at(hint: object, key: object) -> object:
    """Returns the type of `key`, which may be dotted, in the dataclass or mapping type `hint`."""
    for kind in kinds_of(hint):
        if dataclasses.is_dataclass(kind) or typing.is_typeddict(kind):
            name, _, rest = str(key).partition(".")
            inner = hints_of(typing.cast(type, kind)).get(name, Any)
            return hint_at(inner, rest) if rest else inner
    return (_arguments(hint, dict, Mapping) or (Any,))[-1]


def item_hints(hint: object) -> Iterator[object]:
    """Yields the item types of the list or tuple type `hint`, repeating without end."""
    hints = [inner for inner in _arguments(hint, list, tuple, Sequence) if inner is not ...]
    return itertools.cycle(hints or [Any])


def is_text(hint: object) -> bool:
    return set(kinds_of(hint)) - {type(None)} in ({str}, {pathlib.Path})


class Loader(yaml.SafeLoader):
    """A YAML loader that reads each unquoted scalar by the type of the setting that it is for."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        # JSON and YAML allow tabs inside and around braces. PyYAML does not.
        while self.peek() == "\t" and (self.flow_level or self.indent < 0):
            self.forward()
            super().scan_to_next_token()

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        is_bare = kind is yaml.ScalarNode and implicit[0] and value != "<<"
        return _UNTAGGED if is_bare else super().resolve(kind, value, implicit)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InvalidConfig("a key has to be a name. Quote it", key)
            if key.value in seen and key.tag != _TAG + "merge":
                raise InvalidConfig(f"found duplicate key {key.value}. Keep one", key)
            seen.add(key.value)
        return node

    def value_of(self, node: yaml.Node, hint: object, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise InvalidConfig("its aliases nest too deeply", node)
        if isinstance(node, yaml.MappingNode) and node.tag == _TAG + "map":
            self.flatten_mapping(node)
            key_hint = (_arguments(hint, dict, Mapping) or (Any,))[0]
            pairs = ((self.value_of(key, key_hint, depth), item) for key, item in node.value)
            return {key: self.value_of(item, hint_at(hint, key), depth + 1) for key, item in pairs}
        if isinstance(node, yaml.SequenceNode) and node.tag == _TAG + "seq":
            items = zip(node.value, item_hints(hint), strict=False)
            return [self.value_of(item, inner, depth + 1) for item, inner in items]
        try:
            if node.tag == _UNTAGGED:
                return self._bare(node, hint)
            if node.tag == _TAG + "merge":
                return node.value
            if node.tag.startswith(_PATH) and node.tag.endswith("Path"):
                return pathlib.Path(*(part.value for part in node.value))
            value = self.construct_object(node, deep=True)
        except (ValueError, LookupError, AttributeError, TypeError):
            kind = (_tag_of(node.value) if node.tag == _UNTAGGED else node.tag).removeprefix(_TAG)
            raise InvalidConfig(f"this is no `!!{kind}`. Correct it, or quote it", node) from None
        if not isinstance(value, str):
            return value
        may_be_text = is_text(hint) or not {str, Any}.isdisjoint(kinds_of(hint))
        if value in NONE_WORDS and type(None) in kinds_of(hint) and not may_be_text:
            return None
        # JSON escapes an emoji as two halves.
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def _bare(self, node: yaml.Node, hint: object) -> object:
        text, kinds = node.value, kinds_of(hint)
        if means_none(text, hint):
            return None
        end: Any = node.end_mark
        if is_text(hint) and re.match(r" #\d", end.buffer[end.pointer : end.pointer + 3]):
            remedy = "Quote all of the text, or put a space after the `#` of a comment"
            raise InvalidConfig(f"YAML takes the `#` after {text!r} for a comment. {remedy}", node)
        if is_text(hint) or any(text in _names_in(kind) for kind in kinds):
            return text
        tag = _tag_of(text)
        is_octal = tag == _TAG + "int" and _OCTAL.fullmatch(text.replace("_", ""))
        if is_octal and str not in kinds:
            remedy = "Drop the leading zero, or quote it"
            raise InvalidConfig(f"YAML reads {text} as an octal number. {remedy}", node)
        value = self.construct_object(yaml.ScalarNode(tag, text))
        is_whole = isinstance(value, float) and value.is_integer() and int in kinds
        fits = (is_whole or type(value) in kinds) and not is_octal and ":" not in text
        return text if str in kinds and not fits else value


def means_none(text: str, hint: object) -> bool:
    return _tag_of(text) == _TAG + "null" or (text in NONE_WORDS and type(None) in kinds_of(hint))


def _tag_of(text: str) -> str:
    """Returns the YAML tag of an unquoted scalar whose setting has no type. A date is text."""
    if _EXPONENT.fullmatch(text):
        return _TAG + "float"
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, text, (True, False))
    return tag if tag.removeprefix(_TAG) in ("null", "bool", "int", "float") else _TAG + "str"


def _arguments(hint: object, *containers: type) -> tuple[object, ...]:
    found = (kind for kind in kinds_of(hint) if typing.get_origin(kind) in containers)
    return typing.get_args(next(found, None))


def _names_in(kind: object) -> Sequence[object]:
    if isinstance(kind, enum.EnumMeta):
        return [*kind.__members__]
    return typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_data(self, data: object) -> yaml.Node:
        if isinstance(data, pathlib.Path):
            return self.represent_sequence(_PATH + "Path", [str(data)])
        if not isinstance(data, str | enum.Enum):
            return super().represent_data(data)
        text = data.name if isinstance(data, enum.Enum) else str(data)
        style = "'" if _tag_of(text) != _TAG + "str" or text in NONE_WORDS else None
        is_tame = text.isprintable() and not {*text} & {*"'\""}
        return self.represent_scalar(_TAG + "str", text, style if is_tame else '"')


def escaped(value: object) -> Any:
    """Escapes `${` and `???` in all strings, so that OmegaConf treats them as plain text."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(escaped, value)]
    if not isinstance(value, str) or isinstance(value, enum.Enum | Unresolved):
        return value
    if re.fullmatch(r"\\*\?\?\?", value):
        return "\\" + value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
