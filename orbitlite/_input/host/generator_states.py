"""Reads, sets and seeds one random number generator of NumPy, Python or PyTorch."""

import random
import sys
from typing import Any

import numpy as np

from orbitlite._input.host.global_generators import NUMPY, PYTHON

_LEAST_ENTROPY = 1 << 96  # NumPy takes 128 bits from the system for a generator without a seed.


def is_generator(value: object) -> bool:
    """Whether `value` is a generator whose state can be set, other than the process's own."""
    torch = getattr(sys.modules.get("torch"), "Generator", ())
    is_one = isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, torch))
    return is_one and not isinstance(value, random.SystemRandom) and value not in (NUMPY, PYTHON)


def given_seed(generator: Any) -> str | None:
    """Returns the seed of a `np.random.Generator` that was given one, and else None."""
    sequence = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    entropy = getattr(sequence, "entropy", None)
    is_drawn = entropy is None or (isinstance(entropy, int) and entropy >= _LEAST_ENTROPY)
    return None if is_drawn else str(entropy)


def get(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return np.array(generator.get_state())


def put(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(state))


def seed(generator: Any, *numbers: int) -> None:
    """Gives `generator` a state that follows from `numbers`, none of which may be negative."""
    if isinstance(generator, np.random.Generator):
        put(generator, type(generator.bit_generator)([*numbers]).state)
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, get(generator)["bit_generator"])
        put(generator, get(np.random.RandomState(kind([*numbers]))))
    elif isinstance(generator, random.Random):
        generator.seed(repr(numbers))
    else:
        generator.manual_seed(random.Random(repr(numbers)).getrandbits(63))
