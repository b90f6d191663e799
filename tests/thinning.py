"""Chooses the cases that `make test` runs of the costliest tests. `make test-all` runs them all.

A choice depends on the names of the cases and never on their order, so that each process of a
parallel run makes the same one. A new case can change the choice among those of its own test.
"""

import itertools
import os
import zlib

FLAVOURS = ("tf_keras", "keras")


def _runs_all():
    return bool(os.environ.get("ORBITLITE_TEST_ALL"))


def _hash(name):
    return zlib.crc32(name.encode())


def _name(value):
    return getattr(value, "__name__", str(value))


def pairs_in(case):
    """Returns each pair of a case's values, with the positions that they have in it."""
    return set(itertools.combinations(enumerate(case), 2))


def pairwise(cases):
    """Returns a few of the tuples `cases`, among which every pair of their values occurs."""
    if _runs_all():
        return list(cases)
    candidates = sorted(cases, key=lambda case: _hash(" ".join(map(_name, case))))
    missing, chosen = set().union(*map(pairs_in, cases)), []
    while missing:
        chosen.append(max(candidates, key=lambda case: len(pairs_in(case) & missing)))
        missing -= pairs_in(chosen[-1])
    return [case for case in cases if case in chosen]


def selected(items):
    """Applies the marks `thorough`, `costly` and `sampled` to pytest's collected items."""
    if _runs_all():
        return items
    items = [item for item in items if not item.get_closest_marker("thorough")]
    for mark, choose in (("costly", _with_one_keras), ("sampled", _half)):
        cases = {}
        for item in items:
            if item.get_closest_marker(mark):
                cases.setdefault(item.function, []).append(item)
        dropped = {item for each in cases.values() for item in set(each) - set(choose(each))}
        items = [item for item in items if item not in dropped]
    return items


def _with_one_keras(items):
    """Keeps each case of one test with one Keras, half of the cases with each."""
    if "keras" not in items[0].fixturenames:
        return items

    def case_of(item):
        return item.name.replace("tf_keras", "keras")

    cases = sorted({case_of(item) for item in items}, key=_hash)
    first = _hash(items[0].originalname)
    flavours = {case: FLAVOURS[(first + rank) % 2] for rank, case in enumerate(cases)}
    return [item for item in items if item.callspec.params["keras"] == flavours[case_of(item)]]


def _half(items):
    return sorted(items, key=lambda item: _hash(item.name))[: (len(items) + 1) // 2]
