"""The reference is built from the docstrings, which must be complete and have true examples."""

import doctest
import inspect
import pathlib
import pkgutil
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from tests import public_api

PUBLIC = public_api.public_objects()
REFERENCE = pathlib.Path(__file__).parents[1] / "docs" / "reference"


def documented():
    """Yields the name of each public class, function and method, with the object."""
    for name, value in PUBLIC.items():
        yield name, value
        if inspect.isclass(value):
            members = public_api.members_of(value, list(PUBLIC.values()))
            yield from ((f"{name}.{member}", each) for member, each in members)


DOCUMENTED = dict(documented())


def text_of(value):
    constructor = vars(value).get("__init__") if inspect.isclass(value) else None
    return "\n".join(inspect.cleandoc(each.__doc__ or "") for each in (value, constructor) if each)


@pytest.mark.parametrize("name", [n for n, value in DOCUMENTED.items() if ">>>" in text_of(value)])
def test_the_example_in_a_docstring_gives_its_output(name, tmp_path, monkeypatch):
    assert "Examples:\n" in text_of(DOCUMENTED[name]), "The site shows code only under that title."
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "tf": tf, "keras": keras, "orbitlite": orbitlite}
    example = doctest.DocTestParser().get_doctest(text_of(DOCUMENTED[name]), names, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0


def test_the_docstrings_name_every_public_argument():
    missing = {}
    for name, value in DOCUMENTED.items():
        function = vars(value).get("__init__") if inspect.isclass(value) else value
        if name not in PUBLIC or not inspect.isfunction(function):
            continue
        owners = value.__mro__[:-1] if inspect.isclass(value) else [value]
        text = "\n".join(map(text_of, owners))
        arguments = inspect.signature(function).parameters.keys() - {"self"}
        described = re.findall(r"(?m)^ +\**(\w+):|`\**(\w+)[`=]", text)
        if lacking := arguments - {word for pair in described for word in pair}:
            missing[name] = sorted(lacking)
    assert missing == {}


def test_the_reference_has_every_public_class_and_function():
    pages = "".join(page.read_text() for page in REFERENCE.glob("*.md"))
    listed = [pkgutil.resolve_name(name) for name in re.findall(r"(?m)^::: (\S+)", pages)]
    assert [name for name, value in PUBLIC.items() if value not in listed] == []
