"""Rectangular regions of an array, and how to assemble some regions from others."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from orbitlite._compat import tf_private

# A range of indices for each axis. The empty tuple is all of an array, whatever its shape.
Region = tuple[range, ...]
WHOLE: Region = ()
# Reads the given regions of one array into host memory.
RegionReader = Callable[[Sequence[Region]], list[tf.Tensor]]
Shape = Sequence[int]


def region_of(ranges: Iterable[range], shape: Shape) -> Region:
    """Builds a region from ranges on the leading axes. One that covers `shape` becomes `WHOLE`."""
    region = _filled(tuple(ranges), shape)
    return WHOLE if [*map(len, region)] == [*shape] else region


def slices(region: Region, within: Region = WHOLE) -> tuple[slice, ...]:
    """Returns the index that selects `region` from an array that holds the region `within`."""
    pairs = itertools.zip_longest(region, within[: len(region)], fillvalue=range(0))
    return tuple(slice(r.start - outer.start, r.stop - outer.start) for r, outer in pairs)


def overlap(first: Region, second: Region) -> Region | None:
    """Returns the intersection of two regions, or None if they are disjoint."""
    if not first or not second:
        return first or second
    pairs = zip(first, second, strict=True)
    common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return common if all(common) else None


def in_blocks(region: Region, shape: Shape, most: int) -> list[Region]:
    """Cuts a region along its first axis into blocks of about `most` elements, or fewer."""
    rows, *others = _filled(region, shape) or [range(1)]
    # TensorFlow makes no copy of rows that start at a multiple of 64 bytes.
    step = max(most // max(math.prod(map(len, others)), 1) // 64, 1) * 64
    if len(rows) <= step:
        return [region]
    return [(rows[start : start + step], *others) for start in range(0, len(rows), step)]


def cut(value: tf.Tensor, region: Region, within: Region = WHOLE) -> tf.Tensor:
    """Returns an array's slice `region`, given `value`, which is that array's slice `within`."""
    return value if region == within else value[slices(region, within)]


def assembled(
    wanted: Sequence[Region], pieces: Iterable[tuple[Region, Callable[[], tf.Tensor]]], shape: Shape
) -> list[tf.Tensor]:
    """Builds the `wanted` regions of an array of `shape` from stored `(region, load)` pieces.

    Loads only the pieces that overlap a wanted region, each once, and holds one at a time.
    """
    found: dict[Region, tf.Tensor | tf.Variable] = {}
    with tf.device("CPU:0"):
        for piece, load in pieces:
            shared = {r: common for r in wanted if (common := overlap(r, piece)) is not None}
            value = load() if shared else None
            for region, common in shared.items():
                part = cut(value, common, piece)
                if common == region:  # As a slice, it would keep all of the piece alive.
                    found[region] = part if region == piece else tf.raw_ops.DeepCopy(x=part)
                    continue
                if region not in found:
                    empty = tf.zeros([*map(len, region)] or shape, part.dtype)
                    found[region] = tf_private.ResourceVariable(empty)
                    del empty  # Or the first write would copy it.
                found[region][slices(common, region)].assign(part)
        return [tf.convert_to_tensor(found[region]) for region in wanted]


def _filled(ranges: Region, shape: Shape) -> Region:
    return (*ranges, *map(range, shape[len(ranges) :]))
