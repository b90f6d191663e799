"""Whether a metric is to rise or to fall follows from its kind or its name, or is an error."""

import types

import pytest

from orbitlite._base.direction import higher_is_better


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
