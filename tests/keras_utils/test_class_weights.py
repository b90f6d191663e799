import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tf_keras.src.engine import data_adapter

from orbitlite.keras_utils import class_weights_to_sample_weights as weigh

TABLE = {0: 0.5, 1: 2.0, 2: 3.0}
Y = np.array([2, 0, 1, 2])
EXPECTED = np.float32([3, 0.5, 2, 3])


@given(
    labels=arrays.arrays(
        np.int64, st.sampled_from([(4,), (4, 2), (4, 2, 5)]), elements=st.integers(0, 2)
    ),
    one_hot=st.booleans(),
    weighted=st.booleans(),
    kind=st.sampled_from([np.asarray, tf.constant]),
)
def test_class_weights_agree_with_numpy_and_tf_keras(labels, one_hot, weighted, kind):
    y = np.eye(3, dtype="float32")[labels] if one_hot else labels[..., None]
    given = np.arange(labels.size, dtype="float32").reshape(labels.shape) if weighted else None
    ours = weigh(kind(y), TABLE, given)
    assert type(ours) is type(kind(y))
    np.testing.assert_array_equal(
        ours, np.vectorize(TABLE.get)(labels) * (given if weighted else 1)
    )
    batch = (y, tf.constant(y), tf.constant(given)) if weighted else (y, tf.constant(y))
    np.testing.assert_array_equal(ours, data_adapter._make_class_weight_map_fn(TABLE)(*batch)[2])


def test_pixels_are_weighted_with_an_ignore_label_and_a_weight_per_image():
    masks = np.uint8([[[0, 255], [1, 7]], [[2, 2], [255, 0]]])
    weights = weigh(masks, TABLE, [1, 10], ignore_label=255)
    np.testing.assert_array_equal(weights, [[[0.5, 0], [2, 1]], [[30, 30], [0, 5]]])


def test_ragged_labels_get_ragged_weights():
    weights = weigh(tf.ragged.constant([[0, -1], [2]]), [1, 2, 3], [2, 4], ignore_label=-1)
    assert weights.to_list() == [[2, 0], [12]]


def test_class_weights_apply_to_all_or_some_outputs():
    ones = np.ones(4)
    named = weigh({"a": Y, "b": Y, "c": Y}, {"a": TABLE}, {"a": 2 * ones, "b": ones})
    np.testing.assert_equal(named, {"a": 2 * EXPECTED, "b": ones, "c": None})
    listed = weigh([Y, Y], [None, [0.5, 2, 3]], ignore_label=[None, 0])
    np.testing.assert_equal(listed, (None, EXPECTED * (Y != 0)))
    np.testing.assert_equal(weigh({"only": Y}, TABLE), {"only": EXPECTED})
    np.testing.assert_equal(weigh(list(Y), TABLE, [ones]), EXPECTED)


def test_class_weights_work_inside_dataset_map():
    def weights_of(labels):
        batches = tf.data.Dataset.from_tensor_slices({"y": labels}).batch(3)
        return np.concatenate([w["y"] for w in batches.map(lambda y: weigh(y, {"y": TABLE}))])

    np.testing.assert_array_equal(weights_of(Y), EXPECTED)
    np.testing.assert_array_equal(weights_of(np.eye(3)[Y]), EXPECTED)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"but include\] \[-4\]"):
        weights_of([0, -4])


def test_ambiguous_labels_need_the_one_hot_argument():
    y = np.eye(3, dtype=int)[Y]
    in_graph = tf.function(lambda y: weigh(y, TABLE), autograph=False)
    for ambiguous in (lambda: weigh(y, TABLE), lambda: weigh(y, {1: 2}), lambda: in_graph(y)):
        with pytest.raises(ValueError, match="Pass one_hot=True or one_hot=False"):
            ambiguous()
    np.testing.assert_array_equal(weigh(2 * y, TABLE), np.where(y, 3, 0.5))
    np.testing.assert_array_equal(weigh(y, TABLE, one_hot=True), EXPECTED)
    np.testing.assert_array_equal(weigh(y, TABLE, one_hot=False), np.where(y, 2, 0.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, -1], TABLE), "from 0 up, or the ignore_label, but include -1"),
        (([0, 2], [1, 1]), "from 0 to 1, or the ignore_label, but include 2"),
        (([0.5], TABLE), "whole numbers .* but include 0.5"),
        ((Y, {"cat": 1}), r"keys \['cat'\]"),
        ((Y, {0: np.nan}), "one finite number"),
        ((np.array(["a"]), TABLE), "must be numbers"),
        ((np.eye(2), TABLE), "covers 3 classes, but .* have 2"),
        ((Y, TABLE, np.ones(3)), r"sample_weights has shape \(3,\)"),
        (([Y, Y], TABLE), "there are 2 outputs"),
        (({"a": Y}, {"b": TABLE}), r"unknown outputs \['b'\]"),
    ],
)
def test_class_weights_name_the_cause_of_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        weigh(*arguments)
