"""Reads and sets the epoch of each random stage of a pipeline, which decides its next order."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from orbitlite._input import iterators, pipelines
from orbitlite._input.tfdata import stages
from orbitlite._input.tfdata.stages import argument_of, kind_of

ALIKE_EACH_PASS = {"reshuffle_each_iteration": False, "rerandomize_each_iteration": False}
_COUNT = "epoch_num_random_samples"
_SHUFFLE_STATE = "num_random_samples seed seed2 epoch num_elements slices_size"


def changes_each_pass(stage: Any) -> bool:
    """Whether `stage` is a shuffle or a `Dataset.random` that gives each iterator other draws."""
    if kind_of(stage) == "Random":
        return bool(argument_of(stage, "rerandomize"))
    return kind_of(stage) == "Shuffle" and bool(argument_of(stage, "reshuffle_each_iteration"))


def drawn_seeds(stage: Any) -> tuple[int, int]:
    """Returns the seeds of a random stage's next pass, which TensorFlow may have drawn."""
    state = iterators.integers_in(iterators.serialize(_spare_iterator(stage)), kind_of(stage))
    return state["seed"], state["seed2"]


def with_shuffles_unfused(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns `dataset` with `shuffle` and `repeat` for each `shuffle_and_repeat`.

    The fused stage has no epoch counter that a spare iterator could read and set.
    """

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if kind_of(stage) != "ShuffleAndRepeat":
            return None
        shuffle = inputs[0].shuffle(argument_of(stage, "buffer_size"), seed=1)
        shuffle = stages.remade(shuffle, inputs, seed=stages.seeds_of(stage))
        shuffle.orbitlite_original = stages.original_of(stage)
        return shuffle.repeat(argument_of(stage, "count"))

    return stages.rebuild(dataset, edit)


def with_cached_epochs_fixed(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns `dataset` with each seeded stage before a `cache` repeating its first epoch.

    The cache replays that epoch, so a resumed run has to fill it with the same one.
    """
    caches = [stage for stage in stages.walk(dataset) if kind_of(stage) == "Cache"]
    cached = set(map(id, filter(changes_each_pass, stages.read_once_by(caches))))

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        if id(stage) not in cached:
            return None
        first = drawn_seeds(stages.remade(stage, inputs))
        return stages.remade(stage, inputs, seed=first, **ALIKE_EACH_PASS)

    return stages.rebuild(dataset, edit)


def with_twins(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns `dataset` with a tiny twin for each remade shuffle, that counts the same epochs.

    Reading the counter from a shuffle itself takes as long as saving its whole buffer.
    """

    def edit(stage: Any, inputs: list[tf.data.Dataset]) -> tf.data.Dataset | None:
        is_remade = stages.original_of(stage) is not stage
        if not (is_remade and kind_of(stage) == "Shuffle" and changes_each_pass(stage)):
            return None
        twin = stages.tiny_shuffle(stages.seeds_of(stage), reshuffles=True)
        stages.share_epochs(shuffle := stages.remade(stage, inputs), twin)
        return shuffle

    return stages.rebuild(dataset, edit)


class EpochCounts:
    """Reads and sets how far each random stage of a dataset is in its sequence of epochs.

    An iterator's saved state holds this count only while the stage still has elements. Saved after
    a short last batch or between passes, it would resume with the second epoch's order. But all
    iterators of a stage share the count, so a spare one that never runs can read and set it.

    A stage that repeats for ever has elements until another stage, such as `take`, ends the pass.
    The counts of such stages come last, so that a shorter list can leave them out.

    `counted` lists the stages to count, by default all that change with each pass.
    """

    def __init__(self, dataset: tf.data.Dataset, counted: Sequence[Any] | None = None) -> None:
        every = stages.walk(dataset)
        if counted is None:
            counted = [each for stage in every for each in (stage, *stages.stand_ins_of(stage))]
        endless = (s for s in every if kind_of(s) == "Repeat" and argument_of(s, "count") < 0)
        never_empty = {id(stages.inputs_of(stage)[0]) for stage in endless}
        random = sorted(filter(changes_each_pass, counted), key=lambda s: id(s) in never_empty)
        self._may_run_dry = sum(id(stage) not in never_empty for stage in random)
        self._is_endless = dataset.cardinality() == tf.data.INFINITE_CARDINALITY
        self._counters = [*map(_Counter, random)]

    def get(self, *, beside_iterator: bool = False) -> list[int]:
        """Returns each stage's epoch counter, which decides the draws of its next epoch.

        `beside_iterator` omits the counters that a serialized iterator is sure to hold itself.
        """
        last = self._may_run_dry if beside_iterator and self._is_endless else None
        return [counter.get() for counter in self._counters[:last]]

    def set(self, counts: Sequence[int]) -> None:
        """Restores each stage's epoch counter, unless the number of stages has changed."""
        if len(counts) in (self._may_run_dry, len(self._counters)):
            for counter, count in zip(self._counters, counts, strict=False):
                counter.set(count)


class _Counter:
    """The epoch counter of one stage."""

    def __init__(self, stage: Any) -> None:
        self._kind = kind_of(stage)
        self._spare = _spare_iterator(getattr(stage, "orbitlite_twin", stage))
        # Making the spare began an epoch, and drew two seeds. A remake has had no other epoch.
        self.set(self.get() - 2 if stages.original_of(stage) is stage else 0)

    def get(self) -> int:
        return iterators.integers_in(iterators.serialize(self._spare), self._kind)[_COUNT]

    def set(self, count: int) -> None:
        """Sets the counter by restoring a made-up state into the spare iterator."""
        if self._kind == "Shuffle":
            own = {_COUNT: count, "end_of_input_sequence": 1}
            entries = {
                "Shuffle": own | dict.fromkeys(_SHUFFLE_STATE.split(), 0),
                "Shuffle:buffer": {"num_elements": 0},
            }
        else:
            own = {_COUNT: count, "num_random_samples": 0, "seed": 0, "seed2": 0}
            entries = {"Random": {iterators.full_key("Random", k): v for k, v in own.items()}}
        iterators.restore(self._spare, iterators.state_of(entries))


def _spare_iterator(stage: Any) -> tf.data.Iterator:
    options = pipelines.on_demand()
    options.experimental_symbolic_checkpoint = False
    return iter(stage.with_options(options))
