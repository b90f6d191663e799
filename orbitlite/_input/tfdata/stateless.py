"""Stateless equivalents of TensorFlow's stateful random ops, with the same distributions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_PHILOX = tf.random.Algorithm.PHILOX.value


def equivalent_of(op: tf.Operation) -> Callable[..., Any] | None:
    """Returns a function of `op`, a `(2,)` seed and the op's inputs that replaces it, or None."""
    is_fixed = op.type == "FixedUnigramCandidateSampler"
    if is_fixed and (op.get_attr("vocab_file") or op.get_attr("num_shards") > 1):
        return None
    return _EQUIVALENTS.get(op.type)


def _renamed(op: tf.Operation, seed: tf.Tensor, *inputs: tf.Tensor) -> Any:
    """Replaces an op whose stateless twin has the same arguments, besides the seed."""
    twin, *attributes = _TWINS[op.type]
    arguments = dict(zip((each.name for each in op.op_def.input_arg), inputs, strict=True))
    arguments |= {name: op.get_attr(name) for name in attributes}
    return getattr(tf.raw_ops, twin)(seed=seed, **arguments)


def _gamma(op: tf.Operation, seed: tf.Tensor, shape: tf.Tensor, alpha: tf.Tensor) -> Any:
    return tf.raw_ops.StatelessRandomGammaV2(shape=_whole(shape, alpha), seed=seed, alpha=alpha)


def _poisson(op: tf.Operation, seed: tf.Tensor, shape: tf.Tensor, rate: tf.Tensor) -> Any:
    return tf.random.stateless_poisson(_whole(shape, rate), seed, rate, op.get_attr("dtype"))


def _whole(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    """The stateful ops draw `shape` values for each parameter. Their twins take the whole shape."""
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], axis=0)


def _binomial(op: tf.Operation, seed: tf.Tensor, *inputs: tf.Tensor) -> Any:
    _generator, _algorithm, shape, counts, probs = inputs
    return tf.raw_ops.StatelessRandomBinomial(
        shape=shape, seed=seed, counts=counts, probs=probs, dtype=op.get_attr("dtype")
    )


def _shuffle(op: tf.Operation, seed: tf.Tensor, value: tf.Tensor) -> Any:
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    return tf.raw_ops.StatelessShuffle(value=value, key=key, counter=counter, alg=_PHILOX)


def _candidates(op: tf.Operation, seed: tf.Tensor, true_classes: tf.Tensor) -> Any:
    """Replaces a candidate sampler: returns the sample and the expected counts."""
    count, (quantile, probability) = op.get_attr("num_sampled"), _class_distribution(op)

    def draw(number: Any) -> tf.Tensor:
        uniform = tf.raw_ops.StatelessRandomUniform
        return quantile(uniform(shape=[count], seed=seed + tf.stack([0, number]), dtype=tf.float64))

    drawn = draw(tf.constant(0, tf.int64))
    sample, tries = drawn, tf.constant(count, tf.float64)
    if op.get_attr("unique"):
        (drawn,) = tf.while_loop(
            lambda drawn: tf.size(tf.unique(drawn).y) < count,
            lambda drawn: [tf.concat([drawn, draw(tf.size(drawn, tf.int64))], axis=0)],
            [drawn],
            shape_invariants=[tf.TensorShape([None])],
        )
        distinct, ranks = tf.unique(drawn)
        sample, tries = distinct[:count], tf.cast(tf.argmax(ranks == count - 1) + 1, tf.float64)

    def expected_count(classes: tf.Tensor) -> tf.Tensor:
        chance = probability(classes)
        at_least_once = -tf.math.expm1(tries * tf.math.log1p(-chance))
        return tf.cast(tf.where(tries == count, chance * count, at_least_once), tf.float32)

    return sample, expected_count(true_classes), expected_count(sample)


def _class_distribution(op: tf.Operation) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns a sampler's quantile function, and the function that gives a class's probability."""
    size = op.get_attr("range_max")
    if op.type == "UniformCandidateSampler":
        return (
            lambda share: tf.cast(share * size, tf.int64),
            lambda classes: tf.ones_like(classes, tf.float64) / size,
        )
    if op.type == "LogUniformCandidateSampler":
        scale = np.log1p(size)
        return (
            lambda share: tf.cast(tf.math.expm1(share * scale), tf.int64) % size,
            lambda classes: tf.math.log1p(1 / tf.cast(classes + 1, tf.float64)) / scale,
        )
    weights = np.power(op.get_attr("unigrams"), op.get_attr("distortion"))
    weights = np.pad(weights / weights.sum(), (op.get_attr("num_reserved_ids"), 0))
    bounds, chances = tf.constant(np.cumsum(weights)[:-1]), tf.constant(weights)
    return (
        lambda share: tf.searchsorted(bounds, share, "right", tf.int64),
        lambda classes: tf.gather(chances, classes),
    )


# The stateless twin of an op, and the attributes that it shares with that.
_TWINS = {
    "RandomUniform": ("StatelessRandomUniform", "dtype"),
    "RandomUniformInt": ("StatelessRandomUniformInt",),
    "RandomStandardNormal": ("StatelessRandomNormal", "dtype"),
    "TruncatedNormal": ("StatelessTruncatedNormal", "dtype"),
    "Multinomial": ("StatelessMultinomial", "output_dtype"),
    "SampleDistortedBoundingBoxV2": (
        "StatelessSampleDistortedBoundingBox",
        *("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes"),
    ),
}
_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_TWINS, _renamed),
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "RandomShuffle": _shuffle,
    "StatefulRandomBinomial": _binomial,
    "UniformCandidateSampler": _candidates,
    "LogUniformCandidateSampler": _candidates,
    "FixedUnigramCandidateSampler": _candidates,
}
