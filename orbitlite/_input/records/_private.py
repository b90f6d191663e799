"""TensorFlow's own iterator over a TFRecord file, whose public wrapper logs a deprecation."""

from collections.abc import Iterator

from tensorflow.python.lib.io import _pywrap_record_io


def records_in(path: str, compression: str) -> Iterator[bytes]:
    return _pywrap_record_io.RecordIterator(path, compression)
