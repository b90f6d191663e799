"""Holds BUILD's sources and dependencies to the real imports. Its Starlark is also valid Python."""

import ast
import configparser
import pathlib
import re
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PACKAGES = {
    "_pytest": "pytest",
    "absl": "absl_py",
    "mlflow": "mlflow_skinny",
    "sklearn": "scikit_learn",
    "yaml": "pyyaml",
}
# Needed without an import statement: by `tf.summary`, by name, or as a plugin.
UNSEEN = {
    "base": {"@pypi//keras", "@pypi//tf_keras"},
    "helpers": {"@pypi//tensorboard"},
    "persistence": {"@pypi//safetensors"},
    "outer_loop": {"@pypi//mlflow_skinny", "@pypi//wandb"},
    "orbitlite_test": {"@pypi//pytest_timeout", "@pypi//pytest_xdist", ":orbitlite_binary"},
}


def _glob(patterns):
    return [str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern)]


def _read_targets():
    targets = {}
    rules = dict.fromkeys(
        ("py_binary", "py_library", "py_test"), lambda name, **rest: targets.update({name: rest})
    )
    ignored = dict.fromkeys(("load", "licenses"), lambda *_: None)
    exec((ROOT / "BUILD").read_text(), {"glob": _glob, **rules, **ignored})
    return targets


TARGETS = _read_targets()
OWNERS = {source: name for name, target in TARGETS.items() for source in target["srcs"]}


def _imports(source):
    """Yields what a file imports. A name taken from a module comes as `module.name`."""
    for node in ast.walk(ast.parse((ROOT / source).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _label(name):
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        path = "/".join(parts[:length])
        if owner := OWNERS.get(f"{path}.py") or OWNERS.get(f"{path}/__init__.py"):
            return f":{owner}"
    is_outside = parts[0] not in sys.stdlib_module_names and not (ROOT / parts[0]).is_dir()
    return f"@pypi//{PACKAGES.get(parts[0], parts[0])}" if is_outside else None


def needs(name):
    # The package's `__init__` imports the layers above it for type checkers alone.
    sources = set(TARGETS[name]["srcs"]) - {"orbitlite/__init__.py"}
    labels = {_label(imported) for source in sources for imported in _imports(source)}
    return labels - {None, f":{name}"} | UNSEEN.get(name, set())


def test_each_python_file_is_in_one_target():
    files = _glob(f"{top}/**/*.py" for top in ("orbitlite", "tests", "benchmarks", "examples"))
    assert sorted(source for t in TARGETS.values() for source in t["srcs"]) == sorted(files)


def test_no_target_has_the_name_of_a_file_or_a_folder():
    """Bazel puts a program beside its sources, where it would hide those of that name."""
    files = [
        path for target in TARGETS.values() for path in target["srcs"] + target.get("data", [])
    ]
    assert {path.partition("/")[0] for path in files}.isdisjoint(TARGETS)


@pytest.mark.parametrize("name", TARGETS)
def test_the_dependencies_are_what_the_sources_import(name):
    assert TARGETS[name]["deps"] == sorted(needs(name))


def test_setup_cfg_declares_what_the_package_needs_and_no_more():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = [lines for name, lines in config["options.extras_require"].items() if name != "dev"]
    lines = "".join([config["options"]["install_requires"], *extras])
    declared = {f"@pypi//{name}".replace("-", "_") for name in re.findall(r"(?m)^[\w-]+", lines)}
    used = {label for name in TARGETS.keys() - {"orbitlite_test"} for label in needs(name)}
    assert declared == {label for label in used if label.startswith("@")}
