"""Stateless equivalents of TensorFlow's stateful random ops, with the same distributions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from orbitlite._graph import row_draws
from orbitlite._graph.row_draws import keyed_ops

# An op's inputs and attributes by name, as for `tf.raw_ops`.
Arguments = Mapping[str, Any]

_ALGORITHM = tf.random.Algorithm.AUTO_SELECT.value


class Candidates(NamedTuple):
    """What TensorFlow's candidate samplers return."""

    sampled_candidates: tf.Tensor
    true_expected_count: tf.Tensor
    sampled_expected_count: tf.Tensor


def has_equivalent(op_type: str, arguments: Arguments) -> bool:
    is_elsewhere = arguments.get("vocab_file") or arguments.get("num_shards", 1) > 1
    return op_type in EQUIVALENTS and not is_elsewhere  # As a sampler's weights may be.


def state_words(seed: Any, count: int, dtype: tf.DType) -> tf.Tensor:
    """Returns numbers that can stand for the state of a Keras or a TensorFlow generator."""
    low, high = tf.constant(0, dtype), tf.constant(2**31 - 1, dtype)
    return tf.raw_ops.StatelessRandomUniformInt(shape=[count], seed=seed, minval=low, maxval=high)


def _twin(op_type: str, names: str) -> Callable[[tf.Tensor, Arguments], Any]:
    """Returns the equivalent that passes the arguments `names` on to the stateless `op_type`."""
    twin = getattr(tf.raw_ops, op_type)
    return lambda seed, given: twin(seed=seed, **{name: given[name] for name in names.split()})


def _counting_twin(function: str, names: str) -> Callable[[tf.Tensor, Arguments], Any]:
    """Like `_twin`, for a stateless op that takes a key and a counter in place of a seed.

    The op's `function` is looked up at each call, since `row_draws` may have replaced it.
    """

    def draw(seed: tf.Tensor, given: Arguments) -> Any:
        key, counter = keyed_ops.stateless_random_get_key_counter(seed)
        arguments = {name: given[name] for name in names.split()}
        return getattr(keyed_ops, function)(key=key, counter=counter, alg=_ALGORITHM, **arguments)

    return draw


def _gamma(seed: tf.Tensor, given: Arguments) -> Any:
    shape = _whole(given["shape"], given["alpha"])
    return tf.random.stateless_gamma(shape, seed, given["alpha"], dtype=given["alpha"].dtype)


def _poisson(seed: tf.Tensor, given: Arguments) -> Any:
    shape = _whole(given["shape"], given["rate"])
    return tf.random.stateless_poisson(shape, seed, given["rate"], given["dtype"])


def _whole(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    """The stateful ops draw `shape` values for each parameter. Their twins take the whole shape."""
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], axis=0)


def _candidates(distribution: Callable[..., Any], seed: tf.Tensor, given: Arguments) -> Any:
    """Replaces a candidate sampler: returns the sample and the expected counts.

    `distribution` returns the quantile function, and the one that gives a class's probability.
    """
    count, (quantile, probability) = given["num_sampled"], distribution(given)
    # The seeds next to the given one are other ops'.
    seed = state_words(row_draws.for_all_rows(seed), 2, tf.int64)

    def draw(number: tf.Tensor) -> tf.Tensor:
        uniform = tf.random.stateless_uniform
        return quantile(uniform([count], seed + tf.stack([0, number]), dtype=tf.float64))

    drawn = draw(tf.constant(0, tf.int64))
    sample, tries = drawn, tf.constant(count, tf.float64)
    if given["unique"]:
        if count > given["range_max"]:
            raise ValueError(
                f"A sampler with `unique=True` cannot draw {count} of {given['range_max']} "
                "classes. Lower its `num_sampled`."
            )
        (drawn,) = tf.while_loop(
            lambda drawn: tf.size(tf.unique(drawn).y) < count,
            lambda drawn: [tf.concat([drawn, draw(tf.size(drawn, tf.int64))], axis=0)],
            [drawn],
            shape_invariants=[tf.TensorShape([None])],
        )
        distinct, ranks = tf.unique(drawn)
        sample, tries = distinct[:count], tf.cast(tf.argmax(ranks == count - 1) + 1, tf.float64)

    def expected_count(classes: Any) -> tf.Tensor:
        chance = probability(tf.cast(classes, tf.int64))
        at_least_once = -tf.math.expm1(tries * tf.math.log1p(-chance))
        return tf.cast(tf.where(tries == count, chance * count, at_least_once), tf.float32)

    sample = tf.ensure_shape(sample, [count])
    return Candidates(sample, expected_count(given["true_classes"]), expected_count(sample))


def _uniform_classes(given: Arguments) -> tuple[Callable[..., Any], Callable[..., Any]]:
    size = given["range_max"]
    return (
        lambda share: tf.cast(share * size, tf.int64),
        lambda classes: tf.ones_like(classes, tf.float64) / size,
    )


def _log_uniform_classes(given: Arguments) -> tuple[Callable[..., Any], Callable[..., Any]]:
    size, scale = given["range_max"], np.log1p(given["range_max"])
    return (
        lambda share: tf.cast(tf.math.expm1(share * scale), tf.int64) % size,
        lambda classes: tf.math.log1p(1 / tf.cast(classes + 1, tf.float64)) / scale,
    )


def _unigram_classes(given: Arguments) -> tuple[Callable[..., Any], Callable[..., Any]]:
    weights = np.power(given["unigrams"], given["distortion"], dtype=np.float64)
    weights = np.pad(weights / weights.sum(), (given["num_reserved_ids"], 0))
    bounds, chances = tf.constant(np.cumsum(weights)[:-1]), tf.constant(weights)
    return (
        lambda share: tf.searchsorted(bounds, share, "right", tf.int64),
        lambda classes: tf.gather(chances, classes),
    )


# By the type of a stateful op, a function of a `(2,)` seed and the op's arguments.
EQUIVALENTS: dict[str, Callable[[tf.Tensor, Arguments], Any]] = {
    "RandomUniform": _counting_twin("stateless_random_uniform_v2", "shape dtype"),
    "RandomUniformInt": _counting_twin("stateless_random_uniform_int_v2", "shape minval maxval"),
    "RandomStandardNormal": _counting_twin("stateless_random_normal_v2", "shape dtype"),
    "TruncatedNormal": _counting_twin("stateless_truncated_normal_v2", "shape dtype"),
    "Multinomial": lambda seed, given: tf.random.stateless_categorical(
        given["logits"], given["num_samples"], seed, given["output_dtype"]
    ),
    "StatefulRandomBinomial": _twin("StatelessRandomBinomial", "shape counts probs dtype"),
    "SampleDistortedBoundingBoxV2": _twin(
        "StatelessSampleDistortedBoundingBox",
        "image_size bounding_boxes min_object_covered aspect_ratio_range area_range max_attempts "
        "use_image_if_no_bounding_boxes",
    ),
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "RandomShuffle": _counting_twin("stateless_shuffle", "value"),
    "UniformCandidateSampler": functools.partial(_candidates, _uniform_classes),
    "LogUniformCandidateSampler": functools.partial(_candidates, _log_uniform_classes),
    "FixedUnigramCandidateSampler": functools.partial(_candidates, _unigram_classes),
}
