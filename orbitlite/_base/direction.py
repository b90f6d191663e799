"""Tells whether a higher or a lower value of a metric is the better one.

A wrong guess keeps the worst checkpoint or stops a run that is improving, so an ambiguous metric
raises an error that asks for `higher_is_better`.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from orbitlite._compat import compiled, metrics
from orbitlite._compat.detect import is_keras

_T = TypeVar("_T")

# Each pattern matches whole words of a name that `_direction_of` has split.
_LOWER = re.compile(
    r"\b(loss|losses|cost|err|errors?|mae|mse|rmse|msle|rmsle|mape|smape|nll|xent|bce|cce"
    r"|cross ?entropy|log ?loss|log ?cosh|hinge|huber|poisson|kld?|divergence|perplexity|ppl"
    r"|bits per \w+|bpb|bpc|wer|cer|eer|ece|brier|fid|lpips|edit distance|regret|miss rate"
    r"|false (positive|negative)s?|fpr|fnr)\b"
)
_HIGHER = re.compile(
    r"\b(acc|accuracy|auc|auroc|auprc|precision|recall|sensitivity|specificity|f (1|2|beta|score)"
    r"|fbeta|fscore|r 2|r squared|m?iou|jaccard|dice|ndcg|mrr|reciprocal rank|hit rate|hits|bleu"
    r"|rouge|rougel|meteor|chrf|exact match|psnr|ssim|pearsonr?|spearmanr?|correlation|mcc|kappa"
    r"|cosine similarity|reward|true (positive|negative)s?|tpr|tnr)\b"
)
# These turn a metric round, or make another quantity of it: "neg_mse", "accuracy_drop".
_DOUBTFUL = re.compile(
    r"\b(neg|negated|(?<!true )(?<!false )negative|minus|inv|inverse"
    r"|drop|gap|gain|delta|diff|reduction|improvement|std|variance)\b"
)


def higher_is_better(name: str, evaluator: object = None) -> bool:
    """Returns whether a higher value of the result `name` is the better one.

    The metric's class decides, so lower is better for `MeanAbsoluteError`. Where there is no
    metric object, or one such as `Mean` that could hold anything, the words of `name` decide.
    The metric is looked up in `evaluator.metric_objects()`, if that method exists.
    """
    known = evaluator.metric_objects() if hasattr(evaluator, "metric_objects") else {}
    metric = look_up(name, known, None)
    for description in itertools.chain(_kinds_of(metric), [name]):
        if (is_higher := _direction_of(description)) is not None:
            return is_higher
    raise ValueError(
        f"`higher_is_better` is not set, and it is not known whether a higher or a lower {name!r} "
        "is better. Set `higher_is_better` to True or False."
    )


def look_up(name: str, results: Mapping[str, _T], default: _T) -> _T:
    """Returns `results[name]`. Failing that, it tries `name` without `val_`, and then `default`."""
    return results.get(name, results.get(name.removeprefix("val_"), default))


def _kinds_of(metric: Any) -> Iterator[str]:
    """Yields names that say what a metric object or function computes, the most exact first."""
    if metric is None:
        return
    if not is_keras(metric, "metrics.Metric"):
        # The loss `cosine_similarity` is the negative of the metric of that name.
        is_stock_loss = compiled.is_stock(metric) and ".losses" in metric.__module__
        is_loss = is_stock_loss or is_keras(metric, "losses.Loss")
        yield "loss" if is_loss else getattr(metric, "__name__", type(metric).__name__)
        return
    for cls in type(metric).__mro__:
        yield cls.__name__
        if "result" in vars(cls) and not compiled.is_stock(cls):
            return  # It may return anything, whatever its base class measures.
    yield from _kinds_of(metrics.wrapped_function(metric))


def _direction_of(name: str) -> bool | None:
    # "val/MeanIoU@10" becomes "val mean iou 10".
    words = " ".join(re.findall(r"IoU|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
    # In "recall_at_false_positive_rate", what follows "at" is only a threshold.
    words = words.partition(" at ")[0].replace("negative log likelihood", "nll")
    if _DOUBTFUL.search(words):
        return None
    is_lower, is_higher = bool(_LOWER.search(words)), bool(_HIGHER.search(words))
    if is_lower and is_higher:  # "dice_loss" is a loss, but "error_accuracy" could be either.
        return False if words.endswith(" loss") else None
    return is_higher if is_lower or is_higher else None
