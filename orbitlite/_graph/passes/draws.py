"""Offsets a micro-batch's random numbers in the runs that seed each shard apart.

Those are runs that release 0.3.0 or an earlier one began, and runs on a mesh. In all others,
`row_draws.py` does this and more. What this pass draws must not change.
"""

import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._graph.passes.interface import Context, Pass

_BY_POSITION = ("StatelessRandomUniformV2", "StatelessRandomNormalV2")
_FAR = 1 << 40  # More values than any array has.


class MicrobatchDraws(Pass):
    """Offsets stateless random ops, so a micro-batch draws what its rows would in a full batch."""

    def rewrite_op(self, op: tf.Operation, context: Context) -> tf.Tensor | None:
        microbatch = context.microbatch
        if not (microbatch and op.graph is context.graph and op.type.startswith("Stateless")):
            return None
        start, rows = (tf.cast(each, tf.int64) for each in microbatch)
        if op.type in _BY_POSITION and op.inputs[0].shape.num_elements():
            return _from_row(op, start, rows)
        # Any other draw is only made to differ from that of the other micro-batches.
        names, inputs = [argument.name for argument in op.op_def.input_arg], list(op.inputs)
        if "counter" not in names:
            return None
        inputs[names.index("counter")] = _advanced(inputs[names.index("counter")], start * _FAR)
        return graphs.copy_op(op, inputs).outputs[0]


def _from_row(op: tf.Operation, start: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    shape, key, counter, algorithm = op.inputs
    sizes, dtype = tf.cast(shape, tf.int64), op.outputs[0].dtype
    count, rows, group = tf.reduce_prod(sizes), tf.maximum(rows, 1), 2 if dtype.size == 8 else 4
    # Noise that all rows share, as with a `noise_shape`, stays where it is.
    skipped = tf.where(sizes[0] % rows == 0, start * (count // rows), tf.zeros_like(start))
    draw, moved = getattr(tf.raw_ops, op.type), _advanced(counter, skipped // group)
    values = draw(
        shape=[count + group], key=key, counter=moved, alg=algorithm, dtype=dtype, name="moved"
    )
    return tf.reshape(tf.slice(values, [skipped % group], [count]), shape)


def _advanced(counter: tf.Tensor, by: tf.Tensor) -> tf.Tensor:
    words = tf.bitcast(counter, tf.int64)
    return tf.bitcast(tf.concat([words[:1] + by, words[1:]], axis=0), tf.uint64)
