"""The user's own pipeline, distributed or not, before anything is added to it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from orbitlite._input import _private, fingerprints
from orbitlite._input.tfdata import batching, choices, identity, repeats, samples, splits, stages
from orbitlite._input.tfdata.choices import Choices, Chooser
from orbitlite._placement.workers import Workers


class Origin:
    """Describes `data`, a dataset or a distributed one, and holds the choices to read it with.

    `context` is that of the dataset function that made `data`, if there was one.

    Attributes:
        dataset: The pipeline as the user wrote it.
        context: Says which worker's share it is. It is None if all workers read the same.
    """

    def __init__(self, data: Any, context: tf.distribute.InputContext | None) -> None:
        self._data, self.dataset, self.context = data, data, context
        self.is_distributed = not isinstance(data, tf.data.Dataset)
        self.is_split_later = False  # Whether `tf.distribute` rebatches and shards it.
        if self.is_distributed:
            made_of, self.context = _private.undistributed(data), _private.input_context_of(data)
            self.is_split_later = isinstance(made_of, tf.data.Dataset)
            self.dataset = made_of if self.is_split_later else _private.worker_dataset(data)[0]
        self.workers = self.context.num_input_pipelines if self.context else 1
        self._adopted: Choices | None = None
        self._chooser: tuple[int, Chooser] | None = None
        splits.freeze(self.dataset)

    @property
    def chooser(self) -> Chooser:
        revision = stages.revision_of(self.dataset)
        if self._chooser is None or self._chooser[0] != revision:
            self._chooser = revision, Chooser(self.dataset)
        return self._chooser[1]

    @property
    def choices(self) -> Choices:
        """The choices that the pipeline is read with: its own, unless others were adopted."""
        return self.chooser.kept_splits(self._adopted or self.chooser.own)

    @functools.cached_property
    def description(self) -> identity.Description:
        is_share = self.context is not None and not self.is_split_later
        return identity.describe(self.dataset, self.chooser.tables, is_share=is_share)

    @functools.cached_property
    def sampler(self) -> samples.Sampler:
        return samples.Sampler(self.dataset)

    @functools.cached_property
    def batch_sizes(self) -> list[list[int]]:
        return batching.sizes_of(self.dataset)

    @functools.cached_property
    def repeats(self) -> int | None:
        return repeats.count_of(self.dataset)

    @property
    def is_comparable(self) -> bool:
        """Whether the pipeline has the same description at any number of workers."""
        return self.workers == 1 or bool(self.shared_stages(self.dataset))

    def shared_stages(self, dataset: tf.data.Dataset) -> set[int]:
        """Returns the ids of the stages of `dataset`, a remake, on whose order all workers rely."""
        every = stages.walk(dataset)
        policy = self.dataset.options().experimental_distribute.auto_shard_policy
        if self.is_split_later and policy != tf.data.experimental.AutoShardPolicy.OFF:
            return set(map(id, every))
        shards = (stage for stage in every if {"Shard", "ShardDataset"} & stages.op_types_in(stage))
        return set(map(id, stages.walk(*shards)))

    def adopt(self, other: Choices, *, splits_only: bool = False) -> None:
        """Takes over the choices of another process, if they are of such a pipeline."""
        if other.fit(self.chooser.own):
            self.chooser.settle_splits(other)
            self._adopted = self._adopted if splits_only else other

    def agree(self, workers: Workers, seed: int) -> None:
        """Adopts the chief's choices where the workers rely on one order. A collective.

        A list that is in different orders gets one that follows from `seed`, as it may be long.
        """
        own = self.choices
        digests = [None if order is None else fingerprints.of_tensor(order) for order in own.orders]
        reports = workers.exchange([own.settings, digests])
        if not all(Choices(*report).fit(own) for report in reports):
            return
        orders = list(own.orders)
        for place, table in enumerate(self.chooser.tables):
            if len({report[1][place] for report in reports}) > 1:
                ranks = np.random.default_rng([seed % 2**63, place]).permutation(table.size)
                orders[place] = choices.order_of(ranks)
        agreed = Choices(reports[0][0], orders)
        if self.workers > 1:
            agreed = self.chooser.merged(own, agreed, self.shared_stages(self.dataset))
        self.adopt(agreed)

    def localized(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns what this worker reads of `dataset`, a remake. It has per-replica batches."""
        if not self.is_distributed:
            return dataset
        local, device = _private.worker_dataset(self._data)
        if not self.is_split_later:
            local = dataset
        elif dataset is not self.dataset or stages.revision_of(dataset):
            local, _ = _private.worker_dataset(_private.redistributed(self._data, dataset))
        with tf.device(device):
            return local.with_options(tf.data.Options())

    def seed_picker(self, dataset: tf.data.Dataset, shared: int, own: int) -> Callable[[Any], int]:
        """Returns a function that gives a stage of `dataset` the seed `shared` or this worker's."""
        ids = self.shared_stages(dataset)
        if self.context is not None and self.workers > 1:
            own = choices.derived(own, -1 - self.context.input_pipeline_id)
        return lambda stage: shared if id(stage) in ids else own
