"""A sample of the drawn programs. `python -m tests._keras.differential 500` is the long run."""

import os

import pytest

from tests._keras import differential, programs

SEEDS = range(30 if os.environ.get("ORBITLITE_TEST_ALL") else 5)


@pytest.mark.parametrize("seed", SEEDS)
def test_fit_matches_model_fit_on_a_drawn_program(seed):
    differential.compare(programs.draw(seed))


def test_the_comparison_with_model_fit_detects_a_difference(monkeypatch):
    plainest = {subject: names.split()[0] for subject, names in programs.CHOICES.items()}
    monkeypatch.setattr(
        "orbitlite.fit", lambda model, **given: model.fit(**given | {"batch_size": 9})
    )
    with pytest.raises(AssertionError, match="/weights/0"):
        differential.compare(plainest | {"compile": "eager"})
