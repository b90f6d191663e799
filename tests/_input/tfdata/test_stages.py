"""A pipeline that is rebuilt on another source gives what one written on that source gives."""

import numpy as np
import pytest
import tensorflow as tf

from orbitlite._input.tfdata import stages

Dataset, experimental = tf.data.Dataset, tf.data.experimental


def examples(rows):
    def encoded(i):
        feature = tf.train.Feature(int64_list=tf.train.Int64List(value=[i, i]))
        return tf.train.Example(features=tf.train.Features(feature={"a": feature}))

    table = tf.constant([encoded(i).SerializeToString() for i in range(20)])
    return rows.map(lambda i: table[i]).batch(2)


def names(rows, folder):
    for i in range(20):
        (folder / f"{i}.txt").write_text(f"{i}")
        with tf.io.TFRecordWriter(f"{folder}/{i}.txt.records") as writer:
            writer.write(b"%d" % i)
    return rows.map(lambda i: tf.strings.join([f"{folder}/", tf.as_string(i), ".txt"]))


def threads():
    options = tf.data.Options()
    options.threading.private_threadpool_size = 1
    return options


SEQUENCE = {"a": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)}
SUM = experimental.Reducer(lambda _: np.int64(0), lambda a, b: a + b, lambda a: a)
METHODS = {
    "batch": lambda d: d.batch(2, drop_remainder=True).batch(2, num_parallel_calls=2),
    "bucket_by_sequence_length": lambda d: d.map(tf.range).bucket_by_sequence_length(
        tf.size, [13], [2, 3]
    ),
    "cache": lambda d: d.cache(),
    "choose_from_datasets": lambda d: Dataset.choose_from_datasets(
        [d, d.skip(1)], Dataset.range(2)
    ),
    "concatenate": lambda d: d.take(2).concatenate(d),
    "enumerate": lambda d: d.enumerate(3),
    "filter": lambda d: d.filter(lambda i: i % 2 == 0),
    "flat_map": lambda d: d.flat_map(lambda i: Dataset.range(i, i + 2)),
    "group_by_window": lambda d: d.group_by_window(lambda i: i % 2, lambda _, w: w.batch(2), 2),
    "ignore_errors": lambda d: d.ignore_errors(),
    "interleave": lambda d: d.interleave(Dataset.range, 2, 2).interleave(Dataset.range, 2, 1, 2),
    "map": lambda d: d.map(lambda i: {"a": (i, None)}).map(lambda r: r["a"][0], 2, True),
    "padded_batch": lambda d: d.map(tf.range).padded_batch(2, [20], np.int64(-1)),
    "prefetch": lambda d: d.prefetch(2),
    "ragged_batch": lambda d: d.map(tf.range).ragged_batch(2),
    "rebatch": lambda d: d.batch(4).rebatch([1, 2]),
    "rejection_resample": lambda d: d.rejection_resample(lambda i: i % 2, [0.5, 0.5], seed=1),
    "repeat": lambda d: d.repeat(2),
    "sample_from_datasets": lambda d: Dataset.sample_from_datasets([d, d.skip(1)], seed=1),
    "scan": lambda d: d.scan(np.int64(0), lambda total, i: (total + i, total)),
    "shard": lambda d: d.shard(2, 1),
    "shuffle": lambda d: d.shuffle(4, seed=1).shuffle(3, 2, reshuffle_each_iteration=False),
    "skip": lambda d: d.skip(1),
    "sparse_batch": lambda d: d.map(tf.range).sparse_batch(2, [20]).map(tf.sparse.to_dense),
    "take": lambda d: d.take(2),
    "take_while": lambda d: d.take_while(lambda i: i < 13),
    "unbatch": lambda d: d.map(tf.range).ragged_batch(2).unbatch(),
    "unique": lambda d: d.unique(),
    "window": lambda d: d.window(2, 1).flat_map(lambda w: w.batch(2)),
    "with_options": lambda d: d.with_options(threads()),
    "zip": lambda d: Dataset.zip({"b": d, "a": (d.skip(1), Dataset.range(9))}),
    "apply": lambda d: d.apply(experimental.assert_cardinality(6)),
}
OTHERS = {
    "group_by_reducer": lambda d, _: d.apply(experimental.group_by_reducer(lambda i: i % 2, SUM)),
    "map_and_batch": lambda d, _: d.apply(experimental.map_and_batch(lambda i: i + 1, 2)),
    "parse": lambda d, _: examples(d).apply(experimental.parse_example_dataset(SEQUENCE)),
    "shuffle_and_repeat": lambda d, _: d.apply(experimental.shuffle_and_repeat(4, 2, seed=1)),
    "prefetch_to_device": lambda d, _: d.apply(experimental.prefetch_to_device("CPU:0")),
    "snapshot": lambda d, folder: d.snapshot(str(folder)),
    "lines": lambda d, folder: tf.data.TextLineDataset(names(d, folder), num_parallel_reads=2),
    "fixed": lambda d, folder: tf.data.FixedLengthRecordDataset(names(d, folder), 1),
    "records": lambda d, f: tf.data.TFRecordDataset(names(d, f).map(lambda n: n + ".records")),
}
NO_INPUT = """as_numpy_iterator cardinality counter element_spec fingerprint from_generator
from_tensor_slices from_tensors get_single_element list_files load options random range reduce
save"""


def listed(dataset):
    def plain(x):
        return x.to_list() if isinstance(x, tf.RaggedTensor) else np.asarray(x).tolist()

    return [tf.nest.map_structure(plain, element) for element in dataset]


def on_other_rows(dataset, rows):
    return stages.rebuild(
        dataset, lambda stage, _: Dataset.range(10, 16) if stage is rows else None
    )


def test_every_method_of_a_dataset_is_covered():
    public = {name for name in dir(Dataset) if not name.startswith("_")}
    assert public - {*NO_INPUT.split(), *OTHERS} == {*METHODS}


@pytest.mark.parametrize("name", [*METHODS, *OTHERS])
@pytest.mark.sampled
def test_a_stage_is_remade_on_another_input(name, tmp_path):
    make = METHODS.get(name) or (lambda rows: OTHERS[name](rows, tmp_path))
    rows = Dataset.range(6)
    rebuilt, expected = on_other_rows(make(rows), rows), make(Dataset.range(10, 16))
    assert rebuilt.element_spec == expected.element_spec
    assert rebuilt.options() == expected.options()
    assert listed(rebuilt) == listed(expected)


def test_rebuilding_runs_no_python_function_again():
    dataset = rows = Dataset.range(6)
    for factor in (2, 3):
        dataset = dataset.map(lambda i: i * factor)  # noqa: B023
    dataset = dataset.group_by_window(lambda i: i % factor, lambda _, window: window, 9)
    factor = 7
    assert listed(on_other_rows(dataset, rows)) == [6 * i for i in range(10, 16)]
