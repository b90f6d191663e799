"""Gives each example the random numbers that it would get on one device, on any plan.

A step's batch may be split into shards: over replicas, accumulated batches and micro-batches.
`shard_seed` makes a seed that differs for each shard, so no use of it can correlate two shards.
When that very tensor reaches one of TensorFlow's common stateless ops, the op draws from the whole
batch's seed instead, and skips the values of the rows before the shard.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.tensor_util import try_evaluate_constant
from tensorflow.python.ops import gen_stateless_random_ops as seeded_ops
from tensorflow.python.ops import gen_stateless_random_ops_v2 as keyed_ops
from tensorflow.python.ops import while_loop

from orbitlite._compat.patches import PerThread, patched
from orbitlite._graph import philox

SEED_RANGE = 2**31 - 1  # XLA keeps only 32 bits of each half of a seed, and reads no sign.
_SHARD_STRIDE = 889_516_851  # An irrational share of that range, whose multiples stay far apart.
_FAR = 1 << 40  # More values than any array has.
_ALGORITHMS = (philox.ALGORITHM, tf.random.Algorithm.AUTO_SELECT.value)

# Within `in_use`, tells whether XLA may compile an op that is made now.
_may_compile: PerThread[Callable[[], bool] | None] = PerThread(None)
_is_in_loop = PerThread(False)
_while_loop, _key_and_counter = while_loop.while_loop, keyed_ops.stateless_random_get_key_counter
_multinomial = seeded_ops.stateless_multinomial


@dataclasses.dataclass
class ShardSeed:
    """A shard's `seed`, and what an op needs to draw the whole batch's numbers instead.

    Attributes:
        whole: The whole batch's seed.
        position: The shard's first row in the batch and its number of rows, or None if it is whole.
        may_share: Whether a draw that has no axis for the rows is meant for the whole batch. In a
            loop it may be one example's.
        shapes: The shape of each draw from `whole`. None for a scalar that is the shard's own.
    """

    seed: tf.Tensor
    whole: tf.Tensor
    position: tf.Tensor | None
    may_share: bool
    shapes: list[tf.Tensor | None] = dataclasses.field(default_factory=list)

    def traced_shapes(self) -> list[tf.TensorShape | None]:
        """Returns the values of `shapes`, with None for each draw that no split would keep."""
        known = (None if shape is None else try_evaluate_constant(shape) for shape in self.shapes)
        shapes = [None if sizes is None else tf.TensorShape(sizes) for sizes in known]
        # An op that draws from `whole` leaves the key that was made of `seed` unread.
        others = (
            op
            for op in _readers(self.seed)
            if op.type != "StatelessRandomGetKeyCounter" or _readers(op.outputs[0])
        )
        return [*shapes, *(None for _ in others)]

    def skipped(self, shape: tf.Tensor) -> tf.Tensor | None:
        """Records a draw of `shape`, and returns how many values of the stream come before it."""
        known = philox.static_shape(shape)
        is_shared = self.may_share and known.rank == 0
        self.shapes.append(shape if known.rank != 0 or is_shared else None)
        if self.position is None or is_shared:
            return None
        start, rows = tf.unstack(tf.cast(self.position, tf.int64))
        if known.rank == 0:
            return start * _FAR
        sizes, rows, stride = tf.cast(shape, tf.int64), tf.maximum(rows, 1), _FAR
        if self.may_share and (known.rank or 0) > 1 and known[0] == 1:  # As with a `noise_shape`.
            stride = tf.cast(tf.reduce_any(sizes == rows), tf.int64) * _FAR
        return start * tf.where(sizes[0] % rows == 0, tf.reduce_prod(sizes) // rows, stride)


def _readers(tensor: tf.Tensor) -> list[tf.Operation]:
    # The gradient of a branch wraps all of the branch's tensors.
    return [op for op in tensor.consumers() if op.type != "OptionalFromValue"]


def shard_seed(whole: tf.Tensor, position: tf.Tensor | None, may_share: bool) -> ShardSeed:
    """Derives a shard's seed from the `whole` batch's. See `ShardSeed` for the arguments."""
    own = whole
    if position is not None:
        moved = tf.cast(whole, tf.int64) + tf.cast(position, tf.int64) * [_SHARD_STRIDE, 0]
        own = tf.cast(moved % SEED_RANGE, tf.int32)
    result = ShardSeed(tf.identity(own), whole, position, may_share and not _is_in_loop.value)
    result.seed.of_shard = result
    return result


def for_all_rows(seed: tf.Tensor) -> tf.Tensor:
    """Returns the seed for a draw that all examples share, such as a sample of negative classes."""
    shard = getattr(seed, "of_shard", None)
    return shard.whole if shard and shard.may_share else seed


@contextlib.contextmanager
def in_use(may_compile: Callable[[], bool]) -> Iterator[None]:
    """Context manager in which this thread's stateless ops draw alike on any plan and split.

    `may_compile` tells whether XLA may compile an op that is made at that moment.
    """
    with (
        _may_compile.set_to(may_compile),
        _is_in_loop.set_to(False),
        patched(keyed_ops, **_KEYED_OPS),
        patched(seeded_ops, stateless_multinomial=_categorical),
        patched(while_loop, while_loop=_noted_loop),
    ):
        yield


def _noted_loop(*args: Any, **kwargs: Any) -> Any:
    with _is_in_loop.set_to(_may_compile.value is not None):
        return _while_loop(*args, **kwargs)


def _noted_key(seed: Any, name: str | None = None) -> Any:
    result = _key_and_counter(seed, name)
    result.key.of_shard = getattr(seed, "of_shard", None)
    return result


def _draw(
    native: Any, portable: Any, shape: Any, key: Any, counter: Any, alg: Any, **given: Any
) -> tf.Tensor:
    """Stands in for the op `native`. Under XLA, `portable` computes what it does elsewhere."""
    may_compile = _may_compile.value
    if may_compile is None or tf.get_static_value(alg) not in _ALGORITHMS:
        return native(shape=shape, key=key, counter=counter, alg=alg, **given)
    given.pop("name", None)
    shape, skip = tf.convert_to_tensor(shape, dtype_hint=tf.int32), None
    if shard := getattr(key, "of_shard", None):
        (key, counter), skip = _key_and_counter(shard.whole), shard.skipped(shape)
    if "minval" in given:
        dtype = tf.convert_to_tensor(given["minval"]).dtype
    else:
        dtype = given["dtype"] = tf.as_dtype(given.get("dtype", tf.float32))
    kernel = functools.partial(portable if may_compile() else native, **given)
    return philox.draw(kernel, shape, key, counter, dtype, skip)


_uniform = functools.partial(_draw, keyed_ops.stateless_random_uniform_v2, philox.uniform)

# TensorFlow's kernels and XLA have different algorithms for the next three, so ours replace both.


def _truncated_normal(shape: Any, key: Any, dtype: Any = tf.float32, **given: Any) -> tf.Tensor:
    if not (_may_compile.value and getattr(key, "of_shard", None)):
        return tf.raw_ops.StatelessTruncatedNormalV2(shape=shape, key=key, dtype=dtype, **given)
    share = _uniform(shape, key, dtype=dtype if dtype == tf.float64 else tf.float32, **given)
    return tf.cast(math.sqrt(2) * tf.math.erfinv((2 * share - 1) * math.erf(math.sqrt(2))), dtype)


def _categorical(
    logits: Any, num_samples: Any, seed: Any, output_dtype: Any = tf.int64, name: Any = None
) -> tf.Tensor:
    if not (_may_compile.value and hasattr(seed, "of_shard")):
        return _multinomial(logits, num_samples, seed, output_dtype, name)
    bounds = tf.cumsum(tf.nn.softmax(tf.cast(logits, tf.float64)), axis=1)
    share = tf.random.stateless_uniform([tf.shape(logits)[0], num_samples], seed, dtype=tf.float64)
    return tf.searchsorted(bounds[:, :-1], share * bounds[:, -1:], "right", output_dtype)


def _shuffle(value: Any, key: Any, name: Any = None, **state: Any) -> tf.Tensor:
    value = tf.convert_to_tensor(value)
    if not (_may_compile.value and getattr(key, "of_shard", None) and value.shape.rank):
        return tf.raw_ops.StatelessShuffle(value=value, key=key, name=name, **state)
    state |= {"key": key, "alg": philox.ALGORITHM, "dtype": tf.int32}
    order = tf.raw_ops.StatelessRandomUniformFullIntV2(shape=tf.shape(value)[:1], **state)
    return tf.gather(value, tf.argsort(order, direction="DESCENDING"))


_KEYED_OPS = {
    "stateless_random_get_key_counter": _noted_key,
    "stateless_random_uniform_v2": _uniform,
    "stateless_random_normal_v2": functools.partial(
        _draw, keyed_ops.stateless_random_normal_v2, philox.normal
    ),
    "stateless_random_uniform_int_v2": functools.partial(
        _draw, *[keyed_ops.stateless_random_uniform_int_v2] * 2
    ),
    "stateless_truncated_normal_v2": _truncated_normal,
    "stateless_shuffle": _shuffle,
}
