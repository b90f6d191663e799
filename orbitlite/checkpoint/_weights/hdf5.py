"""Opens HDF5 files safely, and reads and writes arrays in them as Keras does."""

from collections.abc import Iterable, Mapping

import h5py
import numpy as np
import tensorflow as tf

from orbitlite.checkpoint._errors import CheckpointError
from orbitlite.checkpoint._weights.stored import LazyArray

_BFLOAT16 = tf.bfloat16.as_numpy_dtype
# The groups and datasets of a file, by their addresses.
Nodes = dict[str, h5py.Group | h5py.Dataset]


def contents_of(file: h5py.File, path: str) -> Nodes:
    """Returns a file's groups and datasets by address. Call it before any other read of the file.

    Raises:
        CheckpointError: If any of them is, or takes its values from, another file. `path` names
            this one in the message.
    """
    links: dict[bytes, int] = {}
    file.id.links.visit(lambda address, link: links.update({address: link.type}), info=True)
    outside = [
        a for a, kind in links.items() if kind not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT)
    ]
    # Only now is it safe to follow a soft link, which might have led through an external one.
    found = {} if outside else {address: file[address] for address in links}
    outside += [
        address
        for address, each in found.items()
        if isinstance(each, h5py.Dataset) and (each.external or each.is_virtual)
    ]
    if outside:
        raise CheckpointError(
            f"{path} takes {outside[0].decode(errors='replace')!r} from another file, by an "
            "external link, external storage or a virtual dataset. Keras writes none of these, and "
            "nothing was loaded. If you trust the file, copy its arrays into a plain one."
        )
    return {address.decode(): each for address, each in found.items()}


def array_of(dataset: h5py.Dataset) -> LazyArray:
    # HDF5 has no bfloat16, so it is stored as opaque pairs of bytes.
    is_bfloat16 = dataset.attrs.get("dtype") == "bfloat16" or dataset.dtype == np.dtype("V2")
    try:
        dtype = tf.as_dtype(_BFLOAT16 if is_bfloat16 else dataset.dtype)
    except TypeError:
        return LazyArray([*dataset.shape], unreadable=str(dataset.dtype))

    def read(where: tuple[slice, ...]) -> np.ndarray:
        values = np.asarray(dataset[where])
        return values.view(_BFLOAT16) if is_bfloat16 else values

    return LazyArray.of_slices(dataset.shape, dtype, read)


def write(path: str, arrays: Iterable[tuple[str, np.ndarray]], layers: Mapping[str, str]) -> None:
    """Writes a `.weights.h5` file: the name of the layer in each group, then each array in turn."""
    with h5py.File(path, "w") as file:
        for group, name in layers.items():
            file.create_group(f"{group}/vars").attrs["name"] = name
        for address, array in arrays:
            dataset = file.create_dataset(address, data=array)
            if array.dtype == _BFLOAT16:
                dataset.attrs["dtype"] = "bfloat16"
