"""Files of TFRecords or lines, which any number of workers read with every example once a pass."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from orbitlite._base import files
from orbitlite._base.checks import check_count, check_seed, require
from orbitlite._base.types import Nest
from orbitlite._input.records.listing import list_files

_Path = str | os.PathLike[str]


class RecordFiles:
    """Batches from files of TFRecords or of lines, plain or compressed by gzip or zlib.

    Each worker reads only its share of the files' bytes. A run resumes without rereading, and with
    every example once a pass even if the batch size or the number of workers has changed.

    One process gets the same batches with any number of replicas. Several workers each fill their
    rows of a batch from their own share, so a pass has the same examples in other batches. Its last
    few batches are then short, even with `repeat`, as the shares do not end at once.

    Args:
        pattern: A glob pattern, a path or a folder, or a list of those, on any file system that
            `tf.io.gfile` knows. The files of each are read in the order of their names, and their
            format is told by their content. Empty files are left out, and so are names that start
            with `_` or `.`, such as `_SUCCESS`. The files are listed now.
        batch_size: The examples in a global batch.
        parse: Makes a batch, such as `(x, y)`, from a vector of serialized records or of lines, as
            `tf.io.parse_example` and `tf.io.decode_csv` do. It is traced, as by `Dataset.map`, and
            its random ops follow from the seed. A function that takes only one record works too,
            but is slower. Lines are UTF-8, come without their ends, and are never blank.
        shuffle: Whether each pass has a new random order. A worker mixes 64 MiB or 131,072 records
            at a time, from 32 places in its files. A compressed file is read from its start.
        repeat: Whether the data is endless. On one worker, batches are then always full, and may
            span two passes. Otherwise the last batch of a pass may be short.
        seed: Decides the orders and the draws of `parse`; by default, the run's seed.
        header: Whether each text file begins with the same line of column names, which is skipped.

    Examples:
        >>> import functools, pathlib, tempfile
        >>> folder = tempfile.TemporaryDirectory()
        >>> _ = pathlib.Path(folder.name, "part-0.csv").write_text("x,y\\n1,2\\n3,5\\n4,6\\n")
        >>> parse = functools.partial(tf.io.decode_csv, record_defaults=[0.0, 0.0])
        >>> data = orbitlite.data.RecordFiles(f"{folder.name}/*.csv", 2, parse, header=True)
        >>> orbitlite.predict(keras.layers.Identity(), data).tolist()
        [1.0, 3.0, 4.0]
        >>> folder.cleanup()
    """

    def __init__(
        self,
        pattern: _Path | Iterable[_Path],
        batch_size: int,
        parse: Callable[[tf.Tensor], Nest],
        shuffle: bool = False,
        repeat: bool = False,
        seed: int | None = None,
        *,
        header: bool = False,
    ) -> None:
        check_count("batch_size", batch_size)
        require("parse", parse, callable(parse), "Use a function of a vector of records")
        for name, flag in {"shuffle": shuffle, "repeat": repeat, "header": header}.items():
            require(name, flag, flag in (True, False), "Use True or False")
        check_seed(seed)
        self.batch_size, self.parse = int(batch_size), parse
        self.shuffle, self.repeat, self.header = bool(shuffle), bool(repeat), bool(header)
        self.seed = None if seed is None else int(seed)
        self.listing = list_files(_patterns(pattern), has_header=self.header)


def _patterns(given: Any) -> list[str]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | tf.data.Dataset)
    patterns = [*given] if is_list else [given]
    are_paths = all(isinstance(each, str | bytes | os.PathLike) and each for each in patterns)
    remedy = "Use a pattern such as 'data/train-*', a path, or a list of those"
    require("pattern", given, patterns and are_paths, remedy)
    return [files.checked("pattern", os.fsdecode(each)) for each in patterns]
