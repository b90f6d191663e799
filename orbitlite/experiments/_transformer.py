"""The model and the metric of the bundled `text_lm` experiment."""

import math

import keras
import tensorflow as tf
from keras import layers

_NUM_BYTES = 256


def byte_transformer(length: int, width: int, num_layers: int, num_heads: int) -> keras.Model:
    """Returns a causal transformer that gives, at each position, logits for the next byte."""
    tokens = keras.Input((length,), dtype="int32")
    # The names are what the rules of a sharded run match.
    x = _AddPositions(name="positions")(_DenseEmbedding(_NUM_BYTES, width, name="bytes")(tokens))
    for i in range(num_layers):
        attend = layers.MultiHeadAttention(
            num_heads, width // num_heads, name=f"block_{i}_attention"
        )
        y = layers.LayerNormalization()(x)
        x += attend(y, y, use_causal_mask=True)
        y = layers.LayerNormalization()(x)
        y = layers.Dense(4 * width, activation="relu", name=f"block_{i}_up")(y)
        x += layers.Dense(width, name=f"block_{i}_down")(y)
    # The logits stay in float32 under mixed precision, for a stable loss.
    x = layers.LayerNormalization()(x)
    return keras.Model(tokens, layers.Dense(_NUM_BYTES, dtype="float32", name="logits")(x))


def bits_per_byte() -> keras.metrics.Metric:

    def bits_of_each_row(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        nats = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        return keras.ops.mean(nats, axis=-1) / math.log(2)

    return keras.metrics.MeanMetricWrapper(bits_of_each_row, name="bits_per_byte")


class _DenseEmbedding(layers.Embedding):
    """An Embedding with a dense gradient: Keras 3's Adam squares duplicate sparse rows unsummed."""

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return keras.ops.take(self.embeddings * 1, tokens, axis=0)


class _AddPositions(layers.Layer):
    def build(self, input_shape: tuple[int, ...]) -> None:
        self.positions = self.add_weight(shape=input_shape[1:], initializer="uniform")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.positions
