"""Watches a training step that the user's own code traces and runs."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, Self

import tensorflow as tf

from orbitlite._base.errors import CheckpointError
from orbitlite._base.types import Json, Strategy, Variable
from orbitlite._compat.patches import override_attributes
from orbitlite._compat.variables import is_variable, stored_variable
from orbitlite._engine.exact_resume import unsavable_state
from orbitlite._engine.objective._private import is_vectorized
from orbitlite._engine.user_step import _private
from orbitlite._engine.user_step._private import Function
from orbitlite._engine.user_step.draws import CountedDraws
from orbitlite._engine.user_step.unlisted import UnlistedVariables
from orbitlite._graph.random_ops import stateless_random_ops
from orbitlite._graph.traced_step import TracedStep, is_beside_step, on_each_variable
from orbitlite._placement.workers import OwnPlacement
from orbitlite._variables import reachable

_RANDOM_CURE = (
    "make the checkpoint manager before the step is first traced, and in a `tf.vectorized_map` or "
    "a loaded SavedModel use stateless random ops or a `tf.random.Generator`"
)
_STEPS: dict[int, "UserStep"] = {}  # By the id of the owner, which need not be hashable.


class _Manager(Protocol):
    @property
    def strategy(self) -> Strategy: ...
    def saved_variables(self) -> list[Variable]: ...


class UserStep:
    """The state of a user's own step beyond the manager's `state`: random draws, and variables.

    Give it to `manager.track` before the restore, and take the steps inside `running`. It adds no
    trace: it sees the functions that run, just before they do.
    """

    @classmethod
    def of(
        cls,
        owner: object,
        manager: _Manager,
        strategy: Strategy | None = None,
        global_step: tf.Variable | None = None,
    ) -> Self:
        """Returns the state of the step of `owner`, a trainer or a model. A collective.

        An owner has one for all its managers, since its traces keep the variables of the draws.
        `strategy` matters if it is not the manager's.
        """
        if id(owner) not in _STEPS:
            if strategy is None or strategy is _private.default_strategy():
                strategy = manager.strategy
            _STEPS[id(owner)] = cls(owner, strategy)
            weakref.finalize(owner, _STEPS.pop, id(owner))
        step: Any = _STEPS[id(owner)]
        step.use(manager, global_step)
        return step

    def __init__(self, owner: object, strategy: Strategy) -> None:
        self._owner = weakref.ref(owner)
        # Asynchronous steps never repeat anyway, and a mesh cannot run a variable of one device.
        self._is_async = isinstance(strategy, tf.distribute.ParameterServerStrategy)
        can_count = not (self._is_async or isinstance(strategy, OwnPlacement))
        self._draws = CountedDraws(strategy) if can_count else None
        self._variables = UnlistedVariables(
            self._reachable, self._listed, self._stop_unless_inexact
        )
        self._seen: weakref.WeakSet[Function] = weakref.WeakSet()
        self._thread: threading.Thread | None = None
        self._has_run = self._is_resumed = self._is_traced = self._is_evaluating = False

    def use(self, manager: _Manager, global_step: tf.Variable | None) -> None:
        self._manager, self._global_step = weakref.ref(manager), global_step
        self._variables.watch_reachable()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Context manager that seeds the step's random ops, and finds and restores its variables.

        Raises:
            CheckpointError: Before a resumed run calls a function whose state was not saved.
        """
        with self._hooked(), on_each_variable(self._note_use):
            yield
        if not (self._has_run or self._is_traced):
            self._variables.assume_all_used()
        self._has_run = True

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Context manager around an evaluation, whose draws change none of training's.

        It may share a `tf.function` with the step, and be the first to trace it.
        """
        if self._draws is None or self._thread is not None:
            yield
            return
        with self._hooked(), self._draws.aside(), override_attributes(self, _is_evaluating=True):
            yield

    def get_state(self) -> dict[str, Json]:
        draws = self._draws and self._draws.get_state()
        return {"draws": draws, "variables": self._variables.get_state()}

    def set_state(self, state: Mapping[str, Json]) -> None:
        self._variables.set_state(state["variables"])
        if self._draws and state["draws"]:
            self._draws.set_state(state["draws"])
        self._is_resumed |= not self._has_run  # Going back within one process is no resume.

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        if self._thread is not None:
            yield
            return
        self._thread = threading.current_thread()
        try:
            with (
                stateless_random_ops(self._seed_for, on_replicas=True),
                _private.around_each_function(self._trace),
                _private.first_variable_creator(self._create),
            ):
                yield
        finally:
            self._thread = None
            if self._draws:
                self._draws.forget_graphs()

    def _reachable(self) -> dict[str, Any]:
        roots = {"trainer": self._owner(), "global_step": self._global_step}
        roots["keras.random"] = _private.keras_global_generator()
        return reachable.find(roots, is_variable)

    def _listed(self) -> list[tf.Variable]:
        manager, own = self._manager(), self._draws.variables if self._draws else []
        return [*own, *(manager.saved_variables() if manager else ())]

    # The hooks, which all threads call.

    def _is_in_step(self) -> bool:
        is_own = threading.current_thread() is self._thread or tf.distribute.has_strategy()
        return is_own and not (is_beside_step.value or _private.is_exporting())

    def _seed_for(self, op_seed: int | None) -> tf.Tensor | None:
        # What runs eagerly while a function is traced would be drawn again after each restart.
        is_each_step = tf.executing_eagerly() != tf.inside_function()
        if self._draws and is_each_step and self._is_in_step() and not is_vectorized():
            with is_beside_step.set_to(True):
                return self._draws.seed_for(op_seed)
        return None

    def _trace(self, trace: Callable[[], Function], is_aside: bool) -> Function:
        if is_aside:
            with is_beside_step.set_to(True):
                return trace()
        function = trace()
        is_new = not (function in self._seen or self._is_evaluating)
        if is_new and not tf.inside_function() and self._is_in_step():
            with is_beside_step.set_to(True):
                self._check_exact(step := TracedStep.of(function))
                self._variables.note_function(step)
                counter = self._global_step
                self._is_traced |= counter is None or step.writes(stored_variable(counter))
            self._seen.add(function)
        return function

    def _create(self, next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        if not self._is_in_step():
            return next_creator(**arguments)
        with is_beside_step.set_to(True):
            if self._draws:
                self._draws.detach(arguments.get("initial_value"))
            variable = next_creator(**arguments)
            if isinstance(variable, tf.Variable) and not self._is_evaluating:
                self._variables.note_created(stored_variable(variable))
        return variable

    def _note_use(self, variable: tf.Variable) -> None:
        if not (self._variables.is_used(variable) or tf.inside_function()) and self._is_in_step():
            with is_beside_step.set_to(True):
                self._variables.note_eager_use(stored_variable(variable))

    def _check_exact(self, step: TracedStep) -> None:
        reasons = unsavable_state(step.op_types, None if self._is_async else _RANDOM_CURE)
        if reasons and self._is_resumed:
            self._stop_unless_inexact(" ".join(reasons))

    def _stop_unless_inexact(self, reason: str) -> None:
        if getattr(self._owner(), "exact_resume", True):
            raise CheckpointError(
                f"{reason} Or accept that a resumed run differs from an unbroken one: set "
                f"`exact_resume = False` on the {type(self._owner()).__name__}."
            )
