"""Serializes and restores `tf.data` iterators."""

import itertools
import re
from typing import Any

import tensorflow as tf
from absl import logging

_FAIL_ON_OUTSIDE_STATE = 2
_ERROR_KEY = re.compile(rb"@@[\w.:|\[\]]*(error_message|status_msg)")
_ENTRIES_AT_ONCE = 128


class IteratorState:
    """Adds `get_state` and `set_state` to a `tf.data` iterator that the user reads."""

    def __init__(self, iterator: tf.data.Iterator, name: str) -> None:
        self._iterator, self._name, self._can_save = iterator, name, True

    def get_state(self) -> tf.Tensor | None:
        """Returns the iterator's position, or None if it cannot be saved."""
        try:
            return serialize(self._iterator) if self._can_save else None
        except tf.errors.OpError as error:
            self._can_save = False
            logging.warning(
                "The iterator `%s` cannot be saved (%s), so a resumed run takes it from its start. "
                "To cure this, use `tf.data`'s own sources with stateless random ops.",
                *(self._name, gist(error)),
            )
            return None

    def set_state(self, state: tf.Tensor | None) -> None:
        if state is None:
            logging.warning("The checkpoint has no position for the iterator `%s`.", self._name)
            return
        try:
            restore(self._iterator, state)
        except tf.errors.OpError as error:
            raise ValueError(
                f"The iterator `{self._name}` is not of the pipeline that was saved "
                f"({gist(error)}). Build it as it was in that run."
            ) from error


def handle_of(iterator: Any) -> tf.Tensor:
    """Returns the resource handle of a plain iterator, or of the one inside a distributed one."""
    return tf.nest.flatten(iterator, expand_composites=True)[0]


def serialize(iterator: Any) -> tf.Tensor:
    """Returns the state that `tf.train.Checkpoint` would write, prefetched batches included."""
    with tf.device("CPU:0"):
        return tf.raw_ops.SerializeIterator(
            resource_handle=handle_of(iterator), external_state_policy=_FAIL_ON_OUTSIDE_STATE
        )


def restore(iterator: tf.data.Iterator, state: tf.Tensor) -> None:
    with tf.device("CPU:0"):
        tf.raw_ops.DeserializeIterator(resource_handle=handle_of(iterator), serialized=state)


def holds_error(state: tf.Tensor) -> bool:
    """Whether a serialized state holds an error from prefetching, which it would raise again."""
    with tf.device("CPU:0"):
        parts = (state[i : i + _ENTRIES_AT_ONCE] for i in range(0, len(state), _ENTRIES_AT_ONCE))
        return any(_ERROR_KEY.search(tf.io.serialize_tensor(part).numpy()) for part in parts)


def discard(iterator: tf.data.Iterator, batches: int) -> int:
    """Reads and drops up to `batches` batches, and returns how many there were."""
    return sum(1 for _ in itertools.islice(iterator, batches))


def gist(error: tf.errors.OpError) -> str:
    """Returns an error's message without the names of TensorFlow's nodes."""
    return error.message.rpartition("}} ")[2].partition("[Op:")[0].strip(" .\n")[:200]
