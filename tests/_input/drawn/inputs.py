"""Input as people write it. Each example is an id, with a float that augmentation may change.

Every function here returns batches of `((ids, noise), labels)`, and sets no seed unless the program
says so. A day has `SIZE` examples, whose ids no other day has.
"""

import gzip
import random

import numpy as np
import tensorflow as tf

import orbitlite

SIZE, HELD_OUT, DAYS = 37, 8, 3
_FEATURES = {"id": tf.io.FixedLenFeature([], tf.int64), "tags": tf.io.VarLenFeature(tf.string)}


def ids_of(day):
    return np.arange(day * SIZE, (day + 1) * SIZE)


def in_files(values, num_files):
    """Cuts a day's values, one for each example, into those of each file. Files differ in size."""
    return np.split(values, [SIZE * part**2 // num_files**2 + 1 for part in range(1, num_files)])


def write_files(folder, num_files):
    """Writes each day's examples as TFRecord files, as compressed lines, and as a file each."""
    for day in range(DAYS):
        (root := folder / f"day{day}").mkdir(parents=True)
        for part, ids in enumerate(in_files(ids_of(day), num_files)):
            with tf.io.TFRecordWriter(str(root / f"{part}.tfrecord")) as writer:
                for id_ in ids:
                    example = tf.train.Example()
                    example.features.feature["id"].int64_list.value.append(id_)
                    writer.write(example.SerializeToString())
            (root / f"{part}.txt.gz").write_bytes(gzip.compress(b"".join(b"%d\n" % i for i in ids)))
        for id_ in ids_of(day):
            (label := root / "classes" / str(id_ % 2)).mkdir(parents=True, exist_ok=True)
            (label / f"{id_}.txt").write_text(str(id_))


def _example(ids, noise=None):
    noise = tf.cast(ids, tf.float32) / SIZE if noise is None else noise
    return (ids, noise), tf.zeros_like(noise)


def _numpy_batch(ids, program):
    ids = np.asarray(ids, np.int64)
    noise = np.random.rand(len(ids)) + random.random() if program.augment else ids / SIZE
    return (ids, noise.astype("float32")), np.zeros(len(ids), "float32")


def _parse(records):
    return tf.io.parse_example(records, _FEATURES)["id"]


def _number(text):
    return tf.strings.to_number(text, tf.int64)


# tf.data: a dataset of ids, and the stages after it.


def _slices(program, life, keras):
    return tf.data.Dataset.from_tensor_slices(ids_of(life.day))


def _tfrecords(program, life, keras):
    files = tf.data.Dataset.list_files(f"{life.files}/*.tfrecord", seed=program.seed)
    records = files.interleave(tf.data.TFRecordDataset, 2, num_parallel_calls=tf.data.AUTOTUNE)
    return records.map(_parse)


def _shuffled_file_names(program, life, keras):
    names = [str(path) for path in life.files.glob("*.txt.gz")]
    random.Random(program.seed).shuffle(names)
    return tf.data.TextLineDataset(names, "GZIP").map(_number)


def _directory(program, life, keras):
    texts = keras.utils.text_dataset_from_directory(
        str(life.files / "classes"), batch_size=None, seed=program.seed
    )
    return texts.map(lambda text, _: _number(text))


def _from_generator(program, life, keras):
    def generate():
        yield from np.random.permutation(ids_of(life.day))

    return tf.data.Dataset.from_generator(generate, output_signature=tf.TensorSpec([], tf.int64))


def _mixture(program, life, keras):
    parts = map(tf.data.Dataset.from_tensor_slices, np.split(ids_of(life.day), [11]))
    return tf.data.Dataset.sample_from_datasets([*parts], seed=program.seed)


def _augmentation(program, keras):
    """Returns a function of one id that gives an example."""
    layer = keras.layers.RandomBrightness(0.5, value_range=(0, 1))

    def in_numpy():
        return np.float32(np.random.rand() + random.random())

    def in_a_branch():
        return tf.cond(tf.random.uniform([]) < 0.5, lambda: tf.random.normal([]), lambda: 0.0)

    draws = {
        None: lambda: None,
        "op": lambda: tf.random.uniform([]),
        "branch": in_a_branch,
        "layer": lambda: layer(tf.fill([1, 1, 3], 0.5), training=True)[0, 0, 0],
        "numpy": lambda: tf.reshape(tf.numpy_function(in_numpy, [], tf.float32), []),
    }
    return lambda id_: _example(id_, draws[program.augment]())


def _pipeline(program, life, keras, context=None):
    """Returns the training data, and the validation data or None."""
    ids, held_out = DATASETS[program.source](program, life, keras), None
    batch_size = life.batch_size
    if context:
        ids = ids.filter(lambda id_: id_ % context.num_input_pipelines == context.input_pipeline_id)
        batch_size = max(batch_size // context.num_replicas_in_sync, 1)
    if program.holds_out:
        ids = ids.shuffle(SIZE, program.seed, reshuffle_each_iteration=False)
        ids, held_out = ids.skip(HELD_OUT), ids.take(HELD_OUT).map(_example).batch(3)
    if program.caches:
        ids = ids.cache()
    if program.buffer:
        ids = ids.shuffle(program.buffer, program.seed)
    if program.repeat == "examples":
        ids = ids.repeat()
    examples = ids.map(
        _augmentation(program, keras), tf.data.AUTOTUNE if program.parallel else None
    )
    batches = examples.batch(batch_size)
    if program.repeat == "batches":
        batches = batches.repeat()
    return batches.prefetch(tf.data.AUTOTUNE) if program.parallel else batches, held_out


DATASETS = {
    "slices": _slices,
    "tfrecords": _tfrecords,
    "shuffled_file_names": _shuffled_file_names,
    "directory": _directory,
    "from_generator": _from_generator,
    "mixture": _mixture,
}
READ_FROM_FILES = ("tfrecords", "shuffled_file_names")


# The other kinds of source.


def arrays(life):
    ids = ids_of(life.day)
    return (ids, (ids / SIZE).astype("float32")), np.zeros(SIZE, "float32")


def _options(program):
    return {"shuffle": bool(program.buffer), "repeat": bool(program.repeat), "seed": program.seed}


def _arrays(program, life, keras):
    return orbitlite.data.ArraySource(arrays(life), life.batch_size, **_options(program))


def _record_files(program, life, keras):
    def parse(records):
        noise = tf.random.uniform(tf.shape(records)) if program.augment else None
        return _example(_parse(records), noise)

    pattern = f"{life.files}/*.tfrecord"
    return orbitlite.data.RecordFiles(pattern, life.batch_size, parse, **_options(program))


def _line_files(program, life, keras):
    def parse(lines):
        return _example(_number(lines))

    pattern = f"{life.files}/*.txt.gz"
    return orbitlite.data.RecordFiles(pattern, life.batch_size, parse, **_options(program))


def _in_batches(ids, life):
    return np.split(ids, range(life.batch_size, SIZE, life.batch_size))


def _generator_function(program, life, keras):
    def generate():
        ids = np.random.permutation(ids_of(life.day)) if program.buffer else ids_of(life.day)
        yield from (_numpy_batch(batch, program) for batch in _in_batches(ids, life))

    return orbitlite.data.Batches(generate)


def _sequence(program, life, keras):
    class Shuffled(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.ids, self.order = ids_of(life.day), np.arange(SIZE)
            self.on_epoch_end()

        def __len__(self):
            return -(-SIZE // life.batch_size)

        def __getitem__(self, index):
            return _numpy_batch(self.ids[_in_batches(self.order, life)[index]], program)

        def on_epoch_end(self):
            if program.buffer:
                np.random.shuffle(self.order)

    return Shuffled()


def _hugging_face(program, life, keras):
    import datasets

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_dict({"id": ids_of(life.day)})
    if program.source == "hugging_face_stream":
        rows = rows.to_iterable_dataset(3)
        rows = rows.shuffle(program.seed, buffer_size=program.buffer) if program.buffer else rows
    elif program.buffer:
        rows = rows.shuffle(program.seed)
    batches = rows.batch(life.batch_size)
    return orbitlite.data.Batches(batches, lambda batch: _numpy_batch(batch["id"], program))


SEEKABLE = {"arrays": _arrays, "record_files": _record_files, "line_files": _line_files}
PYTHON = {
    "generator_function": _generator_function,
    "sequence": _sequence,
    "hugging_face": _hugging_face,
    "hugging_face_stream": _hugging_face,
}


def data_of(program, life, keras):
    """Returns the training data, and the validation data or None."""
    if program.is_function:
        return lambda input_context: _pipeline(program, life, keras, input_context)[0], None
    if program.source in DATASETS:
        return _pipeline(program, life, keras)
    return (SEEKABLE | PYTHON)[program.source](program, life, keras), None
