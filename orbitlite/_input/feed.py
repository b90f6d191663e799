"""Cuts a source's batches into the shards of each step, and counts the batches that steps use."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from orbitlite._base import timing
from orbitlite._base.runtime import free_iterators, graph_function
from orbitlite._base.types import Nest
from orbitlite._graph import graphs
from orbitlite._input import iterators, kinds, shards
from orbitlite._input.errors import DamagedFile
from orbitlite._input.pipelines import dataset_of
from orbitlite._input.resuming import ResumableInput
from orbitlite._input.shards import Shard
from orbitlite._input.source import InputPosition, PassProgress
from orbitlite._input.windows import Window, WindowPacker
from orbitlite._placement.placement import Placement

# One step's input: an optional for each batch, which is empty past the end of the data. If windows
# are packed: an optional that says whether there is any batch, then each local replica's window.
Pulled = list[tf.experimental.Optional]

_MAX_BYTES_AHEAD = 32 << 20
_STEPS_SAMPLED = 16


class Feed(ResumableInput):
    """Feeds this worker's replicas from a `Source`, and counts the batches that steps have used.

    Each replica takes its rows of a global batch, of which a worker may have read only its own
    (`shards.OwnRows`). With per-replica batches, the local replicas take one each in turn, as in
    `tf.distribute`. `window` is the number of batches accumulated per step. `data` is a `Source`,
    or anything that `kinds.source_of` takes.
    """

    def __init__(self, data: object, placement: Placement, window: int = 1) -> None:
        super().__init__(placement.workers)
        self.source = source = kinds.source_of(data, placement)
        self._placement, self.window_size = placement, window
        for offer in (source.read_own_share, source.keep_own_rows):
            if source.is_global and placement.input_context.num_input_pipelines > 1:
                offer(placement.input_context)
        self.is_global, self.element_spec = source.is_global, source.spec  # `run` may relax it.
        local = placement.local_replicas
        self._is_split = self.is_global or source.has_worker_batches
        self._batches_per_step = window * (1 if self._is_split else len(local))
        source.batches_per_step = self._batches_per_step
        # The shards of one batch, and the indices of those that this worker's replicas take.
        self._own_parts = local if self.is_global else range(len(local) if self._is_split else 1)
        self._parts = placement.num_replicas if self.is_global else len(self._own_parts)
        self._taken = 0  # The batches of this pass that steps have used.
        self._lost: int | None = None  # After an error, how many more were read at least.
        self._waits_for_steps = False
        self._iterator: tf.data.Iterator | None = None
        self._ahead: list[Nest] = []
        self.is_exhausted = False  # The data ended in the latest `run`, so the next starts a pass.
        self.steps_run = 0  # In all calls of `run`.

    # On the host.

    @property
    def iterator(self) -> tf.data.Iterator:
        self.resume()
        if self._iterator is None:
            self._iterator = self.source.open(None, self._placement.input_context)
        return self._iterator

    def run(self, loop: Callable[[tf.data.Iterator, int], int], steps: int) -> int:
        """Calls `loop(iterator, steps)` on the next batches, and returns how many steps it took.

        The loop takes fewer steps if the data ends, or if a batch needs another `element_spec`.
        """
        done = self._run_in_pass(loop, steps)
        while self.is_exhausted and self.source.repeats_by_passes:
            if not (more := self._run_in_pass(loop, steps - done)):
                break  # A whole pass has no batch.
            done += more
        return done

    def _run_in_pass(self, loop: Callable[[tf.data.Iterator, int], int], steps: int) -> int:
        self._next_pass_if_ended()
        if self._placement.static_shapes:
            _ = self._batch_size  # It may look ahead, which is too late once `loop` is tracing.
        if steps:
            _ = self.iterator  # A source has to be open before it gets the hint.
            self.source.expect_position_after(steps * self._batches_per_step - len(self._ahead))
        done = 0
        if self._ahead:
            ahead = min(steps, -(-len(self._ahead) // self._batches_per_step))
            done = self._count(loop(iter(dataset_of(self._ahead, self.element_spec)), ahead))
        if done < steps:
            self._taken, self._lost = self._taken + (self._lost or 0), None
            with self.source.explaining_errors(self._taken):
                done += self._count(loop(self.iterator, steps - done))
        self.source.raise_deferred()
        if is_relaxed := done < steps and self.source.relax_spec():
            self.element_spec, self._iterator = self.source.spec, None
            vars(self).pop("_packer", None)
        self.is_exhausted = done < steps and not is_relaxed
        return done

    def record_failure(self, error: BaseException, steps: int) -> bool:
        """Updates the input position after `error` aborted a `run` with `steps` steps complete.

        A checkpoint saved now resumes at the failed step's batches. Training on in this process
        starts after the last batch read, and so skips a bad batch. Returns whether `error` came
        from the input, in which case no step is half done.
        """
        self._count(steps)
        is_read = isinstance(error, Exception) and not (self.source.defers_errors or self._ahead)
        if self._iterator is not None:
            self._lost = self._batches_per_step if is_read else 0
        try:
            self.source.raise_deferred()
        except Exception as own:
            return own is error
        is_of_iterator = isinstance(error, tf.errors.OpError) and "IteratorGetNext" in error.message
        return is_of_iterator or isinstance(error, DamagedFile)

    def _count(self, steps: int) -> int:
        self.steps_run += steps
        self.is_finished &= not steps
        self._taken += steps * self._batches_per_step
        del self._ahead[: steps * self._batches_per_step]
        return steps

    def look_ahead(self, steps: int) -> Sequence[Nest]:
        """Returns the batches of the next `steps` steps, up to 32 MiB, and keeps them for `run`."""
        self._next_pass_if_ended()
        while len(self._ahead) < steps * self._batches_per_step:
            with timing.phase("input"), self.source.explaining_errors(self._taken):
                batches = list(itertools.islice(self.iterator, self._batches_per_step))
            self._ahead += batches
            if not batches or shards.count_bytes(self._ahead) > _MAX_BYTES_AHEAD:
                break
        self.source.raise_deferred()
        return tuple(self._ahead)

    def largest_shard(self) -> Shard:
        """Peeks at the next few batches, and returns the first replica's shard of the largest."""
        specs = tf.nest.flatten(self.element_spec)
        shapes = [spec.shape for spec in specs if hasattr(spec, "shape")]
        batches: Sequence[Nest] = [blank := shards.blank(self.element_spec)]
        if not all(shape.is_fully_defined() for shape in shapes):
            varies = not all(shape[1:].is_fully_defined() for shape in shapes)
            batches = self.look_ahead(_STEPS_SAMPLED if varies else 1)
        batch = max(batches, key=shards.count_bytes, default=blank)
        if isinstance(batch, shards.OwnRows):  # This worker may have fewer rows than the first.
            own, total = shards.split(batch.batch, 0, 1), shards.count_rows(batch)
            batch = shards.padded(own, total, filler=own.batch).batch
        return self._shard(batch, tf.constant(bool(batches)), 0)

    def local_batches(self, batch: Nest) -> list[Nest]:
        """Returns each local replica's rows of a global batch."""
        return [self._shard(batch, None, index).batch for index in self._placement.local_replicas]

    def known_rows(self) -> int:
        """Returns the most rows that a replica's shard can have, or 0 if the source cannot tell."""
        return -(-(self.source.max_rows or 0) // self._parts)

    def steps_left(self) -> int | None:
        """Returns the steps left in this pass over the data, or None if endless or unknown."""
        if (batches := self.source.length) is None or math.isinf(batches):
            return None
        taken = 0 if self.is_exhausted else self._taken
        return -(-max(int(batches) - taken, 0) // self._batches_per_step)

    def steps_used(self) -> int:
        """Returns the steps that count as done in this pass, at the present size of a step."""
        if (left := self.steps_left()) is None:
            return 0 if self.is_exhausted else -(-self._taken // self._batches_per_step)
        return -(-int(self.source.length or 0) // self._batches_per_step) - left

    @property
    def fits_one_program(self) -> bool:
        """Whether XLA can compile a whole step: not if accumulated batches vary in shape."""
        return self._packer is None or self._packer.is_static

    def fixed_rows(self) -> int | None:
        """Returns the number of rows that every batch has, or None if batches may differ."""
        source = self.source
        return source.max_rows if source.has_full_batches else shards.static_rows(self.element_spec)

    def _progress(self) -> PassProgress:
        unused = len(self._ahead) if self._lost is None else None
        return PassProgress(self._iterator, self._taken, unused, self.is_exhausted)

    def _next_pass_if_ended(self) -> None:
        self.resume()
        if self.is_exhausted:
            self.source.next_pass(self._progress())
            self._close()

    def rewind(self) -> None:
        self.restored = None
        self._close()
        self.source.rewind()

    def _close(self) -> None:
        held, self._iterator = [self._iterator], None
        if self.is_exhausted:
            free_iterators(held)
        self._ahead, self._taken, self._lost = [], 0, None
        self.is_exhausted = False

    def skip(self, steps: int) -> None:
        """Drops the batches of `steps` steps, starting a new pass each time the data ends."""

        def read(iterator: tf.data.Iterator, steps: int) -> int:
            batches = iterators.discard(iterator, steps * self._batches_per_step)
            return max(self._placement.workers.exchange(-(-batches // self._batches_per_step)))

        while steps > 0:
            is_new_pass = self.is_exhausted
            done = self.run(read, steps)
            if is_new_pass and self.is_exhausted and not done:
                return
            steps -= done

    # For checkpoints.

    def prepare_to_save(self) -> None:
        self.source.prepare_to_save()
        self._waits_for_steps = self.source.may_fail_in_graph

    def datasets(self) -> list[tf.data.Dataset]:
        return [self.source.dataset]

    def current_position(self) -> InputPosition:
        counts = {"batches": self._taken, "is_exhausted": self.is_exhausted}
        return {**self.source.position(self._progress()), "kind": self.source.identity, **counts}

    def prepare_to_resume(self, position: InputPosition) -> None:
        self._close()
        self.source.prepare_to_restore(position)
        self._taken, self.is_exhausted = int(position["batches"]), bool(position["is_exhausted"])

    def check_position(self, position: InputPosition) -> None:
        self.source.check(_in_its_pass(position))

    def move_to(self, position: InputPosition | None) -> None:
        source = self.source
        if position is None:
            source.prepare_to_restore(self.restored or self.current_position())
            self._close()
            return source.rewind()
        position = _in_its_pass(position)
        self._iterator = source.open(position, self._placement.input_context)
        self._taken, self.is_exhausted = source.batches_before(position), False

    # Traced.

    def pull(self, iterator: tf.data.Iterator) -> Pulled:
        if (packer := self._packer) is None:
            return _read(iterator, self._batches_per_step)

        def read() -> tuple[tf.Tensor, list[Shard]]:
            batches = _read(iterator, self._batches_per_step // self.window_size)
            return batches[0].has_value(), [shards[0] for shards in self._cut(batches, False)]

        has_data, packed = packer.pack(read)
        box = tf.experimental.Optional.from_value
        return [tf.cond(has_data, lambda: box(0), lambda: self.nothing()[0]), *map(box, packed)]

    def pull_if(self, wanted: tf.Tensor, iterator: tf.data.Iterator) -> Pulled:
        """Reads one step's batches only if `wanted`, so that a loop never reads past its last step.

        A pipeline error cancels the rest of the graph. So if the run is checkpointed, the read
        waits for the previous step's variable writes, which the error could leave half done.
        """
        waits = self._waits_for_steps and not tf.executing_eagerly()
        ops = tf.compat.v1.get_default_graph().get_operations() if waits else ()
        with tf.control_dependencies([*filter(graphs.may_write, ops)]):
            return tf.cond(wanted, lambda: self.pull(iterator), self.nothing)

    def nothing(self) -> Pulled:
        """Returns empty optionals, structured like `pull`'s result, to signal the end of data."""
        empty = tf.experimental.Optional.empty
        if (packer := self._packer) is None:
            return [empty(self.element_spec) for _ in range(self._batches_per_step)]
        return [empty(spec) for spec in (tf.TensorSpec([], tf.int32), *packer.specs)]

    def shards(self, pulled: Pulled, *, has_data: bool) -> list[list[Shard]]:
        """Cuts one step's batches, from `pull`, into a list of shards for each local replica.

        A batch past the end of the data gives shards of no rows. `has_data` promises that the first
        batch exists. A list may hold its shards packed into one item, so pass it to `window`.
        """
        if self._packer is None:
            return self._cut(pulled, has_data)
        return [[box.get_value()] for box in pulled[1:]]

    def window(self, shards: list[Shard]) -> Window:
        """Turns one replica's list from `Feed.shards` into the `Window` that a step accumulates."""
        return Window.of(shards) if self._packer is None else self._packer.unpack(shards[0])

    @functools.cached_property
    def _packer(self) -> WindowPacker | None:
        """The packer that lets a graph loop over accumulated batches, or None to unroll them."""
        placement = self._placement
        specs = tf.nest.flatten(self.element_spec)
        has_ranks = all(s.shape.rank is not None for s in specs if isinstance(s, tf.TensorSpec))
        if self.window_size == 1 or placement.is_mesh or not has_ranks:
            return None
        count = self._batches_per_step // self.window_size
        cut = graph_function(lambda iterator: self._cut(_read(iterator, count), False))
        traced = cut.get_concrete_function(tf.data.IteratorSpec(self.element_spec))
        packer = WindowPacker(self.window_size, [shards[0] for shards in traced.structured_outputs])
        return packer if packer.is_static or not placement.static_shapes else None

    def _cut(self, pulled: Pulled, has_data: bool) -> list[list[Shard]]:
        def opened(box: tf.experimental.Optional, is_full: bool) -> tuple[Nest, tf.Tensor | None]:
            if is_full:
                return box.get_value(), None
            present = box.has_value()
            return tf.cond(present, box.get_value, lambda: shards.blank(self.element_spec)), present

        batches = [opened(box, has_data and i == 0) for i, box in enumerate(pulled)]
        replicas = self._placement.local_replicas
        if self._is_split:
            return [[self._shard(*batch, part) for batch in batches] for part in self._own_parts]
        whole = [self._shard(*batch, 0) for batch in batches]
        return [whole[i :: len(replicas)] for i in range(len(replicas))]

    def _shard(self, batch: Nest, present: tf.Tensor | None, index: int) -> Shard:
        shard = shards.split(batch, index, self._parts, self._placement.input_context)
        if self._placement.static_shapes:
            size, multiple = -(-self._batch_size // self._parts), self._placement.rows_multiple
            shard = shards.padded(shard, size + -size % multiple, filler=shards.unwrapped(batch))
        return shard if present is None else Shard(shard.batch, tf.where(present, shard.rows, 0))

    @functools.cached_property
    def _batch_size(self) -> int:
        if rows := shards.static_rows(self.element_spec) or self.source.max_rows:
            return rows
        with tf.init_scope():
            return max((int(shards.count_rows(batch)) for batch in self.look_ahead(1)), default=1)


def _in_its_pass(position: InputPosition) -> InputPosition:
    """Returns `position` with no batch used if its pass had ended: it is that of the next pass."""
    return {**position, "batches": 0} if position["is_exhausted"] else position


def _read(iterator: tf.data.Iterator, count: int) -> Pulled:
    return [iterator.get_next_as_optional() for _ in range(count)]
