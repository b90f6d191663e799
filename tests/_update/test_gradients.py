"""The arithmetic of each kind of gradient."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from orbitlite._update import gradients

# Some are joined under XLA, and some are too large for that, or of another type.
GRADIENTS = [
    np.random.default_rng(0).normal(size=shape).astype(dtype)
    for shape, dtype in [((3, 2), "f"), ((), "f"), ((0,), "f"), ((200, 100), "f"), ((4,), "d")]
]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_global_norm_sees_every_gradient_and_every_nan(jit_compile):
    @tf.function(jit_compile=jit_compile, autograph=False)
    def judge(values):
        norm = gradients.global_norm([None, *values])
        return tf.math.is_finite(norm), norm

    is_finite, norm = judge([tf.constant(g) for g in GRADIENTS])
    assert is_finite
    np.testing.assert_allclose(norm, np.sqrt(sum(np.sum(g**2) for g in GRADIENTS)), rtol=1e-5)
    for index in (0, 1, 3, 4):
        for bad in (np.nan, -np.inf):
            spoilt = [np.array(g) for g in GRADIENTS]
            spoilt[index].flat[-1] = bad
            assert not judge([tf.constant(g) for g in spoilt])[0]


@given(st.sampled_from(["dense", "sparse", "replacement"]), st.lists(st.booleans(), max_size=4))
def test_each_kind_adds_up_like_numpy_and_ignores_empty_shards(name, has_examples):
    random = np.random.default_rng(len(has_examples))
    wanted = np.full((5, 2), np.finfo("f").min if name == "replacement" else 0, "f")

    def draw(counts):
        values, rows = random.normal(size=(5, 2)).astype("f"), random.integers(0, 5, 5)
        if not counts:
            values[:] = np.nan
        elif name == "replacement":
            np.maximum(wanted, values, out=wanted)
        else:
            np.add.at(wanted, rows if name == "sparse" else np.arange(5), values)
        if name == "sparse":
            return tf.IndexedSlices(tf.constant(values), tf.constant(rows))
        return (tf.identity if name == "dense" else gradients.Replacement)(tf.constant(values))

    kind = gradients.kind_of(like := draw(False))
    shards = [kind.zero_unless(tf.constant(counts), draw(counts)) for counts in has_examples]
    state = kind.start_sum(like, len(shards) + 1)
    for index, shard in enumerate([kind.zero(like), *shards]):
        state = kind.add_to_sum(state, index, shard)
    for total in (gradients.add(kind.zero(like), None, *shards), kind.finish_sum(state)):
        values = kind.values(total)
        if name == "sparse":
            values = tf.math.unsorted_segment_sum(values, total.indices, 5)
        np.testing.assert_allclose(values, wanted, atol=1e-5)


@pytest.mark.parametrize("indices", [[3, 0, 3, 1, 3], []])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_norm_of_slices_is_that_of_the_dense_gradient(indices, jit_compile):
    values = np.arange(2 * len(indices), dtype=np.float32).reshape(-1, 2)
    slices = tf.IndexedSlices(
        tf.constant(values), tf.constant(indices, tf.int64), tf.constant([4, 2])
    )
    norm = tf.function(lambda g: gradients.global_norm([g, None]), jit_compile=jit_compile)(slices)
    assert float(norm) == pytest.approx(np.linalg.norm(tf.convert_to_tensor(slices)))
