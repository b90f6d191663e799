"""The manifest: the record of what a checkpoint holds. See docs/checkpoint-format.md.

A checksum only shows that a file is as its writer left it, and the writer may be anyone. So the
annotations here are also the schema: parsing checks every value's type, every file for a name that
a save would give it, and every variable for pieces that add up to its shape.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Self, TypeVar

import tensorflow as tf

from orbitlite._base import by_worker
from orbitlite._base.redaction import redact_config
from orbitlite._base.regions import WHOLE, Region
from orbitlite._base.types import Json
from orbitlite._variables.table import Role
from orbitlite.checkpoint import _schema
from orbitlite.checkpoint._schema import Malformed, any_json, is_int, matching, record, where

FORMAT = 2
# The name of a bundle's file is the bundle's name and a suffix.
BUNDLE = r"(variables|shards|worker)-([0-9]+-)?[0-9a-f]{8}"
SUFFIX = r"\.(index|data-[0-9]{5}-of-[0-9]{5})"
_MAX_RANK = 254  # TensorFlow's.
_MAX_SPLIT_AXES = 8
_T = TypeVar("_T")
_WIDENED = ({"bfloat16", "float32"}, {"float16", "float32"})


def _is_shape(value: Json) -> bool:
    return (
        isinstance(value, list)
        and len(value) <= _MAX_RANK
        and all(size is None or is_int(size, 0) for size in value)
        and math.prod(filter(None, value)) <= _schema.MAX_INT
    )


@functools.lru_cache
def _is_dtype(name: str) -> bool:
    dtype = getattr(tf.dtypes, name, None) or getattr(tf.dtypes.experimental, name, None)
    return isinstance(dtype, tf.DType) and dtype != tf.resource


def _parse_region(text: Json) -> Region:
    return tuple(range(*map(int, axis.split(":"))) for axis in _region(text).split())


def _check_state(value: Json) -> Json:
    for found in _schema.nested_objects(value):
        if "__tensor__" in found and _tensor(found)["numpy"] and found["dtype"] == "variant":
            raise Malformed("has a NumPy array of the dtype `variant`")
    return value


_OWN_NAME = "a name that a save gives, inside the checkpoint's folder"
_Count = Annotated[int, where("a whole number of 0 or more", lambda value: is_int(value, 0))]
_Key = Annotated[str, matching("a name", r"[^\0\ud800-\udfff]+")]
_Dtype = Annotated[str, where("a dtype", lambda name: isinstance(name, str) and _is_dtype(name))]
_Shape = Annotated[Json, where("a shape", _is_shape)]
_OwnBundle = Annotated[str, matching(_OWN_NAME, BUNDLE)]
_FileName = Annotated[str, matching(_OWN_NAME, f"(frozen/)?{BUNDLE}{SUFFIX}")]
_Fingerprint = Annotated[dict[str, int], record({"bytes": _Count, "crc32": _Count})]
_State = Annotated[Json, _check_state]
_Array = Annotated[Json, record({"dtype": str, "shape": _Shape, "data": str})]
_ByTurn = dict[Annotated[str, matching("the number of a turn", "[0-9]{1,18}")], float]
_History = Annotated[Json, record({"value": float, "given": _ByTurn, "found": _ByTurn})]
_region = matching("a region", r"[0-9]{1,18}:[0-9]{1,18}( [0-9]{1,18}:[0-9]{1,18})*")
_tensor = record({"__tensor__": _Key, "dtype": _Dtype, "numpy": bool})

# The length and checksum of each file, by its name.
Fingerprints = dict[_FileName, _Fingerprint]


@dataclass(frozen=True)
class Piece:
    """A saved slice of a variable: the tensor `key` in `bundle`. A frozen one has a `sha256`."""

    bundle: Annotated[str, matching(_OWN_NAME, f"(frozen/)?{BUNDLE}")]
    key: _Key
    region: Annotated[Region, _parse_region] = WHOLE
    sha256: str | None = None

    def to_json(self) -> Json:
        region = " ".join(f"{axis.start}:{axis.stop}" for axis in self.region)
        return _without_empty({**vars(self), "region": region})


@dataclass(frozen=True)
class VariableRecord:
    """The metadata of one variable, in a checkpoint's manifest or in the running program.

    Attributes:
        key: The variable's model or optimizer and its index there, such as `model/3`.
        name: For a weight, its path with the names that Keras generated in the saving process.
            Otherwise the name of the `tf.Variable`.
        made_by: For a slot, the kind of optimizer that created it.
        keras: The HDF5 paths of the variable in a Keras weights file.
    """

    key: _Key
    name: str
    dtype: _Dtype
    shape: Annotated[Json, _schema.parser(_Shape | None)]
    role: Role = "weight"
    owner: str | None = None
    made_by: str | None = None
    frozen: bool = False
    keras: Sequence[_Key] = ()
    lora: Annotated[dict[str, Json], record({"a": str, "b": str, "scale": float})] | None = None
    pieces: tuple[Piece, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"

    def fits(self, other: Self) -> bool:
        """Whether one can be loaded from the other. State of a 16-bit weight may have 32 bits."""
        is_cast = self.role in ("slot", "average") and {self.dtype, other.dtype} in _WIDENED
        return self.shape == other.shape and (self.dtype == other.dtype or is_cast)

    def to_json(self) -> Json:
        others = _without_empty({**vars(self), "pieces": [p.to_json() for p in self.pieces]})
        return {"name": self.name, "dtype": self.dtype, "shape": self.shape} | others


# Variables by their paths.
Records = Mapping[str, VariableRecord]


@dataclass(frozen=True)
class VocabularyRecord:
    """What a resume compares of a vocabulary."""

    name: str  # A phrase for errors, such as a layer's.
    size: _Count
    hash: str
    place: str = ""  # Alike in any process. Vocabularies in one place are told apart by order.
    bins: list[float] | None = None  # The boundaries that `adapt` found, which a resume restores.


@dataclass
class WorkerRecord:
    """The files that one worker wrote or reused in a save, and its objects' `get_state` results."""

    worker: _Count
    bundle: _OwnBundle
    files: Fingerprints
    objects: dict[str, _State]
    tracked: dict[str, _State]


@dataclass
class Manifest:
    """The contents of `manifest.json`, whose keys docs/checkpoint-format.md describes.

    `config` has no credentials, even if the stored file has some. `settings` is None if they were
    not recorded. `format` is the stored file's format version, which a rewrite keeps.
    """

    step: _Count
    counter: int | None
    num_workers: _Count
    bundle: _OwnBundle
    variables: dict[str, VariableRecord]
    trained_by: dict[str, list[str]]
    config: Annotated[dict[str, Json] | None, any_json]
    final: Annotated[str | None, any_json]
    metrics: dict[str, float] = field(default_factory=dict)
    infinite: list[str] = field(default_factory=list)
    parts: list[WorkerRecord] = field(default_factory=list)
    keras_layers: dict[str, dict[str, str]] = field(default_factory=dict)
    keras_extras: dict[str, dict[str, dict[str, _Array] | None]] = field(default_factory=dict)
    optimizers: dict[str, dict[str, Json]] = field(default_factory=dict)
    settings: dict[str, _History] | None = None
    vocabularies: list[VocabularyRecord] = field(default_factory=list)
    format: int = FORMAT

    def __post_init__(self) -> None:
        self.config = redact_config(self.config) if isinstance(self.config, Mapping) else None

    @property
    def files(self) -> Fingerprints:
        return {name: mark for part in self.parts for name, mark in part.files.items()}

    @property
    def weights(self) -> list[dict[str, int]]:
        """The sizes and CRCs of the variables' files, to tell if two saves have equal values."""
        others = {part.bundle for part in self.parts}
        return [mark for name, mark in self.files.items() if bundle_of(name) not in others]

    def files_of(self, bundles: Container[str]) -> Fingerprints:
        return {name: mark for name, mark in self.files.items() if bundle_of(name) in bundles}

    def part_of(self, worker: int) -> WorkerRecord:
        """Returns the record that `worker` saved, or the first worker's if it saved none.

        Values that were packed `by_worker` have the entries of all workers.
        """
        own = next((part for part in self.parts if part.worker == worker), self.parts[0])
        objects = by_worker.merged(own.objects, [part.objects for part in self.parts])
        tracked = by_worker.merged(own.tracked, [part.tracked for part in self.parts])
        return replace(own, objects=objects, tracked=tracked)

    def with_pieces(self, pieces_of: Callable[[str, VariableRecord], Iterable[Piece]]) -> Self:
        variables = {
            path: replace(stored, pieces=tuple(pieces_of(path, stored)))
            for path, stored in self.variables.items()
        }
        return replace(self, variables=variables)

    def to_json(self) -> dict[str, Json]:
        """Returns the contents of `manifest.json`, without the checksum."""
        stored = {"format": self.format, **vars(self), "parts": [*map(vars, self.parts)]}
        stored["variables"] = {path: each.to_json() for path, each in self.variables.items()}
        stored["vocabularies"] = [*map(vars, self.vocabularies)]
        for optional in ("keras_extras", "vocabularies"):
            if not stored[optional]:
                del stored[optional]
        return stored

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        """Parses a manifest of the current format, or raises Malformed."""
        manifest: Self = _schema.parser(Manifest)(stored)
        variables, files = manifest.variables, manifest.files
        if not manifest.parts:
            raise Malformed("is missing or empty", "parts")
        if len({variable.key for variable in variables.values()}) < len(variables):
            raise Malformed("has one `key` twice", "variables")
        for path, variable in variables.items():
            if problem := _problem_of(variable, files, variables):
                raise Malformed(problem, "variables", path)
        return manifest


def within(variables: Mapping[str, _T], name: str) -> dict[str, _T]:
    """Returns the variables under `name`, such as `"model"`, by their paths relative to it."""
    inside = (path for path in variables if path == name or path.startswith(f"{name}/"))
    return {path[len(name) + 1 :]: variables[path] for path in inside}


def bundle_of(file: str) -> str:
    return file.rpartition(".")[0]


def _without_empty(fields: Mapping[str, Json]) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value}


def _problem_of(variable: VariableRecord, files: Container[str], paths: Container[str]) -> str:
    if any(f"{piece.bundle}.index" not in files for piece in variable.pieces):
        return "is in a bundle that is not among the files"
    if not _tile([piece.region for piece in variable.pieces], variable.shape):
        return "has pieces that do not add up to its shape"
    if (lora := variable.lora) and not (lora["a"] in paths and lora["b"] in paths):
        return "has an adapter that is not among the variables"
    return ""


def _tile(regions: list[Region], shape: Json) -> bool:
    """Whether the regions cover each element exactly once, in time linear in their number.

    Give the corners of each region alternating signs. The regions tile the array if, and only if,
    all cancel out but the corners of the array itself.
    """
    if regions == [WHOLE]:
        return True
    if not regions or shape is None or None in shape or {*map(len, regions)} != {len(shape)}:
        return False
    whole = tuple(map(range, shape))
    axes = (pair for region in regions for pair in zip(region, whole, strict=True))
    if not all(axis.start <= axis.stop <= outer.stop for axis, outer in axes):
        return False
    split = [i for i, outer in enumerate(whole) if any(region[i] != outer for region in regions)]
    if len(split) > _MAX_SPLIT_AXES:
        return False
    corners: collections.Counter[tuple[int, ...]] = collections.Counter()
    for region, sign in [*zip(regions, itertools.repeat(1)), (whole, -1)]:
        signed_ends = ([(region[i].start, 1), (region[i].stop, -1)] for i in split)
        for ends in itertools.product(*signed_ends):
            corners[tuple(at for at, _ in ends)] += sign * math.prod(side for _, side in ends)
    return not any(corners.values())
