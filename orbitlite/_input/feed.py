"""Turns the user's data into the shards of each step, and knows how much of it was used."""

import functools
import itertools
import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from absl import logging

from orbitlite._base import timing
from orbitlite._base.runtime import free_ended, graph_function
from orbitlite._base.seeds import UNRECORDED
from orbitlite._base.types import Nest
from orbitlite._graph import graphs
from orbitlite._input import pipelines, shards, sources
from orbitlite._input.iterators import Bookmarks, discard
from orbitlite._input.python_input import PythonInput
from orbitlite._input.shards import Shard
from orbitlite._input.windows import Packing, Window
from orbitlite._placement.placement import Placement
from orbitlite.data._array_source import ArraySource
from orbitlite.data._batches import Batches
from orbitlite.utils import common

# The batches that a step reads, of which the last ones are empty at the end of the data. Or an
# optional that tells whether there is any, and then each local replica's packed window.
Pulled = list[tf.experimental.Optional]

# What a Trainer or an Evaluator takes as its input.
Source: TypeAlias = tf.data.Dataset | Batches | Iterable[Nest]
Data: TypeAlias = Source | ArraySource | PythonInput | Callable[..., Source]

_MAX_BYTES_AHEAD = 32 << 20
_STEPS_SAMPLED = 16
_GLOBAL_DATASET = "a dataset of global batches"


class Feed:
    """This worker's input.

    A dataset, an `ArraySource` or a Python source has global batches, of which each replica takes
    its rows. A dataset function gives batches for one replica, as it does in `tf.distribute`.

    Args:
        data: One of those four.
        placement: Where the steps run.
        window: The number of batches that each replica takes in one step.

    Attributes:
        window_size: That number.
        is_global: Whether the batches are.
        element_spec: Theirs. That of a Python source is replaced if an axis turns out to vary.
        is_exhausted: Whether the data ended during the latest `run`. The next starts a new pass.
        steps_run: The steps of all calls of `run` so far.
    """

    def __init__(self, data: object, placement: Placement, window: int = 1) -> None:
        self._placement = placement
        self.window_size = window
        self._source = data if isinstance(data, ArraySource) else None
        self.is_global = not callable(data) or sources.gives_batches(data)
        self._batches_per_step = window * (1 if self.is_global else len(placement.local_replicas))
        found = _input_of(data, placement) if self.is_global else _called(data, placement)
        self._python = found if isinstance(found, PythonInput) else None
        self._dataset = found.dataset if isinstance(found, PythonInput) else found
        self.element_spec = self._dataset.element_spec
        if self._python is not None:
            self._python.batches_per_step = self._batches_per_step
            if placement.input_context.num_input_pipelines > 1 and not self.is_global:
                self._python.may_loosen = False  # The workers' own sources would not do it in step.
        self._cursor = 0  # Where in an ArraySource this pass began.
        self._taken = 0  # The batches of this pass that steps have used.
        self._lost: int | None = None  # After an error, the least that the iterator is beyond them.
        self._waits_for_steps = False
        self._iterator: tf.data.Iterator | None = None
        self._ahead: list[Nest] = []
        self._bookmarks = Bookmarks(self._dataset)
        self._resume_at: Mapping[str, Any] | None = None  # Opened late: an evaluation job never is.
        self.is_exhausted = False
        self.steps_run = 0

    # On the host.

    @property
    def iterator(self) -> tf.data.Iterator:
        """The iterator of the current pass."""
        if self._iterator is not None:
            return self._iterator
        if self._source is not None:
            self._iterator = iter(self._dataset)
            discard(self._iterator, self._taken)
        elif self._python is not None:
            self._iterator = self._python.open(self._resume_at, self._taken)
        elif self._resume_at is not None:
            self._iterator = self._bookmarks.reopen(self._resume_at, self._taken)
        else:
            self._iterator = self._bookmarks.open()
        self._resume_at = None
        return self._iterator

    def run(self, loop: Callable[[tf.data.Iterator, int], int], steps: int) -> int:
        """Calls `loop(iterator, steps)` on the next batches, and returns how many steps it took.

        It takes fewer if the data ends, or if the next batch needs another `element_spec`.
        """
        if self.is_exhausted:
            self._next_pass()
        if self._placement.static_shapes:
            _ = self._batch_size  # It may look ahead, which is too late once `loop` is tracing.
        if self._python is not None and steps:
            _ = self.iterator  # A resumed reader has to get to its place first.
            used = self._python.reader.count - len(self._ahead)
            self._python.reader.keep_from(used + steps * self._batches_per_step - 1)
        done = 0
        if self._ahead:
            ahead = min(steps, -(-len(self._ahead) // self._batches_per_step))
            done = self._count(loop(iter(self.replay()), ahead))
        if done < steps:
            self._taken, self._lost = self._taken + (self._lost or 0), None
            done += self._count(loop(self.iterator, steps - done))
        self._raise_error()
        self.is_exhausted = done < steps and not self._loosen()
        return done

    def broke_off(self, error: BaseException, steps: int) -> bool:
        """Hears of an error, and of the steps that the loop inside `run` had completed before it.

        A run that is saved now goes on with the next step's batches. One that trains on here
        goes on after all that was read, and so passes over a bad batch.

        Returns:
            Whether the error is the input's own, which leaves no step half done.
        """
        self._count(steps)
        is_read = isinstance(error, Exception) and self._python is None and not self._ahead
        if self._iterator is not None:
            self._lost = self._batches_per_step if is_read else 0
        try:
            self._raise_error()
        except Exception as own:
            return own is error
        return isinstance(error, tf.errors.OpError) and "IteratorGetNext" in error.message

    def _count(self, steps: int) -> int:
        self.steps_run += steps
        self._taken += steps * self._batches_per_step
        del self._ahead[: steps * self._batches_per_step]
        return steps

    def look_ahead(self, steps: int) -> Sequence[Nest]:
        """Returns the batches of the next steps, or of fewer big ones, and keeps them for `run`."""
        if self.is_exhausted:
            self._next_pass()
        while len(self._ahead) < steps * self._batches_per_step:
            with timing.phase("input"):
                batches = list(itertools.islice(self.iterator, self._batches_per_step))
            self._ahead += batches
            if not batches or shards.count_bytes(self._ahead) > _MAX_BYTES_AHEAD:
                break
        self._raise_error()
        return tuple(self._ahead)

    def largest_shard(self) -> Shard:
        """Returns a shard as large as any of the next few, or one of no rows. It uses none up."""
        specs = tf.nest.flatten(self.element_spec)
        shapes = [spec.shape for spec in specs if hasattr(spec, "shape")]
        batches: Sequence[Nest] = [blank := shards.blank(self.element_spec)]
        if not all(shape.is_fully_defined() for shape in shapes):
            varies = not all(shape[1:].is_fully_defined() for shape in shapes)
            batches = self.look_ahead(_STEPS_SAMPLED if varies else 1)
        batch = max(batches, key=shards.count_bytes, default=blank)
        parts = self._placement.num_replicas if self.is_global else 1
        return self._shard(batch, tf.constant(bool(batches)), 0, parts)

    def known_rows(self) -> int:
        """Returns the length of a replica's whole batch if the source tells it, or else 0."""
        if (source := self._source) is None:
            return 0
        rows = source.batch_size if source.repeat else min(source.batch_size, source.num_examples)
        return -(-rows // self._placement.num_replicas)

    def replay(self) -> tf.data.Dataset:
        """Returns the batches that `look_ahead` kept, as a dataset of the same element spec."""
        return pipelines.holding(self._ahead, self.element_spec)

    def steps_left(self) -> int | None:
        """Returns how many steps this pass has left, if it ends and says when."""
        batches = int(self._dataset.cardinality())
        if self._python is not None and (count := self._python.count()) and math.isfinite(count):
            batches = int(count)
        taken = 0 if self.is_exhausted else self._taken
        return None if batches < 0 else -(-(batches - taken) // self._batches_per_step)

    @property
    def fits_one_program(self) -> bool:
        """Whether XLA can take a step's input whole. It cannot unpack batches of several shapes."""
        return self._packing is None or self._packing.is_static

    def fixed_rows(self) -> int | None:
        """Returns the length of a batch, if all are known to have the same."""
        if (source := self._source) is None or source.repeat:
            return shards.static_rows(self.element_spec)
        size = min(source.batch_size, source.num_examples)
        return None if source.num_examples % size else size

    def _loosen(self) -> bool:
        if self._python is None or not self._python.loosen():
            return False
        self._dataset, self._iterator = self._python.dataset, None
        self.element_spec = self._dataset.element_spec
        vars(self).pop("_packing", None)
        return True

    def _raise_error(self) -> None:
        if self._python is not None:
            self._python.raise_error()

    def _next_pass(self) -> None:
        """Starts on the data again. A shuffled source takes its next order."""
        if self._source is not None:
            self._seek(self._source.advanced(self._cursor, self._taken))
        # A pass that had ended when it was saved left the bookmark of the next.
        resume_at = self._resume_at
        if self._python is not None and resume_at is None:
            self._python.reader.next_pass()
        self._close()
        self._resume_at = resume_at

    def _seek(self, cursor: int) -> None:
        if self._source is not None:
            self._cursor, self._dataset = cursor, self._source.dataset(cursor)

    def rewind(self) -> None:
        """Goes back to the start of this pass."""
        self._close()
        if self._python is not None:
            self._python.reader.rewind()

    def _close(self) -> None:
        held, self._iterator = [self._iterator], None
        if self.is_exhausted:
            free_ended(held)
        self._ahead, self._taken, self._lost = [], 0, None
        self._resume_at, self.is_exhausted = None, False

    def skip(self, steps: int) -> None:
        """Passes over the batches of that many steps, into further passes if need be."""

        def read(iterator: tf.data.Iterator, steps: int) -> int:
            batches = discard(iterator, steps * self._batches_per_step)
            return max(self._placement.workers.exchange(-(-batches // self._batches_per_step)))

        while steps > 0:
            is_new_pass = self.is_exhausted
            done = self.run(read, steps)
            if is_new_pass and self.is_exhausted and not done:
                return
            steps -= done

    # For checkpoints.

    def prepare_to_save(self) -> None:
        """Warns of what a resumed run will not repeat exactly."""
        if self._python is not None:
            self._python.reader.prepare()
        elif self._source is None:
            self._bookmarks.prepare()
            self._waits_for_steps = True

    def get_state(self) -> dict[str, Any]:
        """Returns the position of the batches that steps have used, whatever was read ahead."""
        state = {"kind": self._kind(), "batches": self._taken, "is_exhausted": self.is_exhausted}
        if self._source is not None:
            cursor = self._source.advanced(self._cursor, self._taken)
            return {**state, "cursor": cursor, "seed": self._source.seed}
        if self._resume_at is not None:
            return {**state, "bookmark": self._resume_at}
        if self._python is not None:
            reader = self._python.reader
            unused = len(self._ahead) if self._lost is None else max(reader.count - self._taken, 0)
            mark = reader.mark_next_pass() if self.is_exhausted else reader.mark(unused)
            return {**state, "bookmark": mark}
        if self.is_exhausted or self._iterator is None:
            return {**state, "bookmark": self._bookmarks.mark_next_pass()}
        is_beyond = bool(self._ahead) or self._lost is not None
        return {**state, "bookmark": self._bookmarks.mark(None if is_beyond else self._iterator)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from what `get_state` returned."""
        self._close()
        if self._source is not None and "cursor" in state:
            self._source.shuffle_seed.restore(state.get("seed", UNRECORDED))
        # `fit` used to save a Python source as the dataset that it made of it.
        is_older = self._python is not None and self.is_global and state["kind"] == _GLOBAL_DATASET
        if state["kind"] != self._kind() and not is_older:
            message = "The input was %s and is now %s, so it starts from its beginning."
            logging.warning(message, state["kind"], self._kind())
            self.rewind()
            self._seek(0)
            return
        self.is_exhausted = state["is_exhausted"]
        if self._source is None:
            self._taken = state["batches"]
            self._resume_at = state["bookmark"]
        elif state["batches"] and not (
            self._source.repeat or state["cursor"] % self._source.num_examples
        ):
            # The cursor alone would begin the next pass, where this one has yet to report its end.
            self._seek(state["cursor"] - 1)
            self._taken = 1
        else:
            self._seek(state["cursor"])

    def _kind(self) -> str:
        """Describes the input by all that a position in it depends on."""
        if self._source is not None:
            return f"an ArraySource of {self._source.num_examples} examples"
        if self.is_global:
            return "a Python source of global batches" if self._python else _GLOBAL_DATASET
        context = self._placement.input_context
        workers, replicas = context.num_input_pipelines, context.num_replicas_in_sync
        made = "Python source" if self._python else "dataset"
        return f"a {made} function for {replicas} replicas on {workers} workers"

    # Traced.

    def pull(self, iterator: tf.data.Iterator) -> Pulled:
        """Reads the batches of one step."""
        if (packing := self._packing) is None:
            return _read(iterator, self._batches_per_step)

        def read() -> tuple[tf.Tensor, list[Shard]]:
            batches = _read(iterator, self._batches_per_step // self.window_size)
            return batches[0].has_value(), [shards[0] for shards in self._cut(batches, False)]

        has_data, packed = packing.pack(read)
        box = tf.experimental.Optional.from_value
        return [tf.cond(has_data, lambda: box(0), lambda: self.nothing()[0]), *map(box, packed)]

    def pull_if(self, wanted: tf.Tensor, iterator: tf.data.Iterator) -> Pulled:
        """Reads them only if `wanted`, so that a loop never reads past its last step.

        An error in a pipeline cancels whatever else the graph is doing. So in a run that is saved,
        the read waits for the step before it, which it might else leave half done.
        """
        waits = self._waits_for_steps and not tf.executing_eagerly()
        ops = tf.compat.v1.get_default_graph().get_operations() if waits else ()
        with tf.control_dependencies([*filter(graphs.may_write, ops)]):
            return tf.cond(wanted, lambda: self.pull(iterator), self.nothing)

    def nothing(self) -> Pulled:
        """Returns what `pull` does at the end of the data."""
        empty = tf.experimental.Optional.empty
        if (packing := self._packing) is None:
            return [empty(self.element_spec) for _ in range(self._batches_per_step)]
        return [empty(spec) for spec in (tf.TensorSpec([], tf.int32), *packing.specs)]

    def shards(self, pulled: Pulled, *, has_data: bool) -> list[list[Shard]]:
        """Returns the input of each local replica, which there opens it with `window`.

        Args:
            pulled: From `pull`. A batch that is missing becomes shards of no rows.
            has_data: Whether the first batch is known to be there.
        """
        if self._packing is None:
            return self._cut(pulled, has_data)
        return [[box.get_value()] for box in pulled[1:]]

    def window(self, shards: list[Shard]) -> Window:
        """Returns a replica's part of the batches of a step."""
        return Window.of(shards) if self._packing is None else self._packing.unpack(shards[0])

    @functools.cached_property
    def _packing(self) -> Packing | None:
        """What keeps a graph from growing with the window, where a loop can take one apart."""
        placement = self._placement
        specs = tf.nest.flatten(self.element_spec)
        has_ranks = all(s.shape.rank is not None for s in specs if isinstance(s, tf.TensorSpec))
        if self.window_size == 1 or placement.is_fed_by_host or not has_ranks:
            return None
        count = self._batches_per_step // self.window_size
        cut = graph_function(lambda iterator: self._cut(_read(iterator, count), False))
        traced = cut.get_concrete_function(tf.data.IteratorSpec(self.element_spec))
        packing = Packing(self.window_size, [shards[0] for shards in traced.structured_outputs])
        return packing if packing.is_static or not placement.static_shapes else None

    def _cut(self, pulled: Pulled, has_data: bool) -> list[list[Shard]]:
        batches = [self._opened(batch, has_data and i == 0) for i, batch in enumerate(pulled)]
        replicas = self._placement.local_replicas
        if self.is_global:
            parts = self._placement.num_replicas
            return [[self._shard(*batch, r, parts) for batch in batches] for r in replicas]
        return [
            [self._shard(*batch, 0, 1) for batch in batches[i :: len(replicas)]]
            for i in range(len(replicas))
        ]

    def _opened(self, box: tf.experimental.Optional, full: bool) -> tuple[Nest, tf.Tensor | None]:
        if full:
            return box.get_value(), None
        present = box.has_value()
        blank = functools.partial(shards.blank, self.element_spec)
        return tf.cond(present, box.get_value, blank), present

    def _shard(self, batch: Nest, present: tf.Tensor | None, index: int, parts: int) -> Shard:
        shard = shards.split(batch, index, parts)
        if self._placement.static_shapes:
            size, multiple = -(-self._batch_size // parts), self._placement.rows_multiple
            shard = shards.padded(shard, size + -size % multiple, filler=batch)
        return shard if present is None else Shard(shard.batch, tf.where(present, shard.rows, 0))

    @functools.cached_property
    def _batch_size(self) -> int:
        static = shards.static_rows(self.element_spec)
        if static is not None:
            return static
        if self._source is not None:
            return min(self._source.batch_size, self._source.num_examples)
        with tf.init_scope():
            return max((int(shards.count_rows(batch)) for batch in self.look_ahead(1)), default=1)


def _read(iterator: tf.data.Iterator, count: int) -> Pulled:
    return [iterator.get_next_as_optional() for _ in range(count)]


def _input_of(data: object, placement: Placement) -> tf.data.Dataset | PythonInput:
    """Returns the input for global batches."""
    if isinstance(data, ArraySource):
        data.shuffle_seed.agree(placement.workers.exchange)
        return data.dataset()
    if isinstance(data, tf.data.Dataset):
        return same_on_all_workers(data, placement)
    if not (isinstance(data, PythonInput) or _is_python(data)):
        raise ValueError(
            f"`data` is of type {type(data).__name__}. Pass a batched `tf.data.Dataset` (not yet "
            "distributed), an iterable of batches, a function that returns either, or "
            "`orbitlite.data.ArraySource(arrays, batch_size)`. A list of bare arrays goes in "
            "`orbitlite.data.Batches`."
        )
    python = data if isinstance(data, PythonInput) else PythonInput(data)
    python.check_same_on(placement.workers)
    return python


def _called(function: Any, placement: Placement) -> tf.data.Dataset | PythonInput:
    """Returns the input that a dataset function makes for this worker."""
    context = placement.input_context
    if common.takes_input_context(function):
        function = functools.partial(function, input_context=context)
    data = function()
    if not (isinstance(data, tf.data.Dataset) or _is_python(data)):
        raise ValueError(
            f"The function given as `data` returned a {type(data).__name__}. Return a "
            "`tf.data.Dataset`, or an iterable of batches."
        )
    if sources.is_iterator(data):  # It has one pass, so each later one calls the function again.
        unread = [data]
        data = Batches(lambda: unread.pop() if unread else function())
    if context.num_input_pipelines == 1:  # The processes of a mesh each run a copy of one.
        return _input_of(data, placement)
    return data if isinstance(data, tf.data.Dataset) else PythonInput(data)


def _is_python(data: object) -> bool:
    return sources.gives_batches(data) or sources.is_list_of_batches(data)


def same_on_all_workers(dataset: tf.data.Dataset, placement: Placement) -> tf.data.Dataset:
    """Returns the dataset with one seed for all workers in each shuffle that had none.

    Each worker takes its own rows of every global batch. Were their orders to differ, some
    examples would be seen twice and others never. All workers must call this.
    """
    if placement.workers.count == 1:
        return dataset
    remedy = "so the workers would see some examples twice and others never. Give it a `seed`."
    if pipelines.has_unseeded_function(dataset):
        raise ValueError(f"The dataset shuffles without a seed inside a function, {remedy}")
    if not pipelines.has_unseeded_stage(dataset):
        return dataset
    try:
        return pipelines.seeded(dataset, placement.workers.exchange(secrets.randbelow(2**30))[0])
    except tf.errors.OpError as error:
        raise ValueError(f"The dataset has a shuffle without a seed, {remedy}") from error
