"""`AutoShardPolicy.FILE` gives each worker the files that `tf.distribute` would give it."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute import input_ops

from orbitlite._input import iterators, kinds
from orbitlite._input.errors import PositionLost
from orbitlite._input.source import PassProgress, ReadOptions
from orbitlite._input.tfdata import old_positions
from tests._input.records.record_files import parse_numbers, write_numbers

POLICIES = tf.data.experimental.AutoShardPolicy
COUNTS = [20, 10, 30, 10, 12]


def with_policy(dataset, policy=POLICIES.FILE):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


def listed(folder):
    return tf.data.TFRecordDataset(sorted(map(str, folder.iterdir())))


def interleaved(folder):
    return tf.data.Dataset.list_files(f"{folder}/*").interleave(tf.data.TFRecordDataset, 2)


def augmented(folder):
    numbers = interleaved(folder).shuffle(8).map(tf.strings.to_number)
    return numbers.map(lambda number: number + tf.random.uniform([], 0, 0.9)).batch(6)


def source_of(dataset, workers=1, worker=0):
    source = kinds.kind_of(dataset)(dataset, ReadOptions(seed=3))
    if workers > 1:
        source.read_own_share(tf.distribute.InputContext(workers, worker, workers))
    source.prepare_to_save()
    return source


def read(iterator, count=None):
    return [batch.numpy().tolist() for batch in itertools.islice(iterator, count)]


def start(source):
    return source.open(None, tf.distribute.InputContext())


@pytest.fixture
def folder(tmp_path):
    return write_numbers(tmp_path, COUNTS)


@pytest.mark.parametrize("records", [listed, interleaved])
def test_each_worker_reads_the_files_that_tensorflow_gives_it(folder, records):
    dataset = with_policy(records(folder).batch(10).map(parse_numbers))
    ours = [read(start(source_of(dataset, 3, worker))) for worker in range(3)]
    assert sorted(np.concatenate([*itertools.chain(*ours)])) == [*range(sum(COUNTS))]
    assert [sum(len(batches[step]) for batches in ours) for step in range(6)] == [10] * 6
    dataset = with_policy(listed(folder).batch(10).map(parse_numbers))
    theirs = read(input_ops.auto_shard_dataset(dataset, 3, 1))
    assert sorted(np.concatenate(ours[1])) == sorted(np.concatenate(theirs))


def test_it_resumes_exactly_at_the_same_size_and_else_names_record_files(folder):
    iterator = start(source := source_of(with_policy(augmented(folder)), 2, 1))
    read(iterator, 3)
    position = {**source.position(PassProgress(iterator, 3)), "kind": source.identity, "batches": 3}
    (resumed := source_of(with_policy(augmented(folder)), 2, 1)).prepare_to_restore(position)
    resumed.check(position)
    assert read(resumed.open(position, None)) == read(iterator) != []
    for each in (source, resumed):
        each.next_pass(PassProgress(has_ended=True))
    assert read(start(resumed)) == read(start(source))
    for workers in (1, 3):
        with pytest.raises(PositionLost) as caught:
            source_of(with_policy(augmented(folder)), workers).check(position)
        assert (
            "by file over 2 workers" in caught.value.cause and "RecordFiles" in caught.value.remedy
        )


def test_a_run_of_an_earlier_release_goes_on_with_its_rows_of_global_batches(folder):
    def make():
        return with_policy(listed(folder).shuffle(9, seed=1).batch(5).map(parse_numbers))

    read(iterator := iter(data := make()), 3)
    bookmark = {"counts_at_start": [0], "counts": [2], "iterator": iterators.serialize(iterator)}
    bookmark["pipeline"] = old_positions.hash_of(data)
    old = {"kind": "a dataset of global batches", "batches": 3, "bookmark": bookmark}
    shares = []
    for worker in range(2):
        position, batches = old, []
        for count in (2, None):
            (source := source_of(make(), 2, worker)).prepare_to_restore(position)
            source.check(position)
            batches += read(opened := source.open(position, None), count)
            progress = PassProgress(opened, 5)
            position = {**source.position(progress), "kind": source.identity, "batches": 5}
        shares.append(batches)
    assert [first + second for first, second in zip(*shares, strict=True)] == read(iterator)
    (unseeded := source_of(with_policy(interleaved(folder).batch(5)), 2)).prepare_to_restore(old)
    with pytest.raises(PositionLost, match=r"AutoShardPolicy\.DATA"):
        unseeded.open(old, None)


def test_workers_draw_other_numbers(folder):
    sources = (source_of(with_policy(augmented(folder)), 2, worker) for worker in range(2))
    first, second = (np.array(read(start(source), 4)) % 1 for source in sources)
    assert not np.allclose(first, second, atol=0.01)


def test_what_cannot_be_sharded_by_file_is_refused(folder):
    with pytest.raises(ValueError, match=r"5 files for 6 workers.*RecordFiles"):
        source_of(with_policy(interleaved(folder).batch(6)), 6).spec  # noqa: B018
    with pytest.raises(ValueError, match="not all of it comes from a reader"):
        source_of(with_policy(tf.data.Dataset.range(8).batch(2)), 2).spec  # noqa: B018


@pytest.mark.parametrize("policy", [POLICIES.DATA, POLICIES.AUTO, POLICIES.OFF])
def test_the_other_policies_keep_global_batches(folder, policy):
    dataset = with_policy(listed(folder).batch(10).map(parse_numbers), policy)
    source = source_of(dataset, 2)
    assert source.is_global and read(start(source)) == read(dataset)
