"""Opens an iterable for a pass, and reads and loads the state that it offers."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from orbitlite._base.types import Json
from orbitlite._compat import hugging_face
from orbitlite._input.python import python_data
from orbitlite._input.python.python_data import StateMethods


class Opener:
    """Wraps an iterable, an iterator, or a function that returns either for each pass.

    Attributes:
        is_one_shot: Whether the data is an iterator, and so has only one pass.
        is_stream: Whether it is Hugging Face's `IterableDataset`.
    """

    def __init__(self, data: Any) -> None:
        self._data, self.is_one_shot = data, python_data.is_iterator(data)
        self.is_stream = hugging_face.is_stream(data)
        self._own = self._position = StateMethods.of(data)  # The latter may be the iterator's.
        self._is_usable = not (self.is_stream and hugging_face.has_shuffle_buffer(data))

    @property
    def has_own_state(self) -> bool:
        return self._own is not None

    @property
    def can_seek(self) -> bool:
        """Whether the latest iterator has a state that a checkpoint can hold."""
        return self._position is not None and self._is_usable

    @property
    def is_one_way(self) -> bool:
        """Whether nothing that was read can be read again."""
        return self.is_one_shot and not self.can_seek

    def state(self) -> Json:
        """Returns the latest iterator's state, or None."""
        try:
            return self._position.get() if self._position and self._is_usable else None
        except (TypeError, NotImplementedError):
            self._is_usable = False
            return None

    def state_between_passes(self) -> Json:
        # Hugging Face's only says where the latest iterator is, and each new one starts afresh.
        return self.state() if self._own and not self.is_stream else None

    def load_between_passes(self, state: Json) -> None:
        """Loads a result of `state_between_passes`, unless the data refuses it."""
        if state is not None and self._own and not self.is_stream:
            with contextlib.suppress(Exception):  # Each library refuses in its own way.
                self._own.set(state)

    def open(self, number: int, state: Json = None) -> Iterator[Any]:
        """Returns an iterator over pass `number`, from `state` if that is given."""
        data = self._data
        # A later epoch of such a stream would train on the examples that were held out.
        is_split = self.is_stream and hugging_face.is_cut_from_shuffle(data)
        if callable(getattr(data, "set_epoch", None)) and not is_split:
            data.set_epoch(number)
        if is_early := state is not None and self._own is not None and not self.is_one_shot:
            self._own.set(state)
        iterator = iter(data() if callable(data) and not isinstance(data, Iterable) else data)
        self._position = self._own or StateMethods.of(iterator)
        if state is not None and not is_early:
            if self._position is None:
                raise ValueError(f"a {type(data).__name__} has no state")
            self._position.set(state)
        return iterator

    def drop_loaded_state(self) -> None:
        """Keeps a state that `open` loaded from applying to a stream's later iterators too."""
        if self.is_stream:
            self._data.load_state_dict({})
