"""Readers and caches of files, some of whose iterators TensorFlow restores wrongly."""

import pytest
import tensorflow as tf

from orbitlite._input import iterators
from orbitlite._input.resuming import CannotResumeInput
from tests._input.tfdata.resumes import examples, feed_of, read

Dataset = tf.data.Dataset


def write_csv(path, rows):
    path.write_text("".join(f"{row}\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("header", [False, True])
def test_tensorflow_alone_loses_rows_of_a_csv_file_with_a_header(tmp_path, header):
    data = tf.data.experimental.CsvDataset(write_csv(tmp_path / "a", range(9)), [0], header=header)
    next(first := iter(data.prefetch(0)))
    iterators.restore(second := iter(data.prefetch(0)), iterators.serialize(first))
    assert (len([*second]) < len([*first])) == header


CSV_READERS = {
    "reader": lambda path: tf.data.experimental.CsvDataset(path, [0], header=True).batch(4),
    "make_csv_dataset": lambda path: tf.data.experimental.make_csv_dataset(
        path, 4, num_epochs=1, shuffle_buffer_size=3
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CSV_READERS)
def test_a_csv_file_with_a_header_resumes_with_all_its_rows(tmp_path, name):
    path = write_csv(tmp_path / "a.csv", ["x", *range(200)])
    seen = examples(feed := feed_of(CSV_READERS[name](path)), 2)
    assert sorted(seen + examples(feed_of(CSV_READERS[name](path), feed.get_state()))) == [
        *range(200)
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("passes", [0, 1])
@pytest.mark.parametrize("stage", [Dataset.cache, Dataset.snapshot])
@pytest.mark.parametrize("second", ["first", "empty"])
def test_a_cache_on_disk_may_be_complete_or_gone_at_a_resume(tmp_path, stage, passes, second):
    def make(name):
        return stage(Dataset.range(30), str(tmp_path / name)).shuffle(4).batch(4)

    feed = feed_of(make("first"))
    read(feed, 99 * passes)
    read(feed, 2)
    state = feed.get_state()
    expected = [examples(feed), examples(feed)]
    resumed = feed_of(make(second), state)
    assert [examples(resumed), examples(resumed)] == expected


@pytest.mark.thorough
def test_ignore_errors_gets_past_damage_and_a_repair_names_it(tmp_path):
    def rows():
        return tf.data.TextLineDataset(path).map(tf.strings.to_number)

    path = write_csv(tmp_path / "a", [0, 1, 2, 3, "damaged", 4, 5])
    read(feed := feed_of(rows().batch(2)), 1)
    assert examples(feed_of(rows().ignore_errors().batch(2), feed.get_state())) == [2, 3, 4, 5]
    write_csv(tmp_path / "a", range(6))
    with pytest.raises(CannotResumeInput, match=r"sizes of its 1 files.*ignore_errors.*restart_in"):
        read(feed_of(rows().batch(2), feed.get_state()), 1)
