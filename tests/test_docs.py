"""Runs the manual's code, and follows its links."""

import re
import shlex
import subprocess
import sys

import pytest

from tests import manual

PAGES = manual.pages()


@pytest.mark.parametrize("name", [name for name in PAGES if manual.code_of(PAGES[name])])
def test_the_code_of_a_page_runs_in_order_in_a_new_process(name, tmp_path):
    failure = manual.failure_of(manual.code_of(PAGES[name]), tmp_path)
    assert not failure, failure


def test_the_tutorial_trains_and_exports_a_model_that_keras_loads(tmp_path):
    text = PAGES["tutorial.md"].read_text().replace("=100000", "=300").replace("\\\n", "")
    for command in re.findall(r"(?m)^orbitlite (?:--|list|export).*", text):
        subprocess.run(
            [sys.executable, "-m", *shlex.split(command)], cwd=tmp_path, timeout=240, check=True
        )
    failure = manual.failure_of(re.search(r"```py\n(.*?)```", text, re.DOTALL)[1], tmp_path)
    assert not failure, failure


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_each_link_leads_somewhere(name):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", PAGES[name].read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[name].parent / (path or name)
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_architecture_page_names_only_files_and_definitions_that_exist():
    package, text = manual.ROOT / "orbitlite", PAGES["architecture.md"].read_text()
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    assert [p for p in paths if p != "orbitlite/" and not any(package.glob(f"**/{p}"))] == []
    for name, path in re.findall(r"`(?:\w+\.)?(\w+)` in\s`([\w/]+\.py)`", text):
        source = next(package.glob(f"**/{path}")).read_text()
        assert re.search(rf"(class|def) {name}\b", source), f"{path} has no {name}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\((?:docs/)?([\w-]+\.md)\)", PAGES["README.md"].read_text()))
    assert listed == PAGES.keys() - {"README.md"}
