"""The source for `orbitlite.data.RecordFiles`."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Model
from orbitlite._input.errors import DataChanged, PositionLost
from orbitlite._input.preprocessing import stage_for
from orbitlite._input.records import pieces
from orbitlite._input.records.listing import Listing
from orbitlite._input.records.parsing import Parser
from orbitlite._input.records.places import Place, count_from_json
from orbitlite._input.records.stream import Stream
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, Source
from orbitlite._placement.workers import Workers
from orbitlite.data import RecordFiles


@dataclasses.dataclass(frozen=True)
class _Start:
    """Where the open iterator starts, or the next one will."""

    number: int = 0  # Of the pass.
    place: Place | None = None  # None at the start of the pass.
    batches: int = 0  # Those of the pass that count as used.
    batch_number: int = 0  # Counts the batches of all passes, for the draws of `parse`.


class RecordSource(Source):
    """Reads an `orbitlite.data.RecordFiles`: global batches, or this worker's share of the files.

    Its position is a `Place`, with a description of the `"files"`. It holds no example, and any
    batch size or number of workers can continue from it.
    """

    data: RecordFiles
    identity = "RecordFiles"

    def __init__(self, data: RecordFiles, options: ReadOptions) -> None:
        if options.context is not None:
            raise ValueError(
                "The function given as `data` returned a `RecordFiles`, which divides its files "
                "among the workers by itself. Pass it without a function, with a global batch size."
            )
        super().__init__(data, options)
        self.use_seed(self.seed)
        self._listing, self._start = data.listing, _Start()
        self._worker, self._rows = 0, [data.batch_size]  # Each worker's rows of a batch.
        self._stream: Stream | None = None
        self.max_rows, self._has_preprocessor = data.batch_size, False

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        return isinstance(data, RecordFiles)

    @functools.cached_property
    def dataset(self) -> tf.data.Dataset:
        return self._staged(self._parser.dataset)

    @property
    def length(self) -> float | None:
        return math.inf if self.data.repeat else None

    def read_own_share(self, shard: tf.distribute.InputContext) -> None:
        count, self._worker = shard.num_input_pipelines, shard.input_pipeline_id
        self._rows = [len(range(worker, self.data.batch_size, count)) for worker in range(count)]
        self.max_rows = max(self._rows[self._worker], 1)
        self.is_global, self.has_worker_batches = False, True
        # A worker that went on alone would use some examples twice before others once.
        self.repeats_by_passes = self.data.repeat
        for name in ("_parser", "dataset"):
            vars(self).pop(name, None)

    def synchronize(self, workers: Workers) -> None:
        if workers.count == 1:
            return
        by_path = Listing(sorted(self._listing.files, key=lambda file: file.path))
        own = [self.seed, len(by_path.files), _digest(by_path), _digest(self._listing)]
        seeds, counts, contents, orders = zip(*workers.exchange(own), strict=True)
        if len(set(contents)) > 1:
            raise ValueError(
                f"`pattern` matches other files on some workers: {list(counts)} files, or other "
                "sizes or contents. Give every worker the same files: each reads only its share."
            )
        self.seed = seeds[0]
        if len(set(orders)) > 1:  # As from `glob.glob`, or an unseeded shuffle of the names.
            self._listing = by_path

    def use_seed(self, seed: int) -> None:
        self.seed = seed if self.data.seed is None else self.data.seed

    def check(self, position: InputPosition) -> None:
        super().check(position)
        self._resumed(position)

    def prepare_to_save(self) -> None:
        _ = self._listing.description  # Now, as the first save may come just before a shutdown.

    def prepare_to_restore(self, position: InputPosition) -> None:
        self._start, self._stream = _Start(), None
        if position.get("kind") == self.identity and type(position.get("seed")) is int:
            self.use_seed(position["seed"])

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        if position is not None:
            self._listing, self._start = self._resumed(position)
        self._use_new_stream()
        if self._has_preprocessor:  # Its stage holds the number of the first batch.
            vars(self).pop("dataset", None)
        return iter(self.dataset)

    def batches_before(self, position: InputPosition) -> int:
        return self._start.batches

    def position(self, progress: PassProgress) -> InputPosition:
        start = self._after(progress)
        return {
            **(start.place or self._start_of(start.number)).to_json(),
            "batches": start.batches,
            "batch_size": self.data.batch_size,
            "batch_number": start.batch_number,
            "files": self._listing.description,
            "header": self.data.header,
        }

    def next_pass(self, progress: PassProgress) -> None:
        self._start, self._stream = self._after(progress), None

    def rewind(self) -> None:
        self._start = dataclasses.replace(self._start, place=None, batches=0)
        self._stream = None

    def add_preprocessor(self, model: Model) -> None:
        numbering = functools.partial(RecordSource._numbering, weakref.proxy(self))  # No cycle.
        self._use_new_stream()  # For a sample.
        self.add_stage(stage_for(model, self.dataset, may_sample=True, numbering=numbering))
        self._stream, self._has_preprocessor = None, True

    @contextlib.contextmanager
    def explaining_errors(self, batches: int) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            rows = (batches - self._start.batches) * self._rows[self._worker]
            is_input = "IteratorGetNext" in error.message
            if not (
                clearer := is_input and self._parser.explained(error, self._listing.files, rows)
            ):
                raise
            raise clearer from None

    @functools.cached_property
    def _parser(self) -> Parser:
        return Parser(self.data.parse, self.max_rows or 1, is_full=self._is_endless)

    @property
    def _is_endless(self) -> bool:
        """Whether the iterator goes on from one pass to the next."""
        return self.data.repeat and self.is_global

    def _start_of(self, number: int) -> Place:
        return Place(number, self.seed, self.data.shuffle)

    def _use_new_stream(self) -> None:
        start = self._start
        place = (start.place or self._start_of(start.number)).divided(self._rows, self._worker)
        later = self._start_of(0) if self._is_endless else None
        self._stream = Stream(self._listing.files, place, self._worker, later)
        self._parser.use(self._stream, self._seed_of_draws(0), start.batch_number)

    def _numbering(self) -> tuple[int, range]:
        """Returns the seed for a preprocessor's draws, and the numbers of the coming batches."""
        return self._seed_of_draws(1), range(self._start.batch_number, pieces.END)

    def _seed_of_draws(self, stage: int) -> int:
        return int(pieces.hashed(np.array([self._worker]), self.seed, stage)[0])

    def _after(self, progress: PassProgress) -> _Start:
        """Returns where an iterator starts that goes on after `progress`."""
        start, stream = self._start, self._stream
        if stream is None:
            return start
        used = progress.batches - start.batches
        place = stream.place_after(used * self._rows[self._worker])
        if progress.has_ended:
            return _Start(place.number + 1, batch_number=start.batch_number + used)
        return _Start(place.number, place, progress.batches, start.batch_number + used)

    def _resumed(self, position: InputPosition) -> tuple[Listing, _Start]:
        """Returns the files in their saved order and the start at `position`, or raises."""
        try:
            listing = self._listing.in_order_of(position["files"])
            if position["header"] != self.data.header:
                raise DataChanged(f"`header` was {not self.data.header}", "set it back")
            saved = Place.from_json(position)
            keys = "batches", "batch_size", "batch_number"
            batches, batch_size, batch_number = (count_from_json(position[key]) for key in keys)
            place = saved.divided(self._rows, self._worker) if saved.divisions else None
        except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
            raise PositionLost(
                "its saved position is malformed", "use an earlier checkpoint"
            ) from error
        batches = batches * batch_size // self.data.batch_size
        return listing, _Start(saved.number, place, batches, batch_number)


def _digest(listing: Listing) -> str:
    return hashlib.sha256(listing.description.encode()).hexdigest()[:16]
