"""The two promises to users: their programs keep working, and their runs keep resuming."""

import json
import shutil

import numpy as np
import pytest

from tests import manual
from tests.released import programs, record, surface

LATEST = record.HERE / "ad62173"
RESULTS = {
    release: json.loads((record.HERE / release / "results.json").read_text())
    for release in ("154cc1d", "ad62173")
}
# Defaults that were wrong. CHANGELOG.md has the upgrade step for each.
CHANGED_DEFAULTS = {"seed", "higher_is_better", "best_checkpoint_metric_comp"}


def test_every_documented_name_flag_and_key_takes_the_same_calls():
    released = json.loads((LATEST / "surface.json").read_text())
    assert list(surface.faults(released, surface.describe(), CHANGED_DEFAULTS)) == []


def changed_pages():
    """Returns the released pages' code, but for what `tests/test_docs.py` runs as it is."""
    current = {manual.code_of(page) for page in manual.pages().values()}
    return [path for path in sorted(LATEST.glob("manual/*")) if path.read_text() not in current]


@pytest.mark.parametrize("page", changed_pages(), ids=lambda path: path.stem)
def test_the_code_of_the_released_manual_still_runs(page, tmp_path):
    failure = manual.failure_of(page.read_text(), tmp_path)
    assert not failure, failure


@pytest.mark.parametrize(
    ("takes", "is_break"),
    [
        (["a", "b=1", "c*=2"], False),
        (["a", "b=1", "d=3", "c*=2", "e*=4"], False),
        (["a", "b=1", "c=2"], False),
        (["a", "d=3", "b=1", "c*=2"], True),
        (["a", "b=5", "c*=2"], True),
        (["a", "b*=1", "c*=2"], True),
        (["a", "b=1"], True),
        (["a", "b=1", "c*"], True),
        (["a", "b=1", "c*=2", "e*"], True),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(takes, is_break):
    faults = surface.faults({"f": {"takes": ["a", "b=1", "c*=2"]}}, {"f": {"takes": takes}})
    assert any(faults) == is_break


@pytest.mark.costly
@pytest.mark.parametrize(
    ("release", "program"),
    [(r, p) for r in RESULTS for p in programs.ALL if f"{p.__name__}-keras" in RESULTS[r]],
)
def test_a_run_resumes_to_the_result_of_the_unbroken_one(release, program, keras, tmp_path):
    name = f"{program.__name__}-{keras.__name__}"
    shutil.copytree(record.HERE / release / name, tmp_path / name)
    results = record.run(program, keras.__name__, tmp_path / name, "whole", seed=1)
    expected = RESULTS[release][name]
    assert results.keys() == expected.keys()
    for key, value in expected.items():
        # Another processor rounds differently. One wrong mask or batch is off by 1e-3 or more.
        np.testing.assert_allclose(results[key], value, rtol=1e-5, atol=2e-6, err_msg=key)
