"""A pass over record files has every example once, however often it stops and changes workers."""

import collections
import itertools
import json
import os

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from orbitlite._input.errors import PositionLost
from orbitlite._input.records import formats, pieces, stream
from orbitlite._input.records.places import Place
from tests._input.records import record_files
from tests._input.records.record_files import (
    FORMATS,
    files_in,
    records_of,
    streams_at,
    write_numbers,
)

EACH_WORKERS_ROWS = st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(any)


def use_windows_of(patch, records, lanes=3):
    patch.setattr(pieces, "WINDOW_BYTES", records * (pieces.RECORD_OVERHEAD + 8))
    patch.setattr(pieces, "LANES", lanes)


def take(streams, counts):
    """Returns the numbers that each stream gives, and the place that is restored after them."""
    pairs = [*zip(streams, counts, strict=True)]
    taken = [[*map(int, itertools.islice(records_of(each), count))] for each, count in pairs]
    states = [each.place_after(count).to_json() for each, count in pairs]
    return taken, Place.from_json(record_files.as_restored(states))


def rest_of(streams):
    return [[*map(int, records_of(each))] for each in streams]


@hypothesis.settings(max_examples=300 if os.environ.get("ORBITLITE_TEST_ALL") else 20)
@hypothesis.given(
    counts=st.lists(st.sampled_from([0, 1, 7, 30, 120]), min_size=1, max_size=4).filter(any),
    form=st.sampled_from(FORMATS),
    shuffle=st.booleans(),
    window=st.sampled_from([8, 50, 4000]),
    jobs=st.lists(st.tuples(EACH_WORKERS_ROWS, st.integers(0, 25)), min_size=1, max_size=4),
    last=EACH_WORKERS_ROWS,
)
def test_any_sequence_of_jobs_uses_every_example_once(
    tmp_path_factory, counts, form, shuffle, window, jobs, last
):
    folder = write_numbers(tmp_path_factory.mktemp("data"), counts, *form, lambda n: n * n % 23)
    files, place, used = files_in(folder), Place(0, 5, shuffle), []
    with pytest.MonkeyPatch.context() as patch:
        use_windows_of(patch, window if shuffle else 16 * window)
        patch.setattr(formats, "_BLOCK_BYTES", 200)
        patch.setattr(formats, "_MAX_BATCH_ROWS", 60)
        for rows, steps in jobs:
            streams = streams_at(files, place, rows)
            taken, place = take(streams, [steps * count for count in rows])
            used += itertools.chain(*taken)
        unbroken, resumed = rest_of(streams), rest_of(streams_at(files, place, rows))
        assert [*map(list.__add__, taken, resumed)] == unbroken
        used += itertools.chain(*rest_of(streams_at(files, place, last)))
    assert sorted(used) == [*range(sum(counts))]


@pytest.mark.parametrize("counts", [[600], [590, 4, 6], [10] * 60, [100] * 6])
@pytest.mark.parametrize("compression", ["plain", "gzip"])
def test_shares_are_even_for_any_files(tmp_path, counts, compression):
    files = files_in(write_numbers(tmp_path, counts, "tfrecord", compression))
    sizes = [*map(len, rest_of(streams_at(files, Place(0, 0, False), [1] * 4)))]
    np.testing.assert_allclose(sizes, 150, atol=1 if compression == "plain" else 25)


@pytest.mark.sampled
@pytest.mark.parametrize(("counts", "compression"), [([40_000], "plain"), ([5000] * 8, "gzip")])
def test_a_worker_reads_only_its_share(tmp_path, monkeypatch, counts, compression):
    files = files_in(write_numbers(tmp_path, counts, "tfrecord", compression, lambda _: 300))
    batches, read = formats.tfrecords.batches, []
    counted = lambda *args: (read.append(len(batch)) or batch for batch in batches(*args))  # noqa: E731
    monkeypatch.setattr(formats.tfrecords, "batches", counted)
    (own,) = rest_of(streams_at(files, Place(0, 0, False), [1] * 4)[2:3])
    assert len(own) == 10_000 <= sum(read) < 11_000


@pytest.mark.sampled
@pytest.mark.parametrize("counts", [[40_000], [1000] * 40, [36_000, 2000, 2000]])
def test_a_shuffle_mixes_sorted_files_in_a_small_window(tmp_path, monkeypatch, counts):
    use_windows_of(monkeypatch, 2000, lanes=32)
    files = files_in(write_numbers(tmp_path, counts, "lines"))
    first, second = (rest_of(streams_at(files, Place(n, 0, True), [1]))[0] for n in (0, 1))
    assert sorted(first) == sorted(second) == [*range(40_000)]
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    batches = np.reshape(first, [-1, 200])
    for labels in (batches // 4000, batches % 1000 // 100):  # Sorted across files, and within.
        assert np.mean([len(collections.Counter(batch)) for batch in labels]) > 8.5


def test_a_late_place_is_small_and_rereads_one_window(tmp_path, monkeypatch):
    use_windows_of(monkeypatch, 1000, lanes=32)
    monkeypatch.setattr(formats, "_BLOCK_BYTES", 512)
    files = files_in(write_numbers(tmp_path, [40_000], "lines"))
    _, place = take(streams_at(files, Place(0, 0, True), [1]), [35_000])
    chunks, read = formats.RecordFile.chunks, []
    counted = lambda *a, **k: (read.append(len(c.records)) or c for c in chunks(*a, **k))  # noqa: E731
    monkeypatch.setattr(formats.RecordFile, "chunks", counted)
    assert len(rest_of(streams_at(files, place, [1]))[0]) == 5000 < sum(read) < 6500
    assert len(json.dumps(place.to_json())) < 1500


def test_a_place_before_the_remembered_windows_is_found_by_rereading(tmp_path, monkeypatch):
    use_windows_of(monkeypatch, 10)
    monkeypatch.setattr(stream, "_ROWS_REMEMBERED", 0)
    files = files_in(write_numbers(tmp_path, [200], "lines"))
    (order,) = rest_of(streams := streams_at(files, Place(0, 0, True), [1]))
    assert rest_of(streams_at(files, streams[0].place_after(15), [1])) == [order[15:]]


def test_one_workers_place_alone_cannot_be_divided_anew(tmp_path):
    first, _ = streams_at(files_in(write_numbers(tmp_path, [20])), Place(0, 0, False), [1, 1])
    with pytest.raises(PositionLost, match="one worker of 2"):
        first.place_after(0).divided([1, 1, 1], 0)


def test_the_order_of_a_pass_is_the_one_that_stored_places_refer_to(tmp_path, monkeypatch):
    use_windows_of(monkeypatch, 20)
    files = files_in(write_numbers(tmp_path, [300, 5, 40], "lines"))
    orders = rest_of(streams_at(files, Place(1, 7, True), [2, 1]))
    assert orders[0][::40] == [329, 333, 85, 95, 107, 199]
