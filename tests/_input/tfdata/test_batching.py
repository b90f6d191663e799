"""Another batch size keeps a pipeline's place in examples, or says that it cannot."""

import numpy as np
import pytest
import tensorflow as tf

from orbitlite._input.resuming import CannotResumeInput
from tests._input.tfdata.resumes import examples, feed_of, read

Dataset = tf.data.Dataset


def rows():
    return Dataset.range(23).shuffle(23)


def of_unknown_length():
    parts = Dataset.range(0, 20, 5).shuffle(4)
    return parts.interleave(lambda i: Dataset.range(i, i + 5), 2, num_parallel_calls=2).shuffle(6)


def generated():
    return Dataset.from_generator(lambda: range(23), output_signature=tf.TensorSpec([], tf.int64))


def zipped(size):
    other = Dataset.range(23)
    return Dataset.zip(rows().batch(size), other.batch(size)).repeat()


def first_column(batch):
    return batch[:, :1].flat_values if isinstance(batch, tf.RaggedTensor) else batch[:, 0]


def sequences():
    return rows().map(lambda i: tf.fill([i % 3 + 1], i))


PIPELINES = {
    "in passes": lambda n: rows().batch(n).prefetch(2),
    "repeat first": lambda n: rows().repeat().batch(n, drop_remainder=True).map(lambda b: b[::1]),
    "repeat last": lambda n: rows().batch(n).repeat().prefetch(2),
    "four rounds": lambda n: of_unknown_length().batch(n).repeat(4),
    "filtered": lambda n: rows().filter(lambda _: tf.random.uniform([]) < 0.8).batch(n).repeat(),
    "padded": lambda n: sequences().padded_batch(n).map(first_column),
    "ragged": lambda n: sequences().ragged_batch(n).map(first_column).repeat(),
    "cached": lambda n: rows().batch(n).cache().repeat(),
    "cached passes": lambda n: rows().cache().batch(n),
    "zipped": zipped,
    "generator": lambda n: generated().shuffle(9).batch(n).repeat(),
    "buffer of batches": lambda n: Dataset.range(23).shuffle(2 * n).repeat().batch(n),
}


QUICK = ("repeat last", "buffer of batches")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.thorough) for n in PIPELINES]
)
def test_the_examples_keep_their_order_through_several_batch_sizes(name):
    make, unbroken = PIPELINES[name], feed_of(PIPELINES[name](3))
    state, seen = unbroken.get_state(), []
    expected = [example for _ in range(4) for example in examples(unbroken, 40)]
    for size, steps in [(3, 2), (4, 1), (4, 1), (2, 1), (5, 12), (5, 1), (2, 3)]:
        feed = feed_of(make(size), state)
        batches = read(feed, steps)
        assert max(map(len, batches), default=size) <= size
        seen += [example for batch in batches for example in batch]
        state = feed.get_state()
    assert len(seen) > 30 and seen == expected[: len(seen)]


def test_a_dropped_rest_of_earlier_epochs_does_not_shift_the_place():
    def make(size):
        return Dataset.range(10).batch(size, drop_remainder=True).repeat()

    feed = feed_of(make(4))
    read(feed, 7)
    assert read(feed_of(make(3), feed.get_state()), 3) == [[4, 5, 6], [7, 8, 9], [0, 1, 2]]


def test_only_the_resume_that_changes_the_size_reads_again():
    calls = []

    def make(size):
        def noted(row):
            calls.append(row)
            return row

        counted = Dataset.range(99).map(lambda i: tf.numpy_function(noted, [i], tf.int64, False))
        return counted.batch(size)

    feed = feed_of(make(10))
    read(feed, 5)
    feed = feed_of(make(7), feed.get_state())
    assert read(feed, 1) == [[*range(50, 57)]] and feed.steps_left() == 6
    state = feed.get_state()
    calls.clear()
    assert examples(feed_of(make(7), state)) == [*range(57, 99)]
    assert np.min(calls, initial=99) >= 57


@pytest.mark.parametrize("steps", [2, 4, 5], ids=["begun", "all used", "ended"])
def test_shuffled_batches_take_another_size_only_between_passes(steps):
    feed = feed_of(Dataset.range(12).batch(3).shuffle(4))
    read(feed, steps)
    resumed = feed_of(Dataset.range(12).batch(2).shuffle(4), feed.get_state())
    if steps == 2:
        with pytest.raises(CannotResumeInput, match="batch size was 3 and is now 2"):
            read(resumed, 1)
    else:
        assert sorted(examples(resumed) or examples(resumed)) == [*range(12)]
