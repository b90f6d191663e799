"""`orbitlite list`, `export` and `pack`, which work on a checkpoint without the model's code."""

import argparse
import math
import os
from collections.abc import Sequence

from absl import flags

from orbitlite._base import streams
from orbitlite._base.sizes import in_units
from orbitlite.cli import _console, _errors

COMMANDS = {
    "list": "Prints the path, shape, type and role of each variable.",
    "export": "Writes the model's weights as safetensors, or for Keras.",
    "pack": "Makes a checkpoint need nothing outside its own folder.",
}


def run_command(arguments: Sequence[str]) -> None:
    """Runs `orbitlite list`, `export` or `pack`, as `arguments[0]` says. Exits on a user error."""
    with streams.protected():  # For --help.
        given = vars(_parser().parse_args(arguments))
    flags.FLAGS.mark_as_parsed()
    command, choice = given.pop("command"), given.pop("checkpoint")
    with _console.command(only_prints=command == "list"):
        _console.start_tensorflow()
        from orbitlite import checkpoint
        from orbitlite._base import files
        from orbitlite.cli._checkpoints import select_checkpoint, stage_with

        with _errors.as_usage_error(checkpoint.CheckpointError, ImportError, ValueError):
            for name in ("source", "path", "destination"):
                files.checked(name, given.get(name) or "")
            if choice is not None:
                stage = stage_with(given["source"], choice)
                given["source"] = select_checkpoint(stage.directory, choice)
            if command == "list":
                print(_listing(**given))
            elif command == "export":
                checkpoint.export_weights(**given)
                print(f"Wrote {given['path']}")
            else:
                print(f"{checkpoint.pack(**given)} now needs nothing else.")


def _parser() -> argparse.ArgumentParser:
    parser, path = argparse.ArgumentParser("orbitlite"), os.path.expanduser
    commands = parser.add_subparsers(dest="command")
    add = {}
    for name, text in COMMANDS.items():
        add[name] = commands.add_parser(name, description=text).add_argument
        add[name]("source", type=path, help="a checkpoint, or a run's folder for its newest")
        add[name]("--checkpoint", help="in a run's folder, a step or best in place of the newest")
    add["export"]("path", type=path, help="*.safetensors, *.safetensors.index.json, *.weights.h5")
    add["export"]("--name", default="model", help="the model's key in the state that was saved")
    add["export"]("--averages", action="store_true", help="the averages of the weights")
    add["export"]("--trainable_only", action="store_true", help="nothing that is frozen")
    add["export"]("--merge_lora", action="store_true", help="each adapter added to its kernel")
    add["pack"]("destination", nargs="?", type=path, help="a new folder (default: in place)")
    return parser


def _listing(source: str) -> str:
    import tensorflow as tf

    from orbitlite.checkpoint._loading import CheckpointFinder
    from orbitlite.checkpoint._migrate import has_paths

    checkpoint = CheckpointFinder(needs=lambda _: set()).find(source)
    path, manifest = checkpoint.path, checkpoint.manifest
    rows, total = [("Path", "Shape", "Type", "Role" if has_paths(manifest) else "Name", "Size")], 0
    for name, stored in manifest.variables.items():
        size = math.prod(n or 0 for n in stored.shape or ()) * tf.as_dtype(stored.dtype).size
        role = "frozen weight" if stored.frozen else stored.role
        what = role if has_paths(manifest) else stored.name
        rows.append((name, str(stored.shape), stored.dtype, what, in_units(size)))
        total += size
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    summary = f"{path}: format {manifest.format}, {len(rows) - 1} variables, {in_units(total)}"
    return "\n".join([*lines, "", summary])
