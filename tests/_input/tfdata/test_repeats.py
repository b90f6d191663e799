"""A run whose `repeat` has another count, so as to train longer, keeps its place."""

import pytest
import tensorflow as tf

from orbitlite._input.resuming import CannotResumeInput
from tests._input.tfdata.resumes import examples, feed_of, read

Dataset = tf.data.Dataset
PIPELINES = {
    "first": lambda n: Dataset.range(12).shuffle(12).repeat(n).batch(4).prefetch(9),
    "last": lambda n: Dataset.range(12).shuffle(12).batch(5).repeat(n),
    "shuffled": lambda n: Dataset.range(12).repeat(n).shuffle(3).batch(4),
}


@pytest.mark.sampled
@pytest.mark.parametrize("count", [4, None])
@pytest.mark.parametrize(
    "name, steps", [("first", 5), ("first", 6), ("last", 4), ("last", 6), ("shuffled", 3)]
)
def test_a_run_goes_on_as_if_it_had_begun_with_the_new_count(name, steps, count):
    start = (feed := feed_of(PIPELINES[name](2))).get_state()
    seen = examples(feed, steps)
    seen += examples(longer := feed_of(PIPELINES[name](count), feed.get_state()), 1)
    seen += examples(feed_of(PIPELINES[name](count), longer.get_state()), 11 - steps)
    assert seen == examples(feed_of(PIPELINES[name](count), start), 12) and len(seen) == 48


@pytest.mark.thorough
def test_a_new_pass_follows_a_short_last_batch():
    def make(count):
        return Dataset.range(5).repeat(count).batch(4)

    read(feed := feed_of(make(2)), 3)
    assert examples(feed_of(make(3), feed.get_state())) == [*range(5)] * 3


@pytest.mark.thorough
def test_a_count_that_changes_the_used_batches_stops():
    read(feed := feed_of(PIPELINES["last"](3)), 7)
    with pytest.raises(CannotResumeInput, match=r"`repeat\(3\)` is now `repeat\(2\)`"):
        read(feed_of(PIPELINES["last"](2), feed.get_state()), 1)
