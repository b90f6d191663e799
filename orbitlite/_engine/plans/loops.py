"""The plans: each is a way to compile a step and run it many times."""

import concurrent.futures
import dataclasses
import functools
import time
from collections.abc import Callable

import tensorflow as tf

from orbitlite._base import timing
from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._engine.plans import input_wait
from orbitlite._engine.plans.blocks import Blocks, for_each_step
from orbitlite._engine.plans.carriers import Carrier
from orbitlite._engine.plans.input_wait import InputTimer
from orbitlite._engine.plans.shapes import SeenShapes, are_fixed
from orbitlite._engine.suspension import LearnerUpdates
from orbitlite._graph import rewriting
from orbitlite._graph.traced_step import TracedStep
from orbitlite._input.feed import Feed
from orbitlite._input.shards import Shard
from orbitlite._input.windows import Window
from orbitlite._placement.placement import Placement, Scheduler, join_scheduled

# Runs up to the given number of steps on the iterator's batches, and returns how many ran.
Plan = Callable[[tf.data.Iterator, int], int]

_COUNT = tf.TensorSpec([], tf.int32)
_FIRST_BLOCK_STEPS = 16  # Nothing runs while a loop's first block is read, so that is short.
_MAX_SCHEDULED = 64  # Each scheduled step holds its batch in the coordinator's memory.


@dataclasses.dataclass
class Program:
    """A step, its input and where it runs.

    Attributes:
        step: Runs on each replica, given its window and whether to compile its parts with XLA.
        updates: The updates of a training step, or None for evaluation. A training step returns
            whether any replica had data, so workers that have none left stay in step.
        splits: Whether the step cuts each batch into micro-batches.
    """

    step: Callable[[Window, bool], Nest]
    feed: Feed
    placement: Placement
    updates: LearnerUpdates | None = None
    splits: bool = False

    def plain_step(self, shards: list[Shard]) -> Nest:
        """Runs the step op by op."""
        return self._step_with_passes(shards, jit_compile=False)

    def xla_step(self, shards: list[Shard]) -> Nest:
        """Runs the step with as much of it compiled as the placement allows."""
        if self.is_one_program:
            return self._compiled(shards)
        return self._step_with_passes(shards, jit_compile=True)

    def _step_with_passes(self, shards: list[Shard], jit_compile: bool) -> Nest:
        with rewriting.scope(is_on_cpu=self.placement.is_on_cpu):
            return self.step(self.feed.window(shards), jit_compile)

    @property
    def is_one_program(self) -> bool:
        """Whether XLA can compile a whole step, or only each batch's passes and the update."""
        is_fixed = self.placement.static_shapes or are_fixed(self.feed.element_spec)
        fits = self.feed.fits_one_program and (is_fixed or not self.splits)
        return "xla_loop" in self.placement.plans and fits

    @functools.cached_property
    def blocks(self) -> Blocks:
        """Reads the input of many steps at once, for plans whose graph cannot hold an iterator."""
        return Blocks(self.feed)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Nest]:
        return graph_function(self.plain_step, jit_compile=True)


def build_plan(name: str, program: Program, shapes: SeenShapes | None = None) -> Plan:
    """Returns the plan called `name`. It is traced and compiled when it is first called."""
    program = dataclasses.replace(program)  # A copy has its own traces, which end with the plan.
    if program.updates and program.placement.scheduler:
        return ScheduledLoop(program, program.placement.scheduler)
    if program.placement.is_mesh:
        return HostFedLoop(program)
    if name == "eager":
        loop = functools.partial(_loop, program, program.plain_step, InputTimer(), None)
        return lambda iterator, steps: int(loop(iterator, steps))
    if name == "xla_loop" and program.is_one_program:
        return BlockLoop(program, shapes)
    return GraphLoop(program, name.startswith("xla"), shapes)


class GraphLoop:
    """`graph` and `xla_step`: one graph reads a batch and runs a step, again and again."""

    def __init__(self, program: Program, compiles_step: bool, shapes: SeenShapes | None) -> None:
        self._program = program
        self._shapes = shapes
        self._step = program.xla_step if compiles_step else program.plain_step

    @functools.cached_property
    def _timer(self) -> InputTimer:
        return input_wait.graph_timer() if self._program.updates else InputTimer()

    @functools.cached_property
    def traced(self) -> tf.types.experimental.ConcreteFunction:
        """The loop, as a concrete function."""
        loop = functools.partial(_loop, self._program, self._step, self._timer, self._shapes)
        iterator = tf.data.IteratorSpec(self._program.feed.element_spec)
        return graph_function(loop).get_concrete_function(iterator, _COUNT)

    @functools.cached_property
    def analysis(self) -> TracedStep:
        """What the loop computes, writes and exchanges."""
        return TracedStep.of(self.traced)

    @functools.cached_property
    def _gathers(self) -> bool:
        is_shared = self._program.placement.num_replicas > 1
        return is_shared and "CollectiveGatherV2" in self.analysis.collectives

    def __call__(self, iterator: tf.data.Iterator, steps: int) -> int:
        # Within one call a collective must keep its shape, which sparse gradients do not.
        if self._gathers:
            return next((done for done in range(steps) if not self._run(iterator, 1)), steps)
        return self._run(iterator, steps)

    def _run(self, iterator: tf.data.Iterator, steps: int) -> int:
        loop = self.traced
        with self._timer.counting():
            return int(loop(iterator, tf.constant(steps)))


def _loop(
    program: Program,
    step: Callable[..., Nest],
    timer: InputTimer,
    shapes: SeenShapes | None,
    iterator: tf.data.Iterator,
    steps: tf.Tensor | int,
) -> tf.Tensor:
    feed, placement = program.feed, program.placement
    ends_together = bool(program.updates) and placement.input_context.num_input_pipelines > 1
    carrier = Carrier(placement.is_on_cpu)

    def body(done: tf.Tensor, _: tf.Tensor, carried: Nest) -> Nest:
        shards = feed.shards(carrier.pulled(carried), has_data=not ends_together)
        if shapes:
            shapes.note(shards)
        result = placement.run(step, shards)
        pull = functools.partial(feed.pull_if, done + 1 < steps, iterator)
        carried = carrier.take(lambda: timer.read(pull))
        if not ends_together:
            return done + 1, carrier.pulled(carried)[0].has_value(), carried
        had_data = placement.first(result)
        return done + tf.cast(had_data, tf.int32), had_data & (done + 1 < steps), carried

    first = carrier.take(lambda: timer.read(lambda: feed.pull(iterator)))
    goes_on = tf.constant(True) if ends_together else carrier.pulled(first)[0].has_value()
    return tf.while_loop(lambda _, goes_on, __: goes_on, body, (tf.constant(0), goes_on, first))[0]


class BlockLoop:
    """`xla_loop`: runs the steps of a block of batches as one program, while it reads the next."""

    def __init__(self, program: Program, shapes: SeenShapes | None) -> None:
        self._program = program
        self._shapes = shapes

    def __call__(self, iterator: tf.data.Iterator, steps: int) -> int:
        done, take = 0, functools.partial(self._program.blocks.take, iterator)
        with timing.phase("input"):
            block, count, held = take(None, min(steps, _FIRST_BLOCK_STEPS))
        run = self._traced
        with concurrent.futures.ThreadPoolExecutor(max_workers=1) as reader:
            while count:
                done += count
                coming = reader.submit(take, held, steps - done) if done < steps else None
                run(block, tf.constant(count))
                with timing.phase("input"):
                    block, count, held = coming.result() if coming else ([], 0, held)
        return done

    @functools.cached_property
    def _traced(self) -> tf.types.experimental.ConcreteFunction:
        def on_replica(block: list[Shard], count: tf.Tensor) -> None:
            for_each_step(self._program.plain_step, block, count)

        compiled = graph_function(on_replica, jit_compile=True)

        def run(block: list[list[Shard]], count: tf.Tensor) -> None:
            if self._shapes:
                self._shapes.note(block)
            inputs = [(shards, count) for shards in block]
            self._program.placement.run(lambda pair: compiled(*pair), inputs)

        return graph_function(run).get_concrete_function(self._program.blocks.spec, _COUNT)


class HostFedLoop:
    """`graph` on a mesh: the host reads a block of batches, and one graph runs all their steps."""

    def __init__(self, program: Program) -> None:
        self._program = program

        def step(shards: list[Shard]) -> None:
            program.placement.run(program.plain_step, [shards])

        run = functools.partial(for_each_step, step)
        self._launch = program.placement.launcher(run, row_axis=1)

    def __call__(self, iterator: tf.data.Iterator, steps: int) -> int:
        done, held, blocks = 0, None, self._program.blocks
        while done < steps:
            with timing.phase("input"):
                (block,), count, held = blocks.take(iterator, held, steps - done)
            if not count:
                break
            done += int(self._launch(block, tf.constant(count)))
        return done


class ScheduledLoop:
    """`graph` on parameter servers: reads each batch here, and sends it to a free worker."""

    def __init__(self, program: Program, scheduler: Scheduler) -> None:
        feed, self._scheduler = program.feed, scheduler

        def read(iterator: tf.data.Iterator) -> Nest:
            pulled = feed.pull(iterator)
            return pulled[0].has_value(), feed.shards(pulled, has_data=False)

        self._read = graph_function(read).get_concrete_function(
            tf.data.IteratorSpec(feed.element_spec)
        )
        self._step = graph_function(functools.partial(program.placement.run, program.plain_step))

    def __call__(self, iterator: tf.data.Iterator, steps: int) -> int:
        done = 0
        while done < steps:
            start = time.perf_counter()
            has_data, shards = self._read(iterator)
            if self._scheduler.done():  # While a worker is busy, reading delays nothing.
                timing.count_as_input(time.perf_counter() - start)
            if not has_data:
                break
            self._scheduler.schedule(self._step, args=(shards,))
            done += 1
            if done % _MAX_SCHEDULED == 0:
                join_scheduled(self._scheduler)
        join_scheduled(self._scheduler)
        return done
