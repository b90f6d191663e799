import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from orbitlite.data import ArraySource


def batches(source, cursor=0, limit=-1):
    return [batch.tolist() for batch in source.dataset(cursor).take(limit).as_numpy_iterator()]


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.integers(1, 9), st.integers(1, 11), st.booleans(), st.integers(0, 5))
def test_a_dataset_from_an_advanced_cursor_continues_the_batches(
    size, batch_size, shuffle, skipped
):
    source = ArraySource(np.arange(size), batch_size, shuffle=shuffle, repeat=True)
    whole = batches(source, limit=size + 5)
    assert batches(source, source.advanced(0, skipped), size + 5 - skipped) == whole[skipped:]
    epochs = np.reshape(whole[:size], (batch_size, size))
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(size), (batch_size, 1)))


def test_one_pass_is_one_epoch_with_a_short_last_batch():
    assert batches(ArraySource(np.arange(5), 2)) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("cursor", [0, 8, 13])
def test_small_and_large_arrays_give_the_same_batches(monkeypatch, cursor):
    small = ArraySource(np.arange(7), 3, shuffle=True)
    copied, spec = batches(small, cursor), small.dataset(cursor).element_spec
    monkeypatch.setattr("orbitlite._input.arrays.array_batches._MAX_BYTES_COPIED", 0)
    big = ArraySource(np.arange(7), 3, shuffle=True)
    assert (batches(big, cursor), big.dataset().element_spec) == (copied, spec)


def test_the_order_depends_on_seed_and_epoch_alone():
    def order(seed, cursor):
        return batches(ArraySource(np.arange(30), 30, shuffle=True, seed=seed), cursor)

    assert order(1, 0) == order(1, 0) != order(2, 0)
    assert order(1, 0) != order(1, 30)


@pytest.mark.parametrize(
    ("arrays", "batch_size", "message"),
    [
        (np.arange(3), 0, "`batch_size` is 0"),
        (np.arange(3), True, "`batch_size` is True"),
        (np.arange(0), 2, "no example"),
        ((np.arange(3), np.arange(4)), 2, "3.*4"),
    ],
)
def test_array_source_refuses_bad_arguments(arrays, batch_size, message):
    with pytest.raises(ValueError, match=message):
        ArraySource(arrays, batch_size)


@pytest.mark.parametrize(
    ("batch_size", "repeat", "limit"),
    [(10**12, False, "2,147,483,647"), (1e12, True, "2,147,483,647"), (10**9, True, "1,048,576")],
)
def test_a_huge_batch_size_is_refused_before_it_takes_the_memory(batch_size, repeat, limit):
    with pytest.raises(ValueError, match=f"`batch_size` is .* at most {limit}"):
        ArraySource(np.zeros((3, 1024), "float32"), batch_size, repeat=repeat)


def test_a_batch_size_far_above_the_data_gives_one_batch():
    assert batches(ArraySource(np.arange(3), 2**31 - 1)) == [[0, 1, 2]]
