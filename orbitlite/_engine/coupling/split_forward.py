"""Divides a user's `compute_loss` into a forward pass and a loss, at the layers that it calls.

Its first calls of layers, such as a query's tower and a document's, treat each example by itself.
The forward pass is `compute_loss` on a shard, cut short after those. The loss is `compute_loss` on
the whole batch, with those calls answered from the gathered outputs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from orbitlite._base.types import Nest
from orbitlite._compat import layer_calls, models
from orbitlite._compat.layer_calls import Call
from orbitlite._compat.patches import PerThread, override_attributes
from orbitlite._engine.objective.losses import Term
from orbitlite._engine.objective.objective import ModelOutputs, Objective
from orbitlite._graph import graphs, traced_step
from orbitlite._input.conversion import unpacked
from orbitlite._input.shards import Shard


class _CutShort(BaseException):
    """Leaves `compute_loss`. AutoGraph and Keras would wrap an ordinary exception in their own."""


class SplitForward(Objective):
    """Runs `objective`, which has a custom forward pass, as if its first `calls` were the model."""

    def __init__(self, objective: Objective, parts: Sequence[object], calls: int) -> None:
        self._objective, self._parts, self._calls = objective, parts, calls
        self.metrics, self.is_chunked = objective.metrics, False

    def forward(self, batch: Nest, training: bool) -> ModelOutputs:
        outputs, graph = [], tf.compat.v1.get_default_graph()

        def record(call: Call) -> Nest:
            if tf.compat.v1.get_default_graph() is not graph:
                raise ValueError(
                    f"`compute_loss` compares examples, but calls {call.layer.name!r} inside a "
                    "`tf.function`, a branch or a graph loop, which its outputs cannot leave to be "
                    'gathered. Call it from `compute_loss` itself, or set `loss_scope="shard"`.'
                )
            outputs.append(call.run())
            if len(outputs) == self._calls:
                raise _CutShort
            return outputs[-1]

        with contextlib.suppress(_CutShort), _outermost_calls(self._parts, record):
            self._objective.forward(batch, training)
        return ModelOutputs(outputs)

    def targets_of(self, batch: Nest) -> tuple[Nest, Nest]:
        return batch, None

    def added_losses(self) -> list[tf.Tensor]:
        return self._objective.added_losses()

    def loss_terms(
        self, outputs: ModelOutputs, shard: Shard, training: bool, *, update_metrics: bool
    ) -> list[Term]:
        outputs, shard = self._completed(outputs, shard, training)
        with override_attributes(self._objective, sees_whole_batch=self.sees_whole_batch):
            loss_terms = self._objective.loss_terms
            return loss_terms(outputs, shard, training, update_metrics=update_metrics)

    def update_metrics(self, outputs: ModelOutputs, shard: Shard, chunked: Nest = ()) -> None:
        """Does nothing: the metrics see the whole batch with the loss, so they need no probe."""

    def _completed(
        self, outputs: ModelOutputs, shard: Shard, training: bool
    ) -> tuple[ModelOutputs, Shard]:
        batch, known = unpacked(shard.batch)[1], [*outputs.predictions]
        with _outermost_calls(self._parts, lambda call: known.pop(0) if known else call.run()):
            completed = self._objective.forward(batch, training)
        return completed._replace(added=outputs.added), Shard(batch, shard.rows)

    def _output_losses(self, outputs: ModelOutputs, batch: Nest) -> Nest:
        raise NotImplementedError

    def _update_metrics(self, predictions: Nest, shard: Shard, chunked: Nest) -> None:
        raise NotImplementedError


def leading_outputs(parts: Sequence[object], run: Callable[[], object]) -> list[Nest]:
    """Returns the outputs of the layers that `run` calls, until it draws or writes by itself.

    `SplitForward` runs the code between those calls twice, so that must be free of both.
    """
    outputs: list[Nest] = []
    is_inside, is_repeatable = False, True

    def record(call: Call) -> Nest:
        nonlocal is_inside
        is_inside = True
        result, is_inside = call.run(), False
        outputs.extend([result] * is_repeatable)
        return result

    def on_op(op_type: str, *_: object) -> None:
        nonlocal is_repeatable
        if not is_inside and op_type.startswith(("Stateless", "Random", *graphs.WRITING_OPS)):
            is_repeatable = False

    with _outermost_calls(parts, record), traced_step.on_each_op(on_op):
        run()
    return outputs


@contextlib.contextmanager
def _outermost_calls(parts: Sequence[object], handle: Callable[[Call], Nest]) -> Iterator[None]:
    """Context manager that routes to `handle` each call of a layer that no other layer makes."""
    is_outermost = PerThread(False)  # The replicas' threads share the layers.

    def route(call: Call) -> Nest:
        if not is_outermost.value:
            return call.run()
        with is_outermost.set_to(False):
            return handle(call)

    with contextlib.ExitStack() as stack:
        for layer in models.all_layers(*parts):
            stack.enter_context(layer_calls.intercepting(layer, route))
        stack.enter_context(is_outermost.set_to(True))
        yield
