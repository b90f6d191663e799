"""`OverAllExamples` in an Evaluator: its function gets what NumPy would compute from the data."""

import functools
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import orbitlite
from orbitlite.data import ArraySource, Batches
from orbitlite.metrics import OverAllExamples

X = np.arange(27, dtype="float32").reshape(9, 3)  # In batches of 4, the last fills one replica.
Y = np.arange(9) + (1 << 40)  # No float32 holds these.


class Doubling(tf.Module):
    def __call__(self, x):
        return 2 * x


def no_loss(labels, predictions):
    return tf.constant(0.0)


def watched(model, data, evaluator=orbitlite.Evaluator, **settings):
    """Returns an Evaluator, and the list of the arguments of each call of its metric's function."""
    calls = []
    metric = OverAllExamples(lambda *args: calls.append(args) or len(args[0]), "count")
    return evaluator(model, no_loss, data, metrics=[metric], **settings), calls


def rows_of(array):
    return [row.tolist() for row in array]


@pytest.mark.parametrize(
    ("replicas", "plan"),
    [(1, "auto"), (1, "eager"), (1, "xla_loop"), (4, "graph"), (4, "eager"), (2, "xla_step")],
)
def test_each_evaluation_gives_each_example_once_in_order(strategy_of, replicas, plan):
    data, strategy = ArraySource((X, Y), 4), strategy_of(replicas)
    evaluator, calls = watched(Doubling(), data, strategy=strategy, plan=plan)
    assert [evaluator.evaluate(steps)["count"] for steps in (-1, 2, -1)] == [9, 8, 9]
    assert len(calls) == 3
    np.testing.assert_array_equal(calls[-1][0], Y, strict=True)
    np.testing.assert_array_equal(calls[-1][1], 2 * X, strict=True)


def test_the_rows_are_freed_after_an_evaluation_and_after_an_error():
    held = []

    def score(labels, predictions):
        held.append(weakref.ref(predictions))
        return len(labels) / (len(held) - 1)

    data, metrics = ArraySource((X, Y), 4), [OverAllExamples(score)]
    evaluator = orbitlite.Evaluator(Doubling(), no_loss, data, metrics=metrics)
    with pytest.raises(ZeroDivisionError) as raised:
        evaluator.evaluate()
    assert "'score' was called with int64[9], float32[9, 3]" in raised.value.__notes__[0]
    assert evaluator.evaluate()["score"] == 9
    gc.collect()
    assert held[-1]() is None


def test_a_compute_loss_override_gives_dict_labels_strings_and_bfloat16(strategy_of):
    class Own(orbitlite.Evaluator):
        def compute_loss(self, batch, training):
            return batch[0], tf.cast(batch[0], tf.bfloat16)

    labels = {"id": Y, "text": np.array([b"a" * i for i in range(9)], object)}
    data = tf.data.Dataset.from_tensor_slices((X, labels)).batch(4)
    evaluator, calls = watched(Doubling(), data, Own, strategy=strategy_of(2))
    evaluator.evaluate()
    np.testing.assert_equal(calls[0][0], labels)
    np.testing.assert_array_equal(calls[0][1], X, strict=True)


def test_each_output_has_its_own_metrics_and_dicts_are_flattened():
    class Two(tf.Module):
        def __call__(self, x):
            return {"a": x, "b": 1 - x}

    def report(labels, predictions):
        return {"top": predictions.max(), "first": {"label": labels[0], "row": predictions[0]}}

    metrics = {"a": [OverAllExamples(report)], "b": OverAllExamples(report)}
    data = ArraySource((X, {"a": Y, "b": -Y}), 4)
    results = orbitlite.Evaluator(Two(), no_loss, data, metrics=metrics).evaluate()
    expected = {"a_top": 26, "a_first_label": Y[0], "a_first_row": X[0], "loss": 0}
    np.testing.assert_equal(
        results, expected | {"b_top": 1, "b_first_label": -Y[0], "b_first_row": 1 - X[0]}
    )


@pytest.mark.costly
@pytest.mark.parametrize("replicas", [1, 2])
def test_masked_tokens_are_left_out_of_batches_of_several_lengths(keras, strategy_of, replicas):
    ids = [np.array([[1, 2, 0], [3, 0, 0], [4, 5, 6]]), np.array([[7, 8, 9, 1, 0]])]
    with strategy_of(replicas).scope():
        model = keras.Sequential([keras.layers.Embedding(10, 1, mask_zero=True)])
        model(ids[0])
        model.set_weights([np.arange(10.0)[:, None]])
        evaluator, calls = watched(model, Batches([(x, -x) for x in ids]))
    evaluator.evaluate()
    assert rows_of(calls[0][0]) == [[-1, -2], [-3], [-4, -5, -6], [-7, -8, -9, -1]]
    np.testing.assert_array_equal(np.concatenate(calls[0][1])[:, 0], -np.concatenate(calls[0][0]))


@pytest.mark.parametrize("plan", ["graph", "eager"])
def test_ragged_rows_come_as_an_array_for_each_example(strategy_of, plan):
    rows = [[1.0, 2], [3, 4], [5], [], [6, 7, 8]]
    data = tf.data.Dataset.from_tensor_slices((tf.ragged.constant(rows), Y[:5])).batch(4)
    evaluator, calls = watched(Doubling(), data, strategy=strategy_of(2), plan=plan)
    evaluator.evaluate()
    assert rows_of(calls[0][1] / 2) == rows


def test_sample_weights_reach_the_function_or_are_refused():
    def total(labels, predictions, sample_weight):
        return predictions[:, 0] @ sample_weight

    data = ArraySource((X, Y, X[:, 1]), 4)
    evaluator = orbitlite.Evaluator(
        Doubling(), lambda _, p: p, data, metrics=[OverAllExamples(total)]
    )
    assert evaluator.evaluate()["total"] == 2 * X[:, 0] @ X[:, 1]
    with pytest.raises(ValueError, match="parameter `sample_weight`"):
        watched(Doubling(), data)


@pytest.mark.parametrize(
    ("result", "message"), [(None, "Return a number"), ({"loss": 1}, "would be called 'loss'")]
)
def test_a_result_that_cannot_be_reported_is_refused(result, message):
    data, metrics = ArraySource((X, Y), 9), [OverAllExamples(lambda *_: result)]
    with pytest.raises(ValueError, match=message):
        orbitlite.Evaluator(Doubling(), no_loss, data, metrics=metrics, plan="eager").evaluate()


def test_the_name_is_that_of_the_function():
    functions = [lambda *_: 0, functools.partial(no_loss)]
    assert [OverAllExamples(function).name for function in functions] == ["lambda", "no_loss"]
    with pytest.raises(ValueError, match="`function`"):
        OverAllExamples("f1")


@pytest.mark.thorough
def test_a_trainer_skips_it_and_an_evaluator_sees_the_averages_and_chunked_logits(keras):
    ids, calls = np.arange(12).reshape(4, 3) % 5, []
    model = keras.Sequential([keras.layers.Embedding(5, 2), keras.layers.Dense(5)])
    model(ids)
    loss, data = orbitlite.losses.ChunkedCrossentropy(), ArraySource((ids, ids), 3)
    metrics = [OverAllExamples(lambda _, logits: calls.append(logits) or 0, "score")]
    options, optimizer = orbitlite.TrainerOptions(ema_decay=0.5), keras.optimizers.SGD(1.0)
    trainer = orbitlite.Trainer(model, optimizer, loss, data, metrics=metrics, options=options)
    assert "score" not in trainer.train(2)
    orbitlite.Evaluator(model, loss, data, metrics=metrics, weights=trainer.averages).evaluate()
    for variable, average in trainer.averages:
        variable.assign(average)
    (logits,) = calls
    np.testing.assert_allclose(logits, model(ids), atol=1e-6)


@pytest.mark.parametrize(
    "plan", ["graph", *(pytest.param(p, marks=pytest.mark.thorough) for p in ("eager", "xla_step"))]
)
def test_an_example_counts_once_where_every_replica_sees_the_whole_batch(strategy_of, plan):
    def centered(labels, predictions):
        return tf.square(predictions - tf.reduce_mean(predictions, axis=0))

    metrics = [OverAllExamples(lambda _, predictions: predictions, "rows")]
    data, settings = ArraySource((X, Y), 4), {"strategy": strategy_of(4), "plan": plan}
    evaluator = orbitlite.Evaluator(Doubling(), centered, data, metrics=metrics, **settings)
    results = evaluator.evaluate()
    assert results["loss"] == pytest.approx(8 / 9 * np.var(2 * X[:4, 0]))
    np.testing.assert_array_equal(results["rows"], 2 * X)


@pytest.mark.thorough
def test_an_example_counts_once_beside_a_metric_that_needs_the_whole_batch(strategy_of):
    def top(labels, predictions):
        return tf.reduce_max(predictions)

    metrics = [top, OverAllExamples(lambda labels, _: labels, "labels")]
    data, strategy = ArraySource((X, Y), 4), strategy_of(2)
    evaluator = orbitlite.Evaluator(Doubling(), no_loss, data, metrics=metrics, strategy=strategy)
    np.testing.assert_array_equal(evaluator.evaluate()["labels"], Y)


def test_a_controller_writes_an_array_as_a_histogram(tmp_path):
    data, metrics = ArraySource((X, Y), 9), [OverAllExamples(lambda _, p: p[0], "row")]
    evaluator = orbitlite.Evaluator(Doubling(), no_loss, data, metrics=metrics, plan="eager")
    step = tf.Variable(0, dtype=tf.int64)
    orbitlite.Controller(
        global_step=step, evaluator=evaluator, eval_summary_dir=tmp_path
    ).evaluate()
    records = tf.data.TFRecordDataset([*map(str, tmp_path.glob("events.*"))]).as_numpy_iterator()
    values = [v for record in records for v in tf.compat.v1.Event.FromString(record).summary.value]
    kinds = {value.tag: value.metadata.plugin_data.plugin_name for value in values}
    assert (kinds["loss"], kinds["row"]) == ("scalars", "histograms")
