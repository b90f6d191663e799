"""The host's side of one `Trainer.train` call: runs the steps, and collects their results."""

import contextlib
import dataclasses

import tensorflow as tf

from orbitlite._engine.objective.metrics import results_of
from orbitlite._engine.plans.inner_loop import InnerLoop
from orbitlite._engine.step import Learner
from orbitlite._input.feed import Feed
from orbitlite.runner import Output


@dataclasses.dataclass
class TrainingLoop:
    """Runs a Trainer's compiled steps, and tells whether an error left a step half done."""

    inner_loop: InnerLoop
    learner: Learner
    feed: Feed
    skipped_updates: int = 0  # Dropped because they were not finite.
    examples_per_step: float = 0.0  # The mean global batch size of the latest run that took a step.
    interrupted_by: str | None = None  # The exception that interrupted a step, until the next run.

    def expect_steps(self, steps: int | None) -> None:
        if steps is None:
            steps = max(self.learner.placement.workers.exchange(self.feed.steps_left() or 0))
        self.inner_loop.expected_steps = steps

    def run(self, steps: int) -> int:
        """Takes `steps` steps, or with -1 all that the data has left, and returns how many ran."""
        learner = self.learner
        if steps == -1:
            self.expect_steps(None)
        learner.means.reset()
        for metric in learner.own_metrics.values():
            metric.reset_state()
        learner.loop_counter.start()
        with learner.layer_seeds.in_use(), learner.recomputation.in_use():
            done = self._run_recording_failure(steps)
        learner.placement.average_across_replicas(learner.statistics)
        self.skipped_updates = sum(updater.guard.check() for updater in learner.updaters.values())
        if done:
            self.examples_per_step = learner.loop_counter.examples() / done
        return done

    def results(self) -> Output:
        """Returns the means of the steps' scalars, and the metrics that the Trainer holds."""
        return {**self.learner.means.results(), **results_of(self.learner.own_metrics)}

    def _run_recording_failure(self, steps: int) -> int:
        feed, learner, before = self.feed, self.learner, self.feed.steps_run
        self.interrupted_by = None
        try:
            return self.inner_loop.run(steps)
        except BaseException as error:
            with contextlib.suppress(tf.errors.OpError):  # The devices may be what has failed.
                uncounted = int(learner.loop_counter.counts.numpy()[0]) - (feed.steps_run - before)
                if not (feed.record_failure(error, uncounted) or self._is_from_host(error)):
                    self.interrupted_by = type(error).__name__
                if learner.placement.workers.count == 1:  # Other workers would not join in.
                    learner.placement.average_across_replicas(learner.statistics)
            raise

    def _is_from_host(self, error: BaseException) -> bool:
        """Whether Python raised `error` between two runs of a graph, as when a retrace fails."""
        is_eager = self.inner_loop.plan == "eager" or tf.config.functions_run_eagerly()
        is_from_graph = any(isinstance(e, tf.errors.OpError) for e in (error, error.__cause__))
        is_python = isinstance(error, Exception) and not is_from_graph
        return is_python and not is_eager and self.learner.placement.scheduler is None
