"""The registry of the experiments that `--experiment` can name."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from orbitlite.cli._errors import UsageError, suggest

_Build = TypeVar("_Build", bound=Callable[..., object])

# Modules of `orbitlite.experiments`, each of which registers itself when imported.
_BUNDLED = ("digits", "text_lm")


class Experiment(NamedTuple):
    """A registered experiment: its build function, `task` dataclass and default settings."""

    build: Callable[..., Any]
    task: type
    defaults: Mapping[str, object]


@dataclasses.dataclass
class _NoSettings:
    pass


_experiments: dict[str, Experiment] = {}


def register_experiment(
    name: str, *, task: type = _NoSettings, defaults: Mapping[str, object] | None = None
) -> Callable[[_Build], _Build]:
    """Returns a decorator that makes a function available as `--experiment=NAME`.

    The function takes `(config, strategy)`, is called once inside `strategy.scope()`, and returns
    a Trainer and an Evaluator (or None, if the experiment only trains). `config.task` is an
    instance of `task`, and `config.trainer` serves as the Trainer's `options`.

    Args:
        name: The experiment's name.
        task: The dataclass of the config's `task` section. To refuse a value, raise a ValueError
            from its `__post_init__`.
        defaults: Settings, nested as in a config file, that apply before any file.
    """
    if not isinstance(name, str):
        raise TypeError(f"`name` is {name!r}. Write `@register_experiment('a_name')`.")
    if not (isinstance(task, type) and dataclasses.is_dataclass(task)):
        raise TypeError(f"`task` is {task!r}. Pass a dataclass: the class, not an instance.")

    def register(build: _Build) -> _Build:
        if name in _experiments:
            raise ValueError(f"An experiment {name!r} is already registered. Choose another name.")
        _experiments[name] = Experiment(build, task, defaults or {})
        return build

    return register


def experiment_names() -> list[str]:
    return sorted({*_BUNDLED, *_experiments})


def find_experiment(name: str) -> Experiment:
    if name not in _experiments and name in _BUNDLED:
        importlib.import_module(f"orbitlite.experiments._{name}")
    if name not in _experiments:
        raise UsageError(f"There is no experiment {name!r}. {suggest(name, experiment_names())}")
    return _experiments[name]
