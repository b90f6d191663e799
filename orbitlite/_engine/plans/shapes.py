"""Counts the shapes of batches, since XLA compiles a step once for each shape."""

from collections.abc import Iterable

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._placement.replicas import outside_strategy

# A tuned plan falls back to `graph` after more shapes than this.
MAX_SHAPES = 16
# The count is checked before each loop and, if lengths `may_vary`, at multiples of this step.
CHECK_EVERY = 16

Shape = tuple[tuple[int, ...], ...]


def leaves(structure: Nest) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(structure) if leaf is not None]


def packed_like(structure: Nest, new_leaves: Iterable[tf.Tensor]) -> Nest:
    """Like `tf.nest.pack_sequence_as`, but each None in `structure` stays and takes no leaf."""
    remaining = iter(new_leaves)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(remaining), structure)


def of(batch: Nest) -> Shape:
    return tuple(tuple(leaf.shape) for leaf in leaves(batch))


def are_fixed(element_spec: Nest) -> bool:
    return all(spec.shape.is_fully_defined() for spec in _tensor_specs(element_spec))


def may_vary(element_spec: Nest) -> bool:
    """Whether batches can differ in more than their number of rows."""
    specs = _tensor_specs(element_spec)
    return not all(spec.shape[1:].is_fully_defined() for spec in specs if spec.shape.rank != 0)


def _tensor_specs(element_spec: Nest) -> list[tf.TensorSpec]:
    return [spec for spec in tf.nest.flatten(element_spec) if isinstance(spec, tf.TensorSpec)]


class SeenShapes:
    """A variable with the hash of each distinct batch shape that a compiled loop has run on."""

    def __init__(self, hashes: Iterable[int] = ()) -> None:
        def create() -> tf.Variable:
            with tf.device("CPU:0"):
                return tf.Variable(tf.constant([*hashes], tf.int64), shape=[None], trainable=False)

        self._hashes = outside_strategy(create)

    def read(self) -> list[int]:
        return self._hashes.numpy().tolist()

    def clear(self) -> None:
        self._hashes.assign(tf.zeros([0], tf.int64))

    def note(self, inputs: Nest) -> None:
        """Adds graph ops that record a hash of the shapes of `inputs`, unless already recorded."""
        with tf.device("CPU:0"):
            sizes = [tf.shape(leaf) for leaf in leaves(inputs)]
            text = tf.strings.reduce_join(tf.as_string(tf.concat(sizes, 0)), separator=",")
            new = tf.strings.to_hash_bucket_fast([text], 1 << 52)  # A JSON number holds that.
            self._hashes.assign(tf.unique(tf.concat([self._hashes.read_value(), new], 0))[0])
