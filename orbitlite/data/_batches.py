"""Wraps Python data with a transform or an element spec."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from orbitlite._base.checks import require
from orbitlite._base.types import Nest


@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """Batches from Python, each passed through a function. The source's position is still saved.

    In a run that has checkpoints or several workers, whatever the source and the transform draw
    from NumPy's, Python's or PyTorch's generators follows from the run's seed.

    Attributes:
        source: A batched dataset of Hugging Face or Grain, a list or any other iterable. Or a
            function without arguments that returns an iterator, which is called for each pass. Its
            saved state may hold numbers, strings, bytes and arrays, in lists, tuples and dicts.
        transform: Runs in Python on each of the source's batches, and returns the batch to use.
        element_spec: A `tf.TensorSpec` for each array of that batch, with None for an axis that
            varies. By default the first axis may vary, and another is fixed if it has one size in a
            sample of 16 batches (fewer if large). A later batch that differs causes a new trace, or
            an error if each of several workers has its own source.

    Examples:
        >>> rows = [{"x": np.ones((2, 3)), "label": [0, 1]}]
        >>> data = orbitlite.data.Batches(rows, lambda batch: (batch["x"], batch["label"]))
        >>> orbitlite.predict(keras.Sequential([keras.layers.Dense(1)]), data).shape
        (2, 1)
    """

    source: Iterable[Any] | Callable[[], Iterable[Any]]
    transform: Callable[[Any], Nest] | None = None
    element_spec: Nest = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        source, transform = self.source, self.transform
        is_source = isinstance(source, Iterable) or hasattr(source, "__getitem__")
        is_source = (is_source or callable(source)) and not isinstance(source, str | dict)
        require("source", source, is_source, "Use an iterable of batches")
        is_function = transform is None or callable(transform)
        require("transform", transform, is_function, "Use a function of one batch")
        specs = tf.nest.flatten(self.element_spec)
        are_specs = all(spec is None or isinstance(spec, tf.TypeSpec) for spec in specs)
        remedy = "Use a `tf.TensorSpec` for each array, nested as a batch is"
        require("element_spec", self.element_spec, are_specs, remedy)
