"""The plans: each is a way to compile a step and run it many times."""

import concurrent.futures
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from orbitlite._base import timing
from orbitlite._base.runtime import graph_function
from orbitlite._base.types import Nest
from orbitlite._compat.patches import override_attributes
from orbitlite._engine.plans.blocks import Blocks, for_each_step, without_padding
from orbitlite._engine.plans.input_wait import InputTimer
from orbitlite._engine.plans.shapes import SeenShapes, are_fixed, leaves, packed_like
from orbitlite._engine.suspension import LearnerUpdates
from orbitlite._graph import rewriting
from orbitlite._graph.traced_step import TracedStep
from orbitlite._input.feed import Feed, Pulled
from orbitlite._input.shards import Shard, blank
from orbitlite._input.windows import Window
from orbitlite._placement.placement import Placement, Scheduler, join_scheduled

# Runs up to the given number of steps on the iterator's batches, and returns how many ran.
Plan = Callable[[tf.data.Iterator, int], int]

_COUNT = tf.TensorSpec([], tf.int32)
_FIRST_BLOCK_STEPS = 16  # Nothing runs while a loop's first block is read, so that is short.
_MAX_SCHEDULED = 64  # Each scheduled step holds its batch in the coordinator's memory.
_UNSPLIT = (
    "Each device of the mesh computes whole batches, since padding would change this step's "
    "results. To split them, use a batch size that divides by %d."
)


@dataclasses.dataclass
class Program:
    """What a plan compiles and loops over: a step function, its input and its devices.

    Attributes:
        step: Runs on each replica, given its window and whether to compile its parts with XLA.
        updates: Lets the tuner suspend weight updates; None for evaluation. A training step returns
            whether any replica had data, so workers that have none left stay in step. So does an
            evaluation's step if it `gathers`, or if the source `has_worker_batches`.
        splits: Whether the step cuts each batch into micro-batches.
        gathers: Whether the step joins the outputs of shards, in numbers that only a run shows.
    """

    step: Callable[[Window, bool], Nest]
    feed: Feed
    placement: Placement
    updates: LearnerUpdates | None = None
    splits: bool = False
    gathers: bool = False

    def plain_step(self, shards: list[Shard], compiles_parts: bool = False) -> Nest:
        """Runs a replica's step. `compiles_parts` XLA-compiles gradients and update separately."""
        with rewriting.scope(is_on_cpu=self.placement.is_on_cpu):
            return self.step(self.feed.window(shards), compiles_parts)

    def xla_step(self, shards: list[Shard]) -> Nest:
        """Runs one replica's step under XLA: whole if possible, else gradients and update apart."""
        if self.is_one_program:
            return self._compiled(shards)
        return self.plain_step(shards, compiles_parts=True)

    @property
    def is_one_program(self) -> bool:
        """Whether XLA can compile the step whole, not forward/backward and update separately."""
        is_fixed = self.placement.static_shapes or are_fixed(self.feed.element_spec)
        fits = self.feed.fits_one_program and (is_fixed or not self.splits)
        is_static = self.placement.static_shapes or not self.gathers
        return "xla_loop" in self.placement.plans and fits and is_static

    @functools.cached_property
    def blocks(self) -> Blocks:
        """Stacks many steps' batches, for the plans whose graph cannot hold an iterator."""
        return Blocks(self.feed, same_rows=self.placement.is_mesh)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Nest]:
        return graph_function(self.plain_step, jit_compile=True)


def build_plan(name: str, program: Program, seen: SeenShapes | None = None) -> Plan:
    """Returns the plan called `name`. It is traced and compiled when it is first called."""
    program = dataclasses.replace(program)  # A copy has its own traces, which end with the plan.
    if program.updates and program.placement.scheduler:
        return ScheduledLoop(program, program.placement.scheduler)
    if program.placement.is_mesh:
        return HostFedLoop(program)
    if name == "eager":
        loop, timer = GraphLoop(program, program.plain_step).loop, InputTimer(times_graphs=False)
        return lambda iterator, steps: int(loop(timer, iterator, steps))
    if name == "xla_loop" and program.is_one_program:
        return BlockLoop(program, seen)
    return GraphLoop(program, program.xla_step if "xla" in name else program.plain_step, seen)


@dataclasses.dataclass(eq=False)
class GraphLoop:
    """The `graph` and `xla_step` plans: a `tf.while_loop` that reads batches and runs steps."""

    program: Program
    step: Callable[[list[Shard]], Nest]
    seen: SeenShapes | None = None

    def __call__(self, iterator: tf.data.Iterator, steps: int) -> int:
        def run(count: int) -> int:
            loop = self.traced
            with self._timer.counting():
                return int(loop(iterator, tf.constant(count)))

        # Within one call a collective must keep its shape, which sparse gradients do not.
        if self._gathers:
            return next((done for done in range(steps) if not run(1)), steps)
        return run(steps)

    def loop(self, timer: InputTimer, iterator: tf.data.Iterator, steps: Nest) -> tf.Tensor:
        """Runs up to `steps` steps and returns how many ran. The `eager` plan calls it untraced."""
        program, feed, placement = self.program, self.program.feed, self.program.placement
        agrees = bool(program.updates) or program.gathers or feed.source.has_worker_batches
        ends_together = agrees and placement.input_context.num_input_pipelines > 1
        carrier = _Carrier(placement.is_on_cpu, timer)

        def body(done: tf.Tensor, _: tf.Tensor, carried: Nest) -> Nest:
            shards = feed.shards(carrier.pulled(carried), has_data=not ends_together)
            if self.seen:
                self.seen.note(shards)
            result = placement.run(self.step, shards)
            carried = carrier.take(functools.partial(feed.pull_if, done + 1 < steps, iterator))
            if not ends_together:
                return done + 1, carrier.pulled(carried)[0].has_value(), carried
            had_data = placement.first(result)
            return done + tf.cast(had_data, tf.int32), had_data & (done + 1 < steps), carried

        first = carrier.take(lambda: feed.pull(iterator))
        more = tf.constant(True) if ends_together else carrier.pulled(first)[0].has_value()
        return tf.while_loop(lambda _, more, __: more, body, (tf.constant(0), more, first))[0]

    @functools.cached_property
    def traced(self) -> tf.types.experimental.ConcreteFunction:
        loop = graph_function(functools.partial(self.loop, self._timer))
        iterator = tf.data.IteratorSpec(self.program.feed.element_spec)
        return loop.get_concrete_function(iterator, _COUNT)

    @functools.cached_property
    def analysis(self) -> TracedStep:
        return TracedStep.of(self.traced)

    @functools.cached_property
    def _timer(self) -> InputTimer:
        return InputTimer(times_graphs=self.program.updates is not None)

    @functools.cached_property
    def _gathers(self) -> bool:
        is_shared = self.program.placement.num_replicas > 1
        return is_shared and "CollectiveGatherV2" in self.analysis.op_types


@dataclasses.dataclass
class _Carrier:
    """Carries the batches that one iteration of a graph loop has read to the next iteration.

    On a CPU the loop carries the feed's optionals. A GPU loop's variables live on the GPU, but the
    kernels that open an optional prefer the CPU, so a batch inside one would cross over three
    times. There the loop carries plain tensors.
    """

    is_on_cpu: bool
    timer: InputTimer

    def take(self, pull: Callable[[], Pulled]) -> Nest:
        if self.is_on_cpu:
            return self.timer.read(pull)
        with tf.device("CPU:0"):
            self._opened = [*map(_opened, self.timer.read(pull))]
        return leaves(self._opened)

    def pulled(self, carried: Nest) -> Pulled:
        """Rebuilds what `Feed.pull` returns from `carried`, the loop variables made by `take`."""
        return carried if self.is_on_cpu else packed_like(self._opened, carried)


class _OpenedOptional(NamedTuple):
    is_there: tf.Tensor
    batch: Nest

    def has_value(self) -> tf.Tensor:
        return self.is_there

    def get_value(self) -> Nest:
        return self.batch


def _opened(optional: tf.experimental.Optional) -> _OpenedOptional:
    is_there, spec = optional.has_value(), optional.element_spec
    return _OpenedOptional(is_there, tf.cond(is_there, optional.get_value, lambda: blank(spec)))


@dataclasses.dataclass(eq=False)
class BlockLoop:
    """The `xla_loop` plan: one XLA call runs many steps, while a thread stacks the next batches."""

    program: Program
    seen: SeenShapes | None

    def __call__(self, iterator: tf.data.Iterator, steps: int) -> int:
        done, take = 0, functools.partial(self.program.blocks.take, iterator)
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
            for_each_step(self.program.plain_step, block, count)

        compiled = graph_function(on_replica, jit_compile=True)

        def run(block: list[list[Shard]], count: tf.Tensor) -> None:
            if self.seen:
                self.seen.note(block)
            inputs = [(shards, count) for shards in block]
            self.program.placement.run(lambda pair: compiled(*pair), inputs)

        return graph_function(run).get_concrete_function(self.program.blocks.spec, _COUNT)


class HostFedLoop:
    """The `graph` plan on a mesh: the host stacks many batches, and one graph runs their steps.

    Batches keep their padding only if it changes no result. Else each runs at its own size, and
    whole on every device if that does not divide. DTensor compiles once for each shape.
    """

    def __init__(self, program: Program) -> None:
        self._program = program

        def launcher(pads: bool) -> Callable[..., tf.Tensor]:
            def step(shards: list[Shard]) -> None:
                with override_attributes(program.placement, pads=pads):
                    program.placement.run(program.plain_step, [shards])

            return program.placement.launcher(functools.partial(for_each_step, step), row_axis=1)

        self._launch, self._launch_padded = launcher(pads=False), launcher(pads=True)

    def __call__(self, iterator: tf.data.Iterator, steps: int) -> int:
        done, held, blocks = 0, None, self._program.blocks
        multiple = self._program.placement.rows_multiple
        while done < steps:
            with timing.phase("input"):
                (block,), count, held = blocks.take(iterator, held, steps - done)
            if not count:
                break
            if self._program.feed.tolerates_padding:
                done += int(self._launch_padded(block, tf.constant(count)))
                continue
            exact = without_padding(block)
            if count > 1 and any(int(shard.rows[0]) % multiple for shard in exact):
                logging.log_first_n(logging.WARNING, _UNSPLIT, 1, multiple)
            done += int(self._launch(exact, tf.constant(count)))
        return done


class ScheduledLoop:
    """The `graph` plan on parameter servers: the coordinator sends each batch to a free worker."""

    def __init__(self, program: Program, scheduler: Scheduler) -> None:
        feed, self._scheduler = program.feed, scheduler

        def read(iterator: tf.data.Iterator) -> Nest:
            pulled = feed.pull(iterator)
            return pulled[0].has_value(), feed.shards(pulled, has_data=False)

        iterator = tf.data.IteratorSpec(feed.element_spec)
        self._read = graph_function(read).get_concrete_function(iterator)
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
