"""What a resume does about a step's state, alike for a Trainer and for a step of the user's own."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf
from absl import logging

from orbitlite._graph import graphs

_TABLE_WRITES = re.compile(r"LookupTable(Insert|Remove)\w*")
_SAMPLER_CURE = (
    "use a uniform or log-uniform sampler, or a fixed one with `unigrams` and one shard, and "
)
_SAMPLE_SIZE = 4096
_ENOUGH_FOR_STATISTICS = 64


def unsavable_state(op_types: Iterable[str], random_cure: str | None) -> list[str]:
    """Returns a sentence, with the cure, for each kind of op whose state no checkpoint can hold.

    Random ops count only if there is a `random_cure`.
    """
    cures = {_TABLE_WRITES: "keep the table's contents in a variable"}
    if random_cure:
        has_sampler = any("Unigram" in op_type for op_type in op_types)
        cures[graphs.KERNEL_RANDOM_OPS] = _SAMPLER_CURE * has_sampler + random_cure
    return [
        f"The step uses {', '.join(found)}, whose state no checkpoint can hold. To cure this, "
        f"{cure}."
        for pattern, cure in cures.items()
        if (found := sorted(filter(pattern.fullmatch, op_types)))
    ]


def saved_values_hold(changed: Mapping[str, tuple[tf.Tensor | None, tf.Tensor]]) -> bool:
    """Decides about the variables that a step only reads, and that now start with other values.

    A frozen random projection is drawn anew in each process, and must get its saved value. Class
    weights that the user has edited must not. All get one verdict, since half of one teacher
    model and half of another is no teacher.

    Args:
        changed: By name, each one's saved value (None if it was too large) and the program's.

    Raises:
        ValueError: If neither choice is right for all.
    """
    if lost := [name for name, (saved, _) in changed.items() if saved is None]:
        raise ValueError(
            f"The step reads {_some(lost)}, which the program now starts with other values, and "
            "which the checkpoint omits for their size. Give them the values that they had. If "
            "those were random, seed them in the next run, or list them in the manager's `state`."
        )
    drawn = [name for name, values in changed.items() if _is_drawn_anew(*values)]
    edited = [name for name in changed if name not in drawn]
    if drawn and edited:
        raise ValueError(
            f"The step reads {_some(drawn)}, which the program seems to draw anew at each start, "
            f"and {_some(edited)}, which seem to be edited. Give either the values that they had."
        )
    if drawn:
        logging.info("Restoring %s, which the program draws anew at each start.", _some(drawn))
    return bool(drawn)


def _is_drawn_anew(saved: tf.Tensor, given: tf.Tensor) -> bool:
    """Whether two values look like independent random draws, and not like one and its edit."""
    is_number = given.dtype.is_floating or given.dtype.is_integer or given.dtype.is_bool
    if not is_number or saved.shape != given.shape:
        return False
    old, new = both = np.stack([_sample(saved), _sample(given)])
    if not np.isfinite(both).all():
        return False
    if new.size < _ENOUGH_FOR_STATISTICS:
        is_typed = np.allclose(new, new.round(4), rtol=1e-7, atol=0)
        return bool(not is_typed and (old != new).all() and both.min() < 0 < both.max())
    # The weights of balanced classes are unrelated noise too, but they stay close to their mean.
    is_spread = (both.std(axis=1) > abs(both.mean(axis=1)) / 4).all()
    if not is_spread or np.mean(old != new) < 0.1:
        return False
    return bool(abs(np.corrcoef(both)[0, 1]) < 5 / np.sqrt(new.size))  # Five standard errors.


def _sample(value: tf.Tensor) -> np.ndarray:
    with tf.device("CPU:0"):
        flat = tf.reshape(value, [-1])
        return flat[:: len(flat) // _SAMPLE_SIZE + 1].numpy().astype(np.float64)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
