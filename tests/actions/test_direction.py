"""Whether a metric is to rise or to fall follows from its kind or its name, or is an error."""

import types

import numpy as np
import pytest

import orbitlite
from orbitlite._base.direction import higher_is_better
from tests._keras import models
from tests._keras.models import X

LABELS = (X[:, :2] > 0).astype("float32")


def reporting(**metrics):
    return types.SimpleNamespace(metric_objects=lambda: metrics)


LOWER = """loss val_loss dice_loss out_1_loss mae val_root_mean_squared_error error_rate perplexity
eval/wer FalseNegatives negative_log_likelihood sparse_categorical_crossentropy top5_error"""
HIGHER = """accuracy val_acc auc_1 f1 F1Score r2_score mean_iou mIoU ndcg@10 rougeL bleu4 top5_acc
recall_at_false_positive_rate true_negatives"""
UNKNOWN = "m score lossy accord neg_mean_squared_error accuracy_drop error_accuracy loss/dice"


def test_well_known_names_have_their_direction():
    assert [name for name in LOWER.split() if higher_is_better(name)] == []
    assert [name for name in HIGHER.split() if not higher_is_better(name)] == []


@pytest.mark.parametrize("name", UNKNOWN.split())
def test_a_name_in_doubt_is_an_error_that_names_the_setting(name):
    with pytest.raises(ValueError, match=f"`higher_is_better`.*{name}"):
        higher_is_better(name)


def test_every_stock_metric_has_a_direction_whatever_its_name(keras):
    falling = ("Error", "Crossentropy", "Hinge", "False", "Divergence", "Poisson")
    neutral = {"Metric", "Mean", "Sum", "MeanMetricWrapper", "MeanTensor"}
    for name, kind in vars(keras.metrics).items():
        if isinstance(kind, type) and name not in neutral:
            evaluator = reporting(m=object.__new__(kind))
            is_falling = any(word in name for word in falling)
            assert higher_is_better("val_m", evaluator) != is_falling, name


def test_the_kind_outranks_the_name_unless_it_could_hold_anything(keras):
    class Complement(keras.metrics.Recall):
        def result(self):
            return 1 - super().result()

    wrapper = keras.metrics.MeanMetricWrapper
    evaluator = reporting(
        accuracy=keras.metrics.MeanAbsoluteError(name="accuracy"),
        cosine_similarity=keras.losses.cosine_similarity,
        huber=keras.losses.Huber(),
        a=wrapper(keras.metrics.binary_accuracy, name="a"),
        b=wrapper(keras.losses.huber, name="b"),
        reward=keras.metrics.Mean(name="reward"),
        c=Complement(name="c"),
    )
    names = ["accuracy", "cosine_similarity", "huber", "a", "b", "reward"]
    assert [name for name in names if higher_is_better(name, evaluator)] == ["a", "reward"]
    with pytest.raises(ValueError, match="higher_is_better"):
        higher_is_better("c", evaluator)


def with_plain_names(keras, **settings):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "sigmoid")])
    metrics = [keras.metrics.MeanAbsoluteError(name="m"), keras.metrics.AUC(name="pr")]
    metrics.append(keras.metrics.MeanMetricWrapper(lambda y, y_pred: y - y_pred, name="odd"))
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=metrics, **settings)
    return models.seeded(model)


@pytest.mark.costly
@pytest.mark.parametrize("name, best", [("val_loss", np.argmin), ("val_pr", np.argmax)])
def test_fit_keeps_the_best_checkpoint_and_not_the_worst(keras, name, best, tmp_path):
    settings = {"model_dir": tmp_path, "keep_best": 1, "validation_data": (X, LABELS), "verbose": 0}
    model = with_plain_names(keras)
    with pytest.raises(ValueError, match="`higher_is_better`.*'odd'"):
        orbitlite.fit(model, X, LABELS, best_metric="odd", **settings)
    assert not model.optimizer.iterations.numpy()
    settings |= {"best_metric": name, "checkpoint_every_steps": 1}
    history = orbitlite.fit(model, X, LABELS, 37, 5, **settings).history
    assert best(history[name]) == 4
    assert sorted(path.name for path in tmp_path.glob("ckpt-*")) == ["ckpt-3", "ckpt-4", "ckpt-5"]


def test_early_stopping_in_model_fit_knows_metrics_that_are_not_built_yet(keras):
    def fit(*names):
        stoppers = [orbitlite.actions.EarlyStopping(name, patience=1) for name in names]
        hooks = [orbitlite.callbacks.RunActions(stoppers)]
        model = with_plain_names(keras, run_eagerly=True)
        return model.fit(X, LABELS, 37, 3, 0, hooks, validation_data=(X, LABELS)).epoch

    assert fit("loss", "m", "pr") == [0, 1, 2]
    with pytest.raises(ValueError, match="`higher_is_better`.*'odd'"):
        fit("odd")


def test_early_stopping_of_a_lambda_needs_a_direction():
    with pytest.raises(ValueError, match="`higher_is_better`"):
        orbitlite.actions.EarlyStopping(lambda output: output["loss"])


@pytest.mark.parametrize("goal", [{"goal": "the highest loss"}, {}])
def test_a_saved_state_that_wanted_a_rising_loss_does_not_stop_a_falling_one(goal):
    stopper = orbitlite.actions.EarlyStopping("loss", patience=3)
    stopper.set_state({"best_value": 9.0, "misses": 2, **goal})
    for loss in (3.0, 2.0, 1.0):
        stopper({"loss": loss})
    assert stopper.get_state() == {"best_value": 1.0, "misses": 0, "goal": "the lowest loss"}
