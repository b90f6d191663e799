"""Merges config files and overrides over an experiment's defaults, and validates the result."""

import dataclasses
import decimal
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import GrammarParseError, MissingMandatoryValue, OmegaConfBaseException

from orbitlite._base.redaction import redact_config
from orbitlite.cli import _references, _secrets, _sources, _yaml
from orbitlite.cli._config import Config, RuntimeConfig, TrainerConfig
from orbitlite.cli._errors import UsageError, suggest
from orbitlite.cli._registry import Experiment

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
}


def resolve_config(
    experiment: Experiment,
    config_files: Sequence[str] = (),
    params_override: str | Mapping[str, object] = "",
    tpu: str | None = None,
) -> Config:
    """Returns the checked config. Later sources win, in the order of the arguments."""
    types = {"runtime": RuntimeConfig, "trainer": TrainerConfig, "task": experiment.task}
    with _secrets.hidden_in_errors({}):
        schema, tree = dataclasses.make_dataclass("Schema", types.items()), _defaults(types)
        is_text = isinstance(params_override, str)
        if isinstance(params_override, str):
            params_override = _sources.read_override(params_override, schema)
        for source, layer, was_read in [
            ("The experiment's defaults", experiment.defaults, False),
            *((path, _sources.read_file(path, schema), True) for path in config_files),
            ("--params_override", params_override, is_text),
            ("--tpu", {"runtime.tpu": tpu} if tpu else {}, False),
        ]:
            try:
                _assign_all(layer, tree, types, was_read)
            except UsageError as error:
                raise UsageError(f"{source}: {error}") from None
    _secrets.leave_out_incomplete_trackers(tree)
    references = _references.to_environment(tree)
    with _secrets.hidden_in_errors(references):
        sections = {str(name): _instantiate(tree, str(name)) for name in tree}
    settings = {name: dataclasses.asdict(section) for name, section in sections.items()}
    _secrets.warn_of_hidden_credentials(settings)
    if references:
        given = OmegaConf.to_container(tree, resolve=True)
        references = _secrets.derived_references(settings, given, references) | references
    return Config(**sections, references=references)


def to_yaml(config: Config) -> str:
    """Returns `config` as the text of a config file, without its secrets."""
    return _yaml.dump(_secrets.recorded(config))


def _defaults(sections: Mapping[str, type]) -> DictConfig:
    return OmegaConf.create({name: OmegaConf.structured(cls) for name, cls in sections.items()})


def _assign_all(
    settings: Mapping[str, object], tree: DictConfig, sections: Mapping[str, type], was_read: bool
) -> None:
    """Assigns `settings` into `tree`. "None" means None, unless YAML parsed it (`was_read`)."""
    types, seen = dict(_types_by_key(sections)), set()
    for key, value in _flatten(settings, types):
        if key in seen:
            raise UsageError(f"`{key}` is set twice. Keep one.")
        seen.add(key)
        _assign(tree, key, value, types[key], was_read)


def _types_by_key(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, hint in fields.items():
        yield prefix + name, hint
        if dataclasses.is_dataclass(hint):
            hints = typing.get_type_hints(hint)
            inner = {field.name: hints[field.name] for field in dataclasses.fields(hint)}
            yield from _types_by_key(inner, f"{prefix}{name}.")


def _flatten(
    settings: Mapping[str, object], types: Mapping[str, object], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key not in types:
            raise UsageError(f"`{key}` is not a setting. {_nearest(key, types)}")
        if not dataclasses.is_dataclass(types[key]):
            yield key, value
        elif isinstance(value, Mapping):
            yield from _flatten(value, types, f"{key}.")
        elif value is not None:  # None is a heading with all below it commented out.
            raise UsageError(f"{_quote(key, value)}, but it is a section. Put keys under it.")


def _nearest(key: str, types: Mapping[str, object]) -> str:
    section, _, name = key.rpartition(".")
    if elsewhere := [known for known in types if known.endswith(f".{name}")]:
        return suggest(elsewhere[0], elsewhere)
    if section and section not in types:
        return _nearest(section, types)
    siblings = [known.rpartition(".")[2] for known in types if known.rpartition(".")[0] == section]
    return suggest(name, siblings) if siblings else f"`{section}` has no keys."


def _assign(tree: DictConfig, key: str, value: object, hint: object, was_read: bool) -> None:
    allowed = _yaml.kinds_of(hint)
    if key == "runtime.distribution_strategy" and str(value).lower() in ("false", "no"):
        value = "off"  # Other YAML tools make false of it.
    elif not was_read and value in _yaml.NONE_WORDS and type(None) in allowed:
        value = None
    elif isinstance(value, float) and value.is_integer() and int in allowed:
        value = int(decimal.Decimal(str(value)))  # As in `train_steps: 1e5`.
    path, _, name = key.rpartition(".")
    section = OmegaConf.select(tree, path)
    try:
        typed = _with_sections(name, value, hint, was_read)
        with read_write(section):  # Its dataclass may be frozen.
            OmegaConf.update(section, name, typed, merge=False)
    except GrammarParseError:
        raise UsageError(f"{_quote(key, value)}. Write a reference as ${{a.b}}.") from None
    except (OmegaConfBaseException, OverflowError):
        wanted = " or ".join(_TYPE_NAMES.get(kind) or f"a {kind}" for kind in allowed)
        raise UsageError(f"{_quote(key, value)}. Use {wanted}.") from None


def _quote(key: str, value: object) -> str:
    """Formats "`key` is value" for errors. Redacts first: a truncated URL may evade redaction."""
    name = key.rpartition(".")[2]
    return f"`{key}` is {redact_config({name: value})[name]!r:.80}"


def _with_sections(name: str, value: Any, hint: object, was_read: bool) -> object:
    """Converts dicts to optional or nested dataclasses, which OmegaConf does not do itself."""
    if isinstance(value, list):
        pairs = zip(value, _yaml.item_hints(hint), strict=False)
        return [_with_sections(name, item, inner, was_read) for item, inner in pairs]
    if not isinstance(value, dict):
        return value
    for kind in filter(dataclasses.is_dataclass, _yaml.kinds_of(hint)):
        sections = {name: typing.cast(type, kind)}
        _assign_all({name: value}, tree := _defaults(sections), sections, was_read)
        return tree[name]
    return {k: _with_sections(name, v, _yaml.hint_at(hint, k), was_read) for k, v in value.items()}


def _instantiate(tree: DictConfig, section: str) -> Any:
    try:
        return OmegaConf.to_object(tree[section])
    except MissingMandatoryValue as error:
        raise UsageError(f"`{error.full_key}` has no default. Give it a value.") from None
    except OmegaConfBaseException as error:
        raise UsageError(f"`{error.full_key}`: {str(error).splitlines()[0]}") from None
    except ValueError as error:
        # A dataclass names its field, but does not know which section it is.
        message, count = re.subn(r"^`(?=\w+`)", f"`{section}.", str(error))
        raise UsageError(message if count else f"In `{section}`: {message}") from None
