"""Seeds the Python code of `numpy_function`, `py_function` and `from_generator` in a pipeline."""

import contextlib
import io
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._input.host import generator_states, host_random
from orbitlite._input.tfdata import closures

OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")

Generator: TypeAlias = Any  # Of NumPy, Python or PyTorch.
_TRIAL_CALLS = 16  # Code that has not used a generator in so many calls is taken to never use it.
_held_lock = threading.RLock()


def generators_of(op: tf.Operation) -> list[Generator]:
    """Returns the random generators, such as a `default_rng()`, that an op's function holds."""
    return [*filter(generator_states.is_generator, closures.held_by(graphs.python_function(op)))]


def may_read_stream(op: tf.Operation) -> bool:
    """Whether an op's function seems to take its results from a stream, and not its arguments."""
    function = graphs.python_function(op)
    has_seed_argument = any(isinstance(each, SeededFunction) for each in closures.held_by(function))
    return len(op.inputs) == has_seed_argument or keeps_place(function, in_files=False)


def keeps_place(function: Callable[..., Any], *, in_files: bool = True) -> bool:
    """Whether `function` holds an iterator, a queue or a counter, or `in_files`, an open file."""
    streams = (s for s in closures.held_by(function) if isinstance(s, Iterator | queue.Queue))
    has_stream = any(in_files or not isinstance(each, io.IOBase) for each in streams)
    return has_stream or closures.keeps_count(function)


def digest_of(generator: Generator) -> int:
    """Returns a number that is equal, in this process, for generators that are in one state."""
    leaves = tf.nest.flatten(generator_states.get(generator))
    return hash(tuple(leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves))


class SeededFunction:
    """The function of an op, with a seed as its first argument from which all its draws follow.

    `salt` tells this function's draws from those of others that get the same seed. `held` has the
    generators that the function holds, each with such a salt. They are put back after each call.
    """

    def __init__(self, op: tf.Operation, salt: int, held: Sequence[tuple[Generator, int]]) -> None:
        self._op, self._salt, self._held = op, salt, held
        self._function = graphs.python_function(op)
        self._parallel = host_random.ParallelCalls()
        self._calls, self._uses_held = 0, False

    def call_in_graph(self, seed: tf.Tensor, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Makes the op that replaces the original one, and returns its outputs."""
        op, arguments = self._op, [seed, *inputs]
        dtypes = [output.dtype for output in op.outputs]
        if op.type == "EagerPyFunc":
            results = tf.py_function(self._call, arguments, dtypes)
        else:
            results = tf.numpy_function(self._call, arguments, dtypes, op.type == "PyFunc")
        return results if dtypes else []

    def _call(self, seed: Any, *arguments: Any) -> Any:
        with self._holding(int(seed), {}), self._parallel.seeded(int(seed), self._salt):
            return self._function(*arguments)

    @contextlib.contextmanager
    def _holding(self, seed: int, states: dict[int, Any]) -> Iterator[None]:
        """Puts the held generators in `states`, or else seeds them. Threads then take turns."""
        self._calls += 1
        if not (self._held and (self._uses_held or self._calls <= _TRIAL_CALLS)):
            yield
            return
        with _held_lock, contextlib.ExitStack() as stack:
            for place, (generator, salt) in enumerate(self._held):
                stack.callback(generator_states.put, generator, generator_states.get(generator))
                if place in states:
                    generator_states.put(generator, states[place])
                else:
                    generator_states.seed(generator, seed, salt)
            unused = None if self._uses_held else [digest_of(g) for g, _ in self._held]
            yield
            self._uses_held = self._uses_held or unused != [digest_of(g) for g, _ in self._held]
            states.update(enumerate(generator_states.get(generator) for generator, _ in self._held))


class SeededGenerator(SeededFunction):
    """The function by which `from_generator` takes an element. Its calls continue one stream."""

    def __init__(self, op: tf.Operation, salt: int, held: Sequence[tuple[Generator, int]]) -> None:
        super().__init__(op, salt, held)
        self._open: dict[int, tuple[host_random.Generators, dict[int, Any]]] = {}
        self._uses_process_wide = False

    def _call(self, seed: Any, *arguments: Any) -> Any:
        number = int(arguments[0])  # Of the iterator.
        is_first = number not in self._open
        if is_first:
            self._open[number] = host_random.seeded(int(seed), self._salt), {}
        generators, states = self._open[number]
        generators.is_exclusive = self._uses_process_wide or self._calls < _TRIAL_CALLS
        try:
            with self._holding(int(seed), states), generators:
                return self._function(*arguments)
        except BaseException:
            del self._open[number]
            raise
        finally:
            self._uses_process_wide |= generators.used_process_wide
