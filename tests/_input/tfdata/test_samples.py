"""Python code that yields other examples is other data, wherever it gets them from."""

import os
import random
import secrets

import numpy as np
import pytest
import tensorflow as tf

from orbitlite._input.resuming import CannotResumeInput
from tests._input.tfdata.resumes import examples, feed_of

Dataset = tf.data.Dataset


def generated(function):
    return Dataset.from_generator(function, output_signature=tf.TensorSpec([], tf.int64))


def of_environment(_=None):
    return np.int64(os.environ["DAY"])


def stream():
    for row in np.random.permutation(12):
        yield row + of_environment()


def looked_up():
    lookup = tf.autograph.experimental.do_not_convert(
        lambda row: tf.numpy_function(of_environment, [row], tf.int64)
    )
    return Dataset.range(12).shuffle(12).map(lookup)


@pytest.mark.sampled
@pytest.mark.parametrize("make", [lambda: generated(stream), looked_up])
def test_other_examples_are_told_after_a_pass(monkeypatch, make):
    monkeypatch.setenv("DAY", "0")
    examples(feed := feed_of(make().batch(4)))
    state = feed.get_state()
    assert len(examples(feed_of(make().batch(5), state))) == 12
    monkeypatch.setenv("DAY", "100")
    with pytest.raises(CannotResumeInput, match="yields other examples"):
        examples(feed_of(make().batch(4), state))


@pytest.mark.thorough
def test_rows_added_to_a_file_that_the_code_names_are_told_in_mid_pass(tmp_path, monkeypatch):
    def make():
        return generated(lambda: np.loadtxt("today.csv", np.int64)).batch(4)

    monkeypatch.chdir(tmp_path)
    np.savetxt("today.csv", range(20), "%d")
    examples(feed := feed_of(make()), 1)
    np.savetxt("today.csv", range(30), "%d")
    with pytest.raises(CannotResumeInput, match=r"the file today\.csv"):
        examples(feed_of(make(), feed.get_state()))


def shuffled_at_start():
    rows = random.sample(range(20), 20)
    return lambda: rows


def one_pass():
    rows = iter(range(20))
    return lambda: rows


def used_up():
    rows = [*range(20)]
    return lambda: (rows.pop() for _ in range(len(rows)))


def never_alike():
    return lambda: sorted(range(20), key=lambda _: secrets.randbits(30))


def counts_epochs():
    epoch = 0

    def rows():
        nonlocal epoch
        epoch += 1
        return np.roll(range(20), epoch)

    return rows


@pytest.mark.thorough
@pytest.mark.parametrize("make", [shuffled_at_start, one_pass, used_up, never_alike, counts_epochs])
def test_the_same_examples_in_another_order_go_on_and_none_is_lost(make):
    assert sorted(examples(feed := feed_of(generated(make()).batch(4)))) == [*range(20)]
    assert sorted(examples(feed_of(generated(make()).batch(4), feed.get_state()))) == [*range(20)]
