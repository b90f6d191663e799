"""Inner loops for which you write one step, and hooks around the loop."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orbitlite._base.runtime import free_iterators
from orbitlite._base.types import Nest
from orbitlite._input.user_step.own_iterators import OwnIterators
from orbitlite.runner import AbstractEvaluator, AbstractTrainer, Output
from orbitlite.utils import loop_fns

__all__ = [
    "StandardEvaluator",
    "StandardEvaluatorOptions",
    "StandardTrainer",
    "StandardTrainerOptions",
]


@dataclasses.dataclass(frozen=True)
class StandardTrainerOptions:
    """How a StandardTrainer compiles its loop.

    Attributes:
        use_tf_function: Whether `train_step` is traced. The hooks around it never are.
        use_tf_while_loop: Whether the loop is in the graph too. Needs `use_tf_function`.
        use_tpu_summary_optimization: Whether to trace the loop twice, with and without
            summaries, so that a TPU pays for them only in steps that record. Needs
            `use_tf_while_loop`.
    """

    use_tf_function: bool = True
    use_tf_while_loop: bool = True
    use_tpu_summary_optimization: bool = False


@dataclasses.dataclass(frozen=True)
class StandardEvaluatorOptions:
    """How a StandardEvaluator compiles its loop and reads its data.

    Attributes:
        use_tf_function: Whether `eval_step` is traced.
        use_tf_while_loop: Whether the loop, and so `eval_reduce`, is in the graph too. Needs
            `use_tf_function`.
        recreate_iterator_for_each_eval: Whether each evaluation starts at the first batch,
            rather than where the one before it stopped.
    """

    use_tf_function: bool = True
    use_tf_while_loop: bool = False
    recreate_iterator_for_each_eval: bool = True


# One class may inherit from both runners, so they share no attribute. The private names are keys
# in the checkpoints of programs that save their trainer, so they are the ones that Orbit writes.


class StandardTrainer(AbstractTrainer, metaclass=abc.ABCMeta):
    """Runs `train_loop_begin`, then `train_step` many times, then `train_loop_end`.

    `train_dataset` is a dataset, distributed or not, or a nest of those. `options` shapes the loop.

    Attributes:
        data_exhausted: Whether the data ended during the latest call of `train`. The next call
            then starts a new pass.

    Examples:
        >>> total = tf.Variable(0, dtype=tf.int64)
        >>> class Adder(orbitlite.StandardTrainer):
        ...     def train_step(self, iterator):
        ...         total.assign_add(next(iterator))
        >>> eager = orbitlite.StandardTrainerOptions(use_tf_function=False, use_tf_while_loop=False)
        >>> Adder(tf.data.Dataset.range(10), eager).train(tf.constant(4))
        >>> int(total)
        6
    """

    data_exhausted = False

    def __init__(self, train_dataset: Any, options: StandardTrainerOptions | None = None) -> None:
        options = options or StandardTrainerOptions()
        _check_needs(options, "use_tf_while_loop", "use_tf_function")
        _check_needs(options, "use_tpu_summary_optimization", "use_tf_while_loop")
        self._train_options = options
        self._train_dataset = train_dataset
        self._train_iter: object = None
        self._train_loop_fn: Callable[..., Nest] | None = None

    @functools.cached_property
    def _train_input(self) -> OwnIterators:
        return OwnIterators()  # A subclass may set `train_dataset` before it calls `__init__`.

    @property
    def train_dataset(self) -> Any:
        """The training data. Once set, training starts at its first batch.

        A restarted script that sets it again goes on from the restored position, if that is in it.
        """
        return self._train_dataset

    @train_dataset.setter
    def train_dataset(self, train_dataset: Any) -> None:
        self._train_dataset = train_dataset
        self._train_iter = None
        self._train_input.use(self._train_dataset)

    def checkpointed_input(self) -> OwnIterators:
        """Returns the object that saves and restores the position in `train_dataset`.

        A Controller tracks it for you. In your own loop, call `manager.track("input", ...)` on it
        before you restore or train. A tracked distributed dataset is not prefetched to the devices.
        """
        is_traced = self._train_options.use_tf_function
        if not self._train_input.is_saved:
            self._train_loop_fn = None  # An earlier trace has random ops that cannot be saved.
        self._train_input.prepare_to_save(self.train_dataset, is_traced=is_traced)
        return self._train_input

    def create_train_loop_fn(self) -> Callable[..., Nest]:
        """Returns the function `(iterator, num_steps)` that repeats `train_step`."""
        options = self._train_options
        if not options.use_tf_while_loop:
            step_fn = self.train_step
            if options.use_tf_function:
                step_fn = tf.function(loop_fns.fetch_in_order(step_fn))
            return functools.partial(loop_fns.repeat_step, step_fn)
        loop_fn = loop_fns.create_tf_while_loop_fn(self.train_step)
        if options.use_tpu_summary_optimization:
            return loop_fns.LoopFnWithSummaries(loop_fn)
        return tf.function(loop_fn)

    def train(self, num_steps: tf.Tensor) -> Output | None:
        """Calls `train_step` `num_steps` times, and returns the result of `train_loop_end`.

        If the data ends, an in-graph loop raises `tf.errors.OutOfRangeError`, and a loop in Python
        returns early. Either way, each step that had its data is complete.
        """
        self.train_loop_begin()
        if self._train_loop_fn is None:
            self._train_loop_fn = self.create_train_loop_fn()
        if self._train_iter is None or self.data_exhausted or self._train_input.was_moved:
            ended = tf.nest.flatten(self._train_iter) if self.data_exhausted else []
            self._train_iter = self._train_input.open(self.train_dataset)
            free_iterators(ended)
        self.data_exhausted = self._train_input.is_finished = False
        try:
            self._train_loop_fn(self._train_iter, num_steps)
        except loop_fns.END_OF_DATA:
            self.data_exhausted, self._train_input.is_open = True, False
            tf.experimental.async_clear_error()
            if self._train_options.use_tf_while_loop:
                raise
        return self.train_loop_end()

    def train_loop_begin(self) -> None:
        """Runs eagerly before each loop, and before the iterator is made. Reset metrics here."""

    @abc.abstractmethod
    def train_step(self, iterator: Any) -> Nest:
        """Takes one step on `iterator`, nested as `train_dataset` is, and advances the global step.

        It runs in cross-replica context, traced unless the options say otherwise.
        """

    def train_loop_end(self) -> Output | None:
        """Runs eagerly after each loop, and returns the loop's output."""


class StandardEvaluator(AbstractEvaluator, metaclass=abc.ABCMeta):
    """Runs `eval_begin`, then `eval_step` and `eval_reduce` many times, then `eval_end`.

    `eval_dataset` is a dataset, distributed or not, or a nest of those. `options` shapes the loop.
    """

    def __init__(self, eval_dataset: Any, options: StandardEvaluatorOptions | None = None) -> None:
        options = options or StandardEvaluatorOptions()
        _check_needs(options, "use_tf_while_loop", "use_tf_function")
        self._eval_options = options
        self._eval_dataset = eval_dataset
        self._eval_iter: object = None
        self._eval_loop_fn: Callable[..., Nest] | None = None

    @property
    def eval_dataset(self) -> Any:
        """The evaluation data. Setting it makes the next evaluation start at its first batch."""
        return self._eval_dataset

    @eval_dataset.setter
    def eval_dataset(self, eval_dataset: Any) -> None:
        self._eval_dataset = eval_dataset
        self._eval_iter = None

    def create_eval_loop_fn(self, has_state: bool) -> Callable[..., Nest]:
        """Returns the function `(iterator, num_steps, state, reduce_fn)` that repeats `eval_step`.

        `has_state` is whether `eval_begin` returned a state. If it did not, an in-graph loop takes
        only `iterator` and `num_steps`.
        """
        options = self._eval_options
        if not options.use_tf_while_loop:
            step_fn = self.eval_step
            if options.use_tf_function:
                step_fn = tf.function(loop_fns.fetch_in_order(step_fn))
            return loop_fns.create_loop_fn(step_fn)
        if has_state:
            # A state that grows, by `tf.concat` say, must not cost a trace for each size.
            loop_fn = loop_fns.create_tf_while_loop_fn_with_state(self.eval_step)
            return tf.function(loop_fn, reduce_retracing=True)
        return tf.function(loop_fns.create_tf_while_loop_fn(self.eval_step))

    def evaluate(self, num_steps: tf.Tensor) -> Output | None:
        """Calls `eval_step` `num_steps` times, and returns the result of `eval_end`.

        With -1, it continues until any of the datasets ends. An in-graph loop with a state then
        runs one step a call, since the end of the data would lose a longer call's state. Give the
        number of steps to run it as one loop. Given more steps than the data has, an in-graph loop
        raises `tf.errors.OutOfRangeError`, and a loop in Python returns early.
        """
        state = self.eval_begin()
        if self._eval_loop_fn is None:
            self._eval_loop_fn = self.create_eval_loop_fn(state is not None)
            # Each look-up binds a new method object, for which `tf.function` would trace again.
            self._eval_reduce_fn = self.eval_reduce
        iterator = self._eval_iter
        if iterator is None:
            iterator = tf.nest.map_structure(iter, self.eval_dataset)
            if not self._eval_options.recreate_iterator_for_each_eval:
                self._eval_iter = iterator

        loop_fn, reduce_fn = self._eval_loop_fn, self._eval_reduce_fn
        in_graph = self._eval_options.use_tf_while_loop
        if in_graph and num_steps == -1:
            with contextlib.suppress(*loop_fns.END_OF_DATA):
                if state is None:
                    loop_fn(iterator, tf.constant(tf.int32.max))
                else:
                    # The end of the data aborts a call and loses its state, so the host keeps that.
                    one_step = tf.constant(1)
                    while True:
                        state = loop_fn(iterator, one_step, state=state, reduce_fn=reduce_fn)
            tf.experimental.async_clear_error()
        elif in_graph and state is None:
            loop_fn(iterator, num_steps)
        else:
            state = loop_fn(iterator, num_steps, state=state, reduce_fn=reduce_fn)
        if num_steps == -1:
            held, iterator = tf.nest.flatten(iterator), None
            free_iterators(held)
        return self.eval_end() if state is None else self.eval_end(state)

    def eval_begin(self) -> Nest:
        """Runs eagerly before each evaluation, and returns the first state for `eval_reduce`."""

    @abc.abstractmethod
    def eval_step(self, iterator: Any) -> Nest:
        """Evaluates the next batch of `iterator`, and returns the outputs for `eval_reduce`.

        `iterator` has the structure of `eval_dataset`. The step runs in cross-replica context,
        traced unless the options say otherwise.
        """

    def eval_reduce(self, state: Nest = None, step_outputs: Nest = None) -> Nest:
        """Returns `state` updated with one `eval_step`'s outputs. Traced in in-graph loops."""

    def eval_end(self, *args: Nest) -> Output | None:
        """Runs eagerly at the end, and returns the results. Gets `eval_reduce`'s state, if any."""


def _check_needs(options: object, option: str, needed: str) -> None:
    if getattr(options, option) and not getattr(options, needed):
        raise ValueError(f"`{option}=True` needs `{needed}=True`. Set both, or `{option}=False`.")
