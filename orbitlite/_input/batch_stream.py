"""Reads a source pass by pass on the host, and counts the batches that steps have used."""

import itertools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from orbitlite._base import timing
from orbitlite._base.runtime import free_iterators
from orbitlite._base.types import Nest
from orbitlite._input import iterators, shards
from orbitlite._input.errors import DamagedFile
from orbitlite._input.pipelines import dataset_of
from orbitlite._input.resuming import ResumableInput
from orbitlite._input.source import InputPosition, PassProgress, Source
from orbitlite._placement.placement import Placement

_MAX_BYTES_AHEAD = 32 << 20


class BatchStream(ResumableInput):
    """Hands a `Source`'s iterator to training loops, and keeps the position that checkpoints save.

    The position counts only the batches of completed steps, so looking ahead does not move it.

    Attributes:
        element_spec: The spec of a batch. `run` replaces it if a batch does not fit.
        is_exhausted: Whether the data ended in the latest `run`, so that the next starts a pass.
        steps_run: The steps of all calls of `run`.
    """

    def __init__(self, source: Source, placement: Placement, batches_per_step: int) -> None:
        super().__init__(placement.workers)
        self.source, self._placement = source, placement
        self._batches_per_step = source.batches_per_step = batches_per_step
        self.element_spec = source.spec
        self.is_exhausted = False
        self.steps_run = 0
        self._taken = 0  # The batches of this pass that steps have used.
        self._lost: int | None = None  # After an error, how many more were read at least.
        self._iterator: tf.data.Iterator | None = None
        self._ahead: list[Nest] = []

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

    def rewind(self) -> None:
        self.restored = None
        self._close()
        self.source.rewind()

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

    # The hooks of `ResumableInput`.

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

    def _run_in_pass(self, loop: Callable[[tf.data.Iterator, int], int], steps: int) -> int:
        self._next_pass_if_ended()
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
        self.is_exhausted = done < steps and not is_relaxed
        return done

    def _count(self, steps: int) -> int:
        self.steps_run += steps
        self.is_finished &= not steps
        self._taken += steps * self._batches_per_step
        del self._ahead[: steps * self._batches_per_step]
        return steps

    def _progress(self) -> PassProgress:
        unused = len(self._ahead) if self._lost is None else None
        return PassProgress(
            self._iterator, self._taken, unused, self.is_exhausted, self.is_finished
        )

    def _next_pass_if_ended(self) -> None:
        self.resume()
        if self.is_exhausted:
            self.source.next_pass(self._progress())
            self._close()

    def _close(self) -> None:
        held, self._iterator = [self._iterator], None
        if self.is_exhausted:
            free_iterators(held)
        self._ahead, self._taken, self._lost = [], 0, None
        self.is_exhausted = False


def _in_its_pass(position: InputPosition) -> InputPosition:
    """Returns `position` with no batch used if its pass had ended: it is that of the next pass."""
    return {**position, "batches": 0} if position["is_exhausted"] else position
