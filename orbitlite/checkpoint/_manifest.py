"""What a checkpoint holds, and the text that says so. docs/checkpoints.md describes each key."""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence

from orbitlite._base.redaction import redact_config
from orbitlite._base.regions import WHOLE, Region
from orbitlite._base.types import Json
from orbitlite._variables.table import Role
from orbitlite.checkpoint import _schema
from orbitlite.checkpoint._errors import Damaged, Mismatch

FORMAT = 2
MANIFEST = "manifest.json"

Fingerprints = dict[str, dict[str, int]]


@dataclasses.dataclass(frozen=True)
class Piece:
    """A region of a variable, in the files whose names start with `bundle`.

    Attributes:
        key: The name of its tensor there.
        sha256: For a weight that was not being trained, the digest of the region's bytes.
    """

    bundle: str
    key: str
    region: Region = WHOLE
    sha256: str | None = None

    def to_json(self) -> Json:
        """Returns what `from_json` takes."""
        region = " ".join(f"{axis.start}:{axis.stop}" for axis in self.region)
        return {name: value for name, value in {**vars(self), "region": region}.items() if value}

    @classmethod
    def from_json(cls, record: Mapping[str, Json]) -> "Piece":
        """Undoes `to_json`."""
        return cls(**{**record, "region": _schema.parse_region(record.get("region", ""))})


@dataclasses.dataclass(frozen=True)
class Stored:
    """One variable.

    Attributes:
        key: Its name by position.
        name: A weight's path with the names that Keras made up in that process, or else the name
            of the `tf.Variable`.
        shape: None if not even the rank is fixed.
        owner: The path of the weight that a slot or an average belongs to.
        made_by: For a slot, the kind of optimizer that gives it its meaning.
        frozen: Whether it is a weight that was not trainable, or a captured variable.
        keras: Its places in a weights file of Keras.
        lora: For a kernel with an adapter: the paths of `a` and `b`, and their `scale`.
    """

    key: str
    name: str
    dtype: str
    shape: Json
    role: Role = "weight"
    owner: str | None = None
    made_by: str | None = None
    frozen: bool = False
    keras: Sequence[str] = ()
    lora: dict[str, Json] | None = None
    pieces: tuple[Piece, ...] = ()

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"

    def fits(self, other: "Stored") -> bool:
        """Whether both have one type and shape."""
        return (self.dtype, self.shape) == (other.dtype, other.shape)


@dataclasses.dataclass
class Part:
    """What one worker saved.

    Attributes:
        bundle: The start of the names of the files with the tensors of `objects` and `tracked`.
        files: The fingerprint of each file that it wrote, or took over from an earlier save.
        objects: What `get_state` returned for each entry of the manager's `state`.
        tracked: The same for what was given to `track`.
    """

    worker: int
    bundle: str
    files: Fingerprints
    objects: dict[str, Json]
    tracked: dict[str, Json]


@dataclasses.dataclass
class Manifest:
    """What a checkpoint holds.

    Attributes:
        step: The checkpoint's number.
        counter: The value of the manager's `step_counter`, if it had one.
        bundle: That of the first worker's variables. It tells one save from any other.
        variables: By path. Format 1 knows no paths, and has keys in their place.
        trained_by: The variables that each optimizer was built for.
        config: The manager's. It has no credentials, even if the file that it was read from does.
        infinite: The variables that hold an infinity, as a mask may, or if captured a NaN.
        final: Why no checkpoint will follow, `"finished"` or `"stopped"`; or None.
        metrics: What `record_metrics` was told of this step.
        keras_layers: For each model, the name of the layer in each group of a Keras file.
        keras_extras: For each model, what its Keras file holds beside its variables.
        optimizers: The class and the plain settings of each.
        settings: For each that lives in a variable, its `value` and what the program has `given`.
            None in a checkpoint from before those were recorded.
    """

    step: int
    counter: int | None
    num_workers: int
    bundle: str
    variables: dict[str, Stored]
    trained_by: dict[str, list[str]]
    config: dict[str, Json] | None
    final: str | None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    infinite: list[str] = dataclasses.field(default_factory=list)
    parts: list[Part] = dataclasses.field(default_factory=list)
    keras_layers: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    keras_extras: dict[str, dict[str, Json]] = dataclasses.field(default_factory=dict)
    optimizers: dict[str, dict[str, Json]] = dataclasses.field(default_factory=dict)
    settings: dict[str, Json] | None = None
    format: int = FORMAT

    def __post_init__(self) -> None:
        self.config = redact_config(self.config) if isinstance(self.config, Mapping) else None

    @property
    def files(self) -> Fingerprints:
        """The fingerprint of every file."""
        return {name: mark for part in self.parts for name, mark in part.files.items()}

    @property
    def weights(self) -> list[dict[str, int]]:
        """The fingerprints of the variables' values."""
        others = {part.bundle for part in self.parts}
        return [mark for name, mark in self.files.items() if bundle_of(name) not in others]

    def part_of(self, worker: int) -> Part:
        """Returns that worker's part, or the writer's for a worker that was not there."""
        return next((part for part in self.parts if part.worker == worker), self.parts[0])

    def to_text(self) -> str:
        """Returns the manifest's file, in the format that it was read in."""
        record = {"format": self.format, **vars(self), "parts": [*map(vars, self.parts)]}
        record["variables"] = {path: self._record(v) for path, v in self.variables.items()}
        if not self.keras_extras:
            del record["keras_extras"]
        if self.format == 1:
            del record["keras_layers"], record["optimizers"], record["settings"]
        return json.dumps({**record, "crc32": _checksum(record)}, indent=1)

    def _record(self, stored: Stored) -> dict[str, Json]:
        record = {"name": stored.name, "dtype": stored.dtype, "shape": stored.shape}
        if self.format == 1:
            return record
        rest = {**vars(stored), "pieces": [piece.to_json() for piece in stored.pieces]}
        return record | {name: value for name, value in rest.items() if value}

    @classmethod
    def from_text(cls, text: bytes, path: str) -> "Manifest":
        """Returns the manifest of the checkpoint at `path`, or raises Damaged or Mismatch."""
        record = _checked(text, path)
        variables = {}
        for name, fields in record["variables"].items():
            pieces = tuple(map(Piece.from_json, fields["pieces"]))
            variables[name] = Stored(**{**fields, "pieces": pieces})
        parts = [Part(**part) for part in record["parts"]]
        return cls(**{**record, "variables": variables, "parts": parts})


def bundle_of(file: str) -> str:
    """Returns the bundle that a file belongs to."""
    return file.rpartition(".")[0]


def _checked(text: bytes, path: str) -> dict[str, Json]:
    try:
        record = json.loads(text)
        version, checksum = record["format"], record.pop("crc32", None)
        is_intact = checksum == _checksum(record)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{path} is damaged: {MANIFEST} cannot be parsed.") from None
    if type(version) is not int or version < 1:
        raise Damaged(f"{path} is damaged: {MANIFEST} has no valid `format`.")
    # One flipped bit can turn the version into a higher one, but leaves the old checksum.
    near = (known for known in range(1, FORMAT + 1) if (version ^ known).bit_count() == 1)
    if version > FORMAT and all(checksum != _checksum({**record, "format": f}) for f in near):
        raise Mismatch(
            f"{path} has format {version}, and this orbitlite reads formats up to {FORMAT}. "
            "Upgrade orbitlite."
        )
    if not is_intact:
        raise Damaged(f"{path} is damaged: {MANIFEST} does not match its checksum.")
    try:
        return _schema.validated(record, version)
    except _schema.Malformed as error:
        raise Damaged(f"{path} is damaged: in {MANIFEST}, {error}.") from None


def _checksum(record: Mapping[str, Json]) -> int:
    return zlib.crc32(json.dumps(record).encode())
