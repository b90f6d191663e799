"""One worker's share of a checkpoint: captured between steps, and written in the background."""

import collections
import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from orbitlite._base import host_state, regions
from orbitlite._base.regions import WHOLE, Region
from orbitlite._base.types import Json
from orbitlite._compat.variables import stored_variable
from orbitlite._variables.layouts import layout_of
from orbitlite._variables.queries import bytes_of, has_nan, is_sum
from orbitlite.checkpoint import _bundles, _frozen, _migrate, _schema
from orbitlite.checkpoint._bundles import TensorSlice
from orbitlite.checkpoint._contents import Contents
from orbitlite.checkpoint._errors import NonFiniteWeights
from orbitlite.checkpoint._format import FROZEN
from orbitlite.checkpoint._manifest import Manifest, Piece, VariableRecord, WorkerRecord

# The most that a restore has to read at once to get at any element.
BLOCK_BYTES = 128 << 20
# Less than this is not worth being assigned to another worker, or kept among the frozen weights.
SMALL_BYTES = 1 << 20


class _Block(NamedTuple):
    """The value of one slice of the variable at `path`. With `is_shard`, some workers lack it."""

    path: str
    region: Region
    value: tf.Tensor
    is_shard: bool


@dataclasses.dataclass
class Receipt:
    """One worker's report of a save: its files, the slices in them, and non-finite variables."""

    part: WorkerRecord
    pieces: dict[str, list[Piece]]
    infinite: list[str]

    def to_text(self) -> str:
        pieces = {path: [p.to_json() for p in found] for path, found in self.pieces.items()}
        return json.dumps([vars(self.part), pieces, self.infinite])

    @classmethod
    def from_text(cls, text: bytes) -> "Receipt":
        part, records, infinite = json.loads(text)
        pieces = _schema.parser(dict[str, list[Piece]])(records)
        return cls(WorkerRecord(**part), pieces, infinite)


class Snapshot:
    """A copy of the variables and object states that this worker saves. Making it is a collective.

    `sharers` are the workers that write to this worker's folder. If other workers write elsewhere,
    the first sharer gathers each variable, so that every folder is complete. `token` is the random
    id in the names of this save's files, and `fields` go to the manifest.
    """

    def __init__(
        self, contents: Contents, sharers: Sequence[int], token: str, **fields: Json
    ) -> None:
        variable_index, self._workers = contents.variable_index(), contents.workers
        self.token = token
        self._variables = variable_index.variables
        self._rank = sharers.index(index := self._workers.index)
        self.manifest = Manifest(
            num_workers=self._workers.count,
            bundle=f"variables-0-{token}",
            variables=variable_index.for_saving(),
            keras_layers=variable_index.keras_layers(),
            keras_extras=variable_index.keras_extras(),
            trained_by=contents.trained_by(),
            optimizers=contents.optimizer_constants(),
            vocabularies=contents.vocabularies.records(),
            **fields,
        )
        taken = self._assigned() if len(sharers) == self._workers.count else self._gathered()
        # On its device, the next update would copy a value that is being trained.
        records = self.manifest.variables
        self._blocks = [each if records[each.path].frozen else _on_host(each) for each in taken]
        self._tensors: dict[str, tf.Tensor] = {}
        objects, tracked = (
            {key: host_state.encode(x.get_state(), key, self._tensors) for key, x in group.items()}
            for group in (contents.objects, contents.tracked)
        )
        self._part = WorkerRecord(index, f"worker-{index}-{token}", {}, objects, tracked)

    def _assigned(self) -> Iterator[_Block]:
        """Yields the variable slices that this worker writes, balancing bytes among workers."""
        loads = [0] * self._workers.count
        for path, variable in self._variables.items():
            layout = layout_of(variable)
            for region, holders, read in layout.partition(self._workers.count):
                size = layout.bytes_in(region)
                writer = holders[0] if size < SMALL_BYTES else min(holders, key=loads.__getitem__)
                loads[writer] += size
                if writer == self._workers.index:
                    yield _Block(path, region, read(), bool(region) and len(holders) < len(loads))

    def _gathered(self) -> Iterator[_Block]:
        for path, variable in self._variables.items():
            value = layout_of(variable).read_whole()
            if self._rank == 0:
                yield _Block(path, WHOLE, value, is_shard=False)

    # In the background.

    def write(self, path: str, previous: Manifest | None) -> Receipt:
        """Writes this worker's files and frees the tensors. Reuses `previous`'s frozen weights."""
        receipt = Receipt(self._part, collections.defaultdict(list), [])
        bundles: dict[str, list[TensorSlice]] = collections.defaultdict(list)
        try:
            previous = previous and _migrate.upgrade_variables(previous, self.manifest.variables)
            blocks = self._checked(receipt, previous)
            for block, piece in self._with_bundles(blocks, path, previous):
                receipt.pieces[block.path].append(piece)
                if piece.bundle.endswith(self.token):
                    shape = self.manifest.variables[block.path].shape
                    written = TensorSlice(piece.key, block.value, piece.region, shape)
                    bundles[piece.bundle].append(written)
            bundles[self._part.bundle] = [TensorSlice(*pair) for pair in self._tensors.items()]
            for bundle, slices in bundles.items():
                self._part.files |= _bundles.write(path, bundle, slices)
            _frozen.link_into(path, self._part.files)
        finally:
            self._blocks.clear()
            self._tensors.clear()
        return receipt

    def manifest_with(self, receipts: Sequence[Receipt]) -> Manifest:
        """Returns the complete manifest, with the files and pieces from all workers' receipts."""
        manifest = self.manifest.with_pieces(
            lambda path, _: (piece for of in receipts for piece in of.pieces.get(path, ()))
        )
        infinite = sorted({path for of in receipts for path in of.infinite})
        return dataclasses.replace(manifest, parts=[of.part for of in receipts], infinite=infinite)

    def _checked(self, receipt: Receipt, previous: Manifest | None) -> Iterator[_Block]:
        """Yields variable slices in host memory, cut to size. Raises if a weight is not finite."""
        for held in map(_on_host, self._blocks):
            stored = self.manifest.variables[held.path]
            variable = stored_variable(self._variables[held.path])
            if not _is_finite(held.value, variable):
                # A mask may keep its infinities, and a skipped update leaves NaN in captures.
                is_new = previous is not None and held.path not in previous.infinite
                is_bad = has_nan(held.value) or variable.trainable or is_new
                if is_bad and stored.role != "captured":
                    raise NonFiniteWeights(
                        f"Step {self.manifest.step} was not saved: `{held.path}` holds NaN or an "
                        "infinity. Earlier checkpoints are intact. Lower the learning rate, or "
                        "look for bad values in the data."
                    )
                receipt.infinite.append(held.path)
            if not _is_plain(stored):
                yield held
                continue
            most = BLOCK_BYTES // held.value.dtype.size
            for region in regions.in_blocks(held.region, stored.shape, most):
                with tf.device("CPU:0"):
                    value = regions.cut(held.value, region, held.region)
                yield held._replace(region=region, value=value)

    def _with_bundles(
        self, blocks: Iterable[_Block], path: str, previous: Manifest | None
    ) -> Iterator[tuple[_Block, Piece]]:
        """Assigns each slice to this save's files, or to an old or new frozen-weights file."""
        reusable_files = functools.cache(functools.partial(_frozen.reusable_files, path, previous))
        settled = []
        for block in blocks:
            stored = self.manifest.variables[block.path]
            bundle = f"{'shards' if block.is_shard else 'variables'}-{self._rank}-{self.token}"
            digest = _frozen.digest(block.value) if stored.frozen and _is_plain(stored) else None
            piece = Piece(bundle, stored.key, block.region, digest)
            earlier = previous.variables.get(block.path) if previous and digest else None
            pieces = earlier.pieces if earlier and earlier.fits(stored) else ()
            before = next((old for old in pieces if old.region == block.region), None)
            if digest is None or (before and before.sha256 not in (None, digest)):
                yield block, piece  # It changes, as the statistics of BatchNorm do.
            elif before and before.sha256 == digest and (found := reusable_files(before.bundle)):
                self._part.files |= found
                yield block, before
            else:
                settled.append((block, piece))
        is_worth_it = sum(bytes_of(block.value) for block, _ in settled) >= SMALL_BYTES
        for block, piece in settled:
            shared = dataclasses.replace(piece, bundle=f"{FROZEN}/{piece.bundle}")
            yield block, shared if is_worth_it else piece


def _on_host(block: _Block) -> _Block:
    with tf.device("CPU:0"):
        return block._replace(value=tf.identity(block.value))


def _is_plain(stored: VariableRecord) -> bool:
    has_shape = stored.shape is not None and None not in stored.shape
    return has_shape and tf.as_dtype(stored.dtype).is_numeric


def _is_finite(value: tf.Tensor, variable: tf.Variable) -> bool:
    if is_sum(variable) or not value.dtype.is_floating:  # A metric may be NaN.
        return True
    with tf.device("CPU:0"):
        # A sum needs no array of flags, and is finite only if every term is.
        return math.isfinite(tf.reduce_sum(value)) or bool(tf.reduce_all(tf.math.is_finite(value)))
