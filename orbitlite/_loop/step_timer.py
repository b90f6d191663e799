"""Measures steps per second, as Orbit's `controller.StepTimer` does."""

import time

import tensorflow as tf


class StepTimer:
    """Measures how fast a step variable advances.

    Args:
        step: The variable, usually the global step.

    Attributes:
        last_iteration: The variable's value when the measurement started.
        last_time: The `time.time()` at which the measurement started.
    """

    def __init__(self, step: tf.Variable) -> None:
        self.step = step
        self.start()

    def start(self) -> None:
        """Starts a new measurement."""
        self.last_iteration = self.step.numpy()
        self.last_time, self._started = time.time(), time.perf_counter()

    def steps_per_second(self, restart: bool = True) -> float:
        """Returns the rate since `start`. With `restart`, starts a new measurement."""
        steps = self.step.numpy() - self.last_iteration
        seconds = time.perf_counter() - self._started  # The wall clock may be set meanwhile.
        if restart:
            self.start()
        return float(steps / seconds) if seconds > 0 else 0.0
