"""Why input cannot be read, or cannot continue from a saved position."""

import tensorflow as tf


class DamagedFile(tf.errors.DataLossError):
    """A file of records is corrupted or cut off. The message names it, and the place."""


class InputMismatch(Exception):
    """A source cannot continue from a saved position without repeating or skipping examples.

    `cause` is a clause for the user, such as "it had 40 examples and now has 60". `remedy` is a
    clause that says how to avoid that, if there is a way besides restarting the input.
    """

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy


class DataChanged(InputMismatch):
    """The source has other examples than the one whose position was saved."""


class PositionLost(InputMismatch):
    """The examples may be the same, but the source cannot tell which of them were used."""
