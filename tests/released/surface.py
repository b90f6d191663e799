"""Describes the names, flags and config keys that the manual shows, and compares two releases."""

import dataclasses
import functools
import inspect

from absl import flags

from orbitlite import cli, launch
from orbitlite.cli import _binary, _registry, _resolve
from tests import public_api


def describe():
    """Returns a flat dict: each name, flag and config key, with what a caller relies on."""
    return {**dict(_names()), **dict(_flags()), **dict(_config_keys())}


def faults(released, current, changed_defaults=()):
    """Yields each way in which `current` refuses or misreads a call that `released` took."""

    def parameters(entry):
        split = (parameter.partition("=") for parameter in entry.get("takes", []))
        return [n + s + d * (n.rstrip("*") not in changed_defaults) for n, s, d in split]

    for name, old in released.items():
        new = current.get(name)
        if new is None:
            yield f"{name} is gone"
            continue
        if not set(old.get("bases", ())) <= set(new.get("bases", ())):
            yield f"{name} no longer extends all of {old['bases']}"
        for key in old.keys() & {"kind", "default"}:
            if old[key] != new.get(key) and name.rpartition(".")[2] not in changed_defaults:
                yield f"{name}: the {key} was {old[key]!r}, and is {new.get(key)!r}"
        for fault in _call_faults(parameters(old), parameters(new)):
            yield f"{name}: {fault}"


def _call_faults(old, new):
    """A parameter is its name, with `*` after a keyword-only one and `=` before a default."""

    # To gain a default breaks no call.
    new = [name if (name := p.partition("=")[0]) in old else p for p in new]

    def positional(parameters):
        return [p for p in parameters if not p.partition("=")[0].endswith("*") and p[:2] != "**"]

    if positional(new)[: len(positional(old))] != positional(old):
        yield f"took {positional(old)} by position, and takes {positional(new)}"
    names = {p.replace("*=", "=").rstrip("*") for p in new}
    for parameter in old:
        if parameter not in new and parameter.replace("*=", "=").rstrip("*") not in names:
            yield f"no longer takes {parameter}"
    known = {p.partition("=")[0].rstrip("*") for p in old}
    for parameter in new:
        if "=" not in parameter and parameter[0] != "*" and parameter.rstrip("*") not in known:
            yield f"now needs {parameter}"


def _names():
    for module in public_api.public_modules():
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value) or not public_api.is_ours(value):
                yield path, {}
            elif inspect.isclass(value):
                yield from _class(path, value)
            else:
                yield path, {"kind": "function", "takes": _takes(value)}


def _class(path, cls):
    bases = [base.__name__ for base in public_api.bases_of(cls, _exported())[:1]]
    entry = {"kind": "class", "bases": bases}
    yield (
        path,
        entry | ({"takes": _takes(cls.__init__)} if public_api.is_ours(cls.__init__) else {}),
    )
    for name, value in public_api.members_of(cls, _exported()):
        if isinstance(value, property | functools.cached_property):
            yield f"{path}.{name}", {"kind": "property"}
        else:
            yield f"{path}.{name}", {"kind": "method", "takes": _takes(value)}


@functools.cache
def _exported():
    return [getattr(m, name) for m in public_api.public_modules() for name in m.__all__]


def _takes(function):
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return [
        marks.get(p.kind.name)
        or p.name
        + ("*" if p.kind is p.KEYWORD_ONLY else "")
        + ("" if p.default is p.empty else f"={public_api.plain_text(repr(p.default))}")
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def _flags():
    values = flags.FlagValues()
    cli.define_flags(values)
    for name in values:
        yield f"--{name}", {"kind": values[name].flag_type(), "default": values[name].default}
    for name, default in vars(launch._parse(["command"])).items():
        yield f"launch --{name}", {"default": default}


def _config_keys():
    for mode in _binary._MODES:
        yield f"--mode={mode}", {}
    for experiment in ("digits", "text_lm"):
        config = _resolve.resolve_config(_registry.find_experiment(experiment))
        for section, settings in dataclasses.asdict(config).items():
            for key, default in settings.items():
                yield f"{experiment}: {section}.{key}", {"default": default}
