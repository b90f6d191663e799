"""What `seed=None` means: the program's global seed if it set one, and else a drawn one."""

import secrets
from collections.abc import Callable

from orbitlite._compat.seeds import global_seed

SEED_LIMIT = 2**31
# The seed of a run whose checkpoint records none, as it was the default when that was written.
UNRECORDED = 0


def draw() -> int:
    """Draws a seed from the operating system, without advancing any random number generator."""
    return secrets.randbelow(SEED_LIMIT)


def default_seed() -> int:
    """Returns the seed of `set_random_seed` or `tf.random.set_seed`, or else draws a new one."""
    return draw() if global_seed() is None else repeatable_seed()


def repeatable_seed() -> int:
    """Returns the program's global seed or else 0, so that runs agree without saving a seed."""
    return int(global_seed() or 0) % SEED_LIMIT


class Seed:
    """A run's seed: the one that the user gave, or else a default that a checkpoint can replace.

    The default is `default_seed()`, taken at first use. Workers adopt the chief's in `agree`.
    `on_change` is called with the new seed whenever the default is replaced.
    """

    def __init__(self, given: int | None, on_change: Callable[[int], object] | None = None) -> None:
        self.is_given = given is not None
        self._value = given
        self._on_change = on_change

    @property
    def value(self) -> int:
        if self._value is None:
            self._value = default_seed()
        return self._value

    def agree(self, exchange: Callable[[int], list[int]]) -> None:
        """Adopts the chief's default seed via the all-gather `exchange`. Call on all workers."""
        if not self.is_given:
            self.restore(exchange(self.value)[0])

    def restore(self, saved: int) -> None:
        """Adopts a checkpoint's seed, unless the user gave one."""
        if not self.is_given and saved != self._value:
            self._value = saved
            if self._on_change:
                self._on_change(saved)
