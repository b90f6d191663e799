"""Takes out of TensorBoard's files the steps that a resumed run is going to repeat."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

_PREFIX = "events.out.tfevents."


def event_files(folder: str) -> list[str]:
    """Returns those in a folder and below it."""
    if not tf.io.gfile.isdir(folder):
        return []
    found = ((top, name) for top, _, names in tf.io.gfile.walk(folder) for name in names)
    return [os.path.join(top, name) for top, name in found if name.startswith(_PREFIX)]


def supersede(path: str, is_repeated: Callable[[Any], bool]) -> None:
    """Moves some summaries of a file that is no longer written to one that TensorBoard ignores."""

    def goes(record: bytes) -> bool:
        event = tf.compat.v1.Event.FromString(record)
        return event.HasField("summary") and is_repeated(event)

    if not any(map(goes, _records(path))):
        return
    folder, name = os.path.split(path)
    aside = os.path.join(folder, f"superseded.{name.removeprefix(_PREFIX)}")
    earlier = list(_records(aside)) if tf.io.gfile.exists(aside) else []
    with tf.io.TFRecordWriter(aside) as gone, tf.io.TFRecordWriter(f"{aside}.partial") as kept:
        for record in earlier:
            gone.write(record)
        for record in _records(path):
            (gone if goes(record) else kept).write(record)
    tf.io.gfile.rename(f"{aside}.partial", path, overwrite=True)


def _records(path: str) -> Iterator[bytes]:
    with contextlib.suppress(tf.errors.DataLossError):  # A kill may have torn the last.
        yield from tf.data.TFRecordDataset(path).as_numpy_iterator()
