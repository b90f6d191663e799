"""Runs the user's data code with NumPy's, Python's and PyTorch's global generators seeded.

Data code runs on many threads, so seeding the process's generators would not do. While any thread
is inside `seeded`, the functions of `np.random` and `random` forward each call to generators of the
calling thread. That misses code that holds the process's generators themselves: a name from
`from random import shuffle`, scikit-learn, SciPy and PyTorch. For such code those are seeded as
well, by one thread at a time: see `global_generators`. Eager draws of TensorFlow and Keras are
forwarded too.
"""

import contextlib
import copy
import functools
import hashlib
import os
import pkgutil
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from orbitlite._compat.seeds import global_seed
from orbitlite._graph.random_ops import stateless_random_ops
from orbitlite._input.host import eager_random, global_generators
from orbitlite._input.host.global_generators import NUMPY, PYTHON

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
        self.forks = 0  # The processes that were forked inside this context.

    @functools.cached_property
    def numpy(self) -> np.random.RandomState:
        try:
            generator = _spares.pop()
        except IndexError:
            generator = np.random.RandomState()
        global_generators.seed_numpy(generator, self._seed("numpy"))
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
            stack.enter_context(_forwarding_to(self))
            if self.is_exclusive and stack.enter_context(global_generators.borrowed()):
                stack.enter_context(self._process_wide())
            self._exits.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()

    def for_child(self) -> "Generators":
        """Returns generators for the latest forked process, so that no two draw alike."""
        return Generators(*self._numbers, "fork", self.forks)

    def _seed(self, purpose: str) -> int:
        text = repr((purpose, self._numbers)).encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())

    @contextlib.contextmanager
    def _process_wide(self) -> Iterator[None]:
        if self._states is None:
            global_generators.seed(self._seed("process"), self._seed("process's python"))
        else:
            global_generators.set_states(self._states)
        before = self._states or global_generators.get_states()
        try:
            yield
        finally:
            self._states = global_generators.get_states()
            self.used_process_wide |= not global_generators.are_equal(before, self._states)


def seeded(*numbers: int | str) -> Generators:
    """Returns a context in which unseeded draws follow from `numbers`. See `Generators`."""
    return Generators(*numbers)


def for_iterator(seed: int) -> Generators:
    """Returns the context for all reads of an iterator, which cannot be read again.

    If the program has seeded the global generators, it draws from copies of them.
    """
    generators = Generators(seed)
    if global_generators.program_seed() is not None:
        generators.numpy = copy.deepcopy(NUMPY)
        if global_seed() is not None:  # Whether Python's alone was seeded cannot be told.
            generators.python = copy.deepcopy(PYTHON)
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


# Forwarding to the calling thread's generators.


class _Thread(threading.local):
    generators: Generators | None = None


class _Process:
    def __init__(self) -> None:
        self.contexts, self.counting = 0, threading.Lock()  # The contexts that any thread is in.


_thread, _process = _Thread(), _Process()
# Seeding a generator is ten times as fast as making one. All threads share these, as those of
# `tf.data` lose their thread-local values after each call.
_spares: list[np.random.RandomState] = []


def _before_fork() -> None:
    if own := _thread.generators:
        own.forks += 1


def _after_fork_in_child() -> None:
    _process.counting = threading.Lock()  # Its holder is not in the child.
    if own := _thread.generators:
        _thread.generators = own.for_child()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


class _Forwarder:
    """Replaces a module's function, and calls a method of the calling thread's `generator`.

    Code may keep it, so it passes for the original: when pickled, as a key, or in a class's body.
    """

    def __init__(self, module: Any, name: str, generator: str, method: str | None = None) -> None:
        self.__wrapped__, self._path = getattr(module, name), f"{module.__name__}:{name}"
        self._generator, self._method = generator, method or name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own: Generators | global_generators.StandIns | None
        if own := _thread.generators:
            if self._method == "seed" and own.is_exclusive:  # That is meant for all draws.
                self.__wrapped__(*args, **kwargs)
        elif own := global_generators.stand_ins():
            own.has_drawn = True
        else:
            return self.__wrapped__(*args, **kwargs)
        return getattr(getattr(own, self._generator), self._method)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == getattr(other, "__wrapped__", other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _init_random(self: random.Random, x: Any = None) -> None:
    if x is None and (own := _thread.generators):
        x = own.entropy.getrandbits(128)
    _INIT_RANDOM(self, x)


_INIT_RANDOM = random.Random.__init__
# The namespace, name and forwarder of each function that is replaced.
_FORWARDERS = [
    (vars(module), name, _Forwarder(module, name, kind))
    for module, kind, generator in [(np.random, "numpy", NUMPY), (random, "python", PYTHON)]
    for name in module.__all__
    if hasattr(generator, name)
]
_BITS = np.random.bit_generator  # Its `randbits` seeds each generator that is given no seed.
_FORWARDERS += [(vars(_BITS), "randbits", _Forwarder(_BITS, "randbits", "entropy", "getrandbits"))]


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
        for names, name, new in _FORWARDERS:
            if names[name] is new or names[name] is new.__wrapped__:  # Else the program patched it.
                names[name] = new if is_on else new.__wrapped__
        for owner, name, original, forwarder in _other_replacements():
            setattr(owner, name, forwarder if is_on else original)
