"""Exports SavedModels under numbered names, and keeps the newest."""

import itertools
import os
import re
import tempfile
from collections.abc import Callable

import tensorflow as tf

from orbitlite._base import files
from orbitlite._placement.destinations import Destination
from orbitlite._placement.workers import is_chief
from orbitlite.dtensor._variables import gathered

__all__ = ["ExportFileManager", "ExportSavedModel", "safe_normpath"]


def safe_normpath(path: str) -> str:
    """Normalises `path` as `os.path.normpath` does, but leaves a scheme such as `gs://` whole."""
    scheme, separator, rest = os.fspath(path).rpartition("://")
    return scheme + separator + os.path.normpath(rest)


class ExportFileManager:
    """Names exports `{base_name}-{id}`, and removes old ones. Subclass it for other schemes.

    Any existing `{base_name}-N` counts as an export, and is removed with all its contents. A
    symlink is neither counted nor removed, and an export into its `subdirectory` is refused.

    Args:
        base_name: The start of each path.
        max_to_keep: How many exports `clean_up` leaves, by highest id. 0 or less leaves all.
        next_id_fn: Returns the next id, as `global_step.numpy` would. By default, ids count up from
            the existing exports.
        subdirectory: Makes the paths `{base_name}-{id}/{subdirectory}`.
    """

    def __init__(
        self,
        base_name: str,
        max_to_keep: int = 5,
        next_id_fn: Callable[[], int] | None = None,
        subdirectory: str | None = None,
    ) -> None:
        self._base_name = safe_normpath(files.checked("base_name", base_name))
        self._max_to_keep = max_to_keep
        self._subdirectory = subdirectory or ""
        if next_id_fn is None:
            next_id_fn = itertools.count(max(self._by_id(), default=-1) + 1).__next__
        self._next_id_fn = next_id_fn

    @property
    def managed_files(self) -> list[str]:
        """The paths of the exports that exist, lowest id first."""
        return [path for _, path in sorted(self._by_id().items())]

    def clean_up(self) -> None:
        """Removes all but the `max_to_keep` exports with the highest ids. Symlinks stay."""
        if self._max_to_keep > 0:
            own = [path for path in self.managed_files if not self._is_linked(path)]
            for path in own[: -self._max_to_keep]:
                files.remove_tree(path)

    def next_name(self) -> str:
        """Returns the path for a new export."""
        path = self._path(self._next_id_fn())
        if self._is_linked(os.path.dirname(path)):
            raise ValueError(
                f"{path} is inside a link, so an export would replace what that leads to. Remove "
                "the link, or use another `base_name`."
            )
        return path

    def _is_linked(self, path: str) -> bool:
        """Whether `path`, or a parent of it up to `{base_name}-{id}`, is a symlink."""
        is_inside = path.startswith(f"{self._base_name}-")
        return is_inside and (files.is_link(path) or self._is_linked(os.path.dirname(path)))

    def _path(self, export_id: int | str) -> str:
        return safe_normpath(os.path.join(f"{self._base_name}-{export_id}", self._subdirectory))

    def _by_id(self) -> dict[int, str]:
        # Not a glob, to which brackets and stars in the name would mean something.
        folder, name = os.path.split(self._base_name)
        entries = files.names_in(folder or ".")
        matches = (re.fullmatch(rf"{re.escape(name)}-(\d+)", entry) for entry in entries)
        paths = {int(match[1]): self._path(match[1]) for match in matches if match}
        return {number: path for number, path in paths.items() if tf.io.gfile.exists(path)}


class ExportSavedModel:
    """An action that exports a SavedModel. Each export appears whole or not at all.

    It exports under a hidden name, then renames; on an object store, `saved_model.pb` appears last.

    Args:
        model: What to export. A sharded model is gathered first.
        file_manager: Names the exports, and removes old ones.
        signatures: As for `tf.saved_model.save`.
        options: As for `tf.saved_model.save`.
    """

    def __init__(
        self,
        model: tf.Module,
        file_manager: ExportFileManager,
        signatures: object,
        options: tf.saved_model.SaveOptions | None = None,
    ) -> None:
        self.model, self.file_manager = model, file_manager
        self.signatures, self.options = signatures, options
        # A manager of the user's own need not say where it writes.
        base_name = getattr(self.file_manager, "_base_name", None)
        self.destination = None if base_name is None else Destination(base_name)

    def __call__(self, _: object) -> None:
        if not (is_chief() if self.destination is None else self.destination.is_mine):
            # Reading a sync-on-read variable is a collective, so the writer cannot export alone.
            with tempfile.TemporaryDirectory(prefix="orbitlite-") as scratch:
                self._save(scratch)
            return
        path = safe_normpath(self.file_manager.next_name())
        staged = _beside(path, "partial")
        files.remove_tree(staged)  # A killed job may have left it.
        try:
            self._save(staged)
            _publish(staged, path)
        finally:
            files.remove_tree(staged)
        self.file_manager.clean_up()

    def _save(self, path: str) -> None:
        with gathered(self.model):
            tf.saved_model.save(self.model, path, self.signatures, self.options)


def _publish(staged: str, path: str) -> None:
    if (local := files.local_path(path)) is None:
        # Object stores cannot rename a folder at once, so the file that loaders seek goes last.
        files.remove_tree(path)
        for file in sorted(files.below(staged), key=lambda file: file.endswith("saved_model.pb")):
            target = path + file.removeprefix(staged)
            files.make_folder(os.path.dirname(target))
            files.rename(file, target)
        return
    replaced = _beside(path, "replaced")
    files.remove_tree(replaced)
    if os.path.lexists(local):
        files.rename(path, replaced)
    files.rename(staged, path)
    files.remove_tree(replaced)


def _beside(path: str, purpose: str) -> str:
    """Returns the hidden sibling `.{name}.{purpose}` of `path`, never mistaken for an export."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{purpose}")
