"""The sources for `tf.data`, whose position is the serialized state of an iterator."""

import functools
import itertools
import math
import secrets
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base.seeds import UNRECORDED
from orbitlite._base.types import Json
from orbitlite._input import _private, fingerprints, iterators, pipelines
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, Source
from orbitlite._placement.workers import Workers

_CURE = "use `tf.data`'s own sources with stateless random ops, or `orbitlite.data.ArraySource`"


class DatasetSource(Source):
    """Reads a `tf.data.Dataset`, or for a `StandardTrainer` also a distributed dataset.

    Its position holds the iterator's serialized state, each shuffle's epoch and a hash of the
    pipeline. If the iterator cannot be saved or restored, a resume rereads the batches already
    used.
    """

    needs_count = False  # Until the iterator's state turns out not to be savable.
    may_sample = False  # A sample would use up the order of a shuffle's first epoch.

    def __init__(self, data: Any, options: ReadOptions) -> None:
        super().__init__(data, options)
        self._is_distributed = not isinstance(data, tf.data.Dataset)
        self.dataset = pipelines.local_dataset(data) if self._is_distributed else data
        self._counts_at_start: list[int] = []

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        is_distributed = options.for_own_step and _private.has_local_dataset(data)
        return is_distributed or isinstance(data, tf.data.Dataset)

    @property
    def length(self) -> int | float | None:
        count = int(self.dataset.cardinality())
        special = {tf.data.INFINITE_CARDINALITY: math.inf, tf.data.UNKNOWN_CARDINALITY: None}
        return special.get(count, count)

    @property
    def identity(self) -> str:
        if not self._is_distributed:
            return self._identity_of("a dataset")
        replicas, local = _private.replica_counts(self.data)
        return f"a dataset for {local} of {replicas} replicas"

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        opened = self._start_pass() if position is None else self._resume(position)
        return iterators.distribute(self.data, opened) if self._is_distributed else opened

    def position(self, progress: PassProgress) -> InputPosition:
        is_open = progress.iterator is not None and not progress.has_ended
        bookmark: dict[str, Json] = {
            "counts_at_start": self._counts_at_start if is_open else self._epoch_counts.get(),
            "counts": [],
            "iterator": None,
            "pipeline": self._fingerprint,
            "seeds": [seed.value for seed in pipelines.seeds_in(self.dataset)],
        }
        while is_open and progress.unused == 0 and not self.needs_count:
            try:
                before = self._epoch_counts.get(beside_iterator=True)
                state = iterators.serialize(progress.iterator)
                # A thread that prefetches may just have begun an epoch.
                if self._epoch_counts.get(beside_iterator=True) == before:
                    bookmark |= {"counts": before, "iterator": state}
                    break
            except tf.errors.OpError as error:
                self._fall_back_to_count(iterators.gist(error))
        if self.options.for_own_step:
            bookmark["taken"] = progress.batches if is_open else 0
        return {"bookmark": bookmark}

    def synchronize(self, workers: Workers) -> None:
        """Gives each shuffle that has no seed the same seed on all workers."""
        if workers.count == 1:
            return
        remedy = "so the workers would see some examples twice and others never. Give it a `seed`."
        if pipelines.has_unseeded_function(self.dataset):
            raise ValueError(f"The dataset shuffles without a seed inside a function, {remedy}")
        if not pipelines.has_unseeded_stage(self.dataset):
            return
        try:
            seed = workers.exchange(secrets.randbelow(2**30))[0]
            self.dataset = pipelines.seeded(self.dataset, seed)
        except tf.errors.OpError as error:
            raise ValueError(f"The dataset has a shuffle without a seed, {remedy}") from error

    def prepare_to_save(self) -> None:
        dataset, _ = self.dataset, self._fingerprint  # Of its files as they are now.
        may_run_dry = self._epoch_counts.get(beside_iterator=True)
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
            self._fall_back_to_count(f"it uses {reason}")
        if pipelines.has_mixture_that_runs_dry(dataset):
            reason = "it mixes datasets that may all end, which TensorFlow restores wrongly"
            self._fall_back_to_count(reason, "repeat them, or pass `stop_on_empty_dataset=True`")

    def _start_pass(self) -> tf.data.Iterator:
        if "_epoch_counts" in vars(self):  # Only runs that are saved pay for them.
            self._counts_at_start = self._epoch_counts.get()
        return iter(self.dataset)

    def _resume(self, position: InputPosition) -> tf.data.Iterator:
        bookmark, counts = position["bookmark"], self._epoch_counts
        batches = bookmark["taken"] if self.options.for_own_step else position["batches"]
        if batches is None and bookmark["iterator"] is None:
            logging.warning("The checkpoint has no position in `train_dataset`, so it starts anew.")
        seeds = itertools.repeat(UNRECORDED) if bookmark["seeds"] is None else bookmark["seeds"]
        for seed, value in zip(pipelines.seeds_in(self.dataset), seeds, strict=False):
            seed.restore(value)
        if bookmark["pipeline"] not in (None, self._fingerprint):
            _warn_of_change("its data, its batch size or another of its stages differs", batches)
        elif bookmark["iterator"] is not None and not iterators.holds_error(bookmark["iterator"]):
            options = tf.data.Options()
            options.experimental_warm_start = False  # Nothing may run before the counts are set.
            iterator = iter(self.dataset.with_options(options))
            try:
                iterators.restore(iterator, bookmark["iterator"])
            except tf.errors.OpError as error:
                _warn_of_change(iterators.gist(error), batches)
            else:
                counts.set(bookmark["counts"])
                self._counts_at_start = bookmark["counts_at_start"]
                return iterator
        counts.set(bookmark["counts_at_start"])
        iterator = self._start_pass()
        if batches:
            logging.info("Reading %d batches, to get to where the input was.", batches)
            iterators.discard(iterator, batches)
        return iterator

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprints.of_pipeline(self.dataset)

    @functools.cached_property
    def _epoch_counts(self) -> pipelines.EpochCounts:
        return pipelines.EpochCounts(self.dataset)

    def _fall_back_to_count(self, reason: str, cure: str = _CURE) -> None:
        if not self.needs_count:
            self.needs_count = True
            logging.warning(
                "The training data's position cannot be saved: %s. On resume it is read again from "
                "its start, up to where it was. That takes time, and is exact only if it gives the "
                "same batches each time. To cure this, %s.",
                *(reason, cure),
            )


def _warn_of_change(reason: str, batches: int | None) -> None:
    place = f"after its first {batches} batches" if batches else "from its start"
    logging.warning("The input pipeline is not the one saved (%s). It goes on %s.", reason, place)
