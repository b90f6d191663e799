"""How large a config may be, once its aliases and references are expanded."""

import collections

MAX_DEPTH = 20

_LIMITS = {
    "entries": 10_000,
    "characters": 1_000_000,
    "`${...}` references": 200,
    "characters around references": 100_000,  # OmegaConf parses such text slowly.
    "look-ups of references": 2_000,
}

Size = collections.Counter[str]


def size_of(text: str = "") -> Size:
    """Returns the size of one entry. An escaped reference counts, as `oc.decode` may follow it."""
    return Size({"entries": 1, "characters": len(text)}) + references_in(text)


def references_in(text: str) -> Size:
    """Counts the `${...}` references in a string, and the characters around them."""
    around = len(text) if "${" in text else 0
    return Size({"`${...}` references": text.count("${"), "characters around references": around})


def excess(size: Size) -> str | None:
    """Returns a phrase that names the first limit that `size` exceeds, or None."""
    past = (f"{limit:,} {unit}" for unit, limit in _LIMITS.items() if size[unit] > limit)
    return next((f"over {limit} are too many for a config" for limit in past), None)
