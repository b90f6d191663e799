"""Chooses the layers whose activations are recomputed, and records their calls in a graph."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf
from absl import logging

from orbitlite._base.types import Model, Nest
from orbitlite._compat import layer_calls, models, tf_private
from orbitlite._graph import rewriting
from orbitlite._graph.passes.interface import LayerSpan
from orbitlite._variables.paths import named_layers
from orbitlite._variables.patterns import select_or_raise

# A transformer's block has about 15 layers. What has more than this is a stack of blocks.
_MOST_IN_A_BLOCK = 32


class Recomputation:
    """The layers that the `recompute` option selects, whose activations backprop computes again.

    A layer is still called once, so it draws one dropout mask and updates its statistics once. The
    `Recompute` pass then adds the recomputation to the traced graph.
    """

    def __init__(self, parts: Mapping[str, object], setting: str | Sequence[str] | None) -> None:
        self.layers = _chosen(parts, setting) if setting is not None else []
        self._has_warned = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Context manager that records which graph ops each call of a selected layer traces."""
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer_calls.intercepting(layer, self._record))
            yield

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Context manager that enables recomputation in a step, and warns once if none happens."""
        spans: list[LayerSpan] = []
        with rewriting.scope(layer_spans=spans):
            yield
        if self.layers and not (self._has_warned or any(span.is_recomputed for span in spans)):
            self._has_warned = True
            logging.warning(
                "`recompute` saves nothing: its layers need no gradient, run inside the model's "
                "own `tf.function` or loop, or are differentiated without `Trainer.minimize`."
            )

    def _record(self, call: layer_calls.Call) -> Nest:
        context, graph = rewriting.current.value, tf.compat.v1.get_default_graph()
        start, outputs = graph.num_operations(), call.run()
        if context is None or (spans := context.layer_spans) is None:
            return outputs
        span = LayerSpan(graph, start)

        def arrive(gradient: tf.Tensor) -> list[tf.Tensor]:
            values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
            if span.gradient is None:
                span.gradient, span.gradient_position = values, graph.num_operations()
            return [gradient]

        def marked(output: Nest) -> Nest:
            is_float = tf.is_symbolic_tensor(output) and output.dtype.is_floating
            if not (is_float and tf_private.is_watched(output)):
                return output
            span.device = output.device
            result = tf_private.with_gradients(output, [output], arrive)
            return layer_calls.marked_like(result, output)

        outputs = tf.nest.map_structure(marked, outputs)
        span.stop = graph.num_operations()
        if not spans or spans[-1].graph is not graph or spans[-1].stop <= start:
            spans.append(span)  # Else a shared layer inside it was chosen too.
        return outputs


def _chosen(parts: Mapping[str, object], setting: str | Sequence[str]) -> list[Model]:
    if setting == "auto":
        roots = [layer for part in parts.values() for layer in models.outermost_layers(part)]
        most = min(_MOST_IN_A_BLOCK, len(models.all_layers(*roots)) // 2)
        if not (found := [block for root in roots for block in _blocks(root, most)]):
            raise ValueError(
                "`recompute` is 'auto', but the model has no Keras layers. Build its blocks as "
                "layers, or leave the option out."
            )
    else:
        found = _matched(parts, [setting] if isinstance(setting, str) else setting)
    return list({id(layer): layer for layer in found}.values())


def _blocks(layer: Model, most: int) -> list[Model]:
    """Splits `layer` into the largest sublayers that each hold at most `most` layers in all."""
    inner = layer_calls.inner_layers(layer)
    if not inner or len(models.all_layers(layer)) <= most:
        return [layer]
    return [block for one in inner for block in _blocks(one, most)]


def _matched(parts: Mapping[str, object], patterns: Sequence[str]) -> list[Model]:
    layers, remedy = named_layers(parts.items()), "Correct it, or use 'auto'"
    found = [
        named.value
        for pattern in patterns
        for named in select_or_raise("recompute", pattern, "layer", layers, remedy)
    ]
    inside = {id(inner) for layer in found for inner in models.all_layers(layer)[1:]}
    return [layer for layer in found if id(layer) not in inside]
