"""A job that costs next to nothing, for tests of what surrounds training."""

import contextlib
import threading
import time

import tensorflow as tf

import orbitlite


class Counter(orbitlite.AbstractTrainer, orbitlite.AbstractEvaluator):
    def __init__(self):
        self.step = tf.Variable(0, dtype=tf.int64)

    def train(self, num_steps):
        return {"loss": float(self.step.assign_add(tf.cast(num_steps, tf.int64)))}

    def evaluate(self, num_steps):
        return {"score": 1.0}


@contextlib.contextmanager
def job(folder, *reporters, at=None):
    """Yields a Controller of one step a loop. `at` has a function to call at some steps."""
    counter = Counter()
    with contextlib.ExitStack() as stack:
        manager = folder and stack.enter_context(
            orbitlite.CheckpointManager(folder, {"step": counter.step}, step_counter=counter.step)
        )
        yield orbitlite.Controller(
            global_step=counter.step,
            trainer=counter,
            evaluator=counter,
            steps_per_loop=1,
            checkpoint_manager=manager,
            train_actions=[lambda _: (at or {}).get(int(counter.step), lambda: None)()],
            reporters=reporters,
        )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_senders():
    wait_until(lambda: not any(t.name.endswith("-sender") for t in threading.enumerate()))
