"""The `tf.data` pipeline that batches and parses a stream of records, and explains its errors."""

import itertools
import os
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._input import pipelines
from orbitlite._input.errors import DamagedFile
from orbitlite._input.records import pieces
from orbitlite._input.records.formats import RecordFile
from orbitlite._input.records.stream import Stream
from orbitlite._input.tfdata.draws import KeyedFunction

_BATCHES_AHEAD = 4
_MAX_THREADS = 16
_BYTES_QUOTED = 200
_plain = tf.autograph.experimental.do_not_convert


class Parser:
    """Makes batches of `rows` records by `parse`, from the stream that was last given to `use`.

    `is_full` promises that the stream never ends, so that batches have a static shape.
    """

    def __init__(self, parse: Callable[[tf.Tensor], Nest], rows: int, *, is_full: bool) -> None:
        self._rows, self._is_full = rows, is_full
        self._stream: Stream | None = None
        self._number = self._seed = self._first_batch = 0  # `_number` counts the streams.
        self._damage: DamagedFile | None = None
        self._takes_batches = True
        try:
            self._parse = KeyedFunction(
                parse, tf.TensorSpec([rows if is_full else None], tf.string)
            )
        except Exception as error:  # The user's code may raise anything.
            self._parse, self._takes_batches = _for_one_record(parse, error), False
        with tf.device("CPU:0"):
            self.dataset = self._dataset()

    def use(self, stream: Stream, seed: int, first_batch: int) -> None:
        """Makes new iterators read `stream`. Draws follow from `seed` and the batch's number."""
        self._stream, self._damage = stream, None
        self._number, self._seed, self._first_batch = self._number + 1, seed, first_batch

    def explained(
        self, error: tf.errors.OpError, files: Sequence[RecordFile], rows: int
    ) -> tf.errors.OpError | None:
        """Returns an error that names the record behind `error`, among those after `rows`."""
        if self._damage is not None and self._damage.message in error.message:
            return self._damage
        parse = graph_function(lambda records: self._parse(records, 0, 0))
        shape = [None] if self._takes_batches else []
        parse = parse.get_concrete_function(tf.TensorSpec(shape, tf.string))

        def fails(records: np.ndarray) -> bool:
            batches = [np.resize(records, self._rows)] if self._takes_batches else records
            try:
                with tf.device("CPU:0"):
                    for batch in batches:
                        parse(tf.constant(batch, tf.string))
            except tf.errors.OpError:
                return True
            return False

        for records, addresses in self._stream.records_after(rows) if self._stream else ():
            batches = (
                range(len(records))[i : i + self._rows] for i in itertools.count(0, self._rows)
            )
            suspects = itertools.takewhile(len, batches)
            if (batch := next((b for b in suspects if fails(records[b])), None)) is None:
                continue
            while len(batch) > 1:
                half = batch[: len(batch) // 2]
                batch = half if fails(records[half]) else batch[len(half) :]
            if fails(records[batch]):
                where = _described(files, int(addresses[batch[0]]), records[batch[0]])
                return _with_message(error, f"`parse` fails on {where}\n\n{error.message}")
        return None

    def _dataset(self) -> tf.data.Dataset:
        """Returns the batches. `Dataset.from_generator` would slow all later steps."""
        # TensorFlow keeps the functions below for good.
        arguments, block_of = weakref.WeakMethod(self._arguments), weakref.WeakMethod(self._block)

        def get_arguments() -> np.ndarray:
            return np.array(method() if (method := arguments()) else (0, 0, 0), np.int64)

        def get_block(number: int, index: int) -> np.ndarray:
            method = block_of()
            return method(int(number), int(index)) if method else np.empty(0, object)

        def numbered(_: tf.Tensor) -> tf.data.Dataset:
            number, seed, first = tf.unstack(tf.numpy_function(get_arguments, [], tf.int64), 3)

            def read(index: tf.Tensor) -> tf.Tensor:
                block = tf.numpy_function(get_block, [number, index], tf.string)
                return tf.ensure_shape(block, [None])

            blocks = tf.data.Dataset.range(pieces.END).map(_plain(read))
            blocks = blocks.take_while(_plain(lambda block: tf.size(block) > 0))
            if self._takes_batches:
                elements = blocks.rebatch(self._rows, drop_remainder=self._is_full)
            else:
                elements, first = blocks.unbatch(), first * self._rows
            if not self._parse.draws:
                return elements
            seeds = tf.data.Dataset.from_tensors(tf.reshape(seed, [])).repeat()
            return tf.data.Dataset.zip(elements, seeds, tf.data.Dataset.range(first, pieces.END))

        def parse(element: tf.Tensor, seed: tf.Tensor = 0, index: tf.Tensor = 0) -> Nest:
            return self._parse(element, seed, index)

        # Freeing an autotuned iterator can take a minute, so the numbers are fixed.
        threads = min(os.cpu_count() or 1, _MAX_THREADS)
        elements = tf.data.Dataset.from_tensors(0).flat_map(_plain(numbered))
        batches = elements.map(_plain(parse), threads, deterministic=True)
        if not self._takes_batches:
            batches = batches.batch(self._rows, drop_remainder=self._is_full)
        return batches.prefetch(_BATCHES_AHEAD).with_options(pipelines.on_demand())

    def _arguments(self) -> tuple[int, int, int]:
        return self._number, self._seed, self._first_batch

    def _block(self, number: int, index: int) -> np.ndarray:
        """Returns a block of the stream with this `number`, or none if that has been replaced."""
        if (stream := self._stream) is None or number != self._number:
            return np.empty(0, object)
        try:
            return stream.block(index, self._rows)
        except DamagedFile as error:  # TensorFlow passes on only its text.
            self._damage = error
            raise


def _for_one_record(parse: Callable[[tf.Tensor], Nest], error: Exception) -> KeyedFunction:
    """Traces `parse` for a single record, or else raises `error`, from tracing it for a batch."""
    try:
        return KeyedFunction(parse, tf.TensorSpec([], tf.string))
    except Exception as other:
        error.add_note(
            "`parse` is traced as by `Dataset.map`, with a vector of serialized records."
        )
        if type(other) is not type(error) or str(other) != str(error):
            error.add_note(f"With a single record it fails too: {str(other).strip()}")
        raise error from None


def _described(files: Sequence[RecordFile], address: int, record: bytes) -> str:
    index, offset = pieces.file_and_offset(address)
    file = files[index]
    place = f"at {file.byte(offset)} of {file.path}"
    if file.format.kind != "text":
        return f"the record {place}."
    hint = (
        " If it names the columns, pass `header=True`." if offset <= file.format.first_line else ""
    )
    return f"the line {place}: {record[:_BYTES_QUOTED].decode(errors='replace')!r}.{hint}"


def _with_message(error: tf.errors.OpError, message: str) -> tf.errors.OpError:
    return type(error)(error.node_def, None, message)
