"""Seeds the draws that data code makes eagerly with `tf.random`, `tf.image` and Keras's layers.

`host_random` installs the replacements that are made here, for as long as any thread needs them.
"""

import collections
import functools
import random
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.eager import context

from orbitlite._graph import stateless_ops


class Seeds:
    """The seeds for the eager draws of one stretch of code, which all follow from `seed`."""

    def __init__(self, seed: int) -> None:
        self.reset(seed)

    def reset(self, seed: int) -> None:
        self._stream = random.Random(seed)
        self._groups: dict[Hashable, int] = {}
        self._uses = collections.Counter[int]()

    def for_op(self) -> tf.Tensor | None:
        """Returns None while a function is traced, as that may be kept and called elsewhere."""
        if not tf.executing_eagerly():
            return None
        return tf.constant([self._stream.getrandbits(62), 0], tf.int64)

    def for_generator(self, generator: object, state: Hashable) -> tf.Tensor:
        """Generators in one `state` get the same seeds, as for an image and for its mask."""
        if state not in self._groups:
            self._groups[state] = self._stream.getrandbits(62)
        self._uses[id(generator)] += 1
        return tf.constant([self._groups[state], self._uses[id(generator)]], tf.int64)


# Returns the seeds of the calling thread, or None if its draws are to be left alone.
Current: TypeAlias = Callable[[], Seeds | None]


def replacements(current: Current) -> dict[tuple[Any, str], Callable[..., Any]]:
    """Returns methods of generators that use the `current` seeds, by their owners and names."""
    found = {
        (context, "set_global_seed"): _set_seed(context.set_global_seed, current),
        (tf.random.Generator, "skip"): _advance(tf.random.Generator.skip, current),
    }
    if keras_3 := getattr(getattr(sys.modules.get("keras"), "random", None), "SeedGenerator", None):
        found[keras_3, "next"] = _advance(keras_3.next, current)
    return found


def _advance(original: Callable[..., Any], current: Current) -> Callable[..., Any]:
    """Replaces the method that returns a generator's state and advances it."""

    @functools.wraps(original)
    def advance(generator: Any, *args: Any, **kwargs: Any) -> Any:
        if not ((seeds := current()) and tf.executing_eagerly()):
            return original(generator, *args, **kwargs)
        state = generator.state.numpy()
        seed = seeds.for_generator(generator, state.tobytes())
        return stateless_ops.state_words(seed, len(state), tf.as_dtype(state.dtype))

    return advance


def _set_seed(original: Callable[..., Any], current: Current) -> Callable[..., Any]:
    def set_seed(seed: int | None) -> None:
        if seed is not None and (seeds := current()):
            seeds.reset(int(seed))
        original(seed)

    return set_seed
