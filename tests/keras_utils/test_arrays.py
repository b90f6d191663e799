import collections

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tf_keras.src.engine import training_utils

from orbitlite.keras_utils import list_to_tuple, slice_arrays

DATA = np.arange(24, dtype="float32").reshape(8, 3) % 5
RAGGED = [[1], [], [2, 3], [4], [], [5, 6, 7], [8], [9]]
scattered = st.lists(st.integers(0, 7), min_size=1, max_size=10)
ranges = st.lists(st.integers(0, 8), min_size=2, max_size=2, unique=True).map(
    lambda ends: list(range(min(ends), max(ends)))
)


@given(
    case=st.tuples(scattered, st.just(False)) | st.tuples(ranges, st.booleans()),
    kind=st.sampled_from([np.asarray, tf.constant]),
    listed=st.booleans(),
)
def test_slice_arrays_agrees_with_tf_keras(case, kind, listed):
    arrays = [kind(DATA), kind(np.arange(8))] if listed else kind(DATA)
    ours, theirs = slice_arrays(arrays, *case), training_utils.slice_arrays(arrays, *case)
    tf.nest.assert_same_structure(ours, theirs)
    for mine, other in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=True):
        assert type(mine) is type(other)
        np.testing.assert_array_equal(mine, other, strict=True)


def tensors():
    return tf.constant(DATA), tf.ragged.constant(RAGGED), tf.sparse.from_dense(DATA)


def check_tensors(taken, rows):
    dense, ragged, sparse = taken
    np.testing.assert_array_equal(dense.numpy(), DATA[rows], strict=True)
    np.testing.assert_array_equal(tf.sparse.to_dense(sparse), DATA[rows], strict=True)
    assert ragged.to_list() == [RAGGED[row] for row in rows]


@given(
    rows=st.lists(st.integers(-8, 7), max_size=6) | ranges,
    contiguous=st.booleans(),
    form=st.sampled_from([list, tuple, np.array, lambda rows: tf.constant(rows, tf.int32)]),
)
def test_slice_arrays_takes_the_given_rows_of_every_kind_of_array(rows, contiguous, form):
    frame = pd.DataFrame(DATA, index=range(8, 0, -1))
    pair = collections.namedtuple("Pair", "array nothing")
    arrays = {"tensors": tensors(), "pair": pair(DATA, None), "pandas": [frame, frame[0]]}
    taken = slice_arrays(arrays, form(rows), contiguous)
    check_tensors(taken["tensors"], rows)
    assert isinstance(taken["pair"].array, np.ndarray) and taken["pair"].nothing is None
    np.testing.assert_array_equal(taken["pair"].array, DATA[rows])
    assert taken["pandas"][0].equals(frame.take(rows))
    assert taken["pandas"][1].equals(frame[0].take(rows))


def test_contiguous_true_still_gathers_indices_that_are_no_range():
    np.testing.assert_array_equal(slice_arrays(tf.range(8), [0, 2, 1, 3]), [0, 2, 1, 3])


def test_a_numpy_range_is_a_view_only_with_contiguous_true():
    assert np.shares_memory(slice_arrays(DATA, range(2, 5)), DATA)
    assert not np.shares_memory(slice_arrays(DATA, range(2, 5), contiguous=False), DATA)


def test_slice_arrays_works_in_a_graph_with_unknown_lengths_and_indices():
    specs = (
        tf.TensorSpec([None, 3]),
        tf.RaggedTensorSpec([None, None], tf.int32),
        tf.SparseTensorSpec([None, 3]),
    )

    @tf.function(input_signature=[specs, tf.TensorSpec([None], tf.int32)])
    def take(arrays, rows):
        return slice_arrays([arrays, DATA], rows), slice_arrays(arrays, [-2, -1])

    for rows in ([3, -1, 3], [1, 2], []):
        (taken, from_numpy), last = take(tensors(), tf.constant(rows, tf.int32))
        check_tensors(taken, rows)
        check_tensors(last, [6, 7])
        np.testing.assert_array_equal(from_numpy, DATA[rows])
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range for arrays"):
        take(tensors(), tf.constant([8]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="same length"):
        take((DATA[:5], *tensors()[1:]), tf.constant([0]))


def test_slice_arrays_compiles_with_xla():
    take = tf.function(lambda rows: slice_arrays(tf.constant(DATA), rows), jit_compile=True)
    np.testing.assert_array_equal(take(tf.constant([5, -1])), DATA[[5, -1]])


@pytest.mark.parametrize(
    ("arrays", "rows", "error", "message"),
    [
        ({"x": DATA, "y": DATA[:5]}, [0], ValueError, "lengths are {'x': 8, 'y': 5}"),
        (DATA, [7, 8], IndexError, "Index 8 is out of range for arrays of 8 rows"),
        (DATA, [-9], IndexError, "Index -9"),
        (DATA, [0.5], ValueError, "vector of integers"),
        (DATA, [True, False], ValueError, "flatnonzero"),
        (DATA, [[0]], ValueError, r"shape \(1, 1\)"),
        ([1, 2, 3], [0], ValueError, "holds 1, which has no rows"),
    ],
)
def test_slice_arrays_names_the_cause_of_bad_input(arrays, rows, error, message):
    for kind in (lambda x: x, lambda x: tf.constant(x) if np.ndim(x) else x):
        with pytest.raises(error, match=message):
            slice_arrays(tf.nest.map_structure(kind, arrays), rows)


@pytest.mark.parametrize("value", [[1, [2]], [], (1,), {"a": [1]}, None])
def test_list_to_tuple_agrees_with_tf_keras(value):
    assert list_to_tuple(value) == training_utils.list_to_tuple(value)
    assert isinstance(value, list) or list_to_tuple(value) is value
