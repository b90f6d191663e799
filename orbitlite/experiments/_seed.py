"""Seeds an experiment's first weights."""

import keras

from orbitlite._base.seeds import Seed
from orbitlite._base.types import Strategy
from orbitlite._placement.workers import workers_of


def set_global_seed(given: int | None, strategy: Strategy) -> None:
    """Sets Keras's global seed to `trainer.seed`, or else to one that all workers draw together."""
    seed = Seed(given)
    seed.agree(workers_of(strategy).exchange)
    keras.utils.set_random_seed(seed.value)
