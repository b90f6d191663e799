"""Helpers that read a pipeline through a feed, and resume it in another."""

import tensorflow as tf

from orbitlite._input.feed import Feed
from orbitlite._placement.placement import placement_of


def feed_of(data, state=None):
    feed = Feed(data, placement_of(None))
    feed.prepare_to_save()
    if state is not None:
        feed.set_state(state)
    return feed


def read(feed, steps):
    """Returns the first array of each of the next `steps` batches. It stops where a pass ends."""
    batches = []

    def loop(iterator, steps):
        for _, batch in zip(range(steps), iterator, strict=False):
            first = tf.nest.flatten(batch)[0]
            is_ragged = isinstance(first, tf.RaggedTensor)
            batches.append(first.to_list() if is_ragged else first.numpy().tolist())
        return len(batches)

    feed.run(loop, steps)
    return batches


def examples(feed, steps=999):
    return [example for batch in read(feed, steps) for example in batch]
