"""Lends the process's own generators of NumPy, Python and PyTorch to one thread at a time."""

import contextlib
import os
import random
import sys
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import mtrand

from orbitlite._base.seeds import SEED_LIMIT

NUMPY: np.random.RandomState = np.random.shuffle.__self__  # type: ignore[attr-defined]
PYTHON: random.Random = random.shuffle.__self__  # type: ignore[attr-defined]

_TURN_SECONDS = 60  # Then the thread whose turn it is must be waiting for this one.
_SPARE_BITS, _SPARE_PYTHON = np.random.MT19937(0), random.Random(0)


class StandIns:
    """Generators that continue the program's streams for its other threads, during a loan."""

    entropy = random.SystemRandom()

    def __init__(self, bits: np.random.BitGenerator, states: list[Any]) -> None:
        self.numpy, self.python, self.has_drawn = np.random.RandomState(bits), _SPARE_PYTHON, False
        self.numpy.set_state(states[0])
        self.python.setstate(states[1])


class _Loan:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.stand_ins: StandIns | None = None


_loan = _Loan()
os.register_at_fork(after_in_child=lambda: _Loan.__init__(_loan))  # The borrower may not be there.


def stand_ins() -> StandIns | None:
    """Returns what other threads are to draw from, if a thread has borrowed the generators."""
    return _loan.stand_ins


@contextlib.contextmanager
def borrowed() -> Iterator[bool]:
    """Yields whether this thread may seed the generators. Their states are put back on exit."""
    with _turn() as is_mine:
        if not is_mine:
            yield False
            return
        states, bits = get_states(), mtrand.get_bit_generator()
        if own := (None if _loan.stand_ins else StandIns(bits, states)):
            _loan.stand_ins = own
        mtrand.set_bit_generator(_SPARE_BITS)  # Seeding the program's would fool `program_seed`.
        try:
            yield True
        finally:
            if own and own.has_drawn:
                states[:2] = own.numpy.get_state(legacy=False), own.python.getstate()
            mtrand.set_bit_generator(bits)
            set_states(states)
            if own:
                _loan.stand_ins = None


def program_seed() -> int | None:
    """Returns a hash of NumPy's global state if the program has seeded it, and else None."""
    with _turn():
        if mtrand.get_bit_generator().seed_seq is not None:  # `np.random.seed` drops it.
            return None
        return zlib.crc32(repr(get_states()[0]).encode()) % SEED_LIMIT


def seed(numpy_and_torch: int, python: int) -> None:
    seed_numpy(NUMPY, numpy_and_torch)
    PYTHON.seed(python)
    if torch := _torch():
        torch.manual_seed(numpy_and_torch)


def seed_numpy(generator: np.random.RandomState, number: int) -> None:
    """Seeds any `RandomState` with a number of up to 64 bits."""
    generator.seed(divmod(number, 1 << 32))
    generator.random()  # Hugging Face takes a seed from the state, which is constant until now.


def get_states() -> list[Any]:
    numpy: Any = NUMPY.get_state(legacy=False)
    # As a list, the state can be compared, and loads twenty times as fast.
    numpy["state"] = {name: np.asarray(part).tolist() for name, part in numpy["state"].items()}
    torch = _torch()
    return [numpy, PYTHON.getstate(), torch and torch.get_state()]


def set_states(states: list[Any]) -> None:
    NUMPY.set_state(states[0])
    PYTHON.setstate(states[1])
    if states[2] is not None:
        _torch().set_state(states[2])


def are_equal(one: list[Any], other: list[Any]) -> bool:
    """Compares two results of `get_states`."""
    is_torch_equal = np.array_equal(one[2], other[2])
    return is_torch_equal and (one[0]["state"], one[1]) == (other[0]["state"], other[1])


@contextlib.contextmanager
def _turn() -> Iterator[bool]:
    """Waits until no other thread has borrowed the generators. Yields whether none has."""
    is_mine = (lock := _loan.turn).acquire(timeout=_TURN_SECONDS)
    try:
        yield is_mine
    finally:
        if is_mine:
            lock.release()


def _torch() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
