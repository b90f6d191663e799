"""Defers the initializers of lazy variables on a mesh, in case a restore comes first."""

import zlib
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from orbitlite._placement.workers import Workers

Initializer = Callable[[], tf.Tensor]


class DeferredVariable(NamedTuple):
    """A variable that holds zeros for now. Random initializers must run in their `order`."""

    order: int
    path: str
    variable: tf.Variable
    initializer: Initializer


class DeferredInitializers:
    """The initializers of the variables of one mesh, which run when a value is first needed.

    Attributes:
        deferred: The variables whose initializers have not run, by id. Assigning to one drops it.
    """

    def __init__(self, workers: Workers) -> None:
        self.deferred: dict[int, DeferredVariable] = {}
        self._workers = workers
        self._unchecked: dict[str, int] = {}

    def run(self) -> None:
        """Runs the initializers, one at a time. This is not a collective."""
        with tf.init_scope():
            for _, path, variable, initializer in sorted(
                self.deferred.values(), key=lambda w: w.order
            ):
                value = initializer()
                self.record_checksum(path, value)
                if dtensor.is_dtensor(value):
                    value = dtensor.relayout(value, variable.layout)
                variable.assign(value)
                del value  # Before the next is computed.

    def record_checksum(self, path: str, value: tf.Tensor) -> None:
        """Hashes a weight's whole value, of which each process is about to keep its own part."""
        if path and self._workers.count > 1 and not dtensor.is_dtensor(value):
            self._unchecked[path] = zlib.crc32(np.ravel(value).view(np.uint8).data)

    def compare_checksums(self, paths: Container[str] | None = None) -> None:
        """Raises ValueError if processes have different values at `paths`. It is a collective."""
        noted = sorted(path for path in self._unchecked if paths is None or path in paths)
        own = {path: self._unchecked.pop(path) for path in noted}
        everyone = self._workers.exchange([*own.values()]) if own else []
        for path, *sums in zip(own, *everyone, strict=True):
            if len(set(sums)) > 1:
                raise ValueError(
                    f"The processes of the mesh have different values for {path!r}. Give all the "
                    "same seed before the model is built, as with `keras.utils.set_random_seed(0)`."
                )
