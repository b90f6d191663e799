"""The same code is the same data in any process, and other data is told with what differs."""

import json
import os
import random
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from orbitlite._input.resuming import CannotResumeInput
from orbitlite._input.tfdata.origin import Origin
from tests._input.tfdata.resumes import examples, feed_of, read

Dataset, ROWS = tf.data.Dataset, np.arange(10)
SLICES = Dataset.from_tensor_slices


def write_files(folder, count=6):
    for i in range(count):
        (folder / "ab"[i % 2]).mkdir(exist_ok=True)
        (folder / "ab"[i % 2] / f"{i}.txt").write_text(f"x\n{i}")
        image = tf.io.encode_png(np.full((2, 2, 1), i, np.uint8))
        (folder / "ab"[i % 2] / f"{i}.png").write_bytes(image.numpy())


def descriptions(folder):
    """Describes pipelines with parts whose names, order or values differ between processes."""
    features = {name: tf.io.FixedLenFeature([], tf.string) for name in {"a", "b", "c"}}
    features["d"] = tf.io.VarLenFeature(tf.int64)
    texts, images = SLICES(["a b", "c"]).batch(2), SLICES(np.zeros((2, 4, 4, 3), "f")).batch(2)
    pipelines = [
        texts.map(lambda batch: tf.io.parse_example(batch, features)),
        texts.apply(tf.data.experimental.parse_example_dataset(features)),
        texts.map(lambda batch: {key: batch + key for key in {"a", "b", "c", "d"}}),
        texts.map(lambda batch: tf.py_function(lambda x: x, [batch], tf.string)),
        texts.cache(f"{folder}/cache{os.getpid()}"),
        Dataset.list_files(f"{folder}/*/*.txt").interleave(tf.data.TextLineDataset),
        Dataset.from_generator(lambda: ROWS, output_signature=tf.TensorSpec([], tf.int64)),
        tf.function(lambda: Dataset.range(9).shuffle(3).map(lambda i: i + 1))(),
    ]
    for library in (keras, tf_keras):
        layers = library.layers
        words = layers.TextVectorization(vocabulary=["a", "b"])
        flip = library.Sequential([layers.RandomFlip(), layers.RandomRotation(0.1)])
        pipelines += [texts.map(words), texts.map(layers.StringLookup(vocabulary=["c"]))]
        pipelines += [images.map(lambda x, flip=flip: flip(x, training=True))]
        pipelines += [library.utils.image_dataset_from_directory(folder)]
    return [Origin(pipeline, None).description for pipeline in pipelines]


@pytest.mark.thorough
def test_another_process_describes_the_same_code_alike(tmp_path):
    write_files(tmp_path)
    descriptions(str(tmp_path))  # The names of layers and functions count on.
    code = f"import json, {__name__} as m; print(json.dumps(m.descriptions('{tmp_path}')))"
    code = code.replace(__name__, "tests._input.tfdata.test_identity")
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, timeout=300
    )
    there = json.loads(done.stdout.splitlines()[-1])
    assert descriptions(str(tmp_path)) == there


def test_a_pipeline_that_parses_examples_is_described_alike_each_time():
    def described():
        features = {"a": tf.io.FixedLenFeature([], tf.string)}
        parsed = SLICES([""]).map(lambda record: tf.io.parse_example(record, features))
        return Origin(parsed, None).description

    assert described() == described()


def pipeline(data=ROWS, factor=1, offset=0, extra=1, calls=None, ahead=0):
    offset = tf.constant(offset, tf.int64)
    mapped = SLICES(data).map(lambda i: i * factor + offset, calls)
    batches = mapped.concatenate(mapped.repeat(extra)).shuffle(10).repeat().batch(2)
    return batches.prefetch(ahead) if ahead else batches


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"data": ROWS + 100}, "stage 1 of its pipeline, `from_tensor_slices`, has other arrays"),
        ({"factor": 3}, "stage 2 of its pipeline, `map`, has another function"),
        ({"offset": 50}, "`map`, has another function"),
        ({"extra": 3}, "`repeat`, has other arguments"),
    ],
)
def test_a_change_is_named(change, cause):
    feed = feed_of(pipeline())
    read(feed, 1)
    with pytest.raises(CannotResumeInput, match=cause):
        read(feed_of(pipeline(**change), feed.get_state()), 1)


def test_threads_and_prefetching_change_nothing():
    feed = feed_of(pipeline())
    read(feed, 7)
    assert read(feed_of(pipeline(calls=3, ahead=5), feed.get_state()), 7) == read(feed, 7)


def inside_a_function(rows):
    inner = SLICES(rows).map(lambda i: i + 1)
    return Dataset.range(2).flat_map(lambda _: inner)


HIDDEN = {
    "ragged": lambda n: SLICES(tf.ragged.stack([*ROWS[:, None] + n])).map(tf.reduce_sum),
    "sparse": lambda n: SLICES(tf.sparse.from_dense(ROWS[:, None] + n)).map(tf.sparse.reduce_sum),
    "captured dataset": lambda n: inside_a_function(ROWS + n),
    "datasets as rows": lambda n: SLICES([SLICES(ROWS + n)]).flat_map(lambda rows: rows),
    "column": lambda n: SLICES({"0": ROWS, "50": ROWS + 50}).map(lambda row: row[str(n)]),
    "wiring": lambda n: SLICES((ROWS, ROWS + 50)).map(lambda a, b: b - 2 * a if n else a - 2 * b),
    "opaque": lambda n: tf.function(lambda: SLICES(ROWS + n))(),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_a_change_hidden_in_variants_or_in_a_functions_wiring_is_detected(kind):
    first, same, changed = (Origin(HIDDEN[kind](n), None).description for n in (0, 0, 50))
    assert first == same != changed


FILES = {
    "listed": lambda pattern: Dataset.list_files(pattern),
    "only a pattern": lambda pattern: SLICES([pattern]).flat_map(Dataset.list_files),
}
EDITS = {
    "read 40 files and now reads 41": lambda folder: (folder / "new.txt").write_text("1"),
    "read 40 files and now reads 39": lambda folder: (folder / "11.txt").unlink(),
    "sizes of its 40 files": lambda folder: (folder / "11.txt").write_text("longer"),
    "contents of its 40 files": lambda folder: (folder / "10.txt").write_text("xx"),
    "names of its 40 files": lambda folder: (folder / "11.txt").rename(folder / "11b.txt"),
}


@pytest.mark.parametrize("cause", EDITS)
@pytest.mark.parametrize("kind", FILES)
@pytest.mark.sampled
def test_a_change_of_one_file_among_many_is_named(tmp_path, kind, cause):
    def lines():
        return tf.data.TextLineDataset(FILES[kind](f"{tmp_path}/*.txt")).batch(2)

    for i in range(10, 50):
        (tmp_path / f"{i}.txt").write_text(str(i))
    state = feed_of(lines()).get_state()
    EDITS[cause](tmp_path)
    with pytest.raises(CannotResumeInput, match=cause):
        read(feed_of(lines(), state), 1)


def test_a_file_that_only_a_function_names_is_watched_too(tmp_path):
    def described(text):
        (tmp_path / "a.txt").write_text(text)
        return Origin(SLICES([0]).map(lambda _: tf.io.read_file(f"{tmp_path}/a.txt")), None)

    assert described("a").description == described("a").description != described("b").description


def shuffled_names(folder, _):
    names = random.sample(paths := [str(path) for path in folder.glob("*/*.txt")], len(paths))
    labels = SLICES([len(name) * int(name[-5]) for name in names])
    return Dataset.zip(SLICES(names).map(tf.io.read_file), labels).batch(2)


SHUFFLED_IN_PYTHON = {
    "images": lambda f, k: k.utils.image_dataset_from_directory(f, batch_size=2, image_size=(1, 1)),
    "texts": lambda f, k: k.utils.text_dataset_from_directory(f, "inferred", "binary", None, 2),
    "series": lambda _, k: k.utils.timeseries_dataset_from_array(ROWS, ROWS, 2, 2, 1, 2, True),
    "csv": lambda f, _: tf.data.experimental.make_csv_dataset(f"{f}/*/*.txt", 2, num_epochs=1),
    "names": shuffled_names,
}


@pytest.mark.parametrize("library", [keras, pytest.param(tf_keras, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", SHUFFLED_IN_PYTHON)
@pytest.mark.sampled
def test_what_python_shuffled_is_put_back_in_the_saved_order(tmp_path, name, library):
    write_files(tmp_path, 10)
    feed = feed_of(SHUFFLED_IN_PYTHON[name](tmp_path, library))
    read(feed, 1)
    resumed = feed_of(SHUFFLED_IN_PYTHON[name](tmp_path, library), feed.get_state())
    assert [examples(resumed) for _ in range(3)] == [examples(feed) for _ in range(3)]


def test_a_generator_that_does_not_repeat_itself_stops_the_resume():
    def make(order):
        spec = tf.TensorSpec([], tf.int64)
        return Dataset.from_generator(lambda: order, output_signature=spec).batch(1)

    feed = feed_of(make([0, 1, 2, 3, 4]))
    read(feed, 3)
    assert examples(feed_of(make([0, 1, 2, 3, 4]), feed.get_state())) == [3, 4]
    with pytest.raises(CannotResumeInput, match="first 3 batches are not those"):
        read(feed_of(make([0, 3, 2, 1, 4]), feed.get_state()), 1)


@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist])
def test_a_generator_over_other_data_is_told_between_passes(convert):
    def make(rows):
        spec, rows = tf.TensorSpec([], tf.int64), convert(rows)
        return Dataset.from_generator(lambda: rows, output_signature=spec).batch(5)

    state = feed_of(make(ROWS)).get_state()
    assert examples(feed_of(make(ROWS[::-1]), state)) == [*ROWS[::-1]]
    with pytest.raises(CannotResumeInput, match="generator holds other"):
        read(feed_of(make(ROWS + 1), state), 1)
