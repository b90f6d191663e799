import collections

import pytest
import tensorflow as tf

from orbitlite._input import pipelines

Pair = collections.namedtuple("Pair", "first second")
ELEMENTS = {
    "dense": lambda i: tf.fill([i], i),
    "nested": lambda i: (i, None, {"text": tf.strings.as_string(i)}),
    "composite": lambda i: Pair(tf.sparse.from_dense([i, 0]), tf.ragged.range([i, 1])),
    "of unknown rank": lambda i: tf.numpy_function(abs, [i], tf.int64),
}


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("element", ELEMENTS.values(), ids=ELEMENTS)
def test_a_dataset_of_given_elements_keeps_their_values_and_spec(element, count):
    dataset = tf.data.Dataset.range(count).map(element)
    held = pipelines.dataset_of(list(dataset), dataset.element_spec)
    assert held.element_spec == dataset.element_spec
    assert repr(list(held)) == repr(list(dataset))
