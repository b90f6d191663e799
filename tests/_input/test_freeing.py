"""Who frees an iterator: another thread once it has ended, and else the one that read it."""

import queue
import threading
import weakref

import pytest
import tensorflow as tf
import tf_keras

import orbitlite
from orbitlite._input import iterators
from tests.reporting import runs


class Watched:
    """Three batches, and the threads that free their iterators' resources."""

    def __init__(self, monkeypatch):
        self.data = tf.data.Dataset.from_tensors((runs.X, runs.Y)).repeat(3).prefetch(1)
        self._threads, open_pass = queue.Queue(), tf.data.Dataset.__iter__

        def watch(dataset):
            iterator = open_pass(dataset)
            if dataset is self.data:
                weakref.finalize(iterators.handle_of(iterator), self._note)
            return iterator

        monkeypatch.setattr(tf.data.Dataset, "__iter__", watch)

    def _note(self):
        self._threads.put(threading.current_thread())

    def was_freed_here(self):
        return self._threads.get(timeout=60) is threading.current_thread()


@pytest.fixture
def watched(monkeypatch):
    return Watched(monkeypatch)


class Reader(orbitlite.StandardTrainer, orbitlite.StandardEvaluator):
    def __init__(self, data):
        options = orbitlite.StandardTrainerOptions(use_tf_while_loop=False)
        orbitlite.StandardTrainer.__init__(self, data, options)
        orbitlite.StandardEvaluator.__init__(self, data)

    def train_step(self, iterator):
        return tf.nest.map_structure(next, iterator)

    eval_step = train_step


@pytest.mark.parametrize("plan", ["eager", "graph", "xla_step", "xla_loop"])
def test_training_does_not_wait_for_an_ended_iterator_to_be_freed(watched, plan):
    trainer = runs.trainer_for(tf_keras, watched.data, plan=plan)
    for _ in range(2):
        trainer.train(-1)
    assert int(trainer.global_step) == 6
    assert not watched.was_freed_here()


@pytest.mark.parametrize("steps", [-1, 2])
def test_an_evaluation_waits_to_free_only_an_unfinished_iterator(watched, steps):
    orbitlite.Evaluator(runs.line(tf_keras), runs.squared_error, watched.data).evaluate(steps)
    assert watched.was_freed_here() == (steps == 2)
    Reader(watched.data).evaluate(tf.constant(steps))
    assert watched.was_freed_here() == (steps == 2)


def test_standard_trainer_and_predict_free_iterators_in_the_background(watched):
    orbitlite.predict(runs.line(tf_keras), watched.data)
    assert not watched.was_freed_here()
    reader = Reader(watched.data)
    for _ in range(2):
        reader.train(tf.constant(5))
    assert not watched.was_freed_here()


def test_nested_iterators_are_freed_before_the_next_pass(watched):
    Reader([watched.data, tf.data.Dataset.range(1)]).evaluate(tf.constant(-1))
    assert watched.was_freed_here()
