"""`ConditionalAction`, which runs actions only on the outputs that meet a condition."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import tensorflow as tf

from orbitlite.actions._calling import Action, run_actions
from orbitlite.runner import Output

__all__ = ["Condition", "ConditionalAction"]

# A function of the output, such as a `NewBestMetric`.
Condition = Callable[[Output], bool | tf.Tensor]


class ConditionalAction:
    """Runs `action`, or a list of actions in order, on each output for which `condition` holds.

    Examples:
        >>> best = orbitlite.actions.NewBestMetric("loss", higher_is_better=False)
        >>> report = orbitlite.actions.ConditionalAction(best, print)
        >>> for loss in (0.5, 0.7):
        ...     report({"loss": loss})
        {'loss': 0.5}
    """

    def __init__(self, condition: Condition, action: Action | Sequence[Action]) -> None:
        self.condition = condition
        self.action = action

    def __call__(self, output: Output) -> None:
        if self.condition(output) and (stop := run_actions(tf.nest.flatten(self.action), output)):
            raise stop


def unwrap_actions(actions: Iterable[object]) -> Iterator[object]:
    """Yields the actions and conditions, nested ones too. A bound method yields its object."""
    for action in actions:
        owner = getattr(action, "__self__", action)
        yield owner
        if isinstance(owner, ConditionalAction):
            yield from unwrap_actions([owner.condition, *tf.nest.flatten(owner.action)])


def bind_metrics(actions: Iterable[object], runner: object) -> None:
    """Lets actions such as `NewBestMetric` infer from `runner`'s metrics if higher is better."""
    for action in unwrap_actions(actions):
        if runner is not None and hasattr(action, "use_metrics_of"):
            action.use_metrics_of(runner)
