"""Replaces ops that are slow on a CPU with faster ones that agree within rounding."""

import tensorflow as tf

from orbitlite._compat import tf_private
from orbitlite._graph import graphs
from orbitlite._graph.passes.interface import Context, Pass


class CpuOps(Pass):
    """Replaces batched matmuls and, under XLA, convolution gradients with faster CPU forms."""

    def rewrite_op(self, op: tf.Operation, context: Context) -> tf.Tensor | None:
        if not context.is_on_cpu or op.graph is not context.graph:
            return None
        if op.type in _XLA_RULES and tf_private.is_in_xla():
            return _XLA_RULES[op.type](op)
        return _RULES[op.type](op) if op.type in _RULES else None


# Keras 3's `EinsumDense`, and so each attention layer, multiplies each example with the kernel by
# itself, and adds up a gradient of the kernel for each. One large product takes half the time.


def _shared_product(op: tf.Operation) -> tf.Tensor | None:
    """Replaces a batched matmul with a 2-D one if its right operand is 2-D. Else returns None."""
    rows, matrix = op.inputs
    if matrix.shape.rank != 2 or op.get_attr("adj_x") or not _can_join(rows):
        return None
    product = tf.matmul(_joined(rows), matrix, adjoint_b=op.get_attr("adj_y"))
    return tf.reshape(product, tf.concat([tf.shape(rows)[:-1], tf.shape(product)[1:]], 0))


def _matrix_gradient(op: tf.Operation) -> tf.Tensor | None:
    """Replaces a Sum over per-example kernel gradients with one matmul. None for other Sums."""
    products, axes = (tensor.op for tensor in op.inputs)
    is_for_a_matrix = (
        (products.type, axes.type) == ("BatchMatMulV2", "BroadcastGradientArgs")
        and (products.get_attr("adj_x"), products.get_attr("adj_y")) == (True, False)
        and axes.inputs[op.inputs[1].value_index].shape.as_list() == [0]
        and all(map(_can_join, products.inputs))
    )
    return tf.matmul(*map(_joined, products.inputs), adjoint_a=True) if is_for_a_matrix else None


def _can_join(rows: tf.Tensor) -> bool:
    return bool(rows.shape.rank and rows.shape[-1])


def _joined(rows: tf.Tensor) -> tf.Tensor:
    return tf.reshape(rows, [-1, rows.shape[-1]])


# XLA's fast convolution takes one layout. It rearranges the gradients to fit, but not inside a loop
# or a branch. Without these, a step of ResNet-50 under `xla_loop` takes six times as long.


def _kernel_gradient(op: tf.Operation) -> tf.Tensor | None:
    """Restates Conv2DBackpropFilter as a forward convolution with batch and channels swapped."""
    images, _, upstream = op.inputs
    if (padding := _padding(op, images.shape, op.outputs[0].shape)) is None:
        return None
    images, upstream = _laid_out(_by_pixel(images), [3, 0, 1, 2]), _by_pixel(upstream)
    return tf.transpose(_convolved(images, upstream, padding), [1, 2, 0, 3])


def _by_pixel(images: tf.Tensor) -> tf.Tensor:
    """Transposes NHWC to HWNC with a gather, which takes one pass where a transpose takes two."""
    batch, height, width, channels = tf.unstack(tf.shape(images))
    pixels = height * width
    order = tf.range(pixels)[:, None] + pixels * tf.range(batch)
    rows = tf.gather(tf.reshape(images, [batch * pixels, channels]), tf.reshape(order, [-1]))
    return tf_private.optimization_barrier(tf.reshape(rows, [height, width, batch, channels]))


def _image_gradient(op: tf.Operation) -> tf.Tensor | None:
    """Restates Conv2DBackpropInput as a forward convolution with the flipped kernel."""
    _, kernel, upstream = op.inputs
    if (padding := _padding(op, op.outputs[0].shape, kernel.shape)) is None:
        return None
    rest = [[size - 1 - pad for pad in padding[i]] for i, size in enumerate(kernel.shape[:2])]
    return _convolved(upstream, _laid_out(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2]), rest)


def _padding(op: tf.Operation, images: tf.TensorShape, kernel: tf.TensorShape) -> list | None:
    """Returns a convolution's height and width padding. None if strided, grouped or not plain."""
    is_plain = graphs.is_plain_convolution(op) and set(op.get_attr("strides")) == {1}
    is_ungrouped = kernel.is_fully_defined() and images.rank == 4 and images[3] == kernel[2]
    if not (is_plain and is_ungrouped):
        return None
    is_padded = op.get_attr("padding") == b"SAME"
    return [[(size - 1) // 2, size // 2] if is_padded else [0, 0] for size in kernel[:2]]


def _convolved(images: tf.Tensor, kernel: tf.Tensor, padding: list) -> tf.Tensor:
    result = tf.nn.conv2d(images, kernel, strides=1, padding=[[0, 0], *padding, [0, 0]])
    return tf_private.optimization_barrier(result)


def _laid_out(tensor: tf.Tensor, order: list[int]) -> tf.Tensor:
    """Transposes behind a barrier, so that XLA cannot fold the transpose into the next op."""
    return tf_private.optimization_barrier(tf.transpose(tensor, order))


_RULES = {"BatchMatMulV2": _shared_product, "Sum": _matrix_gradient}
_XLA_RULES = {"Conv2DBackpropFilter": _kernel_gradient, "Conv2DBackpropInput": _image_gradient}
