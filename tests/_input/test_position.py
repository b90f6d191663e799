"""A feed that is saved and restored at any point gives the batches that an unbroken one does."""

import numpy as np
import pytest
import tensorflow as tf

from orbitlite._input import pipelines
from orbitlite._input.feed import Feed
from orbitlite._placement.placement import placement_of
from orbitlite.checkpoint import _migrate
from orbitlite.data import ArraySource

ROWS = np.arange(10)


def rows():
    return tf.data.Dataset.from_tensor_slices(ROWS)


def generated():
    spec = tf.TensorSpec([], tf.int64)
    return tf.data.Dataset.from_generator(lambda: ROWS, output_signature=spec)


def mixture(repeats=1, **options):
    parts = [rows().take(3), rows().skip(3).shuffle(7, options.get("seed")).repeat(repeats)]
    return tf.data.Dataset.sample_from_datasets(parts, **options)


def symbolic():
    options = tf.data.Options()
    options.experimental_symbolic_checkpoint = True
    return rows().shuffle(4, seed=1).with_options(options)


INPUTS = {
    "source": lambda: ArraySource(ROWS, 4, shuffle=True, repeat=True),
    "source_in_passes": lambda: ArraySource(ROWS, 5, shuffle=True),
    "repeat_then_batch": lambda: rows().shuffle(10, seed=1).repeat().batch(4).prefetch(2),
    "short_last_batch": lambda: rows().shuffle(10, seed=1).batch(4).repeat().prefetch(2),
    "two_shuffles": lambda: rows().shuffle(10, seed=1).shuffle(4, seed=2).batch(2).repeat(),
    "passes": lambda: rows().shuffle(10, seed=1).batch(4),
    "endless_shuffle_in_passes": lambda: rows().shuffle(10, seed=1).repeat().batch(4).take(3),
    "generator_in_passes": lambda: generated().shuffle(10, seed=1).batch(4),
    "seeded_for_workers": lambda: pipelines.seeded(mixture().batch(4).repeat(), 5),
    "endless_mixture": lambda: mixture(repeats=-1, seed=1).batch(4),
    "function": lambda: lambda: rows().shuffle(10, seed=1).batch(4).repeat(),
}


def feed_of(data):
    feed = Feed(data, placement_of(None))
    feed.prepare_to_save()
    return feed


def take(feed):
    """Returns the next batch, or None at the end of a pass."""
    batches = []

    def loop(iterator, _):
        batches.extend(batch.numpy().tolist() for _, batch in zip(range(1), iterator, strict=False))
        return len(batches)

    return batches[0] if feed.run(loop, 1) else None


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.sampled
def test_a_feed_resumes_from_every_position(name):
    tf.random.set_seed(None)
    feed, states, batches = feed_of(INPUTS[name]()), [], []
    for _ in range(16):
        states.append(feed.get_state())
        batches.append(take(feed))
    for start in range(9):
        resumed = feed_of(INPUTS[name]())
        resumed.set_state(states[start])
        resumed.set_state(resumed.get_state())  # As a save right after a restore would.
        assert [take(resumed) for _ in range(8)] == batches[start : start + 8], start


def test_being_saved_does_not_change_the_order_of_a_dataset():
    plain = INPUTS["two_shuffles"]().take(12)
    feed, batches = feed_of(INPUTS["two_shuffles"]()), []
    for _ in range(12):
        feed.get_state()
        batches.append(take(feed))
    assert batches == [batch.numpy().tolist() for batch in plain]


def test_tensorflow_alone_loses_a_shuffles_epoch_after_a_short_last_batch(tmp_path):
    options = tf.data.Options()
    options.autotune.enabled = False
    first, second = (
        iter(rows().shuffle(10, seed=1).batch(4).repeat().with_options(options)) for _ in range(2)
    )
    for _ in range(6):
        next(first)
    tf.train.Checkpoint(data=second).read(tf.train.Checkpoint(data=first).write(tmp_path / "a"))
    assert next(first).numpy().tolist() != next(second).numpy().tolist()


@pytest.mark.parametrize("name", ["source", "short_last_batch"])
def test_batches_read_ahead_do_not_advance_the_saved_position(name):
    feed, resumed = feed_of(INPUTS[name]()), feed_of(INPUTS[name]())
    take(feed)
    ahead = [batch.numpy().tolist() for batch in feed.look_ahead(4)]
    resumed.set_state(feed.get_state())
    assert [take(resumed) for _ in ahead] == ahead


@pytest.mark.parametrize("name", ["source_in_passes", "passes"])
def test_skipping_steps_continues_into_the_next_pass(name):
    feed, skipping = feed_of(INPUTS[name]()), feed_of(INPUTS[name]())
    batches = [batch for _ in range(12) if (batch := take(feed))]
    skipping.skip(7)
    assert take(skipping) == batches[7]


def test_an_array_source_seeks_to_any_cursor_and_resumes_at_another_batch_size():
    feed = feed_of(ArraySource(ROWS, 3, repeat=True))
    feed.set_state({**feed.get_state(), "cursor": 10**15 + 7})
    assert take(feed) == [7, 8, 9]
    wider = feed_of(ArraySource(ROWS, 4, repeat=True))
    wider.set_state(feed.get_state())
    assert take(wider) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "data, warning",
    [
        (lambda: rows().shuffle(4), "without a seed"),
        (lambda: rows().flat_map(lambda i: tf.data.Dataset.range(i).shuffle(2)), "without a seed"),
        (lambda: generated().repeat(), "a generator"),
        (lambda: mixture(seed=1), "stop_on_empty_dataset"),
        (lambda: rows().flat_map(lambda _: mixture(seed=1)), "stop_on_empty_dataset"),
        (lambda: mixture(seed=1, stop_on_empty_dataset=True), None),
        (lambda: mixture(seed=1, repeats=-1), None),
        (symbolic, "experimental_symbolic_checkpoint"),
        (lambda: rows().map(lambda _: tf.random.uniform([])).repeat(), "RandomUniform"),
        (lambda: rows().map(tf.function(lambda _: tf.random.normal([]))), "RandomStandardNormal"),
        (lambda: rows().shuffle(4, seed=0).map(lambda i: i + 1), None),
    ],
)
def test_a_dataset_that_cannot_resume_exactly_warns_at_the_start(caplog, data, warning):
    tf.random.set_seed(None)
    feed_of(data().batch(2))
    if warning is None:
        assert "To cure this" not in caplog.text
    else:
        assert warning in caplog.text and "To cure this" in caplog.text


@pytest.mark.parametrize(
    "data, warning, batch",
    [
        (lambda: ArraySource(ROWS, 2), "starts from its beginning", [0, 1]),
        (lambda: rows().take(9).batch(2), "not the one saved", [2, 3]),
        (lambda: rows().batch(3), "not the one saved", [3, 4, 5]),
    ],
)
def test_changed_input_warns_and_restarts_or_continues_at_the_same_count(
    caplog, data, warning, batch
):
    feed, changed = feed_of(rows().batch(2)), feed_of(data())
    take(feed)
    changed.set_state(feed.get_state())
    assert take(changed) == batch
    assert warning in caplog.text


def pipeline(data=ROWS, seed=1, buffer=10, factor=1, offset=0, calls=1, ahead=1):
    offset = tf.constant(offset, tf.int64)
    mapped = tf.data.Dataset.from_tensor_slices(data).map(lambda i: i * factor + offset, calls)
    return mapped.shuffle(buffer, seed).repeat().batch(2).prefetch(ahead)


@pytest.mark.parametrize(
    "change",
    [{"data": ROWS + 100}, {"seed": 2}, {"buffer": 4}, {"factor": 3}, {"offset": 50}],
    ids=lambda change: next(iter(change)),
)
def test_no_example_of_the_old_pipeline_comes_out_of_a_saved_buffer(caplog, change):
    feed, changed, fresh = (feed_of(pipeline(**given)) for given in ({}, change, change))
    take(feed), take(fresh)
    changed.set_state(feed.get_state())
    assert [take(changed) for _ in range(6)] == [take(fresh) for _ in range(6)]
    assert "not the one saved" in caplog.text and "after its first 1 batches" in caplog.text


def inside_a_function(rows):
    inner = tf.data.Dataset.from_tensor_slices(rows).map(lambda i: i + 1)
    return tf.data.Dataset.range(2).flat_map(lambda _: inner)


SLICES = tf.data.Dataset.from_tensor_slices
HIDDEN = {
    "ragged": lambda n: SLICES(tf.ragged.stack([*ROWS[:, None] + n])).map(tf.reduce_sum),
    "sparse": lambda n: SLICES(tf.sparse.from_dense(ROWS[:, None] + n)).map(tf.sparse.reduce_sum),
    "captured dataset": lambda n: inside_a_function(ROWS + n),
    "datasets as rows": lambda n: SLICES([SLICES(ROWS + n)]).flat_map(lambda rows: rows),
    "column": lambda n: SLICES({"0": ROWS, "50": ROWS + 50}).map(lambda row: row[str(n)]),
    "wiring": lambda n: SLICES((ROWS, ROWS + 50)).map(lambda a, b: b - 2 * a if n else a - 2 * b),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_a_pipeline_change_hidden_in_variants_or_in_a_functions_wiring_is_detected(caplog, kind):
    made = (HIDDEN[kind](n).shuffle(9, seed=1).batch(2) for n in (0, 0, 50, 50))
    feed, same, changed, fresh = map(feed_of, made)
    take(feed), take(fresh)
    same.set_state(state := feed.get_state())
    assert take(same) == take(feed) and "not the one saved" not in caplog.text
    changed.set_state(state)
    assert take(changed) == take(fresh) and "not the one saved" in caplog.text


def test_a_bookmark_restores_with_more_threads_or_without_a_fingerprint(caplog):
    feed = feed_of(pipeline())
    take(feed)
    state, expected = feed.get_state(), take(feed)
    older = {**state, "bookmark": {k: v for k, v in state["bookmark"].items() if k != "pipeline"}}
    caplog.set_level("INFO")
    for saved in (state, older):
        resumed = feed_of(pipeline(calls=3, ahead=5))
        resumed.set_state(_migrate.upgrade_state(resumed, saved, {}))
        assert take(resumed) == expected
    assert not caplog.text


def test_a_file_with_other_contents_changes_the_pipelines_fingerprint(tmp_path, caplog):
    def lines(text):
        (tmp_path / "a.txt").write_text("\n".join(text))
        data = tf.data.TextLineDataset(str(tmp_path / "a.txt"))
        return feed_of(data.shuffle(9, seed=1).batch(2))

    feed = lines("abcdef")
    take(feed)
    for text in ("abcdef", "uvwxyz"):
        resumed = lines(text)
        resumed.set_state(feed.get_state())
        assert set(b"".join(take(resumed)).decode()) < set(text)
        assert ("not the one saved" in caplog.text) == (text != "abcdef")


def test_a_seed_can_be_put_into_shuffles_that_had_none():
    tf.random.set_seed(None)

    def epochs(seed):
        data = tf.data.Dataset.range(30).shuffle(30).map(lambda i: 2 * i).shuffle(5).batch(30)
        assert pipelines.has_unseeded_stage(data)
        data = pipelines.seeded(data, seed)
        return [next(iter(data)).numpy().tolist() for _ in range(2)]

    first, second = epochs(1)
    assert epochs(1) == [first, second] != epochs(2)
    assert first != second and sorted(first) == list(range(0, 60, 2))
