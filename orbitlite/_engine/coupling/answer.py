"""What the probe found out about a step."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Self

from orbitlite._base.types import Json


@dataclasses.dataclass(frozen=True)
class Coupling:
    """Where a step lets one example affect another. With the defaults, it is a sum over examples.

    Attributes:
        in_model: What couples examples before the model's outputs exist, in words, or "".
        in_loss: Whether a loss must see the outputs of the whole batch.
        in_metrics: Whether a metric must.
        in_model_after_gathers: Is `in_model` for replicas, where `all_gather` gets all rows.
        in_loss_after_gathers: Is `in_loss` for those.
        can_gather: Whether the outputs and labels have a row for each example, to be joined.
        ignores_padding: Whether zeros after a sequence's end leave losses and metrics unchanged.
        summed_terms: The scalar loss terms that are sums and not means, as indices from the end.
        mean_updates: The metric variables to which a forward pass adds a mean; see `layer_metrics`.
        masks_padded_rows: Whether padded rows reach no result. Only static shapes ask.
        has_custom_gradient: Whether the user's code defines a gradient, which may not be linear.
        has_fixed_rows: Whether the model runs only on its usual number of rows.
        leading_calls: If not 0, the rest is about a `SplitForward` after so many layer calls.
        output_bytes: The size of one example's outputs and labels, if they must be gathered.
        fingerprint: A hash of the step's kinds of ops, by which a resumed run notices an edit.
    """

    in_model: str = ""
    in_loss: bool = False
    in_metrics: bool = False
    in_model_after_gathers: str = ""
    in_loss_after_gathers: bool = False
    can_gather: bool = True
    ignores_padding: bool = False
    summed_terms: tuple[int, ...] = ()
    mean_updates: tuple[int, ...] = ()
    masks_padded_rows: bool = False
    has_custom_gradient: bool = False
    has_fixed_rows: bool = False
    leading_calls: int = 0
    output_bytes: int = 0
    fingerprint: str = ""

    @property
    def is_sum(self) -> bool:
        return not (self.in_model or self.in_loss or self.in_metrics)

    def to_json(self) -> dict[str, Json]:
        return {key: [*x] if isinstance(x, tuple) else x for key, x in vars(self).items()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Json]) -> Self:
        """Is the inverse of `to_json`. Raises ValueError if a value has another type."""
        known = cls().to_json()
        found: dict[str, Json] = {key: saved[key] for key in known if key in saved}
        for key, value in found.items():
            if type(value) is not type(known[key]):
                raise ValueError(f"`{key}` of `coupling` is no {type(known[key]).__name__}")
        indices = {key: tuple(map(int, x)) for key, x in found.items() if isinstance(x, list)}
        found |= indices
        return cls(**found)

    @classmethod
    def strictest(cls, answers: Iterable["Coupling"]) -> "Coupling":
        """Combines the answers of workers, which saw different rows: any finding counts."""
        first, *others = answers
        for other in others:
            found = {key: value or vars(other)[key] for key, value in vars(first).items()}
            found["can_gather"] = first.can_gather and other.can_gather
            found["ignores_padding"] = first.ignores_padding and other.ignores_padding
            found["masks_padded_rows"] = first.masks_padded_rows and other.masks_padded_rows
            first = cls(**found)
        return first
