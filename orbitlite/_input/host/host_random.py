"""Runs the user's data code with NumPy's, Python's and PyTorch's global generators seeded.

Data code runs on many threads, so seeding the process's generators would not do. While any thread
is inside `seeded`, the functions of `np.random` and `random` forward each call to generators of the
calling thread. That misses code that holds the process's generators themselves: a name from
`from random import shuffle`, scikit-learn, SciPy and PyTorch. For such code those are seeded as
well, by one thread at a time. Eager draws of TensorFlow and Keras are forwarded too.
"""

import contextlib
import copy
import functools
import hashlib
import os
import random
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.random import mtrand

from orbitlite._base.seeds import SEED_LIMIT
from orbitlite._compat.seeds import global_seed
from orbitlite._graph.random_ops import stateless_random_ops
from orbitlite._input.host import eager_random

_TURN_SECONDS = 60  # Then the thread whose turn it is must be waiting for this one.
_TRIAL_CALLS = 16


class Generators:
    """A context in which unseeded draws follow from `numbers`, and leave the program's own alone.

    That includes the seeds of `np.random.default_rng()` and `random.Random()`. Entering it again
    continues its streams, so a Python generator that calls `np.random.seed` keeps that seed.

    Attributes:
        is_exclusive: Whether the process's own generators are seeded too. Threads then take turns.
        used_process_wide: Whether anything has drawn from those inside this context.
    """

    def __init__(self, *numbers: int | str, is_exclusive: bool = True) -> None:
        self.is_exclusive, self.used_process_wide = is_exclusive, False
        self._numbers = tuple(n if isinstance(n, str) else int(n) for n in numbers)
        self._states: list[Any] | None = None  # Of the process's generators, at the latest exit.
        self._exits: list[contextlib.ExitStack] = []

    @functools.cached_property
    def numpy(self) -> np.random.RandomState:
        try:
            generator = _spares.pop()
        except IndexError:
            generator = np.random.RandomState()
        generator.seed(_words(self._seed("numpy")))
        generator.random()  # Hugging Face takes a seed from the state, which is constant until now.
        return generator

    @functools.cached_property
    def python(self) -> random.Random:
        return random.Random(self._seed("python"))

    @functools.cached_property
    def entropy(self) -> random.Random:
        """Stands in for the operating system, which seeds a generator that is given no seed."""
        return random.Random(self._seed("entropy"))

    @functools.cached_property
    def tensorflow(self) -> eager_random.Seeds:
        return eager_random.Seeds(self._seed("tensorflow"))

    @property
    def has_drawn(self) -> bool:
        """Whether any code has drawn inside this context."""
        streams = ("numpy", "python", "entropy", "tensorflow")
        return self.used_process_wide or any(name in vars(self) for name in streams)

    def __enter__(self) -> "Generators":
        with contextlib.ExitStack() as stack:
            if self.is_exclusive and stack.enter_context(_turn()):
                stack.enter_context(self._process_wide())
            stack.enter_context(_forwarding_to(self))
            self._exits.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()

    def _seed(self, purpose: str) -> int:
        text = repr((purpose, self._numbers)).encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())

    @contextlib.contextmanager
    def _process_wide(self) -> Iterator[None]:
        programs, bits = _get_states(), mtrand.get_bit_generator()
        mtrand.set_bit_generator(_SPARE_BITS)  # Seeding the program's would fool `program_seed`.
        if self._states is None:
            _NUMPY.seed(_words(seed := self._seed("process")))
            _NUMPY.random()
            _PYTHON.seed(self._seed("process's python"))
            if torch := _torch():
                torch.manual_seed(seed)
        else:
            _set_states(self._states)
        before = self._states or _get_states()
        try:
            yield
        finally:
            self._states = _get_states()
            self.used_process_wide |= _comparable(before) != _comparable(self._states)
            mtrand.set_bit_generator(bits)
            _set_states(programs)


def seeded(*numbers: int | str) -> Generators:
    """Returns a context in which unseeded draws follow from `numbers`. See `Generators`."""
    return Generators(*numbers)


def program_seed() -> int | None:
    """Returns a hash of NumPy's global state if the program has seeded it, and else None."""
    with _turn():
        if mtrand.get_bit_generator().seed_seq is not None:  # `np.random.seed` drops it.
            return None
        return zlib.crc32(repr(_get_states()[0]).encode()) % SEED_LIMIT


def for_iterator(seed: int) -> Generators:
    """Returns the context for all reads of an iterator, which cannot be read again.

    If the program has seeded the global generators, it draws from copies of them.
    """
    generators = Generators(seed)
    if program_seed() is not None:
        generators.numpy = copy.deepcopy(_NUMPY)
        if global_seed() is not None:  # Whether Python's alone was seeded cannot be told.
            generators.python = copy.deepcopy(_PYTHON)
    return generators


class ParallelCalls:
    """Seeds the calls of one function that many threads run, and lets them overlap if they can.

    The first calls take turns, which shows whether the function uses the process's own generators.
    Only if it does must the later calls take turns too. The draws are the same either way.
    """

    def __init__(self) -> None:
        self._calls, self._takes_turns = 0, False
        self.has_drawn = False  # Whether any call has.

    @contextlib.contextmanager
    def seeded(self, *numbers: int | str) -> Iterator[None]:
        """Returns the context for one call, in which unseeded draws follow from `numbers`."""
        self._calls += 1
        is_exclusive = self._takes_turns or self._calls <= _TRIAL_CALLS
        with Generators(*numbers, is_exclusive=is_exclusive) as generators:
            yield
        self._takes_turns |= generators.used_process_wide
        self.has_drawn = self.has_drawn or generators.has_drawn
        if "numpy" in vars(generators):
            _spares.append(generators.numpy)


def _words(seed: int) -> tuple[int, int]:
    return divmod(seed, 1 << 32)


# The process's own generators.

_NUMPY: np.random.RandomState = np.random.shuffle.__self__  # type: ignore[attr-defined]
_PYTHON: random.Random = random.shuffle.__self__  # type: ignore[attr-defined]
_SPARE_BITS = np.random.MT19937(0)


@contextlib.contextmanager
def _turn() -> Iterator[bool]:
    """Waits until no other thread has seeded the process's generators. Yields whether none has."""
    is_mine = (lock := _process.turn).acquire(timeout=_TURN_SECONDS)
    try:
        yield is_mine
    finally:
        if is_mine:
            lock.release()


def _torch() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _get_states() -> list[Any]:
    numpy: Any = _NUMPY.get_state(legacy=False)
    # As a list, the state can be compared, and loads twenty times as fast.
    numpy["state"] = {name: np.asarray(part).tolist() for name, part in numpy["state"].items()}
    torch = _torch()
    return [numpy, _PYTHON.getstate(), torch and torch.get_state()]


def _set_states(states: list[Any]) -> None:
    _NUMPY.set_state(states[0])
    _PYTHON.setstate(states[1])
    if states[2] is not None:
        _torch().set_state(states[2])


def _comparable(states: list[Any]) -> list[object]:
    numpy, python, torch = states
    return [numpy["state"], python, None if torch is None else np.asarray(torch).tobytes()]


# Forwarding to the calling thread's generators.


class _Thread(threading.local):
    generators: Generators | None = None


class _Process:
    def __init__(self) -> None:
        self.contexts = 0  # That any thread is in.
        self.renew_locks()

    def renew_locks(self) -> None:
        self.turn, self.counting = threading.RLock(), threading.Lock()


_thread, _process = _Thread(), _Process()
# Seeding a generator is ten times as fast as making one. All threads share these, as those of
# `tf.data` lose their thread-local values after each call.
_spares: list[np.random.RandomState] = []
os.register_at_fork(after_in_child=_process.renew_locks)  # Their holders are not in the child.


def _forwarder(original: Callable[..., Any], generator: str, name: str) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        own = _thread.generators
        if own is None:
            return original(*args, **kwargs)
        if name == "seed" and own.is_exclusive:  # The user's seed is meant for all draws.
            original(*args, **kwargs)
        return getattr(getattr(own, generator), name)(*args, **kwargs)

    return forward


def _init_random(self: random.Random, x: Any = None) -> None:
    if x is None and (own := _thread.generators):
        x = own.entropy.getrandbits(128)
    _INIT_RANDOM(self, x)


_INIT_RANDOM = random.Random.__init__
_FORWARDERS: dict[Any, dict[str, Any]] = {
    np.random: {
        name: _forwarder(getattr(np.random, name), "numpy", name)
        for name in np.random.__all__
        if hasattr(_NUMPY, name)
    },
    random: {
        name: _forwarder(getattr(random, name), "python", name)
        for name in random.__all__
        if hasattr(_PYTHON, name)
    },
    # `SeedSequence` calls this for each generator that has no seed.
    np.random.bit_generator: {
        "randbits": _forwarder(vars(np.random.bit_generator)["randbits"], "entropy", "getrandbits")
    },
}
_ORIGINALS = {module: {n: vars(module)[n] for n in names} for module, names in _FORWARDERS.items()}


def _eager_seeds() -> eager_random.Seeds | None:
    return None if (own := _thread.generators) is None else own.tensorflow


@functools.cache
def _other_replacements() -> list[tuple[Any, str, Any, Any]]:
    """Returns each owner and name that is replaced singly, with its original and its forwarder."""
    found = eager_random.replacements(_eager_seeds)
    found[random.Random, "__init__"] = _init_random
    return [(owner, name, getattr(owner, name), new) for (owner, name), new in found.items()]


@contextlib.contextmanager
def _forwarding_to(generators: Generators) -> Iterator[None]:
    outer, _thread.generators = _thread.generators, generators
    _count_context(+1)
    try:
        with stateless_random_ops(lambda _: generators.tensorflow.for_op()):
            yield
    finally:
        _thread.generators = outer
        _count_context(-1)


def _count_context(change: int) -> None:
    with _process.counting:
        _process.contexts += change
        is_on = _process.contexts > 0
        if _process.contexts > max(change, 0):  # Other threads keep the forwarders in place.
            return
        for module, functions in (_FORWARDERS if is_on else _ORIGINALS).items():
            vars(module).update(functions)
        for owner, name, original, forwarder in _other_replacements():
            setattr(owner, name, forwarder if is_on else original)
