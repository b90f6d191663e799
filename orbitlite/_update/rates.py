"""Makes the learning rate of a group's own optimizer follow that of the main optimizer.

A callback, such as `ReduceLROnPlateau`, knows only the main optimizer, but means the whole model.
"""

import weakref
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from orbitlite._base.types import Optimizer
from orbitlite._compat import optimizers
from orbitlite._update import _private
from orbitlite._update.options import ParameterGroup

# By a group's optimizer, then the main one: their rates when they first met, or None if scheduled.
# They outlive a Trainer, so that a second `fit` goes on where the first has left the rates.
_first: weakref.WeakKeyDictionary[Optimizer, dict[int, list[float | None]]]
_first = weakref.WeakKeyDictionary()


def record(main: Optimizer, groups: Sequence[ParameterGroup]) -> None:
    """Notes the rates that the program has given. Call it before any restore or callback."""
    for own in (group.optimizer for group in groups if group.optimizer not in (None, main)):
        if id(main) not in (known := _first.setdefault(own, {})):
            with tf.init_scope():
                given = map(_private.assignable_rate, (main, own))
                known[id(main)] = [None if one is None else float(np.asarray(one)) for one in given]


def factor_for(own: Optimizer, main: Optimizer) -> tf.Tensor | None:
    """Returns what multiplies the rate of the optimizer `own` in this update, or None for 1.

    It is the main rate over its first value, unless the program changes the rate of `own` itself.
    A main schedule has no such base, so it only stops, at 0, an optimizer that has no schedule.
    """
    if own is main:
        return None
    main_first, own_first = _first[own][id(main)]
    if (rate := _private.assignable_rate(main)) is None:
        if own_first is None:
            return None
        factor = tf.where(optimizers.learning_rate(main) == 0, 0.0, 1.0)
    elif main_first:
        rate = tf.cast(rate, tf.float32)
        factor = tf.where(rate == main_first, 1.0, rate / main_first)
    else:  # A main rate that starts at 0 is a way to train the groups alone.
        return None
    if own_first is None or (rate := _private.assignable_rate(own)) is None:
        return factor
    return tf.where(tf.cast(rate, tf.float32) == own_first, factor, 1.0)
