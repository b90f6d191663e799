import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tf_keras.src.engine import training_utils

from orbitlite.keras_utils import handle_partial_sample_weights

Y, W = np.zeros((4, 3, 2), "float32"), np.arange(4.0)


@settings(max_examples=100)
@given(
    entries=st.lists(
        st.tuples(
            st.sampled_from([np.asarray, tf.constant]),
            st.sampled_from([W, None]),
            st.sampled_from(["temporal", None]),
        ),
        min_size=1,
        max_size=4,
    ),
    form=st.sampled_from([list, tuple]),
    with_modes=st.booleans(),
    check=st.booleans(),
)
def test_partial_sample_weights_agree_with_tf_keras(entries, form, with_modes, check):
    kinds, weights, modes = zip(*entries, strict=True)
    arguments = form(k(Y) for k in kinds), form(weights), list(modes) if with_modes else None, check
    ours = handle_partial_sample_weights(*arguments)
    theirs = training_utils.handle_partial_sample_weights(*arguments)
    assert (type(ours[0]), *ours[1:]) == (type(theirs[0]), *theirs[1:])
    for mine, other in zip(ours[0] or (), theirs[0] or (), strict=True):
        assert type(mine) is type(other)
        np.testing.assert_array_equal(mine, other, strict=True)


@pytest.mark.parametrize(
    ("outputs", "weights"),
    [(Y, W), (Y, [W]), (Y, [1.0, 2.0, 3.0, 4.0]), ([Y, Y], W), (None, W), ({"a": Y}, {"a": W})],
)
def test_complete_weights_come_back_unchanged(outputs, weights):
    result, *flags = handle_partial_sample_weights(outputs, weights, None)
    assert result is weights and flags == [True, False]


@pytest.mark.parametrize("weights", [None, [None], {}, {"a": None}])
def test_no_sample_weights_give_none(weights):
    assert handle_partial_sample_weights({"a": Y}, weights, None) == (None, False, False)


def test_missing_weights_are_filled_in_dicts_and_nests():
    outputs = {"a": Y, "b": Y, "c": [Y, Y]}
    weights, *flags = handle_partial_sample_weights(
        outputs, {"a": W, "c": [None, W]}, {"b": "temporal"}
    )
    assert flags == [True, True]
    np.testing.assert_equal(weights, {"a": W, "b": np.ones((4, 3)), "c": (np.ones(4), W)})


def test_filled_weights_have_dynamic_shapes_in_graphs():
    specs = [tf.TensorSpec([None, None, 2]), tf.RaggedTensorSpec([None, None], tf.int32)]

    @tf.function(input_signature=specs)
    def fill(dense, ragged):
        modes = [None, None, "temporal", None, "temporal"]
        outputs = [dense, dense, dense, ragged, ragged]
        return handle_partial_sample_weights(outputs, [W] + [None] * 4, modes)[0]

    *dense, ragged = fill(Y, tf.ragged.constant([[5, 6], [7]]))
    assert [weight.shape for weight in dense] == [(4,), (4,), (4, 3), (2,)]
    assert ragged.to_list() == [[1, 1], [1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([Y, Y], [W], None), "sample_weights has 1 entries for 2 outputs"),
        (([Y, Y], [W, None], [None]), "sample_weight_modes has 1 entries for 2 outputs"),
        (({"a": Y}, {"b": W}, None), r"unknown outputs \['b'\]. The outputs are \['a'\]"),
        (([Y, Y], {"a": W}, None), "must be a list of 2"),
        (([Y, W], [W, None], "temporal"), r"outputs\[1\] has shape \(4,\).*'temporal'"),
        (([Y, [Y]], [W, None], None, True), "outputs is nested"),
        (([Y, Y], [[W], None], None, True), "sample_weights is nested"),
    ],
)
def test_partial_sample_weights_name_the_cause_of_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        handle_partial_sample_weights(*arguments)
