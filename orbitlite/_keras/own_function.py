"""The fallback for steps the engine cannot run: Keras's `train_function` or `test_function`."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import cast

import tensorflow as tf
from absl import logging

from orbitlite._base.types import CompiledModel, Nest
from orbitlite._callbacks.logs import unnested
from orbitlite._compat import compiled, seeds
from orbitlite._compat.detect import Flavour, flavour_of
from orbitlite._engine.options import TrainerOptions
from orbitlite._engine.plans import obstacles
from orbitlite._input import conversion, pipelines, shards
from orbitlite._input.feed import Feed
from orbitlite._keras.arguments import compiled_plan
from orbitlite._keras.refusals import Refusal
from orbitlite._placement.placement import Placement

_BATCHES_AT_A_TIME = 16
_LOST = {"train": "the engine's speed and its guard against NaN", "test": "the engine's speed"}


def can_run(
    model: CompiledModel, feed: Feed, placement: Placement, options: TrainerOptions
) -> bool:
    """Whether `fit` may fall back on Keras's `train_function` with these options and input."""
    plain = TrainerOptions(plan=compiled_plan(model, placement))
    of_the_step = dataclasses.replace(options, seed=None, flops_per_example=None, exact_resume=True)
    is_at_home = placement.strategy is model.distribute_strategy and not placement.scheduler
    return of_the_step == plain and is_at_home and (feed.is_global or placement.num_replicas == 1)


def check_resumes_exactly(model: CompiledModel, reason: str) -> None:
    """Refuses tf_keras's random layers, whose state is not saved if Keras's own function runs."""
    if flavour_of(model) is Flavour.TF_KERAS and seeds.may_draw(model):
        case = f"There is a `model_dir`, and the model has random layers, but {reason}"
        raise Refusal.RANDOM_LAYERS.error(case)


def reason_from(error: Exception) -> str:
    """Returns a clause for a warning, which says that tracing the step failed with `error`."""
    last_line = (str(error).strip().splitlines() or [""])[-1].strip()
    gist = last_line if hasattr(error, "ag_error_metadata") else obstacles.gist(error)
    return f"the engine cannot trace its step ({type(error).__name__}: {gist:.300})"


@dataclasses.dataclass
class OwnFunction:
    """Runs Keras's `train_function` or `test_function` as a fallback, and warns of that once."""

    model: CompiledModel  # It runs in the strategy that it was created in.
    kind: str  # "train" or "test".
    feed: Feed
    reason: str | None  # Why the engine does not run the step, or None for no warning.
    latest: Nest = None  # The logs of the latest step.
    has_run: bool = False  # Whether a step has run, and so has created its variables.
    rows: int = 0  # The length of the latest batch.

    def run(self, steps: int) -> int:
        """Takes `steps` steps, or fewer if the data ends, and returns how many."""
        done = self.feed.run(self._loop, steps)
        while done < steps and not self.feed.is_exhausted:
            done += self.feed.run(self._loop, steps - done)
        return done

    def create_variables(self) -> None:
        """Runs one step if none has run, to create the variables that a restore will overwrite."""
        if not self.has_run and (batches := self.feed.look_ahead(1)):
            self._run_on(batches)

    def _loop(self, iterator: tf.data.Iterator, steps: int) -> int:
        done = 0
        while batches := [*itertools.islice(iterator, min(steps - done, _BATCHES_AT_A_TIME))]:
            self._run_on(batches)
            done += len(batches)
        return done

    def _run_on(self, batches: Sequence[Nest]) -> None:
        iterator = iter(self._distributed(batches))
        with compiled.own_function(self.model, self.kind, shards.unwrapped(batches[0])) as function:
            for _ in batches:
                self.latest = function(iterator)
        # Only now is it clear that the fault was not in the model.
        if self.reason and not self.has_run:
            message = "The model's own %s function runs, since %s. That loses %s."
            logging.warning(message, self.kind, self.reason, _LOST[self.kind])
        self.has_run, self.rows = True, int(shards.count_rows(batches[-1]))

    def _distributed(self, batches: Sequence[Nest]) -> tf.distribute.DistributedDataset:
        strategy = cast(tf.distribute.Strategy, self.model.distribute_strategy)
        if isinstance(spec := self.feed.element_spec, shards.OwnRows):
            pieces = [piece for batch in batches for piece in self.feed.local_batches(batch)]
            first_axes = [[index, 0] for index in range(len(tf.nest.flatten(spec.batch)))]
            local = pipelines.dataset_of(pieces, conversion.relaxed(spec.batch, first_axes))
            return strategy.distribute_datasets_from_function(lambda _: local)
        options = tf.data.Options()
        by_data = tf.data.experimental.AutoShardPolicy.DATA
        options.experimental_distribute.auto_shard_policy = by_data
        dataset = pipelines.dataset_of(batches, spec).with_options(options)
        return strategy.experimental_distribute_dataset(dataset)

    def logs(self, results: Mapping[str, Nest]) -> Mapping[str, Nest]:
        """Returns the last step's logs, or the metrics' `results` if both have the same keys."""
        latest = unnested(self.latest or results)
        return results if latest.keys() == results.keys() else latest
