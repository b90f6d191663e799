"""The public cross-entropy loss that the engine computes a chunk of tokens at a time."""

import numbers

import tensorflow as tf

from orbitlite._base.checks import check_count, is_between, require
from orbitlite._base.types import Json, Model, Nest
from orbitlite._compat import layer_calls
from orbitlite._compat.detect import is_keras

_MEAN = "sum_over_batch_size"
_REDUCTIONS = (_MEAN, "mean", "auto", "mean_with_sample_weight", "sum")  # The first three agree.


class ChunkedCrossentropy:
    """`SparseCategoricalCrossentropy(from_logits=True)`, without ever holding all the logits.

    A Trainer, an Evaluator and `orbitlite.fit` compute the model's last layer (its head), the loss
    and their gradients a chunk of tokens at a time. With `plan="eager"` they hold all the logits.
    Anywhere else, this is an ordinary loss function, which raises if it has another `reduction`
    than the default. It is refused beside a custom `compute_loss` or `train_step`.

    Masks, sample weights and a frozen head work. So do metrics that are a mean over tokens:
    accuracy, cross-entropy, a function, and keras-hub's `Perplexity`. Other metrics are refused.
    To load a model saved with this loss, pass it in `custom_objects`, or use `compile=False`.

    On a mesh, each device takes chunks from its own rows, and a rule may split the head's
    vocabulary. The head's weights are read once a batch, and their gradient is summed once a chunk.

    Args:
        head: The layer that makes the logits from each position by itself, or its name. None finds
            a Dense layer or a tied embedding. It may use other layers' weights, such as a matrix
            that it gets as an argument.
        ignore_class: A label whose positions count for nothing, such as that of padding.
        label_smoothing: The share of each label that is spread evenly over all classes, in [0, 1).
        reduction: As in Keras. The default divides the weighted sum by the number of positions
            that are neither masked nor ignored, even if their sample weight is 0. If the sample
            weights mark an answer's tokens, use `"mean_with_sample_weight"`, which divides by the
            sum of the weights. `"sum"` does not divide.
        chunk_size: The tokens in a chunk. By default 1,024, or as many as make 32 MiB of logits if
            that is more. Fewer need less memory and more time.

    Examples:
        >>> model = keras.Sequential([keras.layers.Embedding(50, 8), keras.layers.Dense(50)])
        >>> model.compile("adam", orbitlite.losses.ChunkedCrossentropy(ignore_class=0))
        >>> model.loss([1, 0], tf.zeros([2, 50])).numpy().round(2)
        array([3.91, 0.  ], dtype=float32)
    """

    __name__ = "chunked_crossentropy"  # Keras names a loss function by this.

    def __init__(
        self,
        head: Model | str | None = None,
        ignore_class: int | None = None,
        label_smoothing: float = 0.0,
        *,
        reduction: str = _MEAN,
        chunk_size: int | None = None,
    ) -> None:
        is_head = isinstance(head, str | None) or is_keras(head, "layers.Layer")
        require("head", head, is_head, "Use a layer of the model, its name, or None to find it")
        is_class = isinstance(ignore_class, numbers.Integral | None)
        remedy = "Use a whole number, or None to ignore no class"
        require("ignore_class", ignore_class, is_class and ignore_class is not True, remedy)
        is_share = label_smoothing == 0 or is_between(label_smoothing, 0, 1)
        require("label_smoothing", label_smoothing, is_share, "Use a number in [0, 1)")
        remedy = f'Use "{_MEAN}", "mean_with_sample_weight" or "sum"'
        require("reduction", reduction, reduction in _REDUCTIONS, remedy)
        check_count("chunk_size", chunk_size, or_none="the default")
        self.head = head
        self.ignore_class = ignore_class
        self.label_smoothing = label_smoothing
        self.reduction = _MEAN if reduction in _REDUCTIONS[:3] else reduction
        self.chunk_size = chunk_size

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Nest, y_pred: Nest) -> tf.Tensor:
        """Returns the loss of each position, for a caller that takes their mean."""
        if self.reduction != _MEAN:
            raise ValueError(
                f"`reduction` is {self.reduction!r}, which `model.fit`, `model.evaluate` and a "
                "direct call would ignore. Pass this loss to a Trainer or an Evaluator, use "
                "`orbitlite.fit` or `orbitlite.evaluate`, or use SparseCategoricalCrossentropy."
            )
        return self.per_position(y_true, y_pred)

    def per_position(self, y_true: Nest, y_pred: Nest) -> tf.Tensor:
        """Returns the loss of each position, with a mask that leaves out `ignore_class`."""
        logits = tf.convert_to_tensor(y_pred)
        logits = tf.cast(logits, tf.float64 if logits.dtype == tf.float64 else tf.float32)
        labels, mask = labels_of(y_true, logits.shape, self.ignore_class)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        if self.label_smoothing:
            right = tf.gather(logits, labels, batch_dims=labels.shape.rank)
            losses += self.label_smoothing * (right - tf.reduce_mean(logits, axis=-1))
        return layer_calls.masked(losses if mask is None else tf.where(mask, losses, 0.0), mask)

    def get_config(self) -> dict[str, Json]:
        """Returns the constructor's arguments, for Keras to save with a compiled model."""
        head = self.head if isinstance(self.head, str | None) else self.head.name
        return {**vars(self), "head": head}

    @classmethod
    def from_config(cls, config: dict[str, Json]) -> "ChunkedCrossentropy":
        """Returns the loss that `get_config` described."""
        return cls(**config)


def chunked_loss_in(loss: object) -> ChunkedCrossentropy | None:
    """Returns the `ChunkedCrossentropy` that `loss` is, or wraps as `compile` does, or None."""
    inner = getattr(loss, "fn", loss) if is_keras(loss, "losses.Loss") else loss
    return inner if isinstance(inner, ChunkedCrossentropy) else None


def reduction_of(loss: Nest) -> str | None:
    """Returns the `reduction` of a Keras loss or a `ChunkedCrossentropy`. None for a function."""
    if (chunked := chunked_loss_in(loss)) and chunked.reduction != _MEAN:
        return chunked.reduction
    return loss.reduction if is_keras(loss, "losses.Loss") else None


def labels_of(y_true: Nest, logits: tf.TensorShape, ignore_class: int | None) -> tuple[Nest, Nest]:
    """Returns int32 labels with 0 for `ignore_class`, and a mask of the other positions or None."""
    labels = tf.convert_to_tensor(y_true)
    if labels.shape.rank == logits.rank and labels.shape[-1] == 1:
        labels = tf.squeeze(labels, -1)
    if not labels.shape.is_compatible_with(logits[:-1]):
        raise ValueError(
            f"ChunkedCrossentropy has labels of shape {labels.shape} for logits of shape {logits}. "
            "Give the index of a class for each position, not one-hot rows."
        )
    labels.set_shape(logits[:-1])
    labels = tf.cast(labels, tf.int32)
    if ignore_class is None:
        return labels, None
    mask = tf.not_equal(labels, ignore_class)
    return labels * tf.cast(mask, tf.int32), mask
