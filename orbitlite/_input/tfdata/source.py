"""The source for `tf.data` pipelines, whose position is the serialized state of an iterator."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from absl import logging

from orbitlite._base import seeds
from orbitlite._compat.seeds import has_peers
from orbitlite._input import _private, iterators, pipelines
from orbitlite._input.errors import PositionLost
from orbitlite._input.preprocessing import Stage
from orbitlite._input.source import InputPosition, PassProgress, ReadOptions, Source
from orbitlite._input.tfdata import (
    choices,
    comparison,
    draws,
    epochs,
    identity,
    own_files,
    passes,
    splits,
    stages,
)
from orbitlite._input.tfdata.batching import Offset
from orbitlite._input.tfdata.bookmarks import Bookmark, bookmark_in
from orbitlite._input.tfdata.cursor import Cursor
from orbitlite._input.tfdata.origin import Origin
from orbitlite._placement.workers import Workers


class DatasetSource(Source):
    """Reads a `tf.data.Dataset`, or for a `StandardTrainer` also a distributed dataset.

    If the run is saved or has several workers, it reads a remake of the pipeline in which every
    draw follows from `seed`. Its position is a `Bookmark`.
    """

    may_sample = False  # A sample would use up the order of a shuffle's first epoch.

    def __init__(self, data: Any, options: ReadOptions) -> None:
        super().__init__(data, options)
        self._origin = Origin(data, options.context)
        self._is_seeded = self._is_saved = self._is_plain = self._was_opened = False
        self._repeats_first_pass = options.is_repeatable
        self._revision = stages.revision_of(self._origin.dataset)

    @classmethod
    def accepts(cls, data: object, options: ReadOptions) -> bool:
        is_distributed = options.for_own_step and _private.has_local_dataset(data)
        return is_distributed or isinstance(data, tf.data.Dataset)

    @property
    def dataset(self) -> tf.data.Dataset:
        return self._cursor.dataset if self._is_saved else self._local

    @property
    def needs_count(self) -> bool:  # type: ignore[override]
        return self._is_saved and not self._cursor.is_savable

    @property
    def is_savable_as_given(self) -> bool:
        """Whether the state of a plain iterator over the user's pipeline would resume exactly."""
        given = self._origin.dataset
        has_fixed_seeds = all(seed.is_given for seed in pipelines.seeds_in(given))
        return self._whole is given and self._cursor.is_savable and has_fixed_seeds

    @property
    def length(self) -> int | float | None:
        count = int(self._local.cardinality())
        special = {tf.data.INFINITE_CARDINALITY: math.inf, tf.data.UNKNOWN_CARDINALITY: None}
        return special.get(count, count)

    @property
    def identity(self) -> str:
        if not self._origin.is_distributed:
            return self._identity_of("a dataset")
        replicas, local = _private.replica_counts(self.data)
        return f"a dataset for {local} of {replicas} replicas"

    def check(self, position: InputPosition) -> None:
        if (saved := bookmark_in(position)) is None:
            return super().check(position)
        kinds = position["kind"], self.identity
        comparison.check(saved, self._origin, kinds, is_begun=self._is_begun(position, saved))

    def open(self, position: InputPosition | None, shard: tf.distribute.InputContext) -> Any:
        if not self._was_opened:  # The program may have cut another set since `__init__`.
            splits.freeze(self._origin.dataset)
            self._was_opened = True
        if self._revision != stages.revision_of(self._origin.dataset):
            self._rebuild()
        if position is not None:
            opened = self._resume(position)
        elif self._is_saved:
            opened = self._cursor.start()
        else:
            if self._is_seeded and self._repeats_first_pass:
                counts, first = self._first_epochs
                counts.set(first)
            opened = iter(self._local)
        return iterators.distribute(self.data, opened) if self._origin.is_distributed else opened

    def position(self, progress: PassProgress) -> InputPosition:
        self.prepare_to_save()
        origin, bookmark = self._origin, self._cursor.bookmark(progress, self.length)
        bookmark.description, bookmark.batch_sizes = origin.description, origin.batch_sizes
        bookmark.repeats, bookmark.split_seeds = origin.repeats, origin.chooser.split_seeds
        bookmark.settings, bookmark.orders = origin.choices
        bookmark.seeds = [seed.value for seed in pipelines.seeds_in(origin.dataset)]
        bookmark.seed, bookmark.is_plain = self.seed, self._is_plain
        bookmark.workers, bookmark.is_comparable = origin.workers, origin.is_comparable
        is_idle = progress.has_ended or progress.is_finished or bookmark.is_spent
        sample = origin.sampler.take() if is_idle else origin.sampler.taken
        bookmark.sample = list(sample) if sample else None
        return {"bookmark": bookmark.to_json()}

    def batches_before(self, position: InputPosition) -> int:
        return self._cursor.batches_at_open

    def add_stage(self, stage: Stage) -> None:
        self._stages.append(stage)
        self._rebuild()
        _ = self._local  # The stage may reject the data.

    def use_seed(self, seed: int) -> None:
        self.seed, self._is_seeded, self._repeats_first_pass = seed, True, True
        self._rebuild()

    def synchronize(self, workers: Workers) -> None:
        """Gives all workers one order, up to any `shard` that deals the examples out to them."""
        if workers.count > 1:
            self.seed, self._is_seeded = workers.exchange(self.seed)[0], True
            self._origin.agree(workers, self.seed)
            self._rebuild()
            whole, is_share = self._whole, self._origin.workers > 1
            shared = self._origin.shared_stages(whole)
            passes.check_seeded([s for s in stages.walk(whole) if id(s) in shared or not is_share])

    synchronize_shares = synchronize

    def next_pass(self, progress: PassProgress) -> None:
        self.rewind()

    def rewind(self) -> None:
        if not self._is_saved:
            return
        self._cursor.go_to(Offset())
        begun = self._origin.choices
        if (later := self._origin.chooser.for_next_pass(begun)).settings != begun.settings:
            counts = self._cursor.counts.get()
            self._origin.adopt(later)
            self._rebuild()
            self._cursor.counts.set(counts)

    def prepare_to_save(self) -> None:
        if not self._is_saved:
            _ = self._origin.description, self._origin.sampler  # Of its data as it is now.
            for stage in splits.deciding(self._origin.dataset):
                stage.orbitlite_is_trained_on = True
            self._is_seeded = self._is_saved = True
            self._rebuild()

    def prepare_to_restore(self, position: InputPosition) -> None:
        self.prepare_to_save()
        if (saved := bookmark_in(position)) is None:
            return
        origin = self._origin
        values = itertools.repeat(seeds.UNRECORDED) if saved.seeds is None else saved.seeds
        for seed, value in zip(pipelines.seeds_in(origin.dataset), values, strict=False):
            seed.restore(value)
        is_same = comparison.change_of_data(saved, origin) is None
        self._is_plain = saved.is_plain and is_same
        if saved.description is not None:
            self.seed = saved.seed
            # Weights that have seen a training set keep it, whatever else has changed.
            if identity.have_one_source(saved.description, origin.description):
                is_own = is_same and saved.workers == origin.workers
                origin.adopt(saved.choices, splits_only=not is_own)
        self._rebuild()

    @functools.cached_property
    def _whole(self) -> tf.data.Dataset:
        """The pipeline of a whole pass, before `tf.distribute` cuts it up."""
        origin = self._origin
        dataset = origin.chooser.applied(origin.choices) if self._is_seeded else origin.dataset
        if not (self._is_plain or self._repeats_first_pass):
            dataset = splits.reshuffled(dataset)
        if self._is_seeded:
            dataset = passes.in_fixed_order(dataset)
            dataset = choices.seeded(dataset, self._seed_picker(dataset))
        if not origin.is_distributed:
            dataset = self._staged(dataset)
        if self._is_seeded and not self._is_plain:
            dataset = epochs.with_cached_epochs_fixed(epochs.with_shuffles_unfused(dataset))
            dataset = epochs.with_twins(draws.seeded(dataset, self._seed_picker(dataset)))
            if origin.is_distributed and origin.is_split_later and origin.workers > 1:
                dataset = own_files.for_distribution(dataset, origin.context)
        return dataset

    @functools.cached_property
    def _local(self) -> tf.data.Dataset:
        return self._localized(self._whole)

    @functools.cached_property
    def _cursor(self) -> Cursor:
        is_own = self.options.for_own_step
        every = passes.Passes(
            self._whole, self._localized, is_plain=self._is_plain, counts_itself=is_own
        )
        return Cursor(every, self._origin, for_own_step=is_own)

    @functools.cached_property
    def _first_epochs(self) -> tuple[epochs.EpochCounts, list[int]]:
        """The counts of the stages that `seed` decides, and their values before any pass."""
        own = filter(self._origin.chooser.is_seeded_here, stages.walk(self._whole))
        counts = epochs.EpochCounts(self._whole, list(own))
        return counts, counts.get()

    def _rebuild(self) -> None:
        self._revision = stages.revision_of(self._origin.dataset)
        for name in ("_whole", "_local", "_cursor", "_first_epochs"):
            vars(self).pop(name, None)

    def _localized(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        origin = self._origin
        return self._staged(origin.localized(dataset)) if origin.is_distributed else dataset

    def _seed_picker(self, dataset: tf.data.Dataset) -> Callable[[Any], int]:
        # Workers whose own steps read undistributed data exchange nothing, so share a constant.
        is_apart = self.options.for_own_step and not self._origin.is_distributed and has_peers()
        shared = seeds.repeatable_seed() if is_apart else self.seed
        return self._origin.seed_picker(dataset, shared, self.seed)

    def _batches_used(self, position: InputPosition, saved: Bookmark) -> int | None:
        return saved.taken if self.options.for_own_step else position["batches"]

    def _is_begun(self, position: InputPosition, saved: Bookmark) -> bool:
        return self._batches_used(position, saved) != 0 or any(saved.offset)

    def _resume(self, position: InputPosition) -> tf.data.Iterator:
        self.prepare_to_save()
        if (saved := bookmark_in(position)) is None:
            raise PositionLost("its position is not that of a `tf.data` pipeline")
        batches, origin = self._batches_used(position, saved), self._origin
        if saved.description is None:
            hashed = origin.dataset if origin.is_split_later else origin.localized(origin.dataset)
            hashed = hashed if self.options.for_own_step else self._staged(hashed)
            return self._cursor.resume_old(saved, batches, hashed)
        is_alike = position["kind"] == self.identity and saved.batch_sizes == origin.batch_sizes
        if not self._is_begun(position, saved):
            self.rewind()
            self._cursor.counts.set(saved.counts_at_start)
            return self._cursor.start()
        if saved.repeats != origin.repeats:
            logging.info(
                "The data goes on, though %s.", comparison.change_of_repeats(saved, origin)
            )
            if is_alike or not saved.is_spent:
                return self._cursor.resume_repeated(saved, batches)
        if saved.is_spent and (saved.iterator is None or not is_alike):
            return self._cursor.resume_at_end(saved, self.length)
        if saved.batch_sizes == origin.batch_sizes:
            return self._cursor.resume(saved, batches)
        logging.info("The data goes on, though %s.", comparison.change_of_size(saved, origin))
        replicas = _private.replica_counts(self.data)[0] if origin.is_split_later else 1
        return self._cursor.resume_resized(saved, batches, replicas, self.length)
