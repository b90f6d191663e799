"""Converts the user's values to arrays, and fits batches to an element spec."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._input.arrays import lazy_arrays
from orbitlite._input.arrays.array_storage import SparseRows

_COMPOSITES = (tf.RaggedTensor, tf.SparseTensor)
_ROOT = "batch"


def unpacked(batch: Nest) -> tuple[Nest, Nest, Nest]:
    """Returns a batch as `(x, y, sample_weight)`. Anything but a tuple of up to three is `x`."""
    parts = batch if isinstance(batch, tuple) and 1 <= len(batch) <= 3 else (batch,)
    x, y, weights = (*parts, None, None)[:3]
    return x, y, weights


def map_arrays(
    convert: Callable[[Any, str], Any],
    value: Any,
    is_array: Callable[[Any, str], bool] = lambda items, path: False,
    path: str = _ROOT,
) -> Nest:
    """Calls `convert(array, path)` on each array in `value`, and turns outer lists into tuples.

    `is_array(items, path)` says whether a list or tuple is one array: Keras, keras-hub and Hugging
    Face each have a rule. A path, such as `batch['x'][0]`, is for errors. None stays None.
    """

    def child(key: object, item: object) -> Nest:
        return map_arrays(convert, item, is_array, f"{path}[{key!r}]")

    if isinstance(value, Mapping):
        return {key: child(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not is_array(value, path):
        items = [child(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return None if value is None else convert(value, path)


def by_path(arrays: Nest, root: str) -> dict[str, Any]:
    """Returns each array in `arrays` under its path from `root`, such as `x['age']`."""
    found: dict[str, Any] = {}
    map_arrays(lambda array, path: found.setdefault(path, array), arrays, path=root)
    return found


def count_examples(arrays: Nest) -> int:
    """Returns the length that all of the nested `arrays` share, or raises ValueError."""

    def length_of(array: Any, path: str) -> int:
        if not len(getattr(array, "shape", ())):
            raise ValueError(
                f"arrays holds {array!r}, which has no rows. A list counts as several arrays, so "
                "convert a list of numbers with np.asarray."
            )
        return array.shape[0]

    lengths = map_arrays(length_of, arrays)
    if len(distinct := set(tf.nest.flatten(lengths)) - {None}) > 1:
        raise ValueError(f"All arrays must have the same length, but their lengths are {lengths}.")
    return max(distinct, default=0)


def to_lazy_array(value: Any, floatx: str | None = None) -> Any:
    """Like `to_array`, but a large array is converted only as `ArraySource` copies or reads it."""
    if isinstance(value, SparseRows):
        return value
    if hasattr(value, "tocoo") and value.nnz * value.dtype.itemsize > lazy_arrays.CHUNK_BYTES:
        is_cast = floatx and value.dtype == np.float64
        return SparseRows.of_scipy(value, floatx if is_cast else value.dtype)
    if not lazy_arrays.has_plain_rows(value):
        return to_array(value, floatx)
    if not hasattr(value, "iloc") and (value.dtype.kind != "f" or floatx in (None, value.dtype)):
        return value if lazy_arrays.is_large(value) else to_array(value)
    return lazy_arrays.mapped(lambda rows: to_array(rows, floatx), value)


def to_array(value: Any, floatx: str | None = None) -> Any:
    """Converts pandas, SciPy or array-like data to NumPy or a tensor, with floats in `floatx`."""
    if hasattr(value, "tocoo"):  # A sparse matrix of SciPy.
        entries = value.tocoo(copy=True)
        entries.sum_duplicates()
        with tf.device("CPU:0"):
            indices = np.stack([entries.row, entries.col], axis=1).astype(np.int64)
            value = tf.sparse.reorder(tf.SparseTensor(indices, entries.data, entries.shape))
    if tf.is_tensor(value):
        return tf.cast(value, floatx) if floatx and value.dtype == tf.float64 else value
    is_pandas = hasattr(value, "iloc")
    array = value.to_numpy() if is_pandas else np.asarray(value)
    if is_pandas:  # Numbers beside booleans become floats, and a Series becomes a column.
        kinds = {dtype.kind for dtype in (value.dtypes if value.ndim > 1 else [value.dtype])}
        if array.dtype == object and kinds <= set("biuf"):
            array = value.to_numpy(floatx or "float32", na_value=np.nan)
        array = array[:, None] if array.ndim == 1 else array
    return array.astype(floatx, copy=False) if floatx and array.dtype.kind == "f" else array


def from_batch(batch: Any, floatx: str | None, has_columns: bool) -> Nest:
    """Copies a batch from a Python iterable into nested arrays that share no memory with it.

    A list of Python scalars, even nested, is one array. With `has_columns` (Hugging Face), each
    list inside the batch is too. Floats become `floatx`; with None, only Python's do, as float32.
    """

    def is_array(items: Any, path: str) -> bool:
        if isinstance(items, tuple) or not items:
            return all(map(np.isscalar, items))
        if np.isscalar(first := items[0]) or (has_columns and path != _ROOT):
            return True
        return isinstance(first, list) and is_array(first, _ROOT)

    def convert(value: Any, path: str) -> Any:
        if isinstance(value, _COMPOSITES) or hasattr(value, "tocoo"):
            return to_array(value, floatx)
        is_keras_table = floatx and hasattr(value, "iloc")
        array = _dense_copy(to_array(value, floatx) if is_keras_table else value, path)
        is_python = array.dtype == np.float64 and not hasattr(value, "dtype")
        return to_array(array, floatx or ("float32" if is_python else None))

    return map_arrays(convert, batch, is_array)


def like_keras_hub(value: Nest) -> Nest:
    """Converts data to arrays as keras-hub does: a list is one array, a tuple or dict several."""

    def convert(value: Any, path: str) -> Any:
        if tf.is_tensor(value) or isinstance(value, SparseRows):
            return value
        if isinstance(value, lazy_arrays.LazyArray) or lazy_arrays.is_on_disk(value):
            return to_lazy_array(value, "float32" if value.dtype == np.float64 else None)
        # NumPy's own strings would each take the room of the longest.
        is_text = isinstance(value, list) and all(isinstance(item, str | bytes) for item in value)
        try:
            array = np.asarray(value, object if is_text else None)
        except ValueError:  # Its rows differ in length.
            return tf.ragged.constant(value)
        narrower = {"float64": "float32", "int64": "int32" if isinstance(value, list) else "int64"}
        return array.astype(narrower.get(array.dtype.name, array.dtype), copy=False)

    return map_arrays(convert, value, lambda items, path: isinstance(items, list))


def varying_axes(batch: Nest, spec: Nest) -> list[list[int]]:
    """Returns `[flat array index, axis]` wherever `batch` differs from a fixed size in `spec`."""
    pairs = enumerate(zip(tf.nest.flatten(batch), tf.nest.flatten(spec), strict=False))
    return [
        [index, axis]
        for index, (leaf, expected) in pairs
        if leaf is not None and expected is not None and len(leaf.shape) == expected.shape.rank
        for axis, (size, fixed) in enumerate(zip(leaf.shape, expected.shape, strict=True))
        if fixed not in (None, size)
    ]


def relaxed(spec: Nest, axes: Sequence[Sequence[int]]) -> Nest:
    """Returns `spec` with the size set to None at each `[flat array index, axis]` in `axes`."""

    def relax(index: int, leaf: Any) -> Any:
        if leaf is None:
            return None
        shape = [None if [index, axis] in axes else size for axis, size in enumerate(leaf.shape)]
        return _spec_like(leaf, shape, leaf.dtype)

    return tf.nest.pack_sequence_as(spec, [relax(*x) for x in enumerate(tf.nest.flatten(spec))])


def spec_of(batches: Sequence[Nest]) -> Nest:
    """Infers an element spec. An axis after the first is fixed if all batches agree on it."""
    try:
        return tf.nest.map_structure(_common_spec, *batches)
    except (TypeError, ValueError) as error:
        kinds = {str(tf.nest.map_structure(_describe, batch)) for batch in batches}
        raise ValueError(
            f"The data's batches are not of one kind: {' and '.join(sorted(kinds)[:2])}. Give each "
            "the same keys, and arrays of the same ranks."
        ) from error


def components(batch: Nest, spec: Nest) -> list[np.ndarray]:
    """Flattens `batch` to NumPy arrays of `spec`'s dtypes. Raises ValueError if they mismatch."""
    try:
        tf.nest.assert_same_structure(spec, batch, check_types=False)
        fitted = [*map(_fitted, tf.nest.flatten(batch), tf.nest.flatten(spec))]
    except (TypeError, ValueError) as error:
        found, expected = (tf.nest.map_structure(_describe, nest) for nest in (batch, spec))
        raise ValueError(
            f"A batch is {found}, but the data's element spec is {expected}. Unless you give the "
            "spec, the first batches decide its keys, types and ranks. Make all batches alike in "
            "those, or pass `orbitlite.data.Batches(source, element_spec=...)`, with a "
            "`tf.TensorSpec` for each array and None for each axis that varies."
        ) from error
    leaves = tf.nest.flatten(fitted, expand_composites=True)
    return [np.asarray(leaf) for leaf in leaves if leaf is not None]


def _dense_copy(value: object, name: str) -> np.ndarray:
    remedy = "Pad or drop it, in the source or with `orbitlite.data.Batches(source, transform)`."
    try:
        array = np.asarray(value).copy()
        if array.dtype == object and not all(isinstance(x, str | bytes) for x in array.flat):
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError(f"`{name}` has rows of different lengths. {remedy}") from error
    if array.dtype.kind in "US":
        return array.astype(object)
    is_other = array.dtype == object and not all(isinstance(x, str | bytes) for x in array.flat)
    if is_other or array.dtype.kind in "mM":
        raise ValueError(f"`{name}` is {value!r:.80}, not numbers or strings. {remedy}")
    return array


def _common_spec(*arrays: Any) -> tf.TypeSpec | None:
    if (first := arrays[0]) is None:
        return None
    sizes = zip(*(array.shape for array in arrays), strict=True)
    shape = [s[0] if axis and len(set(s)) == 1 else None for axis, s in enumerate(sizes)]
    dtypes = [tf.as_dtype(array.dtype) for array in arrays]
    like = tf.type_spec_from_value(first) if isinstance(first, _COMPOSITES) else None
    return _spec_like(like, shape, next((d for d in dtypes if d.is_floating), dtypes[0]))


def _spec_like(like: tf.TypeSpec | None, shape: list[int | None], dtype: tf.DType) -> tf.TypeSpec:
    if isinstance(like, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, dtype, like.ragged_rank, like.row_splits_dtype)
    is_sparse = isinstance(like, tf.SparseTensorSpec)
    return (tf.SparseTensorSpec if is_sparse else tf.TensorSpec)(shape, dtype)


def _fitted(leaf: Any, spec: tf.TypeSpec | None) -> Any:
    if isinstance(spec, tf.TensorSpec) and isinstance(leaf, np.ndarray):
        cast = leaf.astype(spec.dtype.as_numpy_dtype, copy=False)
        is_whole = cast is leaf or spec.dtype.is_floating or np.array_equal(cast, leaf)
        keeps_text = (spec.dtype == tf.string) == (leaf.dtype == object)
        if is_whole and keeps_text and spec.shape.is_compatible_with(leaf.shape):
            return cast
    elif leaf is spec or (isinstance(leaf, _COMPOSITES) and spec and spec.is_compatible_with(leaf)):
        return leaf
    raise ValueError(f"{_describe(leaf)} is no {_describe(spec)}")


def _describe(leaf: Any) -> str | None:
    return None if leaf is None else f"{tf.as_dtype(leaf.dtype).name} {tf.TensorShape(leaf.shape)}"
