"""Saves and restores the position of `tf.data` iterators."""

import contextlib
import functools
import itertools
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base import files
from orbitlite._base.seeds import UNRECORDED
from orbitlite._input import fingerprints, pipelines
from orbitlite._input.pipelines import EpochCounts
from orbitlite.data._shuffle_seed import seeds_in

_FAIL_ON_OUTSIDE_STATE = 2
_BYTES_SAMPLED = 64 << 10
_REREADS = (
    "On resume it is read again from its start, up to where it was. That takes time, and is exact "
    "only if it gives the same batches each time."
)
_CURE = "use `tf.data`'s own sources with stateless random ops, or `orbitlite.data.ArraySource`"


class Bookmarks:
    """Opens a dataset, at its start or at the place where one of its iterators once was.

    Attributes:
        dataset: That dataset.
        can_save: Whether a bookmark holds the iterator, as far as is known yet.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset = dataset
        self._counts: EpochCounts | None = None  # Only runs that are saved pay for them.
        self._counts_at_start: list[int] = []
        self.can_save = True

    def prepare(self) -> None:
        """Gets ready to be saved, and warns of what a resumed run will not repeat exactly."""
        dataset, _ = self.dataset, self._fingerprint  # Of its files as they are now.
        may_run_dry = self._epoch_counts().get(beside_iterator=True)
        if may_run_dry and dataset.options().experimental_symbolic_checkpoint:
            logging.warning(
                "The training data is shuffled and has `experimental_symbolic_checkpoint`, so a "
                "resumed run may take later epochs in another order. To cure this, turn it off."
            )
        if pipelines.has_unseeded_stage(dataset) or pipelines.has_unseeded_function(dataset):
            logging.warning(
                "The training data is shuffled without a seed, so a resumed run keeps its place "
                "but then takes another order than an unbroken one. To cure this, give each "
                "`shuffle` and `list_files` a `seed`."
            )
        if reason := pipelines.outside_state(dataset):
            self._give_up(f"it uses {reason}")
        if pipelines.has_mixture_that_runs_dry(dataset):
            self._give_up(
                "it mixes datasets that may all end, which TensorFlow restores wrongly",
                cure="repeat them, or pass `stop_on_empty_dataset=True`",
            )

    def open(self) -> tf.data.Iterator:
        """Starts a pass."""
        if self._counts is not None:
            self._counts_at_start = self._counts.get()
        return iter(self.dataset)

    def mark(self, iterator: tf.data.Iterator | None) -> dict[str, Any]:
        """Returns the iterator's place. With None, `reopen` will count its way there."""
        bookmark = self._by_count(self._counts_at_start)
        counts = self._epoch_counts()
        while iterator is not None and self.can_save:
            try:
                before = counts.get(beside_iterator=True)
                state = _snapshot(iterator)
            except tf.errors.OpError as error:
                self._give_up(_gist(error))
                break
            # A thread that fetches ahead may just have begun an epoch.
            if counts.get(beside_iterator=True) == before:
                return {**bookmark, "counts": before, "iterator": state}
        return bookmark

    def mark_next_pass(self) -> dict[str, Any]:
        """Returns the place at which `open` would start."""
        return self._by_count(self._epoch_counts().get())

    def reopen(self, bookmark: Mapping[str, Any], batches: int) -> tf.data.Iterator:
        """Returns an iterator at the bookmark, which was that many batches into its pass."""
        counts = self._epoch_counts()
        saved = bookmark.get("seeds", itertools.repeat(UNRECORDED))
        for seed, value in zip(seeds_in(self.dataset), saved, strict=False):
            seed.restore(value)
        if bookmark.get("pipeline", self._fingerprint) != self._fingerprint:
            _warn_of_change("its data, its batch size or another of its stages differs", batches)
        elif bookmark["iterator"] is not None and not pipelines.holds_error(bookmark["iterator"]):
            options = tf.data.Options()
            options.experimental_warm_start = False  # Nothing may run before the counts are set.
            iterator = iter(self.dataset.with_options(options))
            try:
                pipelines.restore(iterator, bookmark["iterator"])
            except tf.errors.OpError as error:
                _warn_of_change(_gist(error), batches)
            else:
                counts.set(bookmark["counts"])
                self._counts_at_start = bookmark["counts_at_start"]
                return iterator
        counts.set(bookmark["counts_at_start"])
        iterator = self.open()
        if batches:
            logging.info("Reading %d batches, to get to where the input was.", batches)
            discard(iterator, batches)
        return iterator

    def _by_count(self, counts: list[int]) -> dict[str, Any]:
        bookmark = {"counts_at_start": counts, "counts": [], "iterator": None}
        seeds = [seed.value for seed in seeds_in(self.dataset)]
        return {**bookmark, "pipeline": self._fingerprint, "seeds": seeds}

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprints.of_pipeline(self.dataset, _sample_of_file)

    def _epoch_counts(self) -> EpochCounts:
        if self._counts is None:
            self._counts = EpochCounts(self.dataset)
        return self._counts

    def _give_up(self, reason: str, cure: str = _CURE) -> None:
        if self.can_save:
            self.can_save = False
            message = "The training data's position cannot be saved: %s. %s To cure this, %s."
            logging.warning(message, reason, _REREADS, cure)


class IteratorState:
    """Gives an iterator that the user drives `get_state` and `set_state`."""

    def __init__(self, iterator: tf.data.Iterator, name: str) -> None:
        self._iterator = iterator
        self._name = name
        self._can_save = True

    def get_state(self) -> tf.Tensor | None:
        """Returns the iterator's place, or None if that cannot be saved."""
        try:
            return _snapshot(self._iterator) if self._can_save else None
        except tf.errors.OpError as error:
            self._can_save = False
            logging.warning(
                "The iterator `%s` cannot be saved (%s), so a resumed run takes it from its start. "
                "To cure this, use `tf.data`'s own sources with stateless random ops.",
                *(self._name, _gist(error)),
            )
            return None

    def set_state(self, state: tf.Tensor | None) -> None:
        """Moves the iterator to that place."""
        if state is None:
            logging.warning("The checkpoint has no position for the iterator `%s`.", self._name)
            return
        try:
            pipelines.restore(self._iterator, state)
        except tf.errors.OpError as error:
            raise ValueError(
                f"The iterator `{self._name}` is not of the pipeline that was saved "
                f"({_gist(error)}). Build it as it was in that run."
            ) from error


def discard(iterator: tf.data.Iterator, batches: int) -> int:
    """Reads that many batches, and returns how many there were."""
    return sum(1 for _ in itertools.islice(iterator, batches))


def _snapshot(iterator: tf.data.Iterator) -> tf.Tensor:
    """Returns what `tf.train.Checkpoint` would write, with the batches that were fetched ahead."""
    with tf.device("CPU:0"):
        return tf.raw_ops.SerializeIterator(
            resource_handle=pipelines.handle_of(iterator),
            external_state_policy=_FAIL_ON_OUTSIDE_STATE,
        )


def _sample_of_file(name: bytes) -> bytes:
    """Returns a file's size and, from a local disk, its start. For other text, nothing."""
    with contextlib.suppress(OSError, ValueError, tf.errors.OpError):
        if (local := files.local_path(name.decode())) is None:
            return b"%d" % tf.io.gfile.stat(name).length
        if os.path.isfile(local):
            with open(local, "rb") as file:
                return b"%d %b" % (os.path.getsize(local), file.read(_BYTES_SAMPLED))
    return b""


def _warn_of_change(reason: str, batches: int) -> None:
    place = f"after its first {batches} batches" if batches else "from its start"
    logging.warning("The input pipeline is not the one saved (%s). It goes on %s.", reason, place)


def _gist(error: tf.errors.OpError) -> str:
    return error.message.rpartition("}} ")[2].partition("[Op:")[0].strip(" .\n")[:200]
