"""Halves the costliest tests, which would otherwise be most of the suite's time."""

import os

FLAVOURS = ("tf_keras", "keras")


def crossed(cases):
    """Pairs each case with one Keras, in turns, or under `make test-all` with both."""
    if os.environ.get("ORBITLITE_TEST_ALL"):
        return [(flavour, case) for case in cases for flavour in FLAVOURS]
    return [(FLAVOURS[index % 2], case) for index, case in enumerate(cases)]
