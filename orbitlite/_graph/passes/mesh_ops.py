"""Replaces ops that DTensor lacks, or gets wrong, with equivalents that it can shard by batch."""

import functools
import itertools
from collections.abc import Callable

import tensorflow as tf

from orbitlite._graph import graphs
from orbitlite._graph.passes.interface import Context, MeshLayouts, Pass

_DRAWS = ("StatelessRandom", "StatelessTruncatedNormal")
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "shrink_axis_mask")


class MeshOps(Pass):
    """Replaces ops that DTensor mishandles, in a step on a mesh and in its inner graphs."""

    def rewrite_op(self, op: tf.Operation, context: Context) -> tf.Tensor | None:
        if context.layouts is None:
            return None
        if context.repeats_draws and op.type.startswith(_DRAWS) and not context.microbatch:
            # The numbers depend on the layout, which DTensor infers anew for each pass.
            return (
                context.layouts.by_rows(op.outputs[0]) if op.outputs[0].dtype.is_floating else None
            )
        if op.type not in _RULES:
            return None
        has_ranks = all(tensor.shape.rank is not None for tensor in op.inputs)
        return _RULES[op.type](op, context.layouts) if has_ranks else None

    def rewrite_graph(self, graph: tf.Graph, context: Context) -> None:
        if graph is context.graph:  # An inner graph has yet to be differentiated.
            self.after_backward(graph, context)

    def after_backward(self, graph: tf.Graph, context: Context) -> None:
        """Bypasses each `tf.custom_gradient` IdentityN with a constant input, as `silu` has.

        DTensor may put the op beside that constant, before the loop of steps, and then fails.
        """
        if context.layouts is None:
            return
        for op in graph.get_operations():
            if op.type == "IdentityN" and any(
                tf.get_static_value(t) is not None for t in op.inputs
            ):
                for given, output in zip(op.inputs, op.outputs, strict=True):
                    graphs.replace_uses(output, given)


# DTensor's rule for a slice writes out of bounds if the slice adds an axis, as `x[:, None]` does.


def _slice(op: tf.Operation, _: MeshLayouts) -> tf.Tensor | None:
    """Splits a StridedSlice that adds axes into a slice and `expand_dims`. None if it adds none."""
    if (plain := _without_new_axes(op, op.inputs[0].shape.rank)) is None:
        return None
    arguments, new_axes = plain
    sliced = tf.raw_ops.StridedSlice(input=op.inputs[0], **arguments)
    return functools.reduce(tf.expand_dims, new_axes, sliced)


def _slice_gradient(op: tf.Operation, _: MeshLayouts) -> tf.Tensor | None:
    shape, upstream = op.inputs[0], op.inputs[4]
    if (plain := _without_new_axes(op, shape.shape[0])) is None:
        return None
    arguments, new_axes = plain
    return tf.raw_ops.StridedSliceGrad(shape=shape, dy=tf.squeeze(upstream, new_axes), **arguments)


def _without_new_axes(op: tf.Operation, rank: int | None) -> tuple[dict, list[int]] | None:
    """Returns a StridedSlice's arguments without `tf.newaxis`, and the axes it adds, if any."""
    if not (new := op.get_attr("new_axis_mask")) or rank is None:
        return None
    masks = {name: op.get_attr(name) for name in _MASKS}
    kept = [i for i in range(op.inputs[1].shape[0]) if not new >> i & 1]
    new_axes, axis = [], 0
    for i in range(op.inputs[1].shape[0]):
        if i not in kept:
            new_axes.append(axis)
        if masks["ellipsis_mask"] >> i & 1:
            axis += rank - len(kept) + 1
        elif not masks["shrink_axis_mask"] >> i & 1:
            axis += 1
    arguments = {
        name: sum((mask >> old & 1) << i for i, old in enumerate(kept))
        for name, mask in masks.items()
    }
    for name, bounds in zip(("begin", "end", "strides"), op.inputs[1:4], strict=True):
        known = tf.get_static_value(bounds)
        arguments[name] = (
            tf.gather(bounds, tf.constant(kept, tf.int32)) if known is None else known[kept]
        )
    return arguments, new_axes


def _reverse(op: tf.Operation, _: MeshLayouts) -> tf.Tensor | None:
    tensor, axes = op.inputs[0], tf.get_static_value(op.inputs[1])
    return None if axes is None else _reversed(tensor, *axes)


def _reversed(tensor: tf.Tensor, *axes: int) -> tf.Tensor:
    rank = tensor.shape.rank
    steps = [-1 if axis in axes or axis - rank in axes else 1 for axis in range(rank)]
    return tensor[tuple(slice(None, None, step) for step in steps)]


def _where(op: tf.Operation, layouts: MeshLayouts) -> tf.Tensor:
    """Runs Where on a replicated input, since DTensor would give indices local to each shard."""
    return layouts.whole(tf.where(layouts.whole(op.inputs[0])))


def _select(op: tf.Operation, _: MeshLayouts) -> tf.Tensor | None:
    """Folds a `tf.where` on a constant scalar, which crashes DTensor's compiler."""
    condition, if_true, if_false = op.inputs
    known = tf.get_static_value(condition) if condition.shape.rank == 0 else None
    if known is None or not (if_true.shape.is_fully_defined() and if_true.shape == if_false.shape):
        return None
    return tf.identity(if_true if known else if_false)


# DTensor has a depthwise convolution, if only the batch is split, but neither of its gradients.


def _depthwise(op: tf.Operation, layouts: MeshLayouts) -> tf.Tensor:
    images, kernel = layouts.by_rows(op.inputs[0]), layouts.whole(op.inputs[1])
    names = ("strides", "padding", "explicit_paddings", "data_format", "dilations")
    settings = {name: op.get_attr(name) for name in names}
    result = tf.raw_ops.DepthwiseConv2dNative(input=images, filter=kernel, **settings)
    return layouts.by_rows(result)


def _depthwise_image_gradient(op: tf.Operation, layouts: MeshLayouts) -> tf.Tensor | None:
    """Computes a depthwise convolution's input gradient as a convolution by the flipped kernel."""
    _, kernel, upstream = op.inputs
    images = op.outputs[0].shape
    if (padding := _padding(op, images, kernel.shape, upstream.shape)) is None:
        return None
    height, width, channels, multiplier = kernel.shape
    shape, begin, end = upstream.shape.as_list(), [0] * 4, upstream.shape.as_list()
    strides = op.get_attr("strides")
    for axis, (before, _) in enumerate(padding, start=1):
        shape[axis] = images[axis] + kernel.shape[axis - 1] - 1
        begin[axis] = kernel.shape[axis - 1] - 1 - before
        end[axis] = begin[axis] + (upstream.shape[axis] - 1) * strides[axis] + 1
    bounds = {"begin": begin, "end": end, "begin_mask": 0b1001, "end_mask": 0b1001}
    upstream = layouts.by_rows(upstream)
    spread = tf.raw_ops.StridedSliceGrad(shape=shape, strides=strides, dy=upstream, **bounds)
    turned = tf.reshape(_reversed(layouts.whole(kernel), 0, 1), [height, width, -1, 1])
    spread, turned = layouts.by_rows(spread), layouts.whole(turned)
    result = layouts.by_rows(tf.nn.depthwise_conv2d(spread, turned, [1] * 4, "VALID"))
    if multiplier == 1:
        return result
    return tf.reduce_sum(tf.reshape(result, [*images[:3], channels, multiplier]), axis=-1)


def _depthwise_kernel_gradient(op: tf.Operation, layouts: MeshLayouts) -> tf.Tensor | None:
    """Computes a depthwise convolution's kernel gradient from one input slice per kernel cell."""
    images, _, upstream = op.inputs
    kernel = op.outputs[0].shape
    if (padding := _padding(op, images.shape, kernel, upstream.shape)) is None:
        return None
    (_, down, right, _), (rows, height, width, _) = op.get_attr("strides"), upstream.shape
    padded = tf.pad(layouts.by_rows(images), [[0, 0], *padding, [0, 0]])
    upstream = tf.reshape(layouts.by_rows(upstream), [rows, height, width, *kernel[2:]])
    cells: list[tf.Tensor] = []
    for top, left in itertools.product(range(kernel[0]), range(kernel[1])):
        bottom, edge = top + (height - 1) * down + 1, left + (width - 1) * right + 1
        with tf.control_dependencies(cells[-1:]):  # Or all their products are held at once.
            met = padded[:, top:bottom:down, left:edge:right]
        cells.append(tf.reduce_sum(tf.expand_dims(met, -1) * upstream, axis=[1, 2]))
    # The sum over the batch comes last, as one all-reduce.
    return tf.reshape(tf.reduce_sum(layouts.by_rows(tf.stack(cells, axis=1)), axis=0), kernel)


def _padding(op: tf.Operation, *shapes: tf.TensorShape) -> list[list[int]] | None:
    """Returns a convolution's height and width padding, from input, kernel and output `shapes`."""
    if not (graphs.is_plain_convolution(op) and all(one.is_fully_defined() for one in shapes)):
        return None
    (images, kernel, output), strides = shapes, op.get_attr("strides")
    totals = [max((output[i] - 1) * strides[i] + kernel[i - 1] - images[i], 0) for i in (1, 2)]
    return [[total // 2, total - total // 2] for total in totals]


_RULES: dict[str, Callable[[tf.Operation, MeshLayouts], tf.Tensor | None]] = {
    "DepthwiseConv2dNative": _depthwise,
    "DepthwiseConv2dNativeBackpropFilter": _depthwise_kernel_gradient,
    "DepthwiseConv2dNativeBackpropInput": _depthwise_image_gradient,
    "EnsureShape": lambda op, _: op.inputs[0] if op.inputs[0].shape.is_fully_defined() else None,
    "ReverseV2": _reverse,
    "SelectV2": _select,
    "SoftplusGrad": lambda op, _: op.inputs[0] * tf.sigmoid(op.inputs[1]),
    "SoftsignGrad": lambda op, _: op.inputs[0] / tf.square(1 + tf.abs(op.inputs[1])),
    "StridedSlice": _slice,
    "StridedSliceGrad": _slice_gradient,
    "Where": _where,
}
